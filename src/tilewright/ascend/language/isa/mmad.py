"""Pipe M: the cube's matrix product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar, as_int, constant
from tilewright.ascend.ir.instruction import Access, Cost, Machine, Operands, State, reading
from tilewright.ascend.ir.spelling import Speller, in_block
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.language.isa.cube_loads import call_with_fields
from tilewright.ascend.language.isa.fractals import (
    FRACTAL_ROWS,
    SUMS_DTYPES,
    as_matrix,
    element_states,
    fractal_width,
    fractals,
    is_factor_dtype,
    nz,
    set_matrix,
    whole_element,
)
from tilewright.ascend.language.isa.units import UsesUnitFlags
from tilewright.ascend.language.tracing import current, emit
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.integers import ceil_div, round_up

MAX_EXTENT = 4095
_LEAST_MEASURED = 64**3
ORDERED_FROM_FRACTALS = 10
"""With at least so many whole fractals in the result, an Mmad waits by itself for the one before it."""
_HF32_DEPTH_PER_CYCLE = 8
"""On both chips (Cube指令理论性能汇总.md)."""


def to_hf32(values: NDArray[np.float32], chip: Chip) -> NDArray[np.float32]:
    """Rounded to even. The 950 keeps 10 bits of fraction (HF32.md), and A2 11 (the golden data of ops-nn)."""
    bits = 1 + (10 if chip.architecture == 3510 else 11)
    fraction, exponent = np.frexp(values)
    rounded: NDArray[np.float32] = np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)
    return rounded


def mmad_cycles(chip: Chip, dtype: DType, m: int, n: int, k: int, *, hf32: bool = False) -> float:
    """For how long one product holds the cube."""
    timing = chip.timing
    float32_depth = _HF32_DEPTH_PER_CYCLE if hf32 else timing.float32_depth_per_cycle
    depth_per_cycle = float32_depth if dtype == FLOAT32 else fractal_width(dtype)
    results = ceil_div(m, FRACTAL_ROWS) * ceil_div(n, FRACTAL_ROWS)
    return timing.mmad_start_cycles + results * round_up(k, fractal_width(dtype)) / depth_per_cycle


@dataclass(frozen=True, eq=False)
class Mmad(UsesUnitFlags):
    """`a_layout` is the chip's layout of L0A."""

    dst: Tensor
    a: Tensor
    b: Tensor
    m: Scalar
    n: Scalar
    k: Scalar
    bias: Tensor | None
    accumulate: Scalar
    align_k: bool
    a_layout: str
    unit_flag: Scalar
    hf32: bool

    reads = ("a", "b", "bias", "dst")
    writes = ("dst",)

    @property
    def pipe(self) -> Pipe:
        return Pipe.M

    def validate(self, chip: Chip) -> None:
        for field, memory in (("dst", Memory.L0C), ("a", Memory.L0A), ("b", Memory.L0B)):
            self.require_memory(memory, field)
        self.require_same_dtype("a", "b")
        self.require_integers("m", "n", "k", "accumulate", "unit_flag")
        is_known = is_factor_dtype(self.a.dtype, chip) and self.dst.dtype == SUMS_DTYPES[self.a.dtype.name]
        self.require_support(is_known, chip, f"from {self.a.dtype} to {self.dst.dtype}")
        self.require_support(self.a_layout == "ZZ" or not self.align_k, chip, "with kDirectionAlign")
        self.require_support(self.a.dtype == FLOAT32 or not self.hf32, chip, f"in HF32 on {self.a.dtype}")
        if self.bias is not None:
            self.require_memory(Memory.BT, "bias")
            self.require_same_dtype("dst", "bias")
            if constant(self.accumulate) != 0:
                raise ParameterError("Mmad starts from the bias or accumulates, not both")

    def check(self, a: Operands, chip: Chip) -> None:
        for field in ("m", "n", "k"):
            self.require_range(field, getattr(a, field), 0, MAX_EXTENT)
        self.check_unit_flag(a)
        for ref in filter(None, (a.dst, a.a, a.b, a.bias)):
            self.require_aligned(ref.storage.memory.alignment_bytes, ref)

    def accesses(self, a: Operands) -> Sequence[Access]:
        """A, B, what the sums start from if that is not 0, and the result."""
        if not (a.m and a.n and a.k):
            return (reading(a.a, 0),)
        if a.bias is not None:
            start = [reading(a.bias, a.n, needs=State.FILLER)]
        else:
            start = [nz(a.dst, False, a.m, a.n, State.FILLER)] if a.accumulate else []
        b = nz(a.b, False, a.n, a.k, State.FILLER)
        return self._left_factor(a), b, *start, nz(a.dst, True, a.m, a.n, None)

    def _left_factor(self, a: Operands) -> Access:
        if a.m == 1:
            return reading(a.a, a.k, needs=State.FILLER)
        if self.a_layout == "NZ":
            return nz(a.a, False, a.m, a.k, State.FILLER)
        down = ceil_div(round_up(a.k, FRACTAL_ROWS) if self.align_k else a.k, fractal_width(self.a.dtype))
        return fractals(a.a, False, a.m, a.k, down=down, across=1, state=State.FILLER)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        left, right, *start, result = accesses
        lhs, lhs_defined = _operand(machine, left, a.m, a.k)
        rhs, rhs_defined = _operand(machine, right, a.n, a.k)
        if self.hf32:
            lhs, rhs = to_hf32(lhs, machine.chip), to_hf32(rhs, machine.chip)
        padded = np.zeros((round_up(a.m, FRACTAL_ROWS), round_up(a.n, FRACTAL_ROWS)), self.dst.dtype)
        padded.view(np.int32)[...] = -1  # NaN as a float
        padded[: a.m, : a.n] = lhs @ rhs.T
        defined = np.outer(lhs_defined.all(axis=1), rhs_defined.all(axis=1))
        for access in start:
            addend, addend_defined = _operand(machine, access, a.m, a.n)
            padded[: a.m, : a.n] += addend.astype(padded.dtype)
            defined &= addend_defined
        states = np.full(padded.shape, whole_element(State.FILLER, FLOAT32), np.uint32)
        np.copyto(states[: a.m, : a.n], whole_element(State.DEFINED, FLOAT32), where=defined)
        set_matrix(machine.values(result), padded)
        set_matrix(element_states(machine, result), states)

    def follows_its_pipe(self, a: Operands) -> bool:
        return bool((a.m // FRACTAL_ROWS) * (a.n // FRACTAL_ROWS) >= ORDERED_FROM_FRACTALS)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        is_small = a.m * a.n * a.k < _LEAST_MEASURED
        return Cost(
            mmad_cycles(chip, self.a.dtype, a.m, a.n, a.k, hf32=self.hf32),
            chip.timing.mmad_latency_cycles,
            unit_flags=self.flagged_address(a, a.dst),
            unmeasured="float32 products" if self.a.dtype == FLOAT32 else "products under 64^3" * is_small,
        )

    def spell(self, c: Speller) -> str:
        call = self._spell_call(c)
        if not self.hf32:
            return call
        # The mode is a bit of CTRL, which A2's InitSocState leaves to the next kernel.
        modes = ["SetHF32Mode(true);", "SetHF32TransMode(false);  // ties to even"]
        return in_block(modes, call, ["SetHF32Mode(false);"])

    def _spell_call(self, c: Speller) -> str:
        tensors = [c(tensor) for tensor in self.tensors(("dst", "a", "b", "bias"))]
        fields = {field: c.cast("uint16_t", getattr(self, field)) for field in ("m", "n", "k")}
        if constant(self.accumulate) is None:
            from_zero = c(~as_int(self.accumulate))
        else:
            from_zero = str(self.bias is None and not constant(self.accumulate)).lower()
        unit_flag = c.cast("uint8_t", self.unit_flag)
        if self.align_k:
            fields |= {"unitFlag": unit_flag} if self.uses_unit_flags else {}
            fields |= {"cmatrixInitVal": from_zero, "kDirectionAlign": "true"}
            return call_with_fields("MmadParams", fields, "Mmad", tensors)
        params = ", ".join([*fields.values(), unit_flag, "false", from_zero])
        return f"Mmad({', '.join(tensors)}, MmadParams{{{params}}})"


def _operand(
    machine: Machine, access: Access, rows: int, columns: int
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """A matrix without its padding, and which of its elements are defined. A plain run is one row."""
    values, states = (
        (as_matrix(view) if access.dims else view[None])[:rows, :columns]
        for view in (machine.values(access), element_states(machine, access))
    )
    exact = np.float64 if values.dtype.kind == "i" else np.float32
    return values.astype(exact, copy=False), states == whole_element(State.DEFINED, access.ref.dtype)


def mmad(
    dst: Tensor,
    a: Tensor,
    b: Tensor,
    m: Scalar,
    n: Scalar,
    k: Scalar,
    *,
    bias: Tensor | None = None,
    accumulate: Scalar = False,
    align_k: bool = False,
    unit_flag: Scalar = 0,
    hf32: bool = False,
) -> None:
    """`dst = a @ b` in float32, or in int32 for int8, plus the row `bias` or, if `accumulate`, `dst` itself.

    `a` is [m, k] in the chip's layout of L0A, `b` is [k, n] in ZN and `dst` is in NZ, all without gaps. The
    padding of their fractals is ignored. With m = 1, `a` is read as a plain vector instead. `align_k` pads
    the rows of a float32 `a` in ZZ to 16 elements, as a transposing load leaves them. `hf32` first rounds
    float32 factors to HF32, which the cube multiplies faster.

    An Mmad that accumulates onto fewer than 10 whole fractals needs `pipe_barrier(Pipe.M)` before it.

    `unit_flag` lets Fixpipe drain the sums while they are still computed, with no other synchronisation: it
    is 2 until the last Mmad of a sum, and 3 there and in the Fixpipe.
    """
    emit(Mmad(dst, a, b, m, n, k, bias, accumulate, align_k, current().chip.l0a_layout, unit_flag, hf32))
