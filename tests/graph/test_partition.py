"""How many kernels and temporaries a graph becomes."""

import sys
import tracemalloc

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw
from tilewright.graph import nodes


def layer_norm(x, g, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b


def layer_norm_with_statistics(x):
    mean = np.mean(x, axis=-1)
    centred = x - mean[..., None]
    var = np.sum(centred**2, axis=-1) / x.shape[-1]
    return centred * (var[..., None] + 1e-5) ** -0.5, mean, np.sqrt(var)


def residual_rms_norm(x, residual, g):
    h = x + residual
    return h / np.sqrt(np.mean(np.square(h), -1, keepdims=True) + 1e-6) * g, h


def group_norm(x, g, b):
    n, c, h, w = x.shape
    y = x.reshape(n, 4, c // 4, h, w)
    y = (y - y.mean((2, 3, 4), keepdims=True)) / np.sqrt(y.var((2, 3, 4), keepdims=True) + 1e-5)
    return y.reshape(n, c, h, w) * g[None, :, None, None] + b.reshape(1, c, 1, 1)


def flat_group_norm(x, g):
    y = x.reshape(len(x), 2, -1)
    return ((y - y.mean(-1, keepdims=True)) / y.std(-1, keepdims=True)).reshape(x.shape) * g[:, None, None]


def masked_softmax(x, mask):
    scores = np.where(mask[:, None, None, :] > -1, x / 8, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def swiglu(x):
    gate, up = np.split(x, 2, axis=-1)
    return gate / (1 + np.exp(-gate)) * up


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + np.concatenate([-x[..., half:], x[..., :half]], axis=-1) * sin


def rotary_of_two(q, k, angles):
    return rotary(q, np.cos(angles), np.sin(angles)), rotary(k, np.cos(angles), np.sin(angles))


def rotary_by_pairs(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape).astype(x.dtype)


def rotary_by_assignment(x, cos, sin):
    y = np.empty_like(x)
    y[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    y[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return y


def both_axes(x):
    return x / np.abs(x).sum(0) / np.abs(x).sum(1, keepdims=True)


def block(x, g, w):
    h = x + gelu(layer_norm(x, g, g) @ w) @ w.T
    return h, layer_norm(h, g, g)


HEADS = (2, 3, 5, 16)


@pytest.mark.parametrize(
    ("function", "shapes", "kernels"),
    [
        (layer_norm, [(6, 40), 40, 40], 1),
        (layer_norm_with_statistics, [(2, 3, 40)], 1),
        (residual_rms_norm, [(6, 40), (6, 40), 40], 1),
        (group_norm, [(2, 8, 5, 7), 8, 8], 1),
        (flat_group_norm, [(2, 8, 5, 7), 8], 1),
        (masked_softmax, [HEADS, (2, 16)], 1),
        (gelu, [(6, 40)], 1),
        (swiglu, [(6, 40)], 1),
        (rotary, [HEADS, (5, 16), (5, 16)], 1),
        (rotary_of_two, [HEADS, HEADS, (5, 16)], 1),
        (rotary_by_pairs, [HEADS, (5, 8), (5, 8)], 1),
        (rotary_by_assignment, [HEADS, (5, 8), (5, 8)], 1),
        (lambda x: (x.min(1), x.max(1)), [(6, 40)], 1),
        (lambda x, w, b: x @ w.T + b, [(6, 9), (7, 9), 7], 1),
        (both_axes, [(6, 40)], 2),
        (block, [(6, 8), 8, (8, 20)], 5),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_kernel_counts(function, shapes, kernels):
    arrays = [random_floats(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
    plan = tw.plan(tw.fuse(function), *arrays)
    assert len(plan.kernels) == kernels, plan
    if kernels == 1:
        assert plan.workspace_bytes == plan.kernels[0].workspace_bytes
    results, expected = plan(*arrays), function(*(x.astype(np.float64) for x in arrays))
    for result, wanted in zip(*((x if type(x) is tuple else [x]) for x in (results, expected)), strict=True):
        assert_close(result, wanted)


def test_one_kernel_allocates_nothing_large_even_in_place():
    x, g = random_floats((2000, 500), np.float32), np.ones(500, np.float32)
    fused, expected = tw.fuse(layer_norm), layer_norm(x.astype(np.float64), g, g)
    scratch = x.copy()
    fused(scratch, g, g, out=scratch)
    tracemalloc.start()
    fused(x, g, g, out=x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak_bytes, tw.plan(fused, x, g, g).workspace_bytes // tw.get_num_threads()) < x.nbytes // 50
    assert_close(x, expected)


def test_temporaries_are_reused():
    def deep(x):
        for _ in range(20):
            x = tw.softmax(tw.softmax(x, 0), 1)
        return x

    x = tw.spec((1000, 1000), "float32")
    assert tw.plan(tw.fuse(deep), x).workspace_bytes < 5 * x.nbytes


def chain(steps):
    def function(x):
        for step in range(steps):
            x = x * 0.999 + step / steps
        return x

    return function


def test_a_graph_of_ten_thousand_nodes():
    x = random_floats(100, np.float64)
    assert_close(tw.fuse(chain(5000))(x), chain(5000)(x))


def test_planning_work_grows_linearly():
    def calls_to_plan(steps):
        calls = []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            tw.plan(tw.fuse(chain(steps)), tw.spec(100, "float32"))
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_to_plan(2000) < 4.4 * calls_to_plan(500)


def test_a_graph_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(nodes, "MAX_NODES", 100)
    with pytest.raises(tw.UnsupportedError, match="100 nodes"):
        tw.fuse(chain(100))(np.ones(3))
