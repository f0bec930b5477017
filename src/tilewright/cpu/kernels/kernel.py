"""A planned CPU kernel: routines, which are code, bound to parameters, which are data."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.cpu.builder import Module
from tilewright.cpu.jit import code_cache, llvm
from tilewright.cpu.kernels.frame import ENTRY_POINT, Frame
from tilewright.cpu.machine import PAGE_BYTES, Machine
from tilewright.cpu.runtime.native import runtime
from tilewright.ir.dtypes import INT64
from tilewright.ir.errors import InternalError
from tilewright.ir.integers import round_up

Param: TypeAlias = "int | float | Sequence[int] | Helper"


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


class _Record(np.ndarray[Any, Any]):
    """A `Launch` record, which keeps alive the code and the tables whose addresses it holds."""

    pinned: list[object]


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
    dumps: Sequence[tuple[str, Callable[[], str]]] = ()  # for `Plan.dump`

    @property
    def workspace_bytes(self) -> int:
        return self.shared_bytes + self.machine.threads * self.scratch_bytes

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

    def load(self) -> Callable[..., object]:
        pinned: list[object] = []

        def table(words: Sequence[int]) -> int:
            pinned.append(array := np.array(words, INT64))
            return array.ctypes.data

        def word(param: Param) -> int:
            if isinstance(param, Helper):
                return table(bind(param))
            if isinstance(param, float):
                return int(struct.unpack("q", struct.pack("d", param))[0])
            return param if isinstance(param, int) else table(param)

        def bind(call: Stage | Helper) -> list[int]:
            """The address of the routine's code, then its parameter block."""
            pinned.append(code := self._compile(call.routine))
            if missing := set(code.param_names).difference(call.params):
                raise InternalError(f"{call.routine} was not given its parameters {sorted(missing)}")
            return [code.library.address(ENTRY_POINT), *(word(call.params[x]) for x in code.param_names)]

        workspaces = (
            round_up(size_bytes, PAGE_BYTES) for size_bytes in (self.scratch_bytes, self.shared_bytes)
        )
        words = [len(self.offsets_bytes), table(self.offsets_bytes), *workspaces, len(self.stages)]
        for stage in self.stages:
            function, *params = bind(stage)
            words += function, table(params), stage.items, stage.items // stage.grain
        record = np.array(words, INT64).view(_Record)
        record.pinned = pinned
        return runtime().bind(record)

    def _compile(self, routine: Routine) -> code_cache.Code:
        name = f"{type(routine).__module__}.{routine!r}"
        return code_cache.get(name, self.machine.isa, [ENTRY_POINT], lambda: self._build(routine))


def _routines_of(call: Stage | Helper) -> Iterator[Routine]:
    yield call.routine
    for param in call.params.values():
        if isinstance(param, Helper):
            yield from _routines_of(param)
