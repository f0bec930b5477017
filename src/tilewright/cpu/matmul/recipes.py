"""The templates: for a product, which micro-kernel runs, what is packed for it, and roughly at what cost.

Costs are per matrix, in the time of one vector multiply-add. They only rank recipes, and never depend
on the thread count, because the recipe decides the order in which sums are added up.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.core.backend import Ineligible
from tilewright.core.dtypes import FLOAT32, FLOAT64, DType
from tilewright.core.integers import ceil_div, round_up
from tilewright.core.matmul import Matmul, Matrices
from tilewright.cpu.kernel import Helper
from tilewright.cpu.machine import Machine
from tilewright.cpu.matmul.dots import DOT_COLUMNS, Dots, dot_rows
from tilewright.cpu.matmul.moves import Order, order_of
from tilewright.cpu.matmul.tiles import Tiles, panel_columns, tile_rows
from tilewright.cpu.matmul.tiny import tiny_helper, tiny_step

# The most terms added one after another. Rounding errors grow with this, and in float32 even equal terms,
# whose errors do not cancel, lose under half of the tolerance.
_MAX_CHAIN = 512
# Rows of b read side by side when it is streamed. Hardware prefetchers follow about this many streams.
_STREAM_DEPTH = 8
_MAX_STREAM_ROWS = 12

_TILE_COST = 12  # of starting and finishing a tile, beyond its stores
_STORE_COST = 2
_TRANSPOSE_COST = 6  # per vector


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


def sums_dtype(work: Matmul) -> DType:
    return FLOAT64 if any(x.dtype == FLOAT64 for x in work.operands) else FLOAT32


def _tiny(work: Matmul, machine: Machine) -> Recipe:
    isa, sums = machine.isa, sums_dtype(work)
    if not isa.looks_up_lanes or not all(isa.has_masks(x.dtype.itemsize) for x in work.operands):
        raise Ineligible(f"{isa.name} lacks the shuffles or the masks")
    step = tiny_step(work, isa.lanes(sums))
    cost = (work.k * (1.5 * step.vectors + 1) + _STORE_COST * step.vectors) / step.matrices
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
    kernel = Dots(sums, sums if "b" in packs else work.b.dtype, sums if unpack else work.out.dtype)
    # Both factors are loaded as whole vectors, which takes nearly as long again as the arithmetic.
    passes = ceil_div(work.m, dot_rows(isa))
    per_panel = ceil_div(work.k, lanes) * DOT_COLUMNS * (work.m + passes) + (work.m + passes) * _TILE_COST
    cost = ceil_div(work.n, DOT_COLUMNS) * per_panel + _moving_cost(work, lanes, packs, unpack, True)
    depth = _MAX_CHAIN // 2 * lanes
    return Recipe(work, cost, Helper(kernel), None, 1, depth, packs, unpack, packs_b_by_columns=True)


def _stream(work: Matmul, machine: Machine) -> Recipe:
    if work.m > _MAX_STREAM_ROWS:
        raise Ineligible(f"more than {_MAX_STREAM_ROWS} rows use each element of b")
    if not _is_scattered(work, machine):
        raise Ineligible("b is small enough to be read in any order")
    return _tiles(work, machine, packs_b=False, max_depth=_STREAM_DEPTH)


def _direct(work: Matmul, machine: Machine) -> Recipe:
    return _tiles(work, machine, packs_b=False, max_depth=_MAX_CHAIN)


def _packed(work: Matmul, machine: Machine) -> Recipe:
    if not work.k:
        raise Ineligible("there is nothing to pack")
    return _tiles(work, machine, packs_b=True, max_depth=_MAX_CHAIN)


TEMPLATES: Mapping[str, Callable[[Matmul, Machine], Recipe]] = {
    "tiny": _tiny,
    "stream": _stream,
    "direct": _direct,
    "packed": _packed,
    "dot": _dot,
}


def _tiles(work: Matmul, machine: Machine, *, packs_b: bool, max_depth: int) -> Recipe:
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

    def tiles(columns: int) -> tuple[Helper, float]:
        width = lanes // 2 if 2 * columns <= lanes and isa.vector_bytes > 16 else lanes
        vectors = ceil_div(columns, width)
        kernel = Tiles(sums, b_dtype, sums if unpack else work.out.dtype, vectors, width, columns % width > 0)
        passes = ceil_div(work.m, tile_rows(isa, vectors))
        b_cost = (0 if b_dtype == sums else 0.5) + (
            2 if max_depth > _STREAM_DEPTH and not packs_b and _is_scattered(work, machine) else 0
        )
        # A load of a for each multiply-add holds back the narrowest tiles.
        per_term = work.m * max(vectors * width / lanes, 1.1 * width / lanes, 0.7) + passes * vectors * b_cost
        return Helper(kernel), work.k * per_term + work.m * vectors * _STORE_COST + passes * _TILE_COST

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
