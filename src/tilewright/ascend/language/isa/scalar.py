"""The scalar unit's access to single elements of UB and GM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ascend.chips import CACHE_LINE_BYTES, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Expr, Scalar, Var
from tilewright.ascend.ir.instruction import Access, Cost, Instruction, Machine, Operands, reading, writing
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import BFLOAT16, DType, Tensor
from tilewright.ascend.language.tracing import current, emit, emitter
from tilewright.ir.dtypes import BYTE_FLOATS


def as_element(value: int | float, dtype: DType) -> Any:
    """A scalar as C converts it to an element: an integer wraps, and a float is rounded."""
    if dtype.kind in "iu":
        return np.uint64(int(value) % 2**64).astype(dtype)
    return dtype.type(np.float32(value))


def as_scalar(element: Any) -> Any:
    """An element as the scalar unit holds it: an int64 or a float32."""
    return int(element.astype(np.int64)) if element.dtype.kind in "iu" else np.float32(element)


def require_element(instruction: Instruction, dtype: DType, field: str) -> None:
    """Check that the scalar unit can make an element of that operand."""
    if dtype in BYTE_FLOATS:
        raise ParameterError(f"{instruction.name}: no scalar becomes {dtype}; give its bits to a uint8 view")
    if dtype.kind in "iu":
        instruction.require_integers(field)


@dataclass(frozen=True, eq=False)
class ScalarAccess(Instruction):
    tensor: Tensor

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    def validate(self, chip: Chip) -> None:
        in_gm = isinstance(self.tensor, Tensor) and self.tensor.memory is Memory.GM
        self.require_memory(Memory.GM if in_gm else Memory.UB, "tensor")

    def cost(self, a: Operands, chip: Chip) -> Cost:
        if self.tensor.memory is Memory.GM:
            return Cost(chip.timing.scalar_gm_cycles, unmeasured="scalar access to GM")
        return Cost(chip.timing.scalar_ub_cycles)

    def spell_method(self, c: Speller, *arguments: str) -> str:
        start = Tensor(self.tensor.storage, self.tensor.dtype, slot_index=self.tensor.slot_index)
        return f"{c(start)}.{self.name}({', '.join([c(self.tensor.offset), *arguments])})"


class GetValue(ScalarAccess):
    reads = ("tensor",)

    @property
    def is_for_any_core(self) -> bool:
        return self.tensor.memory is Memory.GM

    def accesses(self, a: Operands) -> Sequence[Access]:
        return (reading(a.tensor, 1),)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> Any:
        return as_scalar(machine.values(accesses[0])[0])

    def spell(self, c: Speller) -> str:
        call = self.spell_method(c)
        if self.tensor.dtype in (BFLOAT16, *BYTE_FLOATS):
            return f"ToFloat({call})"
        return f"static_cast<float>({call})" if self.tensor.dtype == np.float16 else call


@dataclass(frozen=True, eq=False)
class SetValue(ScalarAccess):
    """Store one element. A store to GM stays in the core's cache until `flush_scalar_cache`."""

    value: Scalar

    writes = ("tensor",)

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        require_element(self, self.tensor.dtype, "value")

    def accesses(self, a: Operands) -> Sequence[Access]:
        return (writing(a.tensor, 1),)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        machine.values(accesses[0])[0] = as_element(a.value, self.tensor.dtype)

    def spell(self, c: Speller) -> str:
        return self.spell_method(c, c.element(self.tensor.dtype, self.value))


@dataclass(frozen=True, eq=False)
class DataCacheCleanAndInvalid(Instruction):
    tensor: Tensor

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.GM, "tensor")

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        machine.flush_scalar_cache()

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return Cost(chip.timing.store_latency_cycles)

    def spell(self, c: Speller) -> str:
        options = f"{c.type(self.tensor.dtype)}, CacheLine::ENTIRE_DATA_CACHE, DcciDst::CACHELINE_OUT"
        return f"DataCacheCleanAndInvalid<{options}>({c(self.tensor)})"


@dataclass(frozen=True, eq=False)
class GetPhyAddr(Instruction):
    tensor: Tensor

    @property
    def pipe(self) -> Pipe:
        return Pipe.S

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.GM, "tensor")

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> int:
        return int(a.tensor.address % CACHE_LINE_BYTES)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return Cost(chip.timing.scalar_cycles)

    def spell(self, c: Speller) -> str:
        return f"reinterpret_cast<uint64_t>({c(self.tensor)}.GetPhyAddr()) % {CACHE_LINE_BYTES}"


def line_offset(tensor: Tensor) -> Expr:
    """How many bytes into a line of the scalar cache a place in GM lies."""
    trace = current()
    instruction, result = GetPhyAddr(tensor), Var(trace.claim("line_offset"))
    instruction.validate(trace.chip)
    trace.call(instruction, result)
    return result


def get_value(tensor: Tensor, name: str = "value") -> Expr:
    """Load the element at `tensor`, in UB or GM, as an int64 or a float32."""
    trace = current()
    instruction = GetValue(tensor)
    instruction.validate(trace.chip)
    result = Var(trace.claim(name), is_float=tensor.dtype.kind not in "iu")
    trace.call(instruction, result)
    return result


set_value = emitter(SetValue)


def flush_scalar_cache(tensor: Tensor) -> None:
    """Write back and drop every line of the scalar cache. Ascend C wants a GM tensor, and any will do."""
    emit(DataCacheCleanAndInvalid(tensor))
