"""Choosing a template and a tiling for a `MapReduce`."""

from tilewright.core.backend import Options
from tilewright.core.errors import UnsupportedError
from tilewright.core.mapreduce import MapReduce
from tilewright.cpu.kernel import CpuKernel
from tilewright.cpu.machine import Machine


def plan_map_reduce(work: MapReduce, machine: Machine, options: Options) -> CpuKernel:
    raise UnsupportedError(f"the CPU has no kernel for {work}")
