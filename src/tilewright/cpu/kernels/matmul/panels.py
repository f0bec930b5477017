"""Reading a packed factor, whose format is `ir/packing.py`: in registers, or a block at a time to scratch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.cpu.builder import Int, Pointer, Value, Var, convert
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.kernel import Param
from tilewright.cpu.kernels.matmul.moves import as_words, place_in_panels
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.views import Matrices, MatrixMove
from tilewright.cpu.machine import CACHE_LINE_BYTES, PAGE_BYTES
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT32, UINT32, DType, unsigned
from tilewright.ir.packing import (
    LINE_BYTES,
    PANEL_COLUMNS,
    SCALE_DTYPE,
    SCALES_BYTES,
    STRIP_COLUMNS,
    WORD,
    Packing,
)

_FRACTION_BITS = 23
_SPAN_LINES = 32  # where there are no groups
_TURN_BYTES = 256
_PAGE_TURNS = PAGE_BYTES // _TURN_BYTES


def leads_bytes(pages: int) -> list[int]:
    """How far ahead a `Lookahead` over so many pages prefetches, for each turn of the page being read."""
    laps = _PAGE_TURNS // pages
    return [
        (1 + page) * PAGE_BYTES + (laps * (pages - 1 - page) + lap - (pages * lap + page)) * _TURN_BYTES
        for lap in range(laps)
        for page in range(pages)
    ]


USUAL_PAGES = 4
MEAN_LEAD_BYTES = sum(leads_bytes(USUAL_PAGES)) // _PAGE_TURNS


@dataclass(frozen=True)
class Format:
    """A packing but for the size of its groups. If it `scales_sums`, codes are multiplied, not elements."""

    dtype: DType
    bits: int
    has_scales: bool
    across: bool
    scales_sums: bool

    @classmethod
    def of(cls, packing: Packing, *, scales_sums: bool) -> "Format":
        return cls(packing.dtype, packing.bits, bool(packing.group), packing.across, scales_sums)

    @property
    def word_terms(self) -> int:
        return 32 // self.bits


def span_params(packing: Packing) -> dict[str, Param]:
    return {"span_terms": packing.group or _SPAN_LINES * packing.word_terms}


class Span(NamedTuple):
    """Some lines of a panel, which hold `depth` terms from `first` on. If there are groups, it is one."""

    form: Format
    start: Pointer
    first: Value
    depth: Value

    @property
    def first_line(self) -> Pointer:
        return self.start + SCALES_BYTES * self.form.has_scales

    @contextmanager
    def lines(self, column: Int, step: int = 1) -> Iterator[tuple[Value, Pointer]]:
        """Loop over them, `step` at a time. Yields a line's first term in the span, and the column's word."""
        place = Var(self.first_line + column * WORD.itemsize)
        with self.depth.builder.loop(0, self.depth, step * self.form.word_terms) as term:
            yield term, place.value
            place.value += step * LINE_BYTES

    def factors(self, words: Value, column: Int, term: Value) -> list[Value]:
        """What is multiplied for each term of a vector of words: an element, or a code as float32."""
        form, words = self.form, words.bitcast(UINT32)
        starts = range(0, 32, form.bits)
        if form.dtype == BFLOAT16 and not form.has_scales:
            return [x.bitcast(FLOAT32) for x in (words << 16, words & 0xFFFF_0000)]
        if not form.has_scales:
            return [convert(words >> at, unsigned(form.bits // 8)).bitcast(form.dtype) for at in starts]
        codes = [_code(words >> at // 16 * 16, at % 16, form.bits) for at in starts]
        if form.scales_sums:
            return codes
        scaled = (x * self.scales(column, words.lanes, term + i) for i, x in enumerate(codes))
        is_exact = form.bits == 4 and form.dtype == BFLOAT16
        return [x if is_exact else convert(x, form.dtype) for x in scaled]

    def scales(self, column: Int, lanes: int, term: Value | None = None) -> Value:
        """`term` counts from the start of the span, and matters only if the scales run across."""
        if term is None or not self.form.across:
            return convert((self.start + column * SCALE_DTYPE.itemsize).load(SCALE_DTYPE, lanes), FLOAT32)
        position = term * (PANEL_COLUMNS // STRIP_COLUMNS) + column // STRIP_COLUMNS
        # A load can broadcast a word, and not half of one.
        with_next = (self.start + position * SCALE_DTYPE.itemsize).load(UINT32)
        return (with_next.splat(lanes) << 16).bitcast(FLOAT32)


@contextmanager
def each_span(form: Format, panel: Pointer, depth: Value, span_terms: Value) -> Iterator[Span]:
    b, start = depth.builder, Var(panel)
    span_bytes = span_terms * (LINE_BYTES // form.word_terms) + SCALES_BYTES * form.has_scales
    with b.loop(0, depth, span_terms) as first:
        yield Span(form, start.value, first, b.minimum(span_terms, depth - first))
        start.value += span_bytes


class Lookahead:
    """Prefetches as fast as a stream is read, though its reader may take that in several passes.

    The hardware keeps only so many lines of one page in flight. So this takes a *turn* of 256 bytes from each
    of the next few pages: of four, the first quarter of the fourth, the second of the third, and so on. On
    Sapphire Rapids that reads a third faster than prefetching at any one distance, and on Zen 5 up to a fifth
    slower. Turns over a single page are one distance.
    """

    def __init__(self, start: Pointer, readings: Value | None = None, leads: Pointer | None = None) -> None:
        """If the stream is read several times over, its prefetches are spread over all those `readings`."""
        self._cursor = Var(start.address & -_TURN_BYTES)
        self._pace = _TURN_BYTES if readings is None else (readings + (_TURN_BYTES - 1)) // readings
        self._leads = leads or start.builder.constants("leads", leads_bytes(USUAL_PAGES))

    @classmethod
    def of(cls, span: Span, readings: Value | None = None, leads: Pointer | None = None) -> "Lookahead":
        """Its lines need not start with a turn, so with the scales it takes one turn more."""
        if span.form.has_scales:
            cls(span.start, leads=leads).advance(_TURN_BYTES)
        return cls(span.start + _TURN_BYTES * span.form.has_scales, readings, leads)

    def advance(self, size_bytes: int) -> None:
        """By a power of two, or by whole turns."""
        b, turn_bytes = self._cursor.value.builder, min(size_bytes, _TURN_BYTES)
        for _ in range(size_bytes // turn_bytes):
            cursor = self._cursor.value
            lead_bytes = self._leads.word(cursor >> 8 & _PAGE_TURNS - 1).load()
            for line in range(0, turn_bytes, CACHE_LINE_BYTES):
                (b.pointer_at(cursor & -turn_bytes) + lead_bytes + line).prefetch(level=2)
            self._cursor.value += (self._pace * turn_bytes + (_TURN_BYTES - 1)) >> 8


def _code(words: Value, start: int, bits: int) -> Value:
    """A signed field, where it lies, becomes the low fraction of a float in which it counts units.

    That takes one logical instruction and one subtraction, where shifts and a conversion would take three.
    """
    unit, half = np.float32(2.0 ** (_FRACTION_BITS - start)), 1 << bits - 1
    biased = (words & (2 * half - 1) << start) ^ (int(unit.view(UINT32)) | half << start)
    return biased.bitcast(FLOAT32) - float(unit + half)


@dataclass(frozen=True)
class Decode:
    """Takes a `MatrixMove` of a packed b to scratch memory, as `Pack` would have taken its elements.

    If the terms are scaled, the region is no deeper than a group.
    """

    terms: Terms
    form: Format

    def emit(self, frame: Frame) -> None:
        b, region, span_terms = frame.builder, MatrixMove.received(frame), frame.param("span_terms")
        with b.loop(0, region.matrices) as matrix, b.loop(0, region.columns, PANEL_COLUMNS) as first_column:
            dst, src = (x.at(matrix=matrix, column=first_column) for x in (region.dst, region.src))
            with each_span(self.form, src.base, region.rows, span_terms) as span:
                columns = b.minimum(region.columns - first_column, PANEL_COLUMNS)
                self._decode(dst.at(row=span.first // self.terms.per_word), span, columns)

    def _decode(self, dst: Matrices, span: Span, columns: Value) -> None:
        b, terms, lookahead = columns.builder, self.terms, Lookahead.of(span)
        lanes = b.isa.lanes(terms.sums)
        with b.loop(0, columns, lanes) as column:
            place = Var(place_in_panels(dst, column, terms.word))

            def put(words: Value) -> None:
                place.value.store(words)
                place.value += dst.row_stride

            if terms.scaled:
                put(span.scales(column, lanes))
            with span.lines(column) as (term, line):
                lookahead.advance(lanes * WORD.itemsize)
                factors = span.factors(line.load(UINT32, lanes), column, term)
                for first in range(0, len(factors), terms.per_word):
                    put(self._words(factors[first : first + terms.per_word]))

    def _words(self, factors: list[Value]) -> Value:
        if self.terms.b == BFLOAT16 != factors[0].dtype:  # it holds them, so nothing is rounded
            low, high = (convert(x, FLOAT32).bitcast(UINT32) for x in factors)
            return (low >> 16 | high & 0xFFFF_0000).bitcast(INT32)
        return as_words([convert(x, self.terms.b) for x in factors])
