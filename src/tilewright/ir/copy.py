"""Copy: bits moved from one strided view to another. A broadcast is a copy with source stride 0."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import MAX_RANK, Shape
from tilewright.ir.overlap import may_overlap_itself, write_order
from tilewright.ir.slices import Slice
from tilewright.ir.view import View, along, axes_of
from tilewright.ir.work import Work


@dataclass(frozen=True)
class Copy(Work):
    """A non-empty copy on merged axes, slowest first. Its views are (dst, src), of plain bits.

    If `overlapping`, the destination may overlap itself, and the result is that of running the loops
    serially as listed. Otherwise the order is free, and destination strides are positive and descending.
    No destination stride is 0 and no extent is 1, so a copy of one element has no axes.
    """

    overlapping: bool = False

    @classmethod
    def between(cls, dst: View, src: View) -> "Copy":
        """The copy between two non-empty views of one shape and element width."""
        axes = axes_of([dst, src])
        return cls.of_loops(write_order(axes) if may_overlap_itself(dst.layout) else axes, dst, src)

    @classmethod
    def of_loops(cls, loops: Iterable[Axis], dst: View, src: View) -> "Copy":
        """What running these loops serially does, slowest first, from where the two views begin."""
        axes = []
        for axis in loops:
            if axis.dst_stride == 0:  # every trip lands on the same bytes, so only the last one counts
                src = src.moved((axis.extent - 1) * axis.src_stride)
            else:
                axes.append(axis)
        bits = np.dtype(f"V{dst.dtype.itemsize}")
        views = along(merge_axes(axes), [view._replace(dtype=bits) for view in (dst, src)])
        ordered = cls(views, overlapping=True)
        return ordered if may_overlap_itself(ordered.dst.layout) else ordered.unordered()

    def unordered(self) -> "Copy":
        """This copy in the normal form of one whose destination is known not to overlap itself."""
        forward = [Slice.whole(x.extent, backwards=x.dst_stride < 0) for x in self.axes]
        views = [view.sliced(forward) for view in self.views]
        axes = sorted(axes_of(views), key=lambda axis: axis.dst_stride, reverse=True)
        return replace(self, views=along(merge_axes(axes), views), overlapping=False)

    def sliced(self, ranges: dict[int, range]) -> "Copy":
        """The part that takes only these trips, consecutive and not none, of the axes so numbered."""
        trips = [
            Slice.of(ranges.get(index, Slice.whole(axis.extent))) for index, axis in enumerate(self.axes)
        ]
        views = [view.sliced(trips) for view in self.views]
        return Copy.of_loops(axes_of(views), *views)

    @property
    def dst(self) -> View:
        return self.views[0]

    @property
    def src(self) -> View:
        return self.views[1]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.views)

    @property
    def itemsize(self) -> int:
        return self.dst.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.dst.shape)

    def __str__(self) -> str:
        dst, src = self.views
        strides = f"{list(src.strides)} -> {list(dst.strides)}"
        return f"copy {list(dst.shape)} x {self.itemsize} B, byte strides {strides}"


@dataclass(frozen=True)
class MetadataCopy(Work):
    """A view copy whose views are unknown until its kernel reads them from memory.

    Its own views are two dense storages and six dense integer arrays, which count in elements:
    (dst, src, dst_size, dst_stride, dst_offset, src_size, src_stride, src_offset).
    """

    @property
    def itemsize(self) -> int:
        return self.views[0].dtype.itemsize

    @property
    def dst_elems(self) -> int:
        return self.views[0].layout.size

    @property
    def src_elems(self) -> int:
        return self.views[1].layout.size

    @property
    def rank(self) -> int:
        return self.views[2].layout.size

    @property
    def index_dtype(self) -> DType:
        return self.views[2].dtype

    def __str__(self) -> str:
        return f"copy of a rank-{self.rank} view x {self.itemsize} B, from {self.index_dtype} metadata"


METADATA_NAMES = (
    "dst_size",
    "dst_stride",
    "dst_storage_offset",
    "src_size",
    "src_stride",
    "src_storage_offset",
)


def copy_of_views(dst_storage: View, src_storage: View, metadata: Sequence[Shape]) -> Copy | None:
    """The copy between views of two dense storages, or None if it is empty. Refuses invalid `metadata`."""
    dst = _view_in_storage("dst", dst_storage, *metadata[:3])
    src = _view_in_storage("src", src_storage, *metadata[3:])
    if dst.shape != src.shape:
        raise ArgumentError(f"dst_size {list(dst.shape)} and src_size {list(src.shape)} must be equal")
    return Copy.between(dst, src) if dst.layout.nbytes else None


def _view_in_storage(name: str, storage: View, size: Shape, stride: Shape, offset: Shape) -> View:
    """Python's integers do not overflow, so neither does this check."""
    if len(size) > MAX_RANK:
        raise ArgumentError(f"{name}_size has {len(size)} axes, and the limit is {MAX_RANK}")
    if len(size) != len(stride) or len(offset) != 1 or any(extent < 0 for extent in size):
        raise ArgumentError(
            f"{name}_size {list(size)}, {name}_stride {list(stride)} and {name}_storage_offset "
            f"{list(offset)} must be extents of 0 or more, a stride for each, and one offset"
        )
    itemsize, storage_elems = storage.dtype.itemsize, storage.layout.size
    strides = tuple(step * itemsize for step in stride)
    view = View(storage.buffer, size, strides, storage.dtype, offset[0] * itemsize)
    start, stop = view.byte_range
    if view.layout.size and (start < 0 or stop > storage_elems * itemsize):
        raise ArgumentError(
            f"the {name} view reaches elements {start // itemsize} to {stop // itemsize - 1}, outside its "
            f"storage of {storage_elems}. Sizes, strides and offsets count elements, not bytes."
        )
    return view
