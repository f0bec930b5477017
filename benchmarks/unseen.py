"""Requests that the process has not seen, through `torch.compile`: `python -m benchmarks.unseen`."""

import argparse
import multiprocessing
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks import tables
from benchmarks.harness import keep_freed_memory
from benchmarks.models import MINILM, SMOLLM, Model, load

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
    """Adds up the seconds in compiled graphs, and in the native calls and the compilations among those.

    The ranges that an earlier process has planned are hidden from this one.
    """
    from tilewright.cpu import backend
    from tilewright.cpu.jit import code_cache
    from tilewright.cpu.runtime.native import Runtime
    from tilewright.torch_backend.caching import StoredGraph

    seconds, bind, kept, salt = Counter[str](), Runtime.bind, backend.kept, os.urandom(8)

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
        mock.patch.object(backend, "kept", lambda name, plan: kept((name, salt), plan)),
    ):
        yield seconds


def _twice(spent: Counter[str], calls: Iterable[Sequence[Callable[[], object]]]) -> list[tuple[float, float]]:
    """Each new request, and at once its known twin, so that the machine's moods fall on both alike.

    For either kind, the seconds in all and those in our Python. Neither counts the making of machine code.
    """
    totals = np.zeros((2, 2))
    for pair in calls:
        for total, call in zip(totals, pair, strict=True):
            spent.clear()
            total += _seconds(call), spent["graphs"] - spent["native"]
            total -= spent["machine code"]
    return totals.tolist()  # type: ignore[no-any-return]


def decoding(options: dict[str, object]) -> Iterator[str]:
    """The second row enters a new range of lengths, and so is planned."""
    model = load(SMOLLM)
    step = torch.compile(model, backend="tilewright", options=options)

    def decoders(prompt_tokens: int) -> list[Callable[[], object]]:
        prompt, cache = _tokens(1, prompt_tokens)["input_ids"], transformers.DynamicCache(config=model.config)
        model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
        token = _tokens(1, 1)["input_ids"]
        return [partial(step, token, past_key_values=x, use_cache=True) for x in (cache, deepcopy(cache))]

    yield "| SmolLM2's lengths | New, tokens a second | Known | Ratio | Our Python a token: new | Known |"
    yield "|---|---:|---:|---:|---:|---:|"
    with _stopwatch() as spent:
        _twice(spent, [decoders(8)] * 2 + [decoders(100)])  # Dynamo captures one length, and then any
        for first, last in ((160, 223), (224, 287)):
            count = last + 1 - first
            (new, new_python), (known, python) = _twice(spent, [decoders(first)] * count)
            rates = f"{count / new:.1f} | {count / known:.1f} | {known / new:.3f}"
            pythons = f"{new_python / count * 1e3:.2f} ms | {python / count * 1e3:.2f} ms"
            yield f"| {first} to {last} | {rates} | {pythons} |"


def sentences(options: dict[str, object]) -> Iterator[str]:
    """Three short requests come before: Dynamo captures fixed sizes, then any length, then any batch."""
    shapes = [(batch, length) for batch in (1, 2, 4, 8) for length in range(8, 129)]
    requests = [_tokens(*shape) for shape in random.Random(0).sample(shapes, _SHAPE_COUNT)]
    with _stopwatch() as spent:
        model = torch.compile(load(MINILM), backend="tilewright", options=options)
        for shape in ((1, 5), (1, 6), (3, 7)):
            model(**_tokens(*shape))
        (first, _), (again, _) = _twice(spent, ([partial(model, **x)] * 2 for x in requests))
    eager = _seconds(lambda: [load(MINILM)(**x) for x in requests])
    yield f"| MiniLM's first pass over {_SHAPE_COUNT} shapes | Second pass | Ratio | Eager PyTorch |"
    yield "|---:|---:|---:|---:|"
    yield f"| {first * 1e3:.0f} ms | {again * 1e3:.0f} ms | {first / again:.2f} | {eager * 1e3:.0f} ms |"


def _first_call_seconds(model: Model, backend: str, options: dict[str, object]) -> float:
    torch.set_grad_enabled(False)
    module, request = load(model), _tokens(1, 32)
    module(**request)  # reads the weights from disk
    settings = {"options": options} if backend == "tilewright" else {}
    return _seconds(lambda: torch.compile(module, backend=backend, **settings)(**request))


def restart(options: dict[str, object]) -> Iterator[str]:
    """A first call in a new process, after another process has filled the caches."""
    yield "| A second process's first call | Dynamo alone | Tilewright | Ratio |"
    yield "|---|---:|---:|---:|"
    for model in (MINILM, SMOLLM):
        seconds = {}
        for backend in ("tilewright", "eager", "tilewright"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds[backend] = process.submit(_first_call_seconds, model, backend, options).result()
        ours, dynamo = seconds.values()
        yield f"| {model} | {dynamo:.2f} s | {ours:.2f} s | {ours / dynamo:.2f} |"


def main() -> None:
    cases = {case.__name__: case for case in (decoding, sentences, restart)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unseen", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--weights", choices=("int8", "int4"))
    parser.add_argument("--write", action="store_true", help="put the tables in docs/performance.md")
    arguments = parser.parse_args()
    options = {"freeze": arguments.freeze or bool(arguments.weights), "weights": arguments.weights}
    if arguments.write and options["freeze"]:
        parser.error("--write publishes the default options")
    keep_freed_memory()
    torch.set_grad_enabled(False)
    for name in arguments.cases:
        tables.show(name, cases[name](options), is_published=arguments.write)


if __name__ == "__main__":
    main()
