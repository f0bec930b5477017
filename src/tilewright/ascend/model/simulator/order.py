"""Happens-before: a vector clock for each pipe of each core. Simulated time plays no part in it.

Cores that can wait for one another are a party, and share one order: a block's, or those of a whole launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.cores import CoreId
from tilewright.ascend.ir.errors import CoreConflictError, RaceError, SyncError
from tilewright.ascend.ir.instruction import Signal, SignalKind
from tilewright.ascend.model.interpreter import Site
from tilewright.ascend.model.sequencer import describe

Clock: TypeAlias = tuple[int, ...]
"""For each lane, which is a pipe of a core, the step up to which its instructions are known to be done."""


class Event(NamedTuple):
    """One execution of an instruction. Steps count from 1 in each party."""

    party: Sequence[CoreId]
    lane: int
    step: int
    site: Site
    clock: Clock

    @property
    def core(self) -> CoreId:
        return self.party[self.lane // len(Pipe)]

    @property
    def finished(self) -> Clock:
        """What is known to whoever has waited for it."""
        return _with(self.clock, self.lane, self.step)

    def follows(self, earlier: Event) -> bool:
        return self.party is earlier.party and (
            self.step == earlier.step or earlier.step <= self.clock[earlier.lane]
        )

    def describe(self, is_write: bool) -> str:
        site, verb = self.site, "write" if is_write else "read"
        return f"  {verb:5}  {site.pipe.name:4}  {site.instruction.name}  {site.source}"


def race(what: str, earlier: Event, earlier_writes: bool, later: Event, later_writes: bool) -> RaceError:
    first, second = earlier.site.pipe.name, later.site.pipe.name
    head, lines = f"race on {what}", [earlier.describe(earlier_writes), later.describe(later_writes)]
    if earlier.core.block != later.core.block:
        head = f"two blocks conflict on {what}"
        lines = [f"{line}  block {x.core.block}" for line, x in zip(lines, (earlier, later), strict=True)]
        advice = "Blocks have no order among themselves, unless sync_all or a flag in mode 0 gives one."
    elif earlier.core != later.core:
        lines = [f"{line}  {x.core}" for line, x in zip(lines, (earlier, later), strict=True)]
        advice = f"Nothing orders the two cores here. Set a cross-core flag on {first}, and wait on {second}."
    elif first == second:
        advice = f"A pipe does not order its own accesses. Put pipe_barrier(Pipe.{first}) between them."
    else:
        advice = f"Nothing makes the second wait for the first. Add a {first} -> {second} dependency."
    error = (RaceError if earlier.core == later.core else CoreConflictError)(
        "\n".join([head, *lines, advice])
    )
    error.locate(later.site.source, later.core.block)
    return error


class Order:
    """One core's clocks. `events` are those of its whole party."""

    def __init__(self, core: CoreId, party: Sequence[CoreId], events: list[Event]) -> None:
        self.events = events
        self._party = party
        self._first_lane = party.index(core) * len(Pipe)
        self._clocks: list[Clock] = [(0,) * (len(party) * len(Pipe))] * len(Pipe)
        self._flags: dict[tuple[int, ...], Event] = {}
        self._last_waits: dict[tuple[int, ...], Event] = {}
        self._unlocks: dict[tuple[int, ...], dict[Pipe, Clock]] = {}

    def step(self, site: Site, *, follows_its_pipe: bool = False) -> Event:
        step, lane = len(self.events) + 1, self._first_lane + site.pipe
        clock = self._clocks[site.pipe]
        if follows_its_pipe or site.pipe is Pipe.S:
            clock = _with(clock, lane, step - 1)
        event = Event(self._party, lane, step, site, clock)
        self.events.append(event)
        return event

    def synchronise(self, site: Site, signal: Signal) -> None:
        """Within the core."""
        event = self.step(site)
        kind, key = signal
        if kind is SignalKind.SET:
            self._require_cleared(event, key)
            self._flags[key] = event
        elif kind is SignalKind.WAIT:
            self._last_waits[key] = event
            self.learn(site.pipe, self._flags.pop(key).finished)
        elif kind is SignalKind.UNLOCK:
            self._unlocks.setdefault(key, {})[site.pipe] = event.finished
        elif kind is SignalKind.LOCK:
            for pipe, clock in self._unlocks.get(key, {}).items():
                if pipe is not site.pipe:  # a mutex does not order two sections of one pipe
                    self.learn(site.pipe, clock)
        elif kind is SignalKind.BARRIER:
            self.learn(site.pipe, event.finished)
        else:
            self.learn(site.pipe, *(_with(self._clocks[x], self._first_lane + x, event.step) for x in Pipe))

    def finish(self) -> None:
        for key, event in self._flags.items():
            raise leak(key, event)

    def learn(self, pipe: Pipe, *clocks: Clock) -> None:
        known = tuple(map(max, *clocks)) if len(clocks) > 1 else clocks[0]
        # What the scalar unit has waited for precedes everything that it issues from now on.
        for learner in Pipe if pipe is Pipe.S else (pipe,):
            self._clocks[learner] = tuple(map(max, self._clocks[learner], known))

    def _require_cleared(self, event: Event, key: tuple[int, ...]) -> None:
        """A flag is one bit, so a set that overtakes the previous wait is lost, and the next wait hangs."""
        if key in self._flags:
            raise SyncError(
                f"{describe(key)} is set again, with no wait since {self._flags[key].site.source}"
            )
        wait = self._last_waits.get(key)
        if wait is not None and wait.site.pipe is not Pipe.S and not event.follows(wait):
            raise SyncError(
                f"{describe(key)} can be set again before the wait at {wait.site.source} has cleared it. "
                f"Use another id, or add a {wait.site.pipe.name} -> {event.site.pipe.name} dependency."
            )


def leak(key: tuple[int, ...], event: Event) -> SyncError:
    error = SyncError(f"{describe(key)} is still set at exit, and would leak into the next kernel")
    error.locate(event.site.source, event.core.block)
    return error


def _with(clock: Clock, lane: int, step: int) -> Clock:
    return (*clock[:lane], step, *clock[lane + 1 :])
