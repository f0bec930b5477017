"""Taking out of an overlapping copy the writes that later ones are sure to replace.

Where windows slide, the next trip of an outer loop covers all but the first few elements of this one.
What is left is a few copies that do not overlap, and as many writes as there are addresses.
"""

import math

from tilewright.ir.copy import Copy
from tilewright.ir.view import along

MAX_PARTS = 16


def surviving_parts(work: Copy) -> list[Copy] | None:
    """Copies without overlap that, run in this order, have the result of `work`. None if none are found."""
    parts, pending = [], [work]
    while pending:
        part = pending.pop()
        outer = next((index for index in range(len(part.axes)) if _trips_meet(part, index)), None)
        if outer is None:
            parts.append(part.unordered())
        elif (halves := _split(part, outer)) and len(parts) + len(pending) + 2 <= MAX_PARTS:
            pending += reversed(halves)
        else:
            return None
    return parts


def _split(work: Copy, outer: int) -> tuple[Copy, Copy] | None:
    """The early trips of the slowest loop whose trips meet, trimmed, and then its last trips, whole."""
    slow = work.axes[outer]
    for inner, fast in enumerate(work.axes[outer + 1 :], outer + 1):
        # So many trips of the slow loop move as far as so many of the fast one.
        common = math.gcd(slow.dst_stride, fast.dst_stride)
        slow_trips, fast_trips = abs(fast.dst_stride) // common, abs(slow.dst_stride) // common
        if slow_trips < slow.extent and fast_trips < fast.extent:
            rows, columns = range(slow.extent), range(fast.extent)
            kept = columns[:fast_trips] if slow.dst_stride * fast.dst_stride > 0 else columns[-fast_trips:]
            early = work.sliced({outer: rows[:-slow_trips], inner: kept})
            return early, work.sliced({outer: rows[-slow_trips:]})
    return None


def _trips_meet(work: Copy, index: int) -> bool:
    """Whether two trips of a loop may write one byte. If any two do, the first and a later one do."""
    axis, faster = work.axes[index], work.axes[index + 1 :]
    first, later = faster, (axis._replace(extent=axis.extent - 1), *faster)
    return along(first, work.views)[0].may_meet(along(later, work.views)[0], axis.dst_stride)
