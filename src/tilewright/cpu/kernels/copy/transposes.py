"""The `transpose` template: which axes make the rows and columns, and the size of tiles and blocks."""

from itertools import accumulate
from typing import NamedTuple

from tilewright.cpu.kernels.copy.blocks import Transpose
from tilewright.cpu.kernels.copy.job import Cut, Job, Planned
from tilewright.cpu.kernels.copy.moves import LANE_BYTES, PIECE_BYTES, Move
from tilewright.cpu.kernels.copy.tiles import RegisterTile, RunTile
from tilewright.cpu.kernels.frame import nest_table
from tilewright.cpu.kernels.kernel import Param
from tilewright.cpu.machine import CACHE_LINE_BYTES, PAGE_BYTES
from tilewright.ir.axes import Axis, trips
from tilewright.ir.choice import Ineligible
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.sizes import Size, divides, same, typical

_MIN_MATRIX_RUNS = 64  # setting up a block costs about as much as moving so many runs one by one
# Prefetchers do not follow scattered stores, so streaming pays long before the last cache is full.
_MAX_CACHED_BYTES = 8 << 20
_PREFETCH_BYTES = 8 << 10
# Skewed tiles are off the cache lines at both ends of a column, which a shorter one does not make up for.
_MIN_SKEWED_TILES = 20


class _Blocking(NamedTuple):
    """Sizes to aim for, in bytes of a column (the first two) and of a row."""

    strip_bytes: int
    column_bytes: int
    row_bytes: int


# In the caches, stores that miss cost more than loads that do, so columns get the longer stretches.
_CACHED = _Blocking(strip_bytes=256, column_bytes=512, row_bytes=256)
# Memory wants long reads, and writes of two lines or more. Anything near these sizes is as good.
_STREAMED = _Blocking(strip_bytes=128, column_bytes=256, row_bytes=2048)
_STREAMED_LONG_RUNS = _Blocking(strip_bytes=512, column_bytes=2048, row_bytes=4096)
# Each column of a block may lie in a page of its own, and the TLB must hold them all until the next block.
_MAX_BLOCK_COLUMNS = 512


class _Matrices(NamedTuple):
    """A job's axes, each list slowest first. `down` runs along a column, and `across` along a row."""

    job: Job
    batch: list[Axis]
    down: list[Axis]
    across: list[Axis]

    @property
    def rows(self) -> int:
        return trips(self.down)

    @property
    def columns(self) -> int:
        return trips(self.across)

    @property
    def dst_step(self) -> int:
        return self.down[-1].dst_stride

    @property
    def src_step(self) -> int:
        return self.across[-1].src_stride

    @property
    def columns_adjoin(self) -> bool:
        return same(self.across[-1].dst_stride, self.rows * self.dst_step)


def plan_transpose(job: Job) -> Planned:
    matrices = _as_matrices(job)
    job, batch, rows, columns = matrices.job, trips(matrices.batch), matrices.rows, matrices.columns
    streaming = _streams(matrices)
    if typical(job.run_bytes) >= (PAGE_BYTES if streaming else CACHE_LINE_BYTES):
        raise Ineligible(f"runs of {job.run_bytes} B make good use of the caches in any order")
    if typical(rows * columns) < _MIN_MATRIX_RUNS:
        raise Ineligible(f"a matrix of {rows} x {columns} is too small to pay for a block")
    tile = _choose_tile(matrices)
    row_cut, column_cut, strip_rows = _choose_blocks(matrices, tile, streaming)
    rows_ahead = (
        max(strip_rows, _PREFETCH_BYTES // typical(column_cut.size * matrices.src_step)) if streaming else 0
    )
    areas, scratch_bytes = _lay_out_scratch(matrices, row_cut, column_cut, rows_ahead, streaming)
    params: dict[str, Param] = {
        **_nests(matrices, row_cut, column_cut),
        **row_cut.params("rows"),
        **column_cut.params("columns"),
        **areas,
        "run_bytes": job.run_bytes,
        "dst_step": matrices.dst_step,
        "src_step": matrices.src_step,
        "strip_rows": strip_rows,
        "rows_ahead": rows_ahead,
        "skew_mask": _skew_mask(matrices, tile),
        "always_staged": int(not _keeps_lines(matrices, tile)),
    }
    blocks = batch * row_cut.blocks * column_cut.blocks
    stage = job.stage(Transpose(tile, streaming), params, blocks, moves=2 * job.runs // tile.rows)
    tiling = {
        "tile": [tile.rows, tile.columns],
        "block": [row_cut.size, column_cut.size],
        "blocks": blocks,
        "streaming": streaming,
    }
    note = (
        "the two sides are contiguous along different axes, "
        f"so {batch} x {rows} x {columns} runs of {job.run_bytes} B are transposed in blocks"
    )
    return Planned([stage], tiling, note, scratch_bytes)


def _as_matrices(job: Job) -> _Matrices:
    """Start from each side's fastest axis, and lengthen the shorter of the two while an axis continues it.

    Short axes thus join into long rows and columns, with few ragged tiles and long stretches of memory.
    """
    last = len(job.axes) - 1
    faster = [i for i in range(last) if 0 < _src_distance(job.axes[i]) < _src_distance(job.axes[last])]
    if not faster:
        raise Ineligible("no other axis is more contiguous in the source than the destination's rows are")
    for index in faster:
        job = job.flipped(index) if job.axes[index].src_stride < 0 else job
    batch = sorted(job.axes[:last], key=_src_distance, reverse=True)
    down, across = [job.axes[last]], [min((job.axes[i] for i in faster), key=_src_distance)]
    batch = [axis for axis in batch if axis is not across[0]]
    while options := [
        *((down, axis) for axis in batch if same(axis.dst_stride, down[0].extent * down[0].dst_stride)),
        *((across, axis) for axis in batch if same(axis.src_stride, across[0].extent * across[0].src_stride)),
    ]:
        side, axis = min(options, key=lambda option: typical(trips(option[0])))
        side.insert(0, axis)
        batch = [other for other in batch if other is not axis]
    return _Matrices(job, batch, down, across)


def _src_distance(axis: Axis) -> int:
    return abs(typical(axis.src_stride))


def _streams(matrices: _Matrices) -> bool:
    job, threads, caches = matrices.job, matrices.job.machine.threads, matrices.job.machine.caches
    cached_bytes = max(min(caches.l3_bytes // 4, _MAX_CACHED_BYTES), threads * caches.l2_bytes)
    column_bytes = matrices.rows * job.run_bytes
    return (
        typical(job.runs) * max(typical(job.run_bytes), min(typical(matrices.src_step), CACHE_LINE_BYTES))
        >= cached_bytes
        and same(matrices.dst_step, job.run_bytes)
        # With less than this, too few lines are whole, or a block is too small to pay for its prefetching.
        and column_bytes >= CACHE_LINE_BYTES * (1 if matrices.columns_adjoin else 2)
        and typical(column_bytes * matrices.columns) >= PAGE_BYTES
    )


def _choose_tile(matrices: _Matrices) -> RegisterTile | RunTile:
    run_bytes, isa = matrices.job.run_bytes, matrices.job.machine.isa
    if (
        isinstance(run_bytes, Size)
        or run_bytes not in LANE_BYTES
        or not matrices.dst_step == matrices.src_step == run_bytes
    ):
        return RunTile(Move.of(run_bytes))
    rows = _floor_power_of_two(matrices.rows, CACHE_LINE_BYTES // run_bytes)
    columns = _floor_power_of_two(matrices.columns, isa.vector_bytes // run_bytes)
    return RegisterTile(run_bytes, rows, columns)


def _choose_blocks(
    matrices: _Matrices, tile: RegisterTile | RunTile, streaming: bool
) -> tuple[Cut, Cut, int]:
    """How rows and columns are cut into blocks, and the rows in a strip."""
    run_bytes, rows = typical(matrices.job.run_bytes), typical(matrices.rows)
    aim = _CACHED if not streaming else _STREAMED if run_bytes < CACHE_LINE_BYTES else _STREAMED_LONG_RUNS
    strip_rows = round_up(ceil_div(aim.strip_bytes, run_bytes), tile.rows)
    block_rows = round_up(ceil_div(aim.column_bytes, run_bytes), strip_rows)
    # A block that the matrix cuts short on one side grows on the other.
    wanted_columns = ceil_div(aim.row_bytes, run_bytes) * max(block_rows // rows, 1)
    room_columns = matrices.job.machine.caches.l2_bytes // 4 // (min(block_rows, rows) * run_bytes)
    block_columns = max(min(wanted_columns, room_columns, _MAX_BLOCK_COLUMNS), tile.columns)
    columns = Cut.evenly(matrices.columns, block_columns, tile.columns, least=tile.columns)
    block_rows *= max(min(block_columns, ceil_div(aim.row_bytes, run_bytes)) // typical(columns.size), 1)
    return Cut.evenly(matrices.rows, block_rows, strip_rows, least=tile.rows), columns, strip_rows


def _keeps_lines(matrices: _Matrices, tile: RegisterTile | RunTile) -> bool:
    """Whether every tile writes whole cache lines, given a destination that starts on one."""
    sizes = [count * matrices.job.run_bytes for count in (tile.rows, matrices.rows)]
    strides = [axis.dst_stride for axis in matrices.batch + matrices.across]
    return all(divides(CACHE_LINE_BYTES, size_bytes) for size_bytes in (*sizes, *strides))


def _skew_mask(matrices: _Matrices, tile: RegisterTile | RunTile) -> int:
    """The bits of a destination's misalignment that are made up for by starting the tiles early."""
    if isinstance(tile, RunTile) or tile.is_banded or typical(matrices.rows) < _MIN_SKEWED_TILES * tile.rows:
        return 0
    return CACHE_LINE_BYTES - tile.lane_bytes if tile.rows * tile.lane_bytes == CACHE_LINE_BYTES else 0


def _lay_out_scratch(
    matrices: _Matrices, rows: Cut, columns: Cut, rows_ahead: int, streaming: bool
) -> tuple[dict[str, int], int]:
    pitch_bytes = rows.largest * matrices.job.run_bytes
    if not same(rows.blocks, 1) or not matrices.columns_adjoin:
        # A line for the carry, and an odd number of them, so that columns fall in different cache sets.
        pitch_bytes = (round_up(ceil_div(pitch_bytes, CACHE_LINE_BYTES), 2) + 1) * CACHE_LINE_BYTES
    sizes = {
        "row_places": 8 * (rows.largest + CACHE_LINE_BYTES + rows_ahead),
        "column_offsets": 8 * (columns.largest + 1),
        "staged_offsets": 8 * columns.largest + CACHE_LINE_BYTES,  # and the first column's carry
        "staging": pitch_bytes * columns.largest if streaming else 0,
    }
    *starts, total_bytes = accumulate((round_up(n, CACHE_LINE_BYTES) for n in sizes.values()), initial=0)
    areas = dict(zip(sizes, starts, strict=True))
    return areas | {"staging_pitch": pitch_bytes, "max_columns": columns.largest}, total_bytes


def _nests(matrices: _Matrices, rows: Cut, columns: Cut) -> dict[str, Param]:
    """Blocks go down the columns first. The rows of all blocks, in that order, are numbered by one nest."""
    _, batch, down, across = matrices
    # The operands are: destination offset, first row, first column, and the number of the first row.
    blocks = [
        Axis(columns.blocks, (0, 0, columns.size, matrices.rows)),
        Axis(rows.blocks, (0, rows.size, 0, rows.size)),
    ]
    numbered_rows = columns.blocks * matrices.rows
    for axis in reversed(batch):
        blocks.insert(0, Axis(axis.extent, (axis.dst_stride, 0, 0, numbered_rows)))
        numbered_rows *= axis.extent
    panels = Axis(columns.blocks, (0, columns.size * matrices.src_step))
    source_rows = [Axis(axis.extent, (axis.src_stride,)) for axis in (*batch, panels, *down)]
    return {
        "blocks": nest_table(blocks, 4),
        "source_rows": nest_table(source_rows, 1),
        "destination_columns": nest_table([Axis(axis.extent, (axis.dst_stride,)) for axis in across], 1),
    }


def _floor_power_of_two(number: int, most: int) -> int:
    return next(n for n in PIECE_BYTES if n <= most and n <= number)
