"""The public copy operators: their meaning, what they accept and what they refuse."""

import mmap

import ml_dtypes
import numpy as np
import pytest
from copy_support import random_bytes
from hypothesis import given
from hypothesis import strategies as st
from support import EXHAUSTIVE, exhaustive_only, outside_cases, sample

import tilewright as tw

MAX_CASE_BYTES = 5 << 30 if EXHAUSTIVE else 1 << 20

DTYPES = ["?", "f2", ">f4", "c8", "c16", "M8[s]", "S5", "i2,f8", "V300"]


def random_array(shape, dtype, seed=0):
    dtype = np.dtype(dtype)
    return np.ndarray(shape, dtype, random_bytes(int(np.prod(shape)) * dtype.itemsize, seed))


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.flags.c_contiguous
    assert actual.tobytes() == expected.tobytes()


def cases(table):
    rows = outside_cases(table)
    fitting = [row for row in rows if row["elements"] * np.dtype(row["dtype"]).itemsize <= MAX_CASE_BYTES]
    return [pytest.param(row, id=row["id"]) for row in sample(fitting, 64)]


@pytest.mark.parametrize("dtype", [*DTYPES, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn], ids=str)
def test_any_fixed_width_dtype_keeps_its_bits(dtype):
    x = random_array((37, 41), dtype)
    bits = x.view(f"V{x.itemsize}")
    assert tw.contiguous(x.T).dtype == x.dtype
    assert tw.contiguous(x.T).tobytes() == bits.T.tobytes()
    assert tw.broadcast_to(x[:, :1], (37, 200)).tobytes() == np.repeat(bits[:, :1], 200, 1).tobytes()


def test_a_reversed_view_is_made_contiguous():
    assert tw.contiguous(np.arange(3)[::-1]).tolist() == [2, 1, 0]


def test_the_result_is_never_a_view():
    x = np.arange(6.0)
    for result in (tw.contiguous(x), tw.broadcast_to(x, 6), tw.tile(x, 1)):
        assert not np.shares_memory(result, x)


def test_rank_0_and_rank_64():
    assert_same_bits(tw.contiguous(np.array(2.5)), np.array(2.5))
    x = random_array((2,) * 12 + (1,) * 52, "u2").T
    assert_same_bits(tw.contiguous(x), x.copy())
    assert tw.tile(x, (2,)).shape == (*x.shape[:-1], 4)


def test_empty_views():
    assert tw.broadcast_to(np.ones((1, 3)), (0, 3)).shape == (0, 3)
    assert tw.contiguous(np.ones((4, 0)).T).shape == (0, 4)
    assert tw.tile(np.ones(3), (2, 0)).shape == (2, 0)
    dst = np.arange(4)
    assert tw.view_copy(dst, (0, 9), (9, 1), 99, dst[:0], (0, 9), (1, 1), 0).tolist() == [0, 1, 2, 3]


def test_minus_one_keeps_an_extent():
    x = random_array((4, 1), "f4")
    assert_same_bits(tw.broadcast_to(x, (2, -1, 5)), np.broadcast_to(x, (2, 4, 5)))


@given(st.lists(st.integers(0, 4), max_size=3), st.lists(st.integers(0, 4), max_size=4), st.booleans())
def test_tile_has_numpys_meaning(shape, reps, into_strided_out):
    x = random_array(shape, "u4").T
    expected = np.tile(x, reps)
    out = np.empty(expected.shape[::-1], "u4").T if into_strided_out else None
    np.testing.assert_array_equal(tw.tile(x, reps, out=out), expected, strict=True)


def test_tensors_in_give_tensors_out():
    torch = pytest.importorskip("torch")
    x = torch.arange(600.0).reshape(20, 30).to(torch.bfloat16)
    assert torch.equal(tw.contiguous(x.T), x.T)
    assert torch.equal(tw.tile(x, (2, 3)), x.tile(2, 3))
    dst = torch.zeros_like(x)
    size, stride = torch.tensor([30, 20]), torch.tensor([20, 1])
    assert tw.view_copy(dst, size, stride, 0, x, size, (1, 30), torch.tensor(0)) is dst
    assert torch.equal(dst.view(30, 20), x.T)


def test_offsets_past_32_bits():
    """Only the pages that are touched take memory."""
    storage = np.frombuffer(mmap.mmap(-1, 2**32 + 2**27), np.uint8)
    rows = np.ndarray((65, 70), np.uint8, storage, 0, (2**26 + 1, 1))
    x = random_array((70, 65), "u1")
    tw.copy(rows, x.T)
    np.testing.assert_array_equal(rows, x.T)
    assert_same_bits(tw.contiguous(rows.T), x)


@exhaustive_only  # it needs 2 GiB
def test_more_than_2_to_the_31_elements():
    result = tw.broadcast_to(np.array([7], np.int8), 2**31 + 5)
    assert (result.size, result.min(), result.max()) == (2**31 + 5, 7, 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.broadcast_to(np.ones((2, 3)), (3,)), ValueError, "does not broadcast"),
        (lambda: tw.broadcast_to(np.ones(3), (-1, 3)), ValueError, "negative extent"),
        (lambda: tw.broadcast_to(np.ones(1), (2**40, 2**40)), ValueError, "too large"),
        (lambda: tw.broadcast_to(np.ones(1), 2**56), MemoryError, "out of memory"),
        (lambda: tw.broadcast_to(np.ones(1), (2.5,)), TypeError, "shape must be an integer"),
        (lambda: tw.tile(np.ones(3), (2, -1)), ValueError, "negative count"),
        (lambda: tw.copy(np.ones(3), np.ones(3, "f4")), TypeError, "never converts"),
        (lambda: tw.copy(np.ones(3), np.ones(2)), ValueError, "does not broadcast"),
        (lambda: tw.copy(np.broadcast_to(1.0, 3), np.ones(3)), ValueError, "read-only"),
        (lambda: tw.contiguous(np.array([None])), TypeError, "holds references"),
        (lambda: tw.contiguous(np.ones(3), out=np.ones(4)), ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call()
    assert isinstance(raised.value, tw.Error)


def view_copy_arguments(**changes):
    valid = {
        "dst": np.zeros(12, np.int32),
        "dst_size": (2, 3),
        "dst_stride": (6, 2),
        "dst_storage_offset": 1,
        "src": np.arange(6, dtype=np.int32),
        "src_size": (2, 3),
        "src_stride": (1, 2),
        "src_storage_offset": 0,
    }
    return valid | changes


VIEW_COPIED = [0, 0, 0, 2, 0, 4, 0, 1, 0, 3, 0, 5]


@pytest.mark.parametrize("device_metadata", [False, True])
@pytest.mark.parametrize("spell", [tuple, list, np.int32, np.int64])
def test_view_copy_takes_sequences_and_arrays(spell, device_metadata):
    arguments = view_copy_arguments(dst_size=spell((2, 3)), dst_storage_offset=spell([1]))
    out = np.ones(12, np.int32)
    assert tw.view_copy(**arguments, out=out, device_metadata=device_metadata) is out
    assert (out.tolist(), arguments["dst"].any()) == (VIEW_COPIED, False)
    assert tw.view_copy(**arguments, device_metadata=device_metadata) is arguments["dst"]
    assert arguments["dst"].tolist() == VIEW_COPIED


@pytest.mark.parametrize("device_metadata", [False, True])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"src_size": (3, 2), "src_stride": (2, 1)}, ValueError, "must be equal"),
        ({"dst_stride": (1,)}, ValueError, "a stride for each"),
        ({"dst_size": (-2, 3)}, ValueError, "extents of 0 or more"),
        ({"dst_storage_offset": 2}, ValueError, "elements 2 to 12, outside its storage of 12"),
        ({"src_stride": (-1, 2)}, ValueError, "elements -1 to 4"),
        ({"dst_stride": np.int64([0, -(2**63)])}, ValueError, "outside its storage"),  # wraps to 0
        ({"dst_size": (1,) * 65}, ValueError, "the limit is 64"),
        ({"dst_size": np.float32([2, 3])}, TypeError, "dst_size is float32"),
        ({"dst_size": np.int32([2, 3]), "src_size": np.int64([2, 3])}, TypeError, "all int32 or all int64"),
        ({"src": np.arange(6.0)}, TypeError, "never converts"),
        ({"src": np.arange(12, dtype=np.int32)[::2]}, ValueError, "must be dense"),
    ],
)
def test_view_copy_refuses_before_it_writes(changes, error, message, device_metadata):
    arguments, out = view_copy_arguments(**changes), np.ones(12, np.int32)
    for given_out in (None, out):
        with pytest.raises(error, match=message):
            tw.view_copy(**arguments, out=given_out, device_metadata=device_metadata)
    assert out.all()
    assert not arguments["dst"].any()


def test_one_plan_with_device_metadata_serves_any_views():
    plan = tw.plan(tw.view_copy, *view_copy_arguments().values(), device_metadata=True)
    assert plan.template == "deferred"
    assert plan(*view_copy_arguments().values()).tolist() == VIEW_COPIED
    other = view_copy_arguments(dst_stride=(1, 2), dst_storage_offset=6)
    assert plan(*other.values()).tolist() == [0] * 6 + [0, 1, 2, 3, 4, 5]
    with pytest.raises(tw.ArgumentError, match="outside its storage"):
        plan(*view_copy_arguments(dst_storage_offset=9).values())


@pytest.mark.parametrize("row", cases("broadcast_to"))
def test_outside_broadcast_cases(row):
    x = random_array(row["x_shape"], row["dtype"])
    if row.get("error"):
        with pytest.raises(tw.ArgumentError):
            tw.broadcast_to(x, row["shape"])
    else:
        assert_same_bits(tw.broadcast_to(x, row["shape"]), np.broadcast_to(x, row["shape"]))


@pytest.mark.parametrize("row", cases("view_copy"))
def test_outside_view_copy_cases(row):
    dst = random_array((row["dst_storage"],), row["dtype"], 1)
    src = np.zeros(row["src_storage"], row["dtype"])  # of a huge storage, only the view is ever touched
    expected = dst.copy()

    def view(storage, side):
        strides = [stride * storage.itemsize for stride in row[f"{side}_stride"]]
        bits = storage.view(f"V{storage.itemsize}")
        return np.lib.stride_tricks.as_strided(bits[row[f"{side}_offset"] :], row["size"], strides)

    view(src, "src")[...] = random_array(row["size"], f"V{src.itemsize}", 2)
    view(expected, "dst")[...] = view(src, "src")
    size = row["size"]
    tw.view_copy(
        dst, size, row["dst_stride"], row["dst_offset"], src, size, row["src_stride"], row["src_offset"]
    )
    assert np.array_equal(dst.view(np.uint8), expected.view(np.uint8))
