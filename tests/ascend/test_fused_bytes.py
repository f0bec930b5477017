"""Operands of one byte in fused kernels: the 8-bit floats on every target, and their exports with int8's."""

import host_model
import ml_dtypes
import numpy as np
import pytest
from support import BFLOAT16, assert_close, random_floats

import tilewright as tw
from tilewright import ascend as asc

SMALL = [asc.chip(name).derive(vector_cores=2, ub_bytes=48 * 1024) for name in ("ascend950", "ascend910b")]
E4M3, E5M2 = FLOAT8 = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]
in_both = pytest.mark.parametrize("dtype", FLOAT8, ids=str)
everywhere = pytest.mark.parametrize(
    "options",
    [{"target": "cpu"}, {"target": SMALL[0]}, {"target": SMALL[0], "disable": "vf_fusion"}],
    ids=["cpu", "VFs", "plain calls"],
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def around_every_tie(dtype):
    values = np.unique(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
    ties = np.append((values[1:] + values[:-1]) / 2, np.float32([464, 61440, 1e30, -1e-30, np.inf]))
    return np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])


@everywhere
@in_both
def test_every_value_converts_both_ways(dtype, options):
    codes, x = np.arange(256, dtype=np.uint8).view(dtype), around_every_tie(dtype)
    assert_same(tw.fuse(lambda x: x.astype(np.float32), **options)(codes), codes.astype(np.float32))
    narrow, again = tw.fuse(lambda x: (y := x.astype(dtype), y.astype(np.float32) + 1), **options)(x)
    assert_same(narrow, x.astype(dtype))
    assert_same(again, x.astype(dtype).astype(np.float32) + 1)


@pytest.mark.parametrize("other", [E4M3, E5M2, "float16", BFLOAT16, "int8", "int32", "bool"], ids=str)
def test_promotion_is_numpys(other):
    a, b = np.ones(4, E4M3), np.ones(4, other)
    for function in (np.multiply, lambda a, b: a * 0.5 + b):
        assert tw.plan(tw.fuse(function), a, b).to_dict()["outputs"][0]["dtype"] == function(a, b).dtype


def quantised(x, dtype=E4M3):
    x = x.astype(np.float32)
    scale = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-12) / float(ml_dtypes.finfo(dtype).max)
    return (x / scale).astype(dtype), scale


@everywhere
def test_quantising_and_back(options):
    x = random_floats((9, 333), BFLOAT16)
    plan = tw.plan(tw.fuse(quantised), x, **options)
    codes, scale = plan(x)
    assert len(plan.kernels) == 1
    assert_same(codes, quantised(x)[0])
    back = tw.fuse(lambda q, s: (q * s + q[0, 0]).astype(BFLOAT16), **options)(codes, scale)
    assert_close(back, codes.astype(np.float64) * scale + float(codes[0, 0]))


@pytest.mark.parametrize("target", ["cpu", "ascend950"])
def test_a_product_of_float8(target):
    a, b = random_floats((20, 70), E4M3), random_floats((70, 33), E4M3, 1)
    result = tw.fuse(lambda a, b: a.astype(np.float32) @ b.astype(np.float32), target=target)(a, b)
    assert_close(result, a.astype(np.float64) @ b.astype(np.float64))


def test_the_910b_lacks_float8():
    with pytest.raises(tw.UnsupportedError, match="ascend910b has no float8_e4m3fn"):
        tw.plan(tw.fuse(quantised), tw.spec((4, 8), "float16"), target="ascend910b")
    with pytest.raises(asc.UnsupportedInstructionError, match="uint8"), asc.Builder("k", "ascend910b") as k:
        k.buffer("bytes", E5M2, 32)


def test_a_vf_converts_bytes_itself():
    plan = tw.plan(tw.fuse(lambda x: (x >> 1) + 3), tw.spec(4096, "int8"), target="ascend950")
    assert plan.tiling["vector_functions"] == 1 and "Cast" not in plan.profile().instructions


@pytest.mark.parametrize("chip", SMALL, ids=str)
def test_integers_export(chip, tmp_path):
    def function(x, bytes_, counts):
        scaled = np.rint(x * 90).clip(-128, 127)
        return (
            scaled.astype(np.int8),
            bytes_ // 3,
            (counts * bytes_).astype(np.int16),
            counts > 0,
            x.argmax(1),
        )

    generator = np.random.default_rng(0)
    integers = [generator.integers(-(2**40), 2**40, (7, 100)).astype(dtype) for dtype in ("uint8", "int64")]
    args = random_floats((7, 100), np.float32), *integers
    plan = tw.plan(tw.fuse(function), *args, target=chip)
    host_model.passes(plan.export(tmp_path, args, expected=function(*args)))


@pytest.mark.parametrize(("dtype", "disable"), [(E4M3, ()), (E5M2, "vf_fusion")], ids=str)
def test_float8_exports(dtype, disable, tmp_path):
    def function(x, codes):
        return x.astype(dtype), codes.astype(np.float32) * codes[60]

    x = around_every_tie(dtype)
    args = x[~np.isnan(x.astype(dtype).astype(np.float32))], np.arange(256, dtype=np.uint8).view(dtype)
    plan = tw.plan(tw.fuse(function), *args, target=SMALL[0], disable=disable)
    host_model.passes(plan.export(tmp_path, args, expected=function(*args)))


def test_codes_reach_the_cube_in_8_bits_and_large_sums_leave_it_in_16():
    def layer(x, w, scale):
        codes = np.clip(np.rint(x / np.abs(x).max(-1, keepdims=True) * 127), -127, 127).astype(np.int8)
        y = ((codes.astype(np.int32) @ w.astype(np.int32)).astype(np.float32) * scale).astype(np.float16)
        return y - y.max(-1, keepdims=True)

    args = tw.spec((1024, 64), "float32"), tw.spec((64, 1024), "int8"), tw.spec(1024, "float32")
    plan = tw.plan(tw.fuse(layer), *args, target="ascend950")
    assert [kernel.template for kernel in plan.kernels] == ["resident", "mixed", "resident"]
    assert "int8[1024, 64] @ int8[64, 1024]" in str(plan)
