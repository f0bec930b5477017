"""Updates in place: a temporary that is copied whole, to or from somewhere, moves there if nobody can tell.

The partition gives each version of an updated array a buffer of its own, copies the older version into it,
and copies the last one back to the caller. That is always right. Without the copies, a write costs its part.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from heapq import merge
from itertools import groupby
from typing import NamedTuple, TypeAlias

from tilewright.ir.copy import Copy
from tilewright.ir.program import Draft, Program, Role, Step
from tilewright.ir.sizes import same, typical
from tilewright.ir.view import View
from tilewright.passes.aliasing import read_first, set_aside

# Steps keep their times while others come and go. The second number orders those that replace one step.
_Time: TypeAlias = tuple[int, int]


class _Move(NamedTuple):
    """A temporary, and where in its host it would lie."""

    guest: int
    host: int
    distance_bytes: int

    def applied(self, step: Step) -> Step:
        views = (
            x._replace(buffer=self.host).moved(self.distance_bytes) if x.buffer == self.guest else x
            for x in step.views
        )
        return replace(step, views=tuple(views))


class _LateRead(NamedTuple):
    """A read of what the other buffer's writes would have replaced, and the last time that it is intact."""

    time: _Time
    operand: int
    intact: _Time


def update_in_place(program: Program) -> Program:
    if not any(isinstance(step, Copy) for step in program.steps):
        return program
    mover = _Mover(program)
    # An array's versions become one buffer first: only then are its copies in and out between the same two.
    for time in mover.copies():
        mover.try_to_drop(time, only_versions=True)
    for time in sorted(mover.copies(), key=lambda time: -typical(mover.steps[time].views[0].layout.nbytes)):
        mover.try_to_drop(time, only_versions=False)
    mover.draft.steps = [step for _, step in sorted(mover.steps.items())]
    return mover.draft.finish().without_idle_buffers()


class _Mover:
    def __init__(self, program: Program) -> None:
        self.draft = Draft.without_steps(program)
        self.steps: dict[_Time, Step] = {}
        self._times: defaultdict[int, list[_Time]] = defaultdict(list)  # at which each buffer is touched
        for number, step in enumerate(program.steps):
            self._put((number, 0), step)

    def copies(self) -> list[_Time]:
        return [time for time, step in self.steps.items() if isinstance(step, Copy)]

    def try_to_drop(self, time: _Time, *, only_versions: bool) -> None:
        step = self.steps.get(time)
        moves = [] if step is None else list(self._moves_that_drop(step))
        if len(moves) < (2 if only_versions else 1):
            return
        move = min(moves, key=lambda move: len(self._times[move.guest]))
        late_reads = self._late_reads(move)
        if late_reads is None:
            return
        late_views = [self.steps[read.time].views[read.operand] for read in late_reads]
        late_bytes = sum(view.distinct.layout.nbytes for view in late_views)
        if typical(late_bytes - self.draft.buffers[move.guest].layout.nbytes) >= 0:
            return
        for read in late_reads:
            self._set_aside(read)
        for each in list(self._times[move.guest]):
            if not _is_idle(moved := move.applied(self._take(each))):
                self._put(each, moved)

    def _moves_that_drop(self, step: Step) -> Iterator[_Move]:
        if not isinstance(step, Copy) or step.overlapping or not same(step.dst.strides, step.src.strides):
            return
        for guest, host in (step.views, step.views[::-1]):
            layout, role, _ = self.draft.buffers[guest.buffer]
            is_whole = same((guest.byte_range, guest.layout.nbytes), (layout.byte_range, layout.nbytes))
            if role is Role.TEMPORARY and is_whole and guest.buffer != host.buffer:
                yield _Move(guest.buffer, host.buffer, host.offset_bytes - guest.offset_bytes)

    def _late_reads(self, move: _Move) -> list[_LateRead] | None:
        """The reads that would see other values after the move. None if setting them aside cannot mend it."""
        guest, host, _ = move
        role, other = self.draft.buffers[host].role, {guest: host, host: guest}
        # What has been written to each since the two were last made equal, in the host's addresses.
        unshared: dict[int, list[View]] = {guest: [], host: []}
        late_reads, last_copy = [], None
        for time in self._times_of_either(move):
            if time > self._times[guest][-1] and not unshared[guest]:
                break
            step = self.steps[time]
            moved = move.applied(step)
            is_copy = any(same(move, other) for other in self._moves_that_drop(step))
            writes = [(i, x.buffer) for i, x in enumerate(step.writes) if x.buffer in other and not is_copy]
            for operand in range(step.write_count, len(step.views)):
                if (buffer := step.views[operand].buffer) not in other:
                    continue
                now = [i for i, x in writes if x != buffer and not moved.runs_in_place(i, operand)]
                rivals = [*unshared[other[buffer]], *(moved.views[i] for i in now)]
                if _is_idle(moved) and not is_copy:
                    rivals = unshared[other[buffer]]
                if any(map(moved.views[operand].may_meet, rivals)):
                    if is_copy or last_copy is None or unshared[buffer] or step.views[operand].indirect:
                        return None
                    late_reads.append(_LateRead(time, operand, last_copy))
            if is_copy:
                unshared, last_copy = {guest: [], host: []}, time
            for operand, buffer in writes:
                # A kernel that meets a bad index has written rubbish by the time that it says so.
                if role in (Role.INPUT, Role.WEIGHT) or (role is Role.STATE and step.may_fail_half_done):
                    return None
                unshared[buffer].append(moved.views[operand])
        return None if unshared[guest] and role is not Role.TEMPORARY else late_reads

    def _times_of_either(self, move: _Move) -> Iterator[_Time]:
        """From the guest's first step on."""
        guests, hosts = self._times[move.guest], self._times[move.host]
        later = (hosts[index] for index in range(bisect_left(hosts, guests[0]), len(hosts)))
        return (time for time, _ in groupby(merge(guests, later)))

    def _set_aside(self, read: _LateRead) -> None:
        step = self._take(read.time)
        if isinstance(step, Copy):
            step = read_first(self.draft, step)
        else:
            views = list(step.views)
            views[read.operand] = set_aside(self.draft, views[read.operand])
            step = replace(step, views=tuple(views))
        self._put(read.time, step)
        self._put((read.intact[0], len(self.draft.buffers)), self.draft.steps.pop())

    def _put(self, time: _Time, step: Step) -> None:
        self.steps[time] = step
        for buffer in set(step.buffers):
            insort(self._times[buffer], time)

    def _take(self, time: _Time) -> Step:
        step = self.steps.pop(time)
        for buffer in set(step.buffers):
            del self._times[buffer][bisect_left(self._times[buffer], time)]
        return step


def _is_idle(step: Step) -> bool:
    return isinstance(step, Copy) and same(step.dst, step.src)
