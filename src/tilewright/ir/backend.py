"""What a back end provides to the pipeline."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, get_args

from tilewright._progress import counted
from tilewright.ir.chain import Chain
from tilewright.ir.errors import ArgumentError
from tilewright.ir.matmul import Matmul
from tilewright.ir.program import Program, Step
from tilewright.ir.sizes import reused

if TYPE_CHECKING:
    from tilewright.ir.exports import Export

OPTIMISATIONS = ("input_cache", "broadcast_cse", "vf_fusion")
# What a target may do to products. One that does not is free to ignore these names.
FUSIONS = ("chain", "online_softmax", "skip_masked", "epilogue", "prologue", "fold_constants", "prepack")
Precision: TypeAlias = Literal["exact", "fast", "hf32", "bfloat16"]

# It takes a handle (see `runtime.arrays.Handle`) for each buffer, and then the scalars.
Launcher: TypeAlias = Callable[..., object]


@dataclass(frozen=True)
class Options:
    """What the user asked of the planner."""

    template: str | None = None
    disable: frozenset[str] = frozenset()
    precision: Precision | None = None  # None: a kernel may spend the slack that its results have
    tiling: tuple[tuple[str, Hashable], ...] = ()  # the forced fields of `Kernel.tiling`
    weights: Literal["int8", "int4"] | None = None  # to which the constants of products are quantised

    @property
    def unforced(self) -> "Options":
        """For the kernels that the user's choices were not meant for."""
        return replace(self, template=None, tiling=())

    def forced_counts(self, *names: str) -> dict[str, int]:
        """Those of these fields that are forced. `plan_steps` checks any others against the kernel."""
        counts = {}
        for name, value in self.tiling:
            if name in names:
                if type(value) is not int or value < 1:
                    raise ArgumentError(f"tiling: {name} must be a positive integer, not {value!r}")
                counts[name] = value
        return counts


def as_precision(name: Precision | None) -> Precision | None:
    if name is not None and not (isinstance(name, str) and name in get_args(Precision)):
        raise ArgumentError(f'precision must be "exact", "fast", "hf32", "bfloat16" or None, not {name!r}')
    return name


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

    def load(self) -> Launcher:
        """Compile if need be. The launcher takes its step's buffers and scalars."""


class Schedule(NamedTuple):
    """A finished program, and a kernel for each of its steps."""

    program: Program
    kernels: tuple[Kernel, ...]


class Backend(Protocol):
    """A target. What it cannot do, it refuses with an `UnsupportedError`."""

    @property
    def name(self) -> str: ...

    @property
    def is_host(self) -> bool:
        """Whether its kernels run on the processor that Python does, where other libraries' run too."""

    @property
    def alignment_bytes(self) -> int:
        """What its kernels would like of a buffer's address."""

    @property
    def doublings_per_range(self) -> int:
        """How wide a range of sizes one choice of tiling serves well."""

    def check_fused(self, work: Matmul | Chain, options: Options) -> None:
        """Raise `Ineligible` unless it runs this work, maps and packing included, and gains by that."""

    def stage(self, program: Program, options: Options) -> Program:
        """Add the steps that bring operands into a form that its kernels accept."""

    def plan(self, program: Program, options: Options) -> Schedule: ...

    def link(self, schedule: Schedule) -> Launcher:
        """The launcher takes the program's parameters, sizes and scalars, and finds its own arena."""

    def source(self, schedule: Schedule, name: str, labels: Sequence[str] = ()) -> str:
        """`labels` are the user's names for the caller's buffers; one may be empty."""

    def profile(self, schedule: Schedule, **options: Any) -> Any: ...

    def export(self, export: "Export") -> Path: ...


def plan_steps(
    program: Program,
    options: Options,
    plan_step: Callable[[Step, Options], Kernel],
    forced: int | None = None,
    keep: Callable[[object, Callable[[], list[Kernel]]], list[Kernel]] = lambda _, plan: plan(),
) -> Schedule:
    """Plan each step alone, and like steps once. The user's choices apply to step `forced`, or the last.

    `keep` is given what is to be planned, and the function that does so, in case it knows the kernels.
    """
    free, jobs = options.unforced, dict[tuple[Step, Options], int]()
    forced = len(program.steps) - 1 if forced is None else forced
    numbers = [
        jobs.setdefault((step.in_isolation, options if i == forced else free), len(jobs))
        for i, step in enumerate(program.steps)
    ]
    planned = keep([*jobs], lambda: [reused(plan_step, *job) for job in counted([*jobs], "Planning kernels")])
    kernels = tuple(planned[number] for number in numbers)
    for name, value in options.tiling:
        found = kernels[forced].tiling if kernels else {}
        if name not in found:
            raise ArgumentError(
                f"tiling: there is no field {name!r}, only {', '.join(found) or 'an empty plan'}"
            )
        if frozen(found[name]) != value:
            raise ArgumentError(
                f"tiling: {name}={value!r} cannot be forced: the template {kernels[forced].template} "
                f"has {name}={found[name]!r} here"
            )
    return Schedule(program, kernels)


def frozen(value: object) -> Hashable:
    """A field of a tiling in a form that can be a key."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value
