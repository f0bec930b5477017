"""Each operation of a fused kernel, on vectors, and about what it costs."""

import operator
from collections.abc import Callable
from functools import partial

from tilewright.cpu.builder import Value, convert
from tilewright.cpu.kernels.fused import angles, division, powers, transcendentals
from tilewright.ir.dtypes import BOOL, FLOATS, DType, unsigned
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op


def _maximum(x: Value, y: Value) -> Value:
    return _with_nan_of(x, x.builder.maximum(x, y))


def _minimum(x: Value, y: Value) -> Value:
    return _with_nan_of(x, x.builder.minimum(x, y))


def _with_nan_of(x: Value, result: Value) -> Value:
    """Setting every bit makes a NaN. A select would be merged with the comparison into a slow blend."""
    if not x.is_float:
        return result
    bits = unsigned(x.dtype.itemsize)
    return (result.bitcast(bits) | -convert(x.ne(x), bits)).bitcast(x.dtype)


def _absolute(x: Value) -> Value:
    if x.is_float:
        return x.builder.intrinsic("fabs", x)
    return x.builder.maximum(x, -x) if x.dtype.kind == "i" else x


def _fmod(x: Value, y: Value) -> Value:
    return x.like(x.builder.ir.frem(x.ir, y.ir))


def _shift(x: Value, count: Value, *, to_left: bool) -> Value:
    """As in NumPy, a count that is negative or past the width shifts every bit out."""
    b, last = x.builder, 8 * x.dtype.itemsize - 1
    size = count.bitcast(unsigned(x.dtype.itemsize))
    bounded = b.minimum(size, last).bitcast(x.dtype)
    if x.dtype.kind == "i" and not to_left:
        return x >> bounded
    return b.select(size > last, 0, x << bounded if to_left else x >> bounded)


def _bitcast(x: Value, dtype: DType) -> Value:
    """A boolean is a byte only in memory."""
    return convert(x, dtype) if BOOL in (x.dtype, dtype) else x.bitcast(dtype)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].builder.intrinsic(name, *operands)


# With each, its cost in simple vector instructions.
_OPERATIONS: dict[Op, tuple[Callable[..., Value], int]] = {
    Op.WHERE: (lambda mask, x, y: mask.builder.select(mask, x, y), 1),
    Op.ADD: (operator.add, 1),
    Op.SUBTRACT: (operator.sub, 1),
    Op.MULTIPLY: (operator.mul, 1),
    Op.DIVIDE: (operator.truediv, 10),
    Op.FMOD: (_fmod, 200),
    Op.POWER: (powers.power, 120),
    Op.HYPOT: (powers.hypot, 50),
    Op.ARCTAN2: (angles.arctan2, 45),
    Op.MINIMUM: (_minimum, 3),
    Op.MAXIMUM: (_maximum, 3),
    Op.COPYSIGN: (_intrinsic("copysign"), 1),
    Op.NEGATIVE: (operator.neg, 1),
    Op.ABS: (_absolute, 1),
    Op.SQRT: (_intrinsic("sqrt"), 12),
    Op.RSQRT: (lambda x: 1.0 / x.builder.intrinsic("sqrt", x), 22),
    Op.CBRT: (powers.cbrt, 75),
    Op.EXP: (transcendentals.exp, 15),
    Op.EXP2: (transcendentals.exp2, 15),
    Op.EXPM1: (transcendentals.expm1, 20),
    Op.LOG: (transcendentals.log, 30),
    Op.LOG2: (transcendentals.log2, 30),
    Op.LOG10: (transcendentals.log10, 30),
    Op.LOG1P: (transcendentals.log1p, 45),
    Op.TANH: (transcendentals.tanh, 25),
    Op.ERF: (transcendentals.erf, 25),
    Op.SIN: (angles.sin, 40),
    Op.COS: (angles.cos, 40),
    Op.FLOOR: (_intrinsic("floor"), 1),
    Op.RINT: (_intrinsic("rint"), 1),
    Op.AND: (operator.and_, 1),
    Op.OR: (operator.or_, 1),
    Op.XOR: (operator.xor, 1),
    Op.NOT: (operator.invert, 1),
    Op.LEFT_SHIFT: (partial(_shift, to_left=True), 2),
    Op.RIGHT_SHIFT: (partial(_shift, to_left=False), 2),
    Op.LESS: (operator.lt, 1),
    Op.LESS_EQUAL: (operator.le, 1),
    Op.EQUAL: (Value.eq, 1),
    Op.NOT_EQUAL: (Value.ne, 1),
}


def is_integer_division(op: Op, dtype: DType) -> bool:
    return op in (Op.DIVIDE, Op.FLOOR_DIVIDE, Op.FMOD) and dtype not in FLOATS


def apply(op: Op, dtype: DType, *operands: Value, divisor: division.Divisor | None = None) -> Value:
    """`divisor` is the last operand, if it has been prepared for dividing by."""
    if is_integer_division(op, dtype):
        return division.divide(op, operands[0], operands[1], divisor)
    if op is Op.BITCAST:
        return _bitcast(operands[0], dtype)
    return convert(operands[0], dtype) if op is Op.CAST else _OPERATIONS[op][0](*operands)


def cost(op: Op, dtype: DType) -> int:
    """Loads and casts count as one. What stays in a register for a whole row is free."""
    if op in (Op.BROADCAST, Op.CONSTANT, Op.SCALAR):
        return 0
    if is_integer_division(op, dtype):
        return 14
    if op in ACCESSES or op in (Op.CAST, Op.BITCAST):
        return 1
    return _OPERATIONS[op.combiner if op in REDUCTIONS else op][1]


def combiner(reduction: Op) -> Callable[[Value, Value], Value]:
    return _OPERATIONS[reduction.combiner][0]
