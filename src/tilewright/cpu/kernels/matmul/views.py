"""What the loop over blocks passes to its helpers: views of matrices, and the extents of one block."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tilewright.cpu.builder import Int, Pointer, Value, convert
from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import INT64, DType

MAX_PANEL_VECTORS = 4


def panel_vectors(isa: Isa) -> int:
    """The width of a full tile: 6 x 4 vectors fill 32 registers, and 6 x 2 fill 16."""
    return isa.registers // 8


def panel_columns(isa: Isa, dtype: DType) -> int:
    return panel_vectors(isa) * isa.lanes(dtype)


class Matrices(NamedTuple):
    """Matrices in an array or in scratch memory. Strides are in bytes.

    Packed matrices may be cut into panels of columns. Their `column_stride` then leads only to the first
    column of a panel, and the rest of the panel's row follows that without gaps. Where b's
    terms come in words, its `row_stride` leads to the next word.
    """

    base: Pointer
    matrix_stride: Value
    row_stride: Value
    column_stride: Value

    @classmethod
    def received(cls, frame: Frame, position: int) -> "Matrices":
        """The view at this position among a helper's leading arguments."""
        first = position * len(cls._fields)
        return cls(frame.operand(first), *(frame.scalar(first + word, INT64) for word in (1, 2, 3)))

    @classmethod
    def with_strides(cls, base: Pointer, table: Pointer) -> "Matrices":
        return cls(base, *(table.word(index).load() for index in range(3)))

    def at(self, *, matrix: Int = 0, row: Int = 0, column: Int = 0) -> "Matrices":
        """The view that starts there."""
        base = self.base
        for index, stride in zip((matrix, row, column), self[1:], strict=True):
            if isinstance(index, Value) or index:
                base += stride * index
        return self._replace(base=base)

    @property
    def transposed(self) -> "Matrices":
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)

    def prefetch_below(self, size_bytes: int, rows: int = 4) -> None:
        """A block's rows are too short for the hardware to get ahead of."""
        for offset in range(0, size_bytes, CACHE_LINE_BYTES):
            (self.base + self.row_stride * rows + offset).prefetch(level=2)

    def where(self, condition: Value, otherwise: "Matrices") -> "Matrices":
        b = self.base.builder
        base = b.pointer_at(b.select(condition, self.base.address, otherwise.base.address))
        return Matrices(
            base, *(b.select(condition, x, y) for x, y in zip(self[1:], otherwise[1:], strict=True))
        )


class Origin(NamedTuple):
    """Where a block lies in its operand, by which a map finds its other views."""

    operands: Pointer  # the launch's
    number: Value  # of the first matrix, counting through the whole batch
    row: Value
    column: Value


class MatrixMove(NamedTuple):
    """Matrices to take from `src` to `dst`."""

    dst: Matrices
    src: Matrices
    matrices: Value
    rows: Value
    columns: Value
    origin: Origin

    def pass_to(self, frame: Frame, helper: str) -> None:
        frame.call(helper, [*self.dst, *self.src, self.matrices, self.rows, self.columns, *self.origin])

    @classmethod
    def received(cls, frame: Frame) -> "MatrixMove":
        matrices, rows, columns, operands, *place = _numbers(frame, 2, 7)
        origin = Origin(frame.builder.pointer_at(operands), *place)
        return cls(Matrices.received(frame, 0), Matrices.received(frame, 1), matrices, rows, columns, origin)


class Product(NamedTuple):
    """c = a @ b + addend, for each of several matrices, from `first_column` up to `columns`.

    `addend` has the dtype of the sums. So has `c`, unless `is_final` is non-zero: then it is the
    result itself. The rows of `c` and `addend` have no gaps. `addend` may be `c` itself, or null.
    `home` is only for prefetching: where the result will go, if `c` is a stop on its way.
    """

    c: Matrices
    a: Matrices
    b: Matrices
    addend: Matrices
    home: Matrices
    matrices: Value
    rows: Value
    columns: Value
    depth: Value
    is_final: Value
    first_column: Int = 0

    def multiply(self, frame: Frame, name: str) -> None:
        """Whole panels go to the helper `name`. The rest go to one of those for an edge, by its width."""
        b = frame.builder
        full = self.columns & -frame.param(f"{name}_panel")
        with b.when(full > 0):
            self._replace(columns=full).pass_to(frame, name)
        with b.when(full < self.columns):
            vectors = (self.columns - full - 1) // frame.param(f"{name}_lanes")
            for index in range(MAX_PANEL_VECTORS):
                with b.when(vectors.eq(index)):
                    self._replace(first_column=full).pass_to(frame, f"{name}_edge{index}")

    def pass_to(self, frame: Frame, helper: str) -> None:
        views = (word for view in self[:5] for word in view)
        frame.call(helper, [*views, *map(frame.builder.as_value, self[5:])])

    @classmethod
    def received(cls, frame: Frame) -> "Product":
        c, a, b, addend, home = (Matrices.received(frame, position) for position in range(5))
        return cls(c, a, b, addend, home, *_numbers(frame, 5, 6))

    @property
    def has_addend(self) -> Value:
        return self.addend.base.address.ne(0)

    def at(self, *, matrix: Int, row: Int, column: Int) -> "Product":
        """With the result and the addend from there on. The factors stay."""
        c, addend = (x.at(matrix=matrix, row=row, column=column) for x in (self.c, self.addend))
        return self._replace(
            c=c, addend=addend.where(self.has_addend, self.addend), columns=self.columns - column
        )

    def finish(
        self,
        totals: Pointer,
        pitch_bytes: int,
        sums: DType,
        result: DType,
        lanes: int,
        scales: Value | None = None,
    ) -> None:
        """For one matrix: c = totals * scales + addend, where the rows of `totals` are whole vectors."""
        b = totals.builder
        for dtype in self.c_dtypes(sums, result):
            for has_addend in b.either(self.has_addend):
                with b.loop(0, self.columns, lanes) as column, b.loop(0, self.rows) as row:
                    offset_bytes, count = column * sums.itemsize, self.columns - column
                    total = (totals + row * pitch_bytes + offset_bytes).load(sums, lanes)
                    if scales is not None:
                        total *= scales
                    if has_addend:
                        total += (self.addend.at(row=row).base + offset_bytes).load(sums, lanes, count)
                    (self.c.at(row=row).base + column * dtype.itemsize).store(convert(total, dtype), count)

    def c_dtypes(self, sums: DType, result: DType) -> Iterator[DType]:
        """Build a loop's body once for each dtype that `c` may have."""
        if sums == result:
            yield sums
            return
        for is_final in self.is_final.builder.either(self.is_final.ne(0)):
            yield result if is_final else sums


def row_tiles(rows: Value, tallest: int) -> Iterator[tuple[Value, int]]:
    """Build a loop's body for each tile height: the tallest while it fits, then powers of two.

    Yields the tile's first row and its height. A tile of 2 waits for its loads, so 8 rows are never 6 and 2.
    """
    b = rows.builder
    row = b.var(0)

    def fits(height: int) -> Value:
        left = rows - row.value
        return (left >= height) & left.ne(8) if height == 6 else left >= height

    for height in (tallest, *(height for height in (4, 2, 1) if height < tallest)):
        with b.loop_while(partial(fits, height)):
            yield row.value, height
            row.value += height


def count_row_tiles(rows: int, tallest: int) -> int:
    return rows // tallest + (rows % tallest).bit_count()


def _numbers(frame: Frame, views_before: int, count: int) -> list[Value]:
    return [frame.scalar(views_before * len(Matrices._fields) + index, INT64) for index in range(count)]
