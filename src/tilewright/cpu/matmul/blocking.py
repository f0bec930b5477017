"""How a recipe's work is cut up: the order of the batch axes, and block sizes from the caches and threads."""

import math
from dataclasses import dataclass

from tilewright.core.integers import ceil_div, round_down, round_up
from tilewright.core.matmul import Matmul
from tilewright.cpu.machine import Machine
from tilewright.cpu.matmul.axes import batch_axes, with_batch
from tilewright.cpu.matmul.recipes import Recipe, sums_dtype
from tilewright.cpu.matmul.slabs import Slabs

GRAIN_COST = 30_000  # about 10 microseconds

_ROW_UNIT = 24  # every tile height divides it
_BLOCK_ROWS = 4 * _ROW_UNIT
_COLUMN_UNIT = 16
_ITEM_COST = 200
_ITEMS_PER_THREAD = 8
_MAX_HELD_BYTES = 4 << 20


@dataclass(frozen=True)
class Blocking:
    """A work item is `rows` x `columns` of each of `group` results, which it sums `depth` terms at a time.

    `work` has its batch axes in the order in which they are run. The items that share a block of the input
    named `kept` come one after another. An input in `held` has room to be packed for the whole of k.
    """

    work: Matmul
    kept: str
    group: int
    rows: int
    columns: int
    depth: int
    held: frozenset[str]


def choose_blocking(recipe: Recipe, slabs: Slabs, machine: Machine) -> Blocking:
    work, kept = _order_batches(recipe, machine)
    sums, caches = sums_dtype(work), machine.caches
    lanes, size = machine.isa.lanes(sums), sums.itemsize
    depth = _even(slabs.depth, recipe.max_depth, min(lanes, recipe.max_depth))
    unit = max(recipe.panel, _COLUMN_UNIT)

    # A block of b is read once for every few rows, so it takes half of L2: for the whole of k if it can.
    room = caches.l2_bytes // 2 // size
    holds_b = "b" in recipe.packs and 2 * unit * slabs.depth * size <= _MAX_HELD_BYTES
    rows = _BLOCK_ROWS if holds_b or "b" not in recipe.packs else 4 * _BLOCK_ROWS
    # Short rows are cheap, and it takes more of them to make an item worth its overhead.
    short_rows = min(GRAIN_COST * work.m / recipe.cost, caches.l1_bytes / size / (work.k + work.n))
    rows = max(rows, round_down(int(short_rows), _ROW_UNIT))
    columns = max(2 * unit, round_down(room // (slabs.depth if holds_b else depth), unit))
    if depth < slabs.depth or recipe.unpack or "bias" in recipe.packs:
        # So much of the result is in scratch memory. A shallow block of k passes over it very often.
        room_bytes = caches.l2_bytes // (8 if recipe.streams else 2)
        columns = min(columns, max(unit, round_down(room_bytes // size // min(rows, work.m), unit)))
    if not recipe.is_divisible:
        rows, columns = work.m, work.n
    rows, columns = _even(work.m, rows, _ROW_UNIT), _even(work.n, columns, unit)

    last_batch = work.batch[-1] if work.batch else 1
    matrices = work.batch_count * slabs.count
    matrix_cost = recipe.cost / slabs.count
    group = 1
    if (rows, columns) == (work.m, work.n) and depth >= slabs.depth:
        group = max(
            1, min(int(GRAIN_COST / matrix_cost), caches.l1_bytes // 2 // _staged_bytes(recipe, work, lanes))
        )
        group = _even(last_batch, round_up(group, recipe.step_matrices), recipe.step_matrices)

    wanted = min(matrices * matrix_cost / GRAIN_COST, _ITEMS_PER_THREAD * machine.threads)
    while machine.threads > 1 and group == 1 and recipe.is_divisible and not recipe.streams:
        column_blocks = matrices * ceil_div(work.n, columns)
        items = column_blocks * ceil_div(work.m, rows)
        if items >= wanted or (columns <= unit and rows <= _ROW_UNIT):
            break
        # Threads that share a block of b each load or pack it, so first give each its own.
        if columns > unit and (column_blocks < machine.threads or rows <= _ROW_UNIT):
            columns = _even(work.n, round_up(columns // 2, unit), unit)
        else:
            rows = _even(work.m, round_up(rows // 2, _ROW_UNIT), _ROW_UNIT)

    others = matrices * ceil_div(work.m, rows)
    items = others * ceil_div(work.n, columns)
    if wanted >= 2 and group == 1 and recipe.is_divisible and items < 4 * machine.threads:
        columns = _even(work.n, ceil_div(work.n, ceil_div(round_up(items, machine.threads), others)), unit)

    held = {"bias"}
    for name, x, extent, is_reused in (
        ("a", work.a, rows, columns < work.n),
        ("b", work.b, columns, rows < work.m),
    ):
        if depth >= slabs.depth or (
            (is_reused or 0 in x.batch_strides) and extent * slabs.depth * size <= _MAX_HELD_BYTES
        ):
            held.add(name)
    return Blocking(work, kept, group, rows, columns, depth, frozenset(held))


def _even(extent: int, most: int, unit: int) -> int:
    """A size for the fewest blocks of at most `most`: a multiple of `unit` that evens them out."""
    return min(extent, round_up(ceil_div(extent, ceil_div(extent, most)), unit))


def _staged_bytes(recipe: Recipe, work: Matmul, lanes: int) -> int:
    """How much more scratch memory each further matrix of a group takes."""
    k, n = round_up(work.k, lanes), round_up(work.n, lanes)
    operands = {"a": (work.a, work.m * k), "b": (work.b, k * n), "bias": (work.bias or work.out, work.m * n)}
    elems = sum(operands[name][1] for name in recipe.packs if any(operands[name][0].batch_strides[-1:]))
    return max(1, (elems + (work.m * n if recipe.unpack else 0)) * sums_dtype(work).itemsize)


def _order_batches(recipe: Recipe, machine: Machine) -> tuple[Matmul, str]:
    """Make the axes along which an input is shared the fastest, if it would otherwise be fetched again."""
    work = recipe.work
    axes = batch_axes(work)
    savings = {"b": 0.0, "a": 0.0}
    for name, x, elems in (("a", work.a, work.m * work.k), ("b", work.b, work.k * work.n)):
        if 0 not in x.batch_strides or not recipe.is_divisible:
            continue
        later = list(zip(work.batch, x.batch_strides, strict=True))[x.batch_strides.index(0) :]
        sharers = math.prod(extent for extent, stride in later if not stride)
        between_uses_bytes = (
            math.prod(extent for extent, stride in later if stride) * elems * x.dtype.itemsize
        )
        stays_near = name not in recipe.packs and between_uses_bytes <= machine.caches.l2_bytes // 4
        if not stays_near and sharers * recipe.cost >= 4 * _ITEM_COST:
            savings[name] = elems * (1 - 1 / sharers) * (2 if name in recipe.packs else 1)
    kept = max(savings, key=savings.__getitem__)
    if savings[kept]:
        work = with_batch(work, sorted(axes, key=lambda axis: axis.strides[1 if kept == "a" else 2] == 0))
    return work, kept
