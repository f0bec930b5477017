"""The outer-product micro-kernel: a tile of sums stays in registers while a and b stream past it."""

from dataclasses import dataclass
from itertools import product as grid
from typing import TypeAlias

from tilewright.cpu.builder import Pointer, Value, Var, convert
from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul.views import Matrices, Product, row_tiles
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import DType

# Each row of a tile takes a general register for its address in a, and x86 has few.
_MAX_TILE_ROWS = 8
# Past the head of a row, the hardware has noticed the stream.
_ROW_HEAD_BYTES = 256

_Sums: TypeAlias = dict[tuple[int, int], Var[Value]]  # by row and vector


def panel_vectors(isa: Isa) -> int:
    """The width of a full tile: 6 x 4 vectors fill 32 registers, and 6 x 2 fill 16."""
    return isa.registers // 8


def panel_columns(isa: Isa, dtype: DType) -> int:
    return panel_vectors(isa) * isa.lanes(dtype)


def lanes_for(isa: Isa, dtype: DType, elements: int) -> int:
    """Half a vector if that holds so many elements and is still a register."""
    lanes = isa.lanes(dtype)
    return lanes // 2 if 2 * elements <= lanes and isa.vector_bytes > 16 else lanes


def tile_rows(isa: Isa, vectors: int) -> int:
    """As many as leave registers for a row of b, an element of a and a temporary."""
    return min(_MAX_TILE_ROWS, (isa.registers - vectors - 2) // vectors)


@dataclass(frozen=True)
class Tiles:
    """Does a `Product` in panels of `vectors` x `lanes` columns. b's rows have no gaps within a panel.

    If `ragged`, there is one panel and its last vector is partly used. Where the instruction set has no
    masks for b's dtype, that vector is loaded whole, so b must then be packed.

    Each load of b prefetches what lies `b_ahead_bytes` past it. Unless the parameter `is_large` is 0, the
    next rows of a and the tile's place in the result are prefetched too.
    """

    sums: DType
    b: DType
    result: DType
    vectors: int
    lanes: int
    ragged: bool

    def emit(self, frame: Frame) -> None:
        b, whole = frame.builder, Product.received(frame)
        ahead_bytes, is_large = frame.param("b_ahead_bytes"), frame.param("is_large").ne(0)
        with b.loop(0, whole.matrices) as matrix:
            for row, height in row_tiles(whole.rows, tile_rows(b.isa, self.vectors)):
                with b.when(is_large):
                    self._prefetch_rows(whole.a.at(matrix=matrix, row=row + height), height, whole.depth)
                with b.loop(0, whole.columns, self.vectors * self.lanes) as column:
                    tile = whole._replace(
                        c=whole.c.at(matrix=matrix, row=row, column=column),
                        a=whole.a.at(matrix=matrix, row=row),
                        b=whole.b.at(matrix=matrix, column=column),
                    )
                    with b.when(is_large & whole.is_final.ne(0)):
                        for index in range(height):
                            for line in self._lines(tile.c.at(row=index).base, self.result):
                                line.prefetch(for_write=True)
                    sums = self._multiply(tile, height, ahead_bytes)
                    with b.when(whole.has_addend):
                        addend = whole.addend.at(matrix=matrix, row=row, column=column)
                        self._add(tile._replace(addend=addend), sums)
                    self._store(tile, sums)

    def _prefetch_rows(self, a: Matrices, height: int, depth: Value) -> None:
        b = depth.builder
        with b.loop(0, b.minimum(depth * self.sums.itemsize, _ROW_HEAD_BYTES), CACHE_LINE_BYTES) as offset:
            for row in range(height):
                (a.at(row=row).base + offset).prefetch(level=2)

    def _multiply(self, tile: Product, height: int, ahead_bytes: Value) -> _Sums:
        b = tile.depth.builder
        zeros = b.const(0, self.sums, self.lanes)
        sums = {place: Var(zeros) for place in grid(range(height), range(self.vectors))}
        a_rows = [tile.a.at(row=row).base.opaque() for row in range(height)]
        masks_b = b.isa.has_masks(self.b.itemsize)
        b_row, a_offset = Var(tile.b.base), b.var(0)
        with b.loop(0, tile.depth):
            if self.vectors > 1:  # narrower tiles have no loads to spare
                for line in self._lines(b_row.value + ahead_bytes, self.b):
                    line.prefetch(level=2)
            b_vectors = []
            for vector in range(self.vectors):
                place = b_row.value + vector * self.lanes * self.b.itemsize
                loaded = place.load(self.b, self.lanes, self._count(tile, vector) if masks_b else None)
                b_vectors.append(convert(loaded, self.sums))
            for row, a_row in enumerate(a_rows):
                element = (a_row + a_offset.value).load(self.sums).splat(self.lanes)
                for vector, b_vector in enumerate(b_vectors):
                    sums[row, vector].value = b.fma(element, b_vector, sums[row, vector].value)
            b_row.value += tile.b.row_stride
            a_offset.value += tile.a.column_stride
        return sums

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
