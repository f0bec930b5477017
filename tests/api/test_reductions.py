"""logsumexp and the bitwise reductions against NumPy."""

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw


@pytest.mark.parametrize("target", ["cpu", "ascend950", "ascend910b"])
@pytest.mark.parametrize(("axis", "keepdims"), [(-1, False), (0, True), (None, False)])
def test_logsumexp_neither_overflows_nor_makes_nan_of_a_masked_row(axis, keepdims, target):
    x = random_floats((6, 70), np.float32, 0) + np.float32(500)
    x[2] = -np.inf
    expected = np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=keepdims)
    assert_close(tw.logsumexp(x, axis, keepdims=keepdims, target=target), expected)


def test_logsumexp_of_nothing_is_minus_infinity():
    assert tw.logsumexp(np.ones((2, 0))).tolist() == [-np.inf, -np.inf]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
@pytest.mark.parametrize("shape", [(3, 5), (4, 1001), (3, 0)])
def test_bitwise_reductions(shape, dtype):
    def all_three(x):
        return [ufunc.reduce(x, axis=1) for ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)]

    x = (np.random.default_rng(0).integers(-99, 99, shape) & 0x7FFD | 16).astype(dtype)
    np.testing.assert_array_equal(tw.fuse(all_three)(x), all_three(x), strict=True)
