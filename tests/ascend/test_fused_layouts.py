"""Operators whose axes do not lie as a plain tile's do. Each is one kernel, with the right values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, random_floats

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


def test_plain_calls_take_a_long_rows_results_as_scalars():
    plan = check(group_norm(1, with_statistics=True), [(3, 4, 4100), 4, 4], "float16", SMALL[1])
    assert plan.tiling["tile_lines"] == 1 and "Brcb" not in plan.profile().instructions


def test_tiles_that_meet_lie_in_different_banks():
    """Then a product of two tiles takes as long as one with a number."""

    def vector_us(function):
        plan = tw.plan(tw.fuse(function), tw.spec(2**24, np.float32), target="ascend910b", precision="exact")
        return plan.profile().pipes["V"]

    of_tiles = vector_us(lambda x: ((((x + 1) * x + 1) * x + 1) * x + 1) * x + 1)
    assert of_tiles < 1.3 * vector_us(lambda x: ((((x + 1) * 3 + 1) * 3 + 1) * 3 + 1) * 3 + 1)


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


def rotate_pairs(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


@on_small
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [[(2, 50, 3, 64), (50, 1, 32)], [(5, 301, 22), (301, 11)], [(40, 3, 14), (40, 1, 7)]],
    ids=["tokens first", "heads first", "odd"],
)
def test_interleaved_rotary_is_one_kernel(chip, dtype, shapes):
    assert len(check(rotate_pairs, [*shapes, shapes[1]], dtype, chip).kernels) == 1


@on_both
@pytest.mark.parametrize("rotate", [rotate_halves, rotate_pairs])
@pytest.mark.parametrize("table", [(251, 1, 64), (7, 64)])
def test_queries_and_keys_are_rotated_by_one_kernel(target, rotate, table):
    shapes = [(31, 251, 7, 128), (31, 251, 7, 128), table, table]
    assert kernels(lambda q, k, c, s: (rotate(q, c, s), rotate(k, c, s)), shapes, target) == 1


@on_small
def test_pairs_are_read_once(chip):
    plan = check(lambda x: x[:, 0] * x[:, 1], [(6144, 2)], "float32", chip)
    assert plan.profile().traffic["gm_to_ub"] < 1.1 * 6144 * 2 * 4


@on_small
def test_many_small_groups_gather_their_weights(chip):
    plan = check(group_norm(24), [(6, 48, 16), 48, 48], "float16", chip)
    assert len(plan.kernels) == 1 and plan.tiling["tile_kept"] > 1


WOVEN = [
    lambda parts, y: sum(parts) * y,
    lambda parts, y: np.stack([part * y + n for n, part in enumerate(parts)], -1),
    lambda parts, y: np.stack([parts[0] - parts[-1].mean(-1, keepdims=True), y + parts[0]], -1),
    lambda parts, y: (parts[0] * parts[-1] + y).max(0),
    lambda parts, y: y * np.exp(parts[0][0]) - parts[-1] * parts[-1][0],
]


@settings(max_examples=400 if EXHAUSTIVE else 20)
@given(st.data())
def test_random_weaves(data):
    rows, columns = (data.draw(st.sampled_from(each)) for each in ([1, 3, 40], [2, 7, 64, 130, 2100]))
    period, formula = data.draw(st.integers(2, 9)), data.draw(st.sampled_from(WOVEN))
    starts = data.draw(st.lists(st.integers(0, period), min_size=1, max_size=4))
    shapes = [(rows, columns * period + data.draw(st.integers(1, 3))), (rows, columns)]
    check(
        lambda x, y: formula([x[:, start::period][:, :columns] for start in starts], y),
        shapes,
        data.draw(st.sampled_from(DTYPES)),
        data.draw(st.sampled_from(SMALL)),
        disable=data.draw(st.sampled_from([(), "vf_fusion"])),
    )
