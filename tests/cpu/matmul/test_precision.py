"""`precision="bfloat16"`: the factors of products are rounded, and nothing else."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from product_support import floats
from support import BFLOAT16, assert_close

import tilewright as tw

VIEWS = {
    "itself": lambda x: x,
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: x[::-1],
    "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
    "computed": lambda x: np.maximum(x, 0).reshape(1, *x.shape),
}


def rounded(x):
    return x.astype(BFLOAT16).astype(np.float64)


@settings(max_examples=20, deadline=None)
@given(
    st.tuples(*[st.integers(1, 70)] * 3), st.sampled_from([*VIEWS]), st.sampled_from([*VIEWS]), st.booleans()
)
def test_a_result_is_that_of_rounded_factors(sizes, left, right, is_constant):
    m, n, k = sizes
    a, b, bias = floats((m, k), (k, n), n)
    layer = tw.fuse(lambda a, b: VIEWS[left](a) @ VIEWS[right](b) + bias, precision="bfloat16")
    result = layer(a, tw.constant(b) if is_constant else b)
    assert result.dtype == np.float32
    assert_close(result, rounded(VIEWS[left](a)) @ rounded(VIEWS[right](b)) + bias)


@pytest.mark.parametrize("dtype", ["float64", "float16", "int8"])
def test_other_products_are_left_alone(dtype):
    a, b = ((9 * x).astype(dtype) for x in floats((20, 30), (30, 40)))
    narrow, plain = (tw.fuse(lambda a, b: a @ b, precision=x)(a, b) for x in ("bfloat16", None))
    np.testing.assert_array_equal(narrow, plain, strict=True)


def test_rounding_takes_no_kernel_of_its_own_and_is_saved(tmp_path):
    x, first, second = floats((50, 64), (64, 96), (96, 64))
    up, down = tw.constant(first), tw.constant(second)
    block = tw.fuse(lambda x: np.tanh(tw.layer_norm(x) @ up / 8) @ down + x)
    plan = tw.plan(block, x, precision="bfloat16")
    assert len(plan.kernels) == len(tw.plan(block, x).kernels)
    assert str(plan).count("@ packed bfloat16") == 2
    plan.save(tmp_path / "block.safetensors")
    np.testing.assert_array_equal(tw.load(tmp_path / "block.safetensors")(x), plan(x))


def test_attention_keeps_to_one_sweep():
    q, k, v = floats((2, 40, 32), (2, 1500, 32), (2, 1500, 32))
    plan = tw.plan(tw.attention, q, k, v, precision="bfloat16")
    assert [kernel.tiling["sweeps"] for kernel in plan.kernels] == [1]
    weights = np.exp(rounded(q) @ rounded(k).mT / 32**0.5)
    assert_close(plan(q, k, v).astype(BFLOAT16), weights / weights.sum(-1, keepdims=True) @ rounded(v))


def test_a_chip_refuses_it():
    with pytest.raises(ValueError, match='needs target="cpu"'):
        tw.fuse(lambda a: a @ a, target="ascend950", precision="bfloat16")(*floats((16, 16)))
