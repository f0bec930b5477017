"""Random programs of views, joins, arithmetic and reductions, fused and judged by NumPy in float64."""

import random

import numpy as np
import pytest
from support import fenced, sample

import tilewright as tw

EXTENTS = (1, 2, 3, 4, 6, 8, 17, 36)
# Smooth and bounded, so that rounding errors stay small however they are composed.
UNARY = (
    np.negative,
    np.abs,
    np.tanh,
    lambda x: x * 0.5 + 1,
    lambda x: np.exp(-x * x),
    lambda x: x / (1 + x * x),
)
BINARY = (np.add, np.subtract, np.maximum, lambda x, y: x * np.tanh(y), lambda x, y: np.where(x > y, x, y))
REDUCTIONS = (np.mean, np.max, np.min, np.var, lambda x, axis, **k: np.sum(x, axis, **k) / x.size)


def random_shape_of_size(rng, size):
    shape = []
    for _ in range(rng.randint(0, 3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return [*shape, size]


def random_slice(rng, extent):
    start = rng.randrange(extent)
    return rng.choice(
        [
            slice(None),
            slice(None),
            slice(None, None, -1),
            slice(start, None),
            slice(start % 2, None, 2),
            start,
        ]
    )


def random_step(rng, values):
    """Choices depend on `rng` and on shapes alone, so NumPy and the tracer build the same program."""
    x = values[-1] if rng.random() < 0.6 else rng.choice(values)
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.5)
    kind = rng.choice(
        ["unary", "binary", "binary", "reduce", "normalise", "view", "view", "join", "product", "set"]
    )
    if kind == "binary":
        fitting = [
            y
            for y in values
            if all(m == n or n == 1 for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))
        ]
        return rng.choice(BINARY)(x, rng.choice([y for y in fitting if y.ndim <= x.ndim]))
    if kind == "reduce":
        return rng.choice(REDUCTIONS)(x, axes, keepdims=rng.random() < 0.5)
    if kind == "normalise":
        return x - rng.choice(REDUCTIONS)(x, axes, keepdims=True)
    if kind == "unary" or x.ndim == 0 or x.size > 5000:
        return rng.choice(UNARY)(x)
    axis = rng.randrange(x.ndim)
    if kind == "join":
        others = [y for y in values if y.shape == x.shape]
        if rng.random() < 0.5:
            return np.stack([x, rng.choice(others)], axis)
        return np.concatenate(
            [x[(slice(None),) * axis + (slice(rng.randint(0, 2), None),)], -rng.choice(others)], axis
        )
    if kind == "product" and x.ndim >= 2 and x.shape[-2] <= 40:
        return x @ np.swapaxes(np.tanh(x), -1, -2) / x.shape[-1]
    if kind == "set":
        y, key = x.copy(), (slice(None),) * axis + (slice(rng.randrange(x.shape[axis]), None),)
        y[key] = np.tanh(x[key])
        return y
    return rng.choice(
        [
            lambda: x.reshape(random_shape_of_size(rng, x.size)),
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x[tuple(random_slice(rng, extent) if extent > 1 else slice(None) for extent in x.shape)],
            lambda: np.broadcast_to(np.expand_dims(x, axis), (*x.shape[:axis], 3, *x.shape[axis:])),
        ]
    )()


def random_program(seed):
    def program(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(rng.randint(1, 12)):
            values.append(random_step(rng, values))
        return (values[-1], *rng.choices(values, k=rng.randint(0, 2)))

    return program


def random_inputs(seed, dtype):
    rng, generator = random.Random(seed), np.random.default_rng(seed)
    shape = rng.choices(EXTENTS, k=rng.randint(1, 3))
    inputs = []
    for own in ([rng.choice([1, extent]) for extent in shape], shape, shape):
        order = rng.sample(range(len(own)), len(own)) if rng.random() < 0.3 else range(len(own))
        stored = fenced(
            generator.standard_normal([own[i] for i in order]).astype(dtype), rng.choice(["start", "end"])
        )
        inputs.append(stored.transpose(np.argsort(order))[:: rng.choice([1, 1, -1])])
    return inputs


def check(seed):
    dtype, tolerance = (np.float64, 1e-11) if seed % 4 == 0 else (np.float32, 1e-4)
    program, inputs = random_program(seed), random_inputs(seed, dtype)
    disable = [
        name for bit, name in enumerate(["input_cache", "broadcast_cse", "vf_fusion"]) if seed % 11 >> bit & 1
    ]
    results = tw.fuse(program, disable=disable)(*inputs)
    for result, expected in zip(results, program(*(x.astype(np.float64) for x in inputs)), strict=True):
        assert (result.dtype, result.shape) == (dtype, expected.shape)
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("seed", sample(range(2000), 50))
def test_random_graphs_agree_with_numpy(seed):
    check(seed)
