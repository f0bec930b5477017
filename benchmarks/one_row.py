"""One row against constant weights of each width: the products of generation."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import tilewright as tw
from benchmarks import limits, peers
from benchmarks.harness import OURS, Row, Run, Workload
from tilewright.cpu.backend import backend
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Shape
from tilewright.ir.quantised import BITS, USUAL_GROUPS, Codes
from tilewright.runtime.arrays import NDArray

PEERS = ("PyTorch",)

_LAYER = ((576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536))
_LAYERS = 30
_HEAD = (49152, 576)


def weight(shape: Shape, width: str) -> tw.Constant:
    if width in BITS:
        return tw.quantize(peers.random(shape, "float32", seed=1), width)
    return tw.constant(peers.random(shape, width, seed=1))


def codes_and_scales(w: tw.Constant) -> tuple[NDArray, NDArray]:
    """[n, k] codes, and a bfloat16 scale for each of a row's groups."""
    assert isinstance(w.store, Codes)
    codes, scales = w.store.codes_and_scales()
    return np.ascontiguousarray(codes), scales[:, :: USUAL_GROUPS[w.store.packing.bits] or w.shape[1]].copy()


def pytorch_linear(w: tw.Constant, width: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """PyTorch's own operator for x @ w.T, and its arguments after x."""
    if width not in BITS:
        return torch.nn.functional.linear, (peers.to_torch(np.array(w)),)
    # Its int8 kernel crashes on memory that is less aligned than its own.
    codes, scales = (peers.to_torch(x).clone() for x in codes_and_scales(w))
    if width == "int8":
        return torch._weight_int8pack_mm, (codes, scales[:, 0].contiguous())
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1)
    return torch._weight_int4pack_mm_for_cpu, (packed, USUAL_GROUPS[4], scales_and_zeros)


def _workload(shapes: tuple[Shape, ...], copies: int | None, width: str) -> Workload:
    weights = [weight(shape, width) for shape in shapes]
    size_bytes = sum(w.nbytes for w in weights)
    copies = copies or ceil_div(2 * backend().machine.caches.l3_bytes, size_bytes)
    x = peers.random((1, max(k for _, k in shapes)), "bfloat16").astype(weights[0].dtype)
    expected = [x[:, : w.shape[1]].astype(np.float64) @ np.asarray(w).T for w in weights] * copies

    def ours() -> Run:
        every = [copy.deepcopy(w) for _ in range(copies) for w in weights]
        return partial(tw.fuse(lambda x: np.concatenate([x[:, : w.shape[1]] @ w.T for w in every], -1)), x)

    def pytorch() -> Run:
        row = peers.to_torch(x.astype("bfloat16") if width in BITS else x)
        calls = [(*pytorch_linear(w, width), row[:, : w.shape[1]].clone()) for w in weights]
        every = [partial(f, part, *copy.deepcopy(rest)) for _ in range(copies) for f, rest, part in calls]
        return lambda: torch.cat([call() for call in every], -1)

    def check(name: str, result: object) -> None:
        peers.check_close(name, result, np.concatenate(expected, -1), slack=1 if name == OURS else 4)

    return Workload({OURS: ours, "PyTorch": pytorch}, check, limits.read_limit(copies * size_bytes))


ONE_ROW = [
    Row(f"{name} {width}", partial(_workload, shapes, copies, width))
    for name, shapes, copies in (("head", (_HEAD,), None), ("layers", _LAYER, _LAYERS))
    for width in ("float32", "bfloat16", "int8", "int4")
]
