"""Choosing a template for a copy. BroadcastTo's come first, since a dense copy or broadcast is their case."""

from __future__ import annotations

import dataclasses
import math
from functools import partial

from tilewright.ascend.chips import KIB, Chip
from tilewright.ascend.kernels.copy.box_kernel import launch_boxes
from tilewright.ascend.kernels.copy.boxes import Boxes, Method, direct_boxes, fill_boxes, gather_boxes
from tilewright.ascend.kernels.copy.metadata import MAX_METADATA_AXES, plan_metadata_copy
from tilewright.ascend.kernels.copy.on_core import launch_on_core
from tilewright.ascend.kernels.copy.overlap import plan_overlap
from tilewright.ascend.kernels.copy.single_axis import MIN_TILE_BYTES, WORKSPACE_BYTES, plan_single_axis
from tilewright.ascend.kernels.copy.words import WIDEST_WORD_BYTES, WordCopy
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.language.isa.rearrange import WIDEST_GATHER_BYTES
from tilewright.ir.axes import Axis
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, choose_template
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.integers import ceil_div
from tilewright.ir.sizes import at_most, typical

_LONG_RUN_BYTES = 4 * KIB
"""A run of this length fills a DMA on its own, so gathering several into one cannot pay."""

_ON_CORE_KEY = 11000
_GENERAL_KEYS = {Method.GATHER: 11001, Method.DIRECT: 11002, Method.FILL: 11003}
_METHOD_NOTES = {
    Method.DIRECT: "rows are stored as they were loaded",
    Method.FILL: "each tile is filled from one element",
    Method.GATHER: "each tile is rearranged in UB by Gather",
}


def plan_copy(work: Copy | MetadataCopy, chip: Chip, options: Options) -> AscendKernel:
    if isinstance(work, MetadataCopy):
        if not 1 <= work.rank <= MAX_METADATA_AXES:
            raise UnsupportedError(
                f"device metadata must have 1 to {MAX_METADATA_AXES} axes, not {work.rank}"
            )
        templates = {"device_metadata": partial(plan_metadata_copy, work, chip)}
    else:
        templates = {
            "single_axis_copy": partial(plan_single_axis, work, chip, is_broadcast=False),
            "single_axis_broadcast": partial(plan_single_axis, work, chip, is_broadcast=True),
            "general": partial(_plan_general, work, chip),
            "slice": partial(_plan_slice, work, chip),
            "transpose": partial(_plan_transpose, work, chip),
            "linear": partial(_plan_boxes, "linear", work, chip),
            "overlap": partial(plan_overlap, work, chip),
        }
    choice = choose_template(templates, options.template)
    return dataclasses.replace(choice.planned, declined=choice.declined)


def _plan_general(copy: Copy, chip: Chip) -> AscendKernel:
    dst_stride = src_stride = copy.itemsize
    for axis in reversed(copy.axes):
        if axis.dst_stride != dst_stride or axis.src_stride not in (0, src_stride):
            raise Ineligible("it is not a broadcast from one dense array to another")
        dst_stride *= axis.extent
        src_stride *= axis.extent if axis.src_stride else 1
    return dataclasses.replace(_plan_boxes("general", copy, chip), workspace_bytes=WORKSPACE_BYTES)


def _plan_slice(copy: Copy, chip: Chip) -> AscendKernel:
    if any(axis.strides != (copy.itemsize, copy.itemsize) for axis in copy.axes[-1:]):
        raise Ineligible("the fastest axis is not contiguous on both sides")
    return _plan_boxes("slice", copy, chip)


def _plan_transpose(copy: Copy, chip: Chip) -> AscendKernel:
    if not any(0 < _distance(axis) < _distance(copy.axes[-1]) for axis in copy.axes):
        raise Ineligible("no axis is faster in the source than the destination's fastest")
    return _plan_boxes("transpose", copy, chip)


def _distance(axis: Axis) -> int:
    return abs(typical(axis.src_stride))


def _plan_boxes(template: str, copy: Copy, chip: Chip) -> AscendKernel:
    if copy.overlapping:
        raise Ineligible("the destination may overlap itself")
    candidates = [boxes for boxes in _candidates(template, copy, chip) if not _is_starved(boxes)]
    kernels = [_box_kernel(template, copy, x) for x in candidates] or [_on_core_kernel(template, copy, chip)]
    return kernels[0] if len(kernels) == 1 else min(kernels, key=lambda kernel: kernel.profile().time_us)


def _is_starved(boxes: Boxes) -> bool:
    """A box must suit the least sizes of its range, and so in a wide one it may be tiny for most."""
    words = boxes.copy
    if all(at_most(axis.extent, 4 * typical(axis.extent)) for axis in words.axes):
        return False
    return 8 * typical(math.prod(boxes.tile)) < min(typical(words.size), MIN_TILE_BYTES // words.word_bytes)


def _candidates(template: str, copy: Copy, chip: Chip) -> list[Boxes]:
    words = WordCopy.of(copy, max(chip.vector_move_bytes))
    if filled := fill_boxes(words, chip, _LONG_RUN_BYTES):
        return [filled]
    gathered = partial(
        gather_boxes, WordCopy.of(copy, WIDEST_GATHER_BYTES), chip, square=template != "linear"
    )
    fastest = words.axes[-1]
    if fastest.strides != (1, 1):
        return [gathered()]
    if len(words.axes) == 1 or typical(fastest.extent) * words.word_bytes >= _LONG_RUN_BYTES:
        return [direct_boxes(words, chip)]
    return [direct_boxes(words, chip), gathered()]


def _report(template: str, copy: Copy, general_key: int) -> dict[str, int]:
    if template == "general":
        return {"tiling_key": general_key, "shape_size": copy.size}
    return {"tiling_key": copy.itemsize, "metadata_ready": 1, "shape_size": copy.size}


def _on_core_kernel(template: str, copy: Copy, chip: Chip) -> AscendKernel:
    words = WordCopy.of(copy, math.gcd(copy.itemsize, WIDEST_WORD_BYTES))
    launch = launch_on_core(template, words, chip)
    return AscendKernel(
        template=template,
        tiling={
            **_report(template, copy, _ON_CORE_KEY),
            "block_num": launch.formulas[0],
            "method": "on_core",
        },
        launch=launch,
        arguments=words.windows,
        notes=["no one box suits the whole range, so each core chooses one for the call's sizes"],
    )


def _box_kernel(template: str, copy: Copy, boxes: Boxes) -> AscendKernel:
    launch, arguments = launch_boxes(template, boxes)
    return AscendKernel(
        template=template,
        tiling={
            **_report(template, copy, _GENERAL_KEYS[boxes.method]),
            "tile_size": ceil_div(math.prod(boxes.tile) * boxes.copy.word_bytes, copy.itemsize),
            "block_num": launch.formulas[0],
            "block_factor": ceil_div(math.prod(boxes.counts), launch.formulas[0]),
            "method": str(boxes.method),
            "word_bytes": boxes.copy.word_bytes,
            "tile_words": list(boxes.tile),
        },
        launch=launch,
        arguments=arguments,
        notes=[_METHOD_NOTES[boxes.method]],
    )
