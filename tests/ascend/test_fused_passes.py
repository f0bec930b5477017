"""What the three optimisations do to the generated program, and where each must leave it alone."""

import itertools

import numpy as np
import pytest
from support import assert_close, exhaustive_only, random_floats, sample

import tilewright as tw
from benchmarks.ascend import fusion
from tilewright import ascend as asc
from tilewright.ascend.ir.expr import evaluate
from tilewright.ascend.ir.program import If, instructions, walk
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.language.isa.vf.call import VectorFunctionCall
from tilewright.ir.backend import OPTIMISATIONS

WITH_VFS, WITHOUT_VFS = CHIPS = [
    asc.chip(name).derive(name=name, vector_cores=2, ub_bytes=48 * 1024) for name in fusion.TARGETS
]
on_both = pytest.mark.parametrize("chip", CHIPS, ids=str)


def planned(function, chip, *shapes, dtype=np.float32, **options):
    """The plan of one kernel, once it has given the right values."""
    arrays = [random_floats(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    plan = tw.plan(tw.fuse(function), *arrays, target=chip, **options)
    assert_close(plan(*arrays), function(*(array.astype(np.float64) for array in arrays)))
    assert len(plan.kernels) == 1
    return plan


def program_of(plan):
    return plan.kernels[0].launch.program


def note(plan, name):
    return next(line for line in plan.kernels[0].notes if line.startswith(name))


def guards_of(plan, tensor):
    """The conditions of the branches in which a GM tensor is loaded."""
    return [
        branch.condition
        for branch in walk(program_of(plan).body)
        if isinstance(branch, If)
        and any(t.storage.name == tensor for each in instructions(branch.then) for t in each.tensors())
    ]


def refreshes(plan, tensor, name, among, **values):
    """The values of a loop's index for which the tensor's one guard holds."""
    (guard,) = guards_of(plan, tensor)
    return [i for i in among if evaluate(guard, {**plan.kernels[0].launch.tiling, **values, name: i})]


def loaded_bytes(plan):
    return plan.profile(exact=True).traffic["gm_to_ub"]


def rms(x):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True))


@on_both
@pytest.mark.parametrize(
    "function", [lambda x, g: rms(x) * np.exp(g), lambda x, g: x * np.exp(g)], ids=["norm", "map"]
)
def test_origin_refresh_is_on_a_cores_first_tile(chip, function):
    plan = planned(function, chip, (100, 512), (512,))
    assert plan.tiling["refresh"] == ["Origin"]
    assert refreshes(plan, "in1", "index", range(7, 40), first=7) == [7]
    assert loaded_bytes(plan) == 4 * 512 * (100 + 2)


@on_both
def test_fused_refresh_is_on_the_first_tile_and_at_each_period(chip):
    plan = planned(lambda x, g: rms(x) * np.exp(g), chip, (3, 70, 512), (3, 1, 512))
    assert plan.tiling["refresh"] == ["Fused"]
    assert refreshes(plan, "in1", "index", range(7, 20), first=7, kept_tiles=5) == [7, 10, 15]
    # The second core starts within the second period, which is therefore loaded twice.
    assert loaded_bytes(plan) == 4 * 512 * (3 * 70 + 4)


@on_both
def test_a_refresh_keeps_every_chunk_for_the_later_rows(chip):
    plan = planned(lambda x, g: rms(x) * np.tanh(g), chip, (24, 3000), (3000,), template="split")
    assert plan.tiling["refresh"] == ["A"]
    assert plan.tiling["tile_swept"] < 3000 and plan.tiling["block_factor"] > 1
    assert refreshes(plan, "in1", "index", range(3, 9), first=3) == [3]
    assert loaded_bytes(plan) == 4 * 3000 * (2 * 24 + 2)


@on_both
def test_r_refresh_is_on_a_rows_first_chunk(chip):
    plan = planned(lambda x, s: rms(x * np.exp(s) + 1), chip, (2, 20000), (2, 1))
    assert plan.tiling["refresh"] == ["R"]
    assert refreshes(plan, "in1", "chunk", range(9)) == [0]
    assert loaded_bytes(plan) == 4 * (2 * 2 * 20000 + 2)


@on_both
@pytest.mark.parametrize(
    ("shapes", "options", "reason"),
    [
        ([(40, 512), (40, 512)], {}, "every input changes"),
        ([(40, 512), (40, 1)], {}, "every input changes"),  # a resident row has no chunks to share it
        ([(4, 20000), (20000,)], {}, "half of UB"),
        ([(100, 512), (512,)], {"disable": "input_cache"}, "disabled"),
    ],
)
def test_input_cache_leaves_no_guard(chip, shapes, options, reason):
    plan = planned(lambda x, g: rms(x) * g, chip, *shapes, **options)
    assert not guards_of(plan, "in1")
    assert "declined" in note(plan, "input_cache") and reason in note(plan, "input_cache")


def functions_of(plan):
    calls = (each for each in instructions(program_of(plan).body) if isinstance(each, VectorFunctionCall))
    return [list(call.definitions(Speller()))[-1] for call in calls]


def test_a_short_line_that_all_share_stays_in_registers():
    plan = planned(lambda x, g: np.abs(x * g) + 1, WITH_VFS, (100, 128), (128,), disable="input_cache")
    before_loop, _, in_loop = functions_of(plan)[0].partition("for (")
    assert (before_loop.count("LoadAlign"), in_loop.count("LoadAlign")) == (2, 2)


def broadcasts(plan):
    names = [each.name for each in instructions(program_of(plan).body)]
    return names.count("Brcb") + sum(text.count("DIST_BRC_B32") for text in functions_of(plan))


def mean(x):
    return np.mean(x, -1, keepdims=True)


@on_both
@pytest.mark.parametrize(
    "statistic", [lambda x: x.max(-1, keepdims=True), lambda x: mean(x) * 3], ids=["direct", "scaled"]
)
def test_one_broadcast_is_left_and_serves_every_consumer(chip, statistic):
    def function(x):
        return (x - statistic(x)) * statistic(x) + np.minimum(x, statistic(x))

    merged, apart = (planned(function, chip, (20, 128), disable=names) for names in ((), "broadcast_cse"))
    assert (broadcasts(merged), broadcasts(apart)) == (1, 3)
    after = merged.dump().split("after broadcast_cse")[1].split("\nafter")[0]
    (survivor,) = [line.split(":")[0].strip() for line in after.splitlines() if "= broadcast" in line]
    assert sum(survivor in line.split("=")[-1].replace(",", " ").split() for line in after.splitlines()) == 3


def textbook_layer_norm(x):
    return (x - mean(x)) / np.sqrt(mean((x - mean(x)) ** 2) + 1e-5)


@pytest.mark.parametrize("chip", fusion.TARGETS)
@pytest.mark.parametrize("op", [tw.layer_norm, tw.fuse(textbook_layer_norm)], ids=["ours", "textbook"])
def test_a_layer_norm_broadcasts_its_mean_once(chip, op):
    x = tw.spec((4096, 256), np.float16)
    merged, apart = (tw.plan(op, x, target=chip, disable=names) for names in ((), "broadcast_cse"))
    assert "applied" in note(merged, "broadcast_cse")
    assert broadcasts(merged) == broadcasts(apart) - 1
    assert merged.profile().time_us < apart.profile().time_us


def of_another_dtype(x):
    return (x - mean(x)) * mean(x).astype(np.float16).astype(np.float32)


def of_another_view(x):
    return (x - mean(x[:, ::-1])) * mean(x)


def in_another_sweep(x):
    return x * mean(x) / mean(np.abs(x - mean(x)))


@pytest.mark.parametrize(
    ("function", "chip", "options", "count"),
    [
        (of_another_dtype, WITH_VFS, {}, 2),
        (of_another_dtype, WITHOUT_VFS, {}, 2),
        (of_another_view, WITHOUT_VFS, {}, 2),
        (in_another_sweep, WITH_VFS, {}, 3),  # each VF has registers of its own
        (in_another_sweep, WITHOUT_VFS, {"template": "split"}, 3),  # each is under a loop of its own
        (in_another_sweep, WITHOUT_VFS, {"template": "resident"}, 2),  # the twin of the last two
    ],
)
def test_broadcasts_that_differ_stay_apart(function, chip, options, count):
    plan = tw.plan(tw.fuse(function), tw.spec((20, 128), np.float32), target=chip, **options)
    (kernel,) = plan.kernels[-1:]
    text = str(kernel.launch.program)
    assert text.count("Brcb(") + text.count("DIST_BRC_B32") == count
    assert ("applied" in "".join(n for n in kernel.notes if "cse" in n)) == (
        options.get("template") == "resident"
    )


@pytest.mark.parametrize("op", [tw.rms_norm, tw.layer_norm])
def test_divide_add_rsqrt_are_one_vf(op):
    plan = tw.plan(op, tw.spec((100, 100), np.float16), target=WITH_VFS)
    (chain,) = [text for text in functions_of(plan) if "Reg::Sqrt" in text]
    steps = ["Reg::Div<float, &PRECISE>", "Reg::Adds", "Reg::Sqrt", "Reg::Div("]
    assert sorted(steps, key=chain.index) == steps
    assert "LocalMemBar" not in chain
    assert not {"Div", "Adds", "Sqrt"} & plan.profile().instructions.keys()


@pytest.mark.parametrize(
    ("chip", "shape", "options", "reason"),
    [
        (WITH_VFS, (100, 100), {"disable": "vf_fusion"}, "disabled"),
        (WITHOUT_VFS, (100, 100), {}, "ascend910b has no VFs"),
        (WITH_VFS, (400, 8), {}, "plain calls are faster"),  # a line would fill an eighth of a register
    ],
)
def test_without_vfs_the_chain_is_separate_calls(chip, shape, options, reason):
    def function(x):
        y = x * (1 / np.sqrt(mean(x * x) + 1))
        return np.abs(np.abs(np.abs(np.abs(y - 1) - 2) - 3) - 4) * 5

    plan = planned(function, chip, shape, **options)
    assert not functions_of(plan)
    assert {"Div", "Adds", "Sqrt"} <= plan.profile().instructions.keys()
    assert reason in note(plan, "vf_fusion")


def test_a_long_chain_is_cut_at_the_limits_of_a_vf():
    def function(*xs):
        total = mean(xs[0])
        for step in range(20):
            total = np.abs(total - step / 7)
        return sum(xs, total)

    plan = planned(function, WITH_VFS, *[(8, 64)] * 11)
    calls = [each for each in instructions(program_of(plan).body) if isinstance(each, VectorFunctionCall)]
    assert sum("Reg::Abs" in text for text in functions_of(plan)) == 2
    assert max(len(call.tensors()) for call in calls) == 8


def test_too_many_live_registers_fall_back_to_separate_calls():
    function = tw.fuse(lambda x: [mean(x * step + 1) for step in range(2, 14)])
    plan = tw.plan(function, tw.spec((5, 700), np.float32), target=WITH_VFS)
    assert not functions_of(plan)
    assert "run out of registers" in note(plan, "vf_fusion")


def test_register_rsqrt_treats_the_edges_as_the_plain_path_does():
    x = np.repeat(np.array([0.0, -0.0, -1, np.inf, -np.inf, np.nan, 4], np.float32), 64).reshape(-1, 64)
    function = tw.fuse(lambda x: tw.rsqrt(x.max(-1) * 1.0))
    for disable in ((), "vf_fusion"):
        plan = tw.plan(function, x, target=WITH_VFS, disable=disable)
        assert bool(functions_of(plan)) == (not disable)
        np.testing.assert_array_equal(plan(x), [np.inf, -np.inf, np.nan, 0, np.nan, np.nan, 0.5])


@pytest.mark.parametrize("target", fusion.TARGETS)
@pytest.mark.parametrize("shape", sample(fusion.SHAPES, 2), ids=str)
def test_the_fused_layer_norm_keeps_up_with_the_hand_written_one(target, shape):
    assert fusion.meets_target(*fusion.against_baseline(target, *shape))


@pytest.mark.parametrize(
    ("name", "case", "gain"), [("vf_fusion", 0, 1.3), ("input_cache", 2, 1.1), ("broadcast_cse", 0, 1.05)]
)
def test_each_pass_gains_where_it_should(name, case, gain):
    without_us, with_us = (fusion.time_us(fusion.CASES[case], "ascend950", names) for names in ((name,), ()))
    assert without_us > gain * with_us


@exhaustive_only
@pytest.mark.parametrize("target", fusion.TARGETS)
@pytest.mark.parametrize(
    "case",
    [*fusion.CASES, *(fusion.Case(str(s), tw.layer_norm, fusion.norm_arguments(*s)) for s in fusion.SHAPES)],
    ids=lambda case: case.name,
)
def test_no_pass_makes_a_kernel_slower(target, case):
    subsets = [frozenset(c) for n in range(4) for c in itertools.combinations(OPTIMISATIONS, n)]
    times_us = {disable: fusion.time_us(case, target, tuple(disable)) for disable in subsets}
    for disable, name in itertools.product(subsets, OPTIMISATIONS):
        assert times_us[disable] <= times_us[disable | {name}], name
