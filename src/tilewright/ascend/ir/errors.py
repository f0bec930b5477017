"""What the builder and the simulator report about a tile program."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir.errors import Error, UnsupportedError


class Source(NamedTuple):
    """The line of Python that made a statement."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelError(Error, ValueError):
    """A tile program would misbehave on a device. `source` and `block` say where, when that is known."""

    source: Source | None = None
    block: int | None = None

    def locate(self, source: Source | None = None, block: int | None = None) -> None:
        """Add what a caller knows. The innermost caller knows best, so nothing is overwritten."""
        self.source = self.source or source
        self.block = block if self.block is None else self.block

    def __str__(self) -> str:
        place = [str(self.source)] if self.source else []
        if self.block is not None:
            place.append(f"block {self.block}")
        return ": ".join([*place, super().__str__()])


class BufferOverflowError(KernelError):
    """The buffers do not fit their memory, or an access leaves its buffer."""


class OutOfBoundsError(KernelError):
    """An access leaves its GM tensor, or an index its scalar array."""


class AlignmentError(KernelError):
    """An address is not on the boundary that its instruction or memory needs."""


class ParameterError(KernelError):
    """An operand is outside its range, or of the wrong dtype or memory."""


class UnsupportedInstructionError(KernelError, UnsupportedError):
    """The chip, or this kind of core, lacks an instruction or one of its modes."""


class UninitializedError(KernelError):
    """On-chip bytes are used that hold no defined value."""


class RaceError(KernelError):
    """Two accesses to the same bytes, one of them a write, have no order."""


class CoreConflictError(RaceError):
    """Two cores touch the same bytes with no order between them, or store scalars into one cache line."""


class SyncError(KernelError):
    """A flag, a mutex or the scalar cache is misused, or left pending at exit."""


class DeadlockError(SyncError):
    """A pipe waits for something that never happens."""


class BudgetError(UnsupportedError):
    """A simulation would take more instructions than its budget."""


class DeviceError(Error, RuntimeError):
    """A kernel cannot be built for a real chip, or launched on it. A compiler's output is given whole."""
