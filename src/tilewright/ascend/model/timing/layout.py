"""The timelines of a launch's cores, and each one's share of the bandwidths."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable

from tilewright.ascend.chips import Core, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.cores import CoreId, cores_of
from tilewright.ascend.model.timing.memory import MemorySystem
from tilewright.ascend.model.timing.recorder import Block, Recording, Repeat, TimedStep
from tilewright.ascend.model.timing.team import Team
from tilewright.ascend.model.timing.timeline import Bus, Span, Timeline


class LaunchLayout:
    """The first of each set of like blocks stands for them all."""

    def __init__(self, binding: Binding, recording: Recording, memory: MemorySystem) -> None:
        self._program, self._recording = binding.program, recording
        self.cores = min(binding.blocks, binding.program.chip.cores(binding.program.core))
        alike: dict[Block, list[int]] = defaultdict(list)
        for block, steps in enumerate(recording.blocks):
            alike[steps].append(block)
        self.like_blocks = {blocks[0]: blocks for blocks in alike.values()}
        self._items = [
            x if isinstance(x, Repeat) else x._replace(cost=memory.cost(x)) for x in recording.items
        ]
        self._shares = [self._share(chip_cycles) for chip_cycles in (memory.fetch_cycles, memory.l2_cycles)]
        self.timelines: dict[CoreId, Timeline] = {}
        for first in self.like_blocks:
            if first not in (core.block for core in self.timelines):
                self.timelines |= self._lay_out(first, traced=False)

    def by_core(self, value_of: Callable[[int], float]) -> list[float]:
        """The sum of a figure of blocks, which are dealt to the cores in turn."""
        sums = [0.0] * self.cores
        for first, blocks in self.like_blocks.items():
            value = value_of(first)
            for block in blocks:
                sums[block % self.cores] += value
        return sums

    def _demand(self, cycles: list[float], block: int) -> float:
        return sum(cycles[index] for steps in self._recording.blocks[block] for index in steps)

    def _share(self, chip_cycles: Callable[[TimedStep], float]) -> list[float]:
        """Each item's time on a block's share of a bandwidth, from its time on the whole.

        The share is that at which the most demanding core finishes just as all the traffic has passed.
        """
        cycles: list[float] = []
        for item in self._recording.items:
            if isinstance(item, Repeat):
                cycles.append(item.times * sum(cycles[index] for index in item.body))
            else:
                cycles.append(chip_cycles(item))
        demands = self.by_core(functools.partial(self._demand, cycles))
        competitors = sum(demands) / max(demands) if any(demands) else 1
        return [each * competitors for each in cycles]

    def _lay_out(self, block: int, *, traced: bool) -> dict[CoreId, Timeline]:
        """The block, and all that it waits for."""
        program, timing = self._program, self._program.chip.timing
        steps = {
            core: each
            for first in (self.like_blocks if program.joins_blocks else [block])
            for core, each in zip(cores_of(program.core, first), self._recording.blocks[first], strict=True)
        }
        timelines = {
            core: Timeline(
                self._items,
                [Bus(x, timing.idle_credit) for x in self._shares],
                timing.scalar_cycles,
                traced=traced,
            )
            for core in steps
        }
        if program.joins_blocks or program.core is Core.MIXED:
            Team(self._items, timelines, timing).run(steps)
        else:
            for core, timeline in timelines.items():
                timeline.run(steps[core])
        return timelines

    def cycles(self, block: int) -> float:
        """Each core of a mixed block may use all of the block's share, but together they get no more."""
        ends = [self.timelines[core].end for core in cores_of(self._program.core, block)]
        return max(ends + [self._demand(share, block) for share in self._shares if len(ends) > 1])

    def busy_cycles(self, kind: Core, pipe: Pipe, block: int) -> float:
        cores = cores_of(self._program.core, block)
        return max(self.timelines[core].busy[pipe] for core in cores if core.kind is kind)

    def spans(self, core: CoreId) -> list[Span]:
        return self._lay_out(core.block, traced=True)[core].spans or []
