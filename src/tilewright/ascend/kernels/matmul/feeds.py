"""The kernel's way from GM to the cube: each factor through L1 to L0, and the bias to the bias table."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ascend.chips import Memory
from tilewright.ascend.ir.expr import Const, Expr, Scalar, align_up, ceil_div, labelled, minimum
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.cube_dma import nd2nz
from tilewright.ascend.language.isa.cube_loads import (
    BIAS_BURST_BYTES,
    load_bias,
    load_data_2d,
    load_data_2d_v2,
    load_data_3d,
)
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS, fractal_width
from tilewright.ir.dtypes import FLOAT32


class Span(NamedTuple):
    """A range along one axis."""

    start: Expr
    size: Expr


@contextlib.contextmanager
def spans(k: Builder, axis: str, total: Expr, step: Expr, *, several: bool) -> Iterator[Span]:
    """Repeat the block for each piece of `total`. Unless there may be `several`, no loop is written."""
    if several:
        with k.loop(f"{axis}_start", 0, total, step) as start:
            yield Span(start, k.let(f"{axis}_size", minimum(step, total - start)))
    else:
        yield Span(Const(0), total)


@contextlib.contextmanager
def each(k: Builder, name: str, count: Scalar, *, several: bool) -> Iterator[Expr]:
    """Repeat the block `count` times. Unless there may be `several`, no loop is written."""
    with k.loop(name, count) if several else contextlib.nullcontext(Const(0)) as index:
        yield index


def declare(k: Builder, name: str, dtype: DType, *, is_output: bool = False) -> Tensor:
    """An operand in GM, at its first element."""
    tensor = (k.output if is_output else k.input)(name, dtype, k.param(f"{name}_elements"))
    return tensor[k.param(f"{name}_offset")]


class Ring:
    """A buffer whose slots are filled in turn, across all loops and without a break."""

    def __init__(
        self, k: Builder, name: str, dtype: DType, count: Scalar, memory: Memory, slots: int
    ) -> None:
        self._k = k
        self.tensor = k.buffer(name, dtype, count, memory=memory, slots=slots)
        self._turn = k.var(f"{name}_turn", -1) if slots > 1 else None
        if self._turn is not None:
            self.tensor = self.tensor.slot(self._turn)

    def advance(self, by: Scalar = 1) -> Tensor:
        if self._turn is not None:
            self._k.assign(self._turn, self._turn + by)
        return self.tensor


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


class Feed:
    """One factor. In L1 it is in NZ as it lies in GM; the load to L0 turns it if k runs down its columns."""

    def __init__(
        self, k: Builder, name: str, dtype: DType, form: FactorForm, l1: Extents, l0: Extents, memory: Memory
    ) -> None:
        self._k, self._name, self._form, self._width = k, name, form, fractal_width(dtype)
        self._gm = declare(k, name, dtype)
        self._pitch = k.param(f"{name}_pitch")
        self._batch_stride = k.param(f"{name}_batch_stride") if form.is_grouped else Const(0)
        self._l1_matrix = labelled(f"{name}_l1_matrix", l1.extent * l1.depth)
        self._l0_matrix = labelled(f"{name}_l0_matrix", l0.extent * l0.depth)
        l1_count, l0_count = self._matrices(l1.batches), self._matrices(l0.batches)
        self._l1 = Ring(k, f"{name}_l1", dtype, l1_count * self._l1_matrix, Memory.L1, form.l1_slots)
        self._l0 = Ring(k, f"{name}_l0", dtype, l0_count * self._l0_matrix, memory, form.l0_slots)
        self._keeper = Keeper(k, name) if form.is_kept else None
        self._l1_rows: Expr = Const(0)  # of the matrices that `fetch` brought last

    def _matrices(self, batches: Expr) -> Expr:
        return batches if self._form.is_grouped else Const(1)

    def _as_stored(self, along: Expr, depth: Expr) -> tuple[Expr, Expr]:
        return (depth, along) if self._form.transposed else (along, depth)

    def fetch(self, item: Expr, offset: Expr, batches: Expr, extent: Expr, depth: Span) -> None:
        """Bring an item's part of the factor into L1, unless it is still there."""
        k, form = self._k, self._form
        rows, columns = self._as_stored(extent, depth.size)
        self._l1_rows = k.let(f"{self._name}_l1_rows", align_up(rows, FRACTAL_ROWS))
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
                    dst_rows=self._l1_rows,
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
                    dst_rows=self._l1_rows,
                )

    def stage(self, batches: Span, along: Span, depth: Span, *, several: bool) -> None:
        """Move a tile of what `fetch` brought to the next slot of L0."""
        k, form = self._k, self._form
        first_row, first_column = self._as_stored(along.start, depth.start)
        rows, columns = self._as_stored(along.size, depth.size)
        l0 = self._l0.advance()
        with each(k, f"{self._name}_batch", batches.size, several=several and form.is_grouped) as batch:
            matrix = batches.start + batch if form.is_grouped else Const(0)
            src = self._l1.tensor[matrix * self._l1_matrix + first_column * self._l1_rows]
            self._load(l0[batch * self._l0_matrix], src, first_row, rows, columns)

    def staged(self, batch: Expr) -> Tensor:
        return self._l0.tensor[batch * self._l0_matrix if self._form.is_grouped else 0]

    def _load(self, dst: Tensor, src: Tensor, first_row: Expr, rows: Expr, columns: Expr) -> None:
        k, transpose, width = self._k, self._form.transposed, self._width
        # Only squares of 16 x 16 can be turned, which in float32 are two fractals.
        unit = FRACTAL_ROWS if transpose else width
        down = labelled(f"{self._name}_fractals_down", ceil_div(rows, FRACTAL_ROWS))
        across = labelled(f"{self._name}_fractals_across", ceil_div(columns, unit) * (unit // width))
        if k.chip.has_matrix_loads:
            load_data_2d_v2(
                dst,
                src,
                down,
                across,
                src_pitch=self._l1_rows // FRACTAL_ROWS,
                dst_pitch=ceil_div(columns, FRACTAL_ROWS) if transpose else down,
                m_start=first_row // FRACTAL_ROWS,
                transpose=transpose,
            )
        elif transpose or dst.memory is Memory.L0A:
            rows, columns = down * FRACTAL_ROWS, across * width
            load_data_3d(
                dst, src, rows, columns, src_rows=self._l1_rows, first_row=first_row, transpose=transpose
            )
        elif not self._form.is_split:
            load_data_2d(dst, src, down * across)
        else:
            with k.loop(f"{self._name}_column", across) as column:
                first = src[(column * self._l1_rows + first_row) * width]
                load_data_2d(dst[column * down * (FRACTAL_ROWS * width)], first, down)


class BiasFeed:
    """The bias, which waits in L1 and goes to the table a tile's width at a time."""

    def __init__(
        self, k: Builder, dtype: DType, l1_n: Expr, l0_n: Expr, l1_slots: int, table_slots: int
    ) -> None:
        self._gm = declare(k, "bias", dtype)
        self._burst = BIAS_BURST_BYTES // dtype.itemsize
        self._l1 = Ring(k, "bias_l1", dtype, l1_n + (self._burst - FRACTAL_ROWS), Memory.L1, l1_slots)
        self._table = Ring(k, "bias_table", FLOAT32, align_up(l0_n, self._burst), Memory.BT, table_slots)
        self._keeper = Keeper(k, "bias")

    def fetch(self, item: Expr, columns: Span) -> None:
        with self._keeper.refresh(self._l1, item) as dst:
            nd2nz(dst, self._gm[columns.start], 1, columns.size, src_row_pitch=1, dst_rows=1)

    def stage(self, columns: Span) -> Tensor:
        table = self._table.advance()
        load_bias(table, self._l1.tensor[columns.start], align_up(columns.size, self._burst))
        return table
