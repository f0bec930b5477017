"""Preparing a graph so that a write into one of its inputs costs only the part that is written.

AOTAutograd computes each new content whole, and ends the graph by copying them into the inputs. A region that
holds both the computation and the copy does it in place.
"""

import operator
from collections.abc import Callable, Iterator

from torch import fx
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils.checkpoint import CheckpointPolicy

from tilewright.torch_backend.eligibility import WRITE, aten, depends_on_strides, shares_memory
from tilewright.torch_backend.symbols import hint

# The arguments that say where a part lies, and have no bearing on its shape.
_READ_POSITIONS = {aten.select.int: (2,), aten.narrow.default: (2,)}
_WRITE_POSITIONS = {aten.select_scatter.default: (3,), aten.slice_scatter.default: (3, 4)}


def write_early(graph: fx.Graph) -> None:
    """Move each copy up to where the old content is last read, and let what follows read the input."""
    for write in graph.find_nodes(op="call_function", target=WRITE):
        destination, content = write.args[:2]
        last = max(
            content,
            *(x for alias in _aliases(destination) for x in alias.users if x is not write),
            destination,
        )
        if last > write or last.op != "call_function":
            continue
        while last.next.target is operator.getitem:
            last = last.next
        if last.next is not write:
            last.append(write)
        if _layout(content) == _layout(destination):
            for user in [user for user in content.users if user > write and _is_transient(user)]:
                user.replace_input_with(content, write)


def partitioner_for(captured: fx.Graph) -> Callable[..., object]:
    """What splits a training graph in two. A write that autograd records does not show in that graph."""
    inputs = (node.meta.get("example_value") for node in captured.find_nodes(op="placeholder"))
    recorded = (x for x in inputs if getattr(x, "requires_grad", False) and not x.is_inference())
    is_written = any(x._version for x in recorded)
    partitioner: Callable[..., object] = default_partition if is_written else _recompute_what_fuses
    return partitioner


def _recompute_what_fuses(joint: fx.GraphModule, inputs: object, **settings: object) -> object:
    """But for what reads an input that is then written, as the backward pass would find the new content."""
    for write in joint.graph.find_nodes(op="call_function", target=WRITE):
        for reader in (user for alias in _aliases(write.args[0]) for user in alias.users):
            if reader is not write and not shares_memory(reader):
                reader.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return min_cut_rematerialization_partition(joint, inputs, **settings)


def narrow_moving_slices(graph: fx.Graph) -> None:
    """Give a slice whose start is a symbol its fixed length, so that one plan may serve every start."""
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if len(node.args) == 4 and isinstance(start := node.args[2], fx.Node):
            x, dim, _, _ = node.args
            length = node.meta["val"].shape[dim]
            if is_concrete_int(length) and (hint(start.meta["val"]) or 0) >= 0:
                node.target, node.args = aten.narrow.default, (x, dim, start, int(length))


def is_position(number: fx.Node) -> bool:
    """Whether a number only says where to write and to read, so that plans need not depend on it.

    One that only reads stays part of the plan: as a view, what it selects is never copied.
    """
    slots = _READ_POSITIONS | _WRITE_POSITIONS
    return any(user.target in _WRITE_POSITIONS for user in number.users) and all(
        number in user.args
        and all(x is not number or i in slots.get(user.target, ()) for i, x in enumerate(user.args))
        for user in number.users
    )


def _aliases(node: fx.Node) -> Iterator[fx.Node]:
    yield node
    for user in filter(shares_memory, node.users):
        yield from _aliases(user)


def _is_transient(user: fx.Node) -> bool:
    """Whether a user needs only its argument's values, and hands its memory neither to the caller nor on."""
    views = list(_aliases(user)) if shares_memory(user) else []
    ends = [user, *(reader for view in views for reader in view.users)]
    return not any(end.target is WRITE or depends_on_strides(end) for end in ends)


def _layout(node: fx.Node) -> str:
    """As text, since comparing symbols would add guards."""
    tensor = node.meta["val"]
    return repr((tensor.dtype, tensor.shape, tensor.stride()))
