"""A copy for a range of sizes so wide that no one box suits it: each core chooses the box for itself."""

from __future__ import annotations

import functools

from tilewright.ascend.chips import Chip
from tilewright.ascend.ir.program import Program
from tilewright.ascend.kernels.copy.device_boxes import copy_boxes
from tilewright.ascend.kernels.copy.overlap import CoreAxes
from tilewright.ascend.kernels.copy.single_axis import MIN_TILE_BYTES
from tilewright.ascend.kernels.copy.words import WordCopy, declare_views
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.launch import Launch
from tilewright.ir.integers import ceil_div
from tilewright.ir.sizes import minimum

_USUAL_RANK = 8
"""Fewer axes are padded to so many, so that one program serves them all."""


def launch_on_core(name: str, copy: WordCopy, chip: Chip) -> Launch:
    padding = [1] * (_USUAL_RANK - len(copy.axes))
    geometry = {field: [*padding, *values] for field, values in copy.geometry().items()}
    program = _build(name, chip, copy.word_bytes, len(padding) + len(copy.axes))
    blocks = minimum(chip.vector_cores, ceil_div(copy.size * copy.word_bytes, MIN_TILE_BYTES))
    return Launch(program, blocks, **copy.placement(), **geometry)


@functools.lru_cache(maxsize=64)
def _build(name: str, chip: Chip, word_bytes: int, rank: int) -> Program:
    with Builder(f"{name}_on_core", chip) as k:
        dst, src = declare_views(k, word_bytes)
        copy_boxes(k, dst, src, CoreAxes(*(k.param(field, length=rank) for field in CoreAxes._fields)))
    return k.build()
