"""`torch.compile(model, backend="tilewright")`. docs/pytorch.md is the manual."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tilewright.core.errors import ArgumentError
from tilewright.torch_backend.execution import CompiledGraph
from tilewright.torch_backend.report import KernelRuns, Report, record

__all__ = ["KernelRuns", "Report", "backend", "record"]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """What Dynamo calls with each graph that it captures. `mode=` is accepted, and changes nothing."""
    settings = dict(options or {})
    target = settings.pop("target", "cpu")
    if settings:
        raise ArgumentError(f"options={sorted(settings)} are unknown: the only option is 'target'")

    def compile_aten(aten_module: fx.GraphModule, _: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(aten_module, aten_module.graph, target)

    compiled: Callable[..., Any] = aot_autograd(fw_compiler=compile_aten)(module, example_inputs)
    return compiled
