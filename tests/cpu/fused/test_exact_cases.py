"""Powers, roots and logarithms are exact wherever the true value is representable. Integers are the judge."""

from fractions import Fraction

import numpy as np
import pytest
from support import SEED

import tilewright as tw

ON_CPU = [("cpu", np.float32), ("cpu", np.float64)]
EVERYWHERE = [*ON_CPU, ("ascend950", np.float32), ("ascend910b", np.float32)]


def exponents(dtype):
    limits = np.finfo(dtype)
    return np.arange(limits.minexp - limits.nmant, limits.maxexp)


def representable(cases, dtype):
    """The columns of those rows of exact numbers that `dtype` holds without rounding."""
    largest = Fraction(float(np.finfo(dtype).max))
    kept = [row for row in cases if all(abs(x) <= largest and float(dtype(float(x))) == x for x in row)]
    assert len(kept) > 10
    return np.array([[float(x) for x in row] for row in kept], dtype).T


@pytest.mark.parametrize(("target", "dtype"), EVERYWHERE)
def test_powers_of_two(target, dtype):
    n = exponents(dtype)
    whole, power = n.astype(dtype), np.ldexp(dtype(1), n)
    results = tw.fuse(lambda n, x: (np.log2(x), np.exp2(n), 2**n), target=target)(whole, power)
    np.testing.assert_array_equal(results, [whole, power, power])


@pytest.mark.parametrize(("target", "dtype"), EVERYWHERE)
def test_powers_of_ten(target, dtype):
    """Even where the power is rounded, its logarithm rounds to the whole number."""
    n = np.arange(-37, 39) if dtype is np.float32 else np.arange(-307, 309)
    powers = np.array([float(f"1e{k}") for k in n], dtype)
    np.testing.assert_array_equal(tw.fuse(np.log10, target=target)(powers), n)


@pytest.mark.parametrize(("target", "dtype"), EVERYWHERE)
def test_counting_bits_and_digits(target, dtype):
    x = np.array([2**k + d for k in range(2, 18) for d in (-1, 0)] + [9, 10, 999, 1000, 99_999, 10**5], dtype)
    bits, digits = tw.fuse(lambda x: (np.floor(np.log2(x)), np.floor(np.log10(x))), target=target)(x)
    assert bits.tolist() == [int(n).bit_length() - 1 for n in x]
    assert digits.tolist() == [len(str(int(n))) - 1 for n in x]


@pytest.mark.parametrize(("target", "dtype"), EVERYWHERE)
def test_power(target, dtype):
    generator = np.random.default_rng(SEED)
    odd = [*range(1, 60, 2), *(generator.integers(2 ** np.arange(5, 26)) * 2 + 1).tolist()]
    roots = [
        m * Fraction(2) ** int(e) for m in odd for e in (0, -m.bit_length(), *generator.integers(-40, 40, 2))
    ]
    cases = [(r**d, Fraction(n, d), r**n) for r in roots for d in (1, 2, 4, 8, 32) for n in range(-2, 35)]
    cases += [(-r, n, (-r) ** n) for r in roots for n in range(-2, 8)]
    if target == "ascend950":  # whose Sqrt takes a subnormal operand for zero
        cases = [case for case in cases if case[1].denominator == 1 or case[0] >= Fraction(2) ** -126]
    base, exponent, expected = representable(cases, dtype)
    np.testing.assert_array_equal(tw.fuse(np.power, target=target)(base, exponent), expected)


def test_power_of_numbers_and_of_integers():
    np.testing.assert_array_equal(tw.fuse(lambda x, y: x**y)(np.arange(9.0), 2.0), np.arange(9) ** 2)
    np.testing.assert_array_equal(tw.fuse(lambda x: x**1.5)(np.arange(999.0) ** 2), np.arange(999) ** 3)
    np.testing.assert_array_equal(tw.fuse(lambda n: 10.0**n)(np.arange(19)), 10 ** np.arange(19))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cube_roots(dtype):
    generator = np.random.default_rng(SEED)
    whole = [*range(-256, 257), *generator.integers(2**17, size=500).tolist()]
    roots = [m * Fraction(2) ** int(e) for m in whole for e in (0, generator.choice(exponents(dtype)) // 3)]
    cube, root = representable([(r**3, r) for r in roots], dtype)
    np.testing.assert_array_equal(tw.fuse(np.cbrt)(cube), root)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pythagorean_triples(dtype):
    generator = np.random.default_rng(SEED)
    pairs = generator.integers(2 ** (np.finfo(dtype).nmant // 2), size=(2000, 2)).tolist()
    scales = [Fraction(2) ** int(e) for e in generator.choice(exponents(dtype), len(pairs))]
    triples = [
        ((m * m - n * n) * s, 2 * m * n * s, (m * m + n * n) * s)
        for (m, n), s in zip(pairs, scales, strict=True)
    ]
    x, y, expected = representable(triples, dtype)
    np.testing.assert_array_equal(tw.fuse(np.hypot)(x, y), expected)


def test_ascend_names_the_function_that_it_lacks():
    with pytest.raises(tw.UnsupportedError, match="cbrt"):
        tw.plan(tw.fuse(np.cbrt), np.ones(8, np.float32), target="ascend950")
