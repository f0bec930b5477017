"""Cutting a fused kernel's rows into blocks, segments and work items.

Choices are made at typical sizes, and are right at any. Counts and lengths stay exact: see `ir.sizes`.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce

from tilewright.cpu.kernels.fused.recipe import MAX_UNROLL, TILE_ELEMS, Recipe
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.axes import Axis, trips
from tilewright.ir.integers import ceil_div, round_down, round_up
from tilewright.ir.mapreduce import Level, MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.sizes import divides, maximum, minimum, same, typical

# Vector instructions that take about 10 microseconds, the least that is worth handing to another thread.
GRAIN_COST = 24_000

# How many terms one accumulator adds up in a segment, which bounds a float32 sum's error by 128 x 2^-24.
_CHAIN_TERMS = 128
# Across rows, tiles are summed first. Few of them to a segment leaves more segments for threads to share.
_TILES_PER_SEGMENT = 32
# Narrower blocks read too little of each page, and wider ones push their own arrays out of L1.
_MIN_BLOCK_COLUMNS, _MAX_BLOCK_COLUMNS = 64, 1024
# A block of short rows is done sooner than memory answers.
_SHORT_BLOCKS_AHEAD = 4
# A virtual machine reports the whole of an L3 that it shares with others.
_MAX_L3_SHARE_BYTES = 3 << 20


def inner_axes(work: MapReduce) -> tuple[Axis, Axis]:
    """The innermost kept and swept axes. One that is missing has extent 1."""
    unit = Axis(1, (0,) * len(work.views))
    return (unit, *work.kept)[-1], (unit, *work.swept)[-1]


@dataclass(frozen=True)
class Tiling:
    """A work item is a block of rows and some of its segments. Only segments decide a sum's order.

    If rows are grouped (see `columns`), `group` is the innermost swept axis, and `work` is without it.
    """

    work: MapReduce
    recipe: Recipe
    machine: Machine
    along_rows: bool
    group: Axis | None = None

    @cached_property
    def lanes(self) -> int:
        return self.recipe.lanes(self.machine.isa)

    @cached_property
    def kept(self) -> Axis:
        return inner_axes(self.work)[0]

    @cached_property
    def swept(self) -> Axis:
        return inner_axes(self.work)[1]

    @property
    def group_elems(self) -> int:
        return self.group.extent if self.group else 1

    @property
    def row_elems(self) -> int:
        return self.work.row_elems * self.group_elems

    # Segments

    @cached_property
    def max_run_elems(self) -> int:
        if not self.along_rows:
            return _TILES_PER_SEGMENT * TILE_ELEMS
        return _CHAIN_TERMS * self.lanes * min(self._unrolls, default=MAX_UNROLL)

    @cached_property
    def _unrolls(self) -> list[int]:
        return [self.recipe.unroll(sweep) for sweep in range(self.recipe.depth)]

    @cached_property
    def runs_per_segment(self) -> int:
        if not self.along_rows:
            return maximum(1, _TILES_PER_SEGMENT // ceil_div(self.swept.extent, TILE_ELEMS))
        # A run gives its wide accumulator a term per step, and its tail's one for each vector left over.
        vectors = ceil_div(self.swept.extent, self.lanes)
        terms = reduce(
            maximum, [maximum(vectors // n, minimum(vectors, n)) for n in self._unrolls] or [vectors]
        )
        return maximum(1, _CHAIN_TERMS // terms)

    @cached_property
    def runs(self) -> int:
        return trips(self.work.swept[:-1]) * ceil_div(self.swept.extent, self.max_run_elems)

    @cached_property
    def segments(self) -> int:
        return ceil_div(self.runs, self.runs_per_segment if len(self.work.swept) > 1 else 1)

    # Blocks

    @cached_property
    def row_bytes(self) -> int:
        """What should stay in cache from one sweep to the next."""
        body, stashed = self.recipe.body, self.recipe.stashed
        computed = {
            value for values, buffered in self.recipe.sweeps for value in values if value not in buffered
        }
        held = [value for value in computed if body[value].op in (Op.LOAD, Op.GATHER) or value in stashed]
        return typical(self.row_elems) * max(1, sum(body[value].dtype.itemsize for value in held))

    @cached_property
    def block_rows(self) -> int:
        """Along rows, as many as stay in L1. Across them, as many as stay in L2, or else long streams."""
        caches, extent = self.machine.caches, self.kept.extent
        if self.along_rows:
            most, multiple = caches.l1_bytes // 2 // self.row_bytes, MAX_UNROLL if self.recipe.is_short else 1
            return minimum(extent, min(self.lanes, max(multiple, round_down(most, multiple))))
        group_elems = typical(self.group_elems)
        most = round_down(caches.l2_bytes // 2 * group_elems // self.row_bytes, self.lanes)
        if most < _MIN_BLOCK_COLUMNS or not self.recipe.depth:
            most = _MAX_BLOCK_COLUMNS
        else:
            share = typical(self.work.rows) * group_elems // self.machine.threads
            most = max(_MIN_BLOCK_COLUMNS, min(most, _MAX_BLOCK_COLUMNS, share))
        rows = ceil_div(extent, ceil_div(extent * group_elems, most))
        return minimum(extent, round_up(rows, self.lanes // math.gcd(self.lanes, group_elems)))

    @cached_property
    def blocks(self) -> int:
        return trips(self.work.kept[:-1]) * ceil_div(self.kept.extent, self.block_rows)

    @property
    def block_bytes(self) -> int:
        return typical(self.block_rows) * self.row_bytes

    @cached_property
    def buffer_rows(self) -> int:
        """A block's rows, or its columns, padded to whole vectors, if vectors run across them."""
        return (
            self.block_rows if self.along_rows else round_up(self.block_rows * self.group_elems, self.lanes)
        )

    @cached_property
    def buffer_run_elems(self) -> int:
        """The innermost swept axis, padded to whole vectors if vectors run along it."""
        return round_up(self.swept.extent, self.lanes) if self.along_rows else self.swept.extent

    @property
    def buffer_row_elems(self) -> int:
        return trips(self.work.swept[:-1]) * self.buffer_run_elems

    @cached_property
    def block_cost(self) -> int:
        vectors = self.buffer_rows * self.buffer_row_elems // self.lanes
        return maximum(1, vectors * sum(map(self.recipe.sweep_cost, range(self.recipe.depth + 1))))

    # Threads and memory

    @cached_property
    def is_split(self) -> bool:
        """Whether threads share the reductions of a row. Each step is then a stage of its own.

        That gives up having the row in one core's cache, so if it fits there, only idle threads excuse it.
        """
        depth, threads = self.recipe.depth, self.machine.threads
        fits = self.block_bytes <= self.machine.caches.l2_bytes
        is_starved = threads > 1 and typical(self.blocks) < threads * (1 if fits else 8)
        return (
            depth > 0
            and is_starved
            and typical(self.segments) > 1
            and typical(self.block_cost) > 2 * GRAIN_COST * (depth + 1)
        )

    @property
    def can_stash(self) -> bool:
        return not self.is_split and self.block_bytes <= self._cached_bytes

    @property
    def prefetch_rows(self) -> int:
        blocks_ahead = _SHORT_BLOCKS_AHEAD if self.recipe.is_short else 1
        return self.block_rows * blocks_ahead if 2 * self.block_bytes <= self._cached_bytes else 0

    @property
    def _cached_bytes(self) -> int:
        """What each thread can expect to find again in some cache."""
        caches = self.machine.caches
        return caches.l2_bytes + min(caches.l3_bytes // (2 * self.machine.threads), _MAX_L3_SHARE_BYTES)

    @cached_property
    def stored_bytes(self) -> int:
        stored = self.recipe.stores_at(Level.ELEMENT).values()
        return typical(self.work.rows * self.row_elems) * sum(
            self.work.body[value].dtype.itemsize for value in stored
        )

    @property
    def streams(self) -> bool:
        """A result that would not stay in cache beside its inputs goes around it, and is not read first."""
        # Prefetchers do not follow a transposition's scattered stores, so there it pays much sooner.
        return self.stored_bytes >= self.machine.caches.l3_bytes // (8 if self.recipe.transposed else 2)

    @property
    def should_stage(self) -> bool:
        """Only whole cache lines can be streamed. Rows that end inside one may make them up together."""
        if not (self.along_rows and self.streams and len(self.work.swept) == 1 and same(self.segments, 1)):
            return False
        stored = [(x, self.work.views[x].dtype.itemsize) for x in self.recipe.stores_at(Level.ELEMENT)]
        adjoin = all(
            same((self.swept.strides[x], self.kept.strides[x]), (itemsize, itemsize * self.swept.extent))
            for x, itemsize in stored
        )
        return adjoin and not all(divides(CACHE_LINE_BYTES, self.kept.strides[x]) for x, _ in stored)

    @property
    def prefetches_stores(self) -> bool:
        return not self.streams and self.stored_bytes > self.machine.caches.l2_bytes * self.machine.threads
