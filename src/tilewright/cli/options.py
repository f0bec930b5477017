"""The arguments and options that several commands share."""

from typing import Annotated

import typer

from tilewright.ascend.chips import ASCEND950, CHIPS, chip
from tilewright.cli.calls import OPERATORS, Invocation
from tilewright.ir.backend import OPTIMISATIONS
from tilewright.ir.errors import ArgumentError

_CHIPS = f"{', '.join(CHIPS)}, or a part such as Ascend910B3"

OPERATOR = typer.Argument(metavar="OPERATOR", help=f"{', '.join(OPERATORS)}; or FILE.py:FUNCTION.")
Operator = Annotated[str, OPERATOR]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="ARGUMENT",
        show_default=False,
        help="Its arguments, in order or as NAME=VALUE. An array is a shape (8x768, 8,768, '[8, 768]') or a "
        "file (x.npy, model.safetensors:NAME), and may be followed by :DTYPE, :T or :permute=0,2,1.",
    ),
]
Dtype = Annotated[str, typer.Option("--dtype", "-d", help="Of the shapes that name none: fp16, bf16, ...")]
Target = Annotated[
    str | None,
    typer.Option("--target", "-t", help=f"cpu, {_CHIPS}.", show_default="cpu"),
]
Chip = Annotated[str | None, typer.Option("--target", "-t", help=f"{_CHIPS}.", show_default=ASCEND950.name)]
Template = Annotated[str | None, typer.Option(help="Force this template. `plan` lists them.")]
Disable = Annotated[
    list[str] | None, typer.Option(help=f"Turn off an optimisation: {', '.join(OPTIMISATIONS)}.")
]
Precision = Annotated[
    str | None,
    typer.Option(
        help="exact: round every division correctly. fast: take every shortcut within the tolerance. "
        "hf32: round the factors of float32 products to HF32. bfloat16: to bfloat16, on the CPU."
    ),
]
Tiling = Annotated[
    list[str] | None,
    typer.Option(
        help="Force fields of an Ascend kernel's tiling, as in base_m=128,base_n=64. `plan` lists them."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def chip_for(call: Invocation | None, target: str | None) -> object:
    """The target of a command that only makes sense for Ascend."""
    if target is None:
        return ASCEND950 if call is None or str(call.own_target).lower() == "cpu" else call.own_target
    if target.lower() == "cpu":
        raise ArgumentError(f"--target must be an Ascend chip here: {_CHIPS}")
    return chip(target)
