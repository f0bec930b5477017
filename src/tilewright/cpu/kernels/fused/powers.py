"""Vector pow, cbrt and hypot. Each is exact wherever its true value is representable.

For that, the error before the last rounding must be well below half a unit. float32 has float64 to work in,
and float64 has pairs.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

from tilewright.cpu.builder import Value, convert
from tilewright.cpu.kernels.fused.series import economised, horner
from tilewright.cpu.kernels.fused.transcendentals import (
    FORMATS,
    LN2,
    MAX_ATANH_SQUARE,
    exp,
    exp2,
    exp2_series,
    log,
    log2,
    round_product,
    scale,
    split_exponent,
)
from tilewright.ir.dtypes import FLOAT32, FLOAT64


def _leading_half(x: Value) -> Value:
    """x rounded to half its bits, so that the product of two such is exact (Veltkamp)."""
    spread = x * (2.0 ** (FORMATS[x.dtype].fraction_bits // 2 + 1) + 1)
    return spread - (spread - x)


@dataclass(frozen=True, eq=False)
class _Pair:
    """A float64, and a much smaller one that holds what it lost."""

    high: Value
    low: Value

    @classmethod
    def of(cls, x: Value) -> _Pair:
        return cls(x, x.builder.const(0.0, FLOAT64))

    @classmethod
    def product(cls, x: Value, y: Value) -> _Pair:
        b, rounded = x.builder, x * y
        if b.isa.has_fma:
            return cls(rounded, b.intrinsic("fma", x, y, -rounded))
        x_high, y_high = _leading_half(x), _leading_half(y)
        x_low, y_low = x - x_high, y - y_high
        return cls(rounded, x_high * y_high - rounded + x_high * y_low + x_low * y_high + x_low * y_low)

    def __add__(self, smaller: _Pair) -> _Pair:
        """This term must be the greater, or 0."""
        high = self.high + smaller.high
        return _Pair(high, (smaller.high - (high - self.high)) + (self.low + smaller.low))

    def __radd__(self, greater: Fraction) -> _Pair:
        high = float(greater)
        parts = (self.high.builder.const(x, FLOAT64) for x in (high, float(greater - Fraction(high))))
        return _Pair(*parts) + self

    def __mul__(self, other: _Pair) -> _Pair:
        b, leading = self.high.builder, _Pair.product(self.high, other.high)
        return _Pair(leading.high, b.fma(self.high, other.low, b.fma(self.low, other.high, leading.low)))


def _log2_series(power: int) -> Fraction:
    return 2 / LN2 / (2 * power + 1)


def _log2_tail(power: int) -> Fraction:
    return _log2_series(power + 2)


def _exp2_tail(power: int) -> Fraction:
    return exp2_series(power + 3)


def _precise_log2(x: Value) -> _Pair:
    """To about 2^-64, relative, for a positive and finite x."""
    k, f = split_exponent(x)
    divisor = Fraction(2) + _Pair.of(f)
    inverse = 1.0 / divisor.high
    rough = _Pair.of(f * inverse)
    back = rough * divisor
    s = _Pair(rough.high, (f - back.high - back.low) * inverse)
    square = s * s
    tail = square.high * horner(square.high, economised(_log2_tail, 0, MAX_ATANH_SQUARE, 7))
    return _Pair.of(k) + s * (_log2_series(0) + square * (_log2_series(1) + _Pair.of(tail)))


def _precise_exp2(x: _Pair) -> Value:
    b = x.high.builder
    bounded = b.clamp(x.high, -1080.0, 1030.0)
    n = round_product(bounded, 1.0)
    r = _Pair.of(bounded - n.real) + _Pair.of(b.select(bounded.eq(x.high), x.low, 0.0))
    total = _Pair.of(r.high * horner(r.high, economised(_exp2_tail, -0.5, 0.5, 9)))
    total = exp2_series(0) + r * (exp2_series(1) + r * (exp2_series(2) + total))
    return scale(total.high + total.low, n)


def _positive_power(x: Value, y: Value) -> Value:
    b = x.builder
    if x.dtype == FLOAT32:
        return convert(exp(convert(y, FLOAT64) * log(convert(x, FLOAT64))), FLOAT32)
    # Every base but 1 has overflowed long before this exponent, and pairs cannot hold an infinity.
    result = _precise_exp2(_Pair.of(b.clamp(y, -(2.0**70), 2.0**70)) * _precise_log2(x))
    limit = b.select(y < 0.0, 1.0 / x, b.select(y.eq(y), x, y))
    return b.select((x > 0.0) & (x < math.inf), result, limit)


def power(x: Value, y: Value) -> Value:
    """With C's special cases."""
    b = x.builder
    size = b.intrinsic("fabs", x)
    result = b.select(y.eq(0.0) | x.eq(1.0) | (size.eq(1.0) & y.eq(y)), 1.0, _positive_power(size, y))
    is_whole = b.intrinsic("floor", y).eq(y)
    is_odd = is_whole & b.intrinsic("floor", y * 0.5).ne(y * 0.5)
    result = b.select(is_odd, b.intrinsic("copysign", result, x), result)
    return b.select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)


def cbrt(x: Value) -> Value:
    """A short guess, which is the root itself if that is exact, and one step of Halley's method."""
    b = x.builder
    size = b.intrinsic("fabs", x)
    guess = _leading_half(exp2(log2(size) * (1 / 3)))
    other = size / (guess * guess)
    root = b.fma(guess, (other - guess) / (guess + guess + other), guess)
    return b.select((size > 0.0) & (size < math.inf), b.intrinsic("copysign", root, x), x)


def hypot(x: Value, y: Value) -> Value:
    b = x.builder
    first, second = (b.intrinsic("fabs", convert(side, FLOAT64)) for side in (x, y))
    if x.dtype == FLOAT32:
        result = b.intrinsic("sqrt", b.fma(first, first, second * second))
    else:
        result = _precise_hypot(b.maximum(first, second), b.minimum(second, first))
    return convert(b.select(first.eq(math.inf) | second.eq(math.inf), math.inf, result), x.dtype)


def _precise_hypot(long: Value, short: Value) -> Value:
    """Scaled so that the squares stay in range, and with one step of Newton's method."""
    b = long.builder
    factor = b.select(long > 2.0**400, 2.0**-700, b.select(long < 2.0**-400, b.const(2.0**700, FLOAT64), 1.0))
    total = _Pair.product(long * factor, long * factor) + _Pair.product(short * factor, short * factor)
    root = b.intrinsic("sqrt", total.high)
    back = _Pair.product(root, root)
    missing = (total.high - back.high) + (total.low - back.low)
    return b.select(root.eq(0.0), 0.0, (root + missing / (root + root)) / factor)
