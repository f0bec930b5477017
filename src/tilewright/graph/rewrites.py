"""The passes over a tensor graph that prepare it for partition."""

from collections.abc import Sequence

from tilewright.graph.nodes import Graph, Node, Nodes, spans
from tilewright.ir.dtypes import FLOATS, working_dtype
from tilewright.ir.ops import ELEMENTWISE, VIEWS, Op

# Sinking repeats a chain for each piece, so it is for the few pieces of a rotation, not for long lists.
MAX_SUNK_PIECES = 4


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
    base = node
    while base.op in VIEWS:
        base = base.inputs[0]
    return node if base.op in (Op.INPUT, Op.ARRAY) and node.dtype in FLOATS else None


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
