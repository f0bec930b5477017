"""Large products of bfloat16, of bytes and of quantised weights."""

from functools import partial
from typing import Any

import numpy as np
import torch

import tilewright as tw
from benchmarks import peers
from benchmarks.harness import OURS, Limit, Row, Run, Workload
from benchmarks.one_row import codes_and_scales, pytorch_linear, weight
from tilewright.ir.dtypes import BFLOAT16
from tilewright.ir.quantised import BITS
from tilewright.runtime.arrays import NDArray

PEERS = ("PyTorch", "OpenVINO")


def _ours(x: NDArray, w: NDArray | tw.Constant) -> Run:
    out = peers.empty((len(x), len(w)), np.int32 if x.dtype.kind == "i" else x.dtype)
    return partial(tw.matmul, x, w.T, out=out)


def _own_float32(m: int, n: int, k: int, is_constant: bool) -> Limit:
    w = weight((n, k), "float32")
    return Limit(
        "own float32", (_ours(peers.random((m, k), "float32"), w if is_constant else np.asarray(w)),)
    )


def _openvino(x: NDArray, w: tw.Constant, width: str) -> Run:
    import openvino
    from openvino import Type
    from openvino import opset13 as ops

    def tensor(array: NDArray, shape: tuple[int, ...], kind: Any) -> Any:
        return openvino.Tensor(array.reshape(-1).view(np.uint8), openvino.Shape(list(shape)), kind)

    if width in BITS:
        codes, scales = codes_and_scales(w)
        stored = codes if width == "int8" else codes[:, ::2] & 15 | codes[:, 1::2] << 4
        shape = (*scales.shape, w.shape[1] // scales.shape[1]) if width == "int4" else w.shape
        grouped = ops.constant(tensor(stored, shape, Type.i8 if width == "int8" else Type.i4))
        factor = ops.convert(grouped, Type.f32) * ops.constant(scales.astype("f4").reshape(*shape[:-1], 1))
        factor = ops.reshape(factor, list(w.shape), False) if width == "int4" else factor
    else:
        factor = ops.constant(np.asarray(w).astype(np.float32))
    rows = ops.parameter(list(x.shape), Type.bf16)
    product = ops.convert(ops.matmul(ops.convert(rows, Type.f32), factor, False, True), Type.bf16)
    settings = {"INFERENCE_NUM_THREADS": tw.get_num_threads()}
    model = openvino.Core().compile_model(openvino.Model([product], [rows]), "CPU", settings)
    request, arrays = model.create_infer_request(), (x, peers.empty((len(x), len(w)), BFLOAT16))
    request.set_input_tensor(tensor(arrays[0], x.shape, Type.bf16))
    request.set_output_tensor(tensor(arrays[1], arrays[1].shape, Type.bf16))

    def run() -> NDArray:
        request.infer(share_outputs=True)
        return arrays[1]

    return run


def _floats(m: int, n: int, k: int, width: str, is_constant: bool) -> Workload:
    x, w = peers.random((m, k), "bfloat16"), weight((n, k), width)
    expected = x.astype(np.float64) @ np.asarray(w).astype(np.float64).T

    def ours() -> Run:
        rows = peers.empty(x.shape, w.dtype)
        rows[...] = x
        return _ours(rows, w if is_constant else np.asarray(w))

    def pytorch() -> Run:
        linear, arguments = pytorch_linear(w, width)
        return partial(linear, peers.to_torch(x), *arguments)

    def check(name: str, result: object) -> None:
        peers.check_close(name, result, expected, slack=1 if name == OURS else 4)

    contenders = {OURS: ours, "PyTorch": pytorch} | (
        {"OpenVINO": partial(_openvino, x, w, width)} if is_constant else {}
    )
    return Workload(contenders, check, _own_float32(m, n, k, is_constant))


def _bytes(m: int, n: int, k: int) -> Workload:
    x, w = peers.random((m, k), "int8"), peers.random((n, k), "int8", seed=1)
    expected = x.astype(np.float64) @ w.astype(np.float64).T

    def check(name: str, result: object) -> None:
        np.testing.assert_array_equal(peers.to_numpy(result), expected, name)

    contenders = {OURS: partial(_ours, x, w), "PyTorch": partial(peers.eager, torch._int_mm, x, w.T)}
    return Workload(contenders, check, _own_float32(m, n, k, False))


def _name(m: int, n: int, k: int) -> str:
    return f"[{m},{k}]@[{n},{k}].T"


_LARGE = ((1024, 1024, 1024), (32, 3072, 768), (512, 3072, 768))
_ENCODER = ((2048, 1536, 384), (2048, 384, 1536))
_PREFILL = (256, 1536, 576)

NARROW = [
    *(Row(f"{_name(*x)} bfloat16", partial(_floats, *x, "bfloat16", False)) for x in _LARGE),
    *(
        Row(f"{_name(*x)} constant bfloat16", partial(_floats, *x, "bfloat16", True))
        for x in _LARGE + _ENCODER
    ),
    *(Row(f"{_name(*_PREFILL)} {x} weights", partial(_floats, *_PREFILL, x, True)) for x in BITS),
    *(Row(f"{_name(*x)} int8 to int32", partial(_bytes, *x)) for x in _LARGE),
]
