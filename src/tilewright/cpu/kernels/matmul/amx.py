"""The micro-kernel for the matrix unit: 32 x 32 sums stay in four registers, and a and b pass in four."""

from dataclasses import dataclass
from itertools import product as grid

from tilewright.cpu.builder import Pointer, Value, Var, convert
from tilewright.cpu.builder.matrices import MATRIX_ROW_BYTES, MATRIX_ROWS, MatrixUnit
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.moves import place_in_panels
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
_B_STEP_BYTES = MATRIX_ROWS * _TILE_ROW_BYTES
_STRIP_PITCH_BYTES = MAX_ROW_BYTES + CACHE_LINE_BYTES
_CROWDED_STRIDE_BYTES = 2048
_A, _B = 4, 6  # the first registers of each. Those of the sums come before
_DRAIN_COST = 300  # from a tile's last product until its sums can be read
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")


@dataclass(frozen=True)
class MatrixTiles:
    """Does a `Product` whose b is words in panels. a's rows have no gaps, and at most `MAX_ROW_BYTES`.

    Each *strip* of 32 rows of a meets all of b. If need be it is first copied, to align it and to pad it to
    whole *steps*: the terms that one instruction takes.

    Unless the parameter `b_is_far` is 0, the first strip prefetches each next panel of b. Unless `is_large`
    is, the next strip and the tile's place in the result are prefetched.
    """

    terms: Terms
    result: DType

    @property
    def step_terms(self) -> int:
        return MATRIX_ROW_BYTES // self.terms.b.itemsize

    def cost(self, rows: int, columns: int, depth: int) -> float:
        steps, pieces = ceil_div(depth, self.step_terms), self.terms.pieces
        products = 2 * ceil_div(rows, MATRIX_ROWS) * steps * pieces
        waits = ceil_div(rows, TILE_SIDE) * _DRAIN_COST * (2 if depth % self.step_terms else 1)
        tiles_cost = products * costs.MATRIX_PRODUCT + waits + 3 * rows * costs.STORE
        return ceil_div(columns, TILE_SIDE) * tiles_cost + rows * steps * costs.STORE * pieces**3

    def emit(self, frame: Frame) -> None:
        b, whole = frame.builder, Product.received(frame)
        strip = _Strip(frame, self)
        with b.loop(0, whole.matrices) as matrix, b.loop(0, whole.rows, TILE_SIDE) as row:
            product = whole.at(matrix=matrix, row=row, column=0)._replace(
                a=whole.a.at(matrix=matrix, row=row),
                b=whole.b.at(matrix=matrix),
                rows=b.minimum(whole.rows - row, TILE_SIDE),
            )
            strip.start(product)
            # Each tile is finished after the next has been started, so that the vector units need not wait.
            with b.loop(0, whole.columns + TILE_SIDE, TILE_SIDE) as column:
                with b.when(column < whole.columns):
                    strip.multiply(product, column, is_first=row.eq(0))
                with b.when(column > 0):
                    strip.finish(product, column - TILE_SIDE)


class _Strip:
    """Rows past the product's last hold rubbish, and columns past its last repeat others. Neither is used."""

    def __init__(self, frame: Frame, routine: MatrixTiles) -> None:
        b = self._builder = frame.builder
        self._terms, self._result, self._step_terms = routine.terms, routine.result, routine.step_terms
        self._step_bytes = MATRIX_ROW_BYTES * routine.terms.pieces
        self._is_large, self._b_is_far = (frame.param(name).ne(0) for name in ("is_large", "b_is_far"))
        self._unit = MatrixUnit(b)
        self._rows = b.stack(TILE_SIDE * _STRIP_PITCH_BYTES)
        self._sums = b.stack(2 * TILE_SIDE * _TILE_ROW_BYTES)
        self._padded_b = b.stack(_B_STEP_BYTES)

    def start(self, product: Product) -> None:
        """Use a's rows where they lie if they are aligned, whole, and spread over all of L1's sets."""
        b, a = self._builder, product.a
        rests = (a.base.address | a.row_stride) % CACHE_LINE_BYTES, product.rows % MATRIX_ROWS
        is_whole = (rests[0] | rests[1] | product.depth % self._step_terms).eq(0)
        is_crowded = (a.row_stride % _CROWDED_STRIDE_BYTES).eq(0) & (product.columns > PANEL_COLUMNS)
        is_in_place = is_whole & ~is_crowded & (self._terms.pieces == 1)
        self._a = a.where(is_in_place, a._replace(base=self._rows, row_stride=b.const(_STRIP_PITCH_BYTES)))
        with b.when(~is_in_place):
            self._copy(product)

    def _copy(self, product: Product) -> None:
        b, dtype, lanes = self._builder, self._terms.a, self._step_terms
        full = product.depth & -lanes
        with b.loop(0, product.rows) as row:

            def copy(term: Value, count: Value | None) -> None:
                vector = (product.a.at(row=row).base + term * dtype.itemsize).load(dtype, lanes, count)
                place = self._rows + row * _STRIP_PITCH_BYTES + term * dtype.itemsize
                for index, piece in enumerate(_pieces(vector) if self._terms.pieces > 1 else [vector]):
                    (place + index * MATRIX_ROW_BYTES).store(piece)

            with b.loop(0, full, lanes) as term:
                copy(term, None)
            with b.when(full < product.depth):
                copy(full, product.depth - full)

    def multiply(self, product: Product, column: Value, *, is_first: Value) -> None:
        b, unit, tile = self._builder, self._unit, self._tile(product, column)
        in_stack = tile.c._replace(base=self._sums_of(column), row_stride=b.const(_TILE_ROW_BYTES))
        sums = tile.c.where(self._stores_c(tile), in_stack)
        # Of the two tiles of a panel, each prefetches half of the next.
        half_bytes = tile.depth * self._terms.b.itemsize * (column & TILE_SIDE)
        next_panel = product.b.at(column=(column & -PANEL_COLUMNS) + PANEL_COLUMNS).base
        lookahead = Lookahead(next_panel + half_bytes - MEAN_LEAD_BYTES)
        next_rows = [x * TILE_SIDE // product.columns for x in (column, column + tile.columns)]
        for is_tall in b.either(tile.rows > MATRIX_ROWS):
            quarters = [(i, j) for j in range(2) for i in range(1 + is_tall)]
            for loads in b.either(self._loads_addend(tile)):
                for i, j in quarters:
                    if loads:
                        unit.load(2 * i + j, _quarter(tile.addend, i, j), tile.addend.row_stride, keeps=False)
                    else:
                        unit.zero(2 * i + j)
            with b.loop(0, (tile.depth + (self._step_terms - 1)) // self._step_terms) as step:
                self._add_step(tile, step, quarters)
                with b.when(self._is_large):
                    self._prefetch(tile, next_rows, step)
                with b.when(self._b_is_far & is_first):
                    lookahead.advance(_B_STEP_BYTES)
            for i, j in quarters:
                unit.store(2 * i + j, _quarter(sums, i, j), sums.row_stride)

    def finish(self, product: Product, column: Value) -> None:
        b, terms, tile = self._builder, self._terms, self._tile(product, column)
        with b.when(~self._stores_c(tile)):
            no_addend = tile.addend._replace(base=b.pointer_at(0))
            tile = tile._replace(addend=no_addend.where(self._loads_addend(tile), tile.addend))
            scales = tile.b.at(row=-1).base.load(FLOAT32, TILE_SIDE, tile.columns) if terms.scaled else None
            tile.finish(self._sums_of(column), _TILE_ROW_BYTES, terms.sums, self._result, TILE_SIDE, scales)

    def _tile(self, product: Product, column: Value) -> Product:
        tile, words = product.at(matrix=0, row=0, column=column), product.b.at(row=int(self._terms.scaled))
        return tile._replace(
            b=words._replace(base=place_in_panels(words, column, WORD)),
            columns=self._builder.minimum(tile.columns, TILE_SIDE),
        )

    def _sums_of(self, column: Value) -> Pointer:
        return self._sums + (column & TILE_SIDE) * _TILE_ROW_BYTES

    def _loads_addend(self, tile: Product) -> Value:
        """Blocks are whole tiles, so how they are cut never changes the order of the sums."""
        return self._is_plain(tile) & tile.has_addend

    def _stores_c(self, tile: Product) -> Value:
        return self._is_plain(tile) & (tile.is_final.eq(0) | (self._result == self._terms.sums))

    def _is_plain(self, tile: Product) -> Value:
        """Whether the registers that are used hold just its sums, as they are."""
        return (tile.rows % MATRIX_ROWS).eq(0) & tile.columns.eq(TILE_SIDE) & (not self._terms.scaled)

    def _add_step(self, tile: Product, step: Value, quarters: list[tuple[int, int]]) -> None:
        """Loads go first, in the order in which the last step freed their registers: a tenth quicker."""
        unit, terms = self._unit, self._terms
        b_halves, b_stride = self._b_step(tile, step)
        unit.load(_B, b_halves[0], b_stride, keeps=False)
        for piece in range(terms.pieces):
            for i in range(len(quarters) // 2):
                unit.load(_A + i, _quarter(self._a, i, piece) + step * self._step_bytes, self._a.row_stride)
            if piece == 0:
                unit.load(_B + 1, b_halves[1], b_stride, keeps=False)
            for i, j in quarters:
                unit.multiply(2 * i + j, _A + i, _B + j, terms.a, terms.b)

    def _b_step(self, tile: Product, step: Value) -> tuple[list[Pointer], Value]:
        """Where its two halves start, and their stride. A step in which b ends is first padded."""
        b, per_word = self._builder, self._terms.per_word
        start, stride = Var(tile.b.at(row=step * MATRIX_ROWS).base), Var(tile.b.row_stride)
        lines = (tile.depth + (per_word - 1)) // per_word - step * MATRIX_ROWS
        with b.when(lines < MATRIX_ROWS, likely=False):
            with b.loop(0, MATRIX_ROWS) as line:
                count = b.select(line < lines, tile.columns, 0)
                words = (start.value + line * stride.value).load(INT32, TILE_SIDE, count)
                (self._padded_b + line * _TILE_ROW_BYTES).store(words)
            start.value, stride.value = self._padded_b, b.const(_TILE_ROW_BYTES)
        second = start.value + b.select(tile.columns > MATRIX_ROWS, MATRIX_ROW_BYTES, 0)
        return [start.value, second], stride.value

    def _prefetch(self, tile: Product, next_rows: list[Value], step: Value) -> None:
        """This step of the tile's share of the next strip, and four rows of the result."""
        b = self._builder
        with b.loop(next_rows[0], next_rows[1]) as row:
            for offset in range(0, self._step_bytes, CACHE_LINE_BYTES):
                (tile.a.at(row=TILE_SIDE + row).base + step * self._step_bytes + offset).prefetch(level=2)
        with b.when(tile.is_final.ne(0) & (step < 8)):
            for index, offset in grid(
                range(4), range(0, TILE_SIDE * self._result.itemsize, CACHE_LINE_BYTES)
            ):
                (tile.c.at(row=4 * step + index).base + offset).prefetch(for_write=True)


def _quarter(matrix: Matrices, i: int, j: int) -> Pointer:
    return matrix.at(row=i * MATRIX_ROWS).base + j * MATRIX_ROW_BYTES


def _pieces(singles: Value) -> list[Value]:
    """Two bfloat16 whose sum is within 2^-17 of each float32. An infinity goes to the second, not to both."""
    high = convert(singles.builder.clamp(singles, -_LARGEST_BFLOAT16, _LARGEST_BFLOAT16), BFLOAT16)
    return [high, convert(singles - convert(high, FLOAT32), BFLOAT16)]
