"""What a direct call costs besides its kernel: `python -m benchmarks.calls`."""

import argparse
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks import tables
from benchmarks.harness import keep_freed_memory
from tilewright.runtime.arrays import NDArray


def _microseconds(function: Callable[[NDArray], object], arrays: Sequence[NDArray]) -> float:
    """For each call, in the best of many passes over the arrays."""

    def one_pass() -> None:
        for array in arrays:
            function(array)

    return min(timeit.repeat(one_pass, number=1, repeat=40)) / len(arrays) * 1e6


def small_calls() -> Iterator[str]:
    arrays = [np.ones(shape, np.float32) for shape in ((8, 768), 768, 768)]
    tensor, weight, bias = map(torch.from_numpy, arrays)
    calls = {
        "Tilewright, arrays": partial(tw.layer_norm, *arrays),
        "Tilewright, tensors": partial(tw.layer_norm, tensor, weight, bias),
        "`F.layer_norm`": partial(F.layer_norm, tensor, (768,), weight, bias),
    }
    rounds = [[timeit.timeit(call, number=100) / 100 for call in calls.values()] for _ in range(200)]
    yield "| Repeated LayerNorm of `[8, 768]` | Time |\n|---|---:|"
    for name, seconds in zip(calls, np.min(rounds, 0), strict=True):
        yield f"| {name} | {seconds * 1e6:.1f} µs |"


def new_lengths() -> Iterator[str]:
    rows, gain = np.ones((700, 96), np.float32), np.ones(96, np.float32)
    operators: dict[str, Callable[[NDArray], object]] = {
        "layer_norm": lambda x: tw.layer_norm(x, gain, gain),
        "softmax": tw.softmax,
        "contiguous": tw.contiguous,
        "matmul": lambda x: tw.matmul(x, rows[:96]),
        "a fused function": tw.fuse(lambda x: x / (1 + np.exp(-x))),
    }
    yield "| On `[n, 96]` | n | Changing length | Repeated | Ratio |\n|---|---|---:|---:|---:|"
    for name, function in operators.items():
        for low, high in ((100, 140), (141, 700)):
            # A length that does not come several times running never gets a plan of its own.
            new = _microseconds(function, [rows[:n] for n in range(low, high + 1) if n != (low + high) // 2])
            repeated = _microseconds(function, [rows[: (low + high) // 2]] * (high - low))
            yield f"| {name} | {low} to {high} | {new:.1f} µs | {repeated:.1f} µs | {new / repeated:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the tables in docs/performance.md")
    arguments = parser.parse_args()
    keep_freed_memory()
    for case in (small_calls, new_lengths):
        tables.show(case.__name__, case(), is_published=arguments.write)


if __name__ == "__main__":
    main()
