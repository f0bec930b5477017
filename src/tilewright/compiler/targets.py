"""From a `target=` argument to its back end. Each back end is imported when first asked for."""

from importlib import import_module
from typing import Any, TypeAlias

from tilewright.ir.backend import Backend

Target: TypeAlias = Any  # "cpu", the name of an Ascend chip in any letter case, or a chip


def backend_for(target: Target) -> Backend:
    is_cpu = isinstance(target, str) and target.lower() == "cpu"
    module = import_module("tilewright.cpu.backend" if is_cpu else "tilewright.ascend.backend")
    backend: Backend = module.backend() if is_cpu else module.backend(target)
    return backend
