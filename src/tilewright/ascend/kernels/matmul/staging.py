"""Vector kernels before and after a product, for what the cube cannot take as it is."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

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
from tilewright.ir.matmul import Matmul, Matrices
from tilewright.ir.ops import Op
from tilewright.ir.program import Program, Step

_PART_DEPTH = 8192
"""L0C adds along k term by term, on one core. From twice this depth on, k is cut into parts of it."""


class _View(NamedTuple):
    """An operand with its batch axes, rows and columns, in one of the program's buffers."""

    buffer: int
    layout: Layout
    offset_bytes: int = 0

    @classmethod
    def of(cls, buffer: int, matrices: Matrices, shape: Shape) -> _View:
        dtype, batch_strides, row_stride, column_stride, offset_bytes = matrices
        return cls(buffer, Layout(shape, (*batch_strides, row_stride, column_stride), dtype), offset_bytes)

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def matrices(self) -> Matrices:
        strides = self.layout.strides
        return Matrices(self.dtype, strides[:-2], strides[-2], strides[-1], self.offset_bytes)

    def transposed(self) -> _View:
        shape, strides = ((*values[:-2], values[-1], values[-2]) for values in self.layout[:2])
        return self._replace(layout=Layout(shape, strides, self.dtype))

    def cut(self, axis: int, start: int, extent: int, parts: int) -> _View:
        """`parts` consecutive ranges of one axis, along a new first axis."""
        shape, strides = list(self.layout.shape), self.layout.strides
        shape[axis] = extent
        layout = Layout((parts, *shape), (extent * strides[axis], *strides), self.dtype)
        return _View(self.buffer, layout, self.offset_bytes + start * strides[axis])


def stage_products(program: Program, chip: Chip) -> tuple[Program, dict[int, str]]:
    """A program whose products the cube can all take, and the reason for each added step, by its position."""
    stager = _Stager(replace(program, buffers=[*program.buffers], steps=[], constants={**program.constants}))
    for step in program.steps:
        if isinstance(step.work, Matmul):
            stager.add_product(step.work, step.buffers, chip)
        else:
            stager.program.steps.append(step)
    return stager.program, stager.reasons


class _Stager:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.reasons: dict[int, str] = {}

    def add_product(self, work: Matmul, buffers: tuple[int, ...], chip: Chip) -> None:
        if any(operand.dtype == FLOAT64 for operand in work.operands):
            raise UnsupportedError(
                f"{chip} multiplies float16, bfloat16 and float32, and this is a {work} into "
                f'{work.out.dtype}. Convert the float64 arrays to float32, or use target="cpu".'
            )
        m, n, k = work.m, work.n, work.k
        shapes = [(*work.batch, *matrix) for matrix in ((m, n), (m, k), (k, n), (m, n))]
        out, a, b, *biases = map(_View.of, buffers, work.operands, shapes)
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
            sums = self._temporary(out.layout.shape, FLOAT32)
            self._add_cube(sums, factors)
            self._add_sum(out, [sums, *biases], "the bias is not one row, which is all that the cube can add")
            return
        if work.bias is not None and not fits_bias_table(work, work.bias, chip):
            bias, dtypes = biases[0], chip.bias_dtypes
            reason = f"the bias table takes a dense row of {' or '.join(dtypes)}"
            biases = [self._packed(bias, bias.dtype if bias.dtype.name in dtypes else FLOAT32, 1, reason)]
        if as_product(_product(out, factors + biases)):
            self._add_cube(out, factors + biases)
        else:
            dense = self._temporary(out.layout.shape, out.dtype)
            self._add_cube(dense, factors + biases)
            self._add_sum(out, [dense], "the cube writes only contiguous rows, in ascending order")

    def _factor(self, name: str, view: _View, dtype: DType) -> _View:
        if view.dtype != dtype:
            reason = f"the cube needs one dtype, so {name} is widened to {dtype}"
        elif not is_readable(view.matrices, *view.layout.shape[-2:]):
            reason = f"{name} has no contiguous rows or columns in ascending order"
        else:
            return view
        # The cube transposes for nothing, so the copy keeps the faster axis of the two.
        row_stride, column_stride = map(abs, view.layout.strides[-2:])
        if 0 < row_stride < column_stride:
            return self._packed(view.transposed(), dtype, 2, reason).transposed()
        return self._packed(view, dtype, 2, reason)

    def _partial_sums(self, out: _View, a: _View, b: _View, chip: Chip) -> _View:
        """The products of the parts of k, along a new first axis."""
        whole, rest = divmod(a.layout.shape[-1], _PART_DEPTH)
        sums = self._parts(whole + (rest > 0), out.layout.shape, chip)
        for first, depth, parts in ((whole, rest, 1), (0, _PART_DEPTH, whole)):
            if depth:
                start, layout = first * _PART_DEPTH, sums.layout._replace(shape=(parts, *out.layout.shape))
                factors = [a.cut(-1, start, depth, parts), b.cut(-2, start, depth, parts)]
                self._add_cube(_View(sums.buffer, layout, first * layout.strides[0]), factors)
        return sums

    def _parts(self, count: int, shape: Shape, chip: Chip) -> _View:
        """Room for sums along a new first axis. Their rows alternate if one copy cannot step over a part."""
        if math.prod(shape) * FLOAT32.itemsize <= max_gm_gap_bytes(chip):
            return self._temporary((count, *shape), FLOAT32)
        sums = self._temporary((*shape[:-1], count, shape[-1]), FLOAT32)
        *rows, part, column = sums.layout.strides
        return sums._replace(layout=Layout((count, *shape), (part, *rows, column), FLOAT32))

    def _packed(self, view: _View, dtype: DType, dense_axes: int, reason: str) -> _View:
        """A dense copy. What is repeated along an axis before the last `dense_axes` is copied once."""
        shape, strides, _ = view.layout
        outer = len(shape) - dense_axes
        distinct = tuple(1 if axis < outer and not strides[axis] else n for axis, n in enumerate(shape))
        copy = self._temporary(distinct, dtype)
        self._add_sum(copy, [view._replace(layout=view.layout._replace(shape=distinct))], reason)
        return copy._replace(layout=copy.layout.broadcast_to(shape))

    def _temporary(self, shape: Shape, dtype: DType) -> _View:
        layout = Layout.dense(shape, dtype)
        return _View(self.program.add_buffer(layout), layout)

    def _zeros_like(self, view: _View) -> _View:
        zero = self._temporary((), view.dtype)
        self.program.constants[zero.buffer] = np.zeros((), view.dtype)
        return zero._replace(layout=zero.layout.broadcast_to(view.layout.shape))

    def _add_cube(self, out: _View, inputs: list[_View]) -> None:
        self.program.steps.append(Step(_product(out, inputs), (out.buffer,), tuple(x.buffer for x in inputs)))

    def _add_sum(self, out: _View, terms: list[_View], reason: str) -> None:
        """A step that adds the terms in float32 and rounds once, or that copies the only one."""
        work: Copy | MapReduce
        if [(term.dtype, term.layout.ndim) for term in terms] == [(out.dtype, out.layout.ndim)]:
            work = Copy.between(out.layout, terms[0].layout, out.offset_bytes, terms[0].offset_bytes)
        else:
            work = _sum(out, terms)
        self.reasons[len(self.program.steps)] = reason
        self.program.steps.append(Step(work, (out.buffer,), tuple(term.buffer for term in terms)))


def _product(out: _View, inputs: list[_View]) -> Matmul:
    a, b, *bias = (view.layout for view in inputs)
    offsets_bytes = tuple(view.offset_bytes for view in (out, *inputs))
    return Matmul.between(out.layout, a, b, bias[0] if bias else None, offsets_bytes)


def _sum(out: _View, terms: list[_View]) -> MapReduce:
    """The sum of one or two terms. The first may have one more axis than `out`, and is summed along it."""
    views, rank = [out, *terms], out.layout.ndim
    axes = shared_axes(out.layout.shape, *(view.layout.strides[-rank:] for view in views))
    axes = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[0])))
    parts = terms[0].layout
    if reduces := parts.ndim > rank:
        strides = tuple(parts.strides[0] if view is terms[0] else 0 for view in views)
        axes += (Axis(parts.shape[0], strides),)
    kept, swept = axes[:-1], axes[-1:]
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
    return MapReduce(kept, swept, tuple(view.offset_bytes for view in views), tuple(body), (stored,))
