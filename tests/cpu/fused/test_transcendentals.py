"""The error bounds that docs/fusion.md states, against the C library in extended precision."""

import math

import mpmath
import numpy as np
import pytest

import tilewright as tw

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    -2.0,
    0.5,
    -0.5,
    3.0,
    -3.0,
    1e-40,
    -1e-40,
    1e30,
    -1e30,
    np.inf,
    -np.inf,
    np.nan,
]

# The function, its exact twin, the interval to sample densely, and the bound in units of the last place.
FUNCTIONS = {
    "exp": (np.exp, mpmath.exp, (-87, 88), 1.5),
    "exp2": (np.exp2, lambda x: mpmath.power(2, x), (-126, 127), 1.5),
    "log2": (np.log2, lambda x: mpmath.log(x, 2), (0, 4), 2),
    "log10": (np.log10, mpmath.log10, (0, 4), 3),
    "cbrt": (np.cbrt, lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)), (-9, 9), 1),
    "expm1": (np.expm1, mpmath.expm1, (-20, 20), 3),
    "log": (np.log, mpmath.log, (0, 4), 2),
    "log1p": (np.log1p, mpmath.log1p, (-1, 2), 2),
    "tanh": (np.tanh, mpmath.tanh, (-10, 10), 4),
    "erf": (tw.erf, mpmath.erf, (-6, 6), 8),
    "sin": (np.sin, mpmath.sin, (-100, 100), 2),
    "cos": (np.cos, mpmath.cos, (-100, 100), 2),
    "sigmoid": (tw.sigmoid, lambda x: 1 / (1 + mpmath.exp(-x)), (-80, 80), 3),
    "rsqrt": (tw.rsqrt, lambda x: 1 / mpmath.sqrt(x), (0, 4), 2),
}
IN_FLOAT64 = {
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def reference(name, x):
    with np.errstate(all="ignore"):
        return (IN_FLOAT64.get(name) or getattr(np, name))(x.astype(np.float64))


def samples(interval, dtype, count):
    generator = np.random.default_rng(0)
    anywhere = np.frombuffer(generator.bytes(count * np.dtype(dtype).itemsize), dtype)
    dense = generator.uniform(*interval, count) * np.where(np.arange(count) % 2, 1, 0.1)
    return np.concatenate([dense.astype(dtype), anywhere[np.isfinite(anywhere)], np.array(SPECIAL, dtype)])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float32_error_bound(name):
    function, _, interval, bound_ulps = FUNCTIONS[name]
    x = samples(interval, np.float32, 200_000)
    x = x[x > -87] if name == "sigmoid" else x  # below that, its subnormal results are 0
    result, expected = tw.fuse(function)(x), reference(name, x)
    with np.errstate(over="ignore"):
        rounded = expected.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(result[x == 0]), np.signbit(rounded[x == 0]))
    assert (
        np.max(np.abs(result[finite] - expected[finite]) / np.spacing(np.abs(rounded[finite]))) <= bound_ulps
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_error_bound(name):
    function, exact, interval, bound_ulps = FUNCTIONS[name]
    x = samples(interval, np.float64, 600)
    result, expected = tw.fuse(function)(x), reference(name, x)
    ordinary = np.isfinite(expected) & np.isfinite(x) & (expected != 0) & (np.abs(expected) != 1)
    np.testing.assert_allclose(result[~ordinary], expected[~ordinary], rtol=3e-16)
    with mpmath.workprec(100):
        errors = [
            float(abs(exact(mpmath.mpf(a)) - y)) for a, y in zip(x[ordinary], result[ordinary], strict=True)
        ]
    assert np.max(errors / np.spacing(np.abs(expected[ordinary]))) <= bound_ulps


def test_erf_and_tanh_saturate_at_exactly_one():
    x = np.linspace(4.2, 50, 100_000, dtype=np.float32)
    assert (tw.erf(x) == 1).all()
    assert (tw.fuse(np.tanh)(-x[x > 10]) == -1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "bound_ulps"), [("pow", 1), ("hypot", 1), ("atan2", 3)])
def test_functions_of_two_arguments(name, bound_ulps, dtype):
    generator = np.random.default_rng(0)
    near_one = 1 + generator.uniform(-0.3, 0.4, 100)
    x = np.array([*SPECIAL, *np.exp(generator.uniform(-20, 20, 200)), *near_one], dtype)[:, None]
    y = np.array([*SPECIAL, *generator.uniform(-30, 30, 200), *generator.uniform(-2000, 2000, 50)], dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble), y.astype(np.longdouble))
        rounded = expected.astype(dtype)
    result, finite = tw.fuse(getattr(np, name))(x, y), np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(result[finite]), np.signbit(rounded[finite]))
    assert (
        np.max(np.abs(result[finite] - expected[finite]) / np.spacing(np.abs(rounded[finite]))) <= bound_ulps
    )
