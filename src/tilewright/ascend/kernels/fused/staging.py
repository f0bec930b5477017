"""Copies around a fused kernel, for the operands that DMA cannot move in tiles, or only in tiny ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.geometry import Geometry, Operand
from tilewright.ascend.kernels.fused.integers import in_words
from tilewright.ascend.kernels.fused.lowering import require_supported
from tilewright.ascend.kernels.fused.shortlist import geometries, rough_cycles, shortlist
from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.copy import Copy
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.program import Draft, Step
from tilewright.ir.view import along

_REPACKING = "the fused kernel moves its tiles better, or only, from a dense layout"

# On the scale of `rough_cycles`.
_COPY_CYCLES = 8000
_COPIED_BYTES_PER_CYCLE = 100
_CLEAR_GAIN = 2
"""Costs so rough justify more launches and a workspace only by such a factor."""


class _Temporary(NamedTuple):
    """An operand, repacked."""

    layout: Layout
    strides: tuple[int, ...]
    """Along the axes of the original work."""


class _Arrangement(NamedTuple):
    geometry: Geometry
    temporaries: dict[int, _Temporary]


def stage_operands(work: MapReduce, draft: Draft, chip: Chip) -> list[Step]:
    """The steps that replace a fused one. Their temporaries are added to the draft."""
    require_supported(work, chip)
    work = in_words(work)
    choices = [_Arrangement(each, {}) for each in shortlist(work, chip)[:1]]
    choices += [_arrange(each, flatten) for flatten in range(3) for each in _orientations(work)]
    geometry, temporaries = min(choices, key=lambda choice: _cycles(choice, chip))
    views, before, after = list(geometry.work.views), [], []
    original = Geometry(work, geometry.along_rows)
    for slot, temporary in temporaries.items():
        views[slot] = views[slot]._replace(buffer=draft.add_buffer(temporary.layout).buffer)
        theirs = along(original.axes, work.views)[slot]
        mine = views[slot]._replace(shape=theirs.shape, strides=temporary.strides)
        if slot < work.write_count:
            after.append(replace(Copy.between(theirs, mine), reason=_REPACKING))
        else:
            before.append(replace(Copy.between(mine, theirs), reason=_REPACKING))
    return [*before, replace(geometry.work, views=tuple(views)), *after]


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
        starts = [view._replace(offset_bytes=x) for view, x in zip(work.views, offsets, strict=True)]
        views = along(new_kept + new_swept, starts)
        return Geometry(replace(work, views=views, swept_rank=len(new_swept)), geometry.along_rows)

    strides = [[group[-1].strides[slot] for group in groups] for slot in range(len(geometry.operands))]
    offsets = [view.offset_bytes for view in work.views]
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
    cycles = rough_cycles(shortlist(arrangement.geometry.work, chip)[0], chip) + sum(copies)
    return cycles * (_CLEAR_GAIN if arrangement.temporaries else 1)
