"""Rows that several cores reduce together."""

import host_model
import numpy as np
import pytest
from support import BFLOAT16, assert_close, random_floats

import tilewright as tw
from tilewright import ascend as asc

TARGETS = ("ascend950", "ascend910b")
SMALL = [asc.chip(name).derive(name=name, vector_cores=7, ub_bytes=48 * 1024) for name in TARGETS]
on_small = pytest.mark.parametrize("chip", SMALL, ids=str)


def normalised(axis):
    def function(x, weight):
        centred = x - x.mean(axis, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(axis, keepdims=True)) * weight, abs(x).max(axis)

    return function


def check(plan, function, *arguments):
    expected = function(*(x.astype(np.float64) for x in arguments))
    for result, reference in zip(plan(*arguments), expected, strict=True):
        assert_close(result, reference)


@on_small
@pytest.mark.parametrize(
    ("shape", "weight", "axis"),
    [
        ((30001,), (1,), None),
        ((3, 9000), (9000,), 1),
        ((900, 70), (70,), 0),
        ((2, 37, 300), (37, 1), (1, 2)),
        ((5, 2, 700), (2, 1), (0, 2)),
        ((200,), (200,), 0),  # most cores have no chunk
    ],
    ids=str,
)
def test_every_geometry(chip, shape, weight, axis):
    function, arguments = (
        normalised(axis),
        (random_floats(shape, np.float32) + 3, random_floats(weight, BFLOAT16)),
    )
    plan = tw.plan(tw.fuse(function), *arguments, target=chip, template="shared")
    check(plan, function, *arguments)


@on_small
def test_the_first_of_equal_extremes_in_different_parts(chip):
    x = random_floats(70000, np.float16)
    x[[20000, 65000]], x[69999] = 9, -9
    plan = tw.plan(tw.fuse(lambda x: (x.argmax(), x.argmin(), (x > 0).sum())), x, target=chip)
    assert [kernel.template for kernel in plan.kernels] == ["shared"]
    assert plan(x) == (20000, 69999, (x > 0).sum())


@pytest.mark.parametrize("target", TARGETS)
def test_a_whole_array_takes_all_cores_and_the_time_of_reading_it(target):
    plan, chip = tw.plan(tw.fuse(np.sum), tw.spec((4096, 4096), "float32"), target=target), asc.chip(target)
    assert (len(plan.kernels), plan.tiling["block_num"]) == (1, chip.vector_cores)
    assert plan.profile().time_us < 1.25 * 4 * 4096**2 / chip.timing.hbm_tb_per_s / 1e6


@on_small
def test_a_range_of_lengths_and_its_export(chip, tmp_path):
    n, function = tw.dim("n", min=2**15 + 1, max=2**16), normalised(None)
    plan = tw.plan(tw.fuse(function), tw.spec(n, "float32"), tw.spec(1, "float32"), target=chip)
    for length in (2**15 + 1, 2**16):
        check(plan, function, x := random_floats(length, np.float32), weight := np.float32([2]))
    assert f"{2**15 + 1} <= n <= {2**16}: shared" in str(plan)
    plan = tw.plan(tw.fuse(function), x, weight, target=chip)
    host_model.passes(plan.export(tmp_path, (x, weight), expected=function(x.astype(np.float64), weight)))
