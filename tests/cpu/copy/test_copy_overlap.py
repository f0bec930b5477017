"""Destinations that overlap themselves, against single-threaded PyTorch and against a serial loop."""

import math

import numpy as np
import pytest
from copy_support import after_serial_copy, fenced_view, span
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import EXHAUSTIVE

import tilewright as tw
from tilewright.cpu.kernels.copy import job

TEMPLATES = [None, "overlap_reverse", "overlap_forward"]


@pytest.fixture(autouse=True)
def share_small_copies(monkeypatch, set_threads):
    monkeypatch.setattr(job, "_GRAIN_MOVES", 8)
    set_threads(3)


@pytest.fixture
def serial_torch():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch
    torch.set_num_threads(threads)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("size", "dst_stride", "src_stride", "expected"),
    [
        ((3, 2), (1, 2), (2, 1), [0, 2, 1, 3, 5]),
        ((2, 3), (1, 1), (3, 1), [0, 1, 2, 5]),
        ((3, 2), (1, 1), (2, 1), [0, 2, 4, 5]),
        ((3, 2), (1, 1), (1, 3), [0, 3, 4, 5]),
    ],
)
def test_worked_examples(size, dst_stride, src_stride, expected, template):
    arguments = (np.zeros(len(expected), int), size, dst_stride, 0, np.arange(6), size, src_stride, 0)
    assert tw.plan(tw.view_copy, *arguments, template=template)(*arguments).tolist() == expected


def test_zero_and_negative_strides_as_documented():
    src = np.arange(6)
    assert tw.view_copy(np.zeros(3, int), (2, 3), (0, 1), 0, src, (2, 3), (3, 1), 0).tolist() == [3, 4, 5]
    assert tw.view_copy(np.zeros(4, int), (3, 2), (-1, 1), 2, src, (3, 2), (2, 1), 0).tolist() == [4, 5, 3, 1]


@settings(max_examples=3000 if EXHAUSTIVE else 200)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 4, 7, 20]), st.integers(1, 9), st.integers(0, 9)),
        min_size=2,
        max_size=4,
    )
)
def test_equals_single_threaded_pytorch(serial_torch, axes):
    size, dst_stride, src_stride = zip(*axes, strict=True)
    src = np.arange(span(size, src_stride, 1)[1], dtype=np.int32)
    expected = serial_torch.full((span(size, dst_stride, 1)[1],), -1, dtype=serial_torch.int32)
    expected.as_strided(size, dst_stride).copy_(serial_torch.from_numpy(src).as_strided(size, src_stride))
    dst = np.full(len(expected), -1, np.int32)
    tw.view_copy(dst, size, dst_stride, 0, src, size, src_stride, 0)
    np.testing.assert_array_equal(dst, expected.numpy())


@settings(max_examples=3000 if EXHAUSTIVE else 200)
@given(st.data())
def test_every_method_equals_a_serial_loop(data):
    """Strides may be negative, or make elements overlap in part. Distinct ones leave one possible order."""
    rank, itemsize = data.draw(st.integers(1, 4)), data.draw(st.sampled_from([4, 1, 2]))
    shape = data.draw(st.lists(st.sampled_from([2, 3, 5, 8, 33, 70]), min_size=rank, max_size=rank))
    assume(math.prod(shape) < 30_000)
    unit = data.draw(st.sampled_from([itemsize, itemsize, 1]))
    steps = st.lists(
        st.sampled_from([1, 2, 3, 4, 6, 7, 16, 50, 601]), min_size=rank, max_size=rank, unique=True
    )
    signs = st.sampled_from([1, 1, -1])
    dst_strides = [unit * step * data.draw(signs) for step in sorted(data.draw(steps), reverse=True)]
    src_strides = [stride * data.draw(signs) for stride in np.empty(shape, f"V{itemsize}").strides]
    side = data.draw(st.sampled_from(["start", "end"]))
    src_storage, src = fenced_view(shape, src_strides, itemsize, side, 2)
    for template in TEMPLATES:
        dst_storage, dst = fenced_view(shape, dst_strides, itemsize, side, 1)
        expected = after_serial_copy(dst_storage, dst, src_storage, src)
        plan = tw.plan(tw.copy, dst, src, template=template)
        assume(plan.template.startswith("overlap"))
        plan(dst, src)
        np.testing.assert_array_equal(dst_storage, expected)


@pytest.mark.parametrize(
    ("size", "dst_stride", "template"),
    [
        ((200_000, 64), (16, 1), "overlap_trim"),
        ((100, 3, 100, 3), (102, 102, 1, 1), "overlap_trim"),
        ((60,) * 5, (13, 11, 7, 5, 3), "overlap_reverse"),
        ((30, 20), (1_000_003, 999_983), "overlap_trim"),
        ((30, 20, 10), (1_000_003, 999_983, 999_963), "overlap_forward"),
    ],
)
def test_the_method_follows_the_cost(size, dst_stride, template):
    storage = tw.spec(10**9, "f4")
    src_stride = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    assert (
        tw.plan(tw.view_copy, storage, size, dst_stride, 0, storage, size, src_stride, 0).template == template
    )


@pytest.mark.parametrize("template", [None, "overlap_reverse"])
def test_a_trillion_writes_cost_only_their_addresses(template):
    n = 10**6
    src = np.arange(3 * n, dtype=np.int32)
    arguments = (np.zeros(2 * n - 1, np.int32), (n, n), (1, 1), 0, src, (n, n), (2, 1), 0)
    dst = tw.plan(tw.view_copy, *arguments, template=template)(*arguments)
    rows = np.minimum(np.arange(2 * n - 1), n - 1)
    np.testing.assert_array_equal(dst, 2 * rows + np.arange(2 * n - 1) - rows)


def test_a_view_may_have_more_elements_than_a_word_can_count():
    size, src = (1000,) * 7, np.arange(1000, dtype=np.int32)
    dst = tw.view_copy(np.zeros(6994, np.int32), size, (1,) * 7, 0, src, size, (1, 0, 0, 0, 0, 0, 0), 0)
    np.testing.assert_array_equal(dst, np.minimum(np.arange(6994), 999))
