"""Copies around a fused kernel, for the operands that DMA cannot move in tiles, or only in tiny ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.geometry import Geometry, Operand
from tilewright.ascend.kernels.fused.shortlist import geometries, rough_cycles, shortlist
from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.copy import Copy
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.program import Program, Step

REPACKING = "the fused kernel moves its tiles better, or only, from a dense layout"

# On the scale of `rough_cycles`.
_COPY_CYCLES = 8000
_COPIED_BYTES_PER_CYCLE = 100


class _Temporary(NamedTuple):
    """An operand, repacked."""

    layout: Layout
    strides: tuple[int, ...]
    """Along the axes of the original work."""


class _Arrangement(NamedTuple):
    geometry: Geometry
    temporaries: dict[int, _Temporary]


def stage_operands(step: Step, program: Program, chip: Chip) -> list[Step]:
    """The steps that replace a fused one. Their temporaries are added to the program."""
    work = step.work
    assert isinstance(work, MapReduce)
    choices = [_Arrangement(each, {}) for each in shortlist(work, chip)[:1]]
    choices += [_arrange(each, flatten) for flatten in range(3) for each in _orientations(work)]
    geometry, temporaries = min(choices, key=lambda choice: _cycles(choice, chip))
    buffers, before, after = list(step.buffers), [], []
    original = Geometry(work, geometry.along_rows)
    for slot, temporary in temporaries.items():
        operand, given, offset_bytes = original.operands[slot], buffers[slot], work.offsets_bytes[slot]
        shape = tuple(axis.extent for axis in original.axes)
        mine, theirs = (
            Layout(shape, strides, operand.dtype) for strides in (temporary.strides, operand.strides)
        )
        buffers[slot] = program.add_buffer(temporary.layout)
        if operand.is_stored:
            after.append(Step(Copy.between(theirs, mine, offset_bytes, 0), (given,), (buffers[slot],)))
        else:
            before.append(Step(Copy.between(mine, theirs, 0, offset_bytes), (buffers[slot],), (given,)))
    stored = len(work.stores)
    return [
        *before,
        Step(geometry.work, tuple(buffers[:stored]), tuple(buffers[stored:]), step.scalars),
        *after,
    ]


def _orientations(work: MapReduce) -> list[Geometry]:
    return [each for each in geometries(work) if each.work is work and not each.within_row]


def _arrange(geometry: Geometry, flatten: int) -> _Arrangement:
    """Repack the operands that need it. `flatten` 1 joins the swept axes, and 2 the kept ones too."""
    work, kept, swept = geometry.work, geometry.kept, geometry.swept
    groups = [kept] if flatten > 1 else [(axis,) for axis in kept]
    split = len(groups)
    groups += [swept] if flatten else [(axis,) for axis in swept]

    def with_strides(strides: Sequence[Sequence[int]], offsets: Sequence[int]) -> Geometry:
        axes = shared_axes([_extent(group) for group in groups], *strides)
        new_kept, new_swept = (
            tuple(axis for axis in part if axis.extent > 1) for part in (axes[:split], axes[split:])
        )
        return Geometry(
            replace(work, kept=new_kept, swept=new_swept, offsets_bytes=tuple(offsets)), geometry.along_rows
        )

    strides = [[group[-1].strides[slot] for group in groups] for slot in range(len(geometry.operands))]
    offsets = list(work.offsets_bytes)
    unpacked, temporaries = with_strides(strides, offsets), {}
    for slot, operand in enumerate(unpacked.operands):
        merges = all(
            len(merge_axes(Axis(a.extent, (a.strides[slot],)) for a in group)) <= 1 for group in groups
        )
        if not (merges and unpacked.can_move(operand)):
            inner = (split - 1, len(groups) - 1) if geometry.along_rows else (len(groups) - 1, split - 1)
            order = [*(n for n in range(len(groups)) if n not in inner), *inner]
            strides[slot], temporaries[slot] = _repack(operand, slot, groups, order)
            offsets[slot] = 0
    return _Arrangement(with_strides(strides, offsets), temporaries)


def _repack(
    operand: Operand, slot: int, groups: Sequence[Sequence[Axis]], order: Sequence[int]
) -> tuple[list[int], _Temporary]:
    """Dense strides for the groups along which the operand changes, slowest first as in `order`."""
    strides, size_bytes = [0] * len(groups), operand.dtype.itemsize
    for position in reversed(order):
        if any(axis.strides[slot] for axis in groups[position]):
            strides[position] = size_bytes
            size_bytes *= _extent(groups[position])
    by_axis = (
        s * _extent(group[n + 1 :])
        for s, group in zip(strides, groups, strict=True)
        for n in range(len(group))
    )
    layout = Layout.dense((size_bytes // operand.dtype.itemsize,), operand.dtype)
    return strides, _Temporary(layout, tuple(by_axis))


def _extent(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _cycles(arrangement: _Arrangement, chip: Chip) -> float:
    copies = (
        _COPY_CYCLES + t.layout.nbytes / _COPIED_BYTES_PER_CYCLE for t in arrangement.temporaries.values()
    )
    return rough_cycles(shortlist(arrangement.geometry.work, chip)[0], chip) + sum(copies)
