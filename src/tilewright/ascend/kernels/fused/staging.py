"""Copies around a fused kernel, for the operands that DMA cannot move in tiles, or only in tiny ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.geometry import Geometry, Operand
from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.copy import Copy
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.ops import Op
from tilewright.ir.program import Program, Step

REPACKING = "the fused kernel moves its tiles better, or only, from a dense layout"

# Rough costs in cycles, which only have to tell a good arrangement from one that is several times worse.
_LINE_CYCLES = 20
_LANES_PER_CYCLE = 8
_TILE_CYCLES = 1500
_TILE_ELEMS, _TILE_LINES = 8192, 255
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
    choices = (_arrange(each, flatten=flatten) for flatten in (False, True) for each in _geometries(work))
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


def geometry_of(work: MapReduce, chip: Chip) -> Geometry:
    """The better of the ways in which staged work can lie in UB."""
    movable = [g for g in _geometries(work) if all(g.can_move(operand) for operand in g.operands)]
    return min(movable, key=lambda geometry: _cycles(_Arrangement(geometry, {}), chip))


def _geometries(work: MapReduce) -> Iterator[Geometry]:
    # No instruction multiplies the lanes of a line together.
    if not any(instruction.op is Op.PROD for instruction in work.body):
        yield Geometry(work, along_rows=True)
    if Geometry(work, along_rows=True).needs_whole_rows:
        yield Geometry(work, along_rows=False)


def _arrange(geometry: Geometry, *, flatten: bool) -> _Arrangement:
    """Repack the operands that need it. `flatten` makes one axis of the kept ones, and one of the swept."""
    work, kept, swept = geometry.work, geometry.kept, geometry.swept
    groups = [kept, swept] if flatten else [(axis,) for axis in geometry.axes]
    split = 1 if flatten else len(kept)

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
    geometry, lanes = arrangement.geometry, arrangement.geometry.lanes
    elements = _extent(geometry.axes)
    tiles = elements / min(min(geometry.lines, _TILE_LINES) * lanes, _TILE_ELEMS)
    cycles = elements / lanes * max(_LINE_CYCLES, lanes / _LANES_PER_CYCLE) + tiles * _TILE_CYCLES
    cores = chip.vector_cores
    if geometry.needs_whole_rows:
        cores = min(
            cores, geometry.outer_rows * (geometry.lines if geometry.along_rows else ceil_div(lanes, 64))
        )
    copies = (
        _COPY_CYCLES + t.layout.nbytes / _COPIED_BYTES_PER_CYCLE for t in arrangement.temporaries.values()
    )
    return cycles / cores + sum(copies)
