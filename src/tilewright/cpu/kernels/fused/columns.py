"""The `columns` template: vectors run across rows, a lane for each, so nothing is reduced horizontally.

It suits a reduction over a leading or middle axis, and rows too short to fill a vector. Two variations keep
every access to memory dense:

- An operand that is dense along the rows, while others are dense across them, is *transposed* tile by tile.
- Where a row's innermost elements lie side by side with the next row's, as a group of channels does in a
  channels-last image, rows are *grouped*: each of those elements gets a column, and so a lane, of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.cpu.builder import Int, Pointer, Value, Var, transpose
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused.emitter import Emitter, Run
from tilewright.cpu.kernels.fused.leaves import LaneSite
from tilewright.cpu.kernels.fused.recipe import Access, Recipe
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import unsigned
from tilewright.ir.mapreduce import Level
from tilewright.ir.ops import ACCESSES, Op


@dataclass(frozen=True)
class Columns:
    recipe: Recipe
    is_nested: bool
    is_grouped: bool

    def emit(self, frame: Frame) -> None:
        _ColumnsEmitter(frame, self.recipe, self.is_nested, self.is_grouped).emit()


class _Tile(NamedTuple):
    """Elements `start` to `stop` of a run, in `lanes` columns from `column` on, or only in `live_lanes`."""

    run: Run
    start: Value
    stop: Value
    column: Value
    lanes: int
    live_lanes: Value | None = None


class _ColumnsEmitter(Emitter):
    def __init__(self, frame: Frame, recipe: Recipe, is_nested: bool, is_grouped: bool) -> None:
        super().__init__(frame, recipe, is_nested)
        self._is_grouped = is_grouped
        self._group_elems: Int = frame.param("group_elems") if is_grouped else 1
        self._column_strides = [
            frame.table("column_strides").word(i).load() for i in range(len(recipe.accesses))
        ]
        if is_grouped:
            self._column_arrays = frame.scratch + frame.param("column_arrays_offset")
            self._column_array_bytes = frame.param("column_array_bytes")
        self._staging = {
            operand: self.b.stack(recipe.tile_elems * self.lanes * recipe.operands[operand].dtype.itemsize)
            for operand in recipe.transposed
        }

    def sweep(self, sweep: int, segment: Value) -> None:
        b, recipe, lanes = self.b, self.recipe, self.lanes
        # Gathers and transposes gain nothing from being wide, and take long to compile.
        is_scattered = any(map(recipe.is_scattered, recipe.sweeps[sweep][0]))
        is_narrow = is_scattered or Access.STRIDED in recipe.accesses or recipe.transposed
        wide = lanes if is_narrow else lanes * recipe.unroll(sweep)
        columns, reductions = self.row_count * self._group_elems, recipe.reductions(sweep)
        if self._is_grouped:
            self._spread_over_groups(sweep)
        with b.loop(0, columns, lanes) as column:
            for position, reduction in enumerate(reductions):
                self._column_total(reduction, position, segment, column).store(
                    self.identity(reduction, lanes)
                )
        with self.runs(segment) as run, b.loop(0, run.length, recipe.tile_elems) as start:
            stop = b.minimum(start + recipe.tile_elems, run.length)
            done = b.const(0)
            for width in sorted({wide, lanes}, reverse=True):
                whole = columns & -width
                with b.loop(done, whole, width) as column:
                    self._tile(sweep, segment, _Tile(run, start, stop, column, width))
                done = whole
            with b.when(done < columns):
                self._tile(sweep, segment, _Tile(run, start, stop, done, lanes, columns - done))
        if self._is_grouped:
            self._reduce_groups(reductions, segment)

    def _tile(self, sweep: int, segment: Value, tile: _Tile) -> None:
        recipe, (run, start, stop, column, lanes, count) = self.recipe, tile
        (values, buffered), reductions = recipe.sweeps[sweep], recipe.reductions(sweep)
        broadcasts = {
            value: self._broadcast(value, tile) for value in values if recipe.body[value].op is Op.BROADCAST
        }
        totals = [Var(self.identity(reduction, lanes)) for reduction in reductions]
        stores = recipe.stores_at(Level.ELEMENT) if sweep == recipe.depth else {}
        block_elems = self.frame.param("stash_stride_elems")

        def stash(value: int) -> Pointer:
            return self.buffer(value, (run.position + index) * block_elems + column)

        def leaf(value: int) -> Value | LaneSite | None:
            op, dtype, _, _, operand = recipe.body[value]
            if value in buffered:
                return stash(value).load(dtype, lanes)
            if op not in ACCESSES:
                return broadcasts.get(value)
            if operand in self._staging:
                return self._staged(operand, index - start).load(dtype, lanes)
            if op is Op.LOAD:
                ahead = self._element(operand, tile, index + recipe.tile_elems)
                for line in self.lines(operand, ahead, lanes):
                    line.prefetch(level=2)
            return LaneSite(self._element(operand, tile, index), self._column_strides[operand], count)

        for load in (recipe.body[value] for value in values if value not in buffered):
            if load.op is Op.LOAD and load.slot in self._staging:
                self._transpose_in(load.slot, tile)
        with self.b.loop(start, stop) as index:
            known = self.evaluate(values, lanes, leaf)
            for value in set(values).intersection(recipe.stashed) - buffered:
                stash(value).store(known[value])
            for reduction, total in zip(reductions, totals, strict=True):
                total.value = self.accumulated(reduction, known, total.value)
            for operand in stores.keys() & self._staging.keys():
                self._staged(operand, index - start).store(known[stores[operand]])
            places = {x: self._element(x, tile, index) for x in stores if x not in self._staging}
            # Each vector goes to another row, so it has to be a whole line to be worth streaming.
            addresses = [place.address for place in places.values()] if count is None else []
            streams = self.may_stream(addresses, lanes, min_bytes=CACHE_LINE_BYTES)
            self.store_elements(known, places, self._column_strides, count, streams)
        for operand in stores.keys() & self._staging.keys():
            self._transpose_out(operand, tile)
        for position, (reduction, total) in enumerate(zip(reductions, totals, strict=True)):
            place = self._column_total(reduction, position, segment, column)
            place.store(self.combiner(reduction)(total.value, place.load(total.value.dtype, lanes)))

    def _element(self, operand: int, tile: _Tile, index: Value, lane: Int = 0) -> Pointer:
        across = (tile.column + lane) * self._column_strides[operand]
        return tile.run.pointers[operand] + across + index * self.run_strides[operand]

    def _broadcast(self, value: int, tile: _Tile) -> Value:
        _, dtype, _, (source,), _ = self.recipe.body[value]
        if source in self.uniforms:
            return self.uniforms[source]
        return self._column_slot(source, tile.column).load(dtype, tile.lanes)

    # Transposed operands

    def _staged(self, operand: int, step: Int) -> Pointer:
        return self._staging[operand] + step * (self.lanes * self.recipe.operands[operand].dtype.itemsize)

    def _stretches(self, operand: int, tile: _Tile) -> list[Pointer]:
        """Where each lane's elements lie. Surplus lanes repeat the last."""
        live = tile.live_lanes
        lanes = (lane if live is None else self.b.minimum(lane, live - 1) for lane in range(self.lanes))
        return [self._element(operand, tile, tile.start, lane) for lane in lanes]

    def _transpose_in(self, operand: int, tile: _Tile) -> None:
        bits, length = unsigned(self.recipe.operands[operand].dtype.itemsize), self.recipe.tile_elems
        stretches = self._stretches(operand, tile)
        for stretch in stretches:
            (stretch + length * bits.itemsize).prefetch(level=2)
        rows = [stretch.load(bits, length, tile.stop - tile.start) for stretch in stretches]
        for step, vector in enumerate(transpose(rows)):
            self._staged(operand, step).store(vector)

    def _transpose_out(self, operand: int, tile: _Tile) -> None:
        bits, length = unsigned(self.recipe.operands[operand].dtype.itemsize), self.recipe.tile_elems
        b, stretches, count = self.b, self._stretches(operand, tile), tile.stop - tile.start
        rows = transpose([self._staged(operand, step).load(bits, self.lanes) for step in range(length)])
        misalignment = (stretches[0].address | self._column_strides[operand]) & CACHE_LINE_BYTES - 1
        is_whole = tile.live_lanes is None
        for is_streamed in (
            b.either(self.streams & misalignment.eq(0) & count.eq(length)) if is_whole else [False]
        ):
            # Going backwards, the last live lane overwrites the surplus ones.
            for stretch, row in reversed([*zip(stretches, rows, strict=True)]):
                if not is_streamed:
                    stretch.store(row, count)
                    for line in range(0, length * bits.itemsize, CACHE_LINE_BYTES):
                        (stretch + self.lanes * self._column_strides[operand] + line).prefetch(for_write=True)
                    continue
                for line, part in enumerate(row.parts(CACHE_LINE_BYTES // bits.itemsize)):
                    (stretch + line * CACHE_LINE_BYTES).stream(part)

    # Grouped rows. Their row values and totals have a second set of arrays, with an entry for each column.

    def _column_array(self, number: int, value: int, column: Value) -> Pointer:
        return (
            self._column_arrays
            + self._column_array_bytes * number
            + column * self.recipe.body[value].dtype.itemsize
        )

    def _column_slot(self, value: int, column: Value) -> Pointer:
        if not self._is_grouped:
            return self.slot(value, column)
        return self._column_array(self.recipe.slots[value], value, column)

    def _column_total(self, reduction: int, position: int, segment: Value, column: Value) -> Pointer:
        if not self._is_grouped:
            return self.partial(reduction, position, segment, column)
        return self._column_array(len(self.recipe.slots) + position, reduction, column)

    def _spread_over_groups(self, sweep: int) -> None:
        """Whole vectors are stored, and what spills past a group is overwritten by the next."""
        b, body = self.b, self.recipe.body
        sources = {body[v].args[0] for v in self.recipe.sweeps[sweep][0] if body[v].op is Op.BROADCAST}
        with b.loop(0, self.row_count) as row, b.loop(0, self._group_elems, self.lanes) as member:
            for source in sorted(sources - self.uniforms.keys()):
                vector = self.slot(source, row).load(body[source].dtype).splat(self.lanes)
                self._column_slot(source, row * self._group_elems + member).store(vector)

    def _reduce_groups(self, reductions: list[int], segment: Value) -> None:
        for position, reduction in enumerate(reductions):
            with self.b.loop(0, self.row_count) as row:
                total = Var(self.identity(reduction, 1))
                with self.b.loop(row * self._group_elems, (row + 1) * self._group_elems) as column:
                    term = self._column_total(reduction, position, segment, column).load(total.value.dtype)
                    total.value = self.combiner(reduction)(term, total.value)
                self.partial(reduction, position, segment, row).store(total.value)
