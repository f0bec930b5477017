"""Pipe MTE1: fractals from L1 to L0A and L0B, and a bias from L1 to the bias table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar, as_int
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
from tilewright.ascend.ir.spelling import INDENT, Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.fractals import (
    FRACTAL_BYTES,
    FRACTAL_ROWS,
    as_matrix,
    element_states,
    fractal_width,
    fractals,
    is_factor_dtype,
    nz,
    require_disjoint,
    set_matrix,
    whole_element,
    zz,
)
from tilewright.ascend.language.tracing import current, emit, emitter
from tilewright.ir.dtypes import FLOAT32, INT32

BIAS_BURST_BYTES = 64
"""A bias leaves L1 in multiples of this."""


def call_with_fields(struct: str, fields: Mapping[str, str], function: str, arguments: Sequence[str]) -> str:
    """A call whose last argument is a struct that has no constructor for just these fields."""
    lines = [
        f"{struct} callParams;",
        *(f"callParams.{field} = {value};" for field, value in fields.items()),
        f"{function}({', '.join(arguments)}, callParams);",
    ]
    return "\n".join(["{", *(INDENT + line for line in lines), "}"])


@dataclass(frozen=True, eq=False)
class LoadData(Instruction):
    """Whole fractals from L1 to L0A or L0B. What nothing has written in L1 arrives as filler."""

    dst: Tensor
    src: Tensor

    reads = ("src",)
    writes = ("dst",)

    @property
    def name(self) -> str:
        return "LoadData"

    @property
    def pipe(self) -> Pipe:
        return Pipe.MTE1

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.L1, "src")
        if getattr(self.dst, "memory", None) is not Memory.L0B:
            self.require_memory(Memory.L0A, "dst")
        self.require_same_dtype("dst", "src")
        self.require_support(is_factor_dtype(self.dst.dtype, chip), chip, f"on {self.dst.dtype}")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_aligned(FRACTAL_BYTES, a.dst)
        self.require_aligned(BLOCK_BYTES, a.src)

    def require_multiple(self, field: str, value: int, unit: int) -> None:
        if value % unit:
            raise ParameterError(f"{self.name}: {field} is {value}, not a multiple of {unit}")

    def arrange(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """The destination's matrix, from the source's."""
        raise NotImplementedError

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        set_matrix(machine.values(destination), self.arrange(as_matrix(machine.values(source))))
        states = self.arrange(as_matrix(element_states(machine, source)))
        filler = whole_element(State.FILLER, self.dst.dtype)
        set_matrix(element_states(machine, destination), np.maximum(states, filler))

    def cost(self, a: Operands, chip: Chip) -> Cost:
        timing, memory, size_bytes = chip.timing, self.dst.memory, self.accesses(a)[1].size_bytes
        rate = timing.l0a_bytes_per_cycle if memory is Memory.L0A else timing.l0b_bytes_per_cycle
        return Cost(size_bytes / rate, timing.l1_latency_cycles, f"l1_to_{memory.lower()}", size_bytes)


@dataclass(frozen=True, eq=False)
class LoadData2D(LoadData):
    """Load `repeats` fractals, `src_pitch` fractals apart, and leave `dst_gap` fractals between them.

    `transpose` flips each fractal, and is for 16-bit dtypes only.
    """

    repeats: Scalar
    _: KW_ONLY
    src_pitch: Scalar = 1
    dst_gap: Scalar = 0
    transpose: bool = False

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("repeats", "src_pitch", "dst_gap")
        is_square = fractal_width(self.dst.dtype) == FRACTAL_ROWS
        self.require_support(is_square or not self.transpose, chip, f"that flips {self.dst.dtype} fractals")

    def check(self, a: Operands, chip: Chip) -> None:
        super().check(a, chip)
        self.require_range("repeats", a.repeats, 0, 255)
        # A chip with LoadData2DParamsV2 emulates this form. Its pitch is an int16_t there
        # (dav_3510/kernel_operator_mm_impl.h), and its reference page says that the gap is ignored.
        self.require_range("src_pitch", a.src_pitch, 0, 32767 if chip.has_matrix_loads else 65535)
        self.require_range("dst_gap", a.dst_gap, 0, 0 if chip.has_matrix_loads else 65535)

    def accesses(self, a: Operands) -> Sequence[Access]:
        rows, width = a.repeats * FRACTAL_ROWS, fractal_width(self.dst.dtype)
        return (
            fractals(a.src, False, rows, width, down=a.src_pitch, across=0, state=None),
            fractals(a.dst, True, rows, width, down=a.dst_gap + 1, across=0, state=None),
        )

    def arrange(self, matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.reshape(-1, FRACTAL_ROWS, FRACTAL_ROWS).swapaxes(1, 2) if self.transpose else matrix

    def spell(self, c: Speller) -> str:
        repeats = c.cast("uint8_t", self.repeats)
        pitch, gap = (c.cast("uint16_t", field) for field in (self.src_pitch, self.dst_gap))
        fields = f"0, {repeats}, {pitch}, 0, {gap}, {str(self.transpose).lower()}, 0"
        return f"LoadData({c(self.dst)}, {c(self.src)}, LoadData2DParams{{{fields}}})"


@dataclass(frozen=True, eq=False)
class LoadData2DV2(LoadData):
    """Load `m_step` x `k_step` fractals of an NZ matrix, from fractal (`m_start`, `k_start`), as NZ.

    The pitches count fractals from one column to the next. `transpose` turns the whole matrix.
    """

    m_step: Scalar
    k_step: Scalar
    _: KW_ONLY
    src_pitch: Scalar
    dst_pitch: Scalar
    m_start: Scalar = 0
    k_start: Scalar = 0
    transpose: bool = False

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_support(chip.has_matrix_loads, chip, "with LoadData2DParamsV2")
        self.require_integers("m_step", "k_step", "src_pitch", "dst_pitch", "m_start", "k_start")

    def check(self, a: Operands, chip: Chip) -> None:
        super().check(a, chip)
        for field in ("m_step", "k_step"):
            self.require_range(field, getattr(a, field), 0, 255)
        for field in ("m_start", "k_start", "src_pitch"):
            self.require_range(field, getattr(a, field), 0, 2**31 - 1)
        if self.transpose:
            width = fractal_width(self.dst.dtype)
            self.require_multiple("k_step", a.k_step, max(1, FRACTAL_ROWS // width))
            self.require_multiple("m_step", a.m_step, max(1, width // FRACTAL_ROWS))
        (column_fractals, _), (columns, _) = self.accesses(a)[1].dims
        self.require_range("dst_pitch", a.dst_pitch, column_fractals if columns > 1 else 0, 65535)

    def accesses(self, a: Operands) -> Sequence[Access]:
        shape = (a.m_step * FRACTAL_ROWS, a.k_step * fractal_width(self.dst.dtype))
        rows, columns = reversed(shape) if self.transpose else shape
        first = a.src.shifted((a.k_start * a.src_pitch + a.m_start) * FRACTAL_BYTES)
        return (
            fractals(first, False, *shape, down=1, across=a.src_pitch, state=None),
            fractals(a.dst, True, rows, columns, down=1, across=a.dst_pitch, state=None),
        )

    def arrange(self, matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.T if self.transpose else matrix

    def spell(self, c: Speller) -> str:
        fields = [
            *(c.cast("uint32_t", start) for start in (self.m_start, self.k_start)),
            *(c.cast("uint16_t", step) for step in (self.m_step, self.k_step)),
            c.cast("int32_t", self.src_pitch),
            c.cast("uint16_t", self.dst_pitch),
            str(self.transpose).lower(),
            "0",  # sid
        ]
        return f"LoadData({c(self.dst)}, {c(self.src)}, LoadData2DParamsV2{{{', '.join(fields)}}})"


@dataclass(frozen=True, eq=False)
class LoadData3D(LoadData):
    """Load `rows` x `columns` of an NZ matrix of `src_rows` rows, from `first_row`: to ZZ in L0A, or to ZN.

    This is the convolution load with a 1 x 1 filter, which is how a chip without LoadData2DParamsV2 moves a
    whole tile at once. All sizes count elements, and cover whole fractals. A load to L0B always transposes.
    """

    rows: Scalar
    columns: Scalar
    _: KW_ONLY
    src_rows: Scalar
    first_row: Scalar = 0
    transpose: bool = False

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("rows", "columns", "src_rows", "first_row")
        self.require_support(chip.l0a_layout == "ZZ", chip, "in its 3D form here: use load_data_2d_v2")
        self.require_support(
            self.transpose or self.dst.memory is Memory.L0A, chip, "in 3D to L0B that does not transpose"
        )
        is_narrow = self.transpose and self.dst.dtype.itemsize == 1
        self.require_support(not is_narrow, chip, "in 3D that turns int8: use load_data_with_transpose")

    def check(self, a: Operands, chip: Chip) -> None:
        super().check(a, chip)
        self.require_range("src_rows", a.src_rows, 0, 32767)
        self.require_range("first_row", a.first_row, 0, a.src_rows)
        self.require_range("rows", a.rows, 0, a.src_rows - a.first_row)
        self.require_range("columns", a.columns, 0, 65535)
        for field in ("src_rows", "first_row", "rows"):  # CheckLoadData3dv2MatrixParams
            self.require_multiple(field, getattr(a, field), FRACTAL_ROWS)
        unit = FRACTAL_ROWS if self.transpose else fractal_width(self.dst.dtype)
        self.require_multiple("columns", a.columns, unit)

    def accesses(self, a: Operands) -> Sequence[Access]:
        first, across = a.src.shifted(a.first_row * BLOCK_BYTES), a.src_rows // FRACTAL_ROWS
        rows, columns = (a.columns, a.rows) if self.transpose else (a.rows, a.columns)
        layout = zz if self.dst.memory is Memory.L0A else nz
        return (
            fractals(first, False, a.rows, a.columns, down=1, across=across, state=None),
            layout(a.dst, True, rows, columns, None),
        )

    def arrange(self, matrix: NDArray[Any]) -> NDArray[Any]:
        return matrix.T if self.transpose else matrix

    def spell(self, c: Speller) -> str:
        sizes = {
            "l1H": 1,
            "l1W": self.src_rows,
            "channelSize": self.columns,
            "kExtension": self.columns,
            "mExtension": self.rows,
            "mStartPt": self.first_row,
        }
        fields = {field: c.cast("uint16_t", size) for field, size in sizes.items()}
        fields["enTranspose"] = str(self.transpose).lower()
        struct = f"LoadData3DParamsV2<{c.type(self.dst.dtype)}>"
        return call_with_fields(struct, fields, "LoadData", [c(self.dst), c(self.src)])


@dataclass(frozen=True, eq=False)
class LoadDataWithTranspose(LoadData):
    """Turn `repeats` squares of 32 x 32 int8, `src_pitch` squares apart. A square is two fractals.

    The gaps count fractals: from a square's first to the next square's, and to its own second.
    """

    repeats: Scalar
    _: KW_ONLY
    src_pitch: Scalar = 1
    dst_gap: Scalar = 1
    dst_fractal_gap: Scalar = 0

    @property
    def name(self) -> str:
        return "LoadDataWithTranspose"

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("repeats", "src_pitch", "dst_gap", "dst_fractal_gap")
        self.require_support(not chip.has_matrix_loads, chip, "in this form: use load_data_2d_v2")
        self.require_support(self.dst.dtype.itemsize == 1, chip, f"on {self.dst.dtype}: use load_data_3d")

    def check(self, a: Operands, chip: Chip) -> None:
        super().check(a, chip)
        self.require_range("repeats", a.repeats, 0, 255)
        for field in ("src_pitch", "dst_gap", "dst_fractal_gap"):
            self.require_range(field, getattr(a, field), 0, 65535)
        require_disjoint(self.name, self.accesses(a)[1])

    def accesses(self, a: Operands) -> Sequence[Access]:
        """A square is taken as two fractals side by side."""
        shape = a.repeats * FRACTAL_ROWS, 2 * BLOCK_BYTES
        return (
            fractals(a.src, False, *shape, down=2 * a.src_pitch, across=1, state=None),
            fractals(a.dst, True, *shape, down=a.dst_gap + 1, across=a.dst_fractal_gap + 1, state=None),
        )

    def arrange(self, matrix: NDArray[Any]) -> NDArray[Any]:
        squares = matrix.reshape(-1, FRACTAL_ROWS, 2, BLOCK_BYTES).swapaxes(1, 2)
        turned = squares.reshape(-1, BLOCK_BYTES, BLOCK_BYTES).swapaxes(1, 2)
        return turned.reshape(squares.shape).swapaxes(1, 2).reshape(matrix.shape)

    def spell(self, c: Speller) -> str:
        gaps = (c.cast("uint16_t", field) for field in (self.src_pitch, self.dst_gap, self.dst_fractal_gap))
        fields = ", ".join(["0", c.cast("uint8_t", self.repeats), *gaps])
        return f"{self.name}({c(self.dst)}, {c(self.src)}, LoadData2dTransposeParams{{{fields}}})"


@dataclass(frozen=True, eq=False)
class LoadBias(Instruction):
    """`unit_bytes` is what the chip's `blockLen` counts, on the side of L1."""

    dst: Tensor
    src: Tensor
    count: Scalar
    unit_bytes: int

    reads = ("src",)
    writes = ("dst",)

    @property
    def name(self) -> str:
        return "DataCopy"

    @property
    def pipe(self) -> Pipe:
        return Pipe.MTE1

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.BT, "dst")
        self.require_memory(Memory.L1, "src")
        self.require_integers("count")
        is_known = self.dst.dtype == FLOAT32 and self.src.dtype.name in chip.bias_dtypes
        is_known |= self.dst.dtype == self.src.dtype == INT32
        self.require_support(is_known, chip, f"from {self.src.dtype} to a bias table of {self.dst.dtype}")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_aligned(BIAS_BURST_BYTES, a.dst)
        self.require_aligned(BLOCK_BYTES, a.src)
        self.require_range("count", a.count, 0, chip.bt_bytes // FLOAT32.itemsize)
        if a.count * self.src.dtype.itemsize % BIAS_BURST_BYTES:
            raise ParameterError(
                f"DataCopy: a bias of {a.count} {self.src.dtype} is not a multiple of {BIAS_BURST_BYTES} B"
            )

    def accesses(self, a: Operands) -> Sequence[Access]:
        return reading(a.src, a.count, needs=None), writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        machine.values(destination)[...] = machine.values(source)
        states = machine.states(source).min(axis=-1, keepdims=True)
        machine.states(destination)[...] = np.maximum(states, State.FILLER)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        timing, size_bytes = chip.timing, a.count * self.src.dtype.itemsize
        return Cost(size_bytes / timing.bt_bytes_per_cycle, timing.l1_latency_cycles, "l1_to_bt", size_bytes)

    def spell(self, c: Speller) -> str:
        length = c.cast("uint16_t", as_int(self.count) // (self.unit_bytes // self.src.dtype.itemsize))
        return f"DataCopy({c(self.dst)}, {c(self.src)}, DataCopyParams{{1, {length}, 0, 0}})"


load_data_2d = emitter(LoadData2D)
load_data_2d_v2 = emitter(LoadData2DV2)
load_data_3d = emitter(LoadData3D)
load_data_with_transpose = emitter(LoadDataWithTranspose)


def load_bias(dst: Tensor, src: Tensor, count: Scalar) -> None:
    """Copy `count` elements, a multiple of 64 B, from L1 to the bias table, where floats become float32."""
    emit(LoadBias(dst, src, count, current().chip.bias_unit_bytes))
