"""Each optimisation where it applies, and where it must decline."""

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw


def outcome(name, function, *shapes, **options):
    """What the plan says of a pass, once its result has been checked."""
    arrays = [random_floats(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
    plan = tw.plan(tw.fuse(function), *arrays, **options)
    assert_close(plan(*arrays), function(*(x.astype(np.float64) for x in arrays)))
    (line,) = [line.strip() for line in str(plan).splitlines() if line.strip().startswith(name)]
    return line.removeprefix(f"{name}: "), plan


def textbook_layer_norm(x, g):
    mean = x.mean(-1, keepdims=True)
    var = ((x - mean) ** 2).sum(-1, keepdims=True) / x.shape[-1]
    return (x - mean) * (var + 1e-5) ** -0.5 * (1 + g)


def after(plan, name):
    return plan.dump().split(f"after {name}, kernel 0:")[1].split("after ")[0]


@pytest.mark.parametrize("name", ["input_cache", "broadcast_cse", "vf_fusion"])
def test_each_pass_is_turned_off_alone(name):
    said, plan = outcome(name, textbook_layer_norm, (20, 70), 70, disable=[name])
    assert said == "declined (disabled)"
    assert str(plan).count(": applied") == 2
    assert after(plan, name).strip() == "unchanged"


def test_input_cache_keeps_the_end_of_an_invariant_chain():
    said, plan = outcome("input_cache", lambda x, g: x * np.exp(g), (20, 70), 70)
    value = said.removeprefix("applied (").split()[0]
    assert f"{value}: element float32 = exp" in after(plan, "input_cache")


def test_input_cache_refreshes_when_an_outer_axis_moves_the_input(set_threads):
    set_threads(3)
    said, _ = outcome("input_cache", lambda x, g: tw.softmax(x + np.tanh(g)), (7, 300, 200), (7, 1, 200))
    assert said.startswith("applied")


def test_input_cache_does_not_outlive_a_call():
    fused, x = tw.fuse(lambda x, g: x * np.exp(g)), np.ones((20, 70), np.float32)
    g = np.zeros(70, np.float32)
    fused(x, g)
    g[:] = -np.inf
    assert not fused(x, g).any()


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ([(20, 70), (20, 70)], "every input changes"),
        ([(70,), (70,)], "only one row"),
        ([(2, 70), (70,)], "only 2 rows"),
        ([(4, 2_000_000), (2_000_000,)], "crowd"),
    ],
)
def test_input_cache_declines(shapes, reason):
    assert reason in outcome("input_cache", textbook_layer_norm, *shapes)[0]


def test_broadcast_cse_leaves_one_broadcast_and_merges_its_consumers():
    said, plan = outcome("broadcast_cse", textbook_layer_norm, (20, 70), 70)
    assert said == "applied (1 repeated broadcast removed)"
    for op, before, left in [("= broadcast", 3, 2), ("= subtract", 2, 1)]:
        assert (after(plan, "partition").count(op), after(plan, "broadcast_cse").count(op)) == (before, left)


def test_broadcast_cse_sees_through_a_scale():
    def twice(x):
        scale = x.sum(-1, keepdims=True) / 70
        return x * scale + scale

    assert outcome("broadcast_cse", twice, (20, 70))[0].startswith("applied")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.min(-1, keepdims=True)) * x.max(-1, keepdims=True),
        lambda x: (x - x.max(-1, keepdims=True)) * (2 * x.max(-1, keepdims=True)),
        lambda x: x * x[:, :1] + x[:, :1],
    ],
    ids=["two reductions", "two scales", "no reduction"],
)
def test_broadcast_cse_declines(function):
    assert outcome("broadcast_cse", function, (20, 70))[0].startswith("declined")


def test_vf_fusion_joins_what_follows_a_reduction():
    said, fused = outcome("vf_fusion", textbook_layer_norm, (20, 70), 70)
    _, plain = outcome("vf_fusion", textbook_layer_norm, (20, 70), 70, disable="vf_fusion")
    assert said == "applied (divide-add-rsqrt in registers)"
    assert fused.source().count("store <") < plain.source().count("store <")


@pytest.mark.parametrize("function", [lambda x: x * 2 + 1, lambda x: x - np.abs(x.max(-1, keepdims=True))])
def test_vf_fusion_declines(function):
    assert outcome("vf_fusion", function, (20, 70))[0].startswith("declined")


def test_the_dump_shows_the_graph_after_each_pass():
    x = tw.spec((4, 4), "float32")
    dump = tw.plan(tw.fuse(lambda x: x @ x + x), x).dump()
    traced, folded = dump.split("after fold_into_matmul:")
    assert "= add" in traced
    assert "= matmul %0, %0, %0" in folded
    assert "after sink_concatenates: unchanged" in folded
