"""Tracing rules for ufuncs and the other elementwise functions, with NumPy's promotion."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.frontends.numpy.scalars import Symbol, is_number, pinned
from tilewright.frontends.numpy.tracer import RULES, Trace, Tracer, require_traceable, traces
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    DType,
    as_dtype,
    promote,
)
from tilewright.ir.errors import TraceError
from tilewright.ir.ops import Op

_MAX_MULTIPLIED_EXPONENT = 16  # each multiplication rounds, so larger float powers go through log and exp


def _plain(operand: Any) -> Any:
    return operand.value if type(operand) is Symbol else operand


def _is_weak(operand: Any) -> bool:
    """Python's own numbers take the dtype of the array that they meet."""
    return type(_plain(operand)) in (int, float)


def common_dtype(trace: Trace, *operands: Any) -> DType:
    """`np.result_type`, where a Python number never widens a float array, not even bfloat16."""
    strong = [trace.lift(operand).dtype for operand in operands if not _is_weak(operand)]
    weak = [type(_plain(operand))() for operand in operands if _is_weak(operand)]
    dtype = promote(*strong) if strong else BOOL
    return dtype if dtype in FLOATS else np.result_type(dtype, *weak)


class _Term:
    """A node with operators, so that composed functions read as formulas. Numbers take its dtype."""

    def __init__(self, nodes: Nodes, node: Node) -> None:
        self.nodes = nodes
        self.node = node

    def _operand(self, value: "_Term | float") -> Node:
        return value.node if isinstance(value, _Term) else self.nodes.constant(value, self.node.dtype)

    def __call__(self, op: Op, *others: "_Term | float") -> "_Term":
        return _Term(self.nodes, self.nodes.elementwise(op, self.node, *map(self._operand, others)))

    def like(self, number: float) -> "_Term":
        return _Term(self.nodes, self.nodes.constant(number, self.node.dtype, self.node.shape))

    def unless(self, mask: "_Term", other: "_Term | float") -> "_Term":
        return _Term(self.nodes, self.nodes.elementwise(Op.WHERE, mask.node, self._operand(other), self.node))

    @property
    def is_float(self) -> bool:
        return self.node.dtype in FLOATS

    @property
    def truth(self) -> "_Term":
        return _Term(self.nodes, self.nodes.cast(self.node, BOOL))

    def __add__(self, other: "_Term | float") -> "_Term":
        return self(Op.OR if self.node.dtype == BOOL else Op.ADD, other)

    def __sub__(self, other: "_Term | float") -> "_Term":
        return self(Op.SUBTRACT, other)

    def __mul__(self, other: "_Term | float") -> "_Term":
        return self(Op.AND if self.node.dtype == BOOL else Op.MULTIPLY, other)

    def __truediv__(self, other: "_Term | float") -> "_Term":
        return self(Op.DIVIDE, other)

    def __neg__(self) -> "_Term":
        return self(Op.NEGATIVE)

    def __lt__(self, other: "_Term | float") -> "_Term":
        return self(Op.LESS, other)

    def reciprocal(self) -> "_Term":
        return _Term(self.nodes, self._operand(1)) / self


def _rounds_wrong_way(remainder: _Term, divisor: _Term) -> _Term:
    """Whether a quotient that was rounded toward zero is one more than the floor."""
    return remainder(Op.NOT_EQUAL, 0) * (remainder < 0)(Op.XOR, divisor < 0)


def _remainder(x: _Term, y: _Term) -> _Term:
    if not x.is_float:
        return (x - x(Op.FLOOR_DIVIDE, y) * y).unless(y(Op.EQUAL, 0), 0)
    rest = x(Op.FMOD, y)
    return rest.unless(_rounds_wrong_way(rest, y), rest + y)(Op.COPYSIGN, y)


def _floor_divide(x: _Term, y: _Term) -> _Term:
    if not x.is_float:
        return x(Op.FLOOR_DIVIDE, y)
    rest = x(Op.FMOD, y)
    quotient = ((x - rest) / y)(Op.RINT)
    floored = quotient.unless(_rounds_wrong_way(rest, y), quotient - 1)
    return floored.unless(y(Op.EQUAL, 0), x / y)


def _log_add_exp(x: _Term, y: _Term) -> _Term:
    total = x(Op.MAXIMUM, y) + (-(x - y)(Op.ABS))(Op.EXP)(Op.LOG1P)
    return total.unless(x(Op.EQUAL, y), x + math.log(2))  # equal infinities have no difference


def _cosh(x: _Term) -> _Term:
    root = (x(Op.ABS) * 0.5)(Op.EXP)  # exp(x) itself overflows a little before the result does
    return root * 0.5 * root + (-x(Op.ABS))(Op.EXP) * 0.5


def _if_float(formula: Callable[[_Term], _Term]) -> Callable[[_Term], _Term]:
    return lambda x: formula(x) if x.is_float else x


# Each is given its operands in the dtype of NumPy's loop for that ufunc.
_FORMULAS: dict[str, Op | Callable[..., _Term]] = {
    "add": _Term.__add__,
    "multiply": _Term.__mul__,
    "square": lambda x: x * x,
    "reciprocal": _Term.reciprocal,
    "positive": lambda x: x,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "absolute": Op.ABS,
    "fabs": Op.ABS,
    "sign": lambda x: x.unless(x < 0, x.like(0) - 1).unless(x.like(0) < x, 1),
    "fmax": lambda x, y: x(Op.MAXIMUM, y).unless(x(Op.NOT_EQUAL, x), y).unless(y(Op.NOT_EQUAL, y), x),
    "fmin": lambda x, y: x(Op.MINIMUM, y).unless(x(Op.NOT_EQUAL, x), y).unless(y(Op.NOT_EQUAL, y), x),
    "floor": _if_float(lambda x: x(Op.FLOOR)),
    "ceil": _if_float(lambda x: -(-x)(Op.FLOOR)),
    "trunc": _if_float(lambda x: x(Op.ABS)(Op.FLOOR)(Op.COPYSIGN, x)),
    "tan": lambda x: x(Op.SIN) / x(Op.COS),
    "sinh": lambda x: x(Op.TANH) * _cosh(x),
    "cosh": _cosh,
    "logaddexp": _log_add_exp,
    "greater": lambda x, y: y < x,
    "greater_equal": lambda x, y: y(Op.LESS_EQUAL, x),
    "isnan": lambda x: x(Op.NOT_EQUAL, x),
    "isinf": lambda x: x(Op.ABS)(Op.EQUAL, math.inf) if x.is_float else x(Op.NOT_EQUAL, x),
    "isfinite": lambda x: x(Op.ABS) < math.inf if x.is_float else x(Op.EQUAL, x),
    "signbit": lambda x: x.like(1)(Op.COPYSIGN, x) < 0,
    "logical_and": lambda x, y: x.truth(Op.AND, y.truth),
    "logical_or": lambda x, y: x.truth(Op.OR, y.truth),
    "logical_xor": lambda x, y: x.truth(Op.XOR, y.truth),
    "logical_not": lambda x: x.truth(Op.NOT),
    "bitwise_and": Op.AND,
    "bitwise_or": Op.OR,
    "bitwise_xor": Op.XOR,
    "invert": Op.NOT,
    # These are not NumPy's, and promote as its exp does.
    "rsqrt": Op.RSQRT,
    "erf": Op.ERF,
    "expit": lambda x: ((-x)(Op.EXP) + 1).reciprocal(),
}
_FORMULAS |= {
    op.value: op
    for op in (
        *(Op.SUBTRACT, Op.DIVIDE, Op.FMOD, Op.MINIMUM, Op.MAXIMUM, Op.COPYSIGN, Op.NEGATIVE, Op.RINT),
        *(Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.SIN, Op.COS),
        *(Op.EXP2, Op.LOG2, Op.LOG10, Op.CBRT, Op.HYPOT, Op.ARCTAN2),
        *(Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL),
    )
}


def _loop_dtypes(trace: Trace, name: str, operands: tuple[Any, ...], dtype: Any) -> tuple[DType, DType]:
    """The dtypes of the operands and of the result, as NumPy chooses them."""
    common = common_dtype(trace, *operands) if dtype is None else require_traceable(as_dtype(dtype))
    stand_in = FLOAT16 if common == BFLOAT16 else common
    try:
        *taken, given = getattr(np, name, np.exp).resolve_dtypes((*[stand_in] * len(operands), None))
    except TypeError:
        raise TraceError(f"NumPy's {name} is not defined for dtype {common}") from None
    inner = common if taken[0] == stand_in else taken[0]
    if given == BOOL and inner.kind in "iu" and any(map(_is_weak, operands)):
        inner = _comparable_integers(trace, operands)
    return inner, common if given == stand_in else given


def _comparable_integers(trace: Trace, operands: tuple[Any, ...]) -> DType:
    """A comparison takes any Python integer. int32 is enough for most, and has twice the lanes."""
    (dtype,) = [trace.lift(x).dtype for x in operands if not _is_weak(x)] or [INT64]
    is_small = all(type(x) is int and abs(x) < 2**31 for x in operands if _is_weak(x))
    return INT32 if is_small and np.can_cast(dtype, INT32) else INT64 if np.can_cast(dtype, INT64) else dtype


def _ufunc(name: str, trace: Trace, *operands: Any, dtype: Any = None) -> Tracer:
    inner, result = _loop_dtypes(trace, name, operands, dtype)
    first, *rest = (_Term(trace.nodes, trace.node(operand, inner)) for operand in operands)
    formula = _FORMULAS[name]
    return Tracer(
        trace, (first(formula, *rest) if isinstance(formula, Op) else formula(first, *rest)).node, result
    )


RULES.update({name: partial(_ufunc, name) for name in _FORMULAS})


@traces("power")
def _power(trace: Trace, base: Any, exponent: Any) -> Tracer:
    dtype, _ = _loop_dtypes(trace, "power", (base, exponent), None)
    x = _Term(trace.nodes, trace.node(base, dtype))
    if not x.is_float or isinstance(exponent, int):
        exponent = pinned(exponent)
    number = float(exponent) if is_number(exponent) and type(exponent) is not Symbol else math.nan
    if number.is_integer() and (abs(number) <= _MAX_MULTIPLIED_EXPONENT if x.is_float else number >= 0):
        result = _whole_power(x.reciprocal() if number < 0 else x, abs(int(exponent)))
    elif not x.is_float:
        raise TraceError(
            "an integer array can be raised only to a non-negative number: convert it to a float"
        )
    elif abs(number) == 0.5:
        result = x(Op.SQRT if number > 0 else Op.RSQRT)
    else:
        result = x(Op.POWER, _Term(trace.nodes, trace.node(exponent, dtype)))
    return Tracer(trace, result.node, dtype)


def _whole_power(x: _Term, exponent: int) -> _Term:
    factors = []
    for bit in range(exponent.bit_length()):
        factors += [x] * (exponent >> bit & 1)
        x = x * x
    return reduce(_Term.__mul__, factors) if factors else x.like(1)


@traces("where")
def _where(trace: Trace, condition: Any, x: Any, y: Any) -> Tracer:
    dtype = common_dtype(trace, x, y)
    mask = trace.nodes.cast(trace.lift(condition).node, BOOL)
    return Tracer(
        trace, trace.nodes.elementwise(Op.WHERE, mask, trace.node(x, dtype), trace.node(y, dtype)), dtype
    )


@traces("clip")
def _clip(
    trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    result = _copy(trace, a)
    for name, bound in (
        ("maximum", min if a_min is None else a_min),
        ("minimum", max if a_max is None else a_max),
    ):
        if type(_plain(bound)) is int and result.dtype.kind in "iu":
            limits = np.iinfo(result.dtype)
            bound = sorted((limits.min, pinned(bound), limits.max))[1]
        result = result if bound is None else trace.apply(name, result, bound)
    return result


@traces("round", "around")
def _round(trace: Trace, a: Any, decimals: int = 0) -> Any:
    x = _copy(trace, a)
    if x.dtype not in FLOATS and decimals < 0:
        raise TraceError("rounding integers to tens or more cannot be traced")
    if x.dtype not in FLOATS:
        return x
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


@traces("nan_to_num")
def _nan_to_num(trace: Trace, x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype not in FLOATS:
        return _copy(trace, x)
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    finite = np.where(x == math.inf, largest if posinf is None else posinf, np.where(x != x, nan, x))
    return np.where(x == -math.inf, -largest if neginf is None else neginf, finite)


@traces("astype")
def _astype(trace: Trace, x: Any, dtype: Any, *, copy: bool = True) -> Tracer:
    """An explicit cast always rounds, even to the dtype that the value has in name."""
    dtype = require_traceable(as_dtype(dtype))
    source = trace.lift(x)
    node = trace.nodes.cast(source.node, dtype)
    if copy or dtype != source.dtype:
        return Tracer(trace, node, dtype)
    return source if node is source.node else source.view_as(node)


@traces("copy")
def _copy(trace: Trace, a: Any, order: str = "K") -> Tracer:
    x = trace.lift(a)
    return Tracer(trace, x.node, x.dtype)


@traces("full_like")
def _full_like(trace: Trace, a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    like = trace.lift(a)
    filling = _astype(trace, fill_value, like.dtype if dtype is None else dtype)
    return _copy(trace, np.broadcast_to(filling, like.shape if shape is None else shape))


def _filled_like(number: int, trace: Trace, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(trace, a, number, dtype, shape=shape)


RULES.update({f"{name}_like": partial(_filled_like, name == "ones") for name in ("zeros", "ones", "empty")})


@traces("result_type")
def _result_type(trace: Trace, *operands: Any) -> DType:
    return common_dtype(
        trace, *(np.zeros((), x) if isinstance(x, type | np.dtype | str) else x for x in operands)
    )


@traces("matmul")
def _matmul(trace: Trace, a: Any, b: Any) -> Tracer:
    dtype = common_dtype(trace, *(operands := (trace.lift(a), trace.lift(b))))
    if dtype not in FLOATS:
        raise TraceError(f"a product of dtype {dtype} cannot be fused: convert its operands to a float type")
    # A product widens its own operands, but only to float64 if one of them has that type.
    widest = FLOAT64 if dtype == FLOAT64 else FLOAT32
    left, right = (x.node if x.dtype in FLOATS else trace.nodes.cast(x.node, widest) for x in operands)
    return Tracer(trace, trace.nodes.matmul(left, right, dtype), dtype)


@traces("dot")
def _dot(trace: Trace, a: Any, b: Any) -> Tracer:
    if trace.lift(b).ndim > 2:
        raise TraceError("dot with a second operand of rank 3 or more cannot be traced: use @")
    return _matmul(trace, a, b)


@traces("outer")
def _outer(trace: Trace, a: Any, b: Any) -> Any:
    return trace.lift(a).reshape(-1, 1) * trace.lift(b).reshape(-1)
