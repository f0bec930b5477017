"""Records what the blocks of a launch issue, without data, as sequences of costed steps.

A small launch is recorded in full. In a large one, a loop that has settled into a pattern is cut short and
the pattern stands for the iterations skipped, as a sample of the blocks stands for those between them.
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.errors import KernelError
from tilewright.ascend.ir.instruction import Cost, Signal
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.language.isa.scalar import as_scalar
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.interpreter import Site, run_block
from tilewright.ascend.model.sequencer import Sequencer

EXACT_STEPS = 128_000
EXACT_STEPS_PER_BLOCK = 16_000
"""A launch within both limits is recorded in full, if its blocks are about equally long."""
_SAMPLE_STEPS = 300
_SAMPLE_ITERATIONS = 6
"""The least of a loop that is seen before the rest is extrapolated."""
_ADDRESS_MASK = 511
"""The bits of an address on which a cost may depend."""


class Reuse(enum.IntEnum):
    """When the block last touched the GM bytes that it reads."""

    NEVER = 0
    RECENTLY = 1
    """So recently that L2 still has them."""
    LONG_AGO = 2


class Step(NamedTuple):
    """An instruction with its cost or, without a site, some scalar work."""

    site: Site | None
    pipe: Pipe
    cost: Cost
    signal: Signal | None = None
    gm: Global | None = None
    """The tensor that it moves to or from over the shared bandwidth."""
    writes_gm: bool = False
    reuse: Reuse = Reuse.NEVER


class Repeat(NamedTuple):
    body: Steps
    times: int


Steps: TypeAlias = tuple[int, ...]
"""Indices into `Recording.items`. Equal items have one index, so like sequences compare equal cheaply."""


@dataclass(frozen=True)
class Recording:
    items: list[Step | Repeat]
    blocks: list[Steps]
    in_unison: frozenset[Site]
    """The transfers that start at the same GM address in every block."""
    is_exact: bool
    """Whether nothing was extrapolated."""
    guessed: bool
    """Whether the program loaded an integer that was not to be had without data, and got 0."""

    @cached_property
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


def record(
    binding: Binding, data: Mapping[Storage, NDArray[Any]], budget: Budget, *, exact: bool
) -> Recording:
    recorder = _Recorder(binding, data, budget, exact)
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
        if recorder.is_large and (blocks[first] == blocks[last] or recorded >= enough):
            blocks.update(dict.fromkeys(range(first + 1, last), blocks[first]))
            recorder.is_exact = False
        else:
            spans += [(first, (first + last) // 2), ((first + last) // 2, last)]
    sequences = [blocks[block] for block in range(binding.blocks)]
    starts = recorder.first_addresses
    in_unison = frozenset(site for site in starts if len(starts[site]) > len({*starts[site].values()}) == 1)
    return Recording(list(recorder.indices), sequences, in_unison, recorder.is_exact, recorder.guessed)


def record_first(binding: Binding, budget: Budget) -> Recording:
    """A recording in which the first block stands for all."""
    recorder = _Recorder(binding, {}, budget, exact=False)
    sequences = [recorder.record_block(0)] * binding.blocks
    return Recording(list(recorder.indices), sequences, frozenset(), False, recorder.guessed)


class _Costed(NamedTuple):
    step: Step
    indices: tuple[int, ...]
    """Of the step, for each kind of reuse if it moves GM."""
    gm_operand: int


class _Recorder:
    def __init__(
        self, binding: Binding, data: Mapping[Storage, NDArray[Any]], budget: Budget, exact: bool
    ) -> None:
        self.indices: dict[Step | Repeat, int] = {}
        self.first_addresses: dict[Site, dict[int, int]] = defaultdict(
            dict
        )  # of uncached transfers, by block
        self.is_exact = True
        self.is_large = False
        self.guessed = False
        self._binding = binding
        self._data = data
        self._budget = budget
        self._costed: dict[tuple[Any, ...], _Costed] = {}
        self._scalar_work: dict[int, int] = {}
        program, chip = binding.program, binding.program.chip
        self._allowance = float("inf") if exact else min(EXACT_STEPS / binding.blocks, EXACT_STEPS_PER_BLOCK)
        cached_bytes = sum(binding.places[t].size_bytes for t in program.tensors if not t.bypass_l2)
        cores = min(binding.blocks, chip.cores(program.core))
        self._l2_share_bytes = float("inf") if cached_bytes <= chip.l2_bytes else chip.l2_bytes / cores

    def record_block(self, block: int) -> Steps:
        self._block = block
        self._sequence: list[int] = []
        self._sequencer = Sequencer(self._sequence.append)
        self._steps = 0
        self._cached_bytes = 0
        self._last_touched: dict[tuple[Global, int], int] = {}
        run_block(self._binding, block, self)
        try:
            self._sequencer.finish()
        except KernelError as error:
            error.locate(block=block)
            raise
        self.is_large |= self._steps > self._allowance
        return tuple(self._sequence)

    def compute(self, operations: int) -> None:
        self._budget.spend()
        self._steps += 1
        if operations not in self._scalar_work:
            cycles = operations * self._binding.program.chip.timing.scalar_cycles
            self._scalar_work[operations] = self._index(Step(None, Pipe.S, Cost(cycles)))
        self._sequence.append(self._scalar_work[operations])

    def issue(self, site: Site, scalars: tuple[Any, ...], addresses: tuple[int, ...]) -> Any:
        self._steps += 1
        key = (site, scalars, *[address & _ADDRESS_MASK for address in addresses])
        costed = self._costed.get(key)
        if costed is None:
            costed = self._costed[key] = self._cost(site, scalars, addresses)
        step, indices, gm_operand = costed
        reuse = Reuse.NEVER if step.gm is None else self._touch(site, step, step.gm, addresses[gm_operand])
        self._sequencer.issue(site, step.signal, indices[reuse])
        return None if site.result is None else self._load(site, addresses[0])

    def iterate(self, indices: range) -> Iterable[int]:
        return indices if len(indices) < 2 * _SAMPLE_ITERATIONS else self._sample(indices)

    def _index(self, item: Step | Repeat) -> int:
        return self.indices.setdefault(item, len(self.indices))

    def _cost(self, site: Site, scalars: tuple[Any, ...], addresses: tuple[int, ...]) -> _Costed:
        instruction, chip = site.instruction, self._binding.program.chip
        operands = site.operands(self._binding, scalars, addresses)
        instruction.check(operands, chip)
        step = Step(site, site.pipe, instruction.cost(operands, chip), instruction.signal(operands))
        for position, tensor in enumerate(site.tensors):
            if step.cost.bus_bytes and isinstance(tensor.storage, Global):
                step = step._replace(
                    gm=tensor.storage, writes_gm=tensor in instruction.tensors(instruction.writes)
                )
                return _Costed(
                    step, tuple(self._index(step._replace(reuse=reuse)) for reuse in Reuse), position
                )
        return _Costed(step, (self._index(step),), 0)

    def _touch(self, site: Site, step: Step, tensor: Global, address: int) -> Reuse:
        """L2 is taken to drop what was used longest ago, and every core to fill it at this one's pace."""
        if tensor.bypass_l2:
            self.first_addresses[site].setdefault(self._block, address)
            return Reuse.NEVER
        last = self._last_touched.get((tensor, address))
        self._cached_bytes += step.cost.moved_bytes
        self._last_touched[tensor, address] = self._cached_bytes
        if last is None:
            return Reuse.NEVER
        return Reuse.RECENTLY if self._cached_bytes - last <= self._l2_share_bytes else Reuse.LONG_AGO

    def _load(self, site: Site, address: int) -> Any:
        tensor = site.tensors[0]
        array, index = self._data.get(tensor.storage), address // tensor.dtype.itemsize
        if array is not None and 0 <= index < array.size:
            return as_scalar(array[index])
        self.guessed |= tensor.dtype.kind in "iu"
        return as_scalar(tensor.dtype.type(0))

    def _sample(self, indices: range) -> Iterator[int]:
        """Yield a loop's first and last iterations, and record a repeat in place of those between."""
        sequence, first_step = self._sequence, self._steps
        marks = [(len(sequence), self._cached_bytes)]
        done = 0
        while done < len(indices) and (
            done < _SAMPLE_ITERATIONS or self._steps < max(self._allowance, first_step + _SAMPLE_STEPS)
        ):
            yield indices[done]
            done += 1
            marks.append((len(sequence), self._cached_bytes))
        if len(indices) - done > _SAMPLE_ITERATIONS:
            period = _period([tuple(sequence[marks[n][0] : marks[n + 1][0]]) for n in range(done)])
            # The last iterations are run, since tails and the draining of a pipeline show there.
            if (skipped := (len(indices) - done - 2) // period) > 0:
                start, cached_bytes = marks[done - period]
                sequence.append(self._index(Repeat(tuple(sequence[start:]), skipped)))
                self._cached_bytes += skipped * (self._cached_bytes - cached_bytes)
                done += skipped * period
                self.is_exact = False
        yield from indices[done:]


def _period(iterations: list[Steps]) -> int:
    """The least period of a loop after its warm-up. Without one, all of that part serves as a sample.

    It is even, so that the two slots of a buffer keep their turns even if no step shows which is in use.
    """
    numbers: dict[Steps, int] = {}
    settled = [
        numbers.setdefault(steps, len(numbers)) for steps in iterations[max(2, len(iterations) // 3) :]
    ]
    for period in range(2, len(settled) // 2 + 1, 2):
        if settled[period] == settled[0] and settled[period:] == settled[:-period]:
            return period
    return len(settled) // 2 * 2
