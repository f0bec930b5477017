"""Rules for elementwise operators and their gradients."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tilewright.api.norms import erf, rsqrt, sigmoid
from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import BOOL, FLOATS, as_dtype
from tilewright.torch_backend.rules.context import Context, rounded, translates

_TANH_GELU_SCALE, _TANH_GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _addcmul(x: Any, y: Any, z: Any, value: float = 1) -> Any:
    return x + _scaled(y, value if x.dtype in FLOATS else int(value)) * z


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _tanh_gate(x: Any) -> Any:
    """(1 + tanh(u)) / 2, which is sigmoid(2u)."""
    return sigmoid(x * (2 * _TANH_GELU_SCALE + 2 * _TANH_GELU_SCALE * _TANH_GELU_CUBIC * (x * x)))


def _normal_cdf(x: Any) -> Any:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _gelu(x: Any, *, approximate: str = "none") -> Any:
    return x * (_tanh_gate(x) if approximate == "tanh" else _normal_cdf(x))


def _gelu_backward(grad: Any, x: Any, *, approximate: str = "none") -> Any:
    if approximate == "tanh":
        gate, slope = _tanh_gate(x), 2 * _TANH_GELU_SCALE * (1 + 3 * _TANH_GELU_CUBIC * (x * x))
        return grad * (gate + x * gate * (1 - gate) * slope)
    return grad * (_normal_cdf(x) + x * np.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi)))


def _silu_backward(grad: Any, x: Any) -> Any:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return np.where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _sign(x: Any) -> Any:
    return x if x.dtype == BOOL else np.where(x != x, 0, np.sign(x))


# Each formula gets its tensors in the result's working precision, and Python's numbers as they are.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub.Tensor": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub.Scalar rsub.Tensor": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": np.power,
    "addcmul": _addcmul,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "clamp clamp.Tensor clamp_min": _clamp,
    "clamp_max": np.minimum,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "bitwise_and.Tensor": operator.and_,
    "bitwise_or.Tensor": operator.or_,
    "bitwise_xor.Tensor": operator.xor,
    "bitwise_not": operator.invert,
    "neg": operator.neg,
    "sign sgn": _sign,
    "rsqrt": rsqrt,
    "erf": erf,
    "sigmoid": sigmoid,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: np.where(x > 0, x, x * slope),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "softplus": _softplus,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: np.where(x <= threshold, 0, grad),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    **{
        name: getattr(np, name)
        for name in (
            *("abs", "maximum", "minimum", "reciprocal", "sqrt"),
            *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos"),
            *("logical_and", "logical_or", "logical_xor", "logical_not"),
        )
    },
}


def _pointwise(formula: Callable[..., Any], c: Context, first: Any, *others: Any, **kwargs: Any) -> Any:
    """The first operand is made a tensor even if it is a number, as all the others may be numbers too."""
    return formula(c.wide(first), *(c.wide(x) if isinstance(x, Tracer) else x for x in others), **kwargs)


for _names, _formula in _FORMULAS.items():
    translates(*_names.split())(partial(_pointwise, _formula))


def _to_whole(function: Callable[[Any], Any], c: Context, x: Any) -> Any:
    """A 16-bit value is rounded first, since its last bit can move the answer by 1."""
    return function(c.wide(rounded(x)))


for _name in ("floor", "ceil", "trunc", "round"):
    translates(_name)(partial(_to_whole, getattr(np, _name)))


def _compare(comparison: Callable[[Any, Any], Any], c: Context, *operands: Any) -> Any:
    """Both sides are rounded to their common dtype first, since a last bit decides the answer."""
    dtype = as_dtype(torch.result_type(*map(_stand_in, operands)))
    common = Context(c.trace, dtype)
    return comparison(
        *(common.wide(rounded(x) if isinstance(x, Tracer) else x).astype(dtype) for x in operands)
    )


def _stand_in(x: Any) -> Any:
    """What PyTorch's promotion needs to know of an operand: its dtype, and whether its rank is 0."""
    if not isinstance(x, Tracer):
        return x
    return torch.empty((0,) * min(x.ndim, 1), dtype=getattr(torch, x.dtype.name), device="meta")


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, getattr(operator, _name)))

translates("isnan")(lambda c, x: np.isnan(x))
translates("isinf")(lambda c, x: np.isinf(rounded(x)))


@translates("where.self")
def _where(c: Context, condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, c.wide(x), c.wide(y))


@translates("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(c: Context, x: Any, mask: Any, value: Any) -> Any:
    return _where(c, mask, c.full((), value), x)
