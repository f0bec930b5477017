"""Exported fused kernels, compiled and run on the host model, against NumPy in float64."""

import re

import host_model
import numpy as np
import pytest
from support import BFLOAT16, random_floats

import tilewright as tw
import tilewright.ascend as asc

# With few cores and little UB, small arrays take many tiles on each core.
CHIPS = [asc.chip(name).derive(vector_cores=2, ub_bytes=32 * 1024) for name in ("ascend950", "ascend910b")]
both_chips = pytest.mark.parametrize("chip", CHIPS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def scale(x, g):
    return x * np.exp(g)


def rms_norm(x, g):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * g


def share(x, r):
    return x * np.exp(r) / np.sum(x * x, -1, keepdims=True)


def layer_norm(x, weight, bias, axis=-1):
    mean, var = x.mean(axis, keepdims=True), x.var(axis, keepdims=True)
    rstd = 1 / np.sqrt(var + 1e-5)
    return (x - mean) * rstd * weight + bias, mean, var, rstd


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def check(function, shapes, dtype, chip, folder, **options):
    arrays = [random_floats(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    plan = tw.plan(tw.fuse(function), *arrays, target=chip, **options)
    host_model.check_arithmetic(plan, folder, arrays, function(*wide(*arrays)))
    return plan


@both_chips
@pytest.mark.parametrize(
    ("function", "shapes", "template", "guard"),
    [
        (scale, [(60, 300), (300,)], "map", "Origin"),
        (rms_norm, [(3, 40, 300), (3, 1, 300)], "resident", "Fused"),
        (rms_norm, [(24, 1500), (1500,)], "split", "A"),
        (share, [(6, 5000), (6, 1)], "split", "R"),
    ],
    ids=["Origin", "Fused", "A", "R"],
)
def test_every_template_and_guard(function, shapes, template, guard, chip, tmp_path):
    plan = check(function, shapes, "float16", chip, tmp_path, template=template)
    assert plan.tiling["refresh"] == [guard]
    assert plan.source().partition(f"// input_cache: {guard} refresh\n")[2].lstrip().startswith("if (")


@pytest.mark.parametrize(
    ("chip", "disable", "dtype"),
    [(CHIPS[0], (), BFLOAT16), (CHIPS[0], "vf_fusion", "float32"), (CHIPS[1], (), "float16")],
    ids=["VFs", "plain calls", "ascend910b"],
)
def test_layer_norm_with_its_statistics_and_special_rows(chip, disable, dtype, tmp_path):
    x, weight, bias = (random_floats(shape, dtype, seed) for seed, shape in enumerate([(23, 300), 300, 300]))
    x[0], x[1], x[2, 150], x[3, -1] = 0, 3.3, np.nan, np.inf
    plan = tw.plan(tw.layer_norm, x, weight, bias, return_stats=True, target=chip, disable=disable)
    host_model.check_arithmetic(plan, tmp_path, (x, weight, bias), *layer_norm(*wide(x, weight, bias)))
    assert ("__simd_vf__" in plan.source()) == (chip is CHIPS[0] and not disable)


@both_chips
def test_sizes_are_named_and_not_repeated(chip):
    source = tw.plan(tw.layer_norm, tw.spec((60, 300), "float16"), target=chip).source()
    assert source.count("(tiling.tile_kept * tile_width + 63)") == 1
    assert not re.search(r"\barg\d", source)


@both_chips
def test_a_reduction_across_rows(chip, tmp_path):
    plan = check(lambda x: np.exp(x) / np.exp(x).sum(0), [(50, 200)], "float32", chip, tmp_path)
    assert plan.tiling["lanes"] == "kept"


@both_chips
@pytest.mark.parametrize("dtype", ["float32", BFLOAT16], ids=str)
def test_pairs_are_taken_apart_and_put_together(chip, dtype, tmp_path):
    def rotary(x, cos, sin):
        a, b = x[..., ::2], x[..., 1::2]
        return np.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)

    plan = check(rotary, [(30, 3, 44), (30, 1, 22), (30, 1, 22)], dtype, chip, tmp_path)
    assert len(plan.kernels) == 1 and "Gather(" in plan.source()


@both_chips
def test_a_tile_within_one_row(chip, tmp_path):
    def gelu_of_group_norm(x, weight):
        centred = x - x.mean((1, 2), keepdims=True)
        y = centred / np.sqrt((centred * centred).mean((1, 2), keepdims=True)) * weight
        return 0.5 * y * (1 + np.tanh(0.8 * y))

    assert (
        "tile_lines" in check(gelu_of_group_norm, [(2, 37, 150), (37, 1)], "float16", chip, tmp_path).tiling
    )


@both_chips
def test_one_compiled_kernel_serves_several_tilings(chip, tmp_path):
    shapes = [[(rows, columns), (columns,)] for rows, columns in [(60, 300), (41, 290), (101, 270)]]
    plans = [check(rms_norm, each, "float16", chip, tmp_path / str(each[0][0])) for each in shapes]
    assert len(set(map(host_model.kernels_object, tmp_path.iterdir()))) == 1
    assert len({str(plan.tiling) for plan in plans}) == 3


@both_chips
def test_scalars_constants_and_masks(chip, tmp_path):
    table = random_floats(77, "float32", 5)[::-1]

    def function(x, mask, slope):
        return np.where(mask, np.tanh(x) * table, x / (slope + 1)), x > slope

    x, mask = random_floats((9, 77), "float32"), random_floats((9, 77), "float32", 1) > 0
    plan = tw.plan(tw.fuse(function), x, mask, 2.0, target=chip)
    host_model.passes(plan.export(tmp_path, (x, mask, 0.25), expected=function(*wide(x), mask, 0.25)))


def test_a_graph_of_several_kernels_is_checked_against_the_cpu_by_default(tmp_path):
    def attention(q, k, v):
        return tw.softmax(q @ k.swapaxes(-1, -2)) @ v

    arrays = [random_floats((3, 20, 24), "float32", seed) for seed in range(3)]
    plan = tw.plan(tw.fuse(attention), *arrays, target="ascend950", disable=["chain"])
    assert len(plan.kernels) == 3
    host_model.passes(plan.export(tmp_path, arrays))
    assert (tmp_path / "attention_kernels.asc").is_file()
