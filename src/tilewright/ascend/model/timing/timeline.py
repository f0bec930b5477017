"""Lays one core's steps out in time, on parallel pipes that meet at flags, mutexes and the way to GM."""

from __future__ import annotations

import bisect
import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.instruction import SignalKind
from tilewright.ascend.model.timing.recorder import Repeat, Steps, TimedStep

_RELEASES, _ACQUIRES = (SignalKind.SET, SignalKind.UNLOCK), (SignalKind.WAIT, SignalKind.LOCK)
_REMEMBERED_GAPS = 64
_SETTLING_ROUNDS = 3
"""How often a repeat is laid out before its pace is taken as steady."""


class Span(NamedTuple):
    """A step on its pipe, in cycles from the block's start; without a step, iterations that were skipped."""

    pipe: Pipe
    start: float
    end: float
    step: TimedStep | None
    usable: float
    """When its result can be used."""
    busy: float
    """What it adds to the time for which its pipe has work in flight."""


class Mark(NamedTuple):
    """How a timeline once stood."""

    tables: list[list[float]]
    released: dict[Hashable, float]
    buses_free: list[float]


class Bus:
    """One core's share of a bandwidth. `cycles` gives, by item, for how long a transfer takes it."""

    def __init__(self, cycles: list[float], idle_credit: float) -> None:
        self._cycles = cycles
        self._idle_credit = idle_credit
        self._gaps: list[list[float]] = []  # the start and end of each recent idle stretch, in order
        self.free = 0.0  # when it is free for good

    def serve(self, item: int, start: float, quiet_since: float) -> float:
        """When a transfer has had its turn. The core has used no bandwidth of any kind after `quiet_since`.

        Steps come in program order, not in time order: a load may start before earlier stores that are
        still waiting for their data. So a transfer first fills the gaps that such stores have left.
        """
        cycles = self._cycles[item]
        if not cycles:
            return start
        if start > self.free:
            # Other cores ran ahead while this one was idle, and leave it more than its share in return.
            begin = start - self._idle_credit * max(0, start - quiet_since)
            self._gaps = [*self._gaps[-_REMEMBERED_GAPS:], [self.free, begin]]
            self.free = begin
        for gap in self._gaps[bisect.bisect_right(self._gaps, start, key=operator.itemgetter(1)) :]:
            begin = max(start, gap[0])
            gap[0] = min(begin + cycles, gap[1])
            if begin + cycles <= gap[1]:
                return gap[0]
            cycles -= gap[1] - begin
        self.free += cycles
        return self.free

    def skip(self, cycles: float) -> None:
        self._gaps = [[start + cycles, end + cycles] for start, end in self._gaps]
        self.free += cycles


class Timeline:
    def __init__(
        self, items: list[TimedStep | Repeat], buses: list[Bus], issue_cycles: float, *, traced: bool
    ) -> None:
        self._items = items
        self._buses = buses
        self._issue_cycles = issue_cycles
        self.spans: list[Span] | None = [] if traced else None
        self.busy = [0.0] * len(Pipe)
        self._free = [0.0] * len(Pipe)  # when each pipe can start its next step
        self._finished = [0.0] * len(Pipe)  # when its results so far can be used
        self._released: dict[Hashable, float] = defaultdict(float)
        self._released_by: dict[Hashable, Pipe] = {}

    @property
    def end(self) -> float:
        return max(*self._free, *self._finished)

    def run(self, steps: Steps) -> None:
        items, free, finished, scalar = self._items, self._free, self._finished, Pipe.S
        for index in steps:
            step = items[index]
            if isinstance(step, Repeat):
                self._repeat(step)
                continue
            pipe = step.pipe
            if pipe is not scalar:
                free[scalar] += self._issue_cycles
                self.busy[scalar] += self._issue_cycles
            start = max(free[pipe], free[scalar])
            if step.signal is not None:
                free[pipe] = self._synchronise(pipe, start, *step.signal)
                continue
            # Unit flags let Mmad and Fixpipe overlap on one tile, but neither overtake the other.
            if (tile := step.cost.unit_flags) is not None:
                start = max(start, self._released["start", tile])
            end = start + step.cost.cycles
            if step.gm is not None:
                quiet_since = max(bus.free for bus in self._buses)
                end = max(end, *[bus.serve(index, start, quiet_since) for bus in self._buses])
            if tile is not None:
                end = max(end, self._released["end", tile])
                self._released["start", tile], self._released["end", tile] = start, end
            usable = end + step.cost.latency_cycles
            busy = max(0, usable - max(start, finished[pipe]))
            self.busy[pipe] += busy
            finished[pipe] = max(finished[pipe], usable)
            free[pipe] = usable if pipe is scalar else end
            if self.spans is not None and step.site is not None:
                self.spans.append(Span(pipe, start, end, step, usable, busy))

    def _synchronise(self, pipe: Pipe, now: float, kind: SignalKind, key: tuple[int, ...]) -> float:
        """When the pipe may go on."""
        if kind in _RELEASES:
            self._released[key], self._released_by[key] = max(now, self._finished[pipe]), pipe
            return now
        if kind in _ACQUIRES:  # a pipe that takes its own mutex again does not wait for itself
            return now if self._released_by.get(key) is pipe else max(now, self._released[key])
        return max(now, self._finished[pipe] if kind is SignalKind.BARRIER else self.end)

    def hold(self, pipe: Pipe, until: float) -> None:
        """Issue a wait that ends at this time."""
        self._free[Pipe.S] += self._issue_cycles
        self.busy[Pipe.S] += self._issue_cycles
        self._free[pipe] = max(self._free[pipe], self._free[Pipe.S], until)

    def drained(self, pipe: Pipe) -> float:
        """Issue a signal, and say when the pipe has finished all before it."""
        self.hold(pipe, 0)
        return max(self._free[pipe], self._finished[pipe])

    def _repeat(self, repeat: Repeat) -> None:
        rounds = 1 if repeat.is_long else _SETTLING_ROUNDS
        for _ in range(min(repeat.times, rounds)):
            mark = self.mark()
            self.run(repeat.body)
        if repeat.times > rounds:
            self.extrapolate(mark, repeat.times - rounds)

    def mark(self) -> Mark:
        tables = [list(table) for table in (self.busy, self._free, self._finished)]
        return Mark(tables, dict(self._released), [bus.free for bus in self._buses])

    def extrapolate(self, mark: Mark, times: int) -> None:
        """Skip so many more stretches like the one since the mark."""
        starts, busy = list(self._free), list(self.busy)
        # A bus lags by the credit that it has, and keeps no faster pace than the pipes while it catches up.
        pace = max(map(operator.sub, self._free, mark.tables[1]))
        for table, old in zip((self.busy, self._free, self._finished), mark.tables, strict=True):
            table[:] = [now + times * (now - then) for now, then in zip(table, old, strict=True)]
        for bus, then in zip(self._buses, mark.buses_free, strict=True):
            bus.skip(times * min(pace, bus.free - then))
        for key, now in self._released.items():
            self._released[key] = now + times * (now - mark.released.get(key, now))
        if self.spans is not None:
            self.spans += [
                Span(pipe, starts[pipe], end, None, end, self.busy[pipe] - busy[pipe])
                for pipe in Pipe
                if (end := self._free[pipe]) > starts[pipe]
            ]
