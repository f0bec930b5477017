"""Copy: bits moved from one strided view to another. A broadcast is a copy with source stride 0."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.core.axes import Axis, merge_axes, shared_axes
from tilewright.core.dtypes import DType
from tilewright.core.layout import Layout
from tilewright.core.overlap import may_overlap_itself, write_order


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
        axes = []
        for axis in write_order(shared_axes(dst.shape, dst.strides, src.strides)):
            if axis.strides[0] == 0:  # every trip lands on the same bytes, so only the last one counts
                src_offset_bytes += (axis.extent - 1) * axis.strides[1]
            else:
                axes.append(axis)
        written = Layout(tuple(a.extent for a in axes), tuple(a.strides[0] for a in axes), dst.dtype)
        overlapping = may_overlap_itself(written)
        if not overlapping:
            for index, (extent, (dst_stride, src_stride)) in enumerate(axes):
                if dst_stride < 0:
                    dst_offset_bytes += (extent - 1) * dst_stride
                    src_offset_bytes += (extent - 1) * src_stride
                    axes[index] = Axis(extent, (-dst_stride, -src_stride))
            axes.sort(key=lambda axis: axis.strides[0], reverse=True)
        merged = tuple(CopyAxis(axis.extent, *axis.strides) for axis in merge_axes(axes))
        return cls(dst.dtype.itemsize, merged, dst_offset_bytes, src_offset_bytes, overlapping)

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    def __str__(self) -> str:
        extents, dst_strides, src_strides = ([axis[field] for axis in self.axes] for field in range(3))
        return f"copy {extents} x {self.itemsize} B, byte strides {src_strides} -> {dst_strides}"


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
