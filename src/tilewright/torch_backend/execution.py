"""Running a compiled graph. A region is planned when it first meets a range of sizes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import fx

from tilewright.compiler.cache import CacheTable
from tilewright.compiler.family import Family, Sizes
from tilewright.compiler.pipeline import FrontEnd, NamedFrontEnd
from tilewright.compiler.request import Request
from tilewright.compiler.targets import Target, backend_for
from tilewright.ir.backend import Options, Precision
from tilewright.ir.constants import Constant
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import MAX_REGIONS, Limits, Region, compiled
from tilewright.runtime.arrays import layout_of, take_in
from tilewright.runtime.executable import Executable
from tilewright.runtime.keeping import MIN_KEPT_STEPS
from tilewright.runtime.linking import picker
from tilewright.runtime.tensors import real_addresses, require_eager_mode
from tilewright.torch_backend.calls import Signature, Statics, shares_what_it_writes
from tilewright.torch_backend.eligibility import foreseen_advantage, npu_of_graph, obstacle
from tilewright.torch_backend.freezing import FrozenRegion, Run
from tilewright.torch_backend.listing import digest_of, tensors_of
from tilewright.torch_backend.regions import cut
from tilewright.torch_backend.report import note_in_pytorch, note_in_tilewright
from tilewright.torch_backend.translation import Refusal, Translation, work_of
from tilewright.torch_backend.writes import is_position


class Settings(NamedTuple):
    """The backend's options."""

    target: Target = "cpu"
    freeze: bool = False
    weights: Literal["int8", "int4"] | None = None
    precision: Precision | None = None


class CompiledGraph:
    """Takes the list of a graph's inputs, and empties it. `attributes` are the graph's own tensors."""

    def __init__(
        self,
        attributes: dict[str, object],
        graph: fx.Graph,
        settings: Settings,
        refused: Mapping[fx.Node, str] | None = None,
    ) -> None:
        npu = npu_of_graph(graph)
        is_host = backend_for(settings.target, npu).is_host
        regions: dict[str, Run] = {}

        def adopt(region: fx.Graph) -> Run:
            if (digest := digest_of(region)) not in regions:
                make = partial(_runner, region, digest, settings)
                # Only the CPU packs or folds anything.
                regions[digest] = FrozenRegion(make).run if settings.freeze and is_host else make({})
            return regions[digest]

        def reason_to_leave(node: fx.Node) -> str | None:
            reason = (refused or {}).get(node) or obstacle(node, npu)
            return reason or (foreseen_advantage(node) if is_host else None)

        outer, self._in_pytorch = cut(graph, reason_to_leave, adopt)
        self._forward: Callable[[list[object]], Sequence[torch.Tensor]]
        self._forward = fx.GraphModule(attributes, outer).forward

    def __call__(self, inputs: list[object]) -> Sequence[torch.Tensor]:
        note_in_pytorch(self._in_pytorch)
        return self._forward(inputs)


def _runner(graph: fx.Graph, digest: str, settings: Settings, constants: Mapping[int, Constant]) -> Run:
    return GraphRegion(graph, digest, settings, constants).run


class GraphRegion:
    """A graph of translated operators, and its plans. `constants` stand for some of its tensors."""

    def __init__(
        self, graph: fx.Graph, digest: str, settings: Settings, constants: Mapping[int, Constant]
    ) -> None:
        self._graph = graph
        self._settings = settings
        self._npu = npu_of_graph(graph)
        self._operators = [str(node.target) for node in work_of(graph)]
        self._translation = Translation(graph, backend := backend_for(settings.target, self._npu), constants)
        self._front_end: FrontEnd = self._translation
        if backend.is_host and len(self._operators) >= MIN_KEPT_STEPS:
            name = f"{digest} with constants at {[*constants]}"
            self._front_end = NamedFrontEnd(self._translation, name, [*constants.values()])
        self._written = frozenset(self._translation.writes.values())
        placeholders, inputs = graph.find_nodes(op="placeholder"), self._translation.inputs
        self._pick = picker([i for i, x in enumerate(placeholders) if tensors_of(x) and i not in constants])
        # On a simulated target no kernel takes an index, and a modelled time is that of one size.
        is_moving = [backend.is_host and is_position(x) for x in inputs if not tensors_of(x)]
        self._positions = [i for i, moves in enumerate(is_moving) if moves]
        self._signature: Signature | None = None
        self._narrowest: Signature | None = None  # that covers the calls so far
        self._plans = CacheTable[_Plans]()  # by their signatures, or else by their calls' keys
        if backend.is_host:
            with suppress(UnsupportedError, ArgumentError):  # then every size has plans of its own
                self._signature = Signature([x.meta["val"] for x in inputs], self._positions)
        self._smaller: dict[Hashable, CompiledGraph] = {}  # this one, cut around what was refused

    def run(self, given: list[torch.Tensor], numbers: tuple[Scalar, ...]) -> Sequence[torch.Tensor]:
        tensors = self._pick(given)
        scalars: tuple[Scalar, ...] = ()
        statics: Statics = numbers
        if self._positions:
            scalars = tuple([numbers[i] for i in self._positions])
            statics = tuple([None if i in self._positions else x for i, x in enumerate(numbers)])
        signature = self._narrowest
        sizes = None if signature is None else signature.recognise(tensors, statics)
        try:
            addresses = real_addresses(tensors, are_plain=sizes is not None)
        except (ArgumentError, ArgumentTypeError):  # autograd makes zeros and negations that have no memory
            if self._written:
                return self._without_writes("a tensor is not in memory as it stands")([*given, *numbers])
            tensors = [x.clone() if x.is_neg() or x._is_zerotensor() else x for x in tensors]
            addresses = real_addresses(tensors)
        require_eager_mode()
        if sizes is None or (plans := self._plans.get(signature)) is None:
            plans, sizes = self._find(tensors, statics, scalars)
        plan = plans.at(sizes)
        if self._written and shares_what_it_writes(addresses, plans.spans_bytes(*sizes), self._written):
            plan = self._without_writes("it shares memory with another tensor")
        if isinstance(plan, CompiledGraph):
            return plan([*given, *numbers])
        note_in_tilewright(self._operators, plan.schedule)
        results: Sequence[torch.Tensor] = plan.run(tensors, addresses, scalars, sizes)
        return results

    def _find(
        self, tensors: Sequence[torch.Tensor], statics: Statics, scalars: tuple[Scalar, ...]
    ) -> tuple["_Plans", Sizes]:
        """Tracing is sometimes wrong about the strides that an operator of PyTorch's gives."""
        for signature in self._signatures_for(tensors, statics):
            if (sizes := signature.match(tensors, statics)) is not None:
                if (plans := self._plans.get(signature)) is None:
                    request = Request(signature.layouts, statics=signature.numbers, scalars=scalars)
                    plans = self._add(signature, request)
                return plans, sizes
        key = (repr(statics), *take_in(tensors)[1])  # the text tells 1 from 1.0 and True
        if (plans := self._plans.get(key)) is None:
            layouts = tuple(map(layout_of, tensors))
            plans = self._add(key, Request(layouts, statics=statics, scalars=scalars, npu=self._npu))
        return plans, ()

    def _signatures_for(self, tensors: Sequence[torch.Tensor], statics: Statics) -> Iterator[Signature]:
        """The one that has served so far, and then one that also covers this call."""
        if narrowest := self._narrowest:
            yield narrowest
        if self._signature and (sizes := self._signature.match(tensors, statics)) is not None:
            narrowest = self._narrowest = self._signature.narrowed(sizes, narrowest)
            yield narrowest

    def _add(self, key: Hashable, request: Request) -> "_Plans":
        options = Options(precision=self._settings.precision, weights=self._settings.weights)
        family = Family(self._front_end, request, backend_for(self._settings.target, self._npu), options)
        return self._plans.remember(key, _Plans(family, self._translation, self._without))

    def _without_writes(self, reason: str) -> CompiledGraph:
        return self._without(dict.fromkeys(self._translation.writes, reason))

    def _without(self, reasons: Mapping[fx.Node, str]) -> CompiledGraph:
        key = tuple(reasons.items())
        if key not in self._smaller:
            self._smaller[key] = CompiledGraph({}, self._graph, self._settings, reasons)
        return self._smaller[key]


class _Plans:
    """What serves a request at each size: a program, or a graph that leaves more to PyTorch."""

    def __init__(
        self,
        family: Family,
        translation: Translation,
        without: Callable[[Mapping[fx.Node, str]], CompiledGraph],
    ) -> None:
        self._family = family
        self._translation = translation
        self._without = without
        self._refused: list[tuple[Region, CompiledGraph]] = []
        self.spans_bytes = compiled([x.byte_range[1] for x in family.request.inputs], family.dims)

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
            within = Region(tuple(Limits(dim, size, size) for dim, size in values.items()))
            reasons = self._translation.blame(self._family.request.at(values), error)
        self._refused[:] = (within, smaller := self._without(reasons)), *self._refused[:MAX_REGIONS]
        return smaller
