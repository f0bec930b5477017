"""Loop axes that several operands share, and their reduction to the fewest that mean the same."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.ir.sizes import same


class Axis(NamedTuple):
    """One loop: its trip count, and how many bytes each operand advances per trip."""

    extent: int
    strides: tuple[int, ...]

    # The operands of a copy.

    @property
    def dst_stride(self) -> int:
        return self.strides[0]

    @property
    def src_stride(self) -> int:
        return self.strides[1]


def shared_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Axis, ...]:
    """The axes of operands that have one shape, given each operand's strides."""
    return tuple(Axis(extent, tuple(steps)) for extent, *steps in zip(shape, *strides, strict=True))


def trips(axes: Iterable[Axis]) -> int:
    """Of the innermost of these loops, in all."""
    return math.prod(axis.extent for axis in axes)


def merge_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Drop axes of extent 1 and join neighbours that every operand walks as one.

    Axes are listed slowest first. Elements are visited in the same order as before.
    """
    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if merged and same(merged[-1].strides, tuple(stride * axis.extent for stride in axis.strides)):
            merged[-1] = Axis(merged[-1].extent * axis.extent, axis.strides)
        else:
            merged.append(axis)
    return tuple(merged)
