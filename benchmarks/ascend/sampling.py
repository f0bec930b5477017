"""Sampled profiles against exact ones, on random plans.

python -m benchmarks.ascend.sampling [COUNT [FIRST_SEED]]
"""

import itertools
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright.cli.analysis import Analysis, busy_times_us

MOST_INSTRUCTIONS = 400_000
"""Larger plans are passed over, so that an exact profile takes a few seconds."""
NEAR_TIE = 0.1


def _extent(rng: random.Random, low: int, high: int) -> int:
    extent = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    return rng.choice([extent, max(16, extent // 16 * 16), 2 ** round(math.log2(extent))])


def _product(rng: random.Random) -> tuple[Callable, list]:
    batch = [rng.choice([1, 2, 3, 8, 16, 61, 128]) for _ in range(rng.randrange(3))]
    m, n, k = (_extent(rng, 16, 8192 >> 2 * len(batch) << len(batch)) for _ in range(3))
    shapes = [(*(x if rng.random() < 0.7 else 1 for x in batch), *matrix) for matrix in ((m, k), (k, n))]
    return tw.matmul, [tw.spec(shape, "float16") for shape in shapes]


def _copy(rng: random.Random) -> tuple[Callable, list]:
    shape = [_extent(rng, 3, 4096) for _ in range(rng.randint(2, 4))]
    strides = list(np.cumprod([4, *shape[:0:-1]])[::-1])
    if rng.random() < 0.3:
        strides[rng.randrange(len(shape))] = 0
    order = rng.sample(range(len(shape)), len(shape))
    view = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), shape, strides, writeable=False)
    return tw.contiguous, [view.transpose(order)]


_FORMULAS = [
    tw.fuse(lambda x, w: x / (1 + np.exp(-x)) * w),
    tw.fuse(lambda x, w: x * w / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)),
    tw.fuse(lambda x, w: (e := np.exp(x + w - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)),
    tw.fuse(lambda x, w: (x * w).sum(0)),
]


def _fused(rng: random.Random) -> tuple[Callable, list]:
    columns, dtype = _extent(rng, 8, 200_000), rng.choice(["float16", "float32"])
    rows = max(1, _extent(rng, 1 << 22, 1 << 29) // columns)
    return rng.choice(_FORMULAS), [tw.spec((rows, columns), dtype), tw.spec((columns,), dtype)]


_DENSE_LAYER = tw.fuse(lambda x, w, b: np.tanh(x @ w + b))
_ATTENTIONS = [tw.attention, tw.fuse(lambda q, k, v: tw.attention(q, k, v, causal=True))]


def _mixed(rng: random.Random) -> tuple[Callable, list]:
    m, n = _extent(rng, 128, 8192), _extent(rng, 128, 8192)
    if rng.random() < 0.5:
        k = _extent(rng, 64, 4096)
        operator, shapes = _DENSE_LAYER, [(m, k), (k, n), (n,)]
    else:
        heads, depth = rng.choice([1, 4, 12, 32]), rng.choice([64, 128])
        operator, shapes = rng.choice(_ATTENTIONS), [(heads, x, depth) for x in (min(m, n), n, n)]
    return operator, [tw.spec(shape, "float16") for shape in shapes]


class Comparison(NamedTuple):
    seed: int
    sampled: Analysis
    exact: Analysis

    @property
    def error(self) -> float:
        return self.sampled.profile.time_us / self.exact.profile.time_us - 1

    @property
    def names_the_same_bottleneck(self) -> bool:
        """Or one that is a near tie: then every unit is about as busy in both."""
        sampled, exact = (busy_times_us(each.profile) for each in (self.sampled, self.exact))
        units = [each.bottleneck.unit for each in (self.sampled, self.exact)]
        shifts = (abs(sampled.get(unit, 0) - busy_us) for unit, busy_us in exact.items())
        return units[0] == units[1] or max(shifts) < NEAR_TIE / 2 * self.exact.profile.time_us


def compare(seed: int) -> Comparison | None:
    """None if the plan is small enough to be recorded in full, or too large for that to be quick."""
    rng = random.Random(seed)
    draw = _mixed if seed % 8 == 7 else rng.choice([_product, _product, _copy, _fused])
    operator, arguments = draw(rng)
    if max(math.prod(x.shape) for x in arguments) > 1 << 29:
        return None
    plan = tw.plan(operator, *arguments, target=rng.choice(["ascend950", "ascend910b"]))
    sampled = Analysis.of(plan, None, (), exact=False)
    if sampled.profile.is_exact or sum(sampled.profile.instructions.values()) > MOST_INSTRUCTIONS:
        return None
    return Comparison(seed, sampled, Analysis.of(plan, None, (), exact=True))


def comparisons(first_seed: int = 0) -> Iterator[Comparison]:
    return filter(None, map(compare, itertools.count(first_seed)))


def main(count: int = 300, first_seed: int = 0) -> None:
    errors, same, tied = [], 0, 0
    for each in itertools.islice(comparisons(first_seed), count):
        errors.append(abs(each.error))
        same += each.sampled.bottleneck.unit == each.exact.bottleneck.unit
        tied += each.names_the_same_bottleneck
        if errors[-1] > 0.03 or not each.names_the_same_bottleneck:
            print(
                f"seed {each.seed}: {each.error:+.1%}, {each.sampled.call}, {each.sampled.label}", flush=True
            )
    print(f"{count} plans: median {statistics.median(errors):.2%}, worst {max(errors):.1%}.")
    print(f"The same bottleneck in {same}, and a near tie in {tied - same} more.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
