"""Taking gathers out of fused kernels, and bringing indexed operands into layouts that suit their kernels."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.indexed import rows, slab
from tilewright.ascend.kernels.indexed.checking import VECTOR_INDEX_DTYPES
from tilewright.ascend.kernels.indexed.picks import DST, FIRST_INDEX, SRC, Picks, gather_step
from tilewright.ascend.kernels.indexed.planner import suits_slabs
from tilewright.ir.axes import merge_axes, trips
from tilewright.ir.choice import Ineligible
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import INT64, UINT32, DType
from tilewright.ir.indexed import Scatter
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import Instruction, Level, MapReduce, ancestry
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op
from tilewright.ir.program import Draft
from tilewright.ir.sizes import at_most, divides, same, typical
from tilewright.ir.view import View, along, axes_of

_INDICES = "a gather reads its indices from memory"
_LAYOUT = "the indexed kernel needs another layout or width"
_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_PICKS_WORTH_A_LAUNCH = 128
_REPACKING_LAUNCHES = 4


def stage_gathers(work: MapReduce, draft: Draft, chip: Chip) -> None:
    """Each gather becomes a step, after one for each index that is computed. The rest comes last."""
    while (value := next((n for n, x in enumerate(work.body) if x.op is Op.GATHER), None)) is not None:
        gather = work.body[value]
        table, indices = _operands(work, gather, draft)
        stores = list(zip(work.stores, work.writes, strict=True))
        if indices:
            positions = _moving_axes([table, *indices])
            is_read = {view.buffer for view in work.reads}.__contains__
            own = [x for x in stores if x[0] == value and not is_read(x[1].buffer)]
            if own := [x for x in own if _moving_axes([x[1]]) == positions]:
                stores.remove(own[0])
            result = own[0][1] if own else _temporary(draft, table.shape, positions, table.dtype)
            _add_gather(draft, chip, *_restricted([result, table, *indices], positions))
        else:
            result = table
        if not stores:
            return
        body = (*work.body[:value], gather._replace(op=Op.LOAD, args=()), *work.body[value + 1 :])
        views = (*work.views[: gather.slot], result, *work.views[gather.slot + 1 :])
        work = _storing(replace(work, body=body, views=views), stores)
    draft.steps.append(work)


def _operands(work: MapReduce, gather: Instruction, draft: Draft) -> tuple[View, list[View]]:
    """The table and the indices. One that is an element's own position becomes strides of the table."""
    table, indirect, indices = work.views[gather.slot], [], []
    for value, axis in zip(gather.args, table.indirect, strict=True):
        while (x := work.body[value]).op is Op.BROADCAST or (x.op is Op.CAST and _widens(work, x)):
            value = x.args[0]
        view = work.views[x.slot] if x.op in (Op.LOAD, Op.IOTA) else None
        if (
            view is not None
            and x.op is Op.IOTA
            and at_most(view.byte_range[1], axis.extent * x.dtype.itemsize)
        ):
            offset, *steps = (
                n // x.dtype.itemsize * axis.stride_bytes for n in (view.offset_bytes, *view.strides)
            )
            strides = tuple(a + b for a, b in zip(table.strides, steps, strict=True))
            table = table._replace(strides=strides).moved(offset)
            continue
        is_in_memory = view is not None and x.op is Op.LOAD and _is_aligned(view)
        indices.append(view if view is not None and is_in_memory else _stored(work, value, draft))
        indirect.append(axis)
    return table._replace(indirect=tuple(indirect)), indices


def _widens(work: MapReduce, cast: Instruction) -> bool:
    source = work.body[cast.args[0]].dtype
    return source.kind in "iu" and np.can_cast(source, cast.dtype)


def _is_aligned(view: View) -> bool:
    return all(divides(view.dtype.itemsize, step) for step in (view.offset_bytes, *view.strides))


def _stored(work: MapReduce, value: int, draft: Draft) -> View:
    """Add a step that computes a value once, and not for each repeat of it."""
    sources = [work.body[each] for each in ancestry(work.body, [value], lambda _: False)]
    positions = _moving_axes([work.views[x.slot] for x in sources if x.op in ACCESSES])
    swept = range(len(work.kept), len(work.axes))
    loops = sorted({*positions, *(swept if any(x.op in REDUCTIONS for x in sources) else ())})
    own = [n for n in loops if n not in swept or work.body[value].level is Level.ELEMENT]
    place = _temporary(draft, work.views[0].shape, own, work.body[value].dtype)
    step = _storing(work, [(value, place)])
    parts = ([step.axes[n] for n in loops if (n in swept) == is_swept] for is_swept in (False, True))
    draft.steps.append(replace(step.with_axes(*map(merge_axes, parts)), reason=_INDICES))
    return place


def _storing(work: MapReduce, stores: Sequence[tuple[int, View]]) -> MapReduce:
    """With these stores, and only what they need."""
    views, scalars, body, renamed = [view for _, view in stores], [], list[Instruction](), {}
    for value in ancestry(work.body, [value for value, _ in stores], lambda _: False):
        x = work.body[value]
        if x.op in ACCESSES:
            views.append(work.views[x.slot])
        elif x.op is Op.SCALAR:
            scalars.append(work.scalars[x.slot])
        slot = len(views) - 1 if x.op in ACCESSES else len(scalars) - 1 if x.op is Op.SCALAR else x.slot
        renamed[value] = len(body)
        body.append(x._replace(args=tuple(renamed[arg] for arg in x.args), slot=slot))
    values = tuple(renamed[value] for value, _ in stores)
    return replace(work, views=tuple(views), body=tuple(body), stores=values, scalars=tuple(scalars))


def _moving_axes(views: Sequence[View]) -> list[int]:
    columns = zip(*(view.strides for view in views), strict=True)
    return [n for n, strides in enumerate(columns) if not all(same(stride, 0) for stride in strides)]


def _restricted(views: Sequence[View], positions: Sequence[int]) -> tuple[View, ...]:
    axes = axes_of(views)
    return along([axes[n] for n in positions], views)


def _dense_strides(shape: Sequence[int], order: Sequence[int], dtype: DType) -> tuple[int, ...]:
    """Along the axes in `order`, slowest first, and 0 along the others."""
    strides = dict(zip(order, Layout.dense([shape[n] for n in order], dtype).strides, strict=True))
    return tuple(strides.get(n, 0) for n in range(len(shape)))


def _temporary(draft: Draft, shape: tuple[int, ...], order: Sequence[int], dtype: DType) -> View:
    buffer = draft.add_buffer(Layout.dense([shape[n] for n in order], dtype)).buffer
    return View(buffer, shape, _dense_strides(shape, order, dtype), dtype)


def _add_move(draft: Draft, dst: View, src: View) -> None:
    """A copy, or a conversion between integers, along the axes on which `dst` moves."""
    views = _restricted([dst, src], sorted(_moving_axes([dst]), key=lambda n: -abs(typical(dst.strides[n]))))
    if dst.dtype == src.dtype:
        draft.steps.append(replace(Copy.between(*views), reason=_LAYOUT))
        return
    axes = merge_axes(axes_of(views))
    level = Level.ELEMENT if axes and not same(axes[-1].strides[SRC], 0) else Level.ROW
    body = Instruction(Op.LOAD, src.dtype, level, slot=SRC), Instruction(Op.CAST, dst.dtype, level, (0,))
    draft.steps.append(MapReduce(along(axes, views), int(level is Level.ELEMENT), body, (1,), reason=_LAYOUT))


def _repacked(draft: Draft, view: View, order: Sequence[int], dtype: DType) -> View:
    """An input that is dense in that order."""
    if (
        view.dtype == dtype
        and same(view.strides, _dense_strides(view.shape, order, dtype))
        and _is_aligned(view)
    ):
        return view
    _add_move(draft, copy := _temporary(draft, view.shape, order, dtype), view)
    return copy


def _add_gather(draft: Draft, chip: Chip, *views: View) -> None:
    picks = Picks.of(step := gather_step(*views))
    (dst, table, index, *more), item_bytes = picks.views, picks.item_bytes
    still = [n for n, stride in enumerate(table.strides) if same(stride, 0)]
    word_bytes = min(max(item_bytes, min(slab.ITEM_BYTES)), max(slab.ITEM_BYTES))
    fits = not more and typical(picks.places) * word_bytes <= slab.most_slab_bytes(chip, word_bytes)
    if not (fits and still and suits_slabs(picks, chip, _REPACKING_LAUNCHES)) or _takes_slabs(picks, chip):
        draft.steps.append(step)
        return
    # Make the indexed axis the table's contiguous one, and all that shares a slab one run of lanes.
    moving = _moving_axes([table])
    index = _repacked(
        draft, index, moving + still, index.dtype if index.dtype in VECTOR_INDEX_DTYPES else INT64
    )
    bits = _INT8 if item_bytes == 1 else UINT32 if item_bytes > word_bytes else dst.dtype
    word, (axis,) = _INT16 if item_bytes == 1 else bits, table.indirect
    for start_bytes in range(0, item_bytes, word_bytes):
        whole = View(table.buffer, *table.reach._replace(dtype=bits), table.offset_bytes + start_bytes)
        whole = _repacked(draft, whole, [*moving, len(table.shape)], word)
        indirect = (axis._replace(stride_bytes=word_bytes),)
        part = whole._replace(shape=table.shape, strides=whole.strides[:-1], indirect=indirect)
        place = dst._replace(dtype=bits).moved(start_bytes)
        is_dense = bits == word and same(place.strides, _dense_strides(dst.shape, moving + still, word))
        result = place if is_dense else _temporary(draft, dst.shape, moving + still, word)
        draft.steps.append(gather_step(*_restricted([result, part, index], moving + still)))
        if not is_dense:
            _add_move(draft, place, result)


def _takes_slabs(picks: Picks, chip: Chip) -> bool:
    with suppress(Ineligible):
        return bool(slab.tile_axes(picks, chip))
    return False


def stage_scatter(work: Scatter, draft: Draft, chip: Chip) -> None:
    """Values are repacked if that makes rows of them, and indices if the vector unit can then sift them."""
    picks, views = Picks.of(work), list(work.views)
    contiguous = [n for n, stride in enumerate(views[DST].strides) if same(stride, picks.item_bytes)]
    if contiguous and not picks.is_run(picks.axes[contiguous[0]]):
        order = [n for n in _moving_axes([views[SRC]]) if n != contiguous[0]] + contiguous[:1]
        views[SRC] = _repacked(draft, views[SRC], order, views[SRC].dtype)
    is_sifted = False
    with suppress(Ineligible):
        rows.require_siftable(picks, chip)
        is_sifted = typical(trips(rows.picking_axes(picks))) > _PICKS_WORTH_A_LAUNCH
    picking = [n for n, stride in enumerate(views[DST].strides) if same(stride, 0)]
    for operand, view in enumerate(picks.indices, FIRST_INDEX):
        if is_sifted and not rows.is_dense_index(picks, operand):
            dtype = view.dtype if view.dtype in VECTOR_INDEX_DTYPES else INT64
            views[operand] = _repacked(draft, view, picking, dtype)
        elif not _is_aligned(view):
            views[operand] = _repacked(draft, view, _moving_axes([view]), view.dtype)
    draft.steps.append(replace(Scatter.between(views, work.combiner), reason=work.reason))
