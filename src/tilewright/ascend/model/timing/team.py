"""Lays out cores that wait for one another's flags: those of a mixed block, or all that meet at a SyncAll.

Each core has a timeline of its own, and they take turns from one flag to the next. When all have come back to
where they were in their repeats, with the same flags pending, the stretch between stands for the later ones.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tilewright.ascend.chips import Pipe, Timing
from tilewright.ascend.ir.cores import MAX_COUNT, CoreId, Mode, senders
from tilewright.ascend.ir.instruction import SignalKind
from tilewright.ascend.model.timing.recorder import Repeat, Steps, TimedStep, crossing_items
from tilewright.ascend.model.timing.timeline import Mark, Timeline

_Key: TypeAlias = tuple[int, ...]


@dataclass(eq=False)
class _Cursor:
    """A core's place in its steps, or in one run of a repeat."""

    item: int | None
    rounds_left: int
    position: int = 0


@dataclass(eq=False)
class _Member:
    core: CoreId
    timeline: Timeline
    frames: list[_Cursor] = field(default_factory=list)
    sets: dict[_Key, list[float]] = field(default_factory=lambda: defaultdict(list))
    """When it has set each flag."""
    waits: dict[_Key, int] = field(default_factory=lambda: defaultdict(int))


class _Sighting(NamedTuple):
    """A member as it was when the team was last in some state."""

    frames: list[tuple[_Cursor, int]]
    mark: Mark
    latest_sets: dict[_Key, float]


class Team:
    def __init__(
        self, items: Sequence[TimedStep | Repeat], timelines: Mapping[CoreId, Timeline], timing: Timing
    ) -> None:
        self._items, self._hop_cycles = items, timing.cross_core_cycles
        self._far_cycles = max(timing.cross_core_cycles, timing.cross_block_cycles)
        # In a mixed launch, SyncAll goes to the block's cube core, among the blocks, and back.
        self._relays = 2 if len({core.kind for core in timelines}) > 1 else 0
        self._crossing = crossing_items(items)
        self._members = {core: _Member(core, timeline) for core, timeline in timelines.items()}
        self._senders = functools.cache(lambda core, key: senders(core, key, list(timelines)))
        self._stretches = functools.cache(self._cut_at_flags)
        self._seen: dict[Hashable, tuple[int, list[_Sighting]]] = {}
        self._is_stuck = False

    def run(self, steps: Mapping[CoreId, Steps]) -> None:
        walks = [self._walk(member, steps[core], _Cursor(None, 1)) for core, member in self._members.items()]
        while walks:
            before = self._progress()
            walks = [walk for walk in walks if next(walk, False)]
            self._is_stuck = self._progress() == before
            if any(len(member.frames) > 1 for member in self._members.values()):
                self._skip_if_steady()

    def _progress(self) -> int:
        return sum(sum(x.waits.values()) + sum(map(len, x.sets.values())) for x in self._members.values())

    def _cut_at_flags(self, steps: Steps) -> list[Steps | int]:
        stretches: list[Steps | int] = []
        for crosses, group in itertools.groupby(steps, self._crossing.__contains__):
            run = tuple(group)
            stretches += run if crosses else [run]
        return stretches

    def _walk(self, member: _Member, steps: Steps, frame: _Cursor) -> Iterator[bool]:
        """Pauses after each set, and for as long as a wait's set is not laid out."""
        member.frames.append(frame)
        while frame.rounds_left:
            frame.rounds_left -= 1
            for frame.position, stretch in enumerate(self._stretches(steps)):
                if isinstance(stretch, tuple):
                    member.timeline.run(stretch)
                elif isinstance(item := self._items[stretch], Repeat):
                    yield from self._walk(member, item.body, _Cursor(stretch, item.times))
                else:
                    assert item.signal is not None
                    for kind, key in item.signal.parts:
                        yield from self._signal(member, item.pipe, kind, key)
        member.frames.pop()

    def _signal(self, member: _Member, pipe: Pipe, kind: SignalKind, key: _Key) -> Iterator[bool]:
        timeline = member.timeline
        if kind is SignalKind.BARRIER_ALL:
            timeline.hold(pipe, timeline.end)
        elif kind is SignalKind.CROSS_SET:
            member.sets[key].append(timeline.drained(pipe))
            yield True
        else:
            turn = member.waits[key]
            sets = [(self._members[core], theirs) for core, theirs in self._senders(member.core, key)]
            # In program order, one pipe's wait may stand before work of another that its set depends on.
            while any(len(x.sets[theirs]) <= turn for x, theirs in sets) and not self._is_stuck:
                yield True
            times = (x.sets[k][turn] if turn < len(x.sets[k]) else x.timeline.end for x, k in sets)
            timeline.hold(pipe, max(times) + self._latency_cycles(key[0]))
            member.waits[key] += 1
            self._is_stuck = False

    def _latency_cycles(self, mode: int) -> float:
        if mode == Mode.LAUNCH:
            return self._far_cycles + self._relays * self._hop_cycles
        return self._far_cycles if mode == Mode.KIND else self._hop_cycles

    def _skip_if_steady(self) -> None:
        members = list(self._members.values())
        places = tuple(tuple((frame.item, frame.position) for frame in x.frames) for x in members)
        pending = tuple(
            len(self._members[core].sets[theirs]) - count
            for x in members
            for key, count in x.waits.items()
            for core, theirs in self._senders(x.core, key)
        )
        now = [
            _Sighting(
                [(frame, frame.rounds_left) for frame in x.frames],
                x.timeline.mark(),
                {key: times[-1] for key, times in x.sets.items() if times},
            )
            for x in members
        ]
        periods, before = self._seen.get((places, pending), (0, []))
        advances = _advances(before, now) if before else []
        self._seen[places, pending] = (periods + 1 if advances else 0, now)
        # The first period may still be settling.
        if not advances or not periods or not (skipped := min(x.rounds_left // n for x, n in advances)):
            return
        for frame, rounds in advances:
            frame.rounds_left -= skipped * rounds
        for member, then in zip(members, before, strict=True):
            member.timeline.extrapolate(then.mark, skipped)
            for key, latest in then.latest_sets.items():
                times = member.sets[key]
                times[-MAX_COUNT:] = [x + skipped * (times[-1] - latest) for x in times[-MAX_COUNT:]]
        # A sighting inside the skipped repeat would now measure a pace across the skip.
        moved = {frame for frame, _ in advances}
        self._seen = {
            state: seen
            for state, seen in self._seen.items()
            if not any(frame in moved for each in seen[1] for frame, _ in each.frames)
        }


def _advances(before: Sequence[_Sighting], now: Sequence[_Sighting]) -> list[tuple[_Cursor, int]]:
    """The repeat in which each core that has moved has gone on, and by how many rounds; or none."""
    advances = []
    for then, later in zip(before, now, strict=True):
        pairs = list(zip(then.frames, later.frames, strict=True))
        changed = [(a, b) for a, b in pairs if a != b]
        if changed:
            ((frame, left_then), (same_frame, left)), *inner = changed
            if frame is not same_frame or any(a[1] != b[1] for a, b in inner):
                return []
            advances.append((frame, left_then - left))
    return advances
