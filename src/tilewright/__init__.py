"""Tilewright: a tensor-kernel compiler and operator library. docs/api.md is the reference."""

from tilewright import _system  # noqa: F401
from tilewright._progress import progress
from tilewright.api.attention import attention
from tilewright.api.constants import constant, quantize
from tilewright.api.copies import broadcast_to, contiguous, copy, tile, view_copy
from tilewright.api.fuse import Fused, fuse
from tilewright.api.matmul import matmul
from tilewright.api.norms import erf, layer_norm, log_softmax, logsumexp, rms_norm, rsqrt, sigmoid, softmax
from tilewright.api.plan import Plan, load, plan
from tilewright.api.settings import get_num_threads, set_num_threads
from tilewright.cpu.jit.code_cache import cache_info
from tilewright.ir.constants import Constant
from tilewright.ir.errors import (
    AllocationError,
    ArgumentError,
    ArgumentTypeError,
    AxisError,
    BadIndexError,
    Error,
    InternalError,
    TraceError,
    UnsupportedError,
)
from tilewright.ir.layout import spec
from tilewright.ir.sizes import dim
from tilewright.runtime.dynamo import hide_from_dynamo as _hide_from_dynamo

__version__ = "0.2.0"

__all__ = [
    "AllocationError",
    "ArgumentError",
    "ArgumentTypeError",
    "AxisError",
    "BadIndexError",
    "Constant",
    "Error",
    "Fused",
    "InternalError",
    "Plan",
    "TraceError",
    "UnsupportedError",
    "attention",
    "broadcast_to",
    "cache_info",
    "constant",
    "contiguous",
    "copy",
    "dim",
    "erf",
    "fuse",
    "get_num_threads",
    "layer_norm",
    "load",
    "log_softmax",
    "logsumexp",
    "matmul",
    "plan",
    "progress",
    "quantize",
    "rms_norm",
    "rsqrt",
    "set_num_threads",
    "sigmoid",
    "softmax",
    "spec",
    "tile",
    "view_copy",
]

_hide_from_dynamo(globals()[name] for name in __all__)
