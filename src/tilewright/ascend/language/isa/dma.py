"""Copies between GM and UB."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from tilewright.ascend.chips import BLOCK_BYTES, Chip, Memory, Pipe
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar, constant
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
from tilewright.ascend.ir.tensors import Global, Tensor
from tilewright.ascend.language.isa.atomics import Atomic, MayBeAtomic
from tilewright.ascend.language.isa.scalar import as_element, require_element
from tilewright.ascend.language.tracing import emitter
from tilewright.ir.integers import ceil_div, round_up

MAX_ROWS = 4095
MAX_ROW_BYTES = 2**21 - 1
REQUEST_BYTES = 512
"""The most of a row that one request to L2 covers."""
_SHORT_ROWS = ("loads of rows under 128 B", "stores of rows under 512 B")


def max_gm_gap_bytes(chip: Chip) -> int:
    """The 950's field has 40 bits, but its debug check stops at 2^39 (kernel_operator_data_copy_impl.h)."""
    return 2**39 if chip.has_flexible_dma else 2**32 - 1


def gm_cost(chip: Chip, access: Access, path: str) -> Cost:
    """The cost of any DMA instruction, from its access to GM.

    The port handles each row apart, but rows that lie end to end in GM share their sectors.
    """
    timing = chip.timing
    if not access.size_bytes:
        return Cost(timing.copy_cycles, 0, path)
    rows = math.prod(count for count, _ in access.dims)
    run_bytes, dims = access.run_bytes, [dim for dim in access.dims if dim[0] != 1]
    while dims and dims[-1][1] == run_bytes:
        run_bytes *= dims.pop()[0]
    runs, sector = access.size_bytes // run_bytes, timing.sector_bytes
    sector_bytes = runs * round_up(run_bytes, sector)
    # Runs start at every multiple of `step` within a sector, shifted by the first address.
    step = math.gcd(sector, *(pitch for _, pitch in dims))
    misaligned_share = 1.0 if access.ref.address % step else 1 - step / sector
    bus_bytes = sector_bytes + misaligned_share * min(sector_bytes, runs * timing.misaligned_row_bytes)
    hbm_bytes = bus_bytes + runs * timing.hbm_row_bytes
    if isinstance(access.ref.storage, Global) and access.ref.storage.bypass_l2:
        hbm_bytes = max(hbm_bytes, runs * timing.uncached_row_bytes)
    if access.is_write:
        rate, latency = timing.store_bytes_per_cycle, timing.store_latency_cycles
    else:
        rate, latency = timing.load_bytes_per_cycle, timing.hit_latency_cycles
    is_short = access.run_bytes < (REQUEST_BYTES if access.is_write else sector)
    return Cost(
        max(timing.copy_cycles, rows * timing.row_cycles, sector_bytes / rate),
        latency,
        path,
        access.size_bytes,
        requests=rows * ceil_div(access.run_bytes, REQUEST_BYTES),
        sector_bytes=sector_bytes,
        bus_bytes=bus_bytes,
        hbm_bytes=hbm_bytes,
        unmeasured=_SHORT_ROWS[access.is_write] if is_short else "",
    )


@dataclass(frozen=True, eq=False)
class Transfer(Instruction):
    """A load on MTE2 or a store on MTE3, according to where `dst` is."""

    dst: Tensor
    src: Tensor

    reads = ("src",)
    writes = ("dst",)

    @property
    def is_load(self) -> bool:
        return self.dst.memory is not Memory.GM

    @property
    def pipe(self) -> Pipe:
        return Pipe.MTE2 if self.is_load else Pipe.MTE3

    def validate(self, chip: Chip) -> None:
        is_store = isinstance(self.dst, Tensor) and not self.is_load
        self.require_memory(Memory.GM if is_store else Memory.UB, "dst")
        self.require_memory(Memory.UB if is_store else Memory.GM, "src")
        self.require_same_dtype("dst", "src")

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = accesses
        machine.values(destination)[...] = machine.values(source)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        source, destination = self.accesses(a)
        return gm_cost(chip, source, "gm_to_ub") if self.is_load else gm_cost(chip, destination, "ub_to_gm")


@dataclass(frozen=True, eq=False)
class DataCopy(Transfer):
    """Copy `count` elements, a whole number of 32 B blocks, between GM and UB."""

    count: Scalar

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("count")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_aligned(BLOCK_BYTES, a.dst if self.is_load else a.src)
        self.require_range("count", a.count, 0, 2**32 - 1)
        if a.count * self.dst.dtype.itemsize % BLOCK_BYTES:
            raise ParameterError(
                f"DataCopy: {a.count} elements are not a whole number of 32 B blocks, "
                "and the device would drop the rest in silence; use data_copy_pad"
            )

    def accesses(self, a: Operands) -> Sequence[Access]:
        return reading(a.src, a.count), writing(a.dst, a.count)

    def spell(self, c: Speller) -> str:
        return f"DataCopy({c(self.dst)}, {c(self.src)}, {c.cast('uint32_t', self.count)})"


@dataclass(frozen=True, eq=False)
class DataCopyPad(Transfer, MayBeAtomic):
    """Copy `block_count` rows of `block_len` bytes between GM and UB.

    A stride is the gap after a row: in bytes on the GM side, in 32 B blocks on the UB side, where each row is
    padded to whole blocks. A load may put `left_padding` and `right_padding` elements of `padding_value`
    around each row; the filler up to the block's end has that value too, but only if a padding is not 0.
    `compact` packs the rows in UB and pads only the end. With `atomic`, "add", "max" or "min", a store
    combines each element with what GM holds, and needs no order with others that do the same.
    """

    block_len: Scalar
    _: KW_ONLY
    block_count: Scalar = 1
    src_stride: Scalar = 0
    dst_stride: Scalar = 0
    left_padding: Scalar = 0
    right_padding: Scalar = 0
    padding_value: Scalar | None = None
    compact: bool = False
    atomic: Atomic = ""

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_integers("block_len", "block_count", "src_stride", "dst_stride")
        self.require_integers("left_padding", "right_padding")
        if self.padding_value is not None:
            require_element(self, self.dst.dtype, "padding_value")
        self.require_support(chip.has_flexible_dma or not self.compact, chip, "in compact mode")
        self.validate_atomic(chip)

    def check(self, a: Operands, chip: Chip) -> None:
        item_bytes = self.dst.dtype.itemsize
        self.require_aligned(BLOCK_BYTES, a.dst if self.is_load else a.src)
        self.require_range("block_count", a.block_count, 0, MAX_ROWS)
        self.require_range("block_len", a.block_len, 0, MAX_ROW_BYTES)
        if a.block_len % item_bytes:
            raise ParameterError(f"DataCopyPad: block_len is {a.block_len} B, not a multiple of {item_bytes}")
        gm_field, ub_field = ("src_stride", "dst_stride") if self.is_load else ("dst_stride", "src_stride")
        least_gap = -a.block_len if self.is_load and chip.has_flexible_dma else 0
        self.require_range(gm_field, getattr(a, gm_field), least_gap, max_gm_gap_bytes(chip))
        most_blocks = 0 if self.compact else 65535 if chip.has_flexible_dma else 2**32 - 1
        self.require_range(ub_field, getattr(a, ub_field), 0, most_blocks)
        most_padding = BLOCK_BYTES // item_bytes if self.is_load and not self.compact else 0
        self.require_range("left_padding", a.left_padding, 0, most_padding)
        self.require_range("right_padding", a.right_padding, 0, most_padding)
        if item_bytes == 8 and a.padding_value:
            raise ParameterError("DataCopyPad: the padding_value of 8-byte elements must be 0")

    def accesses(self, a: Operands) -> Sequence[Access]:
        rows, row_bytes = a.block_count, a.block_len
        if not self.is_load:
            ub_pitch = row_bytes if self.compact else _whole_blocks(row_bytes) + a.src_stride * BLOCK_BYTES
            return (
                Access(a.src, False, row_bytes, ((rows, ub_pitch),)),
                Access(a.dst, True, row_bytes, ((rows, row_bytes + a.dst_stride),), atomic=self.atomic),
            )
        source = Access(a.src, False, row_bytes, ((rows, row_bytes + a.src_stride),))
        if self.compact or not row_bytes:
            return source, Access(a.dst, True, _whole_blocks(rows * row_bytes), ((1, 0),), None)
        padded = _whole_blocks(row_bytes + (a.left_padding + a.right_padding) * self.dst.dtype.itemsize)
        return source, Access(a.dst, True, padded, ((rows, padded + a.dst_stride * BLOCK_BYTES),), None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        if not self.is_load:
            self.deliver(machine.values(accesses[1]), machine.values(accesses[0]))
            return
        data = machine.values(accesses[0])
        data = data.reshape(1, -1) if self.compact else data
        values, states = machine.values(accesses[1]), machine.states(accesses[1])
        start, stop = a.left_padding, a.left_padding + data.shape[1]
        if a.padding_value is not None and (a.left_padding or a.right_padding):
            values[:, :start] = values[:, stop:] = as_element(a.padding_value, values.dtype)
            states[...] = State.DEFINED
        else:
            values[:, :start] = values[:, stop:] = data[:, :1]
            states[:, :start] = states[:, stop:] = State.FILLER
            states[:, start:stop] = State.DEFINED
        values[:, start:stop] = data

    def definitions(self, c: Speller) -> Iterator[str]:
        if None in (constant(self.src_stride), constant(self.dst_stride)):
            yield "using DmaStride = decltype(DataCopyExtParams::srcStride);  // it differs between chips"

    def spell(self, c: Speller) -> str:
        dtype = self.dst.dtype
        strides = [c.cast("DmaStride", stride) for stride in (self.src_stride, self.dst_stride)]
        fields = [c.cast("uint16_t", self.block_count), c.cast("uint32_t", self.block_len), *strides, "0"]
        arguments = [c(self.dst), c(self.src), f"DataCopyExtParams{{{', '.join(fields)}}}"]
        if self.is_load:
            padding = [
                "false" if self.padding_value is None else "true",
                c.cast("uint8_t", self.left_padding),
                c.cast("uint8_t", self.right_padding),
                "0" if self.padding_value is None else c.element(dtype, self.padding_value),
            ]
            arguments.append(f"DataCopyPadExtParams<{c.type(dtype)}>{{{', '.join(padding)}}}")
        mode = f"<{c.type(dtype)}, PaddingMode::Compact>" if self.compact else ""
        return self.spell_atomic(c, f"DataCopyPad{mode}({', '.join(arguments)})")


def _whole_blocks(size_bytes: int) -> int:
    return -(-size_bytes // BLOCK_BYTES) * BLOCK_BYTES


data_copy = emitter(DataCopy)
data_copy_pad = emitter(DataCopyPad)
