"""Rules for reductions, softmax and the norms, and their gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import as_axes
from tilewright.library import norms
from tilewright.library.activations import rsqrt
from tilewright.library.traced import Axes, rounded, widened, xp
from tilewright.torch_backend.rules.context import Context, Dims, Maybe, Results, translates


def _axes(x: Tracer, dim: Dims) -> Axes:
    """An empty list means all axes, and a tensor of rank 0 takes the axes 0 and -1."""
    return as_axes(dim if x.ndim and (isinstance(dim, int) or dim) else None, x.ndim)


def _reduce(
    function: Callable[..., Tracer],
    c: Context,
    x: Tracer,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tracer:
    return function(c.wide(x if dtype is None else x.astype(c.dtype)), _axes(x, dim), keepdims=keepdim)


translates("sum", "sum.dim_IntList")(partial(_reduce, xp.sum))
translates("mean", "mean.dim")(partial(_reduce, xp.mean))
translates("prod", "prod.dim_int")(partial(_reduce, xp.prod))
translates("max", "amax")(partial(_reduce, xp.max))
translates("min", "amin")(partial(_reduce, xp.min))
translates("any", "any.dim")(lambda c, x, *args: _reduce(xp.any, c, x != 0, *args))
translates("all", "all.dim")(lambda c, x, *args: _reduce(xp.all, c, x != 0, *args))


def _position(
    find: Callable[..., Tracer], c: Context, x: Tracer, dim: int | None = None, keepdim: bool = False
) -> Tracer:
    """A 16-bit value is rounded first, since its last bit decides a tie."""
    return find(rounded(x), dim if x.ndim else None, keepdims=keepdim)


translates("argmax")(partial(_position, xp.argmax))
translates("argmin")(partial(_position, xp.argmin))
translates("max.dim")(lambda *args: (_reduce(xp.max, *args), _position(xp.argmax, *args)))
translates("min.dim")(lambda *args: (_reduce(xp.min, *args), _position(xp.argmin, *args)))


def _scan(
    function: Callable[..., Tracer], c: Context, x: Tracer, dim: int, *, dtype: object = None
) -> Tracer:
    """A running total of float32 is kept in float64, as in eager mode, since its errors add up."""
    values = c.wide(x if dtype is None else x.astype(c.dtype))
    return function(values, dim if x.ndim else None, FLOAT64 if c.dtype == FLOAT32 else values.dtype).reshape(
        x.shape
    )


translates("cumsum")(partial(_scan, xp.cumsum))
translates("cumprod")(partial(_scan, xp.cumprod))


@translates("logsumexp")
def _logsumexp(c: Context, x: Tracer, dim: Dims, keepdim: bool = False) -> Tracer:
    result = norms.logsumexp(c.wide(x), axes := _axes(x, dim))
    return result if keepdim else result.squeeze(axes)


@translates("linalg_vector_norm")
def _vector_norm(
    c: Context, x: Tracer, order: float = 2, dim: Dims = None, keepdim: bool = False, **_: object
) -> Tracer:
    result = norms.vector_norm(c.wide(x), axes := _axes(x, dim), order)
    return result if keepdim else result.squeeze(axes)


def _moderating_scale(x: Tracer, axes: Axes) -> Tracer:
    """For each row, a power of two that brings it near enough to 1 for float32 to hold its squares."""
    peak = xp.max(abs(x), axes, keepdims=True)
    scale = xp.ones_like(peak)
    for bound, factor in ((2.0**32, 2.0**64), (2.0**96, 2.0**120)):
        scale = xp.where(peak > bound, 1 / factor, xp.where(peak < 1 / bound, factor, scale))
    return scale


def _spread(
    is_root: bool,
    c: Context,
    x: Tracer,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Sequence[Tracer]:
    """The variance or its root, and the mean. PyTorch takes them in float64, which some targets lack."""
    axes, values = _axes(x, dim), c.wide(x)
    scale = _moderating_scale(values, axes) if x.size and x.dtype in (FLOAT32, BFLOAT16) else 1
    values, inverse = values * scale, 1 / scale  # a target's division may flush a tiny quotient to 0
    variance = xp.var(values, axes, ddof=1 if correction is None else correction, keepdims=True)
    spread = xp.sqrt(variance) if is_root else variance * inverse
    results = spread * inverse, xp.mean(values, axes, keepdims=True) * inverse
    return results if keepdim else [result.squeeze(axes) for result in results]


translates("var_mean.correction")(partial(_spread, False))
translates("std_mean.correction")(partial(_spread, True))
translates("var.correction")(lambda *args, **kwargs: _spread(False, *args, **kwargs)[0])
translates("std.correction")(lambda *args, **kwargs: _spread(True, *args, **kwargs)[0])


@translates("_softmax")
def _softmax(c: Context, x: Tracer, dim: int, half_to_float: bool) -> Tracer:
    return norms.softmax(c.wide(x), _axes(x, dim))


@translates("_log_softmax")
def _log_softmax(c: Context, x: Tracer, dim: int, half_to_float: bool) -> Tracer:
    return norms.log_softmax(c.wide(x), _axes(x, dim))


@translates("_safe_softmax")
def _safe_softmax(c: Context, x: Tracer, dim: int, dtype: torch.dtype | None = None) -> Tracer:
    return norms.masked_softmax(c.wide(x), _axes(x, dim))[0]


@translates("_softmax_backward_data")
def _softmax_backward(c: Context, grad: Tracer, y: Tracer, dim: int, input_dtype: torch.dtype) -> Tracer:
    grad, y = widened(grad), widened(y)
    return y * (grad - xp.sum(grad * y, _axes(y, dim), keepdims=True))


@translates("_log_softmax_backward_data")
def _log_softmax_backward(c: Context, grad: Tracer, y: Tracer, dim: int, input_dtype: torch.dtype) -> Tracer:
    grad, y = widened(grad), widened(y)
    return grad - xp.exp(y) * xp.sum(grad, _axes(y, dim), keepdims=True)


def _affine(c: Context, y: Tracer, weight: Maybe, bias: Maybe, shape: Sequence[int]) -> Tracer:
    return norms.affine(y, *(x if x is None else c.wide(x).reshape(shape) for x in (weight, bias)))


def _per_channel(x: Tracer) -> list[int]:
    return [x.shape[1], *[1] * (x.ndim - 2)]


@translates("native_layer_norm")
def _layer_norm(
    c: Context, x: Tracer, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> Results:
    if not math.prod(shape):
        raise UnsupportedError("the statistics of empty rows are PyTorch's to define")
    normed, mean, _, rstd = norms.standardised(c.wide(x), tuple(range(-len(shape), 0)), eps)
    return _affine(c, normed, weight, bias, shape), mean, rstd


@translates("native_layer_norm_backward")
def _layer_norm_backward(
    c: Context,
    grad: Tracer,
    x: Tracer,
    shape: Sequence[int],
    mean: Tracer,
    rstd: Tracer,
    weight: Maybe,
    *_: object,
) -> Results:
    inner, outer = tuple(range(-len(shape), 0)), tuple(range(x.ndim - len(shape)))
    grad, rstd = widened(grad), widened(rstd)
    normed, scaled = (widened(x) - mean) * rstd, grad if weight is None else grad * weight
    along_mean = xp.mean(scaled, inner, keepdims=True)
    along_normed = xp.mean(scaled * normed, inner, keepdims=True)
    grad_x = (scaled - along_mean - normed * along_normed) * rstd
    return grad_x, xp.sum(grad * normed, outer), xp.sum(grad, outer)


@translates("native_group_norm")
def _group_norm(
    c: Context,
    x: Tracer,
    weight: Maybe,
    bias: Maybe,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> Results:
    grouped = c.wide(x).reshape(batch, groups, channels // groups, area)
    normed, mean, _, rstd = norms.standardised(grouped, (2, 3), eps)
    y = _affine(c, normed.reshape(x.shape), weight, bias, _per_channel(x))
    return y, mean.reshape(batch, groups), rstd.reshape(batch, groups)


@translates("_native_batch_norm_legit_no_training")
def _batch_norm(
    c: Context,
    x: Tracer,
    weight: Maybe,
    bias: Maybe,
    mean: Tracer,
    variance: Tracer,
    momentum: float,
    eps: float,
) -> Results:
    shape = _per_channel(x)
    normed = (c.wide(x) - c.wide(mean).reshape(shape)) * rsqrt(c.wide(variance) + eps).reshape(shape)
    return _affine(c, normed, weight, bias, shape), c.full([0], 0), c.full([0], 0)
