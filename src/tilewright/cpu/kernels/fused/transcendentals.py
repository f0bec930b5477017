"""Vector exponentials, logarithms, tanh and erf for float32 and float64.

LLVM would call the C library lane by lane. docs/fusion.md has the error bounds, which tests enforce.
"""

import math
from fractions import Fraction
from typing import NamedTuple

from tilewright.cpu.builder import Value, concatenate, convert
from tilewright.cpu.kernels.fused.series import economised, horner, in_pieces
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, unsigned

LN2 = Fraction("0.693147180559945309417232121458176568075500134")
_LN10 = Fraction("2.302585092994045684017991454684364207601101488")

_LEAST_NORMAL_EXPONENT = -87.0  # of e, in float32
MAX_ATANH_SQUARE = 0.0295  # of ((sqrt(2) - 1) / (sqrt(2) + 1))^2

# erf(x) = x P(x^2) / Q(x^2): a minimax fit on [0, 3.92], where float32's erf is below 1, to 2e-8.
_ERF_P = (1.1283791, 0.19040689, 0.052748784, 0.003765637, 0.00028488346, 2.0500877e-06)
_ERF_Q = (1.0, 0.50207645, 0.11410929, 0.014969257, 0.0011625409, 3.8091755e-05)
# -log(erfc(x)) = x (x + 4) R(2x / (x + 4)): a Chebyshev fit on [0, 6], to 1e-16.
_ERF_R = (
    *(0.28209479177387825, 0.17726249029679536, 0.10277260330816007, 0.013129407360174926),
    *(-0.013400515440938305, -0.0035317045753014134, 0.0037378333191040634, 0.001351917086223203),
    *(-0.0011963278587359693, -0.0006620684702995732, 0.0006779569047905048, -0.000260507288837507),
    *(0.0006326215474405201, -0.0010111669758089755, 0.000789958732199168, -0.0003337802728850561),
    *(6.377655212627053e-05, 4.71439558416075e-06, -4.561844040274895e-06, 6.337035895111028e-07),
)


class _Format(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int
    exp_degree: int
    log_degree: int
    sin_degree: int
    arctan_degree: int


FORMATS = {FLOAT32: _Format(INT32, 23, 127, 4, 2, 2, 4), FLOAT64: _Format(INT64, 52, 1023, 9, 6, 5, 10)}


class _Rounded(NamedTuple):
    """A whole number, as a float and as an integer."""

    real: Value
    integer: Value
    twice_biased: Value  # in its low bits, the integer plus twice the format's bias


def round_product(x: Value, factor: float) -> _Rounded:
    """Adding a number whose last place is 1 rounds, and leaves the integer in the low bits."""
    form = FORMATS[x.dtype]
    shifter = x.builder.const(1.5 * 2.0**form.fraction_bits + 2 * form.bias, x.dtype, x.lanes)
    shifted = x.builder.fma(x, factor, shifter)
    bits = shifted.bitcast(form.integer)
    return _Rounded(shifted - shifter, bits - shifter.bitcast(form.integer), bits)


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    form = FORMATS[dtype]
    return ((exponent + form.bias) << form.fraction_bits).bitcast(dtype)


def _has_scale_instruction(x: Value) -> bool:
    isa = x.builder.isa
    return isa.is_x86 and isa.vector_bytes == 64 and x.lanes >= isa.lanes(x.dtype)


def scale(x: Value, exponent: _Rounded) -> Value:
    """x 2^exponent, overflowing and underflowing as a single product would."""
    b = x.builder
    lanes = b.isa.lanes(x.dtype)
    if _has_scale_instruction(x):
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == FLOAT32 else 'pd'}.512"
        every_lane, current_rounding = b.const(-1, unsigned(lanes // 8)).ir, b.const(4, INT32).ir
        scaled = [
            part.like(b.call_raw(name, part.ir.type, [part.ir, n.ir, part.ir, every_lane, current_rounding]))
            for part, n in zip(x.parts(lanes), exponent.real.parts(lanes), strict=True)
        ]
        return concatenate(scaled)
    # Two powers, each with one bias and half of the exponent, stay normal where a single one would not.
    both, shift = exponent.twice_biased, FORMATS[x.dtype].fraction_bits
    first = both >> 1 << shift
    return x * first.bitcast(x.dtype) * ((both << shift) - first).bitcast(x.dtype)


def _exp_series(power: int) -> Fraction:
    return Fraction(1, math.factorial(power + 2))


def _reduce_exponent(x: Value) -> tuple[_Rounded, Value, Value]:
    """n, r and q such that exp(x) = 2^n (1 + r q), with |r| at most ln(2) / 2."""
    form = FORMATS[x.dtype]
    n, r = round_product(x, float(1 / LN2)), x
    for piece in in_pieces(LN2, form.fraction_bits * 2 // 3, 2):
        r = x.builder.fma(n.real, -piece, r)
    return n, r, horner(r, [1.0, *economised(_exp_series, -0.35, 0.35, form.exp_degree)])


def _exp_range(dtype: DType) -> tuple[float, float]:
    """Arguments just past those whose exp rounds to 0 and to infinity."""
    form = FORMATS[dtype]
    return -(form.bias + form.fraction_bits + 0.1) * math.log(2), (form.bias + 1.4) * math.log(2)


def exp(x: Value) -> Value:
    b = x.builder
    low, high = _exp_range(x.dtype)
    # The instruction scales 0 to 0 by any exponent, so only building a power of two needs a lower bound.
    n, r, q = _reduce_exponent(b.minimum(high, x) if _has_scale_instruction(x) else b.clamp(x, low, high))
    # Masked attention scores all land here, and reaching 0 by underflow is slow on many processors.
    return scale(b.select(x < low, 0.0, b.fma(r, q, 1.0)), n)


def exp2_series(power: int) -> Fraction:
    return LN2**power / math.factorial(power)


def _exp2_tail(power: int) -> Fraction:
    return exp2_series(power + 1)


def softmax_weight(x: Value, *, is_rough: bool) -> Value:
    """exp(x) for a softmax, whose x is at most 0. A float32 is within 2e-7 of a peak's weight, which is 1.

    If it `is_rough`, it is within 3e-4 of itself, a tenth of what rounding it to bfloat16 adds. What would be
    subnormal is 0, since multiplying by it is slow on many processors.
    """
    if x.dtype != FLOAT32:
        return exp(x)
    b, n = x.builder, round_product(x, float(1 / LN2))
    tail = economised(_exp2_tail, -0.5, 0.5, 2 if is_rough else 4)
    grown = horner(b.fma(x, float(1 / LN2), -n.real), [1.0, *tail])
    is_zero = x < _LEAST_NORMAL_EXPONENT
    if _has_scale_instruction(x):
        return scale(b.select(is_zero, 0.0, grown), n)
    return b.select(is_zero, 0.0, grown * _power_of_two(n.integer, x.dtype))


def exp2(x: Value) -> Value:
    b, form = x.builder, FORMATS[x.dtype]
    low = -form.bias - form.fraction_bits
    bounded = b.clamp(x, low, form.bias + 2)
    n = round_product(bounded, 1.0)
    grown = horner(bounded - n.real, [1.0, *economised(_exp2_tail, -0.5, 0.5, form.exp_degree + 1)])
    return scale(b.select(x < low, 0.0, grown), n)


def expm1(x: Value) -> Value:
    b = x.builder
    n, r, q = _reduce_exponent(b.clamp(x, -40.0, _exp_range(x.dtype)[1]))
    one_less = 1.0 - _power_of_two(-b.minimum(n.integer, 64), x.dtype)
    return b.intrinsic("copysign", scale(b.fma(r, q, one_less), n), x)


def tanh(x: Value) -> Value:
    b = x.builder
    n, r, q = _reduce_exponent(b.minimum(40.0, b.intrinsic("fabs", x + x)))
    power = _power_of_two(n.integer, x.dtype)
    grown = b.fma(r * q, power, power - 1.0)
    return b.intrinsic("copysign", grown / (grown + 2.0), x)


def erf(x: Value) -> Value:
    b = x.builder
    if x.dtype == FLOAT32:
        x = b.clamp(x, -5.0, 5.0)  # the fit passes 1 on its way here
        return b.clamp(x * horner(x * x, _ERF_P) / horner(x * x, _ERF_Q), -1.0, 1.0)
    size = b.minimum(6.0, b.intrinsic("fabs", x))
    return b.intrinsic(
        "copysign", expm1(-size * (size + 4.0) * horner((size + size) / (size + 4.0), _ERF_R)), x
    )


def _atanh_series(power: int) -> Fraction:
    return Fraction(2, 2 * power + 3)


def split_exponent(x: Value) -> tuple[Value, Value]:
    """k and f such that a positive, finite x is 2^k (1 + f), with 1 + f within a factor sqrt(2) of 1."""
    b, form = x.builder, FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = b.select(is_subnormal, x * 2.0**form.fraction_bits, x).bitcast(form.integer)
    exponent = (bits - b.const(math.sqrt(0.5), x.dtype).bitcast(form.integer)) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).bitcast(x.dtype) - 1.0
    k = convert(convert(exponent, INT32), x.dtype)
    return b.select(is_subnormal, k - form.fraction_bits, k), f


def _logarithm(x: Value, ln_base: Fraction) -> Value:
    """log(1 + f) = 2 atanh(f / (2 + f)).

    The exponent's share is added last and all but exactly, so a power of the base gives a whole number.
    """
    b, form = x.builder, FORMATS[x.dtype]
    k, f = split_exponent(x)
    s = f / (f + 2.0)
    # 2s is f - fs, and leading with the exact f hides most of the division's rounding.
    series = horner(s * s, economised(_atanh_series, 0, MAX_ATANH_SQUARE, form.log_degree))
    total = b.fma(s, b.fma(s * s, series, -f), f) * float(1 / ln_base)
    for piece in filter(None, reversed(in_pieces(LN2 / ln_base, form.fraction_bits * 2 // 3, 2))):
        total = b.fma(k, piece, total)
    special = b.select(x.eq(0.0), -math.inf, b.select(x < 0.0, math.nan, x))
    return b.select((x > 0.0) & (x < math.inf), total, special)


def log(x: Value) -> Value:
    return _logarithm(x, Fraction(1))


def log2(x: Value) -> Value:
    return _logarithm(x, LN2)


def log10(x: Value) -> Value:
    return _logarithm(x, _LN10)


def log1p(x: Value) -> Value:
    """log(1 + x), corrected to first order for what the addition rounded away."""
    b, u = x.builder, x + 1.0
    correction = b.select((u > 0.0) & (u < math.inf), (x - (u - 1.0)) / u, 0.0)
    return b.select(u.eq(1.0), x, log(u) + correction)
