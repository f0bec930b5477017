"""Attention, against the kernels of PyTorch, ONNX Runtime and OpenVINO. Each runs its quickest form of it."""

import os
import timeit
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F

import tilewright as tw
from benchmarks import limits, peers
from benchmarks.harness import OURS, Row, Run, Workload
from tilewright.runtime.arrays import NDArray

PEERS = ("PyTorch", "ONNX Runtime", "OpenVINO")

_CHECKED_QUERIES = slice(None, None, -61)


def _quickest(runs: Iterator[Run]) -> Run:
    return min(runs, key=lambda run: min(timeit.repeat(run, number=1, repeat=3)))


def _onnx_run(operator: str, inputs: list[NDArray | None], output_count: int = 1, **attributes: Any) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import TensorProto, helper

    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    feed = {name: np.ascontiguousarray(x) for name, x in zip(names, inputs, strict=True) if name}
    outputs = [f"y{position}" for position in range(output_count)]
    domain, _, name = operator.rpartition(".")
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(y, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for y, x in feed.items()
        ],
        [helper.make_tensor_value_info(y, TensorProto.FLOAT, None) for y in outputs],
    )
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = tw.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    model = helper.make_model(graph, opset_imports=versions, ir_version=11).SerializeToString()
    session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    return lambda: session.run(outputs[:1], feed)[0]


def _onnx_runs(q: NDArray, k: NDArray, v: NDArray, causal: bool) -> Iterator[Run]:
    """Microsoft's own operators take each token's heads side by side. Putting them so is not timed."""
    _, heads, tokens, depth = q.shape

    def by_token(x: NDArray) -> NDArray:
        return x.swapaxes(1, 2).reshape(1, x.shape[2], -1)

    def by_head(run: Run) -> Run:
        return lambda: np.asarray(run()).reshape(1, tokens, heads, depth).swapaxes(1, 2)

    yield _onnx_run("Attention", [q, k, v], is_causal=int(causal))
    if not causal:
        yield by_head(_onnx_run("com.microsoft.MultiHeadAttention", [by_token(q), k, v], num_heads=heads))
        return
    lengths = np.array([tokens - 1], np.int32), np.array([tokens], np.int32)
    inputs = [*map(by_token, (q, k, v)), None, None, *lengths]
    yield by_head(
        _onnx_run("com.microsoft.GroupQueryAttention", inputs, 3, num_heads=heads, kv_num_heads=heads)
    )


def _openvino_runs(q: NDArray, k: NDArray, v: NDArray, causal: bool) -> Iterator[Run]:
    """It chooses among its kernels by whether the lengths are fixed."""
    import openvino
    from openvino import opset13 as ops

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": tw.get_num_threads()}
    for is_fixed in (True, False):
        shapes = (x.shape if is_fixed else (*x.shape[:2], -1, x.shape[3]) for x in (q, k, v))
        inputs = [ops.parameter(list(shape), np.float32) for shape in shapes]
        model = openvino.Model([ops.scaled_dot_product_attention(*inputs, causal=causal)], inputs)
        request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
        for position, x in enumerate((q, k, v)):
            request.set_input_tensor(position, openvino.Tensor(x, shared_memory=True))
        yield lambda request=request: request.infer(share_outputs=True)[0]


def _workload(heads: int, key_heads: int, queries: int, keys: int, depth: int, causal: bool) -> Workload:
    q = peers.random((1, heads, queries, depth), "float32")
    k, v = (peers.random((1, key_heads, keys, depth), "float32", seed) for seed in (1, 2))
    # Peers are quickest when the heads that share keys are given as more queries.
    stacked = q.reshape(1, key_heads, -1, depth)
    scores = stacked[:, :, _CHECKED_QUERIES].astype(np.float64) @ k.mT / np.sqrt(depth)
    weights = np.exp(scores) * (np.tri(keys, dtype=bool)[_CHECKED_QUERIES] if causal else 1)
    expected = weights / weights.sum(-1, keepdims=True) @ v

    def check(name: str, result: Any) -> None:
        checked = np.asarray(result).reshape(stacked.shape)[:, :, _CHECKED_QUERIES]
        peers.check_close(name, checked, expected, slack=1 if name == OURS else 10)

    pytorch = partial(F.scaled_dot_product_attention, is_causal=causal)
    contenders = {
        OURS: lambda: partial(tw.attention, q, k, v, causal=causal),
        "PyTorch": partial(peers.eager, pytorch, stacked, k, v),
        "ONNX Runtime": lambda: _quickest(_onnx_runs(stacked, k, v, causal)),
        "OpenVINO": lambda: _quickest(_openvino_runs(stacked, k, v, causal)),
    }
    if queries == 1:
        return Workload(contenders, check, limits.copy_limit(k.nbytes + v.nbytes))
    return Workload(
        contenders, check, limits.fma_limit(heads * queries * keys * depth * (1 if causal else 2))
    )


ATTENTION = [
    *(
        Row(f"8 heads of 64, {n} tokens" + ", causal" * causal, partial(_workload, 8, 8, n, n, 64, causal))
        for n in (512, 2048, 4096)
        for causal in (False, True)
    ),
    Row("32 heads on 8 of 128, 1 query, 4096 keys", partial(_workload, 32, 8, 1, 4096, 128, False)),
]
