"""A plan's schedule as a job to export."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import cast

from tilewright.ascend.chips import Chip
from tilewright.ascend.export.catalogue import PlanJobs
from tilewright.ascend.export.job import Array, Job, KernelCall, Pointer, WorkspacePart
from tilewright.ascend.ir.binding import bind
from tilewright.ascend.kernels.kernel import AscendKernel, ConstantTable, Scratch, Status, Window
from tilewright.ir.backend import Schedule
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.exports import Overload
from tilewright.ir.program import Program, Role, Scalar, Step
from tilewright.ir.sizes import maximum
from tilewright.runtime.arrays import bytes_at


def jobs_of_overload(overload: Overload, chip: Chip, name: str) -> PlanJobs:
    jobs = []
    for schedule, scalars, attributes in overload.ranges:
        jobs.append(job_of_schedule(schedule, chip, name, scalars, overload.labels))
        jobs[-1].attributes = attributes
    return PlanJobs([*_arrays(overload.program, overload.labels).values()], overload.dims, jobs)


def job_of_schedule(
    schedule: Schedule, chip: Chip, name: str, scalars: Sequence[Scalar] | None, labels: Sequence[str] = ()
) -> Job:
    """Without `scalars`, the tilings keep the values that the planner left in their place.

    `labels` are the user's names for the first buffers.
    """
    program = schedule.program
    arrays = _arrays(program, labels)
    is_exact = all(isinstance(step, Copy | MetadataCopy) for step in program.steps)
    job = Job(name, chip, list(arrays.values()), is_exact, any("hf32" in x.tiling for x in schedule.kernels))
    job.serves = program.region
    arena = job.add_region("temporaries", program.arena_bytes) if program.with_role(Role.TEMPORARY) else None
    pointers = {buffer: Pointer(array) for buffer, array in arrays.items()}
    pointers |= {
        x: Pointer(arena, program.buffers[x].offset_bytes) for x in program.with_role(Role.TEMPORARY) if arena
    }
    for buffer, weight in program.arrays.items():
        start, stop = program.buffers[buffer].layout.byte_range
        contents = bytes_at(weight, start, stop).copy()
        pointers[buffer] = Pointer(job.add_region("constant", stop - start, contents), -start)
    # Kernels run one after another, so they share their scratch.
    needs = [
        x.workspace_bytes for x in schedule.kernels if Scratch in map(type, cast(AscendKernel, x).arguments)
    ]
    scratch = job.add_region("scratch", functools.reduce(maximum, needs)) if needs else None
    for step, kernel in zip(program.steps, schedule.kernels, strict=True):
        job.calls.append(_call(job, step, cast(AscendKernel, kernel), pointers, scalars, scratch))
    return job


def _arrays(program: Program, labels: Sequence[str]) -> dict[int, Array]:
    names = {buffer: f"input{buffer}" for buffer in program.with_role(Role.INPUT)}
    outputs = dict.fromkeys([*program.results, *program.with_role(Role.STATE)])
    names |= {buffer: f"output{number}" for number, buffer in enumerate(outputs)}
    known = dict(enumerate(labels))
    return {
        buffer: Array(
            names[buffer], layout, role is not Role.RESULT, role is not Role.INPUT, known.get(buffer, "")
        )
        for buffer, (layout, role, _) in enumerate(program.buffers)
        if buffer in names
    }


def _call(
    job: Job,
    step: Step,
    kernel: AscendKernel,
    buffers: Mapping[int, Pointer],
    scalars: Sequence[Scalar] | None,
    scratch: WorkspacePart | None,
) -> KernelCall:
    binding = kernel.launch.binding
    positions = dict(zip(kernel.scalars, step.scalars, strict=True))
    if scalars is not None and positions:
        values = {name: scalars[position] for name, position in positions.items()}
        binding = bind(binding.program, binding.blocks, {**binding.tiling, **values})
    pointers = []
    for tensor, argument in zip(binding.program.tensors, kernel.arguments, strict=True):
        size_bytes = binding.places[tensor].size_bytes
        match argument:
            case Window(operand, start_bytes):
                base, offset_bytes = buffers[step.buffers[operand]]
                pointers.append(Pointer(base, offset_bytes + start_bytes))
            case ConstantTable(table):
                pointers.append(Pointer(job.add_region(tensor.name, table.nbytes, table.reshape(-1))))
            case Status(faults):
                pointers.append(Pointer(job.add_region(tensor.name, size_bytes, faults=faults)))
            case Scratch(start_bytes):
                pointers.append(Pointer(cast(WorkspacePart, scratch), start_bytes))
    summary = f"{kernel.template}: {step}"
    return KernelCall(binding, tuple(pointers), summary, positions, kernel.launch.formulas, kernel.tiling)
