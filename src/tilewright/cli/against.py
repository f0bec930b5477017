"""`tilewright profile --against`: the times that msprof measured, beside modelled ones."""

import functools
import itertools
import operator
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright.ascend.model.timing.profile import Profile
from tilewright.cli import units
from tilewright.cli.analysis import Analysis
from tilewright.cli.msprof import Operand, Operation, Task, read_tasks
from tilewright.cli.terminal import show, table
from tilewright.frontends.numpy.tracer import Tracer
from tilewright.ir.backend import Precision
from tilewright.ir.layout import Layout
from tilewright.library import activations

_ROWS_SHOWN = 40
_OTHER_KERNELS = "They are of other kernels than ours, so a ratio is not the model's error alone."


def _last(weight: Tracer) -> tuple[int, ...]:
    return tuple(range(-weight.ndim, 0))


def _swiglu(x: Tracer) -> object:
    gate, up = np.split(x, 2, axis=-1)
    return gate * tw.sigmoid(gate) * up


_FORMULAS: dict[str, Callable[..., object]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "realdiv": operator.truediv,
    "div": operator.truediv,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "neg": operator.neg,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "rsqrt": tw.rsqrt,
    "tanh": np.tanh,
    "sigmoid": tw.sigmoid,
    "swish": lambda x: x * tw.sigmoid(x),
    "gelu": functools.partial(activations.gelu, approximate="tanh"),
    "swiglu": _swiglu,
    "cast": lambda x: x,
    "softmax": tw.softmax,
    "layernorm": lambda x, weight, bias: tw.layer_norm(x, weight, bias, axis=_last(weight)),
    "rmsnorm": lambda x, weight: tw.rms_norm(x, weight, axis=_last(weight)),
    "addrmsnorm": lambda x, y, weight: (tw.rms_norm(x + y, weight), x + y),
}
"""By CANN's name, without its version. The file has no attributes, so an axis is taken to be the last."""


class Row(NamedTuple):
    label: str
    tasks: Sequence[Task]
    profile: Profile | None
    reason: str = ""
    """Why there is no profile."""

    @property
    def measured_us(self) -> float:
        return statistics.median(task.time_us for task in self.tasks)

    @property
    def pipes_us(self) -> dict[str, float]:
        pipes = {p: statistics.median(x.pipes_us[p] for x in self.tasks) for p in self.tasks[0].pipes_us}
        return {pipe: busy_us for pipe, busy_us in pipes.items() if busy_us}

    def to_dict(self) -> dict[str, object]:
        return {
            "task": self.label,
            "calls": len(self.tasks),
            "measured_us": self.measured_us,
            "measured_pipes": self.pipes_us,
            "modelled_us": self.profile and self.profile.time_us,
            "modelled_pipes": self.profile and dict(self.profile.pipes),
            "reason": self.reason or None,
        }


class Comparison(NamedTuple):
    rows: list[Row]
    note: str


def compare_file(path: Path, target: object, *, exact: bool) -> Comparison:
    """Each distinct operation in the file beside our plan for it, the one that took longest in all first."""
    groups: dict[Operation, list[Task]] = defaultdict(list)
    for task in read_tasks(path):
        groups[task.operation].append(task)
    rows = []
    for operation, tasks in sorted(groups.items(), key=lambda x: -sum(task.time_us for task in x[1])):
        try:
            rows.append(Row(_label(operation), tasks, _plan(operation, target).profile(exact=exact)))
        except (tw.ArgumentError, tw.ArgumentTypeError, tw.UnsupportedError, tw.TraceError) as refusal:
            rows.append(Row(_label(operation), tasks, None, str(refusal).splitlines()[0]))
    return Comparison(rows, _OTHER_KERNELS)


def compare_call(path: Path, analysis: Analysis) -> Comparison:
    """The file's runs of a plan's exported kernels, or else of any operator on the plan's inputs."""
    tasks, rows = read_tasks(path), []
    names = [f"{part.kernel.launch.program.name}_kernel" for part in analysis.parts]
    for part, name in zip(analysis.parts, names, strict=True):
        # Kernels of one name run in the plan's order, call after call.
        runs = [task for task in tasks if name in task.name][
            names[: part.number].count(name) :: names.count(name)
        ]
        rows += [Row(f"kernel {part.number}: {name}", runs, part.profile)] if runs else []
    if rows:
        return Comparison(rows, "The file does not give their sizes, which are taken to be this plan's.")
    inputs = tuple(Operand(tuple(x["shape"]), x["dtype"]) for x in analysis.plan.to_dict()["inputs"])
    groups: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        if task.operation.inputs == inputs:
            groups[_label(task.operation)].append(task)
    if not groups:
        raise tw.ArgumentError(
            f"{path} has no task named like {' or '.join(dict.fromkeys(names))}, and none on "
            f"{', '.join(map(str, inputs))}. Without an operator, --against models all that the file has."
        )
    return Comparison([Row(label, runs, analysis.profile) for label, runs in groups.items()], _OTHER_KERNELS)


def _label(operation: Operation) -> str:
    return f"{operation.type}({', '.join(map(str, operation.inputs))})"


def _plan(operation: Operation, target: object) -> tw.Plan:
    kind = operation.type.lower().rstrip("0123456789").removesuffix("v")
    if not operation.is_on_cores:
        raise tw.UnsupportedError("it did not run on the AI cores")
    if kind not in (*_FORMULAS, "matmul", "batchmatmul"):
        raise tw.UnsupportedError("no formula for this type")
    if not operation.inputs or not operation.results:
        raise tw.UnsupportedError("the file has no shapes: profile at level 1")
    if operation.is_fractal:
        raise tw.UnsupportedError("an operand is in a fractal format")
    if kind.endswith("matmul"):
        precision: Precision | None = "hf32" if operation.is_hf32 else None
        return tw.plan(tw.matmul, *_factors(operation), target=target, precision=precision)
    formula, dtype = _FORMULAS[kind], tw.spec((), operation.results[0].dtype).dtype

    def task(*arrays: Tracer) -> object:
        results = formula(*arrays)
        return results.astype(dtype) if isinstance(results, Tracer) else results

    return tw.plan(tw.fuse(task), *(tw.spec(*x) for x in operation.inputs), target=target)


def _factors(operation: Operation) -> list[Layout]:
    """Transposed as the result's shape demands. Where both ways fit, a factor is taken as it lies."""
    specs, result = [tw.spec(*x) for x in operation.inputs], operation.results[0].shape
    if len(specs) >= 2 and min(x.ndim for x in specs[:2]) >= 2:
        for a, b in itertools.product(*((x, _transposed(x)) for x in specs[:2])):
            if (a.shape[-2], b.shape[-1]) == result[-2:] and a.shape[-1] == b.shape[-2]:
                return [a, b, *specs[2:3]]
    raise tw.UnsupportedError(f"no product of these has the shape {list(result)}")


def _transposed(x: Layout) -> Layout:
    shape, strides = ((*values[:-2], values[-1], values[-2]) for values in (x.shape, x.strides))
    return Layout(shape, strides, x.dtype)


def summarise_comparison(comparison: Comparison, target: object) -> None:
    modelled = [(row, row.profile) for row in comparison.rows if row.profile is not None]
    results = table(
        f"Modelled on {target}", "Task", ">Calls", ">Measured", ">Modelled", ">Ratio", "Busiest pipe"
    )
    for row, profile in modelled[:_ROWS_SHOWN]:
        ratio = f"{profile.time_us / row.measured_us:.2f}" if row.measured_us else ""
        times = map(units.duration, (row.measured_us, profile.time_us))
        results.add_row(row.label, f"{len(row.tasks):,}", *times, ratio, _busiest(row, profile))
    if modelled:
        show(results)
        print("Measured times are medians.", comparison.note)
    if (hidden := len(modelled) - _ROWS_SHOWN) > 0:
        print(f"--json has {hidden:,} more.")
    passed_over: dict[str, list[Task]] = defaultdict(list)
    for row in comparison.rows:
        passed_over[row.reason] += row.tasks
    total_us = sum(task.time_us for tasks in passed_over.values() for task in tasks)
    for reason, tasks in passed_over.items():
        if reason:
            types = ", ".join(dict.fromkeys(task.operation.type for task in tasks))
            share = units.share(sum(task.time_us for task in tasks), total_us)
            print(f"Not modelled, {share} of the time: {types}: {reason}")


def _busiest(row: Row, profile: Profile) -> str:
    pipe = max(row.pipes_us, key=row.pipes_us.__getitem__, default=None)
    if pipe is None:
        return ""
    return (
        f"{pipe} {units.duration(row.pipes_us[pipe])}, modelled {units.duration(profile.pipes.get(pipe, 0))}"
    )
