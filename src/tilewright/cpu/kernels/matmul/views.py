"""What the loop over blocks passes to its helpers: views of matrices, and the extents of one block."""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.cpu.builder import Int, Pointer, Value
from tilewright.cpu.kernels.frame import Frame
from tilewright.ir.dtypes import INT64, DType


class Matrices(NamedTuple):
    """Matrices in an array or in scratch memory. Strides are in bytes.

    Packed matrices may be cut into panels of columns. Their `column_stride` then leads only to the first
    column of a panel, and the rest of the panel's row follows that without gaps.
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

    def where(self, condition: Value, otherwise: "Matrices") -> "Matrices":
        b = self.base.builder
        base = b.pointer_at(b.select(condition, self.base.address, otherwise.base.address))
        return Matrices(
            base, *(b.select(condition, x, y) for x, y in zip(self[1:], otherwise[1:], strict=True))
        )


class Region(NamedTuple):
    """Matrices to take from `src` to `dst`."""

    dst: Matrices
    src: Matrices
    matrices: Value
    rows: Value
    columns: Value

    def pass_to(self, frame: Frame, helper: str) -> None:
        frame.call(helper, [*self.dst, *self.src, *self[2:]])

    @classmethod
    def received(cls, frame: Frame) -> "Region":
        return cls(Matrices.received(frame, 0), Matrices.received(frame, 1), *_numbers(frame, 2, 3))


class Product(NamedTuple):
    """c = a @ b + addend, for each of several matrices.

    `a` and `addend` have the dtype of the sums. So has `c`, unless `is_final` is non-zero: then it is the
    result itself. The rows of `c` and `addend` have no gaps. `addend` may be `c` itself, or null.
    """

    c: Matrices
    a: Matrices
    b: Matrices
    addend: Matrices
    matrices: Value
    rows: Value
    columns: Value
    depth: Value
    is_final: Value

    def pass_to(self, frame: Frame, helper: str) -> None:
        frame.call(helper, [*self.c, *self.a, *self.b, *self.addend, *self[4:]])

    @classmethod
    def received(cls, frame: Frame) -> "Product":
        c, a, b, addend = (Matrices.received(frame, position) for position in range(4))
        return cls(c, a, b, addend, *_numbers(frame, 4, 5))

    @property
    def has_addend(self) -> Value:
        return self.addend.base.address.ne(0)

    def c_dtypes(self, sums: DType, result: DType) -> Iterator[DType]:
        """Build a loop's body once for each dtype that `c` may have."""
        if sums == result:
            yield sums
            return
        for is_final in self.is_final.builder.either(self.is_final.ne(0)):
            yield result if is_final else sums


def row_tiles(rows: Value, tallest: int) -> Iterator[tuple[Value, int]]:
    """Build a loop's body for each tile height: the tallest while it fits, then powers of two.

    Yields the tile's first row and its height.
    """
    b = rows.builder
    row = b.var(0)
    for height in (tallest, *(height for height in (4, 2, 1) if height < tallest)):
        with b.loop_while(lambda: row.value + height <= rows):  # noqa: B023 (it is called at once)
            yield row.value, height
            row.value += height


def count_row_tiles(rows: int, tallest: int) -> int:
    return rows // tallest + (rows % tallest).bit_count()


def _numbers(frame: Frame, views_before: int, count: int) -> list[Value]:
    return [frame.scalar(views_before * len(Matrices._fields) + index, INT64) for index in range(count)]
