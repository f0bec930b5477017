"""Vector calls that move elements within UB without looking at them. An undefined element stays undefined."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES, REPEAT_BYTES, Chip, Memory
from tilewright.ascend.ir.errors import AlignmentError, BufferOverflowError, ParameterError
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import Access, Cost, Machine, Operands, reading, writing
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.scalar import as_element, require_element
from tilewright.ascend.language.isa.vector import MAX_REPEATS, VectorCall, repeats, vector_cost
from tilewright.ascend.language.tracing import emitter
from tilewright.ir.sizes import maximum, minimum

WIDEST_GATHER_BYTES = 4
"""The 950's debug check refuses the 8-byte elements that it can gather
(kernel_operator_vec_gather_intf_impl.h)."""


def max_gather_offset_bytes(chip: Chip, item_bytes: int) -> int:
    """Where Gather is built from a VF, elements of one and two bytes have 16-bit indices."""
    return 2**16 * item_bytes - 1 if chip.has_vector_registers and item_bytes <= 2 else 2**32 - 1


def max_gather_count(chip: Chip, item_bytes: int) -> int:
    """Elsewhere it counts its whole repeats in a uint8_t, which wraps (the same header)."""
    return 2**31 - 1 if chip.has_vector_registers else (MAX_REPEATS + 1) * REPEAT_BYTES // item_bytes - 1


def least_gather_source_bytes(chip: Chip, result_bytes: int) -> int:
    """A2's debug check measures the source in the offsets' place: a repeat, and a block for each further one.

    See TikcppVecGatherCheck::CheckAllLowLevel in asc-tools.
    """
    further = maximum(result_bytes // REPEAT_BYTES - 1, 0)
    return 0 if chip.has_vector_registers else minimum(result_bytes, REPEAT_BYTES) + further * BLOCK_BYTES


@dataclass(frozen=True, eq=False)
class Move(VectorCall):
    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_width(chip)

    def require_width(self, chip: Chip) -> None:
        item_bytes = self.dst.dtype.itemsize
        self.require_support(item_bytes in chip.vector_move_bytes, chip, f"on {item_bytes}-byte elements")


@dataclass(frozen=True, eq=False)
class Duplicate(Move):
    """Fill `count` elements with a scalar or, given vector registers, with a tensor's first element."""

    value: Tensor | Scalar
    count: Scalar

    reads = ("value",)

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.UB, "dst")
        self.require_width(chip)
        self.require_integers("count")
        if isinstance(self.value, Tensor):
            self.require_support(chip.has_vector_registers, chip, "from a tensor: pass get_value(tensor)")
            self.require_memory(Memory.UB, "value")
            self.require_same_dtype("dst", "value")
        else:
            require_element(self, self.dst.dtype, "value")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        self.require_aligned(BLOCK_BYTES, *(access.ref for access in self.accesses(a)))

    def accesses(self, a: Operands) -> Sequence[Access]:
        source = [reading(a.value, 1)] if isinstance(self.value, Tensor) else []
        return *source, writing(a.dst, a.count)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        from_tensor = isinstance(self.value, Tensor)
        value = machine.values(accesses[0])[0] if from_tensor else as_element(a.value, self.dst.dtype)
        machine.values(accesses[-1])[...] = value

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return vector_cost(chip, repeats(a.count * self.dst.dtype.itemsize))

    def spell(self, c: Speller) -> str:
        value = c(self.value) if isinstance(self.value, Tensor) else c.element(self.dst.dtype, self.value)
        return f"Duplicate({c(self.dst)}, {value}, {c.cast('int32_t', self.count)})"


@dataclass(frozen=True, eq=False)
class Brcb(Move):
    """Spread each of `8 * repeat` elements over a 32 B block of its own."""

    src: Tensor
    repeat: Scalar

    reads = ("src",)

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_same_dtype("dst", "src")
        self.require_integers("repeat")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_range("repeat", a.repeat, 1 if chip.has_vector_registers else 0, MAX_REPEATS)
        self.check_operands(self.accesses(a), in_place=False)

    def accesses(self, a: Operands) -> Sequence[Access]:
        blocks = 8 * a.repeat
        return reading(a.src, blocks, needs=None), Access(
            a.dst, True, BLOCK_BYTES, ((blocks, BLOCK_BYTES),), None
        )

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        for plane in (machine.values, machine.states):
            plane(destination)[...] = plane(source)[:, np.newaxis]

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return vector_cost(chip, a.repeat)

    def spell(self, c: Speller) -> str:
        return (
            f"Brcb({c(self.dst)}, {c(self.src)}, {c.cast('uint8_t', self.repeat)}, BrcbRepeatParams{{1, 8}})"
        )


@dataclass(frozen=True, eq=False)
class Gather(Move):
    """`dst[i]` becomes the element `base + offsets[i]` bytes into `src`. The offsets are uint32."""

    src: Tensor
    offsets: Tensor
    count: Scalar
    base: Scalar = 0

    reads = ("src", "offsets")

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_same_dtype("dst", "src")
        self.require_integers("count", "base")
        is_narrow = self.dst.dtype.itemsize <= WIDEST_GATHER_BYTES
        self.require_support(is_narrow, chip, "on 8-byte elements: gather their halves through view()")
        if self.offsets.dtype != np.uint32:
            raise ParameterError(f"Gather: offsets must be uint32, not {self.offsets.dtype}")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        item_bytes, source_bytes = self.dst.dtype.itemsize, a.src.end - a.src.address
        self.require_range("count", a.count, 0, max_gather_count(chip, item_bytes))
        self.require_range("base", a.base, 0, 2**32 - 1)
        if source_bytes < (least_bytes := least_gather_source_bytes(chip, a.count * item_bytes)):
            raise ParameterError(
                f"Gather: for {a.count} elements CANN's debug check wants a source of {least_bytes} B, "
                f"whatever the offsets, and {self.src.storage.name} has {source_bytes} B: enlarge its buffer"
            )
        self.check_operands(self.accesses(a), in_place=False)

    def accesses(self, a: Operands) -> Sequence[Access]:
        # The offsets are data, so everything up to the end of the source's buffer counts as read.
        reachable = max(1, (a.src.end - a.src.address) // self.src.dtype.itemsize) if a.count else 0
        source = reading(a.src, reachable, needs=None)
        return source, reading(a.offsets, a.count), writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, table, destination = accesses
        item_bytes = self.dst.dtype.itemsize
        offsets = machine.values(table)
        if (int(np.bitwise_or.reduce(offsets)) | a.base) % item_bytes:
            raise AlignmentError(f"Gather: the base and every offset must be multiples of {item_bytes} B")
        farthest = int(offsets.max())
        self.require_range("an offset", farthest, 0, max_gather_offset_bytes(machine.chip, item_bytes))
        if a.base + farthest >= source.run_bytes:
            raise BufferOverflowError(
                f"Gather reads byte {a.base + farthest} of {self.src.storage.name}, "
                f"which has {source.run_bytes}"
            )
        indices = offsets // item_bytes + a.base // item_bytes
        for plane in (machine.values, machine.states):
            plane(destination)[...] = plane(source).take(indices, axis=0)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        # A lane is 16 bits wide at least in a VF, and 32 bits elsewhere.
        lane_bytes = max(self.dst.dtype.itemsize, 2 if chip.has_vector_registers else 4)
        cost = vector_cost(chip, a.count * lane_bytes / chip.timing.gather_bytes_per_cycle)
        return cost._replace(unmeasured="Gather")

    def spell(self, c: Speller) -> str:
        scalars = f"{c.cast('uint32_t', self.base)}, {c.cast('uint32_t', self.count)}"
        return f"Gather({c(self.dst)}, {c(self.src)}, {c(self.offsets)}, {scalars})"


@dataclass(frozen=True, eq=False)
class Transpose(VectorCall):
    """Transpose a dense tile of 16 x 16 elements of two bytes, in place or not."""

    src: Tensor

    reads = ("src",)

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_same_dtype("dst", "src")
        is_known = self.dst.dtype.name in ("int16", "uint16", "float16")
        self.require_support(is_known, chip, f"on {self.dst.dtype}: it takes int16, uint16 and float16")

    def check(self, a: Operands, chip: Chip) -> None:
        self.check_operands(self.accesses(a), in_place=True)

    def accesses(self, a: Operands) -> Sequence[Access]:
        rows = 16, BLOCK_BYTES
        return reading(a.src, 16, rows, needs=None), writing(a.dst, 16, rows, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        for plane in (machine.values, machine.states):
            plane(destination)[...] = plane(source).swapaxes(0, 1).copy()

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return vector_cost(chip, repeats(16 * BLOCK_BYTES))._replace(unmeasured="Transpose")

    def spell(self, c: Speller) -> str:
        return f"Transpose({c(self.dst)}, {c(self.src)})"


duplicate = emitter(Duplicate)
transpose = emitter(Transpose)
brcb = emitter(Brcb)
gather = emitter(Gather)
