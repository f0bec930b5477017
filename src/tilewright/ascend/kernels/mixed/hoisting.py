"""Formulas, or parts of them, that a mixed kernel does not take, as steps of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.ascend.kernels.mixed.maps import pruned, without_idle_views
from tilewright.ir.axes import merge_axes, shared_axes
from tilewright.ir.bodies import BodyWriter
from tilewright.ir.chain import Chain
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import Instruction, Level, MapReduce, ancestry
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op
from tilewright.ir.products import Map, Products
from tilewright.ir.sizes import same
from tilewright.ir.view import View, along


def as_step(work: Products, formula: Map, value: int, out: View, source: View | None = None) -> MapReduce:
    """A step that stores one elementwise value of a formula, whose input is `source`."""
    body = tuple(x._replace(op=Op.LOAD, slot=-1) if x.op is Op.INPUT else x for x in formula.body)
    slots = [body[x].slot for x in ancestry(body, [value], lambda _: False) if body[x].op in ACCESSES]
    views = [out, *(source if source and slot < 0 else work.views[slot] for slot in slots)]
    axes = shared_axes(out.shape, *(view.strides for view in views))
    axes = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    out, *others = along(axes, views)
    w, by_slot = BodyWriter([out], (), rank := min(1, len(axes))), dict(zip(slots, others, strict=True))
    plain = MapReduce((), 0, body, (value,), formula.constants, scalars=work.scalars)
    (result,) = w.take(plain, [value], lambda x, _: w.access(x.op, by_slot[x.slot]))
    stores = (w.along_row(result) if axes else result,)
    return MapReduce(
        tuple(w.views), rank, tuple(w.body), stores, tuple(w.constants), scalars=tuple(w.scalars)
    )


def without_wide_loads(work: Chain, allocate: Callable[[Layout], View]) -> tuple[Chain, list[MapReduce]]:
    """A mask that is made of int64 positions, say, is stored by a step before, once for all that share it."""
    middle, views, steps = work.middle, list(work.views), []
    body = list(middle.body)
    for value in _narrowed(body):
        _, dtype, level, _, _ = body[value]
        sources = (middle.body[x] for x in ancestry(middle.body, [value], lambda _: False))
        reads = [views[x.slot] for x in sources if x.op in ACCESSES]
        shape = (*work.batch, work.m, work.n)
        distinct = [1 if all(same(x.strides[axis], 0) for x in reads) else n for axis, n in enumerate(shape)]
        stored = allocate(Layout.dense(tuple(distinct), dtype))
        step = as_step(work, middle, value, stored)
        steps.append(replace(step, reason="a mixed kernel moves no 64-bit elements"))
        body[value] = Instruction(Op.LOAD, dtype, max(level, Level.ROW), slot=len(views))
        views.append(stored.broadcast_to(shape))
    if not steps:
        return work, []
    work = replace(work, views=tuple(views), middle=pruned(replace(middle, body=tuple(body))))
    return without_idle_views(work, work.factors.stop), steps


def _narrowed(body: Sequence[Instruction]) -> list[int]:
    """The last values that come of 64-bit loads and not yet of the scores, if they are narrower."""
    late: set[int] = set()
    wide: set[int] = set()
    for value, x in enumerate(body):
        if x.op is Op.INPUT or x.op in REDUCTIONS or late.intersection(x.args):
            late.add(value)
        elif wide.intersection(x.args) or (x.op is Op.LOAD and x.dtype.itemsize > FLOAT32.itemsize):
            wide.add(value)
    last = {arg for value in late for arg in body[value].args} & wide
    return sorted(value for value in last if body[value].dtype.itemsize <= FLOAT32.itemsize)
