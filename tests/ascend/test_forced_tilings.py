"""Forcing fields of a product's tiling, and blocking it for L2."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXHAUSTIVE

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.chips import KIB
from tilewright.cli.analysis import Analysis

SQUARE, HUGE = tw.spec((1024, 1024), "float16"), tw.spec((8192, 8192), "float16")


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float16)


def plan_square(**tiling):
    return tw.plan(tw.matmul, SQUARE, SQUARE, target="ascend950", tiling=tiling)


extents = st.integers(1, 7).map((16).__mul__)
fields = dict.fromkeys(["base_m", "base_n", "base_k", "l1_m", "l1_n", "l1_k", "l2_n"], extents)
fields |= dict.fromkeys(["block_num", "iter_batch_l1", "iter_batch_l0"], st.integers(1, 4))
tilings = st.lists(st.sampled_from(list(fields)), min_size=1, max_size=3, unique=True).flatmap(
    lambda names: st.fixed_dictionaries({name: fields[name] for name in names})
)


@settings(max_examples=300 if EXHAUSTIVE else 30, deadline=None)
@given(st.sampled_from(["ascend950", "ascend910b"]), tilings, *[st.integers(1, 100)] * 3, st.booleans())
def test_a_forced_tiling_is_obeyed_and_right_or_else_refused(target, tiling, m, n, k, has_bias):
    arrays = [integers(3, m, k), integers(3, k, n), integers(n)][: 2 + has_bias]
    try:
        plan = tw.plan(tw.matmul, *arrays, target=target, tiling=tiling)
    except (tw.ArgumentError, tw.UnsupportedError) as error:
        assert any(name in str(error) for name in tiling)
        return
    assert tiling.items() <= plan.tiling.items()
    np.testing.assert_array_equal(plan(*arrays), arrays[0].astype(np.float64) @ arrays[1] + sum(arrays[2:]))


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
@pytest.mark.parametrize("l2_n", [16, 32, 48, 96])
def test_panels_of_any_width_cover_the_result(target, l2_n):
    a, b, bias = integers(2, 50, 40), integers(2, 40, 100), integers(100)
    tiling = {"l1_m": 16, "l1_n": 16, "l2_n": l2_n, "block_num": 3}
    plan = tw.plan(tw.matmul, a, b, bias, target=target, tiling=tiling)
    np.testing.assert_array_equal(plan(a, b, bias), a.astype(np.float64) @ b + bias)


def test_a_product_that_l2_cannot_hold_is_blocked_for_it():
    chip = asc.ASCEND950.derive(cube_cores=2, l1_bytes=32 * KIB, l0c_bytes=4 * KIB, l2_bytes=256 * KIB)
    a, b = integers(96, 512), integers(512, 300)
    plan = tw.plan(tw.matmul, a, b, target=chip)
    assert plan.tiling["l2_n"] < 300
    assert plan.profile().l2.missed_bytes < 2 * (a.nbytes + b.nbytes)
    np.testing.assert_array_equal(plan(a, b), a.astype(np.float64) @ b)


def test_the_largest_published_product_keeps_up_with_huaweis():
    assert tw.plan(tw.matmul, HUGE, HUGE, target="ascend950").profile().time_us == pytest.approx(
        2558, rel=0.1
    )


def test_the_advice_for_an_unblocked_product_names_l2():
    plan = tw.plan(tw.matmul, HUGE, HUGE, target="ascend950", tiling={"l2_n": 8192, "l1_k": 256})
    assert "it loses because L2 loses" in str(plan)
    assert "blocked for L2" in Analysis.of(plan, None, (), exact=False).bottleneck.explanation


@pytest.mark.parametrize(
    ("tiling", "words"),
    [({"block_num": 4}, "it uses 4 cores"), ({"base_m": np.int64(16), "base_n": 16}, "l1_to_l0a moves")],
)
def test_the_plan_says_why_a_forced_tiling_loses(tiling, words):
    plan = plan_square(**tiling)
    assert (
        f"modelled at {plan.profile().time_us:.2f} us, against {plan_square().profile().time_us:.2f}"
        in str(plan)
    )
    assert words in str(plan)
    assert pickle.loads(pickle.dumps(plan)).tiling == plan.tiling


def test_a_whole_tiling_can_be_given_back():
    for a, b in [(SQUARE, SQUARE), (tw.spec((8, 64, 32, 64), "float16"), tw.spec((8, 1, 64, 32), "float16"))]:
        tiling = tw.plan(tw.matmul, a, b, target="ascend910b").tiling
        assert tw.plan(tw.matmul, a, b, target="ascend910b", tiling=tiling).tiling == tiling


def test_a_products_field_reaches_it_behind_other_kernels():
    plan = tw.plan(
        tw.matmul, SQUARE, SQUARE, SQUARE, target="ascend950", tiling={"base_m": 48}, disable=["epilogue"]
    )
    assert [kernel.tiling.get("base_m") for kernel in plan.kernels] == [48, None]


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        ({"base_m": 100}, "multiple of 16"),
        ({"base_m": 0}, "positive integer"),
        ({"base_m": "64"}, "positive integer"),
        ({"base_m": 512, "base_n": 512}, "do not fit .*L0C"),
        ({"base_m": 128, "l1_m": 64}, "none of its tilings has l1_m=64 with base_m=128"),
        ({"block_num": 33}, "32 cubes"),
        ({"basem": 64}, "no field 'basem', only .*base_m"),
        ({"k": 64}, "k=64 cannot be forced"),
    ],
)
def test_an_impossible_tiling_is_refused_with_its_cause(tiling, message):
    with pytest.raises(ValueError, match=message):
        plan_square(**tiling)


def test_a_function_keeps_a_parameter_named_tiling():
    scaled = tw.fuse(lambda x, tiling: x * tiling)
    assert tw.plan(scaled, np.ones(3), tiling=2.0)(np.ones(3))[0] == 2


def centred(x):
    return x - x.max(-1, keepdims=True)


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
@pytest.mark.parametrize(
    ("function", "tiling", "template"),
    [
        (centred, {"tile_kept": 7, "block_num": 2}, "resident"),
        (centred, {"tile_swept": 128}, "split"),
        (lambda x: x * x[0], {"tile_kept": 30, "tile_swept": 64, "block_num": 9}, "map"),
    ],
)
def test_a_fused_kernel_takes_a_forced_tile(function, tiling, template, target):
    x = np.random.default_rng(0).standard_normal((30, 300), np.float32)
    plan = tw.plan(tw.fuse(function), x, target=target, tiling=tiling)
    assert plan.template == template
    assert tiling.items() <= plan.tiling.items()
    assert "the forced tiling is modelled at" in str(plan)
    np.testing.assert_array_equal(plan(x), function(x))


@pytest.mark.parametrize(
    ("tiling", "message"),
    [
        ({"tile_swept": 100}, "tile_swept is 3000, or a multiple of 64 below that"),
        ({"tile_kept": 200, "tile_swept": 3000}, "with what is forced, 200 x 3000, needs"),
        ({"block_num": 99}, "block_num is at most"),
    ],
)
def test_an_impossible_tile_of_a_fused_kernel_is_refused(tiling, message):
    with pytest.raises(ValueError, match=message):
        tw.plan(tw.fuse(centred), tw.spec((300, 3000), "float32"), target="ascend950", tiling=tiling)
