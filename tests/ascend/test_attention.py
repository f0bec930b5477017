"""Attention as one launch of mixed blocks, against float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixed_support import arrays, both_chips, reference, small
from support import EXHAUSTIVE, assert_close

import tilewright as tw
from examples import ascend_flash_attention


def check(target, q, k, v, *mask, tiling=None, **options):
    plan = tw.plan(tw.attention, q, k, v, *mask, target=target, tiling=tiling, **options)
    assert [kernel.template for kernel in plan.kernels] == ["flash"]
    assert_close(plan(q, k, v, *mask), reference(q, k, v, *mask, **options))
    return plan


# heads, tokens, key heads, keys, depth, depth of the values, dtype, causal
CASES = {
    "whole tiles": (3, 32, 3, 128, 32, 32, "float16", False),
    "ragged and causal": (2, 75, 2, 150, 24, 40, "bfloat16", True),
    "more queries than keys": (1, 70, 1, 20, 16, 16, "float16", True),
    "deep": (1, 17, 1, 70, 160, 144, "float16", False),
    "float32": (2, 33, 1, 100, 72, 20, "float32", True),
    "one token of grouped heads": (12, 1, 4, 90, 32, 32, "bfloat16", True),
    "a few tokens of grouped heads": (12, 7, 2, 70, 16, 16, "float16", True),
    "one row": (3, 1, 3, 200, 16, 16, "float16", False),
}


@both_chips
@pytest.mark.parametrize("case", CASES)
def test_against_float64(case, target):
    heads, m, key_heads, n, k, d, dtype, causal = CASES[case]
    q, keys, v = arrays((heads, m, k), (key_heads, n, k), (key_heads, n, d), dtype=dtype)
    check(small(target), q, keys, v, causal=causal, tiling={"tile_m": 32, "tile_n": 64, "band_rows": 8})


@settings(max_examples=200 if EXHAUSTIVE else 3)
@given(st.data())
def test_any_shapes(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    key_heads, m, n = pick(2, 1), pick(19, 1, 2, 65, 130), pick(100, 1, 7, 64, 257)
    k, d, dtype = pick(24, 1, 64, 136), pick(40, 1, 64, 200), pick("float16", "bfloat16", "float32")
    shapes = (m, key_heads * pick(3, 1), k), (n, key_heads, k), (n, key_heads, d), (m, n)
    *factors, noise = arrays(*shapes, dtype=dtype)
    factors[2] += 4  # so that a lone result is not near 0
    args = [x.swapaxes(0, 1) for x in factors] + pick([], [noise > 0], [noise], [noise[:1]])
    target, causal = small(pick("ascend950", "ascend910b"), pick(2, 1, 5)), pick(True, False)
    assert_close(tw.attention(*args, causal=causal, target=target), reference(*args, causal=causal))


@both_chips
def test_the_planners_own_tiles(target):
    check(small(target), *arrays((1, 140, 64), (1, 300, 64), (1, 300, 64)), causal=True, scale=0.2)


def test_bands_that_do_not_divide_a_tile():
    check(small("ascend910b"), *arrays((1, 128, 16), (1, 130, 16), (1, 130, 16)), tiling={"band_rows": 24})


@both_chips
@pytest.mark.parametrize("kind", ["bool", "row of floats"])
def test_masks(kind, target):
    q, k, v, noise = arrays((2, 4, 9, 16), (2, 2, 70, 16), (2, 2, 70, 16), (2, 1, 9, 70))
    mask = noise > 0 if kind == "bool" else noise[:, :, :1]
    mask[0, 0, 0] = False if kind == "bool" else -np.inf
    check(small(target), q, k, v, mask)


@both_chips
def test_decoding_splits_the_keys_among_blocks(target):
    q, k, v = arrays((4, 2, 16), (1, 150, 16), (1, 150, 16))
    plan = check(small(target, 4), q, k, v, causal=True, tiling={"tile_n": 64, "key_splits": 4})
    assert "SyncAll<false>" in plan.source()
    long = [tw.spec(shape, "bfloat16") for shape in ((32, 1, 128), (8, 8192, 128), (8, 8192, 128))]
    assert tw.plan(tw.attention, *long, target=target).tiling["key_splits"] >= 3


@both_chips
def test_plain_numpy_with_a_constant_mask_and_turned_keys(target):
    @tw.fuse
    def attend(q, keys, v, gate):
        scores = np.where(np.tri(40, 100, 3, bool), (q @ keys).astype(np.float32) / 4, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True)).astype(v.dtype) @ v.mT * gate

    q, keys, v, gate = args = arrays((1, 40, 16), (1, 16, 100), (1, 24, 100), (24,))
    plan = tw.plan(attend, *args, target=small(target))
    assert plan.template == "flash"
    assert "causal" in str(plan)
    assert_close(plan(*args), reference(q, keys.mT, v.mT, np.tri(40, 100, 3, bool)) * gate)


@pytest.mark.parametrize(("target", "positions"), [("ascend950", [3, 2**40, 69]), ("ascend910b", [41])])
def test_a_mask_of_int64_positions_is_made_once_for_all_heads(target, positions):
    def mask(positions):
        return np.arange(70) <= positions[:, None]

    q, k, v = arrays((4, len(positions), 16), (2, 70, 16), (2, 70, 16))
    args = q, k, v, np.array(positions)
    plan = tw.plan(tw.fuse(lambda q, k, v, at: tw.attention(q, k, v, mask(at))), *args, target=small(target))
    assert plan.template == "flash"
    assert_close(plan(*args), reference(q, k, v, mask(args[3])))


@both_chips
def test_the_workspace_does_not_grow_with_the_length(target):
    plans = (
        tw.plan(tw.attention, *[tw.spec((8, n, 128), "float16")] * 3, causal=True, target=target)
        for n in (2048, 32768)
    )
    short, long = (plan.workspace_bytes for plan in plans)
    assert short == long < 2**25


@both_chips
def test_one_plan_serves_named_dimensions(target):
    m, n = tw.dim("queries", min=65, max=128), tw.dim("keys", min=129, max=256)
    specs = [tw.spec((2, tokens, 16), "float16") for tokens in (m, n, n)]
    plan = tw.plan(tw.attention, *specs, causal=True, target=small(target))
    for rows, keys in ((66, 256), (100, 131)):
        args = arrays((2, rows, 16), (2, keys, 16), (2, keys, 16))
        assert_close(plan(*args), reference(*args, causal=True))


def test_the_example_by_hand(capsys):
    ascend_flash_attention.main()
    assert "agrees with NumPy" in capsys.readouterr().out
