"""A `torch.export` program as a model. All of it becomes one program, and nothing is left to PyTorch."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from tilewright.api.models import Model, SizesRefused, Slot, Tree, count_layout, plain
from tilewright.compiler.request import Request
from tilewright.frontends.numpy import Trace, Tracer
from tilewright.frontends.numpy.formulas import Traced, trace_function
from tilewright.frontends.numpy.trace import contents_of
from tilewright.ir.constants import Constant
from tilewright.ir.dtypes import as_dtype
from tilewright.ir.errors import Error, InternalError, UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import MAX_DIM, Pattern, SizeNeeded, dim, pinned, sample
from tilewright.runtime.arrays import NDArray, allocator, layout_of
from tilewright.torch_backend.eligibility import DTYPES, aten
from tilewright.torch_backend.functional import (
    IDLE,
    SCATTERS,
    TRANSLATED,
    assignments,
    is_known,
    translatable,
)
from tilewright.torch_backend.rules import RULES, Context
from tilewright.torch_backend.symbols import Symbols
from tilewright.torch_backend.translation import value_of

_TENSORS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def model_of(exported: ExportedProgram) -> Model:
    """Its parameters and buffers are copied: those that it writes as state, and the others as constants."""
    program = translatable(exported)
    _refuse_obstacles(program)
    signature = _Signature(exported, program)
    front_end = _ExportedFrontEnd(program, signature)
    return Model(
        _name_of(program.graph),
        front_end,
        signature.parameters,
        signature.layouts,
        dict(front_end.state.values()),
        written=frozenset(slot for slot in front_end.written if slot < len(signature.layouts)),
        example=signature.example,
    )


def _refuse_obstacles(program: ExportedProgram) -> None:
    """All at once, so that the user need not find them one export at a time."""
    found: dict[str, fx.Node] = {}
    for node in program.graph.nodes:
        if node.op == "call_function" and not is_known(node.target):
            found.setdefault(f"{node.target} is not translated", node)
        for tensor in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(tensor, torch.Tensor) and tensor.dtype not in DTYPES:
                found.setdefault(f"{tensor.dtype} is not supported", node)
    if found:
        problems = "".join(f"\n{problem}{_source_of(node)}" for problem, node in found.items())
        raise UnsupportedError(
            f"the model cannot become one plan. Write these parts otherwise, or use torch.compile, which "
            f"leaves them to PyTorch:{problems}"
        )


def _source_of(node: fx.Node) -> str:
    """The innermost `forward` that is not PyTorch's own."""
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)\n(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return "\n  at {}:{}, in {}\n{}".format(*own[-1]) if own else f"\n  at the node {node.name}"


def _name_of(graph: fx.Graph) -> str:
    """The class of the outermost module."""
    stacks = (node.meta.get("nn_module_stack", {}) for node in graph.nodes)
    kind = next((kind for stack in stacks for path, kind in stack.values() if not path), "model")
    return str(kind).rpartition(".")[2]


class _Signature:
    """How a model is called. Its tensors and its dynamic integers are slots, and the rest stays fixed."""

    def __init__(self, exported: ExportedProgram, program: ExportedProgram) -> None:
        specs = zip(
            program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
        )
        self.arguments = [node for node, spec in specs if spec.kind is InputKind.USER_INPUT]
        self.slots = [x for x in self.arguments if isinstance(x.meta["val"], torch.Tensor | torch.SymInt)]
        symbols = Symbols(dict(self._dimensions(exported)))
        if symbols and not hasattr(exported, "_guards_code"):
            raise UnsupportedError(
                f"PyTorch {torch.__version__} does not record which sizes take the traced branches, so "
                "others could get wrong results. Export without dynamic_shapes, or with 2.13 or later."
            )
        self.layouts = tuple(_layout(node.meta["val"], symbols.size) for node in self.slots)
        self.pattern = Pattern(self.layouts)
        traced = [_layout(x.meta["val"], lambda n: n if type(n) is int else n.node.hint) for x in self.slots]
        self.example = dict(zip(self.pattern.dims, self.pattern.read(traced) or (), strict=True))
        self._spec = program.call_spec.in_spec
        self._names = exported.module_call_graph[0].signature.forward_arg_names
        slots = {x: Slot(i, isinstance(x.meta["val"], torch.SymInt)) for i, x in enumerate(self.slots)}
        named = self._named([slots.get(node, node.meta["val"]) for node in self.arguments])
        self.parameters: dict[str, Tree] = {name: plain(value) for name, value in named.items()}
        guards = (guard for x in (exported, program) for guard in getattr(x, "_guards_code", ()))
        self._guards = list(filter(_is_on_sizes, dict.fromkeys(guards)))

    def _dimensions(self, exported: ExportedProgram) -> Iterator[tuple[object, int]]:
        """A symbol has its `Dim`'s name, or else that of the first argument that shows it."""
        seen = set[object]()
        for node in self.slots:
            is_count = isinstance(value := node.meta["val"], torch.SymInt)
            for axis, size in enumerate([value] if is_count else value.shape):
                for symbol in size.node.expr.free_symbols - seen if isinstance(size, torch.SymInt) else ():
                    seen.add(symbol)
                    bounds = exported.range_constraints[symbol]
                    name = _given_name(symbol, size) or (node.name if is_count else f"{node.name}_{axis}")
                    # PyTorch traces as if a size were at least 2, and then lets smaller ones in.
                    least = int(bounds.lower) if bounds.lower > 2 else int(not is_count)
                    yield symbol, dim(name, int(min(bounds.upper, MAX_DIM)), least)

    def _named(self, leaves: Sequence[object]) -> dict[str, Any]:
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        names = self._names or [f"argument{position}" for position in range(len(args))]
        return dict(zip(names, args, strict=False)) | cast(dict[str, Any], kwargs)

    def check_guards(self, values: Mapping[fx.Node, Any]) -> None:
        """Tracing followed one path through the model's code. These conditions say which sizes take it."""
        leaves = [
            SimpleNamespace(size=partial(tuple, x.shape)) if isinstance(x, Tracer) else x
            for x in map(values.__getitem__, self.arguments)
        ]
        scope = defaultdict[str, Any](list, self._named(leaves), flat_args=leaves)
        for name, value in list(scope.items()):
            if (spread := re.fullmatch(r"(.+)_\d+", name)) and f"L['{spread[1]}'][" in "".join(self._guards):
                scope[spread[1]] = [*scope[spread[1]], value]  # one of *args
        for guard in self._guards:
            if not self.evaluated(values, partial(eval, guard, SYMPY_INTERP | {"math": math, "L": scope})):
                raise self.refusal(values, re.sub(r"L\['(\w+)'\]", r"\1", guard))

    def evaluated(self, values: Mapping[fx.Node, Any], arithmetic: Callable[[], Any]) -> Any:
        """Arithmetic in floats needs the very numbers, and then the plan is for those alone."""
        try:
            return arithmetic()
        except SizeNeeded:
            pinned(self._sizes(values))
            return arithmetic()

    def refusal(self, values: Mapping[fx.Node, Any], condition: str) -> SizesRefused:
        given = ", ".join(f"{name} is {size}" for name, size in sample(self._sizes(values)).items())
        return SizesRefused(f"the model was exported for sizes at which {condition}. Here {given}.")

    def _sizes(self, values: Mapping[fx.Node, Any]) -> dict[str, object]:
        return {x.name: list(y.shape) if isinstance(y := values[x], Tracer) else y for x in self.slots}


def _layout(traced: Any, size_of: Callable[[Any], int]) -> Layout:
    if isinstance(traced, torch.SymInt):
        return count_layout(size_of(traced))
    return Layout.dense(tuple(map(size_of, traced.shape)), as_dtype(traced.dtype))


def _given_name(symbol: object, size: torch.SymInt) -> str | None:
    """Only the tracer remembers it, so a program that was read from a file has none."""
    tracer = size.node.shape_env
    sources = [x.name() if callable(x.name) else x.name for x in tracer.var_to_sources.get(symbol, ())]
    names = (tracer.source_name_to_debug_name.get(source, source) for source in sources)
    return next((name for name in names if name.isidentifier() and name != str(symbol)), None)


def _is_on_sizes(guard: str) -> bool:
    """Strides have no bearing on the values that a functional graph computes."""
    return ".stride()" not in guard and ".storage_offset()" not in guard


class _ExportedFrontEnd:
    """A request's inputs are the slots and then the state. A tensor without data is state too."""

    def __init__(self, program: ExportedProgram, signature: _Signature) -> None:
        self._graph, self._signature, self._out_spec = program.graph, signature, program.call_spec.out_spec
        outputs = list(
            zip(self._graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
        )
        self._results = [node for node, spec in outputs if spec.kind is OutputKind.USER_OUTPUT]
        placeholders = self._graph.find_nodes(op="placeholder")
        inputs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        by_name = {
            (spec.kind is InputKind.USER_INPUT, spec.target or x.name): x for x, spec in inputs.items()
        }
        # For each input that is written, the node that has its content in the end.
        self._assignments = assignments(self._graph)
        contents = {base: base for base in self._assignments.values()} | {
            by_name[spec.kind is OutputKind.USER_INPUT_MUTATION, spec.target]: node
            for node, spec in outputs
            if spec.kind is not OutputKind.USER_OUTPUT
        }
        self.state: dict[fx.Node, tuple[str, NDArray | Layout]] = {}
        self._constants: dict[fx.Node, Constant] = {}
        tensors, snapshots = program.state_dict | program.constants, dict[object, Constant]()
        for node, spec in inputs.items():
            if spec.kind not in _TENSORS or not (node.users or node in contents):
                continue
            tensor = tensors[spec.target].detach()
            if tensor.is_meta or node in contents:
                self.state[node] = spec.target, _state_from(tensor)
                continue
            if (place := (tensor.data_ptr(), layout_of(tensor))) not in snapshots:  # weights may be tied
                snapshots[place] = Constant.of(contents_of(tensor.cpu()))
            self._constants[node] = snapshots[place]
        self._inputs = [*signature.slots, *self.state]
        self.written = {self._inputs.index(node): content for node, content in contents.items()}

    def __call__(self, request: Request) -> Traced:
        if request.outs:
            raise UnsupportedError("the plan of an exported model takes no out=")
        traced = trace_function(self._formula, request.inputs, ())
        return traced._replace(pack_results=self._packed, written=tuple(self.written))

    def _formula(self, trace: Trace) -> list[Tracer]:
        values: dict[fx.Node, Any] = {node: node.meta["val"] for node in self._signature.arguments}
        for node, x in zip(self._inputs, trace.inputs, strict=True):
            values[node] = x.shape[0] if isinstance(node.meta["val"], torch.SymInt) else x
        self._signature.check_guards(values)
        values |= {node: trace.lift(constant) for node, constant in self._constants.items()}
        for node in self._graph.nodes:
            if node.op == "call_function" and node.target not in IDLE:
                values[node] = self._value_of(trace, node, values)
            if node in self._assignments:
                values[self._assignments[node]] = _after_assignment(trace, node, values)
        outputs = [node for node in (*self._results, *self.written.values()) if isinstance(node, fx.Node)]
        return [trace.lift(values[node]) for node in outputs]

    def _value_of(self, trace: Trace, node: fx.Node, values: Mapping[fx.Node, Any]) -> object:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is aten._assert_scalar.default:
            if not args[0]:
                raise self._signature.refusal(values, args[1])
            return None
        try:
            if node.target in TRANSLATED or node.target is operator.getitem:
                return value_of(trace, node, args, kwargs)
            return self._signature.evaluated(values, partial(node.target, *args, **kwargs))
        except InternalError:
            raise
        except Error as error:
            raise UnsupportedError(f"{node.target}: {error}{_source_of(node)}") from None

    def _packed(self, results: Sequence[object]) -> object:
        arrays = iter(results)
        return self._out_spec.unflatten(
            [next(arrays) if isinstance(x, fx.Node) else x for x in self._results]
        )


def _after_assignment(trace: Trace, write: fx.Node, values: Mapping[fx.Node, Any]) -> Tracer:
    """The whole of the tensor that a `copy_` has written into."""
    content: Tracer = values[write]
    view, context = write.args[0], Context(trace, content.dtype)
    while view.target in SCATTERS:
        (base, *place), named = fx.map_arg((view.args, view.kwargs), values.__getitem__)
        content = cast(Tracer, RULES[SCATTERS[view.target]](context, base, content, *place, **named))
        view = view.args[0]
    return content


def _state_from(tensor: torch.Tensor) -> NDArray | Layout:
    layout = Layout.dense(tuple(tensor.shape), as_dtype(tensor.dtype))
    if tensor.is_meta:
        return layout
    array: NDArray = allocator(layout)()
    array[...] = contents_of(tensor.cpu())
    return array
