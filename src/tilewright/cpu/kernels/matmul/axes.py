"""How the CPU reads a `Matmul`: as few and large products, grouped along the fastest batch axis."""

from dataclasses import replace
from typing import TypeVar

from tilewright.ir.axes import merge_axes
from tilewright.ir.matmul import B, Matmul
from tilewright.ir.packing import PANEL_COLUMNS
from tilewright.ir.products import Products
from tilewright.ir.sizes import typical
from tilewright.ir.view import View

P = TypeVar("P", bound=Products)


def last_batch(work: Matmul) -> int:
    """The extent of the fastest batch axis, along which matrices are grouped."""
    return work.batch[-1] if work.batch else 1


def view_strides(x: View) -> tuple[int, ...]:
    """The strides along the fastest batch axis, the rows and the columns."""
    return (0, *x.strides)[-3:]


def simplified(work: Matmul) -> Matmul:
    """The fewest and largest products that mean the same, with batches in the result's memory order."""
    work = with_fewest_batches(work)
    return without_false_gaps(work if work.packing else work.transposed().folded().transposed())


def with_fewest_batches(work: P) -> P:
    axes = sorted(work.batch_axes, key=lambda axis: -abs(typical(axis.strides[0])))
    return work.with_batch(merge_axes(axes)).folded()


def without_false_gaps(work: P) -> P:
    """Strides that are never stepped are free, and these make an operand count as having no gaps."""

    def mended(x: View) -> View:
        rows, columns = x.shape[-2:]
        row_stride = x.row_stride if rows > 1 and columns else x.dtype.itemsize
        column_stride = x.column_stride if columns > 1 and rows else x.dtype.itemsize
        return x._replace(strides=(*x.batch_strides, row_stride, column_stride))

    return replace(work, views=tuple(map(mended, work.views)))


def matrix_strides(work: Matmul, operand: int) -> tuple[int, ...]:
    """As the kernels take them. A packed b's rows are the steps at which it can be entered."""
    matrix, row, column = view_strides(work.views[operand])
    if work.packing and operand == B:
        return matrix, work.packing.step_bytes, row // PANEL_COLUMNS
    return matrix, row, column


def rows_as_batch(work: Matmul) -> Matmul:
    """Each row as a product of its own, along a new last batch axis."""
    return work.with_batch([*work.batch_axes, work.row_axis], work.row_axis._replace(extent=1))
