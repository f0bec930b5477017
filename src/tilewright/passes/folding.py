"""Folding constants: a temporary that is made from constants alone becomes one, and its steps go."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilewright.ir.bodies import rewritten
from tilewright.ir.constants import Computed, Constant
from tilewright.ir.copy import Copy
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.ops import Kind, Op
from tilewright.ir.program import Buffer, Program, Role, Step
from tilewright.ir.sizes import dims_of
from tilewright.runtime.arrays import NDArray

# Runs a program whose one argument is this array, which it writes.
Runner: TypeAlias = Callable[[Program, NDArray], None]

_WIDENING = frozenset({Op.CAST, Op.BROADCAST, Op.ADD, Op.SUBTRACT, Op.MULTIPLY})
_SMALL_BYTES = 1 << 16


def fold_constants(program: Program, run: Runner) -> Program:
    weights, buffers = dict(program.weights), list(program.buffers)
    if Constant not in map(type, weights.values()):
        return program
    writers, first_read = defaultdict[int, list[int]](list), dict[int, int]()
    for time, step in enumerate(program.steps):
        for view in step.reads:
            first_read.setdefault(view.buffer, time)
        for view in step.writes:
            writers[view.buffer].append(time)

    def is_foldable(step: Step) -> bool:
        sources = [weights.get(x.buffer) for x in step.reads if buffers[x.buffer].role is not Role.IOTA]
        return all(type(x) is Constant for x in sources) and not (step.scalars or dims_of(step))

    for buffer, times in sorted(writers.items(), key=lambda item: item[1][-1]):
        layout, role, _ = buffers[buffer]
        steps = [program.steps[time] for time in times]
        is_final = role is Role.TEMPORARY and times[-1] < first_read.get(buffer, -1) and not dims_of(layout)
        if not is_final or layout.byte_range[0] or not all(map(is_foldable, steps)):
            continue
        part = _part(replace(program, buffers=tuple(buffers), weights=weights), steps, buffer)
        sources = [x for x in part.weights.values() if type(x) is Constant]
        if sources and not _only_widens(steps, sources, layout.nbytes):
            key = part.buffers, part.steps, *(source.key for source in sources)
            store = sources[0].store.once(key, partial(Computed, layout.byte_range[1], partial(run, part)))
            weights[buffer], buffers[buffer] = Constant(store, layout), Buffer(layout, Role.WEIGHT)
    steps = [rest for step in program.steps if (rest := _unfolded_part(step, weights))]
    return replace(
        program, buffers=tuple(buffers), steps=tuple(steps), weights=weights
    ).without_idle_buffers()


def _unfolded_part(step: Step, folded: Container[int]) -> Step | None:
    kept = [operand for operand, view in enumerate(step.writes) if view.buffer not in folded]
    if len(kept) == step.write_count:
        return step
    return rewritten(step, kept) if kept and isinstance(step, MapReduce) else None


def _only_widens(steps: Sequence[Step], sources: Sequence[Constant], size_bytes: int) -> bool:
    """Whether the constants are narrow on purpose. A prologue can then widen them block by block."""

    def is_cheap(step: Step) -> bool:
        if isinstance(step, MapReduce):
            return all(x.op in _WIDENING or x.op.kind in (Kind.LEAF, Kind.ACCESS) for x in step.body)
        return isinstance(step, Copy)

    return size_bytes > max(_SMALL_BYTES, 1.5 * sum(x.nbytes for x in sources)) and all(map(is_cheap, steps))


def _part(program: Program, steps: Sequence[Step], result: int) -> Program:
    """A program of these steps alone, which is given `result` to write. It is numbered alike in any whole."""
    numbers = {
        old: new for new, old in enumerate(dict.fromkeys([result, *(x for y in steps for x in y.buffers)]))
    }
    written = {view.buffer for step in steps for view in step.writes}
    roles = dict.fromkeys(written, Role.TEMPORARY) | {result: Role.STATE}
    buffers = (program.buffers[x]._replace(role=roles.get(x, program.buffers[x].role)) for x in numbers)
    weights = {
        new: program.weights[old]
        for old, new in numbers.items()
        if old in program.weights and old not in written
    }
    renamed = tuple(step.renamed(numbers.__getitem__) for step in steps)
    return Program(tuple(buffers), renamed, (0,), weights=weights)
