"""Operators that are rewritten while AOTAutograd traces, because they would go wrong, or not fuse."""

from collections.abc import Callable
from functools import partial

import torch
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format

aten = torch.ops.aten

_NORMS = (aten.native_layer_norm.default, aten._native_batch_norm_legit_no_training.default)


# PyTorch itself can spell these gradients in operators that have rules.
_GRADIENTS = (
    "elu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "mish",
    "mse_loss",
    "softplus",
)


def _mixed_norm(norm: torch._ops.OpOverload, x: torch.Tensor, *args: object) -> object:
    """A norm of 16-bit data with float32 parameters, as under autocast.

    Its statistics are float32, and PyTorch's backward operators insist on that, but tracing gives them
    the data's dtype.
    """
    parameters = {value.dtype for value in args if isinstance(value, torch.Tensor)}
    if x.dtype not in (torch.float16, torch.bfloat16) or parameters != {torch.float32}:
        return NotImplemented  # the operator stays as it is
    y, *statistics = norm(x.float(), *args)
    return y.to(x.dtype), *statistics


def _group_norm(x: torch.Tensor, *args: object) -> object:
    """Eager keeps a channels-last layout, and some versions' tracing loses it. The copies fuse away."""
    norm, layout = aten.native_group_norm.default, suggest_memory_format(x)
    if x.is_contiguous() or layout == torch.contiguous_format:
        return _mixed_norm(norm, x, *args)
    y, *statistics = norm(x.contiguous(), *args)
    return y.contiguous(memory_format=layout), *statistics


DECOMPOSITIONS: dict[torch._ops.OpOverload, Callable[..., object]] = {
    **{norm: partial(_mixed_norm, norm) for norm in _NORMS},
    aten.native_group_norm.default: _group_norm,
    **get_decompositions([getattr(aten, f"{name}_backward") for name in _GRADIENTS]),
    # PyTorch's kernel reads the gradient in the input's memory format, unchecked. A graph converts it
    # only if the traced strides differ, and those are wrong after some operators, such as hardswish_backward.
    **get_decompositions([aten.native_group_norm_backward]),
}
