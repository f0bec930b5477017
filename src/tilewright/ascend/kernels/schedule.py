"""Planning a program, with the extra kernels that its products and fused kernels need."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.planner import TEMPLATES as FUSED_TEMPLATES
from tilewright.ascend.kernels.fused.staging import REPACKING, stage_operands
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.kernels.matmul.planner import TEMPLATES as MATMUL_TEMPLATES
from tilewright.ascend.kernels.matmul.staging import stage_products
from tilewright.ir.backend import Options, Schedule
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.program import Program, Work

_TEMPLATES: dict[type, Collection[str]] = {Matmul: MATMUL_TEMPLATES, MapReduce: FUSED_TEMPLATES}


def plan_staged(
    program: Program, chip: Chip, options: Options, plan_work: Callable[[Work, Options], AscendKernel]
) -> Schedule:
    """Plan each step alone, with the kernels that bring its operands into a form that it can take.

    A forced template applies to the last product or the last fused kernel, if it is one of theirs, and
    otherwise to the last step.
    """
    program, reasons = stage_products(program, chip)
    program = replace(program, buffers=list(program.buffers))
    staged = []
    for index, step in enumerate(program.steps):
        for each in stage_operands(step, program, chip) if isinstance(step.work, MapReduce) else [step]:
            is_added = type(each.work) is not type(step.work)
            staged.append((each, REPACKING if is_added else reasons.get(index)))
    program.steps = [step for step, _ in staged]
    own = [
        i for i, step in enumerate(program.steps) if options.template in _TEMPLATES.get(type(step.work), ())
    ]
    forced = own[-1] if own else len(staged) - 1
    kernels = []
    for index, (step, reason) in enumerate(staged):
        kernel = plan_work(step.work, options if index == forced else replace(options, template=None))
        kernels.append(
            replace(kernel, notes=[f"added because {reason}", *kernel.notes]) if reason else kernel
        )
    return Schedule(program, tuple(kernels))
