"""Where a family cuts its dimensions into ranges. A ladder lists the top of each range, from 0 upwards."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from tilewright.ir.sizes import MAX_DIM, Dim, Limits

Ladder: TypeAlias = Sequence[int]

_SATURATED_SIZE = 1 << 15
"""An axis of this extent fills any tile, so cuts above it gain least."""


def ladders(dims: Sequence[Dim], doublings: int, max_ranges: int | None) -> list[Ladder]:
    """Ranges grow by so many doublings, unless that makes too many. 0 and 1 stand alone, and do not count."""
    fine = [0, *(1 << power for power in range(0, MAX_DIM.bit_length() + doublings, doublings))]
    if max_ranges is None or math.prod(_count(dim, fine) for dim in dims) <= max_ranges:
        return [fine] * len(dims)
    chosen = [_even(dim, 1) for dim in dims]
    for count in range(2, _SATURATED_SIZE.bit_length()):
        for axis, dim in enumerate(dims):
            finer = [*chosen[:axis], _even(dim, count), *chosen[axis + 1 :]]
            if math.prod(map(_count, dims, finer)) <= max_ranges:
                chosen = finer
    return chosen


def rung(dim: Dim, ladder: Ladder, number: int) -> Limits:
    return Limits(dim, max(ladder[number - 1] + 1 if number else 0, dim.min), min(ladder[number], dim.max))


def rungs(dim: Dim, ladder: Ladder) -> list[Limits]:
    return [x for number in range(len(ladder)) if (x := rung(dim, ladder, number)).low <= x.high]


def _count(dim: Dim, ladder: Ladder) -> int:
    return max(1, sum(limits.high > 1 for limits in rungs(dim, ladder)))


def _even(dim: Dim, count: int) -> Ladder:
    """At most so many ranges, of about one ratio, cut at powers of two."""
    low = math.log2(max(dim.min, 2))
    high = math.log2(max(min(dim.max, max(_SATURATED_SIZE, 16 * dim.min)), 2))
    cuts = {1 << round(low + (high - low) * number / count) for number in range(1, count)}
    return sorted({0, 1, *cuts, MAX_DIM})
