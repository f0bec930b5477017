"""Products and chains that are planned for ranges of sizes, against NumPy in float64."""

import tracemalloc

import numpy as np
import pytest
from product_support import floats, widened
from support import assert_close, sample

import tilewright as tw
from tilewright.cpu.backend import CpuBackend

N = tw.dim("n", max=1100)
# 1, every tail of the widest panel, both sides of each range's end, and a few anywhere.
SIZES = [*range(1, 131), 255, 256, 257, 511, 513, 1023, 1024, 1025, 1100, *sample(range(131, 1100), 4)[:40]]


@pytest.fixture
def plans(monkeypatch):
    programs, plan = [], CpuBackend.plan
    monkeypatch.setattr(CpuBackend, "plan", lambda self, *rest: programs.append(rest[0]) or plan(self, *rest))
    return programs


def attend(q, k, v):
    rows, columns = q.shape[-2], k.shape[-2]
    scores = np.where(np.arange(columns) <= np.arange(rows)[:, None] + (columns - rows), q @ k.mT, -np.inf)
    weights = np.exp(scores / 4 - scores.max(-1, keepdims=True) / 4)
    return weights / weights.sum(-1, keepdims=True) @ v


WEIGHT = tw.constant(floats((136, 130))[0])
# A function, and the shapes of its arrays for a size.
CASES = {
    "rows": (lambda a, b: a @ b.T, lambda n: [(n, 24), (40, 24)]),
    "rows on a constant": (lambda a: np.maximum(a @ WEIGHT.T, 0), lambda n: [(n, 130)]),
    "columns": (np.matmul, lambda n: [(9, 24), (24, n)]),
    "terms": (np.matmul, lambda n: [(9, n), (n, 20)]),
    "batch": (np.matmul, lambda n: [(n, 2, 5, 8), (n, 1, 8, 20)]),
    "a prompt": (attend, lambda n: [(2, n, 16)] * 3),
    "a step": (attend, lambda n: [(4, 1, 16), (1, n, 16), (1, n, 16)]),
    "heads": (attend, lambda n: [(n, 20, 16)] * 3),
}


@pytest.mark.parametrize("case", CASES)
def test_a_few_plans_serve_every_size(case, plans):
    function, shapes_of = CASES[case]
    plan = tw.plan(tw.fuse(function), *(tw.spec(shape, "float32") for shape in shapes_of(N)))
    for n in SIZES:
        arrays = floats(*shapes_of(n))
        assert_close(plan(*arrays), function(*widened(arrays)))
    assert len(plans) <= 12


def test_two_thousand_lengths_make_few_plans_and_leave_nothing_behind(plans):
    """No size is named here: each call site finds its own."""
    x, weight, query, cache = (
        np.ones(shape, np.float32) for shape in [(2001, 36), (44, 36), (4, 1, 12), (2, 2001, 12)]
    )

    def sweep(lengths):
        for n in lengths:
            tw.matmul(tw.rms_norm(x[:n]), weight.T)
            tw.attention(query, cache[:, :n], cache[:, :n], causal=True)

    sweep(range(1, 1100))
    tracemalloc.start()
    try:
        sweep(range(1100, 2001))
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
    assert len(plans) <= 36
