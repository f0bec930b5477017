"""What an instruction is. A family of instructions subclasses `Instruction`; nothing else needs to know it.

An instruction is a frozen dataclass whose fields are its operands: tensors, scalars, tuples of either, and
plain options. Methods that concern one execution receive `a`, which has the same fields with every scalar
evaluated and every `Tensor` resolved to a `Ref`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.ascend.chips import Chip, Memory, Pipe
from tilewright.ascend.ir.errors import AlignmentError, ParameterError, UnsupportedInstructionError
from tilewright.ascend.ir.expr import Expr, as_expr
from tilewright.ascend.ir.tensors import DType, Storage, Tensor

if TYPE_CHECKING:
    from tilewright.ascend.ir.spelling import Speller

Operands: TypeAlias = Any


class Ref(NamedTuple):
    """A tensor at run time. Addresses are bytes from the start of the on-chip memory or of the GM tensor."""

    storage: Storage
    dtype: DType
    address: int
    start: int
    end: int
    """The bounds of its slot, or of the GM tensor."""

    def shifted(self, offset_bytes: int) -> Ref:
        return self._replace(address=self.address + offset_bytes)


class State(enum.IntEnum):
    """What an on-chip byte holds."""

    UNWRITTEN = 0
    FILLER = 1
    """Written, but arbitrary: the padding of a row, and whatever was computed from it."""
    DEFINED = 2


class Access(NamedTuple):
    """The bytes that an instruction reads or writes: a run, repeated along `dims`."""

    ref: Ref
    is_write: bool
    run_bytes: int
    dims: tuple[tuple[int, int], ...] = ()
    """(count, pitch in bytes) of each repetition, outermost first."""
    state: State | None = State.DEFINED
    """The least state that a read needs, or the state that a write leaves. With None a read takes anything,
    and a write leaves it to `execute` to set `Machine.states`."""
    sub_block: int = 0
    """Whose UB it is, when a cube core writes there."""
    atomic: str = ""
    """How a store combines with what GM holds. Stores that do so alike need no order."""

    @property
    def size_bytes(self) -> int:
        return self.run_bytes * math.prod(count for count, _ in self.dims)

    def bounds(self) -> tuple[int, int]:
        """The first address, and the one past the last."""
        low = high = self.ref.address
        for count, pitch in self.dims:
            if pitch < 0:
                low += (count - 1) * pitch
            else:
                high += (count - 1) * pitch
        return low, high + self.run_bytes

    def of(self, plane: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
        """These bytes within an array that has one item for each byte of the memory."""
        scale, item_bytes = plane.itemsize, np.dtype(dtype).itemsize
        shape = (*(count for count, _ in self.dims), self.run_bytes * scale // item_bytes)
        strides = (*(pitch * scale for _, pitch in self.dims), item_bytes)
        return np.ndarray(shape, dtype, plane, self.ref.address * scale, strides)


def reading(ref: Ref, count: int, *dims: tuple[int, int], needs: State | None = State.DEFINED) -> Access:
    """A read of `count` elements, repeated along (count, pitch in bytes) pairs."""
    return Access(ref, False, count * ref.dtype.itemsize, dims, needs)


def writing(ref: Ref, count: int, *dims: tuple[int, int], leaves: State | None = State.DEFINED) -> Access:
    """A write of `count` elements, repeated along (count, pitch in bytes) pairs."""
    return Access(ref, True, count * ref.dtype.itemsize, dims, leaves)


class Machine(Protocol):
    """The memory of one core, as `Instruction.execute` sees it."""

    @property
    def chip(self) -> Chip: ...

    @property
    def label(self) -> str:
        """Which core it is, for a reader."""

    def values(self, access: Access) -> NDArray[Any]:
        """A view of the elements, of shape (*counts of dims, elements in a run)."""

    def states(self, access: Access) -> NDArray[np.uint8]:
        """A view of the `State` of on-chip bytes, of shape (*shape of values, bytes in an element)."""

    def flush_scalar_cache(self) -> None: ...


COSTED_ADDRESS_BITS = dict.fromkeys(Memory, 0x1FF) | {Memory.UB: 0x3E1FF}
"""The bits of an address on which a cost may depend: its place in a sector, and roughly its UB bank."""


class Cost(NamedTuple):
    """What one execution takes, if its core has GM to itself and L2 holds everything."""

    cycles: float
    """For how long it holds its pipe."""
    latency_cycles: float = 0
    """How much later its results can be used. The pipe's next instruction does not wait for that."""
    path: str = ""
    moved_bytes: int = 0
    """Its entry in `Profile.traffic`, such as "gm_to_ub"."""
    requests: float = 0
    sector_bytes: int = 0
    """What a transfer asks of L2, and the room that its bytes take there."""
    bus_bytes: float = 0
    hbm_bytes: float = 0
    """What it takes from the bandwidth of L2, and from that of HBM if all of it misses."""
    unit_flags: int | None = None
    """The L0C address through whose unit flags it follows another pipe's instruction, block by block."""
    unmeasured: str = ""
    """What about it no published run covers, such as "Gather"."""


class UnitFlag(enum.IntEnum):
    """How an instruction uses the flags of L0C, by Ascend C's `unitFlag`."""

    OFF = 0
    KEEP = 2
    HAND_OVER = 3


class SignalKind(enum.IntEnum):
    SET = 0
    WAIT = 1
    LOCK = 2
    UNLOCK = 3
    BARRIER = 4
    BARRIER_ALL = 5
    CROSS_SET = 6
    CROSS_WAIT = 7
    SYNC_ALL = 8


class Signal(NamedTuple):
    """What a synchronising instruction does to its pipe."""

    kind: SignalKind
    key: tuple[int, ...] = ()
    """A flag's (source, destination, id), a cross-core flag's (mode, id), or a mutex's (id,)."""

    @property
    def parts(self) -> tuple[Signal, ...]:
        """What it does, in order, in the other kinds."""
        if self.kind is not SignalKind.SYNC_ALL:
            return (self,)
        meeting = (Signal(kind, self.key) for kind in (SignalKind.CROSS_SET, SignalKind.CROSS_WAIT))
        return Signal(SignalKind.BARRIER_ALL), *meeting


@dataclass(frozen=True, eq=False)
class Instruction:
    """One Ascend C call: its pipe, operand rules, reads and writes, meaning, cost and spelling."""

    reads: ClassVar[tuple[str, ...]] = ()
    writes: ClassVar[tuple[str, ...]] = ()
    """The fields that hold the tensors which it reads and writes. The passes go by these."""

    @property
    def name(self) -> str:
        """Its name in Ascend C, under which a profile counts it."""
        return type(self).__name__

    @property
    def pipe(self) -> Pipe:
        raise NotImplementedError

    def validate(self, chip: Chip) -> None:
        """Check what is known while the kernel is built: memories, dtypes and the chip's abilities."""

    def check(self, a: Operands, chip: Chip) -> None:
        """Check the ranges and alignments of one execution. Bounds are checked from `accesses`."""

    def accesses(self, a: Operands) -> Sequence[Access]:
        """Exactly the bytes that it touches. If all of them are empty, `execute` is skipped."""
        return ()

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> int | float | None:
        """Do the work, and return the scalar result if there is one."""
        return None

    def follows_its_pipe(self, a: Operands) -> bool:
        """Whether the hardware orders it after earlier instructions of its pipe without a barrier."""
        return False

    @property
    def uses_unit_flags(self) -> bool:
        """Whether L0C's own flags order its accesses there, as its operand `unit_flag` says."""
        return False

    @property
    def is_for_any_core(self) -> bool:
        """Whether all the cores of a mixed block may run it alike."""
        return False

    @property
    def remote_memory(self) -> Memory | None:
        """The memory that it writes in another core of its block."""
        return None

    @property
    def joins_blocks(self) -> bool:
        """Whether it synchronises cores of different blocks, which must then all run at once."""
        return False

    def signal(self, a: Operands) -> Signal | None:
        return None

    def cost(self, a: Operands, chip: Chip) -> Cost:
        """It may depend on addresses only through `COSTED_ADDRESS_BITS`."""
        raise NotImplementedError

    def spell(self, c: Speller) -> str:
        """The call in Ascend C, within `using namespace AscendC`, without the closing semicolon."""
        raise NotImplementedError

    def definitions(self, c: Speller) -> Iterator[str]:
        """What `spell` needs defined before the kernel. Instructions may share one, word for word."""
        return iter(())

    def operands(self, fields: Collection[str] | None = None) -> Iterator[Any]:
        """The values of some or all fields, with tuples flattened."""
        for name in [field.name for field in dataclasses.fields(self)] if fields is None else fields:
            yield from _flatten(getattr(self, name))

    def tensors(self, fields: Collection[str] | None = None) -> list[Tensor]:
        by_field = self._tensors_by_field
        return [tensor for name in (by_field if fields is None else fields) for tensor in by_field[name]]

    @functools.cached_property
    def storages(self) -> frozenset[Storage]:
        return frozenset(tensor.storage for tensor in self.tensors())

    @functools.cached_property
    def _tensors_by_field(self) -> dict[str, list[Tensor]]:
        names = [field.name for field in dataclasses.fields(self)]
        return {name: [each for each in self.operands([name]) if isinstance(each, Tensor)] for name in names}

    def expressions(self) -> Iterator[Expr]:
        for operand in self.operands():
            if isinstance(operand, Tensor):
                yield from (operand.slot_index, operand.offset)
            elif isinstance(operand, Expr):
                yield as_expr(operand)  # refuses a whole array

    def require_memory(self, memory: Memory, *fields: str) -> None:
        for field in fields:
            for tensor in self.operands([field]):
                if not isinstance(tensor, Tensor) or tensor.memory is not memory:
                    found = tensor.memory if isinstance(tensor, Tensor) else type(tensor).__name__
                    raise ParameterError(f"{self.name}: {field} must be a tensor in {memory}, not {found}")

    def require_same_dtype(self, *fields: str) -> None:
        dtypes = [str(tensor.dtype) for tensor in self.tensors(fields)]
        if len(set(dtypes)) > 1:
            raise ParameterError(f"{self.name}: {', '.join(fields)} need one dtype, not {', '.join(dtypes)}")

    def require_integers(self, *fields: str) -> None:
        for field in fields:
            for value in self.operands([field]):
                if not isinstance(value, int | np.integer) and getattr(value, "is_float", True):
                    raise ParameterError(f"{self.name}: {field} must be an integer")

    def require_support(self, supported: bool, chip: Chip, what: str = "") -> None:
        if not supported:
            raise UnsupportedInstructionError(f"{chip} has no {self.name} {what}".rstrip())

    def require_range(self, field: str, value: int, low: int, high: int) -> None:
        if not low <= value <= high:
            raise ParameterError(f"{self.name}: {field} is {value}, outside {low} to {high}")

    def require_aligned(self, alignment_bytes: int, *refs: Ref) -> None:
        for ref in refs:
            if ref.address % alignment_bytes:
                raise AlignmentError(
                    f"{self.name}: {ref.storage.name} is used at {ref.storage.memory} byte {ref.address}, "
                    f"which is not a multiple of {alignment_bytes}"
                )


def _flatten(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        for item in value:
            yield from _flatten(item)
    else:
        yield value
