"""What a direct call costs besides its kernel: `python -m benchmarks.calls`."""

import timeit
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks.harness import keep_freed_memory
from tilewright.runtime.arrays import NDArray


def _microseconds(function: Callable[[NDArray], object], arrays: Sequence[NDArray]) -> float:
    """For each call, in the best of many passes over the arrays."""

    def one_pass() -> None:
        for array in arrays:
            function(array)

    return min(timeit.repeat(one_pass, number=1, repeat=40)) / len(arrays) * 1e6


def main() -> None:
    keep_freed_memory()
    x, weight = np.ones((8, 768), np.float32), np.ones(768, np.float32)
    tensor, tensor_weight = torch.from_numpy(x), torch.from_numpy(weight)
    print("| Repeated LayerNorm of [8, 768] | us |\n|---|---:|")
    small: dict[str, Callable[[NDArray], object]] = {
        "Tilewright, arrays": lambda x: tw.layer_norm(x, weight, weight),
        "Tilewright, tensors": lambda _: tw.layer_norm(tensor, tensor_weight, tensor_weight),
        "`F.layer_norm`": lambda _: F.layer_norm(tensor, (768,), tensor_weight, tensor_weight),
    }
    for name, function in small.items():
        print(f"| {name} | {_microseconds(function, [x] * 500):.1f} |")

    rows, gain = np.ones((700, 96), np.float32), np.ones(96, np.float32)
    operators: dict[str, Callable[[NDArray], object]] = {
        "layer_norm": lambda x: tw.layer_norm(x, gain, gain),
        "softmax": tw.softmax,
        "contiguous": tw.contiguous,
        "matmul": lambda x: tw.matmul(x, rows[:96]),
        "a fused function": tw.fuse(lambda x: x / (1 + np.exp(-x))),
    }
    print("\n| [n, 96] | n | New length, us | Repeated, us | Ratio |\n|---|---|---:|---:|---:|")
    for name, function in operators.items():
        for low, high in ((100, 140), (141, 700)):
            # A length that does not come several times running never gets a plan of its own.
            new = _microseconds(function, [rows[:n] for n in range(low, high + 1) if n != (low + high) // 2])
            repeated = _microseconds(function, [rows[: (low + high) // 2]] * (high - low))
            print(f"| {name} | {low} to {high} | {new:.1f} | {repeated:.1f} | {new / repeated:.2f} |")


if __name__ == "__main__":
    main()
