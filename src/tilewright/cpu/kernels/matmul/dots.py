"""The inner-product micro-kernel: vectors run along k, so a transposed b is read where it lies."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cpu.builder import (
    Int,
    Pointer,
    Value,
    Var,
    concatenate,
    convert,
    fold,
    interleave,
    reduce_lanes,
)
from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.views import Product, row_tiles
from tilewright.cpu.machine import PAGE_BYTES
from tilewright.ir.dtypes import DType

DOT_COLUMNS = 4


def dot_rows(isa: Isa) -> int:
    return isa.registers // (2 * DOT_COLUMNS)


@dataclass(frozen=True)
class Dots:
    """Does a `Product` in which a's rows and b's columns have no gaps. It goes through b once."""

    sums: DType
    b: DType
    result: DType
    columns: int  # of a tile: 1 or DOT_COLUMNS
    prefetches: bool

    def emit(self, frame: Frame) -> None:
        b, whole = frame.builder, Product.received(frame)
        # Memory is busy only with about a page on its way, so short columns are fetched several tiles ahead.
        tile_bytes = b.maximum(whole.depth, 1) * (self.columns * self.b.itemsize)
        ahead_bytes = whole.b.column_stride * self.columns * b.maximum(b.const(PAGE_BYTES) // tile_bytes, 1)
        with b.loop(0, whole.matrices) as matrix, b.loop(0, whole.columns, self.columns) as column:
            count = whole.columns - column if self.columns > 1 else None
            # Past the last column, the last is done again and not stored.
            b_columns = [
                whole.b.at(matrix=matrix, column=b.minimum(column + index, whole.columns - 1)).base
                for index in range(self.columns)
            ]
            for row, height in row_tiles(whole.rows, dot_rows(b.isa)):
                a_rows = [whole.a.at(matrix=matrix, row=row + index).base for index in range(height)]
                totals = [Var(_sum_each(x)) for x in self._multiply(whole, a_rows, b_columns, ahead_bytes)]
                with b.when(whole.has_addend):
                    for index, total in enumerate(totals):
                        place = whole.addend.at(matrix=matrix, row=row + index, column=column).base
                        total.value += place.load(self.sums, self.columns, count)
                for dtype in whole.c_dtypes(self.sums, self.result):
                    for index, total in enumerate(totals):
                        place = whole.c.at(matrix=matrix, row=row + index, column=column).base
                        place.store(convert(total.value, dtype), count)

    def _multiply(
        self, whole: Product, a_rows: Sequence[Pointer], b_columns: Sequence[Pointer], ahead_bytes: Value
    ) -> list[list[Value]]:
        """For each row and column, a vector whose lanes add up to their dot product."""
        b = whole.depth.builder
        lanes, terms = b.isa.lanes(self.sums), Terms.plain(self.sums)
        sums = [[Var(b.const(0, self.sums, lanes)) for _ in b_columns] for _ in a_rows]

        def step(k: Int, count: Value | None) -> None:
            a_vectors = [(row + k * self.sums.itemsize).load(self.sums, lanes, count) for row in a_rows]
            for index, column in enumerate(b_columns):
                place = column + k * self.b.itemsize
                b_vector = convert(place.load(self.b, lanes, count), self.sums)
                if self.prefetches:
                    (place + ahead_bytes).prefetch(level=2)
                for row_sums, a_vector in zip(sums, a_vectors, strict=True):
                    row_sums[index].value = terms.add(row_sums[index].value, a_vector, b_vector)

        full = whole.depth & -lanes
        with b.loop(0, full, lanes) as k:
            step(k, None)
        with b.when(full < whole.depth):
            step(full, whole.depth - full)
        return [[total.value for total in row_sums] for row_sums in sums]


def _sum_each(vectors: Sequence[Value]) -> Value:
    """A lane for each of one or four vectors, holding the sum of its lanes."""
    if len(vectors) == 1:
        return reduce_lanes(vectors[0], operator.add)
    lanes = vectors[0].lanes
    block = min(lanes, DOT_COLUMNS)

    def add_halves(first: Value, second: Value, unit: int) -> Value:
        low, high = interleave(first, second, unit, block)
        return low + high

    pairs = [add_halves(vectors[index], vectors[index + 1], 1) for index in (0, 2)]
    if lanes < DOT_COLUMNS:
        return concatenate(pairs)
    mixed = add_halves(pairs[0], pairs[1], 2)
    return fold([mixed.shuffle(range(lane, lane + block)) for lane in range(0, lanes, block)], operator.add)
