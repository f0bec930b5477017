"""Reading a packed factor, whose format is `ir/packing.py`: in registers, or a block at a time to scratch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tilewright.cpu.builder import Pointer, Value, Var, convert
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.moves import as_words, place_in_panels
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.views import Matrices, Region
from tilewright.ir.dtypes import FLOAT32, UINT32, DType, unsigned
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
_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class Format:
    """A packing but for the size of its groups, which is the parameter `group`."""

    dtype: DType
    bits: int
    has_scales: bool
    across: bool

    @classmethod
    def of(cls, packing: Packing) -> "Format":
        return cls(packing.dtype, packing.bits, bool(packing.group), packing.across)

    @property
    def word_terms(self) -> int:
        return 32 // self.bits


class Panel:
    """A walk down some neighbouring vectors of one panel. `matrix` starts at a panel and at a group."""

    def __init__(self, frame: Frame, form: Format, matrix: Matrices, column: Value, lanes: int) -> None:
        self._frame, self._form, self._lanes = frame, form, lanes
        self._column = column & PANEL_COLUMNS - 1
        self._next = Var(matrix.at(column=column - self._column).base)
        self._scales = self._next.value

    @contextmanager
    def groups(self, depth: Value) -> Iterator[tuple[Value, Value]]:
        """Yields the first term of each group and its number of terms. Without scales, all are one group."""
        b = depth.builder
        if not self._form.has_scales:
            yield b.const(0), depth
            return
        with b.loop(0, depth, group := self._frame.param("group")) as first:
            self._scales = self._next.value
            self._next.value += SCALES_BYTES
            yield first, b.minimum(group, depth - first)

    def next_line(self) -> Pointer:
        line = self._next.value
        self._next.value += LINE_BYTES
        return line + self._column * WORD.itemsize

    def fields(self, words: Value) -> list[Value]:
        """The terms in a vector of words: elements, or codes as float32."""
        form, words = self._form, words.bitcast(UINT32)
        starts = range(0, 32, form.bits)
        if not form.has_scales:
            return [convert(words >> at, unsigned(form.bits // 8)).bitcast(form.dtype) for at in starts]
        return [_code(words >> at // 16 * 16, at % 16, form.bits) for at in starts]

    def scales(self, vector: int, term: Value | None = None) -> Value:
        """`term` counts from the start of the group, and matters only if the scales run across."""
        column = self._column + vector * self._lanes
        if term is None or not self._form.across:
            return convert(
                (self._scales + column * SCALE_DTYPE.itemsize).load(SCALE_DTYPE, self._lanes), FLOAT32
            )
        position = term * (PANEL_COLUMNS // STRIP_COLUMNS) + column // STRIP_COLUMNS
        # A load can broadcast a word, and not half of one.
        with_next = (self._scales + position * SCALE_DTYPE.itemsize).load(UINT32)
        return (with_next.splat(self._lanes) << 16).bitcast(FLOAT32)


def _code(words: Value, start: int, bits: int) -> Value:
    """A signed field, where it lies, becomes the low fraction of a float in which it counts units.

    That takes one logical instruction and one subtraction, where shifts and a conversion would take three.
    """
    unit, half = np.float32(2.0 ** (_FRACTION_BITS - start)), 1 << bits - 1
    biased = (words & (2 * half - 1) << start) ^ (int(unit.view(UINT32)) | half << start)
    return biased.bitcast(FLOAT32) - float(unit + half)


@dataclass(frozen=True)
class Decode:
    """Takes a `Region` of a packed b to scratch memory, as `Pack` would have taken its elements."""

    terms: Terms
    form: Format

    def emit(self, frame: Frame) -> None:
        b, region, form, terms = frame.builder, Region.received(frame), self.form, self.terms
        lanes = b.isa.lanes(terms.sums)
        with b.loop(0, region.matrices) as matrix, b.loop(0, region.columns, lanes) as column:
            dst = region.dst.at(matrix=matrix)
            panel = Panel(frame, form, region.src.at(matrix=matrix), column, lanes)
            place = Var(place_in_panels(dst, column, terms.word))
            with panel.groups(region.rows) as (_, count), b.loop(0, count, form.word_terms) as term:
                (line := panel.next_line() + _PREFETCH_BYTES).prefetch(level=2)
                fields = panel.fields((line - _PREFETCH_BYTES).load(UINT32, lanes))
                if form.has_scales:
                    fields = [
                        convert(x * panel.scales(0, term + i), form.dtype) for i, x in enumerate(fields)
                    ]
                fields = [convert(field, terms.b) for field in fields]
                for first in range(0, len(fields), terms.per_word):
                    place.value.store(as_words(fields[first : first + terms.per_word]))
                    place.value += dst.row_stride
