"""An exported graph in the form that the rules take: known operators, and no writes but plain assignments."""

from collections.abc import Iterator

import torch
from torch import fx
from torch.export import ExportedProgram

from tilewright.torch_backend.eligibility import WRITE, aten, shares_memory
from tilewright.torch_backend.rules import EXPORT_RULES, RULES, SIZE_RULES

TRANSLATED = {*RULES, *EXPORT_RULES, *SIZE_RULES}
# What these assert was checked while tracing, or is among the ranges.
IDLE = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)
# For a view that can be assigned to, the operator that puts its new content into its base.
SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


def is_known(target: object) -> bool:
    """What is no operator is Python's arithmetic on sizes."""
    is_operator = isinstance(target, torch._ops.OperatorBase)
    return not is_operator or target in TRANSLATED or target in (*IDLE, aten._assert_scalar.default)


def translatable(exported: ExportedProgram) -> ExportedProgram:
    """PyTorch can bring a program into that form, but it takes minutes over a language model's sizes."""
    calls = {node.target for node in exported.graph.nodes if node.op == "call_function"}
    writes = {x for x in calls if isinstance(x, torch._ops.OpOverload) and x._schema.is_mutable}
    if all(map(is_known, calls)) and writes <= {WRITE} and _assigns_plainly(exported.graph):
        return exported
    table = torch.export.default_decompositions()
    for op in (*RULES, *EXPORT_RULES):
        table.pop(op, None)
    return exported.run_decompositions(table)


def assignments(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each `copy_`, the tensor of which it writes a part."""
    found = {}
    for write in graph.find_nodes(op="call_function", target=WRITE):
        base = write.args[0]
        while base.target in SCATTERS:
            base = base.args[0]
        found[write] = base
    return found


def _assigns_plainly(graph: fx.Graph) -> bool:
    """Whether each write is into an input, and no view that was taken before it is read after it."""
    times = {node: time for time, node in enumerate(graph.nodes)}
    return all(
        base.op == "placeholder"
        and not any(
            times[view] <= times[write] < times[user] for view in _views_of(base) for user in view.users
        )
        for write, base in assignments(graph).items()
    )


def _views_of(tensor: fx.Node) -> Iterator[fx.Node]:
    for user in tensor.users:
        if (shares_memory(user) or user.target is WRITE) and user.args[0] is tensor:
            yield user
            yield from _views_of(user)
