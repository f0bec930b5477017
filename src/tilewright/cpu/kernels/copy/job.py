"""What every copy template is given, and what it gives back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tilewright.cpu.builder import Pointer, Value
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.kernel import Param, Routine, Stage
from tilewright.cpu.machine import Machine
from tilewright.ir.axes import Axis, trips
from tilewright.ir.copy import Copy
from tilewright.ir.integers import ceil_div
from tilewright.ir.sizes import maximum, minimum, same, typical

# What is worth handing to another thread: this many bytes moved by vectors, or this many separate moves.
_GRAIN_BYTES = 128 << 10
_GRAIN_MOVES = 16 << 10


class Planned(NamedTuple):
    stages: list[Stage]
    tiling: dict[str, Any]
    note: str
    scratch_bytes: int = 0


@dataclass(frozen=True)
class Job:
    """A copy of *runs*: stretches that are contiguous on both sides, of one element at the least.

    Templates see no dtype and no element, so a pair of float32 moves as a float64 does.
    """

    machine: Machine
    run_bytes: int
    axes: tuple[Axis, ...]
    dst_offset_bytes: int
    src_offset_bytes: int

    @classmethod
    def of(cls, work: Copy, machine: Machine) -> "Job":
        run_bytes, axes = work.itemsize, work.axes
        if axes and same(axes[-1].strides, (run_bytes, run_bytes)):
            run_bytes, axes = run_bytes * axes[-1].extent, axes[:-1]
        return cls(machine, run_bytes, axes, work.dst.offset_bytes, work.src.offset_bytes)

    @property
    def runs(self) -> int:
        return trips(self.axes)

    @property
    def written_bytes(self) -> int:
        return self.runs * self.run_bytes

    @property
    def read_bytes(self) -> int:
        return self.run_bytes * math.prod(axis.extent for axis in self.axes if axis.src_stride)

    @property
    def exceeds_cache(self) -> bool:
        """Whether the result would leave the caches anyway, so that stores may as well go around them."""
        caches, threads = self.machine.caches, self.machine.threads
        return typical(self.written_bytes + self.read_bytes) >= max(
            caches.l3_bytes, threads * caches.l2_bytes
        )

    def flipped(self, index: int) -> "Job":
        """The same pairs of places, with one axis walked from its other end."""
        axes = list(self.axes)
        extent, (dst_stride, src_stride) = axes[index]
        axes[index] = Axis(extent, (-dst_stride, -src_stride))
        return replace(
            self,
            axes=tuple(axes),
            dst_offset_bytes=self.dst_offset_bytes + (extent - 1) * dst_stride,
            src_offset_bytes=self.src_offset_bytes + (extent - 1) * src_stride,
        )

    def stage(self, routine: Routine, params: dict[str, Param], items: int, moves: int = 0) -> Stage:
        """`moves` counts the loads and stores of a routine whose time follows them and not the bytes."""
        grains = maximum(maximum(self.written_bytes // _GRAIN_BYTES, moves // _GRAIN_MOVES), 1)
        offsets = {"dst_offset": self.dst_offset_bytes, "src_offset": self.src_offset_bytes}
        return Stage(routine, params | offsets, items, maximum(items // grains, 1))


def origins(frame: Frame) -> tuple[Pointer, Pointer]:
    """Where a job's destination and source begin."""
    return frame.operand(0) + frame.param("dst_offset"), frame.operand(1) + frame.param("src_offset")


class Cut(NamedTuple):
    """An extent cut into blocks of `size`, but for the last."""

    blocks: int
    size: int
    last_size: int

    @classmethod
    def evenly(cls, extent: int, target: int, multiple: int, least: int) -> "Cut":
        """Even blocks of about `target`. None is under `least`, so a last vector can step back to fit."""
        size = ceil_div(extent, ceil_div(extent, max(typical(target), least)) * multiple) * multiple
        count = maximum(ceil_div(extent - least + 1, size), 1)
        return cls(count, minimum(size, extent), extent - (count - 1) * size)

    @property
    def largest(self) -> int:
        return maximum(self.size, self.last_size)

    def params(self, name: str) -> dict[str, Param]:
        """The size of a block, where the last one starts, and its size."""
        last_start = (self.blocks - 1) * self.size
        return {
            f"{name}_size": self.size,
            f"{name}_last_start": last_start,
            f"{name}_last_size": self.last_size,
        }


def cut_sizer(frame: Frame, name: str) -> Callable[[Value], Value]:
    """From a block's start to its size, in a routine that was given `Cut.params(name)`."""
    size, last_start, last_size = (
        frame.param(f"{name}_{part}") for part in ("size", "last_start", "last_size")
    )
    return lambda start: frame.builder.select(start.eq(last_start), last_size, size)
