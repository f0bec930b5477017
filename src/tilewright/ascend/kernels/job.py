"""A plan's schedule as a job to export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from tilewright.ascend.chips import Chip
from tilewright.ascend.export.job import Array, Call, Job, Pointer
from tilewright.ascend.ir.binding import bind
from tilewright.ascend.kernels.kernel import AscendKernel, Scratch, Status, Table, Window
from tilewright.ir.backend import Schedule
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.program import Program, Scalar, Step
from tilewright.runtime.arrays import bytes_at


def job_of_schedule(schedule: Schedule, chip: Chip, name: str, scalars: Sequence[Scalar] | None) -> Job:
    """Without `scalars`, the tilings keep the values that the planner left in their place."""
    program = schedule.program
    results = dict.fromkeys(program.results)
    inputs = [buffer for buffer in range(program.given) if buffer not in results]
    names = {buffer: f"input{buffer}" for buffer in inputs}
    names |= {buffer: f"output{number}" for number, buffer in enumerate(results)}
    arrays = {
        buffer: Array(names[buffer], program.buffers[buffer], buffer < program.given, buffer in results)
        for buffer in sorted(names)
    }
    is_exact = all(isinstance(step.work, Copy | MetadataCopy) for step in program.steps)
    job = Job(name, chip, list(arrays.values()), is_exact)
    pointers = [
        Pointer(arrays[buffer]) if buffer in arrays else _place_in_workspace(job, program, buffer)
        for buffer in range(len(program.buffers))
    ]
    if scalars is not None and program.compute_scalars is not None:
        scalars = program.compute_scalars(scalars)
    for step, kernel in zip(program.steps, schedule.kernels, strict=True):
        job.calls.append(_call(job, step, cast(AscendKernel, kernel), pointers, scalars))
    return job


def _place_in_workspace(job: Job, program: Program, buffer: int) -> Pointer:
    start, stop = program.buffers[buffer].byte_range
    if buffer in program.constants:
        contents = bytes_at(program.constants[buffer], start, stop).copy()
        return Pointer(job.add_region("constant", stop - start, contents), -start)
    return Pointer(job.add_region("temporary", stop - start), -start)


def _call(
    job: Job, step: Step, kernel: AscendKernel, buffers: Sequence[Pointer], scalars: Sequence[Scalar] | None
) -> Call:
    binding = kernel.launch.binding
    if scalars is not None and kernel.scalars:
        values = zip(kernel.scalars, (scalars[index] for index in step.scalars), strict=True)
        binding = bind(binding.program, binding.blocks, {**binding.tiling, **dict(values)})
    pointers = []
    for tensor, argument in zip(binding.program.tensors, kernel.arguments, strict=True):
        size_bytes = binding.places[tensor].size_bytes
        match argument:
            case Window(operand, start_bytes):
                base, offset_bytes = buffers[step.buffers[operand]]
                pointers.append(Pointer(base, offset_bytes + start_bytes))
            case Table(table):
                pointers.append(Pointer(job.add_region(tensor.name, table.nbytes, table.reshape(-1))))
            case Status(faults):
                pointers.append(Pointer(job.add_region(tensor.name, size_bytes, faults=faults)))
            case Scratch():
                pointers.append(Pointer(job.add_region(tensor.name, size_bytes)))
    return Call(binding, tuple(pointers), f"{kernel.template}: {step.work}")
