"""Integers of any width as float32 digits, so that one set of instructions computes every dtype.

A float32 is exact up to 2^24. An integer is a list of digits to the base 2^16, the lowest first, each with
bounds that are known when the kernel is planned. Carries are made only when the bounds call for them, so
most integers, such as 8-bit data, counts and positions, stay one digit and cost what floats do.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilewright.ascend.kernels.fused.flow import Node, Prim
from tilewright.ir.dtypes import DType

DIGIT_BITS = 16
BASE = 1 << DIGIT_BITS
EXACT = 1 << 24
_BYTE = 256
MOST_DIVISOR = 1 << 15
"""Of a long division, whose remainder and next byte must be exact together."""


@dataclass(frozen=True)
class Digit:
    """A whole number from `low` to `high`. If those are equal it needs no node."""

    node: Node | None
    low: int
    high: int

    @staticmethod
    def of(value: Digit | int) -> Digit:
        return value if isinstance(value, Digit) else Digit(None, value, value)

    @property
    def value(self) -> Node | float:
        return self.low if self.node is None or self.low == self.high else self.node

    @property
    def most(self) -> int:
        return max(-self.low, self.high)

    def apply(self, op: Prim, other: Digit, low: int, high: int) -> Digit:
        if low == high:
            return Digit.of(low)
        node = self.node or other.node
        assert node is not None
        return Digit(node.flow.apply(op, self.value, other.value), low, high)

    def within(self, low: int, high: int) -> Digit:
        """With the bounds that the arithmetic ensures, where they are closer than its operands' show."""
        return Digit(self.node, max(low, self.low), min(high, self.high))

    def __add__(self, term: Digit | int) -> Digit:
        other = Digit.of(term)
        if not (self.most and other.most):
            return self if self.most else other
        return self.apply(Prim.ADD, other, self.low + other.low, self.high + other.high)

    def __sub__(self, term: Digit | int) -> Digit:
        other = Digit.of(term)
        if self.low == self.high:
            return other * -1 + self
        return (
            self.apply(Prim.SUB, other, self.low - other.high, self.high - other.low) if other.most else self
        )

    def __mul__(self, factor: Digit | int) -> Digit:
        other = Digit.of(factor)
        if 1 in (self.value, other.value):
            return other if self.value == 1 else self
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return self.apply(Prim.MUL, other, min(corners), max(corners))

    def clip(self, low: int, high: int) -> Digit:
        raised = self if self.low >= low else self.extreme(Prim.MAX, Digit.of(low))
        return raised if raised.high <= high else raised.extreme(Prim.MIN, Digit.of(high))

    def extreme(self, op: Prim, other: Digit) -> Digit:
        pick = max if op is Prim.MAX else min
        return self.apply(op, other, pick(self.low, other.low), pick(self.high, other.high))

    def split(self, unit: int) -> tuple[Digit, Digit]:
        """The floor of the quotient by a power of two, and the remainder."""
        low, high = self.low // unit, self.high // unit
        if unit == 1:
            return self, Digit.of(0)
        quotient = Digit.of(low)
        if self.node is not None and low != high:
            quotient = Digit((self.node * (1 / unit))(Prim.FLOOR), low, high)
        return quotient, (self - quotient * unit).within(0, unit - 1)


Whole: TypeAlias = tuple[Digit, ...]
_ZERO = Digit.of(0)


def constant(number: int) -> Whole:
    return (
        (Digit.of(number),) if abs(number) <= EXACT else (Digit.of(number % BASE), *constant(number // BASE))
    )


def bounds(x: Whole) -> tuple[int, int]:
    return sum(d.low * BASE**n for n, d in enumerate(x)), sum(d.high * BASE**n for n, d in enumerate(x))


def digit_count(dtype: DType) -> int:
    return max(1, 8 * dtype.itemsize // DIGIT_BITS)


def carried(x: Whole, count: int = 1) -> Whole:
    """At least so many digits. All but the last are from 0 to 2^16 - 1, and that has the sign."""
    digits, carry = list[Digit](), _ZERO
    for digit in x:
        upper, lower = digit.split(BASE) if digit.most + carry.most > EXACT else (_ZERO, digit)
        if len(digits) + 1 == len(x) >= count and (lower + carry).most <= BASE and not upper.most:
            return (*digits, lower + carry)
        carry, rest = (lower + carry).split(BASE)
        digits.append(rest)
        carry += upper
    return (*digits, *carried((carry,), count - len(digits)))


def shortened(x: Whole) -> Whole:
    """With as few digits as are exact."""
    while len(x) > 1 and x[-1].most * BASE + x[-2].most <= EXACT and (not x[-1].most or len(x) == 2):
        x = (*x[:-2], x[-1] * BASE + x[-2])
    return x


def wrapped(x: Whole, dtype: DType) -> Whole:
    """What is left of it in that type, as C has it."""
    least, most, (low, high) = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), bounds(x)
    if least <= low and high <= most:
        return shortened(x)
    count, size = digit_count(dtype), min(BASE, most - least + 1)
    *lower, top = x[:1] if count == 1 and x[0].most < EXACT - BASE else carried(x, count)[:count]
    offset = size // 2 * (least < 0)
    if not -offset <= top.low <= top.high < size - offset:
        top = (top + offset).split(size)[1] - offset
    return shortened((*lower, top))


def _pairs(a: Whole, b: Whole) -> list[tuple[Digit, Digit]]:
    """Digits whose sums and differences are exact."""
    pairs = list(itertools.zip_longest(a, b, fillvalue=_ZERO))
    limit = EXACT if len(pairs) == 1 else EXACT // 2
    if all(x.most + y.most <= limit for x, y in pairs):
        return pairs
    return list(itertools.zip_longest(carried(a), carried(b), fillvalue=_ZERO))


def add(a: Whole, b: Whole) -> Whole:
    return tuple(x + y for x, y in _pairs(a, b))


def subtract(a: Whole, b: Whole) -> Whole:
    return tuple(x - y for x, y in _pairs(a, b))


def negative(x: Whole) -> Whole:
    return tuple(digit * -1 for digit in x)


def rounded(x: Whole) -> Digit:
    """As one float. It is exact up to 2^24, and has the right sign beyond."""
    total = _ZERO
    for digit in reversed(x):
        total = total * BASE + digit
    return total


def is_less(a: Whole, b: Whole, *, or_equal: bool = False) -> Digit:
    """1 or 0."""
    return (rounded(subtract(b, a)) + or_equal).clip(0, 1)


def differs(a: Whole, b: Whole) -> Digit:
    distance = rounded(subtract(a, b)).clip(-1, 1)
    return (distance * distance).within(0, 1)


def select(condition: Digit, a: Whole, b: Whole) -> Whole:
    """`a` where the condition is 1, and `b` where it is 0."""
    pairs = _pairs(a, b)
    return tuple(((x - y) * condition + y).within(min(x.low, y.low), max(x.high, y.high)) for x, y in pairs)


def extreme(op: Prim, a: Whole, b: Whole) -> Whole:
    if len(a) == len(b) == 1:
        return (a[0].extreme(op, b[0]),)
    return select(is_less(b, a), a, b) if op is Prim.MAX else select(is_less(b, a), b, a)


def absolute(x: Whole) -> Whole:
    if len(x) == 1 and x[0].node is not None:
        return (Digit(abs(x[0].node), 0, x[0].most),)
    return tuple(digit * _sign(x) for digit in x)


def _sign(x: Whole) -> Digit:
    """-1 or 1."""
    return is_less(x, (_ZERO,)) * -2 + 1


def multiply(a: Whole, b: Whole, count: int) -> Whole:
    """Right in its first `count` digits. A digit times a byte is exact."""
    if len(a) == len(b) == 1 and a[0].most * b[0].most <= EXACT:
        return (a[0] * b[0],)
    sums = [_ZERO] * (count + 1)
    for (i, x), (j, y) in itertools.product(enumerate(carried(a)), enumerate(carried(b))):
        if i + j < count:
            upper, lower = (byte * x for byte in y.split(_BYTE))
            (carry, rest), (more, byte) = lower.split(BASE), upper.split(_BYTE)
            sums[i + j] += rest + byte * _BYTE
            sums[i + j + 1] += carry + more
    return tuple(sums[:count])


def shifted_left(x: Whole, bits: int) -> Whole:
    places, factor = bits // DIGIT_BITS, 1 << bits % DIGIT_BITS
    if any(digit.most * factor > EXACT for digit in x):
        halves = [digit.split(BASE // factor) for digit in carried(x)]
        x = add(tuple(lower * factor for _, lower in halves), (_ZERO, *(upper for upper, _ in halves)))
        factor = 1
    return (*[_ZERO] * places, *(digit * factor for digit in x))


def shifted_right(x: Whole, bits: int) -> Whole:
    if len(x) == 1:
        return (x[0].split(1 << bits)[0],)
    places, unit = bits // DIGIT_BITS, 1 << bits % DIGIT_BITS
    halves = [digit.split(unit) for digit in carried(x, places + 1)[places:]]
    above = [*(lower * (BASE // unit) for _, lower in halves[1:]), _ZERO]
    return tuple(upper + rest for (upper, _), rest in zip(halves, above, strict=True))


def conjunction(a: Whole, b: Whole) -> Whole:
    """a & b, digit by digit as int32, which extends the last one's sign."""
    if max(len(a), len(b)) > 1:
        count = max(len(carried(a)), len(carried(b)))
        a, b = carried(a, count), carried(b, count)
    return tuple(itertools.starmap(_conjunction, zip(a, b, strict=True)))


def _conjunction(a: Digit, b: Digit) -> Digit:
    if a.node is None or a.low == a.high:
        a, b = b, a
    if a.node is None or a.low == a.high:
        return Digit.of(a.low & b.low)
    if b.low == b.high >= 0 and not b.low & (b.low + 1):
        return a.split(b.low + 1)[1]
    other = a.node.flow.bits(b.low) if b.node is None or b.low == b.high else b.node(Prim.TO_INT)
    node, reach = a.node(Prim.TO_INT)(Prim.AND, other)(Prim.FROM_INT), max(a.most, b.most) - 1
    if highs := [digit.high for digit in (a, b) if digit.low >= 0]:
        return Digit(node, 0, min(highs))
    return Digit(node, -(1 << reach.bit_length()), max(a.high, b.high))


def divide(a: Whole, b: Digit) -> tuple[Whole, Whole]:
    """The quotient towards zero and the remainder, as C has them; both 0 for a divisor of 0.

    Either `a` is one digit, or the divisor is within `MOST_DIVISOR`.
    """
    (size,), pieces = absolute((b,)), absolute(a)
    divisor, sign = size.clip(1, size.high or 1), _sign(a) * size.clip(0, 1)
    if len(a) == 1 and a[0].most + b.most <= EXACT:
        quotient, rest = _divide_digit(pieces[0], divisor)
        return (quotient * (sign * _sign((b,))),), (rest * sign,)
    quotients, rest = [], _ZERO
    for digit in reversed(carried(pieces)):
        upper, lower = digit.within(0, BASE).split(_BYTE)
        first, rest = _divide_digit(rest * _BYTE + upper, divisor)
        second, rest = _divide_digit(rest * _BYTE + lower, divisor)
        quotients.append((first * _BYTE + second).within(0, BASE) * (sign * _sign((b,))))
    return tuple(reversed(quotients)), (rest * sign,)


def _divide_digit(a: Digit, b: Digit) -> tuple[Digit, Digit]:
    """The chip's quotient may be an ulp off, and so its floor by one either way."""
    node = a.node or b.node
    if node is None or a.high < b.low:
        return Digit.of(a.low // b.low), a - a.low // b.low * b.low
    guess = Digit(node.flow.apply(Prim.DIV, a.value, b.value)(Prim.FLOOR), -1, a.high + 1)
    rest = a - guess * b
    step = (rest - b + 1).clip(0, 1) + rest.clip(-1, 0)
    return (guess + step).within(0, a.high // b.low), (rest - step * b).within(0, min(a.high, b.high - 1))


Reduce: TypeAlias = Callable[[Digit], Node]


def total(x: Whole, fewest: int, count: int, add_up: Reduce) -> Whole:
    """The sum of `fewest` to `count` of them, in pieces so narrow that each one's sum is exact."""

    def summed(piece: Digit) -> Whole:
        low, high = min(piece.low * fewest, piece.low * count), max(piece.high * fewest, piece.high * count)
        return constant(low) if low == high else (Digit(add_up(piece), low, high),)

    if len(x) == 1 and x[0].most * count <= EXACT:
        return summed(x[0])
    bits, result = (EXACT // count).bit_length() - 1, constant(0)
    for place, digit in enumerate(carried(x)):
        shift = DIGIT_BITS * place
        while digit.most * count > EXACT:
            digit, piece = digit.split(1 << bits)
            result, shift = add(result, shifted_left(summed(piece), shift)), shift + bits
        result = add(result, shifted_left(summed(digit), shift))
    return result


def extremum(op: Prim, x: Whole, find: Callable[[Node], Node]) -> tuple[Whole, Node | None]:
    """The greatest or the least of a row, and what is 0 for the elements that equal it and else 1 or more.

    It takes a sweep for each digit, in which those that lag so far are put beyond the digit's range.
    """
    found, lag = list[Digit](), None
    for digit in reversed(x if len(x) == 1 else carried(x)):
        if (rival := digit.node) is not None and digit.low != digit.high:
            if lag is not None:
                rival = lag.multiply_add(-2 * BASE if op is Prim.MAX else 2 * BASE, rival)
            digit = Digit(best := find(rival), digit.low, digit.high)
            lag = best - rival if op is Prim.MAX else rival - best
        found.append(digit)
    return tuple(reversed(found)), lag


def from_word(bits: Node) -> Whole:
    """The digits of an int32."""
    upper = (bits & 0xFFFF_0000)(Prim.FROM_INT) * (1 / BASE)
    return Digit((bits & 0xFFFF)(Prim.FROM_INT), 0, BASE - 1), Digit(upper, -BASE // 2, BASE // 2 - 1)


def word_parts(x: Whole) -> Sequence[Digit]:
    """One or two floats whose bits as int32 have no overlap, and together are those of an int32."""
    if len(x) == 1:
        return x
    lower, *upper = carried(x)
    return lower, rounded(tuple(upper)) * BASE
