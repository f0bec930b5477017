"""A copy without overlap whose geometry only the core knows: the box kernel, with its structure as data.

Long runs that are contiguous on both sides take the direct path. All else, transposes above all, is
gathered through a table of offsets that the core computes for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES
from tilewright.ascend.ir.expr import Expr, Var, ceil_div, maximum, minimum, select
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.device_gather import Gatherer
from tilewright.ascend.kernels.copy.device_tiling import (
    Axes,
    CoreArrangement,
    Tiler,
    magnitudes,
    merge_axes,
    ordered,
)
from tilewright.ascend.kernels.copy.overlap import CoreAxes
from tilewright.ascend.kernels.copy.words import deal
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import data_copy_pad

_DIRECT_ROW_BYTES = 64
_DIRECT_RUN_BYTES = 512
"""The shortest run that is moved as it is: as one of a DMA's rows, and in a DMA of its own."""


def copy_boxes(k: Builder, dst: Tensor, src: Tensor, view: CoreAxes) -> None:
    dst, src, axes = merge_axes(k, dst, src, view)
    word_bytes, run = dst.dtype.itemsize, axes.extent[0]
    gatherer = Gatherer(k, dst.dtype)
    is_long = (axes.rank == 1) | (run >= _DIRECT_RUN_BYTES // word_bytes)
    if view.rank > 1:
        is_long |= (run >= _DIRECT_ROW_BYTES // word_bytes) & (axes.src_stride[1] >= run)
    with k.when((axes.dst_stride[0] == 1) & (axes.src_stride[0] == 1) & is_long):
        k.comment("The direct path.")
        order = ordered(k, "moving", axes, axes.src_stride)
        tiler = Tiler(k, axes, word_bytes, [order])
        tiler.grow(gatherer.scratch_bytes // word_bytes)
        tile, (arrangement,) = gatherer.scratch.view(dst.dtype), tiler.arrangements
        sides = _Side(src, axes.src_stride, tile, arrangement), _Side(dst, axes.dst_stride, tile, arrangement)
        _move_boxes(k, axes, tiler.tile, *sides, None)
    with k.otherwise():
        k.comment("The gathering path.")
        distance = magnitudes(k, axes)
        orders = [
            ordered(k, "by_src", axes, distance, sorts=True),
            ordered(k, "by_dst", axes, axes.dst_stride),
        ]
        tiler = Tiler(k, axes, word_bytes, orders)
        tiler.grow(gatherer.words)
        load, store = tiler.arrangements
        rearrange = gatherer.prepare(axes, tiler.tile, load, store)
        sides = (
            _Side(src, distance, gatherer.loaded, load),
            _Side(dst, axes.dst_stride, gatherer.stored, store),
        )
        _move_boxes(k, axes, tiler.tile, *sides, rearrange)


class _Side(NamedTuple):
    gm: Tensor
    stride: Var
    ub: Tensor
    arrangement: CoreArrangement


def _move_boxes(
    k: Builder, axes: Axes, tile: Var, load: _Side, store: _Side, rearrange: Callable[[Expr], None] | None
) -> None:
    """Boxes that differ only along broadcast axes are loaded once, and stored repeatedly."""
    boxes, loaded, stored = (
        k.var(name, length=tile.length) for name in ("boxes", "loaded_extent", "box_extent")
    )
    sources, repeats = k.var("sources", 1), k.var("repeats", 1)
    with k.loop("axis", axes.rank) as axis:
        k.assign(boxes[axis], ceil_div(axes.extent[axis], tile[axis]))
        with k.when(axes.src_stride[axis] == 0):
            k.assign(repeats, repeats * boxes[axis])
        with k.otherwise():
            k.assign(sources, sources * boxes[axis])
    first, stop = deal(k, sources * repeats)
    with k.loop("turn", first // repeats, select(stop > first, ceil_div(stop, repeats), 0)) as turn:
        rest, src_start, dst_start = k.var("rest", turn), k.var("src_start"), k.var("dst_start")
        with k.loop("axis", axes.rank) as axis, k.when(axes.src_stride[axis] != 0):
            origin = k.var("origin", rest % boxes[axis] * tile[axis])
            k.assign(rest, rest // boxes[axis])
            k.assign(stored[axis], minimum(tile[axis], axes.extent[axis] - origin))
            k.assign(loaded[axis], stored[axis])
            if rearrange:
                with k.when(axes.src_stride[axis] < 0):
                    k.comment("The short box of a reversed axis is its first, and is loaded whole.")
                    k.assign(origin, axes.extent[axis] - origin - stored[axis])
                    k.assign(loaded[axis], tile[axis])
                    k.assign(src_start, src_start + (tile[axis] - 1) * axes.src_stride[axis])
            k.assign(src_start, src_start + origin * axes.src_stride[axis])
            k.assign(dst_start, dst_start + origin * axes.dst_stride[axis])
        _move(k, load._replace(gm=load.gm[src_start], ub=load.ub.slot(turn)), loaded, is_load=True)
        if rearrange:
            rearrange(turn)
        done = turn * repeats
        with k.loop("repeat", maximum(first - done, 0), minimum(stop - done, repeats)) as repeat:
            rest, start = k.var("rest", repeat), k.var("start", dst_start)
            with k.loop("axis", axes.rank) as axis, k.when(axes.src_stride[axis] == 0):
                first_index = k.let("origin", rest % boxes[axis] * tile[axis])
                k.assign(rest, rest // boxes[axis])
                k.assign(stored[axis], minimum(tile[axis], axes.extent[axis] - first_index))
                k.assign(start, start + first_index * axes.dst_stride[axis])
            _move(k, store._replace(gm=store.gm[start], ub=store.ub.slot(turn)), stored, is_load=False)


def _move(k: Builder, side: _Side, extent: Var, *, is_load: bool) -> None:
    gm, stride, ub, (nest, run_axes, dma_axes, length, pitch, _) = side
    word_bytes = gm.dtype.itemsize
    row_bytes, rows, dmas = k.var("row_bytes", word_bytes), k.var("rows", 1), k.var("dmas", 1)
    gm_gap, ub_gap = k.var("gm_gap_bytes"), k.var("ub_gap_blocks")
    with k.loop("position", length) as position:
        n = k.let("axis", nest[position])
        with k.when(position < run_axes):
            k.assign(row_bytes, row_bytes + (extent[n] - 1) * stride[n] * word_bytes)
        with k.otherwise():
            with k.when(position < dma_axes):
                k.assign(rows, extent[n])
                k.assign(gm_gap, stride[n] * word_bytes - row_bytes)
                k.assign(ub_gap, (pitch[n] * word_bytes - row_bytes) // BLOCK_BYTES)
            with k.otherwise():
                k.assign(dmas, dmas * extent[n])
    with k.loop("dma", dmas) as dma:
        rest, gm_at, ub_at = k.var("rest", dma), k.var("gm_at"), k.var("ub_at")
        with k.loop("position", dma_axes, length) as position:
            n = k.let("axis", nest[position])
            index = k.let("index", rest % extent[n])
            k.assign(rest, rest // extent[n])
            k.assign(gm_at, gm_at + index * stride[n])
            k.assign(ub_at, ub_at + index * pitch[n])
        if is_load:
            data_copy_pad(
                ub[ub_at], gm[gm_at], row_bytes, block_count=rows, src_stride=gm_gap, dst_stride=ub_gap
            )
        else:
            data_copy_pad(
                gm[gm_at], ub[ub_at], row_bytes, block_count=rows, src_stride=ub_gap, dst_stride=gm_gap
            )
