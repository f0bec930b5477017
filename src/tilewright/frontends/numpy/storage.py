"""Arrays that can be written, on top of a graph whose values cannot.

A `Storage` is one array's memory: its node is replaced by each write. An array that the function holds is a
storage seen through a chain of steps, so every view sees every write, as in NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tilewright.frontends.numpy.tape import Slot
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.errors import TraceError
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.ops import Op
from tilewright.ir.sizes import at_most, same, sample
from tilewright.ir.slices import Slice
from tilewright.ir.view import View
from tilewright.runtime.arrays import NDArray


@dataclass(frozen=True, slots=True)
class Window:
    """Positions along an axis, counted from one that is known only at run time. All are within the axis."""

    positions: Slice
    offset: Node

    @property
    def extent(self) -> int:
        return self.positions.extent


Span: TypeAlias = Slice | Window
Region: TypeAlias = tuple[Span, ...]  # what is chosen along each axis


def whole(shape: Shape) -> Region:
    return tuple(map(Slice.whole, shape))


def shape_of(region: Region) -> Shape:
    return tuple(span.extent for span in region)


def _is_whole(span: Span, extent: int) -> bool:
    return isinstance(span, Slice) and same(span.extent, extent) and (span.step == 1 or at_most(extent, 1))


def _as_slice(chosen: Slice) -> slice:
    stop = chosen.start + chosen.extent * chosen.step
    return slice(chosen.start, None if stop < 0 else stop, chosen.step) if chosen.extent else slice(0)


def _affine(nodes: Nodes, x: Node, factor: int, term: Node | int) -> Node:
    scaled = x if factor == 1 else nodes.elementwise(Op.MULTIPLY, x, nodes.constant(factor, INT64))
    added = term if isinstance(term, Node) else nodes.constant(term, INT64)
    return scaled if same(term, 0) else nodes.elementwise(Op.ADD, scaled, added)


def _within(nodes: Nodes, outer: Span, inner: Span) -> Span:
    """What `inner` chooses of what `outer` has chosen."""
    own, part = (x if isinstance(x, Slice) else x.positions for x in (outer, inner))
    positions = Slice(own.start + own.step * part.start, part.extent, own.step * part.step)
    offset = outer.offset if isinstance(outer, Window) else None
    if isinstance(inner, Window):
        offset = _affine(nodes, inner.offset, own.step, offset or 0)
    return positions if offset is None else Window(positions, offset)


def _indices(nodes: Nodes, spans: Sequence[Span]) -> list[Node]:
    """The positions that each span chooses, along an axis of its own."""
    indices = []
    for axis, span in enumerate(spans):
        chosen = span if isinstance(span, Slice) else span.positions
        start = nodes.constant(chosen.start, INT64)
        if isinstance(span, Window):
            start = _affine(nodes, span.offset, 1, chosen.start)
        index = (
            start
            if same(chosen.extent, 1)
            else _affine(nodes, nodes.iota(chosen.extent, INT64), chosen.step, start)
        )
        indices.append(nodes.reshape(index, (chosen.extent,) + (1,) * (len(spans) - axis - 1)))
    return indices


def _sliced(nodes: Nodes, node: Node, region: Region) -> Node:
    fixed = [x if isinstance(x, Slice) else Slice.whole(n) for x, n in zip(region, node.shape, strict=True)]
    node, axes = nodes.slice(node, fixed), [axis for axis, x in enumerate(region) if isinstance(x, Window)]
    if not axes:
        return node
    picked = nodes.gather(node, axes, _indices(nodes, [region[axis] for axis in axes]))
    order = axes + [axis for axis in range(len(region)) if axis not in axes]
    return nodes.transpose(picked, [order.index(axis) for axis in range(len(order))])


def updated(nodes: Nodes, node: Node, region: Region, patch: Node) -> Node:
    if all(map(_is_whole, region, node.shape)):
        return patch
    patch = nodes.cast(patch, node.dtype)
    if len(ranges := [x for x in region if isinstance(x, Slice)]) == len(region):
        return nodes.update(node, ranges, patch)
    axes = [axis for axis, extent in enumerate(node.shape) if not _is_whole(region[axis], extent)]
    values = nodes.transpose(patch, axes + [axis for axis in range(len(region)) if axis not in axes])
    return nodes.scatter(node, axes, _indices(nodes, [region[axis] for axis in axes]), values)


# Each step can view a node, a layout and an array, and can pass a write on to what it views.


@dataclass(frozen=True, slots=True)
class Sliced:
    region: Region

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return _sliced(nodes, node, self.region)

    def of_view(self, view: View) -> View | None:
        return view.sliced([x if isinstance(x, Slice) else x.positions for x in self.region])

    def of_array(self, array: NDArray) -> NDArray:
        slices = (_as_slice(x) for x in self.region if isinstance(x, Slice))
        return array[tuple(slices)] if self.region else array[...]

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        return tuple(_within(nodes, own, part) for own, part in zip(self.region, region, strict=True)), patch


@dataclass(frozen=True, slots=True)
class Transposed:
    order: tuple[int, ...]

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.transpose(node, self.order)

    def of_view(self, view: View) -> View | None:
        return view.transposed(self.order)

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

    def of_view(self, view: View) -> View | None:
        return view.reshaped(self.shape)

    def of_array(self, array: NDArray) -> NDArray:
        return array.reshape(self.shape)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        if same(long_extents(source.shape), long_extents(self.shape)):
            parts = (part for part, extent in zip(region, self.shape, strict=True) if extent != 1)
            region = tuple(Slice(0, 1) if extent == 1 else next(parts) for extent in source.shape)
            return region, nodes.reshape(patch, shape_of(region))
        new = updated(nodes, self.of_node(nodes, source), region, patch)
        return whole(source.shape), nodes.reshape(new, source.shape)


@dataclass(frozen=True, slots=True)
class Broadcast:
    shape: Shape

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.broadcast(node, self.shape)

    def of_view(self, view: View) -> View | None:
        return view.broadcast_to(self.shape)

    def of_array(self, array: NDArray) -> NDArray:
        return np.broadcast_to(array, self.shape)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        raise TraceError("a broadcast array is read-only, as in NumPy: copy it first")


@dataclass(frozen=True, slots=True)
class Windows:
    """Every run of `extent` neighbours along an axis, on a new last axis."""

    axis: int
    extent: int

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.windows(node, self.axis, self.extent)

    def of_view(self, view: View) -> View | None:
        return view.windows(self.axis, self.extent)

    def of_array(self, array: NDArray) -> NDArray:
        return sliding_window_view(array, self.extent, self.axis)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        raise TraceError("sliding windows are read-only, as in NumPy: copy them first")


@dataclass(frozen=True, slots=True)
class Picked:
    """Any strided view of a flat array, by the position of each element."""

    positions: Node
    layout: Layout
    start: int

    def of_node(self, nodes: Nodes, node: Node) -> Node:
        return nodes.gather(node, [0], [self.positions])

    def of_view(self, view: View) -> View | None:
        return View(0, *self.layout)

    def of_array(self, array: NDArray) -> NDArray:
        return as_strided(array[self.start :], self.layout.shape, self.layout.strides)

    def behind(self, nodes: Nodes, source: Node, region: Region, patch: Node) -> tuple[Region, Node]:
        chosen = _sliced(nodes, self.positions, region)
        return whole(source.shape), nodes.scatter(source, [0], [chosen], nodes.cast(patch, source.dtype))


Step: TypeAlias = Sliced | Transposed | Reshaped | Broadcast | Windows | Picked


def moves(step: Step) -> bool:
    """Whether it depends on the call which elements this step chooses."""
    return isinstance(step, Sliced) and Window in map(type, step.region)


def long_extents(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def viewed(array: NDArray, steps: Sequence[Step]) -> NDArray:
    for step in steps:
        array = step.of_array(array)
    return array


def view_of(layout: Layout | None, steps: Sequence[Step]) -> View | None:
    view = None if layout is None else View(0, *layout)
    for step in steps:
        view = view and step.of_view(view)
    return view


def is_row_major(layout: Layout) -> bool:
    """Whether NumPy lays out in row-major order what it computes from such an array."""
    strides = [
        abs(stride) for extent, stride in zip(*sample(layout[:2]), strict=True) if extent > 1 and stride
    ]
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
                "an array was changed that shares memory with this one as another dtype, or that may do so "
                "by way of a reshape: copy one of the two"
            )


def written(nodes: Nodes, node: Node, steps: Sequence[Step], region: Region, patch: Node) -> Node:
    """What `node` becomes when `patch` is written into a region of its view through `steps`."""
    sources = [node]
    for step in steps[:-1]:
        sources.append(step.of_node(nodes, sources[-1]))
    for step, source in reversed(list(zip(steps, sources, strict=False))):
        region, patch = step.behind(nodes, source, region, patch)
    return updated(nodes, node, region, patch)
