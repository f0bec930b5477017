"""The integer operations of a body, on `digits`. The vector unit has no 64-bit type on every chip, so an
operand of one is moved as its two 32-bit words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilewright.ascend.kernels.fused import digits, formulas
from tilewright.ascend.kernels.fused.digits import EXACT, MOST_DIVISOR, Digit, Whole
from tilewright.ascend.kernels.fused.flow import Flow, Node, Prim
from tilewright.ir.dtypes import INT32, INT64, UINT16, UINT32, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.sizes import highest, lowest
from tilewright.ir.view import View

_WORD_BITS = 32
_ONE = digits.constant(1)

_EXACT: dict[Op, Callable[..., Whole]] = {
    Op.ADD: digits.add,
    Op.SUBTRACT: digits.subtract,
    Op.NEGATIVE: digits.negative,
    Op.ABS: digits.absolute,
    Op.MINIMUM: lambda a, b: digits.extreme(Prim.MIN, a, b),
    Op.MAXIMUM: lambda a, b: digits.extreme(Prim.MAX, a, b),
    Op.AND: digits.conjunction,
    Op.OR: lambda a, b: digits.subtract(digits.add(a, b), digits.conjunction(a, b)),
    Op.XOR: lambda a, b: digits.subtract(digits.add(a, b), digits.shifted_left(digits.conjunction(a, b), 1)),
    Op.NOT: lambda a: digits.subtract(digits.negative(a), _ONE),
}
"""Their results before they wrap around."""
COMPARISONS: dict[Op, Callable[[Whole, Whole], Digit]] = {
    Op.LESS: digits.is_less,
    Op.LESS_EQUAL: lambda a, b: digits.is_less(a, b, or_equal=True),
    Op.EQUAL: lambda a, b: Digit.of(1) - digits.differs(a, b),
    Op.NOT_EQUAL: digits.differs,
}
OPERATIONS = {
    *_EXACT,
    Op.MULTIPLY,
    Op.DIVIDE,
    Op.FLOOR_DIVIDE,
    Op.FMOD,
    Op.LEFT_SHIFT,
    Op.RIGHT_SHIFT,
    Op.SUM,
    Op.MAX,
    Op.MIN,
}


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def not_built(what: str) -> UnsupportedError:
    return UnsupportedError(f"Tilewright has no Ascend kernel for {what}: use target='cpu'")


def elementwise(op: Op, args: Sequence[Whole], dtype: DType) -> Whole:
    a, b = args[0], args[-1]
    low, high = digits.bounds(b)
    match op:
        case Op.MULTIPLY:
            result = digits.multiply(a, b, digits.digit_count(dtype))
        case Op.LEFT_SHIFT | Op.RIGHT_SHIFT:
            if low != high:
                raise not_built("a shift by a number of bits that is not a constant")
            shift = digits.shifted_left if op is Op.LEFT_SHIFT else digits.shifted_right
            result = shift(a, low if 0 <= low < 8 * dtype.itemsize else 8 * dtype.itemsize)
        case Op.DIVIDE | Op.FLOOR_DIVIDE | Op.FMOD:
            most = max(-low, high)
            if len(b) > 1 or not (most <= MOST_DIVISOR or (len(a) == 1 and a[0].most + most <= EXACT)):
                raise not_built(f"a division of {dtype} by what may exceed {MOST_DIVISOR}")
            quotient, rest = digits.divide(a, b[0])
            if op is Op.FLOOR_DIVIDE:  # one less where the remainder's sign is not the divisor's
                quotient = digits.subtract(quotient, ((rest[0] * b[0] * -1).clip(0, 1),))
            result = rest if op is Op.FMOD else quotient
        case _:
            result = _EXACT[op](*args)
    return digits.wrapped(result, dtype)


def summed(x: Whole, dtype: DType, count: int, reduce: Callable[[Digit], Node]) -> Whole:
    most = highest(count)
    if most > EXACT // 2 and not (len(x) == 1 and x[0].most * most <= EXACT):
        raise not_built(f"an exact sum of over {EXACT // 2:,} integers")
    return digits.wrapped(digits.total(x, lowest(count), most, reduce), dtype)


def from_float(x: Node, dtype: DType) -> Whole:
    """Towards zero. As in NumPy, the result for NaN, or for what no int64 holds, is not defined."""
    low, high, is_whole = _range_of(x)
    if not is_whole:
        x = x(Prim.FLOOR) if low >= 0 else formulas.copysign(abs(x)(Prim.FLOOR), x)
    limit = 2**63 if dtype.itemsize >= 4 else EXACT // 2
    whole = Digit(x, math.floor(max(low, -limit)), math.ceil(min(high, 2 * limit - 1)))
    return digits.wrapped((whole,) if whole.most <= EXACT else digits.carried((whole,)), dtype)


def _range_of(x: Node) -> tuple[float, float, bool]:
    """Its bounds as far as clips show them, and whether it is a whole number."""
    if x.constant is not None and math.isfinite(x.constant):
        return x.constant, x.constant, x.constant.is_integer()
    if x.op in (Prim.MIN, Prim.MAX):
        lows, highs, are_whole = zip(*map(_range_of, x.args), strict=True)
        pick = min if x.op is Prim.MIN else max
        return pick(lows), pick(highs), all(are_whole)
    if x.op in (Prim.FLOOR, Prim.RINT):
        low, high, _ = _range_of(x.args[0])
        return float(np.floor(low)), float(np.ceil(high)), True
    return 0 if x.op is Prim.ABS else -math.inf, math.inf, False


def to_float(flow: Flow, x: Whole) -> Node:
    """Correctly rounded for up to 32 bits, and within an ulp beyond."""
    total = digits.rounded(x if len(x) == 1 else digits.carried(x))
    node = flow.node(total.value)
    # A product may be -0.
    return node + 0.0 if total.low < 0 and node.op in (Prim.MUL, Prim.OR, Prim.MIN, Prim.MAX) else node


def of_loaded(node: Node, dtype: DType) -> Whole:
    """From a scalar, from the bits of a 32-bit integer, or from a narrower one that was converted."""
    if not node.form:
        return of_scalar(node, dtype)
    if dtype.itemsize == INT32.itemsize:
        return digits.wrapped(digits.from_word(node), dtype)
    limits = np.iinfo(np.int16 if dtype == UINT16 else dtype)  # Cast has no uint16
    return digits.wrapped((Digit(node, int(limits.min), int(limits.max)),), dtype)


def of_scalar(scalar: Node, dtype: DType) -> Whole:
    """The digits of an integer that the scalar unit holds."""
    limits, count = np.iinfo(dtype), digits.digit_count(dtype)
    *lower, top = (scalar.flow.make(Prim.DIGIT, (scalar,), scalar.form, (n, count)) for n in range(count))
    shift = digits.DIGIT_BITS * len(lower)
    last = Digit(top, int(limits.min) >> shift, int(limits.max) >> shift)
    return (*(Digit(node, 0, digits.BASE - 1) for node in lower), last)


def in_words(work: MapReduce) -> MapReduce:
    """The same work with two views of 32 bits for each of a 64-bit integer. They form a weave."""
    is_wide = [is_integer(view.dtype) and view.dtype.itemsize == 8 for view in work.views]
    if not any(is_wide):
        return work
    views, slots, body = list[View](), list[int](), list[Instruction]()
    for slot, view in enumerate(work.views):
        slots.append(len(views))
        lower = view._replace(dtype=INT32)
        views += [lower, lower.moved(INT32.itemsize)] if is_wide[slot] else [view]

    def add(op: Op, dtype: DType, level: Level, *args: int, slot: int = 0) -> int:
        body.append(Instruction(op, dtype, level, args, slot))
        return len(body) - 1

    word_bits = add(Op.CONSTANT, INT64, Level.UNIFORM, slot=len(work.constants))
    renamed: list[int] = []
    for op, dtype, level, args, slot in work.body:
        if op is not Op.LOAD or not is_wide[slot]:
            own_slot = slots[slot] if op is Op.LOAD else slot
            renamed.append(add(op, dtype, level, *(renamed[arg] for arg in args), slot=own_slot))
            continue
        low, high = (add(Op.LOAD, INT32, level, slot=word) for word in (slots[slot], slots[slot] + 1))
        low, high = (add(Op.CAST, INT64, level, word) for word in (add(Op.CAST, UINT32, level, low), high))
        whole = add(Op.ADD, INT64, level, low, add(Op.LEFT_SHIFT, INT64, level, high, word_bits))
        renamed.append(add(Op.CAST, dtype, level, whole))
    stores = []
    for slot, value in enumerate(renamed[value] for value in work.stores):
        if not is_wide[slot]:
            stores.append(value)
            continue
        level = body[value].level
        high = add(Op.RIGHT_SHIFT, INT64, level, add(Op.CAST, INT64, level, value), word_bits)
        stores += [add(Op.CAST, INT32, level, word) for word in (value, high)]
    constants = (*work.constants, _WORD_BITS)
    return replace(work, views=tuple(views), body=tuple(body), stores=tuple(stores), constants=constants)
