"""Moving one run of bytes, without touching a byte on either side of it.

A run that is no whole number of vectors ends in a vector that steps back over the one before. That needs
no mask, so it is as quick on every instruction set. Source and destination never share memory here.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.core.dtypes import UINT64, unsigned
from tilewright.cpu.builder import Int, Pointer, Value
from tilewright.cpu.machine import CACHE_LINE_BYTES

LANE_BYTES = (1, 2, 4, 8)
MAX_SHORT_BYTES = 2 * CACHE_LINE_BYTES


def load_bytes(src: Pointer, size_bytes: int) -> Value:
    """A power-of-two number of bytes. LLVM spreads them over as many registers as they need."""
    word_bytes = min(size_bytes, UINT64.itemsize)
    return src.load(unsigned(word_bytes), size_bytes // word_bytes)


def load_repeated(src: Pointer, run_bytes: int, size_bytes: int) -> Value:
    """A run, over and over. Both sizes are powers of two."""
    run = load_bytes(src, run_bytes)
    lanes = size_bytes // run.dtype.itemsize
    return run.splat(lanes) if run.lanes == 1 else run.shuffle([lane % run.lanes for lane in range(lanes)])


@dataclass(frozen=True)
class Move:
    """A class of run lengths that share their code: one piece, two pieces, or a loop over cache lines."""

    piece_bytes: int
    pieces: int | None

    @classmethod
    def of(cls, size_bytes: int) -> "Move":
        if size_bytes > MAX_SHORT_BYTES:
            return cls(CACHE_LINE_BYTES, None)
        piece_bytes = min(1 << size_bytes.bit_length() - 1, CACHE_LINE_BYTES)
        return cls(piece_bytes, 1 if piece_bytes == size_bytes else 2)

    def copy(self, dst: Pointer, src: Pointer, size_bytes: Value) -> None:
        if self.pieces is None:
            store_run(dst, size_bytes, lambda offset: load_bytes(src + offset, CACHE_LINE_BYTES))
        else:
            self.store(dst, size_bytes, lambda offset: load_bytes(src + offset, self.piece_bytes))

    def store(self, dst: Pointer, size_bytes: Value, piece_at: Callable[[Int], Value]) -> None:
        offsets: list[Int] = [0] if self.pieces == 1 else [0, size_bytes - self.piece_bytes]
        for offset, piece in [(offset, piece_at(offset)) for offset in offsets]:
            (dst + offset).store(piece)


def move_bytes(dst: Pointer, src: Pointer, size_bytes: Value, below_bytes: int | None = None) -> None:
    """Any number of bytes from 0 up, or up to a power of two, `below_bytes`. It branches on the size."""
    b = dst.builder
    if below_bytes == 1:
        return
    move = Move(CACHE_LINE_BYTES, None) if below_bytes is None else Move(below_bytes // 2, 2)
    for fits in b.either(size_bytes >= move.piece_bytes):
        if fits:
            move.copy(dst, src, size_bytes)
        else:
            move_bytes(dst, src, size_bytes, move.piece_bytes)


def past_line(place: Pointer) -> Value:
    """The distance from the last cache line boundary."""
    return place.address & CACHE_LINE_BYTES - 1


def bytes_to_line(place: Pointer) -> Value:
    """The distance to the next cache line boundary, or 0 on one."""
    return -place.address & CACHE_LINE_BYTES - 1


def store_run(
    dst: Pointer, size_bytes: Value, line_at: Callable[[Int], Value], granule_bytes: int = 1
) -> None:
    """Store a cache line's worth or more, aligned but for the ends. Offsets are multiples of the granule."""
    last = size_bytes - CACHE_LINE_BYTES
    dst.store(line_at(0))
    first = CACHE_LINE_BYTES - (dst.address & CACHE_LINE_BYTES - granule_bytes)
    with dst.builder.loop(first, last, CACHE_LINE_BYTES) as offset:
        (dst + offset).store(line_at(offset))
    (dst + last).store(line_at(last))


def stream_run(dst: Pointer, size_bytes: Value, take: Callable[[Int], Pointer]) -> None:
    """Store any number of bytes, the whole cache lines among them around the caches.

    `take(n)` gives the place of the source's next n bytes. The ragged ends are ordinary stores, and exact:
    one that strayed into a streamed line would fetch it.
    """
    b = dst.builder
    head = b.minimum(bytes_to_line(dst), size_bytes)
    tail = (size_bytes - head) & CACHE_LINE_BYTES - 1
    with b.when(head > 0):
        move_bytes(dst, take(head), head, CACHE_LINE_BYTES)
    with b.loop(head, size_bytes - tail, CACHE_LINE_BYTES) as offset:
        (dst + offset).stream(load_bytes(take(CACHE_LINE_BYTES), CACHE_LINE_BYTES))
    with b.when(tail > 0):
        move_bytes(dst + (size_bytes - tail), take(tail), tail, CACHE_LINE_BYTES)


def reader(src: Pointer) -> Callable[[Int], Pointer]:
    """The `take` of a contiguous source."""
    position = src.builder.var(0)

    def take(size_bytes: Int) -> Pointer:
        place = src + position.value
        position.value += size_bytes
        return place

    return take
