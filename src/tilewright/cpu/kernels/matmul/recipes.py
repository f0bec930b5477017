"""The templates: for a product, which micro-kernel runs, what is staged for it, and at what cost.

A recipe decides the order in which sums are added up, so nothing here may depend on the thread count.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.cpu.kernels.kernel import Helper
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.axes import last_batch, rows_as_batch
from tilewright.cpu.kernels.matmul.dots import DOT_COLUMNS, Dots, dot_rows
from tilewright.cpu.kernels.matmul.staging import Staging, stage_operands
from tilewright.cpu.kernels.matmul.tiles import Tiles, lanes_for, panel_columns, tile_rows
from tilewright.cpu.kernels.matmul.tiny import MAX_VECTORS, tiny_helper, tiny_step
from tilewright.cpu.kernels.matmul.views import count_row_tiles
from tilewright.cpu.machine import Machine
from tilewright.ir.choice import Ineligible
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.matmul import Matmul

# The most terms added one after another. In float32, even equal terms, whose rounding errors do not cancel,
# then lose under half of the tolerance.
_MAX_CHAIN = 512

# How many rows of b are read side by side when it is streamed. Fewer suit the memory system better, and
# more spread the cost of reloading the sums, which grows with the rows of a.
_MIN_STREAM_DEPTH, _MAX_STREAM_DEPTH = 16, 64
_MAX_STREAM_ROWS = 64

_PREFETCH_BYTES = 1024
_LONG_COLUMN_BYTES = 512


@dataclass(frozen=True)
class Recipe:
    """`kernel` takes whole panels of `panel` columns, and `edge` the rest, `max_depth` terms at a time."""

    work: Matmul
    kernel: Helper | None
    kernel_cost: float  # for one matrix
    staging: Staging = field(default_factory=Staging)
    edge: Helper | None = None
    panel: int = 1
    max_depth: int = _MAX_CHAIN
    streams: bool = False  # blocks should be as wide as they can
    step_matrices: int | None = None  # if the kernel takes only whole matrices, how many it does at once

    @property
    def matrix_cost(self) -> float:
        return self.kernel_cost + self.staging.cost + costs.ITEM / last_batch(self.work)

    @property
    def cost(self) -> float:
        return self.matrix_cost * self.work.batch_count


def _tiny(work: Matmul, machine: Machine) -> Recipe:
    isa, sums = machine.isa, work.sums_dtype
    lanes = isa.lanes(sums)
    if not isa.looks_up_lanes:
        raise Ineligible(f"{isa.name} has no shuffle by run-time indices")
    if work.m > MAX_VECTORS * max(1, lanes // max(work.n, work.k)):
        work = rows_as_batch(work)
    step = tiny_step(work, lanes)
    step_cost = work.k * (step.vectors + 1) * (1 + costs.SHUFFLE) + step.vectors * costs.STORE
    return Recipe(
        work, tiny_helper(work, step, sums, lanes), step_cost / step.matrices, step_matrices=step.matrices
    )


def _dot(work: Matmul, machine: Machine) -> Recipe:
    isa, sums = machine.isa, work.sums_dtype
    lanes = isa.lanes(sums)
    packs_a, packs_b = work.a.column_stride != sums.itemsize, work.b.row_stride != work.b.dtype.itemsize
    staging = stage_operands(work, machine, a=packs_a, b=packs_b, b_by_columns=True)
    b_dtype = sums if packs_b else work.b.dtype
    columns = 1 if work.m == work.n == 1 else DOT_COLUMNS
    # Prefetching only gets in the way where short columns form one stream, which the hardware follows,
    # and where a single row races through a b that the cache can hold.
    column_bytes = work.k * b_dtype.itemsize
    is_far = work.batch_count * work.n * column_bytes > machine.caches.l3_bytes // 2
    prefetches = work.n > columns and column_bytes >= _LONG_COLUMN_BYTES and (work.m > 1 or is_far)
    kernel = Helper(Dots(sums, b_dtype, work.out.dtype, columns, prefetches))

    tiles = count_row_tiles(work.m, dot_rows(isa))
    terms_cost = ceil_div(work.k, lanes) * columns * (work.m + tiles)  # each tile loads b again
    cost = ceil_div(work.n, columns) * (terms_cost + work.m * costs.REDUCE + tiles * costs.TILE)
    return Recipe(work, kernel, cost, staging, max_depth=_MAX_CHAIN // 2 * lanes)


def _stream(work: Matmul, machine: Machine) -> Recipe:
    _require_b_in_place(work, machine)
    if work.m > _MAX_STREAM_ROWS:
        raise Ineligible(f"more than {_MAX_STREAM_ROWS} rows use each element of b")
    if not _is_scattered(work, machine):
        raise Ineligible("b is small enough to be read in any order")
    depth = min(_MAX_STREAM_DEPTH, round_up(2 * work.m, _MIN_STREAM_DEPTH))
    return replace(_tiles(work, machine, depth * work.b.row_stride, max_depth=depth), streams=True)


def _direct(work: Matmul, machine: Machine) -> Recipe:
    _require_b_in_place(work, machine)
    if _is_scattered(work, machine):
        return _tiles(work, machine, _panel_bytes(work, machine), load_cost=costs.FAR_LOAD)
    return _tiles(work, machine, _PREFETCH_BYTES)


def _packed(work: Matmul, machine: Machine) -> Recipe:
    if not work.k:
        raise Ineligible("there is nothing to pack")
    return _tiles(work, machine, _PREFETCH_BYTES, packs_b=True)


TEMPLATES: Mapping[str, Callable[[Matmul, Machine], Recipe]] = {
    "tiny": _tiny,
    "stream": _stream,
    "direct": _direct,
    "packed": _packed,
    "dot": _dot,
}


def _tiles(
    work: Matmul,
    machine: Machine,
    b_ahead_bytes: int,
    *,
    packs_b: bool = False,
    max_depth: int = _MAX_CHAIN,
    load_cost: float = 0,
) -> Recipe:
    isa, sums = machine.isa, work.sums_dtype
    lanes, panel = isa.lanes(sums), panel_columns(isa, sums)
    # Along a long row with gaps, a tile would use a small part of each cache line that it loads.
    is_sparse = work.a.column_stride != sums.itemsize and (
        abs(work.a.column_stride) * work.k > machine.caches.l1_bytes
    )
    staging = stage_operands(work, machine, a=is_sparse and work.n > panel, b=packs_b)
    b_dtype = sums if packs_b else work.b.dtype
    a_cost = costs.FAR_LINE if is_sparse and "a" not in staging else 0
    load_cost += 0 if b_dtype == sums else costs.WIDEN
    touched_bytes = work.batch_count * work.m * (work.k + work.n) * sums.itemsize
    params = {"b_ahead_bytes": b_ahead_bytes, "is_large": int(touched_bytes > 2 * machine.caches.l2_bytes)}

    def for_panel(columns: int) -> tuple[Helper | None, float]:
        if not 0 < columns <= work.n:
            return None, 0
        width = lanes_for(isa, sums, columns)
        vectors = ceil_div(columns, width)
        routine = Tiles(sums, b_dtype, work.out.dtype, vectors, width, ragged=columns % width > 0)
        tiles = count_row_tiles(work.m, tile_rows(isa, vectors))
        # With a single vector, each multiply-add waits for a load of its own from a.
        row_cost = vectors if vectors > 1 else 0.3 + 0.8 * width / lanes
        term_cost = work.m * row_cost + tiles * (vectors * load_cost + a_cost)
        block_cost = work.m * vectors * costs.STORE + tiles * costs.TILE
        cost = work.k * term_cost + max(1, work.k / max_depth) * block_cost
        return Helper(routine, params), cost

    (kernel, panel_cost), (edge, edge_cost) = for_panel(panel), for_panel(work.n % panel)
    return Recipe(work, kernel, work.n // panel * panel_cost + edge_cost, staging, edge, panel, max_depth)


def _require_b_in_place(work: Matmul, machine: Machine) -> None:
    isa = machine.isa
    if work.b.column_stride != work.b.dtype.itemsize:
        raise Ineligible("the rows of b have gaps")
    if work.k and work.n % isa.lanes(work.sums_dtype) and not isa.has_masks(work.b.dtype.itemsize):
        raise Ineligible(f"the rows of b end within a vector, and {isa.name} has no masks for them")


def _is_scattered(work: Matmul, machine: Machine) -> bool:
    """Whether a panel of b is short pieces of a matrix that does not stay in the nearest cache."""
    row_bytes = abs(work.b.row_stride)
    return row_bytes > 2 * _panel_bytes(work, machine) and row_bytes * work.k > 2 * machine.caches.l1_bytes


def _panel_bytes(work: Matmul, machine: Machine) -> int:
    return panel_columns(machine.isa, work.sums_dtype) * work.b.dtype.itemsize
