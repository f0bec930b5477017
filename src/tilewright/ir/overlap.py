"""Views that overlap themselves or each other, and which write wins where they do."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.ir.axes import Axis
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import at_most, dims_of, typical

# Deciding whether two views meet is NP-hard. Real views take a handful of steps; past this many,
# assuming that they meet is cheaper than finding out.
_MAX_SOLVER_STEPS = 1000


def may_overlap_itself(layout: Layout) -> bool:
    """False if no two elements share a byte. True may be a false alarm, as for extents 2, 3 by 3, 2."""
    if layout.size == 0:
        return False
    span_bytes, axes = layout.dtype.itemsize, zip(map(abs, layout.strides), layout.shape, strict=True)
    for stride, extent in sorted(axes, key=lambda axis: typical(axis[0])):
        if extent > 1 and stride < span_bytes:
            return True
        span_bytes += (extent - 1) * stride
    return False


def may_meet(first: Layout, second: Layout, distance_bytes: int) -> bool:
    """False if the views share no byte when the second starts `distance_bytes` after the first."""
    if dims_of((first, second, distance_bytes)):
        (start, stop), (other_start, other_stop) = first.byte_range, second.byte_range
        return not (
            at_most(stop, other_start + distance_bytes) or at_most(other_stop + distance_bytes, start)
        )
    try:
        pair = _phantom(first, 0), _phantom(second, distance_bytes)
        return bool(np.shares_memory(*pair, max_work=_MAX_SOLVER_STEPS))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError, ValueError):  # the last: too many elements for NumPy
        return True


def _phantom(layout: Layout, offset_bytes: int) -> np.ndarray[Any, Any]:
    """An array at a made-up address, good for address arithmetic only."""
    interface = {
        "version": 3,
        "data": (2**62 + offset_bytes, True),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"S{layout.dtype.itemsize}",  # "V" crashes NumPy 2.1.0
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def write_order(axes: Sequence[Axis]) -> list[Axis]:
    """Nest the (destination, source) axes of a copy, slowest first, as single-threaded PyTorch does.

    The last write of that loop nest wins. The comparison is not a consistent ordering, so this exact
    insertion sort is part of the definition, and axes of extent 1 take part in it.
    """
    order = list(reversed(axes))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            verdict = _is_slower(order[earlier], order[moving])
            if verdict:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif verdict is not None:
                break
    return order[::-1]


def _is_slower(axis: Axis, other: Axis) -> bool | None:
    """Whether `axis` belongs outside `other`; None if nothing decides. Zero strides never decide."""
    for stride, other_stride in zip(axis.strides, other.strides, strict=True):
        if stride == 0 or other_stride == 0:
            continue
        if abs(stride) != abs(other_stride):
            return abs(stride) > abs(other_stride)
        if axis.extent > other.extent:
            return True
    return None
