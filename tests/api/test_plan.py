"""`tw.plan` and `Plan`."""

import json

import numpy as np
import pytest
from support import random_floats

import tilewright as tw


def test_a_plan_of_specs_runs_on_arrays_and_compiles_only_then():
    before = tw.cache_info()
    plan = tw.plan(tw.layer_norm, tw.spec((8, 50), "float32"), tw.spec(50, "float16"), eps=0.5)
    assert tw.cache_info() == before
    x, weight = random_floats((8, 50), np.float32), random_floats(50, np.float16)
    np.testing.assert_array_equal(plan(x, weight), tw.layer_norm(x, weight, eps=0.5))
    np.testing.assert_array_equal(plan(x, weight, eps=2.0), tw.layer_norm(x, weight, eps=2.0))
    out = np.empty((50, 8), np.float32).T
    assert plan(x, weight, out=out) is out


@pytest.mark.parametrize(
    "arguments",
    [(np.ones((3, 5)), 0), (np.ones((3, 4), np.float32), 0), (np.ones((4, 3)).T, 0), (np.ones((3, 4)), 1)],
    ids=["shape", "dtype", "strides", "axis"],
)
def test_a_plan_refuses_what_it_was_not_made_for(arguments):
    with pytest.raises(ValueError, match="make another plan"):
        tw.plan(tw.softmax, np.ones((3, 4)), 0)(*arguments)


def test_strides_that_are_never_stepped_do_not_matter():
    assert tw.plan(tw.contiguous, tw.spec((1, 4), "float64"))(np.ones((9, 8))[:1, :4]).shape == (1, 4)


CALLS = [
    (tw.broadcast_to, tw.spec((1, 5), "uint8"), (1000, 5)),
    (tw.matmul, tw.spec((4, 30, 20), "float16"), tw.spec((20, 10), "float16")),
    (tw.softmax, tw.spec((30, 200), "float32")),
    (tw.fuse(lambda x: np.tanh(x @ x)), tw.spec((30, 30), "float32")),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0].__name__)
def test_a_plan_explains_itself(call):
    plan = tw.plan(*call)
    described = json.loads(json.dumps(plan.to_dict()))
    assert (described["template"], len(described["kernels"])) == (plan.template, len(plan.kernels))
    assert f"template {plan.template}" in str(plan)
    assert all(f"not {name}: " in str(plan) for name in plan.kernels[-1].declined)
    assert tw.plan(*call, template=plan.template).tiling == plan.tiling
    assert "define void @kernel" in plan.source()


def test_empty_work_has_no_kernels():
    plan = tw.plan(tw.softmax, tw.spec((0, 3), "float32"))
    assert (plan.kernels, plan.template, plan.tiling, plan.workspace_bytes) == ((), "empty", {}, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.plan(tw.softmax, x, template="fastest"), "not one of this work's"),
        (lambda x: tw.plan(tw.softmax, x, disable=["cache"]), "the optimisations are"),
        (lambda x: tw.plan(np.exp, x), "wrap a function in tw.fuse"),
        (lambda x: tw.plan(tw.set_num_threads, 1), "not a Tilewright operator"),
        (lambda x: tw.plan(tw.softmax, x, target="gpu"), "gpu"),
        (lambda x: tw.plan(tw.softmax, x).profile(), "Ascend"),
        (lambda x: tw.plan(tw.softmax, x).export("folder"), "Ascend"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises(tw.Error, match=message):
        call(tw.spec((3, 4), "float32"))


def test_a_plan_takes_its_arguments_by_position_or_by_name():
    x = np.ones((2, 4), np.float32)
    assert tw.plan(tw.softmax, x, axis=0)(x, 0)[0, 0] == tw.plan(tw.softmax, x, 0)(x)[0, 0] == 0.5
    assert tw.plan(tw.broadcast_to, x, (3, 2, 4))(x=x).shape == (3, 2, 4)
    affine = tw.plan(tw.fuse(lambda x, scale, shift: x * scale + shift), x, 1.0, shift=2.0)
    assert [y[0, 0] for y in (affine(x, 2.0, 3.0), affine(x, shift=5.0, scale=2.0), affine(x))] == [5, 7, 3]
    with pytest.raises(tw.ArgumentTypeError, match="has no data"):
        affine()


def test_a_plan_refuses_a_scalar_that_its_call_would():
    with pytest.raises(tw.ArgumentTypeError, match="real numbers"):
        tw.plan(tw.layer_norm, tw.spec((4, 8), "float32"), eps="small")
