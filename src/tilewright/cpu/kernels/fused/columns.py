"""The `columns` template: vectors run across rows, a lane for each, so nothing is reduced horizontally.

It suits a reduction over a leading or middle axis, and rows too short to fill a vector.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.cpu.builder import Pointer, Value, Var
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.fused.emitter import Emitter, Run
from tilewright.cpu.kernels.fused.recipe import Access, Recipe
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.mapreduce import Level
from tilewright.ir.ops import Op

# How far a vector goes along the rows before its totals return to memory. Each step is a stream of its own
# to the hardware prefetcher, which follows only a dozen or so.
TILE_ELEMS = 8


@dataclass(frozen=True)
class Columns:
    recipe: Recipe
    is_nested: bool

    def emit(self, frame: Frame) -> None:
        _ColumnsEmitter(frame, self.recipe, self.is_nested).emit()


class _Tile(NamedTuple):
    """Elements `start` to `stop` of a run, in `lanes` rows from `row` on, or only in `live_lanes`."""

    run: Run
    start: Value
    stop: Value
    row: Value
    lanes: int
    live_lanes: Value | None = None


class _ColumnsEmitter(Emitter):
    def sweep(self, sweep: int, segment: Value) -> None:
        b, lanes = self.b, self.lanes
        # Gathers gain nothing from being wide, and take long to compile.
        wide = lanes if Access.STRIDED in self.recipe.accesses else lanes * self.recipe.unroll(sweep)
        with b.loop(0, self.row_count, lanes) as row:
            for position, reduction in enumerate(self.recipe.reductions(sweep)):
                self.partial(reduction, position, segment, row).store(self.identity(reduction, lanes))
        with self.runs(segment) as run, b.loop(0, run.length, TILE_ELEMS) as start:
            stop = b.minimum(start + TILE_ELEMS, run.length)
            done = b.const(0)
            for width in sorted({wide, lanes}, reverse=True):
                whole = self.row_count & -width
                with b.loop(done, whole, width) as row:
                    self._tile(sweep, segment, _Tile(run, start, stop, row, width))
                done = whole
            with b.when(done < self.row_count):
                self._tile(sweep, segment, _Tile(run, start, stop, done, lanes, self.row_count - done))

    def _tile(self, sweep: int, segment: Value, tile: _Tile) -> None:
        recipe, (run, start, stop, row, lanes, count) = self.recipe, tile
        (values, buffered), reductions = recipe.sweeps[sweep], recipe.reductions(sweep)
        broadcasts = {
            value: self._broadcast(value, tile) for value in values if recipe.body[value].op is Op.BROADCAST
        }
        totals = [Var(self.identity(reduction, lanes)) for reduction in reductions]
        stores = recipe.stores_at(Level.ELEMENT) if sweep == recipe.depth else {}
        block_elems = self.frame.param("stash_stride_elems")

        def element(operand: int) -> Pointer:
            return run.pointers[operand] + row * self.row_strides[operand] + index * self.run_strides[operand]

        def stash(value: int) -> Pointer:
            return self.buffer(value, (run.position + index) * block_elems + row)

        def leaf(value: int) -> Value | None:
            op, dtype, _, _, operand = recipe.body[value]
            if value in buffered:
                return stash(value).load(dtype, lanes)
            if op is not Op.LOAD:
                return broadcasts.get(value)
            for line in self.lines(operand, element(operand) + TILE_ELEMS * self.run_strides[operand], lanes):
                line.prefetch(level=2)
            return self.load(value, element(operand), self.row_strides[operand], lanes, count)

        with self.b.loop(start, stop) as index:
            known = self.evaluate(values, lanes, leaf)
            for value in set(values).intersection(recipe.stashed) - buffered:
                stash(value).store(known[value])
            for reduction, total in zip(reductions, totals, strict=True):
                total.value = self.combiner(reduction)(known[recipe.body[reduction].args[0]], total.value)
            places = {operand: element(operand) for operand in stores}
            # Each vector goes to another row, so it has to be a whole line to be worth streaming.
            addresses = [place.address for place in places.values()] if count is None else []
            streams = self.may_stream(addresses, lanes, min_bytes=CACHE_LINE_BYTES)
            self.store_elements(known, places, self.row_strides, count, streams)
        for position, (reduction, total) in enumerate(zip(reductions, totals, strict=True)):
            place = self.partial(reduction, position, segment, row)
            place.store(self.combiner(reduction)(total.value, place.load(total.value.dtype, lanes)))

    def _broadcast(self, value: int, tile: _Tile) -> Value:
        _, dtype, _, (source,), _ = self.recipe.body[value]
        return (
            self.uniforms[source]
            if source in self.uniforms
            else self.slot(source, tile.row).load(dtype, tile.lanes)
        )
