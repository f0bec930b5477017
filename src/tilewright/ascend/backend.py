"""An Ascend chip as a target: each kind of work goes to its family's planner, and runs on the simulator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tilewright.ascend.chips import Chip, chip, find_chip, names_like
from tilewright.ascend.export import project
from tilewright.ascend.kernels.copy.planner import plan_copy
from tilewright.ascend.kernels.fused.planner import plan_map_reduce
from tilewright.ascend.kernels.job import job_of_schedule
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.kernels.matmul.planner import plan_matmul
from tilewright.ascend.kernels.schedule import plan_staged
from tilewright.ascend.model.timing.profile import Profile
from tilewright.ir.backend import Options, Schedule
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.errors import ArgumentError
from tilewright.ir.matmul import Matmul
from tilewright.ir.program import Program, Work


@dataclass(frozen=True)
class AscendBackend:
    chip: Chip

    @property
    def name(self) -> str:
        return self.chip.name

    def plan(self, program: Program, options: Options) -> Schedule:
        return plan_staged(program, self.chip, options, self._plan_work)

    def _plan_work(self, work: Work, options: Options) -> AscendKernel:
        if isinstance(work, Copy | MetadataCopy):
            return plan_copy(work, self.chip, options)
        if isinstance(work, Matmul):
            return plan_matmul(work, self.chip, options.template)
        return plan_map_reduce(work, self.chip, options)

    def profile(self, schedule: Schedule, **options: Any) -> Profile:
        kernels = cast(tuple[AscendKernel, ...], schedule.kernels)
        names = [name for kernel in kernels for name in kernel.sample_data]
        if unknown := sorted(set(options.get("data") or ()).difference(names)):
            raise ArgumentError(f"data holds {unknown}, and this plan's time depends only on {names}")
        return Profile.chain(kernel.profile(**options) for kernel in kernels)

    def source(self, schedule: Schedule, name: str) -> str:
        return project.source(job_of_schedule(schedule, self.chip, name, None))

    def export(self, schedule: Schedule, folder: Path, **options: Any) -> Path:
        job = job_of_schedule(schedule, self.chip, options.pop("name"), options.pop("scalars"))
        return project.export(job, folder, **options)


def backend(target: str | Chip) -> AscendBackend:
    if isinstance(target, str) and find_chip(target) is None:
        raise ArgumentError(f"target={target!r} is not one of cpu, {names_like(target)}")
    return AscendBackend(chip(target))
