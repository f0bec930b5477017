"""What `boxes` does on the host, as scalar code for a core that alone knows the copy's geometry.

Arrays here list the merged axes fastest first, and only their leading entries are in use.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES
from tilewright.ascend.ir.expr import Expr, Var, align_up, maximum, minimum
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.boxes import TILES_PER_CORE
from tilewright.ascend.kernels.copy.overlap import CoreAxes
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import max_gm_gap_bytes

_LEAST_TILE_WORDS = 2048


class Axes(NamedTuple):
    """Every destination stride is positive."""

    rank: Expr
    extent: Var
    dst_stride: Var
    src_stride: Var


class AxisOrder(NamedTuple):
    """The axes that move one side of the copy, with their strides there."""

    length: Expr
    axes: Var
    stride: Var


class CoreArrangement(NamedTuple):
    """One side of a box in UB. `nest` lists the axes along which the box extends, innermost first."""

    nest: Var
    run_axes: Var
    """So many of them make up a DMA row."""
    dma_axes: Var
    """One more, if the next counts the rows. Each index of the others takes a DMA of its own."""
    length: Var
    pitch: Var
    words: Var


def merge_axes(k: Builder, dst: Tensor, src: Tensor, view: CoreAxes) -> tuple[Tensor, Tensor, Axes]:
    k.comment("Without overlap the order is free: ascend in dst, and merge axes that continue each other.")
    arrays = (k.var(f"merged_{name}", 1, length=view.rank) for name in CoreAxes._fields)
    rank, dst_shift, src_shift = k.var("rank"), k.var("dst_shift"), k.var("src_shift")
    extent, dst_stride, src_stride = arrays
    with k.loop("done", view.rank) as done:
        count, dst_step, src_step = (k.var("step", array[view.rank - 1 - done]) for array in view)
        with k.when(dst_step < 0):
            for shift, step in ((dst_shift, dst_step), (src_shift, src_step)):
                k.assign(shift, shift + (count - 1) * step)
                k.assign(step, -step)
        with k.when(count > 1):
            last = k.let("last", maximum(rank - 1, 0))
            continues = (dst_step == dst_stride[last] * extent[last]) & (
                src_step == src_stride[last] * extent[last]
            )
            with k.when((rank > 0) & continues):
                k.assign(extent[last], extent[last] * count)
            with k.otherwise():
                for array, value in ((extent, count), (dst_stride, dst_step), (src_stride, src_step)):
                    k.assign(array[rank], value)
                k.assign(rank, rank + 1)
    return (
        dst[dst_shift],
        src[src_shift],
        Axes(k.let("axes", maximum(rank, 1)), extent, dst_stride, src_stride),
    )


def ordered(k: Builder, name: str, axes: Axes, stride: Var, *, sorts: bool = False) -> AxisOrder:
    """The axes whose `stride` is not 0: as they stand or, if it `sorts`, by ascending stride."""
    length, order = k.var(f"{name}_length"), k.var(name, length=stride.length)
    with k.loop("axis", axes.rank) as axis, k.when(stride[axis] != 0):
        place = k.var("place", length)
        if sorts:
            with k.while_((place > 0) & (stride[order[maximum(place - 1, 0)]] > stride[axis])):
                k.assign(order[place], order[place - 1])
                k.assign(place, place - 1)
        k.assign(order[place], axis)
        k.assign(length, length + 1)
    return AxisOrder(length, order, stride)


class Tiler:
    """Doubles a box as `boxes._grow` does. One order serves a direct copy, and two a gathered one."""

    def __init__(self, k: Builder, axes: Axes, word_bytes: int, orders: list[AxisOrder]) -> None:
        self._k, self._axes, self._word_bytes, self._orders = k, axes, word_bytes, orders
        self._block_words, rank = BLOCK_BYTES // word_bytes, axes.extent.length
        self.tile = k.var("tile", 1, length=rank)
        self.arrangements = [
            CoreArrangement(
                *(
                    k.var(f"{side}_{name}", length=rank if name in ("nest", "pitch") else None)
                    for name in CoreArrangement._fields
                )
            )
            for side in ("load", "store")[: len(orders)]
        ]

    def grow(self, capacity_words: int) -> None:
        k, axes, tile = self._k, self._axes, self.tile
        size = k.var("size", 1)
        with k.loop("axis", axes.rank) as axis:
            k.assign(size, size * axes.extent[axis])
        enough = k.let("enough", maximum(size // (k.block_count * TILES_PER_CORE), _LEAST_TILE_WORDS))
        volume, axis, side, before = k.var("volume", 1), k.var("grown"), k.var("side"), k.var("before", 1)
        is_open, is_done = k.var("is_open", 1, length=len(self._orders)), k.var("is_done")
        with k.while_(~is_done):
            k.comment("A word takes a block at most, so a small box fits however it is arranged.")
            is_too_large = k.var("is_too_large")
            with k.when((volume * self._block_words > capacity_words) | (side < 0)):
                for order, arrangement in zip(self._orders, self.arrangements, strict=True):
                    self._arrange(order, arrangement)
                    k.assign(is_too_large, is_too_large | (arrangement.words > capacity_words))
            with k.when(side < 0):
                k.assign(is_done, 1)
            with k.otherwise():
                with k.when(is_too_large):
                    k.assign(volume, volume // tile[axis] * before)
                    k.assign(tile[axis], before)
                    k.assign(is_open[side], 0)
                k.assign(side, -1)
                with k.when(volume < enough):
                    self._choose(is_open, side, axis)
                with k.when(side >= 0):
                    k.assign(before, tile[axis])
                    k.assign(tile[axis], minimum(2 * before, axes.extent[axis]))
                    k.assign(volume, volume // before * tile[axis])

    def _choose(self, is_open: Var, side: Var, axis: Var) -> None:
        """The open side with the shorter rows so far, and its first unfinished axis."""
        k, shortest = self._k, self._k.var("shortest")
        for number, order in enumerate(self._orders):
            position, words = k.var("position"), k.var("words", 1)
            with k.while_(is_open[number] & (position < order.length)):
                n = k.let("axis", order.axes[position])
                k.assign(words, words * self.tile[n])
                k.assign(position, position + 1)
                with k.when(self.tile[n] < self._axes.extent[n]):
                    k.assign(position, order.length)
                    with k.when((side < 0) | (words < shortest)):
                        for target, value in ((side, number), (axis, n), (shortest, words)):
                            k.assign(target, value)

    def _arrange(self, order: AxisOrder, arrangement: CoreArrangement) -> None:
        k, tile, stride = self._k, self.tile, order.stride
        nest, run_axes, dma_axes, length, pitch, words = arrangement
        is_direct = len(self._orders) == 1
        # A load takes in a gap of less than a block, since each row is padded to one anyway.
        gap_words = self._block_words - 1 if order is self._orders[0] else 0
        farthest = max_gm_gap_bytes(k.chip) // self._word_bytes
        for count in (run_axes, dma_axes, length):
            k.assign(count, 0)
        k.assign(words, 1)
        with k.loop("position", order.length) as position:
            n = k.let("axis", order.axes[position])
            with k.when(tile[n] > 1):
                k.assign(nest[length], n)
                with k.when(n == 0 if is_direct else (run_axes == length) & (stride[n] <= words + gap_words)):
                    k.assign(pitch[n], stride[n])
                    k.assign(words, words + (tile[n] - 1) * stride[n])
                    k.assign(run_axes, length + 1)
                    k.assign(dma_axes, length + 1)
                with k.otherwise():
                    widest = maximum(stride[n], self._axes.dst_stride[n]) if is_direct else stride[n]
                    is_best = (dma_axes == run_axes) | (tile[n] > tile[nest[run_axes]])
                    with k.when((stride[n] >= words) & (widest <= farthest) & is_best):
                        k.assign(nest[length], nest[run_axes])
                        k.assign(nest[run_axes], n)
                        k.assign(dma_axes, run_axes + 1)
                k.assign(length, length + 1)
        k.assign(words, align_up(words, self._block_words))
        with k.loop("position", run_axes, length) as position:
            k.assign(pitch[nest[position]], words)
            k.assign(words, words * tile[nest[position]])


def magnitudes(k: Builder, axes: Axes) -> Var:
    """DMA only ascends, so a reversed axis is loaded from its far end."""
    result = k.var("src_distance", length=axes.extent.length)
    with k.loop("axis", axes.rank) as axis:
        k.assign(result[axis], abs(axes.src_stride[axis]))
    return result
