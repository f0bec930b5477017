"""Choosing a template and a tiling for a `Matmul`."""

from tilewright.core.backend import Options
from tilewright.core.errors import UnsupportedError
from tilewright.core.matmul import Matmul
from tilewright.cpu.kernel import CpuKernel
from tilewright.cpu.machine import Machine


def plan_matmul(work: Matmul, machine: Machine, options: Options) -> CpuKernel:
    raise UnsupportedError(f"the CPU has no kernel for {work}")
