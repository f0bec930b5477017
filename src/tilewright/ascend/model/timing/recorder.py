"""Records what the blocks of a launch issue, without data, as sequences of costed steps.

A small launch is recorded in full. In a large one, a loop that has settled into a pattern is cut short and
the pattern stands for the iterations skipped, as a sample of the blocks stands for those between them.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.errors import KernelError
from tilewright.ascend.ir.instruction import COSTED_ADDRESS_BITS, Cost, Operands, Signal
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.language.isa.scalar import as_scalar
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.interpreter import Site, run_block
from tilewright.ascend.model.sequencer import Sequencer

EXACT_STEPS = 128_000
EXACT_STEPS_PER_BLOCK = 16_000
"""A launch within both limits is recorded in full, if its blocks are about equally long."""
_OUTER_SAMPLE = (12, 3000)
_INNER_SAMPLE = (6, 150)
"""The least iterations and steps of a loop that are seen before the rest is extrapolated."""
_IRREGULAR_STEPS = 12_000
"""Those of an outer loop that has no period from its start, as when a tile is loaded only now and then."""
_LONG_STEPS = 150
"""An iteration of so many steps forgets how the pipes stood at its start. Shorter ones must settle."""
_SETTLING_ITERATIONS = 8

Value: TypeAlias = int | float | np.float32
Data: TypeAlias = Mapping[Storage, NDArray[np.generic]]
"""The GM tensors whose contents are known."""


class Step(NamedTuple):
    """An instruction with its cost or, without a site, some scalar work."""

    site: Site | None
    pipe: Pipe
    cost: Cost
    signal: Signal | None = None
    gm: Global | None = None
    """The tensor that it moves to or from over the shared bandwidth."""
    writes_gm: bool = False


class Repeat(NamedTuple):
    body: Steps
    times: int
    is_long: bool
    """Whether one round shows its pace."""


Steps: TypeAlias = tuple[int, ...]
"""Indices into `Recording.items`. Equal items have one index, so like sequences compare equal cheaply."""


@dataclass(frozen=True)
class Recording:
    items: list[Step | Repeat]
    blocks: list[Steps]
    operands: Mapping[int, Operands]
    """Of one execution of each instruction among the items, so that it can be costed for another chip."""
    is_exact: bool
    """Whether nothing was extrapolated."""
    guessed: bool
    """Whether the program loaded an integer that was not to be had without data, and got 0."""

    @functools.cached_property
    def totals(self) -> list[tuple[Step, int]]:
        """How often each step runs, over all blocks."""
        counts: Counter[int] = Counter()
        for sequence, blocks in Counter(self.blocks).items():
            for index, count in Counter(sequence).items():
                counts[index] += count * blocks
        # A repeat is numbered after everything in it, so one pass downwards unfolds them all.
        for index in reversed(range(len(self.items))):
            if isinstance(repeat := self.items[index], Repeat) and counts[index]:
                for inner, count in Counter(repeat.body).items():
                    counts[inner] += count * repeat.times * counts[index]
        return [
            (step, counts[n]) for n, step in enumerate(self.items) if isinstance(step, Step) and counts[n]
        ]


def record(binding: Binding, data: Data, budget: Budget, *, exact: bool) -> Recording:
    recorder = _Recorder(binding, data, budget)
    with contextlib.suppress(_TooLong):
        allowance = math.inf if exact else min(EXACT_STEPS / binding.blocks, EXACT_STEPS_PER_BLOCK)
        return recorder.recording(
            [recorder.record_block(block, allowance) for block in range(binding.blocks)]
        )
    blocks: dict[int, Steps] = {}
    # Enough to find, by bisection, both where the shares of the work change and where the tail begins.
    enough = 2 * binding.blocks.bit_length() + 2
    recorded = 0
    spans = deque([(0, binding.blocks - 1)])
    while spans:
        first, last = spans.popleft()
        for block in (first, last):
            if block not in blocks:
                blocks[block] = recorder.record_block(block)
                recorded += 1
        if last - first < 2:
            continue
        if blocks[first] == blocks[last] or recorded >= enough:
            blocks.update(dict.fromkeys(range(first + 1, last), blocks[first]))
            recorder.is_exact = False
        else:
            spans += [(first, (first + last) // 2), ((first + last) // 2, last)]
    return recorder.recording([blocks[block] for block in range(binding.blocks)])


def record_first(binding: Binding, budget: Budget) -> Recording:
    """A recording in which a sample of the first block stands for all."""
    recorder = _Recorder(binding, {}, budget)
    recorder.is_exact = False
    return recorder.recording([recorder.record_block(0)] * binding.blocks)


def known_value(site: Site, address: int, data: Data) -> tuple[Value, bool]:
    """What a scalar load gives without a simulation, and whether that is known and not just 0."""
    tensor = site.tensors[0]
    array, index = data.get(tensor.storage), address // tensor.dtype.itemsize
    if array is not None and 0 <= index < array.size:
        return as_scalar(array[index]), True
    return as_scalar(tensor.dtype.type(0)), False


class _TooLong(Exception):
    """A block has more steps than are recorded in full."""


class _Recorder:
    def __init__(self, binding: Binding, data: Data, budget: Budget) -> None:
        self.is_exact = True
        self._guessed = False
        self._binding = binding
        self._data = data
        self._budget = budget
        self._indices: dict[Step | Repeat, int] = {}
        self._operands: dict[int, Operands] = {}
        self._costed: dict[tuple[object, ...], tuple[int, Signal | None]] = {}
        self._scalar_work: dict[int, int] = {}

    def recording(self, blocks: list[Steps]) -> Recording:
        return Recording(list(self._indices), blocks, self._operands, self.is_exact, self._guessed)

    def record_block(self, block: int, allowance: float | None = None) -> Steps:
        """In full, within an `allowance` of steps. Without one, long loops are sampled."""
        self._allowance, self._depth = allowance, 0
        self._sequence: list[int] = []
        self._sequencer = Sequencer(self._sequence.append)
        self._steps = 0
        run_block(self._binding, block, self)
        try:
            self._sequencer.finish()
        except KernelError as error:
            error.locate(block=block)
            raise
        return tuple(self._sequence)

    def compute(self, operations: int) -> None:
        self._budget.spend()
        self._steps += 1
        if self._allowance is not None and self._steps > self._allowance:
            raise _TooLong
        if operations not in self._scalar_work:
            cycles = operations * self._binding.program.chip.timing.scalar_cycles
            self._scalar_work[operations] = self._index(Step(None, Pipe.S, Cost(cycles)))
        self._sequence.append(self._scalar_work[operations])

    def issue(self, site: Site, scalars: tuple[Value, ...], addresses: tuple[int, ...]) -> Value | None:
        self._steps += 1
        key = (site, scalars, *map(operator.and_, addresses, _costed_bits(site)))
        costed = self._costed.get(key)
        if costed is None:
            costed = self._costed[key] = self._cost(site, scalars, addresses)
        index, signal = costed
        self._sequencer.issue(site, signal, index)
        if site.result is None:
            return None
        value, is_known = known_value(site, addresses[0], self._data)
        self._guessed |= not is_known and bool(site.instruction.reads) and site.tensors[0].dtype.kind in "iu"
        return value

    def iterate(self, indices: range) -> Iterable[int]:
        return self._sample(indices) if self._allowance is None else indices

    def _index(self, item: Step | Repeat) -> int:
        return self._indices.setdefault(item, len(self._indices))

    def _cost(
        self, site: Site, scalars: tuple[Value, ...], addresses: tuple[int, ...]
    ) -> tuple[int, Signal | None]:
        instruction, chip = site.instruction, self._binding.program.chip
        operands = site.operands(self._binding, scalars, addresses)
        instruction.check(operands, chip)
        step = Step(site, site.pipe, instruction.cost(operands, chip), instruction.signal(operands))
        for tensor in site.tensors:
            if step.cost.bus_bytes and isinstance(tensor.storage, Global):
                writes = tensor in instruction.tensors(instruction.writes)
                step = step._replace(gm=tensor.storage, writes_gm=writes)
        index = self._index(step)
        self._operands[index] = operands
        return index, step.signal

    def _sample(self, indices: range) -> Iterator[int]:
        """Yield a loop's first and last iterations, and record a repeat in place of those between."""
        is_inner, sequence, first_step = self._depth > 0, self._sequence, self._steps
        least_iterations, least_steps = _INNER_SAMPLE if is_inner else _OUTER_SAMPLE
        marks, seen, is_long = [len(sequence)], list[Steps](), False
        self._depth += 1
        for index in indices:
            yield index
            seen.append(tuple(sequence[marks[-1] :]))
            marks.append(len(sequence))
            steps = self._steps - first_step
            is_long = steps >= _LONG_STEPS * len(seen)
            is_plain = is_inner and is_long and len(seen) > 2 and seen[-1] == seen[-2]
            if is_plain or (len(seen) >= least_iterations and steps >= least_steps):
                if is_inner or least_steps == _IRREGULAR_STEPS or _period(seen):
                    break
                least_steps = _IRREGULAR_STEPS
        done = len(seen)
        # The last iterations are run, since tails and the draining of a pipeline show there.
        if (left := len(indices) - done - (1 if is_long else 2)) > 0:
            # Without a period, all but the warm-up serves as one. It is even, so that two slots keep their
            # turns, which may go at two paces even if their steps are alike.
            period = math.lcm(_period(seen[2:]) or (done - 2) // 2 * 2, 1 if is_long else 2)
            if skipped := left // period:
                folded = max(0, done - (2 if is_long else _SETTLING_ITERATIONS)) // period
                repeat = Repeat(tuple(sequence[marks[done - period] :]), folded + skipped, is_long)
                sequence[marks[done - folded * period] :] = [self._index(repeat)]
                done += skipped * period
                self.is_exact = False
        yield from indices[done:]
        self._depth -= 1


@functools.lru_cache(maxsize=4096)
def _costed_bits(site: Site) -> tuple[int, ...]:
    return tuple(COSTED_ADDRESS_BITS[tensor.memory] for tensor in site.tensors)


def _period(iterations: list[Steps]) -> int | None:
    """The least one that shows three times: two rare events alone are any distance apart."""
    numbers: dict[Steps, int] = {}
    kinds = [numbers.setdefault(steps, len(numbers)) for steps in iterations]
    periods = range(1, max(1, len(kinds) // 3) + 1)
    return next((period for period in periods if kinds[period:] == kinds[:-period]), None)
