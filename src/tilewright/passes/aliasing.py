"""Copies whose source shares memory with their destination, as steps whose sources do not.

The result is as if the whole source had been read first. No kernel, on any target, has to know.
"""

import math
from dataclasses import replace

from tilewright.ir.copy import Copy, CopyAxis
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_meet
from tilewright.ir.program import Program, Step

# A shift goes slab by slab, so that its temporary is small. Each slab is planned and launched apart.
_MIN_SLAB_BYTES = 1 << 20
_MAX_SLABS = 32


def reads_what_it_writes(work: Copy, distance_bytes: int) -> bool:
    """`distance_bytes` leads from the destination buffer's first element to the source buffer's."""
    return may_meet(work.dst, work.src, distance_bytes + work.src_offset_bytes - work.dst_offset_bytes)


def add_aliased_copy(program: Program, work: Copy, dst: int, src: int, distance_bytes: int) -> None:
    shift_bytes = distance_bytes + work.src_offset_bytes - work.dst_offset_bytes
    is_shift = work.dst.strides == work.src.strides
    if is_shift and shift_bytes == 0:
        return
    slabs = _slabs(work) if is_shift and work.axes and not work.overlapping else [work]
    temporary = None
    # As in memmove, begin at the end where writes land on what has been read already.
    for slab in slabs if shift_bytes > 0 else reversed(slabs):
        source = src
        if reads_what_it_writes(slab, distance_bytes):
            slab, temporary = read_first(program, slab, src, temporary)
            source = temporary
        program.steps.append(Step(slab, (dst,), (source,)))


def _slabs(work: Copy) -> list[Copy]:
    """The copy cut across its slowest axis, in order of address."""
    trips = range(work.axes[0].extent)
    count = min(ceil_div(work.size * work.itemsize, _MIN_SLAB_BYTES), _MAX_SLABS)
    thickness = ceil_div(len(trips), count)
    return [work.sliced({0: trips[start : start + thickness]}) for start in trips[::thickness]]


def read_first(program: Program, work: Copy, src: int, temporary: int | None = None) -> tuple[Copy, int]:
    """Add a step that sets the source aside. Returns the rest of the copy, and the temporary that it reads.

    The rest keeps the loops of `work` in their order, and so keeps the winner among overlapping writes.
    """
    gather, rest = min(_by_element(work), _by_span(work), key=lambda pair: pair[0].dst.nbytes)
    dtype = program.buffers[src].dtype
    layout = Layout.dense((ceil_div(gather.dst.nbytes, dtype.itemsize),), dtype)
    if temporary is None:
        temporary = program.add_buffer(layout)
    elif program.buffers[temporary].size < layout.size:
        program.buffers[temporary] = layout
    program.steps.append(Step(gather, (temporary,), (src,)))
    return rest, temporary


def _by_element(work: Copy) -> tuple[Copy, Copy]:
    """Pack the source's elements, but not their repeats along broadcast axes."""
    gather: list[CopyAxis] = []
    rest: list[CopyAxis] = []
    packed_bytes = work.itemsize
    for axis in reversed(work.axes):
        stride = packed_bytes if axis.src_stride else 0
        gather.insert(0, axis._replace(dst_stride=stride))
        rest.insert(0, axis._replace(src_stride=stride))
        packed_bytes *= axis.extent if stride else 1
    return (
        Copy.of_loops(work.itemsize, gather, src_offset_bytes=work.src_offset_bytes),
        Copy.of_loops(work.itemsize, rest, dst_offset_bytes=work.dst_offset_bytes),
    )


def _by_span(work: Copy) -> tuple[Copy, Copy]:
    """Take every byte from the source's lowest to its highest: fewer, if the source overlaps itself."""
    start, stop = work.src.byte_range
    width = math.gcd(work.itemsize, stop - start)
    span = CopyAxis((stop - start) // width, width, width)
    gather = Copy.of_loops(width, [span], src_offset_bytes=work.src_offset_bytes + start)
    return gather, replace(work, src_offset_bytes=-start)
