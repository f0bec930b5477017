"""Matrix products: many small ones with broadcast batches, the same in 16 bits, and large ones."""

import operator
from functools import partial

import numpy as np
import torch

import tilewright as tw
from benchmarks import limits, peers
from benchmarks.harness import OURS, Limit, Row, Run, Workload
from tilewright.ir.layout import Shape
from tilewright.runtime.arrays import NDArray

_BATCHED_SHAPES = (
    ((1, 64, 32, 64), (8, 64, 64, 32)),
    ((1, 64, 16, 16), (8, 64, 16, 16)),
    ((8, 64, 64, 64), (8, 1, 64, 64)),
    ((1, 8, 8), (4096, 8, 8)),
    ((10000, 3, 3), (10000, 3, 3)),
    ((4, 8, 4, 1, 128), (4, 8, 1, 128, 2048)),
    ((256, 1, 32, 16), (1, 32, 16, 32)),
    ((2, 12, 250, 64), (2, 12, 64, 250)),
)


def _ours(a: NDArray, b: NDArray, shape: Shape) -> Run:
    return partial(tw.matmul, a, b, out=peers.empty(shape, a.dtype))


def _workload(a_shape: Shape, b_shape: Shape, dtype: str, transposed: bool) -> Workload:
    a, stored = peers.random(a_shape, dtype), peers.random(b_shape, dtype, seed=1)
    b = stored.mT if transposed else stored
    product = (lambda x, y: x @ y.mT) if transposed else operator.matmul
    expected = a.astype(np.float64) @ b.astype(np.float64)

    def pytorch() -> Run:
        out = peers.to_torch(peers.empty(expected.shape, dtype))
        return peers.eager(partial(torch.matmul, out=out), a, b)

    contenders = {
        OURS: partial(_ours, a, b, expected.shape),
        "PyTorch": pytorch,
        "Inductor": partial(peers.inductor, product, a, stored),
        "XLA": partial(peers.xla, product, a, stored),
    }
    if dtype == "float32":
        contenders["NumPy"] = lambda: partial(np.matmul, a, b, out=peers.empty(expected.shape, dtype))
        limit = limits.fma_limit(expected.size * a_shape[-1])
    else:  # NumPy has only a scalar loop for float16, and no product of its own for bfloat16
        singles = (peers.random(shape, "float32") for shape in (a_shape, b_shape))
        limit = Limit("own float32", (_ours(*singles, expected.shape),))

    def check(name: str, result: object) -> None:
        peers.check_close(name, result, expected, slack=1 if name == OURS else 4)

    return Workload(contenders, check, limit, uses_blas=True)


def _row(a_shape: Shape, b_shape: Shape, dtype: str = "float32", *, transposed: bool = False) -> Row:
    name = f"{list(a_shape)}@{list(b_shape)}".replace(" ", "") + (".T" if transposed else "")
    name += "" if dtype == "float32" else f" {dtype}"
    return Row(name, partial(_workload, a_shape, b_shape, dtype, transposed))


BATCHED = [_row(a, b) for a, b in _BATCHED_SHAPES]
BATCHED_16BIT = [_row(a, b, dtype) for dtype in ("float16", "bfloat16") for a, b in _BATCHED_SHAPES]
LARGE = [
    _row((1024, 1024), (1024, 1024)),
    *(_row((m, 768), (3072, 768), transposed=True) for m in (1, 32, 512)),
]
