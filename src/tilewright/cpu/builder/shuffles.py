"""Moving data between lanes: joins, horizontal reductions and register transposes."""

from collections.abc import Callable, Sequence

from tilewright.cpu.builder.values import Value
from tilewright.ir.dtypes import FLOAT32

Combine = Callable[[Value, Value], Value]

# x86 shuffles are cheapest within 16-byte blocks, and NEON registers are one such block.
_BLOCK_BYTES = 16


def fold(values: Sequence[Value], combine: Combine) -> Value:
    """Combine values as a balanced tree, which is both quicker and more accurate than a chain."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(fold(values[:half], combine), fold(values[half:], combine))


def concatenate(vectors: Sequence[Value]) -> Value:
    """One vector from a power-of-two number of like ones."""
    return fold(vectors, lambda low, high: low.shuffle(range(2 * low.lanes), high))


def look_up(vector: Value, indices: Value) -> Value:
    """The 32-bit pieces of a full vector that int32 `indices` name. It needs `Isa.looks_up_lanes`."""
    pieces = vector.bitcast(FLOAT32)
    name = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}[pieces.lanes]
    found = vector.builder.call_raw(name, pieces.ir.type, [pieces.ir, indices.ir])
    return pieces.like(found).bitcast(vector.dtype)


def reduce_lanes(vector: Value, combine: Combine) -> Value:
    """Combine a power-of-two number of lanes into a scalar, by halves."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def interleave(first: Value, second: Value, unit: int = 1, block: int | None = None) -> tuple[Value, Value]:
    """Alternate runs of `unit` lanes from two vectors, within each `block` lanes: low halves, high halves."""
    lanes = first.lanes
    block = block or lanes

    def half(offset: int) -> Value:
        indices = [
            source + start + offset + run + lane
            for start in range(0, lanes, block)
            for run in range(0, block // 2, unit)
            for source in (0, lanes)
            for lane in range(unit)
        ]
        return first.shuffle(indices, second)

    return half(0), half(block // 2)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a tile whose sides are powers of two: n rows take n log2(n) two-register shuffles."""
    count, lanes = len(rows), rows[0].lanes
    if count > lanes:
        stacked = (transpose(rows[start : start + lanes]) for start in range(0, count, lanes))
        return [concatenate(parts) for parts in zip(*stacked, strict=True)]
    block = max(1, min(lanes, _BLOCK_BYTES // rows[0].dtype.itemsize))
    height = min(count, block)
    # First transpose the small tiles that lie within blocks, then the grid of those tiles.
    tiles = [_riffle(rows[start : start + height], 1, block) for start in range(0, count, height)]
    grids = [_riffle([tile[row] for tile in tiles], block, lanes) for row in range(height)]

    def column(index: int) -> Value:
        """Fewer rows than lanes leave several columns in each vector."""
        grid_row, grid_start = divmod(index // block * len(tiles) * block, lanes)
        tile_row, tile_start = divmod(index % block * height, block)
        vector, start = grids[tile_row][grid_row], grid_start + tile_start
        return vector if count == lanes else vector.shuffle(range(start, start + count))

    return [column(index) for index in range(lanes)]


def _riffle(rows: Sequence[Value], unit: int, block: int) -> list[Value]:
    """Interleaving the two halves of n rows, log2(n) times over, transposes n x n units."""
    result, half = list(rows), len(rows) // 2
    for _ in range(half.bit_length()):
        result = [row for i in range(half) for row in interleave(result[i], result[half + i], unit, block)]
    return result
