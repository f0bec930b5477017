"""The models in PyTorch, and each engine's file of them. A file is made once, by the engine's own tools."""

import random
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

import tilewright as tw
from benchmarks.indexed import Recommender
from benchmarks.serving import CONTEXT, FOLDER, LLAMA_CPP, ONNX_RUNTIME, OPENVINO, SAVED
from examples.generation import save as generation

MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PRETRAINED = {
    "MiniLM": MINILM,
    "ViT-base": "google/vit-base-patch16-224",
    "Whisper-tiny": "openai/whisper-tiny",
}
_PRECISIONS = {"float32": None, "bfloat16": "bfloat16"}

Request = tuple[Any, ...]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# Otherwise `dynamic=True` makes each float attribute a variable, and then captures the model a second time.
torch._dynamo.config.specialize_float = True


class _Served(torch.nn.Module):
    """Tensors go in, and one comes out."""

    def __init__(self, model: torch.nn.Module, run: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._run(self.model, *inputs)


class _SummedRows(torch.nn.Module):
    """PyTorch exports an embedding bag to ONNX as a loop over the bags, which is many times slower."""

    def __init__(self, bag: torch.nn.EmbeddingBag) -> None:
        super().__init__()
        self.weight = bag.weight

    def forward(self, indices: torch.Tensor, offsets: None) -> torch.Tensor:
        return torch.nn.functional.embedding(indices, self.weight).sum(1)


def encoder(row: str, engine: str = SAVED) -> torch.nn.Module:
    name = row.split()[0]
    torch.manual_seed(0)
    if name == "Recommender":
        model = Recommender()
        if engine == ONNX_RUNTIME:
            model.bags = torch.nn.ModuleList(map(_SummedRows, model.bags))
        return _Served(model, lambda model, *inputs: model(*inputs, None)).eval()
    settings = {} if name == "Whisper-tiny" else {"add_pooling_layer": False}
    model = transformers.AutoModel.from_pretrained(_PRETRAINED[name], dtype=torch.float32, **settings)
    return _Served(model.encoder if name == "Whisper-tiny" else model, lambda model, *x: model(*x)[0]).eval()


def requests(row: str) -> list[Request]:
    """One pass of a row."""
    generator = np.random.default_rng(0)

    def sentences(batch: int, tokens: int) -> Request:
        lengths = np.append(tokens, generator.integers(tokens // 2, tokens + 1, batch - 1))
        return generator.integers(1000, 20000, (batch, tokens)), (np.arange(tokens) < lengths[:, None]) * 1

    match row.split():
        case ["MiniLM", count, "shapes"]:
            shapes = [(batch, tokens) for batch in (1, 2, 3, 4) for tokens in range(8, 64)]
            return [sentences(*shape) for shape in random.Random(0).sample(shapes, int(count))]
        case ["MiniLM", shape]:
            return [sentences(*map(int, shape.split("x")))]
        case ["Recommender", batch]:
            dense = generator.standard_normal((int(batch), 13), np.float32)
            return [(dense, generator.integers(0, 20_000, (26, int(batch), 8)))]
    return [
        (generator.standard_normal((1, 3, 224, 224) if row == "ViT-base" else (1, 80, 3000), np.float32),)
    ]


def write_reference(row: str, path: Path) -> None:
    """The requests, each followed by eager's float32 answer."""
    model = encoder(row)
    with torch.no_grad():
        cases = [(*x, model(*map(torch.from_numpy, x)).numpy()) for x in requests(row)]
    np.savez(path, **{f"{n} {m}": x for n, case in enumerate(cases) for m, x in enumerate(case)})


def write_encoder(row: str, engine: str, width: str, path: Path) -> None:
    """Every engine is told the sizes, unless the row has many."""
    model, (first, *others) = encoder(row, engine), requests(row)
    example, sizes = tuple(map(torch.from_numpy, first)), None
    if others:
        example = tuple(torch.ones(2, 8, dtype=torch.long) for _ in first)
        sizes = ([torch.export.Dim("batch", max=1024), torch.export.Dim("tokens", max=512)],) * 2
    if engine == OPENVINO:
        import openvino

        shapes = [[-1, -1] if others else list(x.shape) for x in example]
        converted = openvino.convert_model(model, example_input=example, input=shapes)
        openvino.save_model(converted, path, compress_to_fp16=False)
        return
    exported = torch.export.export(model, example, dynamic_shapes=sizes and (sizes,))
    if engine == SAVED:
        tw.plan(exported, precision=_PRECISIONS[width]).save(path)
    else:
        torch.onnx.export(exported, f=path, verbose=False)


def language_model(width: str) -> Any:
    dtype = torch.bfloat16 if width == "bfloat16" else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)


def write_text(path: Path) -> None:
    """The fixed text's tokens, eager's scores after each, and its greedy answer to the first 256."""
    text = Path(__file__).with_name("text.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM)(text, return_tensors="pt").input_ids[:, :512]
    model = language_model("float32")
    with torch.no_grad():
        scores = model(tokens).logits[0].log_softmax(-1)
    answer = model.generate(tokens[:, :256], max_new_tokens=64, do_sample=False, eos_token_id=None)[0, 256:]
    np.savez(path, tokens=tokens[0].numpy(), scores=scores.numpy(), answer=answer.numpy())


def write_decoder(engine: str, width: str, path: Path) -> None:
    if engine == SAVED:
        weights = width if width.startswith("int") else None
        tw.plan(generation.export(language_model(width), CONTEXT, weights), weights=weights).save(path)
    elif engine == OPENVINO:
        _write_openvino_decoder(width, path)
    elif engine == LLAMA_CPP:
        _write_gguf(width, path)
    else:
        import onnxruntime_genai

        builder = Path(onnxruntime_genai.__path__[0], "models", "builder.py")
        precision, source = width.replace("float", "fp"), FOLDER / "SmolLM2"
        if not source.exists():
            language_model("float32").save_pretrained(source)
            transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(source)
        options = ["-i", source, "-o", path, "-p", precision, "-e", "cpu", "-c", FOLDER / "scratch"]
        subprocess.run([sys.executable, builder, *options], check=True, stdout=subprocess.DEVNULL)


def _write_gguf(width: str, path: Path) -> None:
    import llama_cpp

    if not (source := path.with_name("SmolLM2-float32.gguf")).exists():
        _write_float32_gguf(source)
    if width != "float32":
        settings = llama_cpp.llama_model_quantize_default_params()
        kind = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}[width]
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), settings):
            raise RuntimeError(f"llama.cpp could not write {path}")


def _write_float32_gguf(path: Path) -> None:
    import gguf

    config = (model := language_model("float32")).config
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.model.layers)),
    )
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.named_parameters():
        array = weight.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # it rotates neighbours, and not a head's two halves
            array = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), array.reshape(weight.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _GrowingCache(torch.nn.Module):
    """A decoder that takes each layer's keys and values, and gives them back longer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        present: list[torch.Tensor] = []

        def update(*new: Any, **_: object) -> list[torch.Tensor]:
            present.extend([torch.cat([past[len(present) + n], new[n]], 2) for n in (0, 1)])
            return present[-2:]

        is_visible = torch.arange(past[0].shape[2] + tokens.shape[1]) <= positions[:, None, :, None]
        mask = torch.where(is_visible, 0, torch.finfo(torch.float16).min).float()
        hidden = self.model.model(tokens, mask, positions, SimpleNamespace(update=update))[0]
        return self.model.lm_head(hidden[:, -1:]), *present


def _write_openvino_decoder(width: str, path: Path) -> None:
    import openvino

    if not (source := path.with_name("SmolLM2-float32.xml")).exists():
        _write_stateful_decoder(source)
    if width != "float32":
        import nncf

        mode, group = {"int8": ("int8_asym", None), "int4": ("int4_sym", 32)}[width]
        model = nncf.compress_weights(
            openvino.Core().read_model(source), mode=nncf.CompressWeightsMode(mode), group_size=group
        )
        openvino.save_model(model, path, compress_to_fp16=False)


def _write_stateful_decoder(path: Path) -> None:
    """The caches become variables that are gathered by beam: its attention kernel takes that form."""
    import openvino
    from openvino import opset13 as ops

    model = language_model("float32")
    heads, depth, count = model.config.num_key_value_heads, model.config.head_dim, 2 * len(model.model.layers)
    example = torch.arange(3)[None], torch.arange(4, 7)[None], *torch.zeros(count, 1, heads, 4, depth)
    shapes = [[-1, -1]] * 2 + [[-1, heads, -1, depth]] * count
    converted = openvino.convert_model(_GrowingCache(model), example_input=example, input=shapes)
    (tokens, positions, *pasts), (scores, *presents) = converted.get_parameters(), converted.get_results()
    beam, sinks = ops.parameter([-1], np.int32), []
    empty = ops.concat(
        [ops.gather(ops.shape_of(tokens), [0], 0), ops.constant(np.array([heads, 0, depth]))], 0
    )
    for number, (past, present) in enumerate(zip(pasts, presents, strict=True)):
        about = openvino.op.util.VariableInfo()
        about.data_shape, about.data_type, about.variable_id = (
            past.partial_shape,
            past.element_type,
            str(number),
        )
        variable = openvino.op.util.Variable(about)
        kept = ops.read_value(ops.broadcast(np.float32(0), empty), variable)
        past.output(0).replace(ops.gather(kept, beam, 0).output(0))
        sinks.append(ops.assign(present.input_value(0).node, variable))
    openvino.save_model(
        openvino.Model([scores], sinks, [tokens, positions, beam]), path, compress_to_fp16=False
    )


def compiled_encoder(row: str, width: str) -> Callable[..., Any]:
    is_varied = len(requests(row)) > 1
    options = {"freeze": True, "precision": _PRECISIONS[width]}
    model = torch.compile(encoder(row), backend="tilewright", dynamic=is_varied, options=options)
    torch.set_grad_enabled(False)
    return lambda *arrays: model(*map(torch.from_numpy, arrays)).numpy()


def compiled_generate(width: str, watch: Callable[[], None]) -> Callable[[Any, int], Any]:
    """`generate` for a prompt and a count of tokens. `watch` is called as each is chosen."""
    model, options = (
        language_model(width),
        {"weights": width} if width.startswith("int") else {"freeze": True},
    )
    model.forward = torch.compile(model.forward, backend="tilewright", dynamic=True, options=options)

    def watched(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        watch()
        return scores

    settings = {"do_sample": False, "eos_token_id": None, "logits_processor": [watched]}
    return lambda prompt, count: model.generate(
        torch.from_numpy(prompt)[None], max_new_tokens=count, **settings
    )[0, -count:]
