"""Running a compiled graph. Each region is planned when it first meets a set of layouts."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tilewright.api.settings import get_num_threads
from tilewright.compiler.runner import picker
from tilewright.compiler.targets import Target, backend_for
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.integers import round_up
from tilewright.ir.layout import Layout
from tilewright.runtime.arrays import ALIGNMENT_BYTES, Handle, layout_of, take_in
from tilewright.torch_backend.eligibility import foreseen_advantage, obstacle
from tilewright.torch_backend.regions import cut, structure
from tilewright.torch_backend.report import note_in_pytorch, note_in_tilewright
from tilewright.torch_backend.translation import Refusal, Translated, translate, work_of

MAX_PLANS_PER_REGION = 1024

_CPU = torch.device("cpu")  # whatever default device the user has set


class CompiledGraph:
    """Takes the list of a graph's inputs, and empties it. `root` holds the graph's constants."""

    def __init__(
        self, root: Any, graph: fx.Graph, target: Target, refused: Mapping[fx.Node, str] | None = None
    ) -> None:
        self._boxed_call = True  # AOTAutograd's name for that way of calling
        on_cpu = backend_for(target).name == "cpu"
        regions: dict[Hashable, Region] = {}

        def adopt(region: fx.Graph) -> Callable[..., Any]:
            return regions.setdefault(structure(region), Region(region, target)).run

        def reason_to_leave(node: fx.Node) -> str | None:
            reason = (refused or {}).get(node) or obstacle(node)
            return reason or (foreseen_advantage(node) if on_cpu else None)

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
        self._plans: dict[Hashable, _Launches | CompiledGraph] = {}
        self._smaller: dict[Hashable, CompiledGraph] = {}  # this one, cut around what was refused

    def run(self, tensors: list[Any], numbers: tuple[Any, ...]) -> Sequence[Any]:
        try:
            handles, layouts = take_in(tensors)
        except (ArgumentError, ArgumentTypeError):  # autograd makes zeros and negations that have no memory
            tensors = [x.clone() if x.is_neg() or x._is_zerotensor() else x for x in tensors]
            handles, layouts = take_in(tensors)
        key = (get_num_threads(), repr(numbers), *layouts)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= MAX_PLANS_PER_REGION:
                self._plans.clear()
            plan = self._plans[key] = self._plan(list(map(layout_of, tensors)), numbers)
        if isinstance(plan, CompiledGraph):
            results: Sequence[Any] = plan([*tensors, *numbers])
            return results
        note_in_tilewright(self._operators, plan.schedule)
        return plan.run(handles)

    def _plan(self, layouts: list[Layout], numbers: tuple[Any, ...]) -> "_Launches | CompiledGraph":
        try:
            return _Launches(translate(self._graph, layouts, numbers, backend_for(self._target)))
        except Refusal as refusal:
            key = tuple(refusal.reasons.items())
            if key not in self._smaller:
                self._smaller[key] = CompiledGraph({}, self._graph, self._target, refusal.reasons)
            return self._smaller[key]


class _Launches:
    """A schedule made ready to run. It holds no memory between calls, so any thread may call it."""

    def __init__(self, translated: Translated) -> None:
        self.schedule = program, kernels = translated.schedule
        results = zip(program.results, translated.orders, strict=True)
        self._results = [_tensor_layout(program.buffers[buffer], order) for buffer, order in results]
        self._constants = list(program.constants.values())
        sizes_bytes = (round_up(program.buffers[x].nbytes, ALIGNMENT_BYTES) for x in program.temporaries)
        *self._offsets_bytes, self._workspace_bytes = itertools.accumulate(sizes_bytes, initial=0)
        handles = [*range(program.given), *program.results, *program.constants, *program.temporaries]
        positions = {buffer: position for position, buffer in enumerate(handles)}
        self._launches = [
            (kernel.load(), picker([positions[buffer] for buffer in step.buffers]))
            for step, kernel in zip(program.steps, kernels, strict=True)
        ]

    def run(self, handles: list[Handle]) -> list[Any]:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
            for shape, strides, dtype in self._results
        ]
        handles += [result.data_ptr() for result in results]
        handles += self._constants
        if self._offsets_bytes:
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=_CPU)
            address = workspace.data_ptr()
            handles += [address + offset for offset in self._offsets_bytes]
        for launch, pick_operands in self._launches:
            launch(*pick_operands(handles))
        return results


def _tensor_layout(dense: Layout, order: tuple[int, ...]) -> tuple[list[int], list[int], Any]:
    """The shape, strides and dtype of the tensor whose axes, taken in `order`, have this layout."""
    axes = [order.index(axis) for axis in range(dense.ndim)]
    strides = [dense.strides[axis] // dense.dtype.itemsize for axis in axes]
    return [dense.shape[axis] for axis in axes], strides, getattr(torch, dense.dtype.name)
