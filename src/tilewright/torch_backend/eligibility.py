"""Which nodes of an ATen graph become kernels, and why the others are left to PyTorch."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tilewright.ir.sizes import Size
from tilewright.torch_backend.listing import tensors_of
from tilewright.torch_backend.rules import RULES, SIZE_RULES

aten = torch.ops.aten

DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)

WRITE = aten.copy_.default  # how a graph updates one of its inputs
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
# For attention's gradients we keep all the scores in memory, and PyTorch only a block of them.
MAX_SCORES = 2 << 20


def is_view(node: fx.Node) -> bool:
    """Whether the node only gives another shape to its first argument's memory."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target in RULES and (node.target.is_view or node.target is aten._unsafe_view.default)


def is_size(node: fx.Node) -> bool:
    """Whether the node is integer arithmetic that a trace can do."""
    return node.target in SIZE_RULES and isinstance(node.meta.get("val"), int | Size)


def npu_of_graph(graph: fx.Graph) -> torch.device | None:
    """The NPU that a graph's kernels run on: the first that it uses."""
    return next((x.device for node in graph.nodes for x in tensors_of(node) if x.device.type == "npu"), None)


def obstacle(node: fx.Node, npu: torch.device | None) -> str | None:
    """Why no kernel can compute this node, whatever its sizes turn out to be."""
    if node.target not in RULES:
        return "not translated"
    results = tensors_of(node)
    if not results or any(source.meta.get("val") is None for source in node.all_input_nodes):
        return "its types are unknown"
    for tensor in itertools.chain(results, *map(tensors_of, node.all_input_nodes)):
        is_here = tensor.device == npu if npu else tensor.device.type == "cpu"
        if not is_here or not tensor.is_strided:
            return f"not a dense {npu or 'CPU'} tensor"
        if tensor.dtype not in DTYPES:
            return f"dtype {tensor.dtype}"
        if tensor.order is None:
            return "a size depends on data"
    if any(isinstance(value, complex) for value in (*node.args, *node.kwargs.values())):
        return "a complex number"
    if node.target is WRITE and node.args[0].op != "placeholder":
        return "it writes into something other than an input"
    if (
        not is_view(node)
        and node.target is not WRITE
        and not all(x.is_dense for x in results)
        and _shows_its_strides(node)
    ):
        return "its result has gaps"
    return None


def shares_memory(node: fx.Node) -> bool:
    """Whether a node's result may be a view of an argument, with a rule or without."""
    return node.target in (operator.getitem, aten._unsafe_view.default) or getattr(
        node.target, "is_view", False
    )


def depends_on_strides(node: fx.Node) -> bool:
    """Whether a user could tell its argument from another tensor of the same values."""
    return node.op == "output" or "as_strided" in str(node.target)


def _shows_its_strides(node: fx.Node) -> bool:
    """A write into a view is traced as operators that inherit its gaps, which may never be seen."""
    pending, seen = [node], set[fx.Node]()
    while pending:
        for user in pending.pop().users.keys() - seen:
            if depends_on_strides(user):
                return True
            seen.add(user)
            if user.target is not WRITE and (
                shares_memory(user) or not all(x.is_dense for x in tensors_of(user))
            ):
                pending.append(user)
    return False


def advantage_of_pytorch(target: Any, arguments: Sequence[Any]) -> str | None:
    """Why PyTorch's own CPU operator is the better one for arguments of these sizes."""
    if target is _ATTENTION_BACKWARD:
        query, key = arguments[1:3]
        if math.prod(query.shape[:-1]) * key.shape[-2] > MAX_SCORES:
            return "the gradients of long attention are faster in blocks"
    return None


def foreseen_advantage(node: fx.Node) -> str | None:
    """The same before any call, if the sizes are fixed. That spares each call a region within a region."""
    if any(
        type(n) is not int for source in node.all_input_nodes for x in tensors_of(source) for n in x.shape
    ):
        return None
    return advantage_of_pytorch(node.target, fx.map_arg(node.args, lambda source: source.meta["val"]))
