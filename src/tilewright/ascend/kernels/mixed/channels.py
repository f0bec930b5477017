"""The two ways between a block's cube core and its vector cores. Each vector core has half of a tile's rows.

A channel is a ring of slots, with one flag that says that a slot is full and one that hands it back. Its
slots are in the receiver's own memory where the chip has a direct path, and otherwise in GM.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, SUB_BLOCKS, Core, Memory, Pipe
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.expr import Expr, Scalar, align_up, as_int, ceil_div, minimum
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.kernel import Scratch
from tilewright.ascend.kernels.mixed.formulas import OVERRUN, Bench
from tilewright.ascend.kernels.mixed.ports import copy_rows
from tilewright.ascend.kernels.rings import Ring, Span
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.cross_core import cross_core_set_flag, cross_core_wait_flag
from tilewright.ascend.language.isa.cube_dma import copy_to_l1, nd2nz
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.fixpipe import fixpipe
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS, fractal_width
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.integers import round_up

GM_SLOTS = 4
"""On the 910B a flag takes about a microsecond, and a ring must outlast two of them."""
_SCRATCH_ALIGNMENT_BYTES = 512


def declare_scratch(k: Builder, name: str, dtype: DType, count: Scalar) -> Tensor:
    """Room in GM for `count` elements of each block that the chip can run at once."""
    return k.output(f"{name}_scratch", dtype, as_int(count) * k.chip.cores(Core.MIXED))


def lay_out_scratch(binding: Binding) -> tuple[dict[str, Scratch], int]:
    """The argument for each tensor that `declare_scratch` made, and the bytes of them all."""
    arguments, end_bytes = {}, 0
    for tensor in binding.program.tensors:
        if tensor.name.endswith("_scratch"):
            arguments[tensor.name] = Scratch(end_bytes)
            end_bytes += round_up(binding.places[tensor].size_bytes, _SCRATCH_ALIGNMENT_BYTES)
    return arguments, end_bytes


def share_of(rows: Expr, sub_block: Scalar) -> Span:
    """It may be empty."""
    half = ceil_div(rows, SUB_BLOCKS)
    return Span(half * sub_block, minimum(half, rows - half * sub_block))


@contextlib.contextmanager
def bands(k: Builder, rows: Expr, band_rows: Expr) -> Iterator[tuple[Span, Expr]]:
    """Repeat the block for each band of this vector core's rows, and say where in its share that starts."""
    start, size = (
        k.let(f"share_{x}", value) for x, value in share_of(rows, k.sub_block_index)._asdict().items()
    )
    with k.loop("band", 0, size, band_rows) as first:
        yield Span(start + first, k.let("band_size", minimum(band_rows, size - first))), first


class Link(NamedTuple):
    name: str
    number: int
    """It has the flags 2 * number and the next."""
    slots: int
    hands_back: bool = True
    """It need not, if other channels' flags tell the sender that a slot has been read."""


class _Channel:
    """Each core counts the turns for itself."""

    def __init__(self, k: Builder, link: Link, sender: tuple[Core, Pipe], receiver: Pipe) -> None:
        self._k, self._slots, self._sender, self._receiver = k, link.slots, sender, receiver
        self._full, self._free = 2 * link.number, 2 * link.number + 1 if link.hands_back else None
        self._turn = k.var(f"{link.name}_turn")

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        _, pipe = self._sender
        if self._free is not None:
            with self._k.when(self._turn >= self._slots):
                cross_core_wait_flag(pipe, self._free)
        yield
        cross_core_set_flag(pipe, self._full)
        self._k.assign(self._turn, self._turn + 1)

    def _acquire(self) -> None:
        cross_core_wait_flag(self._receiver, self._full)

    def _release(self) -> None:
        if self._free is not None:
            cross_core_set_flag(self._receiver, self._free)
        self._k.assign(self._turn, self._turn + 1)

    def close(self) -> None:
        """Take back the last slots, so that no flag is left set."""
        core, pipe = self._sender
        if self._free is not None:
            with self._k.on(core), self._k.loop("slot", minimum(self._turn, self._slots)):
                cross_core_wait_flag(pipe, self._free)

    def _slots_in_gm(self, name: str, dtype: DType, count: Expr) -> Tensor:
        tensor = declare_scratch(self._k, name, dtype, count * self._slots)
        return tensor[(self._k.block_index * self._slots + self._turn % self._slots) * count]


class Inbox:
    """Two slots in UB for bands that come from GM, of any dtype, whose rows take up to `row_bytes`."""

    def __init__(self, k: Builder, bench: Bench, row_bytes: int) -> None:
        self._k, self._turn = k, k.var("inbox_turn")
        self._buffer = bench.buffer(
            "inbox", FLOAT32, bench.room(Variation.FULL, row_bytes // FLOAT32.itemsize), slots=2
        )

    def load(self, source: Tensor, count: Expr) -> Tensor:
        self._k.assign(self._turn, 1 - self._turn)
        band = self._buffer.slot(self._turn).view(source.dtype)
        data_copy_pad(band, source, count * source.dtype.itemsize)
        return band


class SumsChannel(_Channel):
    """From L0C to UB: row-major tiles of up to `rows` x `width`. With an `inbox`, they go by way of GM."""

    def __init__(
        self, k: Builder, link: Link, dtype: DType, rows: Expr, width: int, inbox: Inbox | None
    ) -> None:
        super().__init__(k, link, (Core.CUBE, Pipe.FIX), Pipe.MTE2 if inbox else Pipe.V)
        self._inbox = inbox
        if inbox:
            self._tile = self._slots_in_gm(link.name, dtype, rows * width)
        else:
            share = rows // SUB_BLOCKS * width + OVERRUN
            self._tile = k.buffer(link.name, dtype, share, slots=link.slots).slot(self._turn)

    def send(self, sums: Tensor, sums_rows: Expr, rows: Expr, columns: Span, pitch: Scalar) -> None:
        """Some of the columns of the tile that is being filled."""
        tile = self._tile[columns.start]
        if self._inbox:
            fixpipe(tile, sums, rows, columns.size, src_rows=sums_rows, dst_row_pitch=pitch)
            return
        whole_blocks = align_up(columns.size, BLOCK_BYTES // tile.dtype.itemsize)
        for sub_block in range(SUB_BLOCKS):
            first, count = share_of(rows, sub_block)
            with self._k.when(count > 0):
                source = sums[first * FRACTAL_ROWS]
                fixpipe(
                    tile,
                    source,
                    count,
                    whole_blocks,
                    src_rows=sums_rows,
                    dst_row_pitch=pitch,
                    sub_block=sub_block,
                )

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        self._acquire()
        yield
        self._release()

    def band(self, rows: Span, first_in_share: Expr, pitch: Scalar) -> Tensor:
        """Some of the rows of the tile that is being drained."""
        if self._inbox:
            return self._inbox.load(self._tile[rows.start * pitch], rows.size * pitch)
        return self._tile[first_in_share * pitch]


class FactorChannel(_Channel):
    """From UB to L1, where a tile is in NZ: tiles of up to `count` elements, with their padding."""

    def __init__(
        self, k: Builder, bench: Bench, link: Link, dtype: DType, count: Expr, spare_slots: int
    ) -> None:
        """By way of GM, a tile also takes `spare_slots` in L1, and a band as many in UB."""
        self._is_direct, name, slots = k.chip.has_direct_paths, link.name, link.slots
        super().__init__(k, link, (Core.VECTOR, Pipe.MTE3), Pipe.MTE1 if self._is_direct else Pipe.MTE2)
        band_slots = 2 if self._is_direct else spare_slots
        self._outbox = bench.buffer(f"{name}_band", dtype, bench.room(Variation.FULL), slots=band_slots)
        self._band_turn = k.var(f"{name}_band_turn")
        if self._is_direct:
            self._tile = k.buffer(f"{name}_l1", dtype, count, memory=Memory.L1, slots=slots).slot(self._turn)
        else:
            self._tile = self._slots_in_gm(name, dtype, count)
            self._l1 = Ring(k, f"{name}_l1", dtype, count, Memory.L1, spare_slots)

    @contextlib.contextmanager
    def sending(self, rows: Span, columns: Expr, pitch: Scalar, l1_rows: Expr) -> Iterator[Tensor]:
        """Where to compute a band of the tile that is being filled, with rows `pitch` apart."""
        k, width = self._k, fractal_width(self._tile.dtype)
        k.assign(self._band_turn, 1 - self._band_turn)
        yield (band := self._outbox.slot(self._band_turn))
        if not self._is_direct:
            gm_pitch = align_up(columns, width)
            copy_rows(
                self._tile[rows.start * gm_pitch], gm_pitch, band, pitch, rows.size, columns, is_store=True
            )
            return
        with k.loop("column", 0, columns, width) as column:
            place = self._tile[column * l1_rows + rows.start * width]
            copy_to_l1(place, band[column], 1, block_count=rows.size, src_gap=as_int(pitch) // width - 1)

    def take(self, rows: Expr, columns: Expr, l1_rows: Expr) -> Tensor:
        """The next tile. The cube core gives it back when it has loaded all of it to L0."""
        self._acquire()
        if self._is_direct:
            return self._tile
        pitch = align_up(columns, fractal_width(self._tile.dtype))
        nd2nz(l1 := self._l1.advance(), self._tile, rows, columns, src_row_pitch=pitch, dst_rows=l1_rows)
        self._release()
        return l1

    def give_back(self) -> None:
        if self._is_direct:
            self._release()
