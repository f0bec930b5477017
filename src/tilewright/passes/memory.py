"""The memory plan: each temporary gets a part of one arena, from its first step to its last."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

from tilewright.ir.integers import round_up
from tilewright.ir.program import Program, Role
from tilewright.ir.sizes import Size, maximum, same, typical


class _Tenancy(NamedTuple):
    """Temporaries that take over the same bytes from each other, in kernels that run in place."""

    buffers: list[int]
    size_bytes: int
    first_step: int
    last_step: int


def plan_memory(program: Program, alignment_bytes: int) -> Program:
    # A model has hundreds of temporaries, in a few layouts.
    byte_range, typical_size = cache(attrgetter("byte_range")), cache(typical)
    ranges = {x: byte_range(program.buffers[x].layout) for x in program.with_role(Role.TEMPORARY)}
    tenancies = _tenancies(program, ranges, alignment_bytes)
    typically = [tenancy._replace(size_bytes=typical_size(tenancy.size_bytes)) for tenancy in tenancies]
    offsets = _offsets(typically, len(program.steps))
    if any(isinstance(tenancy.size_bytes, Size) for tenancy in tenancies):
        offsets = _stacked(tenancies, offsets)
    buffers, ends = list(program.buffers), set()
    for tenancy, offset_bytes in zip(tenancies, offsets, strict=True):
        for buffer in tenancy.buffers:
            start, stop = ranges[buffer]
            buffers[buffer] = buffers[buffer]._replace(offset_bytes=offset_bytes - start)
            ends.add(offset_bytes + stop - start)
    return replace(program, buffers=tuple(buffers), arena_bytes=_highest(ends))


def _tenancies(
    program: Program, ranges: Mapping[int, tuple[int, int]], alignment_bytes: int
) -> list[_Tenancy]:
    """In the order of their first steps."""
    last_step = {buffer: number for number, step in enumerate(program.steps) for buffer in step.buffers}
    tenancies: list[_Tenancy] = []
    tenancy_of: dict[int, int] = {}
    for number, step in enumerate(program.steps):
        dying = [x.buffer for x in step.reads if x.buffer in tenancy_of and last_step[x.buffer] == number]
        for buffer in step.buffers:
            if buffer not in ranges or buffer in tenancy_of:
                continue
            alike = (x for x in dying if same(ranges[x], ranges[buffer]) and step.may_overwrite(x, buffer))
            if (overwritten := next(alike, None)) is None:
                start, stop = ranges[buffer]
                tenancy_of[buffer] = len(tenancies)
                tenancies.append(_Tenancy([], round_up(stop - start, alignment_bytes), number, number))
            else:
                dying = [x for x in dying if x != overwritten]
                tenancy_of[buffer] = tenancy_of[overwritten]
            tenancy = tenancies[tenancy_of[buffer]]
            tenancy.buffers.append(buffer)
            tenancies[tenancy_of[buffer]] = tenancy._replace(last_step=last_step[buffer])
    return tenancies


def _offsets(tenancies: list[_Tenancy], step_count: int) -> list[int]:
    """Aim at the most bytes that are ever live together, and go above that only where no gap is wide enough.

    A newcomer leans on the neighbour that stays longest, so that what is freed first joins the gap. The
    arena's two ends stay for ever, so the results of a chain take turns at them and waste nothing.
    """
    changes = [0] * (step_count + 1)
    for tenancy in tenancies:
        changes[tenancy.first_step] += tenancy.size_bytes
        changes[tenancy.last_step + 1] -= tenancy.size_bytes
    top_bytes = max(accumulate(changes))
    live: list[tuple[int, int, float]] = []  # start, stop and last step, by address
    offsets = []
    for _, size_bytes, first_step, last_step in tenancies:
        live = [block for block in live if block[2] >= first_step]
        walls = [(0, 0, math.inf), *live, (top_bytes, top_bytes, math.inf)]
        places = [
            (-stay, start - stop, offset)
            for (_, stop, stay_below), (start, _, stay_above) in pairwise(walls)
            if start - stop >= size_bytes
            for stay, offset in ((stay_below, stop), (stay_above, start - size_bytes))
        ]
        offsets.append(min(places)[2] if places else walls[-2][1])
        top_bytes = max(top_bytes, offsets[-1] + size_bytes)
        live = sorted([*live, (offsets[-1], offsets[-1] + size_bytes, last_step)])
    return offsets


def _stacked(tenancies: list[_Tenancy], typical_offsets: list[int]) -> list[int]:
    """Offsets that suit any sizes: each tenancy rests on those that are below it at the typical ones."""
    offsets = [0] * len(tenancies)
    floors: dict[int, int] = {}  # by step, the top of what has been placed
    for index in sorted(range(len(tenancies)), key=typical_offsets.__getitem__):
        _, size_bytes, first_step, last_step = tenancies[index]
        steps = range(first_step, last_step + 1)
        offsets[index] = _highest({floors.get(step, 0) for step in steps})
        floors.update(dict.fromkeys(steps, offsets[index] + size_bytes))
    return offsets


def _highest(sizes: set[int]) -> int:
    if len(sizes) == 1:
        return maximum(0, *sizes)
    return reduce(maximum, sorted(sizes, key=lambda size: (-typical(size), str(size))), 0)
