"""Integer division on vectors, for which processors have no instruction. A divisor of 0 gives 0."""

from tilewright.cpu.builder import Value, convert
from tilewright.ir.dtypes import FLOAT32, FLOAT64, unsigned
from tilewright.ir.ops import Op


def divide(op: Op, x: Value, y: Value, divisor: "Divisor | None" = None) -> Value:
    """Each division, from one of magnitudes. `divisor` is `y`, if that has been prepared."""
    b = x.builder

    def quotient(size: Value) -> Value:
        bits = size.bitcast(unsigned(x.dtype.itemsize))
        return (divisor.quotient(bits) if divisor else _quotient(bits, _magnitude(y))).bitcast(x.dtype)

    if op is Op.FMOD:
        return b.select(y.eq(0), 0, x - divide(Op.DIVIDE, x, y, divisor) * y)
    if x.dtype.kind == "u":
        return quotient(x)
    if op is Op.DIVIDE:
        whole = quotient(_magnitude(x))
        return b.select((x ^ y) < 0, -whole, whole)
    # With both signs flipped if need be, y is positive, and then floor(x / y) is ~(~x / y) for a negative x.
    flip = y >> 8 * x.dtype.itemsize - 1
    is_negative = (x ^ flip) < b.select(y.eq(0), 1 << 8 * x.dtype.itemsize - 1, flip)
    x = (x ^ flip) - flip
    whole = quotient(b.select(is_negative, ~x, x))
    return b.select(is_negative, ~whole, whole)


def _quotient(x: Value, y: Value) -> Value:
    """A float with bits to spare divides exactly enough. Only 64-bit lanes are divided one by one."""
    b = x.builder
    divisor = b.maximum(y, 1)
    if x.dtype.itemsize == 8:
        return b.select(y.eq(0), 0, x // divisor)
    real = FLOAT64 if x.dtype.itemsize == 4 else FLOAT32
    ratio = convert(x, real) / convert(divisor, real)
    return b.select(y.eq(0), 0, x.like(b.ir.fptoui(ratio.ir, x.ir.type)))  # in range, so left unchecked


class Divisor:
    """A scalar that divides many numbers, as a multiplier and two shifts (Granlund and Montgomery)."""

    def __init__(self, y: Value) -> None:
        b, bits, size = y.builder, 8 * y.dtype.itemsize, _magnitude(y)
        zero = b.const(0, size.dtype)
        length, ones = b.var(zero), b.var(zero)  # of size - 1 in bits, and as many ones
        with b.loop_while(lambda: ones.value < size - 1):
            length.value += 1
            ones.value = ones.value << 1 | 1
        # Long division, since 64-bit lanes would need a 128-bit dividend.
        digits, rest = b.var(zero), b.var(ones.value - (size - 1))
        with b.loop(0, bits):
            fits = rest.value >= size - rest.value
            digits.value = digits.value << 1 | convert(fits, size.dtype)
            rest.value = (rest.value << 1) - b.select(fits, size, 0)
        # For 0 the multiplier wraps to 0, and the shifts drop every bit.
        self._multiplier = digits.value + 1
        self._first_shift = b.minimum(length.value, 1)
        self._second_shift = length.value - self._first_shift

    def quotient(self, x: Value) -> Value:
        high = _high_product(x, self._multiplier)
        return (high + ((x - high) >> self._first_shift)) >> self._second_shift


def _magnitude(x: Value) -> Value:
    return x.builder.maximum(x, -x).bitcast(unsigned(x.dtype.itemsize)) if x.dtype.kind == "i" else x


def _high_product(x: Value, y: Value) -> Value:
    """The upper half of the product of an unsigned vector and a scalar."""
    bits = 8 * x.dtype.itemsize
    if bits < 64:  # even and odd lanes apart, each where it lies, in a lane of twice the width
        wide, low_half = unsigned(bits // 4), (1 << bits) - 1
        pairs, factor = x.bitcast(wide), convert(y, wide)
        even, odd = (pairs & low_half) * factor, (pairs >> bits) * factor
        return (even >> bits | odd & low_half << bits).bitcast(x.dtype)
    (x_high, x_low), (y_high, y_low) = ((z >> 32, z & 0xFFFF_FFFF) for z in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 32)
    return x_high * y_high + (middle >> 32) + ((x_low * y_high + (middle & 0xFFFF_FFFF)) >> 32)
