"""A copy without overlap whose geometry only the core knows, so that the core must tile it too.

If the fastest axis is contiguous on both sides, its runs are the rows of each DMA: the slice path. Otherwise
a row is one word, in a block of its own, and Gather turns or repeats the blocks: the linear path.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES, KIB
from tilewright.ascend.ir.expr import Expr, Scalar, Var, align_up, as_int, ceil_div, maximum, minimum, select
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.overlap import View
from tilewright.ascend.kernels.copy.words import deal
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import data_copy_pad, max_gm_gap_bytes
from tilewright.ascend.language.isa.rearrange import gather
from tilewright.ascend.language.isa.scalar import set_value
from tilewright.ascend.language.isa.vector import adds
from tilewright.ir.integers import round_down

_LARGEST_TILE_BYTES = 32 * KIB
_TILES_IN_UB = 5  # two loaded, two gathered, and the table
_BLOCK_LANES = BLOCK_BYTES // 4


class _Rows(NamedTuple):
    """The axis whose steps are a DMA's rows."""

    extent: Expr
    dst_stride: Expr
    src_stride: Expr


def copy_rows(k: Builder, dst: Tensor, src: Tensor, view: View) -> None:
    """Emit the copy. It changes `view`."""
    tile_bytes = max(
        min(_LARGEST_TILE_BYTES, round_down(k.chip.ub_bytes // _TILES_IN_UB, BLOCK_BYTES)), BLOCK_BYTES
    )
    loaded = k.buffer("loaded", dst.dtype, tile_bytes // dst.dtype.itemsize, slots=2)
    dst, src = _make_ascending(k, dst, src, view)
    run = _take_run(k, view)
    with k.when(run > 1):
        _copy_slices(k, dst, src, view, run, loaded, tile_bytes)
    with k.otherwise():
        _copy_words(k, dst, src, view, loaded, tile_bytes // BLOCK_BYTES)


def _make_ascending(k: Builder, dst: Tensor, src: Tensor, view: View) -> tuple[Tensor, Tensor]:
    k.comment("Without overlap the order is free, so walk every axis towards higher destination addresses.")
    shifts = k.var("dst_shift"), k.var("src_shift")
    with k.loop("axis", view.rank) as axis, k.when(view.dst_stride[axis] < 0):
        for shift, stride in zip(shifts, (view.dst_stride, view.src_stride), strict=True):
            k.assign(shift, shift + (view.extent[axis] - 1) * stride[axis])
            k.assign(stride[axis], -stride[axis])
    return dst[shifts[0]], src[shifts[1]]


def _take_run(k: Builder, view: View) -> Var:
    k.comment("Merge the axes that are contiguous on both sides into one run.")
    run = k.var("run", 1)
    with k.loop("sweep", view.rank), k.loop("axis", view.rank) as axis:  # noqa: SIM117
        with k.when((view.dst_stride[axis] == run) & (view.src_stride[axis] == run)):
            k.assign(run, run * view.extent[axis])
            k.assign(view.extent[axis], 1)
    return run


def _take_rows(k: Builder, view: View, word_bytes: int, run: Scalar, *, ascending_only: bool) -> _Rows:
    """Remove the longest axis that DMA can step along from `view`, and return it."""
    rows = _Rows(k.var("rows", 1), k.var("row_dst_step", run), k.var("row_src_step", run))
    chosen, farthest = k.var("chosen", -1), max_gm_gap_bytes(k.chip) // word_bytes
    with k.loop("axis", view.rank) as axis:
        fits = maximum(view.dst_stride[axis], abs(view.src_stride[axis])) <= farthest
        if ascending_only:
            fits &= view.src_stride[axis] >= run
        with k.when((view.extent[axis] > rows.extent) & fits):
            k.assign(chosen, axis)
            for field, array in zip(rows, view, strict=True):
                k.assign(field, array[axis])
    with k.when(chosen >= 0):
        k.assign(view.extent[chosen], 1)
    return rows


def _count_outer(k: Builder, view: View) -> Expr:
    count = k.var("outer", 1)
    with k.loop("axis", view.rank) as axis:
        k.assign(count, count * view.extent[axis])
    return count


def _locate(k: Builder, dst: Tensor, src: Tensor, view: View, index: Expr) -> tuple[Tensor, Tensor]:
    """The two tensors at a flat index of the axes that remain."""
    rest, dst_at, src_at = k.var("rest", index), k.var("dst_at"), k.var("src_at")
    for n in reversed(range(view.rank)):
        k.assign(dst_at, dst_at + rest % view.extent[n] * view.dst_stride[n])
        k.assign(src_at, src_at + rest % view.extent[n] * view.src_stride[n])
        if n:
            k.assign(rest, rest // view.extent[n])
    return dst[dst_at], src[src_at]


def _copy_slices(
    k: Builder, dst: Tensor, src: Tensor, view: View, run: Expr, tile: Tensor, tile_bytes: int
) -> None:
    word_bytes = dst.dtype.itemsize
    rows = _take_rows(k, view, word_bytes, run, ascending_only=True)
    chunk = k.let("chunk", minimum(run, tile_bytes // word_bytes))
    band = k.let("band", tile_bytes // align_up(chunk * word_bytes, BLOCK_BYTES))
    chunks, bands = k.let("chunks", ceil_div(run, chunk)), k.let("bands", ceil_div(rows.extent, band))
    with k.loop("turn", *deal(k, _count_outer(k, view) * bands * chunks)) as turn:
        dst, src = _locate(k, dst, src, view, turn // chunks // bands)
        row, column = k.let("row", turn // chunks % bands * band), k.let("column", turn % chunks * chunk)
        count = k.let("count", minimum(band, rows.extent - row))
        row_bytes = k.let("row_bytes", minimum(chunk, run - column) * word_bytes)
        src_gap, dst_gap = (
            select(count > 1, stride * word_bytes - row_bytes, 0)
            for stride in (rows.src_stride, rows.dst_stride)
        )
        source, target = src[row * rows.src_stride + column], dst[row * rows.dst_stride + column]
        data_copy_pad(tile.slot(turn), source, row_bytes, block_count=count, src_stride=src_gap)
        data_copy_pad(target, tile.slot(turn), row_bytes, block_count=count, dst_stride=dst_gap)


def _copy_words(k: Builder, dst: Tensor, src: Tensor, view: View, loaded: Tensor, band: int) -> None:
    word_bytes = dst.dtype.itemsize
    block_words = BLOCK_BYTES // word_bytes
    rows = _take_rows(k, view, word_bytes, as_int(1), ascending_only=False)
    descends = k.let("descends", rows.src_stride < 0)
    offsets = _block_offsets(k, band, rows.src_stride, minimum(band, rows.extent))
    gathered = k.buffer("gathered", dst.dtype, band * block_words, slots=2)
    bands = k.let("bands", ceil_div(rows.extent, band))
    src_gap = k.let("src_gap_bytes", maximum(abs(rows.src_stride) - 1, 0) * word_bytes)
    dst_gap = k.let("dst_gap_bytes", (rows.dst_stride - 1) * word_bytes)
    with k.loop("turn", *deal(k, _count_outer(k, view) * bands)) as turn:
        dst, src = _locate(k, dst, src, view, turn // bands)
        row = k.let("row", turn % bands * band)
        count = k.let("count", minimum(band, rows.extent - row))
        k.comment("DMA only ascends: load a descending source from its far end, into the tile's end.")
        source = src[select(descends, row + count - 1, row) * rows.src_stride]
        landing = loaded.slot(turn)[select(descends, band - count, 0) * block_words]
        data_copy_pad(
            landing, source, word_bytes, block_count=select(rows.src_stride, count, 1), src_stride=src_gap
        )
        gather(
            gathered.slot(turn).view(np.uint32),
            loaded.slot(turn).view(np.uint32),
            offsets,
            count * _BLOCK_LANES,
        )
        target = dst[row * rows.dst_stride]
        data_copy_pad(target, gathered.slot(turn), word_bytes, block_count=count, dst_stride=dst_gap)


def _block_offsets(k: Builder, band: int, src_stride: Expr, blocks: Expr) -> Tensor:
    """Gather's table for `blocks` blocks: forwards, backwards from the tile's end, or the first repeated."""
    table = k.buffer("offsets", np.int32, band * _BLOCK_LANES)
    direction = k.let("direction", maximum(minimum(src_stride, 1), -1))
    with k.loop("lane", _BLOCK_LANES) as lane:
        set_value(table[lane], select(direction < 0, (band - 1) * BLOCK_BYTES, 0) + lane * 4)
    filled, blocks = k.var("filled", 1), k.let("blocks", blocks)
    with k.while_(filled < blocks):
        count = minimum(filled, blocks - filled) * _BLOCK_LANES
        adds(table[filled * _BLOCK_LANES], table, direction * filled * BLOCK_BYTES, count)
        k.assign(filled, filled * 2)
    return table.view(np.uint32)
