"""Moving a block between an array and scratch memory, through any map and change of dtype or orientation."""

import operator
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilewright.cpu.builder import Int, Pointer, Value, convert, fold, transpose
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.formulas import Formula, Mapper, each_matrix
from tilewright.cpu.kernels.matmul.views import Matrices, MatrixMove, panel_columns
from tilewright.ir.dtypes import INT32, DType, unsigned

# Which neighbours in a matrix are side by side in memory: those in "rows", those in "columns", or, if it is
# "strided", neither. In a "repeated" matrix, each row is one element over and over.
Order: TypeAlias = Literal["rows", "repeated", "columns", "strided"]


def as_words(terms: Sequence[Value]) -> Value:
    """A word in each lane, which holds that lane of every vector."""
    if len(terms) == 1:
        return terms[0]
    itemsize = terms[0].dtype.itemsize
    fields = (convert(term.bitcast(unsigned(itemsize)), INT32) for term in terms)
    return fold([field << 8 * itemsize * position for position, field in enumerate(fields)], operator.or_)


def place_in_panels(matrix: Matrices, column: Value, word: DType) -> Pointer:
    within_panel = column & (panel_columns(column.builder.isa, word) - 1)
    return matrix.at(column=column - within_panel).base + within_panel * word.itemsize


@dataclass(frozen=True)
class _Lines:
    """One matrix of an array, turned so that vectors run along its rows, which are called lines."""

    matrix: Matrices
    count: Value
    length: Value
    mapped: Mapper


@dataclass(frozen=True)
class Pack:
    """A `MatrixMove` from an array to scratch memory, where it lies by rows in whole vectors of words.

    A word is one element of `dtype`, or `per_word` neighbours: those in a row if `words_in_rows`, else those
    in a column. The padding is zero. Unless the parameter `transposes` is 0, all of this is said of the
    matrix's transpose.
    """

    dtype: DType
    array: DType
    order: Order
    lanes: int
    per_word: int = 1
    words_in_rows: bool = False
    formula: Formula | None = None

    def emit(self, frame: Frame) -> None:
        b, region = frame.builder, MatrixMove.received(frame)
        flips = frame.param("transposes").ne(0)
        rows = b.select(flips, region.columns, region.rows)
        columns = b.select(flips, region.rows, region.columns)
        dst, src = (view.transposed.where(flips, view) for view in (region.dst, region.src))
        if self.words_in_rows:  # its stride is for an element, as in an array
            dst = dst._replace(column_stride=dst.column_stride * self.per_word)
        with each_matrix(frame, region, self.formula) as (matrix, mapped):
            one = src.at(matrix=matrix)
            if self.order == "columns":
                self._transpose(dst.at(matrix=matrix), _Lines(one.transposed, columns, rows, mapped))
            else:
                self._copy(dst.at(matrix=matrix), _Lines(one, rows, columns, mapped))

    @property
    def _word_shape(self) -> tuple[int, int]:
        """How many lines a word spans, and how many elements of each."""
        return (1, self.per_word) if self.words_in_rows != (self.order == "columns") else (self.per_word, 1)

    def _copy(self, dst: Matrices, src: _Lines) -> None:
        b, (height, width) = src.count.builder, self._word_shape
        full = src.length & -(self.lanes * width)
        with b.loop(0, src.count, height) as line:

            def move(start: Value, count: Value | None) -> None:
                words = self._words(src, line, start, count, may_end=height > 1)
                place_in_panels(dst.at(row=line // height), start // width, words.dtype).store(words)

            with b.loop(0, full, self.lanes * width) as start:
                move(start, None)
            with b.when(full < src.length):
                move(full, src.length - full)

    def _transpose(self, dst: Matrices, src: _Lines) -> None:
        b, lanes, (height, width) = src.count.builder, self.lanes, self._word_shape
        with b.loop(0, src.count, lanes * height) as line, b.loop(0, src.length, lanes * width) as start:
            count = src.length - start
            for full in b.either((src.count - line >= lanes * height) & (count >= lanes * width)):
                vectors = [
                    self._words(src, line + index * height, start, None if full else count, may_end=not full)
                    for index in range(lanes)
                ]
                first = place_in_panels(dst.at(row=start // width), line // height, vectors[0].dtype)
                for index, vector in enumerate(transpose(vectors)):
                    with nullcontext() if full else b.when(count > index * width):
                        (first + dst.row_stride * index).store(vector)

    def _words(self, src: _Lines, line: Value, start: Value, count: Value | None, *, may_end: bool) -> Value:
        """A vector of words. If the lines `may_end`, those past the last read as zero."""
        b, (height, width), vectors = line.builder, self._word_shape, []
        for wanted in (line + index for index in range(height)):
            there = b.minimum(wanted, src.count - 1) if may_end else wanted
            vector = self._load(src, there, start, self.lanes * width, count)
            vectors.append(b.select(wanted < src.count, vector, 0) if may_end else vector)
        return vectors[0].bitcast(INT32) if width > 1 else as_words(vectors)

    def _load(self, src: _Lines, line: Value, start: Value, lanes: int, count: Value | None) -> Value:
        b, row = line.builder, src.matrix.at(row=line)
        is_dense = self.order in ("rows", "columns")
        if is_dense:
            place = row._replace(base=row.base + start * self.array.itemsize)
            if count is None:
                place.prefetch_below(lanes * self.array.itemsize, lanes if self.order == "columns" else 8)
            loaded = place.base.load(self.array, lanes, count)
        elif self.order == "repeated":
            loaded = row.base.load(self.array).splat(lanes)
        else:
            loaded = row.at(column=start).base.gather(self.array, lanes, row.column_stride, count)
        vector = convert(src.mapped(loaded, line, start, count), self.dtype)
        if count is None or (is_dense and self.formula is None):
            return vector
        return b.select(b.first_lanes(count, lanes), vector, 0)


@dataclass(frozen=True)
class Unpack:
    """Takes a `MatrixMove` of finished sums from scratch memory to an array, through the epilogue.

    Unless the parameter `transposes` is 0, the sums are stored by columns, and `order` is that of the
    array's transpose. Vectors are `unroll` registers wide where there is room, so that their work overlaps.
    """

    sums: DType
    array: DType
    order: Order
    lanes: int
    formula: Formula | None = None
    unroll: int = 1

    def emit(self, frame: Frame) -> None:
        b, region, lanes = frame.builder, MatrixMove.received(frame), self.lanes
        flips = frame.param("transposes").ne(0)
        rows = b.select(flips, region.columns, region.rows)
        columns = b.select(flips, region.rows, region.columns)
        with each_matrix(frame, region, self.formula) as (matrix, mapped):
            dst, src = (x.transposed.where(flips, x).at(matrix=matrix) for x in (region.dst, region.src))
            if self.order != "columns":
                with b.loop(0, rows) as row:
                    self._store_line(_Lines(dst, rows, columns, mapped), row, src.at(row=row).base, 0)
                return
            # A few vectors of each line are turned at a time, so that they can be stored together.
            length, pitch_bytes = lanes * self.unroll, lanes * self.unroll * self.sums.itemsize
            turned = b.stack(lanes * pitch_bytes)
            with b.loop(0, rows, length) as first, b.loop(0, columns, lanes) as column:
                stop = b.minimum(first + length, rows)
                with b.loop(first, stop, lanes) as row:
                    places = (
                        src.at(row=b.minimum(row + i, rows - 1), column=column).base for i in range(lanes)
                    )
                    for index, vector in enumerate(transpose([x.load(self.sums, lanes) for x in places])):
                        (turned + index * pitch_bytes + (row - first) * self.sums.itemsize).store(vector)
                with b.loop(column, b.minimum(column + lanes, columns)) as line:
                    sums = turned + (line - column) * pitch_bytes - first * self.sums.itemsize
                    self._store_line(_Lines(dst.transposed, columns, stop, mapped), line, sums, first)

    def _store_line(self, dst: _Lines, line: Value, sums: Pointer, first: Int) -> None:
        b, row = line.builder, dst.matrix.at(row=line)

        def move(start: Value, lanes: int, count: Value | None) -> None:
            total = (sums + start * self.sums.itemsize).load(self.sums, lanes)
            result = convert(dst.mapped(total, line, start, count), self.array)
            if self.order == "strided":
                row.at(column=start).base.scatter(result, row.column_stride, count)
                return
            place = row._replace(base=row.base + start * self.array.itemsize)
            if count is None:
                place.prefetch_below(lanes * self.array.itemsize)
            place.base.store(result, count)

        wide = self.lanes * self.unroll
        full = dst.length & -wide
        with b.loop(first, full, wide) as start:
            move(start, wide, None)
        with b.loop(full, dst.length, self.lanes) as start:
            move(start, self.lanes, dst.length - start)
