"""The timing model against Huawei's published device timings."""

import statistics

from benchmarks.ascend.published import FITTED, HELD_OUT, LAUNCH_BOUNDS


def ratios(runs):
    return [run.launch(run.chip).profile().time_us / run.time_us for run in runs]


def test_durations_are_within_a_tenth_at_the_median_and_a_quarter_nine_times_in_ten():
    fitted, held_out = ([abs(ratio - 1) for ratio in ratios(runs)] for runs in (FITTED, HELD_OUT))
    assert max(fitted) < 0.10
    assert statistics.median(held_out) < 0.10
    assert statistics.mean(error < 0.25 for error in fitted + held_out) >= 0.9


def test_a_launch_costs_less_than_the_empty_kernels_that_bound_it():
    assert all(0.5 < ratio <= 1 for ratio in ratios(LAUNCH_BOUNDS))
