"""Running a compiled graph. Each region is planned when it first meets a set of layouts."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import fx

from tilewright.compiler.cache import Table
from tilewright.compiler.targets import Target, backend_for
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import layout_of, take_in
from tilewright.runtime.executable import Executable
from tilewright.runtime.linking import picker
from tilewright.torch_backend.eligibility import foreseen_advantage, npu_of_graph, obstacle, tensors_of
from tilewright.torch_backend.regions import cut, structure
from tilewright.torch_backend.report import note_in_pytorch, note_in_tilewright
from tilewright.torch_backend.translation import Refusal, translate, work_of, writes_of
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
        self._plans = Table[Executable | CompiledGraph]()
        self._smaller: dict[Hashable, CompiledGraph] = {}  # this one, cut around what was refused
        self._writes = writes_of(graph)
        numbers = [x for x in graph.find_nodes(op="placeholder") if not tensors_of(x)]
        can_move = backend_for(target, self._npu).is_host  # elsewhere, no kernel takes an index
        self._positions = [i for i, number in enumerate(numbers) if can_move and is_position(number)]
        self._pick_positions = picker(self._positions)
        self._pick_fixed = picker([i for i in range(len(numbers)) if i not in self._positions])

    def run(self, tensors: list[torch.Tensor], numbers: tuple[Scalar, ...]) -> Sequence[torch.Tensor]:
        try:
            handles, layouts = take_in(tensors)
        except (ArgumentError, ArgumentTypeError):  # autograd makes zeros and negations that have no memory
            if self._writes:
                return self._without_writes("a tensor is not in memory as it stands")([*tensors, *numbers])
            tensors = [x.clone() if x.is_neg() or x._is_zerotensor() else x for x in tensors]
            handles, layouts = take_in(tensors)
        key = (repr(self._pick_fixed(numbers)), *layouts)
        plan = self._plans.get(key) or self._plans.remember(key, self._plan(tensors, numbers))
        if self._writes and isinstance(plan, Executable) and plan.claim(tensors, handles, len(tensors)):
            plan = self._without_writes("it shares memory with another tensor")
        if isinstance(plan, CompiledGraph):
            return plan([*tensors, *numbers])
        note_in_tilewright(self._operators, plan.schedule)
        results: Sequence[torch.Tensor] = plan.run(tensors, handles, self._pick_positions(numbers))
        return results

    def _plan(self, tensors: list[torch.Tensor], numbers: tuple[Scalar, ...]) -> Executable | CompiledGraph:
        layouts, backend = list(map(layout_of, tensors)), backend_for(self._target, self._npu)
        try:
            compiled = translate(self._graph, layouts, numbers, self._positions, backend)
        except Refusal as refusal:
            return self._without(refusal.reasons)
        return compiled.executable(as_tensor=True, npu=self._npu)

    def _without_writes(self, reason: str) -> CompiledGraph:
        return self._without(dict.fromkeys(self._writes, reason))

    def _without(self, reasons: Mapping[fx.Node, str]) -> CompiledGraph:
        key = tuple(reasons.items())
        if key not in self._smaller:
            self._smaller[key] = CompiledGraph({}, self._graph, self._target, reasons)
        return self._smaller[key]
