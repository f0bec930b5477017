"""Vector sin, cos and arctan2 for float32 and float64."""

import math
import operator
from fractions import Fraction

from tilewright.cpu.builder import Value, Var, convert, reduce_lanes
from tilewright.cpu.kernels.fused.series import economised, horner, in_pieces
from tilewright.cpu.kernels.fused.transcendentals import FORMATS, round_product
from tilewright.ir.dtypes import FLOAT64, INT32

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584700")

# Below this, a multiple of each short piece of pi/2 is exact. Larger angles go to the C library.
_MAX_REDUCED_ANGLE = 2.0**20


def _sin_series(power: int) -> Fraction:
    return Fraction(-((-1) ** power), math.factorial(2 * power + 3))


def _cos_series(power: int) -> Fraction:
    return Fraction(-((-1) ** power), math.factorial(2 * power + 2))


def sin(x: Value) -> Value:
    return x.builder.select(x.eq(0.0), x, _sine(x, "sin", quarter_turns=0))


def cos(x: Value) -> Value:
    return _sine(x, "cos", quarter_turns=1)


def _sine(x: Value, libm_name: str, quarter_turns: int) -> Value:
    b, degree = x.builder, FORMATS[x.dtype].sin_degree
    angle = convert(x, FLOAT64)
    turns, rest = round_product(angle, float(1 / _HALF_PI)), angle
    for piece in in_pieces(_HALF_PI, 32, 3):
        rest = b.fma(turns.real, -piece, rest)
    r = convert(rest, x.dtype)
    sine = b.fma(r * r * r, horner(r * r, economised(_sin_series, 0, 0.62, degree)), r)
    cosine = horner(r * r, [1.0, *economised(_cos_series, 0, 0.62, degree + 1)])
    quadrant = convert(turns.integer, INT32) + quarter_turns
    size = b.select((quadrant & 1).eq(0), sine, cosine)
    result = Var(b.select((quadrant & 2).eq(0), size, -size))
    is_large = b.intrinsic("fabs", x) >= _MAX_REDUCED_ANGLE
    with b.when(reduce_lanes(is_large, operator.or_), likely=False):
        lanes = b.stack(8 * x.lanes)
        lanes.store(angle)
        with b.loop(0, x.lanes) as lane:
            lanes.word(lane).store(b.call(libm_name, lanes.word(lane).load(FLOAT64), returns=FLOAT64))
        result.value = b.select(is_large, convert(lanes.load(FLOAT64, x.lanes), x.dtype), result.value)
    return result.value


def _arctan_series(power: int) -> Fraction:
    return Fraction(-((-1) ** power), 2 * power + 3)


def arctan2(y: Value, x: Value) -> Value:
    """The angle in the first octant, measured from the nearer of its ends, and then reflected."""
    b, form = x.builder, FORMATS[x.dtype]
    across, up = b.intrinsic("fabs", x), b.intrinsic("fabs", y)
    is_steep = up > across
    slope = b.select(is_steep, across, up) / b.select(is_steep, up, across)
    slope = b.select(up.eq(across), convert(up.ne(0.0), x.dtype), slope)  # two zeros or two infinities
    is_far = slope > math.tan(math.pi / 8)
    t = b.select(is_far, (slope - 1.0) / (slope + 1.0), slope)
    angle = b.fma(t * t * t, horner(t * t, economised(_arctan_series, 0, 0.172, form.arctan_degree)), t)
    angle = b.select(is_far, angle + math.pi / 4, angle)
    angle = b.select(is_steep, math.pi / 2 - angle, angle)
    return b.intrinsic("copysign", b.select(x.bitcast(form.integer) < 0, math.pi - angle, angle), y)
