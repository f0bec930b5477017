"""What a back end provides, and how it chooses among its templates and explains the choice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.program import Program, Work

T = TypeVar("T")

OPTIMISATIONS = ("input_cache", "broadcast_cse", "vf_fusion")
Precision: TypeAlias = Literal["exact", "fast"]


@dataclass(frozen=True)
class Options:
    """What the user asked of the planner."""

    template: str | None = None
    disable: frozenset[str] = frozenset()


class Kernel(Protocol):
    """One planned launch."""

    @property
    def template(self) -> str: ...

    @property
    def tiling(self) -> dict[str, Any]:
        """The numbers that the planner chose. Values are fit for JSON."""

    @property
    def notes(self) -> Sequence[str]:
        """Why this template, and what became of each optimisation; a line each."""

    @property
    def declined(self) -> Mapping[str, str]:
        """Each other template, with the reason that it was not chosen."""

    @property
    def workspace_bytes(self) -> int: ...

    def load(self) -> Callable[..., object]:
        """Compile if need be, and return the function that launches the kernel.

        It takes a handle (see `arrays.Handle`) for each of the step's buffers, then the step's scalars.
        It stays valid for as long as the kernel object lives.
        """


class Schedule(NamedTuple):
    """A program, as the back end may have rewritten it, and a kernel for each of its steps."""

    program: Program
    kernels: tuple[Kernel, ...]


class Backend(Protocol):
    """A target. What it cannot do, it refuses with an `UnsupportedError`."""

    @property
    def name(self) -> str: ...

    def plan(self, program: Program, options: Options) -> Schedule: ...

    def source(self, schedule: Schedule, name: str) -> str: ...

    def profile(self, schedule: Schedule, **options: Any) -> Any: ...

    def export(self, schedule: Schedule, folder: Path, **options: Any) -> Path: ...


def plan_steps(program: Program, options: Options, plan_work: Callable[[Work, Options], Kernel]) -> Schedule:
    """Plan each step alone. A forced template applies to the last, as `Plan.template` names the last."""
    free = replace(options, template=None)
    last = len(program.steps) - 1
    kernels = (plan_work(step.work, options if i == last else free) for i, step in enumerate(program.steps))
    return Schedule(program, tuple(kernels))


class Ineligible(Exception):
    """Raised by a template that cannot take the work. The message is the reason, in a few words."""


def choose_template(
    templates: Mapping[str, Callable[[], T]], forced: str | None
) -> tuple[str, T, dict[str, str]]:
    """The name and plan of the forced template, or else the first eligible one, and why not the others."""
    if forced is not None and forced not in templates:
        raise ArgumentError(f"template={forced!r} is not one of this work's: {', '.join(templates)}")
    reasons = {}
    for name in templates if forced is None else [forced]:
        try:
            planned = templates[name]()
        except Ineligible as reason:
            if forced is not None:
                raise ArgumentError(f"template={forced!r} is not eligible: {reason}") from None
            reasons[name] = str(reason)
            continue
        untried = f"{name} is preferred" if forced is None else f"{name} was forced"
        return name, planned, {other: reasons.get(other, untried) for other in templates if other != name}
    raise UnsupportedError("no template takes this work: " + "; ".join(map(": ".join, reasons.items())))
