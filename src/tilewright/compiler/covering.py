"""Every plan of a family, made beforehand, for an export that has no planner to ask.

The planners' questions form a decision tree whose leaves are the plans. Each plan's region lists the answers
that led to it, so the others are found at sizes that give one of those questions the other answer.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from tilewright._progress import counted
from tilewright.compiler.family import Family, Member, Sizes
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.sizes import MAX_REGIONS, Limits, Region, compiled

_MAX_BOXES = 4096
_PROBES = 48
_NEIGHBOURS = 33  # enough to meet each remainder of a block's elements


def covering(family: Family, is_possible: Callable[[Sizes], bool]) -> Iterator[tuple[Sizes, Member]]:
    """Each plan, with sizes that it serves. `is_possible` must not turn true as sizes grow."""
    ranges = family.ranges()
    if (count := math.prod(map(len, ranges))) > _MAX_BOXES:
        raise UnsupportedError(
            f"an export plans all its sizes beforehand, and these fall into {count} ranges, as 0 and 1 have "
            f"plans of their own. The limit is {_MAX_BOXES}: give some dimensions a min of 2, or a fixed size"
        )
    for box in counted([*product(*ranges)], "Planning ranges of sizes"):
        found: list[Region] = []
        pending = _probes(box, is_possible)
        for sizes in pending:
            if is_possible(sizes) and not any(region.holds(sizes) for region in found):
                member = family.at(sizes)
                found.append(member.region)
                if len(found) > MAX_REGIONS:
                    raise UnsupportedError(
                        f"the sizes {Region(box)} need more than {MAX_REGIONS} plans, such as one for "
                        f"{member.region}. Give a fixed size, or a narrower range, to what those depend on"
                    )
                pending += _beside(member.region, [sizes, *_probes(member.region.limits, is_possible)], box)
                yield sizes, member


def _probes(box: Sequence[Limits], is_possible: Callable[[Sizes], bool]) -> list[Sizes]:
    """The same sizes on every run: the box's two ends, and others of every magnitude."""
    least, generator = tuple(limits.low for limits in box), random.Random(0)
    if not is_possible(least):
        return []
    probes = [least]
    for number in range(_PROBES):
        sizes = tuple(
            round((low + 1) * ((high + 1) / (low + 1)) ** generator.random()) - 1 if number else high
            for _, low, high in box
        )
        while not is_possible(sizes):
            axis = generator.randrange(len(box))
            sizes = _with(sizes, axis, max(sizes[axis] // 2, least[axis]))
        probes.append(sizes)
    return list(dict.fromkeys(probes))


def _beside(region: Region, probes: Sequence[Sizes], box: Sequence[Limits]) -> Iterator[Sizes]:
    """Sizes in the box that are just outside the region."""
    for axis, (own, outer) in enumerate(zip(region.limits, box, strict=True)):
        for size in (own.low - 1, own.high + 1):
            if outer.low <= size <= outer.high:
                yield from (_with(sizes, axis, size) for sizes in probes)
    for number, condition in enumerate(region.conditions):
        before, only = Region(region.limits, region.conditions[:number]), Region(region.limits, (condition,))
        value = compiled(condition.size, region.dims)
        for sizes, axis in product(filter(before.holds, probes), range(len(box))):
            line = (_with(sizes, axis, size) for size in _telling_sizes(value, sizes, axis, before))
            if (found := next((x for x in line if before.holds(x) and not only.holds(x)), None)) is not None:
                yield found
                break


def _telling_sizes(value: Callable[..., int], sizes: Sizes, axis: int, within: Region) -> Iterator[int]:
    """Values of one dimension: its ends, those near its own, round ones, and where `value` changes sign."""
    _, low, high = within.limits[axis]
    yield from (low, high, *range(sizes[axis], sizes[axis] + _NEIGHBOURS))
    yield from (sizes[axis] >> bits << bits for bits in range(sizes[axis].bit_length()))

    def is_negative(size: int) -> bool:
        return within.holds(moved := _with(sizes, axis, size)) and value(*moved) < 0

    if (at_low := is_negative(low)) != is_negative(high):
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if is_negative(middle) == at_low else (low, middle)
        yield from (low, high)


def _with(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
