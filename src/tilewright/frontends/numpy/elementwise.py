"""Tracing rules for ufuncs and the other elementwise functions, with NumPy's promotion."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import cast

import ml_dtypes
import numpy as np

from tilewright.frontends.numpy.scalars import Symbol, computed, fits, is_number, pinned
from tilewright.frontends.numpy.trace import RULES, Trace, require_traceable, traces
from tilewright.frontends.numpy.tracer import DTypeLike, Operand, Tracer
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import (
    BOOL,
    BYTE_FLOATS,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW_FLOATS,
    UINT64,
    DType,
    as_dtype,
    promote,
    working_dtype,
)
from tilewright.ir.errors import TraceError
from tilewright.ir.ops import Op
from tilewright.ir.sizes import Size

_MAX_MULTIPLIED_EXPONENT = 16  # each multiplication rounds, so larger float powers go through log and exp


def _plain(operand: object) -> object:
    """A number of the operand's type, if it stands for one."""
    return operand.value if type(operand) is Symbol else 0 if type(operand) is Size else operand


def _is_weak(operand: object) -> bool:
    """Python's own numbers take the dtype of the array that they meet."""
    return type(_plain(operand)) in (int, float)


def common_dtype(trace: Trace, *operands: Operand) -> DType:
    """`np.result_type`, where a Python number widens no float array of 16 bits, not even bfloat16."""
    strong = [trace.lift(operand).dtype for operand in operands if not _is_weak(operand)]
    weak = [0 if type(_plain(operand)) is int else 0.0 for operand in operands if _is_weak(operand)]
    dtype = promote(*strong) if strong else BOOL
    if dtype in BYTE_FLOATS and float in map(type, weak):
        return FLOAT32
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


def _cosine_of_sine(x: _Term) -> _Term:
    return ((x.like(1) - x) * (x + 1))(Op.SQRT)


def _unless_huge(x: _Term, logarithm: _Term) -> _Term:
    """Long before x * x overflows, both inverse hyperbolic functions are log(2x)."""
    return logarithm.unless(x.like(1e9) < x, x(Op.LOG) + math.log(2))


def _arcsinh(x: _Term) -> _Term:
    size = x(Op.ABS)
    excess = size + size * size / ((size * size + 1)(Op.SQRT) + 1)
    return _unless_huge(size, excess(Op.LOG1P))(Op.COPYSIGN, x)


def _arccosh(x: _Term) -> _Term:
    return _unless_huge(x, (x - 1 + (x - 1)(Op.SQRT) * (x + 1)(Op.SQRT))(Op.LOG1P))


def _arctanh(x: _Term) -> _Term:
    size = x(Op.ABS)
    return ((size * 2 / (x.like(1) - size))(Op.LOG1P) * 0.5)(Op.COPYSIGN, x)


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
    "arctan": lambda x: x(Op.ARCTAN2, 1),
    "arcsin": lambda x: x(Op.ARCTAN2, _cosine_of_sine(x)),
    "arccos": lambda x: _cosine_of_sine(x)(Op.ARCTAN2, x),
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": _arctanh,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "heaviside": lambda x, y: x.unless(x < 0, 0).unless(x.like(0) < x, 1).unless(x(Op.EQUAL, 0), y),
    "conjugate": lambda x: x,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda x, y: _log_add_exp(x * math.log(2), y * math.log(2)) / math.log(2),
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
    "left_shift": Op.LEFT_SHIFT,
    "right_shift": Op.RIGHT_SHIFT,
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


_COMPARISONS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
# The last bit of an operand can change these results by any amount, so they see 16-bit values as stored.
_DISCONTINUOUS = frozenset(
    {*_COMPARISONS, "isnan", "isinf", "isfinite", "sign", "heaviside", "floor", "ceil", "trunc", "rint"}
    | {"fmod", "remainder", "floor_divide", "logical_and", "logical_or", "logical_xor", "logical_not"}
)


def _loop_dtypes(
    trace: Trace, name: str, operands: tuple[Operand, ...], dtype: DTypeLike | None
) -> tuple[DType, DType]:
    """The dtypes of the operands and of the result, as NumPy chooses them."""
    common = common_dtype(trace, *operands) if dtype is None else require_traceable(as_dtype(dtype))
    stand_in = FLOAT16 if common in NARROW_FLOATS else common
    try:
        *taken, given = getattr(np, name, np.exp).resolve_dtypes((*[stand_in] * len(operands), None))
    except TypeError:
        raise TraceError(f"NumPy's {name} is not defined for dtype {common}") from None
    inner = common if taken[0] == stand_in else taken[0]
    if given == BOOL and inner.kind in "iu" and any(map(_is_weak, operands)):
        inner = _comparable_integers(trace, operands)
    return inner, common if given == stand_in else given


def _comparable_integers(trace: Trace, operands: tuple[Operand, ...]) -> DType:
    """A comparison takes any Python integer. int32 is enough for most, and has twice the lanes."""
    (dtype,) = [trace.lift(x).dtype for x in operands if not _is_weak(x)] or [INT64]
    is_small = all(type(x) in (int, Size) and abs(cast(int, x)) < 2**31 for x in operands if _is_weak(x))
    return INT32 if is_small and np.can_cast(dtype, INT32) else INT64 if np.can_cast(dtype, INT64) else dtype


def _as_stored(trace: Trace, operand: Operand, dtype: DType) -> Operand:
    """The operand of a function in `dtype`, rounded to 16 bits wherever NumPy would have."""
    if type(operand) is Tracer:
        return Tracer(trace, operand.rounded(), operand.dtype)
    if type(operand) is Size and dtype in FLOATS:
        return trace.converted(operand, dtype).astype(dtype)
    is_narrowed = _is_weak(operand) and working_dtype(dtype) != dtype
    return computed(_rounded_number, operand, dtype) if is_narrowed else operand


def _rounded_number(number: float, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(np.array(float(number)).astype(dtype))


def _ufunc(name: str, trace: Trace, *operands: Operand, dtype: DTypeLike | None = None) -> Tracer:
    inner, result = _loop_dtypes(trace, name, operands, dtype)
    if name in _DISCONTINUOUS:
        operands = tuple(_as_stored(trace, operand, inner) for operand in operands)
    first, *rest = (_Term(trace.nodes, trace.node(operand, inner)) for operand in operands)
    formula = _FORMULAS[name]
    return Tracer(
        trace, (first(formula, *rest) if isinstance(formula, Op) else formula(first, *rest)).node, result
    )


def _compare(name: str, trace: Trace, x: Operand, y: Operand, *, dtype: DTypeLike | None = None) -> Tracer:
    """Integers are compared exactly, even if no dtype holds both."""
    for order in (1, -1):
        own, other = (x, y)[::order]
        if _is_weak(own) or (array := trace.lift(own)).dtype.kind not in "iu":
            continue
        if type(_plain(other)) is int:
            if not pinned(computed(fits, other, _comparable_integers(trace, (x, y)))):
                sign = 1 if pinned(computed(operator.gt, other, 0)) else -1
                outcome = _COMPARISONS[name](*(0, sign)[::order])
                return Tracer(trace, trace.node(outcome, BOOL, array.shape), BOOL)
        elif (
            array.dtype == UINT64 and not _is_weak(other) and (signed := trace.lift(other)).dtype.kind == "i"
        ):
            unsigned = _ufunc(name, trace, *(array, trace.converted(signed, UINT64))[::order])
            return _where(trace, signed < 0, _COMPARISONS[name](*(0, -1)[::order]), unsigned)
    return _ufunc(name, trace, x, y)


RULES.update({name: partial(_compare if name in _COMPARISONS else _ufunc, name) for name in _FORMULAS})


@traces("divmod")
def _divmod(trace: Trace, x: Operand, y: Operand) -> tuple[Tracer, Tracer]:
    return _ufunc("floor_divide", trace, x, y), _ufunc("remainder", trace, x, y)


@traces("power")
def _power(trace: Trace, base: Operand, exponent: Operand) -> Tracer:
    dtype, _ = _loop_dtypes(trace, "power", (base, exponent), None)
    x = _Term(trace.nodes, trace.node(base, dtype))
    if not x.is_float or isinstance(exponent, int):
        exponent = pinned(exponent)
    number = float(exponent) if is_number(exponent) and type(exponent) is not Symbol else math.nan
    if number.is_integer() and (abs(number) <= _MAX_MULTIPLIED_EXPONENT if x.is_float else number >= 0):
        whole = abs(exponent if isinstance(exponent, int) else int(number))
        result = _whole_power(x.reciprocal() if number < 0 else x, whole)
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


@traces("float_power")
def _float_power(trace: Trace, base: Operand, exponent: Operand) -> Tracer:
    return _power(trace, trace.converted(base, FLOAT64), exponent)


def _outer(name: str, trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    return trace.apply(name, a.reshape(a.shape + (1,) * b.ndim), b)


RULES.update(
    {
        f"{name}.outer": partial(_outer, name)
        for name in (*_FORMULAS, "power")
        if getattr(getattr(np, name, None), "nin", 1) == 2
    }
)


@traces("where")
def _where(trace: Trace, condition: Tracer, x: Operand, y: Operand) -> Tracer:
    dtype = common_dtype(trace, x, y)
    operands = trace.node(condition, BOOL), trace.node(x, dtype), trace.node(y, dtype)
    return Tracer(trace, trace.nodes.elementwise(Op.WHERE, *operands), dtype)


@traces("clip")
def _clip(
    trace: Trace,
    a: Tracer,
    a_min: Operand | None = None,
    a_max: Operand | None = None,
    *,
    min: Operand | None = None,
    max: Operand | None = None,
) -> Tracer:
    result = a.copy()
    for name, bound in (
        ("maximum", min if a_min is None else a_min),
        ("minimum", max if a_max is None else a_max),
    ):
        if type(_plain(bound)) is int and result.dtype.kind in "iu":
            bound = computed(_saturated, bound, result.dtype)
        result = result if bound is None else trace.apply(name, result, bound)
    return result


def _saturated(number: int, dtype: DType) -> int:
    return sorted((np.iinfo(dtype).min, number, np.iinfo(dtype).max))[1]


@traces("round", "around")
def _round(trace: Trace, a: Tracer, decimals: int = 0) -> Tracer:
    if a.dtype not in FLOATS and decimals < 0:
        raise TraceError("rounding integers to tens or more cannot be traced")
    if a.dtype not in FLOATS:
        return a.copy()
    if not decimals:
        return trace.apply("rint", a)
    # The scaled value stays in the working precision, where it cannot overflow 16 bits.
    wide, scale = _astype(trace, _astype(trace, a, a.dtype), working_dtype(a.dtype)), 10.0**decimals
    return trace.converted(trace.apply("rint", wide * scale) / scale, a.dtype)


@traces("nan_to_num")
def _nan_to_num(
    trace: Trace,
    x: Tracer,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Operand | None = None,
    neginf: Operand | None = None,
) -> Tracer:
    if x.dtype not in FLOATS:
        return x.copy() if copy else x
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    result = x
    for is_special, number in (
        (x != x, nan),
        (x == math.inf, largest if posinf is None else posinf),
        (x == -math.inf, -largest if neginf is None else neginf),
    ):
        result = _where(trace, is_special, trace.converted(number, x.dtype), result)
    if not copy:
        x.overwrite(result.node)
    return result if copy else x


@traces("astype")
def _astype(trace: Trace, x: Tracer, dtype: DTypeLike, *, copy: bool = True) -> Tracer:
    """An explicit cast always rounds, even to the dtype that the value has in name."""
    dtype = require_traceable(as_dtype(dtype))
    node = trace.nodes.cast(x.node if dtype in FLOATS else x.rounded(), dtype)
    if copy or dtype != x.dtype:
        return Tracer(trace, node, dtype)
    if node is not x.node:  # an array that is not yet rounded is an intermediate
        x.storage.node = trace.nodes.cast(trace.contents(x.storage), dtype)
    return x


@traces("result_type")
def _result_type(trace: Trace, *operands: Operand | DTypeLike) -> DType:
    return common_dtype(
        trace, *(np.zeros((), x) if isinstance(x, type | np.dtype | str) else x for x in operands)
    )
