"""A product and its neighbouring steps as one piece of work. What cannot be merged raises `Ineligible`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tilewright.ir.bodies import BodyWriter, as_map_reduce, rewritten
from tilewright.ir.chain import Chain
from tilewright.ir.choice import Ineligible
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOATS, INT32, DType
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.products import OUT, Map
from tilewright.ir.sizes import same
from tilewright.ir.view import View
from tilewright.passes.joining import joined

P = TypeVar("P", bound=Matmul | Chain)


class _MapWriter(BodyWriter):
    def input(self, dtype: DType) -> int:
        return self.add(Op.INPUT, dtype, level=Level.ELEMENT)

    def plus_bias(self, work: Matmul, bias: View | None) -> int:
        """What a product would have stored, from its sums."""
        if bias is None:
            return self.input(work.out.dtype)
        sums, addend = self.input(work.sums_dtype), self.access(Op.LOAD, bias)
        return self.cast(self.apply(Op.ADD, sums, self.cast(addend, work.sums_dtype)), work.out.dtype)

    def adopt(
        self, work: MapReduce, roots: Sequence[int], views: Sequence[View], link: int, given: int
    ) -> list[int]:
        """`views` stand for the work's own, and the value `given` for its load of view `link`."""

        def read(access: Instruction, _: Sequence[int]) -> int:
            if access.op is Op.GATHER:
                raise Ineligible("the formula gathers")
            return given if access.slot == link else self.access(access.op, views[access.slot])

        return self.take(work, roots, read)

    def finish(self, first: int, *others: int) -> Map:
        results = self.along_row(first), *others
        return Map(tuple(self.body), results, tuple(self.constants))

    def attach(self, work: P, operand: int, result: int | None) -> P:
        maps = work.maps if result is None else (*work.maps, (operand, self.finish(result)))
        return replace(work, views=tuple(self.views), scalars=tuple(self.scalars), maps=maps)


def reduces(work: MapReduce) -> bool:
    return any(x.op in REDUCTIONS for x in work.body)


def with_epilogue(work: P, after: MapReduce, link: int) -> P:
    """`after` has the product's result as its view `link`."""
    if reduces(after) or len(after.stores) > 1:
        raise Ineligible(f"the step that reads its result {'reduces' if reduces(after) else 'has several'}")
    if after.views[link].indirect:
        raise Ineligible("the formula gathers")
    if work.map_on(OUT):
        raise Ineligible("it has one already")
    work, views = joined(work, OUT, after.views, link, may_split="mn")
    writer = _MapWriter([views[0], *work.views[1:]], work.scalars)
    (result,) = writer.adopt(after, after.stores, views, link, writer.input(work.out.dtype))
    return writer.attach(work, OUT, result)


def with_prologue(work: P, operand: int, before: MapReduce | Copy, store: int) -> P:
    """`before` writes the factor `operand` as its view `store`."""
    if isinstance(before, Copy):
        if all(before.src.strides):
            raise Ineligible("the copy that makes a factor repeats nothing")
        before = as_map_reduce(*(view._replace(dtype=work.views[operand].dtype) for view in before.views))
    before = rewritten(before, [store])
    if reduces(before):
        raise Ineligible("the step that makes a factor reduces")
    work, restated = joined(work, operand, before.views, 0)
    loads = [x.slot for x in before.body if x.op is Op.LOAD]
    if not loads:
        raise Ineligible("a factor is made from no array")
    source = max(loads, key=lambda slot: sum(stride != 0 for stride in restated[slot].strides))
    writer = _MapWriter([*work.views[:operand], restated[source], *work.views[operand + 1 :]], work.scalars)
    (result,) = writer.adopt(before, before.stores, restated, source, writer.input(restated[source].dtype))
    return writer.attach(work, operand, None if _only_widens(writer.body, work.sums_dtype) else result)


def _only_widens(body: Sequence[Instruction], sums: DType) -> bool:
    """Whether a prologue does no more than a product does with any factor."""
    dtypes = [FLOAT32 if x.dtype == BFLOAT16 else x.dtype for x in body]
    is_exact = all(
        body[i].dtype != BFLOAT16 and np.can_cast(dtypes[i - 1], dtypes[i]) for i in range(1, len(body))
    )
    is_plain = all(x.op is Op.CAST for x in body[1:]) and dtypes[0] != BOOL
    return is_plain and is_exact and np.can_cast(dtypes[0], sums)


def chained(first: Matmul, middle: MapReduce, link: int, store: int, second: Matmul) -> Chain:
    """`middle` has the first product's result as its view `link`, and writes a factor of the second."""
    if any(x.maps or x.sums_dtype == INT32 or not x.k for x in (first, second)):
        raise Ineligible("a product is empty, or of integers")
    if not middle.views[0].shape:
        raise Ineligible("the matrix between the products has one element")
    if any(middle.body[x].level is Level.ELEMENT for i, x in enumerate(middle.stores) if i != store):
        raise Ineligible("the step between the two products stores other matrices too")
    if second.a.buffer != middle.views[store].buffer:
        second = second.transposed()
    with suppress(Ineligible):
        return _chained(first, middle, link, store, second)
    return _chained(first.transposed(), middle, link, store, second)


def _chained(first: Matmul, middle: MapReduce, link: int, store: int, second: Matmul) -> Chain:
    # Views that stand for no array say where the middle's swept axis and the second product's k end up.
    def marker(like: View) -> View:
        return like._replace(strides=(*[0] * (len(like.shape) - 1), 1))

    def is_along_n(marked: View, extent: int) -> bool:
        return same((marked.strides, marked.shape[-1]), (marker(marked).strides, extent))

    count = len(first.views)
    first, views = joined(first, OUT, [*middle.views, marker(middle.views[0])], link, may_split="m")
    # The middle's views ride along as a bias would, while the second product splits the batch further.
    carried = _Carrier((*first.views, *views))
    a, out_like = second.a, [second.out, *second.views[3:]]
    seconds = [
        *(a, marker(a)),
        second.b._replace(shape=a.shape, strides=(*second.b.batch_strides, 0, second.b.row_stride)),
        *(x._replace(shape=a.shape, strides=(*x.strides[:-1], 0)) for x in out_like),
    ]
    carried, (_, summed, values, *outs) = joined(carried, count + store, seconds, 0, may_split="m")
    (_, queries, keys, *bias), (*views, swept) = carried.views[:count], carried.views[count:]
    is_row_wise = not reduces(middle) or is_along_n(swept, middle.row_elems)
    has_every_row = all(stride or extent == 1 for extent, stride in zip(a.shape, a.strides, strict=True))
    if not (is_row_wise and is_along_n(summed, second.k) and has_every_row) or values.row_stride:
        raise Ineligible("the second product does not sum along the rows that are reduced")
    values = values._replace(
        shape=(*values.shape[:-2], second.k, second.n),
        strides=(*values.batch_strides, values.column_stride, second.b.column_stride),
    )
    out, *last_bias = (
        x._replace(shape=(*x.shape[:-1], second.n), strides=(*x.strides[:-1], own.column_stride))
        for x, own in zip(outs, out_like, strict=True)
    )
    rows = [i for i in range(len(middle.stores)) if i != store]
    if any(views[i].column_stride for i in rows) or views[store].dtype not in FLOATS:
        raise Ineligible("the step between the two products stores other matrices too")
    writer = _MapWriter([out, *(views[i] for i in rows), queries, keys, values], swept_rank=1)
    scores = writer.plus_bias(first, bias[0] if bias else None)
    results = writer.adopt(middle, [middle.stores[i] for i in (store, *rows)], views, link, scores)
    chain = Chain(tuple(writer.views), writer.finish(*results), scalars=tuple(writer.scalars))
    if not last_bias:
        return chain
    writer = _MapWriter(chain.views, chain.scalars)
    return writer.attach(chain, OUT, writer.plus_bias(second, last_bias[0]))


class _Carrier(Matmul):
    """A product with any number of views like its result."""

    def own_axes(self) -> dict[int, str]:
        return dict.fromkeys(range(len(self.views)), "mn") | super().own_axes()
