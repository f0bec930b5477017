"""The ways into L1: from row-major matrices in GM to fractals, and plain copies from GM or UB."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from tilewright.ascend.chips import BLOCK_BYTES, Chip, Memory, Pipe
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
from tilewright.ascend.language.isa.dma import gm_cost
from tilewright.ascend.language.isa.fractals import (
    fractal_width,
    is_factor_dtype,
    require_disjoint,
)
from tilewright.ascend.language.tracing import emitter
from tilewright.ir.dtypes import INT32
from tilewright.ir.integers import ceil_div

MAX_PITCH = 65535
"""The most elements between two rows or matrices that ND-to-NZ reads, or two matrices that Fixpipe writes."""
MAX_L1_PITCH = 16384


@dataclass(frozen=True, eq=False)
class Nd2Nz(Instruction):
    """Load `matrices` row-major matrices of `rows` x `columns` from GM into L1, as NZ.

    Source pitches and `dst_matrix_pitch` count elements. `dst_rows` counts blocks from one column of fractals
    to the next, and is usually `rows` rounded up to 16. Rows are filled up to whole blocks with zeros; the
    rows that fill up a fractal are not written.
    """

    dst: Tensor
    src: Tensor
    rows: Scalar
    columns: Scalar
    _: KW_ONLY
    src_row_pitch: Scalar
    dst_rows: Scalar
    matrices: Scalar = 1
    src_matrix_pitch: Scalar = 0
    dst_matrix_pitch: Scalar = 0

    reads = ("src",)
    writes = ("dst",)

    @property
    def name(self) -> str:
        return "DataCopy"

    @property
    def pipe(self) -> Pipe:
        return Pipe.MTE2

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.L1, "dst")
        self.require_memory(Memory.GM, "src")
        self.require_same_dtype("dst", "src")
        is_known = is_factor_dtype(self.dst.dtype, chip) or self.dst.dtype == INT32
        self.require_support(is_known, chip, f"from ND to NZ on {self.dst.dtype}")
        self.require_integers("rows", "columns", "src_row_pitch", "dst_rows")
        self.require_integers("matrices", "src_matrix_pitch", "dst_matrix_pitch")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_aligned(BLOCK_BYTES, a.dst)
        if a.matrices > 1:
            self.require_aligned(BLOCK_BYTES, a.dst.shifted(a.dst_matrix_pitch * self.dst.dtype.itemsize))
        self.require_range("matrices", a.matrices, 0, 4095)
        self.require_range("rows", a.rows, 0, MAX_L1_PITCH)
        self.require_range("columns", a.columns, 0, MAX_PITCH)
        self.require_range("src_matrix_pitch", a.src_matrix_pitch, 0, MAX_PITCH)
        self.require_range("src_row_pitch", a.src_row_pitch, 1, MAX_PITCH)
        self.require_range("dst_rows", a.dst_rows, 1, MAX_L1_PITCH)
        self.require_range("dst_matrix_pitch", a.dst_matrix_pitch, 0, MAX_L1_PITCH)
        require_disjoint(self.name, self.accesses(a)[1])

    def accesses(self, a: Operands) -> Sequence[Access]:
        item_bytes, width = self.dst.dtype.itemsize, fractal_width(self.dst.dtype)
        return (
            reading(
                a.src,
                a.columns,
                (a.matrices, a.src_matrix_pitch * item_bytes),
                (a.rows, a.src_row_pitch * item_bytes),
            ),
            writing(
                a.dst,
                a.rows * width,
                (a.matrices, a.dst_matrix_pitch * item_bytes),
                (ceil_div(a.columns, width), a.dst_rows * BLOCK_BYTES),
            ),
        )

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        width = fractal_width(self.dst.dtype)
        source = machine.values(accesses[0])
        blocks = machine.values(accesses[1]).reshape(a.matrices, -1, a.rows, width).swapaxes(1, 2)
        whole, rest = divmod(a.columns, width)
        blocks[:, :, :whole] = source[..., : whole * width].reshape(a.matrices, a.rows, whole, width)
        if rest:
            blocks[:, :, whole, :rest] = source[..., whole * width :]
            blocks[:, :, whole, rest:] = 0

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return gm_cost(chip, self.accesses(a)[0], "gm_to_l1")

    def spell(self, c: Speller) -> str:
        source = (self.matrices, self.rows, self.columns, self.src_matrix_pitch, self.src_row_pitch)
        fields = [c.cast("uint16_t", size) for size in (*source, self.dst_rows, 1, self.dst_matrix_pitch)]
        return f"DataCopy({c(self.dst)}, {c(self.src)}, Nd2NzParams{{{', '.join(fields)}}})"


@dataclass(frozen=True, eq=False)
class CopyToL1(Instruction):
    """Copy `block_count` runs of `block_len` blocks of 32 B to L1. The gaps after a run count blocks too.

    A cube core does so from GM. In a mixed kernel on the 950, a vector core does so from its UB.
    """

    dst: Tensor
    src: Tensor
    block_len: Scalar
    _: KW_ONLY
    block_count: Scalar = 1
    src_gap: Scalar = 0
    dst_gap: Scalar = 0

    reads = ("src",)
    writes = ("dst",)

    @property
    def name(self) -> str:
        return "DataCopy"

    @property
    def remote_memory(self) -> Memory | None:
        return Memory.L1 if getattr(self.src, "memory", None) is Memory.UB else None

    @property
    def pipe(self) -> Pipe:
        return Pipe.MTE3 if self.remote_memory else Pipe.MTE2

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.L1, "dst")
        self.require_memory(Memory.UB if self.remote_memory else Memory.GM, "src")
        self.require_same_dtype("dst", "src")
        self.require_integers("block_len", "block_count", "src_gap", "dst_gap")
        self.require_support(chip.has_direct_paths or not self.remote_memory, chip, "from UB to L1: use GM")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_aligned(BLOCK_BYTES, a.dst, *([a.src] if self.remote_memory else []))
        self.require_range("block_count", a.block_count, 1, 4095)
        self.require_range("block_len", a.block_len, 1, 65535)
        for gap in ("src_gap", "dst_gap"):
            self.require_range(gap, getattr(a, gap), 0, 65535)

    def accesses(self, a: Operands) -> Sequence[Access]:
        run_bytes = a.block_len * BLOCK_BYTES
        source, destination = (
            ((a.block_count, run_bytes + gap * BLOCK_BYTES),) for gap in (a.src_gap, a.dst_gap)
        )
        left = None if self.remote_memory else State.DEFINED
        return Access(a.src, False, run_bytes, source, State.FILLER), Access(
            a.dst, True, run_bytes, destination, left
        )

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        machine.values(destination)[...] = machine.values(source)
        if self.remote_memory:
            machine.states(destination)[...] = machine.states(source)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        source, timing = self.accesses(a)[0], chip.timing
        if not self.remote_memory:
            return gm_cost(chip, source, "gm_to_l1")
        cycles = max(a.block_count * timing.row_cycles, source.size_bytes / timing.direct_bytes_per_cycle)
        return Cost(cycles, timing.l1_latency_cycles, "ub_to_l1", source.size_bytes)

    def spell(self, c: Speller) -> str:
        fields = (
            c.cast("uint16_t", x) for x in (self.block_count, self.block_len, self.src_gap, self.dst_gap)
        )
        return f"DataCopy({c(self.dst)}, {c(self.src)}, DataCopyParams{{{', '.join(fields)}}})"


nd2nz = emitter(Nd2Nz)
copy_to_l1 = emitter(CopyToL1)
