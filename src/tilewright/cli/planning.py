"""`tilewright plan` and `run`."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from tilewright._progress import progress
from tilewright.cli import calls, files, options
from tilewright.cli.terminal import show_json


def plan(
    operator: options.Operator,
    arguments: options.Arguments = None,
    dtype: options.Dtype = "float32",
    target: options.Target = None,
    template: options.Template = None,
    disable: options.Disable = None,
    precision: options.Precision = None,
    tiling: options.Tiling = None,
    source: Annotated[bool, typer.Option("--source", help="Print the LLVM IR or the Ascend C.")] = False,
    dump: Annotated[bool, typer.Option("--dump", help="Print the graph after each pass.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show the kernels that a call would launch, and why each template was or was not chosen.

    Example: tilewright plan layer_norm 8x768 768 768 eps=1e-6 --dtype fp16
    """
    if source + dump + as_json > 1:
        raise tw.ArgumentError("give only one of --source, --dump and --json")
    call = calls.parse(operator, arguments or (), dtype, precision)
    with progress("Planning"):
        planned = call.plan(target, template, disable or (), tiling or ())
        text = planned.source() if source else planned.dump() if dump else str(planned)
    if as_json:
        show_json(planned.to_dict())
    else:
        print(text)


def run(
    operator: options.Operator,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .npy, .npz or .safetensors file.")],
    arguments: options.Arguments = None,
    target: options.Target = None,
    template: options.Template = None,
    disable: options.Disable = None,
    precision: options.Precision = None,
    tiling: options.Tiling = None,
    as_json: options.Json = False,
) -> None:
    """Run an operator on arrays in files, and write its results to a file.

    Example: tilewright run rms_norm x.npy model.safetensors:norm.weight -o y.npy
    """
    files.check_writable(output, files.SUFFIXES)
    with progress("Reading"):
        call = calls.parse(operator, arguments or (), "float32", precision)
    if shapes := call.specs:
        raise tw.ArgumentError(f"{list(shapes[0].shape)} is a shape, and run needs data: name a file")
    with progress("Running"):
        planned = call.plan(target, template, disable or (), tiling or ())
        results = call.run(planned)
    if call.operator is tw.layer_norm and isinstance(results, tuple):
        results = dict(zip(("y", "mean", "var", "rstd"), results, strict=True))
    arrays = _by_name(results)
    if not arrays:
        raise tw.ArgumentError(f"{operator} returns no arrays, so there is nothing to write")
    with progress(f"Writing {output}"):
        files.write(output, arrays)
    if as_json:
        described = {name: {"shape": x.shape, "dtype": str(x.dtype)} for name, x in arrays.items()}
        show_json({"version": 1, "file": str(output), "target": planned.target, "arrays": described})
    else:
        print(f"{output}: " + ", ".join(f"{name} {x.dtype}{list(x.shape)}" for name, x in arrays.items()))


def _by_name(results: object) -> dict[str, files.Array]:
    """The arrays in nested results, each under its keys, fields or positions joined by dots."""
    arrays = {}
    for keys, leaf in _leaves(results, () if isinstance(results, Mapping) else ("result",)):
        if (name := ".".join(keys)) in arrays:
            raise tw.ArgumentError(f"two results would both be named {name!r}: give one another key")
        arrays[name] = np.asarray(leaf)
    return arrays


def _leaves(value: object, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif is_dataclass(value) or isinstance(value, SimpleNamespace):
        value = vars(value)
    elif isinstance(value, tuple | list):
        value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, (*keys, str(key)))
    elif value is not None:
        yield keys, value
