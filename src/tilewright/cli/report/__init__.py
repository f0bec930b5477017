"""`profile --html`: one page that needs nothing beside it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jinja2

from tilewright.ascend.chips import Memory
from tilewright.cli import units
from tilewright.cli.analysis import UNITS, Analysis, Part, busy_times_us, path_name
from tilewright.cli.report.listing import listing
from tilewright.cli.report.timeline import timeline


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
    environment.filters.update(
        duration=units.duration, size=units.size, share=units.share, rate=units.rate, path=path_name
    )
    environment.globals.update(units=UNITS, busy_times_us=busy_times_us, memory_maps=_memory_maps)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    programs = {part.kernel.launch.program for analysis in analyses for part in analysis.parts}
    listings = {program: listing(program) for program in programs}
    return environment.get_template("page.html").render(
        analyses=analyses,
        longest_us=max(analysis.profile.time_us for analysis in analyses),
        listings=listings,
        timelines=[timeline(analysis, listings) for analysis in analyses],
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
