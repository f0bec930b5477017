"""Choosing a template for a `Copy`. Each says for itself whether it is eligible; the first that is, wins."""

from collections.abc import Callable
from functools import partial

from tilewright.cpu.kernels.copy import channels, overlaps, runs, transposes
from tilewright.cpu.kernels.copy.job import Job, Planned
from tilewright.cpu.kernels.kernel import CpuKernel
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Options
from tilewright.ir.choice import Choice, Ineligible, choose_template
from tilewright.ir.copy import Copy
from tilewright.ir.sizes import pinned
from tilewright.passes.trimming import surviving_parts

_TEMPLATES: dict[str, Callable[[Job], Planned]] = {
    "expand": channels.plan_expand,
    "fill": runs.plan_fill,
    "repeat": runs.plan_repeat,
    "interleave": channels.plan_interleave,
    "deinterleave": channels.plan_deinterleave,
    "transpose": transposes.plan_transpose,
    "pick": channels.plan_pick,
    "runs": runs.plan_runs,
    "strided": runs.plan_strided,
}


def plan_copy(work: Copy, machine: Machine, options: Options) -> CpuKernel:
    choice = _choose(work, machine, options.template)
    planned = choice.planned
    return CpuKernel(
        machine,
        planned.stages,
        offsets_bytes=(0, 0),  # each stage has its own, as parameters
        template=choice.template,
        tiling=planned.tiling,
        notes=[planned.note],
        declined=choice.declined,
        scratch_bytes=planned.scratch_bytes,
    )


def _choose(work: Copy, machine: Machine, forced: str | None) -> Choice[Planned]:
    if not work.overlapping:
        job = Job.of(work, machine)
        return choose_template({name: partial(plan, job) for name, plan in _TEMPLATES.items()}, forced)
    work = pinned(work)  # which writes meet is a matter of common divisors
    job = Job.of(work, machine)
    templates: dict[str, Callable[[], Planned]] = {
        "overlap_trim": partial(_plan_trimmed, work, machine),
        "overlap_reverse": partial(overlaps.plan_reverse, job, forced=forced is not None),
        "overlap_forward": partial(overlaps.plan_forward, job),
    }
    return choose_template(templates, forced)


def _plan_trimmed(work: Copy, machine: Machine) -> Planned:
    parts = surviving_parts(work)
    if parts is None:
        raise Ineligible("the writes that survive do not form a few plain copies")
    choices = [_choose(part, machine, None) for part in parts]
    plans = [choice.planned for choice in choices]
    kept = sum(part.size for part in parts)
    return Planned(
        [stage for plan in plans for stage in plan.stages],
        {"parts": [choice.template for choice in choices], "elements": kept},
        f"later writes replace all but {kept} of {work.size} elements, which move as plain copies",
        max(plan.scratch_bytes for plan in plans),
    )
