"""The one kernel behind every matmul template. Its code depends on a tiling's form; sizes are parameters.

A product with maps is a mixed kernel, and each of its items is one tile in L0C.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from tilewright.ascend.chips import Chip, Core, Memory
from tilewright.ascend.ir.errors import BufferOverflowError
from tilewright.ascend.ir.expr import Const, Expr, align_up, labelled, maximum, minimum
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.kernels.copy.words import deal, unravel
from tilewright.ascend.kernels.fused.lowering import scalar_name
from tilewright.ascend.kernels.matmul.feeds import BiasFeed, Extents, FactorForm, Feed, ScaleFeed, accumulate
from tilewright.ascend.kernels.matmul.tiling import Slots, Tile, Tiling
from tilewright.ascend.kernels.matmul.vectors import Maps, VectorSide, place_ports
from tilewright.ascend.kernels.rings import Ring, Span, declare, each, spans
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.cube_dma import MAX_L1_PITCH, MAX_PITCH
from tilewright.ascend.language.isa.fixpipe import fixpipe
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS, SUMS_DTYPES
from tilewright.ascend.language.isa.mmad import mmad
from tilewright.ascend.launch import Launch
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.sizes import at_most

_MOST_BAND_ROWS = 128


class Form(NamedTuple):
    """What the kernel's code depends on."""

    name: str
    chip: Chip
    dtype: DType
    out_dtype: DType
    bias_dtype: DType | None
    a: FactorForm
    b: FactorForm
    slots: Slots
    axes: tuple[str, ...]
    """What each axis of the items cuts, slowest first: "group", "m", "n", or "" for single batches."""
    consecutive: bool
    has_panels: bool
    is_chunked: bool
    splits_group: bool
    splits_depth: bool
    """Whether what is in L1 takes several `l0` tiles along the batches, and along k."""
    l0_has_batches: bool
    stores_each_matrix: bool
    hf32: bool
    is_scaled: bool
    maps: Maps | None
    widths: tuple[int, int, int]
    """If there are maps, the most columns of a tile of the result, of a and of b, as they lie in GM."""


def launch(name: str, tiling: Tiling) -> Launch:
    # An axis of one item needs no coordinate.
    axes = tiling.axes or [tiling.group_axis]
    program, values = _build(_form(name, tiling, axes)), _parameters(tiling, axes)
    # The vector cores take as many rows at a time as fit.
    values["band_rows"] = _MOST_BAND_ROWS
    while True:
        try:
            return Launch(
                program, tiling.blocks, **{param.name: values[param.name] for param in program.params}
            )
        except BufferOverflowError:
            if values["band_rows"] == 1:
                raise
            values["band_rows"] //= 2


def _form(name: str, tiling: Tiling, axes: list[int]) -> Form:
    product, l1, l0, group_axis = tiling.product, tiling.l1, tiling.l0, tiling.group_axis
    roles = {len(product.batch): "m", len(product.batch) + 1: "n"}
    roles |= {group_axis: "group"} if l1.batches > 1 else {}
    return Form(
        name,
        tiling.chip,
        dtype=product.dtype,
        out_dtype=product.out.dtype,
        bias_dtype=None if product.bias is None else product.bias.dtype,
        a=_factor_form(tiling, 0),
        b=_factor_form(tiling, 1),
        slots=tiling.slots,
        axes=tuple(roles.get(axis, "") for axis in axes),
        consecutive=tiling.consecutive,
        has_panels=tiling.panel is not None and set(roles) - {group_axis} <= set(axes),
        is_chunked=tiling.is_chunked,
        splits_group=l0.batches < l1.batches,
        splits_depth=l0.k < l1.k,
        l0_has_batches=l0.batches > 1,
        stores_each_matrix=not _is_pitch(product.out.batch_strides[group_axis]),
        hf32=product.hf32,
        is_scaled=bool(product.scales),
        maps=product.maps and product.maps._replace(direct_slots=tiling.direct_slots),
        widths=tiling.widths if product.maps else (0, 0, 0),
    )


def _is_pitch(stride: int) -> bool:
    return at_most(1, stride) and at_most(stride, MAX_PITCH)


def _parameters(tiling: Tiling, axes: list[int]) -> dict[str, Any]:
    """Every parameter that the kernel may have, in any form."""
    product, l1, l0, group_axis = tiling.product, tiling.l1, tiling.l0, tiling.group_axis
    values: dict[str, Any] = {"m": product.m, "n": product.n, "k": product.k, "items": tiling.items}
    values |= {"a_run": tiling.runs[0], "b_run": tiling.runs[1], "bias_run": tiling.bias_run}
    values |= {"scales_run": tiling.bias_run, "panel": tiling.panel}
    for level, tile in (("l1", l1), ("l0", l0)):
        values |= {f"{level}_{field}": size for field, size in tile._asdict().items()}
    by_axis = {"a_step": tiling.steps(0), "b_step": tiling.steps(1), "out_step": tiling.out_steps()}
    for field, sizes in (by_axis | {"count": tiling.counts}).items():
        values[field] = [sizes[axis] for axis in axes]
    values["group"] = product.batch[group_axis] if l1.batches > 1 else 1
    for role in ("out", "a", "b", "bias"):
        if operand := getattr(product, role):
            values |= {f"{role}_elements": operand.size, f"{role}_offset": operand.offset}
            values |= {
                f"{role}_pitch": operand.pitch,
                f"{role}_batch_stride": operand.batch_strides[group_axis],
            }
    if product.maps:
        values |= dict.fromkeys(map(scalar_name, range(product.maps.scalar_count)), 0)
        values |= place_ports(product.mapped, [axis if axis < len(product.batch) else None for axis in axes])
    return values


def _factor_form(tiling: Tiling, side: int) -> FactorForm:
    factor, l1, slots = tiling.product.factors[side], tiling.l1, tiling.slots
    is_grouped, by_row = tiling.matrices(side, l1) > 1, factor.pitch > MAX_PITCH
    in_range = _is_pitch(factor.batch_strides[tiling.group_axis]) and l1[1 + side] * l1.k <= MAX_L1_PITCH
    return FactorForm(
        factor.transposed,
        is_kept=tiling.is_kept(side),
        is_grouped=is_grouped,
        copies_each_matrix=is_grouped and (by_row or not in_range),
        copies_each_row=by_row,
        is_split=tiling.l0[1 + side] < l1[1 + side],
        l1_slots=(slots.a_l1, slots.b_l1)[side],
        l0_slots=(slots.a_l0, slots.b_l0)[side],
    )


@functools.lru_cache(maxsize=256)
def _build(form: Form) -> Program:
    with Builder(form.name, form.chip, core=Core.MIXED if form.maps else Core.CUBE) as k:
        _Kernel(k, form).write()
    return k.build()


class _Item(NamedTuple):
    """One `l1` tile of the result, and where it starts in each operand."""

    number: Expr
    batches: Expr
    coordinates: list[Expr]
    rows: Span
    columns: Span
    a_offset: Expr
    b_offset: Expr
    out_offset: Expr


class _Kernel:
    def __init__(self, k: Builder, form: Form) -> None:
        self._k, self._form = k, form
        self._total = {axis: k.param(axis) for axis in ("group", "m", "n", "k")}
        self._l1, self._l0 = l1, l0 = [
            {axis: k.param(f"{level}_{field}") for axis, field in zip(self._total, Tile._fields, strict=True)}
            for level in ("l1", "l0")
        ]

        self._vector = form.maps and VectorSide(
            k, form.maps, form.widths, l1, len(form.axes), (form.a, form.b)
        )

        def feed(name: str, factor: FactorForm, axis: str, memory: Memory) -> Feed:
            in_l1, in_l0 = (Extents(tile["group"], tile[axis], tile["k"]) for tile in (l1, l0))
            channel = self._vector.factors.get(name) if self._vector else None
            return Feed(k, name, form.dtype, factor, in_l1, in_l0, memory, channel)

        self._results = self._vector.results if self._vector else None
        if self._results is None:
            self._out = declare(k, "out", form.out_dtype, is_output=True)
        self._out_pitch, self._out_batch_stride = k.param("out_pitch"), k.param("out_batch_stride")
        self._a, self._b = feed("a", form.a, "m", Memory.L0A), feed("b", form.b, "n", Memory.L0B)
        self._bias = None
        if form.bias_dtype is not None:
            self._bias = BiasFeed(
                k, form.bias_dtype, l1["n"], l0["n"], form.slots.bias_l1, form.slots.bias_table
            )
        self._scales = ScaleFeed(k, self._total["n"], l1["n"], form.slots.bias_l1) if form.is_scaled else None
        self._sums_size = labelled("sums_matrix", l0["m"] * l0["n"])
        self._sums = Ring(
            k,
            "sums",
            SUMS_DTYPES[form.dtype.name],
            l0["group"] * self._sums_size,
            Memory.L0C,
            form.slots.sums,
        )

    def write(self) -> None:
        k, form, vector = self._k, self._form, self._vector
        items = k.param("items")
        first, stop = deal(k, items) if form.consecutive else (k.block_index, items)
        with k.loop("item", first, stop, 1 if form.consecutive else k.block_count) as index:
            item = self._locate(index)
            with k.on("cube") if vector else contextlib.nullcontext():
                self._multiply_item(item)
            if vector:
                with k.on("vector"):
                    if vector.factors:
                        with self._chunks() as chunk:
                            vector.make_factors(item.coordinates, item.rows, item.columns, chunk)
                    vector.finish(item.coordinates, item.rows, item.columns)
        if vector:
            vector.close()

    def _chunks(self) -> contextlib.AbstractContextManager[Span]:
        return spans(self._k, "chunk", self._total["k"], self._l1["k"], several=self._form.is_chunked)

    def _multiply_item(self, item: _Item) -> None:
        k, form, l0 = self._k, self._form, self._l0
        if not form.is_chunked:
            self._fetch(item, Span(Const(0), self._total["k"]))
        for row in (self._bias, self._scales):
            if row is not None:
                row.fetch(item.number, item.columns)
        with (
            spans(k, "batch", item.batches, l0["group"], several=form.splits_group) as batches,
            spans(k, "column", item.columns.size, l0["n"], several=form.b.is_split) as columns,
            spans(k, "row", item.rows.size, l0["m"], several=form.a.is_split) as rows,
        ):
            self._sum(item, batches, rows, columns)
            self._store(item, batches, rows, columns)

    def _locate(self, index: Expr) -> _Item:
        k, axes = self._k, self._form.axes
        counts = list(k.param("count", length=len(axes)))
        place = self._in_panels(index, counts) if self._form.has_panels else unravel(k, index, counts)
        coordinates = [
            k.let(f"{axis or 'batch'}_index", coordinate)
            for axis, coordinate in zip(axes, place, strict=True)
        ]

        def offset(name: str) -> Expr:
            steps = k.param(f"{name}_step", length=len(axes))
            return k.let(f"{name}_start", sum(i * step for i, step in zip(coordinates, steps, strict=True)))

        def span(axis: str) -> Span:
            if axis not in axes:
                return Span(Const(0), self._total[axis])
            start = coordinates[axes.index(axis)] * self._l1[axis]
            return Span(start, k.let(f"item_{axis}", minimum(self._l1[axis], self._total[axis] - start)))

        batches, rows, columns = span("group").size, span("m"), span("n")
        return _Item(index, batches, coordinates, rows, columns, offset("a"), offset("b"), offset("out"))

    def _in_panels(self, index: Expr, counts: list[Expr]) -> list[Expr]:
        """An item's coordinates if n is cut into panels, of which the last may be narrower."""
        k, panel = self._k, self._k.param("panel")
        *batch_counts, down, across = counts
        *batch, in_matrix = unravel(k, index, [*batch_counts, down * across])
        left = k.let("panel_start", in_matrix // (down * panel) * panel)
        in_panel = k.let("in_panel", in_matrix - left * down)
        width = k.let("panel_width", minimum(panel, across - left))
        return [*batch, in_panel // width, left + in_panel % width]

    def _fetch(self, item: _Item, depth: Span) -> None:
        loads = [(self._a, item.a_offset, item.rows.size), (self._b, item.b_offset, item.columns.size)]
        # A kept factor may have to wait for its readers, and must not hold up the other one meanwhile.
        for feed, offset, extent in reversed(loads) if self._form.a.is_kept else loads:
            feed.fetch(item.number, offset, item.batches, extent, depth)

    def _sum(self, item: _Item, batches: Span, rows: Span, columns: Span) -> None:
        """One `l0` tile of the result, over all of k."""
        k, form = self._k, self._form
        self._sums.advance()
        # Turned bytes fill whole squares in L0, and the cube finds their fractals by the extents.
        m, n = (
            align_up(x.size, feed.unit) if feed.unit > FRACTAL_ROWS else x.size
            for x, feed in ((rows, self._a), (columns, self._b))
        )
        bias = None if self._bias is None else self._bias.stage(Span(columns.start, n))
        with self._chunks() as chunk:
            if form.is_chunked:
                self._fetch(item, chunk)
            with spans(k, "depth", chunk.size, self._l0["k"], several=form.splits_depth) as depth:
                self._a.stage(batches, rows, depth, several=form.l0_has_batches)
                self._b.stage(batches, columns, depth, several=form.l0_has_batches)
                with each(k, "batch", batches.size, several=form.l0_has_batches) as batch:
                    self._multiply(batch, m, n, depth.size, chunk.start + depth.start, bias)
            self._a.give_back()
            self._b.give_back()

    def _multiply(self, batch: Expr, m: Expr, n: Expr, depth: Expr, done: Expr, bias: Tensor | None) -> None:
        """Add `depth` more terms to sums that have `done` so far."""
        k, form = self._k, self._form
        product = functools.partial(
            mmad,
            self._sums.tensor[batch * self._sums_size],
            self._a.staged(batch),
            self._b.staged(batch),
            maximum(m, 2),  # with one row, the cube would read a as a plain vector
            n,
            depth,
            align_k=form.a.transposed and form.dtype == FLOAT32 and form.chip.l0a_layout == "ZZ",
            hf32=form.hf32,
        )
        accumulate(k, product, m, n, done, bias)

    def _store(self, item: _Item, batches: Span, rows: Span, columns: Span) -> None:
        form, stride = self._form, self._out_batch_stride
        sums_rows = align_up(rows.size, self._a.unit)
        if self._results:
            with self._results.filling():
                self._results.send(self._sums.tensor, sums_rows, rows.size, columns, form.widths[0])
            return
        out = self._out[
            item.out_offset + batches.start * stride + rows.start * self._out_pitch + columns.start
        ]
        store = functools.partial(
            fixpipe,
            rows=rows.size,
            columns=columns.size,
            src_rows=sums_rows,
            dst_row_pitch=self._out_pitch,
            scale=self._scales.l1.tensor[columns.start] if self._scales else None,
        )
        if form.l0_has_batches and not form.stores_each_matrix:
            pitch = self._sums_size // FRACTAL_ROWS**2
            store(
                out, self._sums.tensor, matrices=batches.size, src_matrix_pitch=pitch, dst_matrix_pitch=stride
            )
            return
        with each(self._k, "stored", batches.size, several=form.l0_has_batches) as batch:
            store(out[batch * stride], self._sums.tensor[batch * self._sums_size])
