"""Reading a `Matmul`, and restating it with other axes: transposed, folded into rows, or reordered."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewright.ir.matmul import Matmul, Matrices


def sums_dtype(work: Matmul) -> DType:
    return FLOAT64 if any(x.dtype == FLOAT64 for x in work.operands) else FLOAT32


def last_batch(work: Matmul) -> int:
    """The extent of the fastest batch axis, along which matrices are grouped."""
    return work.batch[-1] if work.batch else 1


def view_strides(x: Matrices) -> tuple[int, int, int]:
    """The strides along the fastest batch axis, the rows and the columns."""
    return x.batch_strides[-1] if x.batch_strides else 0, x.row_stride, x.column_stride


def simplified(work: Matmul) -> Matmul:
    """The fewest and largest products that mean the same, with batches in the result's memory order."""
    axes = sorted(batch_axes(work), key=lambda axis: -abs(axis.strides[0]))
    work = _fold_into_rows(with_batch(work, merge_axes(axes)))
    work = transposed(_fold_into_rows(transposed(work)))
    # Strides that are never stepped are free, and these make the operand count as having no gaps.
    extents = ((work.m, work.n), (work.m, work.k), (work.k, work.n), (work.m, work.n))
    operands = (
        x._replace(
            row_stride=x.row_stride if rows > 1 and columns else x.dtype.itemsize,
            column_stride=x.column_stride if columns > 1 and rows else x.dtype.itemsize,
        )
        for x, (rows, columns) in zip(work.operands, extents, strict=False)
    )
    return Matmul(work.batch, work.m, work.n, work.k, *operands)


def transposed(work: Matmul) -> Matmul:
    """out.T = b.T @ a.T + bias.T, in which a and b have changed places."""
    out, a, b, *bias = map(transposed_matrices, work.operands)
    return Matmul(work.batch, work.n, work.m, work.k, out, b, a, *bias)


def transposed_matrices(x: Matrices) -> Matrices:
    return x._replace(row_stride=x.column_stride, column_stride=x.row_stride)


def rows_as_batch(work: Matmul) -> Matmul:
    """Each row as a product of its own, along a new last batch axis."""
    return replace(with_batch(work, [*batch_axes(work), Axis(work.m, _row_strides(work))]), m=1)


def batch_axes(work: Matmul) -> tuple[Axis, ...]:
    return shared_axes(work.batch, *(x.batch_strides for x in work.operands))


def with_batch(work: Matmul, axes: Sequence[Axis]) -> Matmul:
    operands = (
        x._replace(batch_strides=tuple(axis.strides[i] for axis in axes)) for i, x in enumerate(work.operands)
    )
    return Matmul(tuple(axis.extent for axis in axes), work.m, work.n, work.k, *operands)


def _row_strides(work: Matmul) -> tuple[int, ...]:
    """How far each operand moves from one row of the result to the next."""
    return tuple(0 if index == 2 else x.row_stride for index, x in enumerate(work.operands))


def _fold_into_rows(work: Matmul) -> Matmul:
    """A batch axis that shares b, and along which the other operands' rows simply go on, is more rows."""
    kept, rows = [], Axis(work.m, _row_strides(work))
    for axis in reversed(batch_axes(work)):
        if axis.strides[2] == 0 and len(joined := merge_axes([axis, rows])) == 1:
            rows = joined[0]
        else:
            kept.append(axis)
    work = with_batch(work, kept[::-1])
    out, a, _, *bias = (x._replace(row_stride=s) for x, s in zip(work.operands, rows.strides, strict=True))
    return Matmul(work.batch, rows.extent, work.n, work.k, out, a, work.b, *bias)
