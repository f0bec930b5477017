"""The `rows` template: vectors run along a row.

Each row leaves a vector per reduction, and one tree of shuffles turns a block's vectors into a single one
with a lane per row. So no row pays for a horizontal reduction, a division or a square root of its own.

A sweep keeps several registers in flight. In a long row they are neighbours, and have to be added up at its
end. *Short* rows go several at a time, a register each, and share their loop and their tail's mask.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilewright.cpu.builder import Int, Pointer, Value, Var, fold
from tilewright.cpu.kernels.copy.moves import reader, stream_run
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused.emitter import Emitter, Run
from tilewright.cpu.kernels.fused.leaves import LaneSite
from tilewright.cpu.kernels.fused.recipe import Access, Recipe
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.mapreduce import Level
from tilewright.ir.ops import ACCESSES, Op

_PICKED_BYTES = 256


@dataclass(frozen=True)
class Rows:
    recipe: Recipe
    is_nested: bool

    def emit(self, frame: Frame) -> None:
        _RowsEmitter(frame, self.recipe, self.is_nested).emit()


@dataclass(frozen=True)
class _Span:
    """The elements that one vector holds: `lanes` of them, or `count` if that is fewer."""

    run: Run
    row: Value
    start: Value
    lanes: int
    count: Value | None = None


class _RowsEmitter(Emitter):
    def __init__(self, frame: Frame, recipe: Recipe, is_nested: bool) -> None:
        super().__init__(frame, recipe, is_nested)
        b = self.b
        self.array_bytes = self.lanes * recipe.itemsize
        self._stash_stride_elems = frame.param("stash_stride_elems")
        self._prefetches_stores = frame.param("prefetches_stores").ne(0)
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
                known = self._vector(
                    values, set(), {}, _Span(run, b.const(0), start, self.lanes, run.length - start)
                )
                for value in self.recipe.cached:
                    self.buffer(value, run.position + start).store(known[value])

    def sweep(self, sweep: int, segment: Value) -> None:
        reductions = self.recipe.reductions(sweep)
        if sweep == 0:
            self._prefetch_picked_rows()
        with self._staging(sweep):
            for rows in self._each_group(self.recipe.unroll(sweep) if self.recipe.is_short else 1):
                for row, totals in zip(rows, self._sweep_rows(sweep, segment, rows), strict=True):
                    for position, total in enumerate(totals):
                        self._tile_row(position, row).store(total)
        for position, reduction in enumerate(reductions):
            dtype, combine = self.recipe.body[reduction].dtype, self.combiner(reduction)
            vectors = [self._tile_row(position, row).load(dtype, self.lanes) for row in range(self.lanes)]
            self.partial(reduction, position, segment, 0).store(_reduce_each(vectors, combine))

    def _each_group(self, together: int) -> Iterator[list[Value]]:
        """Build a loop's body for so many of the block's rows at a time, and one for those left over."""
        done: Int = 0
        for count in dict.fromkeys((together, 1)):
            with self.b.loop(done, done := self.row_count & -count, count) as first:
                yield [first + n for n in range(count)]

    @contextmanager
    def _staging(self, sweep: int) -> Iterator[None]:
        """If the results are staged, scratch stands in for them during the sweep that stores them."""
        frame, recipe, destinations = self.frame, self.recipe, self.pointers
        staged = {
            operand: frame.scratch + frame.param("staging_offset") + frame.param("staging_bytes") * operand
            for operand in recipe.stores_at(Level.ELEMENT)
            if recipe.is_staged and sweep == recipe.depth
        }
        self.pointers = [staged.get(operand, place) for operand, place in enumerate(destinations)]
        yield
        self.pointers = destinations
        for operand, place in staged.items():
            stream_run(destinations[operand], self.row_count * self.row_strides[operand], reader(place))

    def _tile_row(self, position: int, row: Int) -> Pointer:
        return self._tile + (row + position * self.lanes) * self.b.isa.vector_bytes

    def _sweep_rows(self, sweep: int, segment: Value, rows: list[Value]) -> list[list[Value]]:
        """Wide vectors, then single ones, the last under a mask. Returns a vector per row and reduction."""
        b, recipe, lanes = self.b, self.recipe, self.lanes
        (values, buffered), reductions = recipe.sweeps[sweep], recipe.reductions(sweep)
        wide = lanes if recipe.is_short else lanes * recipe.unroll(sweep)
        totals = {n: [[Var(self.identity(r, n)) for r in reductions] for _ in rows] for n in (wide, lanes)}
        spread = [value for value in values if recipe.body[value].op is Op.BROADCAST]
        broadcasts = [{value: self._broadcast(value, row) for value in spread} for row in rows]
        stores = recipe.stores_at(Level.ELEMENT) if sweep == recipe.depth else {}

        def compute(first: _Span, streams: Value | None = None) -> None:
            spans = [replace(first, row=row) for row in rows]
            # All are loaded first, since LLVM would not move a load past a store.
            vectors = [self._vector(values, buffered, *pair) for pair in zip(broadcasts, spans, strict=True)]
            is_live = None if first.count is None else b.first_lanes(first.count, lanes)
            for span, known, own in zip(spans, vectors, totals[first.lanes], strict=True):
                for value in set(values).intersection(recipe.stashed) - buffered:
                    self._buffered(value, span).store(known[value])
                for reduction, total in zip(reductions, own, strict=True):
                    grown = self.accumulated(reduction, known, total.value)
                    total.value = grown if is_live is None else b.select(is_live, grown, total.value)
                places = {operand: self._element(operand, span) for operand in stores}
                self.store_elements(known, places, self.run_strides, span.count, streams)

        with self.runs(segment) as run:
            starts = [self._element(x, _Span(run, row, b.const(0), wide)) for x in stores for row in rows]
            streams = self.may_stream([start.address for start in starts], lanes, min_bytes=16)
            streams = None if recipe.is_staged else streams
            done = run.length & -wide
            with b.loop(0, done, wide) as start:
                self._prefetch(sweep, [_Span(run, row, start, wide) for row in rows])
                compute(_Span(run, rows[0], start, wide), streams)
            if wide > lanes and not b.isa.has_masks(1):  # only AVX-512 stores as fast under a mask
                with b.loop(done, run.length & -lanes, lanes) as start:
                    compute(_Span(run, rows[0], start, lanes))
                done = run.length & -lanes
            if recipe.is_short:
                with b.when(done < run.length):
                    self._prefetch(sweep, [_Span(run, row, done, lanes) for row in rows])
                    compute(_Span(run, rows[0], done, lanes, run.length - done))
            else:
                with b.loop(done, run.length, lanes) as start:
                    compute(_Span(run, rows[0], start, lanes, run.length - start))
        return [
            [
                fold(
                    [x for held in totals.values() for x in held[row][i].value.parts(lanes)], self.combiner(r)
                )
                for i, r in enumerate(reductions)
            ]
            for row in range(len(rows))
        ]

    def _broadcast(self, value: int, row: Value) -> Value:
        _, dtype, _, (source,), _ = self.recipe.body[value]
        return self.uniforms[source] if source in self.uniforms else self.slot(source, row).load(dtype)

    def _element(self, operand: int, span: _Span) -> Pointer:
        is_dense = self.recipe.accesses[operand] is Access.DENSE
        stride = self.recipe.operands[operand].dtype.itemsize if is_dense else self.run_strides[operand]
        return span.run.pointers[operand] + span.row * self.row_strides[operand] + span.start * stride

    def _buffered(self, value: int, span: _Span) -> Pointer:
        row_position = 0 if value in self.recipe.cached else span.row * self._stash_stride_elems
        return self.buffer(value, span.run.position + row_position + span.start)

    def _vector(
        self, values: list[int], buffered: set[int], broadcasts: dict[int, Value], span: _Span
    ) -> dict[int, Value]:
        def leaf(value: int) -> Value | LaneSite | None:
            op, dtype, _, _, operand = self.recipe.body[value]
            if value in buffered:
                return self._buffered(value, span).load(dtype, span.lanes)
            if op in ACCESSES:
                return LaneSite(self._element(operand, span), self.run_strides[operand], span.count)
            if op is Op.BROADCAST:
                return broadcasts[value] if value in broadcasts else self._broadcast(value, span.row)
            return None

        return self.evaluate(values, span.lanes, leaf)

    def _prefetch_picked_rows(self) -> None:
        """No prefetcher can foresee where an index leads, so a block asks for its rows' starts at once."""
        body = self.recipe.body
        for op, dtype, level, args, operand in body:
            if op is Op.GATHER and level is Level.ELEMENT and all(body[x].op is Op.BROADCAST for x in args):
                size_bytes = self.b.minimum(self.run_elems * dtype.itemsize, _PICKED_BYTES)
                with self.b.loop(0, self.row_count) as row:
                    start = self.pointers[operand] + row * self.row_strides[operand]
                    for axis, arg in zip(self.indexed_axes[operand], args, strict=True):
                        start += axis.offset_bytes(self._broadcast(arg, row))
                    with self.b.loop(0, size_bytes + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES) as offset:
                        (start + offset).prefetch()

    def _prefetch(self, sweep: int, spans: list[_Span]) -> None:
        """Memory would stand idle while a block is swept again in cache, so lines are fetched then."""
        recipe = self.recipe

        def lines(operand: int, rows_ahead: Int) -> list[Pointer]:
            places = (self._element(operand, replace(x, row=x.row + rows_ahead)) for x in spans)
            return [line for place in places for line in self.lines(operand, place, spans[0].lanes)]

        # One sweep cannot keep the lines of both in flight, so loads give way to stores.
        late = recipe.depth if recipe.stores_at(Level.ELEMENT) else 1
        if sweep and sweep in (1, late):
            values, buffered = recipe.sweeps[0]
            with self.b.when(self.b.select(self._prefetches_stores, late, 1).eq(sweep)):
                for load in (recipe.body[value] for value in values if value not in buffered):
                    for line in lines(load.slot, self._prefetch_rows) if load.op is Op.LOAD else ():
                        line.prefetch(level=2)
        if sweep == recipe.depth - 1:
            with self.b.when(self._prefetches_stores):
                for operand in recipe.stores_at(Level.ELEMENT):
                    for line in lines(operand, 0):
                        line.prefetch(for_write=True)


def _reduce_each(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i of the result is the reduction of vectors[i], whose lanes meet in the same order for every i."""

    def pairwise(low: Value, high: Value) -> Value:
        return combine(*(low.shuffle(range(parity, 2 * low.lanes, 2), high) for parity in (0, 1)))

    return fold(vectors, pairwise)
