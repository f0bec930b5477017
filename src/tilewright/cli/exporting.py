"""`tilewright export`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tilewright as tw
from tilewright._progress import progress
from tilewright.api.exporting import modest_sizes
from tilewright.cli import calls, designs, options, spelling, units
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import dims_of, substituted


def export(
    operator: options.Operator,
    output: Annotated[Path, typer.Option("--output", "-o", help="The export's folder.")],
    arguments: options.Arguments = None,
    form: Annotated[
        str, typer.Option(help="project: a plain library. operator: a CANN custom-operator package.")
    ] = "project",
    dim: Annotated[
        list[str] | None,
        typer.Option(help="NAME, NAME=MAX or NAME=MIN..MAX: an extent that each call chooses."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype", "-d", help="Of the shapes that name none. An operator takes several: fp16,bf16."
        ),
    ] = None,
    target: options.Chip = None,
    template: options.Template = None,
    disable: options.Disable = None,
    precision: options.Precision = None,
    tiling: options.Tiling = None,
    ranges: Annotated[
        int | None, typer.Option(min=1, help="The most ranges of sizes for a plan to have.")
    ] = None,
    inner_axes: Annotated[
        str | None,
        typer.Option(help="An operator takes any batch axes before so many last axes of each input."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The prefix of its files and symbols.")] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Make up data for arrays given as shapes.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist.")] = False,
) -> None:
    """Write an Ascend C project or operator. Given data, it has the results that its host program must find.

    Example: tilewright export softmax 64x1000:fp16 --sample -o softmax

    These designs are whole operators: broadcast_to, view_copy, layer_norm, and batch_matmul MxK KxN.
    """
    words, dims = arguments or (), spelling.dimensions(dim or ())
    dtypes = [*dict.fromkeys(filter(None, re.split(r"[,\s]+", spelling.normalised(dtype or ""))))]
    if len(dtypes) > 1 and form != "operator":
        raise tw.ArgumentError("a project has one --dtype; --form operator takes several")
    inner = None if inner_axes is None else spelling.value(inner_axes)
    with progress("Exporting"):
        if design := designs.named(operator, bool(words)) if form == "operator" else None:
            if template or disable or precision or tiling or inner_axes:
                raise tw.ArgumentError(
                    f"the design {design} takes only --dim, --dtype, --ranges and --target"
                )
            matrices = calls.parse("matmul", words, "float32", dims=dims).args if words else ()
            wishes = designs.Wishes(
                options.chip_for(None, target), [*map(spelling.dtype, dtypes)], ranges, matrices
            )
            plans, args, inner = designs.DESIGNS[design](wishes)
            call, name, sample = calls.Invocation(tw.Plan, args, {}), name or design, True
        else:
            call, *more = (calls.parse(operator, words, x, precision, dims) for x in dtypes or ["float32"])
            chip = options.chip_for(call, target)
            plans = [x.plan(chip, template, disable or (), tiling or ()) for x in (call, *more)]
            plans = [plan.with_ranges(ranges) if ranges else plan for plan in plans]
        call = _with_random_data(call) if sample else call
        data = (None, None) if call.specs else (call.args, call.kwargs)
        try:
            plans[0].export(
                output, *data, name=name, overwrite=overwrite, form=form, others=plans[1:], inner_axes=inner
            )
        except FileExistsError as error:
            raise tw.ArgumentError(str(error).replace("overwrite=True", "--overwrite")) from None
    has_data = "without data to check it on; --sample adds some" if call.specs else "with data to check it on"
    print(f"{output}: {_contents(plans, form, bool(dims))} for {plans[0].target}, {has_data}")


def _contents(plans: Sequence[tw.Plan], form: str, has_dims: bool) -> str:
    if form == "operator":
        return f"an operator of {units.count(len(plans), 'plan')}"
    return "a project" if has_dims else units.count(len(plans[0].kernels), "kernel")


def _with_random_data(call: calls.Invocation) -> calls.Invocation:
    generator = np.random.default_rng(0)

    def fill(value: Any) -> Any:
        if not isinstance(value, Layout):
            return value
        start, stop = value.byte_range
        count = ceil_div(stop - start, value.dtype.itemsize)
        is_integer = value.dtype.kind in "biu"
        data = (
            generator.integers(0, 100, count) if is_integer else generator.standard_normal(count, np.float32)
        )
        return np.ndarray(value.shape, value.dtype, data.astype(value.dtype), -start, value.strides)

    args, kwargs = substituted(arguments := (call.args, call.kwargs), modest_sizes(dims_of(arguments)))
    return replace(call, args=tuple(map(fill, args)), kwargs={name: fill(x) for name, x in kwargs.items()})
