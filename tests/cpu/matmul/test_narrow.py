"""Narrow factors on each kind of instruction. The judge is NumPy in float64 or int64.

What this processor can run is run, and Arm's kernels are emulated. Every kind has its assembly checked.
"""

import re
from dataclasses import replace

import numpy as np
import pytest
from arm_support import emulate
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import SMALL_CACHES, floats, notes, widened
from support import BFLOAT16, EXHAUSTIVE, assert_close, fenced, run_python

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import AVX2, AVX512, NEON, runnable_isas

VNNI = replace(AVX512, name="vnni", features="+avx512vnni,+avx512bf16")
AMX = replace(VNNI, name="amx", features=VNNI.features + ",+amx-tile,+amx-bf16,+amx-int8")
AVX_VNNI = replace(AVX2, name="avxvnni", features="+avxvnni")
ARM_DOTS = replace(NEON, name="arm", features="+neon,+dotprod,+bf16")


def is_runnable(isa):
    host = runnable_isas()
    is_wide_enough = host[0].is_x86 and host[0].vector_bytes >= isa.vector_bytes
    return is_wide_enough and set(filter(None, isa.features.split(","))) <= set(host[0].features.split(","))


NATIVE = [isa for isa in (AMX, VNNI, AVX_VNNI) if is_runnable(isa)]
# Without their extras, so that each kind of kernel runs once.
BASES = [{"avx512": AVX512, "avx2": AVX2}.get(isa.name, isa) for isa in runnable_isas()]


def on(isas):
    return pytest.mark.parametrize("isa", isas, ids=lambda isa: isa.name)


def examples(count):
    return settings(max_examples=100 if EXHAUSTIVE else count)


def weight(array, codes, **options):
    return tw.quantize(array, codes, **options) if codes else tw.constant(array)


def product(x, w, *bias, **options):
    """x @ w.T, checked."""
    plan = tw.plan(tw.matmul, x, w.T, *bias, **options)
    wide_x, wide_w, *wide_bias = widened([x, w, *bias])
    with np.errstate(invalid="ignore"):
        assert_close(plan(x, w.T, *bias), np.einsum("...k,nk->...n", wide_x, wide_w) + sum(wide_bias))
    return plan


@on(NATIVE[1:] + BASES)
@pytest.mark.parametrize("codes", [None, "int8", "int4"])
def test_a_few_rows_of_any_shape(isa, codes, plan_for):
    depths = st.one_of(st.integers(16, 99), st.sampled_from([576, 8300]))

    @examples(3)
    @given(
        st.data(), st.integers(1, 8), st.integers(48, 200), depths, st.sampled_from([np.float32, BFLOAT16])
    )
    def agree(data, m, n, k, dtype):
        plan_for(isa, data.draw(st.sampled_from([SMALL_CACHES, Caches()])), data.draw(st.integers(1, 5)))
        x, w, bias = floats((m, k), (n, k), n, dtype=dtype)
        options = {"group": data.draw(st.sampled_from([None, 16, 48, 512]))} if codes else {}
        x = fenced(x.T).T if data.draw(st.booleans()) else x
        product(x, weight(w, codes, **options), bias, template="rows")

    agree()


@on(NATIVE[:1] + BASES[:1])
@pytest.mark.parametrize(("dtype", "codes"), [(BFLOAT16, None), (np.float32, "int8"), (np.float32, "int4")])
def test_many_rows_of_any_shape(isa, dtype, codes, plan_for):
    depths = st.one_of(st.integers(16, 140), st.just(1101))

    @examples(12 if isa.multiplies_matrices else 2)
    @given(st.data(), st.integers(30, 130), st.integers(48, 200), depths)
    def agree(data, m, n, k):
        plan_for(isa, data.draw(st.sampled_from([SMALL_CACHES, Caches()])), data.draw(st.integers(1, 5)))
        x, w, bias = floats((m, k), (n, k), n, dtype=dtype)
        options = {"group": data.draw(st.sampled_from([None, 16, 240, 512]))} if codes else {}
        is_constant = codes or data.draw(st.booleans())
        product(x, weight(w, codes, **options) if is_constant else w, bias)

    agree()


@on(NATIVE + BASES[:1])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("codes", ["int8", "int4"])
def test_codes_meet_any_float(isa, rows, codes, plan_for):
    """Neither fixed point nor pieces of bfloat16 may move an infinity, or lose a row's scale."""
    plan_for(isa)
    x, w = floats((rows, 300), (64, 300))
    w = tw.quantize(w / 64, codes)
    for special in ([np.inf], [np.inf, -np.inf], [np.nan], [1e33], [1e6], [0.0] * 260):
        changed = x.copy()
        changed[0, 5 : 5 + len(special)] = special
        product(changed, w)
    for scale in (1e-29, 1e33):
        product(x * np.float32(scale), w)
    assert "multiplies" not in notes(product(x * np.float32(1e-37), w, precision="exact"))


@on(NATIVE)
def test_the_bits_do_not_depend_on_the_threads(isa, plan_for):
    x, w = floats((70, 700), (300, 700))
    for a, b in (
        (x[:1], tw.quantize(w, "int4")),
        (x, tw.quantize(w, "int8")),
        (x.astype(BFLOAT16), w.astype(BFLOAT16)),
    ):
        results = []
        for threads in (1, 7):
            plan_for(isa, threads=threads)
            results.append(tw.plan(tw.matmul, a, b.T)(a, b.T).tobytes())
        assert results[0] == results[1]


@pytest.mark.parametrize("codes", [None, "int4"])
def test_a_decoding_step_keeps_every_thread_busy(codes, set_threads):
    """Each product offers its weights to the threads that wait before it, and attention is shared out too."""

    def step(x, keys, values):
        return tw.attention((x @ first.T).reshape(9, 1, 64), keys, values).reshape(1, 576) @ second.T

    set_threads(2)
    x, keys, values, first, second = floats((1, 576), (3, 300, 64), (3, 300, 64), (576, 576), (192, 576))
    first, second = weight(first / 24, codes), weight(second, codes)
    plan = tw.plan(tw.fuse(step), x, keys, values)
    before, attention, after = plan.kernels
    assert [x.stream.items * x.stream.item_bytes for x in (before, after)] == [
        x.nbytes for x in plan._schedule.program.weights.values()
    ]
    assert attention.stages[0].items // attention.stages[0].grain >= 4
    wide_x, wide_keys, wide_values, wide_first, wide_second = widened([x, keys, values, first, second])
    weights = np.exp((wide_x @ wide_first.T).reshape(3, 3, 64) @ wide_keys.mT / 8)
    mixed = weights / weights.sum(-1, keepdims=True) @ wide_values
    assert_close(plan(x, keys, values), mixed.reshape(1, 576) @ wide_second.T)


@on(NATIVE + BASES[:1])
@pytest.mark.parametrize(("a_dtype", "b_dtype"), [("i1", "i1"), ("i1", "u1"), ("u1", "i1"), ("u1", "u1")])
def test_extreme_bytes_are_exact(isa, a_dtype, b_dtype, plan_for):
    plan_for(isa)
    rng = np.random.default_rng(0)
    a, b = (
        rng.choice([0, 127, 128, 255], x).astype(y) for x, y in (((45, 1157), a_dtype), ((1157, 64), b_dtype))
    )
    a, b = fenced(a), fenced(b)
    plan = tw.plan(tw.matmul, a, b)
    assert ("matrix unit" in notes(plan)) == isa.multiplies_matrices
    np.testing.assert_array_equal(plan(a, b), a.astype(np.int64) @ b)


@on(NATIVE[:2] + BASES[:1])
def test_subnormal_factors_count_as_0_unless_precision_is_exact(isa, plan_for):
    plan_for(isa)
    a, b = np.full((64, 64), 2.0**-130, BFLOAT16), np.full((64, 64), 2.0**100, BFLOAT16)
    assert (tw.plan(tw.matmul, a, b)(a, b) == (0 if isa.dots_bfloat16 else 2.0**-24)).all()
    assert (tw.plan(tw.matmul, a, b, precision="exact")(a, b) == 2.0**-24).all()


@on(NATIVE[:2] + BASES[:1])
def test_bfloat16_attention(isa, plan_for):
    plan_for(isa)

    @examples(6)
    @given(*map(st.integers, (17, 1, 1, 1), (100, 300, 80, 80)))
    def agree(m, n, k, d):
        queries, keys, values = arrays = floats((2, m, k), (2, n, k), (2, n, d), dtype=BFLOAT16)
        plan = tw.plan(tw.attention, *arrays)
        scores = np.matmul(*widened([queries, keys.mT])) / np.sqrt(k)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        assert_close(plan(*arrays), weights / weights.sum(-1, keepdims=True) @ values.astype(np.float64))

    agree()


def test_int4_elements_are_exact_in_bfloat16():
    (w,) = floats((70, 96))
    elements = np.asarray(tw.quantize(w * np.logspace(-20, 20, 70, dtype=np.float32)[:, None], "int4"))
    np.testing.assert_array_equal(elements.astype(BFLOAT16).astype(np.float32), elements)


def test_a_saved_plan_runs_without_the_instructions(tmp_path, plan_for):
    x, first, second = floats((40, 96), (128, 96), (64, 128), dtype=BFLOAT16)
    first, second = tw.constant(first), tw.quantize(second, "int4")
    plan_for(AMX)
    plan = tw.plan(tw.fuse(lambda x: x @ first.T @ second.T), x)
    assert notes(plan).count("matrix unit") == 2
    plan.save(tmp_path / "plan.safetensors")
    plan_for(runnable_isas()[-1])
    wide_x, wide_first, wide_second = widened([x, first, second])
    assert_close(tw.load(tmp_path / "plan.safetensors")(x), wide_x @ wide_first.T @ wide_second.T)


def test_threads_forks_and_a_refusal_of_the_matrix_registers():
    code = """
        import os, threading, ml_dtypes, numpy as np
        from tilewright.cpu import host
        if os.environ["REFUSES"] == "True":
            host.allow_matrix_registers = lambda: False
        import tilewright as tw

        def count():
            a = np.ones((256, 256), ml_dtypes.bfloat16)
            print(tw.matmul(a, a).astype(int).sum(), flush=True)

        count()
        (thread := threading.Thread(target=count)).start()
        thread.join()
        if os.fork() == 0:
            count()
            os._exit(0)
        os.wait()
    """
    for refuses in (False, True):
        assert run_python(code, REFUSES=refuses).split() == [str(256**3)] * 3


@pytest.mark.parametrize(
    ("isa", "rows", "dtype", "codes", "instruction"),
    [
        (AMX, 64, BFLOAT16, None, "tdpbf16ps"),
        (AMX, 64, np.float32, "int4", "tdpbf16ps"),
        (AMX, 64, np.float32, "int8", "tdpbf16ps"),
        (AMX, 64, np.int8, None, "tdpbssd"),
        (VNNI, 64, BFLOAT16, None, r"vdpbf16ps\s.*zmm"),
        (VNNI, 64, np.int8, None, r"vpdpbusd\s.*zmm"),
        (VNNI, 1, np.float32, "int8", r"vpdpbusd\s.*zmm"),
        (AVX_VNNI, 1, np.float32, "int4", r"\{vex\}\s+vpdpbusd\s.*ymm"),
        (AVX2, 1, np.float32, "int4", r"vpmaddubsw\s.*ymm"),
        (ARM_DOTS, 64, BFLOAT16, None, r"bfdot\s+v\d+\.4s"),
        (ARM_DOTS, 64, np.int8, None, r"sdot\s+v\d+\.4s"),
        (ARM_DOTS, 64, np.uint8, None, r"udot\s+v\d+\.4s"),
        (ARM_DOTS, 1, np.float32, "int4", r"sdot\s+v\d+\.4s"),
        (NEON, 1, np.float32, "int8", r"fmla\s+v\d+\.4s"),
    ],
)
def test_the_assembly_has_the_instruction(isa, rows, dtype, codes, instruction, plan_for):
    plan_for(isa)
    w = weight(np.ones((256, 256), dtype), codes)
    (kernel,) = tw.plan(tw.matmul, tw.spec((rows, 256), dtype), w.T).kernels
    assert (kernel.template == "rows") == (rows == 1)
    assert re.search(instruction, kernel.assembly())


@pytest.mark.parametrize(
    ("isa", "rows", "dtype", "w_dtype", "codes"),
    [
        (ARM_DOTS, 13, BFLOAT16, BFLOAT16, None),
        (ARM_DOTS, 13, np.int8, np.int8, None),
        (ARM_DOTS, 13, np.uint8, np.int8, None),
        (ARM_DOTS, 13, np.int8, np.uint8, None),
        (ARM_DOTS, 2, np.float32, np.float32, "int4"),
        (ARM_DOTS, 2, np.float32, np.float32, "int8"),
        (NEON, 2, np.float32, np.float32, "int4"),
        (NEON, 40, np.float32, np.float32, "int8"),
    ],
)
def test_arm_under_an_emulator(isa, rows, dtype, w_dtype, codes, plan_for, tmp_path):
    plan_for(isa)
    x, w = (50 * x for x in floats((rows, 301), (120, 301)))
    x, w = x.astype(int).astype(dtype), weight(w.astype(int).astype(w_dtype), codes)
    plan = tw.plan(tw.matmul, x, w.T, template="rows" if rows == 2 else None)
    (kernel,), (words,) = plan.kernels, plan._schedule.program.weights.values()
    assert ("dot" in kernel.assembly()) == (isa is ARM_DOTS)
    out = np.zeros((rows, 120), np.int32 if x.dtype.kind in "iu" else dtype)
    result, expected = emulate(kernel, [out, x, words], tmp_path), x.astype(np.float64) @ widened([w])[0].T
    (np.testing.assert_array_equal if x.dtype.kind in "iu" else assert_close)(result, expected)


def test_both_products_of_attention_use_the_matrix_unit(plan_for):
    plan_for(AMX)
    (kernel,) = tw.plan(tw.attention, *[tw.spec((256, 64), BFLOAT16)] * 3).kernels
    assert "tdpbf16ps" in (assembly := kernel.assembly())
    assert "vdpbf16ps" not in assembly
