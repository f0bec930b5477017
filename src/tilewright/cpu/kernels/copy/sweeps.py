"""Walking a copy in the destination's order, a sweep at a time: some consecutive trips of one axis.

A sweep is a work item. A long axis is cut into several, so that threads can share it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.cpu.builder import Pointer, Value
from tilewright.cpu.kernels.copy.job import Cut, cut_sizer, origins
from tilewright.cpu.kernels.frame import Frame, nest_table
from tilewright.cpu.kernels.kernel import Param
from tilewright.ir.axes import Axis, trips

SWEEP_BYTES = 32 << 10


def plan_sweeps(
    outer: Sequence[Axis], swept: Axis, cut: Cut, inner: Sequence[Axis] = ()
) -> tuple[dict[str, Param], int]:
    """The parameters of `walk_sweeps` and the number of sweeps. `inner` axes turn within each block."""
    steps = (swept.dst_stride, swept.src_stride, 1)
    nest = [
        *(Axis(axis.extent, (axis.dst_stride, axis.src_stride, 0)) for axis in outer),
        Axis(cut.blocks, tuple(cut.size * step for step in steps)),
        *(Axis(axis.extent, (axis.dst_stride, axis.src_stride, 0)) for axis in inner),
    ]
    return {"sweeps": nest_table(nest, 3), **cut.params("sweep")}, trips(nest)


@contextmanager
def walk_sweeps(frame: Frame) -> Iterator[tuple[Pointer, Pointer, Value]]:
    """Loop over this call's sweeps, giving each one's destination, source and number of trips."""
    (dst, src), trips_from = origins(frame), cut_sizer(frame, "sweep")
    with frame.nest("sweeps", 3).walk(frame.begin, frame.end) as (dst_offset, src_offset, start):
        yield dst + dst_offset, src + src_offset, trips_from(start)
