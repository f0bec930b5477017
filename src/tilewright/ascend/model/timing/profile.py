"""The modelled time of a launch, where it goes, and its trace."""

from __future__ import annotations

import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.ascend.chips import SUB_BLOCKS, Core, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.cores import CoreId
from tilewright.ascend.ir.tensors import Global
from tilewright.ascend.model.timing.caveats import caveats
from tilewright.ascend.model.timing.l2 import L2Outcome, L2Traffic
from tilewright.ascend.model.timing.layout import LaunchLayout
from tilewright.ascend.model.timing.memory import MemorySystem
from tilewright.ascend.model.timing.recorder import Recording
from tilewright.ascend.model.timing.survey import TensorUse
from tilewright.ascend.model.timing.timeline import Span


class Track(NamedTuple):
    """The timeline of one kind of core in a set of like blocks. Its spans are laid out only for a trace."""

    label: str
    core: Core
    blocks: tuple[int, ...]
    start_us: float
    cycle_us: float
    cycles: float
    """How long each of the blocks takes."""
    spans: Callable[[], list[Span]]


class OperatorTime(NamedTuple):
    """The launches of a plan that do the same work, as those of a model's layers do."""

    work: str
    template: str
    tensors: tuple[str, ...]
    """The model's own that they use, with * for a layer's number."""
    launches: int
    time_us: float

    def __str__(self) -> str:
        return f"{self.work} ({', '.join([self.template, *self.tensors])})"


@dataclass(frozen=True)
class Profile:
    """What the timing model predicts. Nothing in it is measured."""

    time_us: float
    """From the launch until the last block ends."""
    launch_us: float
    """The part of that before the first instruction."""
    bandwidths: Mapping[str, float]
    """Microseconds for which the traffic would fill each bandwidth that the cores share: "HBM" and "L2"."""
    pipes: Mapping[str, float]
    """Microseconds for which each pipe has work in flight, on the core where that is longest.

    Those of a mixed launch are named as in "cube.MTE2" and "vector.MTE2".
    """
    instructions: Mapping[str, int]
    """Executions over all blocks, by Ascend C name."""
    pipe_instructions: Mapping[str, int]
    """The same by pipe, without flags, mutexes and barriers."""
    traffic: Mapping[str, int]
    """Bytes moved over all blocks, by path: "gm_to_ub", "ub_to_gm" and so on."""
    is_exact: bool
    """False if counts were extrapolated from a sample of the iterations or blocks."""
    tracks: tuple[Track, ...] = field(default=(), repr=False, compare=False)
    l2: L2Traffic = field(default_factory=L2Traffic)
    caveats: tuple[str, ...] = ()
    """A sentence for each way in which the kernel is unlike the runs that the model was checked against."""
    launches: tuple[Profile, ...] = field(default=(), repr=False, compare=False)
    """The profiles that `chain` joined. In a plan's, each finds in L2 what the one before it left."""
    operators: tuple[OperatorTime, ...] = field(default=(), repr=False, compare=False)
    """A plan's time by operator, the longest first."""

    @staticmethod
    def chain(profiles: Iterable[Profile]) -> Profile:
        """The profile of launches that run one after another."""
        parts, tracks, time_us = list(profiles), [], 0.0
        for part in parts:
            tracks += [track._replace(start_us=track.start_us + time_us) for track in part.tracks]
            time_us += part.time_us
        return Profile(
            time_us=time_us,
            launch_us=sum(part.launch_us for part in parts),
            bandwidths=_add(part.bandwidths for part in parts),
            pipes=_add(part.pipes for part in parts),
            instructions=_add(part.instructions for part in parts),
            pipe_instructions=_add(part.pipe_instructions for part in parts),
            traffic=_add(part.traffic for part in parts),
            is_exact=all(part.is_exact for part in parts),
            tracks=tuple(tracks),
            l2=functools.reduce(L2Traffic.then, (part.l2 for part in parts), L2Traffic()),
            caveats=tuple(dict.fromkeys(caveat for part in parts for caveat in part.caveats)),
            launches=tuple(parts),
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline in the Trace Event format, which Perfetto opens."""
        events = [event for number, track in enumerate(self.tracks, 1) for event in _events(number, track)]
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}), encoding="utf-8")

    def __str__(self) -> str:
        rows = {
            "pipes": [f"{pipe} {busy:.2f} us" for pipe, busy in self.pipes.items()],
            "instructions": [f"{name} {count:,}" for name, count in self.instructions.items()],
            "traffic": [f"{path} {moved:,} B" for path, moved in self.traffic.items()],
        }
        head = f"{self.time_us:.2f} us (modelled{'' if self.is_exact else ', extrapolated from a sample'})"
        lines = [f"  {name}: {', '.join(items)}" for name, items in rows.items() if items]
        if len(self.launches) > 1 and self.operators:
            lines.append(f"  {'us':>12} {'share':>6} {'launches':>8}  operator")
            lines += [
                f"  {x.time_us:12,.2f} {x.time_us / self.time_us:6.1%} {x.launches:8,}  {x}"
                for x in self.operators
            ]
        return "\n".join([head, *lines, *(f"  caveat: {caveat}" for caveat in self.caveats)])


def _add(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for table in tables:
        total.update(table)
    return dict(total)


def _events(process: int, track: Track) -> Iterator[dict[str, Any]]:
    spans = track.spans()
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": track.label}}
    for pipe in sorted({span.pipe for span in spans}):
        yield {"ph": "M", "pid": process, "tid": pipe + 1, "name": "thread_name", "args": {"name": pipe.name}}
    for pipe, start, end, step, *_ in spans:
        name, args = "steady state (extrapolated)", {}
        if step is not None and step.site is not None:
            name, args = (
                step.site.instruction.name,
                {"source": str(step.site.source), "bytes": step.cost.moved_bytes},
            )
        # Whole nanoseconds, the viewer's unit, so that rounding cannot make neighbours overlap.
        start_ns, end_ns = (round(1e3 * (track.start_us + cycle * track.cycle_us)) for cycle in (start, end))
        timing = {"ts": start_ns / 1e3, "dur": (end_ns - start_ns) / 1e3}
        yield {"ph": "X", "pid": process, "tid": pipe + 1, "name": name, **timing, "args": args}


def model(
    binding: Binding, recording: Recording, uses: Mapping[Global, TensorUse], outcome: L2Outcome
) -> Profile:
    program = binding.program
    chip, timing, is_mixed = program.chip, program.chip.timing, program.core is Core.MIXED
    memory = MemorySystem(binding, recording, uses, outcome)
    layout = LaunchLayout(binding, recording, memory)
    cores, cycle_us = layout.cores, 1e-3 / chip.clock_ghz
    bandwidths = {"HBM": memory.hbm_cycles, "L2": memory.l2_cycles}

    def name(kind: Core, pipe: Pipe) -> str:
        return f"{kind}.{pipe.name}" if is_mixed else pipe.name

    started = cores * SUB_BLOCKS if is_mixed else cores  # the cube cores start beside the vector cores
    start_us = timing.launch_us + timing.core_launch_us * started + timing.block_launch_us * binding.blocks
    calls = [(step, step.site, count) for step, count in recording.totals if step.site is not None]
    time_us = start_us + cycle_us * max(layout.by_core(layout.cycles))
    unmeasured_us = _add(
        {
            step.cost.unmeasured: cycle_us
            * count
            * max(memory.cost(step).cycles / cores, memory.hbm_cycles(step))
        }
        for step, _, count in calls
        if step.cost.unmeasured
    )
    traffic = _add(
        {step.cost.path: count * step.cost.moved_bytes} for step, _, count in calls if step.cost.path
    )
    return Profile(
        time_us=time_us,
        launch_us=start_us,
        bandwidths={
            unit: cycle_us * sum(count * chip_cycles(step) for step, count in recording.totals)
            for unit, chip_cycles in bandwidths.items()
        },
        pipes={
            name(kind, pipe): cycle_us
            * max(layout.by_core(functools.partial(layout.busy_cycles, kind, pipe)))
            for kind in program.parts
            for pipe in kind.pipes
        },
        instructions=_add({site.instruction.name: count} for _, site, count in calls),
        pipe_instructions=_add(
            {name(step.core, step.pipe): count} for step, _, count in calls if step.signal is None
        ),
        traffic=traffic,
        l2=outcome.traffic,
        caveats=tuple(caveats(chip, time_us, unmeasured_us, traffic)),
        is_exact=recording.is_exact,
        tracks=tuple(
            Track(
                _label(f"{program.name}, {kind}" if is_mixed else program.name, blocks),
                kind,
                tuple(blocks),
                start_us,
                cycle_us,
                layout.cycles(first),
                functools.partial(layout.spans, CoreId(first, kind)),
            )
            for first, blocks in layout.like_blocks.items()
            for kind in program.parts
        ),
    )


def _label(name: str, blocks: list[int]) -> str:
    others = f" and {len(blocks) - 1} like it" if len(blocks) > 1 else ""
    return f"{name}: block {blocks[0]}{others} (modelled)"
