"""Elementwise arithmetic on UB tensors, and what all vector calls share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, REPEAT_BYTES, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import (
    Access,
    Cost,
    Instruction,
    Machine,
    Operands,
    State,
    reading,
    writing,
)
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa import floats
from tilewright.ascend.language.isa.banks import Stream, repeat_cycles
from tilewright.ascend.language.isa.scalar import as_element
from tilewright.ascend.language.tracing import emit

MAX_REPEATS = 255
MAX_REPEAT_STRIDE = 255
PRECISE_DIV_INSTRUCTIONS = 30
PRECISE_DIV_CHAIN = 12
PRECISE_DIV_LATENCY_CYCLES = 95
"""Correct rounding is a software sequence around the 1 ulp Div: its length, depth and latency."""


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
        self.require_aligned(BLOCK_BYTES, *(access.ref for access in accesses))
        self.require_apart(accesses, in_place=in_place)

    def require_apart(self, accesses: Sequence[Access], *, in_place: bool) -> None:
        """Check that the destination (the last access) does not overlap a source."""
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
    is_precise: bool = False
    """Whether it is Div in the high-precision mode, which only a chip with vector registers has."""


@dataclass(frozen=True, eq=False)
class Arithmetic(VectorCall):
    """`dst[i] = operation(*sources[i], scalar)`."""

    operation: Operation
    sources: tuple[Tensor, ...]
    scalar: Scalar | None

    reads = ("sources",)

    @property
    def name(self) -> str:
        return self.operation.name

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_same_dtype("dst", "sources")
        self.require_support(self.dst.dtype.name in self.operation.dtypes, chip, f"on {self.dst.dtype}")
        if self.operation.is_precise:
            self.require_support(chip.has_vector_registers, chip, "in the high-precision mode")
        if isinstance(self.scalar, Tensor):
            raise ParameterError(f"{self.name} takes a scalar, not a tensor: read one with get_value")
        if self.scalar is not None and self.dst.dtype.kind == "i":
            self.require_integers("scalar")

    def apply(self, a: Operands, operands: Sequence[NDArray[Any]], chip: Chip) -> NDArray[Any]:
        scalar = [] if a.scalar is None else [as_element(a.scalar, self.dst.dtype)]
        function = self.operation.function
        if chip.has_vector_registers and (self.operation.is_transcendental or self.operation.is_precise):
            function = floats.flushing(function)
        return function(*operands, *scalar)

    def cost_of(self, times: int, streams: Sequence[Stream], chip: Chip) -> Cost:
        """`streams` are those of the destination and of the sources."""
        timing = chip.timing
        cycles = repeat_cycles(timing.bank_period_bytes, times, *streams)
        cycles += timing.second_source_cycles * (len(self.sources) - 1)
        if self.operation.is_transcendental:
            cycles = max(cycles, REPEAT_BYTES / self.dst.dtype.itemsize / timing.transcendental_lanes)
        if self.operation.is_precise:
            return vector_cost(chip, times * timing.precise_div_cycles + PRECISE_DIV_LATENCY_CYCLES)
        return vector_cost(chip, times * cycles)

    def definitions(self, c: Speller) -> Iterator[str]:
        if self.operation.is_precise:
            yield "constexpr DivConfig PRECISE_DIV = {DivAlgo::PRECISION_0ULP_FTZ_TRUE};"

    def spell_call(self, c: Speller, precise_template: str, *extent: str) -> str:
        scalar = [] if self.scalar is None else [c.element(self.dst.dtype, self.scalar)]
        arguments = ", ".join([c(self.dst), *map(c, self.sources), *scalar, *extent])
        return f"{self.name}{precise_template if self.operation.is_precise else ''}({arguments})"


@dataclass(frozen=True, eq=False)
class Elementwise(Arithmetic):
    """Arithmetic on the first `count` elements."""

    count: Scalar

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("count")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        self.check_operands(self.accesses(a), in_place=True)

    def accesses(self, a: Operands) -> Sequence[Access]:
        sources = [reading(source, a.count, needs=State.FILLER) for source in a.sources]
        return *sources, writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        *sources, destination = accesses
        machine.values(destination)[...] = self.apply(a, list(map(machine.values, sources)), machine.chip)
        carry_filler(machine, destination, sources)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        streams = [Stream(ref.address) for ref in (a.dst, *a.sources)]
        return self.cost_of(repeats(a.count * self.dst.dtype.itemsize), streams, chip)

    def spell(self, c: Speller) -> str:
        return self.spell_call(c, "<float, PRECISE_DIV>", c.cast("int32_t", self.count))


class Repeats(NamedTuple):
    """In place of a count: `times` repeats, each on the first `mask` elements of 256 B.

    Strides count 32 B blocks, and are given for the destination and then for each source. A source whose
    block stride is 0 gives its first block to all eight; the default is 1. If the destination is also the
    second source, a repeat stride of 0 makes it accumulate the repeats.
    """

    mask: Scalar
    times: Scalar
    repeat_strides: Sequence[Scalar]
    block_strides: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class Repeated(Arithmetic):
    """Arithmetic in the strided form that `Repeats` describes."""

    mask: Scalar
    times: Scalar
    repeat_strides: tuple[Scalar, ...]
    block_strides: tuple[int, ...]

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("mask", "times", "repeat_strides")
        if not len(self.repeat_strides) == len(self.block_strides) == 1 + len(self.sources):
            raise ParameterError(f"{self.name} takes {1 + len(self.sources)} strides of each kind")
        if self.block_strides[0] != 1 or not {*self.block_strides} <= {0, 1}:
            raise ParameterError(f"{self.name}: a block stride is 1, or 0 for a source")

    def check(self, a: Operands, chip: Chip) -> None:
        least, item_bytes = int(chip.has_vector_registers), self.dst.dtype.itemsize
        self.require_range("mask", a.mask, least, REPEAT_BYTES // item_bytes)
        self.require_range("times", a.times, least, MAX_REPEATS)
        for stride in a.repeat_strides:
            self.require_range("a repeat stride", stride, 0, MAX_REPEAT_STRIDE)
        repeats_meet = a.times > 1 and a.repeat_strides[0] * BLOCK_BYTES < a.mask * item_bytes
        if repeats_meet and not self._accumulates(a):
            raise ParameterError(
                f"{self.name}: the repeats of dst overlap, and it does not accumulate them. Only Add, Mul, "
                "Max and Min do, on float16, float32 or int32, when dst is the second source and stays put."
            )
        self.check_operands(self.accesses(a), in_place=True)

    def _accumulates(self, a: Operands) -> bool:
        """The one case in which a repeat may read an earlier one's result (通用说明和约束.md)."""
        stays = a.repeat_strides[::2] == (0, 0) and a.sources[1].address == a.dst.address
        return stays and self.name in ("Add", "Mul", "Max", "Min") and self.dst.dtype != np.int16

    def accesses(self, a: Operands) -> Sequence[Access]:
        in_block = min(a.mask, BLOCK_BYTES // self.dst.dtype.itemsize)
        own, *steps = ((a.times, stride * BLOCK_BYTES) for stride in a.repeat_strides)
        sources = [
            reading(source, a.mask if advances else in_block, step, needs=State.FILLER)
            for source, step, advances in zip(a.sources, steps, self.block_strides[1:], strict=True)
        ]
        return *sources, writing(a.dst, a.mask, own, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        *sources, destination = accesses

        def lanes(array: NDArray[Any]) -> NDArray[Any]:
            return array if array.shape[1] == a.mask else array[:, np.arange(a.mask) % array.shape[1]]

        operands = [lanes(machine.values(source)) for source in sources]
        states: Any = State.DEFINED
        for state in map(machine.states, sources):
            if state.min() != State.DEFINED:
                states = np.minimum(states, lanes(state))
        if self._accumulates(a):
            result = functools.reduce(self.operation.function, operands[0], operands[1][0])
            states = states if np.ndim(states) == 0 else states.min(axis=0)
        else:
            result = self.apply(a, operands, machine.chip)
        machine.values(destination)[...] = result
        machine.states(destination)[...] = states

    def cost(self, a: Operands, chip: Chip) -> Cost:
        blocks = -(-a.mask * self.dst.dtype.itemsize // BLOCK_BYTES)
        operands = zip((a.dst, *a.sources), a.repeat_strides, self.block_strides, strict=True)
        streams = [
            Stream(ref.address, stride, blocks if advances else 1) for ref, stride, advances in operands
        ]
        return self.cost_of(a.times, streams, chip)

    def spell(self, c: Speller) -> str:
        strides = ", ".join(c.cast("uint8_t", s) for s in (*self.block_strides, *self.repeat_strides))
        params = f"{'Binary' if len(self.sources) == 2 else 'Unary'}RepeatParams{{{strides}}}"
        # Always cast: a literal 0 would also fit the overload that takes an array of bit masks.
        mask, times = f"static_cast<uint64_t>({c(self.mask)})", c.cast("uint8_t", self.times)
        return self.spell_call(c, "<float, true, PRECISE_DIV>", mask, times, params)


def _emit_arithmetic(
    dst: Tensor,
    operation: Operation,
    sources: tuple[Tensor, ...],
    scalar: Scalar | None,
    count: Scalar | Repeats,
) -> None:
    if isinstance(count, Repeats):
        mask, times, strides, blocks = count
        blocks = [1] * len(strides) if blocks is None else blocks
        emit(Repeated(dst, operation, sources, scalar, mask, times, tuple(strides), tuple(blocks)))
    else:
        emit(Elementwise(dst, operation, sources, scalar, count))


def unary(operation: Operation) -> Callable[[Tensor, Tensor, Scalar | Repeats], None]:
    def function(dst: Tensor, src: Tensor, count: Scalar | Repeats) -> None:
        _emit_arithmetic(dst, operation, (src,), None, count)

    function.__doc__ = f"`{operation.name}` of `count` elements of {' or '.join(operation.dtypes)}."
    return function


def binary(operation: Operation) -> Callable[[Tensor, Tensor, Tensor, Scalar | Repeats], None]:
    def function(dst: Tensor, a: Tensor, b: Tensor, count: Scalar | Repeats) -> None:
        _emit_arithmetic(dst, operation, (a, b), None, count)

    function.__doc__ = f"`{operation.name}` of `count` pairs of {' or '.join(operation.dtypes)}."
    return function


def with_scalar(operation: Operation) -> Callable[[Tensor, Tensor, Scalar, Scalar | Repeats], None]:
    def function(dst: Tensor, src: Tensor, scalar: Scalar, count: Scalar | Repeats) -> None:
        _emit_arithmetic(dst, operation, (src,), scalar, count)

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
precise_div = binary(Operation("Div", np.divide, ("float32",), is_precise=True))
and_ = binary(Operation("And", np.bitwise_and, ("int16", "uint16")))
or_ = binary(Operation("Or", np.bitwise_or, ("int16", "uint16")))
max_ = binary(Operation("Max", floats.maximum, NUMBERS))
min_ = binary(Operation("Min", floats.minimum, NUMBERS))
adds = with_scalar(Operation("Adds", np.add, NUMBERS))
muls = with_scalar(Operation("Muls", np.multiply, NUMBERS))
maxs = with_scalar(Operation("Maxs", floats.maximum, NUMBERS))
mins = with_scalar(Operation("Mins", floats.minimum, NUMBERS))
abs_ = unary(Operation("Abs", np.abs, FLOATS))
exp = unary(Operation("Exp", np.exp, FLOATS, is_transcendental=True))
ln = unary(Operation("Ln", np.log, FLOATS, is_transcendental=True))
sqrt = unary(Operation("Sqrt", np.sqrt, FLOATS, is_transcendental=True))
