"""What ran where."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.ir.backend import Schedule

# A growing KV cache gives every generated token kernels of its own, so a full list runs to hundreds.
_MOST_ROWS = 25


@dataclass
class KernelRuns:
    """A kernel, with `.template` and `.tiling` as in a plan, and how often it was launched."""

    work: str
    kernel: Any
    calls: int = 0

    @cached_property
    def time_us(self) -> float | None:
        """The modelled time of one launch, on an Ascend target."""
        return self.kernel.profile().time_us if hasattr(self.kernel, "profile") else None


class Report:
    """Made by `record`. Operators are counted by their ATen names, and views not at all."""

    def __init__(self) -> None:
        self.in_tilewright: Counter[str] = Counter()
        self.in_pytorch: Counter[tuple[str, str]] = Counter()  # by operator and reason
        self._kernels: dict[int, KernelRuns] = {}

    @property
    def kernels(self) -> list[KernelRuns]:
        """In the order of their first launches."""
        return list(self._kernels.values())

    @property
    def time_us(self) -> float | None:
        """The modelled time of all the launches on Ascend targets. It leaves out what ran in PyTorch."""
        times = [runs.calls * runs.time_us for runs in self.kernels if runs.time_us is not None]
        return sum(times) if times else None

    def __str__(self) -> str:
        launches = sum(runs.calls for runs in self.kernels)
        lines = [f"Tilewright ran {self.in_tilewright.total()} operators in {launches} launches"]
        if self.time_us is None:
            lines += _most_launched(self.kernels)
        else:
            lines[0] += f", {self.time_us:.1f} us (modelled)"
            lines += _timed(self.kernels)
        lines.append(f"PyTorch ran {self.in_pytorch.total()} operators")
        left = [(str(calls), *why) for why, calls in self.in_pytorch.most_common()]
        return "\n".join(lines + _table([("calls", "operator", "reason"), *left]))


def _most_launched(kernels: Sequence[KernelRuns]) -> list[str]:
    launches: Counter[tuple[str, str]] = Counter()
    for runs in kernels:
        launches[runs.kernel.template, runs.work] += runs.calls
    rows = [(str(calls), *kind) for kind, calls in launches.most_common(_MOST_ROWS)]
    lines = _table([("calls", "template", "work"), *rows])
    if len(launches) > len(rows):
        lines.append(f"  and {len(launches) - len(rows)} more; `.kernels` has them all")
    return lines


def _timed(kernels: Sequence[KernelRuns]) -> list[str]:
    rows = [("calls", "modelled us each", "template", "work")]
    for runs in kernels:
        time = "" if runs.time_us is None else f"{runs.time_us:.2f}"
        rows.append((str(runs.calls), time, runs.kernel.template, runs.work))
    return _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned columns, or nothing if there is only the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if len(rows) > 1 else []


_current: ContextVar[Report | None] = ContextVar("report", default=None)


def note_in_pytorch(operators: Iterable[tuple[str, str]]) -> None:
    if (report := _current.get()) is not None:
        report.in_pytorch.update(operators)


def note_in_tilewright(operators: Iterable[str], schedule: Schedule) -> None:
    if (report := _current.get()) is not None:
        report.in_tilewright.update(operators)
        for step, kernel in zip(schedule.program.steps, schedule.kernels, strict=True):
            if id(kernel) not in report._kernels:
                report._kernels[id(kernel)] = KernelRuns(str(step), kernel)
            report._kernels[id(kernel)].calls += 1


@contextmanager
def record() -> Iterator[Report]:
    """Collect what this thread's compiled graphs, forward and backward, run within the block."""
    token = _current.set(report := Report())
    try:
        yield report
    finally:
        _current.reset(token)
