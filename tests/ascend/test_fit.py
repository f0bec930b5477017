"""The timing model against Huawei's published device timings."""

import statistics

import pytest
from support import exhaustive_only

from benchmarks.ascend import fit, sampling
from benchmarks.ascend.published import LAUNCH_BOUNDS, RUNS


def check(errors):
    """The family `rows` times a process's first launch, which takes 2 us more than the model's warm one."""
    assert statistics.median(map(abs, errors.values())) <= 0.07
    for name, error in errors.items():
        assert (-0.35 < error < 0) if name.startswith("rows") else abs(error) <= 0.25, name


def test_the_shipped_parameters_match_the_published_runs():
    check({run.name: run.modelled_us(run.launch(run.chip).profile()) / run.published_us - 1 for run in RUNS})


@exhaustive_only
def test_each_family_is_predicted_from_the_others():
    check({name: pair[1] for chip in fit.PRIORS for name, pair in fit.errors(fit.Fit(chip)).items()})


def test_a_launch_costs_less_than_the_empty_kernels_that_bound_it():
    assert all(0.5 < run.launch(run.chip).profile().time_us / run.time_us <= 1 for run in LAUNCH_BOUNDS)


@exhaustive_only
@pytest.mark.parametrize("seed", range(60))
def test_a_sampled_profile_agrees_with_the_exact_one(seed):
    if comparison := sampling.compare(seed):
        assert abs(comparison.error) <= 0.05
        assert comparison.names_the_same_bottleneck
