"""Cutting an ATen graph into regions, which become kernels, and the PyTorch operators between them.

What crosses a region's border is a real tensor with the strides that eager mode gives it. Views never
cross: each region repeats those that it needs, and PyTorch makes any that are wanted outside. So outputs
alias each other and the inputs as they do in eager mode.
"""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import fx

from tilewright.ir.sizes import Size, dims_of
from tilewright.torch_backend.eligibility import WRITE, is_size, is_view
from tilewright.torch_backend.listing import tensors_of


class Cut(NamedTuple):
    """`graph` takes a list of the inputs and empties it, so that each is freed after its last use."""

    graph: fx.Graph
    in_pytorch: list[tuple[str, str]]  # each operator that stays there, and the reason


def cut(
    graph: fx.Graph,
    reason_to_leave: Callable[[fx.Node], str | None],
    adopt: Callable[[fx.Graph], Callable[..., object]],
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
        elif is_size(node) and any(x in views or x in work for x in node.all_input_nodes):
            views.add(node)  # it too costs nothing to repeat, and must not end a region

    outer = _Outer(graph, views)
    for unit in _units(graph, views, work):
        if isinstance(unit, list):
            outer.call_region(unit, adopt)
        else:
            outer.value(unit)
    is_number = {node for node in reasons if isinstance(node.meta.get("val"), int | Size)}
    operators = [(node.target, why) for node, why in reasons.items() if node not in is_number]
    return Cut(
        outer.graph, [(str(op), why) for op, why in operators if isinstance(op, torch._ops.OperatorBase)]
    )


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
            continue
        if region and (waits or node.op == "output" or _may_write(node)):
            yield region
            region, unfinished = [], set()
        yield node


def _may_write(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target._schema.is_mutable)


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
        values = ((node, node.meta.get("val")) for node in self._values)
        self._sizes = {node: size for node, size in values if isinstance(size, Size)}

    def value(self, node: fx.Node) -> fx.Node:
        for missing in _ancestors([node], lambda source: source not in self._values):
            self._values[missing] = self.graph.node_copy(missing, self._values.__getitem__)
        return self._values[node]

    def call_region(self, members: list[fx.Node], adopt: Callable[[fx.Graph], Callable[..., object]]) -> None:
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
        # A size such as (n - 1) // 2 does not tell n, so the graph's own symbols come along.
        needed = set(dims_of([node.meta["val"] for node in inputs]))
        inputs |= dict.fromkeys(node for node, size in self._sizes.items() if size.dims <= needed)
        tensors = [node for node in inputs if tensors_of(node)]
        numbers = [node for node in inputs if not tensors_of(node)]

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
