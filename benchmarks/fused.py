"""The fused class: norms, softmax and activations.

Each formula is written once over an array module, for NumPy, XLA and Tilewright. PyTorch and Inductor use
their native operators where there is one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import tilewright as tw
from benchmarks import peers
from benchmarks.harness import OURS, Row, Run, Workload
from benchmarks.limits import copy_limit
from tilewright.ir.layout import Shape

SCALE = 0.125


def layer_norm(ops: Any, x: Any, weight: Any, bias: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / ops.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias


def rms_norm(ops: Any, x: Any, weight: Any) -> Any:
    return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def residual_rms_norm(ops: Any, x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return h / ops.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * weight, h


def masked_softmax(ops: Any, x: Any, mask: Any) -> Any:
    return ops.softmax(x * SCALE + mask, -1)


def bias_gelu(ops: Any, x: Any, bias: Any) -> Any:
    h = x + bias
    return 0.5 * h * (1 + ops.erf(h * math.sqrt(0.5)))


def swiglu(ops: Any, gate: Any, up: Any) -> Any:
    return gate / (1 + ops.exp(-gate)) * up


def standardise(ops: Any, x: Any) -> Any:
    return (x - x.mean(0)) / x.std(0)


def _torch_residual_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return F.rms_norm(h, weight.shape, weight, 1e-6), h


OPERATORS: dict[Callable[..., Any], Callable[..., Any]] = {layer_norm: tw.layer_norm, rms_norm: tw.rms_norm}
TORCH: dict[Callable[..., Any], Callable[..., Any]] = {
    layer_norm: lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    rms_norm: lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    residual_rms_norm: _torch_residual_rms_norm,
    masked_softmax: lambda x, mask: torch.softmax(torch.add(mask, x, alpha=SCALE), -1),
    bias_gelu: lambda x, bias: F.gelu(x + bias),
    swiglu: lambda gate, up: F.silu(gate) * up,
    standardise: lambda x: (x - x.mean(0)) / x.std(0, correction=0),
}


def _numpy_softmax(x: Any, axis: int) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _numpy_ops() -> Any:
    from scipy.special import erf  # JAX brings SciPy

    return SimpleNamespace(sqrt=np.sqrt, exp=np.exp, erf=erf, softmax=_numpy_softmax)


def _xla(formula: Callable[..., Any], arrays: Sequence[Any]) -> Run:
    import jax

    ops = SimpleNamespace(sqrt=jax.numpy.sqrt, exp=jax.numpy.exp, erf=jax.lax.erf, softmax=jax.nn.softmax)
    return peers.xla(partial(formula, ops), *arrays)


def _workload(formula: Callable[..., Any], shapes: Sequence[Shape], dtype: str) -> Workload:
    arrays = [peers.random(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    if formula is masked_softmax:
        arrays[1][...] = np.where(arrays[1] > 1.5, -np.inf, 0)
    expected = _as_tuple(formula(_numpy_ops(), *(array.astype(np.float64) for array in arrays)))
    ops = SimpleNamespace(sqrt=np.sqrt, exp=np.exp, erf=tw.erf, softmax=tw.softmax)
    ours = OPERATORS.get(formula) or tw.fuse(partial(formula, ops))
    contenders: dict[str, Callable[[], Run]] = {
        OURS: lambda: partial(ours, *arrays),
        "PyTorch": lambda: peers.eager(TORCH[formula], *arrays),
        "Inductor": lambda: peers.inductor(TORCH[formula], *arrays),
        "XLA": lambda: _xla(formula, arrays),
    }
    if dtype == "float32":  # NumPy adds bfloat16 up in bfloat16, so its results are wrong
        contenders["NumPy"] = lambda: partial(formula, _numpy_ops(), *arrays)

    def check(name: str, results: object) -> None:
        for result, reference in zip(_as_tuple(results), expected, strict=True):
            peers.check_close(name, result, reference, slack=1 if name == OURS else 10)

    moved_bytes = sum(array.nbytes for array in arrays) + len(expected) * arrays[0].nbytes
    return Workload(contenders, check, copy_limit(moved_bytes))


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _row(formula: Callable[..., Any], shapes: Sequence[Shape], dtype: str = "float32") -> Row:
    name = f"{formula.__name__} {list(shapes[0])}" + f" {dtype}" * (dtype != "float32")
    return Row(name, partial(_workload, formula, shapes, dtype))


_SHAPES = ((8, 768), (512, 768), (8192, 1024), (65536, 64), (64, 131072))

FUSED = [
    *(
        _row(formula, operands(shape, shape[1:]), dtype)
        for dtype in ("float32", "bfloat16")
        for formula, operands in (
            (layer_norm, lambda full, row: (full, row, row)),
            (residual_rms_norm, lambda full, row: (full, full, row)),
            (masked_softmax, lambda full, row: (full, row)),
        )
        for shape in _SHAPES
    ),
    _row(layer_norm, [(70000, 72), (72,), (72,)]),
    _row(rms_norm, [(70000, 72), (72,)]),
    _row(rms_norm, [(8192, 1024), (1024,)], "bfloat16"),
    _row(bias_gelu, [(2048, 3072), (3072,)]),
    _row(swiglu, [(2048, 3072)] * 2),
    _row(standardise, [(100000, 256)]),
]
