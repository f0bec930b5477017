"""Fused kernels on both chips, with every check of the simulator on, against NumPy in float64."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, outside_cases, random_floats, sample

import tilewright as tw
from examples import ascend_layer_norm
from tilewright import ascend as asc

TARGETS = ("ascend950", "ascend910b")
DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
PASSES = ("input_cache", "broadcast_cse", "vf_fusion")
COMBINATIONS = [chosen for count in range(4) for chosen in itertools.combinations(PASSES, count)]
# With few cores and little UB, small arrays take many tiles on each core.
SMALL = [asc.chip(name).derive(name=name, vector_cores=3, ub_bytes=32 * 1024) for name in TARGETS]

on_both = pytest.mark.parametrize("target", TARGETS)
on_small = pytest.mark.parametrize("chip", SMALL, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def wide(array):
    return array if array is None or array.dtype == bool else array.astype(np.float64)


def check(function, *arrays, target, **options):
    plan = tw.plan(tw.fuse(function), *arrays, target=target, **options)
    results, expected = plan(*arrays), function(*map(wide, arrays))
    for result, reference in zip(
        *((x if isinstance(x, tuple) else (x,)) for x in (results, expected)), strict=True
    ):
        if result.dtype == bool:
            np.testing.assert_array_equal(result, reference)
        else:
            assert_close(result, reference)
    return plan


def layer_norm(x, weight, bias, axes=(-1,), eps=1e-5):
    x, axes = wide(x), tuple(axis % x.ndim for axis in axes)
    shape = [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)]
    mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    rstd = 1 / np.sqrt(var + eps)
    y = (x - mean) * rstd * (1 if weight is None else wide(weight).reshape(shape))
    return y + (0 if bias is None else wide(bias).reshape(shape)), mean, var, rstd


def check_layer_norm(x, weight, bias, target, axes=(-1,), eps=1e-5, **options):
    arguments = {"axis": axes, "eps": eps, "return_stats": True}
    plan = tw.plan(tw.layer_norm, x, weight, bias, target=target, **arguments, **options)
    for result, expected in zip(plan(x, weight, bias), layer_norm(x, weight, bias, axes, eps), strict=True):
        assert_close(result, expected)
    return plan


def special_rows(columns, dtype):
    huge, tiny = (6e3, 1e-4) if dtype == np.float16 else (1e15, 1e-15)
    x = random_floats((9, columns), np.float32)
    x[0], x[1], x[5], x[6] = 0, 777.7, x[5] * huge, x[6] * tiny
    x[2, columns // 2], x[3, -1], x[4, 0] = np.nan, np.inf, -np.inf
    x[7] += 1000
    return x.astype(dtype)


ACCEPTANCE = list(
    itertools.product((1, 40, 64, 300, 1031, 9000), DTYPES, (True, False), (True, False), COMBINATIONS)
)


@on_small
@pytest.mark.parametrize(("columns", "dtype", "has_weight", "has_bias", "disable"), sample(ACCEPTANCE, 9))
def test_layer_norm_acceptance(chip, columns, dtype, has_weight, has_bias, disable):
    x = special_rows(columns, dtype)
    weight, bias = (
        random_floats(columns, dtype, n) if has else None for n, has in enumerate((has_weight, has_bias))
    )
    plan = tw.plan(tw.layer_norm, x, weight, bias, return_stats=True, target=chip, disable=disable)
    results = plan(x, weight, bias)
    for result, expected in zip(results, layer_norm(x, weight, bias), strict=True):
        for rows in (slice(0, 5), 5, 6, 7, 8):  # apart, so that the huge row does not excuse the others
            assert_close(result[rows], expected[rows])
    np.testing.assert_array_equal(results[0][1], 0 if bias is None else bias)


@on_both
@pytest.mark.parametrize("columns", [40, 1031, *sample([1, 64, 200, 300, 512, 4100], 1)])
@pytest.mark.parametrize("dtype", DTYPES if EXHAUSTIVE else DTYPES[::2], ids=str)
def test_fused_and_hand_written_and_float64_agree(target, columns, dtype):
    x, weight, bias = special_rows(columns, dtype), *random_floats((2, columns), dtype, 1)
    chip, by_hand = asc.chip(target).derive(vector_cores=1), np.empty_like(x)
    ascend_layer_norm.layer_norm(chip, dtype, *x.shape).run(x, weight, bias, by_hand)
    fused = tw.layer_norm(x, weight, bias, target=chip)
    assert_close(by_hand, layer_norm(x, weight, bias)[0])
    assert_close(fused, layer_norm(x, weight, bias)[0])
    np.testing.assert_array_equal(by_hand[:2], fused[:2])


def run_case(case, target, disable):
    dtype, axes = tw.spec((), case["dtype"]).dtype, tuple(case["axes"])
    x = random_floats(case["x_shape"], dtype)
    shape = [x.shape[axis] for axis in sorted(axis % x.ndim for axis in axes)]
    weight, bias = (
        random_floats(shape, tw.spec((), case["param_dtype"]).dtype, seed) if case.get(name) else None
        for seed, name in enumerate(("gamma", "beta"), 1)
    )
    eps, options = case.get("eps") or 1e-5, {"target": target, "disable": disable}
    along = [extent if axis in {a % x.ndim for a in axes} else 1 for axis, extent in enumerate(x.shape)]

    def rms(x, scale):
        return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + eps) * scale

    scale = np.ones(along, dtype) if weight is None else weight.reshape(along)
    if case["op"] == "layer_norm":
        check_layer_norm(x, weight, bias, axes=axes, eps=eps, **options)
    elif case["op"] == "rms_norm":
        assert_close(
            tw.plan(tw.rms_norm, x, weight, axis=axes, eps=eps, **options)(x, weight),
            rms(wide(x), wide(scale)),
        )
    elif case["op"] == "add_rms_norm":
        check(
            lambda x, r, scale: (rms(x + r, scale), x + r),
            x,
            random_floats(x.shape, dtype, 3),
            scale,
            **options,
        )
    else:
        shifted = wide(x) - wide(x).max(axes, keepdims=True, initial=-np.inf)
        logarithm = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
        result = tw.plan(getattr(tw, case["op"]), x, axis=axes, **options)(x)
        assert_close(result, np.exp(logarithm) if case["op"] == "softmax" else logarithm)


CASES = [case for case in outside_cases("norm") if case["elements"] <= 10**6]


@on_both
@pytest.mark.parametrize(
    "case",
    sample((c for c in CASES if EXHAUSTIVE or c["elements"] < 10**4), 6),
    ids=lambda case: case["id"],
)
def test_outside_cases(target, case):
    if case["dtype"] == "float64":
        with pytest.raises(tw.Error, match="float64"):
            run_case(case, target, ())
        return
    for disable in COMBINATIONS if EXHAUSTIVE else [()]:
        run_case(case, target, disable)


SPECIALS = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    2,
    -2,
    3,
    -3,
    2.5,
    1e-20,
    1e-4,
    -1e-4,
    30,
    -30,
    np.inf,
    -np.inf,
    np.nan,
]
UNARY = (
    "negative abs sqrt exp expm1 log log1p log2 tanh sin cos tan floor ceil trunc rint sign reciprocal "
    "exp2 log10 isnan isinf isfinite logical_not"
)
BINARY = (
    "add subtract multiply divide minimum maximum fmax copysign fmod remainder power logaddexp "
    "less less_equal equal not_equal greater logical_and logical_or logical_xor"
)


def apply_all(names, *operands):
    return [getattr(np, name)(*operands) for name in names]


def check_operations(names, target, *operands):
    chip = asc.chip(target).derive(vector_cores=1)
    results = tw.fuse(lambda *xs: apply_all(names, *xs), target=chip, disable="input_cache")(*operands)
    for name, result, expected in zip(names, results, apply_all(names, *map(wide, operands)), strict=True):
        # Relative to each value, so that large results excuse nothing. Only logaddexp cancels, near 0.
        floor = 2e-7 if name == "logaddexp" else 1e-37
        expected = expected.astype(result.dtype).astype(np.float64)
        np.testing.assert_allclose(result.astype(np.float64), expected, rtol=1e-5, atol=floor, err_msg=name)


@on_both
def test_unary_operations(target):
    x = np.concatenate([SPECIALS, 4 * random_floats(1000, np.float32)]).astype(np.float32)
    check_operations(UNARY.split(), target, x)


@on_both
def test_binary_operations(target):
    x = np.concatenate([SPECIALS, 4 * random_floats(13, np.float32)]).astype(np.float32)
    check_operations(BINARY.split(), target, x[:, None], x)


@on_both
def test_erf_and_rsqrt(target):
    x = np.concatenate([SPECIALS, np.linspace(-5, 5, 4001)]).astype(np.float32)
    np.testing.assert_allclose(tw.erf(x, target=target), np.vectorize(math.erf)(wide(x)), rtol=5e-7)
    np.testing.assert_array_equal(tw.rsqrt(x, target=target), 1 / np.sqrt(x))


@on_both
def test_huge_arguments_are_reduced_exactly(target):
    x = (random_floats(500, np.float64) * 10.0 ** np.linspace(0, 37, 500)).astype(np.float32)
    y = np.abs(random_floats(500, np.float32, 1)) + np.float32(0.5)
    np.testing.assert_allclose(tw.fuse(lambda x: np.sin(x), target=target)(x), np.sin(wide(x)), atol=2e-6)
    np.testing.assert_array_equal(tw.fuse(lambda x, y: np.fmod(x, y), target=target)(x, y), np.fmod(x, y))


@on_small
@pytest.mark.parametrize("dtype", DTYPES[1:] if EXHAUSTIVE else [BFLOAT16], ids=str)
def test_masks_go_in_and_out(chip, dtype):
    def masked(x, mask):
        weights = np.where(mask, np.exp(x), 0)
        return weights / (weights.sum(-1, keepdims=True) + 1), (x > 0.5) & mask, mask.any(-1), (x < 2).all(-1)

    x = random_floats((50, 77), dtype)
    check(masked, x, random_floats(x.shape, np.float32, 1) > 1.8, target=chip)


@on_both
def test_casts_and_scalars(target):
    x = np.full(5, 2049, np.float32)
    round_trip = tw.fuse(lambda x: x.astype(np.float16).astype(np.float32), target=target)
    np.testing.assert_array_equal(round_trip(x), 2048)
    plan = tw.plan(
        tw.fuse(lambda x, a, s: x * a + np.exp(s) - 1 / a), x, 2.0, np.array(0, np.float32), target=target
    )
    for a in (2.0, -0.25):
        assert_close(plan(x, a, np.array(1, np.float32)), wide(x) * a + math.e - 1 / a)


@on_both
def test_pitfalls(target):
    far = np.arange(50000, 50004, dtype=np.float32)
    assert_close(tw.layer_norm(far, target=target), layer_norm(far, None, None)[0])
    assert not tw.layer_norm(np.full(384, 777.7, np.float32), eps=1e-6, target=target).any()
    np.testing.assert_array_equal(tw.rms_norm(np.full(4, 300, np.float16), target=target), 1)
    scaled = tw.fuse(lambda x: tw.softmax(0.3 * x), target=target)
    np.testing.assert_array_equal(scaled(np.array([1.2345678e13, -3e12, 7.7e12], np.float32)), [1, 0, 0])
    assert np.isnan(tw.softmax(np.full(2, -np.inf, np.float32), target=target)).all()
    masked = np.r_[np.full(4096, -np.inf), 0].astype(np.float32)
    np.testing.assert_array_equal(tw.softmax(masked, target=target), np.exp(masked))
    long = random_floats((2, 150000), BFLOAT16)
    plan = check(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), long, target=target)
    assert plan.template == "shared"


@on_both
def test_short_rows_leave_their_neighbours_alone(target):
    x, storage = np.arange(375, dtype=np.float32).reshape(3, 125), np.full((3, 400), -1, np.float32)
    column, rows = x[0, :5].reshape(5, 1), x.reshape(5, 75)
    expected, row_sums = storage.copy(), tw.fuse(lambda x: x.sum(1, keepdims=True), target=target)
    for row, (call, result) in enumerate(
        [
            (lambda out: tw.copy(out, x, target=target), x),
            (lambda out: tw.broadcast_to(column, (5, 64), out=out, target=target), column.repeat(64, 1)),
            (lambda out: row_sums(rows, out=out), rows.sum(1)[:, None]),
        ]
    ):
        call(storage[row, 3 : 3 + result.size].reshape(result.shape))
        expected[row, 3 : 3 + result.size] = result.ravel()
    np.testing.assert_array_equal(storage, expected)


@on_small
@pytest.mark.parametrize(("shape", "axis"), [((1, 2**20), 1), ((2**13, 64), 0)])
def test_long_sums_do_not_drift(chip, shape, axis):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(tw.fuse(lambda x: x.mean(axis), target=chip)(x), x.flat[0], rtol=1e-6)


@on_both
def test_in_place_and_into_a_strided_out(target):
    x = random_floats((70, 100), np.float32)
    expected, storage = layer_norm(x, None, None)[0], np.zeros((70, 200), np.float32)
    tw.layer_norm(x, out=storage[::-1, ::2], target=target)
    assert_close(storage[::-1, ::2], expected)
    assert not storage[:, 1::2].any()
    assert_close(tw.layer_norm(x, out=x, target=target), expected)


@on_both
def test_float64_is_refused(target):
    with pytest.raises(tw.Error, match=r"float64.*astype"):
        tw.fuse(lambda x: x + x, target=target)(np.ones(4))


def test_a_dtype_that_numpy_chose_is_explained():
    x = random_floats(50, np.float32)
    with pytest.raises(tw.UnsupportedError, match=r"math\.sqrt"):
        check(lambda x: x / np.sqrt(2), x, target="ascend950")
    check(lambda x: x / math.sqrt(2), x, target="ascend950")


@on_both
def test_a_kernel_without_reductions_covers_rows_of_several_axes(target):
    """The two pieces of the roll keep the axes of a mean that an earlier kernel takes."""
    check(lambda x: np.roll(x, 3, 1) + np.diff(x, axis=0).mean(), random_floats((5, 9), "f4"), target=target)


@on_both
def test_a_forced_template_that_does_not_fit_says_so(target):
    with pytest.raises(ValueError, match=r"needs \d+ B of UB \(.*in0_tile 600064 B.*\), and there are \d+ B"):
        tw.plan(tw.softmax, tw.spec((2, 150000), BFLOAT16), target=target, template="resident")


FORMULAS = [
    lambda x, y, axes: x * y + 1,
    lambda x, y, axes: (np.tanh(y * 2) + x, np.maximum(x, y)),
    lambda x, y, axes: (x * y).sum(axes),
    lambda x, y, axes: (x - x.max(axes, keepdims=True)) * np.exp(y),
    lambda x, y, axes: ((x - x.mean(axes, keepdims=True)) * y, x.min(axes), x + y),
    lambda x, y, axes: np.where(y > 0, x, -x) / np.sqrt(np.mean(x * x + y * y, axes, keepdims=True)) + y,
    lambda x, y, axes: (1 + x * y / 256).prod(axes),
    lambda x, y, axes: (
        x * x.mean(axes, keepdims=True) + (x * y).mean(axes, keepdims=True) * y * x.mean(axes, keepdims=True)
    ),
]


@st.composite
def views(draw, shape, seed):
    """An array of that shape, at times transposed, reversed or with gaps."""
    dtype = draw(st.sampled_from(DTYPES))
    if draw(st.integers(0, 2)):
        return random_floats(shape, dtype, seed)
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    storage = random_floats([shape[axis] * abs(steps[axis]) for axis in order], dtype, seed)
    return storage.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@settings(max_examples=600 if EXHAUSTIVE else 15)
@given(st.data())
def test_random_graphs_shapes_and_layouts(data):
    extents = st.sampled_from([1, 2, 3, 7, 16, 33, 64, 130, 300, 520, 2500, 9000])
    shape = data.draw(st.lists(extents, min_size=1, max_size=4).filter(lambda s: math.prod(s) < 100_000))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = data.draw(views(shape, 0))
    y = data.draw(views([data.draw(st.sampled_from([1, extent])) for extent in shape], 1))
    formula = data.draw(st.sampled_from(FORMULAS))
    options = {
        "target": data.draw(st.sampled_from(SMALL)),
        "disable": data.draw(st.sampled_from(COMBINATIONS)),
    }
    check(lambda x, y: formula(x, y, axes), x, y, **options)
