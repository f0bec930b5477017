"""A row of a in fixed point, so that byte instructions can multiply it by quantised codes as they lie.

The elements that meet one group of codes share a power of two, their *unit*, and each becomes an integer of
a few signed bytes, its *digits*. Three digits keep 22 bits of the largest element, and two keep 14.

A staged row holds its floats, and then a *record* for every 16 of them: 16 bytes for each digit, lowest
first. From byte 48, a group's first record has the unit, and what each digit's sums start from.
"""

import operator
from dataclasses import dataclass
from itertools import product as grid

from tilewright.cpu.builder import Pointer, Value, Var, convert, reduce_lanes
from tilewright.cpu.builder.dots import add_dot, add_small_dots
from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.panels import Lookahead, Span
from tilewright.cpu.kernels.matmul.views import MatrixMove
from tilewright.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tilewright.ir.packing import GROUP_UNIT, LINE_BYTES

RECORD_TERMS = GROUP_UNIT
_RECORD_BYTES = RECORD_TERMS * FLOAT32.itemsize  # as many as its floats take
STAGED_TERM_BYTES = 2 * FLOAT32.itemsize
_UNIT_OFFSET, _STARTS_OFFSET = 48, 52

_FRACTION_BITS = 23
_ONE, _INFINITY = 0x3F80_0000, 0x7F80_0000
# Between these powers of two, nothing that a group's sums go through can overflow or become subnormal.
_LEAST_PEAK, _GREATEST_PEAK = (_ONE + (power << _FRACTION_BITS) for power in (-100, 100))
# Adding it to a float32 of up to 22 bits leaves the nearest integer in the fraction.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B40_0000


@dataclass(frozen=True)
class Digits:
    count: int
    code_bits: int

    def group_at(self, row: Pointer, depth: Value, first_term: Value) -> Pointer:
        """Its first record."""
        return row + (((depth + (RECORD_TERMS - 1)) & -RECORD_TERMS) + first_term) * FLOAT32.itemsize

    def is_usual(self, group: Pointer) -> Value:
        """A group with NaN, infinity or an extreme magnitude has no unit, and is multiplied as floats."""
        return (group + _UNIT_OFFSET).load(INT32).ne(0)

    def code_offset(self, isa: Isa) -> int:
        """What is added to a code to make it the byte that the instruction takes."""
        return 1 << self.code_bits - 1 if self.code_bits == 4 or isa.dots_unlike_bytes else 0

    def multiply(
        self, group: Pointer, span: Span, column: Value, width: int, lookahead: Lookahead
    ) -> tuple[list[Value], Value]:
        """The group times the codes of `width` columns: vectors of float32, and the unit that they count."""
        b = group.builder
        lanes, lines = b.isa.lanes(INT32), 2  # with more, the prefetches come in bursts, which read slower
        vectors, digits = range(width // lanes), range(self.count)
        starts = [(group + _STARTS_OFFSET + 4 * digit).load(INT32).splat(lanes) for digit in digits]
        sums = {(vector, digit): Var(starts[digit]) for vector, digit in grid(vectors, digits)}
        with span.lines(column, lines) as (term, line):
            lookahead.advance(lines * width * INT32.itemsize)
            record = group + (term & -RECORD_TERMS) * FLOAT32.itemsize + (term & RECORD_TERMS - 1)
            for vector in vectors:
                places = (line + i * LINE_BYTES + vector * b.isa.vector_bytes for i in range(lines))
                codes = [x for place in places for x in self._code_bytes(place.load(INT32, lanes))]
                for digit in digits:
                    places = (record + digit * RECORD_TERMS + 4 * i for i in range(len(codes)))
                    words = [place.load(INT32).splat(lanes) for place in places]
                    sums[vector, digit].value = _add_dots(sums[vector, digit].value, codes, words)
        totals = []
        for vector in vectors:
            total, *higher = (convert(sums[vector, digit].value, FLOAT32) for digit in digits)
            for digit, part in enumerate(higher, 1):
                total = b.fma(part, 256.0**digit, total)
            totals.append(total)
        return totals, (group + _UNIT_OFFSET).load(FLOAT32)

    def _code_bytes(self, words: Value) -> list[Value]:
        """A word of int4 gives two: its even terms, and its odd ones."""
        every_byte = 0x0101_0101
        offsets = words.builder.const(self.code_offset(words.builder.isa) * every_byte, INT32, words.lanes)
        fields = [words] if self.code_bits == 8 else [x & 15 * every_byte for x in (words, words >> 4)]
        return [field ^ offsets for field in fields]

    @property
    def term_order(self) -> list[int]:
        """Of a digit's bytes in a record, which is that of `_code_bytes`."""
        terms = range(RECORD_TERMS)
        return list(terms) if self.code_bits == 8 else sorted(terms, key=lambda term: (term // 8, term % 2))


def _add_dots(total: Value, codes: list[Value], digits: list[Value]) -> Value:
    isa, pairs = total.builder.isa, list(zip(codes, digits, strict=True))
    if not isa.dots_bytes:
        return add_small_dots(total, pairs)
    for pair in pairs:
        total = add_dot(total, *pair, UINT8 if isa.dots_unlike_bytes else INT8)
    return total


@dataclass(frozen=True)
class Digitise:
    """Has the helper `pack` stage a `MatrixMove` as floats, padded to whole records, and adds the records."""

    digits: Digits

    def emit(self, frame: Frame) -> None:
        b, region, group_terms = frame.builder, MatrixMove.received(frame), frame.param("span_terms")
        region.pass_to(frame, "pack")
        with (
            b.loop(0, region.matrices) as matrix,
            b.loop(0, region.rows) as row,
            b.loop(0, region.columns, group_terms) as first,
        ):
            start = region.dst.at(matrix=matrix, row=row).base
            size_bytes = b.minimum(group_terms, region.columns - first) * FLOAT32.itemsize
            group = self.digits.group_at(start, region.columns, first)
            self._write_group(group, start + first * FLOAT32.itemsize, size_bytes)

    def _write_group(self, group: Pointer, floats: Pointer, size_bytes: Value) -> None:
        b, count = group.builder, self.digits.count
        zeros = b.const(0, INT32, RECORD_TERMS)
        peaks = Var(zeros)  # as integers, NaN is greater than any other magnitude
        with b.loop(0, size_bytes, _RECORD_BYTES) as offset:
            peaks.value = b.maximum(peaks.value, (floats + offset).load(INT32, RECORD_TERMS) & 0x7FFF_FFFF)
        peak = reduce_lanes(peaks.value, b.maximum)
        power = b.select(peak.eq(0), _ONE, peak & _INFINITY)
        unit = power - (8 * count - 3 << _FRACTION_BITS)
        per_unit = (2 * _ONE - unit).bitcast(FLOAT32)
        halves = int.from_bytes(b"\x80" * count)
        order = [4 * term + digit for digit in range(4) for term in self.digits.term_order]
        sums = [Var(zeros) for _ in range(count)]
        with b.loop(0, size_bytes, _RECORD_BYTES) as offset:
            rounded = b.fma((floats + offset).load(FLOAT32, RECORD_TERMS), per_unit, _ROUNDER).bitcast(INT32)
            # With 128 added to each signed digit, they are simply the integer's bytes.
            words = (rounded + (halves - _ROUNDER_BITS)) ^ halves
            (group + offset).store(words.bitcast(INT8).shuffle(order))
            for digit, total in enumerate(sums):
                total.value += words << 24 - 8 * digit >> 24
        (group + _UNIT_OFFSET).store(b.select((power >= _LEAST_PEAK) & (power <= _GREATEST_PEAK), unit, 0))
        for digit, total in enumerate(sums):
            excess = reduce_lanes(total.value, operator.add) * self.digits.code_offset(b.isa)
            (group + _STARTS_OFFSET + 4 * digit).store(-excess)
