"""Requests that the process has not seen, through `torch.compile`: `python -m benchmarks.unseen`."""

import argparse
import multiprocessing
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.harness import keep_freed_memory
from benchmarks.models import MINILM, SMOLLM, Model, load

_PROMPT_TOKENS, _NEW_TOKENS = 256, 64
_SHAPE_COUNT = 60


def _seconds(function: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def _tokens(*shape: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 20000, shape)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@contextmanager
def _stopwatch() -> Iterator[Counter[str]]:
    """Adds up the seconds in compiled graphs, and in the native calls and the compilations among those."""
    from tilewright.cpu.jit import code_cache
    from tilewright.cpu.runtime.native import Runtime
    from tilewright.torch_backend.caching import StoredGraph

    seconds, bind = Counter[str](), Runtime.bind

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object) -> object:
            start = time.perf_counter()
            result = function(*args)
            seconds[name] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return call

    with (
        mock.patch.object(StoredGraph, "__call__", timed("graphs", StoredGraph.__call__)),
        mock.patch.object(Runtime, "bind", lambda *args: timed("native", bind(*args))),
        mock.patch.object(code_cache, "get", timed("machine code", code_cache.get)),
    ):
        yield seconds


def generation(options: dict[str, object]) -> None:
    """Each request has lengths that no earlier one had, and is then repeated."""
    model = load(SMOLLM)

    def decode(step: Callable[..., Any], prompt_tokens: int, count: int) -> tuple[float, float]:
        """For each token, the seconds in all, and those in our Python."""
        prompt, cache = _tokens(1, prompt_tokens)["input_ids"], transformers.DynamicCache(config=model.config)
        logits = model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        spent.clear()
        start = time.perf_counter()
        for _ in range(count):
            logits = step(logits.argmax(-1), past_key_values=cache, use_cache=True).logits
        elapsed = time.perf_counter() - start - spent["machine code"]
        return elapsed / count, (spent["graphs"] - spent["native"] - spent["machine code"]) / count

    with _stopwatch() as spent:
        ours = torch.compile(model, backend="tilewright", options=options)
        decode(ours, 8, 4)
        eager, _ = decode(model, _PROMPT_TOKENS, _NEW_TOKENS // 4)
        print(f"Eager PyTorch: {1 / eager:.1f} tokens a second\n")
        print("| Lengths | New, tokens a second | Known | Ratio | Our Python a token: new | Known |")
        print("|---|---:|---:|---:|---:|---:|")
        for first in range(_PROMPT_TOKENS, _PROMPT_TOKENS + 3 * _NEW_TOKENS, _NEW_TOKENS):
            (new, new_python), (known, python) = (decode(ours, first, _NEW_TOKENS) for _ in range(2))
            rates = f"{1 / new:.1f} | {1 / known:.1f} | {known / new:.2f}"
            pythons = f"{new_python * 1e3:.2f} ms | {python * 1e3:.2f} ms"
            print(f"| {first} to {first + _NEW_TOKENS - 1} | {rates} | {pythons} |", flush=True)


def sentences(options: dict[str, object]) -> None:
    """Three short requests come before: Dynamo captures fixed sizes, then any length, then any batch."""
    shapes = [(batch, length) for batch in (1, 2, 4, 8) for length in range(8, 129)]
    requests = [_tokens(*shape) for shape in random.Random(0).sample(shapes, _SHAPE_COUNT)]
    with _stopwatch() as spent:
        model = torch.compile(load(MINILM), backend="tilewright", options=options)
        for shape in ((1, 5), (1, 6), (3, 7)):
            model(**_tokens(*shape))
        spent.clear()
        first, *later = (_seconds(lambda: [model(**x) for x in requests]) for _ in range(4))
    first, again = first - spent["machine code"], statistics.median(later)
    eager = _seconds(lambda: [load(MINILM)(**x) for x in requests])
    print(f"| First pass over {_SHAPE_COUNT} shapes | Later pass | Ratio | Eager PyTorch |")
    print("|---:|---:|---:|---:|")
    print(f"| {first * 1e3:.0f} ms | {again * 1e3:.0f} ms | {first / again:.2f} | {eager * 1e3:.0f} ms |")


def _first_call_seconds(model: Model, backend: str, options: dict[str, object]) -> float:
    torch.set_grad_enabled(False)
    module, request = load(model), _tokens(1, 32)
    module(**request)  # reads the weights from disk
    settings = {"options": options} if backend == "tilewright" else {}
    return _seconds(lambda: torch.compile(module, backend=backend, **settings)(**request))


def restart(options: dict[str, object]) -> None:
    """A first call in a new process, after another process has filled the caches."""
    print("| Model | Dynamo alone | Tilewright | Ratio |\n|---|---:|---:|---:|")
    for model in (MINILM, SMOLLM):
        seconds = {}
        for backend in ("tilewright", "eager", "tilewright"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds[backend] = process.submit(_first_call_seconds, model, backend, options).result()
        ours, dynamo = seconds.values()
        print(f"| {model} | {dynamo:.2f} s | {ours:.2f} s | {ours / dynamo:.2f} |", flush=True)


def main() -> None:
    cases = {case.__name__: case for case in (generation, sentences, restart)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--weights", choices=("int8", "int4"))
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    for name in arguments.cases:
        print(f"\n{name}\n")
        cases[name]({"freeze": arguments.freeze or bool(arguments.weights), "weights": arguments.weights})


if __name__ == "__main__":
    main()
