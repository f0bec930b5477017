"""`tilewright profile`."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tilewright.ascend.chips import Chip, find_chip
from tilewright.cli import calls, files, options
from tilewright.cli.analysis import Analysis
from tilewright.cli.summary import summarise
from tilewright.cli.terminal import show_json, working
from tilewright.ir.backend import OPTIMISATIONS


class _Variant(NamedTuple):
    """What the planner is asked for."""

    target: Chip | str
    template: str | None
    disabled: list[str]
    tiling: list[str]

    def changed(self, change: str) -> "_Variant":
        if change in OPTIMISATIONS:
            return self._replace(disabled=[*self.disabled, change])
        if "=" in change:
            return self._replace(tiling=[*self.tiling, change])
        return self._replace(target=change) if find_chip(change) else self._replace(template=change)


def profile(
    operator: options.Operator,
    arguments: options.Arguments = None,
    dtype: options.Dtype = "float32",
    target: options.Chip = None,
    template: options.Template = None,
    disable: options.Disable = None,
    precision: options.Precision = None,
    tiling: options.Tiling = None,
    compare: Annotated[
        str | None,
        typer.Option(
            help="Show a second plan beside it: a template, a chip, a tiling, or an optimisation to drop."
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained page with the timeline.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write the first plan's timeline for Perfetto.")] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Extrapolate nothing, however long it takes.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Model a call's time on an Ascend chip, and say what limits it. It needs no data.

    Example: tilewright profile contiguous 4096x4096:fp16:T --compare linear --html report.html
    """
    for path in filter(None, (html, trace)):
        files.check_writable(path)
    call = calls.parse(operator, arguments or (), dtype, precision)
    first = _Variant(options.chip_for(call, target), template, disable or [], tiling or [])
    variants = [first] if compare is None else [first, first.changed(compare)]
    with working("Modelling"):
        analyses = [Analysis.of(call.plan(*variant), *variant[1:], exact=exact) for variant in variants]
        if trace:
            with files.replacing(trace) as draft:
                analyses[0].profile.save_trace(draft)
        if html:
            from tilewright.cli.report import render  # only this needs Jinja, which is slow to import

            with files.replacing(html) as draft:
                draft.write_text(render(analyses), encoding="utf-8")
    if as_json:
        show_json({"version": 1, "modelled": True, "profiles": [each.to_dict() for each in analyses]})
        return
    summarise(analyses)
    for path in filter(None, (html, trace)):
        print(f"Wrote {path}")
