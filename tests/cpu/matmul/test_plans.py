"""What the planner chooses, how much memory and code that takes, and what the code looks like."""

import json
import re

import numpy as np
import pytest
from support import BFLOAT16

import tilewright as tw
from tilewright.cpu.isa import AVX2, AVX512, GENERIC, NEON

# The most routines that operands of one dtype can need, as docs/matmul.md states.
ROUTINE_BOUNDS = {"float32": 51, "float64": 51, "float16": 93, "bfloat16": 93}


def matrices(*shape, dtype=np.float32, transposed=False):
    if not transposed:
        return tw.spec(shape, dtype)
    *batch, column_stride, row_stride = tw.spec((*shape[:-2], shape[-1], shape[-2]), dtype).strides
    return tw.spec(shape, dtype, (*batch, row_stride, column_stride))


# A product for each template, for which that is the natural choice.
TYPICAL = {
    "tiny": (matrices(1000, 3, 3), matrices(1000, 3, 3)),
    "stream": (matrices(32, 4, 128), matrices(32, 128, 2048)),
    "direct": (matrices(1, 64, 32, 64), matrices(8, 64, 64, 32)),
    "packed": (matrices(1024, 1024), matrices(1024, 1024)),
    "dot": (matrices(1, 768), matrices(768, 3072, transposed=True)),
}


@pytest.mark.parametrize("isa", [AVX512, AVX2], ids=lambda isa: isa.name)
@pytest.mark.parametrize("template", TYPICAL)
def test_each_template_is_chosen_where_it_belongs(template, isa, plan_for):
    plan_for(isa)
    plan = tw.plan(tw.matmul, *TYPICAL[template])
    assert plan.template == template
    assert set(plan.kernels[0].declined) == {*TYPICAL, "rows"} - {template}
    assert tw.plan(tw.matmul, *TYPICAL[template], template=template).tiling == plan.tiling
    assert json.loads(json.dumps(plan.tiling)) == plan.tiling


def test_an_ineligible_template_says_why():
    with pytest.raises(ValueError, match="more than 64 rows"):
        tw.plan(tw.matmul, *TYPICAL["packed"], template="stream")


@pytest.mark.parametrize("rows", [1, 4, 16, 32])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_weight_is_read_once_where_it_lies(rows, transposed, plan_for):
    plan_for(AVX512)
    tiling = tw.plan(tw.matmul, matrices(rows, 768), matrices(768, 3072, transposed=transposed)).tiling
    assert "b" not in tiling["staged"]
    assert tiling["block_n" if tiling["transposed"] else "block_m"] == rows


def test_batches_that_share_b_are_folded_into_rows():
    tiling = tw.plan(tw.matmul, matrices(4, 8, 4, 1, 128), matrices(4, 8, 1, 128, 2048)).tiling
    assert (tiling["batch"], tiling["m"]) == ([32], 4)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "order"),
    [((1, 64), (8, 64), [64, 8]), ((64, 1), (64, 8), [64, 8]), ((8, 64), (1, 64), [64, 8])],
)
def test_the_axis_that_shares_an_operand_runs_fastest(a_batch, b_batch, order, plan_for):
    plan_for()
    assert tw.plan(tw.matmul, matrices(*a_batch, 32, 64), matrices(*b_batch, 64, 32)).tiling["batch"] == order


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1024, 1024, 1024), (32, 3072, 768), (1, 4096, 4096), (4096, 64, 64), (16, 16, 10**6)]
)
def test_one_product_has_work_for_many_threads(m, n, k, plan_for):
    plan_for(threads=16)
    assert tw.plan(tw.matmul, matrices(m, k), matrices(k, n)).tiling["items"] >= 16


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 128, 128), (8, 8, 8), (300, 500, 2000), (64, 64, 10**5)])
def test_the_workspace_does_not_grow_with_the_batch(m, n, k, transposed, dtype, plan_for):
    plan_for(threads=1)
    b = matrices(64, k, n, dtype=dtype, transposed=transposed)
    few, many = (
        tw.plan(tw.matmul, matrices(count, 64, m, k, dtype=dtype), b).workspace_bytes
        for count in (512, 10**6)
    )
    assert few == many < 4 << 20


@pytest.mark.parametrize("dtype", ROUTINE_BOUNDS)
def test_random_shapes_need_a_bounded_number_of_routines(dtype, plan_for):
    plan_for(AVX512)
    generator, routines = np.random.default_rng(0), set()
    for _ in range(500):
        batch, m, n, k = (int(2 ** generator.uniform(0, bits)) for bits in (8, 10, 10, 14))
        a, b, out = (
            matrices(batch, *shape, dtype=dtype, transposed=generator.random() < 0.3)
            for shape in ((m, k), (k, n), (m, n))
        )
        bias = [tw.spec(n, dtype)] if generator.random() < 0.5 else []
        routines.update(tw.plan(tw.matmul, a, b, *bias, out=out).kernels[0]._routines)
    assert 10 < len(routines) <= ROUTINE_BOUNDS[dtype]


@pytest.mark.parametrize(
    ("isa", "multiply_add"),
    [
        (AVX512, r"vfmadd\w+ps\s.*zmm"),
        (AVX2, r"vfmadd\w+ps\s.*ymm"),
        (NEON, r"fmla\s+v\d+\.4s"),
        (GENERIC, r"mulps\s.*xmm"),
    ],
    ids=["avx512", "avx2", "neon", "generic"],
)
def test_the_assembly_uses_the_widest_vectors(isa, multiply_add, plan_for):
    plan_for(isa)
    for template in ["packed", "dot"] + ["tiny"] * isa.looks_up_lanes:
        (kernel,) = tw.plan(tw.matmul, *TYPICAL[template], template=template).kernels
        assert re.search(multiply_add, kernel.assembly())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_staged_operands_cross_compile_for_neon_without_library_calls(dtype, plan_for):
    plan_for(NEON)
    a, b = matrices(40, 70, dtype=dtype, transposed=True), matrices(70, 7, dtype=dtype, transposed=True)
    out = tw.spec((40, 7), dtype, (128, 16))
    assembly = tw.plan(tw.matmul, a, b, tw.spec(7, dtype), out=out, template="packed").kernels[0].assembly()
    assert "fmla" in assembly
    assert not re.search(r"\sbl\s", assembly)
