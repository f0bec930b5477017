"""Pointers: loads and stores of scalars, vectors, partial vectors and strided lanes, and atomics."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from tilewright.cpu.builder.convert import convert
from tilewright.cpu.builder.values import Int, Value, llvm_type
from tilewright.ir.dtypes import BOOL, INT32, INT64, UINT8, DType

if TYPE_CHECKING:
    from tilewright.cpu.builder.control import Builder

POINTER_TYPE = ir.PointerType()

# Without masked instructions LLVM branches on every lane. Past this many lanes, moving the bytes
# through the stack in a few power-of-two pieces is both shorter and quicker.
_MAX_BRANCHED_LANES = 8


@dataclass(frozen=True, eq=False)
class Pointer:
    """A byte address. No access assumes any alignment.

    Where a method takes `count`, only that many leading lanes are touched in memory, which is what
    makes a tail safe at the end of a page. Booleans are a byte each in memory.
    """

    builder: Builder
    ir: Any

    def __add__(self, offset_bytes: Int) -> Pointer:
        offset = self.builder.as_value(offset_bytes).ir
        return Pointer(self.builder, self.builder.ir.gep(self.ir, [offset], source_etype=ir.IntType(8)))

    def __sub__(self, offset_bytes: Int) -> Pointer:
        return self + -offset_bytes

    @property
    def address(self) -> Value:
        return Value(self.builder, self.builder.ir.ptrtoint(self.ir, llvm_type(INT64)), INT64)

    def opaque(self) -> Pointer:
        """The same address, in a register of its own.

        LLVM would derive evenly spaced addresses from one another in a loop, at an addition each per trip.
        """
        signature = ir.FunctionType(POINTER_TYPE, [POINTER_TYPE])
        return Pointer(self.builder, self.builder.ir.asm(signature, "", "=r,0", [self.ir], side_effect=False))

    def word(self, index: Int) -> Pointer:
        """The place of one 64-bit word in the array that starts here."""
        return self + index * 8

    def load_pointer(self) -> Pointer:
        return Pointer(self.builder, self.builder.ir.load(self.ir, typ=POINTER_TYPE))

    def load(self, dtype: DType = INT64, lanes: int = 1, count: Value | None = None) -> Value:
        """Consecutive elements. `count` may be any integer; lanes from it onward read as zero."""
        b = self.builder
        if dtype == BOOL:
            return self.load(UINT8, lanes, count).ne(0)
        if count is None:
            return Value(b, b.ir.load(self.ir, align=1, typ=llvm_type(dtype, lanes)), dtype, lanes)
        zeros = b.const(0, dtype, lanes)
        if self._takes_mask(zeros):
            operands = [self.ir, b.const(1, INT32).ir, b.first_lanes(count, lanes).ir, zeros.ir]
            return zeros.like(b.call_raw(f"llvm.masked.load.{zeros.mangled}.p0", zeros.ir.type, operands))
        staging = b.stack(lanes * dtype.itemsize)
        staging.store(zeros)
        _move_elements(staging, self, count, zeros)
        return staging.load(dtype, lanes)

    def store(self, value: Value, count: Value | None = None) -> None:
        b = self.builder
        if value.dtype == BOOL:
            value = convert(value, UINT8)
        if count is None:
            b.ir.store(value.ir, self.ir, align=1)
        elif self._takes_mask(value):
            operands = [value.ir, self.ir, b.const(1, INT32).ir, b.first_lanes(count, value.lanes).ir]
            b.call_raw(f"llvm.masked.store.{value.mangled}.p0", ir.VoidType(), operands)
        else:
            staging = b.stack(value.lanes * value.dtype.itemsize)
            staging.store(value)
            _move_elements(self, staging, count, value)

    def _takes_mask(self, value: Value) -> bool:
        has_masks = self.builder.isa.has_masks(value.dtype.itemsize)
        return value.lanes > 1 and (has_masks or value.lanes <= _MAX_BRANCHED_LANES)

    def stream(self, vector: Value) -> None:
        """Store around the caches, to an address aligned to the vector. End with `Builder.fence`."""
        store = self.builder.ir.store(vector.ir, self.ir, align=vector.lanes * vector.dtype.itemsize)
        store.set_metadata("nontemporal", self.builder.ir.module.add_metadata([ir.IntType(32)(1)]))

    def gather(self, dtype: DType, lanes: int, stride_bytes: Int, count: Value | None = None) -> Value:
        """Elements a stride apart. `count` is at least 1; later lanes repeat the last element."""
        result = self.builder.undefined(dtype, lanes)
        for lane in range(lanes):
            result = result.with_lane(lane, self._strided(lane, stride_bytes, count).load(dtype))
        return result

    def gather_at(self, dtype: DType, offsets_bytes: Value) -> Value:
        """An element for each lane of offsets. On most processors the gather instruction is no quicker."""
        result = self.builder.undefined(dtype, offsets_bytes.lanes)
        for lane in range(offsets_bytes.lanes):
            result = result.with_lane(lane, (self + offsets_bytes.lane(lane)).load(dtype))
        return result

    def scatter(self, value: Value, stride_bytes: Int, count: Value | None = None) -> None:
        """Store lanes a stride apart. `count` is at least 1."""
        # Surplus lanes land on the last element, and going backwards, its own lane then overwrites them.
        for lane in reversed(range(value.lanes)):
            self._strided(lane, stride_bytes, count).store(value.lane(lane))

    def _strided(self, lane: int, stride_bytes: Int, count: Value | None) -> Pointer:
        return self + (lane if count is None else self.builder.minimum(count - 1, lane)) * stride_bytes

    def prefetch(self, *, for_write: bool = False, level: int = 1) -> None:
        """Ask for this line in the given cache level. The address need not be valid."""
        flags = (self.builder.const(flag, INT32).ir for flag in (int(for_write), 4 - level, 1))
        self.builder.call_raw("llvm.prefetch.p0", ir.VoidType(), [self.ir, *flags])

    # Atomics act on an aligned 64-bit word, and are all sequentially consistent.

    def atomic_load(self) -> Value:
        return Value(
            self.builder, self.builder.ir.load_atomic(self.ir, "seq_cst", 8, typ=llvm_type(INT64)), INT64
        )

    def atomic_store(self, word: Int) -> None:
        self.builder.ir.atomic_rmw("xchg", self.ir, self.builder.as_value(word).ir, "seq_cst")

    def atomic_add(self, amount: Int) -> None:
        self.builder.ir.atomic_rmw("add", self.ir, self.builder.as_value(amount).ir, "seq_cst")

    def compare_and_swap(self, expected: Int, desired: Int) -> Value:
        """Whether the word held `expected`, and so now holds `desired`."""
        b = self.builder
        outcome = b.ir.cmpxchg(self.ir, b.as_value(expected).ir, b.as_value(desired).ir, "seq_cst")
        return Value(b, b.ir.extract_value(outcome, 1), BOOL)


def _move_elements(dst: Pointer, src: Pointer, count: Value, vector: Value) -> None:
    """Copy up to a vector's worth of elements, one piece for each bit of their count."""
    b = dst.builder
    count = b.clamp(count, 0, vector.lanes)
    for piece in (1 << bit for bit in range(vector.lanes.bit_length())):
        with b.when((count & piece).ne(0)):
            offset_bytes = (count & -2 * piece) * vector.dtype.itemsize
            (dst + offset_bytes).store((src + offset_bytes).load(vector.dtype, piece))
