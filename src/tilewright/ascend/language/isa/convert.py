"""Conversions between dtypes in UB, and rounding to whole numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import Access, Cost, Machine, Operands, State, reading, writing
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa import floats
from tilewright.ascend.language.isa.vector import VectorCall, carry_filler, repeats, vector_cost
from tilewright.ascend.language.tracing import emit, emitter
from tilewright.ir.dtypes import BYTE_FLOATS

# (source, destination): the rounding mode. Each is exact or rounds to the nearest, ties to even.
_CASTS = {
    ("float16", "float32"): "CAST_NONE",
    ("bfloat16", "float32"): "CAST_NONE",
    ("float32", "float16"): "CAST_RINT",
    ("float32", "bfloat16"): "CAST_RINT",
    ("int32", "float32"): "CAST_RINT",
    ("float32", "int32"): "CAST_RINT",
    ("float8_e4m3fn", "float32"): "CAST_NONE",
    ("float8_e5m2", "float32"): "CAST_NONE",
    ("float32", "float8_e4m3fn"): "CAST_RINT",
    ("float32", "float8_e5m2"): "CAST_RINT",
    ("int64", "float32"): "CAST_RINT",
    ("int16", "float32"): "CAST_NONE",
    ("float32", "int16"): "CAST_RINT",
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
        has_both = chip.has_float8 or {self.src.dtype, self.dst.dtype}.isdisjoint(BYTE_FLOATS)
        self.require_support(pair in _CASTS and has_both, chip, f"from {pair[0]} to {pair[1]}")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        self.check_operands(self.accesses(a), in_place=True)

    def accesses(self, a: Operands) -> Sequence[Access]:
        return reading(a.src, a.count, needs=State.FILLER), writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        machine.values(destination)[...] = floats.converted(machine.values(source), self.dst.dtype)
        carry_filler(machine, destination, [source])

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return vector_cost(chip, repeats(a.count * max(self.src.dtype.itemsize, self.dst.dtype.itemsize)))

    @property
    def mode(self) -> str:
        return _CASTS[self.src.dtype.name, self.dst.dtype.name]

    def spell(self, c: Speller) -> str:
        return f"Cast({c(self.dst)}, {c(self.src)}, RoundMode::{self.mode}, {c.cast('uint32_t', self.count)})"


@dataclass(frozen=True, eq=False)
class Round(Cast):
    """A Cast from float32 to float32, which rounds to whole numbers."""

    downwards: bool

    @property
    def name(self) -> str:
        return "Cast"

    @property
    def mode(self) -> str:
        return "CAST_FLOOR" if self.downwards else "CAST_RINT"

    def validate(self, chip: Chip) -> None:
        VectorCall.validate(self, chip)
        self.require_integers("count")
        self.require_same_dtype("dst", "src")
        self.require_support(self.dst.dtype == np.float32, chip, f"that rounds {self.dst.dtype}")

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        rounded = floats.floor if self.downwards else floats.rint
        machine.values(destination)[...] = rounded(machine.values(source))
        carry_filler(machine, destination, [source])


cast = emitter(Cast)


def floor(dst: Tensor, src: Tensor, count: Scalar) -> None:
    """Round `count` elements of float32 down to whole numbers."""
    emit(Round(dst, src, count, downwards=True))


def rint(dst: Tensor, src: Tensor, count: Scalar) -> None:
    """Round `count` elements of float32 to the nearest whole numbers, ties to even."""
    emit(Round(dst, src, count, downwards=False))
