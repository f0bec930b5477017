"""The serving examples, as a user runs them, on small random models."""

import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = [f"w{number}" for number in range(64)]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """What an example's server prints, in a process that cannot import PyTorch."""

    def save_and_serve(example, model, options, *request):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "w0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, eos_token="w63", chat_template="w1 {{ messages[0].content }} w2"
        )
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "model")
        monkeypatch.setattr(
            sys, "argv", ["save.py", str(tmp_path / "model"), str(tmp_path / "saved"), *options]
        )
        runpy.run_path(str(EXAMPLES / example / "save.py"), run_name="__main__")
        return run_python(f"""
            import runpy, sys
            sys.modules["torch"], sys.argv[1:] = None, {[str(tmp_path / "saved"), *request]!r}
            runpy.run_path({str(EXAMPLES / example / "serve.py")!r})
        """)

    return save_and_serve


@torch.no_grad()
def test_embeddings(served):
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    sentences = [[5, 6, 7, 8, 9], [5, 6], [30, 7, 41]]
    vectors = torch.stack([model(torch.tensor([ids]))[0][0].mean(0) for ids in sentences])
    lines = served("embeddings", model, [], *(" ".join(WORDS[x] for x in ids) for ids in sentences))
    expected = torch.cosine_similarity(vectors, vectors[:1]).tolist()
    assert [float(line.split()[0]) for line in lines.splitlines()] == pytest.approx(expected, abs=2e-4)


def test_generation_gives_eagers_tokens(served):
    config = transformers.LlamaConfig(
        **SIZES, num_key_value_heads=2, tie_word_embeddings=True, eos_token_id=63
    )
    model = transformers.LlamaForCausalLM(config).eval()
    answer = model.generate(torch.tensor([[1, 7, 8, 9, 2]]), max_length=20, do_sample=False)[0, 5:]
    assert len(set(answer.tolist())) > 4
    text = served("generation", model, ["--context", "20"], "w7 w8 w9")
    assert text.split() == [WORDS[token] for token in answer if token != 63]
