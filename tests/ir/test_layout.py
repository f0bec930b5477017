"""Layouts, axis merging and promotion."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BFLOAT16

import tilewright as tw
from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.dtypes import promote
from tilewright.ir.layout import Layout

AXES = st.lists(
    st.builds(Axis, st.integers(1, 4), st.tuples(*[st.sampled_from([0, 1, 2, 4, 8, -1, -2])] * 2)), max_size=4
)


def offsets(axes, operand):
    steps = ([index * axis.strides[operand] for index in range(axis.extent)] for axis in axes)
    return [sum(parts) for parts in itertools.product(*steps)]


@given(AXES)
def test_merging_keeps_the_order_of_visits(axes):
    merged = merge_axes(axes)
    assert [offsets(merged, operand) for operand in (0, 1)] == [offsets(axes, operand) for operand in (0, 1)]
    assert merge_axes(merged) == merged


def test_dense_and_broadcast_axes_merge():
    axes = [Axis(2, (60, 0)), Axis(1, (7, 7)), Axis(3, (20, 0)), Axis(5, (4, 4))]
    assert merge_axes(axes) == (Axis(6, (20, 0)), Axis(5, (4, 4)))


@given(AXES)
def test_byte_range(axes):
    layout = Layout(tuple(a.extent for a in axes), tuple(a.strides[0] for a in axes), np.dtype(np.int16))
    assert layout.byte_range == (min(offsets(axes, 0)), max(offsets(axes, 0)) + 2)


def test_bfloat16_promotes_as_float16_does():
    others = [np.dtype(name) for name in ("bool", "int8", "int16", "float16", "float64")]
    assert [promote(BFLOAT16, other) for other in others] == [BFLOAT16, BFLOAT16, "f4", "f4", "f8"]


@pytest.mark.parametrize("spelling", ["bfloat16", "BF16", torch.bfloat16, BFLOAT16])
def test_a_spec_is_the_layout_of_such_an_array(spelling):
    array = np.empty((3, 4), BFLOAT16)
    assert tw.spec([3, 4], spelling) == (array.shape, array.strides, array.dtype)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((-1,), "f4"), "negative"),
        (((2.5,), "f4"), "integer"),
        (((2,), "float7"), "not a dtype"),
        (((2, 3), "f4", (4,)), "differ in length"),
        (((2, 3), "f4", (3, 1)), "in bytes"),
        (((2**40, 2**40), "f4"), "too large"),
    ],
)
def test_bad_specs(arguments, message):
    with pytest.raises(tw.Error, match=message):
        tw.spec(*arguments)
