"""A scatter in order. Every core reads all the indices, and writes the places that it owns, one by one.

That takes any scatter, and is the only way for one that combines its values with what is there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.ir import expr
from tilewright.ascend.ir.expr import Expr, as_int
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.words import unravel
from tilewright.ascend.kernels.fused.integers import not_built
from tilewright.ascend.kernels.indexed.checking import read_pick, report
from tilewright.ascend.kernels.indexed.picks import DST, SRC, Layouts, Operands, Picks, Signature
from tilewright.ascend.kernels.indexed.rows import picking_axes, tile_bytes
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa import vector
from tilewright.ascend.language.isa.convert import cast
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.scalar import get_value, set_value
from tilewright.ascend.launch import Launch
from tilewright.ir.axes import trips
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT32, UINT8, UINT64, DType
from tilewright.ir.integers import ceil_div
from tilewright.ir.ops import Op
from tilewright.ir.sizes import minimum, same

_COMBINERS: dict[Op, tuple[Callable[..., None], Callable[[Expr, Expr], Expr]]] = {
    Op.ADD: (vector.add, lambda a, b: a + b),
    Op.MULTIPLY: (vector.mul, lambda a, b: a * b),
    Op.MAXIMUM: (vector.max_, expr.maximum),
    Op.MINIMUM: (vector.min_, expr.minimum),
}
"""In the vector unit, and in the scalar unit for the integers that the vector unit lacks."""
_ON_BOOLEANS = {Op.OR: Op.MAXIMUM, Op.AND: Op.MINIMUM}


class _Order(NamedTuple):
    chip: Chip
    signature: Signature
    picking_rank: int
    """How many loops, the first, may come to one place twice."""
    combiner: Op | None


def plan_ordered(picks: Picks, chip: Chip) -> AscendKernel:
    (loops, run), first = picks.rows, picking_axes(picks) or [picks.unit_axis]
    loops = first + [axis for axis in loops if not same(axis.strides[DST], 0)]
    dtype, combiner = _arithmetic(picks)
    layouts, row_bytes = Layouts(picks, loops, dtype), run * picks.item_bytes
    launch = Launch(
        _build(_Order(chip, layouts.signature, len(first), combiner)),
        minimum(chip.vector_cores, trips(loops) * ceil_div(row_bytes, tile_bytes(chip))),
        **layouts.tiling,
        row_words=row_bytes // picks.word_bytes,
    )
    note = "every core reads all indices, and writes its own places in their order"
    return layouts.kernel("scatter_ordered", launch, {"row_bytes": row_bytes}, note)


def _arithmetic(picks: Picks) -> tuple[DType | None, Op | None]:
    dtype, combiner = picks.views[DST].dtype, picks.combiner
    if combiner is None:
        return None, None
    if dtype == BOOL:
        dtype, combiner = UINT8, _ON_BOOLEANS.get(combiner, combiner)
    is_known = dtype.name in vector.NUMBERS or dtype == BFLOAT16 or (dtype.kind in "iu" and dtype != UINT64)
    if combiner not in _COMBINERS or not is_known:
        raise not_built(f"a scatter that takes the {combiner} of {dtype}")
    if picks.word_bytes != dtype.itemsize:
        raise not_built(f"a scatter that combines {dtype} at addresses that are no multiples of its size")
    return dtype, combiner


@functools.lru_cache(maxsize=256)
def _build(order: _Order) -> Program:
    with Builder("scatter_ordered", order.chip) as k:
        operands, row_words = Operands(k, order.signature), k.param("row_words")
        word = order.signature.dtypes[DST]
        chunk_words = tile_bytes(k.chip) // word.itemsize
        picking = operands.extents[: order.picking_rank]
        within = [*operands.extents[order.picking_rank :], expr.ceil_div(row_words, chunk_words)]
        count, parts = math.prod(picking, start=as_int(1)), k.let("parts", math.prod(within, start=as_int(1)))
        bad_count = k.var("bad_count")
        with k.loop("number", count) as number:
            k.assign(bad_count, bad_count + read_pick(k, operands, unravel(k, number, picking)).is_bad)
        is_bad = k.let("is_bad", bad_count > 0)
        report(k, operands, is_bad)
        # With one slot, each store waits for the one before it, and so does a load of what that wrote.
        row = k.buffer("row", word, chunk_words)
        with k.loop("number", expr.select(is_bad, 0, count)) as number:
            pick = read_pick(k, operands, outer := unravel(k, number, picking))
            mine = (k.block_index + k.block_count - pick.key * parts % k.block_count) % k.block_count
            with k.loop("part", mine, parts, k.block_count) as part:
                *inner, chunk = unravel(k, part, within)
                start = k.let("start", chunk * chunk_words)
                words = k.let("words", expr.minimum(chunk_words, row_words - start))
                dst = operands.at(DST, [*outer, *inner])[pick.offset + start]
                src = operands.at(SRC, [*outer, *inner])[start]
                data_copy_pad(row, src if order.combiner is None else dst, words * word.itemsize)
                if order.combiner is not None:
                    values = k.buffer("values", word, chunk_words)
                    data_copy_pad(values, src, words * word.itemsize)
                    _combine(k, order.combiner, row, values, words)
                data_copy_pad(dst, row, words * word.itemsize)
    return k.build()


def _combine(k: Builder, combiner: Op, row: Tensor, values: Tensor, count: Expr) -> None:
    on_vectors, on_scalars = _COMBINERS[combiner]
    if row.dtype.name in vector.NUMBERS:
        on_vectors(row, row, values, count)
    elif row.dtype == BFLOAT16:
        a, b = (k.buffer("wide", FLOAT32, row.storage.count) for _ in range(2))
        cast(a, row, count)
        cast(b, values, count)
        on_vectors(a, a, b, count)
        cast(row, a, count)
    else:
        with k.loop("element", count) as n:
            set_value(row[n], on_scalars(get_value(row[n], "old"), get_value(values[n], "new")))
