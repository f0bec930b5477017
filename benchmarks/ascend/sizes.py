"""The modelled time of one plan with named dimensions, over that of a plan made for the very size.

python -m benchmarks.ascend.sizes [SIZES_OF_EACH_CASE [SEED]]
"""

import math
import random
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw

CHIPS = ("ascend950", "ascend910b")


class Case(NamedTuple):
    operator: Callable
    specs: Callable[[Any, Any], list]
    """Its arguments, from two sizes."""
    tops: tuple[int, int]

    def plan(self, m: Any, n: Any, target: str) -> tw.Plan:
        return tw.plan(self.operator, *self.specs(m, n), target=target)


def _dense(*shapes: tuple) -> list:
    return [tw.spec(shape, "float16") for shape in shapes]


def _copy(view: Callable[[Any, Any], tuple[tuple, tuple]]) -> Case:
    """`view` gives the shape and the element strides of the source."""

    def specs(m: Any, n: Any) -> list:
        shape, strides = view(m, n)
        return [tw.spec(shape, "float16", [2 * stride for stride in strides])]

    return Case(tw.contiguous, specs, (8192, 4096))


def _fused(formula: Callable, shapes: Callable[[Any, Any], list[tuple]]) -> Case:
    return Case(tw.fuse(formula), lambda m, n: _dense(*shapes(m, n)), (8192, 8192))


def _product(shapes: Callable[[Any, Any], list[tuple]], tops: tuple[int, int] = (4096, 4096)) -> Case:
    return Case(tw.matmul, lambda m, n: _dense(*shapes(m, n)), tops)


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


CASES = {
    "copies": {
        "transpose": _copy(lambda m, n: ((m, n), (1, m))),
        "slice": _copy(lambda m, n: ((m, n), (n + 3, 1))),
        "broadcast": _copy(lambda m, n: ((m, n), (0, 1))),
        "heads": _copy(lambda m, n: ((8, m, n), (n, 8 * n, 1))),
    },
    "fused kernels": {
        "layer_norm": _fused(lambda x, w, b: tw.layer_norm(x, w, b), lambda m, n: [(m, n), (n,), (n,)]),
        "softmax": _fused(_softmax, lambda m, n: [(m, n)]),
        "swiglu": _fused(lambda x, y: x / (1 + np.exp(-x)) * y, lambda m, n: [(m, n), (m, n)]),
        "column sums": _fused(lambda x: x.sum(0), lambda m, n: [(m, n)]),
    },
    "products": {
        "linear": _product(lambda m, n: [(m, 2048), (2048, n)]),
        "scores": _product(lambda m, n: [(8, m, 128), (8, 128, n)]),
        "values": _product(lambda m, n: [(8, m, n), (8, n, 128)]),
        "batches": _product(lambda m, n: [(m, n, 64), (m, 64, 64)], (1024, 128)),
    },
}


def ratios(kind: str, target: str, count: int, seed: int) -> dict[tuple[str, int, int], float]:
    """At `count` pairs of sizes for each case, spread evenly over their logarithms from 8 on."""
    rng, found = random.Random(seed), {}
    for name, case in CASES[kind].items():
        family = case.plan(tw.dim("m", max=case.tops[0]), tw.dim("n", max=case.tops[1]), target)
        for _ in range(count):
            m, n = (round(math.exp(rng.uniform(math.log(8), math.log(top)))) for top in case.tops)
            found[name, m, n] = family.profile(m=m, n=n).time_us / case.plan(m, n, target).profile().time_us
    return found


def main(count: int = 5, seed: int = 0) -> None:
    print("| Kernels | Chip | Sizes | Mean | Worst | At |\n|---|---|---:|---:|---:|---|")
    for kind in CASES:
        for target in CHIPS:
            found = ratios(kind, target, count, seed)
            mean, (name, m, n) = statistics.geometric_mean(found.values()), max(found, key=found.__getitem__)
            cells = f"{len(found)} | {mean:.2f} | {found[name, m, n]:.2f} | {name}, {m} by {n}"
            print(f"| {kind} | {target} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
