"""The timing model against Huawei's published device timings."""

import statistics

import pytest
from support import exhaustive_only

from benchmarks.ascend import fit, sampling
from benchmarks.ascend.published import LAUNCH_BOUNDS, RUNS


def beyond_a_quarter(errors):
    assert statistics.median(map(abs, errors.values())) <= 0.07
    assert max(map(abs, errors.values())) < 0.45
    return {name for name, error in errors.items() if abs(error) > 0.25}


FIRST_LAUNCHES = {run.name for run in RUNS if run.family == "rows"}
"""They time a process's only launch, which takes 2 us more than the model's warm one."""


def test_the_shipped_parameters_match_the_published_runs():
    errors = {
        run.name: run.modelled_us(run.launch(run.chip).profile()) / run.published_us - 1 for run in RUNS
    }
    assert beyond_a_quarter(errors) <= FIRST_LAUNCHES


@exhaustive_only
def test_each_family_is_predicted_from_the_others():
    errors = {name: pair[1] for chip in fit.PRIORS for name, pair in fit.errors(fit.Fit(chip)).items()}
    alone_in_what_they_measure = {"ub-a2-s1", "ub-a2-s8", "matmul-a2-c2", "matmul-a2-c4"}
    assert beyond_a_quarter(errors) <= FIRST_LAUNCHES | alone_in_what_they_measure


def test_a_launch_costs_less_than_the_empty_kernels_that_bound_it():
    assert all(0.5 < run.launch(run.chip).profile().time_us / run.time_us <= 1 for run in LAUNCH_BOUNDS)


@exhaustive_only
@pytest.mark.parametrize("seed", range(60))
def test_a_sampled_profile_agrees_with_the_exact_one(seed):
    if comparison := sampling.compare(seed):
        assert abs(comparison.error) <= 0.05
        assert comparison.names_the_same_bottleneck
