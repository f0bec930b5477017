"""Constants: folded, packed and quantised. The judge is NumPy in float64 on what they stand for."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import SMALL_CACHES, check, floats, notes, widened
from support import BFLOAT16, EXHAUSTIVE, assert_close, fenced

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import runnable_isas


def weight_bytes(plan):
    return sum(array.nbytes for array in plan._schedule.program.weights.values())


def test_a_constant_is_a_snapshot():
    x, w = floats((5, 40), (40, 70))
    frozen, expected = tw.constant(w), x.astype(np.float64) @ w
    w[...] = 0
    assert_close(tw.matmul(x, frozen), expected)
    assert_close(tw.fuse(lambda x: x @ frozen)(x), expected)
    assert_close(x @ frozen, expected)
    assert_close(tw.matmul(x, pickle.loads(pickle.dumps(frozen))), expected)
    for write in (lambda: frozen.__setitem__(0, 1), tw.fuse(lambda: frozen.__setitem__(0, 1))):
        with pytest.raises(tw.Error, match="cannot be written"):
            write()


def test_another_constant_of_the_same_layout_gives_its_own_result():
    x, *weights = floats((5, 40), (40, 70), (40, 70))
    fused = tw.fuse(lambda x, w: x @ w)
    for w in weights:
        assert_close(fused(x, tw.constant(w)), x.astype(np.float64) @ w)
        assert_close(tw.matmul(x, tw.constant(w)), x.astype(np.float64) @ w)


def test_any_operator_takes_a_constant():
    x, w = floats((5, 40), 40)
    assert_close(tw.rms_norm(x, tw.constant(w)), tw.rms_norm(x, w))
    np.testing.assert_array_equal(tw.contiguous(tw.constant(x).T), x.T)


def test_a_constant_is_freed_with_what_was_made_of_it():
    x, w = floats((5, 40), (40, 70))
    frozen = tw.constant(w)
    tw.matmul(x, frozen)
    store = weakref.ref(frozen.store)
    del frozen
    gc.collect()
    assert store() is None


def test_a_factor_is_packed_once_and_on_either_side():
    x, w = floats((30, 40), (70, 40))
    w = tw.constant(w)
    first, second = check(lambda x, w: x @ w.T, x, w), check(lambda x, w: w @ x.T, x[:7], w)
    assert "prepack: applied (b is" in notes(first)
    assert "prepack: applied (a is" in notes(second)
    assert np.shares_memory(*(x._schedule.program.arrays.popitem()[1] for x in (first, second)))
    assert "prepack: declined (disabled)" in notes(check(lambda x, w: x @ w.T, x, w, disable="prepack"))
    assert "too small" in notes(check(lambda x, w: x @ w[:8].T, x, w))


def test_what_depends_on_constants_alone_is_folded():
    def merged(x, w, up, down):
        return x @ (w + np.tanh(up) @ down)

    x, *weights = floats((30, 40), (40, 70), (40, 20), (20, 70))
    constants = list(map(tw.constant, weights))
    assert "prepack: applied" in notes(check(merged, x, *constants))
    check(merged, x, *constants, kernels=3, disable="fold_constants")
    check(merged, x, *constants[:2], weights[2], kernels=2)


def test_a_narrow_constant_is_not_folded_into_a_wide_one():
    (x,), w = floats((3, 256)), np.random.default_rng(0).integers(-128, 128, (256, 128), np.int8)
    plan = check(lambda x, w: x @ (w.astype(x.dtype) * 0.5), x, tw.constant(w))
    assert weight_bytes(plan) == w.nbytes


@pytest.mark.parametrize(
    ("dtype", "group", "levels"), [("int8", None, 128), ("int4", 32, 8), ("int4", 64, 8)]
)
def test_no_element_moves_by_more_than_half_a_step(dtype, group, levels):
    (w,) = floats((70, 512))
    w[3], w[4, :64] = 0, 1e-30
    quantised = tw.quantize(w, dtype, group=group)
    groups = w.reshape(70, -1, group or 512)
    step = np.abs(groups).max(-1, keepdims=True) / (levels - 0.5) * (1 + 1 / 16 if dtype == "int4" else 1.01)
    assert (np.abs(np.asarray(quantised).reshape(groups.shape) - groups) <= step / 2).all()
    assert (quantised.shape, quantised.dtype) == (w.shape, w.dtype)


def test_int4_errs_less_than_scaling_by_the_largest_element():
    groups = floats((70, 512))[0].reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(-1, keepdims=True), -1) / -8
    plain = np.rint(groups / scales).clip(-8, 7) * scales
    assert np.sum((np.asarray(tw.quantize(groups, "int4")) - groups) ** 2) < 0.95 * np.sum(
        (plain - groups) ** 2
    )


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8.1), ("int4", 4.5)])
def test_codes_are_never_widened_in_memory(dtype, bits):
    def tied(tokens, table):
        return table[tokens] @ table.T

    table = tw.quantize(floats((256, 256))[0], dtype)
    plan = check(tied, np.array([3, -1, 200]), table, kernels=2)
    assert len({x.ctypes.data for x in plan._schedule.program.weights.values()}) == 1
    assert table.nbytes <= table.size * bits / 8
    assert plan._schedule.program.arena_bytes < table.size // 8
    with pytest.raises(IndexError):
        plan(np.array([3, 256, 0]), table)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_look_up_reads_what_a_product_has_packed(dtype):
    def tied(tokens, table):
        return table[tokens, 3:], table[tokens] @ table.T

    table, tokens = tw.constant(floats((300, 77), dtype=dtype)[0])[2:], np.array([3, -1, 200])
    plan = tw.plan(tw.fuse(tied), tokens, table)
    assert len({x.ctypes.data for x in plan._schedule.program.weights.values()}) == 1
    rows, product = plan(tokens, table)
    np.testing.assert_array_equal(rows, np.asarray(table)[tokens, 3:])
    assert_close(product, tied(tokens, *widened([table]))[1])
    with pytest.raises(IndexError):
        plan(np.array([3, 298, 0]), table)
    # A constant that is also read whole is kept anyway.
    plan = tw.plan(tw.fuse(lambda tokens, x: (tied(tokens, table), x + table)), tokens, np.asarray(table))
    assert len({x.ctypes.data for x in plan._schedule.program.weights.values()}) == 2


@pytest.mark.parametrize(
    "function",
    [lambda x, w: x @ w, lambda x, w: x[:, :50] @ w[7:57, 3:], lambda x, w: x[:, :40] @ w[::2, ::2].T[:40]],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_any_view_of_codes_multiplies(function, axis):
    x, w = floats((3, 96), (96, 80))
    w = tw.quantize(w, "int4", axis)
    assert_close(tw.fuse(function)(x, w), function(*widened([x, w])))


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_packed_products_of_any_shape(isa, plan_for):
    rows = st.one_of(st.integers(1, 9), st.just(100))
    forms = st.sampled_from([np.float32, BFLOAT16, np.float16]), st.sampled_from([None, "int8", "int4"])

    @settings(max_examples=200 if EXHAUSTIVE else 4)
    @given(st.data(), rows, st.integers(48, 200), st.one_of(st.integers(16, 99), st.just(1100)), *forms)
    def agree(data, m, n, k, dtype, codes):
        plan_for(isa, data.draw(st.sampled_from([SMALL_CACHES, Caches()])), data.draw(st.integers(1, 5)))
        x, w, bias = floats((m, k), (n, k), n, dtype=dtype)
        w = tw.quantize(w, codes, data.draw(st.sampled_from([1, 1, 0]))) if codes else tw.constant(w)
        assert "prepack: applied" in notes(check(lambda x, w, bias: x @ w.T + bias, x, w, bias))

    agree()


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_products_of_bytes_are_exact(isa, plan_for):
    extent, dtype = st.one_of(st.integers(1, 70), st.just(600)), st.sampled_from([np.int8, np.uint8])

    @settings(max_examples=200 if EXHAUSTIVE else 4)
    @given(st.integers(1, 40), extent, extent, dtype, dtype, st.booleans(), st.booleans())
    def agree(m, n, k, a_dtype, b_dtype, is_transposed, is_constant):
        plan_for(isa)
        rng = np.random.default_rng(k)
        a, b = (rng.integers(0, 256, x).astype(y) for x, y in (((m, k), a_dtype), ((k, n), b_dtype)))
        a, b = fenced(a), fenced(b.T).T if is_transposed else fenced(b)
        factor = tw.constant(b) if is_constant else b
        result = tw.plan(tw.matmul, a, factor)(a, factor)
        assert result.dtype == np.int32
        np.testing.assert_array_equal(result, a.astype(np.int64) @ b)

    agree()


def test_ascend_takes_what_a_constant_stands_for():
    x, w = floats((16, 32), (64, 32))
    for frozen in (tw.constant(w), tw.quantize(w, "int8")):
        assert_close(tw.matmul(x, frozen.T, target="ascend950"), x @ widened([frozen])[0].T)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((np.ones((4, 32)), "int2"), ValueError, '"int8" or "int4"'),
        ((np.ones((4, 32)), "int4", 1, 24), ValueError, "multiple of 16"),
        ((np.ones((4, 32)), "int4", 2), ValueError, "axis"),
        ((np.ones((4, 32), int), "int4"), TypeError, "dtype"),
        ((np.full((4, 32), np.inf), "int8"), ValueError, "infinity"),
    ],
)
def test_what_cannot_be_quantised(arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        tw.quantize(*arguments)
    assert isinstance(raised.value, tw.Error)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_many_rows_meet_a_constant_panel_by_panel(isa, threads, plan_for):
    plan_for(isa, threads=threads)
    x, w, bias = floats((2, 131, 600), (200, 600), 200)
    plan = check(lambda x, w, bias: np.maximum(x @ w.T + bias, 0), x, tw.constant(w), bias)
    assert plan.tiling["block_n"] == 64
