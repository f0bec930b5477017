"""The CPU as a target: each kind of work goes to its family's planner."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from tilewright.cpu.host import cache_sizes
from tilewright.cpu.isa import host_isa
from tilewright.cpu.kernels.chain.planner import check_chain, plan_chain
from tilewright.cpu.kernels.copy.deferred import DeferredKernel, plan_metadata_copy
from tilewright.cpu.kernels.copy.planner import plan_copy
from tilewright.cpu.kernels.fused.planner import plan_map_reduce
from tilewright.cpu.kernels.kernel import CpuKernel, link
from tilewright.cpu.kernels.matmul.planner import check_matmul, plan_matmul
from tilewright.cpu.kernels.scan import plan_scan
from tilewright.cpu.kernels.scatter import plan_scatter
from tilewright.cpu.machine import Machine
from tilewright.cpu.runtime.late import Record, Source
from tilewright.cpu.runtime.native import thread_count
from tilewright.cpu.runtime.records import Base
from tilewright.ir.backend import Launcher, Options, Schedule, plan_steps
from tilewright.ir.chain import Chain
from tilewright.ir.choice import Ineligible
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.exports import Export
from tilewright.ir.indexed import Scan, Scatter
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.program import Program, Role, Step
from tilewright.ir.sizes import pinned
from tilewright.runtime.arrays import ALIGNMENT_BYTES
from tilewright.runtime.keeping import MIN_KEPT_STEPS, kept
from tilewright.runtime.linking import link_in_python, undone_on_error


@dataclass(frozen=True)
class CpuBackend:
    machine: Machine
    name: str = "cpu"
    is_host: bool = True
    alignment_bytes: int = ALIGNMENT_BYTES
    doublings_per_range: int = 2

    def check_fused(self, work: Matmul | Chain, options: Options) -> None:
        """A template that was forced for the unfused step goes before the fusion."""
        if isinstance(work, Chain):
            check_chain(work)
        else:
            check_matmul(work)
        if options.template is not None:
            try:
                self._plan_kernel(work, options)
            except ArgumentError:
                raise Ineligible(f"template={options.template!r} was forced") from None

    def stage(self, program: Program, options: Options) -> Program:
        """Its kernels accept any strides. One that is planned at its launch needs the very sizes."""
        return pinned(program) if any(isinstance(step, MetadataCopy) for step in program.steps) else program

    def plan(self, program: Program, options: Options) -> Schedule:
        if len(program.steps) < MIN_KEPT_STEPS:
            return plan_steps(program, options, self._plan_work)
        awake = replace(self, machine=replace(self.machine, is_awake=True))
        return plan_steps(
            program, options, awake._plan_work, keep=lambda jobs, plan: kept((self, jobs), plan)
        )

    def _plan_work(self, work: Step, options: Options) -> CpuKernel | DeferredKernel:
        if isinstance(work, MetadataCopy):
            return plan_metadata_copy(work, self.machine, options)
        kernel = self._plan_kernel(work, options).with_fixed_code()
        return replace(kernel, notes=[*work.notes, *kernel.notes])

    def _plan_kernel(
        self, work: Copy | Matmul | Chain | MapReduce | Scatter | Scan, options: Options
    ) -> CpuKernel:
        match work:
            case Copy():
                return plan_copy(work, self.machine, options)
            case Matmul():
                return plan_matmul(work, self.machine, options)
            case Chain():
                return plan_chain(work, self.machine, options)
            case MapReduce():
                return plan_map_reduce(work, self.machine, options)
            case Scatter():
                return plan_scatter(work, self.machine, options)
            case Scan():
                return plan_scan(work, self.machine, options)

    def link(self, schedule: Schedule) -> Launcher:
        """One native call, unless a kernel is planned when it is launched."""
        native = [kernel for kernel in schedule.kernels if isinstance(kernel, CpuKernel)]
        if len(native) == len(schedule.kernels):
            return _link_natively(schedule.program, native)
        launch = link_in_python(schedule)
        may_refuse_late = any(isinstance(kernel, DeferredKernel) for kernel in schedule.kernels[1:])
        return undone_on_error(launch, schedule.program) if may_refuse_late else launch

    def source(self, schedule: Schedule, name: str, labels: Sequence[str] = ()) -> str:
        return "\n".join(cast(CpuKernel | DeferredKernel, kernel).source() for kernel in schedule.kernels)

    def profile(self, schedule: Schedule, **options: Any) -> Any:
        raise UnsupportedError(
            'profile() models an Ascend chip: plan with target="ascend950" or "ascend910b"'
        )

    def export(self, export: Export) -> Path:
        raise UnsupportedError('export() writes Ascend C: plan with target="ascend950" or "ascend910b"')


def _link_natively(program: Program, kernels: list[CpuKernel]) -> Launcher:
    parameters = program.parameters
    sources = {
        x: Source(Base.ARENA, program.buffers[x].offset_bytes) for x in program.with_role(Role.TEMPORARY)
    }
    sources |= dict.fromkeys(program.with_role(Role.IOTA), Source(Base.NULL))
    sources |= {buffer: Source.argument(position) for position, buffer in enumerate(parameters)}
    steps = [
        (
            kernel,
            [
                *(sources[x] for x in step.buffers),
                *(Source.argument(len(parameters) + len(program.region.dims) + x) for x in step.scalars),
            ],
        )
        for kernel, step in zip(kernels, program.steps, strict=True)
    ]
    scalar_count = max((x + 1 for step in program.steps for x in step.scalars), default=0)
    return link(steps, Record(len(parameters), program.region.dims, scalar_count), program.arena_bytes)


def backend() -> CpuBackend:
    return CpuBackend(Machine(host_isa(), cache_sizes(), thread_count()))
