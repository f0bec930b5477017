"""Getting the same data and the same function into PyTorch, Inductor and XLA, and results back out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Run
from tilewright.ir.dtypes import BFLOAT16, DType, as_dtype
from tilewright.ir.layout import Layout, Shape
from tilewright.runtime.arrays import NDArray, allocator
from tilewright.runtime.dlpack import from_dlpack

TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def empty(shape: Shape, dtype: DType | str) -> NDArray:
    """Large arrays are aligned to a cache line, as PyTorch's and XLA's own are."""
    array: NDArray = allocator(Layout.dense(shape, as_dtype(dtype)))()
    return array


def random(shape: Shape, dtype: DType | str, seed: int = 0) -> NDArray:
    array, generator = empty(shape, dtype), np.random.default_rng(seed)
    if array.dtype.kind in "iu":
        array[...] = generator.integers(0, 127, shape, np.uint8)
    else:
        array[...] = generator.random(shape, np.float32) * 4 - 2
    return array


def to_torch(array: NDArray) -> Any:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(result: Any) -> NDArray:
    return result if isinstance(result, np.ndarray) else from_dlpack(result)


def eager(function: Callable[..., Any], *arrays: NDArray) -> Run:
    return partial(function, *map(to_torch, arrays))


def inductor(function: Callable[..., Any], *arrays: NDArray) -> Run:
    torch.compiler.reset()  # or the recompile limit would quietly leave later rows in eager mode
    return eager(torch.compile(function, dynamic=False, fullgraph=True), *arrays)


def xla(function: Callable[..., Any], *arrays: NDArray) -> Run:
    import jax

    compiled, operands = jax.jit(function), [jax.device_put(array) for array in arrays]
    return lambda: jax.block_until_ready(compiled(*operands))


def check_close(name: str, result: Any, expected: NDArray, slack: float = 1.0) -> None:
    """Tilewright's tolerance against a float64 reference, times `slack` for peers that round more often."""
    actual = to_numpy(result)
    bound = slack * TOLERANCES[actual.dtype.name] * (np.abs(expected) + np.sqrt(np.mean(expected**2)))
    if actual.shape != expected.shape or not np.all(np.abs(actual.astype(np.float64) - expected) <= bound):
        raise AssertionError(f"{name} gave a wrong result")
