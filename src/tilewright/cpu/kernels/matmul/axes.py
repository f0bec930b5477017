"""How the CPU reads a `Matmul`: as few and large products, grouped along the fastest batch axis."""

from dataclasses import replace

from tilewright.ir.axes import merge_axes
from tilewright.ir.matmul import Matmul
from tilewright.ir.view import View


def last_batch(work: Matmul) -> int:
    """The extent of the fastest batch axis, along which matrices are grouped."""
    return work.batch[-1] if work.batch else 1


def view_strides(x: View) -> tuple[int, ...]:
    """The strides along the fastest batch axis, the rows and the columns."""
    return (0, *x.strides)[-3:]


def simplified(work: Matmul) -> Matmul:
    """The fewest and largest products that mean the same, with batches in the result's memory order."""
    axes = sorted(work.batch_axes, key=lambda axis: -abs(axis.strides[0]))
    work = work.with_batch(merge_axes(axes)).folded().transposed().folded().transposed()
    return replace(work, views=tuple(map(_without_false_gaps, work.views)))


def _without_false_gaps(x: View) -> View:
    """Strides that are never stepped are free, and these make the operand count as having no gaps."""
    rows, columns = x.shape[-2:]
    row_stride = x.row_stride if rows > 1 and columns else x.dtype.itemsize
    column_stride = x.column_stride if columns > 1 and rows else x.dtype.itemsize
    return x._replace(strides=(*x.batch_strides, row_stride, column_stride))


def rows_as_batch(work: Matmul) -> Matmul:
    """Each row as a product of its own, along a new last batch axis."""
    return work.with_batch([*work.batch_axes, work.row_axis], work.row_axis._replace(extent=1))
