"""The timing model's cube path against Huawei's published device timings."""

import statistics

from benchmarks.ascend.published_cube import PRODUCTS, READS


def errors(runs):
    return [abs(run.launch(run.chip).profile().time_us / run.time_us - 1) for run in runs]


def test_durations_are_within_15_percent_at_the_median_and_for_both_products():
    reads, products = errors(READS), errors(PRODUCTS)
    assert statistics.median(reads + products) < 0.15
    assert max(products) < 0.15
