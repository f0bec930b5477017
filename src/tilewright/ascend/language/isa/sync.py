"""Ordering between the pipes of a core: flags, mutexes and barriers."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ascend.chips import Chip, Core, Pipe
from tilewright.ascend.ir.errors import ParameterError, UnsupportedInstructionError
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import Cost, Instruction, Operands, Signal, SignalKind
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.language.tracing import current, emit, emitter

_MISSING_EVENTS = ("S_M", "S_MTE1", "MTE1_S", "S_FIX", "M_MTE3", "MTE3_M", "MTE3_FIX")
"""The pairs of one core's pipes that `HardEvent` lacks."""


@dataclass(frozen=True, eq=False)
class Synchronisation(Instruction):
    def cost(self, a: Operands, chip: Chip) -> Cost:
        return Cost(0)

    def require_pipes(self, *pipes: Pipe) -> None:
        core = current().core
        for pipe in pipes:
            if not isinstance(pipe, Pipe):
                raise ParameterError(f"{self.name}: expected a Pipe, not {pipe!r}")
            if pipe not in core.pipes:
                raise UnsupportedInstructionError(f"{self.name}: a {core} core has no pipe {pipe.name}")


@dataclass(frozen=True, eq=False)
class Flag(Synchronisation):
    source: Pipe
    destination: Pipe
    id: Scalar = 0

    @property
    def event(self) -> str:
        return f"{self.source.name}_{self.destination.name}"

    def validate(self, chip: Chip) -> None:
        self.require_pipes(self.source, self.destination)
        self.require_integers("id")
        if self.source is self.destination:
            raise ParameterError(f"{self.name} joins two pipes; within one, use pipe_barrier")
        if self.event in _MISSING_EVENTS:
            raise UnsupportedInstructionError(f"Ascend C has no flag {self.event}: go by way of a third pipe")
        # HardEvent lists these, but the table in 核内同步能力概述.md says that the hardware has none.
        is_scalar = current().core is Core.CUBE and Pipe.S in (self.source, self.destination)
        if is_scalar and chip.architecture == 2201:
            raise UnsupportedInstructionError(
                f"a cube core of {chip} has no flag {self.event}, nor any other of pipe S: use pipe_barrier()"
            )

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_range("id", a.id, 0, chip.flag_ids - 1)

    def spell(self, c: Speller) -> str:
        return f"{self.name}<HardEvent::{self.event}>({c(self.id)})"


class SetFlag(Flag):
    """Set the flag once `source` has finished its earlier work. It does not stall `source`."""

    @property
    def pipe(self) -> Pipe:
        return self.source

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.SET, (self.source, self.destination, a.id))


class WaitFlag(Flag):
    """Stall `destination` until the flag is set, then clear it."""

    @property
    def pipe(self) -> Pipe:
        return self.destination

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.WAIT, (self.source, self.destination, a.id))


@dataclass(frozen=True, eq=False)
class Mutex(Synchronisation):
    holder: Pipe
    id: Scalar = 0

    @property
    def pipe(self) -> Pipe:
        return self.holder

    def validate(self, chip: Chip) -> None:
        self.require_support(chip.mutex_ids > 0, chip, "(it has no mutexes): use flags")
        self.require_pipes(self.holder)
        self.require_integers("id")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_range("id", a.id, 0, chip.mutex_ids - 1)

    def spell(self, c: Speller) -> str:
        return f"Mutex::{self.name}<PIPE_{self.holder.name}>({c(self.id)})"


class Lock(Mutex):
    """Stall the pipe until every unlock of this id that is earlier in program order has completed."""

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.LOCK, (a.id,))


class Unlock(Mutex):
    """Release the mutex once the pipe has finished its earlier work."""

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.UNLOCK, (a.id,))


@dataclass(frozen=True, eq=False)
class PipeBarrier(Synchronisation):
    drained: Pipe | None
    """None for every pipe, which stalls the scalar unit."""

    @property
    def pipe(self) -> Pipe:
        return Pipe.S if self.drained is None else self.drained

    @property
    def is_for_any_core(self) -> bool:
        return self.drained is None

    def validate(self, chip: Chip) -> None:
        self.require_pipes(self.pipe)
        if self.drained is Pipe.S:
            raise ParameterError("PipeBarrier does not take pipe S, whose code is already ordered")

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.BARRIER_ALL if self.drained is None else SignalKind.BARRIER)

    def spell(self, c: Speller) -> str:
        return f"PipeBarrier<PIPE_{'ALL' if self.drained is None else self.drained.name}>()"


set_flag = emitter(SetFlag)
wait_flag = emitter(WaitFlag)
lock = emitter(Lock)
unlock = emitter(Unlock)


def pipe_barrier(pipe: Pipe | None = None) -> None:
    """Finish the earlier work of one pipe before its next instruction, or that of all pipes before any."""
    emit(PipeBarrier(pipe))
