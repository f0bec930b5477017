"""Copy: bits moved from one strided view to another. A broadcast is a copy with source stride 0."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.ir.axes import Axis, merge_axes, shared_axes
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import MAX_RANK, Layout, Shape
from tilewright.ir.overlap import may_overlap_itself, write_order


class CopyAxis(NamedTuple):
    """One loop of a copy. Strides are in bytes."""

    extent: int
    dst_stride: int
    src_stride: int


@dataclass(frozen=True)
class Copy:
    """A non-empty copy on merged axes, slowest first. Its operands are (dst, src).

    If `overlapping`, the destination may overlap itself, and the result is that of running the loops
    serially as listed. Otherwise the order is free, and destination strides are positive and descending.
    No destination stride is 0 and no extent is 1, so a copy of one element has no axes.
    Offsets lead from each operand's first element to the first element copied.
    """

    itemsize: int
    axes: tuple[CopyAxis, ...]
    dst_offset_bytes: int = 0
    src_offset_bytes: int = 0
    overlapping: bool = False

    @classmethod
    def between(
        cls, dst: Layout, src: Layout, dst_offset_bytes: int = 0, src_offset_bytes: int = 0
    ) -> "Copy":
        """The copy between two non-empty views of one shape and element width."""
        nest = write_order(shared_axes(dst.shape, dst.strides, src.strides))
        loops = (CopyAxis(axis.extent, *axis.strides) for axis in nest)
        return cls.of_loops(dst.dtype.itemsize, loops, dst_offset_bytes, src_offset_bytes)

    @classmethod
    def of_loops(
        cls, itemsize: int, loops: Iterable[CopyAxis], dst_offset_bytes: int = 0, src_offset_bytes: int = 0
    ) -> "Copy":
        """The copy that has the result of running these loops serially, slowest first."""
        axes = []
        for axis in loops:
            if axis.dst_stride == 0:  # every trip lands on the same bytes, so only the last one counts
                src_offset_bytes += (axis.extent - 1) * axis.src_stride
            else:
                axes.append(axis)
        ordered = cls(itemsize, tuple(axes), dst_offset_bytes, src_offset_bytes, overlapping=True)
        return (
            replace(ordered, axes=_merged(axes)) if may_overlap_itself(ordered.dst) else ordered.unordered()
        )

    def unordered(self) -> "Copy":
        """This copy in the normal form of one whose destination is known not to overlap itself."""
        axes, dst_offset_bytes, src_offset_bytes = [], self.dst_offset_bytes, self.src_offset_bytes
        for axis in self.axes:
            if axis.dst_stride < 0:
                dst_offset_bytes += (axis.extent - 1) * axis.dst_stride
                src_offset_bytes += (axis.extent - 1) * axis.src_stride
                axis = CopyAxis(axis.extent, -axis.dst_stride, -axis.src_stride)
            axes.append(axis)
        axes.sort(key=lambda axis: axis.dst_stride, reverse=True)
        return Copy(self.itemsize, _merged(axes), dst_offset_bytes, src_offset_bytes)

    def sliced(self, ranges: dict[int, range]) -> "Copy":
        """The part that takes only these trips, consecutive and not none, of the axes so numbered."""
        axes, dst_offset_bytes, src_offset_bytes = (
            list(self.axes),
            self.dst_offset_bytes,
            self.src_offset_bytes,
        )
        for index, trips in ranges.items():
            dst_offset_bytes += trips.start * axes[index].dst_stride
            src_offset_bytes += trips.start * axes[index].src_stride
            axes[index] = axes[index]._replace(extent=len(trips))
        return Copy.of_loops(self.itemsize, axes, dst_offset_bytes, src_offset_bytes)

    @property
    def dst(self) -> Layout:
        return self._view(axis.dst_stride for axis in self.axes)

    @property
    def src(self) -> Layout:
        return self._view(axis.src_stride for axis in self.axes)

    def _view(self, strides: Iterable[int]) -> Layout:
        return Layout(tuple(axis.extent for axis in self.axes), tuple(strides), np.dtype(f"V{self.itemsize}"))

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def __str__(self) -> str:
        extents, dst_strides, src_strides = ([axis[field] for axis in self.axes] for field in range(3))
        return f"copy {extents} x {self.itemsize} B, byte strides {src_strides} -> {dst_strides}"


def _merged(axes: Iterable[CopyAxis]) -> tuple[CopyAxis, ...]:
    merged = merge_axes(Axis(axis.extent, axis[1:]) for axis in axes)
    return tuple(CopyAxis(axis.extent, *axis.strides) for axis in merged)


@dataclass(frozen=True)
class MetadataCopy:
    """A view copy whose views are unknown until its kernel reads them from memory.

    Its operands are two dense storages and six dense arrays of `index_dtype`, counted in elements:
    (dst, src, dst_size, dst_stride, dst_offset, src_size, src_stride, src_offset).
    """

    itemsize: int
    rank: int
    index_dtype: DType
    dst_elems: int
    src_elems: int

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


def copy_of_views(itemsize: int, dst_elems: int, src_elems: int, metadata: Sequence[Shape]) -> Copy | None:
    """The copy between views of two dense storages, or None if it is empty. Refuses invalid `metadata`."""
    dst, dst_offset_bytes = _view_in_storage("dst", itemsize, dst_elems, *metadata[:3])
    src, src_offset_bytes = _view_in_storage("src", itemsize, src_elems, *metadata[3:])
    if dst.shape != src.shape:
        raise ArgumentError(f"dst_size {list(dst.shape)} and src_size {list(src.shape)} must be equal")
    return Copy.between(dst, src, dst_offset_bytes, src_offset_bytes) if dst.nbytes else None


def _view_in_storage(
    name: str, itemsize: int, storage_elems: int, size: Shape, stride: Shape, offset: Shape
) -> tuple[Layout, int]:
    """A view and its offset in bytes. Python's integers do not overflow, so neither does this check."""
    if len(size) > MAX_RANK:
        raise ArgumentError(f"{name}_size has {len(size)} axes, and the limit is {MAX_RANK}")
    if len(size) != len(stride) or len(offset) != 1 or any(extent < 0 for extent in size):
        raise ArgumentError(
            f"{name}_size {list(size)}, {name}_stride {list(stride)} and {name}_storage_offset "
            f"{list(offset)} must be extents of 0 or more, a stride for each, and one offset"
        )
    view = Layout(size, tuple(step * itemsize for step in stride), np.dtype(f"V{itemsize}"))
    start, stop = (offset[0] * itemsize + end for end in view.byte_range)
    if view.size and (start < 0 or stop > storage_elems * itemsize):
        raise ArgumentError(
            f"the {name} view reaches elements {start // itemsize} to {stop // itemsize - 1}, outside its "
            f"storage of {storage_elems}. Sizes, strides and offsets count elements, not bytes."
        )
    return view, offset[0] * itemsize
