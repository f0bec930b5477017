"""Elementwise arithmetic on the first `count` elements of UB tensors, and what all vector calls share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, REPEAT_BYTES, Chip, Memory, Pipe
from tilewright.ascend.errors import ParameterError
from tilewright.ascend.expr import Scalar
from tilewright.ascend.instruction import (
    Access,
    Cost,
    Instruction,
    Machine,
    Operands,
    State,
    reading,
    writing,
)
from tilewright.ascend.isa.scalar import as_element
from tilewright.ascend.spelling import Speller
from tilewright.ascend.tensors import Tensor
from tilewright.ascend.tracing import emit, emitter


@dataclass(frozen=True, eq=False)
class VectorCall(Instruction):
    """An instruction on pipe V. Its tensors are in UB and start on 32 B boundaries."""

    dst: Tensor

    writes = ("dst",)

    @property
    def pipe(self) -> Pipe:
        return Pipe.V

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.UB, *self.reads, *self.writes)

    def require_count(self, count: int, chip: Chip) -> None:
        """A count of 0 is not guaranteed to be harmless where the call is built from a VF."""
        self.require_range("count", count, 1 if chip.has_vector_registers else 0, 2**31 - 1)

    def check_operands(self, accesses: Sequence[Access], *, in_place: bool) -> None:
        """Check alignment, and that the destination (the last access) does not overlap a source."""
        self.require_aligned(BLOCK_BYTES, *(access.ref for access in accesses))
        low, high = written = accesses[-1].bounds()
        for source in accesses[:-1]:
            read = source.bounds()
            if read[0] < high and low < read[1] and not (in_place and read == written):
                raise ParameterError(
                    f"{self.name}: dst, UB bytes [{low}, {high}), overlaps a source at "
                    f"[{read[0]}, {read[1]}); they must {'coincide or ' if in_place else ''}be apart"
                )


def vector_cost(chip: Chip, cycles: float) -> Cost:
    """A vector call whose repeats take `cycles` in all."""
    return Cost(chip.timing.vector_start_cycles + cycles, chip.timing.vector_drain_cycles)


def repeats(size_bytes: int) -> int:
    return -(-size_bytes // REPEAT_BYTES)


def carry_filler(machine: Machine, destination: Access, sources: Sequence[Access]) -> None:
    """An element computed from filler is filler: it may be computed, but never stored or reduced."""
    states = [machine.states(source) for source in sources]
    if all(state.min() == State.DEFINED for state in states):
        machine.states(destination)[...] = State.DEFINED
    else:
        machine.states(destination)[...] = np.minimum.reduce([s.min(axis=-1, keepdims=True) for s in states])


class Operation(NamedTuple):
    name: str
    function: Callable[..., NDArray[Any]]
    dtypes: tuple[str, ...]
    is_transcendental: bool = False


@dataclass(frozen=True, eq=False)
class Elementwise(VectorCall):
    """`dst[i] = operation(*sources[i], scalar)`."""

    operation: Operation
    sources: tuple[Tensor, ...]
    scalar: Scalar | None
    count: Scalar

    reads = ("sources",)

    @property
    def name(self) -> str:
        return self.operation.name

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_same_dtype("dst", "sources")
        self.require_integers("count")
        self.require_support(self.dst.dtype.name in self.operation.dtypes, chip, f"on {self.dst.dtype}")
        if self.scalar is not None and self.dst.dtype.kind == "i":
            self.require_integers("scalar")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        self.check_operands(self.accesses(a), in_place=True)

    def accesses(self, a: Operands) -> Sequence[Access]:
        sources = [reading(source, a.count, needs=State.FILLER) for source in a.sources]
        return *sources, writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        *sources, destination = accesses
        operands = [machine.values(source) for source in sources]
        if a.scalar is not None:
            operands.append(as_element(a.scalar, self.dst.dtype))
        machine.values(destination)[...] = self.operation.function(*operands)
        carry_filler(machine, destination, sources)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        timing, item_bytes = chip.timing, self.dst.dtype.itemsize
        repeat_cycles = 1.0
        if len(a.sources) == 2:
            apart, period = a.sources[0].address - a.sources[1].address, timing.bank_period_bytes
            shares_banks = period and apart and apart % period == 0
            repeat_cycles += timing.second_source_cycles + (1 if shares_banks else 0)
        if self.operation.is_transcendental:
            repeat_cycles = max(repeat_cycles, REPEAT_BYTES / item_bytes / timing.transcendental_lanes)
        return vector_cost(chip, repeats(a.count * item_bytes) * repeat_cycles)

    def spell(self, c: Speller) -> str:
        scalar = [] if self.scalar is None else [c.element(self.dst.dtype, self.scalar)]
        arguments = [c(self.dst), *map(c, self.sources), *scalar, c.cast("int32_t", self.count)]
        return f"{self.name}({', '.join(arguments)})"


# (source, destination): the rounding mode. Each is exact or rounds to the nearest, ties to even.
_CASTS = {
    ("float16", "float32"): "CAST_NONE",
    ("bfloat16", "float32"): "CAST_NONE",
    ("float32", "float16"): "CAST_RINT",
    ("float32", "bfloat16"): "CAST_RINT",
    ("int32", "float32"): "CAST_RINT",
    ("float32", "int32"): "CAST_RINT",
    ("int8", "float16"): "CAST_NONE",
    ("uint8", "float16"): "CAST_NONE",
    ("float16", "int8"): "CAST_RINT",
    ("float16", "uint8"): "CAST_RINT",
}


@dataclass(frozen=True, eq=False)
class Cast(VectorCall):
    """Convert `count` elements to `dst`'s dtype, rounding to the nearest. Integers saturate."""

    src: Tensor
    count: Scalar

    reads = ("src",)

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("count")
        pair = (self.src.dtype.name, self.dst.dtype.name)
        self.require_support(pair in _CASTS, chip, f"from {pair[0]} to {pair[1]}")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        self.check_operands(self.accesses(a), in_place=True)

    def accesses(self, a: Operands) -> Sequence[Access]:
        return reading(a.src, a.count, needs=State.FILLER), writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        values = machine.values(source)
        if self.dst.dtype.kind in "iu":
            limits = np.iinfo(self.dst.dtype)
            values = np.nan_to_num(np.rint(values.astype(np.float64))).clip(limits.min, limits.max)
        machine.values(destination)[...] = values.astype(self.dst.dtype)
        carry_filler(machine, destination, [source])

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return vector_cost(chip, repeats(a.count * max(self.src.dtype.itemsize, self.dst.dtype.itemsize)))

    def spell(self, c: Speller) -> str:
        mode = _CASTS[self.src.dtype.name, self.dst.dtype.name]
        return f"Cast({c(self.dst)}, {c(self.src)}, RoundMode::{mode}, {c.cast('uint32_t', self.count)})"


def unary(operation: Operation) -> Callable[[Tensor, Tensor, Scalar], None]:
    def function(dst: Tensor, src: Tensor, count: Scalar) -> None:
        emit(Elementwise(dst, operation, (src,), None, count))

    function.__doc__ = f"`{operation.name}` of `count` elements of {' or '.join(operation.dtypes)}."
    return function


def binary(operation: Operation) -> Callable[[Tensor, Tensor, Tensor, Scalar], None]:
    def function(dst: Tensor, a: Tensor, b: Tensor, count: Scalar) -> None:
        emit(Elementwise(dst, operation, (a, b), None, count))

    function.__doc__ = f"`{operation.name}` of `count` pairs of {' or '.join(operation.dtypes)}."
    return function


def with_scalar(operation: Operation) -> Callable[[Tensor, Tensor, Scalar, Scalar], None]:
    def function(dst: Tensor, src: Tensor, scalar: Scalar, count: Scalar) -> None:
        emit(Elementwise(dst, operation, (src,), scalar, count))

    function.__doc__ = (
        f"`{operation.name}` of a scalar and `count` elements of {' or '.join(operation.dtypes)}."
    )
    return function


FLOATS = ("float16", "float32")
NUMBERS = (*FLOATS, "int16", "int32")

add = binary(Operation("Add", np.add, NUMBERS))
sub = binary(Operation("Sub", np.subtract, NUMBERS))
mul = binary(Operation("Mul", np.multiply, NUMBERS))
div = binary(Operation("Div", np.divide, FLOATS, is_transcendental=True))
max_ = binary(Operation("Max", np.maximum, NUMBERS))
min_ = binary(Operation("Min", np.minimum, NUMBERS))
adds = with_scalar(Operation("Adds", np.add, NUMBERS))
muls = with_scalar(Operation("Muls", np.multiply, NUMBERS))
maxs = with_scalar(Operation("Maxs", np.maximum, NUMBERS))
mins = with_scalar(Operation("Mins", np.minimum, NUMBERS))
abs_ = unary(Operation("Abs", np.abs, FLOATS))
exp = unary(Operation("Exp", np.exp, FLOATS, is_transcendental=True))
ln = unary(Operation("Ln", np.log, FLOATS, is_transcendental=True))
sqrt = unary(Operation("Sqrt", np.sqrt, FLOATS, is_transcendental=True))
cast = emitter(Cast)
