"""One plan with named dimensions against NumPy at many sizes, and call sites that find their own."""

import json
import pickle

import numpy as np
import pytest
from support import SEED, assert_close, random_floats

import tilewright as tw
from tilewright.compiler.pipeline import Stages

N, B = tw.dim("n", max=300), tw.dim("b", max=9)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def layer_norm(x, weight):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight


# An operator, its shapes and keywords as a function of two sizes, and its meaning.
CASES = {
    "rows": (tw.layer_norm, lambda b, n: ([(b, n, 24), (24,)], {}), layer_norm),
    "row length": (tw.layer_norm, lambda b, n: ([(b, n), (n,)], {}), layer_norm),
    "columns": (tw.softmax, lambda b, n: ([(n, b + 16)], {"axis": 0}), softmax),
    "product": (tw.matmul, lambda b, n: ([(b, n, 20), (20, n)], {}), np.matmul),
    "depth": (tw.matmul, lambda b, n: ([(b, 1, 5, n), (3, n, 7)], {}), np.matmul),
    "broadcast": (tw.broadcast_to, lambda b, n: ([(b, 1, n)], {"shape": (b, 3, n)}), np.broadcast_to),
    "fill": (tw.broadcast_to, lambda b, n: ([(b, 1)], {"shape": (b, n)}), np.broadcast_to),
    "tile": (tw.tile, lambda b, n: ([(b, n)], {"reps": (2, 3)}), np.tile),
}


def some_sizes(count):
    rng = np.random.default_rng(SEED)
    ends = [(1, 1), (9, 300), (1, 2), (2, 1), (4, 64), (5, 65), (3, 17), (2, 16), (8, 257)]
    return ends[:count] + [(int(rng.integers(1, 10)), int(rng.integers(1, 301))) for _ in range(count // 2)]


@pytest.mark.parametrize(("target", "count"), [("cpu", 16), ("ascend950", 3), ("ascend910b", 3)])
@pytest.mark.parametrize("case", CASES)
def test_one_plan_matches_numpy_at_every_size(case, target, count):
    op, describe, meaning = CASES[case]
    shapes, keywords = describe(B, N)
    plan = tw.plan(op, *(tw.spec(shape, "float32") for shape in shapes), target=target, **keywords)
    for sizes in some_sizes(count):
        shapes, keywords = describe(*sizes)
        arrays = [random_floats(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
        assert_close(plan(*arrays, **keywords), meaning(*(x.astype(np.float64) for x in arrays), **keywords))


def test_strides_outs_and_left_out_arguments_follow_the_sizes():
    transpose = tw.plan(tw.contiguous, tw.spec((N, 40), "int16", (2, 2 * N)))
    repeat = tw.plan(tw.broadcast_to, tw.spec((N, 1), "int16"), (N, 40))
    for n in (1, 2, 33, 300):
        x = np.arange(40 * n, dtype=np.int16).reshape(40, n).T
        np.testing.assert_array_equal(transpose(x), x)
        np.testing.assert_array_equal(transpose(x, out=np.empty((n, 40), np.int16)), x)
        np.testing.assert_array_equal(repeat(x[:, :1].copy()), np.broadcast_to(x[:, :1], (n, 40)))


def test_an_out_that_is_the_input_is_safe_at_any_size():
    plan = tw.plan(tw.matmul, tw.spec((N, N), "float32"), tw.spec((N, N), "float32"))
    x = random_floats((20, 20), np.float32, 0)
    expected = x.astype(np.float64) @ x
    assert_close(plan(x, x, out=x), expected)


def test_a_size_of_zero_is_served_if_it_is_declared():
    plan = tw.plan(tw.softmax, tw.spec((tw.dim("n", min=0), 8), "float32"))
    assert [plan(np.ones((n, 8), np.float32)).shape for n in (0, 1, 3)] == [(0, 8), (1, 8), (3, 8)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(301, 4), (4, 301)], "n is 301 here, and this plan serves 1 to 300"),
        ([(0, 4), (4, 0)], "n is 0 here"),
        ([(5, 4), (4, 6)], r"array \d is float32\[\d, \d\], and was planned as"),
        ([(5,), (5,)], "was planned as"),
    ],
)
def test_a_call_outside_the_plan_is_refused(shapes, message):
    plan = tw.plan(tw.matmul, tw.spec((N, 4), "float32"), tw.spec((4, N), "float32"))
    with pytest.raises(ValueError, match=message):
        plan(*(np.ones(shape, np.float32) for shape in shapes))


def test_a_plan_shows_its_ranges_and_travels():
    plan = tw.plan(tw.softmax, tw.spec((N, 96), "float32"))
    assert "float32[n, 96]" in str(plan)
    assert "n = 1: " in str(plan)
    assert json.loads(json.dumps(plan.to_dict()))["dims"] == {"n": {"min": 1, "max": 300}}
    assert pickle.loads(pickle.dumps(plan))(np.ones((7, 96), np.float32)).shape == (7, 96)


def test_a_profile_is_of_one_size():
    plan = tw.plan(tw.softmax, tw.spec((tw.dim("tokens", max=8192), 512), "float16"), target="ascend950")
    assert plan.profile(tokens=8192).time_us > 2 * plan.profile(tokens=64).time_us
    with pytest.raises(ValueError, match=r"profile\(tokens=...\)"):
        plan.profile()


@pytest.fixture
def lowerings(monkeypatch):
    requests, lower = [], Stages.lower
    monkeypatch.setattr(
        Stages,
        "lower",
        lambda self, meaning, request: requests.append(request) or lower(self, meaning, request),
    )
    return requests


def test_a_call_site_whose_sizes_vary_is_lowered_once_more(lowerings):
    weight = random_floats((52,), np.float32, 1)
    for n in range(2, 40):
        x = random_floats((n, 3, 52), np.float32, n)
        assert_close(tw.layer_norm(x, weight), layer_norm(x.astype(np.float64), weight))
    assert len(lowerings) == 3


def test_a_size_that_stays_gets_a_plan_of_its_own(lowerings):
    for n in [*range(2, 9), *[9] * 40]:
        tw.softmax(np.ones((n, 53), np.float32))
    assert [request.inputs[0].shape for request in lowerings][3:] == [(9, 53)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.multiply(*np.split(x, 2)),
        lambda x: x.reshape(x.shape[0] // 4, 2, 2, 3).transpose(0, 3, 1, 2).reshape(-1, 6, 2) + 1,
    ],
    ids=["split", "reshape"],
)
def test_a_dimension_is_cut_into_equal_parts(function):
    plan = tw.plan(tw.fuse(function), tw.spec((tw.dim("rows", min=8, max=64), 3), "int32"))
    for rows in (8, 12, 20):
        x = np.arange(rows * 3, dtype=np.int32).reshape(rows, 3)
        np.testing.assert_array_equal(plan(x), function(x))
