"""Records what the blocks of a launch issue, without data, as sequences of costed steps.

A small launch is recorded in full. In a large one, a loop that has settled into a pattern is cut short and
the pattern stands for the iterations skipped, as a sample of the blocks stands for those between them.

Each core is recorded alone. If the cuts leave the cross-core flags of a block unmatched, it is recorded again
with fewer of them.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import Core, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.cores import MAX_COUNT, Mode, cores_of, senders
from tilewright.ascend.ir.errors import KernelError
from tilewright.ascend.ir.instruction import COSTED_ADDRESS_BITS, Cost, Operands, Signal, SignalKind
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.language.isa.scalar import as_scalar
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.interpreter import Site, run_block
from tilewright.ascend.model.sequencer import Sequencer, deadlock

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
_DRAINING_ITERATIONS = 4
"""The last ones of a loop with cross-core flags, in which a pipeline over the cores may run empty."""
_SAMPLED_BLOCKS_STEPS = 400_000
"""Once so many steps are recorded, the blocks seen so far stand for the rest."""
_CROSS_CORE = (SignalKind.CROSS_SET, SignalKind.CROSS_WAIT, SignalKind.SYNC_ALL)

Value: TypeAlias = int | float | np.float32
Data: TypeAlias = Mapping[Storage, NDArray[np.generic]]
"""The GM tensors whose contents are known."""


class TimedStep(NamedTuple):
    """An instruction with its cost or, without a site, some scalar work."""

    site: Site | None
    core: Core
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
Block: TypeAlias = tuple[Steps, ...]
"""Those of each of its cores, in the order of `cores_of`."""


@dataclass(frozen=True)
class Recording:
    items: list[TimedStep | Repeat]
    blocks: list[Block]
    operands: Mapping[int, Operands]
    """Of one execution of each instruction among the items, so that it can be costed for another chip."""
    is_exact: bool
    """Whether nothing was extrapolated."""
    guessed: bool
    """Whether the program loaded an integer that was not to be had without data, and got 0."""

    @functools.cached_property
    def totals(self) -> list[tuple[TimedStep, int]]:
        """How often each step runs, over all blocks."""
        counts: Counter[int] = Counter()
        for sequence, cores in Counter(steps for block in self.blocks for steps in block).items():
            for index, count in Counter(sequence).items():
                counts[index] += count * cores
        return _unfolded(self.items, counts)


def _unfolded(items: Sequence[TimedStep | Repeat], counts: Counter[int]) -> list[tuple[TimedStep, int]]:
    # A repeat is numbered after everything in it, so one pass downwards unfolds them all.
    for index in reversed(range(len(items))):
        if isinstance(repeat := items[index], Repeat) and counts[index]:
            for inner, count in Counter(repeat.body).items():
                counts[inner] += count * repeat.times * counts[index]
    return [(step, counts[n]) for n, step in enumerate(items) if isinstance(step, TimedStep) and counts[n]]


def crossing_items(items: Sequence[TimedStep | Repeat]) -> set[int]:
    """The indices of the cross-core signals, and of the repeats that have one."""
    found: set[int] = set()
    for index, item in enumerate(items):
        if not found.isdisjoint(item.body) if isinstance(item, Repeat) else _crosses(item.signal):
            found.add(index)
    return found


def _crosses(signal: Signal | None) -> bool:
    return signal is not None and signal.kind in _CROSS_CORE


def record(binding: Binding, data: Data, budget: Budget, *, exact: bool) -> Recording:
    recorder = _Recorder(binding, data, budget)
    with contextlib.suppress(_TooLong):
        allowance = math.inf if exact else min(EXACT_STEPS / binding.blocks, EXACT_STEPS_PER_BLOCK)
        return recorder.recording(
            [recorder.record_block(block, allowance) for block in range(binding.blocks)]
        )
    sample = _sample_blocks(recorder, binding.blocks)
    recorder.is_exact &= len(sample) == binding.blocks
    blocks = [sample[0]]
    for block in range(1, binding.blocks):
        blocks.append(sample.get(block, blocks[-1]))
    return recorder.recording(blocks)


def _sample_blocks(recorder: _Recorder, count: int) -> dict[int, Block]:
    """Each stands for those up to the next."""
    sample: dict[int, Block] = {}

    def recorded(block: int) -> Block:
        return sample.get(block) or sample.setdefault(block, recorder.record_block(block))

    # Enough to find, by bisection, both where the shares of the work change and where the tail begins.
    enough = 3 * count.bit_length() + 2
    spans = deque([(0, count - 1)])
    while spans and len(sample) < enough and not recorder.has_long_blocks:
        first, last = spans.popleft()
        is_even = recorded(first) == recorded(last)
        # If tiles are dealt in turn, the same few blocks may get every tail, and the last is one of them.
        if last - first > 1 and not (is_even and (last < count - 1 or recorded(last - 1) == sample[last])):
            spans += [(first, (first + last) // 2), ((first + last) // 2, last)]
    kinds = [kind for kind, _ in groupby(sample[block] for block in sorted(sample))]
    if len(kinds) > len(set(kinds)):  # a kind comes back, so no block can stand for its neighbour
        for block in takewhile(lambda _: not recorder.is_spent, range(count)):
            recorded(block)
    return sample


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


class _Misjudged(Exception):
    """The iterations that were skipped in a loop with cross-core flags are unlike those that were seen."""


class _Recorder:
    def __init__(self, binding: Binding, data: Data, budget: Budget) -> None:
        self.is_exact = True
        self._guessed = False
        self._binding = binding
        self._data = data
        self._budget = budget
        self._indices: dict[TimedStep | Repeat, int] = {}
        self._operands: dict[int, Operands] = {}
        self._costed: dict[tuple[object, ...], tuple[int, Signal | None]] = {}
        self._scalar_work: dict[tuple[Core, int], int] = {}
        self._parts = {kind: binding.part(kind) for kind in binding.program.parts}
        self._crossings = self._sampled_steps = 0
        self._least_cut_depth = 0
        """A loop is run in full unless so many lie around it."""

    @property
    def is_spent(self) -> bool:
        return self._sampled_steps > _SAMPLED_BLOCKS_STEPS

    @property
    def has_long_blocks(self) -> bool:
        """Loops with cross-core flags and no pattern cannot be cut, so each block may take long to record."""
        return bool(self._crossings) and self.is_spent

    def recording(self, blocks: list[Block]) -> Recording:
        return Recording(list(self._indices), blocks, self._operands, self.is_exact, self._guessed)

    def record_block(self, block: int, allowance: float | None = None) -> Block:
        """In full, within an `allowance` of steps. Without one, long loops are sampled."""
        self._allowance, self._steps, self._has_cuts = allowance, 0, False
        cores = cores_of(self._binding.program.core, block)
        try:
            steps = tuple(self._record_core(*core) for core in cores)
            if len(cores) > 1:
                self._match_flags(steps)
        except _Misjudged:
            self._least_cut_depth += 1
            return self.record_block(block)
        self._sampled_steps += self._steps * (allowance is None)
        return steps

    def _record_core(self, block: int, kind: Core, sub_block: int) -> Steps:
        self._kind, self._depth = kind, 0
        self._sequence: list[int] = []
        self._trips: list[int] = []  # of each loop with cross-core flags so far
        self._sequencer = Sequencer(self._sequence.append)
        run_block(self._parts[kind], block, self, sub_block)
        try:
            self._sequencer.finish()
        except KernelError as error:
            error.locate(block=block)
            raise
        return tuple(self._sequence)

    def _match_flags(self, block: Block) -> None:
        """Every wait within a mixed block needs its set."""
        items, cores = list(self._indices), cores_of(Core.MIXED, 0)
        counts = {core: Counter[Signal]() for core in cores}
        sites: dict[Signal, Site] = {}
        for core, steps in zip(cores, block, strict=True):
            for step, count in _unfolded(items, Counter(steps)):
                if step.site is not None and step.signal is not None:
                    counts[core][step.signal] += count
                    sites[step.signal] = step.site
        for core in cores:
            for signal, waits in counts[core].items():
                if signal.kind is not SignalKind.CROSS_WAIT or signal.key[0] == Mode.KIND:
                    continue
                for sender, key in senders(core, signal.key, cores):
                    spare = counts[sender][Signal(SignalKind.CROSS_SET, key)] - waits
                    if self._has_cuts and not 0 <= spare <= MAX_COUNT:
                        raise _Misjudged
                    if spare < 0:
                        raise deadlock([(str(core), [(sites[signal], signal)])])

    def compute(self, operations: int) -> None:
        self._budget.spend()
        self._steps += 1
        if self._allowance is not None and self._steps > self._allowance:
            raise _TooLong
        if (work := (self._kind, operations)) not in self._scalar_work:
            cycles = operations * self._binding.program.chip.timing.scalar_cycles
            self._scalar_work[work] = self._index(TimedStep(None, self._kind, Pipe.S, Cost(cycles)))
        self._sequence.append(self._scalar_work[work])

    def issue(self, site: Site, scalars: tuple[Value, ...], addresses: tuple[int, ...]) -> Value | None:
        self._steps += 1
        key = (site, scalars, *map(operator.and_, addresses, _costed_bits(site)))
        costed = self._costed.get(key)
        if costed is None:
            costed = self._costed[key] = self._cost(site, scalars, addresses)
        index, signal = costed
        if signal is not None:
            self._crossings += _crosses(signal)
        self._sequencer.issue(site, signal, index)
        if site.result is None:
            return None
        value, is_known = known_value(site, addresses[0], self._data)
        self._guessed |= not is_known and bool(site.instruction.reads) and site.tensors[0].dtype.kind in "iu"
        return value

    def iterate(self, indices: range) -> Iterable[int]:
        return self._sample(indices) if self._allowance is None else indices

    def _index(self, item: TimedStep | Repeat) -> int:
        return self._indices.setdefault(item, len(self._indices))

    def _cost(
        self, site: Site, scalars: tuple[Value, ...], addresses: tuple[int, ...]
    ) -> tuple[int, Signal | None]:
        instruction, chip = site.instruction, self._binding.program.chip
        operands = site.operands(self._binding, scalars, addresses)
        instruction.check(operands, chip)
        step = TimedStep(
            site, self._kind, site.pipe, instruction.cost(operands, chip), instruction.signal(operands)
        )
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
        crossings, first_trip, period = self._crossings, len(self._trips), None
        self._depth += 1
        for index in indices:
            yield index
            seen.append(tuple(sequence[marks[-1] :]))
            marks.append(len(sequence))
            if self._depth <= self._least_cut_depth:
                continue
            steps = self._steps - first_step
            is_long = steps >= _LONG_STEPS * len(seen)
            if self._crossings > crossings:
                # The other cores cut their loops elsewhere, so only a true period keeps the flags matched.
                if len(seen) >= least_iterations:
                    if period := _period(seen[len(seen) // 3 :]):
                        break
                    least_iterations += least_iterations // 4
                continue
            is_plain = is_inner and is_long and len(seen) > 2 and seen[-1] == seen[-2]
            if is_plain or (len(seen) >= least_iterations and steps >= least_steps):
                if is_inner or least_steps == _IRREGULAR_STEPS or _period(seen):
                    break
                least_steps = _IRREGULAR_STEPS
        done = len(seen)
        # The last iterations are run, since tails and the draining of a pipeline show there.
        last = _DRAINING_ITERATIONS if period else 1 if is_long else 2
        if (left := len(indices) - done - last) > 0:
            # Without a period, all but the warm-up serves as one. It is even, so that two slots keep their
            # turns, which may go at two paces even if their steps are alike.
            settled = done if period else 2 if is_long else _SETTLING_ITERATIONS
            period = math.lcm(period or _period(seen[2:]) or (done - 2) // 2 * 2, 1 if is_long else 2)
            if skipped := left // period:
                folded = max(0, done - settled) // period
                repeat = Repeat(tuple(sequence[marks[done - period] :]), folded + skipped, is_long)
                sequence[marks[done - folded * period] :] = [self._index(repeat)]
                done += skipped * period
                self.is_exact, self._has_cuts = False, True
        cut = len(self._trips)
        yield from indices[done:]
        self._depth -= 1
        # Under a causal mask, say, a loop inside grows in steps that may be longer than the sample.
        if done > len(seen) and not set(self._trips[first_trip:cut]).issuperset(self._trips[cut:]):
            raise _Misjudged
        self._trips += [len(indices)] * (self._crossings > crossings)


@functools.lru_cache(maxsize=4096)
def _costed_bits(site: Site) -> tuple[int, ...]:
    return tuple(COSTED_ADDRESS_BITS[tensor.memory] for tensor in site.tensors)


def _period(iterations: list[Steps]) -> int | None:
    """The least one that shows three times: two rare events alone are any distance apart."""
    numbers: dict[Steps, int] = {}
    kinds = [numbers.setdefault(steps, len(numbers)) for steps in iterations]
    periods = range(1, max(1, len(kinds) // 3) + 1)
    return next((period for period in periods if kinds[period:] == kinds[:-period]), None)
