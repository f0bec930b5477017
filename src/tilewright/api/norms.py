"""The norm operators, and the functions that NumPy lacks. Each is a traced formula, not a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.api.dispatch import Operator
from tilewright.compiler.targets import Target
from tilewright.frontends.numpy import Tracer
from tilewright.frontends.numpy.reductions import moments
from tilewright.ir.dtypes import require_float, working_dtype
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import as_axes, as_integers
from tilewright.runtime.arrays import Array

Axes = int | Sequence[int] | None


def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    return_stats: bool = False,
    out: Array = None,
    target: Target = "cpu",
) -> Any:
    """(x - mean) / sqrt(var + eps) * weight + bias, over `axis`. `weight` and `bias` have those axes' shape.

    With `return_stats` the result is (y, mean, var, rstd). The statistics keep their dims, and are float32,
    or float64 for float64. `out` is then an array for y, or a tuple of four.
    """
    inputs = (x,) if weight is None else (x, weight)
    statics = axis if type(axis) is int else _hashable(axis), weight is not None, return_stats
    return _LAYER_NORM(inputs if bias is None else (*inputs, bias), statics, (eps,), out, target)


def rms_norm(
    x: Array,
    weight: Array = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    out: Array = None,
    target: Target = "cpu",
) -> Array:
    """x / sqrt(mean(x * x) + eps) * weight, over `axis`. `weight` has those axes' shape."""
    return _RMS_NORM((x,) if weight is None else (x, weight), _hashable(axis), (eps,), out, target)


def softmax(x: Array, axis: Axes = -1, *, out: Array = None, target: Target = "cpu") -> Array:
    """exp(x) / sum(exp(x)) over `axis`, without overflow."""
    return _SOFTMAX((x,), _hashable(axis), (), out, target)


def log_softmax(x: Array, axis: Axes = -1, *, out: Array = None, target: Target = "cpu") -> Array:
    """x - log(sum(exp(x))) over `axis`, without overflow."""
    return _LOG_SOFTMAX((x,), _hashable(axis), (), out, target)


def rsqrt(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """1 / sqrt(x)."""
    return _RSQRT((x,), "rsqrt", (), out, target)


def erf(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """The error function."""
    return _ERF((x,), "erf", (), out, target)


def sigmoid(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """1 / (1 + exp(-x))."""
    return _SIGMOID((x,), "expit", (), out, target)


def _hashable(axis: Axes) -> Axes:
    return axis if axis is None or type(axis) is int else as_integers("axis", axis)


def _widened(x: Tracer) -> Any:
    require_float("x", x.dtype)
    return x.astype(working_dtype(x.dtype))


def _as_result(y: Tracer, x: Tracer) -> Tracer:
    """`y` in the dtype of `x`. Inside a larger function, that does not yet round it to 16 bits."""
    return Tracer(x.trace, x.trace.node(y, x.dtype), x.dtype)


def _along(name: str, parameter: Tracer, x: Tracer, axes: tuple[int, ...]) -> Any:
    """A parameter that has the shape of x's `axes`, in x's order, made to broadcast against x."""
    require_float(name, parameter.dtype)
    expected = tuple(x.shape[axis] for axis in sorted(axes))
    if parameter.shape != expected:
        raise ArgumentError(
            f"{name} has shape {list(parameter.shape)}, and must have {list(expected)}: "
            f"that of axes {sorted(axes)} of x, whose shape is {list(x.shape)}"
        )
    return parameter.reshape([extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])


def _layer_norm(arrays: Sequence[Tracer], statics: Any, scalars: Sequence[Any]) -> Any:
    (x, *parameters), (axis, has_weight, return_stats) = arrays, statics
    axes = as_axes(axis, x.ndim)
    centred, mean, variance = moments(_widened(x), axes)
    rstd = rsqrt(variance + _epsilon(x, *scalars))
    y = centred * rstd
    if has_weight:
        y = y * _along("weight", parameters.pop(0), x, axes)
    if parameters:
        y = y + _along("bias", parameters.pop(), x, axes)
    return (_as_result(y, x), mean, variance, rstd) if return_stats else _as_result(y, x)


def _rms_norm(arrays: Sequence[Tracer], axis: Any, scalars: Sequence[Any]) -> Any:
    x, *weight = arrays
    axes, wide = as_axes(axis, x.ndim), _widened(x)
    y = wide * rsqrt(np.mean(wide * wide, axes, keepdims=True) + _epsilon(x, *scalars))
    return _as_result(y * _along("weight", weight[0], x, axes) if weight else y, x)


def _epsilon(x: Tracer, eps: Any) -> Tracer:
    """In the working precision, whatever kind of number it came as."""
    dtype = working_dtype(x.dtype)
    return Tracer(x.trace, x.trace.node(eps, dtype), dtype)


def _below_maximum(x: Tracer, axis: Any) -> Any:
    wide = _widened(x)
    as_axes(axis, x.ndim)
    return wide - np.max(wide, axis, keepdims=True) if x.size else wide


def _softmax(arrays: Sequence[Tracer], axis: Any, scalars: Sequence[Any]) -> Any:
    weights = np.exp(_below_maximum(arrays[0], axis))
    # The sum is from 1 to the row's length, so its reciprocal is safe, and saves a division per element.
    return _as_result(weights * (1 / np.sum(weights, axis, keepdims=True)), arrays[0])


def _log_softmax(arrays: Sequence[Tracer], axis: Any, scalars: Sequence[Any]) -> Any:
    shifted = _below_maximum(arrays[0], axis)
    return _as_result(shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True)), arrays[0])


def _elementwise(arrays: Sequence[Tracer], name: Any, scalars: Sequence[Any]) -> Any:
    return arrays[0].trace.apply(name, *arrays)


_LAYER_NORM = Operator("layer_norm", formula=_layer_norm)
_RMS_NORM = Operator("rms_norm", formula=_rms_norm)
_SOFTMAX = Operator("softmax", formula=_softmax)
_LOG_SOFTMAX = Operator("log_softmax", formula=_log_softmax)
_RSQRT, _ERF, _SIGMOID = (Operator(name, formula=_elementwise) for name in ("rsqrt", "erf", "sigmoid"))
