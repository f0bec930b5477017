"""The `rows` template: vectors run along a row.

Each row leaves a vector per reduction, and one tree of shuffles turns a block's vectors into a single one
with a lane per row. So no row pays for a horizontal reduction, a division or a square root of its own.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.cpu.builder import Int, Pointer, Value, Var, fold
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused.emitter import Emitter, Run
from tilewright.cpu.kernels.fused.leaves import Site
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
        """Wide vectors, then single ones, the last under a mask. Returns a vector per reduction."""
        b, recipe, lanes = self.b, self.recipe, self.lanes
        (values, buffered), reductions = recipe.sweeps[sweep], recipe.reductions(sweep)
        wide = lanes * recipe.unroll(sweep)
        wide_totals, tail_totals = ([Var(self.identity(r, n)) for r in reductions] for n in (wide, lanes))
        broadcasts = {v: self._broadcast(v, row) for v in values if recipe.body[v].op is Op.BROADCAST}
        stores = recipe.stores_at(Level.ELEMENT) if sweep == recipe.depth else {}

        def compute(span: _Span, totals: list[Var[Value]], streams: Value | None = None) -> None:
            known = self._vector(values, buffered, broadcasts, span)
            for value in set(values).intersection(recipe.stashed) - buffered:
                self._buffered(value, span).store(known[value])
            for reduction, total in zip(reductions, totals, strict=True):
                grown = self.combiner(reduction)(known[recipe.body[reduction].args[0]], total.value)
                is_live = None if span.count is None else b.first_lanes(span.count, lanes)
                total.value = grown if is_live is None else b.select(is_live, grown, total.value)
            places = {operand: self._element(operand, span) for operand in stores}
            self.store_elements(known, places, self.run_strides, span.count, streams)

        with self.runs(segment) as run:
            first = _Span(run, row, b.const(0), wide)
            streams = self.may_stream([self._element(x, first).address for x in stores], lanes, min_bytes=16)
            done = run.length & -wide
            with b.loop(0, done, wide) as start:
                span = _Span(run, row, start, wide)
                self._prefetch(sweep, span)
                compute(span, wide_totals, streams)
            if wide > lanes and not b.isa.has_masks(1):  # only AVX-512 stores as fast under a mask
                with b.loop(done, run.length & -lanes, lanes) as start:
                    compute(_Span(run, row, start, lanes), tail_totals)
                done = run.length & -lanes
            with b.loop(done, run.length, lanes) as start:
                compute(_Span(run, row, start, lanes, run.length - start), tail_totals)
        return [
            fold([*total.value.parts(lanes), tail.value], self.combiner(reduction))
            for reduction, total, tail in zip(reductions, wide_totals, tail_totals, strict=True)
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
        def leaf(value: int) -> Value | Site | None:
            op, dtype, _, _, operand = self.recipe.body[value]
            if value in buffered:
                return self._buffered(value, span).load(dtype, span.lanes)
            if op in ACCESSES:
                return Site(self._element(operand, span), self.run_strides[operand], span.count)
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

    def _prefetch(self, sweep: int, span: _Span) -> None:
        """Memory would stand idle while a block is swept again in cache, so lines are fetched then."""
        recipe = self.recipe

        def lines(operand: int, span: _Span) -> list[Pointer]:
            return self.lines(operand, self._element(operand, span), span.lanes)

        if sweep == 1:
            values, buffered = recipe.sweeps[0]
            next_block = replace(span, row=span.row + self._prefetch_rows)
            for load in (recipe.body[value] for value in values if value not in buffered):
                for line in lines(load.slot, next_block) if load.op is Op.LOAD else ():
                    line.prefetch(level=2)
        if sweep == recipe.depth - 1:
            with self.b.when(self._prefetches_stores):
                for operand in recipe.stores_at(Level.ELEMENT):
                    for line in lines(operand, span):
                        line.prefetch(for_write=True)


def _reduce_each(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i of the result is the reduction of vectors[i], whose lanes meet in the same order for every i."""

    def pairwise(low: Value, high: Value) -> Value:
        return combine(*(low.shuffle(range(parity, 2 * low.lanes, 2), high) for parity in (0, 1)))

    return fold(vectors, pairwise)
