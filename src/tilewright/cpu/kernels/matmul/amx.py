"""The micro-kernel for the matrix unit: 32 x 32 sums stay in four registers, and a and b pass in four."""

from dataclasses import dataclass
from itertools import product as grid

from tilewright.cpu.builder import Pointer, Value, Var, convert
from tilewright.cpu.builder.matrices import MATRIX_ROW_BYTES, MATRIX_ROWS, MatrixUnit
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.panels import MEAN_LEAD_BYTES, Lookahead
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.views import Matrices, Product
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT32, DType
from tilewright.ir.integers import ceil_div
from tilewright.ir.packing import PANEL_COLUMNS, WORD

TILE_SIDE = 2 * MATRIX_ROWS
MAX_ROW_BYTES = 2048  # of a
# A strip of such rows stays in L1, and leaves room for b to pass through.
BEST_ROW_BYTES = 1024

_TILE_ROW_BYTES = 2 * MATRIX_ROW_BYTES
_STRIP_PITCH_BYTES = MAX_ROW_BYTES + CACHE_LINE_BYTES
_A, _B = 4, 6  # the first registers of each. Those of the sums come before
_DRAIN_COST = 300  # from a tile's last product until its sums can be read
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")


@dataclass(frozen=True)
class MatrixTiles:
    """Does a `Product` whose b is words in panels. a's rows have no gaps, and at most `MAX_ROW_BYTES`.

    Each *strip* of 32 rows of a is first copied to the stack, which aligns it and pads it to whole *steps*:
    the terms that one instruction takes. Unless the parameter `b_is_far` is 0, the first strip prefetches
    each next panel of b. Unless `is_large` is, so are the next strip and the tile's place in the result.
    """

    terms: Terms
    result: DType

    @property
    def step_terms(self) -> int:
        return MATRIX_ROW_BYTES // self.terms.b.itemsize

    @property
    def _step_bytes(self) -> int:
        return MATRIX_ROW_BYTES * self.terms.pieces

    def cost(self, rows: int, columns: int, depth: int) -> float:
        steps, pieces = ceil_div(depth, self.step_terms), self.terms.pieces
        products = 2 * ceil_div(rows, MATRIX_ROWS) * steps * pieces
        waits = ceil_div(rows, TILE_SIDE) * _DRAIN_COST * (2 if depth % self.step_terms else 1)
        tiles_cost = products * costs.MATRIX_PRODUCT + waits + 3 * rows * costs.STORE
        return ceil_div(columns, TILE_SIDE) * tiles_cost + rows * steps * costs.STORE * pieces**3

    def emit(self, frame: Frame) -> None:
        b, whole, terms = frame.builder, Product.received(frame), self.terms
        unit, is_large, b_is_far = MatrixUnit(b), frame.param("is_large").ne(0), frame.param("b_is_far").ne(0)
        strip, sums = b.stack(TILE_SIDE * _STRIP_PITCH_BYTES), b.stack(TILE_SIDE * _TILE_ROW_BYTES)
        with b.loop(0, whole.matrices) as matrix, b.loop(0, whole.rows, TILE_SIDE) as row:
            a, rows = whole.a.at(matrix=matrix, row=row), b.minimum(whole.rows - row, TILE_SIDE)
            self._fill_strip(strip, a, rows, whole.depth)
            with b.loop(0, whole.columns, TILE_SIDE) as column:
                within_panel = column & PANEL_COLUMNS - 1
                panel = whole.b.at(matrix=matrix, column=column - within_panel)
                words = panel._replace(base=panel.base + within_panel * WORD.itemsize)
                tile = whole.at(matrix=matrix, row=row, column=column)
                tile = tile._replace(
                    b=words.at(row=int(terms.scaled)), rows=rows, columns=b.minimum(tile.columns, TILE_SIDE)
                )
                with b.when(is_large & whole.is_final.ne(0)), b.loop(0, rows) as index:
                    for offset in range(0, TILE_SIDE * self.result.itemsize, CACHE_LINE_BYTES):
                        (tile.c.at(row=index).base + offset).prefetch(for_write=True)
                # Of the two tiles of a panel, each prefetches half of the next.
                half_bytes = whole.depth * terms.b.itemsize * within_panel
                next_b = (
                    Lookahead(panel.at(column=PANEL_COLUMNS).base + half_bytes - MEAN_LEAD_BYTES),
                    b_is_far & row.eq(0),
                )
                next_a = (a.at(row=TILE_SIDE + (column >> 3)), is_large & (column < 8 * TILE_SIDE))
                self._multiply(unit, tile, strip, sums, next_a, next_b)
                scales = words.base.load(FLOAT32, TILE_SIDE, tile.columns) if terms.scaled else None
                tile.finish(sums, _TILE_ROW_BYTES, terms.sums, self.result, TILE_SIDE, scales)

    def _fill_strip(self, strip: Pointer, a: Matrices, rows: Value, depth: Value) -> None:
        b, dtype, lanes = strip.builder, self.terms.a, self.step_terms
        full = depth & -lanes
        with b.loop(0, rows) as row:

            def copy(term: Value, count: Value | None) -> None:
                vector = (a.at(row=row).base + term * dtype.itemsize).load(dtype, lanes, count)
                place = strip + row * _STRIP_PITCH_BYTES + term * dtype.itemsize
                for index, piece in enumerate(_pieces(vector) if self.terms.pieces > 1 else [vector]):
                    (place + index * MATRIX_ROW_BYTES).store(piece)

            with b.loop(0, full, lanes) as term:
                copy(term, None)
            with b.when(full < depth):
                copy(full, depth - full)

    def _multiply(
        self,
        unit: MatrixUnit,
        tile: Product,
        strip: Pointer,
        sums: Pointer,
        next_a: tuple[Matrices, Value],
        next_b: tuple[Lookahead, Value],
    ) -> None:
        """Rows past the tile's last hold rubbish, and columns past it repeat others. Neither is used."""
        b, terms = strip.builder, self.terms
        padded = b.stack(MATRIX_ROWS * _TILE_ROW_BYTES)
        for is_tall in b.either(tile.rows > MATRIX_ROWS):
            halves = range(1 + is_tall)
            for register in range(2 * len(halves)):
                unit.zero(register)
            with b.loop(0, (tile.depth + (self.step_terms - 1)) // self.step_terms) as step:
                b_halves, b_stride = self._b_step(tile, step, padded)
                a_step = strip + step * self._step_bytes
                for piece, i, j in grid(range(terms.pieces), halves, range(2)):
                    if j == 0:
                        rows = a_step + i * MATRIX_ROWS * _STRIP_PITCH_BYTES + piece * MATRIX_ROW_BYTES
                        unit.load(_A + i, rows, _STRIP_PITCH_BYTES)
                    if piece == i == 0:
                        unit.load(_B + j, b_halves[j], b_stride, keeps=False)
                    unit.multiply(2 * i + j, _A + i, _B + j, terms.a, terms.b)
                with b.when(next_a[1]):
                    for row, offset in grid(range(4), range(0, self._step_bytes, CACHE_LINE_BYTES)):
                        (next_a[0].at(row=row).base + step * self._step_bytes + offset).prefetch(level=2)
                with b.when(next_b[1]):
                    next_b[0].advance(MATRIX_ROWS * _TILE_ROW_BYTES)
            for i, j in grid(halves, range(2)):
                place = sums + i * MATRIX_ROWS * _TILE_ROW_BYTES + j * MATRIX_ROW_BYTES
                unit.store(2 * i + j, place, _TILE_ROW_BYTES)

    def _b_step(self, tile: Product, step: Value, padded: Pointer) -> tuple[list[Pointer], Value]:
        """Where its two halves start, and their stride. A step in which b ends is copied to `padded`."""
        b, per_word = step.builder, self.terms.per_word
        start, stride = Var(tile.b.at(row=step * MATRIX_ROWS).base), Var(tile.b.row_stride)
        lines = (tile.depth + (per_word - 1)) // per_word - step * MATRIX_ROWS
        with b.when(lines < MATRIX_ROWS, likely=False):
            with b.loop(0, MATRIX_ROWS) as line:
                words = (start.value + line * stride.value).load(
                    INT32, TILE_SIDE, b.select(line < lines, tile.columns, 0)
                )
                (padded + line * _TILE_ROW_BYTES).store(words)
            start.value, stride.value = padded, b.const(_TILE_ROW_BYTES)
        second = start.value + b.select(tile.columns > MATRIX_ROWS, MATRIX_ROW_BYTES, 0)
        return [start.value, second], stride.value


def _pieces(singles: Value) -> list[Value]:
    """Two bfloat16 whose sum is within 2^-17 of each float32. An infinity goes to the second, not to both."""
    high = convert(singles.builder.clamp(singles, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16), BFLOAT16)
    return [high, convert(singles - convert(high, FLOAT32), BFLOAT16)]
