"""Fusing the steps around products into them, wherever the target accepts the result.

The steps must hand over a temporary that nothing else reads. The fused step takes the place of the last, so
the others are put off, and nothing that they read may change meanwhile. The unfused program means the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from tilewright.ir.backend import Backend, Options
from tilewright.ir.bodies import rewritten
from tilewright.ir.chain import Chain
from tilewright.ir.choice import Ineligible
from tilewright.ir.constants import Constant
from tilewright.ir.copy import Copy
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.products import OUT
from tilewright.ir.program import Program, Role, Step
from tilewright.passes.merging import chained, reduces, with_epilogue, with_prologue
from tilewright.passes.optimisations import Outcome

_Fused = Matmul | Chain


def fuse_products(program: Program, backend: Backend, options: Options) -> Program:
    if not any(isinstance(step, Matmul) for step in program.steps):
        return program
    fuser = _Fuser(program, backend, options)
    # A chain's middle could pass for an epilogue, and an epilogue for the next product's prologue.
    for fuse in (fuser.chain, fuser.epilogue, fuser.prologues):
        for time in reversed(range(len(program.steps))):
            if isinstance(step := fuser.steps.get(time), Matmul | Chain):
                fuse(time, step)
    return replace(
        program, steps=tuple(step for _, step in sorted(fuser.steps.items()))
    ).without_idle_buffers()


class _Fuser:
    def __init__(self, program: Program, backend: Backend, options: Options) -> None:
        self._program, self._backend, self._options = program, backend, options
        self.steps: dict[int, Step] = {}  # by their times, which they keep while others go
        # For each buffer, the times and operands at which it is written, and those at which it is read.
        self._writes: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
        self._reads: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
        for time, step in enumerate(program.steps):
            self._put(time, step)

    def chain(self, time: int, first: _Fused) -> None:
        if not isinstance(first, Matmul) or not (reader := self._reader(first.out.buffer)):
            return
        middle_time, link = reader
        if not isinstance(middle := self.steps[middle_time], MapReduce):
            return
        for store, view in enumerate(middle.writes):
            last_time, operand = self._reader(view.buffer) or (middle_time, 0)
            if isinstance(second := self.steps[last_time], Matmul) and operand in second.factors:
                weights = (self._program.weights.get(x.buffer) for x in (*first.reads, *second.reads))
                if not reduces(middle) and Constant in map(type, weights):
                    return  # packing them gains more
                merge = partial(chained, first, middle, link, store, second)
                self._try("chain", merge, [time, middle_time, last_time], None)
                return

    def epilogue(self, time: int, work: _Fused) -> None:
        later, link = self._reader(work.out.buffer) or (time, 0)
        if isinstance(after := self.steps[later], MapReduce):
            self._try("epilogue", partial(with_epilogue, work, after, link), [time, later], OUT)

    def prologues(self, time: int, work: _Fused) -> None:
        for operand in work.factors:
            buffer = work.views[operand].buffer
            if self._reader(buffer) != (time, operand):
                continue
            ((earlier, store),) = self._writes[buffer]
            if isinstance(before := self.steps[earlier], MapReduce | Copy):
                rest = [other for other in range(before.write_count) if other != store]
                merge = partial(with_prologue, cast(_Fused, self.steps[time]), operand, before, store)
                if self._try("prologue", merge, [earlier, time], operand) and rest:
                    self._put(earlier, rewritten(cast(MapReduce, before), rest))

    def _reader(self, buffer: int) -> tuple[int, int] | None:
        """The one read of a temporary that is written once."""
        is_private = len(self._reads[buffer]) == len(self._writes[buffer]) == 1
        is_temporary = self._program.buffers[buffer].role is Role.TEMPORARY
        return next(iter(self._reads[buffer])) if is_private and is_temporary else None

    def _try(self, name: str, merge: Callable[[], _Fused], times: list[int], operand: int | None) -> bool:
        """Merge the steps at `times` into a map on `operand`, or a chain. Otherwise note why not."""
        is_last = times[-1] == len(self._program.steps) - 1
        try:
            if name in self._options.disable:
                raise Ineligible("disabled")
            fused = merge()
            if any(self._hazards(fused, times)):
                raise Ineligible("an array that it needs is written or read in between")
            self._backend.check_fused(fused, self._options if is_last else self._options.unforced)
        except Ineligible as reason:
            own = times[-1 if name == "prologue" else 0]
            self.steps[own] = self.steps[own].noted(Outcome(name, False, str(reason)))
            return False
        for time in times:
            self._take(time)
        formula = cast(Chain, fused).middle if operand is None else fused.map_on(operand)
        self._put(times[-1], fused.noted(Outcome(name, True, str(formula or "read where it lies"))))
        return True

    def _hazards(self, fused: _Fused, times: list[int]) -> Iterator[bool]:
        for operand, view in enumerate(fused.views):
            is_written = operand < fused.write_count
            was_due = next(time for time in times if view.buffer in self.steps[time].buffers)
            for time, other in self._writes[view.buffer].union(
                self._reads[view.buffer] if is_written else ()
            ):
                if was_due < time < times[-1] and time not in times:
                    yield view.may_meet(self.steps[time].views[other])
            for written, other_view in enumerate(() if is_written else fused.writes):
                if other_view.buffer == view.buffer and not fused.runs_in_place(written, operand):
                    yield view.may_meet(other_view)

    def _put(self, time: int, step: Step) -> None:
        self.steps[time] = step
        for operand, buffer in enumerate(step.buffers):
            (self._writes if operand < step.write_count else self._reads)[buffer].add((time, operand))

    def _take(self, time: int) -> Step:
        step = self.steps.pop(time)
        for operand, buffer in enumerate(step.buffers):
            (self._writes if operand < step.write_count else self._reads)[buffer].remove((time, operand))
        return step
