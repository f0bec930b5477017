"""A planned CPU kernel: routines, which are code, bound to parameters, which are data."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from tilewright._progress import counted
from tilewright.cpu.builder import Module
from tilewright.cpu.jit import code_cache, llvm
from tilewright.cpu.kernels.frame import ENTRY_POINT, Frame
from tilewright.cpu.machine import Machine
from tilewright.cpu.runtime.late import Entry, Record, SizeOperation, Source
from tilewright.cpu.runtime.native import runtime
from tilewright.cpu.runtime.records import Base
from tilewright.ir.backend import Launcher
from tilewright.ir.errors import InternalError
from tilewright.ir.sizes import pinned

Param: TypeAlias = "int | float | Real | Sequence[int] | Helper"


@dataclass(frozen=True)
class Real:
    """A size that a routine reads as a float64."""

    size: int


class Routine(Protocol):
    """A frozen dataclass that emits a function. Its `repr` is the key of its code, so it holds no sizes."""

    def emit(self, frame: Frame) -> None: ...


@dataclass(frozen=True)
class Helper:
    """A routine that another runs through `Frame.call`.

    Each is compiled alone, so the variants of a kernel's parts add up where inlining would multiply them.
    """

    routine: Routine
    params: Mapping[str, Param] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """A routine run over `items` independent work items, in any order and on any threads.

    `grain` is how many items are worth handing to another thread: about 10 microseconds' work. With fewer
    than two grains the stage runs on the calling thread.
    """

    routine: Routine
    params: Mapping[str, Param]
    items: int
    grain: int = 1


class WeightStream(NamedTuple):
    """An operand whose time is that of coming from memory, and whose items are read in turn."""

    operand: int
    items: int
    item_bytes: int


Call = TypeVar("Call", Stage, Helper)


@dataclass(frozen=True)
class CpuKernel:
    """Stages that run one after another in one launch.

    `offsets_bytes` has an entry for each of the step's buffers. See `Frame` for the two workspaces.
    """

    machine: Machine
    stages: Sequence[Stage]
    offsets_bytes: Sequence[int]
    template: str = ""
    tiling: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    declined: Mapping[str, str] = field(default_factory=dict)
    scratch_bytes: int = 0
    shared_bytes: int = 0
    scalar_count: int = 0
    dumps: Sequence[tuple[str, Callable[[], str]]] = ()  # for `Plan.dump`
    stream: WeightStream | None = None  # threads that wait in an earlier step prefetch it

    @property
    def workspace_bytes(self) -> int:
        return self.shared_bytes + self.machine.threads * self.scratch_bytes

    def with_fixed_code(self) -> "CpuKernel":
        """The same with no size in any routine. One that has is given its number, and the region shrinks."""
        return replace(self, stages=[_with_fixed_code(stage) for stage in self.stages])

    def source(self) -> str:
        return "\n".join(llvm.optimised_ir(self._build(routine)[0]) for routine in self._routines)

    def assembly(self) -> str:
        return "\n".join(llvm.assembly(self._build(routine)[0]) for routine in self._routines)

    @property
    def _routines(self) -> list[Routine]:
        return list(dict.fromkeys(routine for stage in self.stages for routine in _routines_of(stage)))

    def _build(self, routine: Routine) -> tuple[Module, Sequence[str]]:
        module = Module(type(routine).__name__, self.machine.isa)
        frame = Frame(module)
        routine.emit(frame)
        frame.builder.finish()
        return module, frame.param_names

    def load(self) -> Launcher:
        count = len(self.offsets_bytes)
        return link(
            [(self, [Source.argument(i) for i in range(count + self.scalar_count)])],
            Record(count, (), self.scalar_count),
        )

    def stage_records(self, record: Record) -> Entry:
        """Compile if need be, and return the address of a `StageRecord` for each stage."""

        def word(param: Param) -> Entry:
            if isinstance(param, Helper):
                return record.table(bind(param))
            if isinstance(param, float):
                return int(struct.unpack("q", struct.pack("d", param))[0])
            if isinstance(param, Real):
                return record.apply(SizeOperation.AS_FLOAT, param.size)
            return record.table(param) if isinstance(param, Sequence) else param

        def bind(call: Stage | Helper) -> list[Entry]:
            """The address of the routine's code, then its parameter block."""
            record.pin(code := self._compile(call.routine))
            if missing := set(code.param_names).difference(call.params):
                raise InternalError(f"{call.routine} was not given its parameters {sorted(missing)}")
            return [code.library.address(ENTRY_POINT), *(word(call.params[x]) for x in code.param_names)]

        words: list[Entry] = []
        for stage in self.stages:
            function, *params = bind(stage)
            words += function, record.table(params), stage.items, stage.grain
        return record.table(words)

    def _compile(self, routine: Routine) -> code_cache.Code:
        name = f"{type(routine).__module__}.{routine!r}"
        return code_cache.get(name, self.machine.isa, [ENTRY_POINT], lambda: self._build(routine))


def link(
    steps: Sequence[tuple[CpuKernel, Sequence[Source]]], record: Record, arena_bytes: int = 0
) -> Launcher:
    """One native function that runs these kernels in turn, each on the operands listed with it."""
    kernels = {id(kernel): kernel for kernel, _ in steps}
    stages = {
        key: kernel.stage_records(record) for key, kernel in counted([*kernels.items()], "Compiling kernels")
    }
    scratch_bytes = record.greatest([kernel.scratch_bytes for kernel in kernels.values()])
    shared_bytes = record.greatest([kernel.shared_bytes for kernel in kernels.values()])
    records, streams = [], {}
    for number, (kernel, sources) in enumerate(steps):
        moved = zip(sources, [*kernel.offsets_bytes, *[0] * kernel.scalar_count], strict=True)
        places = [(source.word, source.addend + own) for source, own in moved]
        records.append(
            [len(sources), record.table([*chain(*places)]), len(kernel.stages), stages[id(kernel)]]
        )
        if stream := kernel.stream:
            streams[number] = record.table([stream.items, stream.item_bytes, *places[stream.operand]])
    # After the last of several streams comes the first, in the next call.
    following = streams[min(streams)] if len(streams) > 1 else record.table([0, 0, *Source(Base.NULL)])
    for number in reversed(range(len(steps))):
        records[number].append(following)
        following = streams.get(number, following)
    plan = [arena_bytes, scratch_bytes, shared_bytes, len(steps), *chain(*records)]
    return runtime().bind(record.finish(plan))


def _with_fixed_code(call: Call) -> Call:
    helpers = {name: _with_fixed_code(x) for name, x in call.params.items() if isinstance(x, Helper)}
    return replace(call, routine=pinned(call.routine), params={**call.params, **helpers})


def _routines_of(call: Stage | Helper) -> Iterator[Routine]:
    yield call.routine
    for param in call.params.values():
        if isinstance(param, Helper):
            yield from _routines_of(param)
