"""The search for a fused kernel's tile and block count, by modelled time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import evaluate
from tilewright.ascend.kernels.fused.flow import Prim
from tilewright.ascend.kernels.fused.kernel import Built, Recipe, lane_unit
from tilewright.ascend.kernels.fused.lowering import ROW_LENGTH, Lowering
from tilewright.ascend.kernels.fused.operands import place
from tilewright.ascend.kernels.fused.tiles import UNROLL, Style
from tilewright.ascend.language.isa.dma import MAX_ROWS
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.vector import MAX_REPEAT_STRIDE, MAX_REPEATS
from tilewright.ascend.launch import Launch
from tilewright.ir.choice import Ineligible
from tilewright.ir.integers import ceil_div, round_up

_MIN_TILE_ELEMS = 1024
_MIN_CORE_ELEMS = 512
_CHUNK_UNIT = 128
"""Chunks of a line start on multiples of this, which keeps copies on whole sectors."""
_GOOD_CHUNK_LANES = 2048
_GOOD_COLUMN_LANES = 512
"""Lines of a split tile are made this long before there are more of them."""
_MAX_SERIAL_CHUNKS = 64
"""Adding up so many chunks one by one is within 4e-6."""


class Shape(NamedTuple):
    """A tile."""

    lines: int
    lanes: int


class Tiled(NamedTuple):
    template: str
    sizes: dict[str, int]
    """The tile, by the names of the tiling data."""
    tiles: int
    built: Built
    launch: Launch
    time_us: float
    """As estimated from the first block."""


class Search:
    """Over the tilings of one lowering under one template."""

    def __init__(
        self, lowering: Lowering, template: str, chip: Chip, *, broadcasts_once: bool = False
    ) -> None:
        self._lowering, self._template, self._chip = lowering, template, chip
        self._broadcasts_once = broadcasts_once
        self._geometry = geometry = lowering.flow.geometry
        self._unit = lane_unit(lowering.flow)
        in_registers = lowering.flow.in_registers
        self._max_lines = LANES if geometry.within_row else MAX_ROWS if in_registers else MAX_REPEATS
        self._max_lanes = chip.ub_bytes if in_registers else MAX_REPEATS * LANES // _CHUNK_UNIT * _CHUNK_UNIT
        self._build = functools.cache(lambda recipe: Built(lowering, recipe, chip))

    def best(self) -> Tiled:
        """Starting a core takes time, so a small launch may do better with fewer."""
        elements = self._geometry.work.rows * self._geometry.work.row_elems
        best = self._best_on(min(self._chip.vector_cores, ceil_div(elements, _MIN_CORE_ELEMS)))
        timing, blocks = self._chip.timing, best.launch.blocks
        start_us = timing.core_launch_us + timing.block_launch_us
        work_us = (best.time_us - timing.launch_us - start_us * blocks) * blocks
        cores = max(1, round(math.sqrt(max(work_us, 0) / start_us)))
        while cores < blocks and (fewer := self._best_on(cores)).time_us < best.time_us:
            best, blocks, cores = fewer, cores, ceil_div(2 * cores, 3)
        return best

    def _best_on(self, cores: int) -> Tiled:
        """Large tiles save overhead, and small ones fill the pipeline sooner: halve them while that gains."""
        best = None
        for shape in self._shapes(cores):
            tiled = self._tiled(shape, cores)
            if best is not None and tiled.time_us >= best.time_us:
                break
            best = tiled
        assert best is not None
        return best

    def _shapes(self, cores: int) -> Iterator[Shape]:
        """From the largest tile that fits downwards."""
        elems = self._chip.ub_bytes // 4
        while (excess := self._excess(shape := self._shape(elems, cores))) > 1:
            if elems == 1:
                raise Ineligible(self._why_too_large(shape))
            elems = max(1, int(min(elems, math.prod(shape)) / max(excess, 1.03)))
        yield shape
        elems = min(elems, math.prod(shape))
        while (elems := elems // 2) >= _MIN_TILE_ELEMS:
            if (smaller := self._shape(elems, cores)) != shape and self._excess(smaller) <= 1:
                yield (shape := smaller)

    def _shape(self, elems: int, cores: int) -> Shape:
        """A tile of about so many elements, which leaves the cores equal work and no sliver at an end."""
        geometry, template = self._geometry, self._template
        kept, swept = geometry.kept[-1].extent, geometry.swept[-1].extent
        cores = ceil_div(cores, geometry.outer_rows)
        share = geometry.lines if geometry.within_row else ceil_div(kept, cores)
        if geometry.within_row and template == "resident":
            return Shape(geometry.lines, geometry.lanes)
        if not geometry.along_rows:
            wanted = elems // swept if template == "resident" else min(_GOOD_COLUMN_LANES, elems // 16)
            lanes = min(kept, _even(share, min(wanted, self._max_lanes), LANES))
            most_lines = min(self._max_lines, elems // round_up(lanes, self._unit))
            return Shape(swept if template == "resident" else _even(swept, most_lines, 1), lanes)
        lanes = swept
        if template == "split":
            lanes = min(elems, max(_GOOD_CHUNK_LANES, elems // share))
        elif template == "map":
            lanes = min(elems, max(_MIN_TILE_ELEMS, ceil_div(swept, max(1, cores // kept))))
        if template != "resident":
            lanes = min(swept, _even(swept, min(lanes, self._max_lanes), _CHUNK_UNIT))
        return Shape(_even(share, min(self._max_lines, elems // round_up(lanes, self._unit)), 1), lanes)

    def _recipe(self, shape: Shape) -> Recipe:
        geometry, (lines, lanes) = self._geometry, shape
        registers, is_chunked = ceil_div(lanes, LANES), geometry.lanes % lanes != 0
        is_long = registers > UNROLL
        is_plain = not self._lowering.flow.in_registers
        is_wide = is_plain and round_up(lanes, self._unit) * 4 > MAX_REPEAT_STRIDE * BLOCK_BYTES
        style = Style(
            is_chunked=is_chunked,
            is_long=is_long,
            last_registers=UNROLL if is_chunked and is_long else (registers - 1) % UNROLL + 1,
            by_line=is_wide or (is_plain and lines < registers),
            is_wide=is_wide,
            is_padded=geometry.lanes % self._unit != 0,
            broadcasts_once=self._broadcasts_once,
        )
        is_cascaded = self._template == "split" and self._chunks(shape) > _MAX_SERIAL_CHUNKS
        return Recipe(self._template, style, lanes < geometry.lanes, is_cascaded)

    def _chunks(self, shape: Shape) -> int:
        *outer, inner = (axis.extent for axis in self._geometry.swept)
        if self._geometry.within_row:
            outer[-1] = ceil_div(outer[-1], shape.lines)
        return math.prod(outer) * ceil_div(inner, self._sizes(shape)["tile_swept"])

    def _sizes(self, shape: Shape) -> dict[str, int]:
        if self._geometry.within_row:
            return {"tile_kept": 1, "tile_lines": shape.lines, "tile_swept": shape.lanes}
        kept, swept = shape if self._geometry.along_rows else reversed(shape)
        return {"tile_kept": kept, "tile_swept": swept}

    def _tiling(self, shape: Shape, built: Built) -> dict[str, Any]:
        geometry = self._geometry
        values: dict[str, Any] = {
            "kept": [axis.extent for axis in geometry.kept],
            "swept": [axis.extent for axis in geometry.swept],
            **self._sizes(shape),
            "flush_period": math.isqrt(self._chunks(shape)),
            **{node.detail: 0 for node in self._lowering.flow.nodes if node.op is Prim.PARAMETER},
            ROW_LENGTH: geometry.work.row_elems,
        }
        for slot in range(len(geometry.operands)):
            values |= place(geometry, slot).tiling
        return {param.name: values[param.name] for param in built.unsynchronised.params}

    def _excess(self, shape: Shape) -> float:
        """By what factor a tile is too large."""
        if shape.lines > self._max_lines or shape.lanes > self._max_lanes:
            return math.inf
        return sum(self._buffer_bytes(shape).values()) / self._chip.ub_bytes

    def _buffer_bytes(self, shape: Shape) -> dict[str, int]:
        built = self._build(self._recipe(shape))
        tiling, buffers = self._tiling(shape, built), built.unsynchronised.buffers
        return {buffer.name: int(evaluate(buffer.size_bytes, tiling)) for buffer in buffers}

    def _why_too_large(self, shape: Shape) -> str:
        tile, buffer_bytes = f"the smallest tile, {shape.lines} x {shape.lanes},", self._buffer_bytes(shape)
        if (needed_bytes := sum(buffer_bytes.values())) <= self._chip.ub_bytes:
            return f"{tile} is past a vector call's {self._max_lines} lines of {self._max_lanes} lanes"
        sizes = ", ".join(f"{name} {size_bytes} B" for name, size_bytes in buffer_bytes.items())
        return f"{tile} needs {needed_bytes} B of UB ({sizes}), and there are {self._chip.ub_bytes} B"

    def _tiled(self, shape: Shape, cores: int) -> Tiled:
        geometry, sizes = self._geometry, self._sizes(shape)
        tiles = geometry.outer_rows * ceil_div(geometry.kept[-1].extent, sizes["tile_kept"])
        tiles *= self._chunks(shape) if self._template == "map" else 1
        built = self._build(self._recipe(shape))
        # No more blocks than it takes for none to have more tiles.
        launch = Launch(built.program, ceil_div(tiles, ceil_div(tiles, cores)), **self._tiling(shape, built))
        return Tiled(self._template, sizes, tiles, built, launch, launch.estimate_us())


def _even(extent: int, most: int, unit: int) -> int:
    """The size, a multiple of `unit`, that cuts an extent into the fewest equal pieces of about `most`."""
    return round_up(ceil_div(extent, ceil_div(extent, max(most // unit, 1) * unit)), unit)
