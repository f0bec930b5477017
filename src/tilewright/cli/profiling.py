"""`tilewright profile`."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from tilewright._progress import progress
from tilewright.ascend.chips import find_chip
from tilewright.cli import calls, files, options
from tilewright.cli.against import compare_call, compare_file, summarise_comparison
from tilewright.cli.analysis import Analysis
from tilewright.cli.summary import summarise
from tilewright.cli.terminal import show_json
from tilewright.ir.backend import OPTIMISATIONS
from tilewright.ir.errors import ArgumentError
from tilewright.ir.sizes import dims_of
from tilewright.runtime.files import replacing


class _Variant(NamedTuple):
    """What the planner is asked for."""

    target: object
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
    operator: Annotated[str | None, options.OPERATOR] = None,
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
    against: Annotated[
        Path | None, typer.Option(help="msprof's op_summary.csv. Without an operator, model all that it has.")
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
    if operator is None:
        if against is None or any((template, disable, precision, tiling, compare, html, trace)):
            raise ArgumentError("give an OPERATOR, or else only --against FILE, --target, --exact and --json")
        _profile_file(against, options.chip_for(None, target), exact=exact, as_json=as_json)
        return
    for path in filter(None, (html, trace)):
        files.check_writable(path)
    call = calls.parse(operator, arguments or (), dtype, precision)
    if dims := dims_of(call.args):
        raise ArgumentError(f"a profile is of one size: add {' '.join(f'{dim}=N' for dim in dims)}")
    first = _Variant(options.chip_for(call, target), template, disable or [], tiling or [])
    variants = [first] if compare is None else [first, first.changed(compare)]
    with progress("Modelling"):
        analyses = [Analysis.of(call.plan(*variant), *variant[1:], exact=exact) for variant in variants]
        comparison = None if against is None else compare_call(against, analyses[0])
        if trace:
            with replacing(trace) as draft:
                analyses[0].profile.save_trace(draft)
        if html:
            from tilewright.cli.report import render  # only this needs Jinja, which is slow to import

            with replacing(html) as draft:
                draft.write_text(render(analyses), encoding="utf-8")
    if as_json:
        measured = {} if comparison is None else {"against": [row.to_dict() for row in comparison.rows]}
        show_json({"version": 1, "modelled": True, "profiles": [x.to_dict() for x in analyses], **measured})
        return
    summarise(analyses)
    if comparison is not None:
        summarise_comparison(comparison, analyses[0].plan.target)
    for path in filter(None, (html, trace)):
        print(f"Wrote {path}")


def _profile_file(path: Path, chip: object, *, exact: bool, as_json: bool) -> None:
    with progress("Modelling"):
        comparison = compare_file(path, chip, exact=exact)
    if as_json:
        rows = [row.to_dict() for row in comparison.rows]
        show_json({"version": 1, "modelled": True, "target": str(chip), "profiles": [], "against": rows})
    else:
        summarise_comparison(comparison, chip)
