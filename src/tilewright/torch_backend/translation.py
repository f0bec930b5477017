"""From a region and the layouts of its inputs to a schedule of kernels."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from tilewright.compiler.pipeline import Compiled, compile_request
from tilewright.compiler.request import Request
from tilewright.frontends.numpy import Trace, Tracer
from tilewright.frontends.numpy.formulas import trace_function
from tilewright.ir.backend import Backend, Options
from tilewright.ir.dtypes import FLOAT32, as_dtype
from tilewright.ir.errors import Error, InternalError, UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_overlap_itself
from tilewright.ir.program import Scalar
from tilewright.torch_backend.eligibility import (
    WRITE,
    advantage_of_pytorch,
    is_view,
    memory_order,
    tensors_of,
)
from tilewright.torch_backend.rules import RULES, Context


class Refusal(Exception):
    """Some of a region's nodes are for PyTorch to run, at these sizes or on this target."""

    def __init__(self, reasons: Mapping[fx.Node, str]) -> None:
        self.reasons = reasons


def translate(
    region: fx.Graph,
    layouts: Sequence[Layout],
    numbers: Sequence[Scalar],
    positions: Sequence[int],
    backend: Backend,
) -> Compiled:
    """Plan a region for the target, or raise a `Refusal`. The numbers at `positions` come with each call."""
    inputs, results = region.find_nodes(op="placeholder"), region.output_node().args[0]
    orders = [memory_order(node.meta["val"]) for node in results]
    writes = {node: inputs.index(node.args[0]) for node in writes_of(region)}
    scalars = tuple(numbers[position] for position in positions)
    values: dict[fx.Node, Any] = {}

    def formula(trace: Trace) -> list[Tracer]:
        moving = dict(zip(positions, map(trace.lift, trace.symbols), strict=True))
        values.update(
            zip(inputs, [*trace.inputs, *(moving.get(*pair) for pair in enumerate(numbers))], strict=True)
        )
        _trace_region(trace, region, values, is_host=backend.is_host)
        fresh = [values[node].transpose(order) for node, order in zip(results, orders, strict=True)]
        return fresh + [values[node] for node in writes]

    if overlapping := [node for node, position in writes.items() if may_overlap_itself(layouts[position])]:
        raise Refusal(dict.fromkeys(overlapping, "its elements share memory"))
    try:
        traced = trace_function(formula, layouts, scalars)
        traced = traced._replace(pack_results=list, memory_orders=orders, written=[*writes.values()])
        compiled = compile_request(
            lambda _: traced, Request(tuple(layouts), scalars=scalars), backend, Options()
        )
    except UnsupportedError as error:
        work = work_of(region)
        reasons = {node: reason for node in work if (reason := _refusal_of(node, values, backend))}
        raise Refusal(reasons or dict.fromkeys(work, str(error))) from None
    # Nothing keeps a written input apart from the others, so each call has to look.
    return compiled._replace(convention=compiled.convention._replace(kept_apart=()))


def work_of(region: fx.Graph) -> list[fx.Node]:
    """The operators that compute or copy something."""
    return [node for node in region.nodes if node.target in RULES and not is_view(node)]


def writes_of(region: fx.Graph) -> list[fx.Node]:
    return list(region.find_nodes(op="call_function", target=WRITE))


def _trace_region(trace: Trace, region: fx.Graph, values: dict[fx.Node, Any], *, is_host: bool) -> None:
    reasons = {}
    for node in region.nodes:
        if node.op != "call_function":
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if is_host and (reason := advantage_of_pytorch(node.target, args)):
            reasons[node] = reason
        try:
            values[node] = _apply(trace, node, args, kwargs)
        except InternalError:
            raise
        except Error as error:  # if the arguments are at fault, PyTorch will say so in its own words
            # Tracing cannot go on. Without its like, a loop's refusals would nest one region each.
            reasons |= dict.fromkeys(_like_calls(node), str(error))
            break
    if reasons:
        raise Refusal(reasons)


def _like_calls(node: fx.Node) -> list[fx.Node]:
    """The calls of this operator with the same numbers, shapes and dtypes, this one included."""

    def arguments(call: fx.Node) -> str:
        return repr(fx.map_arg((call.args, call.kwargs), lambda source: source.meta["val"]))

    wanted = arguments(node)
    calls = node.graph.find_nodes(op="call_function", target=node.target)
    return [call for call in calls if arguments(call) == wanted]


def _apply(trace: Trace, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A node's value. Its dtype is the one that PyTorch found while tracing, so promotion is PyTorch's."""
    if node.target is operator.getitem:
        return operator.getitem(*args)
    context = Context(trace, as_dtype(tensors_of(node)[0].dtype))
    result = RULES[node.target](context, *args, **kwargs)
    if isinstance(result, Tracer):
        return context.result(result)
    if any(user.target is operator.getitem and user.args[1] >= len(result) for user in node.users):
        raise UnsupportedError("it leaves notes for its gradient, in a form of PyTorch's own")
    return [
        None if traced is None else Context(trace, as_dtype(traced.dtype)).result(value)
        for traced, value in zip(node.meta["val"], result, strict=False)
    ]


def _refusal_of(node: fx.Node, values: Mapping[fx.Node, Any], backend: Backend) -> str | None:
    """What the target has against this node alone, on dense arguments."""
    tensors = [source for source in node.all_input_nodes if isinstance(values[source], Tracer)]

    def formula(trace: Trace) -> Any:
        inputs = {**values, **dict(zip(tensors, trace.inputs, strict=True))}
        result = _apply(trace, node, *fx.map_arg((node.args, node.kwargs), inputs.__getitem__))
        # A plain copy takes any dtype, but in its region it may be part of a fused kernel.
        return (result, result.astype(FLOAT32)) if isinstance(result, Tracer) else result

    try:
        layouts = tuple(Layout.dense(values[x].shape, values[x].dtype) for x in tensors)
        compile_request(lambda _: trace_function(formula, layouts, ()), Request(layouts), backend, Options())
    except UnsupportedError as error:
        return str(error)
    return None
