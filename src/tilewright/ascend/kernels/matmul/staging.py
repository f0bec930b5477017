"""Vector kernels before and after a product, for what the cube cannot take as it is."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.matmul.product import as_product, fits_bias_table, is_one_row, is_readable
from tilewright.ascend.language.isa.dma import max_gm_gap_bytes
from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.ops import Op
from tilewright.ir.program import Draft
from tilewright.ir.view import View, along

_PART_DEPTH = 8192
"""L0C adds along k term by term, on one core. From twice this depth on, k is cut into parts of it."""


def stage_product(work: Matmul, draft: Draft, chip: Chip) -> None:
    """Add the product to the draft, as steps that the cube can take and others around them."""
    _Stager(draft).add_product(work, chip)


class _Stager:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft

    def add_product(self, work: Matmul, chip: Chip) -> None:
        if any(operand.dtype == FLOAT64 for operand in work.views):
            raise UnsupportedError(
                f"{chip} multiplies float16, bfloat16 and float32, and this is a {work} into "
                f'{work.out.dtype}. Convert the float64 arrays to float32, or use target="cpu".'
            )
        k, (out, a, b, *biases) = work.k, work.views
        if not k:
            self._add_sum(out, biases or [self._zeros_like(out)], "k is 0, so there is nothing to multiply")
            return
        dtype = a.dtype if a.dtype == b.dtype else FLOAT32
        factors = [self._factor("a", a, dtype), self._factor("b", b, dtype)]
        if k >= 2 * _PART_DEPTH:
            reason = f"k is summed in parts of {_PART_DEPTH}, for accuracy and so that more cores take part"
            self._add_sum(out, [self._partial_sums(out, factors[0], factors[1], chip), *biases], reason)
            return
        if work.bias is not None and not is_one_row(work, work.bias):
            sums = self._temporary(out.shape, FLOAT32)
            self._add_cube(sums, factors)
            self._add_sum(out, [sums, *biases], "the bias is not one row, which is all that the cube can add")
            return
        if work.bias is not None and not fits_bias_table(work, work.bias, chip):
            bias, dtypes = biases[0], chip.bias_dtypes
            reason = f"the bias table takes a dense row of {' or '.join(dtypes)}"
            biases = [self._packed(bias, bias.dtype if bias.dtype.name in dtypes else FLOAT32, 1, reason)]
        if as_product(Matmul.between(out, *factors, *biases)):
            self._add_cube(out, factors + biases)
        else:
            dense = self._temporary(out.shape, out.dtype)
            self._add_cube(dense, factors + biases)
            self._add_sum(out, [dense], "the cube writes only contiguous rows, in ascending order")

    def _factor(self, name: str, view: View, dtype: DType) -> View:
        if view.dtype != dtype:
            reason = f"the cube needs one dtype, so {name} is widened to {dtype}"
        elif not is_readable(view):
            reason = f"{name} has no contiguous rows or columns in ascending order"
        else:
            return view
        # The cube transposes for nothing, so the copy keeps the faster axis of the two.
        row_stride, column_stride = map(abs, view.strides[-2:])
        if 0 < row_stride < column_stride:
            return self._packed(view.turned, dtype, 2, reason).turned
        return self._packed(view, dtype, 2, reason)

    def _partial_sums(self, out: View, a: View, b: View, chip: Chip) -> View:
        """The products of the parts of k, along a new first axis."""
        whole, rest = divmod(a.shape[-1], _PART_DEPTH)
        sums = self._parts(whole + (rest > 0), out.shape, chip)
        for first, depth, parts in ((whole, rest, 1), (0, _PART_DEPTH, whole)):
            if depth:
                start, part_sums = first * _PART_DEPTH, sums._replace(shape=(parts, *out.shape))
                factors = [_cut(a, -1, start, depth, parts), _cut(b, -2, start, depth, parts)]
                self._add_cube(part_sums.moved(first * sums.strides[0]), factors)
        return sums

    def _parts(self, count: int, shape: Shape, chip: Chip) -> View:
        """Room for sums along a new first axis. Their rows alternate if one copy cannot step over a part."""
        if math.prod(shape) * FLOAT32.itemsize <= max_gm_gap_bytes(chip):
            return self._temporary((count, *shape), FLOAT32)
        sums = self._temporary((*shape[:-1], count, shape[-1]), FLOAT32)
        *rows, part, column = sums.strides
        return sums._replace(shape=(count, *shape), strides=(part, *rows, column))

    def _packed(self, view: View, dtype: DType, dense_axes: int, reason: str) -> View:
        """A dense copy. What is repeated along an axis before the last `dense_axes` is copied once."""
        shape, strides = view.shape, view.strides
        outer = len(shape) - dense_axes
        distinct = tuple(1 if axis < outer and not strides[axis] else n for axis, n in enumerate(shape))
        copy = self._temporary(distinct, dtype)
        self._add_sum(copy, [view._replace(shape=distinct)], reason)
        return copy.broadcast_to(shape)

    def _temporary(self, shape: Shape, dtype: DType) -> View:
        return self.draft.add_buffer(Layout.dense(shape, dtype))

    def _zeros_like(self, view: View) -> View:
        return self.draft.add_weight(np.zeros((), view.dtype)).broadcast_to(view.shape)

    def _add_cube(self, out: View, inputs: list[View]) -> None:
        self.draft.steps.append(Matmul.between(out, *inputs))

    def _add_sum(self, out: View, terms: list[View], reason: str) -> None:
        """A step that adds the terms in float32 and rounds once, or that copies the only one."""
        work: Copy | MapReduce
        if [(term.dtype, term.layout.ndim) for term in terms] == [(out.dtype, out.layout.ndim)]:
            work = Copy.between(out, terms[0])
        else:
            work = _sum(out, terms)
        self.draft.steps.append(replace(work, reason=reason))


def _cut(view: View, axis: int, start: int, extent: int, parts: int) -> View:
    """`parts` consecutive ranges of one axis, along a new first axis."""
    shape, stride = list(view.shape), view.strides[axis]
    shape[axis] = extent
    return view._replace(shape=(parts, *shape), strides=(extent * stride, *view.strides)).moved(
        start * stride
    )


def _sum(out: View, terms: list[View]) -> MapReduce:
    """The sum of one or two terms. The first may have one more axis than `out`, and is summed along it."""
    views, rank = [out, *terms], out.layout.ndim
    axes = shared_axes(out.shape, *(view.strides[-rank:] for view in views))
    axes = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    parts = terms[0].layout
    if reduces := parts.ndim > rank:
        strides = tuple(parts.strides[0] if view is terms[0] else 0 for view in views)
        axes += (Axis(parts.shape[0], strides),)
    swept = axes[-1:]
    body: list[Instruction] = []

    def add(op: Op, dtype: DType, level: Level, *args: int, slot: int = 0) -> int:
        body.append(Instruction(op, dtype, level, args, slot))
        return len(body) - 1

    def convert(value: int, dtype: DType) -> int:
        return value if body[value].dtype == dtype else add(Op.CAST, dtype, body[value].level, value)

    levels = [Level.ELEMENT if swept and swept[0].strides[slot] else Level.ROW for slot in range(len(views))]
    values = []
    for slot, term in enumerate(terms, 1):
        value = convert(add(Op.LOAD, term.dtype, levels[slot], slot=slot), FLOAT32)
        if levels[slot] is not levels[0]:
            value = add(Op.SUM if reduces else Op.BROADCAST, FLOAT32, levels[0], value)
        values.append(value)
    total = add(Op.ADD, FLOAT32, levels[0], *values) if len(values) > 1 else values[0]
    stored = convert(total, out.dtype)
    return MapReduce(along(axes, views), len(swept), tuple(body), (stored,))
