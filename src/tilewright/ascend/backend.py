"""An Ascend chip as a target: work goes to its family's planner, and runs on the simulator or on an NPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, assert_never, cast

from tilewright.ascend.chips import Chip, chip, find_chip, names_like
from tilewright.ascend.device.linking import LinkedJob
from tilewright.ascend.device.npu import Npu
from tilewright.ascend.export import folders, package, project
from tilewright.ascend.export.catalogue import Catalogue
from tilewright.ascend.export.job import GM_ALIGNMENT_BYTES
from tilewright.ascend.kernels.chain import planner as chains
from tilewright.ascend.kernels.chain.causal import CausalChain
from tilewright.ascend.kernels.copy.overlap import split_overlapping
from tilewright.ascend.kernels.copy.planner import plan_copy
from tilewright.ascend.kernels.forcing import comparison
from tilewright.ascend.kernels.fused.integers import not_built
from tilewright.ascend.kernels.fused.planner import TEMPLATES as FUSED_TEMPLATES
from tilewright.ascend.kernels.fused.planner import plan_map_reduce
from tilewright.ascend.kernels.fused.segments import in_segments
from tilewright.ascend.kernels.fused.staging import stage_operands
from tilewright.ascend.kernels.fused.tiling import FIELDS as FUSED_FIELDS
from tilewright.ascend.kernels.indexed.picks import Picks
from tilewright.ascend.kernels.indexed.planner import TEMPLATES as INDEXED_TEMPLATES
from tilewright.ascend.kernels.indexed.planner import plan_indexed
from tilewright.ascend.kernels.indexed.staging import stage_gathers, stage_scatter
from tilewright.ascend.kernels.iota import tabulate_iotas
from tilewright.ascend.kernels.job import job_of_schedule, jobs_of_overload
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.kernels.matmul.mapping import TEMPLATE as MIXED_TEMPLATE
from tilewright.ascend.kernels.matmul.mapping import check_maps
from tilewright.ascend.kernels.matmul.planner import TEMPLATES as MATMUL_TEMPLATES
from tilewright.ascend.kernels.matmul.planner import plan_matmul
from tilewright.ascend.kernels.matmul.scaling import ScaledMatmul
from tilewright.ascend.kernels.matmul.staging import stage_product
from tilewright.ascend.kernels.matmul.tiling import FIELDS as MATMUL_FIELDS
from tilewright.ascend.kernels.operators import by_operator
from tilewright.ascend.model.timing.l2 import L2
from tilewright.ascend.model.timing.profile import Profile
from tilewright.ir.backend import Launcher, Options, Schedule, plan_steps
from tilewright.ir.chain import Chain
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.errors import ArgumentError, InternalError
from tilewright.ir.exports import Export
from tilewright.ir.indexed import Scan, Scatter
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.program import Draft, Program, Role, Step
from tilewright.ir.sizes import Dim, substituted
from tilewright.runtime.linking import link_in_python, picker, undone_on_error
from tilewright.runtime.tensors import Device

_OWN_NAMES: dict[type, Collection[str]] = {
    **dict.fromkeys((Matmul, ScaledMatmul), (*MATMUL_TEMPLATES, MIXED_TEMPLATE, *MATMUL_FIELDS)),
    **dict.fromkeys((Chain, CausalChain), (chains.TEMPLATE, *chains.FIELDS)),
    MapReduce: (*FUSED_TEMPLATES, *FUSED_FIELDS),
    Picks: INDEXED_TEMPLATES,
}
"""The templates, and the fields of a tiling, that only one kind of step has."""


@dataclass(frozen=True)
class AscendBackend:
    chip: Chip
    is_host: bool = False
    alignment_bytes: int = GM_ALIGNMENT_BYTES
    doublings_per_range: int = 1
    npu: Npu | None = None
    """Where its kernels run, if not on the simulator."""

    @property
    def name(self) -> str:
        return self.chip.name

    def check_fused(self, work: Matmul | Chain, options: Options) -> None:
        if isinstance(work, Chain):
            chains.check_chain(work, self.chip, options)
        else:
            check_maps(work, self.chip, options)

    def stage(self, program: Program, options: Options) -> Program:
        draft = Draft.without_steps(program)
        for step in program.steps:
            if isinstance(step, Scan):
                raise not_built(f"a {step}")
            if isinstance(step, Matmul):
                stage_product(step, draft, self.chip, options)
            elif isinstance(step, Chain):
                chains.stage_chain(step, draft, self.chip, options)
            elif isinstance(step, MapReduce):
                stage_gathers(step, draft, self.chip)
            elif isinstance(step, Scatter):
                stage_scatter(step, draft, self.chip)
            else:
                draft.steps += split_overlapping(step) if isinstance(step, Copy) else [step]
        # What that staging adds may need staging itself.
        draft = Draft.without_steps(program := draft.finish())
        for step in program.steps:
            if isinstance(step, MapReduce) and _kind(step) is MapReduce:
                for part in in_segments(step, draft, self.chip):
                    draft.steps += stage_operands(tabulate_iotas(part, draft, self.chip), draft, self.chip)
            else:
                draft.steps.append(step)
        return draft.finish().without_idle_buffers()

    def plan(self, program: Program, options: Options) -> Schedule:
        """Staging may add steps at the end, so what is forced goes to the last step of its kind."""
        forced = {options.template, *dict(options.tiling)}
        steps = enumerate(program.steps)
        own = [number for number, step in steps if not forced.isdisjoint(_OWN_NAMES.get(_kind(step), ()))]
        return plan_steps(program, options, self._plan_step, own[-1] if own else None)

    def _plan_step(self, step: Step, options: Options) -> AscendKernel:
        match step:
            case Copy() | MetadataCopy():
                kernel = plan_copy(step, self.chip, options)
            case Matmul():
                kernel = plan_matmul(step, self.chip, options)
            case MapReduce() if _kind(step) is MapReduce:
                kernel = plan_map_reduce(step, self.chip, options)
            case MapReduce() | Scatter():
                kernel = plan_indexed(Picks.of(step), self.chip, options)
            case Chain():
                kernel = chains.plan_chain(step, self.chip, options)
            case Scan():
                raise InternalError(f"staging has let {step} through")
            case _:
                assert_never(step)
        if options.tiling:
            notes = comparison(kernel, self._plan_step(step, options.unforced))
            kernel = replace(kernel, notes=[*kernel.notes, *notes])
        reasons = [f"added because {step.reason}"] if step.reason else []
        return replace(kernel, notes=[*reasons, *kernel.notes, *step.notes])

    def link(self, schedule: Schedule) -> Launcher:
        program = schedule.program
        parameters, dims = program.parameters, program.region.dims
        sizes = slice(len(parameters), len(parameters) + len(dims))
        if self.npu is None:

            def simulate(*operands: Any) -> None:
                # The simulator may give up half way, as when it is over its budget.
                this_call = _at(schedule, dict(zip(dims, operands[sizes], strict=True)))
                undone_on_error(link_in_python(this_call), this_call.program)(*operands)

            return simulate
        linked = LinkedJob(job_of_schedule(schedule, self.chip, "plan", None), self.npu)
        pick = picker([position for position, x in enumerate(parameters) if x not in program.weights])
        return lambda *operands: linked(pick(operands), operands[sizes.stop :], operands[sizes])

    def profile(
        self,
        schedule: Schedule,
        sizes: Mapping[Dim, int] = {},
        tensors: Mapping[int, str] = {},
        **options: Any,
    ) -> Profile:
        """`tensors` names the buffers that are a model's own."""
        schedule = _at(schedule, sizes)
        kernels = cast(tuple[AscendKernel, ...], schedule.kernels)
        names = [name for kernel in kernels for name in kernel.sample_data]
        if unknown := sorted(set(options.get("data") or ()).difference(names)):
            raise ArgumentError(f"data holds {unknown}, and this plan's time depends only on {names}")
        l2, pairs = L2(), zip(schedule.program.steps, kernels, strict=True)
        # Temporaries at one place in the arena are the same lines of L2.
        places = [
            ("arena", buffer.offset_bytes) if buffer.role is Role.TEMPORARY else number
            for number, buffer in enumerate(schedule.program.buffers)
        ]
        whole = Profile.chain(
            kernel.profile(l2=l2, buffers=[places[number] for number in step.buffers], **options)
            for step, kernel in pairs
        )
        return replace(whole, operators=by_operator(schedule, whole.launches, tensors))

    def source(self, schedule: Schedule, name: str, labels: Sequence[str] = ()) -> str:
        return project.source(job_of_schedule(schedule, self.chip, name, None, labels))

    def export(self, export: Export) -> Path:
        plans = [jobs_of_overload(overload, self.chip, export.name) for overload in export.overloads]
        catalogue = Catalogue(export.name, self.chip, plans)
        if export.interface is None:
            files = project.files(catalogue, export.sample)
        else:
            files = package.files(catalogue, export.interface, export.sample)
        return folders.write(export.folder, files, export.overwrite)


def _kind(step: Step) -> type:
    """Once staged, a map-reduce with a gather does nothing else."""
    return Picks if any(view.indirect for view in step.views) else type(step)


def _at(schedule: Schedule, sizes: Mapping[Dim, int]) -> Schedule:
    if not sizes:
        return schedule
    kernels = cast(tuple[AscendKernel, ...], schedule.kernels)
    return Schedule(substituted(schedule.program, sizes), tuple(kernel.at(sizes) for kernel in kernels))


def backend(target: str | Chip | None, device: Device | None = None) -> AscendBackend:
    """Without a target, the chip is the device's own."""
    if isinstance(target, str) and find_chip(target) is None:
        raise ArgumentError(f"target={target!r} is not one of cpu, {names_like(target)}")
    if device is None:
        return AscendBackend(chip(cast(str | Chip, target)))
    return AscendBackend(Npu(device).chip_for(target), npu=Npu(device))
