"""Save a sentence encoder, pooling included, as one plan. serve.py runs it without PyTorch.

python examples/embeddings/save.py sentence-transformers/all-MiniLM-L6-v2 minilm
"""

import argparse
from pathlib import Path

import torch
import transformers

import tilewright as tw


class Embedder(torch.nn.Module):
    """The mean of a sentence's token vectors, at unit length."""

    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        vectors = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state.float()
        return torch.nn.functional.normalize((vectors * mask[..., None]).sum(1))


def export(encoder: transformers.PreTrainedModel) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch", max=1024)
    tokens = torch.export.Dim("tokens", max=encoder.config.max_position_embeddings)
    example = torch.ones(2, 8, dtype=torch.long), torch.ones(2, 8, dtype=torch.long)
    return torch.export.export(Embedder(encoder), example, dynamic_shapes=[(batch, tokens)] * 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name on the hub, or its folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()

    encoder = transformers.AutoModel.from_pretrained(arguments.model, dtype=arguments.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(encoder.config.max_position_embeddings)
    arguments.folder.mkdir(exist_ok=True)
    tokenizer.save(str(arguments.folder / "tokenizer.json"))
    with tw.progress("Saving the plan"):
        tw.plan(export(encoder)).save(arguments.folder / "plan.safetensors")
