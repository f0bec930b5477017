"""Cutting an ATen graph into regions, which become kernels, and the PyTorch operators between them.

What crosses a region's border is a real tensor with the strides that eager mode gives it. Views never
cross: each region repeats those that it needs, and PyTorch makes any that are wanted outside. So outputs
alias each other and the inputs as they do in eager mode.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from tilewright.torch_backend.eligibility import WRITE, aten, is_view, memory_order, tensors_of


class Cut(NamedTuple):
    """`graph` takes a list of the inputs and empties it, so that each is freed after its last use."""

    graph: fx.Graph
    in_pytorch: list[tuple[str, str]]  # each operator that stays there, and the reason


def cut(
    graph: fx.Graph,
    reason_to_leave: Callable[[fx.Node], str | None],
    adopt: Callable[[fx.Graph], Callable[..., Any]],
) -> Cut:
    """`adopt` turns a region into a function from a list of tensors and a tuple of numbers to its results."""
    reasons = {
        node: reason
        for node in graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
        if (reason := reason_to_leave(node))
    }
    views, work = set[fx.Node](), set[fx.Node]()
    for node in graph.nodes:
        if node.target is operator.getitem:
            is_ours = node.args[0] in views or node.args[0] in work
        else:
            is_ours = node.op == "call_function" and node not in reasons
        if is_ours:
            (views if is_view(node) else work).add(node)

    outer = _Outer(graph, views)
    for unit in _units(graph, views, work):
        if isinstance(unit, list):
            outer.call_region(unit, adopt)
        else:
            outer.value(unit)
    operators = [(node.target, reason) for node, reason in reasons.items()]
    return Cut(
        outer.graph, [(str(op), why) for op, why in operators if isinstance(op, torch._ops.OperatorBase)]
    )


def structure(region: fx.Graph) -> Hashable:
    """Equal for regions that mean the same, such as a model's layers, which can then share their plans."""
    numbers = {node: _Reference(number) for number, node in enumerate(region.nodes)}

    def describe(node: fx.Node) -> Hashable:
        # The text tells 1 from 1.0 and True, and 0.0 from -0.0.
        arguments = repr(fx.map_arg((node.args, node.kwargs), numbers.__getitem__))
        types = tuple((x.dtype, memory_order(x)) for x in tensors_of(node))
        return node.target if node.op == "call_function" else node.op, arguments, types

    return tuple(map(describe, region.nodes))


class _Reference(NamedTuple):
    number: int


def _units(graph: fx.Graph, views: set[fx.Node], work: set[fx.Node]) -> Iterator[fx.Node | list[fx.Node]]:
    """Regions and other nodes, in an order to run them in. What does not need the open region goes first."""
    region: list[fx.Node] = []
    unfinished: set[fx.Node] = set()  # its members, and views of them
    for node in graph.nodes:
        waits = not unfinished.isdisjoint(node.all_input_nodes)
        if node in views:
            if waits:
                unfinished.add(node)
            continue
        if node in work:
            if node.target is not operator.getitem:
                members = [node, *(user for user in node.users if user.target is operator.getitem)]
                region += members
                unfinished.update(members)
            closes = _ends_block(node, views)
        else:
            closes = waits or node.op == "output" or _may_write(node)
        if closes and region:
            yield region
            region, unfinished = [], set()
        if node not in work:
            yield node


def _may_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


def _ends_block(node: fx.Node, views: set[fx.Node]) -> bool:
    """Whether this is a product with no more columns than terms, whose left operand nothing later reads.

    Nothing fuses across a product, and little is alive after such a one. A cut there costs next to nothing,
    and falls at the same place in each layer of a model.
    """
    if node.target not in (aten.mm.default, aten.addmm.default):
        return False
    rows, weights = node.args[-2:]
    terms, columns = weights.meta["val"].shape
    while rows in views:
        rows = rows.args[0]
    is_narrowing = type(terms) is type(columns) is int and columns <= terms
    return is_narrowing and all(reader <= node for reader in _readers(rows, views))


def _readers(node: fx.Node, views: set[fx.Node]) -> Iterator[fx.Node]:
    """The users of a node, directly or through views."""
    pending = list(node.users)
    while pending:
        if (user := pending.pop()) in views:
            pending += user.users
        else:
            yield user


class _Outer:
    """Builds the graph that calls the regions."""

    def __init__(self, source: fx.Graph, views: set[fx.Node]) -> None:
        self.graph = fx.Graph()
        self._views = views
        inputs = self.graph.placeholder("inputs")
        self._values = {
            node: self.graph.call_function(operator.getitem, (inputs, position))
            for position, node in enumerate(source.find_nodes(op="placeholder"))
        }
        self.graph.call_method("clear", (inputs,))

    def value(self, node: fx.Node) -> fx.Node:
        for missing in _ancestors([node], lambda source: source not in self._values):
            self._values[missing] = self.graph.node_copy(missing, self._values.__getitem__)
        return self._values[node]

    def call_region(self, members: list[fx.Node], adopt: Callable[[fx.Graph], Callable[..., Any]]) -> None:
        inside = set(members)
        writes = [node for node in members if node.target is WRITE]
        results = [
            node
            for node in members
            if node not in writes and not inside.issuperset(_readers(node, self._views))
        ]
        body = _ancestors(results + writes, lambda node: node in inside or node in self._views)
        if not body:
            return
        inside.update(body)
        inputs = dict.fromkeys(x for node in body for x in node.all_input_nodes if x not in inside)
        tensors = [node for node in inputs if isinstance(node.meta["val"], torch.Tensor)]
        numbers = [node for node in inputs if not isinstance(node.meta["val"], torch.Tensor)]

        region, copies = fx.Graph(), {}
        for position, node in enumerate([*tensors, *numbers]):
            copies[node] = region.placeholder(f"input_{position}")
            copies[node].meta["val"] = node.meta["val"]
        for node in body:
            copies[node] = region.node_copy(node, copies.__getitem__)
        region.output([copies[node] for node in results])

        arguments = [*map(self.value, tensors)], (*map(self.value, numbers),)
        call = self.graph.call_function(adopt(region), arguments)
        for position, node in enumerate(results):
            self._values[node] = self.graph.call_function(operator.getitem, (call, position))
        self._values |= {write: self.value(write.args[0]) for write in writes}


def _ancestors(nodes: list[fx.Node], belongs: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """Those of the nodes that belong, and all that they come from through such nodes, in graph order."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and belongs(node):
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)
