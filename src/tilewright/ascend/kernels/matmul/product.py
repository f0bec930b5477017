"""A product as the cube kernel sees it: operands in elements, each made of contiguous rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.kernel import Window
from tilewright.ascend.language.isa.cube_dma import MAX_OUT_PITCH
from tilewright.ir.dtypes import DType
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.matmul import Matmul, Matrices

OUT, A, B, BIAS = range(4)
"""The positions of a product's operands."""


class Operand(NamedTuple):
    """Matrices of `extent` x k (a, and b transposed), of m x n (out) or of n x 1 (bias).

    They are stored as rows that are `pitch` apart or, if `transposed`, as such columns.
    """

    dtype: DType
    extent: int
    pitch: int
    transposed: bool
    batch_strides: tuple[int, ...]
    offset: int
    """Of the first element, within a GM tensor of `size` elements that `window` places."""
    size: int
    window: Window


@dataclass(frozen=True)
class Product:
    """At least one batch axis. The bias, if there is one, is one row for all batches."""

    batch: Shape
    k: int
    out: Operand
    a: Operand
    b: Operand
    bias: Operand | None

    @classmethod
    def of(cls, work: Matmul, *, swapped: bool = False) -> Product | None:
        """None if the strides are not the cube's. `swapped` says that the step has a and b the other way."""
        batch, m, n, k = work.batch, work.m, work.n, work.k
        out = _operand(work.out, OUT, batch, m, n, may_transpose=False)
        a = _operand(work.a, B if swapped else A, batch, m, k)
        b = _operand(_turn(work.b), A if swapped else B, batch, n, k)
        bias = None if work.bias is None else _operand(_turn(work.bias), BIAS, batch, n, 1)
        if out is None or a is None or b is None or out.pitch > MAX_OUT_PITCH:
            return None
        return None if work.bias and not bias else cls(batch or (1,), k, out, a, b, bias)

    @property
    def m(self) -> int:
        return self.a.extent

    @property
    def n(self) -> int:
        return self.b.extent

    @property
    def itemsize(self) -> int:
        return self.a.dtype.itemsize

    @property
    def factors(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    @property
    def windows(self) -> tuple[Window, ...]:
        """Where the kernel's GM tensors come from."""
        return tuple(operand.window for operand in (self.out, self.a, self.b, self.bias) if operand)

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)


def is_readable(matrices: Matrices, rows: int, columns: int) -> bool:
    """Whether ND-to-NZ can load them, by rows or by columns."""
    return _pitch(matrices, rows, columns) is not None or _pitch(_turn(matrices), columns, rows) is not None


def is_one_row(work: Matmul, bias: Matrices) -> bool:
    return not any(bias.batch_strides) and (work.m == 1 or bias.row_stride == 0)


def fits_bias_table(work: Matmul, bias: Matrices, chip: Chip) -> bool:
    is_dense = _pitch(bias, 1, work.n) is not None
    return is_one_row(work, bias) and is_dense and bias.dtype.name in chip.bias_dtypes


def as_product(work: Matmul) -> Product | None:
    """The work as the kernel can take it, if it can: directly, or as (a @ b).T = b.T @ a.T."""
    ways = (Product.of(way, swapped=swapped) for way, swapped in _orientations(work))
    return next(filter(None, ways), None)


def folded_products(work: Matmul) -> list[Product]:
    """The same work with batch axes joined to the rows of one factor, where they share the other."""
    folds = [(fold, swapped) for way, swapped in _orientations(work) if (fold := _fold(way)) is not way]
    return [product for fold, swapped in folds if (product := Product.of(fold, swapped=swapped))]


def _orientations(work: Matmul) -> Iterator[tuple[Matmul, bool]]:
    """The work and its transpose, each with whether a and b are swapped. A bias must stay a row."""
    yield work, False
    if work.bias is None:
        yield Matmul(work.batch, work.n, work.m, work.k, _turn(work.out), _turn(work.b), _turn(work.a)), True


def _turn(matrices: Matrices) -> Matrices:
    return matrices._replace(row_stride=matrices.column_stride, column_stride=matrices.row_stride)


def _fold(work: Matmul) -> Matmul:
    for axis in reversed(range(len(work.batch))):
        rows_go_on = all(x.batch_strides[axis] == work.m * x.row_stride for x in (work.out, work.a))
        if work.b.batch_strides[axis] == 0 and (work.m == 1 or rows_go_on):
            work = _join_to_rows(work, axis)
    return work


def _join_to_rows(work: Matmul, axis: int) -> Matmul:
    def without(values: tuple[int, ...]) -> tuple[int, ...]:
        return values[:axis] + values[axis + 1 :]

    def join(matrices: Matrices) -> Matrices:
        row_stride = matrices.batch_strides[axis] // work.m
        return matrices._replace(batch_strides=without(matrices.batch_strides), row_stride=row_stride)

    return replace(
        work,
        batch=without(work.batch),
        m=work.m * work.batch[axis],
        out=join(work.out),
        a=join(work.a),
        b=work.b._replace(batch_strides=without(work.b.batch_strides)),
        bias=None if work.bias is None else join(work.bias),
    )


def _pitch(matrices: Matrices, rows: int, columns: int) -> int | None:
    """Elements from one row to the next, if rows are contiguous and ascend, and no element is split."""
    itemsize = matrices.dtype.itemsize
    pitch_bytes = matrices.row_stride if rows > 1 else itemsize
    is_contiguous = columns == 1 or matrices.column_stride == itemsize
    is_whole = math.gcd(itemsize, pitch_bytes, matrices.offset_bytes, *matrices.batch_strides) == itemsize
    return pitch_bytes // itemsize if is_contiguous and is_whole and pitch_bytes > 0 else None


def _operand(
    matrices: Matrices, position: int, batch: Shape, rows: int, columns: int, *, may_transpose: bool = True
) -> Operand | None:
    by_rows = _pitch(matrices, rows, columns)
    by_columns = _pitch(_turn(matrices), columns, rows) if may_transpose else None
    # A vector can be read either way, and one long row loads faster than many of one element.
    transposed = by_columns is not None and (by_rows is None or columns < rows)
    pitch = by_columns if transposed else by_rows
    if pitch is None:
        return None
    dtype, batch_strides, row_stride, column_stride, offset_bytes = matrices
    low, high = Layout((*batch, rows, columns), (*batch_strides, row_stride, column_stride), dtype).byte_range
    # A tensor starts at its buffer's first element if it can, so offsets keep their alignment.
    start_bytes = min(0, offset_bytes + low)
    return Operand(
        dtype,
        extent=rows,
        pitch=pitch,
        transposed=transposed,
        batch_strides=tuple(stride // dtype.itemsize for stride in batch_strides) or (0,),
        offset=(offset_bytes - start_bytes) // dtype.itemsize,
        size=(offset_bytes + high - start_bytes) // dtype.itemsize,
        window=Window(position, start_bytes),
    )
