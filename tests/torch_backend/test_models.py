"""Whole models against eager PyTorch. They are small and random, unless TILEWRIGHT_EXHAUSTIVE=1."""

import copy

import pytest
import torch
import transformers
from support import EXHAUSTIVE, needs_torch
from torch.testing import assert_close

from tilewright.torch_backend import record

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": transformers.BertConfig(**SIZES, intermediate_size=64),
    "distilbert/distilgpt2": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.LlamaConfig(
        **SIZES, intermediate_size=64, num_key_value_heads=2, initializer_range=0.2, eos_token_id=None
    ),
}
MINILM, GPT2, SMOLLM = MODELS


def load(name, attention="sdpa", dtype=torch.float32):
    needs_torch("can trace today's transformers")
    kind = transformers.AutoModel if name == MINILM else transformers.AutoModelForCausalLM
    make, source = (kind.from_pretrained, name) if EXHAUSTIVE else (kind.from_config, copy.copy(MODELS[name]))
    return make(source, attn_implementation=attention, dtype=dtype).eval()


def padded_batch():
    ids = torch.randint(3, 100, (2, 19))
    mask = torch.ones_like(ids)
    mask[1, 13:] = 0
    return {"input_ids": ids, "attention_mask": mask, "use_cache": False}


def error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_inference(compiled, name, attention):
    model, batch = load(name, attention), padded_batch()
    with record() as report:
        result = compiled(model)(**batch)[0]
    assert_close(result, model(**batch)[0], rtol=1e-4, atol=2e-4)
    assert not report.in_pytorch


@torch.no_grad()
def test_bfloat16_is_as_accurate_as_eager(compiled):
    model, batch = load(SMOLLM, dtype=torch.bfloat16), padded_batch()
    result, eager = compiled(model)(**batch)[0], model(**batch)[0]
    exact = model.float()(**batch)[0]
    assert result.dtype == torch.bfloat16
    assert error(result, exact) <= 1.2 * error(eager, exact)


def test_greedy_generation_with_a_cache(compiled):
    model, prompt = load(SMOLLM), torch.randint(3, 100, (1, 6))
    if EXHAUSTIVE:
        prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM)(
            "Gravity is", return_tensors="pt"
        ).input_ids
    tokens = 24 if EXHAUSTIVE else 8
    settings = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "use_cache": True}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward, dynamic=EXHAUSTIVE or None)  # None traces fewer symbols
    with record() as report:
        assert torch.equal(model.generate(prompt, **settings), expected)
    assert report.in_tilewright["aten.silu.default"] == tokens * model.config.num_hidden_layers


@torch.no_grad()
def test_decoding_with_a_static_cache_leaves_nothing_to_pytorch(compiled):
    model, ids = load(SMOLLM), torch.randint(3, 100, (1, 10))
    expected, cache = model(ids, use_cache=False).logits, transformers.StaticCache(model.config, 32)
    model(ids[:, :6], past_key_values=cache)
    step = compiled(model)
    with record() as report:
        results = [step(ids[:, [at]], past_key_values=cache).logits for at in range(6, 10)]
    assert_close(torch.cat(results, 1), expected[:, 6:], rtol=1e-4, atol=2e-4)
    assert not report.in_pytorch
    assert not any(runs.calls < len(results) for runs in report.kernels)  # no position has a plan of its own
