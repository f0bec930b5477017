"""How a recipe's work is cut up: the order of the batch axes, and block sizes from the caches and threads."""

import math
from dataclasses import dataclass

from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.axes import last_batch
from tilewright.cpu.kernels.matmul.recipes import HIDING_ROWS, Recipe, rows_in_l2
from tilewright.cpu.kernels.matmul.slabs import Slabs
from tilewright.cpu.kernels.matmul.staging import WORD_TERMS
from tilewright.cpu.machine import Machine
from tilewright.ir.integers import ceil_div, round_down, round_up
from tilewright.ir.matmul import Matmul
from tilewright.ir.packing import PANEL_COLUMNS
from tilewright.ir.sizes import at_most, minimum, same, typical

_COLUMN_UNIT = 16  # so that two threads seldom write one cache line
_SHORT_BLOCK_ROWS = 96  # every unit of rows divides these
_TALL_BLOCK_ROWS = 384  # enough to pay for packing b anew in every block
_PANEL_BLOCK_ROWS = 240
_MIN_BLOCK_COLUMNS = 128  # with fewer, fetching a's rows again for each block begins to show
_ITEMS_PER_THREAD = 8


@dataclass(frozen=True)
class Blocking:
    """A work item is `rows` x `columns` of each of `group` results, which it sums `depth` terms at a time.

    `work` has its batch axes in the order in which they are run. The items that share a block of the factor
    named `kept` come one after another. A factor in `held` has room to be packed for the whole of k, so a
    thread packs it once for all of those items.
    """

    work: Matmul
    kept: str
    group: int
    rows: int
    columns: int
    depth: int
    held: frozenset[str]


def choose_blocking(recipe: Recipe, slabs: Slabs, machine: Machine) -> Blocking:
    """`depth` decides the order of the sums, so it alone never depends on the thread count.

    Limits are chosen for typical sizes. The blocks are the even cuts of the very sizes within those limits.
    """
    if recipe.step_matrices is not None:
        work = recipe.work
        return Blocking(work, "b", _group_size(recipe, work, machine), work.m, work.n, work.k, frozenset())
    work, kept = _order_batches(recipe, machine)
    depth = _even(slabs.depth, recipe.max_depth, _depth_unit(recipe, machine))
    is_one_block = at_most(slabs.depth, recipe.max_depth) or same(depth, slabs.depth)
    if recipe.by_panels:
        kept, group, most_rows, most_columns = "a", 1, _rows_for_each_panel(recipe, machine), PANEL_COLUMNS
    else:
        most_rows, most_columns = _fit_caches(recipe, typical(slabs.depth), typical(depth), machine)
        is_whole = at_most(work.m, most_rows) and at_most(work.n, most_columns)
        is_grouped = is_whole and is_one_block and slabs.finish is None
        group = _group_size(recipe, work, machine) if is_grouped else 1
        if same(group, 1):
            most_rows, most_columns = _share_among_threads(recipe, slabs, most_rows, most_columns, machine)
    rows = _even(work.m, most_rows, recipe.kernel.row_unit)
    columns = _even(work.n, most_columns, _column_unit(recipe))

    held = set()
    factors = (("a", work.a, rows, work.n - columns), ("b", work.b, columns, work.m - rows))
    for name, x, extent, beyond_block in factors:
        is_reused = typical(beyond_block) > 0 or 0 in x.batch_strides
        size_bytes = typical(extent * slabs.depth) * recipe.terms.a.itemsize
        if is_one_block or (is_reused and size_bytes <= machine.caches.l2_bytes):
            held.add(name)
    return Blocking(work, kept, group, rows, columns, depth, frozenset(held))


def _order_batches(recipe: Recipe, machine: Machine) -> tuple[Matmul, str]:
    """Make the axes along which a factor is shared the fastest, if it would otherwise be fetched again."""
    work = recipe.work
    saved_elems = {"b": 0.0, "a": 0.0}
    for name, x, elems in (("a", work.a, typical(work.m * work.k)), ("b", work.b, typical(work.k * work.n))):
        if 0 not in x.batch_strides or work.maps:  # a map's helper has been told the order already
            continue
        later = list(zip(map(typical, work.batch), x.batch_strides, strict=True))[x.batch_strides.index(0) :]
        sharers = math.prod(extent for extent, stride in later if not stride)
        between_uses = math.prod(extent for extent, stride in later if stride)
        is_packed = name in recipe.staging
        stays_near = between_uses * elems * x.dtype.itemsize <= machine.caches.l2_bytes // 4
        # Groups run along the fastest axis, so a short one leaves small items.
        if (is_packed or not stays_near) and sharers * recipe.kernel_cost >= 4 * costs.ITEM:
            saved_elems[name] = elems * (1 - 1 / sharers) * (2 if is_packed else 1)
    kept = max(saved_elems, key=saved_elems.__getitem__)
    if saved_elems[kept]:
        operand = 1 if kept == "a" else 2
        work = work.with_batch(sorted(work.batch_axes, key=lambda axis: axis.strides[operand] == 0))
    return work, kept


def _fit_caches(recipe: Recipe, slab_depth: int, depth: int, machine: Machine) -> tuple[int, int]:
    """The most rows and columns of a block.

    Every tile's height of rows passes over the block of b, so that takes half of L2, for the whole of k
    if it can. The rows of a are used up one tile at a time and need no room.
    """
    work, staging, unit, row_unit = recipe.work, recipe.staging, _column_unit(recipe), recipe.kernel.row_unit
    m, n, k = map(typical, (work.m, work.n, work.k))
    l1_elems, l2_elems = (size // work.sums_dtype.itemsize for size in machine.caches[:2])
    l2_terms = l2_elems * recipe.terms.per_word
    is_in_panels = "b" in staging or work.packing is not None
    holds_b = is_in_panels and min(n, _MIN_BLOCK_COLUMNS) * slab_depth <= l2_terms
    columns = max(_MIN_BLOCK_COLUMNS, l2_terms // 2 // (slab_depth if holds_b else depth))
    rows = _TALL_BLOCK_ROWS if is_in_panels and not holds_b else _SHORT_BLOCK_ROWS
    # Short rows are cheap, and it takes more of them to make an item worth its overhead.
    short_rows = min(int(costs.GRAIN * m / recipe.matrix_cost), l1_elems // (k + n))
    rows = max(rows, round_down(short_rows, row_unit))
    if depth < slab_depth or "out" in staging or "bias" in staging:
        # A block of the result is in scratch memory too. A stream passes over it every few terms.
        columns = min(columns, l2_elems // (8 if recipe.streams else 2) // _even(m, rows, row_unit))
    return rows, max(unit, round_down(columns, unit))


def _rows_for_each_panel(recipe: Recipe, machine: Machine) -> int:
    """The most rows of a block that is one panel wide. Each further block of rows reads all of b again."""
    work, unit, threads = recipe.work, recipe.kernel.row_unit, machine.threads
    m, panels = typical(work.m), typical(work.batch_count * ceil_div(work.n, PANEL_COLUMNS))
    most = max(unit, round_down(min(rows_in_l2(work, machine), _PANEL_BLOCK_ROWS), unit))
    while most > unit:
        items, rows = panels * ceil_div(m, most), _even(m, most, unit)
        is_even = _ITEMS_PER_THREAD * (-items % threads) <= items
        if items >= threads and (is_even or rows < 2 * HIDING_ROWS):
            break
        most = round_up(rows // 2, unit)
    return most


def _group_size(recipe: Recipe, work: Matmul, machine: Machine) -> int:
    """How many whole matrices make an item: a grain of work, if what is staged for them fits half of L1."""
    sums, m = work.sums_dtype, typical(work.m)
    k, n = (round_up(typical(extent), machine.isa.lanes(sums)) for extent in (work.k, work.n))
    elems = {"out": m * n, "a": m * k, "b": k * n, "bias": m * n}
    staged_elems = sum(
        elems[name]
        for name, x in zip(elems, work.views, strict=False)
        if name in recipe.staging and any(x.batch_strides[-1:])
    )
    most = int(costs.GRAIN / recipe.matrix_cost)
    if staged_elems:
        most = min(most, machine.caches.l1_bytes // 2 // (staged_elems * sums.itemsize))
    step = recipe.step_matrices or 1
    return 1 if most <= step == 1 else _even(last_batch(work), round_up(max(most, 1), step), step)


def _share_among_threads(
    recipe: Recipe, slabs: Slabs, most_rows: int, most_columns: int, machine: Machine
) -> tuple[int, int]:
    """Lower limits, if there are too few blocks to keep the threads evenly busy."""
    work, unit, row_unit = recipe.work, _column_unit(recipe), recipe.kernel.row_unit
    m, n, matrices = map(typical, (work.m, work.n, work.batch_count * slabs.count))
    threads = machine.threads
    wanted = min(recipe.cost / recipe.grain(machine), _ITEMS_PER_THREAD * threads)
    if threads == 1 or wanted < 2:
        return most_rows, most_columns
    rows, columns = _even(m, most_rows, row_unit), _even(n, most_columns, unit)
    while not recipe.streams and (columns > unit or rows > row_unit):
        column_blocks = matrices * ceil_div(n, columns)
        if column_blocks * ceil_div(m, rows) >= wanted:
            break
        # Threads that share a block of b each load or pack it, so first give each its own.
        if columns > unit and (column_blocks < threads or rows <= row_unit):
            columns = _even(n, most_columns := round_up(columns // 2, unit), unit)
        else:
            rows = _even(m, most_rows := round_up(rows // 2, row_unit), row_unit)
    row_blocks = matrices * ceil_div(m, rows)
    items = row_blocks * ceil_div(n, columns)
    if 2 * items < _ITEMS_PER_THREAD * threads and items % threads:  # so few that one left over would show
        most_columns = ceil_div(n, ceil_div(round_up(items, threads), row_blocks))
    return most_rows, most_columns


def _depth_unit(recipe: Recipe, machine: Machine) -> int:
    packing = recipe.work.packing
    unit = machine.isa.lanes(recipe.terms.sums) * recipe.terms.per_word
    if packing and recipe.terms.in_matrices and not recipe.terms.scaled:
        return max(unit, packing.step_terms)
    return unit if packing is None else math.lcm(WORD_TERMS, packing.step_terms)


def _column_unit(recipe: Recipe) -> int:
    has_panels = recipe.work.packing or recipe.terms.in_matrices
    return PANEL_COLUMNS if has_panels else max(recipe.kernel.panel, _COLUMN_UNIT)


def _even(extent: int, most: int, unit: int) -> int:
    """The multiple of `unit` that cuts `extent` most evenly into as many blocks as `most` would."""
    if at_most(extent, most):
        return extent
    return minimum(extent, round_up(ceil_div(extent, ceil_div(extent, most)), unit))
