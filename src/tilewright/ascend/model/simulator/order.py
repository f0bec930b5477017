"""Happens-before within one core: a vector clock per pipe. Simulated time plays no part in it."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.errors import RaceError, SyncError
from tilewright.ascend.ir.instruction import Signal, SignalKind
from tilewright.ascend.model.interpreter import Site
from tilewright.ascend.model.sequencer import describe

Clock: TypeAlias = tuple[int, ...]
"""For each pipe, the step up to which its instructions are known to have finished."""


class Event(NamedTuple):
    """One execution of an instruction. Steps count from 1 in each block."""

    block: int
    step: int
    site: Site
    clock: Clock

    def follows(self, earlier: Event) -> bool:
        same_block = self.block == earlier.block
        return same_block and (self.step == earlier.step or earlier.step <= self.clock[earlier.site.pipe])

    def describe(self, is_write: bool) -> str:
        site, verb = self.site, "write" if is_write else "read"
        return f"  {verb:5}  {site.pipe.name:4}  {site.instruction.name}  {site.source}"


def race(what: str, earlier: Event, earlier_writes: bool, later: Event, later_writes: bool) -> RaceError:
    first, second = earlier.site.pipe, later.site.pipe
    if first is second:
        advice = f"A pipe does not order its own accesses. Put pipe_barrier(Pipe.{first.name}) between them."
    else:
        advice = (
            f"Nothing makes the second wait for the first. Add a {first.name} -> {second.name} dependency."
        )
    error = RaceError(
        "\n".join([f"race on {what}", earlier.describe(earlier_writes), later.describe(later_writes), advice])
    )
    error.locate(later.site.source, later.block)
    return error


class Order:
    def __init__(self, block: int) -> None:
        self.events: list[Event] = []
        self._block = block
        self._clocks: list[Clock] = [(0,) * len(Pipe) for _ in Pipe]
        self._flags: dict[tuple[int, ...], tuple[Event, Clock]] = {}
        self._last_waits: dict[tuple[int, ...], Event] = {}
        self._unlocks: dict[tuple[int, ...], dict[Pipe, Clock]] = {}

    def step(self, site: Site, *, follows_its_pipe: bool = False) -> Event:
        step = len(self.events) + 1
        clock = self._clocks[site.pipe]
        if follows_its_pipe or site.pipe is Pipe.S:
            clock = _with(clock, site.pipe, step - 1)
        event = Event(self._block, step, site, clock)
        self.events.append(event)
        return event

    def synchronise(self, site: Site, signal: Signal) -> None:
        event = self.step(site)
        kind, key = signal
        finished = _with(event.clock, site.pipe, event.step)
        if kind is SignalKind.SET:
            self._require_cleared(event, key)
            self._flags[key] = (event, finished)
        elif kind is SignalKind.WAIT:
            self._last_waits[key] = event
            self._learn(site.pipe, self._flags.pop(key)[1])
        elif kind is SignalKind.UNLOCK:
            self._unlocks.setdefault(key, {})[site.pipe] = finished
        elif kind is SignalKind.LOCK:
            for pipe, clock in self._unlocks.get(key, {}).items():
                if pipe is not site.pipe:  # a mutex does not order two sections of one pipe
                    self._learn(site.pipe, clock)
        else:
            self._learn(site.pipe, finished if kind is SignalKind.BARRIER else (event.step,) * len(Pipe))

    def finish(self) -> None:
        for key, (event, _) in self._flags.items():
            error = SyncError(f"{describe(key)} is still set at exit, and would leak into the next kernel")
            error.locate(event.site.source)
            raise error

    def _learn(self, pipe: Pipe, clock: Clock) -> None:
        # What the scalar unit has waited for precedes everything that it issues from now on.
        for learner in Pipe if pipe is Pipe.S else (pipe,):
            self._clocks[learner] = tuple(map(max, self._clocks[learner], clock))

    def _require_cleared(self, event: Event, key: tuple[int, ...]) -> None:
        """A flag is one bit, so a set that overtakes the previous wait is lost, and the next wait hangs."""
        if key in self._flags:
            raise SyncError(
                f"{describe(key)} is set again, with no wait since {self._flags[key][0].site.source}"
            )
        wait = self._last_waits.get(key)
        if wait is not None and wait.site.pipe is not Pipe.S and not event.follows(wait):
            raise SyncError(
                f"{describe(key)} can be set again before the wait at {wait.site.source} has cleared it. "
                f"Use another id, or add a {wait.site.pipe.name} -> {event.site.pipe.name} dependency."
            )


def _with(clock: Clock, pipe: Pipe, step: int) -> Clock:
    return (*clock[:pipe], step, *clock[pipe + 1 :])
