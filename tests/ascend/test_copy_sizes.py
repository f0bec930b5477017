"""One plan of a copy for a range of sizes."""

import math
import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import SEED

import tilewright as tw
import tilewright.ascend as asc

CHIPS = ["ascend950", "ascend910b"]
SMALL_CHIPS = [asc.chip(name).derive(vector_cores=3, ub_bytes=8192) for name in CHIPS]
M, N = tw.dim("m", max=300), tw.dim("n", max=200)
# The shape and the element strides of a source, as functions of two sizes.
VIEWS = {
    "dense": lambda m, n: ((m, n), (n, 1)),
    "transpose": lambda m, n: ((m, n), (1, m)),
    "slice": lambda m, n: ((m, n), (n + 3, 1)),
    "rows": lambda m, n: ((m, n), (0, 1)),
    "columns": lambda m, n: ((m, 30 * n), (1, 0)),
    "reversal": lambda m, n: ((m, n), (n, -1)),
    "channels": lambda m, n: ((3, m, n), (1, 3 * n, 3)),
    "swap": lambda m, n: ((m, n, 4), (4, 4 * m, 1)),
}


def spec(name, dtype, m, n):
    shape, strides = VIEWS[name](m, n)
    return tw.spec(shape, dtype, [stride * np.dtype(dtype).itemsize for stride in strides])


def filled(layout):
    start, stop = layout.byte_range
    memory = np.frombuffer(np.random.default_rng(0).bytes(stop - start), np.uint8)
    return np.ndarray(layout.shape, layout.dtype, memory, -start, layout.strides)


def some_sizes(count):
    generator = random.Random(SEED)
    spread = [tuple(round(top ** generator.random()) for top in (300, 200)) for _ in range(count)]
    return [(1, 1), (1, 200), (300, 1), (2, 2), (64, 64), (65, 33), (300, 200), *spread]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [(CHIPS[0], "int64"), (CHIPS[1], "float16"), (SMALL_CHIPS[0], "f4"), (SMALL_CHIPS[1], "u1")],
    ids=str,
)
@pytest.mark.parametrize("name", VIEWS)
def test_a_plan_is_right_at_every_size(name, target, dtype):
    plan = tw.plan(tw.contiguous, spec(name, dtype, M, N), target=target)
    for sizes in some_sizes(6):
        x = filled(spec(name, dtype, *sizes))
        assert plan(x).tobytes() == x.tobytes(), sizes


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("name", VIEWS)
def test_a_range_is_one_plan(name, target):
    m, n = tw.dim("m", min=257, max=512), tw.dim("n", min=33, max=64)
    plan = tw.plan(tw.contiguous, spec(name, "float16", m, n), target=target)
    assert len(list(plan._family.members())) == 1


@pytest.mark.parametrize("target", CHIPS)
def test_a_range_costs_little_time(target):
    ratios = []
    for name in VIEWS:
        plan = tw.plan(tw.contiguous, spec(name, "float32", tw.dim("m"), tw.dim("n")), target=target)
        for m, n in [(37, 500), (1000, 24), (700, 3000)]:
            exact = tw.plan(tw.contiguous, spec(name, "float32", m, n), target=target)
            ratios.append(plan.profile(m=m, n=n).time_us / exact.profile().time_us)
    assert math.prod(ratios) ** (1 / len(ratios)) < 1.1


def test_an_overlapping_destination_of_any_size():
    dst = tw.spec((M, 5), "int32", (12, 4))
    plan = tw.plan(tw.copy, dst, tw.spec((M, 5), "int32"), target="ascend910b")
    for m in (1, 2, 77, 100):
        storages, src = np.zeros((2, 3 * m + 2), np.int32), np.arange(5 * m, dtype=np.int32).reshape(m, 5)
        plan(as_strided(storages[0], (m, 5), (12, 4)), src)
        tw.copy(as_strided(storages[1], (m, 5), (12, 4)), src)
        np.testing.assert_array_equal(*storages)


def test_a_few_copies_of_a_row_start_few_cores():
    plan = tw.plan(tw.contiguous, spec("rows", "float16", 56, 893), target="ascend910b")
    assert plan.tiling["block_num"] < 7
    x = filled(spec("rows", "float16", 56, 893))
    assert plan(x).tobytes() == x.tobytes()
