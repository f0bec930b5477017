"""Operands that disagree on their dense axis are still moved in whole vectors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, assert_close, fenced, random_floats

import tilewright as tw
from tilewright.cpu.host import Caches


def laid_out(array, order):
    """The same values, dense in that order of axes, and ending at a page that must not be touched."""
    return fenced(array.transpose(order)).transpose(np.argsort(order))


def mixed(x, y, scale):
    return x * np.abs(scale + 1) + y, x > y


FUSED_MIXED = tw.fuse(mixed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.uint8])
@settings(max_examples=12)
@given(
    shape=st.tuples(st.sampled_from([1, 3, 17]), st.integers(16, 70), st.integers(16, 140)),
    order=st.sampled_from([(2, 1, 0), (0, 2, 1), (2, 0, 1)]),
    scaled_axis=st.integers(1, 2),
)
def test_elementwise_work_on_a_transposed_input(dtype, shape, order, scaled_axis):
    x, y = (np.abs(random_floats(shape, np.float32, seed) * 30).astype(dtype) for seed in (0, 1))
    scale = np.arange(shape[scaled_axis], dtype=dtype).reshape(-1, *[1] * (2 - scaled_axis))
    out = fenced(np.zeros_like(x))
    results = FUSED_MIXED(laid_out(x, order), fenced(y), scale, out=out)
    np.testing.assert_array_equal(results, mixed(x, y, scale))
    assert results[1].flags.c_contiguous


@pytest.mark.parametrize("shape", [(256, 192), (250, 192), (256, 190)])
def test_a_transposed_result_that_goes_around_the_caches(shape, monkeypatch):
    monkeypatch.setattr("tilewright.cpu.backend.cache_sizes", lambda: Caches(l3_bytes=1 << 16))
    x = random_floats(shape[::-1], np.float32).T
    np.testing.assert_array_equal(tw.fuse(lambda x: x * 2)(x), x * 2)


@pytest.mark.parametrize("shape", [(2048, 2048), (64, 64, 64)])
def test_the_plan_transposes_in_registers(shape):
    assert "transposed in registers" in str(tw.plan(tw.fuse(lambda x: x * 2), np.empty(shape, np.float32).T))


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_norm_of_a_transposed_input(dtype):
    x = laid_out(random_floats((75, 300), dtype), (1, 0))
    weights = np.exp(x.astype(np.float64))
    assert_close(tw.softmax(x), weights / weights.sum(1, keepdims=True))


def group_norm(x, weight):
    """Of [batch, area, groups, channels of a group]."""
    centred = x - x.mean((1, 3), keepdims=True)
    variance = (centred * centred).mean((1, 3), keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * weight, variance, x.max((1, 3))


GROUP_SHAPES = [(2, 600, 32, 10), (3, 49, 33, 2), (1, 5000, 8, 3), (1, 64, 70, 20), (2, 300, 5, 3)]


@pytest.mark.parametrize("shape", GROUP_SHAPES, ids=str)
def test_groups_of_adjacent_channels(shape, set_threads):
    x, weight = (fenced(random_floats(s, np.float32, len(s)) + 3) for s in (shape, shape[2:]))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        plan = tw.plan(tw.fuse(group_norm), x, weight, template="columns")
        results.append(plan(x, weight))
    assert "adjacent elements" in str(plan)
    for alone, shared, expected in zip(*results, group_norm(x.astype(np.float64), weight), strict=True):
        assert_close(alone, expected)
        np.testing.assert_array_equal(alone, shared)


def test_groups_with_gaps_between_them_are_not_joined():
    x, weight = random_floats((2, 90, 16, 6), np.float32)[..., :4], random_floats((16, 4), np.float32)
    assert_close(tw.fuse(group_norm)(x, weight)[0], group_norm(x.astype(np.float64), weight)[0])


def test_a_rows_value_that_moves_when_the_work_is_turned():
    x, across, down = random_floats((13, 33), np.float32), np.arange(33.0), np.arange(13.0)[:, None]
    turned = tw.fuse(lambda x, across, down: (x * np.sqrt(across) + np.exp(down)).T)
    assert_close(turned(x, across, down), (x * np.sqrt(across) + np.exp(down)).T)


def residual_norm(x, residual):
    total = x + residual
    return total / np.sqrt((total * total).mean(-1, keepdims=True)), total > 0


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("shape", [(70, 72), (37, 100), (5, 509), (66, 64), (9, 1001)], ids=str)
def test_short_rows_in_place_and_at_any_alignment(shape, streams, monkeypatch):
    """The last row of a block may be taken twice, and a staged block starts and ends inside a line."""
    monkeypatch.setattr(
        "tilewright.cpu.backend.cache_sizes", lambda: Caches(l3_bytes=1 << (10 if streams else 30))
    )
    x, residual = (fenced(random_floats(shape, np.float32, seed)) for seed in (0, 1))
    expected = residual_norm(x.astype(np.float64), residual)
    plan = tw.plan(tw.fuse(residual_norm), x, residual, template="rows")
    assert ("as one run" in str(plan)) == (streams and shape[1] % 64 != 0 and plan.tiling["segments"] == 1)
    _, signs = tw.fuse(residual_norm)(x, residual, out=x)
    assert_close(x, expected[0])
    np.testing.assert_array_equal(signs, expected[1])


def test_rows_with_gaps_between_them_are_not_streamed_as_one_run(monkeypatch):
    monkeypatch.setattr("tilewright.cpu.backend.cache_sizes", lambda: Caches(l3_bytes=1 << 10))
    x, storage = random_floats((40, 72), np.float32), np.zeros((40, 75), np.float32)
    tw.fuse(lambda x: x - x.max(1, keepdims=True))(x, out=storage[:, :72])
    np.testing.assert_array_equal(storage, np.pad(x - x.max(1, keepdims=True), [(0, 0), (0, 3)]))
