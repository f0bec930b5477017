"""The passes over a tensor graph that prepare it for partition."""

from collections.abc import Sequence
from itertools import accumulate

from tilewright.graph.nodes import Graph, Node, Nodes, spans
from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT32, FLOATS, INT32, INT64, working_dtype
from tilewright.ir.ops import ELEMENTWISE, VIEWS, Op
from tilewright.ir.sizes import Size, same
from tilewright.ir.slices import Slice

# Sinking repeats a chain for each piece, so it is for the few pieces of a rotation, not for long lists.
MAX_SUNK_PIECES = 4


def narrow_factors(graph: Graph) -> Graph:
    """Round the float32 factors of products to bfloat16. Sums, and all else, stay as they are."""

    def narrowed(nodes: Nodes, node: Node) -> Node:
        """Behind its views, where the kernel that makes the factor can round it. A slice may be small."""
        if node.dtype != FLOAT32:
            return node
        if node.op in VIEWS and node.op is not Op.SLICE:
            source = narrowed(nodes, node.inputs[0])
            return nodes.make(node.op, [source], node.shape, BFLOAT16, node.attribute)
        return nodes.cast(node, BFLOAT16)

    def rule(nodes: Nodes, node: Node, is_private: Sequence[bool]) -> Node:
        if node.op is not Op.MATMUL or node.dtype != FLOAT32:
            return node
        return nodes.matmul(narrowed(nodes, node.inputs[0]), narrowed(nodes, node.inputs[1]), FLOAT32)

    return graph.rewrite(rule)


def fold_into_matmul(graph: Graph) -> Graph:
    """Let a product's kernel add a bias that is already in memory, and round its own result."""

    def rule(nodes: Nodes, node: Node, is_private: Sequence[bool]) -> Node:
        for position, product in enumerate(node.inputs):
            if (
                product.op is not Op.MATMUL
                or not is_private[position]
                or product.dtype != node.inputs[0].dtype
            ):
                continue
            is_unrounded = product.dtype == working_dtype(product.dtype)
            if node.op is Op.CAST and is_unrounded and working_dtype(node.dtype) == product.dtype:
                return nodes.make(Op.MATMUL, product.inputs, node.shape, node.dtype)
            if (
                node.op is Op.ADD
                and len(product.inputs) == 2
                and (bias := _stored(node.inputs[1 - position]))
            ):
                return nodes.make(Op.MATMUL, (*product.inputs, bias), node.shape, node.dtype)
        return node

    return graph.rewrite(rule)


def _stored(node: Node) -> Node | None:
    """The view of an argument that `node` is, give or take a broadcast and a widening to float32."""
    while node.op is Op.BROADCAST or (
        node.op is Op.CAST and working_dtype(node.inputs[0].dtype) == node.dtype
    ):
        node = node.inputs[0]
    return node if _base(node).op in (Op.INPUT, Op.ARRAY) and node.dtype in (*FLOATS, INT32) else None


def _base(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def drop_true_conditions(graph: Graph) -> Graph:
    """No position is negative. transformers asks, and so gives a mask of the keys an axis for the queries."""

    def rule(nodes: Nodes, node: Node, is_private: Sequence[bool]) -> Node:
        match node.op, node.inputs:
            case Op.LESS_EQUAL, (low, x) if _is_all(low, 0) and _is_position(x):
                return nodes.constant(True, BOOL, node.shape)
            case Op.AND, (x, y) if node.dtype == BOOL and (_is_all(x, True) or _is_all(y, True)):
                return y if _is_all(x, True) else x
            case Op.WHERE, (condition, x, _) if _is_all(condition, True):
                return x
        return node

    return graph.rewrite(rule) if any(node.op is Op.IOTA for node in graph.nodes) else graph


def _is_all(node: Node, number: int) -> bool:
    return (base := _base(node)).op is Op.CONSTANT and same(base.attribute, int(number))


def _is_position(node: Node) -> bool:
    while (node := _base(node)).op is Op.ADD and _is_all(node.inputs[1], 0):
        node = node.inputs[0]
    return node.op is Op.IOTA and node.dtype == INT64


def join_updates(graph: Graph) -> Graph:
    """A new array that is filled slice by slice along one axis is a concatenation of what was written."""
    # For an update of a new array whose earlier versions nobody reads: the axis, and how much is written.
    filled: dict[Node, tuple[int, int]] = {}

    def rule(nodes: Nodes, node: Node, is_private: Sequence[bool]) -> Node:
        if node.op is not Op.UPDATE or (axis := _only_cut_axis(node)) is None:
            return node
        base = node.inputs[0]
        is_new = base.op is Op.BROADCAST and base.inputs[0].op is Op.CONSTANT
        if not is_new and not (is_private[0] and base in filled and filled[base][0] == axis):
            return node
        count = node.attribute[axis].extent + (0 if is_new else filled[base][1])
        filled[node] = axis, count
        return (count == node.shape[axis] and _joined(nodes, node, axis)) or node

    return graph.rewrite(rule)


def _only_cut_axis(update: Node) -> int | None:
    wholes = map(Slice.whole, update.shape)
    cut = [axis for axis, whole in enumerate(wholes) if not same(update.attribute[axis], whole)]
    is_fixed = len(cut) == 1 and Size not in map(type, (update.shape[cut[0]], *update.attribute[cut[0]]))
    return cut[0] if is_fixed else None


def _joined(nodes: Nodes, update: Node, axis: int) -> Node | None:
    """None unless the slices lie end to end, or interleave evenly."""
    shape, written = update.shape, []
    while update.op is Op.UPDATE:
        written.append((update.attribute[axis], update.inputs[1]))
        update = update.inputs[0]
    slices, pieces = zip(*sorted(written, key=lambda pair: pair[0].start), strict=True)
    ends = accumulate(chosen.extent for chosen in slices)
    if all(x.last + 1 == x.start + x.extent == end for x, end in zip(slices, ends, strict=True)):
        return nodes.concatenate(pieces, axis)
    if any(x != Slice(start, shape[axis] // len(slices), len(slices)) for start, x in enumerate(slices)):
        return None
    lanes = [nodes.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])) for x in pieces]
    return nodes.reshape(nodes.concatenate(lanes, axis + 1), shape)


def sink_concatenates(graph: Graph) -> Graph:
    """f(concatenate(a, b), y) becomes concatenate(f(a, y[:n]), f(b, y[n:])).

    A concatenation that comes last costs nothing, as each piece is stored straight into its place.
    A reshape on the way, as after `stack`, sinks with it.
    """

    def rule(nodes: Nodes, node: Node, is_private: Sequence[bool]) -> Node:
        for source, private in zip(node.inputs, is_private, strict=True):
            joined = source.inputs[0] if source.op is Op.RESHAPE else source
            if node.op not in ELEMENTWISE or not private or joined.op is not Op.CONCATENATE:
                continue
            if len(joined.inputs) <= MAX_SUNK_PIECES:
                operands = [nodes.reshape(operand, joined.shape) for operand in node.inputs]
                cuts = [
                    [nodes.slice_axis(x, joined.attribute, span) for x in operands] for span in spans(joined)
                ]
                pieces = [nodes.make(node.op, cut, cut[0].shape, node.dtype) for cut in cuts]
                return nodes.reshape(nodes.concatenate(pieces, joined.attribute), node.shape)
        return node

    return graph.rewrite(rule)
