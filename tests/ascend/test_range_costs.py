"""What one plan for a range of sizes loses against a plan for the very size."""

import statistics

import pytest
from support import exhaustive_only

from benchmarks.ascend import sizes


@pytest.mark.parametrize("target", sizes.CHIPS)
@pytest.mark.parametrize(
    "kind", ["copies", *(pytest.param(x, marks=exhaustive_only) for x in ("fused kernels", "products"))]
)
def test_a_range_costs_little_time(kind, target):
    ratios = sizes.ratios(kind, target, count=3, seed=0)
    assert statistics.geometric_mean(ratios.values()) < 1.1, ratios
