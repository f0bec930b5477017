"""How a launch uses its GM tensors again: what it touches first, and what L2 has lost when it comes back.

The blocks run only the part of their program that addresses GM, and are taken to move bytes at one pace. A
tile is known by the sector in which it starts. Whether L2 still has it depends on the distinct bytes that all
cores touched in between. Those are estimated from the spread of all such intervals, as in Eklov and
Hagersten's StatStack.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import KIB, SUB_BLOCKS, Core, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.cores import cores_of
from tilewright.ascend.ir.program import Body, Call, Program, Statement, walk
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.model.interpreter import Site, run_block
from tilewright.ascend.model.timing.recorder import Data, Recording, Value, known_value

SURELY_KEPT, SURELY_LOST = 0.7, 1.1
"""The distances, in capacities of L2, between which hits fade out: its sets do not fill evenly."""
_TOGETHER_BYTES = 32 * KIB
"""Cores that are less than this apart in their traffic wait for the same fetch."""
_NEAR_TRANSFERS, _FAR_TRANSFERS = 4096, 65536
"""How many transfers a sample follows: the second if L2 may be too small for what is read again."""
_THINNED_TURNS = 8
_Floats = NDArray[np.float64]


class TensorUse(NamedTuple):
    """One tensor in one launch that finds L2 empty. Bytes count whole sectors."""

    read_bytes: float = 0
    first_read_bytes: float = 0
    refetched_bytes: float = 0
    """Read again after L2 lost them."""
    waiting_share: float = 0
    """Of the reads, those that miss or that follow another core's miss too closely to gain from it."""
    written_bytes: float = 0
    """Distinct ones."""
    in_unison: bool = False
    """Whether several blocks read it past L2, all from one address."""


def kept_share(distance_bytes: _Floats, l2_bytes: int) -> _Floats:
    """How likely L2 still holds a line, after so many other distinct bytes."""
    return np.clip((SURELY_LOST - distance_bytes / l2_bytes) / (SURELY_LOST - SURELY_KEPT), 0, 1)


def survey(
    binding: Binding, recording: Recording, data: Data, *, exact: bool = False, first_only: bool = False
) -> dict[Global, TensorUse]:
    """The use of each tensor that DMA touches. With `first_only`, the first block stands for all."""
    chip, tensors = binding.program.chip, binding.program.tensors
    moved = np.zeros((len(tensors), 2))
    by_kind = dict.fromkeys(binding.program.parts, 0)
    for step, count in recording.totals:
        if step.gm is not None:
            by_kind[step.core] += count * step.cost.sector_bytes
            moved[tensors.index(step.gm), int(step.writes_gm)] += count * step.cost.sector_bytes
    sizes = np.array([binding.places[tensor].size_bytes for tensor in tensors], float)
    overflows = np.minimum(sizes, moved.sum(axis=1)).sum() > SURELY_KEPT * chip.l2_bytes
    is_reread = (moved[:, 0] > 1.05 * sizes) & (sizes > chip.l2_bytes / 64)
    limit = np.inf if exact else _FAR_TRANSFERS if overflows and is_reread.any() else _NEAR_TRANSFERS

    cores = min(binding.blocks, chip.cores(binding.program.core))
    is_mixed = binding.program.core is Core.MIXED
    # The cores of a mixed block keep in step, however much each moves.
    vector_pace = SUB_BLOCKS * max(1, by_kind[Core.CUBE]) / max(1, by_kind[Core.VECTOR]) if is_mixed else 1
    # What one of them stores and another loads is read at once, and takes no more room in L2 for that.
    handed_over = {tensor for tensor, both in zip(tensors, moved, strict=True) if is_mixed and both.all()}
    walker = _Walker(binding, data, limit / cores, exact, vector_pace, handed_over)
    for block in range(1 if first_only else binding.blocks):
        if block % cores or walker.count < limit * len(by_kind):
            walker.walk(block, block % cores)
        else:
            break
    # The cores that were not followed fill L2 as well.
    trace = walker.trace(chip.l2_bytes // (cores if first_only else 1) if overflows else None)

    touched = np.bincount(trace.tensor, trace.first_bytes, len(tensors))

    def lost_share(number: int) -> float:
        """Of a tensor between two sweeps, while the others are touched at the pace that the trace shows."""
        if first_only or not overflows:
            return 0
        distance_bytes = np.minimum(sizes, touched * sizes[number] / max(1, touched[number])).sum()
        return 1 - float(kept_share(distance_bytes, chip.l2_bytes))

    uses = {}
    for number, tensor in enumerate(tensors):
        read_bytes, written_bytes, size_bytes = map(float, (*moved[number], sizes[number]))
        starts = walker.starts[number]
        if tensor.bypass_l2:
            in_unison = len(starts) > len(set(starts)) == 1
            uses[tensor] = TensorUse(read_bytes, read_bytes, 0, 1, written_bytes, in_unison)
        elif tensor in handed_over:
            uses[tensor] = TensorUse(read_bytes, written_bytes=min(written_bytes, size_bytes))
        elif read_bytes or written_bytes:
            use = _reads(trace, number, read_bytes, size_bytes, lost_share(number))
            uses[tensor] = use._replace(written_bytes=min(written_bytes, size_bytes))
    return uses


class _Transfers(NamedTuple):
    """The transfers of all cores, in the order of time."""

    tensor: NDArray[np.int64]
    read_bytes: _Floats
    first_bytes: _Floats
    refetched_bytes: _Floats
    waiting_bytes: _Floats


def _reads(
    trace: _Transfers, tensor: int, read_bytes: float, size_bytes: float, lost_share: float
) -> TensorUse:
    """Scale what the trace shows of a tensor up to all of its reads."""
    mine = (trace.tensor == tensor) & (trace.read_bytes > 0)
    if not mine.any():
        return TensorUse(read_bytes, min(read_bytes, size_bytes), 0, 1)
    seen, first, refetched, waiting = (column[mine] for column in trace[1:])
    unseen_bytes, late = max(0, read_bytes - seen.sum()), slice(len(seen) // 2, None)

    def in_all(column: _Floats) -> float:
        """What was not seen goes on as the later half of what was, when L2 is no longer cold."""
        return float(column.sum() + unseen_bytes * column[late].sum() / seen[late].sum())

    first_bytes = min(size_bytes, first.sum() * read_bytes / seen.sum())
    refetched_bytes = in_all(refetched)
    # Tiles may overlap without starting alike. But if new ones go on past the tensor's end, it is read again.
    if unseen_bytes and size_bytes > first.sum():
        refetched_bytes += lost_share * max(0, in_all(first) - size_bytes)
    missed_bytes = first_bytes + refetched_bytes
    waiting_share = min(1, missed_bytes * waiting.sum() / max(1, first.sum() + refetched.sum()) / read_bytes)
    refetched_bytes = min(refetched_bytes, read_bytes - first_bytes)
    return TensorUse(read_bytes, float(first_bytes), float(refetched_bytes), float(waiting_share))


class _Enough(Exception):
    """A block has been followed far enough."""


class _Walker:
    """The consumer that notes each transfer's tile and size."""

    def __init__(
        self,
        binding: Binding,
        data: Data,
        block_limit: float,
        exact: bool,
        vector_pace: float,
        handed_over: Collection[Global],
    ) -> None:
        self._binding, self._vector_pace, self._handed_over = binding, vector_pace, handed_over
        self._outlines = {
            kind: dataclasses.replace(binding, program=_outline(part))
            for kind, part in binding.program.parts.items()
        }
        self._data, self._block_limit, self._exact = data, block_limit, exact
        self._numbers: Mapping[Storage, int] = {t: n for n, t in enumerate(binding.program.tensors)}
        self._sector_bytes = binding.program.chip.timing.sector_bytes
        self._shapes: dict[tuple[Site, tuple[Value, ...]], tuple[int, int, bool, float]] = {}
        self._transfers: list[tuple[int, int, bool, float]] = []  # tensor, sector, is_write, bytes
        self._cores: list[tuple[int, float, int]] = []  # a core, its time for a byte, where its transfers end
        self._loops = self._depth = 0
        self.starts: list[list[int]] = [[] for _ in self._numbers]
        """For each tensor, where each block first touches it."""

    @property
    def count(self) -> int:
        return len(self._transfers)

    def walk(self, block: int, core: int) -> None:
        first, members = self.count, cores_of(self._binding.program.core, block)
        for number, (_, kind, sub_block) in enumerate(members, core * len(members)):
            self._stop, self._depth = self.count + self._block_limit, 0
            with contextlib.suppress(_Enough):
                run_block(self._outlines[kind], block, self, sub_block)
            self._cores.append((number, self._vector_pace if kind is Core.VECTOR else 1, self.count))
        for tensor, sector in {each[0]: each[1] for each in reversed(self._transfers[first:])}.items():
            self.starts[tensor].append(sector)

    def compute(self, operations: int) -> None:
        pass

    def issue(self, site: Site, scalars: tuple[Value, ...], addresses: tuple[int, ...]) -> Value | None:
        if site.result is not None:
            return known_value(site, addresses[0], self._data)[0]
        if (shape := self._shapes.get((site, scalars))) is None:
            shape = self._shapes[site, scalars] = self._shape(site, scalars, addresses)
        tensor, position, is_write, size_bytes = shape
        if size_bytes:
            self._transfers.append((tensor, addresses[position] // self._sector_bytes, is_write, size_bytes))
        return None

    def _shape(
        self, site: Site, scalars: tuple[Value, ...], addresses: tuple[int, ...]
    ) -> tuple[int, int, bool, float]:
        position = next(n for n, tensor in enumerate(site.tensors) if isinstance(tensor.storage, Global))
        tensor, instruction = site.tensors[position], site.instruction
        cost = instruction.cost(site.operands(self._binding, scalars, addresses), self._binding.program.chip)
        is_write = tensor in instruction.tensors(instruction.writes)
        counts = is_write or tensor.storage not in self._handed_over
        return self._numbers[tensor.storage], position, is_write, cost.sector_bytes * counts

    def iterate(self, indices: range) -> Iterator[int]:
        """In a sample, a few turns stand for all of an innermost loop that keeps going on to other tiles."""
        self._loops += 1
        transfers, loops, marks = self._transfers, self._loops, []
        may_thin = self._depth and len(indices) >= 2 * _THINNED_TURNS and not self._exact
        self._depth += 1
        for turn, index in enumerate(indices):
            if len(transfers) >= self._stop:
                raise _Enough
            if may_thin and turn <= 2:
                marks.append(len(transfers))
                if turn == 2 and loops == self._loops and self._goes_on(*marks):
                    del transfers[marks[1] :]
                    yield from (indices[n * len(indices) // _THINNED_TURNS] for n in range(1, _THINNED_TURNS))
                    weight = len(indices) / _THINNED_TURNS
                    transfers[marks[0] :] = [(*each[:3], each[3] * weight) for each in transfers[marks[0] :]]
                    break
            yield index
        self._depth -= 1

    def _goes_on(self, start: int, middle: int, stop: int) -> bool:
        one, two = self._transfers[start:middle], self._transfers[middle:stop]
        return len(one) == len(two) and all(a[:2] != b[:2] for a, b in zip(one, two, strict=True))

    def trace(self, l2_bytes: int | None) -> _Transfers:
        """`l2_bytes` is None if everything fits."""
        table = np.array(self._transfers, np.int64).reshape(-1, 4)
        core, time = np.zeros(len(table), np.int64), np.zeros(len(table))
        clocks: dict[int, float] = {}
        start = 0
        for number, pace, stop in self._cores:
            lengths = pace * table[start:stop, 3]
            ends = clocks.get(number, 0) + np.cumsum(lengths, dtype=float)
            core[start:stop], time[start:stop] = number, ends - lengths
            clocks[number], start = ends[-1] if len(ends) else clocks.get(number, 0), stop
        is_cached = np.array([not tensor.bypass_l2 for tensor in self._binding.program.tensors], bool)
        order = np.argsort(time, kind="stable")
        order = order[is_cached[table[order, 0]]]
        return _follow_tiles(table[order], core[order], time[order], l2_bytes)


def _follow_tiles(
    table: NDArray[np.int64], core: NDArray[np.int64], time: _Floats, l2_bytes: int | None
) -> _Transfers:
    """Set each transfer against the last one of its tile."""
    by_tile = np.lexsort((table[:, 1], table[:, 0]))
    position = np.cumsum(table[:, 3], dtype=float)[by_tile]
    tiles, size, core, time = (
        table[by_tile, :2],
        table[by_tile, 3].astype(float),
        core[by_tile],
        time[by_tile],
    )
    is_again = (tiles == np.roll(tiles, 1, axis=0)).all(axis=1)
    is_again[:1] = False
    again = np.where(is_again, np.minimum(size, np.roll(size, 1)), 0)
    first, refetched = size - again, np.zeros(len(size))
    if l2_bytes is not None and len(size):
        gap = np.where(is_again, position - np.roll(position, 1), 0)
        refetched = again * (1 - kept_share(_distinct_bytes(gap, again, first.sum()), l2_bytes))
    is_close = is_again & (core != np.roll(core, 1)) & (time - np.roll(time, 1) < _TOGETHER_BYTES)
    leader = np.maximum.accumulate(np.where(is_close, 0, np.arange(len(size))))
    waiting = size * ((first + refetched) / size)[leader]
    in_time = np.argsort(by_tile)
    read = np.where(table[:, 2], 0, table[:, 3]).astype(float)
    return _Transfers(table[:, 0], read, first[in_time], refetched[in_time], waiting[in_time])


def _distinct_bytes(gap: _Floats, again: _Floats, first_bytes: float) -> _Floats:
    """How many distinct bytes a stretch of traffic as long as each gap holds, on average.

    A byte adds to them unless its own gap lies within the stretch. None holds more than the whole trace.
    """
    order = np.argsort(gap)
    shorter = np.cumsum((again * gap)[order])
    longer = first_bytes + again.sum() - np.cumsum(again[order])
    distinct = np.empty_like(gap)
    distinct[order] = (shorter + longer * gap[order]) / (first_bytes + again.sum())
    return np.minimum(distinct, first_bytes)


@functools.lru_cache(maxsize=256)
def _outline(program: Program) -> Program:
    """The program's transfers from and to GM, and the statements on which they depend."""
    needed: set[str] = set()

    def is_kept(statement: Statement) -> bool:
        if isinstance(statement, Call) and statement.instruction.pipe is not Pipe.S:
            return any(isinstance(storage, Global) for storage in statement.instruction.storages)
        if statement.bodies:
            return any(map(is_kept, (inner for body in statement.bodies for inner in body)))
        return statement.assigned is not None and statement.assigned.name in needed

    def cut(body: Body) -> Body:
        return tuple(statement.map_bodies(cut) for statement in body if is_kept(statement))

    while True:
        body = cut(program.body)
        used = {name for each in walk(body) for expr in each.expressions() for name in expr.variables()}
        if used <= needed:
            return dataclasses.replace(program, body=body)
        needed |= used
