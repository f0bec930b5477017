"""The functions that the vector unit lacks, composed from those that it has.

Errors are stated for correctly rounded primitives, as the simulator has them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewright.ascend.kernels.fused.flow import Flow, Node, Prim, Value

_SIGN_BIT = 0x8000_0000
_INFINITY_BITS = 0x7F80_0000
_LARGEST = float(np.finfo(np.float32).max)

# x P(x²) / Q(x²), lowest power first: weighted least-squares fits, iterated towards equal relative ripple.
# Both are within 4.3e-7 up to their limit, where they have reached 1.
_TANH = (
    9.1,
    (1.0, 0.13374476, 0.0034878124, 2.0481208e-05, 1.3177549e-08),
    (1.0, 0.4670779, 0.025847394, 0.00032729222, 7.7040573e-07),
)
_ERF = (
    4.0,
    (1.1283791, 0.19354554, 0.05310181, 0.003883366, 0.0002845667, 1.986782e-06),
    (1.0, 0.50485784, 0.1153502, 0.015207294, 0.001185577, 3.7420214e-05),
)
COARSE_ERROR = 2e-4
"""Of the shorter fits, most of it from stopping just under 1, and of the plain powers and logarithms."""
_COARSE_TANH = (4.6, (0.99996792, 0.10362425, 0.00070956767), (1.0, 0.43674666, 0.013196904))
_COARSE_ERF = (2.8, (1.1283432, 0.17079955, 0.029582439), (1.0, 0.48417126, 0.089021053, 0.0035975959))
# x P(x²) for 2 atanh(erf x), fitted so that 1 + erf x has a small relative error in its tail too: 5e-7 and
# 6e-4, beside an absolute 3e-8 and 3.5e-7. Both P stay above 2 for every x, so x needs no clip.
_ERF_LOGIT = (2.2567566, 0.20553838, -3.7263212e-4, -1.2526321e-3, 1.8065428e-4, -1.2235416e-5, 3.349637e-7)
_COARSE_ERF_LOGIT = (2.2538918, 0.21206608, -0.00479757, 3.4699323e-05)
COARSE_ERF_LOGIT_ERROR = 6e-4
_SINE = tuple((-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7))
"""Taylor's series in turns, which is within 1e-9 up to a quarter turn."""
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A56
_TURN_PIECES = 13
"""1 / 2π is that over 2^156: so many pieces of 12 bits."""
_FMOD_STEPS = 14
"""Each takes 10 bits off the quotient, which is below 2^128."""


def choose(flow: Flow, a: Value, symbol: str, b: Value, if_true: Value, if_false: Value) -> Node:
    """`if_true` where `a symbol b` holds, and `if_false` elsewhere, bit for bit."""
    if flow.in_registers:
        return flow.apply(Prim.CHOOSE, a, b, if_true, if_false, detail=symbol)
    # A static-tensor kernel on A2 may not call Select, so the mask is made by integer arithmetic.
    a, b = flow.node(a), flow.node(b)
    if a is b and symbol == "!=":
        holds = _exceeds(abs(a), _INFINITY_BITS)
    elif symbol == "<":
        holds = _is_positive(b - a)
    else:
        is_unordered = _exceeds(abs(a(Prim.MAX, b)), _INFINITY_BITS)
        holds = _is_positive(a - b if symbol == "<=" else abs(a - b))(Prim.OR, is_unordered)
        if symbol != "!=":
            if_true, if_false = if_false, if_true
    ones, others = holds(Prim.INT_MUL, flow.bits(-1)), holds(Prim.INT_ADD, flow.bits(-1))
    sides = [(mask, flow.node(value)) for mask, value in ((ones, if_true), (others, if_false))]
    first, *rest = [mask(Prim.AND, value) for mask, value in sides if value is not flow.bits(0)] or [ones & 0]
    return first(Prim.OR, *rest) if rest else first


def _exceeds(x: Node, bits: int) -> Node:
    """The integer 1 where the bits of x, as an int32, are above these, and 0 elsewhere."""
    flow = x.flow
    excess = x(Prim.INT_MAX, flow.bits(bits))
    return (excess(Prim.INT_ADD, flow.bits(-bits)) if bits else excess)(Prim.INT_MIN, flow.bits(1))


def _is_positive(x: Node) -> Node:
    return _exceeds(x, 0)(Prim.AND, _exceeds(x, _INFINITY_BITS)(Prim.INT_ADD, x.flow.bits(-1)))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    *lower, last = coefficients
    total = x.flow.node(last)
    for coefficient in reversed(lower):
        total = total.multiply_add(x, coefficient)
    return total


def _saturating(x: Node, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Node:
    x = x.clip(-limit, limit)
    return x * _polynomial(x * x, numerator) / _polynomial(x * x, denominator)


def tanh(x: Node) -> Node:
    return _saturating(x, *_TANH).clip(-1, 1)


def erf(x: Node) -> Node:
    return _saturating(x, *_ERF).clip(-1, 1)


def coarse_tanh(x: Node) -> Node:
    return _saturating(x, *_COARSE_TANH)


def coarse_erf(x: Node) -> Node:
    return _saturating(x, *_COARSE_ERF)


def constant_factor(x: Node) -> tuple[Node, float]:
    """x as a value times a number, which is 1 unless it is moderate enough to move without overflow."""
    factor = x.args[1].constant if x.op is Prim.MUL else None
    return (x.args[0], factor) if factor and 2**-6 <= abs(factor) <= 2**6 else (x, 1.0)


def times(x: Node, number: float) -> Node:
    """The product, in one step with a constant that x was multiplied by. It may differ in the last place."""
    if 2**-60 <= abs(number) <= 2**60:
        x, factor = constant_factor(x)
        number *= factor
    return x if number == 1 else x * number


def one_plus_tanh(x: Node) -> Node:
    """A third of the operations of tanh, and no cancellation where that nears -1."""
    return x.flow.node(2) / (times(x, -2)(Prim.EXP) + 1)


def one_plus_erf(x: Node, *, is_coarse: bool) -> Node:
    x, factor = constant_factor(x)
    fit = _COARSE_ERF_LOGIT if is_coarse else _ERF_LOGIT
    logit = x * _polynomial(x * x, [-each * factor ** (2 * n + 1) for n, each in enumerate(fit)])
    return x.flow.node(2) / (logit(Prim.EXP) + 1)


def tanh_of_log1p(x: Node) -> Node:
    """((1 + x)² - 1) / ((1 + x)² + 1), for an x that is not negative. At the clip it has reached 1."""
    x = x(Prim.MIN, 2.0**20)
    excess = x * (x + 2)
    return excess / (excess + 2)


def expm1(x: Node) -> Node:
    return tanh(x * 0.5) * (x(Prim.EXP) + 1)


def log1p(x: Node) -> Node:
    """What 1 + x loses is put back to first order. Outside the clip it loses nothing that matters."""
    near = x.clip(-0.5, 2.0**20)
    return (x + 1)(Prim.LN) + (near - ((near + 1) - 1)) / (near + 1)


def corrected_quotient(x: Node, divisor: Node, reciprocal: Node) -> Node:
    """x / divisor from its correctly rounded reciprocal, by Markstein's step on the exact remainder.

    It is correctly rounded too, unless x is under 2^-102. The step spoils only zeros and infinities.
    """
    guess = x * reciprocal
    better = guess(Prim.MUL_ADD, -divisor, x)(Prim.MUL_ADD, reciprocal, guess)
    return choose(x.flow, 0, "<", abs(better), better, guess)


def copysign(x: Node, sign: Node) -> Node:
    return abs(x)(Prim.OR, sign & _SIGN_BIT)


def _scaled(x: Node, exponent: Node) -> Node:
    """x 2^exponent, exactly, for a whole exponent within ±250. Each of its two factors is normal."""
    half = (exponent * 0.5)(Prim.FLOOR)
    for part in (half, exponent - half):
        x = x * (((part + 0.5) * math.log(2))(Prim.EXP) & _INFINITY_BITS)
    return x


def exp2(x: Node) -> Node:
    bounded = x.clip(-200, 200)
    whole = bounded(Prim.RINT)
    return _scaled(((bounded - whole) * math.log(2))(Prim.EXP), whole)


def logarithm(x: Node, base: int) -> Node:
    """The exponent's share is added last and all but exactly, so a power of the base gives a whole number."""
    exponent = (x(Prim.LN) * (1 / math.log(2))).clip(-200, 200)(Prim.RINT)
    total = _scaled(x, -exponent)(Prim.LN) * (1 / math.log(base))
    share = math.log(2, base)
    short = round(share * 2**15) / 2**15
    return total + exponent if share == 1 else (total + exponent * (share - short)) + exponent * short


def _positive_power(x: Node, y: Node) -> Node:
    """2^(y log2 x), which is exact for a power of two.

    Any other base has exact powers only at whole eighths below 16, as 3^16 is too long for a float32. Those
    are multiplied out, a factor for each bit of y.
    """
    flow = x.flow
    general = exp2(choose(flow, y, "==", 0, 0, choose(flow, x, "==", 1, 0, y * logarithm(x, 2))))
    factors = {1.0: x}
    for weight in (1.0, 2.0, 4.0):
        factors[2 * weight] = factors[weight] * factors[weight]
        factors[0.5 / weight] = factors[1 / weight](Prim.SQRT)
    product, rest = flow.node(1), y.clip(-1, 16)
    for weight, factor in sorted(factors.items(), reverse=True):
        bit = (rest * (1 / weight))(Prim.FLOOR).clip(0, 1)
        product, rest = product * choose(flow, 0, "<", bit, factor, 1), rest - bit * weight
    return choose(flow, rest, "==", 0, product, general)


def _coarse_positive_power(x: Node, y: Node) -> Node:
    return choose(x.flow, y, "==", 0, 0, choose(x.flow, x, "==", 1, 0, y * x(Prim.LN)))(Prim.EXP)


def power(x: Node, y: Node, *, is_coarse: bool = False) -> Node:
    """With C's special cases. It is within 1e-5 even at the ends of float32's range."""
    flow = x.flow
    size = (_coarse_positive_power if is_coarse else _positive_power)(abs(x), y)
    signed = choose(flow, abs(y - (y * 0.5)(Prim.RINT) * 2), "==", 1, copysign(size, x), size)
    finite = choose(flow, x, "==", -math.inf, 0, x)
    return choose(flow, y, "==", y(Prim.RINT), signed, choose(flow, finite, "<", 0, math.nan, signed))


def _halves(x: Node) -> tuple[Node, Node]:
    """Two parts of 12 bits each, whose products with other such parts are exact."""
    high = x & 0xFFFF_F000
    return high, x - high


def _fraction(x: Node) -> Node:
    return x - x(Prim.RINT)


def sine(x: Node, quarter_turns: int = 0) -> Node:
    """sin(x + quarter_turns * π / 2), for any x: whole turns are dropped from exact products."""
    half_turns = (x * (1 / math.pi) + quarter_turns / 2)(Prim.RINT)
    flip = abs(_fraction(half_turns * 0.5))
    # Starting at the nearest zero of the result keeps the sums small, and so exact, where that is near.
    turns = _fraction(flip + quarter_turns / 4)
    for piece in range(1, _TURN_PIECES + 1):
        digits = _TURNS_PER_RADIAN >> 12 * (_TURN_PIECES - piece) & 0xFFF
        shift = 64 if piece > 8 else 0  # the last pieces are too small for a float32 of their own
        for half in _halves(x * 2.0**-shift if shift else x):
            turns = _fraction(turns + _fraction(half * (digits * 2.0 ** (shift - 12 * piece))))
    folded = turns(Prim.MIN, -turns + 0.5)(Prim.MAX, -turns - 0.5)
    return folded * _polynomial(folded * folded, _SINE) * (flip * -4 + 1)


def fmod(x: Node, y: Node) -> Node:
    """Long division, which is exact. If the quotient overflows float32, the result is NaN."""
    rest, divisor = abs(x), abs(y)
    high, low = _halves(divisor(Prim.MIN, _LARGEST))
    for _ in range(_FMOD_STEPS):
        # A shade too small, so that the rest never turns negative however the division rounds.
        digits = (((rest / divisor) * (1 - 2.0**-21)) & 0xFFFF_F000)(Prim.FLOOR)
        rest = (rest - digits * high) - digits * low
    return copysign(choose(x.flow, divisor, "<=", rest, rest - divisor, rest), x)
