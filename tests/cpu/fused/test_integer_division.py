"""Integer quotients and remainders, by a number and by an array, against NumPy."""

import re

import numpy as np
import pytest
from support import SEED

import tilewright as tw

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def divisions(x, y):
    return x // y, x % y, np.fmod(x, y)


def awkward(dtype):
    """Powers of two and their neighbours, both ends of the range, and random numbers of every length."""
    limits, generator = np.iinfo(dtype), np.random.default_rng(SEED)
    sizes = [2**n + d for n in range(limits.bits + 1) for d in (-2, -1, 0, 1)]
    sizes += [*range(130), *(int(generator.integers(2**n, dtype=np.uint64)) for n in range(64))]
    numbers = {sign * size for size in sizes for sign in (1, -1)}
    return np.array(sorted(n for n in numbers if limits.min <= n <= limits.max), dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_kind_of_divisor(dtype):
    x, fused = awkward(dtype), tw.fuse(divisions)
    with np.errstate(all="ignore"):
        expected = np.array(divisions(x, x[:, None]))
    np.testing.assert_array_equal(fused(x, x[:, None]), expected)
    np.testing.assert_array_equal(np.stack([fused(x, y) for y in x], axis=1), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_a_constant_divisor_needs_no_division_of_vectors(dtype):
    source = tw.plan(tw.fuse(lambda x: (x // 7, x % 3)), tw.spec(1000, dtype)).source()
    assert not re.search(r"(div|rem) <", source)
