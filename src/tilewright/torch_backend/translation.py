"""From ATen operators to the graph that the compiler takes."""

import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias, cast

from torch import fx

from tilewright.compiler.pipeline import compile_request
from tilewright.compiler.request import Request
from tilewright.frontends.numpy import Trace, Tracer
from tilewright.frontends.numpy.formulas import Traced, trace_function
from tilewright.ir.backend import Backend, Options
from tilewright.ir.constants import Constant
from tilewright.ir.dtypes import FLOAT32, as_dtype
from tilewright.ir.errors import Error, InternalError, UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_overlap_itself
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import SizeNeeded, learnt, pinned
from tilewright.torch_backend.eligibility import WRITE, advantage_of_pytorch, is_view
from tilewright.torch_backend.rules import EXPORT_RULES, RULES, SIZE_RULES, Context

Value: TypeAlias = Tracer | Scalar | Sequence[Tracer | None] | None
Values: TypeAlias = dict[fx.Node, Value]


class Refusal(Exception):
    """Some of a region's nodes are for PyTorch to run, on this target and at the sizes `within`."""

    def __init__(self, reasons: Mapping[fx.Node, str]) -> None:
        self.reasons = reasons
        self.within = learnt()


class Translation:
    """A region's front end. A request's statics are its numbers, with None for those that come as scalars.

    `constants` stand for some of its placeholders, by position. Those are no inputs of a request.
    """

    def __init__(self, region: fx.Graph, backend: Backend, constants: Mapping[int, Constant]) -> None:
        self._region = region
        self._backend = backend
        placeholders = region.find_nodes(op="placeholder")
        self._constants = {placeholders[position]: constant for position, constant in constants.items()}
        self.inputs = [node for node in placeholders if node not in self._constants]
        writes = region.find_nodes(op="call_function", target=WRITE)
        # Which input each of them writes.
        self.writes = {node: self.inputs.index(node.args[0]) for node in writes}

    def __call__(self, request: Request, values: Values | None = None) -> Traced:
        values, results = {} if values is None else values, self._region.output_node().args[0]
        orders = [node.meta["val"].order for node in results]

        def formula(trace: Trace) -> list[Tracer]:
            scalars = map(trace.lift, trace.symbols)
            numbers = [
                next(scalars) if x is None else x for x in cast(Sequence[Scalar | None], request.statics)
            ]
            values.update(zip(self.inputs, [*trace.inputs, *numbers], strict=True))
            values.update((node, trace.lift(constant)) for node, constant in self._constants.items())
            self._trace(trace, values)
            fresh = [
                cast(Tracer, values[x]).transpose(order) for x, order in zip(results, orders, strict=True)
            ]
            return fresh + [cast(Tracer, values[node]) for node in self.writes]

        if spoilt := [node for node, at in self.writes.items() if may_overlap_itself(request.inputs[at])]:
            raise Refusal(dict.fromkeys(spoilt, "its elements share memory"))
        traced = trace_function(formula, request.inputs, request.scalars)
        # Its scalars are integers that go to the kernels as they come.
        return Traced(traced.graph, traced.arrays, None, list, orders, tuple(self.writes.values()))

    def _trace(self, trace: Trace, values: Values) -> None:
        reasons = {}
        for node in self._region.nodes:
            if node.op != "call_function":
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if self._backend.is_host and (reason := advantage_of_pytorch(node.target, args)):
                reasons[node] = reason
            try:
                values[node] = value_of(trace, node, args, kwargs)
            except InternalError:
                raise
            except Error as error:  # if the arguments are at fault, PyTorch will say so in its own words
                # Tracing cannot go on. Without its like, a loop's refusals would nest one region each.
                reasons |= dict.fromkeys(_like_calls(node), str(error))
                break
        if reasons:
            raise Refusal(reasons)

    def blame(self, request: Request, error: UnsupportedError) -> Mapping[fx.Node, str]:
        """The nodes for whose sake the target has refused the region, or all if no one is at fault."""
        self(request, values := Values())
        work = work_of(self._region)
        reasons = {node: reason for node in work if (reason := _refusal_of(node, values, self._backend))}
        return reasons or dict.fromkeys(work, str(error))


def work_of(region: fx.Graph) -> list[fx.Node]:
    """The operators that compute or copy something."""
    return [node for node in region.nodes if node.target in RULES and not is_view(node)]


def value_of(trace: Trace, node: fx.Node, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    """Its dtype is the one that PyTorch found while tracing, so promotion is PyTorch's."""
    if node.target is operator.getitem:
        return cast(Sequence[Tracer], args[0])[node.args[1]]  # type: ignore[no-any-return]
    if node.target in SIZE_RULES:
        return SIZE_RULES[node.target](*args)
    types = node.meta["val"]
    first = next(x for x in types if x is not None) if isinstance(types, list | tuple) else types
    context = Context(trace, as_dtype(first.dtype))
    rule = RULES.get(node.target) or EXPORT_RULES[node.target]
    try:
        result = rule(context, *args, **kwargs)
    except SizeNeeded:  # then the plan is for these very sizes of its arguments
        pinned(fx.node.map_aggregate((args, kwargs), lambda x: x.shape if isinstance(x, Tracer) else x))
        result = rule(context, *args, **kwargs)
    if isinstance(result, Tracer):
        return context.result(result)
    if any(
        user.target is operator.getitem and user.args[1] >= len(result) and user.users for user in node.users
    ):
        raise UnsupportedError("it leaves notes for its gradient, in a form of PyTorch's own")
    return [
        Context(trace, as_dtype(traced.dtype)).result(result[i])
        if traced is not None and i < len(result)
        else None
        for i, traced in enumerate(types)
    ]


def _like_calls(node: fx.Node) -> list[fx.Node]:
    """The calls of this operator with the same numbers, shapes and dtypes, this one included."""

    def arguments(call: fx.Node) -> str:
        return repr(fx.map_arg((call.args, call.kwargs), lambda source: source.meta["val"]))

    wanted = arguments(node)
    calls = node.graph.find_nodes(op="call_function", target=node.target)
    return [call for call in calls if arguments(call) == wanted]


def _refusal_of(node: fx.Node, values: Values, backend: Backend) -> str | None:
    """What the target has against this node alone, on dense arguments."""
    tensors = {source: x for source in node.all_input_nodes if isinstance(x := values[source], Tracer)}
    layouts = tuple(Layout.dense(x.shape, x.dtype) for x in tensors.values())

    def formula(trace: Trace) -> Value:
        inputs = values | dict(zip(tensors, trace.inputs, strict=True))
        result = value_of(trace, node, *fx.map_arg((node.args, node.kwargs), inputs.__getitem__))
        # A plain copy takes any dtype, but in its region it may be part of a fused kernel.
        return (result, result.astype(FLOAT32)) if isinstance(result, Tracer) else result

    try:
        compile_request(lambda _: trace_function(formula, layouts, ()), Request(layouts), backend, Options())
    except UnsupportedError as error:
        return str(error)
    return None
