"""Conversions between dtypes, rounding to nearest even as NumPy's `astype` does.

LLVM turns several 16-bit conversions into library calls that a JIT cannot link, and flushes subnormals
in others, so those are integer arithmetic here.
"""

import operator

from llvmlite import ir

from tilewright.cpu.builder.shuffles import concatenate, fold
from tilewright.cpu.builder.values import Value, llvm_type
from tilewright.ir.dtypes import (
    BFLOAT16,
    BOOL,
    BYTE_FLOATS,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    NARROW_FLOATS,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
)

_SIGN = 0x8000_0000
_INFINITY = 0x7F80_0000
_SUBNORMAL_CLASS = 0x20  # of vfpclassps


def convert(value: Value, dtype: DType) -> Value:
    source = value.dtype
    if source == dtype:
        return value
    if source == BFLOAT16:
        return convert(_from_bfloat16(value), dtype)
    if source == FLOAT16:
        return convert(_from_float16(value), dtype)
    if source in BYTE_FLOATS:
        return convert(_from_float8(value), dtype)
    if dtype in NARROW_FLOATS:
        single = (
            convert(value, FLOAT32) if source.itemsize <= 2 or source == FLOAT32 else _round_to_odd(value)
        )
        if dtype in BYTE_FLOATS:
            return _to_float8(single, dtype)
        return _to_float16(single) if dtype == FLOAT16 else _to_bfloat16(single)
    if dtype == BOOL:
        return value.ne(0)
    if source in FLOATS and dtype not in FLOATS:
        return _to_integer(value, dtype)
    widens = source == BOOL or dtype.itemsize > source.itemsize
    signed = source.kind == "i"
    if source in FLOATS:
        return _cast("fpext" if widens else "fptrunc", value, dtype)
    if dtype in FLOATS:
        return _cast("sitofp" if signed else "uitofp", value, dtype)
    return _cast(("sext" if signed else "zext") if widens else "trunc", value, dtype)


def _cast(instruction: str, value: Value, dtype: DType) -> Value:
    result = getattr(value.builder.ir, instruction)(value.ir, llvm_type(dtype, value.lanes))
    return Value(value.builder, result, dtype, value.lanes)


def _to_integer(value: Value, dtype: DType) -> Value:
    """Truncate, then wrap. What C leaves undefined gives the most negative integer, as x86 does."""
    b = value.builder
    if dtype == UINT64:
        is_large = value >= 2.0**63
        low = _to_integer(b.select(is_large, value - 2.0**63, value), INT64).bitcast(UINT64)
        return b.select(is_large, low ^ 2**63, low)
    wide = INT32 if dtype.itemsize < 4 or dtype == INT32 else INT64
    limit = 2.0 ** (8 * wide.itemsize - 1)
    return convert(_cast("fptosi", b.select(b.intrinsic("fabs", value) < limit, value, -limit), wide), dtype)


def _round_to_odd(value: Value) -> Value:
    """A float32 whose last bit records any inexactness, so that rounding it again rounds only once."""
    b = value.builder
    double = convert(value, FLOAT64)
    single = convert(double, FLOAT32)
    rounded, exact = b.intrinsic("fabs", convert(single, FLOAT64)), b.intrinsic("fabs", double)
    toward_zero = single.bitcast(UINT32) - convert(rounded > exact, UINT32)
    return (toward_zero | convert(rounded.ne(exact), UINT32)).bitcast(FLOAT32)


def _fills_registers(value: Value) -> bool:
    """Whether as float32 it is a number of whole registers that `concatenate` can join."""
    return value.lanes >= value.builder.isa.lanes(FLOAT32) and value.lanes.bit_count() == 1


def _from_bfloat16(value: Value) -> Value:
    b, bits = value.builder, value.bitcast(UINT16)
    if not b.isa.looks_up_bytes or not _fills_registers(value):
        return (convert(bits, UINT32) << 16).bitcast(FLOAT32)
    return concatenate([_spaced(part) for part in bits.parts(b.isa.lanes(FLOAT32))])


def _spaced(halves: Value) -> Value:
    """One masked shuffle does for a widening and a shift. LLVM's choice is three steps on Intel's cores."""
    b, lanes = halves.builder, halves.lanes
    operands = [
        concatenate([halves, b.undefined(UINT16, lanes)]).ir,
        b.vector([byte // 4 * 2 + byte % 2 for byte in range(4 * lanes)], UINT8).ir,
        b.const(int("1100" * lanes, 2), UINT64).ir,
    ]
    signature = ir.FunctionType(llvm_type(FLOAT32, lanes), [x.type for x in operands])
    call = b.ir.asm(signature, "vpermb $1, $2, $0 {$3} {z}", "=v,v,v,^Yk", operands, side_effect=False)
    return Value(b, call, FLOAT32, lanes)


def _to_bfloat16(single: Value) -> Value:
    """The processor's own conversion flushes subnormals, so a vector that holds one goes the long way."""
    b, lanes = single.builder, single.builder.isa.lanes(FLOAT32)
    if not b.isa.converts_bfloat16 or not _fills_registers(single):
        return _rounded_to_bfloat16(single)
    result = b.var(
        concatenate([_narrowed(x.parts(lanes)) for x in single.parts(min(2 * lanes, single.lanes))])
    )
    with b.when(b.any(fold([_is_subnormal(x) for x in single.parts(lanes)], operator.or_)), likely=False):
        result.value = _rounded_to_bfloat16(single)
    return result.value


def _narrowed(registers: list[Value]) -> Value:
    """One or two registers of float32. llvmlite has no bfloat16 type to call the intrinsics with."""
    b, lanes = registers[0].builder, sum(x.lanes for x in registers)
    text = "vcvtneps2bf16 $1, $0" if len(registers) == 1 else "vcvtne2ps2bf16 $1, $2, $0"
    signature = ir.FunctionType(llvm_type(BFLOAT16, lanes), [x.ir.type for x in registers])
    call = b.ir.asm(
        signature, text, "=v" + ",v" * len(registers), [x.ir for x in registers], side_effect=False
    )
    return Value(b, call, BFLOAT16, lanes)


def _is_subnormal(register: Value) -> Value:
    b = register.builder
    operands = [register.ir, b.const(_SUBNORMAL_CLASS, INT32).ir]
    found = b.call_raw("llvm.x86.avx512.fpclass.ps.512", llvm_type(BOOL, register.lanes), operands)
    return Value(b, found, BOOL, register.lanes)


def _rounded_to_bfloat16(single: Value) -> Value:
    bits = single.bitcast(UINT32)
    rounded = bits + 0x7FFF + ((bits >> 16) & 1)
    # Rounding could carry a NaN's payload into the exponent and sign. Setting every bit makes a NaN again.
    kept = rounded | -convert(single.ne(single), UINT32)
    return convert(kept >> 16, UINT16).bitcast(BFLOAT16)


def _half_type(lanes: int) -> ir.Type:
    return ir.HalfType() if lanes == 1 else ir.VectorType(ir.HalfType(), lanes)


def _from_float16(value: Value) -> Value:
    b = value.builder
    if b.isa.converts_float16:
        half = b.ir.bitcast(value.ir, _half_type(value.lanes))
        return Value(b, b.ir.fpext(half, llvm_type(FLOAT32, value.lanes)), FLOAT32, value.lanes)
    bits = convert(value.bitcast(UINT16), INT32)
    magnitude = bits & 0x7FFF
    rebiased = (magnitude << 13) + b.select(magnitude >= 0x7C00, b.const(224 << 23, INT32), 112 << 23)
    subnormal = (convert(magnitude, FLOAT32) * 2.0**-24).bitcast(INT32)
    return (b.select(magnitude < 0x0400, subnormal, rebiased) | (bits & 0x8000) << 16).bitcast(FLOAT32)


def _to_float16(single: Value) -> Value:
    b = single.builder
    if b.isa.converts_float16:
        half = b.ir.fptrunc(single.ir, _half_type(single.lanes))
        return Value(b, b.ir.bitcast(half, llvm_type(FLOAT16, single.lanes)), FLOAT16, single.lanes)
    bits = single.bitcast(UINT32)
    magnitude = bits & (_SIGN - 1)
    normal = (magnitude - (112 << 23) + 0x0FFF + ((magnitude >> 13) & 1)) >> 13
    # Adding 0.5 leaves a last place of 2^-24, so the adder rounds to a float16 subnormal.
    subnormal = (magnitude.bitcast(FLOAT32) + 0.5).bitcast(UINT32) - 0x3F00_0000
    half = b.select(magnitude < 113 << 23, subnormal, b.minimum(normal, 0x7C00))
    half = b.select(magnitude > _INFINITY, 0x7E00, half)
    return convert(half | (bits & _SIGN) >> 16, UINT16).bitcast(FLOAT16)


def _from_float8(value: Value) -> Value:
    """E5M2 is the upper half of a float16. E4M3 has a bit less of exponent, and no infinity."""
    bits = convert(value.bitcast(UINT8), UINT16)
    if value.dtype == FLOAT8_E5M2:
        return _from_float16((bits << 8).bitcast(FLOAT16))
    magnitude = bits & 0x7F
    half = value.builder.select(magnitude.ne(0x7F), magnitude << 7, 0x7E00) | (bits & 0x80) << 8
    return _from_float16(half.bitcast(FLOAT16)) * 2.0**8


def _to_float8(single: Value, dtype: DType) -> Value:
    """As `_to_float16` does without the instruction. What overflows E4M3 becomes NaN."""
    b, bits = single.builder, single.bitcast(UINT32)
    fraction_bits, bias, overflow = (2, 15, 0x7C) if dtype == FLOAT8_E5M2 else (3, 7, 0x7F)
    magnitude, dropped = bits & (_SIGN - 1), 23 - fraction_bits
    rebiased = magnitude - ((127 - bias) << 23)
    normal = (rebiased + (2 ** (dropped - 1) - 1) + ((magnitude >> dropped) & 1)) >> dropped
    exponent = 1 - bias + dropped  # of the number whose last place is the least subnormal
    subnormal = (magnitude.bitcast(FLOAT32) + 2.0**exponent).bitcast(UINT32) - ((127 + exponent) << 23)
    byte = b.select(magnitude < (128 - bias) << 23, subnormal, b.minimum(normal, overflow))
    byte = b.select(magnitude > _INFINITY, 0x7F, byte)
    return convert(byte | (bits & _SIGN) >> 24, UINT8).bitcast(dtype)
