"""`torch.compile(model, backend="tilewright")`. docs/pytorch.md is the manual."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.torch_backend.decompositions import DECOMPOSITIONS
from tilewright.torch_backend.execution import CompiledGraph
from tilewright.torch_backend.report import KernelRuns, Report, record
from tilewright.torch_backend.writes import narrow_moving_slices, partitioner_for, write_early

__all__ = ["KernelRuns", "Report", "backend", "record"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """What Dynamo calls with each graph that it captures. `mode=` is accepted, and changes nothing."""
    options = options or {}
    if not isinstance(options, Mapping):
        raise ArgumentTypeError(f"options={options!r} must be a dict, such as {{'target': 'ascend950'}}")
    if unknown := [name for name in options if name != "target"]:
        raise ArgumentError(f"the options {unknown} are unknown: the only one is 'target'")
    target = options.get("target", "cpu")

    def compile_aten(aten_module: fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        write_early(aten_module.graph)
        narrow_moving_slices(aten_module.graph)
        return CompiledGraph(aten_module, aten_module.graph, target)

    compile_module = aot_autograd(
        fw_compiler=compile_aten,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,  # or else each is copied back whole
        partition_fn=partitioner_for(module.graph),
    )
    compiled: Callable[..., Any] = compile_module(module, example_inputs)
    return compiled
