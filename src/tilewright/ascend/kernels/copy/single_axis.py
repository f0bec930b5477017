"""BroadcastTo's single-axis path: a dense copy, or one element repeated."""

from __future__ import annotations

import functools
import math

from tilewright.ascend.chips import BLOCK_BYTES, KIB, MIB, Chip
from tilewright.ascend.ir.expr import ceil_div as ceil_div_expr
from tilewright.ascend.ir.expr import minimum
from tilewright.ascend.ir.program import Program
from tilewright.ascend.kernels.copy.fill import can_fill, fill
from tilewright.ascend.kernels.copy.words import WIDEST_WORD_BYTES, WordCopy, deal, declare_views
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import MAX_ROW_BYTES, data_copy_pad
from tilewright.ascend.launch import Launch
from tilewright.ir import sizes
from tilewright.ir.choice import Ineligible
from tilewright.ir.copy import Copy
from tilewright.ir.integers import ceil_div, round_down, round_up

COPY_KEY, BROADCAST_KEY = 11006, 11007
WORKSPACE_BYTES = 16 * MIB
"""What CANN's BroadcastTo asks of its caller. No kernel here touches it."""
MIN_TILE_BYTES = 8 * KIB
TILE_ALIGNMENT_BYTES = 128


def tile_size(elements_per_core: int, itemsize: int, buffer_bytes: int) -> int:
    """Elements in a tile. Rounding a core's share up, not down, leaves no stray tile for a second round."""
    unit = math.lcm(TILE_ALIGNMENT_BYTES, itemsize)
    capacity = round_down(min(buffer_bytes, MAX_ROW_BYTES), unit)
    if capacity <= 0:
        raise Ineligible(f"UB has no room for a tile of {unit} B")
    share = round_up(sizes.maximum(elements_per_core, ceil_div(MIN_TILE_BYTES, itemsize)), unit // itemsize)
    return sizes.minimum(share, capacity // itemsize)


def plan_single_axis(copy: Copy, chip: Chip, *, is_broadcast: bool) -> AscendKernel:
    if len(copy.axes) > 1:
        raise Ineligible(f"{len(copy.axes)} axes remain after merging")
    if any(axis.strides != (copy.itemsize, 0 if is_broadcast else copy.itemsize) for axis in copy.axes):
        raise Ineligible(f"the axis is not a dense {'broadcast' if is_broadcast else 'copy'}")
    if is_broadcast and not can_fill(copy.itemsize):
        raise Ineligible(f"elements of {copy.itemsize} B do not divide a {BLOCK_BYTES} B block")
    words = WordCopy.of(copy, math.gcd(copy.itemsize, WIDEST_WORD_BYTES))
    buffer_bytes = chip.ub_bytes - BLOCK_BYTES if is_broadcast else chip.ub_bytes // 2
    tile = tile_size(ceil_div(copy.size, chip.vector_cores), copy.itemsize, buffer_bytes)
    tiles = ceil_div(copy.size, tile)
    blocks = sizes.minimum(chip.vector_cores, tiles)
    program = _build(chip, words.word_bytes, copy.itemsize // words.word_bytes, is_broadcast)
    return AscendKernel(
        template=program.name,
        tiling={
            "tiling_key": BROADCAST_KEY if is_broadcast else COPY_KEY,
            "shape_size": copy.size,
            "tile_size": tile,
            "block_num": blocks,
            "block_factor": ceil_div(tiles, blocks),
        },
        launch=Launch(program, blocks, **words.placement(), shape_size=copy.size, tile_size=tile),
        arguments=words.windows,
        notes=[
            "one tile takes all of UB, is filled once and is stored again and again"
            if is_broadcast
            else "two tiles take half of UB each, so that one loads while the other is stored"
        ],
        workspace_bytes=WORKSPACE_BYTES,
    )


@functools.lru_cache(maxsize=64)
def _build(chip: Chip, word_bytes: int, element_words: int, is_broadcast: bool) -> Program:
    with Builder("single_axis_broadcast" if is_broadcast else "single_axis_copy", chip) as k:
        dst, src = declare_views(k, word_bytes)
        total, tile_words = k.param("shape_size") * element_words, k.param("tile_size") * element_words
        first, stop = deal(k, k.let("tiles", ceil_div_expr(total, tile_words)))
        if is_broadcast:
            # The element has the block after the tile, in the same buffer, so that one mutex guards both.
            tile = k.buffer("tile", dst.dtype, tile_words + BLOCK_BYTES // word_bytes)
            data_copy_pad(tile[tile_words], src, element_words * word_bytes)
            fill(k, tile, tile[tile_words], element_words, minimum(tile_words, total - first * tile_words))
        else:
            tile = k.buffer("tile", dst.dtype, tile_words, slots=2)
        with k.loop("index", first, stop) as index:
            start = k.let("start", index * tile_words)
            size_bytes = k.let("size_bytes", minimum(tile_words, total - start) * word_bytes)
            if not is_broadcast:
                data_copy_pad(tile.slot(index), src[start], size_bytes)
            data_copy_pad(dst[start], tile.slot(index), size_bytes)
    return k.build()
