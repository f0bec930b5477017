"""A source that shares memory with the destination is read first, and set aside only if it must be."""

import tracemalloc

import numpy as np
import pytest
from copy_support import after_serial_copy, random_bytes, span, view_of
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.passes import aliasing


def peak_bytes(call):
    """What a call allocates at most, once it has been planned."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_columns_shifted_onto_their_neighbours():
    x = np.arange(8).reshape(2, 4)
    tw.copy(x[:, 1:], x[:, :3])
    assert x.tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]


@settings(max_examples=200)
@given(st.data())
def test_the_result_is_that_of_a_separate_source(data):
    """The source's own strides break ties in the write order, so a temporary's must not."""
    shape = data.draw(st.lists(st.integers(1, 5), max_size=3))
    strides = st.tuples(*[st.sampled_from([4, 8, 12, 20, 100, 0, -4, -20]) for _ in shape])
    dst_strides = data.draw(strides)
    src_strides = data.draw(strides | st.just(dst_strides))
    dst_start, src_start = (data.draw(st.sampled_from([0, 4, 8, 20, 1])) for _ in range(2))
    storage = random_bytes(20 + max(span(shape, s, 4)[1] for s in (dst_strides, src_strides)))
    expected, separate = storage.copy(), storage.copy()
    for dst, src in ((expected, separate), (storage, storage)):
        tw.copy(
            view_of(dst, shape, dst_strides, 4, dst_start), view_of(src, shape, src_strides, 4, src_start)
        )
    np.testing.assert_array_equal(storage, expected)


@pytest.mark.parametrize("shift_bytes", [-700, -404, -4, -1, 1, 4, 400, 900])
def test_a_shift_goes_slab_by_slab(shift_bytes, monkeypatch):
    monkeypatch.setattr(aliasing, "_MIN_SLAB_BYTES", 700)
    storage = random_bytes(12_000)
    dst, src = (view_of(storage, (23, 90), (400, 4), 4, 1000 + start) for start in (0, shift_bytes))
    expected = after_serial_copy(storage, dst, storage, src)
    tw.copy(dst, src)
    np.testing.assert_array_equal(storage, expected)


@pytest.mark.parametrize(
    ("views", "limit_bytes"),
    [
        (lambda x: (x, x), 0),
        (lambda x: (x[:, ::2], x[:, 1::2]), 0),
        (lambda x: (x[:, :1024], x[:, 1024:]), 0),
        (lambda x: (x, x[5]), 8 << 10),
        (lambda x: (x[1:], x[:-1]), 1 << 20),
        (lambda x: (x, np.ndarray(x.shape, x.dtype, x, 0, (4, 4))), 16 << 10),
        (lambda x: (x, x.T), 16 << 20),
    ],
    ids=["itself", "interleaved", "halves", "own row", "shift", "windows", "transposed"],
)
def test_a_temporary_is_no_larger_than_needed(views, limit_bytes):
    x = np.arange(2048 * 2048, dtype=np.int32).reshape(2048, 2048)
    expected = x.copy()
    views(expected)[0][...] = views(x)[1]
    dst, src = views(x)
    tw.copy(dst, src)
    np.testing.assert_array_equal(x, expected)
    assert peak_bytes(lambda: tw.copy(dst, src)) <= limit_bytes + 4096


def test_out_may_alias_the_input():
    x = np.arange(12)
    assert tw.tile(x[1:4], 4, out=x).tolist() == [1, 2, 3] * 4
    x = np.arange(9).reshape(3, 3)
    assert tw.broadcast_to(x[:, 1], (3, 3), out=x).tolist() == [[1, 4, 7]] * 3
    x = np.arange(4).reshape(2, 2)
    assert tw.contiguous(x.T, out=x).tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("device_metadata", [False, True])
@given(st.tuples(*[st.sampled_from([0, 3, 12, 20])] * 3))
def test_view_copy_with_its_three_storages_anywhere_in_one(device_metadata, starts):
    memory = np.arange(32)
    dst, src, out = (memory[start : start + 12] for start in starts)
    expected = dst.copy()
    expected[1:9:2] = src[11:3:-2]
    arguments = (dst, [4], [2], 1, src, [4], [-2], 11)
    tw.plan(tw.view_copy, *arguments, device_metadata=device_metadata)(*arguments, out=out)
    np.testing.assert_array_equal(out, expected)
