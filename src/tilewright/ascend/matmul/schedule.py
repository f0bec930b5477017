"""Planning a program that may hold products."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernel import AscendKernel
from tilewright.ascend.matmul.planner import TEMPLATES
from tilewright.ascend.matmul.staging import stage_products
from tilewright.core.backend import Options, Schedule
from tilewright.core.matmul import Matmul
from tilewright.core.program import Program, Work


def plan_staged(
    program: Program, chip: Chip, options: Options, plan_work: Callable[[Work, Options], AscendKernel]
) -> Schedule:
    """Plan each step alone, with the vector kernels that its products need.

    A forced template applies to the last step or, if it is a product's, to the last product.
    """
    program, reasons = stage_products(program, chip)
    products = [index for index, step in enumerate(program.steps) if isinstance(step.work, Matmul)]
    forced = products[-1] if products and options.template in TEMPLATES else len(program.steps) - 1
    kernels = []
    for index, step in enumerate(program.steps):
        kernel = plan_work(step.work, options if index == forced else replace(options, template=None))
        if index in reasons:
            kernel = replace(kernel, notes=[f"added because {reasons[index]}", *kernel.notes])
        kernels.append(kernel)
    return Schedule(program, tuple(kernels))
