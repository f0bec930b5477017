"""The awkward class: layouts and operations that do not map plainly onto vectors."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import tilewright as tw
from benchmarks import peers
from benchmarks.harness import OURS, Row, Workload
from tilewright.ir.layout import Shape
from tilewright.runtime.arrays import NDArray


def _against_numpy(formula: Callable[..., NDArray], *makers: Callable[[], NDArray]) -> Workload:
    arrays = [make() for make in makers]
    expected = formula(*arrays)

    def check(name: str, result: object) -> None:
        np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-4, atol=1e-4, err_msg=name)

    ours = tw.fuse(formula)
    return Workload({OURS: lambda: partial(ours, *arrays), "NumPy": lambda: partial(formula, *arrays)}, check)


def _row(name: str, formula: Callable[..., NDArray], *makers: Callable[[], NDArray]) -> Row:
    return Row(name, partial(_against_numpy, formula, *makers))


def _floats(*shape: int) -> Callable[[], NDArray]:
    return partial(peers.random, shape, "float32", 0)


def _integers(stop: int, *shape: int, dtype: str = "int64") -> Callable[[], NDArray]:
    return lambda: np.random.default_rng(0).integers(stop, size=shape).astype(dtype)


def _group_norm(shape: Shape, groups: int) -> Workload:
    module = torch.nn.GroupNorm(groups, shape[1])
    x = torch.randn(shape).contiguous(memory_format=torch.channels_last)
    ours = torch.compile(module, backend="tilewright", dynamic=False)
    return Workload(
        {OURS: lambda: partial(ours, x), "PyTorch": lambda: partial(module, x)},
        lambda _, result: torch.testing.assert_close(result, module(x), atol=1e-4, rtol=1e-4),
    )


def _totals(values: NDArray, bins: NDArray) -> NDArray:
    totals = np.zeros_like(values, shape=(50_000, *values.shape[1:]))
    np.add.at(totals, bins, values)
    return totals


PEERS = ("NumPy", "PyTorch")
AWKWARD = [
    _row("a.T * 2 [2048, 2048]", lambda a: a.T * 2, _floats(2048, 2048)),
    _row("a.T + b [2048, 2048]", lambda a, b: a.T + b, _floats(2048, 2048), _floats(2048, 2048)),
    *(
        Row(f"channels-last GroupNorm {list(shape)}", partial(_group_norm, shape, groups))
        for shape, groups in (((2, 320, 64, 64), 32), ((8, 64, 56, 56), 32), ((1, 128, 128, 128), 8))
    ),
    _row("a // 3 [2^22] uint8", lambda a: a // 3, _integers(256, 1 << 22, dtype="uint8")),
    _row("a // 7 [2^22] int32", lambda a: a // 7, _integers(1 << 31, 1 << 22, dtype="int32")),
    _row("a % 7 [2^22] int64", lambda a: a % 7, _integers(1 << 62, 1 << 22)),
    _row(
        "embedding of 16384 x 64", lambda table, i: table[i], _floats(100_000, 64), _integers(100_000, 16384)
    ),
    _row(
        "512 bags of 32 x 64",
        lambda table, i: table[i].sum(1),
        _floats(100_000, 64),
        _integers(100_000, 512, 32),
    ),
    _row("take [2^19]", lambda a, i: a.take(i), _floats(50_000), _integers(50_000, 1 << 19)),
    _row("add.at [2^19]", _totals, _floats(1 << 19), _integers(50_000, 1 << 19)),
    _row("add.at [16384, 64]", _totals, _floats(16384, 64), _integers(50_000, 16384)),
    _row("cumsum [1024, 1024]", lambda a: a.cumsum(-1), _floats(1024, 1024)),
    _row("argmax [1024, 1024]", lambda a: a.argmax(-1), _floats(1024, 1024)),
]
