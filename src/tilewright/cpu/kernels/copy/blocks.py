"""The routine of a blocked transposition.

The copy is seen as a batch of matrices. A *row* is contiguous in the source, and a *column* in the
destination. Each may span several axes, so where they start comes from tables that are filled per block.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.cpu.builder import Int, Pointer, Value
from tilewright.cpu.kernels.copy.job import cut_sizer, origins
from tilewright.cpu.kernels.copy.moves import load_bytes, past_line, reader, stream_run
from tilewright.cpu.kernels.copy.tiles import RegisterTile, RunTile, TileSite
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.machine import CACHE_LINE_BYTES


class _Block(NamedTuple):
    first_top: Value  # where the grid of tiles starts: at row 0, or before it
    rows: Value
    columns: Value
    row_places: Pointer  # the address of each row, and then of the rows that are read next
    corner: Pointer  # of the destination
    column_offsets: Pointer  # from the corner

    def column(self, index: Value) -> Pointer:
        return self.corner + self.column_offsets.word(index).load()


@dataclass(frozen=True)
class Transpose:
    """A work item is a block. It is read a strip of rows at a time, each row from left to right.

    If `streaming`, a later strip is prefetched meanwhile, and whole cache lines go around the caches. Tiles
    write them directly if their columns fall on lines, which depends on the destination's address.
    Otherwise the block is *staged* in scratch first.
    """

    tile: RegisterTile | RunTile
    streaming: bool

    def emit(self, frame: Frame) -> None:
        b, (dst, src) = frame.builder, origins(frame)
        rows_from, columns_from = cut_sizer(frame, "rows"), cut_sizer(frame, "columns")
        row_places, column_offsets = _area(frame, "row_places"), _area(frame, "column_offsets")
        item, tabled_column = b.var(frame.begin), b.var(-1)
        # Tiles start `skew` rows early where that puts them on cache lines. The blocks' edges move along.
        skew_bytes = past_line(dst) & frame.param("skew_mask")
        staged = (frame.param("always_staged") | past_line(dst) - skew_bytes).ne(0)
        skew = b.select(staged, 0, skew_bytes // frame.param("run_bytes"))
        if self.streaming:
            with b.when(staged), b.loop(0, frame.param("max_columns")) as index:
                _area(frame, "staged_offsets").word(index).store(index * frame.param("staging_pitch"))

        with frame.nest("blocks", 4).walk(frame.begin, frame.end) as (dst_offset, row, column, row_number):
            is_last = row.eq(frame.param("rows_last_start"))
            early = b.minimum(row, skew)
            rows = rows_from(row) + early - b.select(is_last, 0, skew)
            corner = dst + dst_offset + (row - early) * frame.param("dst_step")
            block = _Block(early - skew, rows, columns_from(column), row_places, corner, column_offsets)
            tabled_rows = block.rows + frame.param("rows_ahead")
            _tabulate(frame, "source_rows", row_places, row_number - early, tabled_rows, src.address)
            with b.when(column.ne(tabled_column.value)):
                _tabulate(frame, "destination_columns", column_offsets, column, block.columns, 0)
                tabled_column.value = column
            if self.streaming:
                self._move(frame, _redirected(frame, block, staged), streams=~staged)
                with b.when(staged):
                    continues = (row > 0) & (item.value > frame.begin)
                    is_continued = ~is_last & (item.value + 1 < frame.end)
                    _write_out(frame, block, continues, is_continued)
                item.value += 1
            else:
                self._move(frame, block, streams=None)
        if self.streaming:
            b.fence()

    def _move(self, frame: Frame, block: _Block, streams: Value | None) -> None:
        b, tile = frame.builder, self.tile
        run_bytes, dst_step, src_step, strip_rows, rows_ahead = map(
            frame.param, ("run_bytes", "dst_step", "src_step", "strip_rows", "rows_ahead")
        )

        def source(row: Value, column: Value) -> Pointer:
            return block.row_places.word(row).load_pointer() + column * src_step

        with b.loop(block.first_top, block.rows, strip_rows) as strip:
            strip_end = b.minimum(strip + strip_rows, block.rows)
            with b.loop(0, block.columns, tile.columns) as left, b.loop(strip, strip_end, tile.rows) as top:
                # A tile that would stick out moves in over its neighbour, and so off the cache lines.
                row = b.clamp(top, 0, block.rows - tile.rows) if tile.rows > 1 else top
                column = b.minimum(left, block.columns - tile.columns) if tile.columns > 1 else left
                site = TileSite(
                    lambda index: source(row + index, column),
                    lambda index: block.column(column + index) + row * dst_step,
                    run_bytes,
                    (lambda index: source(row + rows_ahead + index, column)) if self.streaming else None,
                    None if streams is None else streams & row.eq(top),
                )
                tile.move(site)
            if self.streaming:  # a row that starts inside a cache line ends in one more
                with b.loop(strip + rows_ahead, strip_end + rows_ahead) as later:
                    (source(later, block.columns) - 1).prefetch(level=2)


def _area(frame: Frame, name: str) -> Pointer:
    return frame.scratch + frame.param(name)


def _tabulate(frame: Frame, nest: str, table: Pointer, first: Value, count: Value, base: Int) -> None:
    index = frame.builder.var(0)
    with frame.nest(nest, 1).walk(first, first + count) as (offset,):
        table.word(index.value).store(offset + base)
        index.value += 1


def _redirected(frame: Frame, block: _Block, staged: Value) -> _Block:
    """The block, with its columns in scratch if it is staged."""
    b = frame.builder

    def either(area: str, direct: Pointer) -> Pointer:
        return b.pointer_at(b.select(staged, _area(frame, area).address, direct.address))

    return block._replace(
        corner=either("staging", block.corner), column_offsets=either("staged_offsets", block.column_offsets)
    )


def _write_out(frame: Frame, block: _Block, continues: Value, is_continued: Value) -> None:
    """Stream a staged block to the destination.

    A column that the next block continues stops at a cache line boundary. The rest is carried over, in the
    line before the column's place in scratch. Columns that adjoin on both sides go as one run.
    """
    b, staging, pitch = frame.builder, _area(frame, "staging"), frame.param("staging_pitch")
    column_bytes, column = block.rows * frame.param("run_bytes"), b.var(0)
    with b.loop_while(lambda: column.value < block.columns):
        first = column.value
        dst, src = block.column(first), staging + first * pitch

        def adjoins() -> Value:
            in_step = block.column(column.value).address.eq(dst.address + (column.value - first) * pitch)
            return (column.value < block.columns) & column_bytes.eq(pitch) & in_step

        column.value += 1
        with b.loop_while(adjoins):
            column.value += 1
        size_bytes = (column.value - first) * column_bytes
        carried_in = b.select(continues, past_line(dst), 0)
        carried_out = b.select(is_continued, past_line(dst + size_bytes), 0)
        stream_run(dst - carried_in, carried_in + size_bytes - carried_out, reader(src - carried_in))
        with b.when(carried_out > 0):
            (src - CACHE_LINE_BYTES).store(load_bytes(src + size_bytes - CACHE_LINE_BYTES, CACHE_LINE_BYTES))
