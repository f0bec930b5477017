"""One plan of a fused kernel for a range of sizes."""

import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import exhaustive_only, sample

import tilewright as tw
import tilewright.ascend as asc

CHIPS = ["ascend950", "ascend910b"]
SMALL_CHIPS = [asc.chip(name).derive(vector_cores=3, ub_bytes=24 << 10) for name in CHIPS]


def norm(x, axis):
    centred = x - x.mean(axis, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis, keepdims=True) + 1)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def rotate(x, cos):
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack([even * cos - odd, odd * cos + even], -1)


# A function, and the shapes of its arguments as functions of two sizes.
FUNCTIONS = {
    "layer_norm": (lambda x, w, b: norm(x, -1) * w + b, lambda m, n: [(m, n), (n,), (n,)]),
    "softmax": (softmax, lambda m, n: [(2, m, n)]),
    "columns": (lambda x: norm(x, 0), lambda m, n: [(m, n)]),
    "groups": (lambda x, w: norm(x, (1, 2)) * w, lambda m, n: [(m, 3, n), (3, 1)]),
    "activation": (lambda x: x / (1 + np.exp(-x)), lambda m, n: [(m, n)]),
    "outer": (lambda a, b: a * b + 1, lambda m, n: [(m, 1), (n,)]),
    "halves": (lambda x: x[:, 0] * x[:, 1, ::-1], lambda m, n: [(m, 2, n)]),
    "rotary": (rotate, lambda m, n: [(m, 2 * n), (m, n)]),
    "mean": (lambda x: x.mean(), lambda m, n: [(m, n)]),
    "sizes": (
        lambda x: x / len(x) + ((x > 0) * np.int32(3) + x.shape[1]).astype(x.dtype),
        lambda m, n: [(m, n)],
    ),
    "count": (lambda x: ((x > 0) + np.int32(2)).sum(-1, np.int32), lambda m, n: [(m, n)]),
}


def plan_of(name, m, n, target, dtype="float32", **options):
    function, shapes = FUNCTIONS[name]
    return tw.plan(tw.fuse(function), *(tw.spec(x, dtype) for x in shapes(m, n)), target=target, **options)


def check(plan, name, m, n, dtype="float32"):
    (function, shapes), rng = FUNCTIONS[name], np.random.default_rng([m, n])
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes(m, n)]
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    expected = function(*(x.astype(np.float64) for x in arrays))
    np.testing.assert_allclose(plan(*arrays), expected, tolerance, tolerance, err_msg=f"at {m}, {n}")


def doubling(name, top):
    return tw.dim(name, min=top // 2 + 1, max=top)


@pytest.mark.parametrize(
    ("name", "target", "dtype", "tops"),
    sample(
        [
            (name, target, dtype, tops)
            for name in FUNCTIONS
            for target, dtype in zip(CHIPS + SMALL_CHIPS, ["float16", *["float32"] * 3], strict=True)
            for tops in [(128, 16), (8, 256), (4, 4096)]
        ],
        12,
    ),
    ids=str,
)
def test_one_plan_is_right_across_its_range(name, target, dtype, tops):
    plan = plan_of(name, *map(doubling, "mn", tops), target, dtype)
    m, n = ((top // 2 + 1, top) for top in tops)

    @settings(max_examples=3)
    @given(st.integers(*m), st.integers(*n))
    @example(m[0], n[1])
    @example(m[1], n[0])
    @example(m[1], n[1])
    def holds(rows, length):
        check(plan, name, rows, length, dtype)

    holds()
    assert len(list(plan._family.members())) == 1


@pytest.mark.parametrize(("name", "target"), sample([(name, x) for name in FUNCTIONS for x in CHIPS], 2))
def test_sizes_of_one_and_two(name, target):
    plan = plan_of(name, tw.dim("m"), tw.dim("n"), target)
    for m, n in [(1, 1), (1, 70), (70, 1), (2, 2)]:
        check(plan, name, m, n)


@pytest.mark.parametrize("target", SMALL_CHIPS, ids=str)
def test_layer_norm_takes_rows_of_any_length(target):
    specs = [tw.spec(shape, "float32") for shape in FUNCTIONS["layer_norm"][1](tw.dim("m"), tw.dim("n"))]
    plan = tw.plan(library_norm, *specs, target=target)
    for m, n in [(3, 65), (4, 127), (3, 1025), (4, 1999), (4, 2048)]:
        check(plan, "layer_norm", m, n)


@tw.fuse
def library_norm(x, weight, bias):
    return tw.layer_norm(x, weight, bias, eps=1.0)


@pytest.mark.parametrize("target", sample(CHIPS, 1))
def test_a_causal_mask_of_any_length(target):
    tokens = tw.spec((2, doubling("n", 32), 16), "float32")
    plan = tw.plan(tw.attention, tokens, tokens, tokens, causal=True, target=target)
    for n in (17, 32):
        q, k, v = np.random.default_rng(n).standard_normal((3, 2, n, 16), np.float32)
        scores = np.where(np.tri(n), q.astype(np.float64) @ k.swapaxes(1, 2) / 4, -np.inf)
        np.testing.assert_allclose(plan(q, k, v), softmax(scores) @ v, 1e-4, 1e-4)
    assert len(list(plan._family.members())) == 1


@exhaustive_only
@pytest.mark.parametrize("target", CHIPS)
def test_a_range_costs_little_time(target):
    ratios = {}
    for name in FUNCTIONS:
        plan = plan_of(name, tw.dim("m"), tw.dim("n"), target, "float16")
        for m, n in [(37, 500), (3000, 90), (700, 4096)]:
            exact = plan_of(name, m, n, target, "float16")
            ratios[name, m, n] = plan.profile(m=m, n=n).time_us / exact.profile().time_us
    assert math.prod(ratios.values()) ** (1 / len(ratios)) < 1.1, ratios
