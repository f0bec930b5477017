"""Moving one run of bytes, without touching a byte on either side of it.

A run that is no whole number of vectors ends in a vector that steps back over the one before. That needs
no mask, so it is as quick on every instruction set. Source and destination never share memory here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.cpu.builder import Int, Pointer, Value
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.dtypes import UINT64, unsigned
from tilewright.ir.sizes import same

LANE_BYTES = (1, 2, 4, 8)
PIECE_BYTES = (CACHE_LINE_BYTES, 32, 16, 8, 4, 2, 1)
MAX_SHORT_BYTES = 2 * CACHE_LINE_BYTES


def load_bytes(src: Pointer, size_bytes: int) -> Value:
    """Exactly so many bytes, in the widest lanes that divide them. LLVM finds the registers."""
    word_bytes = math.gcd(size_bytes, UINT64.itemsize)
    return src.load(unsigned(word_bytes), size_bytes // word_bytes)


def repeated(run: Value, size_bytes: int, start_bytes: int = 0) -> Value:
    """A window on endless copies of a run. It starts that far from the start of one, on a lane."""
    first, lanes = (n // run.dtype.itemsize for n in (start_bytes, size_bytes))
    if run.lanes == 1:
        return run.splat(lanes)
    return run.shuffle([(first + lane) % run.lanes for lane in range(lanes)])


@dataclass(frozen=True)
class Move:
    """A class of run lengths that share their code: one piece, two pieces, or a loop over cache lines."""

    piece_bytes: int
    pieces: int | None

    @classmethod
    def of(cls, size_bytes: int) -> "Move":
        if size_bytes > MAX_SHORT_BYTES:
            return cls(CACHE_LINE_BYTES, None)
        piece_bytes = next(n for n in PIECE_BYTES if n <= size_bytes)
        return cls(piece_bytes, 1 if same(piece_bytes, size_bytes) else 2)

    def copy(self, dst: Pointer, src: Pointer, size_bytes: Value) -> None:
        last = size_bytes - self.piece_bytes
        dst.store(load_bytes(src, self.piece_bytes))
        if self.pieces is None:
            with dst.builder.loop(CACHE_LINE_BYTES - past_line(dst), last, CACHE_LINE_BYTES) as offset:
                (dst + offset).store(load_bytes(src + offset, CACHE_LINE_BYTES))
        if self.pieces != 1:
            (dst + last).store(load_bytes(src + last, self.piece_bytes))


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


def runs_past_boundary(dst: Pointer, run_bytes: int, boundary_bytes: int) -> Value:
    """How many runs to step back from `dst` to reach a boundary, or to come as near as steps can."""
    common_bytes = math.gcd(run_bytes, boundary_bytes)
    cycle_runs = boundary_bytes // common_bytes
    inverse = pow(run_bytes // common_bytes, -1, cycle_runs)
    return past_line(dst) // common_bytes * inverse & cycle_runs - 1


def stream_run(dst: Pointer, size_bytes: Value, take: Callable[[Int], Pointer]) -> None:
    """Store any number of bytes, the whole cache lines among them around the caches.

    `take(n)` gives the place of the source's next n bytes. The ragged ends are ordinary stores, and exact:
    one that strayed into a streamed line would fetch it.
    """
    b = dst.builder
    head = b.minimum(bytes_to_line(dst), size_bytes)
    tail = (size_bytes - head) & CACHE_LINE_BYTES - 1
    with b.when(tail > 0):
        (dst + size_bytes - 1).prefetch(for_write=True)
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
