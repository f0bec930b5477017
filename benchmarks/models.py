"""Whole models through `torch.compile`, with real weights.

`python -m benchmarks models` times them. `python -m benchmarks.models` gives each one's time to compile from
cold caches and its peak memory, which need a process to themselves.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.harness import OURS, Row, Run, Workload

BACKENDS = {OURS: "tilewright", "PyTorch": None, "Inductor": "inductor"}


class Model(NamedTuple):
    name: str
    kind: Any
    dtype: Any = torch.float32

    def __str__(self) -> str:
        return self.name.partition("/")[2] + ("" if self.dtype == torch.float32 else " bfloat16")


_MODELS = (
    Model("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    Model("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    Model("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    Model("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM, torch.bfloat16),
)
_TOKENS = ((1, 32), (4, 128))


@lru_cache(maxsize=1)
def _load(model: Model) -> Any:
    transformers.logging.disable_progress_bar()
    return model.kind.from_pretrained(model.name, dtype=model.dtype, use_cache=False).eval()


def _forward(model: Model, tokens: tuple[int, int], contender: str) -> Run:
    module, backend = _load(model), BACKENDS[contender]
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
