"""A profile in the terminal: its figures, its kernels by time, and the advice last."""

from collections.abc import Callable, Mapping, Sequence

from rich.table import Table

from tilewright.cli import units
from tilewright.cli.analysis import Analysis, busy_times_us, path_name
from tilewright.cli.terminal import show, table

_KERNELS_SHOWN = 20


def summarise(analyses: Sequence[Analysis]) -> None:
    print(analyses[0].call)
    if any(analysis.parts for analysis in analyses):
        show(_figures(analyses))
    for analysis in analyses:
        if len(analysis.parts) > 1:
            show(_kernels(analysis))
        if len(analysis.parts) > max(len(analysis.profile.operators), _KERNELS_SHOWN):
            show(_operators(analysis))
    for analysis in analyses:
        print(f"{analysis.label}: {analysis.bottleneck.explanation}", *analysis.caveats, sep="\n  ")


def _figures(analyses: Sequence[Analysis]) -> Table:
    """A column for each plan."""
    results = table("Modelled, not measured", "", *(f">{analysis.label}" for analysis in analyses))

    def add(
        name: Callable[[str], str], columns: Sequence[Mapping[str, float]], spell: Callable[[float], str]
    ) -> None:
        for key in dict.fromkeys(key for column in columns for key in column):
            results.add_row(name(key), *(spell(column[key]) if key in column else "" for column in columns))
        results.add_section()

    profiles = [analysis.profile for analysis in analyses]
    times = (units.duration(p.time_us) + ("" if p.is_exact else ", extrapolated") for p in profiles)
    results.add_row("Time", *times, end_section=True)
    busy = [busy_times_us(profile) for profile in profiles]
    add(lambda unit: unit if unit == "Launch" else f"{unit} busy", busy, units.duration)
    add(path_name, [profile.traffic for profile in profiles], units.size)
    add(str, [profile.instructions for profile in profiles], "{:,}".format)
    return results


def _kernels(analysis: Analysis) -> Table:
    results = table(analysis.label, ">Kernel", "Template", ">Time", ">Share", "Bound by", ">Cores", "Work")
    parts, total_us = analysis.longest_first, analysis.profile.time_us

    def cost(time_us: float) -> tuple[str, str]:
        return units.duration(time_us), units.share(time_us, total_us)

    for part in parts[:_KERNELS_SHOWN]:
        results.add_row(
            str(part.number),
            part.kernel.template,
            *cost(part.profile.time_us),
            part.bottleneck.unit or "waiting",
            part.cores_in_words,
            part.work,
        )
    if rest := parts[_KERNELS_SHOWN:]:
        results.add_row("", f"{len(rest):,} more", *cost(sum(part.profile.time_us for part in rest)))
    return results


def _operators(analysis: Analysis) -> Table:
    """For a model, whose layers repeat the same few kernels."""
    results = table(f"{analysis.label}, by operator", ">Launches", ">Time", ">Share", "Operator")
    for x in analysis.profile.operators:
        share = units.share(x.time_us, analysis.profile.time_us)
        results.add_row(f"{x.launches:,}", units.duration(x.time_us), share, str(x))
    return results
