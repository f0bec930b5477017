"""The timing model against Huawei's published device timings."""

import statistics

import pytest
from support import exhaustive_only, sample

import tilewright as tw
from benchmarks.ascend import fit, sampling
from benchmarks.ascend.published import LAUNCH_BOUNDS, RUNS

UNEXPLAINED = {"flash-950-v0", "norm-950-v1", *(run.name for run in RUNS if run.family == "rows")}
"""docs/timing-model.md says what sets these runs apart."""
MIXED = ("fused", "quant", "flash", "queues")


def error(run):
    return abs(run.modelled_us(run.launch(run.chip).profile()) / run.published_us - 1)


def test_the_shipped_parameters_match_the_published_runs():
    errors = {run.name: error(run) for run in RUNS if run.family not in MIXED}
    assert statistics.median(errors.values()) <= 0.07
    assert max(errors.values()) < 0.4
    assert {name for name in errors if errors[name] > 0.25} <= UNEXPLAINED


@pytest.mark.parametrize("run", sample([x for x in RUNS if x.family in MIXED], 4), ids=lambda run: run.name)
def test_they_match_a_published_mixed_kernel(run):
    assert error(run) < (0.4 if run.name in UNEXPLAINED else 0.15)


@exhaustive_only
def test_each_family_is_predicted_from_the_others():
    errors = {name: abs(pair[1]) for chip in fit.PRIORS for name, pair in fit.errors(fit.Fit(chip)).items()}
    alone_in_what_they_measure = {"ub-a2-s1", "ub-a2-s8", "add-a2-c1", "flash-950-v3"}
    assert statistics.median(errors.values()) <= 0.07
    assert max(errors.values()) < 0.45
    assert {name for name in errors if errors[name] > 0.25} <= UNEXPLAINED | alone_in_what_they_measure


def test_a_launch_costs_less_than_the_empty_kernels_that_bound_it():
    assert all(0.5 < run.launch(run.chip).profile().time_us / run.time_us <= 1 for run in LAUNCH_BOUNDS)


@exhaustive_only
@pytest.mark.parametrize("seed", range(60))
def test_a_sampled_profile_agrees_with_the_exact_one(seed):
    if comparison := sampling.compare(seed):
        assert abs(comparison.error) <= 0.05
        assert comparison.names_the_same_bottleneck


@pytest.mark.parametrize("columns", [1226, 2100, 3100])
def test_a_sample_sees_that_the_same_blocks_get_every_tail(columns):
    a, b = tw.spec((1, 32, 512), "float16"), tw.spec((128, 512, columns), "float16")
    plan = tw.plan(tw.matmul, a, b, target="ascend910b", template="broadcast_batch", tiling={"l1_n": 1024})
    assert plan.profile().traffic == pytest.approx(plan.profile(exact=True).traffic, rel=0.02)
