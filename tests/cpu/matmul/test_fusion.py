"""Prologues and epilogues, against NumPy in float64 and against the unfused program."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import SMALL_CACHES, check, floats, notes, widened
from support import BFLOAT16, EXHAUSTIVE, assert_close, fenced, sample

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import runnable_isas

UNFUSED = ("prologue", "epilogue", "chain")


def codes(shape, dtype=np.int8):
    return fenced(np.random.default_rng(9).integers(-128, 128, shape).astype(dtype))


def test_bias_activation_and_residual_are_one_kernel():
    def layer(x, w, bias, residual, gain):
        return np.tanh((x @ w.T + bias) * gain) + residual

    arrays = [*floats((2, 37, 50), (70, 50), 70, (2, 37, 70)), 0.1]
    assert "epilogue: applied (multiply-tanh-add)" in str(check(layer, *arrays))
    assert "epilogue: declined (disabled)" in str(check(layer, *arrays, kernels=2, disable="epilogue"))


def test_a_gate_is_the_epilogue_of_the_later_product():
    def swiglu(x, gate, up):
        return (g := x @ gate) / (1 + np.exp(-g)) * (x @ up)

    check(swiglu, *floats((30, 40), (40, 90), (40, 90)), kernels=2)


def test_an_epilogue_splits_rows_and_columns_as_its_other_operands_need():
    def heads(x, w, by_token, by_head):
        return (x @ w).reshape(3, 40, 2, 32).transpose(0, 2, 1, 3) * by_token + by_head

    check(heads, *floats((120, 24), (24, 64), (40, 1), (2, 1, 1)))


def test_an_epilogue_may_give_any_dtype_and_count_positions():
    a, b = (np.rint(x * 2) for x in floats((40, 30), (30, 50)))
    fused = tw.fuse(lambda a, b: (a @ b) > np.arange(50) - np.arange(40)[:, None])
    assert len(tw.plan(fused, a, b).kernels) == 1
    np.testing.assert_array_equal(fused(a, b), (a @ b) > np.arange(50) - np.arange(40)[:, None])


def test_a_residual_is_updated_in_place():
    def update(x, h, w):
        x += h @ w * 0.5

    x, h, w = floats((50, 70), (50, 30), (30, 70))
    expected = x + h.astype(np.float64) @ w * 0.5
    plan = tw.plan(tw.fuse(update), x, h, w)
    plan(x, h, w)
    assert len(plan.kernels) == 1
    assert_close(x, expected)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize("transposed", [False, True])
def test_narrow_weights_are_never_widened_in_memory(rows, transposed):
    def linear(x, w, scales):
        return x @ (w.astype(x.dtype) * scales)

    (x, scales), w = floats((rows, 1500), 1100), codes((1100, 1500)).T if transposed else codes((1500, 1100))
    plan = check(linear, x, w, scales)
    assert "prologue: applied (cast-multiply)" in notes(plan)
    assert plan._schedule.program.arena_bytes == 0
    assert "prologue: declined (disabled)" in notes(
        check(linear, x, w, scales, kernels=2, disable="prologue")
    )


def test_a_plain_widening_needs_no_staging():
    plan = check(lambda x, w: x @ w.astype(x.dtype).T, *floats((1, 300)), codes((200, 300)))
    assert plan.tiling["staged"] == []


def test_both_factors_may_come_from_one_step():
    check(lambda a, b: (a * 0.5) @ (b - 1.0).T, *floats((40, 30), (40, 30)))


@pytest.mark.parametrize(
    ("function", "kernels", "note"),
    [
        (lambda a, b: ((y := a @ b), np.exp(y)), 2, ""),
        (lambda a, b: (y := a @ b) / y.sum(-1, keepdims=True), 2, "reduces"),
        (lambda a, b: np.tanh((a @ b)[:, 1:]), 2, "different axes"),
        (lambda a, b: (y := a @ b) + y.T, 2, ""),
        (lambda a, b: np.sin(a) @ b, 2, "too dear"),
        (lambda a, b: (a - a.mean(-1, keepdims=True)) @ b, 2, "reduces"),
        (lambda a, b: (a[:1] * b[:, :1]) @ b, 2, "as large as the factor"),
        (lambda a, b: np.tanh(a.reshape(100, 4, 4) @ b.reshape(100, 4, 4)), 2, "share a vector"),
    ],
)
def test_what_must_not_fuse(function, kernels, note):
    a, b = (np.abs(x) / 8 for x in floats((40, 40), (40, 40)))
    plan = tw.plan(tw.fuse(function), a, b)
    assert len(plan.kernels) == kernels
    assert note in notes(plan)
    assert_close(plan(a, b), function(*widened([a, b])))


def test_a_product_is_not_put_off_past_a_write_to_its_factor():
    def step(x, w):
        y = x @ w
        x[:] = np.tanh(y)
        x[0] = 0
        return (x @ w) * 2

    x, w = floats((40, 40), (40, 40))
    wide = widened([x, w / 8])
    assert_close(tw.fuse(step)(x, w / 8), step(*wide))
    assert_close(x, wide[0])


def test_out_may_be_a_factor():
    a, b = floats((90, 90), (90, 90))
    expected = np.maximum(a.astype(np.float64) @ b, 0)
    assert_close(tw.fuse(lambda a, b: np.maximum(a @ b, 0))(a, b, out=a), expected)


def test_a_template_of_the_unfused_step_can_still_be_forced():
    assert (
        check(lambda a, b: np.tanh(a @ b), *floats((40, 20), (20, 40)), kernels=2, template="rows").template
        == "rows"
    )


def laid_out(x, layout):
    if layout == "transposed":
        return fenced(x.mT).mT
    return fenced(np.repeat(x, 2, -1))[..., ::2] if layout == "stepped" else fenced(x)


def all_around(a, b, a_shift, b_scale, other):
    return np.maximum((a + a_shift) @ (b * b_scale), other) - 1


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_fused_agrees_with_unfused_in_any_layout(isa, plan_for):
    extent = st.one_of(st.integers(17, 70), st.sampled_from([1, 2, 130]))

    @settings(max_examples=150 if EXHAUSTIVE else 6)
    @given(
        st.data(),
        extent,
        extent,
        st.one_of(extent, st.just(600)),
        st.sampled_from([np.float32, np.float64, BFLOAT16]),
    )
    def agree(data, m, n, k, dtype):
        def operand(shape, may_repeat=True):
            stored = [1 if may_repeat and data.draw(st.booleans()) else x for x in shape]
            x = np.random.default_rng(sum(shape)).integers(-2, 3, stored).astype(dtype)
            return laid_out(x, data.draw(st.sampled_from(["dense", "transposed", "stepped"])))

        plan_for(
            isa, data.draw(st.sampled_from([SMALL_CACHES, Caches()])), data.draw(st.sampled_from([1, 5]))
        )
        arrays = [
            operand((2, m, k), False),
            operand((k, n), False),
            *map(operand, [(2, m, k), (k, n), (2, m, n)]),
        ]
        fused, unfused = (tw.plan(tw.fuse(all_around), *arrays, disable=x)(*arrays) for x in ((), UNFUSED))
        np.testing.assert_array_equal(fused, unfused)
        assert_close(fused, all_around(*widened(arrays)))

    agree()


@pytest.mark.parametrize("transposed", [False, True])
def test_one_plan_serves_a_range_of_sizes(transposed):
    def layer(x, w, other):
        return np.maximum(x @ w, other)

    m, n, k = (tw.dim(name, max=700) for name in "mnk")
    w = tw.spec((k, n), "float32", (4, 4 * k) if transposed else None)
    plan = tw.plan(tw.fuse(layer), tw.spec((m, k), "float32"), w, tw.spec((m, n), "float32"))
    sizes = np.random.default_rng(0).permuted(
        np.tile([1, 2, 5, 16, 17, 63, 64, 65, 200, 257, 513, 700], (40, 1)), axis=1
    )
    for m, n, k in sample(sizes[:, :3].tolist(), 10):
        x, w, other = floats((m, k), (n, k) if transposed else (k, n), (m, n))
        w = w.T if transposed else w
        assert_close(plan(x, w, other), layer(*widened([x, w, other])))
