"""Operators whose axes do not lie as a plain tile's do. Each is one kernel, with the right values."""

import numpy as np
import pytest
from support import BFLOAT16, assert_close, random_floats

import tilewright as tw
from tilewright import ascend as asc

TARGETS = ("ascend950", "ascend910b")
# With few cores and little UB, small arrays take many tiles on each core.
SMALL = [asc.chip(name).derive(name=name, vector_cores=3, ub_bytes=48 * 1024) for name in TARGETS]
DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
on_both = pytest.mark.parametrize("target", TARGETS)
on_small = pytest.mark.parametrize("chip", SMALL, ids=str)


def check(function, shapes, dtype, chip, **options):
    arrays = [random_floats(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    plan = tw.plan(tw.fuse(function), *arrays, target=chip, **options)
    results, expected = plan(*arrays), function(*(array.astype(np.float64) for array in arrays))
    for result, reference in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (results, expected)), strict=True
    ):
        assert_close(result, reference)
    return plan


def kernels(function, shapes, target):
    specs = [tw.spec(shape, BFLOAT16) for shape in shapes]
    return len(tw.plan(tw.fuse(function), *specs, target=target).kernels)


def group_norm(groups, *, with_statistics=False):
    def function(x, weight, bias):
        rows = x.reshape(len(x), groups, -1)
        centred = rows - rows.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        y = (centred / np.sqrt(variance + 1e-5)).reshape(len(x), len(weight), -1)
        y = (y * weight[:, None] + bias[:, None]).reshape(x.shape)
        return (y, variance, rows.max(-1)) if with_statistics else y

    return function


@on_small
@pytest.mark.parametrize("disable", [(), ("vf_fusion", "input_cache")])
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "template"),
    [
        ((2, 12, 5, 13), 2, "float16", "resident"),
        ((2, 71, 150), 1, "bfloat16", "split"),  # the last tile has fewer lines
        ((1, 6, 41, 67), 2, "float32", "split"),  # and fewer lanes
    ],
)
def test_a_tile_within_one_row(chip, disable, shape, groups, dtype, template):
    function = group_norm(groups, with_statistics=True)
    plan = check(function, [shape, shape[1], shape[1]], dtype, chip, disable=disable)
    assert (len(plan.kernels), plan.template) == (1, template)
    assert "tile_lines" in plan.tiling


@on_small
def test_batch_statistics_take_many_samples_a_tile(chip):
    plan = check(lambda x: (x.mean((0, 2)), x.min((0, 2))), [(300, 3, 49)], "float32", chip)
    assert plan.tiling["tile_lines"] > 1


@on_both
@pytest.mark.parametrize(
    ("shape", "groups"), [((8, 32, 64, 64), 8), ((16, 257, 32, 31), 1), ((2, 320, 8, 8), 32)]
)
def test_group_norm_is_one_kernel(target, shape, groups):
    assert kernels(group_norm(groups), [shape, shape[1], shape[1]], target) == 1


@on_small
@pytest.mark.parametrize("axis", range(3))
def test_swiglu_is_one_kernel_on_any_axis(chip, axis):
    def swiglu(x):
        gate, up = np.split(x, 2, axis)
        return gate / (1 + np.exp(-gate)) * up

    assert len(check(swiglu, [(6, 34, 50)], "bfloat16", chip).kernels) == 1


def rotate_halves(x, cos, sin):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


@on_small
def test_a_long_outer_axis_gives_the_lines(chip):
    plan = check(rotate_halves, [(2, 90, 3, 32), (90, 1, 16), (90, 1, 16)], "float16", chip)
    assert len(plan.kernels) == 1 and plan.tiling["tile_kept"] > 3
