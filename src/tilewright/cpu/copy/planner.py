"""Choosing a template and a tiling for a `Copy`."""

import math
from dataclasses import dataclass, replace

from tilewright.core.axes import Axis
from tilewright.core.backend import Options, choose_template
from tilewright.core.copy import Copy
from tilewright.core.dtypes import UINT8
from tilewright.cpu.frame import Frame, nest_table
from tilewright.cpu.kernel import CpuKernel, Stage
from tilewright.cpu.machine import Machine

_GRAIN_ELEMS = 16384


@dataclass(frozen=True)
class Elements:
    """Moves one element at a time."""

    itemsize: int

    def emit(self, frame: Frame) -> None:
        dst, src = frame.operand(0), frame.operand(1)
        with frame.nest("axes", 2).walk(frame.begin, frame.end) as (dst_offset, src_offset):
            (dst + dst_offset).store((src + src_offset).load(UINT8, self.itemsize))


def _plan_strided(work: Copy, machine: Machine) -> CpuKernel:
    axes = [Axis(axis.extent, (axis.dst_stride, axis.src_stride)) for axis in work.axes]
    items = math.prod(axis.extent for axis in axes)
    stage = Stage(
        Elements(work.itemsize),
        {"axes": nest_table(axes, 2)},
        items,
        items if work.overlapping else _GRAIN_ELEMS,
    )
    return CpuKernel(machine, [stage], (work.dst_offset_bytes, work.src_offset_bytes))


def plan_copy(work: Copy, machine: Machine, options: Options) -> CpuKernel:
    template, kernel, declined = choose_template(
        {"strided": lambda: _plan_strided(work, machine)}, options.template
    )
    return replace(kernel, template=template, declined=declined)
