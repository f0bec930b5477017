"""Pipe FIX: finished sums from L0C to GM, or to a vector core's UB."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, SUB_BLOCKS, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar, as_int, to_float
from tilewright.ascend.ir.instruction import Access, Cost, Machine, Operands, State, reading, writing
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.atomics import Atomic, MayBeAtomic
from tilewright.ascend.language.isa.cube_dma import MAX_PITCH
from tilewright.ascend.language.isa.cube_loads import call_with_fields
from tilewright.ascend.language.isa.dma import gm_cost
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS, require_disjoint
from tilewright.ascend.language.isa.units import UsesUnitFlags
from tilewright.ascend.language.tracing import current, emitter
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tilewright.ir.integers import round_up

MAX_OUT_PITCH = 2**32 - 1
ACCUMULATOR_ROW_BYTES = FRACTAL_ROWS * FLOAT32.itemsize
ACCUMULATOR_FRACTAL_BYTES = FRACTAL_ROWS * ACCUMULATOR_ROW_BYTES
# By the dtypes of the sums and of the result, and whether there is a scale. A V before it means a table.
_MODES = {
    ("float32", "float32", False): "NoQuant",
    ("float32", "float16", False): "F322F16",
    ("float32", "bfloat16", False): "F322BF16",
    ("int32", "int32", False): "NoQuant",
    ("int32", "float16", True): "DEQF16",
    ("int32", "bfloat16", True): "QS322BF16_PRE",
}
_SCALE_BITS = np.uint32(0xFFFFE000)
"""A scale keeps 10 bits of its fraction (随路量化.md)."""
SCALES_PER_BURST = 16
"""A table of scales leaves L1 in multiples of 128 B (CopyDeqTensorToFbuf)."""


def dequantises_to(dtype: DType, chip: Chip) -> bool:
    return dtype == FLOAT16 or (dtype == BFLOAT16 and chip.architecture == 3510)


def nearest_scales(values: NDArray[Any]) -> NDArray[np.float32]:
    """Those that Fixpipe holds exactly. Left to itself, it would cut the other bits off."""
    bits, half_step = values.astype(np.float32).view(np.uint32), (~_SCALE_BITS + 1) // 2
    return np.where(np.isfinite(values), ((bits + half_step) & _SCALE_BITS).view(np.float32), np.nan)


@dataclass(frozen=True, eq=False)
class Fixpipe(UsesUnitFlags, MayBeAtomic):
    """Store `matrices` results of `rows` x `columns` from L0C, row-major and rounded to `dst`'s dtype.

    `src_rows` is the Mmad's m rounded up to 16, and `src_matrix_pitch` counts fractals of 1024 B.
    Destination pitches count elements. `unit_flag` is as for `mmad`, and `atomic` as for `data_copy_pad`.

    `scale` dequantises int32 sums to float16, or on the 950 to bfloat16. It is a float, or a uint64 tensor in
    L1 with a float32's bits for each column. Only 10 bits of a scale's fraction count.

    In a mixed kernel on the 950, `dst` may be in the UB of the vector core `sub_block`. Without one, each
    vector core gets half of the rows, which cannot then be converted.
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
    scale: Tensor | Scalar | None = None
    sub_block: Scalar | None = None
    atomic: Atomic = ""
    is_arch3510: bool = field(init=False, default_factory=lambda: current().chip.architecture == 3510)

    reads = ("src", "scale")
    writes = ("dst",)

    @property
    def pipe(self) -> Pipe:
        return Pipe.FIX

    @property
    def remote_memory(self) -> Memory | None:
        return Memory.UB if getattr(self.dst, "memory", None) is Memory.UB else None

    @property
    def _is_dual(self) -> bool:
        return self.remote_memory is not None and self.sub_block is None

    @property
    def _mode(self) -> str:
        mode = _MODES.get((self.src.dtype.name, self.dst.dtype.name, self.scale is not None), "")
        return f"V{mode}" if mode and isinstance(self.scale, Tensor) else mode

    def validate(self, chip: Chip) -> None:
        self.require_memory(self.remote_memory or Memory.GM, "dst")
        self.require_memory(Memory.L0C, "src")
        self.require_support(chip.has_direct_paths or not self.remote_memory, chip, "to UB: use GM")
        is_known = bool(self._mode) and (self.scale is None or dequantises_to(self.dst.dtype, chip))
        scaling = (
            " with a scale" if self.scale is not None else " without a scale" * (self.src.dtype != FLOAT32)
        )
        self.require_support(is_known, chip, f"from {self.src.dtype} to {self.dst.dtype}{scaling}")
        self.require_support(
            not self._is_dual or self._mode == "NoQuant", chip, "that converts for two cores"
        )
        self.require_integers("rows", "columns", "src_rows", "dst_row_pitch", "unit_flag")
        self.require_integers("matrices", "src_matrix_pitch", "dst_matrix_pitch")
        self.validate_atomic(chip)
        if self.sub_block is not None:
            self.require_memory(Memory.UB, "dst")
            self.require_integers("sub_block")
        if isinstance(self.scale, Tensor):
            self.require_memory(Memory.L1, "scale")
            if self.scale.dtype != np.uint64:
                raise ParameterError(f"Fixpipe: a table of scales is uint64, not {self.scale.dtype}")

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
        if isinstance(self.scale, Tensor):
            self.require_aligned(BLOCK_BYTES, a.scale)
        if self.remote_memory:
            self.require_range("sub_block", a.sub_block or 0, 0, SUB_BLOCKS - 1)
            steps = (a.dst.shifted(n * self.dst.dtype.itemsize) for n in (0, a.columns, a.dst_row_pitch))
            self.require_aligned(BLOCK_BYTES, *steps)
            if self._is_dual and a.rows % SUB_BLOCKS:
                raise ParameterError(f"Fixpipe: two vector cores cannot share {a.rows} rows: pad them")
        require_disjoint(self.name, self._destinations(a)[0])

    def accesses(self, a: Operands) -> Sequence[Access]:
        """The whole columns of fractals, the part of the last one, any scales, and the destinations."""
        whole, rest = divmod(a.columns, FRACTAL_ROWS)
        matrices = (a.matrices, a.src_matrix_pitch * ACCUMULATOR_FRACTAL_BYTES)
        column_bytes = a.src_rows * ACCUMULATOR_ROW_BYTES
        last = a.src.shifted(whole * column_bytes)
        needs = State.FILLER if self.remote_memory else State.DEFINED
        has_table = isinstance(self.scale, Tensor)
        return (
            reading(a.src, a.rows * FRACTAL_ROWS, matrices, (whole, column_bytes), needs=needs),
            reading(last, rest, matrices, (a.rows, ACCUMULATOR_ROW_BYTES), needs=needs),
            *([reading(a.scale, round_up(a.columns, SCALES_PER_BURST), needs=None)] if has_table else []),
            *self._destinations(a),
        )

    def _destinations(self, a: Operands) -> list[Access]:
        item_bytes = self.dst.dtype.itemsize
        cores = range(SUB_BLOCKS) if self._is_dual else [a.sub_block or 0]
        matrices = (a.matrices, a.dst_matrix_pitch * item_bytes)
        rows = (a.rows // len(cores), a.dst_row_pitch * item_bytes)
        access = writing(a.dst, a.columns, matrices, rows, leaves=None)
        return [access._replace(sub_block=core, atomic=self.atomic) for core in cores]

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        whole, rest, *destinations = accesses

        def by_rows(view: Any) -> NDArray[Any]:
            parts = [view(whole).reshape(a.matrices, -1, a.rows, FRACTAL_ROWS)] if whole.size_bytes else []
            parts = [part.swapaxes(1, 2).reshape(a.matrices, a.rows, -1) for part in parts]
            return np.concatenate(parts + ([view(rest)] if rest.size_bytes else []), axis=-1)

        values = by_rows(machine.values)
        if self.scale is not None:
            if isinstance(self.scale, Tensor):
                bits = machine.values(destinations.pop(0))[: a.columns].astype(np.uint32)
            else:
                bits = np.array([a.scale], np.float32).view(np.uint32)
            values = values.astype(np.float32) * (bits & _SCALE_BITS).view(np.float32)
        for destination, share in zip(destinations, np.split(values, len(destinations), 1), strict=True):
            self.deliver(machine.values(destination), share)
        if self.remote_memory:
            states = np.split(by_rows(lambda access: machine.states(access)[..., 0]), len(destinations), 1)
            for destination, share in zip(destinations, states, strict=True):
                machine.states(destination)[...] = share[..., np.newaxis]

    def cost(self, a: Operands, chip: Chip) -> Cost:
        if self.remote_memory:
            timing, size_bytes = chip.timing, sum(access.size_bytes for access in self._destinations(a))
            cost = Cost(
                size_bytes / timing.direct_bytes_per_cycle, timing.l1_latency_cycles, "l0c_to_ub", size_bytes
            )
        else:
            cost = gm_cost(chip, self._destinations(a)[0], "l0c_to_gm")
        return cost._replace(unit_flags=self.flagged_address(a, a.src))

    def definitions(self, c: Speller) -> Iterator[str]:
        if self.remote_memory:
            yield "constexpr FixpipeConfig CFG_ROW_MAJOR_TO_UB = {CO2Layout::ROW_MAJOR, true};"
        if self.scale is not None and not isinstance(self.scale, Tensor):
            yield "__aicore__ inline uint32_t BitsOf(float x) { return *reinterpret_cast<uint32_t*>(&x); }"

    def spell(self, c: Speller) -> str:
        config = "CFG_ROW_MAJOR_TO_UB" if self.remote_memory else "CFG_ROW_MAJOR"
        function = f"Fixpipe<{c.type(self.dst.dtype)}, {c.type(self.src.dtype)}, {config}>"
        tensors = [c(tensor) for tensor in self.tensors(("dst", "src", "scale"))]
        scale = None if self.scale is None or isinstance(self.scale, Tensor) else self.scale
        bits = "" if scale is None else f"BitsOf({c(to_float(scale))})"
        spell = self._spell_arch3510 if self.is_arch3510 else self._spell_v220
        return self.spell_atomic(c, spell(c, function, tensors, bits))

    def _spell_arch3510(self, c: Speller, function: str, tensors: list[str], scale: str) -> str:
        """Here srcNdStride counts rows of 64 B (SetLoop3Para in dav_3510/kernel_operator_fixpipe_impl.h).

        It does so in FixpipeParamsV220 too, as the sample batch_matmul.asc shows, but that struct's debug
        check keeps A2's limit of 512, which would be 32 fractals.
        """
        fields = {
            "nSize": c.cast("uint16_t", self.columns),
            "mSize": c.cast("uint16_t", self.rows),
            "srcStride": c.cast("uint16_t", self.src_rows),
            "dstStride": c.cast("uint32_t", self.dst_row_pitch),
            "quantPre": f"QuantMode_t::{self._mode}",
            "params.ndNum": c.cast("uint16_t", self.matrices),
            "params.srcNdStride": c.cast("uint16_t", as_int(self.src_matrix_pitch) * FRACTAL_ROWS),
            "params.dstNdStride": c.cast("uint32_t", self.dst_matrix_pitch),
        }
        fields |= {"unitFlag": c.cast("uint8_t", self.unit_flag)} if self.uses_unit_flags else {}
        fields |= {"deqScalar": scale} if scale else {}
        fields |= {"dualDstCtl": "1"} if self._is_dual else {}
        fields |= {} if self.sub_block is None else {"subBlockId": c.cast("bool", self.sub_block)}
        struct = "FixpipeParamsArch3510<CO2Layout::ROW_MAJOR>"
        return call_with_fields(struct, fields, function, tensors)

    def _spell_v220(self, c: Speller, function: str, tensors: list[str], scale: str) -> str:
        fields = [
            *(c.cast("uint16_t", size) for size in (self.columns, self.rows, self.src_rows)),
            c.cast("uint32_t", self.dst_row_pitch),
            "false",  # reluEn
            f"QuantMode_t::{self._mode}",
            scale or "0",
            *(c.cast("uint16_t", n) for n in (self.matrices, self.src_matrix_pitch, self.dst_matrix_pitch)),
            c.cast("uint8_t", self.unit_flag),
        ]
        return f"{function}({', '.join(tensors)}, FixpipeParamsV220{{{', '.join(fields)}}})"


fixpipe = emitter(Fixpipe)
