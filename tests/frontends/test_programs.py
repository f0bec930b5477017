"""Whole programs in plain NumPy run with one decorator."""

import numpy as np
import pytest
from support import assert_close, random_floats
from tracing_support import check, check_calls

import tilewright as tw
from benchmarks import numpy_code as code
from examples.numpy_llama import Config, FusedLlama, Llama


def test_llama_with_its_cache_on_self(traces):
    config = Config(width=24, layers=2, heads=4, key_heads=2, vocabulary=50, max_tokens=16)
    ours, theirs = FusedLlama(config), Llama(config)
    for tokens in ([1, 2, 3], *([n] for n in range(10))):
        assert_close(ours.step(np.array(tokens)), theirs.step(np.array(tokens)))
    assert ours.position == theirs.position == 13
    assert_close(ours.layers[1].keys, theirs.layers[1].keys)
    assert ours.generate([4, 5, 6], 12) == theirs.generate([4, 5, 6], 12)
    assert traces() <= 3


def test_gpt2():
    weights, fused = code.gpt2_weights(16, 2, 50, 8), tw.fuse(code.gpt2)
    assert_close(fused([3, 1, 4], weights, 2), code.gpt2([3, 1, 4], weights, 2))
    assert code.generate(fused, [2, 7, 1], 2, weights, 2) == code.generate(
        code.gpt2, [2, 7, 1], 2, weights, 2
    )


def test_adam(traces):
    parameters, gradients = ([random_floats(n, np.float32, seed) for n in ((4, 5), 5)] for seed in (0, 1))
    check_calls(code.Adam.step, code.Adam(parameters), gradients, calls=10)
    assert traces() <= 2


@pytest.mark.parametrize("function", [code.im2col, code.im2col_by_indices])
def test_im2col(function):
    check(lambda x: [function(x, 3, 2, 1)], random_floats((2, 3, 6, 7), np.float32))


def test_cross_entropy():
    check(code.cross_entropy, random_floats((6, 5), np.float32), np.array([0, 4, 4, 2, 1, -1]))


def test_jacobi_needs_a_few_grids():
    check_calls(code.jacobi, random_floats((6, 7), np.float64), random_floats((6, 7), np.float64, 1), 3)
    grid = tw.spec((1400, 1400), "float64")
    assert tw.plan(tw.fuse(code.jacobi), grid, grid, 100).workspace_bytes <= 3 * grid.nbytes


def test_a_loop_of_writes_costs_its_rows():
    check(lambda x: [code.smooth(x)], random_floats((20, 9), np.float32))
    rows = tw.spec((100, 4096), "float32")
    plan = tw.plan(tw.fuse(code.smooth), rows)
    assert len(plan.kernels) <= 2 * 100 and plan.workspace_bytes <= rows.nbytes // 10
