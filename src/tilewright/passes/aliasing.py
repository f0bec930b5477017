"""Copies whose source shares memory with their destination, as steps whose sources do not.

The result is as if the whole source had been read first. No kernel, on any target, has to know.
"""

import math

import numpy as np

from tilewright.ir.axes import Axis
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import UINT8
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Layout
from tilewright.ir.program import Draft
from tilewright.ir.view import View, axes_of

# A shift goes slab by slab, so that its temporary is small. Each slab is planned and launched apart.
_MIN_SLAB_BYTES = 1 << 20
_MAX_SLABS = 32


def add_aliased_copy(draft: Draft, work: Copy, distance_bytes: int) -> None:
    """`distance_bytes` leads from the destination buffer's first element to the source buffer's."""
    shift_bytes = distance_bytes + work.src.offset_bytes - work.dst.offset_bytes
    is_shift = work.dst.strides == work.src.strides
    if is_shift and shift_bytes == 0:
        return
    slabs = _slabs(work) if is_shift and work.axes and not work.overlapping else [work]
    # As in memmove, begin at the end where writes land on what has been read already.
    for slab in slabs if shift_bytes > 0 else reversed(slabs):
        draft.steps.append(read_first(draft, slab) if slab.dst.may_meet(slab.src, distance_bytes) else slab)


def _slabs(work: Copy) -> list[Copy]:
    """The copy cut across its slowest axis, in order of address."""
    trips = range(work.axes[0].extent)
    count = min(ceil_div(work.size * work.itemsize, _MIN_SLAB_BYTES), _MAX_SLABS)
    thickness = ceil_div(len(trips), count)
    return [work.sliced({0: trips[start : start + thickness]}) for start in trips[::thickness]]


def read_first(draft: Draft, work: Copy) -> Copy:
    """Add a step that sets the source aside, and return the rest of the copy.

    The rest keeps the loops of `work` in their order, and so keeps the winner among overlapping writes.
    """
    views = work.dst, set_aside(draft, work.src)
    return Copy.of_loops(axes_of(views), *views)


def set_aside(draft: Draft, view: View) -> View:
    """Add a step that copies a view's elements to a temporary, and return their view there."""
    start, stop = view.layout.byte_range
    packed = Layout.dense(view.distinct.shape, view.dtype)
    if packed.nbytes <= stop - start:
        temporary = draft.add_buffer(packed)
        draft.add_copy(temporary, view.distinct)
        return temporary.broadcast_to(view.shape)
    # The view overlaps itself, so every byte from its lowest to its highest is less to take.
    temporary = draft.add_buffer(Layout.dense((stop - start,), UINT8))
    width = math.gcd(view.dtype.itemsize, stop - start)
    words = (x._replace(dtype=np.dtype(f"V{width}")) for x in (temporary, view.moved(start)))
    draft.steps.append(Copy.of_loops([Axis((stop - start) // width, (width, width))], *words))
    return view._replace(buffer=temporary.buffer, offset_bytes=-start)
