"""Exported matrix products, compiled and run on the host model, against NumPy in float64."""

import host_model
import numpy as np
import pytest
from support import BFLOAT16, assert_close, random_floats, sample

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.chips import KIB

# Here matrices of some dozen rows already need every kind of tiling.
SIZES = {"l1_bytes": 96 * KIB, "l0a_bytes": 8 * KIB, "l0b_bytes": 8 * KIB, "l0c_bytes": 16 * KIB}
CHIPS = [asc.chip(name).derive(cube_cores=2, vector_cores=2, **SIZES) for name in ("ascend950", "ascend910b")]
both_chips = pytest.mark.parametrize("chip", CHIPS, ids=str)
TEMPLATES = ["broadcast_batch", "iter_batch", "iter_batch_broadcast", "shared_batch"]
BATCHES_IN_L0, TILES_IN_L0 = (9, 13, 19), (70, 50, 27)
# The dtype, and whether a and b are transposed. Each pair has loads of its own.
FORMS = [(dtype, a, b) for a in (0, 1) for b in (0, 1) for dtype in ("float16", "float32")]
FORMS[2] = (BFLOAT16, 0, 1)
CASES = [(template, sizes) for template in TEMPLATES for sizes in (BATCHES_IN_L0, TILES_IN_L0)]


def operand(shape, dtype, seed, transposed=False):
    array = random_floats(shape, dtype, seed)
    return array.swapaxes(-1, -2).copy().swapaxes(-1, -2) if transposed else array


def check(chip, folder, a, b, *bias, **options):
    plan = tw.plan(tw.matmul, a, b, *bias, target=chip, **options)
    expected = a.astype(np.float64) @ b.astype(np.float64) + sum(x.astype(np.float64) for x in bias)
    host_model.check_arithmetic(plan, folder, (a, b, *bias), expected)
    return plan


@both_chips
@pytest.mark.parametrize(
    ("case", "form"),
    [*zip(CASES, FORMS, strict=True), *sample(((case, form) for case in CASES for form in FORMS), 2)],
    ids=str,
)
def test_every_template_in_both_l0_modes(chip, case, form, tmp_path):
    (template, (m, n, k)), (dtype, a_transposed, b_transposed) = case, form
    a = operand((2, 4, m, k), dtype, 1, a_transposed)
    b = operand((2, 4 if template == "iter_batch" else 1, k, n), dtype, 2, b_transposed)
    bias = [] if dtype == BFLOAT16 else [random_floats(n, dtype, 3)]
    plan = check(chip, tmp_path, a, b, *bias, template=template)
    assert [kernel.template for kernel in plan.kernels] == [template]
    if template.startswith("iter"):
        assert (plan.tiling["iter_batch_l0"] > 1) == ((m, n, k) == BATCHES_IN_L0)


@both_chips
def test_one_compiled_kernel_serves_several_tilings(chip, tmp_path):
    tilings = set()
    for number, (batch, m, n, k) in enumerate([(6, 70, 50, 40), (4, 75, 90, 50), (2, 80, 60, 35)]):
        a, b = operand((batch, m, k), "float16", 1), operand((batch, k, n), "float16", 2)
        tiling = {"base_m": 32, "base_n": 16 + 16 * number, "base_k": 16, "l1_k": 32}
        plan = check(chip, tmp_path / str(number), a, b, template="broadcast_batch", tiling=tiling)
        tilings.add(str(plan.tiling))
    assert (len(set(map(host_model.kernels_object, tmp_path.iterdir()))), len(tilings)) == (1, 3)


@both_chips
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "template", "note"),
    [
        ((1, 3, 60, 64), (5, 3, 64, 60), "shared_batch", "stays in"),
        ((40, 2000), (2000, 40), "broadcast_batch", "chunks"),
        ((3, 1, 50), (3, 50, 33), None, ""),
    ],
    ids=["shared operand", "long k", "one row"],
)
def test_other_schedules(chip, a_shape, b_shape, template, note, tmp_path):
    plan = check(
        chip, tmp_path, operand(a_shape, "float16", 1), operand(b_shape, "float16", 2), template=template
    )
    assert note in str(plan)


@both_chips
@pytest.mark.parametrize("a_transposed", [False, True])
def test_hf32_rounds_the_factors_of_its_own_products_alone(chip, a_transposed, tmp_path):
    a, b = operand((40, 70), "float32", 1, a_transposed), operand((70, 33), "float32", 2)
    plain, hf32 = (tw.plan(tw.matmul, a, b, target=chip, precision=x) for x in (None, "hf32"))
    exact, rounded = a.astype(np.float64) @ b, hf32(a, b)
    assert 1e-4 < np.abs(rounded - exact).max() < 2e-2
    assert hf32.profile().pipes["M"] < plain.profile().pipes["M"]
    project = host_model.passes(hf32.export(tmp_path, (a, b), name="op"))
    assert_close(host_model.output(project, "output0", "f4").reshape(40, 33), rounded)
    assert hf32.source().count("SetHF32Mode(true)") == hf32.source().count("SetHF32Mode(false)")
    halves = tw.plan(tw.matmul, a.astype("f2"), b.astype("f2"), target=chip, precision="hf32")
    assert "HF32" not in plain.source() + halves.source()


@both_chips
def test_a_vector_kernel_and_a_cube_kernel_share_a_temporary(chip, tmp_path):
    plan = check(chip, tmp_path, operand((2, 40, 60), "float32", 1)[:, ::2, ::-2], operand((30, 20), "f4", 2))
    assert len(plan.kernels) == 2
    assert "__vector__" in plan.source()
    assert "__cube__" in plan.source()
