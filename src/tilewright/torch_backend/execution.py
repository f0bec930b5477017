"""Running a compiled graph. Each region is planned when it first meets a set of layouts."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import fx

from tilewright.compiler.cache import Table
from tilewright.compiler.targets import Target, backend_for
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.arrays import layout_of, take_in
from tilewright.runtime.executable import Executable
from tilewright.torch_backend.eligibility import foreseen_advantage, obstacle
from tilewright.torch_backend.regions import cut, structure
from tilewright.torch_backend.report import note_in_pytorch, note_in_tilewright
from tilewright.torch_backend.translation import Refusal, translate, work_of


class CompiledGraph:
    """Takes the list of a graph's inputs, and empties it. `root` holds the graph's constants."""

    def __init__(
        self, root: Any, graph: fx.Graph, target: Target, refused: Mapping[fx.Node, str] | None = None
    ) -> None:
        self._boxed_call = True  # AOTAutograd's name for that way of calling
        is_host = backend_for(target).is_host
        regions: dict[Hashable, Callable[..., Any]] = {}

        def adopt(region: fx.Graph) -> Callable[..., Any]:
            return regions.setdefault(structure(region), Region(region, target).run)

        def reason_to_leave(node: fx.Node) -> str | None:
            reason = (refused or {}).get(node) or obstacle(node)
            return reason or (foreseen_advantage(node) if is_host else None)

        outer, self._in_pytorch = cut(graph, reason_to_leave, adopt)
        self._forward = fx.GraphModule(root, outer).forward

    def __call__(self, inputs: list[Any]) -> Any:
        note_in_pytorch(self._in_pytorch)
        return self._forward(inputs)


class Region:
    """A graph of translated operators, and its plans."""

    def __init__(self, graph: fx.Graph, target: Target) -> None:
        self._graph = graph
        self._target = target
        self._operators = [str(node.target) for node in work_of(graph)]
        self._plans = Table[Executable | CompiledGraph]()
        self._smaller: dict[Hashable, CompiledGraph] = {}  # this one, cut around what was refused

    def run(self, tensors: list[Any], numbers: tuple[Any, ...]) -> Any:
        try:
            handles, layouts = take_in(tensors)
        except (ArgumentError, ArgumentTypeError):  # autograd makes zeros and negations that have no memory
            tensors = [x.clone() if x.is_neg() or x._is_zerotensor() else x for x in tensors]
            handles, layouts = take_in(tensors)
        key = (repr(numbers), *layouts)
        plan = self._plans.get(key) or self._plans.remember(key, self._plan(tensors, numbers))
        if isinstance(plan, CompiledGraph):
            return plan([*tensors, *numbers])
        note_in_tilewright(self._operators, plan.schedule)
        return plan.run(tensors, handles, ())

    def _plan(self, tensors: list[Any], numbers: tuple[Any, ...]) -> Executable | CompiledGraph:
        layouts = list(map(layout_of, tensors))
        try:
            return translate(self._graph, layouts, numbers, backend_for(self._target)).executable(
                as_tensor=True
            )
        except Refusal as refusal:
            key = tuple(refusal.reasons.items())
            if key not in self._smaller:
                self._smaller[key] = CompiledGraph({}, self._graph, self._target, refusal.reasons)
            return self._smaller[key]
