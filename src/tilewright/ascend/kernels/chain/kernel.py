"""The kernel of a chain. Its code depends on a `ChainForm`; sizes are parameters.

A piece of work is a tile of rows, with all the keys that they can see or one part of those. It takes a step
for each tile of keys, and a step has four stages:

    cube: scores  ->  vector: weights  ->  cube: products of weights and values  ->  vector: sums

The last two stages run `lag` steps behind the first two, from one piece into the next, so that neither kind
of core waits for the other.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ascend.chips import SUB_BLOCKS, Chip, Core, Memory
from tilewright.ascend.ir.expr import Const, Expr, align_up, ceil_div, maximum, minimum, select, to_float
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.kernels.chain.softmax import LOWEST, OnlineSoftmax
from tilewright.ascend.kernels.copy.words import unravel
from tilewright.ascend.kernels.matmul.feeds import Held, accumulate, load_to_l0
from tilewright.ascend.kernels.mixed.channels import (
    GM_SLOTS,
    FactorChannel,
    Inbox,
    Link,
    SumsChannel,
    bands,
    declare_scratch,
)
from tilewright.ascend.kernels.mixed.formulas import OVERRUN, Bench, Place, width_unit
from tilewright.ascend.kernels.mixed.ports import BandPort, PortForm, Rows, copy_rows, load_all
from tilewright.ascend.kernels.rings import Ring, Span, spans
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.cross_core import sync_all
from tilewright.ascend.language.isa.cube_dma import nd2nz
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS
from tilewright.ascend.language.isa.mmad import mmad
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.backend import Precision
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.integers import round_up

CUBE_SIDE = 128
"""The most rows and columns of one product in L0C."""
L0_SLOT_BYTES = 32 * 1024
_STATISTICS = ("peak", "total", "fade", "factor")


def lag_on(chip: Chip) -> int:
    return 2 if chip.has_direct_paths else GM_SLOTS


class ChainForm(NamedTuple):
    chip: Chip
    dtype: DType
    scores_dtype: DType
    depth: int
    value_depth: int
    turned: tuple[bool, bool]
    """Whether the keys, and the values, lie in GM with the summed axis down their columns."""
    formulas: OnlineSoftmax
    ports: tuple[PortForm, ...]
    scalar_count: int
    precision: Precision | None
    axes: int
    heads: int
    """How many matrices of queries, which share their keys, take turns along the rows."""
    is_causal: bool
    tile_n: int
    is_ragged: bool
    """Whether a step may have fewer keys than that."""
    is_split: bool

    @property
    def sums_width(self) -> int:
        """A VF updates the sums in place, so a register must not reach into the next row."""
        return round_up(
            self.value_depth, LANES if self.chip.has_vector_registers else width_unit(self.formulas)
        )

    @property
    def iota_length(self) -> int:
        return max(self.tile_n, LANES) + OVERRUN


@functools.lru_cache(maxsize=64)
def build(form: ChainForm, *, sync: bool = True) -> Program:
    with Builder("attention", form.chip, core=Core.MIXED) as k:
        _ChainKernel(k, form).write()
    return k.build(sync=sync)


class _Piece(NamedTuple):
    number: Expr
    coordinates: Sequence[Expr]
    rows: Span
    keys: Span
    parts: Expr
    """How many of its rows' parts have any keys."""


class _ChainKernel:
    def __init__(self, k: Builder, form: ChainForm) -> None:
        self._k, self._form = k, form
        self._counts = list(k.param("count", length=form.axes))
        self._m, self._n, self._pieces, self._tile_m = map(k.param, ("m", "n", "pieces", "tile_m"))
        self._splits = k.param("key_splits") if form.is_split else Const(1)
        self._diagonal = k.param("diagonal") if form.is_causal else Const(0)
        band_rows, tile_m, width = k.param("band_rows"), self._tile_m, form.sums_width
        bench = Bench(k, band_rows, max(form.tile_n, width), form.precision)
        bench.declare_scalars(form.formulas, form.scalar_count)
        is_direct = k.chip.has_direct_paths
        row_bytes = max(form.tile_n * form.scores_dtype.itemsize, width * FLOAT32.itemsize)
        inbox = Inbox(k, bench, row_bytes) if form.is_split or not is_direct else None
        relay = None if is_direct else inbox
        # What comes back for a step shows that its slots have been read, so a ring that outlasts the lag
        # needs no flag to hand them back. UB has no room for such rings.
        ring = lag_on(k.chip) + 1
        scores = Link("scores", 0, 2 if is_direct else ring, hands_back=is_direct)
        weights = Link("weights", 1, ring, hands_back=False)
        products = Link("products", 2, 1 if is_direct else ring, hands_back=is_direct)
        self._channels = channels = _Channels(
            SumsChannel(k, scores, form.scores_dtype, tile_m, form.tile_n, relay),
            FactorChannel(k, bench, weights, form.dtype, tile_m * form.tile_n, spare_slots=1),
            SumsChannel(k, products, FLOAT32, tile_m, width, relay),
        )
        self._cube = _CubeSide(k, form, channels, tile_m)
        self._vector = _VectorSide(k, form, channels, bench, inbox, tile_m, band_rows)

    def write(self) -> None:
        k, tile_n, lag = self._k, self._form.tile_n, lag_on(self._k.chip)
        begun, ended = k.var("begun"), k.var("ended")
        numbers, starts = (k.var(name, length=lag + 1) for name in ("step_piece", "step_start"))
        turns = k.let("turns", ceil_div(self._pieces, k.block_count))
        k.comment("Blocks take pieces forwards and backwards in turn, which evens out causal ones.")
        with k.loop("turn", turns + 1) as turn:
            place = select(turn % 2 == 0, k.block_index, k.block_count - 1 - k.block_index)
            number = k.let("number", turn * k.block_count + place)
            is_real = k.let("is_real", number < self._pieces)
            piece = self._locate(minimum(number, self._pieces - 1))
            steps = k.let("steps", select(is_real, ceil_div(piece.keys.size, tile_n), 0))
            with k.on("cube"):
                self._cube.fetch_queries(piece, steps > 0)
            k.comment("The last turn has no piece, and only ends the steps that have begun.")
            with k.loop("step", select(turn < turns, steps, lag)) as step:
                with k.when(is_real):
                    keys = self._keys_of(piece, piece.keys.start + step * tile_n)
                    with k.on("cube"):
                        self._cube.score(piece, keys)
                    with k.on("vector"):
                        self._vector.weigh(
                            piece, keys, begun, self._reach(piece.rows.start) - keys.start, self._diagonal
                        )
                    k.assign(numbers[begun % (lag + 1)], number)
                    k.assign(starts[begun % (lag + 1)], keys.start)
                    k.assign(begun, begun + 1)
                with k.when(begun - ended > select(is_real, lag, 0)):
                    earlier = self._locate(numbers[ended % (lag + 1)])
                    keys = self._keys_of(earlier, starts[ended % (lag + 1)])
                    with k.on("cube"):
                        self._cube.multiply_values(earlier, keys)
                    with k.on("vector"):
                        self._vector.accumulate(earlier, keys, ended)
                    k.assign(ended, ended + 1)
        for channel in self._channels:
            channel.close()
        if self._form.is_split:
            sync_all()
            with k.on("vector"), k.when(k.block_index * self._splits < self._pieces):
                self._vector.merge(self._locate(k.block_index * self._splits))

    def _reach(self, row: Expr) -> Expr:
        """The last key that a row sees."""
        return row // self._form.heads + self._diagonal

    def _locate(self, index: Expr) -> _Piece:
        k, form = self._k, self._form
        number = k.let("piece", index)
        *batch, tile = unravel(k, number // self._splits, [*self._counts, ceil_div(self._m, self._tile_m)])
        first_row = k.let("first_row", tile * self._tile_m)
        rows = Span(first_row, k.let("rows", minimum(self._tile_m, self._m - first_row)))
        coordinates = [k.let("batch", x) for x in batch]
        seen: Expr = self._n
        if form.is_causal:  # rows that see nothing still take a step, for what the middle makes of them
            seen = k.let("seen", maximum(1, minimum(seen, self._reach(first_row + rows.size - 1) + 1)))
        if not form.is_split:
            return _Piece(number, coordinates, rows, Span(Const(0), seen), Const(1))
        each = k.let("part_keys", align_up(ceil_div(seen, self._splits), form.tile_n))
        first = k.let("first_key", number % self._splits * each)
        keys = Span(first, k.let("keys", maximum(0, minimum(each, seen - first))))
        return _Piece(number, coordinates, rows, keys, ceil_div(seen, each))

    def _keys_of(self, piece: _Piece, start: Expr) -> Span:
        start, tile_n = self._k.let("key_start", start), self._form.tile_n
        left = piece.keys.start + piece.keys.size - start
        return Span(
            start, self._k.let("key_count", minimum(tile_n, left) if self._form.is_ragged else tile_n)
        )


class _Channels(NamedTuple):
    scores: SumsChannel
    weights: FactorChannel
    products: SumsChannel


def _pitch(form: ChainForm, keys: Span) -> Expr:
    """Of the rows of a step's scores."""
    return align_up(keys.size, width_unit(form.formulas))


class _Extents(NamedTuple):
    """Of one of a step's products, and the most that they can be."""

    m: Expr
    n: Expr
    k: Expr
    most_n: int
    most_k: int


class _CubeSide:
    def __init__(self, k: Builder, form: ChainForm, channels: _Channels, tile_m: Expr) -> None:
        self._k, self._form, self._channels = k, form, channels
        dtype = form.dtype
        depth, value_depth = (round_up(x, FRACTAL_ROWS) for x in (form.depth, form.value_depth))
        self._queries = Rows(k, "queries", dtype, form.axes, form.heads)
        self._keys, self._values = (Rows(k, name, dtype, form.axes, 1) for name in ("keys", "values"))
        self._queries_l1 = Ring(k, "queries_l1", dtype, tile_m * depth, Memory.L1, 2)
        self._stream = Ring(k, "stream_l1", dtype, form.tile_n * max(depth, value_depth), Memory.L1, 3)
        self._a, self._b = (
            Ring(k, name.lower(), dtype, L0_SLOT_BYTES // dtype.itemsize, name, 2)
            for name in (Memory.L0A, Memory.L0B)
        )
        self._sums = Ring(k, "l0c", FLOAT32, CUBE_SIDE * CUBE_SIDE, Memory.L0C, 2)

    def fetch_queries(self, piece: _Piece, is_needed: Expr) -> None:
        source, l1 = self._queries, self._queries_l1.advance()
        with self._k.when(is_needed), source.runs(piece.coordinates, piece.rows) as (first, run):
            place, l1_rows = (
                l1[run.start * (32 // l1.dtype.itemsize)],
                align_up(piece.rows.size, FRACTAL_ROWS),
            )
            nd2nz(place, first, run.size, self._form.depth, src_row_pitch=source.pitch, dst_rows=l1_rows)

    def score(self, piece: _Piece, keys: Span) -> None:
        form, rows, depth = self._form, piece.rows.size, Const(self._form.depth)
        queries = Held(self._queries_l1.tensor, align_up(rows, FRACTAL_ROWS), False)
        tile = self._fetch(
            self._keys, piece, keys, depth, by_key=not form.turned[0], is_turned=form.turned[0]
        )
        extents = _Extents(rows, keys.size, depth, form.tile_n, form.depth)
        self._multiply(self._channels.scores, queries, tile, extents, _pitch(form, keys))

    def multiply_values(self, piece: _Piece, keys: Span) -> None:
        form, rows, depth = self._form, piece.rows.size, Const(self._form.value_depth)
        tile = self._fetch(self._values, piece, keys, depth, by_key=form.turned[1], is_turned=form.turned[1])
        l1_rows = align_up(rows, FRACTAL_ROWS)
        weights = Held(self._channels.weights.take(rows, keys.size, l1_rows), l1_rows, False)
        extents = _Extents(rows, depth, keys.size, form.value_depth, form.tile_n)
        self._multiply(self._channels.products, weights, tile, extents, Const(form.sums_width))
        self._channels.weights.give_back()

    def _fetch(
        self, source: Rows, piece: _Piece, keys: Span, depth: Expr, *, by_key: bool, is_turned: bool
    ) -> Held:
        """A tile of the keys or of the values, which has a row for each key or else a column."""
        rows, columns = (keys.size, depth) if by_key else (depth, keys.size)
        first = source.matrix(piece.coordinates)[keys.start * (source.pitch if by_key else 1)]
        l1, l1_rows = self._stream.advance(), self._k.let("l1_rows", align_up(rows, FRACTAL_ROWS))
        nd2nz(l1, first, rows, columns, src_row_pitch=source.pitch, dst_rows=l1_rows)
        return Held(l1, l1_rows, is_turned)

    def _multiply(
        self, channel: SumsChannel, left: Held, right: Held, extents: _Extents, pitch: Expr
    ) -> None:
        k, step = self._k, L0_SLOT_BYTES // CUBE_SIDE // self._form.dtype.itemsize
        m, is_wide = extents.m, extents.most_n > CUBE_SIDE
        with channel.filling(), spans(k, "column", extents.n, CUBE_SIDE, several=is_wide) as columns:
            sums = self._sums.advance()
            with spans(k, "term", extents.k, step, several=extents.most_k > step) as terms:
                load_to_l0(k, a := self._a.advance(), left, Span(Const(0), m), terms, is_split=False)
                load_to_l0(k, b := self._b.advance(), right, columns, terms, is_split=is_wide)
                product = functools.partial(mmad, sums, a, b, maximum(m, 2), columns.size, terms.size)
                accumulate(k, product, m, columns.size, terms.start)
            channel.send(sums, align_up(m, FRACTAL_ROWS), m, columns, pitch)


class _VectorSide:
    def __init__(
        self,
        k: Builder,
        form: ChainForm,
        channels: _Channels,
        bench: Bench,
        inbox: Inbox | None,
        tile_m: Expr,
        band_rows: Expr,
    ) -> None:
        self._k, self._form, self._channels, self._bench, self._inbox = k, form, channels, bench, inbox
        self._tile_m, self._band_rows = tile_m, band_rows
        in_middle = form.formulas.weigh.inputs
        self._ports: dict[str, BandPort] = {}
        for port in form.ports:
            width = form.tile_n if port.name in in_middle else form.sums_width
            slots = 1 if port.is_stored else 2  # results leave once in many steps
            self._ports[port.name] = BandPort(k, bench, port, width, form.axes, form.heads, slots)
        share = tile_m // SUB_BLOCKS
        self._sums = bench.buffer("sums", FLOAT32, share * form.sums_width + OVERRUN, is_odd=True)
        # A VF writes whole registers, so each band has one. Plain calls find all the bands' rows in a run.
        self._band_room = Const(LANES) if k.chip.has_vector_registers else band_rows
        self._entry = ceil_div(share, band_rows) * self._band_room
        # Each step under way has an entry. The one after those is what a piece starts from.
        self._fresh = lag_on(k.chip) + 1
        self._statistics = k.buffer(
            "statistics", FLOAT32, self._entry * (len(_STATISTICS) * (self._fresh + 1))
        )
        with k.on("vector"):
            fresh = self._statistics_at(Const(self._fresh), Const(0))
            duplicate(fresh["peak"], LOWEST, self._entry)
            duplicate(fresh["total"], 0.0, self._entry)
            if form.is_causal:
                self._iota = k.buffer("iota_table", FLOAT32, form.iota_length)
                data_copy_pad(
                    self._iota,
                    k.input("iota", FLOAT32, form.iota_length),
                    form.iota_length * FLOAT32.itemsize,
                )
        if form.is_split:
            self._parts = declare_scratch(k, "parts", FLOAT32, tile_m * (form.sums_width + 2))
            self._part_statistics = Ring(k, "part_statistics", FLOAT32, 2 * LANES, Memory.UB, 2)

    def _statistics_at(self, entry: Expr, first_in_share: Expr, prefix: str = "") -> dict[str, Tensor]:
        start = self._k.let(
            "entry",
            entry * len(_STATISTICS) * self._entry + first_in_share // self._band_rows * self._band_room,
        )
        return {
            f"{prefix}{name}": self._statistics[start + i * self._entry] for i, name in enumerate(_STATISTICS)
        }

    def weigh(self, piece: _Piece, keys: Span, step: Expr, first_reach: Expr, diagonal: Expr) -> None:
        """`first_reach` is the last of these keys that the piece's first row sees."""
        k, form, (scores, weights, _) = self._k, self._form, self._channels
        before = k.let(
            "before",
            select(keys.start == piece.keys.start, self._fresh, (step + self._fresh - 1) % self._fresh),
        )
        pitch, l1_rows = k.let("pitch", _pitch(form, keys)), align_up(piece.rows.size, FRACTAL_ROWS)
        with (
            scores.draining(),
            weights.filling(),
            bands(k, piece.rows.size, self._band_rows) as (band, first),
        ):
            rows = Span(k.let("band_row", piece.rows.start + band.start), band.size)
            places: dict[str, Place] = {"scores": scores.band(band, first, pitch)}
            places |= load_all(self._ports, form.formulas.weigh.inputs, piece.coordinates, rows, keys, pitch)
            after = self._statistics_at(step % self._fresh, first, "next_")
            places |= {**self._statistics_at(before, first), **after, "fade": after["next_fade"]}
            is_inner = keys.size == form.tile_n
            if form.is_causal:
                places |= {
                    "row": self._iota,
                    "column": self._iota,
                    "first_head": to_float(rows.start % form.heads) + 0.5,
                }
                places["edge"] = k.let(
                    "edge", to_float(rows.start // form.heads + diagonal - keys.start) + 0.5
                )
                is_inner = is_inner & (first_reach >= form.tile_n - 1)
            with weights.sending(band, keys.size, pitch, l1_rows) as places["weights"]:
                if not form.is_ragged:
                    self._bench.compute(form.formulas.weigh, places, band.size, form.tile_n)
                    return
                with k.when(is_inner):
                    self._bench.compute(form.formulas.weigh, places, band.size, form.tile_n)
                with k.otherwise():
                    self._bench.compute(
                        form.formulas.weigh_edge, places, band.size, form.tile_n, (keys.size, pitch)
                    )

    def accumulate(self, piece: _Piece, keys: Span, step: Expr) -> None:
        k, form, width = self._k, self._form, self._form.sums_width
        products = self._channels.products
        with products.draining(), bands(k, piece.rows.size, self._band_rows) as (band, first):
            sums = self._sums[first * width]
            places = {"products": products.band(band, first, width), "sums": sums, "next_sums": sums}
            places |= self._statistics_at(step % self._fresh, first)
            with k.when(keys.start == piece.keys.start):
                self._bench.compute(form.formulas.start, places, band.size, width)
            with k.otherwise():
                self._bench.compute(form.formulas.add, places, band.size, width)
        is_last = keys.start + keys.size == piece.keys.start + piece.keys.size
        with k.when(is_last):
            if form.is_split:
                self._store_part(piece, step % self._fresh)
            else:
                self._finish(piece, step % self._fresh)

    def _store_part(self, piece: _Piece, entry: Expr) -> None:
        form, width = self._form, self._form.sums_width
        with bands(self._k, piece.rows.size, self._band_rows) as (band, first):
            part, kept = self._part(piece.number, band), self._statistics_at(entry, first)
            copy_rows(
                part["sums"],
                width,
                self._sums[first * width],
                width,
                band.size,
                form.value_depth,
                is_store=True,
            )
            for name in ("peak", "total"):
                data_copy_pad(part[name], kept[name], band.size * FLOAT32.itemsize)

    def _part(self, number: Expr, band: Span) -> dict[str, Tensor]:
        """Where in GM a band of a piece leaves what it has kept."""
        width, tile_m = self._form.sums_width, self._tile_m
        start = self._parts[number * tile_m * (width + 2)]
        peaks = start[tile_m * width + band.start]
        return {"sums": start[band.start * width], "peak": peaks, "total": peaks[tile_m]}

    def merge(self, piece: _Piece) -> None:
        """Join the parts of the rows of which this is the first piece."""
        k, width = self._k, self._form.sums_width
        assert self._inbox is not None
        with bands(k, piece.rows.size, self._band_rows) as (band, first):
            duplicate(sums := self._sums[first * width], 0.0, band.size * width)
            with k.loop("part", piece.parts) as part:
                stored, loaded = self._part(piece.number + part, band), self._part_statistics.advance()
                places = {
                    "sums": sums,
                    "next_sums": sums,
                    "part_sums": self._inbox.load(stored["sums"], band.size * width),
                }
                for name, place in (("peak", loaded), ("total", loaded[LANES])):
                    data_copy_pad(place, stored[name], band.size * FLOAT32.itemsize)
                    places[f"part_{name}"] = place
                places |= self._statistics_at(select(part == 0, self._fresh, (part + 1) % 2), first)
                places |= self._statistics_at(part % 2, first, "next_")
                self._bench.compute(self._form.formulas.merge, places, band.size, width)
        self._finish(piece, (piece.parts + 1) % 2)

    def _finish(self, piece: _Piece, entry: Expr) -> None:
        k, form, width = self._k, self._form, self._form.sums_width
        at_once = self._band_rows if k.chip.has_vector_registers else Const(LANES)
        for formula, band_rows in (
            (form.formulas.conclude, at_once),
            (form.formulas.finish, self._band_rows),
        ):
            with bands(k, piece.rows.size, band_rows) as (band, first):
                rows = Span(piece.rows.start + band.start, band.size)
                where = piece.coordinates, rows, Span(Const(0), Const(form.value_depth)), width
                outputs = {name: self._ports[name] for name in formula.outputs if name in self._ports}
                places = load_all(self._ports, formula.inputs, *where) | {"sums": self._sums[first * width]}
                places |= self._statistics_at(entry, first) | {
                    name: x.advance() for name, x in outputs.items()
                }
                self._bench.compute(formula, places, band.size, width)
                for port in outputs.values():
                    port.store(*where)
