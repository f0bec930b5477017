"""Chains, written by hand and through `tw.attention`, against NumPy in float64."""

import numpy as np
import pytest
from arm_support import emulate
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import check, floats, notes, widened
from support import BFLOAT16, EXHAUSTIVE, assert_close, fenced, random_floats, sample

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import NEON, runnable_isas
from tilewright.ir.chain import Mask

TEMPLATES = ["queries", "keys"]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def reference(q, k, v, mask=None, causal=False, scale=None):
    q, k, v, mask = widened([q, k, v, mask])
    if q.ndim > 2:
        k, v = (x if x.ndim < 3 else np.repeat(x, max(1, q.shape[-3] // x.shape[-3]), -3) for x in (k, v))
    with np.errstate(invalid="ignore"):
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        if mask is not None:
            scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
        if causal:
            m, n = scores.shape[-2:]
            scores = np.where(np.tri(m, n, n - m, dtype=bool), scores, -np.inf)
        return np.where((scores == -np.inf).all(-1, keepdims=True), 0, softmax(scores)) @ v


def causal_mask(m, n):
    return np.arange(n) <= np.arange(m)[:, None] + (n - m)


def log_sum_exp(q, k, v, bias):
    scores = q @ k.mT
    peak = scores.max(-1, keepdims=True)
    total = peak + np.log(np.exp(scores - peak).sum(-1, keepdims=True))
    return np.exp(scores - total) @ v, total


def masked_after_exp(q, k, v, bias):
    weights = np.exp((scores := q @ k.mT) - scores.max(-1, keepdims=True)) * (bias > -1)
    return weights / weights.sum(-1, keepdims=True) @ v


def keys_first(q, k, v, bias):
    weights = np.exp((scores := k @ q.mT) - scores.max(-2, keepdims=True))
    return (v.mT @ (weights / weights.sum(-2, keepdims=True))).mT


def standardised(q, k, v, bias):
    return ((s := q @ k.mT) - s.mean(-1, keepdims=True)) / s.std(-1, keepdims=True) @ v


# With each, whether it is an online softmax.
BY_HAND = {
    "plain": (lambda q, k, v, bias: softmax(q @ k.mT * 0.2) @ v, True),
    "promoted": (lambda q, k, v, bias: (softmax(q @ k.mT / np.sqrt(24)) @ v).astype(q.dtype), True),
    "scaled queries": (lambda q, k, v, bias: softmax((q * 0.2) @ k.mT) @ v, True),
    "biased": (lambda q, k, v, bias: softmax(q @ k.mT + bias) @ v, True),
    "padded": (lambda q, k, v, bias: softmax(np.where(bias[:1] > 0, q @ k.mT, -1e9)) @ v, True),
    "causal": (
        lambda q, k, v, bias: softmax(np.where(causal_mask(*bias.shape), q @ k.mT, -np.inf)) @ v,
        True,
    ),
    "soft cap": (lambda q, k, v, bias: softmax(5 * np.tanh(q @ k.mT / 5) + bias[:, :1]) @ v, True),
    "gated": (lambda q, k, v, bias: softmax(q @ k.mT) @ v * np.tanh(q[..., :1]), True),
    "library": (lambda q, k, v, bias: tw.softmax(q @ k.mT) @ v, True),
    "log-sum-exp": (log_sum_exp, True),
    "keys first": (keys_first, True),
    "masked after exp": (masked_after_exp, False),
    "standardised": (standardised, False),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_attention_written_by_hand_is_one_kernel(name):
    function, is_online = BY_HAND[name]
    for m, n in ((70, 150), (3, 1100)):
        arrays = floats((2, 3, m, 24), (2, 3, n, 24), (2, 1, n, 20), (m, n))
        assert ("online_softmax: applied" in notes(check(function, *arrays))) == is_online


def test_dividing_after_the_second_product_keeps_no_scores():
    def divided_last(q, k, v):
        weights = np.exp((scores := q @ k.mT) - scores.max(-1, keepdims=True))
        return (weights @ v) / weights.sum(-1, keepdims=True)

    plan = check(divided_last, *floats((3, 70, 24), (3, 150, 24), (3, 150, 20)), kernels=2)
    assert "online_softmax: applied" in notes(plan)


# Which keys each query keeps, and whether bisection may look for the last of them.
POSITIONAL = {
    "causal": (lambda query, key: key <= query, Mask.THRESHOLD),
    "later keys": (lambda query, key: key >= query, Mask.THRESHOLD),
    "a window": (lambda query, key: (key <= query) & (key > query - 5), Mask.ANY),
    "a diagonal": (lambda query, key: key == query, Mask.ANY),
    "stripes": (lambda query, key: key % 100 < 3 + query % 2, Mask.ANY),
}


@pytest.mark.parametrize("name", POSITIONAL)
@pytest.mark.parametrize("template", TEMPLATES)
def test_masks_of_positions(name, template):
    keeps, mask = POSITIONAL[name]

    def attend(q, k, v, start):
        is_kept = keeps(np.arange(len(q))[:, None] + start, np.arange(len(k)))
        return softmax(np.where(is_kept, q @ k.T, -np.inf)) @ v

    plan = check(attend, *floats((290, 8), (300, 8), (300, 8)), 7, template=template)
    assert plan.kernels[0].stages[0].routine.form.skips is mask


def test_repeated_and_interleaved_heads_are_read_where_they_lie():
    def grouped(q, k, v):
        q, k, v = (x.reshape(2, 80, -1, 16).transpose(0, 2, 1, 3) for x in (q, k, v))
        result = softmax(q @ np.repeat(k, 3, 1).mT * 0.25) @ np.repeat(v, 3, 1)
        return result.transpose(0, 2, 1, 3).reshape(2, 80, 96)

    arrays = floats((2, 80, 96), (2, 80, 32), (2, 80, 32))
    plan = tw.plan(tw.fuse(grouped), *arrays)
    assert len(plan.kernels) == 1
    assert_close(plan(*arrays), grouped(*widened(arrays)))


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda q, k, v: ((p := softmax(q @ k.mT)) @ v, p)[0] + p[:, :8], ""),
        (lambda q, k, v: softmax(q @ k.mT).T @ v, "does not sum along"),
        (lambda q, k, v: np.tanh(q @ k.mT) @ v, "costs little"),
        (lambda q, k, v: softmax((q @ k.mT).reshape(40, 2, 20)).reshape(40, 40) @ v, "chain: declined"),
    ],
)
def test_what_is_no_chain(function, note):
    arrays = floats((40, 8), (40, 8), (40, 8))
    plan = tw.plan(tw.fuse(function), *arrays)
    assert "chain: applied" not in notes(plan)
    assert note in notes(plan)
    assert_close(plan(*arrays), function(*widened(arrays)))


def test_a_chain_needs_no_reduction():
    arrays = floats((300, 16), (16, 1300), (1300, 16))
    plan = tw.plan(tw.fuse(lambda x, up, down: np.maximum(x @ up, 0) @ down), *arrays)
    assert len(plan.kernels) == 1
    assert_close(plan(*arrays), np.maximum(arrays[0].astype(np.float64) @ arrays[1], 0) @ arrays[2])


@pytest.mark.parametrize("name", ["chain", "online_softmax", "skip_masked"])
def test_each_part_can_be_disabled(name):
    q, k, v = floats((2, 100, 16), (2, 200, 16), (2, 200, 16))
    assert f"{name}: applied" in str(tw.plan(tw.attention, q, k, v, causal=True))
    plan = tw.plan(tw.attention, q, k, v, causal=True, disable=name)
    assert f"{name}: declined (disabled)" in str(plan)
    assert_close(plan(q, k, v), reference(q, k, v, causal=True))


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("masked_by", ["causal", "bool", "float"])
def test_masked_blocks_are_not_read(template, masked_by):
    """Only a kernel that skips them gets no NaN from their values."""
    q, k, v = floats((400, 16), (400, 16), (400, 16))
    keeps = causal_mask(400, 400)
    masks = {"causal": [], "bool": [keeps], "float": [np.where(keeps, 0, -np.inf).astype(np.float32)]}[
        masked_by
    ]
    expected = reference(q, k, v, keeps)
    v[256:] = np.nan
    result = tw.plan(tw.attention, q, k, v, *masks, causal=not masks, template=template)(q, k, v, *masks)
    assert_close(result[:256], expected[:256])
    assert np.isnan(result[256:]).all()


def test_a_mask_that_depends_on_the_scores_skips_nothing():
    def positive_only(q, k, v):
        return softmax(np.where((scores := q @ k.mT) > 0, scores, -np.inf)) @ v

    arrays = floats((30, 8), (300, 8), (300, 8))
    plan = tw.plan(tw.fuse(positive_only), *arrays)
    assert "skip_masked: declined" in notes(plan)
    assert_close(plan(*arrays), positive_only(*widened(arrays)))


@pytest.mark.parametrize("template", TEMPLATES)
def test_masked_rows_and_infinities_are_as_unfused(template):
    q, k, v, bias = floats((2, 20, 16), (2, 1200, 16), (2, 1200, 16), (20, 1200))
    bias[0], bias[1, :1100], bias[2, 700], bias[3, 5], bias[4] = -np.inf, -np.inf, np.inf, np.nan, -1e30
    q[1, 7, 0], v[1, 9, 3] = np.nan, np.inf
    by_hand = tw.fuse(BY_HAND["biased"][0])
    for function in (tw.attention, by_hand):
        fused = tw.plan(function, q, k, v, bias, template=template, disable="skip_masked")(q, k, v, bias)
        assert_close(fused, tw.plan(function, q, k, v, bias, disable="chain")(q, k, v, bias))
    assert (tw.attention(q, k, v, bias)[0, 0] == 0).all()
    assert np.isnan(by_hand(q, k, v, bias)[0, 0]).all()


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_any_shape_mask_and_layout(isa, plan_for):
    tokens, depth = st.one_of(st.integers(2, 70), st.sampled_from([1, 129, 1030])), st.integers(1, 70)
    dtypes = st.sampled_from([np.float32, np.float32, BFLOAT16, np.float16, np.float64])

    @settings(max_examples=150 if EXHAUSTIVE else 6)
    @given(st.data(), st.integers(1, 70), tokens, depth, depth, dtypes, st.booleans())
    def agree(data, m, n, k, d, dtype, causal):
        plan_for(isa)
        heads = data.draw(st.sampled_from([1, 2, 4]))
        arrays = floats((2, 4, m, k), (2, heads, n, k), (1, heads, n, d), dtype=dtype)
        if shape := data.draw(st.sampled_from([(), (m, n), (2, 1, 1, n), (4, m, 1)])):
            mask = random_floats(shape, dtype, 5)
            arrays.append(fenced(mask > 0 if data.draw(st.booleans()) else mask))
        arrays = [fenced(x.mT).mT if data.draw(st.integers(0, 3)) == 3 else x for x in arrays]
        for template in TEMPLATES if n > 1 else [None]:
            plan = tw.plan(tw.attention, *arrays, causal=causal, template=template)
            result = plan(*arrays)
            assert result.dtype == dtype
            assert_close(result, reference(*arrays, causal=causal))

    agree()


@pytest.mark.parametrize(("m", "n"), [(1, 5000), (200, 700)])
def test_the_thread_count_changes_no_bit(m, n, set_threads):
    arrays, results = floats((4, m, 32), (2, n, 32), (2, n, 32)), set()
    for threads in (1, 2, 7):
        set_threads(threads)
        results.add(tw.plan(tw.attention, *arrays, causal=True)(*arrays).tobytes())
    assert len(results) == 1


def test_one_query_has_work_for_many_threads_and_reads_shared_keys_once(plan_for):
    plan_for(threads=32)
    keys = tw.spec((8, 4096, 128), "float32")
    tiling = tw.plan(tw.attention, tw.spec((32, 1, 128), "float32"), keys, keys, causal=True).tiling
    assert (tiling["batch"], tiling["m"]) == ([8], 4)
    assert tiling["items"] >= 32


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("m", "n"), [(8192, 8192), (10**6, 10**6), (1, 10**7), (64, 10**6)])
def test_the_workspace_is_small_at_any_length(m, n, dtype, plan_for):
    plan_for(threads=16)
    q, k = tw.spec((32, m, 128), dtype), tw.spec((8, n, 128), dtype)
    assert tw.plan(tw.attention, q, k, k, causal=True).workspace_bytes < 16 << 20


def test_queries_and_keys_may_both_bind_late():
    m, n = tw.dim("queries", max=300), tw.dim("keys", max=1500)
    keys = tw.spec((2, n, 16), "float32")
    plan = tw.plan(tw.attention, tw.spec((4, m, 16), "float32"), keys, keys, causal=True)
    sizes = [(m, n) for m in (1, 2, 9, 17, 64, 65, 300) for n in (1, 2, 63, 129, 1025, 1500)]
    for m, n in sample(sizes, 12):
        arrays = floats((4, m, 16), (2, n, 16), (2, n, 16))
        assert_close(plan(*arrays), reference(*arrays, causal=True))


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (7, 8), (7, 3)),
        ((3, 1, 4, 5, 8), (2, 2, 7, 8), (7, 3)),
        ((1, 5, 8), (3, 7, 8), (3, 7, 3)),
        ((5, 8), (3, 7, 8), (3, 7, 3)),
        ((2, 0, 8), (2, 7, 8), (2, 7, 3)),
    ],
)
def test_shapes_broadcast(shapes):
    arrays = floats(*shapes)
    assert_close(tw.attention(*arrays, scale=0.3), reference(*arrays, scale=0.3))


def test_no_keys_give_zeros():
    assert tw.attention(*floats((2, 5, 8), (2, 0, 8), (2, 0, 3))).tolist() == np.zeros((2, 5, 3)).tolist()


def test_it_runs_inside_a_fused_function_and_on_ascend():
    arrays = floats((2, 16, 16), (1, 32, 16), (1, 32, 16))
    expected = reference(*arrays, causal=True)
    assert_close(tw.fuse(lambda q, k, v: tw.attention(q, k, v, causal=True) * 2)(*arrays), expected * 2)
    assert_close(tw.attention(*arrays, causal=True, target="ascend950"), expected)


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        (((8,), (7, 8), (7, 8)), {}, ValueError, "must end in"),
        (((5, 8), (7, 9), (7, 8)), {}, ValueError, "one depth"),
        (((5, 8), (7, 8), (6, 8)), {}, ValueError, "as many tokens"),
        (((4, 5, 8), (3, 7, 8), (3, 7, 8)), {}, ValueError, "divide"),
        (((5, 8), (7, 8), (7, 8)), {"mask": np.ones((7, 5), bool)}, ValueError, "mask of shape"),
        (((5, 8), (7, 8), (7, 8)), {"mask": np.ones((5, 7), int)}, TypeError, "mask has dtype"),
        (((5, 8), (7, 8), (7, 8)), {"scale": "2"}, TypeError, "scale"),
    ],
)
def test_bad_arguments_are_refused(shapes, options, error, message):
    with pytest.raises(error, match=message) as raised:
        tw.attention(*floats(*shapes), **options)
    assert isinstance(raised.value, tw.Error)


@pytest.mark.parametrize(("l2_bytes", "held"), [(32 << 10, 1), (1 << 20, 3)])
def test_staged_keys_and_values_serve_later_rows(l2_bytes, held, plan_for):
    """Each head has scales of its own, and later rows use more of a block than earlier ones."""

    def attend(q, k, v, scales):
        return softmax(np.where(causal_mask(300, 300), q @ (k * scales).mT, -np.inf)) @ (v * scales)

    plan_for(caches=Caches(2 << 10, l2_bytes, 1 << 20), threads=1)
    plan = check(attend, *floats((3, 300, 16), (3, 300, 16), (3, 300, 16), (3, 1, 16)))
    assert plan.tiling["held_blocks"] == held


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_rounded_weights_take_one_sweep_only_if_the_result_is_as_narrow(dtype):
    """As under PyTorch, the result is rounded after a change of layout, and so by an epilogue."""

    def by_token(q, k, v):
        weights = softmax(q @ k.mT).astype(BFLOAT16).astype(np.float32)
        return (weights @ v).swapaxes(0, 1).reshape(40, -1).astype(dtype)

    seen = notes(tw.plan(tw.fuse(by_token), *[tw.spec((2, 40, 16), "float32")] * 3))
    assert "chain: applied" in seen
    assert ("online_softmax: applied" in seen) == (dtype == "bfloat16")


@pytest.mark.parametrize("l2_bytes", [1 << 15, 1 << 20])
@pytest.mark.parametrize("strides", [(100_000, 0, 300, 1), (0, 0, 2, 1)], ids=["dense", "sliding"])
def test_a_staged_mask_serves_later_heads(strides, l2_bytes, plan_for):
    """In the sliding mask, blocks of different sizes start at one address."""
    plan_for(caches=Caches(32 << 10, l2_bytes, 32 << 20), threads=1)
    q, k, v = floats((2, 3, 70, 16), (2, 3, 150, 16), (2, 3, 150, 16))
    mask = np.lib.stride_tricks.as_strided(
        random_floats((200_000,), np.float32, 1) > 0, (2, 1, 70, 150), strides
    )
    assert_close(
        tw.plan(tw.attention, q, k, v, mask, template="queries")(q, k, v, mask), reference(q, k, v, mask)
    )


@pytest.mark.parametrize(("template", "n"), [("queries", 150), ("keys", 1100)])
def test_a_chain_with_maps_runs_on_arm_under_an_emulator(template, n, plan_for, tmp_path):
    def attend(q, k, v, bias, scales, gate):
        return softmax(q @ (k * scales).mT + bias) @ v * np.tanh(gate)

    plan_for(NEON)
    arrays = floats((2, 21, 10), (2, n, 10), (2, n, 7), (21, n), (n, 1), (2, 21, 7))
    arrays[3][:, n // 2 :] = -np.inf
    plan = tw.plan(tw.fuse(attend), *arrays, template=template)
    (kernel,), (step,) = plan.kernels, plan._schedule.program.steps
    result = emulate(kernel, [np.zeros_like(arrays[-1]), *(arrays[x] for x in step.buffers[1:])], tmp_path)
    assert_close(result, attend(*widened(arrays)))
