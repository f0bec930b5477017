"""Products that recover their operands' batch axes.

PyTorch's `bmm` has one, so both operands are first expanded and copied into that shape. Undoing this leaves
views, and a product reads those where they lie: a shared operand once, and split heads with no transpose.
"""

import itertools
import operator

from tilewright.frontends.numpy import Tracer
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import FLOATS, working_dtype
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Shape
from tilewright.ir.ops import ELEMENTWISE, Op
from tilewright.library.traced import rounded


def product(a: Tracer, b: Tracer) -> Tracer:
    """a @ b in the working precision, for equal batch shapes. 16-bit operands are rounded, as in memory."""
    if a.dtype not in FLOATS:
        raise UnsupportedError(f"a product of {a.dtype}")
    nodes, dtype, left, right = a.trace.nodes, working_dtype(a.dtype), rounded(a).node, rounded(b).node
    if a.ndim < 3 or not a.size or not b.size:
        return Tracer(a.trace, nodes.matmul(left, right, dtype), dtype)
    left, right = _unflattened(nodes, left), _unflattened(nodes, right)
    batch = _refinement(left.shape[:-2], right.shape[:-2])
    left, right = (nodes.reshape(x, batch + x.shape[-2:]) for x in (left, right))
    return Tracer(a.trace, nodes.matmul(left, right, dtype), dtype).reshape(*a.shape[:-1], b.shape[-1])


def _unflattened(nodes: Nodes, node: Node) -> Node:
    """The same matrices in the same order, with the batch axes that they had before any were merged.

    Casts and arithmetic with a constant move to before the repetition, so that they see each element once.
    """
    steps, is_transposed, base = [], False, node
    while True:
        rank = len(base.shape)
        if base.op is Op.TRANSPOSE and base.attribute == (*range(rank - 2), rank - 1, rank - 2):
            is_transposed = not is_transposed
        elif base.op in ELEMENTWISE and all(map(_is_constant, base.inputs[1:])):
            steps.append(base)
        elif base.op is not Op.RESHAPE or base.inputs[0].shape[-2:] != base.shape[-2:]:
            break
        base = base.inputs[0]
    value = base.inputs[0] if base.op is Op.BROADCAST else base
    for step in reversed(steps):
        constants = [nodes.broadcast(x.inputs[0], value.shape) for x in step.inputs[1:]]
        value = nodes.make(step.op, [value, *constants], value.shape, step.dtype)
    value, rank = nodes.broadcast(value, base.shape), len(base.shape)
    return nodes.transpose(value, (*range(rank - 2), rank - 1, rank - 2)) if is_transposed else value


def _is_constant(node: Node) -> bool:
    return node.op is Op.BROADCAST and node.inputs[0].op is Op.CONSTANT


def _refinement(first: Shape, second: Shape) -> Shape:
    """The shape that both come from by merging axes. If there is none, the second."""
    counts = sorted(
        {1, *itertools.accumulate(first, operator.mul), *itertools.accumulate(second, operator.mul)}
    )
    if any(larger % smaller for smaller, larger in itertools.pairwise(counts)):
        return second
    return tuple(larger // smaller for smaller, larger in itertools.pairwise(counts))
