"""Products of 8-bit factors, and products whose prologues and epilogues run on the vector cores."""

import host_model
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_support import (
    TILES,
    both_chips,
    by_columns,
    codes,
    floats,
    small,
    w8a8,
    w8a8_case,
    weight_only,
    weight_only_case,
    wide,
)
from support import EXHAUSTIVE, assert_close

import tilewright as tw


def templates(plan):
    return [kernel.template for kernel in plan.kernels]


@tw.fuse
def integer_product(a, b, bias):
    return a.astype(np.int32) @ b.astype(np.int32) + bias


@both_chips
@pytest.mark.parametrize("turns", ["", "a", "b"])
@pytest.mark.parametrize("batch", [(), (5,)])
def test_int8_into_int32_is_exact(batch, turns, target):
    a, b, bias = (
        codes(*batch, 37, 100),
        codes(*batch, 100, 70),
        np.random.default_rng(0).integers(-(2**30), 2**30, 70, np.int32),
    )
    a, b = (by_columns(x) if name in turns else x for name, x in (("a", a), ("b", b)))
    plan = tw.plan(integer_product, a, b, bias, target=small(target), tiling=None if batch else TILES)
    assert [kernel.launch.program.core for kernel in plan.kernels] == ["cube"]
    np.testing.assert_array_equal(plan(a, b, bias), a.astype(np.int32) @ b + bias)


def test_other_integers_run_on_the_vector_cores():
    a, b, bias = codes(3, 20).astype(np.int16) * 99, codes(20, 5), np.arange(5, dtype=np.int32)
    plan = tw.plan(integer_product, a, b, bias, target=small("ascend950"))
    assert "multiplies no integers but int8" in str(plan)
    np.testing.assert_array_equal(plan(a, b, bias), a.astype(np.int32) @ b + bias)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_the_950_multiplies_float8_as_it_is(dtype):
    a, b = floats(20, 70, dtype=dtype), floats(70, 40, dtype=dtype)
    plan = tw.plan(
        tw.fuse(lambda a, b: a.astype(np.float32) @ b.astype(np.float32)), a, b, target="ascend950"
    )
    assert [kernel.launch.program.core for kernel in plan.kernels] == ["cube"]
    assert_close(plan(a, b), np.matmul(*wide(a, b)))


@both_chips
@pytest.mark.parametrize("tiling", [None, TILES])
def test_w8a8_is_one_launch(tiling, target):
    args, expected = w8a8_case()
    plan = tw.plan(w8a8, *args, target=small(target), tiling=tiling)
    assert templates(plan) == ["mixed"]
    assert_close(plan(*args), expected)


def dequantising(scale, dtype):
    return tw.fuse(lambda *args: (integer_product(*args).astype(np.float32) * scale * 0.3).astype(dtype))


@both_chips
@pytest.mark.parametrize("batch", [(), (5,)])
def test_fixpipe_applies_constant_scales(batch, target, tmp_path):
    a, b, bias = args = codes(*batch, 37, 100), codes(*batch, 100, 70), np.arange(70, dtype=np.int32) * 999
    scale, dtype = floats(70, dtype="f4") / 99, "bfloat16" if batch and target == "ascend950" else "float16"
    plan = tw.plan(dequantising(scale, dtype), *args, target=small(target), tiling=None if batch else TILES)
    assert [kernel.launch.program.core for kernel in plan.kernels] == ["cube"]
    expected = (np.matmul(*wide(a, b)) + bias) * scale * 0.3
    assert_close(plan(*args), expected)
    if not batch:
        host_model.passes(plan.export(tmp_path, args, expected=expected))


@pytest.mark.parametrize(
    ("scale", "dtype", "options"),
    [(0.1, "bfloat16", {}), (0.1, "float16", {"precision": "exact"}), (np.inf, "float16", {})],
)
def test_what_fixpipe_cannot_scale_goes_to_the_vector_cores(scale, dtype, options):
    args = codes(5, 32), codes(32, 16), np.zeros(16, np.int32)
    assert tw.plan(dequantising(scale, dtype), *args, target="ascend910b", **options).template == "mixed"


@both_chips
@pytest.mark.parametrize("turned", [False, True])
def test_weights_are_widened_on_their_way_to_the_cube(turned, target):
    args, expected = weight_only_case(turned=turned)
    plan = tw.plan(weight_only, *args, target=small(target), tiling={"base_n": 32, "l1_k": 64})
    assert templates(plan) == ["mixed"]
    assert_close(plan(*args), expected)


def test_a_factor_that_many_tiles_need_is_made_once_in_16_bits():
    args = tw.spec((4096, 1024), "float16"), tw.spec((1024, 1024), "int8"), *[tw.spec((1024,), "float16")] * 2
    plan = tw.plan(weight_only, *args, target="ascend950")
    assert len(plan.kernels) == 2
    assert "float16[4096, 1024] @ float16[1024, 1024]" in str(plan)


@both_chips
def test_a_prologue_an_epilogue_a_residual_and_a_scalar(target):
    def layer(x, w, residual, gain):
        return (np.maximum(x.astype(np.float32) @ (w.astype(np.float32) * gain) + residual, 0) * gain).astype(
            x.dtype
        )

    args = floats(2, 9, 40, dtype="f4"), codes(40, 50), floats(2, 9, 50), 0.01
    plan = tw.plan(tw.fuse(layer), *args, target=small(target))
    assert templates(plan) == ["mixed"]
    x, w, residual = wide(*args[:3])
    assert_close(plan(*args[:3], 0.02), np.maximum(x @ (w * 0.02) + residual, 0) * 0.02)


@settings(max_examples=300 if EXHAUSTIVE else 6)
@given(st.data())
def test_any_shapes_and_layouts(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    def laid_out(x):
        return pick(np.asarray, by_columns, lambda x: np.repeat(x, 2, -1)[..., ::2])(x)

    batch, m, n, k = pick((), (2,)), pick(17, 1, 70, 300), pick(33, 1, 64, 130), pick(50, 1, 32, 600)
    scale, bias = floats(*pick((n,), (1,)), dtype="f4") / 99, floats(*pick((n,), (m, 1), (*batch, m, n)))
    a, w = laid_out(pick(codes, floats)(*batch, m, k)), laid_out(codes(*pick((), batch), k, n))

    def layer(a, w, scale, bias, real=np.float32):
        if a.dtype == np.int8:
            sums = (a.astype(np.int32) @ w.astype(np.int32)).astype(real) * scale
        else:
            sums = a.astype(real) @ (w.astype(real) * scale)
        return np.abs(sums + bias) + 10  # so that a lone result is not near 0

    fused = tw.fuse(layer, target=small(pick("ascend950", "ascend910b")))
    assert_close(fused(a, w, scale, bias), layer(a, w, scale, bias, np.float64))


@pytest.mark.parametrize("options", [{"disable": ["epilogue"]}, {"template": "broadcast_batch"}])
def test_a_user_can_keep_the_steps_apart(options):
    args, expected = w8a8_case()
    plan = tw.plan(w8a8, *args, target=small("ascend950"), **options)
    assert len(plan.kernels) == 2
    assert_close(plan(*args), expected)


@both_chips
def test_one_plan_serves_a_named_dimension(target):
    (a, b, scale, row_scale), expected = w8a8_case()
    m = tw.dim("tokens", min=33, max=64)
    plan = tw.plan(w8a8, tw.spec((m, 100), "int8"), b, scale, tw.spec((m,), "float32"), target=small(target))
    assert templates(plan) == ["mixed"]
    for rows in (33, 64):
        assert_close(plan(a[:rows], b, scale, row_scale[:rows]), expected[:rows])


@both_chips
def test_a_quantised_constant_stays_in_8_bits(target):
    x, w = floats(3, 300, dtype="bfloat16"), tw.quantize(floats(70, 300, dtype="bfloat16"), "int8", axis=1)
    plan = tw.plan(tw.fuse(lambda x: x @ w.T), x, target=small(target))
    assert templates(plan) == ["mixed"]
    assert "@ int8[300, 70]" in str(plan)
    assert_close(plan(x), np.matmul(*wide(x, np.asarray(w).T)))


def test_a_constant_that_is_quantised_in_groups_is_widened():
    x, grouped = floats(3, 64), tw.quantize(floats(64, 70), "int4", axis=0)
    plan = tw.plan(tw.fuse(lambda x: x @ grouped), x, target="ascend950")
    assert "one scale for each channel" in str(plan)
    assert_close(plan(x), np.matmul(*wide(x, np.asarray(grouped))))
