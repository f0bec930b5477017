"""The norm operators, and the functions that NumPy lacks. Each is a traced formula, not a kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.api.dispatch import Operator
from tilewright.compiler.targets import Target
from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import require_float, working_dtype
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import as_axes, as_integers
from tilewright.library import activations, norms
from tilewright.library.traced import widened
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


def logsumexp(
    x: Array, axis: Axes = -1, *, keepdims: bool = False, out: Array = None, target: Target = "cpu"
) -> Array:
    """log(sum(exp(x))) over `axis`, without overflow."""
    return _LOGSUMEXP((x,), (_hashable(axis), bool(keepdims)), (), out, target)


def rsqrt(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """1 / sqrt(x)."""
    return _RSQRT((x,), (), (), out, target)


def erf(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """The error function."""
    return _ERF((x,), (), (), out, target)


def sigmoid(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """1 / (1 + exp(-x))."""
    return _SIGMOID((x,), (), (), out, target)


def _hashable(axis: Axes) -> Axes:
    return axis if axis is None or type(axis) is int else as_integers("axis", axis)


def _widened(x: Tracer) -> Tracer:
    require_float("x", x.dtype)
    return widened(x)


def _as_result(y: Tracer, x: Tracer) -> Tracer:
    """`y` in the dtype of `x`. Inside a larger function, that does not yet round it to 16 bits."""
    return Tracer(x.trace, x.trace.node(y, x.dtype), x.dtype)


def _along(name: str, parameter: Tracer, x: Tracer, axes: tuple[int, ...]) -> Tracer:
    """A parameter that has the shape of x's `axes`, in x's order, made to broadcast against x."""
    require_float(name, parameter.dtype)
    expected = tuple(x.shape[axis] for axis in sorted(axes))
    if parameter.shape != expected:
        raise ArgumentError(
            f"{name} has shape {list(parameter.shape)}, and must have {list(expected)}: "
            f"that of axes {sorted(axes)} of x, whose shape is {list(x.shape)}"
        )
    return parameter.reshape([extent if axis in axes else 1 for axis, extent in enumerate(x.shape)])


def _layer_norm(arrays: Sequence[Tracer], statics: tuple[Axes, bool, bool], eps: Sequence[float]) -> object:
    (x, *parameters), (axis, has_weight, return_stats) = arrays, statics
    axes = as_axes(axis, x.ndim)
    y, *statistics = norms.standardised(_widened(x), axes, _epsilon(x, *eps))
    weight = _along("weight", parameters.pop(0), x, axes) if has_weight else None
    y = _as_result(norms.affine(y, weight, _along("bias", parameters[0], x, axes) if parameters else None), x)
    return (y, *statistics) if return_stats else y


def _rms_norm(arrays: Sequence[Tracer], axis: Axes, eps: Sequence[float]) -> Tracer:
    x, *weight = arrays
    axes = as_axes(axis, x.ndim)
    y = norms.rms_normalised(_widened(x), axes, _epsilon(x, *eps))
    return _as_result(y * _along("weight", weight[0], x, axes) if weight else y, x)


def _epsilon(x: Tracer, eps: float) -> Tracer:
    """In the working precision, whatever kind of number it came as."""
    dtype = working_dtype(x.dtype)
    return Tracer(x.trace, x.trace.node(eps, dtype), dtype)


def _over_axes(formula: Callable[..., Tracer], arrays: Sequence[Tracer], axis: Axes, _: object) -> Tracer:
    (x,) = arrays
    return _as_result(formula(_widened(x), as_axes(axis, x.ndim)), x)


def _logsumexp(arrays: Sequence[Tracer], statics: tuple[Axes, bool], _: object) -> Tracer:
    axis, keepdims = statics
    total = _over_axes(norms.logsumexp, arrays, axis, ())
    return total if keepdims else total.squeeze(as_axes(axis, total.ndim))


_LAYER_NORM = Operator("layer_norm", formula=_layer_norm)
_RMS_NORM = Operator("rms_norm", formula=_rms_norm)
_SOFTMAX = Operator("softmax", formula=partial(_over_axes, norms.softmax))
_LOG_SOFTMAX = Operator("log_softmax", formula=partial(_over_axes, norms.log_softmax))
_LOGSUMEXP = Operator("logsumexp", formula=_logsumexp)
_RSQRT = Operator("rsqrt", formula=lambda arrays, *_: activations.rsqrt(*arrays))
_ERF = Operator("erf", formula=lambda arrays, *_: activations.erf(*arrays))
_SIGMOID = Operator("sigmoid", formula=lambda arrays, *_: activations.sigmoid(*arrays))
