"""The search for a fused kernel's tile and block count, by modelled time.

For a range of sizes, the search settles how large a tile may be, at a typical size. The tile itself is a
formula that shares out the work evenly within that limit.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import evaluate
from tilewright.ascend.kernels.fused.flow import Prim
from tilewright.ascend.kernels.fused.kernel import IN_CHUNKS, Built, Recipe, lane_unit
from tilewright.ascend.kernels.fused.lowering import ROW_LENGTH, Lowering
from tilewright.ascend.kernels.fused.operands import place
from tilewright.ascend.kernels.fused.tiles import UNROLL, Style
from tilewright.ascend.language.isa.dma import MAX_ROWS
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.vector import MAX_REPEAT_STRIDE, MAX_REPEATS
from tilewright.ascend.launch import Launch
from tilewright.ir.axes import trips
from tilewright.ir.choice import Ineligible
from tilewright.ir.integers import ceil_div, round_down, round_up
from tilewright.ir.sizes import Size, at_most, divides, highest, maximum, minimum, same, typical

FIELDS = ("tile_kept", "tile_swept", "tile_lines")
"""Those of `plan.tiling` that can be forced, besides `block_num`."""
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

    @property
    def largest(self) -> Shape:
        """What holds it at every size of a range."""
        return Shape(*map(highest, self))


class Tiled(NamedTuple):
    template: str
    sizes: dict[str, int]
    """The tile, by the names of the tiling data."""
    tiles: int
    blocks: int
    built: Built
    launch: Launch
    time_us: float
    """As estimated from the first block."""


class Search:
    """Over the tilings of one lowering under one template."""

    def __init__(
        self,
        lowering: Lowering,
        template: str,
        chip: Chip,
        forced: Mapping[str, int],
        *,
        broadcasts_once: bool = False,
    ) -> None:
        self._lowering, self._template, self._chip = lowering, template, chip
        self._broadcasts_once = broadcasts_once
        self._geometry = geometry = lowering.flow.geometry
        self._unit = lane_unit(lowering.flow)
        in_registers = lowering.flow.in_registers
        self._max_lines = LANES if geometry.within_row else MAX_ROWS if in_registers else MAX_REPEATS
        self._max_lanes = chip.ub_bytes if in_registers else MAX_REPEATS * LANES // _CHUNK_UNIT * _CHUNK_UNIT
        self._build = functools.cache(lambda recipe: Built(lowering, recipe, chip))
        names = ("tile_kept", "tile_swept") if geometry.along_rows else ("tile_swept", "tile_kept")
        self._names = ("tile_lines", "tile_swept") if geometry.within_row else names
        """Of the lines and of the lanes, in the tiling data."""
        self._parts = 1
        """How many cores share a tile's rows, under the template that lets them."""
        self._forced = forced
        self._check_forced()

    def _check_forced(self) -> None:
        geometry, forced = self._geometry, self._forced
        if forced.get("block_num", 1) > self._chip.vector_cores:
            raise Ineligible(f"block_num is at most {self._chip.vector_cores}, the count of vector cores")
        if "tile_lines" in forced and not geometry.within_row:
            raise Ineligible("the lines of a tile are not of one row")
        if geometry.within_row and forced.get("tile_kept", 1) > 1:
            raise Ineligible("a tile is of one row")
        for name, extent, unit in zip(self._names, (geometry.lines, geometry.lanes), (1, LANES), strict=True):
            if name in forced and not same(forced[name], extent):
                if self._template == "resident" and name != "tile_kept":
                    raise Ineligible(f"a tile holds whole rows, so {name} is {extent}")
                if forced[name] % unit or forced[name] > highest(extent):
                    multiple = f"a multiple of {unit} " * (unit > 1)
                    raise Ineligible(f"{name} is {extent}, or {multiple}below that")

    def best(self) -> Tiled:
        """Starting a core takes time, so a small launch may do better with fewer."""
        if "block_num" in self._forced:
            return self._best_on(self._forced["block_num"])
        elements = typical(self._geometry.work.rows * self._geometry.work.row_elems)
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
        if self._template == "shared":
            self._parts = max(1, cores // highest(self._geometry.most_tiles))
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
            elems = max(1, int(min(elems, math.prod(shape.largest)) / max(excess, 1.03)))
        yield shape
        elems = min(elems, typical(math.prod(shape)))
        while (elems := elems // 2) >= _MIN_TILE_ELEMS:
            if not same(smaller := self._shape(elems, cores), shape) and self._excess(smaller) <= 1:
                yield (shape := smaller)

    def _shape(self, elems: int, cores: int) -> Shape:
        """A tile of about so many elements, which leaves the cores equal work and no sliver at an end."""
        geometry, cuts = self._geometry, self._cuts()
        cores = ceil_div(
            self._chip.vector_cores if self._template == "shared" else cores, geometry.outer_rows
        )
        forced_lines, forced_lanes = map(self._forced.get, self._names)
        lanes = forced_lanes or self._lanes(elems, cores, cuts)
        lines_are_rows = geometry.along_rows and not geometry.within_row
        if self._template == "resident" and not lines_are_rows:
            return Shape(geometry.lines, lanes)
        most_lines = min(self._max_lines, elems // round_up(highest(lanes), self._unit))
        return Shape(
            forced_lines or _even(geometry.lines, most_lines, 1, cores if lines_are_rows else cuts), lanes
        )

    def _cuts(self) -> int:
        """In how many pieces tiles must cut the row's axes that they span, for all cores to share it."""
        outer = self._geometry.swept[: -1 - self._geometry.within_row]
        return ceil_div(self._parts, typical(trips(outer)))

    def _lanes(self, elems: int, cores: int, cuts: int) -> int:
        geometry, template = self._geometry, self._template
        lines, lanes = geometry.lines, geometry.lanes
        if not geometry.along_rows:
            most = elems // highest(lines) if template == "resident" else min(_GOOD_COLUMN_LANES, elems // 16)
            return _even(lanes, min(most, self._max_lanes), LANES, cores)
        if template == "resident":
            return lanes
        if template in IN_CHUNKS:
            share = typical(lines if geometry.within_row else ceil_div(lines, cores))
            most = min(elems, max(_GOOD_CHUNK_LANES, elems // share))
            cuts = ceil_div(cuts, typical(lines)) if geometry.within_row else cuts
            return _even(lanes, min(most, self._max_lanes), _CHUNK_UNIT, cuts)
        cores_per_row = minimum(maximum(1, cores // lines), ceil_div(lanes, _MIN_TILE_ELEMS))
        return _even(lanes, min(elems, self._max_lanes), _CHUNK_UNIT, cores_per_row)

    def _recipe(self, shape: Shape) -> Recipe:
        """It is right for every size of a range."""
        geometry, (lines, lanes) = self._geometry, shape
        registers = ceil_div(lanes, LANES)
        is_chunked = isinstance(registers, Size) or not divides(lanes, geometry.lanes)
        is_long = highest(registers) > UNROLL
        is_plain = not self._lowering.flow.in_registers
        is_wide = is_plain and round_up(highest(lanes), self._unit) * 4 > MAX_REPEAT_STRIDE * BLOCK_BYTES
        style = Style(
            is_chunked=is_chunked,
            is_long=is_long,
            last_registers=UNROLL if is_chunked and is_long else (highest(registers) - 1) % UNROLL + 1,
            by_line=is_wide or (is_plain and typical(lines) < typical(registers)),
            is_wide=is_wide,
            is_padded=not divides(self._unit, geometry.lanes),
            broadcasts_once=self._broadcasts_once,
        )
        return Recipe(
            self._template,
            style,
            splits_lanes=not same(lanes, geometry.lanes),
            is_cascaded=self._template in IN_CHUNKS and highest(self._chunks(shape)) > _MAX_SERIAL_CHUNKS,
            has_rooms=any(isinstance(extent, Size) for extent in shape),
        )

    def _chunks(self, shape: Shape) -> int:
        *outer, inner = (axis.extent for axis in self._geometry.swept)
        if self._geometry.within_row:
            outer[-1] = ceil_div(outer[-1], shape.lines)
        return math.prod(outer) * ceil_div(inner, self._sizes(shape)["tile_swept"])

    def _sizes(self, shape: Shape) -> dict[str, int]:
        return {"tile_kept": 1} | dict(zip(self._names, shape, strict=True))

    def _tiling(self, shape: Shape, built: Built) -> dict[str, Any]:
        geometry = self._geometry
        values: dict[str, Any] = {
            "kept": [axis.extent for axis in geometry.kept],
            "swept": [axis.extent for axis in geometry.swept],
            **self._sizes(shape),
            "most_lines": highest(shape.lines),
            "most_lanes": highest(shape.lanes),
            "flush_period": math.isqrt(highest(self._chunks(shape))),
            **{node.detail: 0 for node in self._lowering.flow.nodes if node.op is Prim.PARAMETER},
            "parts": self._parts,
            "most_blocks": self._chip.vector_cores,
            **self._lowering.sizes,
            ROW_LENGTH: geometry.work.row_elems,
        }
        for slot in range(len(geometry.operands)):
            values |= place(geometry, slot).tiling
        return {param.name: values[param.name] for param in built.unsynchronised.params}

    def _excess(self, shape: Shape) -> float:
        """By what factor a tile is too large."""
        if highest(shape.lines) > self._max_lines or highest(shape.lanes) > self._max_lanes:
            return math.inf
        return sum(self._buffer_bytes(shape).values()) / self._chip.ub_bytes

    def _buffer_bytes(self, shape: Shape) -> dict[str, int]:
        built = self._build(self._recipe(shape))
        # A row has the most chunks when it is longest, even though they are then the largest.
        tiling = {
            name: list(map(highest, value)) if isinstance(value, list) else highest(value)
            for name, value in self._tiling(shape, built).items()
        }
        return {x.name: int(evaluate(x.size_bytes, tiling)) for x in built.unsynchronised.buffers}

    def _why_too_large(self, shape: Shape) -> str:
        which = "the smallest tile" + " with what is forced" * bool(self._forced.keys() & FIELDS)
        tile, buffer_bytes = "{}, {} x {},".format(which, *shape.largest), self._buffer_bytes(shape)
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
        blocks = self._forced.get("block_num") or ceil_div(tiles, ceil_div(tiles, cores))
        if self._template == "shared":
            blocks = tiles * self._parts
        launch = Launch(built.program, blocks, **self._tiling(shape, built))
        return Tiled(self._template, sizes, tiles, blocks, built, launch, launch.estimate_us())


def _even(extent: int, most: int, unit: int, cores: int = 1) -> int:
    """The size of the fewest equal pieces of an extent, up to `most`, that the cores can share equally.

    It is a multiple of `unit`, or else the whole extent.
    """
    most = max(round_down(most, unit), unit)
    pieces = round_up(ceil_div(extent, most), cores)
    if same(pieces, 1) or at_most(extent, unit):
        return extent
    size = minimum(most, round_up(ceil_div(extent, pieces), unit))
    return size if unit == 1 else minimum(extent, size)
