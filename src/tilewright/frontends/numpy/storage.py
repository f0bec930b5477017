"""Arrays that can be written, on top of a graph whose values cannot.

A `Storage` is one array's memory: its node is replaced by each write. An array that the function holds is a
storage seen through a chain of steps, so every view sees every write, as in NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.frontends.numpy.tape import Slot
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import TraceError
from tilewright.ir.layout import Layout, Shape
from tilewright.runtime.arrays import NDArray

Region: TypeAlias = tuple[range, ...]  # what is chosen along each axis


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def _as_slice(chosen: range) -> slice:
    return slice(chosen.start, None if chosen.stop < 0 else chosen.stop, chosen.step) if chosen else slice(0)


# Each step can view a node and an array, and can turn a write into the view into one into what it views.


@dataclass(frozen=True, slots=True)
class Sliced:
    region: Region

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.slice(node, self.region)

    def of_array(self, array: NDArray) -> NDArray:
        return array[tuple(map(_as_slice, self.region))] if self.region else array[...]

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        return tuple(own[_as_slice(part)] for own, part in zip(self.region, region, strict=True)), patch


@dataclass(frozen=True, slots=True)
class Transposed:
    order: tuple[int, ...]

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.transpose(node, self.order)

    def of_array(self, array: NDArray) -> NDArray:
        return array.transpose(self.order)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        inverse = [self.order.index(axis) for axis in range(len(region))]
        return tuple(region[axis] for axis in inverse), nodes.transpose(patch, inverse)


@dataclass(frozen=True, slots=True)
class Reshaped:
    shape: Shape

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.reshape(node, self.shape)

    def of_array(self, array: NDArray) -> NDArray:
        return array.reshape(self.shape)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        if long_extents(source.shape) == long_extents(self.shape):
            parts = (part for part, extent in zip(region, self.shape, strict=True) if extent != 1)
            region = tuple(range(1) if extent == 1 else next(parts) for extent in source.shape)
            return region, nodes.reshape(patch, tuple(map(len, region)))
        new = updated(nodes, self.of_node(nodes, source), region, patch)
        return whole(source.shape), nodes.reshape(new, source.shape)


@dataclass(frozen=True, slots=True)
class Broadcast:
    shape: Shape

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.broadcast(node, self.shape)

    def of_array(self, array: NDArray) -> NDArray:
        return np.broadcast_to(array, self.shape)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        raise TraceError("a broadcast array is read-only, as in NumPy: copy it first")


Step: TypeAlias = Sliced | Transposed | Reshaped | Broadcast


def long_extents(shape: Shape) -> list[int]:
    return [extent for extent in shape if extent != 1]


def viewed(array: NDArray, steps: Sequence[Step]) -> NDArray:
    for step in steps:
        array = step.of_array(array)
    return array


def reshapes_in_place(layout: Layout, steps: Sequence[Step], shape: Shape) -> bool:
    """Whether NumPy would reshape this view without a copy."""
    try:
        viewed(_phantom(layout), steps).reshape(shape, copy=False)
    except ValueError:
        return False
    return True


def is_contiguous(layout: Layout, steps: Sequence[Step]) -> bool:
    return viewed(_phantom(layout), steps).flags.c_contiguous


def _phantom(layout: Layout) -> NDArray:
    """An array without data, of which NumPy can be asked about strides alone."""
    return as_strided(np.empty(1, f"S{layout.dtype.itemsize}"), layout.shape, layout.strides)


def is_row_major(layout: Layout) -> bool:
    """Whether NumPy lays out in row-major order what it computes from such an array."""
    strides = [abs(stride) for extent, stride in zip(*layout[:2], strict=True) if extent > 1 and stride]
    return strides == sorted(strides, reverse=True)


class Storage:
    """`dtype` is what NumPy would report. A 16-bit float's node stays float32 until something rounds it."""

    __slots__ = (
        "dtype",
        "is_row_major",
        "is_written",
        "known",
        "lifted",
        "may_differ",
        "node",
        "origin",
        "refusal",
        "shape",
        "strides",
        "twins",
    )

    def __init__(self, node: Node | None, shape: Shape, dtype: DType) -> None:
        self.node = node  # None until a known value is first used in the graph
        self.shape = shape
        self.dtype = dtype
        self.strides: tuple[int, ...] | None = None  # if NumPy's are known
        self.is_row_major = True  # without strides, false means that the order is not known
        self.origin: Slot | None = None  # where the caller's array is found, if this is one
        self.is_written = False
        # The contents, while they depend on nothing that a call brings. NumPy itself computes with those.
        self.known: NDArray | None = None
        self.lifted: NDArray | None = None  # the copy of them that `node` stands for
        self.may_differ = False  # whether NumPy has had its hands on them since
        # Storages that NumPy might have made this one's memory. A write to one spoils the others.
        self.twins: list[Storage] = []
        self.refusal: str | None = None

    def lay_out(self, layout: Layout) -> None:
        self.strides, self.is_row_major = layout.strides, is_row_major(layout)

    @property
    def layout(self) -> Layout | None:
        if self.strides is not None:
            return Layout(self.shape, self.strides, self.dtype)
        return Layout.dense(self.shape, self.dtype) if self.is_row_major else None

    def pair_with(self, other: "Storage") -> None:
        for twin in [other, *other.twins]:
            twin.twins.append(self)
            self.twins.append(twin)

    def replace(self, node: Node) -> None:
        self.node, self.known, self.lifted, self.is_written = node, None, None, True
        for twin in self.twins:
            twin.refusal = (
                "this array may share memory with one that has been changed since, depending on how NumPy "
                "lays them out: copy one of them, or use np.ascontiguousarray before reshaping"
            )


def written(nodes: Nodes, node: Node, steps: Sequence[Step], region: Region, patch: Node) -> Node:
    """What `node` becomes when `patch` is written into a region of its view through `steps`."""
    sources = [node]
    for step in steps[:-1]:
        sources.append(step.of_node(nodes, sources[-1]))
    for step, source in reversed(list(zip(steps, sources, strict=False))):
        region, patch = step.behind(nodes, source, region, patch)
    return updated(nodes, node, region, patch)


def updated(nodes: Nodes, node: Node, region: Region, patch: Node) -> Node:
    if region == whole(node.shape):
        return patch
    return _patched(nodes, node, region, nodes.cast(patch, node.dtype), 0)


def _patched(nodes: Nodes, node: Node, region: Sequence[range], patch: Node, axis: int) -> Node:
    """`node` with `patch` at `region`, as concatenations. Axes before `axis` are selected already."""
    if axis == len(region):
        return patch
    chosen, extent = region[axis], node.shape[axis]
    if chosen.step < 0:
        chosen, patch = chosen[::-1], nodes.slice_axis(patch, axis, range(len(chosen))[::-1])
    if len(chosen) == 1 or chosen.step == 1:
        inner = _patched(nodes, nodes.slice_axis(node, axis, chosen), region, patch, axis + 1)
        before, after = (
            nodes.slice_axis(node, axis, r) for r in (range(chosen[0]), range(chosen[-1] + 1, extent))
        )
        return nodes.concatenate([before, inner, after], axis)
    if len(chosen) * chosen.step != extent:
        raise TraceError("assigning to a slice with a step cannot be traced, unless it spans the whole axis")
    # Every n-th element is one column of the axis folded into rows of n.
    before_axis, after_axis = node.shape[:axis], node.shape[axis + 1 :]
    folded = nodes.reshape(node, (*before_axis, len(chosen), chosen.step, *after_axis))
    column = nodes.reshape(patch, (*patch.shape[: axis + 1], 1, *patch.shape[axis + 1 :]))
    selection = [*region[: axis + 1], range(chosen.start, chosen.start + 1), *region[axis + 1 :]]
    return nodes.reshape(_patched(nodes, folded, selection, column, axis + 1), node.shape)
