"""The one kind of operand: a strided view of one of a program's buffers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.dtypes import DType
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.overlap import may_meet
from tilewright.ir.sizes import at_most, divides
from tilewright.ir.slices import Slice


class Indirect(NamedTuple):
    """An axis along which an index is data. The kernel checks each one against the extent."""

    stride_bytes: int
    extent: int
    wraps: bool  # whether negative indices count from the end


class View(NamedTuple):
    """Strides are in bytes, and the offset leads from the buffer's first element to the view's."""

    buffer: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType
    offset_bytes: int = 0
    indirect: tuple[Indirect, ...] = ()  # with any, a load gathers and a store scatters

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides, self.dtype)

    @property
    def reach(self) -> Layout:
        """The elements that it may touch, whatever its indices are."""
        strides, extents, _ = zip(*self.indirect, strict=True) if self.indirect else ((), (), ())
        return Layout(self.shape + extents, self.strides + strides, self.dtype)

    @property
    def byte_range(self) -> tuple[int, int]:
        """The half-open range of bytes that the elements span, counted from the buffer's first element."""
        start, stop = self.reach.byte_range
        return self.offset_bytes + start, self.offset_bytes + stop

    @property
    def distinct(self) -> "View":
        """Without its repeats along broadcast axes."""
        return self._replace(
            shape=tuple(n if step else min(n, 1) for n, step in zip(self.shape, self.strides, strict=True))
        )

    def moved(self, distance_bytes: int) -> "View":
        return self._replace(offset_bytes=self.offset_bytes + distance_bytes)

    def may_meet(self, other: "View", distance_bytes: int = 0) -> bool:
        """False if they share no byte when the other's buffer starts `distance_bytes` after this one's."""
        return may_meet(self.reach, other.reach, distance_bytes + other.offset_bytes - self.offset_bytes)

    def broadcast_to(self, shape: Shape, name: str = "the array") -> "View":
        return self._replace(shape=shape, strides=self.layout.broadcast_to(shape, name).strides)

    def sliced(self, slices: Sequence[Slice]) -> "View":
        axes = list(zip(slices, self.strides, strict=True))
        return self._replace(
            shape=tuple(chosen.extent for chosen in slices),
            strides=tuple(
                0 if at_most(chosen.extent, 1) else stride * chosen.step for chosen, stride in axes
            ),
            offset_bytes=self.offset_bytes + sum(chosen.start * stride for chosen, stride in axes),
        )

    def transposed(self, order: Sequence[int]) -> "View":
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def windows(self, axis: int, extent: int) -> "View":
        """Every run of `extent` neighbours along an axis, on a new last axis."""
        shape = (*self.shape[:axis], self.shape[axis] - extent + 1, *self.shape[axis + 1 :], extent)
        return self._replace(shape=shape, strides=(*self.strides, self.strides[axis]))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if no strides describe the same elements in that shape."""
        if 0 in self.shape:
            return self._replace(shape=shape, strides=Layout.dense(shape, self.dtype).strides)
        runs = list(merge_axes(axes_of([self])))
        strides, left, stride = [], 1, 0
        for extent in reversed(shape):
            if runs and extent > 1 and left == 1:
                left, (stride,) = runs.pop()
            # The last run holds all that remains, even where that is `n` as `n // 4` by 4.
            if runs:
                if not divides(extent, left):
                    return None
                left //= extent
            strides.append(stride)
            stride *= extent
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    # A view of matrices has its batch axes, then its rows, then its columns.

    @property
    def batch_strides(self) -> tuple[int, ...]:
        return self.strides[:-2]

    @property
    def row_stride(self) -> int:
        return self.strides[-2]

    @property
    def column_stride(self) -> int:
        return self.strides[-1]

    @property
    def turned(self) -> "View":
        """With each matrix transposed."""
        rank = len(self.shape)
        return self.transposed((*range(rank - 2), rank - 1, rank - 2))

    def __str__(self) -> str:
        return f"#{self.buffer}{f' + {self.offset_bytes} B' if self.offset_bytes else ''} as {self.layout}"


def axes_of(views: Sequence[View]) -> tuple[Axis, ...]:
    """Views of one shape, read loop by loop."""
    return shared_axes(views[0].shape, *(view.strides for view in views))


def along(axes: Iterable[Axis], views: Sequence[View]) -> tuple[View, ...]:
    """The views that start where these do, and run along other loops."""
    extents, columns = tuple(zip(*axes, strict=True)) or ((), ())
    return tuple(
        view._replace(shape=extents, strides=tuple(strides[operand] for strides in columns))
        for operand, view in enumerate(views)
    )
