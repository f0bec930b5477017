"""Rules for elementwise operators and their gradients."""

import operator
from collections.abc import Callable
from functools import partial

import torch

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import BOOL, FLOATS, as_dtype
from tilewright.ir.sizes import Size
from tilewright.library import activations
from tilewright.library.traced import Operand, rounded, xp
from tilewright.torch_backend.rules.context import Context, translates

Formula = Callable[..., Tracer]


def _scaled(x: Tracer, factor: float) -> Tracer:
    return x if factor == 1 else x * factor


def _addcmul(x: Tracer, y: Tracer, z: Tracer, value: float = 1) -> Tracer:
    return x + _scaled(y, value if x.dtype in FLOATS else int(value)) * z


def _clamp(x: Tracer, low: Operand | None = None, high: Operand | None = None) -> Tracer:
    x = x if low is None else xp.maximum(x, low)
    return x if high is None else xp.minimum(x, high)


def _lerp(start: Tracer, end: Tracer, weight: Operand) -> Tracer:
    """From the nearer end, so that both ends are exact."""
    return xp.where(
        weight * weight < 0.25, start + (end - start) * weight, end - (end - start) * (1 - weight)
    )


def _glu(x: Tracer, dim: int = -1) -> Tracer:
    value, gate = xp.split(x, 2, dim)
    return value * activations.sigmoid(gate)


def _sign(x: Tracer) -> Tracer:
    return x if x.dtype == BOOL else xp.where(x != x, 0, xp.sign(x))


# Each formula gets its tensors in the result's working precision, and Python's numbers as they are.
_FORMULAS: dict[str, Formula] = {
    "add.Tensor add.Scalar": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub.Tensor sub.Scalar": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub.Scalar rsub.Tensor": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": xp.power,
    "lerp.Scalar lerp.Tensor": _lerp,
    "addcmul": _addcmul,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "clamp clamp.Tensor clamp_min": _clamp,
    "clamp_max": xp.minimum,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    **{
        f"bitwise_{side}_shift.Tensor bitwise_{side}_shift.Tensor_Scalar {name}.Tensor {name}.Scalar": shift
        for side, name, shift in (
            ("left", "__lshift__", operator.lshift),
            ("right", "__rshift__", operator.rshift),
        )
    },
    "bitwise_not": operator.invert,
    "neg": operator.neg,
    "atan2": xp.arctan2,
    "sign sgn": _sign,
    "relu": lambda x: xp.maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: xp.where(x > 0, x, x * slope),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "celu": lambda x, alpha=1: activations.elu(x, alpha, 1, 1 / alpha),
    "glu": _glu,
    "silu": lambda x: x / (1 + xp.exp(-x)),
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "threshold_backward": lambda grad, x, threshold: xp.where(x <= threshold, 0, grad),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    **{
        name: getattr(activations, name)
        for name in (
            *("rsqrt", "erf", "sigmoid", "softplus", "mish", "elu"),
            *("silu_backward", "gelu", "gelu_backward"),
        )
    },
    **{
        name: getattr(xp, name)
        for name in (
            *("abs", "maximum", "minimum", "reciprocal", "sqrt", "hypot"),
            *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "tanh", "sin", "cos", "tan"),
            *("logical_and", "logical_or", "logical_xor", "logical_not"),
        )
    },
}


def _pointwise(formula: Formula, c: Context, first: Operand, *others: object, **kwargs: object) -> Tracer:
    """The first operand is made a tensor even if it is a number, as all the others may be numbers too."""
    return formula(c.wide(first), *(c.wide(x) if isinstance(x, Tracer) else x for x in others), **kwargs)


for _names, _formula in _FORMULAS.items():
    translates(*_names.split())(partial(_pointwise, _formula))


def _to_whole(function: Formula, c: Context, x: Tracer) -> Tracer:
    """A 16-bit value is rounded first, since its last bit can move the answer by 1."""
    return function(c.wide(rounded(x)))


for _name in ("floor", "ceil", "trunc", "round"):
    translates(_name)(partial(_to_whole, getattr(xp, _name)))


def _compare(comparison: Formula, c: Context, *operands: Operand) -> Tracer:
    """Both sides are rounded to their common dtype first, since a last bit decides the answer."""
    dtype = as_dtype(torch.result_type(*map(_stand_in, operands)))
    common = Context(c.trace, dtype)
    return comparison(
        *(common.wide(rounded(x) if isinstance(x, Tracer) else x).astype(dtype) for x in operands)
    )


def _stand_in(x: Operand) -> torch.Tensor | float:
    """What PyTorch's promotion needs to know of an operand: its dtype, and whether its rank is 0."""
    if not isinstance(x, Tracer):
        return 0 if isinstance(x, Size) else x
    return torch.empty((0,) * min(x.ndim, 1), dtype=getattr(torch, x.dtype.name), device="meta")


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    translates(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, getattr(operator, _name)))

translates("isnan")(lambda c, x: xp.isnan(x))
translates("isinf")(lambda c, x: xp.isinf(rounded(x)))


@translates("where.self")
def _where(c: Context, condition: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return xp.where(condition, c.wide(x), c.wide(y))


@translates("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(c: Context, x: Tracer, mask: Tracer, value: Operand) -> Tracer:
    return _where(c, mask, c.full((), value), x)
