"""From a `target=` argument to its back end. Each back end is imported when first asked for."""

from importlib import import_module
from typing import Any, TypeAlias

from tilewright.ir.backend import Backend
from tilewright.runtime.tensors import Device

Target: TypeAlias = Any  # "cpu", the name of an Ascend chip in any letter case, or a chip


def backend_for(target: Target, device: Device | None = None) -> Backend:
    """Tensors on an NPU are computed there, so with a `device` the default target stands for its chip."""
    is_cpu = isinstance(target, str) and target.lower() == "cpu"
    is_host = is_cpu and device is None
    module = import_module("tilewright.cpu.backend" if is_host else "tilewright.ascend.backend")
    backend: Backend = module.backend() if is_host else module.backend(None if is_cpu else target, device)
    return backend
