"""Instructions that add a few products of narrow terms to each 32-bit lane. The terms come as int32 words."""

import operator
from collections.abc import Sequence

from llvmlite import ir

from tilewright.cpu.builder.shuffles import fold
from tilewright.cpu.builder.values import Value, llvm_type
from tilewright.ir.dtypes import BFLOAT16, INT8, INT16, UINT8, DType

_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_BYTE_PAIRS = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


class _BFloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has none."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_TYPE = _BFloatType()


def add_dot(total: Value, a: Value, b: Value, a_dtype: DType) -> Value:
    """It needs `Isa.dots_bfloat16`, `Isa.dots_bytes` or, for int16, x86.

    b has a's dtype, but that `Isa.dots_unlike_bytes` gives it the other signedness.
    """
    builder, bits = total.builder, 32 * total.lanes
    if a_dtype == INT16:
        return _call(f"x86.{_PAIRS[total.lanes]}", total, a.bitcast(INT16), b.bitcast(INT16)) + total
    if a_dtype == BFLOAT16:
        halves = ir.VectorType(_BFLOAT_TYPE, 2 * total.lanes)
        operands = [total.ir, *(builder.ir.bitcast(x.ir, halves) for x in (a, b))]
        name = f"x86.avx512bf16.dpbf16ps.{bits}" if builder.isa.is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        return total.like(builder.call_raw(f"llvm.{name}", total.ir.type, operands))
    a, b = a.bitcast(INT8), b.bitcast(INT8)
    if builder.isa.is_x86:
        return _call(f"x86.avx512.vpdpbusd.{bits}", total, total, *((a, b) if a_dtype == UINT8 else (b, a)))
    return _call(f"aarch64.neon.{'u' if a_dtype == UINT8 else 's'}dot.v4i32.v16i8", total, total, a, b)


def add_small_dots(total: Value, pairs: Sequence[tuple[Value, Value]]) -> Value:
    """For x86 from AVX2 on: up to eight pairs of words, of bytes from 0 to 15 and of signed bytes.

    Their products are so small that they can first be added up in 16 bits.
    """
    builder, name = total.builder, f"llvm.x86.{_BYTE_PAIRS[total.lanes]}"
    ones = builder.const(1, INT16, 2 * total.lanes)
    parts = [
        ones.like(builder.call_raw(name, llvm_type(INT16, ones.lanes), [x.bitcast(INT8).ir for x in pair]))
        for pair in pairs
    ]
    return add_dot(total, fold(parts, operator.add), ones, INT16)


def _call(name: str, like: Value, *operands: Value) -> Value:
    return like.like(like.builder.call_raw(f"llvm.{name}", like.ir.type, [x.ir for x in operands]))
