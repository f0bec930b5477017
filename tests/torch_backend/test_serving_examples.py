"""The serving examples, run as a user runs them, on small random models and against transformers itself."""

import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import needs_torch

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(62))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture
def run(monkeypatch, capsys):
    needs_torch("records an export's conditions")

    def script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return script


def published(make, config, folder):
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    tokenizer.chat_template = "w0 {{ messages[0].content }} w1"
    tokenizer.save_pretrained(folder)
    (model := make(config).eval().requires_grad_(False)).save_pretrained(folder)
    return model, tokenizer


def test_embeddings_are_those_of_each_sentence_alone(run, tmp_path):
    config = transformers.BertConfig(**SIZES, num_hidden_layers=1, max_position_embeddings=16)
    model, tokenizer = published(transformers.BertModel, config, tmp_path / "model")
    sentences = "w3 w4 w5", "w6", "w3 w9 w9 w8 w7 w20"
    run("embeddings/save.py", tmp_path / "model", tmp_path / "served")
    lines = run("embeddings/serve.py", tmp_path / "served", *sentences).splitlines()
    vectors = torch.cat([model(torch.tensor([tokenizer.encode(x)]))[0].mean(1) for x in sentences])
    expected = torch.cosine_similarity(vectors, vectors[:1]).tolist()
    assert [float(line.split()[0]) for line in lines] == pytest.approx(expected, abs=2e-4)


def test_generation_gives_eagers_tokens_until_the_context_is_full(run, tmp_path):
    config = transformers.LlamaConfig(
        **SIZES, num_hidden_layers=2, num_key_value_heads=2, initializer_range=0.2
    )
    model, tokenizer = published(transformers.LlamaForCausalLM, config, tmp_path / "model")
    run("generation/save.py", tmp_path / "model", tmp_path / "served", "--context", 12)
    answer = run("generation/serve.py", tmp_path / "served", "w5 w6 w7")
    prompt = torch.tensor([tokenizer.encode("w0 w5 w6 w7 w1")])
    expected = model.generate(prompt, max_length=12, do_sample=False, eos_token_id=None)[0, 5:]
    assert answer.split() == tokenizer.convert_ids_to_tokens(expected)
