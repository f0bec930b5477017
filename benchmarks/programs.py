"""The programs class: ordinary NumPy code with one decorator, against itself without it."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks import numpy_code as code
from benchmarks import peers
from benchmarks.harness import OURS, Row, Workload
from examples.numpy_llama import Config, Llama


def _workload(
    function: Callable[..., Any], *args: Any, outcome: Callable[..., Any] | None = None
) -> Workload:
    """Each contender has arguments of its own. `outcome` picks from them what the function wrote."""

    def prepared(call: Callable[..., Any]) -> Callable[[], Any]:
        own = deepcopy(args)
        return partial(call, *own) if outcome is None else lambda: call(*own) or outcome(*own)

    def check(name: str, results: Any) -> None:
        for result, wanted in zip(_as_tuple(results), expected, strict=True):
            peers.check_close(name, np.asarray(result), np.asarray(wanted, np.float64))

    expected = _as_tuple(prepared(function)())
    return Workload({OURS: partial(prepared, tw.fuse(function)), "NumPy": partial(prepared, function)}, check)


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _generation(ours: Callable[[], list[int]], theirs: Callable[[], list[int]]) -> Workload:
    expected = theirs()

    def check(name: str, tokens: object) -> None:
        if tokens != expected:
            raise AssertionError(f"{name} gave other tokens")

    return Workload({OURS: lambda: ours, "NumPy": lambda: theirs}, check, uses_blas=True)


def _llama(config: Config) -> Workload:
    fused = type("Fused", (Llama,), {"step": tw.fuse(Llama.step)})  # which has seen no other model
    ours, theirs = (partial(kind(config).generate, [1, 2, 3, 4], 32) for kind in (fused, Llama))
    return _generation(ours, theirs)


def _gpt2(width: int, layers: int, vocabulary: int) -> Workload:
    request = list(range(8)), 8, code.gpt2_weights(width, layers, vocabulary, 64), width // 32
    return _generation(
        partial(code.generate, tw.fuse(code.gpt2), *request), partial(code.generate, code.gpt2, *request)
    )


def _adam(width: int) -> Workload:
    parameters, gradients = (
        [peers.random(shape, "float32", seed) for shape in [(width, width), (width,)] * 4] for seed in (0, 1)
    )
    return _workload(
        code.Adam.step, code.Adam(parameters), gradients, outcome=lambda adam, _: adam.parameters[0]
    )


def _im2col(function: Callable[..., Any]) -> Workload:
    return _workload(function, peers.random((16, 16, 32, 32), "float32"), 3, 1, 1)


def _jacobi(side: int) -> Workload:
    grids = (peers.random((side, side), "float64", seed) for seed in (0, 1))
    return _workload(code.jacobi, *grids, 20, outcome=lambda u, *_: u)


def _cross_entropy(count: int, classes: int) -> Workload:
    return _workload(
        code.cross_entropy, peers.random((count, classes), "float32"), np.arange(count) % classes
    )


def _write_row(mebibytes: int) -> Workload:
    cache, row = np.zeros((8, mebibytes * 256, 128), np.float32), peers.random((8, 128), "float32")
    workload = _workload(code.write_row, cache, row, 17, outcome=lambda cache, *_: cache[:, 17])

    def in_pytorch(cache: Any, row: Any) -> Any:
        cache[:, 17] = row
        return row

    inductor = partial(peers.inductor, in_pytorch, cache, row)
    return Workload({**workload.contenders, "Inductor": inductor}, workload.check)


PEERS = ("NumPy", "Inductor")
PROGRAMS = [
    Row("Llama, 3M weights, 32 tokens", partial(_llama, Config())),
    Row("Llama, 24M weights, 32 tokens", partial(_llama, Config(288, 6, 6, 6, 32000, 256))),
    Row("GPT-2, 1M weights, 8 tokens", partial(_gpt2, 128, 4, 2048)),
    Row("GPT-2, 14M weights, 8 tokens", partial(_gpt2, 384, 6, 8192)),
    *(Row(f"Adam, 4 layers of {width}", partial(_adam, width)) for width in (32, 512)),
    *(
        Row(f"{f.__name__} [16, 16, 32, 32]", partial(_im2col, f))
        for f in (code.im2col, code.im2col_by_indices)
    ),
    *(Row(f"Jacobi [{side}, {side}], 20 steps", partial(_jacobi, side)) for side in (64, 1024)),
    *(
        Row(f"cross-entropy {list(shape)}", partial(_cross_entropy, *shape))
        for shape in ((64, 10), (1024, 4096))
    ),
    *(Row(f"a row into a cache of {size} MiB", partial(_write_row, size)) for size in (1, 256)),
]
