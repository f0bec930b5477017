"""Rules for reductions, softmax and the norms, and their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.api.norms import log_softmax, rsqrt, softmax
from tilewright.frontends.numpy.reductions import moments
from tilewright.ir.dtypes import BFLOAT16, FLOAT32
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import as_axes
from tilewright.torch_backend.rules.context import Context, translates, widened


def _axes(x: Any, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    """An empty list means all axes, and a tensor of rank 0 takes the axes 0 and -1."""
    return as_axes(dim if x.ndim and (isinstance(dim, int) or dim) else None, x.ndim)


def _reduce(
    function: Callable[..., Any],
    c: Context,
    x: Any,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    return function(c.wide(x if dtype is None else x.astype(c.dtype)), _axes(x, dim), keepdims=keepdim)


translates("sum", "sum.dim_IntList")(partial(_reduce, np.sum))
translates("mean", "mean.dim")(partial(_reduce, np.mean))
translates("prod", "prod.dim_int")(partial(_reduce, np.prod))
translates("max", "amax")(partial(_reduce, np.max))
translates("min", "amin")(partial(_reduce, np.min))
translates("any", "any.dim")(lambda c, x, *args: _reduce(np.any, c, x != 0, *args))
translates("all", "all.dim")(lambda c, x, *args: _reduce(np.all, c, x != 0, *args))


def _moderating_scale(x: Any, axes: tuple[int, ...]) -> Any:
    """For each row, a power of two that brings it near enough to 1 for float32 to hold its squares."""
    peak = np.max(abs(x), axes, keepdims=True)
    scale = np.ones_like(peak)
    for bound, factor in ((2.0**32, 2.0**64), (2.0**96, 2.0**120)):
        scale = np.where(peak > bound, 1 / factor, np.where(peak < 1 / bound, factor, scale))
    return scale


def _spread(
    is_root: bool, c: Context, x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Any:
    """The variance or its root, and the mean. PyTorch takes them in float64, which some targets lack."""
    axes, values = _axes(x, dim), c.wide(x)
    scale = _moderating_scale(values, axes) if x.size and x.dtype in (FLOAT32, BFLOAT16) else 1
    values = values * scale
    variance = np.var(values, axes, ddof=1 if correction is None else correction, keepdims=True)
    spread = np.sqrt(variance) if is_root else variance / scale
    results = spread / scale, np.mean(values, axes, keepdims=True) / scale
    return results if keepdim else [result.squeeze(axes) for result in results]


translates("var_mean.correction")(partial(_spread, False))
translates("std_mean.correction")(partial(_spread, True))
translates("var.correction")(lambda *args, **kwargs: _spread(False, *args, **kwargs)[0])
translates("std.correction")(lambda *args, **kwargs: _spread(True, *args, **kwargs)[0])


@translates("_softmax")
def _softmax(c: Context, x: Any, dim: int, half_to_float: bool) -> Any:
    return softmax(c.wide(x), _axes(x, dim))


@translates("_log_softmax")
def _log_softmax(c: Context, x: Any, dim: int, half_to_float: bool) -> Any:
    return log_softmax(c.wide(x), _axes(x, dim))


def masked_softmax(x: Any, axis: Any) -> tuple[Any, Any]:
    """The softmax, and the logarithm of its denominator. Both are 0 for a row that is all -inf."""
    peak = np.max(x, axis, keepdims=True)
    is_masked = peak == -math.inf
    shift = np.where(is_masked, 0, peak)
    weights = np.exp(x - shift)
    total = np.where(is_masked, 1, np.sum(weights, axis, keepdims=True))
    return weights * (1 / total), shift + np.log(total)


@translates("_safe_softmax")
def _safe_softmax(c: Context, x: Any, dim: int, dtype: Any = None) -> Any:
    return masked_softmax(c.wide(x), _axes(x, dim))[0]


@translates("_softmax_backward_data")
def _softmax_backward(c: Context, grad: Any, y: Any, dim: int, input_dtype: Any) -> Any:
    grad, y = widened(grad), widened(y)
    return y * (grad - np.sum(grad * y, _axes(y, dim), keepdims=True))


@translates("_log_softmax_backward_data")
def _log_softmax_backward(c: Context, grad: Any, y: Any, dim: int, input_dtype: Any) -> Any:
    grad, y = widened(grad), widened(y)
    return grad - np.exp(y) * np.sum(grad, _axes(y, dim), keepdims=True)


def _affine(c: Context, y: Any, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    y = y if weight is None else y * c.wide(weight).reshape(shape)
    return y if bias is None else y + c.wide(bias).reshape(shape)


def _per_channel(x: Any) -> list[int]:
    return [x.shape[1], *[1] * (x.ndim - 2)]


@translates("native_layer_norm")
def _layer_norm(c: Context, x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if not math.prod(shape):
        raise UnsupportedError("the statistics of empty rows are PyTorch's to define")
    centred, mean, variance = moments(c.wide(x), range(-len(shape), 0))
    rstd = rsqrt(variance + eps)
    return _affine(c, centred * rstd, weight, bias, shape), mean, rstd


@translates("native_layer_norm_backward")
def _layer_norm_backward(
    c: Context, grad: Any, x: Any, shape: Sequence[int], mean: Any, rstd: Any, weight: Any, *_: Any
) -> Any:
    inner, outer = tuple(range(-len(shape), 0)), tuple(range(x.ndim - len(shape)))
    grad, rstd = widened(grad), widened(rstd)
    normed, scaled = (widened(x) - mean) * rstd, grad if weight is None else grad * weight
    along_mean = np.mean(scaled, inner, keepdims=True)
    along_normed = np.mean(scaled * normed, inner, keepdims=True)
    grad_x = (scaled - along_mean - normed * along_normed) * rstd
    return grad_x, np.sum(grad * normed, outer), np.sum(grad, outer)


@translates("native_group_norm")
def _group_norm(
    c: Context, x: Any, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    centred, mean, variance = moments(c.wide(x).reshape(batch, groups, channels // groups, area), (2, 3))
    rstd = rsqrt(variance + eps)
    y = _affine(c, (centred * rstd).reshape(x.shape), weight, bias, _per_channel(x))
    return y, mean.reshape(batch, groups), rstd.reshape(batch, groups)


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Context, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    shape = _per_channel(x)
    normed = (c.wide(x) - c.wide(mean).reshape(shape)) * rsqrt(c.wide(variance) + eps).reshape(shape)
    return _affine(c, normed, weight, bias, shape), c.full([0], 0), c.full([0], 0)
