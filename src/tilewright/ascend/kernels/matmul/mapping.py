"""Which maps a product's kernel takes, and the maps that stand in for what the cube lacks."""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.matmul.product import Product, orientations
from tilewright.ascend.kernels.matmul.tiling import FIELDS
from tilewright.ascend.kernels.matmul.vectors import maps_of
from tilewright.ascend.kernels.mixed.maps import check_chip, check_map, without_idle_views
from tilewright.ascend.language.isa.fractals import SUMS_DTYPES, is_factor_dtype
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import Instruction, Level
from tilewright.ir.matmul import BIAS, A, B, Matmul
from tilewright.ir.ops import Op
from tilewright.ir.products import OUT, Map
from tilewright.ir.sizes import at_most, same
from tilewright.ir.view import View

TEMPLATE = "mixed"
PART_DEPTH = 8192
"""L0C adds along k term by term, on one core. From twice this depth on, k is cut into parts of it."""
FIXPIPE_DTYPES = (FLOAT32, FLOAT16, BFLOAT16, INT32)
_HALVES = (FLOAT16, BFLOAT16)
_MOST_USES = 256
"""A tile spans so many rows or columns. A factor that meets more would be made again for each tile."""
_SMALL_RESULT = 64 * 64
_MOST_OPERANDS = 6


def cube_dtype(work: Matmul, chip: Chip) -> DType | None:
    """The narrowest in which the cube multiplies both factors exactly. It has no integers but int8."""
    dtypes = {work.inner_dtype(A), work.inner_dtype(B)}
    first, *others = sorted(dtypes, key=lambda dtype: -dtype.itemsize)
    if not others and is_factor_dtype(first, chip) and SUMS_DTYPES[first.name] == work.sums_dtype:
        return first
    if work.sums_dtype == INT32:
        return None
    if all(dtype.itemsize == 1 for dtype in others):
        return BFLOAT16 if first.itemsize == 1 else first if first in _HALVES else FLOAT32
    return FLOAT32


def with_map(work: Matmul, operand: int, formula: Map | None) -> Matmul:
    maps = {**dict(work.maps), operand: formula}
    return replace(work, maps=tuple((key, each) for key, each in maps.items() if each))


def converting(formula: Map | DType, dtype: DType) -> Map:
    """A map, or a plain operand of some dtype, with a cast at the end."""
    if not isinstance(formula, Map):
        formula = Map((Instruction(Op.INPUT, formula, Level.ELEMENT),), (0,))
    cast = Instruction(Op.CAST, dtype, Level.ELEMENT, formula.results)
    return Map((*formula.body, cast), (len(formula.body),), formula.constants)


def simplified(work: Matmul, options: Options) -> Matmul:
    """Fixpipe rounds by itself. And what is made of 16-bit and narrower arrays may be a 16-bit factor."""
    if work.out.dtype in _HALVES and work.map_on(OUT) == converting(FLOAT32, work.out.dtype):
        work = with_map(work, OUT, None)
    for operand, other in ((A, B), (B, A)):
        formula, dtype = work.map_on(operand), work.inner_dtype(other)
        if formula and formula.result_dtype == FLOAT32 and options.precision != "exact":
            sources = (work.views[slot].dtype for slot in (operand, *formula.slots))
            if (
                dtype in _HALVES
                and dtype == work.out.dtype
                and all(x == dtype or x.itemsize == 1 for x in sources)
            ):
                work = with_map(work, operand, converting(formula, dtype))
    return work


def with_bias_in_epilogue(work: Matmul) -> Matmul:
    sums, stored = work.sums_dtype, work.inner_dtype(OUT)
    steps = [
        (Op.INPUT, sums, ()),
        (Op.LOAD, work.views[BIAS].dtype, ()),
        (Op.CAST, sums, (1,)),
        (Op.ADD, sums, (0, 2)),
        (Op.CAST, stored, (3,)),
    ]
    body = [Instruction(op, dtype, Level.ELEMENT, args, BIAS * (op is Op.LOAD)) for op, dtype, args in steps]
    rest, shift = work.map_on(OUT) or converting(stored, stored), len(body)
    for x in rest.body:
        args = (shift - 1,) if x.op is Op.INPUT else tuple(shift + arg for arg in x.args)
        body.append(x._replace(op=Op.CAST if x.op is Op.INPUT else x.op, args=args))
    return with_map(work, OUT, Map(tuple(body), (shift + rest.results[0],), rest.constants))


def check_maps(work: Matmul, chip: Chip, options: Options) -> None:
    """An epilogue that Fixpipe might compute, and a prologue that narrows its factor, are taken on trust.

    Staging may yet run them as steps of their own.
    """
    if work.packing:
        raise Ineligible("the cube takes no packed weights")
    simple = simplified(work, options)
    for operand, formula in simple.maps:
        if operand == OUT and formula.input_dtype == INT32 and formula.result_dtype in _HALVES:
            check_chip(chip, options, TEMPLATE, FIELDS)
        elif formula == work.map_on(operand):
            check_own_map(simple, operand, chip, options)


def check_own_map(work: Matmul, operand: int, chip: Chip, options: Options) -> None:
    check_chip(chip, options, TEMPLATE, FIELDS)
    formula, rows = work.map_on(operand), work.folded()
    assert formula is not None
    check_map(formula, chip)
    if same(work.k, 0) or len(work.views) > BIAS + _MOST_OPERANDS:
        raise Ineligible(f"k is 0, or the formulas read over {_MOST_OPERANDS} arrays")
    if at_most(rows.m * rows.n, _SMALL_RESULT) and at_most(2 * chip.cube_cores, rows.batch_count):
        raise Ineligible("such small matrices are faster in groups, which a mixed kernel does not form")
    has_prologue = work.map_on(A) or work.map_on(B)
    if (
        at_most(2 * PART_DEPTH, work.k)
        and work.sums_dtype != INT32
        and not (has_prologue and work.out.dtype in _HALVES)
    ):
        raise Ineligible(f"k is summed in parts of {PART_DEPTH}")
    if operand != OUT:
        if formula.result_dtype.itemsize == 1 or formula.result_dtype != cube_dtype(work, chip):
            raise Ineligible(f"the cube would not take the {formula.result_dtype} that it makes as it is")
        views = [work.views[slot] for slot in (operand, *formula.slots)]
        shared = (n for axis, n in enumerate(work.batch) if all(same(x.strides[axis], 0) for x in views))
        if not at_most(math.prod(shared) * (work.n if operand == A else work.m), _MOST_USES):
            raise Ineligible("the factor would be made again for each tile of the result")
    elif formula.input_dtype not in FIXPIPE_DTYPES:
        raise Ineligible(f"the cube cannot round to {formula.input_dtype}")
    mapped_product(_alone(work, operand), chip)


def _alone(work: Matmul, operand: int) -> Matmul:
    """With only this operand's map, and the other operands as staging could leave them."""
    formula = work.map_on(operand)
    assert formula is not None
    views = list(work.views)
    for slot, view in enumerate(views[: BIAS + (work.bias is not None)]):
        if slot != operand:
            dense = Layout.dense(view.shape[-1 if slot == BIAS else 0 :], view.dtype)
            views[slot] = View(view.buffer, *dense).broadcast_to(view.shape)
    return without_idle_views(
        replace(work, views=tuple(views), maps=((operand, formula),)), BIAS + (work.bias is not None)
    )


def mapped_product(work: Matmul, chip: Chip) -> Product:
    refusal = Ineligible("an operand has no contiguous rows")
    for way in orientations(work):
        if product := Product.of(folded := way.folded()):
            try:
                maps, mapped = maps_of(
                    folded, {OUT: False, A: product.a.transposed, B: not product.b.transposed}, chip
                )
            except Ineligible as reason:
                refusal = reason
            else:
                return replace(product, maps=maps, mapped=mapped)
    raise refusal
