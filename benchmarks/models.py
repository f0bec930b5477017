"""Whole models through `torch.compile`, with real weights.

`python -m benchmarks models` times them. `python -m benchmarks.models` gives each one's time to compile from
cold caches and its peak memory, which need a process to themselves.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import resource
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks import tables
from benchmarks.harness import OURS, Row, Run, Workload

BACKENDS = {OURS: "tilewright", "PyTorch": None, "Inductor": "inductor"}


class Model(NamedTuple):
    name: str
    kind: Any
    dtype: Any = torch.float32

    def __str__(self) -> str:
        return self.name.partition("/")[2] + ("" if self.dtype == torch.float32 else " bfloat16")


MINILM = Model("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)
SMOLLM = Model("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM)
_MODELS = (
    MINILM,
    Model("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    SMOLLM,
    SMOLLM._replace(dtype=torch.bfloat16),
)
_TOKENS = ((1, 32), (4, 128))


@lru_cache(maxsize=1)
def load(model: Model) -> Any:
    transformers.logging.disable_progress_bar()
    return model.kind.from_pretrained(model.name, dtype=model.dtype, use_cache=False).eval()


def _forward(model: Model, tokens: tuple[int, int], contender: str) -> Run:
    module, backend = load(model), BACKENDS[contender]
    if backend is not None:
        module = torch.compile(module, backend=backend, dynamic=False, fullgraph=True)
    ids = torch.randint(1000, 20000, tokens, generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    return lambda: module(input_ids=ids, attention_mask=mask)[0]


def _workload(model: Model, tokens: tuple[int, int]) -> Workload:
    torch.compiler.reset()
    expected = _forward(model, tokens, "PyTorch")().float()
    # In bfloat16, thirty layers of rounding leave eager itself a few per cent from the exact result.
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.1

    def check(name: str, result: Any) -> None:
        if not (result.float() - expected).norm() <= tolerance * expected.norm():
            raise AssertionError(f"{name} gave a wrong result")

    return Workload({name: partial(_forward, model, tokens, name) for name in BACKENDS}, check)


MODELS = [
    Row(f"{model} {tokens[0]}x{tokens[1]}", partial(_workload, model, tokens))
    for model in _MODELS
    for tokens in _TOKENS
]


class FirstCall(NamedTuple):
    seconds: float
    processor_seconds: float  # with those of child processes, such as the C++ compiler
    forward_mib: float  # the most memory that PyTorch's allocator holds for a later call, besides the weights
    process_mib: float  # the most that is resident at any time, compiling included


def _first_call(model: Model, contender: str) -> FirstCall:
    def processor_seconds() -> float:
        return sum(os.times()[:4])

    torch.set_grad_enabled(False)
    forward = _forward(model, _TOKENS[-1], contender)
    start, processor_start = time.perf_counter(), processor_seconds()
    forward()
    times = time.perf_counter() - start, processor_seconds() - processor_start
    process_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    with torch.profiler.profile(profile_memory=True) as profile:
        forward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held_bytes = itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda x: x.start_ns()))
    return FirstCall(*times, max(held_bytes) / 2**20, process_mib)


def cold_starts(rows: str, contenders: Sequence[str]) -> Iterator[str]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool's processor time would go uncounted
    yield "| Model | Contender | First call | Processor time | Peak in a forward pass | Peak of the process |"
    yield "|---|---|---:|---:|---:|---:|"
    for model, contender in itertools.product(_MODELS, contenders):
        if not re.search(rows, str(model)):
            continue
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(
                TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", TILEWRIGHT_CACHE_DIR=f"{cache}/ours"
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                first = process.submit(_first_call, model, contender).result()
        figures = "{:.1f} s | {:.1f} s | {:.1f} MiB | {:.0f} MiB".format(*first)
        yield f"| {model} | {contender} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the models whose names match")
    parser.add_argument("--contenders", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--write", action="store_true", help="put the table in docs/performance.md")
    arguments = parser.parse_args()
    tables.show("cold", cold_starts(arguments.rows, arguments.contenders), is_published=arguments.write)


if __name__ == "__main__":
    main()
