"""Temporaries share memory where they can, and only there."""

from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw
from tilewright.ir.backend import FUSIONS


def attention(q, k):
    weights = np.exp(q @ k.T / 8)
    return weights / weights.sum(-1, keepdims=True) @ k


def reads_in_another_order(q, k):
    scores = q @ k.T
    return (scores + scores[:, ::-1]) @ k


def reads_again_later(q, k):
    scores = q @ k.T
    return np.tanh(scores) @ scores


@pytest.mark.parametrize("target", ["cpu", "ascend950"])
@pytest.mark.parametrize(
    ("function", "count"), [(attention, 1), (reads_in_another_order, 2), (reads_again_later, 2)]
)
def test_a_fused_kernel_overwrites_what_it_is_the_last_to_read(function, count, target):
    q, k = (random_floats((48, 8), np.float32, seed) for seed in (0, 1))
    plan = tw.plan(tw.fuse(function), q, k, target=target, disable=FUSIONS)
    assert_close(plan(q, k), function(q.astype(np.float64), k.astype(np.float64)))
    if target == "cpu":  # Ascend adds temporaries of its own
        assert plan.workspace_bytes - max(x.workspace_bytes for x in plan.kernels) == count * 48 * 48 * 4


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_of_products_needs_room_for_two_neighbouring_results(seed):
    widths = [int(width) for width in np.random.default_rng(seed).permutation(40)[:13] * 16 + 16]
    matrices = [tw.spec(shape, "float32") for shape in pairwise([100, *widths])]
    plan = tw.plan(tw.fuse(lambda *factors: reduce(np.matmul, factors)), *matrices)
    assert len(plan.kernels) == 12
    live_bytes = max(100 * 4 * (one + other) for one, other in pairwise(widths[1:-1]))
    assert plan.workspace_bytes - max(x.workspace_bytes for x in plan.kernels) == live_bytes
