"""One plan of a product for a range of sizes."""

import math
import random

import numpy as np
import pytest
from support import SEED, exhaustive_only, sample

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.chips import KIB

CHIPS = ["ascend950", "ascend910b"]
SIZES = {"l1_bytes": 48 * KIB, "l0a_bytes": 8 * KIB, "l0b_bytes": 8 * KIB, "l0c_bytes": 16 * KIB}
SMALL_CHIPS = [asc.chip(name).derive(cube_cores=3, l2_bytes=64 * KIB, **SIZES) for name in CHIPS]
# The shapes of a, b and a bias, as functions of two sizes.
PRODUCTS = {
    "rows and columns": lambda x, y: [(x, 40), (40, y)],
    "rows and depth": lambda x, y: [(x, y), (y, 70), (70,)],
    "bias": lambda x, y: [(2, x, 150), (150, y), (y,)],
    "scores": lambda x, y: [(3, x, 32), (3, 32, y)],
    "values": lambda x, y: [(3, x, y), (3, y, 32)],
    "batches": lambda x, y: [(x, y, 24), (x, 24, 20)],
    "broadcast": lambda x, y: [(2, x, 8, 24), (1, x, 24, y)],
    "shared": lambda x, y: [(3, x, 16, y), (3, 1, y, 16)],
}


def plan_of(name, x, y, target, **options):
    specs = (tw.spec(shape, "float16") for shape in PRODUCTS[name](x, y))
    return tw.plan(tw.matmul, *specs, target=target, **options)


def check(plan, name, x, y):
    rng = np.random.default_rng([x, y])
    a, b, *bias = arrays = [rng.integers(-3, 4, shape).astype(np.float16) for shape in PRODUCTS[name](x, y)]
    np.testing.assert_array_equal(plan(*arrays), a.astype(np.float64) @ b + sum(bias), f"at {x}, {y}")


@pytest.mark.parametrize(
    ("name", "target"), sample([(name, x) for name in PRODUCTS for x in CHIPS + SMALL_CHIPS], 3), ids=str
)
def test_a_plan_is_right_at_every_size(name, target):
    plan, rng = plan_of(name, tw.dim("x", max=70), tw.dim("y", max=130), target), random.Random(SEED)
    inside = [(rng.randint(33, 64), rng.randint(65, 128)) for _ in range(3)]
    for x, y in [(1, 1), (1, 130), (70, 1), (2, 2), (33, 65), (64, 128), (48, 81), (70, 130), *inside]:
        check(plan, name, x, y)


@pytest.mark.parametrize("target", SMALL_CHIPS, ids=str)
@pytest.mark.parametrize(
    ("name", "template"), [("batches", "iter_batch"), ("shared", "iter_batch_broadcast")]
)
def test_canns_templates_take_any_batch_count(name, template, target):
    plan = plan_of(name, tw.dim("x", min=33, max=64), tw.dim("y", min=17, max=32), target, template=template)
    for x, y in [(33, 17), (37, 31), (64, 32)]:
        check(plan, name, x, y)


@pytest.mark.parametrize(("name", "target"), sample([(name, x) for name in PRODUCTS for x in CHIPS], 3))
def test_a_range_is_one_plan(name, target):
    plan = plan_of(name, tw.dim("x", min=257, max=512), tw.dim("y", min=33, max=64), target)
    assert len(list(plan._family.members())) == 1


@exhaustive_only
@pytest.mark.parametrize("target", CHIPS)
def test_a_range_costs_little_time(target):
    ratios = []
    for name in PRODUCTS:
        for x, y in [(37, 500), (700, 90)]:
            plan = plan_of(
                name, tw.dim("x", max=1 << x.bit_length()), tw.dim("y", max=1 << y.bit_length()), target
            )
            ratios.append(plan.profile(x=x, y=y).time_us / plan_of(name, x, y, target).profile().time_us)
    print(ratios)
    assert math.prod(ratios) ** (1 / len(ratios)) < 1.1
