"""The real parts, under the names that CANN prints."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.chips import PARTS


@pytest.mark.parametrize("name", ["Ascend910B3", "ascend910b3", "910B3", "Ascend 910B3 "])
def test_a_part_is_a_target_however_it_is_spelt(name):
    a = np.arange(40 * 64 * 64, dtype=np.float32).reshape(40, 64, 64) % 7
    plan = tw.plan(tw.matmul, a, a, target=name)
    assert plan.target == "Ascend910B3"
    assert plan.tiling["block_num"] == 20
    np.testing.assert_array_equal(plan(a, a), a @ a)


def test_the_fitted_chips_are_two_of_the_parts():
    assert asc.chip("Ascend910B1").derive(name="ascend910b") == asc.ASCEND910B
    assert asc.chip("Ascend950PR_9589").derive(name="ascend950") == asc.ASCEND950
    assert asc.chip("Ascend910B4_1") is asc.chip("Ascend910B4-1")


def test_every_part_is_found_under_its_own_name():
    assert [asc.chip(name.upper()).name for name in PARTS] == list(PARTS)


def test_a_copy_follows_the_bandwidth_of_its_part():
    def time_us(target):
        return tw.plan(tw.contiguous, tw.spec((1 << 30,), "float16"), target=target).profile().time_us

    assert time_us("Ascend910B4") == pytest.approx(2 * time_us("Ascend910B3"), rel=0.1)


@pytest.mark.parametrize(
    ("name", "meant"), [("Ascend910_93", "Ascend910_9362"), ("Ascend910B5", "Ascend910B4")]
)
def test_an_unknown_part_is_refused_with_the_nearest_names(name, meant):
    with pytest.raises(tw.ArgumentError, match=meant):
        tw.contiguous(np.ones(3), target=name)
