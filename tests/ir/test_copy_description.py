"""From two views to a `Copy`, and from an overlapping one to its surviving parts."""

import numpy as np
import pytest

from tilewright.ir.axes import Axis
from tilewright.ir.copy import Copy
from tilewright.ir.view import View
from tilewright.passes.trimming import surviving_parts
from tilewright.runtime.arrays import layout_of


def between(dst, src):
    return Copy.between(View(0, *layout_of(dst)), View(1, *layout_of(src)))


def loops(*axes):
    dst, src = (View(buffer, (), (), np.dtype("uint8")) for buffer in (0, 1))
    return Copy.of_loops([Axis(extent, tuple(strides)) for extent, *strides in axes], dst, src)


def described(work):
    return work.itemsize, work.axes, work.dst.offset_bytes, work.src.offset_bytes, work.overlapping


def test_axes_merge_whatever_their_order_and_direction():
    x = np.empty((4, 1, 5, 6), np.float32).T[::-1]
    assert described(between(x, x)) == (4, ((120, (4, 4)),), -20, -20, False)


def test_axes_stay_apart_if_either_side_has_gaps():
    x = np.empty((4, 6), np.uint8)
    assert between(x[:, :3].copy(), x[:, :3]).axes == ((4, (3, 6)), (3, (1, 1)))


def test_only_the_last_trip_of_a_zero_destination_stride_is_kept():
    assert described(loops((5, 0, 10), (3, 1, 1))) == (1, ((3, (1, 1)),), 0, 40, False)


@pytest.mark.parametrize(
    ("work", "addresses"),
    [
        (loops((1000, 16, 64), (64, 1, 1)), 999 * 16 + 64),
        (loops((100, 3, 100), (100, 2, 1)), 494),
        (loops((1000, -1, 1000), (1000, 1, 1)), 1999),
        (loops((9, 5000, 1), (50, 52, 2), (3, 52, 3), (50, 1, 5), (3, 1, 7)), 9 * 52 * 52),
    ],
)
def test_sliding_windows_are_trimmed_to_one_write_per_address(work, addresses):
    parts = surviving_parts(work)
    assert sum(part.size for part in parts) == addresses
    assert not any(part.overlapping for part in parts)


def test_strides_that_interlock_are_not_trimmed():
    assert surviving_parts(loops((4, 11, 1), (4, 7, 4), (4, 4, 16))) is None
