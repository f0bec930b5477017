"""The cube core's copies from and to GM, which convert between row-major matrices and fractals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

from tilewright.ascend.chips import BLOCK_BYTES, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar, as_int
from tilewright.ascend.ir.instruction import (
    Access,
    Cost,
    Instruction,
    Machine,
    Operands,
    reading,
    writing,
)
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.cube_loads import call_with_fields
from tilewright.ascend.language.isa.dma import gm_cost
from tilewright.ascend.language.isa.fractals import CUBE_DTYPES, FRACTAL_ROWS, fractal_width
from tilewright.ascend.language.isa.units import UsesUnitFlags
from tilewright.ascend.language.tracing import current, emitter
from tilewright.ir.dtypes import FLOAT32, UINT8
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_overlap_itself

MAX_PITCH = 65535
"""The most elements between two rows or matrices that ND-to-NZ reads, or two matrices that Fixpipe writes."""
MAX_L1_PITCH = 16384
MAX_OUT_PITCH = 2**32 - 1
ACCUMULATOR_ROW_BYTES = FRACTAL_ROWS * FLOAT32.itemsize
ACCUMULATOR_FRACTAL_BYTES = FRACTAL_ROWS * ACCUMULATOR_ROW_BYTES


def _require_disjoint(name: str, access: Access) -> None:
    counts, pitches = zip(*access.dims, (access.run_bytes, 1), strict=True)
    if may_overlap_itself(Layout(counts, pitches, UINT8)):
        raise ParameterError(
            f"{name}: the destination overlaps itself: runs of {access.run_bytes} B, repeated along the "
            f"(count, pitch in bytes) pairs {list(access.dims)}"
        )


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
        self.require_support(self.dst.dtype.name in CUBE_DTYPES, chip, f"from ND to NZ on {self.dst.dtype}")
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
        _require_disjoint(self.name, self.accesses(a)[1])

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


_ROUNDINGS = {"float32": "NoQuant", "float16": "F322F16", "bfloat16": "F322BF16"}


@dataclass(frozen=True, eq=False)
class Fixpipe(UsesUnitFlags):
    """Store `matrices` results of `rows` x `columns` from L0C to GM, row-major and rounded to `dst`'s dtype.

    `src_rows` is the Mmad's m rounded up to 16, and `src_matrix_pitch` counts fractals of 1024 B.
    Destination pitches count elements. `unit_flag` is as for `mmad`.
    """

    dst: Tensor
    src: Tensor
    rows: Scalar
    columns: Scalar
    _: KW_ONLY
    src_rows: Scalar
    dst_row_pitch: Scalar
    matrices: Scalar = 1
    src_matrix_pitch: Scalar = 0
    dst_matrix_pitch: Scalar = 0
    unit_flag: Scalar = 0
    is_arch3510: bool = field(init=False, default_factory=lambda: current().chip.architecture == 3510)

    reads = ("src",)
    writes = ("dst",)

    @property
    def pipe(self) -> Pipe:
        return Pipe.FIX

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.GM, "dst")
        self.require_memory(Memory.L0C, "src")
        is_known = self.src.dtype == FLOAT32 and self.dst.dtype.name in _ROUNDINGS
        self.require_support(is_known, chip, f"from {self.src.dtype} to {self.dst.dtype}")
        self.require_integers("rows", "columns", "src_rows", "dst_row_pitch", "unit_flag")
        self.require_integers("matrices", "src_matrix_pitch", "dst_matrix_pitch")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_aligned(ACCUMULATOR_ROW_BYTES, a.src)
        self.check_unit_flag(a)
        least = int(self.is_arch3510)  # CheckFixpipeParams in dav_3510/kernel_operator_fixpipe_impl.h
        self.require_range("rows", a.rows, least, 8192)
        self.require_range("columns", a.columns, least, 4095)
        self.require_range("src_rows", a.src_rows, 0, 65535)
        self.require_range("dst_row_pitch", a.dst_row_pitch, 1, MAX_OUT_PITCH)
        self.require_range("matrices", a.matrices, least, 65535)
        self.require_range("src_matrix_pitch", a.src_matrix_pitch, int(a.matrices > 1), 512)
        self.require_range("dst_matrix_pitch", a.dst_matrix_pitch, 0, MAX_PITCH)
        _require_disjoint(self.name, self.accesses(a)[-1])

    def accesses(self, a: Operands) -> Sequence[Access]:
        """The whole columns of fractals, the part of the last one, and the destination."""
        item_bytes = self.dst.dtype.itemsize
        whole, rest = divmod(a.columns, FRACTAL_ROWS)
        matrices = (a.matrices, a.src_matrix_pitch * ACCUMULATOR_FRACTAL_BYTES)
        column_bytes = a.src_rows * ACCUMULATOR_ROW_BYTES
        return (
            reading(a.src, a.rows * FRACTAL_ROWS, matrices, (whole, column_bytes)),
            reading(a.src.shifted(whole * column_bytes), rest, matrices, (a.rows, ACCUMULATOR_ROW_BYTES)),
            writing(
                a.dst,
                a.columns,
                (a.matrices, a.dst_matrix_pitch * item_bytes),
                (a.rows, a.dst_row_pitch * item_bytes),
            ),
        )

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        whole, rest, destination = accesses
        result, split = machine.values(destination), a.columns - a.columns % FRACTAL_ROWS
        if whole.size_bytes:
            blocks = machine.values(whole).reshape(a.matrices, -1, a.rows, FRACTAL_ROWS)
            result[..., :split] = blocks.swapaxes(1, 2).reshape(a.matrices, a.rows, split)
        if rest.size_bytes:
            result[..., split:] = machine.values(rest)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        cost = gm_cost(chip, self.accesses(a)[-1], "l0c_to_gm")
        return cost._replace(unit_flags=self.flagged_address(a, a.src))

    def spell(self, c: Speller) -> str:
        function = f"Fixpipe<{c.type(self.dst.dtype)}, float, CFG_ROW_MAJOR>"
        return (self._spell_arch3510 if self.is_arch3510 else self._spell_v220)(c, function)

    def _spell_arch3510(self, c: Speller, function: str) -> str:
        """Here srcNdStride counts rows of 64 B (SetLoop3Para in dav_3510/kernel_operator_fixpipe_impl.h).

        It does so in FixpipeParamsV220 too, as the sample batch_matmul.asc shows, but that struct's debug
        check keeps A2's limit of 512, which would be 32 fractals.
        """
        fields = {
            "nSize": c.cast("uint16_t", self.columns),
            "mSize": c.cast("uint16_t", self.rows),
            "srcStride": c.cast("uint16_t", self.src_rows),
            "dstStride": c.cast("uint32_t", self.dst_row_pitch),
            "quantPre": f"QuantMode_t::{_ROUNDINGS[self.dst.dtype.name]}",
            "params.ndNum": c.cast("uint16_t", self.matrices),
            "params.srcNdStride": c.cast("uint16_t", as_int(self.src_matrix_pitch) * FRACTAL_ROWS),
            "params.dstNdStride": c.cast("uint32_t", self.dst_matrix_pitch),
        }
        fields |= {"unitFlag": c.cast("uint8_t", self.unit_flag)} if self.uses_unit_flags else {}
        struct = "FixpipeParamsArch3510<CO2Layout::ROW_MAJOR>"
        return call_with_fields(struct, fields, function, [c(self.dst), c(self.src)])

    def _spell_v220(self, c: Speller, function: str) -> str:
        fields = [
            *(c.cast("uint16_t", size) for size in (self.columns, self.rows, self.src_rows)),
            c.cast("uint32_t", self.dst_row_pitch),
            "false",  # reluEn
            f"QuantMode_t::{_ROUNDINGS[self.dst.dtype.name]}",
            "0",  # deqScalar
            *(c.cast("uint16_t", n) for n in (self.matrices, self.src_matrix_pitch, self.dst_matrix_pitch)),
            c.cast("uint8_t", self.unit_flag),
        ]
        return f"{function}({c(self.dst)}, {c(self.src)}, FixpipeParamsV220{{{', '.join(fields)}}})"


nd2nz = emitter(Nd2Nz)
fixpipe = emitter(Fixpipe)
