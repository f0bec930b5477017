"""A schedule as text and as data, for `print(plan)` and `plan.to_dict()`."""

from collections.abc import Iterator
from typing import Any

from tilewright.ir.backend import Schedule
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import Size, maximum


def workspace_bytes(schedule: Schedule) -> int:
    """The arena, and the hungriest kernel's own."""
    kernel_bytes = 0
    for kernel in schedule.kernels:
        kernel_bytes = maximum(kernel_bytes, kernel.workspace_bytes)
    return schedule.program.arena_bytes + kernel_bytes


def result_layouts(schedule: Schedule) -> list[Layout]:
    return [schedule.program.buffers[buffer].layout for buffer in schedule.program.results]


def kernel_lines(schedule: Schedule) -> Iterator[str]:
    for number, (step, kernel) in enumerate(zip(schedule.program.steps, schedule.kernels, strict=True)):
        yield f"kernel {number}: {step}"
        yield f"  template {kernel.template}"
        yield "  tiling " + ", ".join(f"{name}={value}" for name, value in kernel.tiling.items())
        yield from (f"  {note}" for note in kernel.notes)
        yield from (f"  not {template}: {reason}" for template, reason in kernel.declined.items())


def range_line(schedule: Schedule) -> str:
    templates = ", ".join(dict.fromkeys(kernel.template for kernel in schedule.kernels))
    return f"  {schedule.program.region}: {templates or 'empty'}"


def kernel_records(schedule: Schedule) -> list[dict[str, Any]]:
    return [
        {
            "work": str(step),
            "template": kernel.template,
            "tiling": as_json(kernel.tiling),
            "notes": list(kernel.notes),
            "declined": dict(kernel.declined),
        }
        for step, kernel in zip(schedule.program.steps, schedule.kernels, strict=True)
    ]


def as_json(value: Any) -> Any:
    """A size that is no number becomes its formula."""
    if isinstance(value, Layout):
        return {"shape": as_json(value.shape), "strides": as_json(value.strides), "dtype": str(value.dtype)}
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    return str(value) if isinstance(value, Size) else value
