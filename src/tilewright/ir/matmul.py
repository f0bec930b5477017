"""Matmul: out = a @ b + bias for each index of some merged batch axes, and its restatements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Shape, broadcast_shapes
from tilewright.ir.view import View
from tilewright.ir.work import Work

OUT, A, B, BIAS = range(4)  # the positions of a product's views


@dataclass(frozen=True)
class Matmul(Work):
    """[m, k] @ [k, n] products with a non-empty result, though k may be 0.

    Its views are (out, a, b) and, if there is one, bias, which has out's shape. All have the same batch
    axes, and a stride of 0 along one means that the matrix is shared. Each has its own float dtype, and
    sums are rounded once. `out` does not overlap itself or the inputs. The stride of an extent of 1 means
    nothing.
    """

    @classmethod
    def between(cls, out: View, a: View, b: View, bias: View | None = None) -> "Matmul":
        """The product of views that `product_shape` accepts."""
        results = [out] if bias is None else [out, bias.broadcast_to(out.shape, "bias")]
        if len(b.shape) == 1:
            b, *results = (_with_unit_axis(view, len(view.shape)) for view in (b, *results))
        if len(a.shape) == 1:
            a, *results = (_with_unit_axis(view, len(view.shape) - 1) for view in (a, *results))
        batch = results[0].shape[:-2]
        work = cls(tuple(x.broadcast_to(batch + x.shape[-2:]) for x in (results[0], a, b, *results[1:])))
        return work.with_batch(merge_axes(work.batch_axes))

    @property
    def out(self) -> View:
        return self.views[OUT]

    @property
    def a(self) -> View:
        return self.views[A]

    @property
    def b(self) -> View:
        return self.views[B]

    @property
    def bias(self) -> View | None:
        return self.views[BIAS] if len(self.views) > BIAS else None

    @property
    def batch(self) -> Shape:
        return self.views[OUT].shape[:-2]

    @property
    def m(self) -> int:
        return self.views[OUT].shape[-2]

    @property
    def n(self) -> int:
        return self.views[OUT].shape[-1]

    @property
    def k(self) -> int:
        return self.views[A].shape[-1]

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @cached_property
    def sums_dtype(self) -> DType:
        return FLOAT64 if any(view.dtype == FLOAT64 for view in self.views) else FLOAT32

    @property
    def batch_axes(self) -> tuple[Axis, ...]:
        return shared_axes(self.batch, *(view.batch_strides for view in self.views))

    @property
    def row_axis(self) -> Axis:
        """The loop over the result's rows, along which b stays where it is."""
        return Axis(self.m, tuple(0 if i == B else view.row_stride for i, view in enumerate(self.views)))

    def with_batch(self, batch: Sequence[Axis], rows: Axis | None = None) -> "Matmul":
        """The same operands under other loops."""
        views = []
        for operand, view in enumerate(self.views):
            extent, stride = view.shape[-2], view.row_stride
            if rows is not None and operand != B:
                extent, stride = rows.extent, rows.strides[operand]
            shape = (*(axis.extent for axis in batch), extent, view.shape[-1])
            strides = (*(axis.strides[operand] for axis in batch), stride, view.column_stride)
            views.append(view._replace(shape=shape, strides=strides))
        return replace(self, views=tuple(views))

    def transposed(self) -> "Matmul":
        """out.T = b.T @ a.T + bias.T, in which a and b have changed places."""
        out, a, b, *bias = (view.turned for view in self.views)
        return replace(self, views=(out, b, a, *bias))

    def folded(self) -> "Matmul":
        """A batch axis that shares b, and along which the other operands' rows simply go on, is more rows."""
        kept, rows = [], self.row_axis
        for axis in reversed(self.batch_axes):
            if axis.strides[B] == 0 and len(joined := merge_axes([axis, rows])) == 1:
                rows = joined[0]
            else:
                kept.append(axis)
        return self if len(kept) == len(self.batch) else self.with_batch(kept[::-1], rows)

    def __str__(self) -> str:
        product = f"{self.a.dtype}[{self.m}, {self.k}] @ {self.b.dtype}[{self.k}, {self.n}]"
        return f"matmul {product}{'' if self.bias is None else ' + bias'}, batch {list(self.batch)}"


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of a @ b, by numpy.matmul's rules."""
    if not a or not b:
        raise ArgumentError(f"matmul needs operands of rank 1 or more, not shapes {list(a)} and {list(b)}")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ArgumentError(
            f"matmul of shapes {list(a)} and {list(b)}: a has {a[-1]} columns and b has {depth} rows"
        )
    try:
        batch = broadcast_shapes(a[:-2], b[:-2])
    except ArgumentError as error:
        raise ArgumentError(f"matmul of shapes {list(a)} and {list(b)}: the batch {error}") from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _with_unit_axis(view: View, position: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=(*shape[:position], 1, *shape[position:]), strides=(*strides[:position], 0, *strides[position:])
    )
