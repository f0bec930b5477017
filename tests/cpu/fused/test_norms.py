"""The norm operators against float64, with the optimisations on and off."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, fenced, outside_cases, random_floats, sample

import tilewright as tw

PASSES = ("input_cache", "broadcast_cse", "vf_fusion")
COMBINATIONS = [names for count in range(4) for names in itertools.combinations(PASSES, count)]
DTYPES = [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16]
MAX_REFERENCE_ELEMS = 1 << 25

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(op, *args, disable=(), template=None, **kwargs):
    return tw.plan(op, *args, disable=disable, template=template, **kwargs)(*args)


def along(parameter, x, axes, default):
    if parameter is None:
        return default
    return parameter.astype(np.float64).reshape([n if i in axes else 1 for i, n in enumerate(x.shape)])


def layer_norm(x, weight, bias, axes, eps):
    x = x.astype(np.float64)
    mean, var = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    rstd = 1 / np.sqrt(var + eps)
    return (x - mean) * rstd * along(weight, x, axes, 1) + along(bias, x, axes, 0), mean, var, rstd


def rms_norm(x, weight, axes, eps):
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + eps) * along(weight, x, axes, 1)


def log_softmax(x, axes):
    shifted = x.astype(np.float64) - x.astype(np.float64).max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


@tw.fuse
def add_rms_norm(x, residual, weight, axes, eps):
    total = x + residual
    return tw.rms_norm(total, weight, axis=axes, eps=eps), total


def check_case(case, combinations):
    x, axes, eps = random_floats(case["x_shape"], case["dtype"]), tuple(case["axes"]), case["eps"] or 1e-5
    shape = [x.shape[axis] for axis in axes]
    weight, bias = (
        random_floats(shape, case["param_dtype"], seed) if case[name] else None
        for seed, name in enumerate(("gamma", "beta"), 1)
    )
    name = case["op"]
    residual = random_floats(x.shape, x.dtype, 3) if name == "add_rms_norm" else None
    call = {
        "layer_norm": (tw.layer_norm, x, weight, bias),
        "rms_norm": (tw.rms_norm, x, weight),
        "add_rms_norm": (add_rms_norm, x, residual, weight, axes, eps),
    }.get(name) or (getattr(tw, name), x, axes)
    options = {"axis": axes, "eps": eps} if name in ("layer_norm", "rms_norm") else {}

    def expected(part):
        if name == "layer_norm":
            return layer_norm(x[part], weight, bias, axes, eps)[:1]
        if name == "rms_norm":
            return [rms_norm(x[part], weight, axes, eps)]
        if name == "add_rms_norm":
            total = x[part].astype(np.float64) + residual[part].astype(np.float64)
            return [rms_norm(total, weight, axes, eps), total]
        logs = log_softmax(x[part], axes)
        return [np.exp(logs) if name == "softmax" else logs]

    # The float64 references of the largest cases do not fit in memory whole.
    step = max(1, MAX_REFERENCE_ELEMS * len(x) // x.size) if x.size > MAX_REFERENCE_ELEMS else None
    parts = [slice(i, i + step) for i in range(0, len(x), step)] if step and 0 not in axes else [...]
    checked = None
    for disable in combinations:
        results = run(*call, disable=disable, **options)
        results = results if isinstance(results, tuple) else [results]
        assert all(result.dtype == x.dtype for result in results)
        if checked != (bits := [result.tobytes() for result in results]):  # the same bits need no second look
            checked = bits
            for part in parts:
                for result, reference in zip(results, expected(part), strict=True):
                    assert_close(result[part], reference)


CASES = outside_cases("norm")


@pytest.mark.parametrize(
    "case", sample((c for c in CASES if c["elements"] <= 10**6), 25), ids=lambda case: case["id"]
)
def test_a_sample_of_outside_cases(case):
    check_case(case, [()])


@pytest.mark.parametrize("case", CASES if EXHAUSTIVE else [], ids=lambda case: case["id"])
def test_every_outside_case(case):
    check_case(case, COMBINATIONS)


def special_rows(length, dtype):
    rows = random_floats((9, length), np.float64)
    huge, tiny = (6e4 / 8, 1e-6) if dtype == np.float16 else (1e15, 1e-15)
    rows[0], rows[1], rows[5], rows[6] = 0, 777.7, rows[5] * huge, rows[6] * tiny
    rows[2, -1], rows[3, 0], rows[4, length // 2] = np.nan, np.inf, -np.inf
    rows[7] += 1000
    return rows.astype(dtype)


ACCEPTANCE = list(
    itertools.product(COMBINATIONS, DTYPES, [(True, True), (True, False), (False, True), (False, False)])
)


@pytest.mark.parametrize(("disable", "dtype", "affine"), sample(ACCEPTANCE, 10), ids=str)
def test_layer_norm_with_statistics_and_special_values(disable, dtype, affine):
    for length in (64, 77, 1000, 20_001):
        x = np.tile(special_rows(length, dtype), (2, 1))
        weight, bias = (random_floats(length, dtype, seed) if on else None for seed, on in enumerate(affine))
        results = run(tw.layer_norm, x, weight, bias, return_stats=True, disable=disable)
        assert [result.dtype for result in results] == [dtype, np.float32, np.float32, np.float32]
        y, mean, var, rstd = layer_norm(x, weight, bias, (1,), 1e-5)
        for row in range(len(x)):  # each alone, so that a huge row hides nothing
            for result, expected in zip((results[0], *results[2:]), (y, var, rstd), strict=True):
                assert_close(result[row], expected[row])
            spread = np.sqrt(np.nan_to_num(var[row, 0]))
            np.testing.assert_allclose(results[1][row], mean[row], rtol=2e-5, atol=1e-6 * spread)


@pytest.mark.parametrize("disable", COMBINATIONS if EXHAUSTIVE else [(), PASSES], ids=str)
class TestPitfalls:
    def test_variance_far_from_zero(self, disable):
        x = np.arange(50000, 50004, dtype=np.float32)
        assert_close(run(tw.layer_norm, x, disable=disable), layer_norm(x, None, None, (0,), 1e-5)[0])

    @pytest.mark.parametrize(("length", "value"), [(384, 777.7), (3_000_001, 0.1), (384, 1.7e30)])
    def test_constant_rows_give_exactly_zero(self, disable, length, value):
        assert not run(tw.layer_norm, np.full(length, value, np.float32), eps=1e-6, disable=disable).any()

    def test_statistics_are_not_kept_in_16_bits(self, disable):
        assert (run(tw.rms_norm, np.full(4, 300, np.float16), disable=disable) == 1).all()
        assert not run(tw.layer_norm, np.zeros(4, np.float16), eps=1e-12, disable=disable).any()

    def test_a_product_rounds_the_same_both_times(self, disable):
        scaled = tw.fuse(lambda x: tw.softmax(0.3 * x), disable=disable)
        assert scaled(np.array([1.2345678e13, -3e12, 7.7e12], np.float32)).tolist() == [1, 0, 0]

    def test_masked_rows(self, disable):
        assert np.isnan(run(tw.softmax, np.full(2, -np.inf, np.float32), disable=disable)).all()
        x = np.array([-np.inf] * 4096 + [0], np.float32)
        assert run(tw.softmax, x, disable=disable).tolist() == [0] * 4096 + [1]

    def test_long_sums_do_not_stall(self, disable):
        assert tw.fuse(lambda x: x.mean(0), disable=disable)(np.ones((2**25, 2), np.float32)).tolist() == [
            1,
            1,
        ]

    def test_a_mean_near_zero_is_not_spoiled_by_its_correction(self, disable):
        half = np.random.default_rng(0).integers(-128, 129, 20_000) / 64
        x = np.r_[half, -half, 3].astype(np.float32)
        assert_close(run(tw.layer_norm, x, return_stats=True, disable=disable)[1], [3 / x.size])

    def test_a_deliberate_cast_stays(self, disable):
        there_and_back = tw.fuse(lambda x: x.astype(np.float16).astype(np.float32), disable=disable)
        assert there_and_back(np.array([2049], np.float32)).tolist() == [2048]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("template", ["rows", "columns"])
def test_accuracy_does_not_decay_with_length(dtype, template):
    x = np.broadcast_to(np.array([0.1, 0.7], dtype), (2**23 + 5, 2))
    assert_close(run(tw.fuse(lambda x: x.sum(0)), x, template=template), x[0].astype(np.float64) * len(x))


@pytest.mark.parametrize("template", ["rows", "columns"])
def test_small_terms_are_not_lost_beside_a_large_one(template):
    """Even a whole segment of them is under half of the total's last place."""
    terms = np.full(2**20, 2.0**-66)
    terms[0] = 1
    total = run(tw.fuse(lambda x: x.sum(0)), np.broadcast_to(terms[:, None], (2**20, 2)), template=template)
    np.testing.assert_allclose(total, 1 + 2.0**-46, rtol=2.0**-51)


@settings(max_examples=25)
@given(st.data())
def test_any_axes_in_either_template_stay_inside_their_arrays(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 16, 33, 70]), min_size=1, max_size=3))
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    side, template = (
        data.draw(st.sampled_from(["start", "end"])),
        data.draw(st.sampled_from(["rows", "columns"])),
    )
    x = fenced(random_floats(shape, data.draw(st.sampled_from([np.float16, np.float32]))), side)
    weight, out = fenced(random_floats([shape[axis] for axis in axes], np.float32), side), fenced(x, side)
    assert tw.plan(tw.rms_norm, x, weight, axis=axes, template=template)(x, weight, out=out) is out
    assert_close(out, rms_norm(x, weight, axes, 1e-6))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 700_001), 1), ((3, 200_000), 1), ((40_000, 37), 0), ((300, 3, 900), (0, 2))]
)
def test_few_rows_use_all_threads_and_give_the_same_bits(shape, axis, set_threads):
    x, results = random_floats(shape, np.float32), []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append((tw.softmax(x, axis), tw.layer_norm(x, axis=axis)))
    assert tw.plan(tw.layer_norm, x, axis=axis).tiling["split"]
    assert_close(results[0][0], np.exp(log_softmax(x, axis)))
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("columns", [1024, 1001])
def test_results_too_large_for_the_cache(axis, columns, monkeypatch):
    from tilewright.cpu import backend, host

    monkeypatch.setattr(backend, "cache_sizes", lambda: host.Caches(l3_bytes=1 << 20))
    x = random_floats((300, columns), np.float32)
    assert_close(run(tw.layer_norm, x, axis=axis), layer_norm(x, None, None, (axis,), 1e-5)[0])


def test_the_template_follows_the_layout():
    def template(shape, axis):
        return tw.plan(tw.softmax, tw.spec(shape, "float32"), axis).template

    assert [template((4096, 256), 1), template((4096, 256), 0), template((4096, 2), 1)] == [
        "rows",
        "columns",
        "columns",
    ]


def test_exp_is_computed_once_if_the_row_fits_in_cache():
    short, long = (tw.plan(tw.softmax, tw.spec((4096, length), "float32")) for length in (1000, 10**8))
    assert "(exp) computed once" in str(short)
    assert "computed once" not in str(long)
    assert long.workspace_bytes < 10**8 // 10


@pytest.mark.parametrize("op", [tw.layer_norm, tw.rms_norm, tw.softmax, tw.log_softmax])
@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_input_gives_an_empty_result(op, shape):
    result = op(np.zeros(shape, np.float16))
    assert (result.shape, result.dtype) == (shape, np.float16)


def test_tensors_agree_with_torch():
    x, weight, bias = (torch.from_numpy(random_floats(shape, np.float32)) for shape in ((300, 768), 768, 768))
    expected = torch.nn.functional.layer_norm(x.double(), (768,), weight.double(), bias.double())
    assert_close(tw.layer_norm(x, weight, bias).numpy(), expected.numpy())
    assert tw.layer_norm(x.bfloat16(), weight, bias).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tw.layer_norm(x, x[0, :3]), ValueError, r"weight has shape \[3\], and must have \[4\]"),
        (lambda x: tw.softmax(x, 2), np.exceptions.AxisError, "axis 2 is out of bounds"),
        (lambda x: tw.softmax(x, (1, -1)), ValueError, "twice"),
        (lambda x: tw.softmax(x.astype(np.int32)), TypeError, "x has dtype int32"),
        (lambda x: tw.softmax(x.astype(">f4" if np.little_endian else "<f4")), TypeError, "byte order"),
        (lambda x: tw.rms_norm(x, eps="small"), TypeError, "real numbers"),
        (lambda x: tw.rms_norm(x, eps=None), TypeError, "real numbers"),
        (lambda x: tw.rms_norm(x, out=x.astype(np.float64)), TypeError, "out has dtype float64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(np.ones((2, 4), np.float32))
    assert isinstance(caught.value, tw.Error)
