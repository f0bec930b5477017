"""A plan's modelled time by operator. The like steps of a model's layers are one operator."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.ascend.model.timing.profile import OperatorTime, Profile
from tilewright.ir.backend import Schedule
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.program import Step

_TELLING = {
    *REDUCTIONS,
    Op.GATHER,
    Op.SQRT,
    Op.RSQRT,
    Op.EXP,
    Op.LOG,
    Op.TANH,
    Op.ERF,
    Op.SIN,
    Op.COS,
    Op.RINT,
}
"""The operations by which a reader knows a norm from a softmax or an activation."""


def by_operator(
    schedule: Schedule, launches: Sequence[Profile], names: Mapping[int, str]
) -> tuple[OperatorTime, ...]:
    """The longest first. `names` are those of the buffers that are a model's own tensors."""
    times: defaultdict[tuple[str, str, tuple[str, ...]], list[float]] = defaultdict(list)
    for step, kernel, launch in zip(schedule.program.steps, schedule.kernels, launches, strict=True):
        tensors = dict.fromkeys(re.sub(r"\b\d+\b", "*", names[x]) for x in step.buffers if x in names)
        times[_work(step), kernel.template, tuple(tensors)].append(launch.time_us)
    rows = (OperatorTime(*key, len(each), sum(each)) for key, each in times.items())
    return tuple(sorted(rows, key=lambda row: -row.time_us))


def _work(step: Step) -> str:
    if not isinstance(step, MapReduce):
        return str(step)
    operations = ", ".join(dict.fromkeys(x.op for x in step.body if x.op in _TELLING)) or "arithmetic"
    return f"{operations} to {step.views[0].dtype}, over {list(step.views[0].shape)}"
