"""How a micro-kernel multiplies and adds: in the dtype of the sums, or a word of narrow terms at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tilewright.cpu.builder import Value
from tilewright.cpu.builder.dots import add_dot
from tilewright.cpu.isa import Isa
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT16, INT32, DType
from tilewright.ir.matmul import A, B, Matmul
from tilewright.ir.products import OUT

_SIGN_BITS = -0x7F7F_7F80  # of four bytes


@dataclass(frozen=True)
class Terms:
    """`a` and `b` are what a micro-kernel is given. Narrow ones come as int32 words, padded with 0.

    `in_matrices`, the matrix unit multiplies them, and takes a float32 a as the sum of two bfloat16. If b is
    `scaled`, it holds codes, and each of its panels starts with a line of float32 scales for their sums.
    With `digits`, a is also given in fixed point, as so many bytes, by which b's codes are multiplied.
    """

    sums: DType
    a: DType
    b: DType
    in_matrices: bool = False
    scaled: bool = False
    digits: int = 0

    @classmethod
    def plain(cls, sums: DType) -> "Terms":
        return cls(sums, sums, sums)

    @classmethod
    def narrow(cls, sums: DType, a: DType, b: DType, isa: Isa, *, is_exact: bool) -> Iterator["Terms"]:
        """The processor's products for such factors. Those of bfloat16 take subnormals for 0."""
        if sums == FLOAT32:
            is_native = a == b == BFLOAT16 and isa.dots_bfloat16 and not is_exact
        else:
            is_native = sums == INT32 and a.itemsize == b.itemsize == 1 and isa.dots_bytes
        if is_native:
            # Where there is a matrix unit, the vector instruction for bfloat16 is slower than widening.
            if sums == INT32 or not isa.multiplies_matrices:
                yield cls(sums, a, b)
            if isa.multiplies_matrices:
                yield cls(sums, a, b, in_matrices=True)
        elif sums == INT32 and np.can_cast(a, INT16) and np.can_cast(b, INT16) and isa.is_x86:
            yield cls(sums, INT16, INT16)

    @property
    def per_word(self) -> int:
        return self.sums.itemsize // self.b.itemsize

    @property
    def word(self) -> DType:
        return INT32 if self.per_word > 1 else self.sums

    @property
    def pieces(self) -> int:
        """How many narrow terms an element of a is the sum of."""
        return self.a.itemsize // self.b.itemsize

    @property
    def note(self) -> str | None:
        if self.digits:
            return f"each group of a is rounded to {self.digits} bytes, which multiply the codes"
        if self.in_matrices:
            return f"the matrix unit multiplies {self.b}" + ", and takes a as a sum of two" * (
                self.pieces > 1
            )
        if self.per_word > 1:
            return f"one instruction adds {self.per_word} products of {self.a} to each sum"
        return None

    def shifts_b(self, isa: Isa) -> bool:
        """Where the bytes' signs are not those that the instruction takes, b is read 128 off."""
        return self.per_word == 4 and (self.a != self.b) != isa.dots_unlike_bytes

    def b_word(self, word: Value) -> Value:
        return word ^ _SIGN_BITS if self.shifts_b(word.builder.isa) else word

    def add(self, total: Value, a: Value, b: Value) -> Value:
        """total + a * b, where b has been through `b_word`."""
        if self.per_word > 1:
            return add_dot(total, a, b, self.a)
        return total.builder.fma(a, b, total) if total.is_float else a * b + total


def terms_for(work: Matmul, isa: Isa, *, is_exact: bool) -> Iterator[Terms]:
    """Every way that the processor has to multiply these factors, the plain one first."""
    sums, a, packing = work.sums_dtype, work.inner_dtype(A), work.packing
    yield Terms.plain(sums)
    yield from Terms.narrow(sums, a, work.inner_dtype(B), isa, is_exact=is_exact)
    if is_exact or sums != FLOAT32 or packing is None or not packing.group:
        return
    scales_sums = packing.scales_sums(a)
    if scales_sums and (isa.dots_bytes or (packing.bits == 4 and isa.multiplies_bytes)):
        yield replace(Terms.plain(sums), digits=2 if work.inner_dtype(OUT) == BFLOAT16 else 3)
    if isa.multiplies_matrices:
        terms = Terms(sums, a if a == BFLOAT16 else sums, BFLOAT16, in_matrices=True)
        # Bfloat16 holds any int4 element exactly, and any int8 code.
        if packing.dtype == BFLOAT16 or packing.bits == 4:
            yield terms
        if packing.bits == 8 and scales_sums:
            yield replace(terms, scaled=True)
