"""A plan's timeline as the data that lanes.js reads. Times are in nanoseconds.

Like blocks share a track, so the page does not grow with their number. A track has, for each pipe, a flat
list of (start, end, kind), counted from its block's start. A core has a list of (start, track, block).
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from tilewright.ascend.ir.program import Program
from tilewright.ascend.model.timing.profile import Track
from tilewright.ascend.model.timing.timeline import Span
from tilewright.cli import units
from tilewright.cli.analysis import UNITS, Analysis, Part
from tilewright.cli.report.listing import Listing


class BarKind(NamedTuple):
    """What a bar stands for."""

    role: Literal["instruction", "latency", "extrapolated"]
    name: str
    """The instruction's, or how busy an extrapolated stretch is."""
    line: int | None = None
    """In its kernel's listing."""
    moved_bytes: int = 0


class _Bar(NamedTuple):
    start_cycles: float
    end_cycles: float
    kind: BarKind


class _Timeline:
    def __init__(self) -> None:
        self.end_ns = 0.0
        self.kinds: dict[BarKind, int] = {}
        self.kernels: list[dict[str, object]] = []
        self.tracks: list[dict[str, object]] = []
        self.blocks_by_core: dict[str, list[tuple[float, int, int]]] = defaultdict(list)

    def add(self, part: Part, listing: Listing) -> None:
        """The next kernel. Its blocks are dealt to the cores in turn."""
        names = [f"{kind} {core}" for kind in part.kernel.launch.program.parts for core in range(part.cores)]
        running_ns = self.end_ns + 1e3 * part.profile.launch_us
        free_ns = dict.fromkeys(names, running_ns)
        tracks = list(enumerate(part.profile.tracks, len(self.tracks)))
        blocks = sorted((block, n, track) for n, track in tracks for block in track.blocks)
        for block, number, track in blocks:
            core = f"{track.core} {block % part.cores}"
            self.blocks_by_core[core].append((round(free_ns[core], 1), number, block))
            free_ns[core] += _length_ns(track)
        for _, track in tracks:
            pipes = self._flat_bars(track, listing)
            self.tracks.append({"kernel": part.number, "ns": _length_ns(track), "pipes": pipes})
        start_ns, self.end_ns = self.end_ns, self.end_ns + 1e3 * part.profile.time_us
        self.kernels.append(
            {
                "template": part.kernel.template,
                "from": start_ns,
                "running": running_ns,
                "to": self.end_ns,
                "cores": names,
                "lastToFinish": max(names, key=free_ns.__getitem__),
            }
        )

    def _flat_bars(self, track: Track, listing: Listing) -> dict[str, list[float]]:
        spans: dict[str, list[Span]] = defaultdict(list)
        for span in track.spans():
            if span.step is not None or span.pipe.name in spans:  # else the pipe only waits, or issues
                spans[span.pipe.name].append(span)
        cycle_ns = 1e3 * track.cycle_us
        pipes: dict[str, list[float]] = defaultdict(list)
        for pipe in spans:
            for start, end, kind in _bars(spans[pipe], listing):
                number = self.kinds.setdefault(kind, len(self.kinds))
                pipes[pipe] += round(start * cycle_ns, 1), round(end * cycle_ns, 1), number
        return pipes


def timeline(analysis: Analysis, listings: Mapping[Program, Listing]) -> dict[str, object]:
    result = _Timeline()
    for part in analysis.parts:
        result.add(part, listings[part.kernel.launch.program])
    return {
        "ns": result.end_ns,
        "pipes": list(UNITS),
        "kinds": list(result.kinds),
        "kernels": result.kernels,
        "tracks": result.tracks,
        "cores": [{"name": name, "blocks": blocks} for name, blocks in result.blocks_by_core.items()],
    }


def _length_ns(track: Track) -> float:
    return 1e3 * track.cycle_us * track.cycles


def _bars(spans: Sequence[Span], listing: Listing) -> Iterator[_Bar]:
    """One pipe's. It counts as busy until its results can be used, so that wait has a bar too."""
    usable_cycles = 0.0
    for span, following in zip_longest(spans, spans[1:]):
        start, end, step = span.start, span.end, span.step
        if step is None or step.site is None:
            yield _Bar(start, end, BarKind("extrapolated", f"busy for {units.share(span.busy, end - start)}"))
            continue
        instruction = step.site.instruction
        line = listing.line_numbers.get(instruction)
        yield _Bar(start, end, BarKind("instruction", instruction.name, line, step.cost.moved_bytes))
        usable_cycles = max(usable_cycles, span.usable)
        if (stop := min(usable_cycles, following.start) if following else usable_cycles) > end:
            yield _Bar(end, stop, BarKind("latency", instruction.name, line))
