"""Tilewright: a tensor-kernel compiler and operator library. docs/api.md is the reference."""

from tilewright.api.copies import broadcast_to, contiguous, copy, tile, view_copy
from tilewright.api.matmul import matmul
from tilewright.api.plan import Plan, plan
from tilewright.api.settings import get_num_threads, set_num_threads
from tilewright.core.errors import (
    AllocationError,
    ArgumentError,
    ArgumentTypeError,
    AxisError,
    Error,
    InternalError,
    TraceError,
    UnsupportedError,
)
from tilewright.core.layout import spec
from tilewright.cpu.code_cache import cache_info

__version__ = "0.1.0"

__all__ = [
    "AllocationError",
    "ArgumentError",
    "ArgumentTypeError",
    "AxisError",
    "Error",
    "InternalError",
    "Plan",
    "TraceError",
    "UnsupportedError",
    "broadcast_to",
    "cache_info",
    "contiguous",
    "copy",
    "get_num_threads",
    "matmul",
    "plan",
    "set_num_threads",
    "spec",
    "tile",
    "view_copy",
]
