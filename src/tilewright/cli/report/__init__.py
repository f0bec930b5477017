"""`profile --html`: one page that needs nothing beside it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jinja2

from tilewright.ascend.chips import Memory
from tilewright.ascend.model.timing.profile import Track
from tilewright.cli import units
from tilewright.cli.analysis import UNITS, Analysis, Part, path_name

Kind: TypeAlias = tuple[str, str, int]  # an instruction, its source line and the bytes that it moves

_SKIPPED: Kind = ("steady state (extrapolated)", "", 0)


class PlacedBuffer(NamedTuple):
    name: str
    dtype: str
    address: int
    slots: int
    slot_bytes: int


class MemoryMap(NamedTuple):
    memory: Memory
    capacity_bytes: int
    used_bytes: int
    buffers: list[PlacedBuffer]


def render(analyses: Sequence[Analysis]) -> str:
    """The plans side by side, on one time axis."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(duration=units.duration, size=units.size, path=path_name)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    longest_us = max(analysis.profile.time_us for analysis in analyses)
    return environment.get_template("page.html").render(
        analyses=analyses,
        longest_us=longest_us,
        units=UNITS,
        memory_maps=_memory_maps,
        timelines=[_timeline(analysis) for analysis in analyses],
    )


def _memory_maps(part: Part) -> Iterator[MemoryMap]:
    binding = part.kernel.launch.binding
    program = binding.program
    for memory in program.core.memories:
        if buffers := [buffer for buffer in program.buffers if buffer.memory is memory]:
            placed = [
                PlacedBuffer(
                    b.name, str(b.dtype), binding.places[b].address, b.slots, binding.places[b].pitch_bytes
                )
                for b in buffers
            ]
            yield MemoryMap(
                memory, program.chip.capacity_bytes(memory), max(map(binding.end, buffers)), placed
            )


def _timeline(analysis: Analysis) -> dict[str, Any]:
    """What timeline.js draws. Like blocks share a track, so the page does not grow with their number.

    A track has, for each pipe, a flat list of (start, end, kind) in nanoseconds from its block's start.
    A core has a list of (start, track, block).
    """
    kinds = {_SKIPPED: 0}
    tracks: list[dict[str, Any]] = []
    cores: dict[str, list[tuple[float, int, int]]] = {}
    launches, launch_ns = [], 0.0
    for part in analysis.parts:
        track_of_block: dict[int, int] = {}
        for track in part.profile.tracks:
            track_of_block |= dict.fromkeys(track.blocks, len(tracks))
            tracks.append({"ns": 1e3 * track.cycle_us * track.cycles, "pipes": _spans_by_pipe(track, kinds)})
        launches.append((launch_ns, launch_ns + 1e3 * part.profile.launch_us))
        free_ns = [launches[-1][1]] * part.cores
        for block, number in sorted(track_of_block.items()):  # blocks are dealt to the cores in turn
            core = block % part.cores
            name = f"{part.kernel.launch.program.core} core {core}"
            cores.setdefault(name, []).append((round(free_ns[core], 1), number, block))
            free_ns[core] += tracks[number]["ns"]
        launch_ns += 1e3 * part.profile.time_us
    return {
        "ns": launch_ns,
        "launches": launches,
        "pipes": [unit for unit in UNITS if any(unit in track["pipes"] for track in tracks)],
        "kinds": list(kinds),
        "tracks": tracks,
        "cores": [{"name": name, "blocks": blocks} for name, blocks in cores.items()],
    }


def _spans_by_pipe(track: Track, kinds: dict[Kind, int]) -> dict[str, list[float]]:
    """New kinds of instruction are added to `kinds`."""
    cycle_ns = 1e3 * track.cycle_us
    pipes: dict[str, list[float]] = {}
    for pipe, start, end, step in track.spans():
        if step is not None and step.site is not None:
            file, line = step.site.source
            # The page may be passed on, and the folders above are nobody else's business.
            source = f"{Path(*Path(file).parts[-2:])}:{line}"
            kind = kinds.setdefault((step.site.instruction.name, source, step.cost.moved_bytes), len(kinds))
        elif pipe.name in pipes:
            kind = kinds[_SKIPPED]
        else:
            continue  # the pipe only waits, or issues
        pipes.setdefault(pipe.name, []).extend((round(start * cycle_ns, 1), round(end * cycle_ns, 1), kind))
    return pipes
