"""Moving a block between an array and scratch memory, with any change of dtype and orientation."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tilewright.cpu.builder import Int, Pointer, Value, convert, transpose
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.tiles import panel_columns
from tilewright.cpu.kernels.matmul.views import Matrices, Region
from tilewright.ir.dtypes import DType

# Which neighbours in a matrix are side by side in memory: those in "rows", those in "columns", or, if it is
# "strided", neither. In a "repeated" matrix, each row is one element over and over.
Order: TypeAlias = Literal["rows", "repeated", "columns", "strided"]

_PREFETCH_ROWS = 8


@dataclass(frozen=True)
class Pack:
    """Takes a `Region` from an array to scratch memory, where it is stored by rows in whole vectors.

    Unless the parameter `transposes` is 0, it is stored by columns, and `order` is that of its transpose.
    """

    sums: DType
    array: DType
    order: Order
    lanes: int

    def emit(self, frame: Frame) -> None:
        b, region = frame.builder, Region.received(frame)
        flips = frame.param("transposes").ne(0)
        rows = b.select(flips, region.columns, region.rows)
        columns = b.select(flips, region.rows, region.columns)
        dst, src = (view.transposed.where(flips, view) for view in (region.dst, region.src))
        with b.loop(0, region.matrices) as matrix:
            one = Region(dst.at(matrix=matrix), src.at(matrix=matrix), b.const(1), rows, columns)
            if self.order == "columns":
                self._transpose(one)
            else:
                self._copy(one)

    def _copy(self, region: Region) -> None:
        b, lanes = region.rows.builder, self.lanes
        full = region.columns & -lanes
        with b.loop(0, region.rows) as row:
            dst, src = region.dst.at(row=row), region.src.at(row=row)
            with b.loop(0, full, lanes) as column:
                self._place(dst, column).store(self._load(src, column, lanes, None))
            with b.when(full < region.columns):
                self._place(dst, full).store(self._load(src, full, lanes, region.columns - full))

    def _load(self, src: Matrices, column: Value, lanes: int, count: Value | None) -> Value:
        if self.order == "repeated":
            return convert(src.base.load(self.array), self.sums).splat(lanes)
        if self.order == "strided":
            loaded = src.at(column=column).base.gather(self.array, lanes, src.column_stride, count)
        else:
            place = src.base + column * self.array.itemsize
            (place + src.row_stride * _PREFETCH_ROWS).prefetch(level=2)
            loaded = place.load(self.array, lanes, count)
        return convert(loaded, self.sums)

    def _transpose(self, region: Region) -> None:
        b, lanes = region.rows.builder, self.lanes
        with b.loop(0, region.columns, lanes) as column, b.loop(0, region.rows, lanes) as row:
            src = region.src.at(column=column).base + row * self.array.itemsize
            dst = self._place(region.dst.at(row=row), column)
            rows, columns = region.rows - row, region.columns - column
            for full in b.either((rows >= lanes) & (columns >= lanes)):
                places = _lines(src, region.src.column_stride, lanes, None if full else columns)
                vectors = [
                    convert(x.load(self.array, lanes, None if full else rows), self.sums) for x in places
                ]
                if full:
                    for place in places:
                        (place + region.src.column_stride * lanes).prefetch(level=2)
                for index, vector in enumerate(transpose(vectors)):
                    with nullcontext() if full else b.when(rows > index):
                        (dst + region.dst.row_stride * index).store(vector)

    def _place(self, dst: Matrices, column: Value) -> Pointer:
        within_panel = column & (panel_columns(column.builder.isa, self.sums) - 1)
        return dst.at(column=column - within_panel).base + within_panel * self.sums.itemsize


@dataclass(frozen=True)
class Unpack:
    """Takes a `Region` of finished sums from scratch memory to an array whose rows have gaps."""

    sums: DType
    array: DType
    order: Order
    lanes: int

    def emit(self, frame: Frame) -> None:
        b, region, lanes = frame.builder, Region.received(frame), self.lanes
        with (
            b.loop(0, region.matrices) as matrix,
            b.loop(0, region.rows, lanes if self.order == "columns" else 1) as row,
            b.loop(0, region.columns, lanes) as column,
        ):
            dst, src = (view.at(matrix=matrix, row=row, column=column) for view in (region.dst, region.src))
            rows, columns = region.rows - row, region.columns - column
            if self.order != "columns":
                result = convert(src.base.load(self.sums, lanes), self.array)
                dst.base.scatter(result, dst.column_stride, columns)
            else:
                vectors = [x.load(self.sums, lanes) for x in _lines(src.base, src.row_stride, lanes, rows)]
                results = [convert(vector, self.array) for vector in transpose(vectors)]
                for full in b.either(rows >= lanes):
                    for index, result in enumerate(results):
                        with b.when(columns > index):
                            dst.at(column=index).base.store(result, None if full else rows)


def _lines(first: Pointer, stride_bytes: Int, lanes: int, count: Value | None) -> list[Pointer]:
    """Where a tile's lines start. Those past `count` repeat the last."""
    b = first.builder
    return [first + stride_bytes * (i if count is None else b.minimum(count - 1, i)) for i in range(lanes)]
