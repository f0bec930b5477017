"""The tensor graph: immutable nodes with static shapes, and no implicit broadcast or conversion."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.dtypes import BOOL, FLOATS, INT64, DType, working_dtype
from tilewright.ir.errors import ArgumentError, BadIndexError, UnsupportedError
from tilewright.ir.layout import Shape, broadcast_shapes
from tilewright.ir.matmul import product_shape
from tilewright.ir.ops import COMPARISONS, ELEMENTWISE, REDUCTIONS, VIEWS, Op
from tilewright.ir.sizes import Dim, Size, at_most, same, substituted, typical
from tilewright.ir.slices import Slice

MAX_NODES = 1_000_000


class Indexing(NamedTuple):
    """What is picked has the indices' shape, and then the axes that are not indexed."""

    axes: tuple[int, ...]
    wraps: bool
    combiner: Op | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """`attribute` is an index (INPUT, ARRAY, SCALAR), a number (CONSTANT), an axis (CONCATENATE, WINDOWS),
    the axes (reductions, which keep them with extent 1), the permutation, a `Slice` per axis (SLICE, UPDATE),
    an `Indexing` (GATHER, SCATTER), or a reduction and an axis (SCAN).
    """

    op: Op
    inputs: tuple["Node", ...] = field(repr=False)
    shape: Shape
    dtype: DType
    attribute: Any = None
    # The nearest reduction that this value is computed from by elementwise operations and views alone.
    upstream: "Node | None" = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reduction(self) -> "Node | None":
        return self if self.op in REDUCTIONS else self.upstream

    @property
    def is_statistic(self) -> bool:
        """Whether this is a reduction's result, or is computed from one and no larger."""
        return self.reduction is not None and same(self.reduction.size, self.size)


class Nodes:
    """Makes nodes, simplified and interned, so that equal expressions are one node."""

    def __init__(self) -> None:
        self._interned: dict[Hashable, Node] = {}

    def make(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attribute: Any = None) -> Node:
        # 0.0 equals -0.0, and NaN does not equal itself, so numbers are compared as text.
        key: Hashable = (op, *inputs, shape, dtype, repr(attribute) if op is Op.CONSTANT else attribute)
        if op is Op.BROADCAST and inputs[0].is_statistic:
            key = object()  # whether these may be shared is for the broadcast_cse pass to say
        if key not in self._interned:
            if len(self._interned) >= MAX_NODES:
                raise UnsupportedError(
                    f"a graph may have {MAX_NODES:,} nodes: fuse a loop's body, not the loop"
                )
            sources = inputs if op in ELEMENTWISE or op in VIEWS else ()
            upstream = next((node.reduction for node in sources if node.reduction), None)
            self._interned[key] = Node(op, tuple(inputs), shape, dtype, attribute, upstream)
        return self._interned[key]

    def constant(self, number: int | float, dtype: DType, shape: Shape = ()) -> Node:
        if isinstance(number, Size):
            wide = working_dtype(dtype) if dtype in FLOATS else INT64
            node = self.make(Op.CONSTANT, (), (), wide, number)
            return self.broadcast(node if wide == dtype else self.make(Op.CAST, (node,), (), dtype), shape)
        with np.errstate(all="ignore"):
            rounded = np.array(number).astype(dtype)
        value = float(rounded) if dtype in FLOATS else int(rounded)
        return self.broadcast(self.make(Op.CONSTANT, (), (), dtype, value), shape)

    def cast(self, node: Node, dtype: DType) -> Node:
        if node.dtype == dtype:
            return node
        if node.op is Op.CONSTANT:
            return self.constant(node.attribute, dtype)
        if node.op is Op.IOTA and _holds(node.dtype, node.size) and _holds(dtype, node.size):
            return self.iota(node.size, dtype)
        return self.make(Op.CAST, (node,), node.shape, dtype)

    def bitcast(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype == dtype else self.make(Op.BITCAST, (node,), node.shape, dtype)

    def iota(self, extent: int, dtype: DType) -> Node:
        return self.make(Op.IOTA, (), (extent,), dtype)

    def elementwise(self, op: Op, *inputs: Node) -> Node:
        """The operands are broadcast against each other. Their dtypes must agree already."""
        shape = broadcast_shapes(*(node.shape for node in inputs))
        dtype = BOOL if op in COMPARISONS else inputs[-1].dtype
        return self.make(op, [self.broadcast(node, shape) for node in inputs], shape, dtype)

    def reduce(self, op: Op, node: Node, axes: Sequence[int]) -> Node:
        axes = tuple(sorted(axis for axis in axes if node.shape[axis] != 1))
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(node.shape))
        if any(node.shape[axis] == 0 for axis in axes):
            if op in (Op.MAX, Op.MIN) and node.dtype != BOOL:
                raise ArgumentError(f"the {op} over an empty axis of shape {list(node.shape)} has no value")
            return self.constant(math.nan if op is Op.MEAN else op.identity(node.dtype), node.dtype, shape)
        return self.make(op, (node,), shape, node.dtype, axes) if axes else node

    def broadcast(self, node: Node, shape: Shape) -> Node:
        return node if same(node.shape, shape) else self.make(Op.BROADCAST, (node,), shape, node.dtype)

    def reshape(self, node: Node, shape: Shape) -> Node:
        source = node.inputs[0] if node.op is Op.RESHAPE else node
        return source if same(source.shape, shape) else self.make(Op.RESHAPE, (source,), shape, node.dtype)

    def transpose(self, node: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return node
        return self.make(
            Op.TRANSPOSE, (node,), tuple(node.shape[axis] for axis in order), node.dtype, tuple(order)
        )

    def slice(self, node: Node, ranges: Sequence[Slice | range]) -> Node:
        slices = tuple(map(Slice.of, ranges))
        if all(map(_takes_all, slices, node.shape)):
            return node
        if node.op is Op.CONCATENATE and (chosen := slices[axis := node.attribute]).extent:
            for piece, span in zip(node.inputs, spans(node), strict=True):
                if all(at_most(span.start, x) and at_most(x, span.last) for x in (chosen.start, chosen.last)):
                    shifted = chosen._replace(start=chosen.start - span.start)
                    return self.slice(piece, [*slices[:axis], shifted, *slices[axis + 1 :]])
        shape = tuple(chosen.extent for chosen in slices)
        return self.make(Op.SLICE, (node,), shape, node.dtype, slices)

    def slice_axis(self, node: Node, axis: int, chosen: Slice | range) -> Node:
        return self.slice(node, on_axis(node.shape, axis, Slice.of(chosen)))

    def windows(self, node: Node, axis: int, extent: int) -> Node:
        """Every run of `extent` neighbours along an axis, on a new last axis."""
        shape = (*node.shape[:axis], node.shape[axis] - extent + 1, *node.shape[axis + 1 :], extent)
        return self.make(Op.WINDOWS, (node,), shape, node.dtype, axis)

    def concatenate(self, pieces: Sequence[Node], axis: int) -> Node:
        first, *rest = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
        if not rest:
            return first
        shape = (*first.shape[:axis], sum(piece.shape[axis] for piece in pieces), *first.shape[axis + 1 :])
        return self.make(Op.CONCATENATE, (first, *rest), shape, first.dtype, axis)

    def matmul(self, a: Node, b: Node, dtype: DType) -> Node:
        """The product, unrounded. Its operands may be of any float dtypes."""
        shape = product_shape(a.shape, b.shape)
        if a.size == 0 or b.size == 0:
            return self.constant(0, working_dtype(dtype), shape)
        return self.make(Op.MATMUL, (a, b), shape, working_dtype(dtype))

    def update(self, base: Node, ranges: Sequence[Slice | range], value: Node) -> Node:
        """`base` with a slice replaced by `value`, which is of its dtype and broadcasts to it."""
        slices = tuple(map(Slice.of, ranges))
        value = self.broadcast(value, tuple(chosen.extent for chosen in slices))
        if value.size == 0:
            return base
        if same(value.size, base.size):
            return self.slice(value, [Slice.whole(x.extent, backwards=x.step < 0) for x in slices])
        return self.make(Op.UPDATE, (base, value), base.shape, base.dtype, slices)

    def gather(self, table: Node, axes: Sequence[int], indices: Sequence[Node], wraps: bool = True) -> Node:
        """The elements of `table` at an index on each of `axes`. The indices broadcast against each other."""
        if table.op is Op.CAST:  # so that only what is picked is converted
            return self.cast(self.gather(table.inputs[0], axes, indices, wraps), table.dtype)
        indices, shape = self._picked(table, axes, [self.cast(index, INT64) for index in indices])
        return self.make(Op.GATHER, (table, *indices), shape, table.dtype, Indexing(tuple(axes), wraps))

    def scatter(
        self,
        base: Node,
        axes: Sequence[int],
        indices: Sequence[Node],
        values: Node,
        combiner: Op | None = None,
        wraps: bool = True,
    ) -> Node:
        """`base` with `values`, of its dtype, put in or combined where that gather would read."""
        indices, shape = self._picked(base, axes, indices)
        if 0 in shape:
            return base
        inputs = base, self.broadcast(values, shape), *indices
        return self.make(Op.SCATTER, inputs, base.shape, base.dtype, Indexing(tuple(axes), wraps, combiner))

    def _picked(self, table: Node, axes: Sequence[int], indices: Sequence[Node]) -> tuple[list[Node], Shape]:
        shape = broadcast_shapes(*(index.shape for index in indices))
        if 0 not in shape and any(table.shape[axis] == 0 for axis in axes):
            raise BadIndexError(f"no index is within an empty axis of shape {list(table.shape)}")
        others = tuple(extent for axis, extent in enumerate(table.shape) if axis not in axes)
        return [self.broadcast(index, shape) for index in indices], shape + others

    def scan(self, reduction: Op, node: Node, axis: int) -> Node:
        if node.shape[axis] <= 1:
            return node
        return self.make(Op.SCAN, (node,), node.shape, node.dtype, (reduction, axis))


def _holds(dtype: DType, count: int) -> bool:
    """Whether every integer below `count` is a value of a type that kernels compute in."""
    if dtype.kind in "iu":
        return at_most(count - 1, int(np.iinfo(dtype).max))
    return dtype in FLOATS and dtype == working_dtype(dtype) and count <= 2 << np.finfo(dtype).nmant


def _takes_all(chosen: Slice, extent: int) -> bool:
    return same(chosen.extent, extent) and (chosen.step == 1 or extent <= 1)


def on_axis(shape: Shape, axis: int, chosen: Slice) -> list[Slice]:
    return [chosen if i == axis else Slice.whole(extent) for i, extent in enumerate(shape)]


def spans(concatenation: Node) -> list[Slice]:
    """Where each piece lies along the joined axis."""
    extents = [piece.shape[concatenation.attribute] for piece in concatenation.inputs]
    return list(map(Slice, accumulate(extents, initial=0), extents))


class Graph:
    """The nodes that some outputs need, each after its inputs."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = tuple(outputs)
        # The largest output comes last: the partition works backwards, and lets smaller ones join it.
        pending = sorted(outputs, key=lambda node: typical(node.size))[::-1]
        ordered: dict[Node, None] = {}
        entered: set[Node] = set()
        while pending:
            if pending[-1] in entered:
                ordered[pending.pop()] = None
            else:
                entered.add(pending[-1])
                pending += [node for node in reversed(pending[-1].inputs) if node not in entered]
        self.nodes = list(ordered)

    def rewrite(self, rule: Callable[[Nodes, Node, Sequence[bool]], Node]) -> "Graph":
        """Rebuild from the inputs on. `rule` gets each rebuilt node, and which inputs nothing else uses."""
        users = Counter([*self.outputs, *(source for node in self.nodes for source in set(node.inputs))])
        nodes = Nodes()
        rebuilt: dict[Node, Node] = {}
        for node in self.nodes:
            copy = nodes.make(
                node.op, [rebuilt[x] for x in node.inputs], node.shape, node.dtype, node.attribute
            )
            rebuilt[node] = rule(nodes, copy, [users[source] == 1 for source in node.inputs])
        return Graph([rebuilt[node] for node in self.outputs])

    def at(self, sizes: Mapping[Dim, int]) -> "Graph":
        """With numbers, or other sizes, in place of its dimensions."""
        nodes = Nodes()
        rebuilt: dict[Node, Node] = {}
        for node in self.nodes:
            shape, attribute = substituted((node.shape, node.attribute), sizes)
            if node.op is Op.CONSTANT:
                rebuilt[node] = nodes.constant(attribute, node.dtype)
            else:
                inputs = [rebuilt[x] for x in node.inputs]
                rebuilt[node] = nodes.make(node.op, inputs, shape, node.dtype, attribute)
        return Graph([rebuilt[node] for node in self.outputs])

    def listing(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            words = [names[source] for source in node.inputs]
            words += [] if node.attribute is None else [str(node.attribute)]
            lines.append(f"  {names[node]}: {node.dtype}{list(node.shape)} = {node.op} {', '.join(words)}")
        return "\n".join([*lines, "  return " + ", ".join(names[node] for node in self.outputs)])
