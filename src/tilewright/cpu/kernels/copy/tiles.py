"""The innermost step of a transposition: a tile, from rows of the source to columns of the destination."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tilewright.cpu.builder import Int, Pointer, Value, concatenate, transpose
from tilewright.cpu.kernels.copy.moves import Move, load_bytes
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import unsigned

_MAX_REGISTER_ROWS = 16
_PIECE_BYTES = 16  # shuffles are cheapest within so many bytes


class TileSite(NamedTuple):
    """Where one tile lies. Rows and columns are numbered from its corner."""

    row: Callable[[Int], Pointer]
    column: Callable[[Int], Pointer]
    run_bytes: Value
    # For a copy that is larger than the caches: what to prefetch with each row, and whether to stream.
    later_row: Callable[[Int], Pointer] | None
    streams: Value | None

    def store_kinds(self, fills_lines: bool) -> Iterable[bool]:
        """Builds a loop's body with streaming stores and without, or only without."""
        if self.streams is None or not fills_lines:
            return [False]
        return self.streams.builder.either(self.streams)


@dataclass(frozen=True)
class RegisterTile:
    """A vector from each row, transposed in registers. A column is a cache line at the most."""

    lane_bytes: int
    rows: int
    columns: int

    @property
    def is_banded(self) -> bool:
        return self.rows > _MAX_REGISTER_ROWS

    def move(self, site: TileSite) -> None:
        if self.is_banded:
            self._move_in_bands(site)
        else:
            self._store(site, 0, dict(enumerate(self._transposed(site, 0, self.rows))))

    def _move_in_bands(self, site: TileSite) -> None:
        """Narrow lanes need more rows for a line than there are registers, so bands meet on the stack."""
        b, dtype, height = site.run_bytes.builder, unsigned(self.lane_bytes), _PIECE_BYTES // self.lane_bytes
        bands = self.rows // height
        # A transposed band is `vectors` vectors. Vector v holds a piece of columns v, v + vectors, ...
        vectors = min(height, self.columns)
        pieces = self.columns // vectors
        stack = b.stack(bands * self.columns * _PIECE_BYTES)

        def place(band: Int, vector: Int, piece: int = 0) -> Pointer:
            return stack + ((band * vectors + vector) * pieces + piece) * _PIECE_BYTES

        with b.loop(0, bands) as band:
            columns = self._transposed(site, band * height, height)
            for index in range(vectors):
                place(band, index).store(concatenate(columns[index::vectors]))
        with b.loop(0, vectors) as vector:
            joined = {
                piece * vectors: concatenate(
                    [place(n, vector, piece).load(dtype, height) for n in range(bands)]
                )
                for piece in range(pieces)
            }
            self._store(site, vector, joined)

    def _transposed(self, site: TileSite, top: Int, count: int) -> list[Value]:
        if site.later_row:
            for row in range(count):
                site.later_row(top + row).prefetch(level=2)
        dtype = unsigned(self.lane_bytes)
        return transpose([site.row(top + row).load(dtype, self.columns) for row in range(count)])

    def _store(self, site: TileSite, left: Int, columns: Mapping[int, Value]) -> None:
        for streamed in site.store_kinds(self.rows * self.lane_bytes == CACHE_LINE_BYTES):
            for index, column in columns.items():
                place = site.column(left + index)
                (place.stream if streamed else place.store)(column)


@dataclass(frozen=True)
class RunTile:
    """One run, for runs that are no vector lane or do not lie side by side."""

    run: Move
    rows: ClassVar[int] = 1
    columns: ClassVar[int] = 1

    def move(self, site: TileSite) -> None:
        b, dst, src = site.run_bytes.builder, site.column(0), site.row(0)
        spans_lines = self.run.piece_bytes == CACHE_LINE_BYTES
        if site.later_row:
            later = site.later_row(0)
            with b.loop(0, site.run_bytes if spans_lines else 1, CACHE_LINE_BYTES) as offset:
                (later + offset).prefetch(level=2)
        for streamed in site.store_kinds(spans_lines):
            if streamed:
                with b.loop(0, site.run_bytes, CACHE_LINE_BYTES) as offset:
                    (dst + offset).stream(load_bytes(src + offset, CACHE_LINE_BYTES))
            else:
                self.run.copy(dst, src, site.run_bytes)
