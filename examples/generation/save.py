"""Save a language model, with its cache of keys and values, as one plan. serve.py runs it without PyTorch.

python examples/generation/save.py HuggingFaceTB/SmolLM2-135M-Instruct smollm --weights int8
"""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

import tilewright as tw


class Decoder(torch.nn.Module):
    """From some tokens, and how many came before them, to the scores of the next one.

    It suits the models whose layers all attend to the whole text, as Llama's do.
    """

    def __init__(self, model: transformers.PreTrainedModel, context: int, cache_dtype: torch.dtype) -> None:
        super().__init__()
        self.model, config = model, model.config
        shape = 1, config.num_key_value_heads, context + 1, config.head_dim  # export rules out a full buffer
        for layer in range(config.num_hidden_layers):
            for kind in ("keys", "values"):
                self.register_buffer(f"{kind}{layer}", torch.zeros(shape, dtype=cache_dtype))

    def forward(self, tokens: torch.Tensor, past: int) -> torch.Tensor:
        end = past + tokens.shape[0]

        def update(keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object, **__: object) -> tuple:
            """Attention is given only the filled part, so a step costs what the text so far needs."""
            caches = self.get_buffer(f"keys{layer}"), self.get_buffer(f"values{layer}")
            caches[0][:, :, past:end], caches[1][:, :, past:end] = keys, values
            return tuple(cache[:, :, :end].to(keys.dtype) for cache in caches)

        positions = torch.arange(past, end)
        is_visible = torch.arange(end) <= positions[:, None]
        cache = SimpleNamespace(update=update)
        hidden = self.model.model(tokens[None], is_visible[None, None], positions[None], cache)
        return self.model.lm_head(hidden.last_hidden_state[0, -1]).float()


def export(
    model: transformers.PreTrainedModel, context: int, weights: str | None
) -> torch.export.ExportedProgram:
    """Beside quantised weights, a float32 cache would be a large part of what a token reads."""
    cache_dtype = torch.float16 if weights and model.dtype == torch.float32 else model.dtype
    sizes = {"tokens": [torch.export.Dim("tokens", max=context)], "past": torch.export.Dim.DYNAMIC}
    return torch.export.export(
        Decoder(model, context, cache_dtype), (torch.arange(3), 2), dynamic_shapes=sizes
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name on the hub, or its folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in a conversation")
    arguments = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    turn = [{"role": "user", "content": "QUESTION"}]
    prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    chat = {"prompt": prompt, "stop": tokenizer.eos_token_id, "context": arguments.context}
    arguments.folder.mkdir(exist_ok=True)
    (arguments.folder / "chat.json").write_text(json.dumps(chat))
    tokenizer.backend_tokenizer.save(str(arguments.folder / "tokenizer.json"))
    with tw.progress("Saving the plan"):
        plan = tw.plan(export(model, arguments.context, arguments.weights), weights=arguments.weights)
        plan.save(arguments.folder / "plan.safetensors")
