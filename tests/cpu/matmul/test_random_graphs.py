"""Random graphs around products: fused, unfused, and NumPy in float64."""

import math
import random

import numpy as np
import pytest
from product_support import SMALL_CACHES, notes, widened
from support import EXHAUSTIVE, SEED, assert_close, fenced, random_floats

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import runnable_isas
from tilewright.ir.backend import FUSIONS


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def causal(x):
    rows, columns = x.shape[-2:]
    return np.where(np.arange(columns) <= np.arange(rows)[:, None] + 2, x, -np.inf)


def with_heads_moved(x):
    """Through another order of the same elements."""
    heads = next(n for n in (4, 3, 2, 1) if x.shape[-1] % n == 0)
    return np.tanh(x.reshape(*x.shape[:-1], heads, -1).swapaxes(-2, -3)).swapaxes(-2, -3).reshape(x.shape)


# Each takes a matrix and an array that broadcasts to it, and keeps the shape and roughly the size.
ELEMENTWISE = [
    lambda x, y: x + y,
    lambda x, y: x * y,
    lambda x, y: x * 0.75,
    lambda x, y: np.maximum(x, y),
    lambda x, y: np.where(y > 0, x, -x),
    lambda x, y: x / (1 + np.exp(-x)),
    lambda x, y: x + x[..., ::-1],
    lambda x, y: with_heads_moved(x),
]
REDUCING = [
    lambda x, y: softmax(x),
    lambda x, y: softmax(x + y),
    lambda x, y: softmax(causal(x)),
    lambda x, y: softmax(np.where((y > -0.5) | (np.arange(x.shape[-1]) == 1), x, -np.inf)),
    lambda x, y: softmax(x, -2),
    lambda x, y: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1),
    lambda x, y: x - x.max(-1, keepdims=True),
]


def random_graph(rng):
    """A function, and its arrays."""
    batch, arrays, steps = rng.choice([(), (3,), (2, 3)]), [], []
    dtype = rng.choice([np.float32] * 3 + [np.float64])

    def array(shape, scale=1.0):
        x = random_floats(shape, dtype, rng.getrandbits(32)) * scale
        x = fenced(x.mT).mT if x.ndim > 1 and rng.random() < 0.3 else fenced(x)
        arrays.append(tw.constant(x) if arrays and rng.random() < 0.15 else x)
        return len(arrays) - 1

    def shared(shape):
        return tuple(rng.choice([1, n]) for n in shape)

    def add_steps(shape, choices, count):
        steps.extend((rng.choice(choices), array(shared(shape))) for _ in range(count))

    rows, depth = rng.choice([1, 5, 33, 70]), rng.choice([8, 24, 65])
    array((*batch, rows, depth))
    add_steps((*batch, rows, depth), ELEMENTWISE, rng.randint(0, 1))
    for _ in range(rng.randint(1, 3)):
        columns = rng.choice([17, 48, 150])
        product = rng.choice([np.matmul, lambda x, w: x @ (w * 0.5), lambda x, w: (w.mT @ x.mT).mT])
        steps.append((product, array((*shared(batch), depth, columns), 1 / math.sqrt(depth))))
        add_steps((*batch, rows, columns), ELEMENTWISE, rng.randint(0, 2))
        add_steps((*batch, rows, columns), REDUCING, rng.random() < 0.6)
        depth = columns
    also_returned = [rng.randrange(len(steps))] * (rng.random() < 0.25)

    def function(*arrays):
        values = [arrays[0]]
        for step, operand in steps:
            values.append(step(values[-1], arrays[operand]))
        return values[-1], *(values[1 + index] for index in also_returned)

    return function, arrays


def compare(rng):
    function, arrays = random_graph(rng)
    fused, unfused = (tw.fuse(function, disable=names)(*arrays) for names in ((), FUSIONS))
    for one, other, expected in zip(fused, unfused, function(*widened(arrays)), strict=True):
        assert_close(one, other)
        assert_close(one, expected)


@pytest.mark.parametrize("case", range(100 if EXHAUSTIVE else 3))
@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
def test_fused_agrees_with_unfused(isa, case, plan_for):
    rng = random.Random(f"{SEED} {isa.name} {case}")
    plan_for(isa, rng.choice([SMALL_CACHES, Caches()]), rng.choice([1, 5]))
    compare(rng)


def test_the_graphs_meet_every_fusion():
    """Planning is quick, and verifies the program after each pass."""
    graphs = (random_graph(random.Random(seed)) for seed in range(60))
    seen = "\n".join(notes(tw.plan(tw.fuse(function), *arrays)) for function, arrays in graphs)
    for name in ("chain", "epilogue", "prologue", "online_softmax", "skip_masked", "prepack"):
        assert f"{name}: applied" in seen
        assert f"{name}: declined" in seen
