"""Tiling a copy into boxes: ranges of indices on every axis, each of which passes through UB as one tile.

A box is loaded in the source's order and stored in the destination's, both by multi-row DMA. In between it is
left as it is, filled from one element, or rearranged by Gather through a table of offsets. The table is the
same for every box, and is how one kernel transposes, reverses, broadcasts and skips.

For a range of sizes, a box's extent along an axis is a constant or the whole axis. Each choice is made on
what is sure throughout the range, so none narrows it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.kernels.copy.fill import can_fill
from tilewright.ascend.kernels.copy.single_axis import MIN_TILE_BYTES, tile_size
from tilewright.ascend.kernels.copy.words import WordCopy
from tilewright.ascend.language.isa.dma import MAX_ROW_BYTES, MAX_ROWS, max_gm_gap_bytes
from tilewright.ascend.language.isa.rearrange import (
    least_gather_source_bytes,
    max_gather_count,
    max_gather_offset_bytes,
)
from tilewright.ir.choice import Ineligible
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.sizes import at_most, dims_of, maximum, minimum, same, typical

TILES_PER_CORE = 4
"""Enough for loads, vector work and stores to overlap, if the tiles do not become too small."""


class Method(enum.StrEnum):
    DIRECT = "direct"
    FILL = "fill"
    GATHER = "gather"


class Side(NamedTuple):
    """How a box's axes are moved between GM and UB. An axis in none of the three does not move."""

    run: tuple[int, ...]
    """These make up one DMA row."""
    rows: int | None
    """This one counts the rows of a DMA."""
    loops: tuple[int, ...]
    """Each index of these takes a DMA of its own."""


class Arrangement(NamedTuple):
    """One side of a box in UB."""

    side: Side
    pitches: tuple[int, ...]
    """Words per step along each axis."""
    words: int


@dataclass(frozen=True)
class Boxes:
    copy: WordCopy
    chip: Chip
    method: Method
    tile: tuple[int, ...]
    """The extents of a whole box. The last box on an axis may be shorter; on a reversed axis, the first."""

    @property
    def counts(self) -> list[int]:
        return [ceil_div(axis.extent, extent) for axis, extent in zip(self.copy.axes, self.tile, strict=True)]

    @property
    def reversed_axes(self) -> tuple[int, ...]:
        """Those that are loaded from their far end, since DMA goes upwards only, and turned by Gather."""
        if self.method is not Method.GATHER:
            return ()
        return tuple(n for n in self._moving if self.copy.axes[n].src_stride < 0)

    @property
    def widens(self) -> bool:
        """Whether bytes pass through Gather as float16, for want of a one-byte form."""
        return self.method is Method.GATHER and self.copy.word_bytes not in self.chip.vector_move_bytes

    @property
    def load_words(self) -> int:
        """The room for a loaded box, which Gather may want to be more than the box takes."""
        if self.method is not Method.GATHER:
            return self.load.words
        least_bytes = least_gather_source_bytes(self.chip, self.store.words * self._gathered_bytes)
        return maximum(self.load.words, round_up(least_bytes // self._gathered_bytes, self._block_words))

    @cached_property
    def load(self) -> Arrangement:
        strides = [axis.src_stride for axis in self.copy.axes]
        if self.method is Method.DIRECT:
            return self._arrange(self._moving[-1:], self._moving[:-1], strides)
        strides = [abs(stride) for stride in strides]
        order = sorted((n for n in self._moving if strides[n]), key=lambda n: typical(strides[n]))
        # A gap of less than a block is cheaper to load than to skip, since each row is padded to a block.
        return self._arrange(*self._split_run(order, strides, self._block_words - 1), strides)

    @cached_property
    def store(self) -> Arrangement:
        if self.method is Method.DIRECT:
            return self.load
        strides = [axis.dst_stride for axis in self.copy.axes]
        return self._arrange(*self._split_run(self._moving[::-1], strides, 0), strides)

    @property
    def computes_table(self) -> bool:
        """Whether Gather's table depends on the call's sizes, and is left to the kernel."""
        return self.method is Method.GATHER and bool(dims_of((self.tile, self.load, self.store)))

    def fits(self) -> bool:
        word_bytes = self.copy.word_bytes
        loaded, stored = self.load_words, self.store.words
        needed = 2 * loaded * word_bytes
        if self.method is not Method.DIRECT:
            needed += 2 * stored * word_bytes
        if self.method is Method.GATHER:
            needed += round_up(4 * stored, BLOCK_BYTES) + (2 * (loaded + stored) if self.widens else 0)
            needed += 2 * round_up(4 * stored, BLOCK_BYTES) * self.computes_table
            if not at_most(loaded * word_bytes, max_gather_offset_bytes(self.chip, word_bytes)):
                return False
            if not at_most(stored, max_gather_count(self.chip, self._gathered_bytes)):
                return False
        return at_most(needed, self.chip.ub_bytes) and at_most(
            maximum(loaded, stored) * word_bytes, MAX_ROW_BYTES
        )

    def offsets(self) -> NDArray[np.uint32]:
        """Gather's table: for each word of a stored box, its byte offset in the loaded box."""
        source = target = np.zeros(1, np.int64)
        for n in self._moving:
            index = np.arange(self.tile[n])
            loaded_at = index[::-1] if n in self.reversed_axes else index
            source = np.add.outer(source, loaded_at * self.load.pitches[n])
            target = np.add.outer(target, index * self.store.pitches[n])
        table = np.zeros(self.store.words, np.uint32)
        table[target] = source * self._gathered_bytes
        return table

    @property
    def _gathered_bytes(self) -> int:
        return 2 if self.widens else self.copy.word_bytes

    @property
    def _block_words(self) -> int:
        return BLOCK_BYTES // self.copy.word_bytes

    @property
    def _moving(self) -> list[int]:
        """The axes along which a box extends. A direct one always has its row, be it one word long."""
        last = len(self.tile) - 1
        return [
            n
            for n, extent in enumerate(self.tile)
            if extent > 1 or (n == last and self.method is Method.DIRECT)
        ]

    def _split_run(self, order: list[int], strides: list[int], gap_words: int) -> tuple[list[int], list[int]]:
        """The leading axes of `order` that form one row, with gaps of at most `gap_words`, and the others."""
        span = 1
        for position, n in enumerate(order):
            if not at_most(strides[n], span + gap_words):
                return order[:position], order[position:]
            span += (self.tile[n] - 1) * strides[n]
        return order, []

    def _arrange(self, run: Sequence[int], others: Sequence[int], strides: list[int]) -> Arrangement:
        pitches = [strides[n] if n in run else 0 for n in range(len(self.tile))]
        span = 1 + sum((self.tile[n] - 1) * strides[n] for n in run)

        def can_count_rows(n: int) -> bool:
            widest_bytes = maximum(*map(abs, self.copy.axes[n].strides)) * self.copy.word_bytes
            return (
                at_most(self.tile[n], MAX_ROWS)
                and at_most(span, strides[n])
                and at_most(widest_bytes, max_gm_gap_bytes(self.chip))
            )

        rows = max(filter(can_count_rows, others), key=lambda n: typical(self.tile[n]), default=None)
        loops = sorted(n for n in others if n != rows)
        words = round_up(span, self._block_words)
        for n in [*([] if rows is None else [rows]), *reversed(loops)]:
            pitches[n] = words
            words *= self.tile[n]
        return Arrangement(Side(tuple(sorted(run)), rows, tuple(loops)), tuple(pitches), words)


def direct_boxes(copy: WordCopy, chip: Chip) -> Boxes:
    """Rows that are contiguous on both sides. Along a broadcast axis, a box is stored repeatedly."""
    moving = [n for n in reversed(range(len(copy.axes))) if copy.axes[n].src_stride]
    return _grow(copy, chip, Method.DIRECT, [moving])


def gather_boxes(copy: WordCopy, chip: Chip, *, square: bool) -> Boxes:
    """Consecutive ranges of the destination's index or, if `square`, boxes with long rows on both sides."""
    by_dst = list(reversed(range(len(copy.axes))))
    by_src = sorted(
        (n for n in by_dst if copy.axes[n].src_stride), key=lambda n: abs(typical(copy.axes[n].src_stride))
    )
    return _grow(copy, chip, Method.GATHER, [by_dst, by_src] if square else [by_dst])


def fill_boxes(copy: WordCopy, chip: Chip, least_run_bytes: int) -> Boxes | None:
    """Pieces of a long run of one element, if the destination ends in such runs."""
    axes = list(copy.axes)
    element = [axes.pop().extent] if axes[-1].strides == (1, 1) else []
    element_bytes = math.prod(element) * copy.word_bytes
    if (
        dims_of(element)
        or not axes
        or axes[-1].strides != (math.prod(element), 0)
        or not can_fill(element_bytes)
    ):
        return None
    if typical(axes[-1].extent) * element_bytes < least_run_bytes:
        return None
    per_core = ceil_div(copy.size // math.prod(element), chip.vector_cores)
    extent = minimum(axes[-1].extent, tile_size(per_core, element_bytes, chip.ub_bytes // 2 - BLOCK_BYTES))
    return Boxes(copy, chip, Method.FILL, (*[1] * (len(axes) - 1), extent, *element))


def _grow(copy: WordCopy, chip: Chip, method: Method, orders: list[list[int]]) -> Boxes:
    """Double a box, along the first unfinished axis of whichever order has the shorter rows so far."""
    share = typical(copy.size) // (chip.vector_cores * TILES_PER_CORE)
    least = MIN_TILE_BYTES // copy.word_bytes
    boxes = Boxes(copy, chip, method, (1,) * len(copy.axes))
    if not boxes.fits():
        raise Ineligible(f"UB of {chip.ub_bytes} B has no room for a tile")
    # A table takes as long to compute as several boxes do to gather, so then more cores take smaller ones.
    while orders and typical(math.prod(boxes.tile)) < max(share, least // (1 + boxes.computes_table)):
        frontiers = [_frontier(boxes, order) for order in orders]
        choice = min(range(len(orders)), key=lambda index: frontiers[index][0])
        if (axis := frontiers[choice][1]) is not None:
            tile = list(boxes.tile)
            extent = copy.axes[axis].extent
            tile[axis] = 2 * tile[axis] if at_most(2 * tile[axis], extent) else extent
            larger = Boxes(copy, chip, method, tuple(tile))
            if larger.fits() and not _outgrows_rows(larger, axis):
                boxes = larger
                continue
        del orders[choice]
    return boxes


def _frontier(boxes: Boxes, order: list[int]) -> tuple[int, int | None]:
    """The words that a box covers along `order` up to its first unfinished axis, and that axis."""
    words = 1
    for n in order:
        words *= typical(boxes.tile[n])
        if not same(boxes.tile[n], boxes.copy.axes[n].extent):
            return words, n
    return words, None


def _outgrows_rows(boxes: Boxes, axis: int) -> bool:
    return not at_most(boxes.tile[axis], MAX_ROWS) and axis in (
        *boxes.load.side.loops,
        *boxes.store.side.loops,
    )
