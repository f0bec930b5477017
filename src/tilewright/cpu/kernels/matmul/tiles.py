"""The outer-product micro-kernel: a tile of sums stays in registers while a and b stream past it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import product as grid
from typing import TypeAlias

from tilewright.cpu.builder import Pointer, Value, Var, convert, reduce_lanes
from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.panels import Format, Span, each_span
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.views import Matrices, Product, row_tiles
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import DType
from tilewright.ir.packing import PANEL_COLUMNS, WORD

# Each row of a tile takes a general register for its address in a, and x86 has few.
_MAX_TILE_ROWS = 8
# Past the head of a row, the hardware has noticed the stream.
_ROW_HEAD_BYTES = 256
_A_AHEAD_BYTES = 2 * CACHE_LINE_BYTES

_Sums: TypeAlias = dict[tuple[int, int], Var[Value]]  # by row and vector
_Prefetcher: TypeAlias = Callable[[Pointer, DType], None]  # is shown each line of b that a tile loads


class Fetch(Enum):
    """What the innermost loop prefetches. A prefetch that is not needed costs it several percent."""

    NOTHING = auto()
    # What lies `b_ahead_bytes` past each load of b. The first tiles wait, and the rest leave memory idle.
    B = auto()
    # b is one packed panel, with `b_ahead_bytes` to a line. The tiles take turns to fetch as much again.
    NEXT_PANEL = auto()
    NEXT_ROWS = auto()  # of a, which have no gaps


def lanes_for(isa: Isa, dtype: DType, elements: int) -> int:
    """Half a vector if that holds so many elements and is still a register."""
    lanes = isa.lanes(dtype)
    return lanes // 2 if 2 * elements <= lanes and isa.vector_bytes > 16 else lanes


def tile_rows(isa: Isa, vectors: int, *, decodes: bool = False) -> int:
    """As many as leave registers for a row of b, an element of a and a temporary. Decoding takes more."""
    return min(4 if decodes else _MAX_TILE_ROWS, (isa.registers - vectors - 2) // vectors)


@dataclass(frozen=True)
class Tiles:
    """Does a `Product` in panels of `vectors` x `lanes` columns. b's rows have no gaps within a panel.

    `b` is the dtype of b's elements or words, or else the format in which it is packed. Where b comes in
    words, a is padded with zeros to match.

    If `ragged`, there is one panel and its last vector is partly used. Where the instruction set has no
    masks for b's dtype, that vector is loaded whole, so b must then be packed.

    Unless the parameter `is_large` is 0, the heads of a's next rows and the tile's place in the result are
    prefetched, whatever else it `fetches`.

    A panel of a large product flushes L1, so there a tile goes in *turns* of a cache line of a. Each turn
    prefetches a later line of a and one row of the result, as all rows at once would stall the loads.
    """

    terms: Terms
    b: DType | Format
    result: DType
    vectors: int
    lanes: int
    ragged: bool
    fetches: Fetch = Fetch.B

    @property
    def sums(self) -> DType:
        return self.terms.sums

    @property
    def decodes(self) -> bool:
        return isinstance(self.b, Format) and self.b.word_terms > self.terms.per_word

    @property
    def _turn_terms(self) -> int | None:
        is_long = self.fetches in (Fetch.NEXT_PANEL, Fetch.NEXT_ROWS)
        has_groups = isinstance(self.b, Format) and self.b.has_scales
        return CACHE_LINE_BYTES // self.terms.a.itemsize if is_long and not has_groups else None

    def emit(self, frame: Frame) -> None:
        b, whole = frame.builder, Product.received(frame)
        is_large = frame.param("is_large").ne(0)
        tallest = tile_rows(b.isa, self.vectors, decodes=self.decodes)
        prefetch = self._prefetcher(frame, whole, tallest)
        with b.loop(0, whole.matrices) as matrix:
            for row, height in row_tiles(whole.rows, tallest):
                a = whole.a.at(matrix=matrix, row=row)
                with b.when(is_large & (self.fetches is not Fetch.NEXT_ROWS)):
                    self._prefetch_rows(a.at(row=height), height, whole.depth)
                starts = [self._start(a.at(row=index).base, whole.depth) for index in range(height)]
                with b.loop(whole.first_column, whole.columns, self.vectors * self.lanes) as column:
                    tile = whole._replace(
                        c=whole.c.at(matrix=matrix, row=row, column=column),
                        home=whole.home.at(matrix=matrix, row=row, column=column),
                        a=a,
                        b=whole.b.at(matrix=matrix),
                        columns=whole.columns - column,
                    )
                    with b.when(is_large & whole.is_final.ne(0)):
                        turns = whole.depth // self._turn_terms if self._turn_terms else 0
                        with b.loop(turns, height) as index:
                            self._prefetch_result(tile, index)
                    sums = self._multiply(frame, tile, column, starts, prefetch)
                    with b.when(whole.has_addend):
                        addend = whole.addend.at(matrix=matrix, row=row, column=column)
                        self._add(tile._replace(addend=addend), sums)
                    self._store(tile, sums)

    def _prefetcher(self, frame: Frame, whole: Product, tallest: int) -> _Prefetcher:
        b, ahead_bytes = frame.builder, frame.param("b_ahead_bytes")

        def along_b(line: Pointer, dtype: DType) -> None:
            if self.fetches is Fetch.B and (self.vectors > 1 or self.decodes):  # else no loads are spare
                for place in self._lines(line + ahead_bytes, dtype):
                    place.prefetch(level=2)

        if self.fetches is not Fetch.NEXT_PANEL:
            return along_b
        lines = whole.depth // (self.b.word_terms if isinstance(self.b, Format) else self.terms.per_word)
        cursor = Var(whole.b.base + lines * ahead_bytes)
        tiles = (whole.rows + (tallest - 1)) // tallest * (PANEL_COLUMNS // (self.vectors * self.lanes))
        pace_bytes = b.minimum((ahead_bytes + tiles - 1) // tiles, CACHE_LINE_BYTES)

        def next_panel(line: Pointer, dtype: DType) -> None:
            cursor.value.prefetch(level=2)
            cursor.value += pace_bytes

        return next_panel

    def _prefetch_rows(self, a: Matrices, height: int, depth: Value) -> None:
        b = depth.builder
        with b.loop(0, b.minimum(depth * self.terms.a.itemsize, _ROW_HEAD_BYTES), CACHE_LINE_BYTES) as offset:
            for row in range(height):
                (a.at(row=row).base + offset).prefetch(level=2)

    def _prefetch_result(self, tile: Product, row: Value) -> None:
        for line in self._lines(tile.home.at(row=row).base, self.result):
            line.prefetch(for_write=True)

    def _start(self, a_row: Pointer, depth: Value) -> Value:
        """What a row's sums start from: 0, less what `Terms.b_word` will add to them."""
        b, terms = depth.builder, self.terms
        zeros = b.const(0, self.sums, self.lanes)
        if not terms.shifts_b(b.isa):
            return zeros
        excess, words = Var(zeros), (depth + (terms.per_word - 1)) // terms.per_word
        with b.loop(0, words, self.lanes) as word:
            vector = (a_row + word * WORD.itemsize).load(terms.word, self.lanes, words - word)
            excess.value = terms.add(excess.value, vector, terms.b_word(zeros))
        return (-reduce_lanes(excess.value, operator.add)).splat(self.lanes)

    def _multiply(
        self, frame: Frame, tile: Product, column: Value, starts: Sequence[Value], prefetch: _Prefetcher
    ) -> _Sums:
        b, terms, vectors = frame.builder, self.terms, range(self.vectors)
        sums = {(row, vector): Var(starts[row]) for row, vector in grid(range(len(starts)), vectors)}
        a_rows = [tile.a.at(row=row).base.opaque() for row in range(len(starts))]
        a_offset = b.var(0)

        def begin_turn(term: Value) -> None:
            if self._turn_terms is None:
                return
            self._prefetch_result(tile, b.minimum(term // self._turn_terms, len(a_rows) - 1))
            for a_row in a_rows:
                (a_row + (a_offset.value + _A_AHEAD_BYTES)).prefetch()
                if self.fetches is Fetch.NEXT_ROWS:
                    (a_row + (a_offset.value + tile.a.row_stride * len(a_rows))).prefetch(level=2)

        def add_term(totals: _Sums, b_vectors: Sequence[Value]) -> None:
            for row, a_row in enumerate(a_rows):
                element = (a_row + a_offset.value).load(terms.word).splat(self.lanes)
                for vector, b_vector in enumerate(b_vectors):
                    totals[row, vector].value = terms.add(totals[row, vector].value, element, b_vector)
            # Hidden from LLVM, which would step each row's address instead.
            a_offset.value = (
                b.pointer_at(a_offset.value + tile.a.column_stride * terms.per_word).opaque().address
            )

        def load(line: Pointer, dtype: DType, is_masked: bool) -> list[Value]:
            prefetch(line, dtype)
            places = (line + vector * self.lanes * dtype.itemsize for vector in vectors)
            return [
                x.load(dtype, self.lanes, self._count(tile, i) if is_masked else None)
                for i, x in enumerate(places)
            ]

        turn_terms = b.as_value(self._turn_terms or tile.depth)
        if isinstance(form := self.b, Format):
            first, dtype = column & PANEL_COLUMNS - 1, WORD if self.decodes else terms.word
            span_terms = frame.param("span_terms") if form.has_scales else turn_terms
            with each_span(form, tile.b.at(column=column - first).base, tile.depth, span_terms) as span:
                begin_turn(span.first)
                self._add_span(span, first, sums, add_term, lambda line: load(line, dtype, False))
            return sums
        b_row = Var(tile.b.at(column=column).base)
        with b.loop(0, tile.depth, turn_terms) as term:
            begin_turn(term)
            with b.loop(0, b.minimum(turn_terms, tile.depth - term), terms.per_word):
                loaded = load(b_row.value, form, b.isa.has_masks(form.itemsize))
                add_term(sums, [terms.b_word(convert(vector, terms.word)) for vector in loaded])
                b_row.value += tile.b.row_stride
        return sums

    def _add_span(
        self,
        span: Span,
        first_column: Value,
        sums: _Sums,
        add_term: Callable[[_Sums, Sequence[Value]], None],
        load: Callable[[Pointer], list[Value]],
    ) -> None:
        b, form = first_column.builder, span.form
        columns = [first_column + vector * self.lanes for vector in range(self.vectors)]
        totals = {x: Var(b.const(0, self.sums, self.lanes)) for x in sums} if form.scales_sums else sums
        with span.lines(first_column) as (term, line):
            if self.decodes:
                factors = [span.factors(x, at, term) for x, at in zip(load(line), columns, strict=True)]
                for b_vectors in zip(*factors, strict=True):
                    add_term(totals, [convert(x, self.sums) for x in b_vectors])
            else:
                add_term(totals, [self.terms.b_word(word) for word in load(line)])
        for (row, vector), total in totals.items() if form.scales_sums else ():
            scales = span.scales(columns[vector], self.lanes)
            sums[row, vector].value = b.fma(total.value, scales, sums[row, vector].value)

    def _add(self, tile: Product, sums: _Sums) -> None:
        for (row, vector), total in sums.items():
            place = tile.addend.at(row=row).base + vector * self.lanes * self.sums.itemsize
            total.value += place.load(self.sums, self.lanes, self._count(tile, vector))

    def _store(self, tile: Product, sums: _Sums) -> None:
        for dtype in tile.c_dtypes(self.sums, self.result):
            for (row, vector), total in sums.items():
                place = tile.c.at(row=row).base + vector * self.lanes * dtype.itemsize
                place.store(convert(total.value, dtype), self._count(tile, vector))

    def _lines(self, row: Pointer, dtype: DType) -> list[Pointer]:
        return [row + at for at in range(0, self.vectors * self.lanes * dtype.itemsize, CACHE_LINE_BYTES)]

    def _count(self, tile: Product, vector: int) -> Value | None:
        """How many lanes of this vector are in use, unless all are."""
        return tile.columns - vector * self.lanes if self.ragged and vector == self.vectors - 1 else None
