"""Each engine's way to load a model and call it. A process imports only the engine that it runs.

`python -m benchmarks.serving.engines` is the second process: it gives one answer, and prints its peak in KiB.
"""

import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving import CONTEXT, LLAMA_CPP, ONNX_RUNTIME, OPENVINO, SAVED, THREADS

Encoder = Callable[..., Any]
# From some tokens, and how many came before them, to the scores of the next.
Decoder = Callable[[Any, int], Any]


def _plan(path: Path, width: str) -> Callable[..., Any]:
    import tilewright as tw

    return tw.load(path)


def _openvino_request(path: Path, width: str) -> Any:
    """Narrow weights get its defaults, which narrow the activations too where the processor can."""
    import openvino

    settings = {"INFERENCE_NUM_THREADS": THREADS, "PERFORMANCE_HINT": "LATENCY"}
    if width == "float32":
        settings |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


def _openvino_encoder(path: Path, width: str) -> Encoder:
    request = _openvino_request(path, width)
    return lambda *arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def _openvino_decoder(path: Path, width: str) -> Decoder:
    request, beam = _openvino_request(path, width), np.zeros(1, np.int32)

    def decode(tokens: Any, past: int) -> Any:
        if not past:
            request.reset_state()
        arrays = tokens[None], np.arange(past, past + len(tokens))[None], beam
        return request.infer(arrays, share_inputs=True, share_outputs=True)[0][0, -1]

    return decode


def _onnx_encoder(path: Path, width: str) -> Encoder:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [x.name for x in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def _onnx_decoder(path: Path, width: str) -> Decoder:
    import onnxruntime_genai as genai

    settings = genai.Config(str(path))
    settings.overlay(
        f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {THREADS}}}}}}}}}'
    )
    model = genai.Model(settings)
    search = genai.GeneratorParams(model)
    search.set_search_options(max_length=CONTEXT)
    generator = genai.Generator(model, search)

    def decode(tokens: Any, past: int) -> Any:
        if not past:
            generator.rewind_to(0)
        generator.append_tokens(tokens.astype(np.int32))
        return generator.get_logits()[0, -1]

    return decode


def _llama_decoder(path: Path, width: str) -> Decoder:
    """Through its C interface, since the file has no tokenizer."""
    import llama_cpp as llama

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, THREADS, THREADS
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def decode(tokens: Any, past: int) -> Any:
        if not past:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        ids = (llama.llama_token * len(tokens))(*tokens.tolist())
        if status := llama.llama_decode(context, llama.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), [vocabulary])

    return decode


ENCODERS = {SAVED: _plan, OPENVINO: _openvino_encoder, ONNX_RUNTIME: _onnx_encoder}
DECODERS = {SAVED: _plan, OPENVINO: _openvino_decoder, ONNX_RUNTIME: _onnx_decoder, LLAMA_CPP: _llama_decoder}


def _first_answer(kind: str, engine: str, path: str, width: str) -> None:
    """To 32 tokens. A decoder gives two, since a prompt and a single token may need different preparation."""
    tokens = np.arange(1000, 1032)
    if kind == "encoder":
        ENCODERS[engine](Path(path), width)(tokens[None], np.ones_like(tokens)[None])
    else:
        decode = DECODERS[engine](Path(path), width)
        decode(np.array([decode(tokens, 0).argmax()]), len(tokens))
    print(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    _first_answer(*sys.argv[1:])
