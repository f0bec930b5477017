"""The kernel's way from GM to the cube: each factor through L1 to L0, and the bias to the bias table."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, Memory, Pipe
from tilewright.ascend.ir.expr import Const, Expr, align_up, ceil_div, constant, labelled
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.kernels.mixed.channels import FactorChannel
from tilewright.ascend.kernels.rings import Ring, Span, declare, each
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.cube_dma import copy_to_l1, nd2nz
from tilewright.ascend.language.isa.cube_loads import (
    BIAS_BURST_BYTES,
    load_bias,
    load_data_2d,
    load_data_2d_v2,
    load_data_3d,
    load_data_with_transpose,
)
from tilewright.ascend.language.isa.fixpipe import SCALES_PER_BURST
from tilewright.ascend.language.isa.fractals import FRACTAL_BYTES, FRACTAL_ROWS, fractal_width, square_side
from tilewright.ascend.language.isa.mmad import ORDERED_FROM_FRACTALS
from tilewright.ascend.language.isa.sync import pipe_barrier
from tilewright.ir.dtypes import FLOAT32, INT32, UINT64


class Keeper:
    """Skips the load of a ring for as long as a core's items lie in one run of those that share it."""

    def __init__(self, k: Builder, name: str) -> None:
        self._k, self._name = k, name
        self._run, self._held = k.param(f"{name}_run"), k.var(f"{name}_held", -1)

    @contextlib.contextmanager
    def refresh(self, ring: Ring, item: Expr) -> Iterator[Tensor]:
        k = self._k
        is_stale = k.let(f"{self._name}_is_stale", item // self._run != self._held)
        # The slot is chosen outside the branch, so that the passes see a load and its readers share it.
        tensor = ring.advance(is_stale)
        with k.when(is_stale):
            k.assign(self._held, item // self._run)
            yield tensor


class FactorForm(NamedTuple):
    """What the code for one factor depends on."""

    transposed: bool
    is_kept: bool
    is_grouped: bool
    """Whether the batches of an item have a matrix each, and do not share one."""
    copies_each_matrix: bool
    copies_each_row: bool
    """Whether a pitch is beyond the range of ND-to-NZ, so that a loop must step over it."""
    is_split: bool
    """Whether an item takes several `l0` tiles along the factor's own axis."""
    l1_slots: int
    l0_slots: int


class Extents(NamedTuple):
    """A tile of one factor: its batches, its extent along m or n, and its depth."""

    batches: Expr
    extent: Expr
    depth: Expr


class Held(NamedTuple):
    """A tile of a factor in L1, in NZ as it lies in GM."""

    tensor: Tensor
    rows: Expr
    """With their padding."""
    transposed: bool
    """Whether k runs down its columns, so that the load to L0 turns it."""


class Feed:
    """One factor: from GM or, if the vector cores make it, from their `channel`."""

    def __init__(
        self,
        k: Builder,
        name: str,
        dtype: DType,
        form: FactorForm,
        l1: Extents,
        l0: Extents,
        memory: Memory,
        channel: FactorChannel | None,
    ) -> None:
        self._k, self._name, self._form, self._width = k, name, form, fractal_width(dtype)
        self.unit, self._channel = padding_unit(dtype, transposed=form.transposed), channel
        self._l1_matrix = labelled(f"{name}_l1_matrix", l1.extent * l1.depth)
        self._l0_matrix = labelled(f"{name}_l0_matrix", l0.extent * l0.depth)
        l1_count, l0_count = self._matrices(l1.batches), self._matrices(l0.batches)
        if channel is None:
            self._gm = declare(k, name, dtype)
            self._pitch = k.param(f"{name}_pitch")
            self._batch_stride = k.param(f"{name}_batch_stride") if form.is_grouped else Const(0)
            self._l1 = Ring(k, f"{name}_l1", dtype, l1_count * self._l1_matrix, Memory.L1, form.l1_slots)
        self._l0 = Ring(k, f"{name}_l0", dtype, l0_count * self._l0_matrix, memory, form.l0_slots)
        self._keeper = Keeper(k, name) if form.is_kept else None
        self._held: Held  # what `fetch` brought last

    def _matrices(self, batches: Expr) -> Expr:
        return batches if self._form.is_grouped else Const(1)

    def _as_stored(self, along: Expr, depth: Expr) -> tuple[Expr, Expr]:
        return (depth, along) if self._form.transposed else (along, depth)

    def fetch(self, item: Expr, offset: Expr, batches: Expr, extent: Expr, depth: Span) -> None:
        """Bring an item's part of the factor into L1, unless it is still there."""
        k, form = self._k, self._form
        rows, columns = self._as_stored(extent, depth.size)
        l1_rows = k.let(f"{self._name}_l1_rows", align_up(rows, self.unit))
        if self._channel:
            self._held = Held(self._channel.take(rows, columns, l1_rows), l1_rows, form.transposed)
            return
        self._held = Held(self._l1.tensor, l1_rows, form.transposed)
        src = self._gm[offset + depth.start * (self._pitch if form.transposed else 1)]
        ring, keeper = self._l1, self._keeper
        with keeper.refresh(ring, item) if keeper else contextlib.nullcontext(ring.advance()) as dst:
            if form.is_grouped and not form.copies_each_matrix:
                nd2nz(
                    dst,
                    src,
                    rows,
                    columns,
                    src_row_pitch=self._pitch,
                    dst_rows=l1_rows,
                    matrices=batches,
                    src_matrix_pitch=self._batch_stride,
                    dst_matrix_pitch=self._l1_matrix,
                )
                return
            with (
                each(k, f"{self._name}_matrix", batches, several=form.is_grouped) as matrix,
                each(k, f"{self._name}_row", rows, several=form.copies_each_row) as row,
            ):
                nd2nz(
                    dst[matrix * self._l1_matrix + row * self._width],
                    src[matrix * self._batch_stride + row * self._pitch],
                    1 if form.copies_each_row else rows,
                    columns,
                    src_row_pitch=1 if form.copies_each_row else self._pitch,
                    dst_rows=l1_rows,
                )

    def stage(self, batches: Span, along: Span, depth: Span, *, several: bool) -> None:
        """Move a tile of what `fetch` brought to the next slot of L0."""
        k, form, l0 = self._k, self._form, self._l0.advance()
        with each(k, f"{self._name}_batch", batches.size, several=several and form.is_grouped) as batch:
            matrix = batches.start + batch if form.is_grouped else Const(0)
            held = self._held._replace(tensor=self._held.tensor[matrix * self._l1_matrix])
            load_to_l0(k, l0[batch * self._l0_matrix], held, along, depth, is_split=form.is_split)

    def staged(self, batch: Expr) -> Tensor:
        return self._l0.tensor[batch * self._l0_matrix if self._form.is_grouped else 0]

    def give_back(self) -> None:
        """All that `fetch` brought has been staged."""
        if self._channel:
            self._channel.give_back()


def padding_unit(dtype: DType, *, transposed: bool) -> int:
    """The multiple to which a factor is padded along m or n in L0, and its rows in L1."""
    return square_side(dtype) if transposed else FRACTAL_ROWS


def load_to_l0(k: Builder, dst: Tensor, held: Held, along: Span, depth: Span, *, is_split: bool) -> None:
    """A tile of a factor. `is_split` says that it may have only some of the factor's extent along m or n."""
    (first_row, rows), (first_column, columns) = (depth, along) if held.transposed else (along, depth)
    src, transpose, width = held.tensor[first_column * held.rows], held.transposed, fractal_width(dst.dtype)
    # Only squares can be turned, which in float32 and in 8 bits are two fractals.
    height, unit = (square_side(dst.dtype),) * 2 if transpose else (FRACTAL_ROWS, width)
    down = labelled("fractals_down", ceil_div(rows, height) * (height // FRACTAL_ROWS))
    across = labelled("fractals_across", ceil_div(columns, unit) * (unit // width))
    if k.chip.has_matrix_loads:
        load_data_2d_v2(
            dst,
            src,
            down,
            across,
            src_pitch=held.rows // FRACTAL_ROWS,
            dst_pitch=ceil_div(columns, unit) * (unit // FRACTAL_ROWS) if transpose else down,
            m_start=first_row // FRACTAL_ROWS,
            transpose=transpose,
        )
    elif transpose and dst.dtype.itemsize == 1:
        _turn_bytes(k, dst, src[first_row * width], held.rows // width, down // 2, across)
    elif transpose or dst.memory is Memory.L0A:
        rows, columns = down * FRACTAL_ROWS, across * width
        load_data_3d(dst, src, rows, columns, src_rows=held.rows, first_row=first_row, transpose=transpose)
    elif not is_split:
        load_data_2d(dst, src, down * across)
    else:
        with k.loop("fractal_column", across) as column:
            first = src[(column * held.rows + first_row) * width]
            load_data_2d(dst[column * down * (FRACTAL_ROWS * width)], first, down)


def _turn_bytes(k: Builder, dst: Tensor, src: Tensor, pitch: Expr, down: Expr, across: Expr) -> None:
    """`down` x `across` squares of 32 x 32, whose columns are `pitch` squares apart, to ZZ or to ZN."""
    square = 2 * FRACTAL_BYTES
    if dst.memory is Memory.L0A:
        with k.loop("square_column", across) as i:
            place, first = dst[i * down * square], src[i * pitch * square]
            load_data_with_transpose(place, first, down, dst_gap=0, dst_fractal_gap=down - 1)
    else:
        with k.loop("square_row", down) as i:
            load_data_with_transpose(dst[i * across * square], src[i * square], across, src_pitch=pitch)


def accumulate(
    k: Builder, product: Callable[..., None], m: Expr, n: Expr, done: Expr, bias: Tensor | None = None
) -> None:
    """Start sums of m x n with an Mmad, or add to those that have `done` terms so far."""
    if constant(done) == 0:
        product(bias=bias)
        return
    with k.when(done == 0):
        product(bias=bias)
    with k.otherwise():
        with k.when((m // FRACTAL_ROWS) * (n // FRACTAL_ROWS) < ORDERED_FROM_FRACTALS):
            pipe_barrier(Pipe.M)
        product(accumulate=True)


class BiasFeed:
    """The bias, which waits in L1 and goes to the table a tile's width at a time."""

    def __init__(
        self, k: Builder, dtype: DType, l1_n: Expr, l0_n: Expr, l1_slots: int, table_slots: int
    ) -> None:
        self._gm = declare(k, "bias", dtype)
        self._burst = BIAS_BURST_BYTES // dtype.itemsize
        self._l1 = Ring(k, "bias_l1", dtype, l1_n + (self._burst - FRACTAL_ROWS), Memory.L1, l1_slots)
        self._table = Ring(
            k,
            "bias_table",
            INT32 if dtype == INT32 else FLOAT32,
            align_up(l0_n, self._burst),
            Memory.BT,
            table_slots,
        )
        self._keeper = Keeper(k, "bias")

    def fetch(self, item: Expr, columns: Span) -> None:
        with self._keeper.refresh(self._l1, item) as dst:
            nd2nz(dst, self._gm[columns.start], 1, columns.size, src_row_pitch=1, dst_rows=1)

    def stage(self, columns: Span) -> Tensor:
        table = self._table.advance()
        load_bias(table, self._l1.tensor[columns.start], align_up(columns.size, self._burst))
        return table


class ScaleFeed:
    """An item's part of Fixpipe's table, in L1."""

    def __init__(self, k: Builder, n: Expr, l1_n: Expr, slots: int) -> None:
        self._gm = k.input("scales", UINT64, align_up(n, SCALES_PER_BURST))
        self.l1 = Ring(k, "scales_l1", UINT64, l1_n, Memory.L1, slots)
        self._keeper = Keeper(k, "scales")

    def fetch(self, item: Expr, columns: Span) -> None:
        blocks = align_up(columns.size, SCALES_PER_BURST) // (BLOCK_BYTES // UINT64.itemsize)
        with self._keeper.refresh(self.l1, item) as dst:
            copy_to_l1(dst, self._gm[columns.start], blocks)
