"""Running a compiled graph. A region is planned when it first meets a range of sizes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress

import torch
from torch import fx

from tilewright.compiler.cache import Table
from tilewright.compiler.family import Family, Sizes
from tilewright.compiler.request import Request
from tilewright.compiler.targets import Target, backend_for
from tilewright.ir.backend import Options
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import MAX_REGIONS, Limits, compiled
from tilewright.ir.sizes import Region as SizeRegion
from tilewright.runtime.arrays import layout_of, take_in
from tilewright.runtime.executable import Executable
from tilewright.torch_backend.calls import Signature, Statics, shares_what_it_writes
from tilewright.torch_backend.eligibility import foreseen_advantage, npu_of_graph, obstacle, tensors_of
from tilewright.torch_backend.regions import cut, structure
from tilewright.torch_backend.report import note_in_pytorch, note_in_tilewright
from tilewright.torch_backend.translation import Refusal, Translation, work_of
from tilewright.torch_backend.writes import is_position


class CompiledGraph:
    """Takes the list of a graph's inputs, and empties it. `root` holds the graph's constants."""

    def __init__(
        self,
        root: fx.GraphModule | dict[str, object],
        graph: fx.Graph,
        target: Target,
        refused: Mapping[fx.Node, str] | None = None,
    ) -> None:
        self._boxed_call = True  # AOTAutograd's name for that way of calling
        npu = npu_of_graph(graph)
        is_host = backend_for(target, npu).is_host
        regions: dict[Hashable, Callable[..., object]] = {}

        def adopt(region: fx.Graph) -> Callable[..., object]:
            return regions.setdefault(structure(region), Region(region, target).run)

        def reason_to_leave(node: fx.Node) -> str | None:
            reason = (refused or {}).get(node) or obstacle(node, npu)
            return reason or (foreseen_advantage(node) if is_host else None)

        outer, self._in_pytorch = cut(graph, reason_to_leave, adopt)
        self._forward: Callable[[list[object]], Sequence[torch.Tensor]] = fx.GraphModule(root, outer).forward

    def __call__(self, inputs: list[object]) -> Sequence[torch.Tensor]:
        note_in_pytorch(self._in_pytorch)
        return self._forward(inputs)


class Region:
    """A graph of translated operators, and its plans."""

    def __init__(self, graph: fx.Graph, target: Target) -> None:
        self._graph = graph
        self._target = target
        self._npu = npu_of_graph(graph)
        self._operators = [str(node.target) for node in work_of(graph)]
        self._translation = Translation(graph, backend := backend_for(target, self._npu))
        self._written = frozenset(self._translation.writes.values())
        inputs = graph.find_nodes(op="placeholder")
        # On a simulated target no kernel takes an index, and a modelled time is that of one size.
        is_moving = [backend.is_host and is_position(x) for x in inputs if not tensors_of(x)]
        self._positions = [i for i, moves in enumerate(is_moving) if moves]
        self._signature: Signature | None = None
        self._plans = Table[_Plans]()  # under None those for the signature, and by their keys any others
        if backend.is_host:
            with suppress(UnsupportedError, ArgumentError):  # then every size has plans of its own
                self._signature = Signature([x.meta["val"] for x in inputs], self._positions)
        self._smaller: dict[Hashable, CompiledGraph] = {}  # this one, cut around what was refused

    def run(self, tensors: list[torch.Tensor], numbers: tuple[Scalar, ...]) -> Sequence[torch.Tensor]:
        try:
            handles, layouts = take_in(tensors)
        except (ArgumentError, ArgumentTypeError):  # autograd makes zeros and negations that have no memory
            if self._written:
                return self._without_writes("a tensor is not in memory as it stands")([*tensors, *numbers])
            tensors = [x.clone() if x.is_neg() or x._is_zerotensor() else x for x in tensors]
            handles, layouts = take_in(tensors)
        scalars: tuple[Scalar, ...] = ()
        statics: Statics = numbers
        if self._positions:
            scalars = tuple([numbers[i] for i in self._positions])
            statics = tuple([None if i in self._positions else x for i, x in enumerate(numbers)])
        plans, sizes = self._find(tensors, layouts, statics, scalars)
        plan = plans.at(sizes)
        if self._written and shares_what_it_writes(handles, plans.spans_bytes(*sizes), self._written):
            plan = self._without_writes("it shares memory with another tensor")
        if isinstance(plan, CompiledGraph):
            return plan([*tensors, *numbers])
        note_in_tilewright(self._operators, plan.schedule)
        results: Sequence[torch.Tensor] = plan.run(tensors, handles, scalars, sizes)
        return results

    def _find(
        self,
        tensors: list[torch.Tensor],
        layouts: list[Hashable],
        statics: Statics,
        scalars: tuple[Scalar, ...],
    ) -> tuple["_Plans", Sizes]:
        """Tracing is sometimes wrong about the strides that an operator of PyTorch's gives."""
        signature = self._signature
        if signature is not None and (sizes := signature.match(layouts, statics)) is not None:
            if (plans := self._plans.get(None)) is None:
                request = Request(signature.layouts, statics=signature.numbers, scalars=scalars)
                plans = self._plans.remember(
                    None, _Plans(self._translation, request, self._target, self._without)
                )
            return plans, sizes
        key = (repr(statics), *layouts)  # the text tells 1 from 1.0 and True
        if (plans := self._plans.get(key)) is None:
            request = Request(tuple(map(layout_of, tensors)), statics=statics, scalars=scalars, npu=self._npu)
            plans = self._plans.remember(key, _Plans(self._translation, request, self._target, self._without))
        return plans, ()

    def _without_writes(self, reason: str) -> CompiledGraph:
        return self._without(dict.fromkeys(self._translation.writes, reason))

    def _without(self, reasons: Mapping[fx.Node, str]) -> CompiledGraph:
        key = tuple(reasons.items())
        if key not in self._smaller:
            self._smaller[key] = CompiledGraph({}, self._graph, self._target, reasons)
        return self._smaller[key]


class _Plans:
    """What serves a request at each size: a program, or a graph that leaves more to PyTorch."""

    def __init__(
        self,
        translation: Translation,
        request: Request,
        target: Target,
        without: Callable[[Mapping[fx.Node, str]], CompiledGraph],
    ) -> None:
        self._translation = translation
        self._family = Family(translation, request, backend_for(target, request.npu), Options())
        self._without = without
        self._refused: list[tuple[SizeRegion, CompiledGraph]] = []
        self.spans_bytes = compiled([x.byte_range[1] for x in request.inputs], self._family.dims)

    def at(self, sizes: Sizes) -> Executable | CompiledGraph:
        for within, smaller in self._refused:
            if within.holds(sizes):
                return smaller
        try:
            return self._family.at(sizes).executable(True)
        except Refusal as refusal:
            within, reasons = refusal.within, refusal.reasons
        except UnsupportedError as error:
            values = dict(zip(self._family.dims, sizes, strict=True))
            within = SizeRegion(tuple(Limits(dim, size, size) for dim, size in values.items()))
            reasons = self._translation.blame(self._family.request.at(values), error)
        self._refused[:] = (within, smaller := self._without(reasons)), *self._refused[:MAX_REGIONS]
        return smaller
