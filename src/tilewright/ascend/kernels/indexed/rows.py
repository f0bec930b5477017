"""A copy for each picked row, whose address the scalar unit works out. Cores share out the picks.

The other side moves a tile of rows at once. A row may be as short as one element, so this takes any gather.
In a scatter, the last of several picks of one place must win. Each core therefore checks all indices in its
vector unit first, and strikes out those of its own picks that a later one would overwrite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, KIB, Chip
from tilewright.ascend.ir import expr
from tilewright.ascend.ir.expr import Expr, align_up, as_int, select, to_float
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.words import deal, unravel
from tilewright.ascend.kernels.indexed import checking
from tilewright.ascend.kernels.indexed.checking import VectorChecker, load_indices, read_pick, report
from tilewright.ascend.kernels.indexed.picks import DST, FIRST_INDEX, SRC, Layouts, Operands, Picks, Signature
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa import vector
from tilewright.ascend.language.isa.dma import MAX_ROWS, data_copy_pad, max_gm_gap_bytes
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.scalar import get_value, set_value
from tilewright.ascend.launch import Launch
from tilewright.ir.axes import Axis, trips
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32, INT32, INT64
from tilewright.ir.integers import ceil_div, round_down, round_up
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import at_most, maximum, minimum, same, typical

_TILE_BYTES = 16 * KIB
"""From this size on, a copy runs at about its peak."""
_GOOD_LINES = 16
_KEY_BYTES = 16
"""Of UB, for each pick of a scatter: its index, its key and a temporary."""
_KEPT, _STRUCK_OUT = -1.0, -2.0
"""What replaces the key of a pick once it has been judged. No key equals either."""


class _Structure(NamedTuple):
    chip: Chip
    signature: Signature
    line_position: int
    """Of the loop across a tile's rows. In a scatter it is the last that moves an index."""
    is_scatter: bool


def tile_bytes(chip: Chip) -> int:
    return min(_TILE_BYTES, round_down(chip.ub_bytes // 8, BLOCK_BYTES))


def most_sifted_picks(chip: Chip) -> int:
    room = (chip.ub_bytes - 2 * tile_bytes(chip) - KIB) // _KEY_BYTES
    return min(round_down(room, LANES), checking.MOST_VECTOR_INDICES)


def picking_axes(picks: Picks) -> list[Axis]:
    """Those along which a scatter may come to one place twice."""
    return [axis for axis in picks.axes if same(axis.strides[DST], 0)]


def require_siftable(picks: Picks, chip: Chip) -> None:
    """What no layout of the indices would mend."""
    if picks.combiner is not None:
        raise Ineligible("values are combined, which takes them in order")
    if picks.places > checking.MOST_VECTOR_PLACES:
        raise Ineligible("a float32 cannot number the places")
    if trips(picking_axes(picks)) > most_sifted_picks(chip):
        raise Ineligible(f"UB holds the keys of {most_sifted_picks(chip)} picks")


def is_dense_index(picks: Picks, operand: int) -> bool:
    axes, dtype = picking_axes(picks), picks.views[operand].dtype
    layout = Layout(tuple(x.extent for x in axes), tuple(x.strides[operand] for x in axes), dtype)
    return dtype in checking.VECTOR_INDEX_DTYPES and layout.is_dense


def plan_rows(picks: Picks, chip: Chip) -> AscendKernel:
    loops, run = picks.rows
    if picks.is_scatter:
        require_siftable(picks, chip)
        if not all(is_dense_index(picks, operand) for operand in range(FIRST_INDEX, len(picks.views))):
            raise Ineligible("the indices are not dense int32 or int64")
        first = picking_axes(picks) or [picks.unit_axis]
        loops, position = first + [axis for axis in loops if not same(axis.strides[DST], 0)], len(first) - 1
    else:
        loops = loops or [picks.unit_axis]
        position = max(reversed(range(len(loops))), key=lambda n: min(typical(loops[n].extent), _GOOD_LINES))
    row_bytes, line = run * picks.item_bytes, loops[position]
    chunk_bytes = minimum(row_bytes, tile_bytes(chip))
    others = trips(loops) // line.extent * ceil_div(row_bytes, chunk_bytes)
    lines = minimum(minimum(tile_bytes(chip) // round_up(chunk_bytes, BLOCK_BYTES), MAX_ROWS), line.extent)
    lines = minimum(lines, maximum(trips(loops) // chip.vector_cores, 1))
    gap_bytes = line.strides[SRC if picks.is_scatter else DST] - chunk_bytes
    if not (at_most(0, gap_bytes) and at_most(gap_bytes, max_gm_gap_bytes(chip))):
        lines = 1
    layouts = Layouts(picks, loops)
    launch = Launch(
        _build(_Structure(chip, layouts.signature, position, picks.is_scatter)),
        minimum(chip.vector_cores, others * ceil_div(line.extent, lines)),
        **layouts.tiling,
        row_words=row_bytes // picks.word_bytes,
        chunk_words=chunk_bytes // picks.word_bytes,
        lines=lines,
    )
    note = "a copy moves each picked row" + ", unless a later pick overwrites it" * picks.is_scatter
    template = "scatter_rows" if picks.is_scatter else "gather_rows"
    return layouts.kernel(template, launch, {"row_bytes": row_bytes, "tile_rows": lines}, note)


@functools.lru_cache(maxsize=256)
def _build(structure: _Structure) -> Program:
    with Builder("scatter_rows" if structure.is_scatter else "gather_rows", structure.chip) as k:
        kernel = _RowMover(k, structure)
        (kernel.scatter if structure.is_scatter else kernel.gather)()
    return k.build()


class _Rows(NamedTuple):
    """The tile at hand."""

    corner: list[Expr]
    lines: Expr
    start: Expr
    size_bytes: Expr
    """Where its part of each row starts, in words, and how long that is."""
    buffer: Tensor


class _RowMover:
    def __init__(self, k: Builder, structure: _Structure) -> None:
        self._k, self._position = k, structure.line_position
        self._operands = operands = Operands(k, structure.signature)
        self._row_words, self._chunk_words = k.param("row_words"), k.param("chunk_words")
        self._lines = k.param("lines")
        word = structure.signature.dtypes[DST]
        self._word_bytes = word.itemsize
        self._buffer = k.buffer("rows", word, tile_bytes(k.chip) // word.itemsize, slots=2)
        self._counts = [*operands.extents, k.let("chunks", expr.ceil_div(self._row_words, self._chunk_words))]
        self._line_extent = operands.extents[self._position]
        self._counts[self._position] = k.let("line_tiles", expr.ceil_div(self._line_extent, self._lines))
        self._first, self._stop = deal(k, k.let("tiles", math.prod(self._counts, start=as_int(1))))

    def gather(self) -> None:
        k, operands = self._k, self._operands
        bad_count = k.var("bad_count")
        with k.loop("tile", self._first, self._stop) as tile:
            rows = self._enter(tile)
            with k.loop("line", rows.lines) as line:
                pick = read_pick(k, operands, coordinates := self._of_line(rows, line))
                k.assign(bad_count, bad_count + pick.is_bad)
                source = operands.at(SRC, coordinates)[pick.offset + rows.start]
                data_copy_pad(self._row(rows, line), source, rows.size_bytes)
            dst, gap = operands.at(DST, rows.corner)[rows.start], self._gap(DST, rows)
            data_copy_pad(dst, rows.buffer, rows.size_bytes, block_count=rows.lines, dst_stride=gap)
        report(k, operands, bad_count > 0)

    def scatter(self) -> None:
        k, operands = self._k, self._operands
        keys, is_bad = self._sift()
        report(k, operands, is_bad)
        with k.loop("tile", self._first, select(is_bad, self._first, self._stop)) as tile:
            rows = self._enter(tile)
            src, gap = operands.at(SRC, rows.corner)[rows.start], self._gap(SRC, rows)
            data_copy_pad(rows.buffer, src, rows.size_bytes, block_count=rows.lines, src_stride=gap)
            with k.loop("line", rows.lines) as line:
                coordinates = self._of_line(rows, line)
                pick = read_pick(k, operands, coordinates)
                is_kept = get_value(keys[self._pick_number(coordinates)], "verdict") > _STRUCK_OUT
                dst = operands.at(DST, coordinates)[pick.offset + rows.start]
                data_copy_pad(dst, self._row(rows, line), rows.size_bytes, block_count=is_kept)

    def _sift(self) -> tuple[Tensor, Expr]:
        """A buffer with the verdict on each of this core's picks, and whether any index at all is bad."""
        k, operands, checker = self._k, self._operands, VectorChecker(self._k)
        count = math.prod(operands.extents[: self._position + 1], start=as_int(1))
        room = align_up(count, LANES)
        loaded, keys = k.buffer("loaded", INT64, room), k.buffer("keys", FLOAT32, room)
        positions, scratch = loaded.view(FLOAT32), k.buffer("scratch", FLOAT32, room)
        duplicate(keys, _KEPT, room)
        duplicate(keys, 0.0, count)
        axes = zip(operands.index_extents, operands.signature.wraps, strict=True)
        for operand, (extent, wraps) in enumerate(axes, FIRST_INDEX):
            duplicate(loaded.view(INT32), 0, 2 * room)
            indices = loaded.view(operands.signature.dtypes[operand])
            load_indices(indices, operands.at(operand, ()), count)
            checker.positions(positions, indices, scratch, room, extent, wraps=wraps)
            vector.muls(keys, keys, to_float(extent), count)
            vector.add(keys, keys, positions, count)
        is_bad = k.let("is_bad", checker.has_seen_bad())
        first = k.let("first_pick", self._pick_number(self._enter(self._first).corner))
        last = self._enter(self._stop - 1)
        with k.when(first > 0):
            duplicate(keys, _KEPT, first)
        with k.loop("pick", first, self._pick_number(last.corner) + last.lines) as pick:
            key = get_value(keys[pick], "key")
            set_value(keys[pick], _KEPT)
            set_value(keys[pick], select(checker.holds(keys, key, scratch, room), _STRUCK_OUT, _KEPT))
        return keys, is_bad

    def _pick_number(self, coordinates: Sequence[Expr]) -> Expr:
        number = as_int(0)
        for coordinate, extent in zip(
            coordinates[: self._position + 1], self._operands.extents, strict=False
        ):
            number = number * extent + coordinate
        return number

    def _enter(self, tile: Expr) -> _Rows:
        k = self._k
        *corner, chunk = unravel(k, tile, self._counts)
        corner[self._position] = first_line = k.let("first_line", corner[self._position] * self._lines)
        start = k.let("start", chunk * self._chunk_words)
        count = k.let("count", expr.minimum(self._lines, self._line_extent - first_line))
        words = expr.minimum(self._chunk_words, self._row_words - start)
        size_bytes = k.let("size_bytes", words * self._word_bytes)
        return _Rows(corner, count, start, size_bytes, self._buffer.slot(tile))

    def _of_line(self, rows: _Rows, line: Expr) -> list[Expr]:
        return [x + line if position == self._position else x for position, x in enumerate(rows.corner)]

    def _row(self, rows: _Rows, line: Expr) -> Tensor:
        return rows.buffer[line * (align_up(rows.size_bytes, BLOCK_BYTES) // self._word_bytes)]

    def _gap(self, operand: int, rows: _Rows) -> Expr:
        stride_bytes = self._operands.strides[operand][self._position] * self._word_bytes
        return select(rows.lines > 1, stride_bytes - rows.size_bytes, 0)
