"""How far each value of a kernel may be off, which decides where a cheaper instruction will do.

One pass, forwards, bounds the values. A second, backwards, shares out the results' tolerance.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.ir.backend import Precision
from tilewright.ir.dtypes import BFLOAT16, BOOL, BYTE_FLOATS, FLOAT16, FLOAT32, FLOATS
from tilewright.ir.mapreduce import Body, MapReduce, ancestry
from tilewright.ir.ops import Op
from tilewright.ir.sizes import Size, highest, lowest

ULPS = 2.0**-22
"""Two units in the last place of a float32: the error of a reciprocal and a product."""
_SHARES = {FLOAT16: 1e-3, BFLOAT16: 8e-3}
"""Half of the documented tolerance. Rounding the result takes a quarter."""
_TINIEST, _HUGEST = 2.0**-149, 2.0**128

_ROUNDED_AS_THE_CHIP_LIKES = (
    *(Op.SQRT, Op.RSQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.TANH, Op.ERF),
    *(Op.SUM, Op.MEAN),  # in an order of its own
)
COARSE = (Op.TANH, Op.ERF, Op.POWER, Op.EXP2, Op.LOG2, Op.LOG10)
"""These have a second, cheaper formula, and share the slack of a 16-bit result."""
_PICKS = (Op.BROADCAST, Op.CAST, Op.MINIMUM, Op.MAXIMUM, Op.MIN, Op.MAX)
"""The result is one of the arguments."""


class Bounds(NamedTuple):
    """What is known of a value. It may always be zero, infinite or NaN."""

    sign: int = 0
    """1 if it is never negative, -1 if never positive."""
    least: float = _TINIEST
    most: float = _HUGEST
    """Of its magnitude."""

    @property
    def has_reciprocal(self) -> bool:
        """Whether 1 / x is a normal float32, so that a product with it stands for a quotient."""
        return self.least >= 2.0**-126 and self.most <= 2.0**126


class Slack(NamedTuple):
    error: float
    """Relative. At 0, every operation that can round correctly must."""
    is_near_pole: bool = False
    """Whether a result turns infinite or NaN where the value reaches 0."""

    def __and__(self, other: Slack) -> Slack:
        """For two uses, whose errors may add up."""
        least, most = sorted((self.error, other.error))
        error = max(ULPS, least / (1 + least / most)) if least > ULPS else least
        return Slack(error, self.is_near_pole or other.is_near_pole)


def bounds_of(work: MapReduce) -> list[Bounds]:
    found: list[Bounds] = []
    for value in range(len(work.body)):
        sign, least, most = _bounds(work, value, [found[arg] for arg in work.body[value].args])
        found.append(Bounds(sign, min(max(least, _TINIEST), _HUGEST), max(min(most, _HUGEST), _TINIEST)))
    return found


def _bounds(work: MapReduce, value: int, args: list[Bounds]) -> Bounds:
    body, x = work.body, work.body[value]
    if x.dtype.kind in "iu":
        return Bounds(least=1, most=2.0 ** (8 * x.dtype.itemsize))
    if x.op is Op.CONSTANT:
        if isinstance(size := work.constants[x.slot], Size):
            return Bounds(1, lowest(size), highest(size)) if lowest(size) > 0 else Bounds()
        number = float(size)
        return (
            Bounds(-1 if number < 0 else 1, abs(number), abs(number))
            if 0 < abs(number) < _HUGEST
            else Bounds()
        )
    if x.dtype == BOOL:
        return Bounds(1, 1, 1)
    if x.dtype in (FLOAT16, *BYTE_FLOATS):
        return Bounds(args[0].sign if x.op is Op.CAST else 0, 2.0**-24, 2.0**16)
    a, b = (args[0], args[-1]) if args else (Bounds(), Bounds())
    if x.op is Op.SUBTRACT:
        b = b._replace(sign=-b.sign)
    sign, least = a.sign if a.sign == b.sign else 0, min(a.least, b.least)
    floor = b.least if x.args and body[x.args[-1]].op is Op.CONSTANT and b.sign else least
    match x.op:
        case Op.MAXIMUM if b.sign > 0:
            return Bounds(1, floor, max(a.most, b.most))
        case op if op in _PICKS:
            return Bounds(sign, least, max(a.most, b.most))
        case Op.ABS | Op.NEGATIVE:
            return a._replace(sign=1 if x.op is Op.ABS else -a.sign)
        case Op.MULTIPLY:
            return Bounds(
                1 if x.args[0] == x.args[1] else a.sign * b.sign, a.least * b.least, a.most * b.most
            )
        case Op.DIVIDE:
            return Bounds(a.sign * b.sign, a.least / b.most, a.most / b.least)
        case Op.SQRT:
            return Bounds(1, math.sqrt(a.least), math.sqrt(a.most))
        case Op.EXP:
            return Bounds(1, most=1 if a.sign < 0 else _HUGEST)
        case Op.SUBTRACT if _is_below_its_maximum(body, value):
            return Bounds(-1)
        case Op.ADD | Op.SUBTRACT:  # what cancellation leaves is a multiple of the least term's last place
            return Bounds(sign, floor if sign else least * 2.0**-24, a.most + b.most)
        case Op.SUM | Op.MEAN:
            term = body[x.args[0]]
            holds_one = term.op is Op.EXP and _is_below_its_maximum(body, term.args[0])
            least = 1 if holds_one else least if sign else least * 2.0**-24
            count = highest(work.row_elems)
            return Bounds(sign, least / (count if x.op is Op.MEAN else 1), a.most * count)
    return Bounds()


def _is_below_its_maximum(body: Body, value: int) -> bool:
    """Whether it is x - x.max()."""
    if body[value].op is not Op.SUBTRACT:
        return False
    x, spread = body[value].args
    peak = body[body[spread].args[0]] if body[spread].op is Op.BROADCAST else body[spread]
    return peak.op is Op.MAX and peak.args == (x,)


def slack_of(work: MapReduce, bounds: list[Bounds], precision: Precision | None) -> list[float]:
    """The relative error that each value may have."""
    body, slack = work.body, [Slack(math.inf)] * len(work.body)
    for value in work.stores:
        slack[value] &= Slack(_share(body, value, precision))
    for value in reversed(range(len(body))):
        for position, arg in enumerate(body[value].args):
            slack[arg] &= _passed_on(body, bounds, value, position, slack[value])
    approximated = sum(x.op in COARSE for x in body)
    return [max(ULPS, error / approximated) if error and approximated else error for error, _ in slack]


def _share(body: Body, stored: int, precision: Precision | None) -> float:
    """A float32 result has slack only if its last place is the chip's choice in any case."""
    if precision == "exact" or body[stored].dtype not in FLOATS or body[stored].dtype in BYTE_FLOATS:
        return 0
    if body[stored].dtype in _SHARES:
        return _SHARES[body[stored].dtype]
    sources = ancestry(body, [stored], lambda _: False)
    return ULPS * (precision == "fast" or any(body[x].op in _ROUNDED_AS_THE_CHIP_LIKES for x in sources))


def _passed_on(body: Body, bounds: list[Bounds], value: int, position: int, slack: Slack) -> Slack:
    """What a value's slack leaves to one of its arguments. A step, as in floor or <, leaves none."""
    x, magnified = body[value], min(slack.error, ULPS)
    signs = [bounds[arg].sign for arg in x.args]
    match x.op:
        case Op.CAST if x.dtype != FLOAT32:  # the value may round the other way, by a whole coarse unit
            return slack if x.dtype in _SHARES and slack.error > ULPS else Slack(0)
        case op if op in _PICKS or op in (Op.MULTIPLY, Op.NEGATIVE, Op.ABS):
            return slack
        case Op.WHERE if position:
            return slack
        case Op.DIVIDE | Op.SQRT | Op.RSQRT:
            return slack._replace(is_near_pole=slack.is_near_pole or position == len(x.args) - 1)
        case Op.ADD | Op.SUBTRACT | Op.SUM | Op.MEAN:
            cancels = signs[0] * signs[-1] != (-1 if x.op is Op.SUBTRACT else 1)
            return Slack(0 if slack.is_near_pole else magnified) if cancels else slack
        case Op.EXP | Op.TANH | Op.ERF:
            return Slack(magnified)
        case Op.LOG | Op.LOG1P if not slack.is_near_pole and (x.op is Op.LOG or signs[0] > 0):
            return Slack(magnified, is_near_pole=True)
    return Slack(0)
