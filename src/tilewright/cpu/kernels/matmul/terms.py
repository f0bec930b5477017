"""How a micro-kernel multiplies and adds: in the dtype of the sums, or a word of narrow terms at a time."""

from dataclasses import dataclass

import numpy as np

from tilewright.cpu.builder import Value
from tilewright.cpu.isa import Isa
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT32, UINT8, DType

INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)

_SIGN_BITS = -0x7F7F_7F80  # of four bytes
_PAIR_INTRINSICS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Terms:
    """`a` and `b` are what the factors are multiplied in. Narrow ones come as int32 words, padded with 0."""

    sums: DType
    a: DType
    b: DType

    @classmethod
    def plain(cls, sums: DType) -> "Terms":
        return cls(sums, sums, sums)

    @classmethod
    def narrow(cls, sums: DType, a: DType, b: DType, isa: Isa, *, is_exact: bool) -> "Terms | None":
        """The processor's dot product for such factors. That of bfloat16 takes subnormals for 0."""
        if sums == FLOAT32:
            return cls(sums, a, b) if a == b == BFLOAT16 and isa.dots_bfloat16 and not is_exact else None
        if sums == INT32 and a.itemsize == b.itemsize == 1 and isa.dots_bytes:
            return cls(sums, a, b)
        fits = sums == INT32 and np.can_cast(a, INT16) and np.can_cast(b, INT16)
        return cls(sums, INT16, INT16) if fits and isa.is_x86 else None

    @property
    def per_word(self) -> int:
        return self.sums.itemsize // self.a.itemsize

    @property
    def word(self) -> DType:
        return INT32 if self.per_word > 1 else self.sums

    @property
    def shifts_b(self) -> bool:
        """The instruction takes one signed byte and one unsigned. If they are alike, b is read 128 off."""
        return self.per_word == 4 and self.a == self.b

    def b_word(self, word: Value) -> Value:
        return word ^ _SIGN_BITS if self.shifts_b else word

    def add(self, total: Value, a: Value, b: Value) -> Value:
        """total + a * b, where b has been through `b_word`."""
        builder, bits = total.builder, 32 * total.lanes
        if self.per_word == 1:
            return builder.fma(a, b, total) if total.is_float else a * b + total
        if self.a == INT16:
            name, operands = _PAIR_INTRINSICS[total.lanes], [a.bitcast(INT16), b.bitcast(INT16)]
        elif self.a == BFLOAT16:
            name, operands = f"avx512bf16.dpbf16ps.{bits}", [total, a, b]
        else:
            name, operands = f"avx512.vpdpbusd.{bits}", [total, *((a, b) if self.a == UINT8 else (b, a))]
        result = total.like(builder.call_raw(f"llvm.x86.{name}", total.ir.type, [x.ir for x in operands]))
        return result + total if self.a == INT16 else result
