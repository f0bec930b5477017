"""The statements of a VF, each with its meaning, its demand on the vector unit and its spelling.

Every register is assigned once, except that an accumulator is updated by the loop that follows it. So a
statement can run for all the iterations around it at once: a register holds an array with an axis for each
level of loops and one for the 64 lanes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.ir.errors import Source
from tilewright.ascend.ir.expr import Expr, Var, evaluate
from tilewright.ascend.ir.instruction import Access, Machine, State
from tilewright.ascend.ir.spelling import INDENT, Speller
from tilewright.ascend.ir.tensors import DType
from tilewright.ascend.language.isa.reduce import LANES, Kind, reducer

WIDEN = (
    "constexpr Reg::CastTrait WIDEN = {\n"
    "    Reg::RegLayout::ZERO, Reg::SatMode::UNKNOWN, Reg::MaskMergeMode::ZEROING, RoundMode::UNKNOWN};"
)
NARROW = (
    "constexpr Reg::CastTrait NARROW = {\n"
    "    Reg::RegLayout::ZERO, Reg::SatMode::NO_SAT, Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT};"
)
SATURATE = (
    "constexpr Reg::CastTrait SATURATE = {\n"
    "    Reg::RegLayout::ZERO, Reg::SatMode::SAT, Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT};"
)
FROM_INT = (
    "constexpr Reg::CastTrait FROM_INT = {\n"
    "    Reg::RegLayout::UNKNOWN, Reg::SatMode::UNKNOWN, Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT};"
)
TO_INT = (
    "constexpr Reg::CastTrait TO_INT = {\n"
    "    Reg::RegLayout::UNKNOWN, Reg::SatMode::NO_SAT, Reg::MaskMergeMode::ZEROING, RoundMode::CAST_RINT};"
)
PRECISE = "constexpr Reg::DivSpecificMode PRECISE = {Reg::MaskMergeMode::ZEROING, true};"
ALL = "all"
"""The name of the mask that enables every lane."""


class Unit(enum.Enum):
    """What an instruction needs of the vector unit."""

    ARITHMETIC = enum.auto()
    TRANSCENDENTAL = enum.auto()
    ACROSS_LANES = enum.auto()
    LOAD = enum.auto()
    STORE = enum.auto()


class Demand(NamedTuple):
    unit: Unit
    latency_cycles: float
    instructions: int = 1


ADD = Demand(Unit.ARITHMETIC, 7)  # the latencies here and in builder.py are those of pto-isa's cost model
MULTIPLY = Demand(Unit.ARITHMETIC, 8)


@dataclass(frozen=True, eq=False)
class Register:
    """64 lanes of 32 bits, each with one element; without a dtype, a mask."""

    name: str
    dtype: DType | None

    def declaration(self, c: Speller) -> str:
        kind = "MaskReg" if self.dtype is None else f"RegTensor<{c.type(self.dtype)}>"
        return f"Reg::{kind} {self.name};"


class Lanes(NamedTuple):
    """What a register holds in every iteration."""

    values: NDArray[Any]
    undefined: NDArray[np.bool_] | None = None
    """Where they come from padding or from bytes that nothing wrote; None if nowhere."""


@dataclass
class Frame:
    """One execution of a VF."""

    machine: Machine
    scalars: dict[str, Any]
    accesses: Mapping[Statement, Access]
    rank: int
    """How deep its loops go."""
    trips: list[int] = field(default_factory=list)
    """Of the loops around the current statement."""
    registers: dict[Register, Lanes] = field(default_factory=dict)

    def shaped(self, array: NDArray[Any]) -> NDArray[Any]:
        """An array with an axis for each open loop, or for none, given an axis for every level."""
        return array.reshape(*array.shape[:-1], *[1] * (self.rank + 1 - array.ndim), array.shape[-1])

    def read(self, operand: Register | Expr) -> Lanes:
        if isinstance(operand, Register):
            return self.registers[operand]
        return Lanes(self.shaped(np.array([evaluate(operand, self.scalars)], np.float32)))


def _either(*flags: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
    result = None
    for flag in flags:
        result = flag if result is None else result if flag is None else result | flag
    return result


@dataclass(frozen=True, eq=False)
class Statement:
    source: Source

    @property
    def reads(self) -> tuple[Register, ...]:
        return ()

    @property
    def written(self) -> Register | None:
        return None

    @property
    def demand(self) -> Demand:
        return ADD

    @property
    def definition(self) -> str | None:
        """The constant that its spelling names."""
        return None

    def run(self, frame: Frame) -> None:
        pass

    def spell(self, c: Speller) -> Iterator[str]:
        raise NotImplementedError


Body: TypeAlias = tuple[Statement, ...]


class Operation(NamedTuple):
    """In `spelling`, {0} is the result, {1}... the operands, {each} all of those, and {all} the full mask."""

    spelling: str
    function: Callable[..., NDArray[Any]]
    demand: Demand = ADD
    definition: str | None = None


@dataclass(frozen=True, eq=False)
class Compute(Statement):
    """An instruction from registers and float scalars to a new register, on all lanes."""

    operation: Operation
    result: Register
    operands: tuple[Register | Expr, ...]

    @property
    def reads(self) -> tuple[Register, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Register))

    @property
    def written(self) -> Register:
        return self.result

    @property
    def demand(self) -> Demand:
        return self.operation.demand

    @property
    def definition(self) -> str | None:
        return self.operation.definition

    def run(self, frame: Frame) -> None:
        values, undefined = zip(*map(frame.read, self.operands), strict=True) if self.operands else ((), ())
        result = frame.shaped(self.operation.function(*values))
        frame.registers[self.result] = Lanes(result, _either(*undefined))

    def spell(self, c: Speller) -> Iterator[str]:
        names = [x.name if isinstance(x, Register) else c(x) for x in (self.result, *self.operands)]
        yield self.result.declaration(c)
        yield from self.operation.spelling.format(*names, each=", ".join(names), all=ALL).splitlines()


@dataclass(frozen=True, eq=False)
class Mask(Register):
    """Enables the first `count` lanes, or all if there are fewer."""

    count: Expr

    def lanes(self, scalars: dict[str, Any]) -> int:
        return int(min(evaluate(self.count, scalars), LANES))


@dataclass(frozen=True, eq=False)
class UpdateMask(Statement):
    mask: Mask

    @property
    def written(self) -> Register:
        return self.mask

    def spell(self, c: Speller) -> Iterator[str]:
        name = self.mask.name
        yield f"uint32_t {name}_count = {c(self.mask.count)};"  # a copy, since UpdateMask counts it down
        yield f"Reg::MaskReg {name} = Reg::UpdateMask<float>({name}_count);"


@dataclass(frozen=True, eq=False)
class Reduce(Statement):
    """Lane 0 of the result is the sum, max or min of the enabled lanes. The others are not to be used."""

    kind: Kind
    result: Register
    operand: Register
    mask: Mask | None

    @property
    def reads(self) -> tuple[Register, ...]:
        return (self.operand,) if self.mask is None else (self.operand, self.mask)

    @property
    def written(self) -> Register:
        return self.result

    @property
    def demand(self) -> Demand:
        return Demand(Unit.ACROSS_LANES, 22)

    def run(self, frame: Frame) -> None:
        values, undefined = frame.read(self.operand)
        lanes = LANES if self.mask is None else self.mask.lanes(frame.scalars)
        total = reducer(self.kind).of_lanes(_whole(values)[..., :lanes])
        spoilt = frame.shaped(np.arange(LANES) > 0)
        if undefined is not None:
            spoilt = spoilt | undefined[..., :lanes].any(axis=-1, keepdims=True)
        frame.registers[self.result] = Lanes(total, spoilt)

    def spell(self, c: Speller) -> Iterator[str]:
        operands = f"{self.result.name}, {self.operand.name}, {self.mask.name if self.mask else ALL}"
        yield self.result.declaration(c)
        yield f"Reg::Reduce<Reg::ReduceType::{self.kind.upper()}>({operands});"


@dataclass(frozen=True, eq=False)
class Spread(Statement):
    """Every lane becomes lane 0."""

    result: Register
    operand: Register

    @property
    def reads(self) -> tuple[Register, ...]:
        return (self.operand,)

    @property
    def written(self) -> Register:
        return self.result

    @property
    def demand(self) -> Demand:
        return Demand(Unit.ACROSS_LANES, 7)

    def run(self, frame: Frame) -> None:
        values, undefined = frame.read(self.operand)
        frame.registers[self.result] = Lanes(
            values[..., :1], undefined if undefined is None else undefined[..., :1]
        )

    def spell(self, c: Speller) -> Iterator[str]:
        yield self.result.declaration(c)
        yield f"Reg::Duplicate({self.result.name}, {self.operand.name}, {ALL});"


@dataclass(frozen=True, eq=False)
class Accumulate(Statement):
    """Combine one register, or the unrounded product of two, into the enabled lanes of `total`."""

    kind: Kind
    total: Register
    factors: tuple[Register, ...]
    mask: Mask | None
    is_carried: bool
    """Whether `total` is declared outside the loop around this statement."""

    @property
    def reads(self) -> tuple[Register, ...]:
        return (self.total, *self.factors) if self.mask is None else (self.total, *self.factors, self.mask)

    @property
    def written(self) -> Register:
        return self.total

    @property
    def demand(self) -> Demand:
        return ADD if len(self.factors) == 1 else MULTIPLY

    def run(self, frame: Frame) -> None:
        before = frame.read(self.total)
        values, flags = zip(*map(frame.read, self.factors), strict=True)
        terms = values[0] if len(values) == 1 else values[0].astype(np.float64) * values[1]
        axis, undefined = len(frame.trips) - 1, _either(*flags)
        steps = [terms]
        if self.is_carried:
            moves = terms.shape[axis] > 1
            steps = [terms[(slice(None),) * axis + (trip * moves, None)] for trip in range(frame.trips[-1])]
            undefined = undefined if undefined is None else np.max(undefined, axis, keepdims=True)
        total, combine = before.values, reducer(self.kind).combine
        for step in steps:
            total = combine(total, step).astype(np.float32, copy=False)
        if self.mask is not None:
            enabled = np.arange(LANES) < self.mask.lanes(frame.scalars)
            total = np.where(enabled, total, before.values)
            undefined = undefined if undefined is None else undefined & enabled
        frame.registers[self.total] = Lanes(total, _either(before.undefined, undefined))

    def spell(self, c: Speller) -> Iterator[str]:
        total, factors = self.total.name, ", ".join(factor.name for factor in self.factors)
        name = reducer(self.kind).elementwise_name
        if len(self.factors) == 2:
            yield f"Reg::MulAddDst({total}, {factors}, {ALL});"
        elif self.mask is None:
            yield f"Reg::{name}({total}, {total}, {factors}, {ALL});"
        else:
            merging = "<float, Reg::MaskMergeMode::MERGING>"
            yield f"Reg::{name}{merging}({total}, {total}, {factors}, {self.mask.name});"


@dataclass(frozen=True, eq=False)
class Transfer(Statement):
    """A move between UB and a register. The offset, in elements, is linear in the loops' indices."""

    register: Register
    pointer: str
    offset: Expr
    is_single: bool
    """Whether it moves one element: to all lanes, or from lane 0."""

    def lanes(self, scalars: dict[str, Any]) -> int:
        """How many elements of UB it touches."""
        return 1 if self.is_single else LANES

    def spell_operands(
        self, c: Speller, mode: str, single: str, packed: Mapping[int, str]
    ) -> tuple[str, str]:
        """The template arguments and the address. `packed` is by the width of an element."""
        assert self.register.dtype is not None
        kind = single if self.is_single else packed.get(self.register.dtype.itemsize)
        template = f"<{c.type(self.register.dtype)}, Reg::{mode}::DIST_{kind}>" if kind else ""
        return template, c(Var(self.pointer) + self.offset)


@dataclass(frozen=True, eq=False)
class Load(Transfer):
    @property
    def written(self) -> Register:
        return self.register

    @property
    def demand(self) -> Demand:
        return Demand(Unit.LOAD, 9)

    def run(self, frame: Frame) -> None:
        access = frame.accesses[self]
        states = frame.machine.states(access)
        undefined = None if states.min() == State.DEFINED else frame.shaped(states[..., 0] != State.DEFINED)
        frame.registers[self.register] = Lanes(frame.shaped(frame.machine.values(access).copy()), undefined)

    def spell(self, c: Speller) -> Iterator[str]:
        template, address = self.spell_operands(c, "LoadDist", "BRC_B32", {1: "UNPACK4_B8", 2: "UNPACK_B16"})
        yield self.register.declaration(c)
        yield f"Reg::LoadAlign{template}({self.register.name}, {address});"


@dataclass(frozen=True, eq=False)
class Store(Transfer):
    mask: Mask | None

    @property
    def reads(self) -> tuple[Register, ...]:
        return (self.register,) if self.mask is None else (self.register, self.mask)

    @property
    def demand(self) -> Demand:
        return Demand(Unit.STORE, 9)

    def lanes(self, scalars: dict[str, Any]) -> int:
        return super().lanes(scalars) if self.mask is None else self.mask.lanes(scalars)

    def run(self, frame: Frame) -> None:
        access, lanes = frame.accesses[self], self.lanes(frame.scalars)
        if not lanes:
            return
        values, undefined = frame.read(self.register)
        stored: Any = (
            *[slice(None)] * len(frame.trips),
            *[0] * (frame.rank - len(frame.trips)),
            slice(lanes),
        )
        frame.machine.values(access)[...] = values[stored]
        states = frame.machine.states(access)
        if undefined is None or not undefined[stored].any():
            states[...] = State.DEFINED
        else:
            states[...] = np.where(undefined[stored], State.FILLER, State.DEFINED)[..., np.newaxis]

    def spell(self, c: Speller) -> Iterator[str]:
        template, address = self.spell_operands(
            c, "StoreDist", "FIRST_ELEMENT_B32", {1: "PACK4_B32", 2: "PACK_B32"}
        )
        mask = self.mask.name if self.mask else ALL
        yield f"Reg::StoreAlign{template}({address}, {self.register.name}, {mask});"


class Barrier(Statement):
    """Later loads and stores wait for the earlier ones."""

    def spell(self, c: Speller) -> Iterator[str]:
        yield "Reg::LocalMemBar<Reg::MemType::VEC_ALL, Reg::MemType::VEC_ALL>();"


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """A hardware loop: a 16-bit index from 0, and no branch."""

    index: Var
    trips: Expr
    body: Body

    def run(self, frame: Frame) -> None:
        if trips := evaluate(self.trips, frame.scalars):
            frame.trips.append(trips)
            for statement in self.body:
                statement.run(frame)
            frame.trips.pop()

    def spell(self, c: Speller) -> Iterator[str]:
        index = c(self.index)
        yield f"for (uint16_t {index} = 0; {index} < static_cast<uint16_t>({c(self.trips)}); ++{index}) {{"
        yield from (INDENT + line for statement in self.body for line in statement.spell(c))
        yield "}"


def walk(body: Body, loops: tuple[Loop, ...] = ()) -> Iterator[tuple[Statement, tuple[Loop, ...]]]:
    """Every statement in the order of the text, with the loops around it."""
    for statement in body:
        yield statement, loops
        if isinstance(statement, Loop):
            yield from walk(statement.body, (*loops, statement))


def _whole(values: NDArray[Any]) -> NDArray[Any]:
    return np.broadcast_to(values, (*values.shape[:-1], LANES))
