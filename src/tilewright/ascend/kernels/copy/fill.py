"""Filling a tile with one element, whatever its width."""

from __future__ import annotations

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES
from tilewright.ascend.ir.expr import Expr, ceil_div, minimum
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ascend.language.isa.scalar import get_value, set_value
from tilewright.ascend.language.isa.vector import adds


def can_fill(element_bytes: int) -> bool:
    return BLOCK_BYTES % element_bytes == 0


def fill(k: Builder, tile: Tensor, element: Tensor, element_words: int, words: Expr) -> None:
    """Repeat the words at `element` over the tile's first `words` words, or on to a block's end."""
    word_bytes = tile.dtype.itemsize
    if element_words == 1 and word_bytes in k.chip.vector_move_bytes:
        duplicate(tile, element if k.chip.has_vector_registers else get_value(element), words)
    elif element_words == 1 and word_bytes == 1:
        duplicate(tile.view(np.uint16), get_value(element) * 0x0101, ceil_div(words, 2))
    else:
        k.comment("Too wide for Duplicate: write one block, then keep doubling it. Adding 0 copies bits.")
        values = [get_value(element[word]) for word in range(element_words)]
        for word in range(BLOCK_BYTES // word_bytes):
            set_value(tile[word], values[word % element_words])
        lanes, total = tile.view(np.int32), k.let("lanes", ceil_div(words * word_bytes, 4))
        filled = k.var("filled", BLOCK_BYTES // 4)
        with k.while_(filled < total):
            adds(lanes[filled], lanes, 0, minimum(filled, total - filled))
            k.assign(filled, filled * 2)
