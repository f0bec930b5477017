"""A gather of single elements, from a slab of the table that lies in UB.

A tile is lines of lanes, as in a fused kernel. If the indexed axis is the table's contiguous one, the slab
is that axis, for each line. If the lanes run across it, the slab is all of that axis for the tile's lanes.
Either way an element lies at its position times a step, plus what a table holds for its place in the tile.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES, KIB, Chip
from tilewright.ascend.ir import expr
from tilewright.ascend.ir.expr import Expr, align_up, as_int, select, to_float
from tilewright.ascend.ir.program import Program
from tilewright.ascend.kernels.copy.words import deal, unravel
from tilewright.ascend.kernels.indexed import checking
from tilewright.ascend.kernels.indexed.checking import VectorChecker, load_indices, report
from tilewright.ascend.kernels.indexed.picks import DST, FIRST_INDEX, SRC, Layouts, Operands, Picks, Signature
from tilewright.ascend.kernels.kernel import AscendKernel, ConstantTable
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa import vector
from tilewright.ascend.language.isa.convert import cast
from tilewright.ascend.language.isa.dma import MAX_ROWS, data_copy_pad, max_gm_gap_bytes
from tilewright.ascend.language.isa.rearrange import (
    duplicate,
    gather,
    least_gather_source_bytes,
    max_gather_offset_bytes,
)
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.launch import Launch
from tilewright.ir.axes import Axis, trips
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32, INT32, UINT32
from tilewright.ir.integers import ceil_div, round_down, round_up
from tilewright.ir.sizes import at_most, minimum, same, typical

ITEM_BYTES = (2, 4)
"""What Gather moves on every chip."""
_TILE_ELEMS = 4096
_GOOD_ROW_BYTES = 128
"""A sector of GM."""


class _Slabs(NamedTuple):
    chip: Chip
    signature: Signature
    is_across: bool
    """Whether the lanes run across the indexed axis."""
    slots: int


class _SlabShape(NamedTuple):
    lines: int
    width: int
    slab_rows: int
    slab_pitch: int
    """In elements."""


def most_slab_bytes(chip: Chip, item_bytes: int) -> int:
    return min(
        round_down(chip.ub_bytes * 7 // 10, BLOCK_BYTES), max_gather_offset_bytes(chip, item_bytes) + 1
    )


def tile_axes(picks: Picks, chip: Chip) -> tuple[list[Axis], Axis, Axis]:
    """The loops around a tile, its lines and its lanes, if DMA can move all three operands so."""
    item_bytes, index_bytes = picks.item_bytes, picks.indices[0].dtype.itemsize
    if len(picks.indices) > 1 or picks.indices[0].dtype not in checking.VECTOR_INDEX_DTYPES:
        raise Ineligible("it takes one index, of int32 or int64")
    if item_bytes not in ITEM_BYTES or picks.word_bytes != item_bytes:
        raise Ineligible("Gather takes aligned elements of 2 or 4 bytes")
    step_bytes, extent, _ = picks.indirect[0]

    def reaches(stride_bytes: int, size_bytes: int) -> bool:
        return at_most(size_bytes, stride_bytes) and at_most(stride_bytes, max_gm_gap_bytes(chip))

    is_along = same(step_bytes, item_bytes)
    wanted = item_bytes, 0 if is_along else item_bytes, index_bytes
    lanes = next((axis for axis in picks.axes if same(axis.strides, wanted)), None)
    if lanes is None or not (is_along or reaches(step_bytes, lanes.extent * item_bytes)):
        raise Ineligible("no axis is contiguous in the result and the indices, and suits the table")
    if extent * (item_bytes if is_along else BLOCK_BYTES) > most_slab_bytes(chip, item_bytes):
        raise Ineligible(f"a slab of {extent} positions does not fit in UB")

    def suits_lines(axis: Axis) -> bool:
        dst, src, index = axis.strides
        has_slabs = same(src, 0) or (is_along and reaches(src, extent * item_bytes))
        return (
            has_slabs
            and reaches(dst, lanes.extent * item_bytes)
            and reaches(index, lanes.extent * index_bytes)
        )

    others = [axis for axis in picks.axes if axis is not lanes]
    lines = max(filter(suits_lines, others), key=lambda axis: typical(axis.extent), default=picks.unit_axis)
    return [axis for axis in others if axis is not lines], lines, lanes


def plan_slab(picks: Picks, chip: Chip) -> AscendKernel:
    outer, lines, lanes = tile_axes(picks, chip)
    item_bytes, is_across = picks.item_bytes, not same(lanes.strides[SRC], 0)
    # Two slots of indices and of results, and the positions, a temporary and the table of places.
    element_bytes = 2 * (picks.indices[0].dtype.itemsize + item_bytes) + 3 * FLOAT32.itemsize
    shape = _shape(picks, chip, typical(trips(outer)), lines, lanes, element_bytes)
    room = round_up(shape.lines * shape.width, LANES)
    slab_bytes = shape.slab_rows * shape.slab_pitch * item_bytes
    slab_bytes = max(slab_bytes, least_gather_source_bytes(chip, room * item_bytes))
    slots = 1 + (2 * slab_bytes + room * element_bytes + KIB <= chip.ub_bytes)
    layouts = Layouts(picks, [*outer, lines, lanes])
    tiles = trips(outer) * ceil_div(lines.extent, shape.lines) * ceil_div(lanes.extent, shape.width)
    launch = Launch(
        _build(_Slabs(chip, layouts.signature, is_across, slots)),
        minimum(chip.vector_cores, tiles),
        **layouts.tiling,
        lines=shape.lines,
        width=shape.width,
        slab_pitch=shape.slab_pitch,
        slab_words=slab_bytes // item_bytes,
    )
    line, lane = np.divmod(np.arange(room) % (shape.lines * shape.width), shape.width)
    places = lane if is_across else line * shape.slab_pitch * (shape.slab_rows > 1)
    tiling = {"tile_lines": shape.lines, "tile_lanes": shape.width, "slab_bytes": slab_bytes}
    note = f"Gather picks from a slab in UB; lanes run {'across' if is_across else 'along'} the indexed axis"
    kernel = layouts.kernel("gather_slab", launch, tiling, note)
    table = ConstantTable((places * item_bytes).astype(FLOAT32))
    return replace(kernel, arguments=(*kernel.arguments, table), sample_data={})


def _shape(picks: Picks, chip: Chip, outer: int, lines: Axis, lanes: Axis, element_bytes: int) -> _SlabShape:
    """Slabs are read once if there are enough for all cores, so they are no larger than that allows."""
    item_bytes, extent, cores = picks.item_bytes, int(picks.indirect[0].extent), chip.vector_cores
    unit, most_elems = BLOCK_BYTES // item_bytes, most_slab_bytes(chip, item_bytes) // item_bytes
    line_count, lane_count = typical(lines.extent), typical(lanes.extent)

    def tile_elems(slab_elems: int) -> int:
        room = (chip.ub_bytes - KIB - slab_elems * item_bytes) // element_bytes
        share = round_up(ceil_div(outer * line_count * lane_count, cores), LANES)
        if (elems := min(round_down(room, LANES), _TILE_ELEMS, share)) < LANES:
            raise Ineligible("the slab leaves no room in UB for a tile")
        return elems

    def even(count: int, most: int, multiple: int) -> int:
        return round_up(ceil_div(count, ceil_div(count, max(multiple, round_down(most, multiple)))), multiple)

    if not same(lanes.strides[SRC], 0):
        wanted = max(
            _GOOD_ROW_BYTES // item_bytes, min(lane_count * outer // cores, most_elems // 2 // extent)
        )
        width = even(lane_count, min(wanted, most_elems // extent, tile_elems(most_elems)), unit)
        return _SlabShape(even(line_count, tile_elems(extent * width) // width, 1), width, extent, width)
    pitch, is_shared = round_up(extent, unit), same(lines.strides[SRC], 0)
    most_lines = (
        _TILE_ELEMS if is_shared else max(1, min(most_elems // 2 // pitch, line_count * outer // cores))
    )
    elems = tile_elems(pitch * (1 if is_shared else most_lines))
    width = even(lane_count, elems, unit)
    count = even(line_count, min(most_lines, elems // width), 1)
    return _SlabShape(count, width, 1 if is_shared else count, pitch)


@functools.lru_cache(maxsize=256)
def _build(slabs: _Slabs) -> Program:
    with Builder("gather_slab", slabs.chip) as k:
        _SlabGather(k, slabs).emit()
    return k.build()


class _SlabGather:
    def __init__(self, k: Builder, slabs: _Slabs) -> None:
        self._k, self._is_across = k, slabs.is_across
        self._operands = Operands(k, slabs.signature)
        self._lines, self._width, self._pitch = k.param("lines"), k.param("width"), k.param("slab_pitch")
        self._word, _, index_dtype = slabs.signature.dtypes
        self._room = room = expr.labelled("room", align_up(self._lines * self._width, LANES))
        self._slab = k.buffer("slab", self._word, k.param("slab_words"), slots=slabs.slots)
        self._indices = k.buffer("indices", index_dtype, room, slots=2)
        self._results = k.buffer("results", self._word, room, slots=2)
        self._places, self._positions, self._scratch = (
            k.buffer(name, FLOAT32, room) for name in ("places", "positions", "scratch")
        )

    def emit(self) -> None:
        k, operands, checker = self._k, self._operands, VectorChecker(self._k)
        data_copy_pad(self._places, k.input("table", FLOAT32, self._room), self._room * FLOAT32.itemsize)
        k.comment("What a short tile leaves of a slot is zeros, or indices that were checked before.")
        for slot in range(2):
            duplicate(
                self._indices.slot(slot).view(INT32), 0, self._room * (self._indices.dtype.itemsize // 4)
            )
        *outer, line_extent, lane_extent = operands.extents
        line_tiles = k.let("line_tiles", expr.ceil_div(line_extent, self._lines))
        lane_tiles = k.let("lane_tiles", expr.ceil_div(lane_extent, self._width))
        # The tiles that share a slab come one after another.
        inner = [lane_tiles, line_tiles] if self._is_across else [line_tiles, lane_tiles]
        has_own_slabs = self._is_across or operands.signature.moves[SRC][-2]
        period = k.let("period", inner[1] if has_own_slabs else line_tiles * lane_tiles)
        first, stop = deal(k, k.let("tiles", math.prod([*outer, *inner], start=as_int(1))))
        with k.loop("tile", first, stop) as tile:
            *corner, slow, fast = unravel(k, tile, [*outer, *inner])
            line, lane = (fast, slow) if self._is_across else (slow, fast)
            corner += [k.let("line", line * self._lines), k.let("lane", lane * self._width)]
            lines = k.let("line_count", expr.minimum(self._lines, line_extent - corner[-2]))
            lanes = k.let("lane_count", expr.minimum(self._width, lane_extent - corner[-1]))
            turn = k.let("turn", tile // period)
            with k.when((tile == first) | (tile % period == 0)):
                self._load_slab(turn, corner, lines if has_own_slabs else as_int(1), lanes)
            gm_gap, ub_gap = self._gaps(
                FIRST_INDEX, operands.strides[FIRST_INDEX][-2], lines, lanes, self._width
            )
            indices, src = self._indices.slot(tile), operands.at(FIRST_INDEX, corner)
            load_indices(indices, src, lanes, block_count=lines, src_stride=gm_gap, dst_stride=ub_gap)
            self._gather(checker, tile, turn, lines * self._width)
            gm_gap, ub_gap = self._gaps(DST, operands.strides[DST][-2], lines, lanes, self._width)
            ends, size_bytes = (
                (operands.at(DST, corner), self._results.slot(tile)),
                lanes * self._word.itemsize,
            )
            data_copy_pad(*ends, size_bytes, block_count=lines, src_stride=ub_gap, dst_stride=gm_gap)
        report(k, operands, checker.has_seen_bad())

    def _gaps(self, operand: int, stride: Expr, rows: Expr, count: Expr, pitch: Expr) -> tuple[Expr, Expr]:
        """After each row of `count` elements: in GM, in bytes, and in UB, in blocks."""
        item_bytes = self._operands.signature.dtypes[operand].itemsize
        unit = BLOCK_BYTES // item_bytes
        return select(rows > 1, (stride - count) * item_bytes, 0), pitch // unit - expr.ceil_div(count, unit)

    def _load_slab(self, turn: Expr, corner: list[Expr], lines: Expr, lanes: Expr) -> None:
        k, operands = self._k, self._operands
        extent, step = operands.index_extents[0], operands.index_strides[0]
        rows, count, stride = (
            (extent, lanes, step) if self._is_across else (lines, extent, operands.strides[SRC][-2])
        )
        gm_gap, ub_gap = self._gaps(SRC, stride, rows, count, self._pitch)
        with k.loop("row", 0, rows, MAX_ROWS) as row:
            data_copy_pad(
                self._slab.slot(turn)[row * self._pitch],
                operands.at(SRC, corner)[row * stride],
                count * self._word.itemsize,
                block_count=expr.minimum(MAX_ROWS, rows - row),
                src_stride=gm_gap,
                dst_stride=ub_gap,
            )

    def _gather(self, checker: VectorChecker, tile: Expr, turn: Expr, elements: Expr) -> None:
        positions, offsets, operands = self._positions, self._scratch, self._operands
        count = self._k.let("count", align_up(elements, LANES))
        extent, (wraps,) = operands.index_extents[0], operands.signature.wraps
        checker.positions(positions, self._indices.slot(tile), self._scratch, count, extent, wraps=wraps)
        step_bytes = (self._pitch if self._is_across else 1) * self._word.itemsize
        vector.muls(positions, positions, to_float(step_bytes), count)
        vector.add(positions, positions, self._places, count)
        cast(offsets.view(INT32), positions, count)
        gather(self._results.slot(tile), self._slab.slot(turn), offsets.view(UINT32), count)
