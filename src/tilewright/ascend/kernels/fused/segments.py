"""`argmax` of rows too long for UB, in two kernels: of each segment of a row, and then of their winners.

One kernel would stream a row from GM once for each digit of its elements, and once more for the position.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.extremes import Hit, find_hit
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.bodies import BodyWriter, rewritten
from tilewright.ir.dtypes import UINT16
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.program import Draft
from tilewright.ir.sizes import dims_of, same, typical
from tilewright.ir.view import View

_REASON = "the rows are too long for UB, so their segments were searched first"
_SEGMENT_SHARE = 16
"""A segment takes one part in so many of UB, which leaves room for its digits and a second slot."""
_FEWEST_SEGMENTS = 4
_SHORTEST, _LONGEST = 16, 1 << 14


def in_segments(work: MapReduce, draft: Draft, chip: Chip) -> list[MapReduce]:
    """The steps that do the work. Any temporaries are added to the draft."""
    if not (search := _search_in(work)) or not (step := _segment_step(work, chip)):
        return [work]
    (hit, first), (count, overlap) = search, divmod(work.row_elems, step)
    shape, counter = (count, *(axis.extent for axis in work.kept)), work.views[work.body[hit.position].slot]
    extremes, positions = (
        draft.add_buffer(Layout.dense(shape, dtype)) for dtype in (work.body[hit.extreme].dtype, UINT16)
    )
    segment = (*shape, step + overlap)

    def read_segment(x: Instruction, _: Sequence[int]) -> int:
        view = work.views[x.slot]
        stride = 0 if x == work.body[hit.position] else view.strides[-1] * step
        return w.access(x.op, view._replace(shape=segment, strides=(stride, *view.strides)))

    w = BodyWriter((x._replace(shape=segment, strides=(*x.strides, 0)) for x in (extremes, positions)), (), 1)
    extreme, position = w.take(work, [hit.extreme, first], read_segment)
    stores = extreme, w.cast(position, UINT16)
    searching = MapReduce(
        tuple(w.views), 1, tuple(w.body), stores, tuple(w.constants), scalars=tuple(w.scalars)
    )

    # The same formula picks among the winners, which take the places of the row and of its positions.
    body, views = list(work.body), [*work.views, *map(_segments_last, (extremes, positions))]
    for slot, value in enumerate((hit.x, hit.position), len(work.views)):
        body[value] = Instruction(Op.LOAD, body[value].dtype, Level.ELEMENT, slot=slot)
    views = [view._replace(shape=views[-1].shape) for view in views]

    def read_winner(w: BodyWriter, op: Op, view: View) -> int:
        if view.buffer != positions.buffer:
            return w.access(op, view)
        number = w.access(Op.IOTA, counter._replace(shape=view.shape))
        start = w.apply(Op.MULTIPLY, number, w.constant(step, counter.dtype))
        return w.apply(Op.ADD, start, w.cast(w.access(op, view), counter.dtype))

    picking = replace(work, body=tuple(body), views=tuple(views), reason=_REASON)
    return [searching, rewritten(picking, range(len(work.stores)), read_winner)]


def _segments_last(view: View) -> View:
    return view._replace(shape=(*view.shape[1:], view.shape[0]), strides=(*view.strides[1:], view.strides[0]))


def _search_in(work: MapReduce) -> tuple[Hit, int] | None:
    """The formula and its result, if nothing else needs the elements of a row."""
    body = work.body
    reductions = [value for value, x in enumerate(body) if x.op in REDUCTIONS]
    if len(reductions) != 2 or any(body[value].level is Level.ELEMENT for value in work.stores):
        return None
    first = reductions[-1]
    hit = find_hit(body, body[first].args[0]) if body[first].op is Op.MIN else None
    if hit is None or (body[hit.position].op, body[hit.otherwise].op) != (Op.IOTA, Op.CONSTANT):
        return None
    counter, strides = work.views[body[hit.position].slot], [0] * len(work.kept)
    counts_row = same((counter.offset_bytes, *counter.strides), (0, *strides, counter.dtype.itemsize))
    is_own = not any(hit.position in x.args for value, x in enumerate(body) if value != body[first].args[0])
    has_length = same(work.constants[body[hit.otherwise].slot], work.row_elems)
    return (hit, first) if counts_row and is_own and has_length else None


def _segment_step(work: MapReduce, chip: Chip) -> int:
    """From one segment to the next, or 0 if a second launch would not pay. Segments overlap by what is left.

    A single row is better shared by the cores of one launch.
    """
    loads = [work.views[x.slot] for x in work.body if x.op is Op.LOAD and x.level is Level.ELEMENT]
    if not work.kept or not loads or dims_of(work.row_elems):
        return 0
    length, item_bytes = work.row_elems, sum(view.dtype.itemsize for view in loads)
    lanes = 1 if same(loads[0].strides[-1], loads[0].dtype.itemsize) else LANES
    most = min(max(chip.ub_bytes // _SEGMENT_SHARE // item_bytes // lanes, _SHORTEST), _LONGEST)
    is_small = typical(work.rows) * length * item_bytes < chip.vector_cores * chip.ub_bytes
    if is_small or length <= _FEWEST_SEGMENTS * most:
        return 0
    return min(range(most, most // 2, -1), key=lambda step: length % step)
