"""The `rows` template: vectors run along a row.

Each row leaves a vector per reduction, and one tree of shuffles turns a block's vectors into a single one
with a lane per row. So no row pays for a horizontal reduction, a division or a square root of its own.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.core.dtypes import BOOL
from tilewright.core.mapreduce import Level
from tilewright.core.ops import Op
from tilewright.cpu.builder import Int, Pointer, Value, Var, fold
from tilewright.cpu.frame import Frame
from tilewright.cpu.fused.emitter import Emitter, Run
from tilewright.cpu.fused.recipe import Access, Recipe
from tilewright.cpu.machine import CACHE_LINE_BYTES


def unroll_of(recipe: Recipe, sweep: int) -> int:
    """Short bodies need independent vectors to hide latency. Long ones would only compile slowly."""
    cost = recipe.sweep_cost(sweep)
    return 4 if cost <= 40 else 2 if cost <= 100 else 1


@dataclass(frozen=True)
class Rows:
    recipe: Recipe
    is_nested: bool

    def emit(self, frame: Frame) -> None:
        _RowsEmitter(frame, self.recipe, self.is_nested).emit()
        with frame.builder.when(frame.param("streams").ne(0)):
            frame.builder.fence()


class _RowsEmitter(Emitter):
    def __init__(self, frame: Frame, recipe: Recipe, is_nested: bool) -> None:
        super().__init__(frame, recipe, is_nested)
        b = self.b
        self.array_bytes = b.isa.vector_bytes
        self._stash_row_elems = frame.param("stash_row_elems")
        self._streams = frame.param("streams").ne(0)
        self._prefetch_rows = frame.param("prefetch_rows")
        # A vector for each reduction and row. Unused rows are zeroed, as rubbish may be slow subnormals.
        tile_bytes = recipe.partials_per_segment * self.lanes * b.isa.vector_bytes
        self._tile = b.stack(tile_bytes)
        with b.loop(0, tile_bytes, b.isa.vector_bytes) as offset:
            (self._tile + offset).store(b.const(0, lanes=b.isa.vector_bytes // 8))
        # Where each source of the cached values was when they were last computed.
        self._cached_from = frame.scratch + frame.param("keys_offset")
        if recipe.cached:
            with b.when(~frame.resumes):
                self._cached_from.word(len(recipe.cache_sources)).store(b.const(0))

    def begin_block(self) -> None:
        if not self.recipe.cached:
            return
        b = self.b
        keys = [*(self.pointers[operand].address for operand in self.recipe.cache_sources), b.const(1)]
        moved = [self._cached_from.word(i).load().ne(key) for i, key in enumerate(keys)]
        with b.when(fold(moved, operator.or_)):
            for i, key in enumerate(keys):
                self._cached_from.word(i).store(key)
            values = self.recipe.element_ancestry(list(self.recipe.cached), set())
            with (
                b.loop(0, self.segments) as segment,
                self.runs(segment) as run,
                b.loop(0, run.length, self.lanes) as start,
            ):
                known = self._vector(values, set(), {}, run, b.const(0), start, run.length - start)
                for value in self.recipe.cached:
                    self.buffer(value, run.position + start).store(known[value])

    def sweep(self, sweep: int, segment: Value) -> None:
        reductions = self.recipe.reductions(sweep)
        with self.b.loop(0, self.row_count) as row:
            for position, total in enumerate(self._sweep_row(sweep, segment, row)):
                self._tile_row(position, row).store(total)
        for position, reduction in enumerate(reductions):
            dtype, combine = self.recipe.body[reduction].dtype, self.combiner(reduction)
            vectors = [self._tile_row(position, row).load(dtype, self.lanes) for row in range(self.lanes)]
            self.partial(reduction, position, segment, 0).store(_reduce_each(vectors, combine))

    def _tile_row(self, position: int, row: Int) -> Pointer:
        return self._tile + (row + position * self.lanes) * self.b.isa.vector_bytes

    def _sweep_row(self, sweep: int, segment: Value, row: Value) -> list[Value]:
        b, recipe, lanes = self.b, self.recipe, self.lanes
        (values, buffered), reductions = recipe.sweeps[sweep], recipe.reductions(sweep)
        unroll = unroll_of(recipe, sweep)
        totals = [[Var(self.identity(reduction)) for _ in range(unroll)] for reduction in reductions]
        broadcasts = {
            v: self._broadcast(v, row)
            for v in values
            if recipe.body[v].op is Op.BROADCAST and v not in buffered
        }
        stores = recipe.stores_at(Level.ELEMENT) if sweep == recipe.depth else {}

        def vector(start: Value, count: Value | None, chain: int) -> dict[int, Value]:
            known = self._vector(values, buffered, broadcasts, run, row, start, count)
            for value in set(values).intersection(recipe.stashed) - buffered:
                self._buffered(value, run, row, start).store(known[value])
            for reduction, total in zip(reductions, totals, strict=True):
                grown = self.combiner(reduction)(known[recipe.body[reduction].args[0]], total[chain].value)
                masked = (
                    grown
                    if count is None
                    else b.select(b.first_lanes(count, lanes), grown, total[chain].value)
                )
                total[chain].value = masked
            return known

        def store(known: dict[int, Value], start: Value, count: Value | None, streams: bool) -> None:
            for operand, value in stores.items():
                pointer = self._element(operand, known[value].dtype.itemsize, run, row, start)
                if streams:
                    pointer.stream(known[value])
                else:
                    self.store(operand, known[value], pointer, self.run_strides[operand], count)

        with self.runs(segment) as run:
            streams = self._may_stream(stores, run, row)
            whole = run.length & -(unroll * lanes)
            with b.loop(0, whole, unroll * lanes) as first:
                starts = [first + chain * lanes for chain in range(unroll)]
                self._prefetch(sweep, run, row, first, unroll * lanes)
                results = [vector(start, None, chain) for chain, start in enumerate(starts)]
                for is_streamed in [False] if streams is None else b.either(streams):
                    for known, start in zip(results, starts, strict=True):
                        store(known, start, None, is_streamed)
            with b.loop(whole, run.length, lanes) as start:
                count = run.length - start
                store(vector(start, count, 0), start, count, False)
        return [
            fold([x.value for x in total], self.combiner(r))
            for r, total in zip(reductions, totals, strict=True)
        ]

    def _broadcast(self, value: int, row: Value) -> Value:
        _, dtype, _, (source,), _ = self.recipe.body[value]
        return (
            self.uniforms[source]
            if source in self.uniforms
            else self.slot(source, row).load(dtype).splat(self.lanes)
        )

    def _element(self, operand: int, itemsize: int, run: Run, row: Value, start: Value) -> Pointer:
        stride = itemsize if self.recipe.accesses[operand] is Access.DENSE else self.run_strides[operand]
        return run.pointers[operand] + row * self.row_strides[operand] + start * stride

    def _buffered(self, value: int, run: Run, row: Value, start: Value) -> Pointer:
        row_position = 0 if value in self.recipe.cached else row * self._stash_row_elems
        return self.buffer(value, run.position + row_position + start)

    def _vector(
        self,
        values: list[int],
        buffered: set[int],
        broadcasts: dict[int, Value],
        run: Run,
        row: Value,
        start: Value,
        count: Value | None,
    ) -> dict[int, Value]:
        def leaf(value: int) -> Value | None:
            op, dtype, _, _, operand = self.recipe.body[value]
            if value in buffered:
                return self._buffered(value, run, row, start).load(dtype, self.lanes)
            if op is Op.LOAD:
                pointer = self._element(operand, dtype.itemsize, run, row, start)
                return self.load(value, pointer, self.run_strides[operand], count)
            if op is Op.BROADCAST:
                return broadcasts[value] if value in broadcasts else self._broadcast(value, row)
            return None

        return self.evaluate(values, leaf)

    def _may_stream(self, stores: dict[int, int], run: Run, row: Value) -> Value | None:
        """Whether this run's stores can go around the caches. None if this kernel's never do."""
        dtypes = {operand: self.recipe.body[value].dtype for operand, value in stores.items()}
        if not stores or any(
            self.recipe.accesses[operand] is not Access.DENSE
            or dtype == BOOL
            or dtype.itemsize * self.lanes < 16
            for operand, dtype in dtypes.items()
        ):
            return None
        addresses = [self._element(operand, 0, run, row, self.b.const(0)).address for operand in stores]
        return self._streams & (fold(addresses, operator.or_) & (CACHE_LINE_BYTES - 1)).eq(0)

    def _prefetch(self, sweep: int, run: Run, row: Value, start: Value, elems: int) -> None:
        """Memory would stand idle while a block is swept again in cache, so fetch the next block then."""
        recipe = self.recipe
        if sweep == 0:
            return
        loads = [
            recipe.body[v]
            for v in recipe.sweeps[0][0]
            if recipe.body[v].op is Op.LOAD and v not in recipe.cached
        ]
        sweeps = sum(bool(values) for values, _ in recipe.sweeps[1:])
        lines = [
            (load, offset_bytes)
            for load in loads
            if recipe.accesses[load.slot] is Access.DENSE
            for offset_bytes in range(0, elems * load.dtype.itemsize, CACHE_LINE_BYTES)
        ]
        for load, offset_bytes in lines:
            if sweep == 1 and sweeps:
                ahead = self._element(load.slot, load.dtype.itemsize, run, row + self._prefetch_rows, start)
                (ahead + offset_bytes).prefetch(level=2)


def _reduce_each(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i of the result is the reduction of vectors[i], whose lanes meet in the same order for every i."""

    def pairwise(low: Value, high: Value) -> Value:
        return combine(*(low.shuffle(range(parity, 2 * low.lanes, 2), high) for parity in (0, 1)))

    return fold(vectors, pairwise)
