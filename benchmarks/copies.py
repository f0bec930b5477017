"""The Broadcast, Permute and Overlap classes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tilewright as tw
from benchmarks import peers
from benchmarks.harness import OURS, Limit, Row, Workload
from benchmarks.limits import copy_limit, fill_limit
from tilewright.ir.dtypes import unsigned
from tilewright.ir.layout import Shape
from tilewright.runtime.arrays import NDArray

# Shapes and permutations from the benchmark of HPTT (Springer, Su and Bientinesi, 2017), restated in
# row-major order. Each is about 200 MB of float32.
_HPTT = (
    ((7264, 7264), (1, 0)),
    ((1216, 43408), (1, 0)),
    ((384, 384, 368), (1, 0, 2)),
    ((2307, 64, 368), (1, 0, 2)),
    ((59, 384, 2320), (0, 2, 1)),
    ((59, 2320, 384), (0, 2, 1)),
    ((384, 355, 384), (2, 1, 0)),
    ((384, 59, 2320), (2, 1, 0)),
    ((96, 75, 96, 80), (2, 1, 0, 3)),
    ((582, 75, 16, 80), (2, 1, 0, 3)),
    ((75, 96, 12, 608), (3, 0, 2, 1)),
    ((75, 608, 12, 96), (3, 0, 2, 1)),
    ((75, 96, 75, 96), (2, 0, 3, 1)),
    ((75, 96, 12, 608), (2, 0, 3, 1)),
    ((75, 75, 96, 96), (1, 0, 3, 2)),
    ((75, 12, 608, 96), (1, 0, 3, 2)),
    ((96, 75, 12, 608), (3, 2, 1, 0)),
    ((608, 75, 12, 96), (3, 2, 1, 0)),
    ((48, 28, 28, 48, 32), (1, 3, 2, 0, 4)),
    ((48, 28, 28, 8, 176), (1, 3, 2, 0, 4)),
    ((28, 48, 28, 28, 48), (4, 0, 3, 2, 1)),
    ((28, 352, 28, 4, 48), (4, 0, 3, 2, 1)),
    ((28, 28, 48, 4, 352), (1, 3, 0, 4, 2)),
    ((28, 28, 352, 4, 48), (1, 3, 0, 4, 2)),
    ((28, 28, 28, 48, 48), (2, 0, 4, 1, 3)),
    ((28, 28, 4, 48, 352), (2, 0, 4, 1, 3)),
    ((48, 28, 28, 28, 48), (4, 3, 2, 1, 0)),
    ((352, 28, 28, 4, 48), (4, 3, 2, 1, 0)),
    ((15, 15, 32, 15, 10, 48), (4, 1, 0, 3, 2, 5)),
    ((15, 15, 103, 15, 10, 16), (4, 1, 0, 3, 2, 5)),
    ((15, 15, 32, 15, 15, 32), (1, 4, 0, 5, 3, 2)),
    ((15, 15, 32, 15, 5, 112), (1, 4, 0, 5, 3, 2)),
    ((15, 15, 15, 32, 15, 32), (2, 0, 4, 1, 5, 3)),
    ((15, 15, 15, 112, 5, 32), (2, 0, 4, 1, 5, 3)),
    ((15, 15, 32, 15, 5, 112), (1, 5, 4, 0, 3, 2)),
    ((15, 15, 112, 15, 5, 32), (1, 5, 4, 0, 3, 2)),
    ((32, 15, 15, 15, 15, 32), (5, 4, 3, 2, 1, 0)),
    ((32, 15, 15, 15, 5, 112), (5, 4, 3, 2, 1, 0)),
)


def _materialise(
    x: NDArray,
    view: NDArray,
    ours: Callable[[NDArray], Any],
    torch_view: Callable[[Any], Any],
    xla: Callable[[Any], Any],
    limit: Limit,
) -> Workload:
    """Make `view` of `x` dense. Those that take a destination are given one; the compilers allocate."""
    out = peers.empty(view.shape, x.dtype)
    bits = unsigned(x.itemsize)
    expected = np.ascontiguousarray(view).view(bits)

    def check(name: str, result: Any) -> None:
        actual = peers.to_numpy(result)
        if not actual.flags.c_contiguous or not np.array_equal(actual.view(bits), expected):
            raise AssertionError(f"{name} gave a wrong result")
        out.view(bits).fill(1)  # or the next contender could pass by doing nothing

    def with_numpy() -> NDArray:
        np.copyto(out, view)
        return out

    def dense(tensor: Any) -> Any:
        return torch_view(tensor).clone(memory_format=torch.contiguous_format)

    contenders = {
        OURS: lambda: partial(ours, out),
        "NumPy": lambda: with_numpy,
        "PyTorch": lambda: partial(peers.to_torch(out).copy_, torch_view(peers.to_torch(x))),
        "Inductor": lambda: peers.inductor(dense, x),
        "XLA": lambda: peers.xla(xla, x),
    }
    return Workload(contenders, check, limit)


def _broadcast(x_shape: Shape, shape: Shape, dtype: str = "float32") -> Row:
    def with_xla(x: Any) -> Any:
        import jax.numpy as jnp

        return jnp.array(jnp.broadcast_to(x, shape), copy=True)

    def make() -> Workload:
        x = peers.random(x_shape, dtype)
        view = np.broadcast_to(x, shape)
        limit = copy_limit(2 * x.nbytes) if x_shape == shape else fill_limit(view.nbytes)
        return _materialise(
            x,
            view,
            lambda out: tw.broadcast_to(x, shape, out=out),
            lambda t: t.expand(shape),
            with_xla,
            limit,
        )

    return Row(f"{_spell(x_shape)} -> {_spell(shape)} {dtype}", make)


def _permute(shape: Shape, axes: Shape, dtype: str = "float32") -> Row:
    def make() -> Workload:
        x = peers.random(shape, dtype)
        view = x.transpose(axes)
        return _materialise(
            x,
            view,
            lambda out: tw.copy(out, view),
            lambda tensor: tensor.permute(axes),
            lambda array: array.transpose(axes),
            copy_limit(2 * x.nbytes),
        )

    return Row(f"{_spell(shape)} by {_spell(axes)} {dtype}", make)


def _overlap(size: Shape, stride: Shape) -> Row:
    """Only PyTorch defines a result here, and only on one thread. It is timed on all of them."""

    def make() -> Workload:
        src = peers.random(size, "float32")
        src_stride = tuple(math.prod(size[axis + 1 :]) for axis in range(len(size)))
        span = 1 + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
        dst, expected = peers.random((span,), "float32", 1), torch.empty(span)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        expected.as_strided(size, stride).copy_(peers.to_torch(src))
        torch.set_num_threads(threads)

        def check(name: str, result: Any) -> None:
            if name == OURS and not np.array_equal(result, expected.numpy()):
                raise AssertionError(f"{name} gave a wrong result")

        contenders = {
            OURS: lambda: partial(tw.view_copy, dst, size, stride, 0, src, size, src_stride, 0),
            "PyTorch": lambda: partial(
                peers.to_torch(dst).as_strided(size, stride).copy_, peers.to_torch(src)
            ),
        }
        return Workload(contenders, check)

    return Row(f"{_spell(size)} at stride {_spell(stride)} float32", make)


def _spell(numbers: Shape) -> str:
    return f"[{','.join(map(str, numbers))}]"


BROADCAST = [
    _broadcast((1,), (1_000_000,)),
    _broadcast((1, 1, 1), (535, 535, 536)),
    _broadcast((2**25,), (2**25,)),
    _broadcast((1, 5), (4_000_000, 5)),
    _broadcast((4_000_000, 1), (4_000_000, 3)),
    _broadcast((4_000_000, 1), (4_000_000, 3), "uint8"),
    _broadcast((64, 1, 256), (64, 512, 256)),
    _broadcast((1, 256, 1, 3), (32, 256, 256, 3), "float16"),
]

PERMUTE = [
    _permute((4096, 4096), (1, 0)),
    _permute((4096, 4096), (1, 0), "uint8"),
    _permute((64, 512, 512), (0, 2, 1), "float16"),
    _permute((32, 224, 224, 3), (0, 3, 1, 2), "uint8"),
    _permute((32, 3, 224, 224), (0, 2, 3, 1), "uint8"),
    *(_permute(shape, axes) for shape, axes in _HPTT),
]

OVERLAP = [_overlap((4096, 4096), (1, 1)), _overlap((200_000, 64), (16, 1))]
