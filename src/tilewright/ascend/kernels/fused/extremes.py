"""The position of a row's first extreme. `argmax` is traced as a general formula, which is known here.

That is min(where(x == x.max(), position, length)), in which a NaN counts as equal. Some element always is.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ascend.kernels.fused.digits import EXACT
from tilewright.ascend.kernels.fused.flow import Node, Prim
from tilewright.ascend.kernels.fused.formulas import choose
from tilewright.ir.dtypes import FLOATS
from tilewright.ir.mapreduce import Body
from tilewright.ir.ops import Op

_LEAST_QUIET_NAN = 0x7FC0_0000


class Hit(NamedTuple):
    """The values of the formula."""

    x: int
    extreme: int
    position: int
    otherwise: int


def find_hit(body: Body, candidates: int) -> Hit | None:
    """If that value is the formula's `where`."""
    if body[candidates].op is not Op.WHERE:
        return None
    condition, position, otherwise = body[candidates].args
    equal, *rest = body[condition].args if body[condition].op is Op.OR else (condition,)
    if body[equal].op is not Op.EQUAL:
        return None
    x, extreme = body[equal].args
    # The extreme of what was widened may be narrowed and widened again, which changes nothing.
    exact = {body[x].dtype, *(body[arg].dtype for arg in body[x].args if body[x].op is Op.CAST)}
    while body[extreme].op in (Op.BROADCAST, Op.CAST) and body[extreme].dtype in exact:
        (extreme,) = body[extreme].args
    is_extreme = body[extreme].op in (Op.MAX, Op.MIN) and body[extreme].args == (x,)
    tests_nan = [(body[each].op, body[each].args) for each in rest] == [(Op.NOT_EQUAL, (x, x))]
    is_complete = tests_nan if body[x].dtype in FLOATS else not rest
    return Hit(x, extreme, position, otherwise) if is_extreme and is_complete else None


def unless_behind(position: Node, lag: Node) -> Node:
    """The position where a whole number that is not negative is 0, and elsewhere more than any."""
    return position(Prim.MAX, lag * EXACT)


def where_equal(position: Node, x: Node, extreme: Node) -> Node:
    """The same for the floats that equal their row's extreme."""
    flow = x.flow
    if flow.in_registers:
        return choose(flow, x, "==", extreme, position, choose(flow, x, "!=", x, position, EXACT))
    # Plain calls compare bits. Both zeros are made one, and so are all NaNs in a row that has any.
    kept_bits = choose(flow, extreme, "!=", extreme, flow.bits(0x7FFF_FFFF), flow.bits(-1))
    mine, best = (
        (each + 0.0)(Prim.AND, kept_bits)(Prim.INT_MIN, flow.bits(_LEAST_QUIET_NAN)) for each in (x, extreme)
    )
    return unless_behind(position, abs(mine(Prim.INT_SUB, best)(Prim.FROM_INT)))
