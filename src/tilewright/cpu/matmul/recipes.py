"""The templates: for a product, which micro-kernel runs, what is packed for it, and roughly at what cost.

Costs are per matrix, in the time of one vector multiply-add. They only rank recipes, and never depend
on the thread count, because the recipe decides the order in which sums are added up.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.core.backend import Ineligible
from tilewright.core.dtypes import FLOAT32, FLOAT64, DType
from tilewright.core.integers import ceil_div, round_up
from tilewright.core.matmul import Matmul, Matrices
from tilewright.cpu.kernel import Helper
from tilewright.cpu.machine import Machine
from tilewright.cpu.matmul.axes import rows_as_batch
from tilewright.cpu.matmul.dots import DOT_COLUMNS, Dots, dot_rows
from tilewright.cpu.matmul.moves import Order, order_of
from tilewright.cpu.matmul.tiles import Tiles, panel_columns, tile_rows
from tilewright.cpu.matmul.tiny import MAX_VECTORS, tiny_helper, tiny_step
from tilewright.cpu.matmul.views import count_row_tiles

# The most terms added one after another. Rounding errors grow with this, and in float32 even equal terms,
# whose errors do not cancel, lose under half of the tolerance.
_MAX_CHAIN = 512
# How many rows of b are read side by side when it is streamed. Fewer suit the memory system better, and
# more spread the cost of reloading the sums, which grows with the rows of a.
_MIN_STREAM_DEPTH, _MAX_STREAM_DEPTH = 16, 64
_MAX_STREAM_ROWS = 64
_PREFETCH_BYTES = 1024
_LONG_COLUMN_BYTES = 512

_TILE_COST = 20  # of starting and finishing a tile, beyond its stores
_STORE_COST = 2
_REDUCE_COST = 16
_FAR_LOAD_COST = 2
_TRANSPOSE_COST = 8


@dataclass(frozen=True)
class Recipe:
    """`kernel` takes whole panels of `panel` columns, and `edge` the rest. `packs` says how each of "a",
    "b" and "bias" lies if it goes through scratch memory, and `unpack` how the result does."""

    work: Matmul
    cost: float
    kernel: Helper | None
    edge: Helper | None = None
    panel: int = 1
    max_depth: int = _MAX_CHAIN
    packs: Mapping[str, Order] = field(default_factory=dict)
    unpack: Order | None = None
    packs_b_by_columns: bool = False
    step_matrices: int = 1
    is_divisible: bool = True
    streams: bool = False

    @property
    def total_cost(self) -> float:
        return self.cost * self.work.batch_count


def sums_dtype(work: Matmul) -> DType:
    return FLOAT64 if any(x.dtype == FLOAT64 for x in work.operands) else FLOAT32


def _tiny(work: Matmul, machine: Machine) -> Recipe:
    isa, sums = machine.isa, sums_dtype(work)
    if not isa.looks_up_lanes or not all(isa.has_masks(x.dtype.itemsize) for x in work.operands):
        raise Ineligible(f"{isa.name} lacks the shuffles or the masks")
    if work.m > MAX_VECTORS * max(1, isa.lanes(sums) // max(work.n, work.k)):
        work = rows_as_batch(work)
    step = tiny_step(work, isa.lanes(sums))
    cost = (work.k * (1.5 * step.vectors + 1.5) + _STORE_COST * step.vectors) / step.matrices
    kernel = tiny_helper(work, step, sums, isa.lanes(sums))
    return Recipe(work, cost, kernel, step_matrices=step.matrices, is_divisible=False)


def _dot(work: Matmul, machine: Machine) -> Recipe:
    isa, sums = machine.isa, sums_dtype(work)
    lanes = isa.lanes(sums)
    packs = {}
    if work.k and (work.a.dtype != sums or work.a.column_stride != sums.itemsize):
        packs["a"] = order_of(work.a, work.m, lanes)
    if work.b.row_stride != work.b.dtype.itemsize:
        by_columns = work.b._replace(row_stride=work.b.column_stride, column_stride=work.b.row_stride)
        packs["b"] = order_of(by_columns, work.n, lanes)
    unpack = _result_moves(work, lanes, packs)
    columns = 1 if work.m == work.n == 1 else DOT_COLUMNS
    b_dtype = sums if "b" in packs else work.b.dtype
    # Short columns are one stream, which the hardware follows. So are long ones if a single row goes
    # through them while they are in the cache: its loads are then all that the core waits for.
    column_bytes = work.k * b_dtype.itemsize
    is_far = work.batch_count * work.n * column_bytes > machine.caches.l3_bytes // 2
    prefetches = work.n > columns and column_bytes >= _LONG_COLUMN_BYTES and (work.m > 1 or is_far)
    kernel = Helper(Dots(sums, b_dtype, sums if unpack else work.out.dtype, columns, prefetches))
    # Both factors are loaded as whole vectors, which takes nearly as long again as the arithmetic.
    passes = count_row_tiles(work.m, dot_rows(isa))
    per_panel = (
        ceil_div(work.k, lanes) * columns * (work.m + passes) + work.m * _REDUCE_COST + passes * _TILE_COST
    )
    cost = ceil_div(work.n, columns) * per_panel + _moving_cost(work, lanes, packs, unpack, True)
    depth = _MAX_CHAIN // 2 * lanes
    return Recipe(work, cost, kernel, None, 1, depth, packs, unpack, packs_b_by_columns=True)


def _stream(work: Matmul, machine: Machine) -> Recipe:
    if work.m > _MAX_STREAM_ROWS:
        raise Ineligible(f"more than {_MAX_STREAM_ROWS} rows use each element of b")
    if not _is_scattered(work, machine):
        raise Ineligible("b is small enough to be read in any order")
    depth = min(_MAX_STREAM_DEPTH, round_up(2 * work.m, _MIN_STREAM_DEPTH))
    return replace(_tiles(work, machine, max_depth=depth), streams=True)


def _direct(work: Matmul, machine: Machine) -> Recipe:
    return _tiles(work, machine)


def _packed(work: Matmul, machine: Machine) -> Recipe:
    if not work.k:
        raise Ineligible("there is nothing to pack")
    return _tiles(work, machine, packs_b=True)


TEMPLATES: Mapping[str, Callable[[Matmul, Machine], Recipe]] = {
    "tiny": _tiny,
    "stream": _stream,
    "direct": _direct,
    "packed": _packed,
    "dot": _dot,
}


def _tiles(work: Matmul, machine: Machine, *, packs_b: bool = False, max_depth: int = _MAX_CHAIN) -> Recipe:
    isa, sums = machine.isa, sums_dtype(work)
    lanes, panel = isa.lanes(sums), panel_columns(isa, sums)
    packs = {}
    if packs_b:
        packs["b"] = order_of(work.b, work.k, lanes)
    elif work.b.column_stride != work.b.dtype.itemsize:
        raise Ineligible("the rows of b have gaps")
    elif work.k and work.n % lanes and not isa.has_masks(work.b.dtype.itemsize):
        raise Ineligible(f"the rows of b end within a vector, and {isa.name} has no masks for them")
    # Down a long column of a, a tile would use a small part of each cache line that it loads.
    a_is_sparse = abs(work.a.column_stride) * work.k > machine.caches.l1_bytes and work.n > panel
    if work.k and (work.a.dtype != sums or a_is_sparse):
        packs["a"] = order_of(work.a, work.m, lanes)
    unpack = _result_moves(work, lanes, packs)
    b_dtype = sums if packs_b else work.b.dtype
    b_cost, ahead_bytes = 0 if b_dtype == sums else 0.5, _PREFETCH_BYTES
    if max_depth < _MAX_CHAIN:
        ahead_bytes = max_depth * work.b.row_stride
    elif not packs_b and _is_scattered(work, machine):
        b_cost, ahead_bytes = b_cost + _FAR_LOAD_COST, panel * b_dtype.itemsize

    def tiles(columns: int) -> tuple[Helper, float]:
        width = lanes // 2 if 2 * columns <= lanes and isa.vector_bytes > 16 else lanes
        vectors = ceil_div(columns, width)
        kernel = Tiles(sums, b_dtype, sums if unpack else work.out.dtype, vectors, width, columns % width > 0)
        passes = count_row_tiles(work.m, tile_rows(isa, vectors))
        # A load of a for each multiply-add holds back the narrowest tiles.
        per_term = work.m * max(vectors * width / lanes, 1.1 * width / lanes, 0.7) + passes * vectors * b_cost
        per_block = work.m * vectors * _STORE_COST + passes * _TILE_COST
        cost = work.k * per_term + max(1, work.k / max_depth) * per_block
        return Helper(kernel, {"b_ahead_bytes": ahead_bytes}), cost

    panels, rest = divmod(work.n, panel)
    kernel, panel_cost = tiles(panel) if panels else (None, 0)
    edge, edge_cost = tiles(rest) if rest else (None, 0)
    cost = panels * panel_cost + edge_cost + _moving_cost(work, lanes, packs, unpack, False)
    return Recipe(work, cost, kernel, edge, panel, max_depth, packs, unpack)


def _is_scattered(work: Matmul, machine: Machine) -> bool:
    """Whether a panel of b is short pieces of a matrix that does not stay in the nearest cache."""
    panel_bytes = panel_columns(machine.isa, sums_dtype(work)) * work.b.dtype.itemsize
    row_bytes = abs(work.b.row_stride)
    return row_bytes > 2 * panel_bytes and row_bytes * work.k > 2 * machine.caches.l1_bytes


def _result_moves(work: Matmul, lanes: int, packs: dict[str, Order]) -> Order | None:
    """Add the bias to `packs` unless a kernel can add it as it lies. Returns how to unpack the result."""
    bias, sums = work.bias, sums_dtype(work)
    if bias is not None and (bias.dtype != sums or bias.column_stride != sums.itemsize):
        packs["bias"] = order_of(bias, work.m, lanes)
    order = order_of(work.out, work.m, lanes)
    return None if order == "rows" else order


def _moving_cost(
    work: Matmul, lanes: int, packs: Mapping[str, Order], unpack: Order | None, b_by_columns: bool
) -> float:
    def cost(x: Matrices, order: Order | None, rows: int, columns: int) -> float:
        vectors = ceil_div(columns, lanes)
        sharers = math.prod(n for n, stride in zip(work.batch, x.batch_strides, strict=True) if not stride)
        if order == "columns":
            return round_up(rows, lanes) * vectors * _TRANSPOSE_COST / sharers
        return (
            0 if order is None else rows * vectors * (lanes if order == "strided" else _STORE_COST) / sharers
        )

    b_shape = (work.n, work.k) if b_by_columns else (work.k, work.n)
    return (
        cost(work.a, packs.get("a"), work.m, work.k)
        + cost(work.b, packs.get("b"), *b_shape)
        + cost(work.out, unpack, work.m, work.n)
    )
