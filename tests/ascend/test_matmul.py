"""Matrix products on the Ascend chips, against NumPy in float64 and with every check of the simulator on."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, fenced, outside_cases, random_floats, sample

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.chips import KIB
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.kernels.matmul.kernel import launch
from tilewright.ascend.kernels.matmul.planner import TEMPLATES
from tilewright.ascend.kernels.matmul.product import as_product, folded_products
from tilewright.ascend.kernels.matmul.search import Candidates
from tilewright.ir.matmul import Matmul
from tilewright.ir.view import View

CHIPS = ["ascend950", "ascend910b"]
DTYPES = [np.dtype("float16"), BFLOAT16, np.dtype("float32")]
on_both_chips = pytest.mark.parametrize("target", CHIPS)


def small(target, cores=2):
    """A chip on which matrices of some dozen rows already need every kind of tiling."""
    sizes = {"l1_bytes": 48 * KIB, "l0a_bytes": 8 * KIB, "l0b_bytes": 8 * KIB, "l0c_bytes": 16 * KIB}
    return asc.chip(target).derive(cube_cores=cores, vector_cores=2, bt_bytes=256, **sizes)


def operand(shape, dtype, seed, transposed=False):
    if not transposed:
        return random_floats(shape, dtype, seed)
    return random_floats((*shape[:-2], shape[-1], shape[-2]), dtype, seed).swapaxes(-1, -2)


def reference(a, b, bias=None):
    product = a.astype(np.float64) @ b.astype(np.float64)
    return product if bias is None else product + bias.astype(np.float64)


def check(target, *arrays, **options):
    plan = tw.plan(tw.matmul, *arrays, target=target, **options)
    assert_close(plan(*arrays, out=options.get("out")), reference(*arrays))
    return plan


def specs(a_shape, b_shape, dtype="float16"):
    return tw.spec(a_shape, dtype), tw.spec(b_shape, dtype)


@on_both_chips
@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("dtype", DTYPES if EXHAUSTIVE else DTYPES[1:], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(9, 13, 19), (70, 50, 27)], ids=["batches in L0", "tiles in L0"])
def test_each_template_with_tails_transposes_and_a_bias(target, template, dtype, m, n, k):
    chip = small(target).derive(l1_bytes=96 * KIB)
    # In the sample, each dtype is transposed in one of the two modes.
    for transposed in (False, True) if EXHAUSTIVE else [(dtype == BFLOAT16) == (m == 9)]:
        a = operand((2, 4, m, k), dtype, 1, transposed)
        b = operand((2, 4 if template == "iter_batch" else 1, k, n), dtype, 2, transposed)
        plan = check(
            chip, a, b, random_floats(n, "float16" if dtype == BFLOAT16 else dtype), template=template
        )
        assert [kernel.template for kernel in plan.kernels] == [template]
        if template.startswith("iter"):
            assert (plan.tiling["iter_batch_l0"] > 1) == (m == 9)


@st.composite
def problems(draw):
    extents = st.sampled_from([1, 2, 7, 16, 17, 32, 40, 65, 100])
    m, n, k = draw(extents), draw(extents), draw(extents | st.just(300))
    batch = draw(st.lists(st.integers(1, 5), max_size=3).filter(lambda b: np.prod(b) * m * n * k < 10**6))
    dtype = draw(st.sampled_from(DTYPES))
    arrays = []
    for seed, shape in enumerate([(m, k), (k, n)]):
        own = [extent if draw(st.booleans()) else 1 for extent in batch]
        padding = draw(st.sampled_from([0, 3]))
        array = operand((*own, shape[0] + padding, shape[1] + padding), dtype, seed, draw(st.booleans()))
        array = array[..., : shape[0], : shape[1]]
        arrays.append(array[::-1] if batch and draw(st.booleans()) else array)
    if draw(st.booleans()):
        arrays.append(random_floats(n, draw(st.sampled_from(["float16", "float32"])), 3))
    return small(draw(st.sampled_from(CHIPS)), draw(st.integers(1, 3))), arrays


@settings(max_examples=800 if EXHAUSTIVE else 40)
@given(problems(), st.integers(0, 2**16))
def test_any_tiling_that_the_search_considers_is_right(problem, seed):
    chip, arrays = problem
    expected = reference(*arrays)
    out = np.full(expected.shape, np.nan, arrays[0].dtype)
    work = Matmul.between(*(View(n, x.shape, x.strides, x.dtype) for n, x in enumerate((out, *arrays))))
    forms = [as_product(work), *folded_products(work)]
    tiling = random.Random(seed).choice([t for p in forms for t in Candidates(p, chip) if t.fits])
    planned = launch("any", tiling)
    windows = tuple(tiling.product.windows[tensor.name] for tensor in planned.program.tensors)
    AscendKernel("any", {}, planned, windows).load()(out, *arrays)
    assert_close(out, expected)


@settings(max_examples=100 if EXHAUSTIVE else 6)
@given(problems())
def test_every_eligible_template_is_right_and_none_is_faster_than_the_choice(problem):
    chip, arrays = problem
    chosen = tw.plan(tw.matmul, *arrays, target=chip)
    for template in TEMPLATES:
        if template == chosen.template or chosen.kernels[0].declined[template].startswith("modelled"):
            forced = check(chip, *arrays, template=template)
            assert forced.profile().time_us >= chosen.profile().time_us
            assert template != chosen.template or forced.tiling == chosen.tiling


def case_arrays(case):
    dtype = np.dtype(BFLOAT16 if case["dtype"] == "bfloat16" else case["dtype"])
    a, b = (random_floats(case[f"{name}_shape"], dtype, seed) for seed, name in enumerate("ab"))
    a, b = (x.swapaxes(-1, -2) if case[f"trans_{name}"] else x for name, x in zip("ab", (a, b), strict=True))
    return [a, b] + ([] if case["bias_shape"] is None else [random_floats(case["bias_shape"], dtype, 2)])


CASES = [case for case in outside_cases("batch_matmul") if case["elements"] <= 10**6]


@on_both_chips
@pytest.mark.parametrize(
    "case",
    sample((c for c in CASES if EXHAUSTIVE or c["elements"] < 10**5), 12),
    ids=lambda case: case["id"],
)
def test_outside_cases(target, case):
    if case.get("error") or case["dtype"] == "float64":
        with pytest.raises((tw.ArgumentError, tw.UnsupportedError)):
            tw.matmul(*case_arrays(case), target=target)
    else:
        check(target, *case_arrays(case))


@pytest.mark.parametrize(
    "case", [case for case in outside_cases("tiling") if case["op"] == "batch_matmul"], ids=lambda c: c["id"]
)
def test_forced_templates_reproduce_outside_tilings(case):
    arrays = []
    for name in "ab":
        layout = tw.spec(case[f"{name}_shape"], case["dtype"])
        shape, strides = list(layout.shape), list(layout.strides)
        if f"{name}_stride" in case:
            strides = [stride * layout.dtype.itemsize for stride in case[f"{name}_stride"]]
        if case[f"trans_{name}"]:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        arrays.append(tw.spec(shape, layout.dtype, strides))
    expected = {field: value for field, value in case["expect"].items() if field != "tiling_key"}
    chip = asc.ASCEND950.derive(**case["hardware"])
    plan = tw.plan(tw.matmul, *arrays, target=chip, template=expected.pop("template"))
    assert len(plan.kernels) == 1
    assert {field: plan.tiling[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("template", "a_shape", "b_shape", "expected"),
    [
        # Worked by hand from the formulas in docs/ascend-matmul.md.
        ("iter_batch", (4096, 16, 16), (4096, 16, 16), (128, 64, 16, 16, 16)),
        ("iter_batch", (4096, 64, 64), (4096, 64, 64), (8, 4, 64, 64, 64)),
        ("iter_batch", (64, 256, 32), (64, 32, 256), (2, 1, 176, 176, 32)),
        ("iter_batch_broadcast", (1, 64, 32, 64), (8, 64, 64, 32), (16, 8, 32, 32, 64)),
        ("iter_batch_broadcast", (64, 126, 32, 64), (64, 1, 64, 32), (63, 8, 32, 32, 64)),
    ],
)
def test_group_sizes_and_base_tiles(template, a_shape, b_shape, expected):
    tiling = tw.plan(tw.matmul, *specs(a_shape, b_shape), target="ascend950", template=template).tiling
    assert (
        tuple(map(tiling.get, ("iter_batch_l1", "iter_batch_l0", "base_m", "base_n", "base_k"))) == expected
    )


@pytest.mark.parametrize(
    ("template", "a_shape", "b_shape", "reason"),
    [
        ("iter_batch", (64, 8, 8), (1, 8, 8), "batch shapes differ"),
        ("iter_batch", (32, 8, 8), (32, 8, 8), "does not exceed the 32 cores"),
        ("iter_batch", (64, 256, 512), (64, 512, 256), "more than half of L1"),
        ("iter_batch", (33, 256, 32), (33, 32, 256), "only 52% busy"),
        ("iter_batch_broadcast", (64, 8, 8), (64, 8, 8), "nothing is broadcast"),
        ("iter_batch_broadcast", (8, 1, 8, 8), (1, 8, 8, 8), "both sides"),
        ("iter_batch_broadcast", (4, 4, 4, 8, 8), (1, 4, 1, 8, 8), "several axes"),
        ("iter_batch_broadcast", (4, 37, 8, 8), (4, 1, 8, 8), "divides the last batch axis, of 37"),
        ("general", (4, 8, 8), (4, 8, 8), "not one of this work's: broadcast_batch"),
    ],
)
def test_a_template_that_cannot_be_forced_says_why(template, a_shape, b_shape, reason):
    with pytest.raises(ValueError, match=reason):
        tw.plan(tw.matmul, *specs(a_shape, b_shape), target="ascend950", template=template)


@on_both_chips
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((1, 64, 32, 64), (8, 64, 64, 32)),
        ((8, 64, 32, 64), (8, 1, 64, 32)),
        ((13, 1, 32, 64), (1, 17, 64, 32)),
    ],
    ids=["outer axis", "last axis", "two sides, prime counts"],
)
def test_sharing_saves_traffic_and_time(target, a_shape, b_shape):
    chosen, plain = (
        tw.plan(tw.matmul, *specs(a_shape, b_shape), target=target, template=template).profile()
        for template in (None, "broadcast_batch")
    )
    assert chosen.is_exact and plain.is_exact
    assert chosen.traffic["gm_to_l1"] <= 0.7 * plain.traffic["gm_to_l1"]
    assert chosen.time_us < plain.time_us


@on_both_chips
def test_a_shared_matrix_has_a_fixed_place_and_is_reloaded_only_when_it_changes(target):
    chip = asc.chip(target).derive(cube_cores=1, l1_bytes=4 * KIB)
    a, b = random_floats((3, 12, 16, 16), "float16", 1), random_floats((3, 1, 16, 16), "float16", 2)
    plan = check(chip, a, b, template="iter_batch_broadcast")
    slots = {buffer.name: buffer.slots for buffer in plan.kernels[0].launch.program.buffers}
    assert (plan.tiling["iter_batch_l1"], slots["a_l1"], slots["b_l1"]) == (3, 2, 1)
    profile = plan.profile()
    assert profile.traffic["gm_to_l1"] == a.nbytes + b.nbytes
    # For each of the 12 groups: three loads of a to L0 and one of b, three products and one store.
    assert [profile.instructions[name] for name in ("LoadData", "Mmad", "Fixpipe")] == [48, 36, 12]


@on_both_chips
def test_loads_products_and_stores_overlap(target):
    chip = asc.chip(target).derive(cube_cores=1)
    profile = tw.plan(tw.matmul, *specs((1024, 1024), (1024, 1024)), target=chip).profile()
    assert profile.pipes["M"] > 0.8 * profile.time_us  # Huawei's own kernels reach 0.86 on the 910B
    assert sum(profile.pipes.values()) > 1.5 * profile.time_us


@on_both_chips
def test_a_batch_of_rows_against_one_matrix_is_one_product(target):
    for a_shape, b_shape in [((30, 1, 48), (48, 40)), ((40, 48), (30, 48, 1))]:
        plan = check(small(target), operand(a_shape, "float16", 1), operand(b_shape, "float16", 2))
        assert (plan.tiling["m"], plan.tiling["batch"]) == (30, 1)


@on_both_chips
@pytest.mark.parametrize("template", TEMPLATES)
def test_pitches_beyond_the_range_of_an_instruction(target, template):
    storage = random_floats(6 * 70_001, "float16")
    a = np.lib.stride_tricks.as_strided(storage, (6, 5, 20), (2 * 20, 2 * 70_001, 2))
    b = np.lib.stride_tricks.as_strided(storage, (6, 20, 7), (2 * 70_001, 2 * 7, 2))
    out = np.zeros((6, 70_000), np.float16)[:, :35].reshape(6, 5, 7)
    if template == "iter_batch_broadcast":
        a = a[:1]
    assert len(check(small(target), a, b, out=out, template=template).kernels) == 1


@on_both_chips
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_outside_the_arrays_is_touched(target, side):
    shapes = [(5, 17, 9), (5, 9, 33), (33,), (5, 17, 33)]
    a, b, bias, out = (fenced(random_floats(shape, "float16"), side) for shape in shapes)
    check(target, a, b, bias, out=out)
    frame = np.full((5, 19, 35), 7, np.float16)
    check(target, a, b, bias, out=frame[:, 1:-1, 1:-1])
    frame[:, 1:-1, 1:-1] = 7
    assert (frame == 7).all()


@on_both_chips
def test_nan_and_infinity_stay_in_their_rows_and_columns(target):
    a, b = random_floats((3, 20, 21), "float32", 1), random_floats((21, 19), "float32", 2)
    a[1, 19, 20], a[2, 0, 0], b[20, 18] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        check(target, a, b)


@on_both_chips
def test_vectors_and_empty_results(target):
    matrix, vector = random_floats((2, 40, 40), "float32", 1), random_floats(40, "float32", 2)
    for arrays in ((vector, matrix), (matrix, vector), (vector, vector), (matrix[:0], matrix[:1])):
        check(target, *arrays)


@on_both_chips
def test_out_may_be_an_operand_or_transposed(target):
    a, b = random_floats((3, 20, 20), "float32", 1), random_floats((20, 20), "float32", 2)
    plan = check(target, a, b, out=np.empty_like(a).swapaxes(1, 2))
    assert len(plan.kernels) == 1
    expected = reference(a, b)
    assert_close(tw.matmul(a, b, out=a, target=target), expected)


@on_both_chips
def test_float64_is_refused(target):
    with pytest.raises(tw.UnsupportedError, match="Convert the float64 arrays to float32"):
        tw.matmul(np.ones((2, 2), np.float32), np.ones((2, 2)), target=target)


def test_a_chip_too_small_for_a_fractal_is_refused():
    with pytest.raises(tw.UnsupportedError, match="not even a tile of 16 x 16 x 16"):
        tw.plan(tw.matmul, *specs((8, 8), (8, 8)), target=asc.ASCEND950.derive(l0c_bytes=512))


@on_both_chips
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((65536, 65536), (65536, 65536)),
        ((1 << 20, 20000), (20000, 1 << 20)),
        ((4096, 1024, 16384), (16384, 1024)),
        ((1 << 31, 16384), (16384, 1)),
    ],
)
def test_very_large_products_are_planned(target, a, b):
    plan = tw.plan(tw.matmul, tw.spec(a, "float16"), tw.spec(b, "float16"), target=target)
    chip = asc.chip(target)
    at_peak_us = np.prod(a, dtype=float) * b[-1] / 16**3 / chip.cube_cores / chip.clock_ghz / 1e3
    assert plan.profile().time_us > 0.99 * at_peak_us


def test_parts_of_k_whose_rows_alternate_add_up(monkeypatch):
    monkeypatch.setattr("tilewright.ascend.kernels.matmul.staging.max_gm_gap_bytes", lambda chip: 0)
    a, b = np.arange(2 * 3 * 20000).reshape(2, 3, -1) % 5, np.arange(20000 * 7).reshape(-1, 7) % 3
    result = tw.matmul(a.astype(np.float32), b.astype(np.float32), target="ascend910b")
    np.testing.assert_array_equal(result, a @ b)
