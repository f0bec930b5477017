"""Ordering between cores: cross-core flags, and SyncAll.

A flag is a counter in the core that waits. The rules are those of kernel_operator_sync_impl.h, in dav_c220/
and dav_3510/.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ascend.chips import Chip, Core, Pipe
from tilewright.ascend.ir.cores import SECOND_SUB_BLOCK_IDS, Mode
from tilewright.ascend.ir.errors import ParameterError, UnsupportedInstructionError
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import Operands, Signal, SignalKind
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.language.isa.sync import Synchronisation
from tilewright.ascend.language.tracing import current, emit

MAX_ID = 10
"""SyncAll takes the next four."""


@dataclass(frozen=True, eq=False)
class CrossCoreFlag(Synchronisation):
    named_pipe: Pipe
    id: Scalar
    mode: int
    core: Core

    @property
    def pipe(self) -> Pipe:
        return self.named_pipe

    @property
    def joins_blocks(self) -> bool:
        return self.mode == Mode.KIND

    def validate(self, chip: Chip) -> None:
        self.require_pipes(self.named_pipe)
        self.require_integers("id")
        if self.mode not in (Mode.KIND, Mode.VECTORS, Mode.BLOCK, Mode.PAIR):
            raise ParameterError(f"{self.name}: mode is {self.mode!r}, and must be 0, 1, 2 or 4")
        self.require_support(self.mode != Mode.PAIR or chip.has_direct_paths, chip, "in mode 4")
        if self.mode != Mode.KIND and current().kind is not Core.MIXED:
            raise UnsupportedInstructionError(f"{self.name} in mode {self.mode} needs core='mixed'")
        if self.mode == Mode.VECTORS and self.core is Core.CUBE:
            raise UnsupportedInstructionError(f"{self.name} in mode 1 is between the two vector cores")
        # IsSplitCubePipe leaves it out, and the call then does nothing.
        is_dropped = chip.has_direct_paths and self.core is Core.CUBE and self.named_pipe is Pipe.MTE3
        self.require_support(not is_dropped, chip, "on a cube core's MTE3")

    def check(self, a: Operands, chip: Chip) -> None:
        is_second = self.mode == Mode.PAIR and self.core is Core.CUBE and a.id >= SECOND_SUB_BLOCK_IDS
        least = SECOND_SUB_BLOCK_IDS * is_second
        self.require_range("id", a.id, least, least + MAX_ID)

    def spell(self, c: Speller) -> str:
        return f"{self.name}<{int(self.mode)}, PIPE_{self.named_pipe.name}>({c.cast('uint16_t', self.id)})"


class CrossCoreSetFlag(CrossCoreFlag):
    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        if self.named_pipe is Pipe.S and self.mode != Mode.PAIR:
            raise ParameterError(f"{self.name} takes pipe S only in mode 4")

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.CROSS_SET, (int(self.mode), a.id))


@dataclass(frozen=True, eq=False)
class CrossCoreWaitFlag(CrossCoreFlag):
    stalls_core: bool

    @property
    def pipe(self) -> Pipe:
        return Pipe.S if self.stalls_core else self.named_pipe

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.CROSS_WAIT, (int(self.mode), a.id))


@dataclass(frozen=True, eq=False)
class SyncAll(Synchronisation):
    kind: Core

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    @property
    def is_for_any_core(self) -> bool:
        return True

    @property
    def joins_blocks(self) -> bool:
        return True

    def validate(self, chip: Chip) -> None:
        if self.kind is Core.CUBE:
            raise UnsupportedInstructionError("SyncAll needs vector cores: use a cross-core flag in mode 0")

    def signal(self, a: Operands) -> Signal:
        return Signal(SignalKind.SYNC_ALL, (Mode.LAUNCH, 0))

    def spell(self, c: Speller) -> str:
        return f"SyncAll<{str(self.kind is Core.VECTOR).lower()}>()"


def cross_core_set_flag(pipe: Pipe, id: Scalar = 0, *, mode: int = 2) -> None:
    """Add one to other cores' flag `id`, from 0 to 10, once `pipe` has finished its earlier work.

    In mode 2 the cube core signals both vector cores of its block, and they signal it together. Mode 0 joins
    all cores of one kind, and mode 1 a block's two vector cores. Mode 4, on the 950, joins the cube core and
    one vector core; the cube core adds 16 to the id for the second. A flag counts to 15.
    """
    emit(CrossCoreSetFlag(pipe, id, mode, current().core))


def cross_core_wait_flag(pipe: Pipe, id: Scalar = 0, *, mode: int = 2) -> None:
    """Stall `pipe` until the flag is above 0, then take one from it. On A2 the scalar unit stalls instead."""
    trace = current()
    emit(CrossCoreWaitFlag(pipe, id, mode, trace.core, not trace.chip.has_direct_paths))


def sync_all() -> None:
    """Wait until every core of the launch has come here and finished its earlier work."""
    emit(SyncAll(current().kind))
