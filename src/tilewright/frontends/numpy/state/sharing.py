"""Which of a call's arrays share memory with one that the function writes."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_meet
from tilewright.runtime.arrays import NDArray, address_of, layout_of, take_in


class Overlap(NamedTuple):
    """Arrays are numbered inputs first, then those that are captured."""

    written: int
    other: int
    distance_bytes: int  # from the written array's first element to the other's


class Extent(NamedTuple):
    start: int
    stop: int
    number: int
    address: int
    layout: Layout


def extent_of(number: int, array: object) -> Extent:
    if type(array) is np.ndarray:
        layout, address = Layout(array.shape, array.strides, array.dtype), address_of(array)
    elif type(array) is Layout:  # a spec has no memory to share
        return Extent(0, 0, number, 0, array)
    else:
        layout, address = layout_of(array), address_of(take_in([array])[0][0])
    start, stop = _byte_range(layout)
    return Extent(address + start, address + stop, number, address, layout)


@lru_cache(maxsize=1024)
def _byte_range(layout: Layout) -> tuple[int, int]:
    return layout.byte_range


def _owners(arrays: Sequence[object]) -> list[int] | None:
    """Who allocated each array's memory, if NumPy did. Asking that is far quicker than asking an address."""
    owners = []
    for array in arrays:
        if type(array) is not np.ndarray:
            return None
        base = array.base
        if base is not None and (type(base) is not np.ndarray or base.base is not None):
            return None
        owners.append(id(array if base is None else base))
    return owners


class _ExtentIndex:
    """Extents, sorted so that those near an address are found without looking at the others."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = sorted(extents)
        self._starts = [extent.start for extent in self._extents]
        self._reaches = list(accumulate((extent.stop for extent in self._extents), max))

    def overlaps(self, own: Extent) -> list[Overlap]:
        found, position = [], bisect_left(self._starts, own.stop)
        while position and self._reaches[position := position - 1] > own.start:
            other = self._extents[position]
            distance_bytes = other.address - own.address
            if (
                other is not own
                and other.stop > own.start
                and may_meet(own.layout, other.layout, distance_bytes)
            ):
                found.append(Overlap(own.number, other.number, distance_bytes))
        return found


class Sharing:
    """Called with the inputs, it gives the overlaps of those at the `written` positions."""

    def __init__(self, written: Sequence[int], input_count: int, captured: Sequence[NDArray]) -> None:
        self._written = written
        self._captured = _ExtentIndex([extent_of(*numbered) for numbered in enumerate(captured, input_count)])
        owners = _owners(captured)
        self._captured_owners = None if owners is None else frozenset(owners)

    def __call__(self, *inputs: object) -> tuple[Overlap, ...]:
        if self._captured_owners is not None and (owners := _owners(inputs)) is not None:
            own = {owners[position] for position in self._written}
            if sum(map(own.__contains__, owners)) == len(own) == len(self._written) and own.isdisjoint(
                self._captured_owners
            ):
                return ()
        extents = [extent_of(*numbered) for numbered in enumerate(inputs)]
        maps = _ExtentIndex(extents), self._captured
        return tuple(sorted(x for i in self._written for side in maps for x in side.overlaps(extents[i])))
