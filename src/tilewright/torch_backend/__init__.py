"""`torch.compile(model, backend="tilewright")`. docs/pytorch.md is the manual."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd

from tilewright.compiler.targets import backend_for
from tilewright.ir.backend import as_precision
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.quantised import BITS
from tilewright.torch_backend.caching import StoredGraph, cached_if_safe
from tilewright.torch_backend.decompositions import DECOMPOSITIONS
from tilewright.torch_backend.execution import Settings
from tilewright.torch_backend.freezing import detach_parameters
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
    settings = _settings_from(options or {})
    if settings.freeze:
        detach_parameters(module, example_inputs, is_quantised=bool(settings.weights))
    compile_module = aot_autograd(
        fw_compiler=partial(_compile_aten, settings),
        bw_compiler=partial(_compile_aten, Settings(settings.target)),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,  # or else each is copied back whole
        partition_fn=partitioner_for(module.graph),
    )
    with cached_if_safe(module, settings):
        compiled: Callable[..., Any] = compile_module(module, example_inputs)
    return compiled


def _compile_aten(settings: Settings, module: fx.GraphModule, _: Sequence[Any]) -> StoredGraph:
    write_early(module.graph)
    narrow_moving_slices(module.graph)
    return StoredGraph(module, settings)


def _settings_from(options: Mapping[str, Any]) -> Settings:
    if not isinstance(options, Mapping):
        raise ArgumentTypeError(f"options={options!r} must be a dict, such as {{'target': 'ascend950'}}")
    if unknown := [name for name in options if name not in Settings._fields]:
        raise ArgumentError(f"the options {unknown} are unknown: there are {', '.join(Settings._fields)}")
    settings = Settings(**{"freeze": options.get("weights") is not None, **options})
    if type(settings.freeze) is not bool:
        raise ArgumentTypeError(f"freeze must be True or False, not {settings.freeze!r}")
    as_precision(settings.precision)
    if settings.weights is not None:
        if not isinstance(settings.weights, str) or settings.weights not in BITS:
            raise ArgumentError(f'weights must be "int8", "int4" or None, not {settings.weights!r}')
        if not settings.freeze:
            raise ArgumentError(f"weights={settings.weights!r} makes parameters constants: drop freeze=False")
        if settings.weights == "int4" and not backend_for(settings.target).is_host:
            raise ArgumentError(f'weights={settings.weights!r} needs target="cpu"')
    return settings
