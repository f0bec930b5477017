"""The templates: for a product, which micro-kernel runs, what is staged for it, and at what cost.

A recipe decides the order in which sums are added up, so nothing here may depend on the thread count. Costs
are those of typical sizes, and what must be right asks only what holds for a whole range of them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.cpu.isa import Isa
from tilewright.cpu.kernels.kernel import Helper, Param
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.amx import BEST_ROW_BYTES, TILE_SIDE, MatrixTiles
from tilewright.cpu.kernels.matmul.axes import last_batch, rows_as_batch
from tilewright.cpu.kernels.matmul.digits import Digits
from tilewright.cpu.kernels.matmul.dots import DOT_COLUMNS, Dots, dot_rows
from tilewright.cpu.kernels.matmul.panels import USUAL_PAGES, Format, leads_bytes, span_params
from tilewright.cpu.kernels.matmul.rows import MAX_ROWS, PanelRows
from tilewright.cpu.kernels.matmul.staging import Staging, stage_operands
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.tiles import Fetch, Tiles, lanes_for, tile_rows
from tilewright.cpu.kernels.matmul.tiny import MAX_VECTORS, tiny_helper, tiny_step
from tilewright.cpu.kernels.matmul.views import (
    MAX_PANEL_VECTORS,
    count_row_tiles,
    panel_columns,
)
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.matmul import A, B, Matmul
from tilewright.ir.packing import GROUP_UNIT, PANEL_COLUMNS, WORD
from tilewright.ir.products import OUT
from tilewright.ir.sizes import Size, at_most, dims_of, divides, same, typical

# The most terms added one after another. In float32, even equal terms, whose rounding errors do not cancel,
# then lose under half of the tolerance.
_MAX_CHAIN = 512

# How many rows of b are read side by side when it is streamed. Fewer suit the memory system better, and
# more spread the cost of reloading the sums, which grows with the rows of a.
_MIN_STREAM_DEPTH, _MAX_STREAM_DEPTH = 16, 64
_MAX_STREAM_ROWS = 64

PREFETCH_BYTES = 1024
_PACKED_PREFETCH_BYTES = 4096  # what has been packed beforehand comes from memory, not from L2
_MAX_WAITING_ROWS = 384  # with more, most blocks of rows find b in L2, and prefetching only slows them
_LONG_COLUMN_BYTES = 512
# Prefetching from more pages reads a tenth faster, but a thread then fetches 18 KB past the end of its share.
_LONG_STREAM_BYTES = 256 << 10
_MIN_LOOKAHEAD_ROWS = 18
HIDING_ROWS = 48  # the arithmetic of so many takes longer than a panel needs to come from memory


class MicroKernel(NamedTuple):
    """What `Product.multiply` calls. `edges` are by how many vectors of `lanes` they have."""

    whole: Helper | None
    panel: int = 1
    lanes: int = 1
    edges: Mapping[int, Helper] = {}
    row_unit: int = 24  # every tile height divides it

    def params(self, name: str) -> dict[str, Param]:
        edges = {f"{name}_edge{index}": self.edges.get(index + 1, 0) for index in range(MAX_PANEL_VECTORS)}
        return {name: self.whole or 0, f"{name}_panel": self.panel, f"{name}_lanes": self.lanes, **edges}


def tiles_for(like: Tiles, params: Mapping[str, Param], columns: int, isa: Isa) -> MicroKernel:
    """The widths of tile that so many columns need. If they bind late, that is all that they might."""
    lanes, panel = isa.lanes(like.sums), panel_columns(isa, like.sums)

    def helper(width: int, *, ragged: bool = False) -> Helper:
        own = lanes_for(isa, like.sums, width)
        return Helper(
            replace(like, vectors=ceil_div(width, own), lanes=own, ragged=ragged or width % own > 0), params
        )

    if isinstance(columns, Size) and not divides(panel, columns):
        widths = [x for x in range(lanes, panel + 1, lanes) if not at_most(columns, x - lanes)]
        edges = {width // lanes: helper(width, ragged=True) for width in widths}
    else:
        edges = {ceil_div(rest, lanes): helper(rest)} if (rest := columns % panel) else {}
    return MicroKernel(None if at_most(columns, panel - 1) else helper(panel), panel, lanes, edges)


@dataclass(frozen=True)
class Recipe:
    """`kernel` takes `max_depth` terms at a time."""

    work: Matmul
    terms: Terms
    kernel: MicroKernel
    kernel_cost: float  # for one matrix
    staging: Staging = field(default_factory=Staging)
    max_depth: int = _MAX_CHAIN
    streams: bool = False  # blocks should be as wide as they can
    reads_in_order: bool = False
    step_matrices: int | None = None  # if the kernel takes only whole matrices, how many it does at once
    by_panels: bool = False  # blocks should be one panel wide, and follow one another along the columns

    @property
    def matrix_cost(self) -> float:
        busy, waiting = self.kernel_cost + self.staging.cost, 0.0
        if self.work.packing:  # such weights come from memory, which overlaps in part with the arithmetic
            lines = typical(math.prod(self.work.b.shape[-2:])) * WORD.itemsize / CACHE_LINE_BYTES
            waiting = lines * (costs.ORDERED_LINE if self.reads_in_order else costs.UNORDERED_LINE)
        return max(busy, waiting) + min(busy, waiting) / 2 + costs.ITEM / typical(last_batch(self.work))

    def grain(self, machine: Machine) -> float:
        """Streams of weights come in runs, which keep the threads awake too."""
        return costs.AWAKE_GRAIN if self.reads_in_order or machine.is_awake else costs.GRAIN

    @property
    def cost(self) -> float:
        return self.matrix_cost * typical(self.work.batch_count)


def _tiny(work: Matmul, terms: Terms, machine: Machine) -> Recipe:
    isa, sums = machine.isa, terms.sums
    lanes = isa.lanes(sums)
    if not isa.looks_up_lanes:
        raise Ineligible(f"{isa.name} has no shuffle by run-time indices")
    if work.maps or work.packing or sums not in FLOATS:
        raise Ineligible("it takes plain floats only")
    if dims_of((work.n, work.k)):
        raise Ineligible("its shuffles are made for fixed sizes")
    if dims_of(work.m) or work.m > MAX_VECTORS * max(1, lanes // max(work.n, work.k)):
        work = rows_as_batch(work)
    step = tiny_step(work, lanes)
    step_cost = work.k * (step.vectors + 1) * (1 + costs.SHUFFLE) + step.vectors * costs.STORE
    kernel = MicroKernel(tiny_helper(work, step, sums, lanes))
    return Recipe(work, terms, kernel, step_cost / step.matrices, step_matrices=step.matrices)


def _dot(work: Matmul, terms: Terms, machine: Machine) -> Recipe:
    _require_unpacked(work)
    isa, sums = machine.isa, terms.sums
    lanes, (m, n, k) = isa.lanes(sums), map(typical, (work.m, work.n, work.k))
    packs_a = not same(work.a.column_stride, sums.itemsize)
    packs_b = not same(work.b.row_stride, work.b.dtype.itemsize) or work.map_on(B) is not None
    staging = stage_operands(work, terms, machine, a=packs_a, b=packs_b, b_by_columns=True)
    b_dtype = sums if packs_b else work.b.dtype
    columns = 1 if m == n == 1 else DOT_COLUMNS
    # Prefetching only gets in the way where short columns form one stream, which the hardware follows,
    # and where a single row races through a b that the cache can hold.
    column_bytes = k * b_dtype.itemsize
    is_far = typical(work.batch_count) * n * column_bytes > machine.caches.l3_bytes // 2
    prefetches = n > columns and column_bytes >= _LONG_COLUMN_BYTES and (m > 1 or is_far)
    kernel = MicroKernel(Helper(Dots(sums, b_dtype, _result_dtype(work), columns, prefetches)))

    tiles = count_row_tiles(m, dot_rows(isa))
    terms_cost = ceil_div(k, lanes) * columns * (m + tiles)  # each tile loads b again
    cost = ceil_div(n, columns) * (terms_cost + m * costs.REDUCE + tiles * costs.TILE)
    return Recipe(work, terms, kernel, cost, staging, max_depth=_MAX_CHAIN // 2 * lanes)


def _stream(work: Matmul, terms: Terms, machine: Machine) -> Recipe:
    _require_unpacked(work)
    _require_b_in_place(work, machine)
    if typical(work.m) > _MAX_STREAM_ROWS:
        raise Ineligible(f"more than {_MAX_STREAM_ROWS} rows use each element of b")
    if not _is_scattered(work, machine):
        raise Ineligible("b is small enough to be read in any order")
    depth = min(_MAX_STREAM_DEPTH, round_up(2 * typical(work.m), _MIN_STREAM_DEPTH))
    return replace(_tiles(work, terms, machine, depth * work.b.row_stride, max_depth=depth), streams=True)


def _rows(work: Matmul, terms: Terms, machine: Machine) -> Recipe:
    packing, (m, n, k) = work.packing, map(typical, (work.m, work.n, work.k))
    if packing is None or terms.sums != FLOAT32:
        raise Ineligible("it takes only floats that are packed in panels")
    if m > MAX_ROWS:
        raise Ineligible(f"more than {MAX_ROWS} rows use each element of b")
    form = Format.of(packing, scales_sums=packing.scales_sums(work.inner_dtype(A)))
    digits = Digits(terms.digits, packing.bits) if terms.digits else None
    is_long = n * k * packing.bits // 8 >= _LONG_STREAM_BYTES * machine.threads
    pages = USUAL_PAGES * (2 if is_long else 1) if machine.isa.throttles_pages else 1
    params = span_params(packing) | {"leads": leads_bytes(pages)}
    kernel = MicroKernel(Helper(PanelRows(form, _result_dtype(work), digits), params))
    cost = 1 + _decoding_cost(form) + (m - 1) / m / 2  # for a vector of terms, which each row loads anew
    if digits:
        cost = (digits.count * (1 if machine.isa.dots_bytes else 2.25) + 2.5) / 4
    cost *= m * k * round_up(n, PANEL_COLUMNS) / machine.isa.lanes(terms.sums)
    staging = stage_operands(work, terms, machine, a=False, b=False)
    return Recipe(work, terms, kernel, cost, staging, _MAX_CHAIN * GROUP_UNIT, reads_in_order=True)


def _decoding_cost(form: Format) -> float:
    """For a vector of terms."""
    if not form.has_scales:
        return costs.WIDEN * (form.word_terms > 1)
    return costs.DECODE * (2 if form.scales_sums else 3 if form.dtype == FLOAT32 else 5)


def _direct(work: Matmul, terms: Terms, machine: Machine) -> Recipe:
    if packing := work.packing:
        # Only elements that need no decoding are words for a dot product as they lie.
        is_word = not packing.group and packing.dtype == terms.b
        if terms.sums == FLOAT64 or not (is_word or (terms.per_word == 1 and packing.word_terms > 1)):
            raise Ineligible(f"b must first become {terms.b}")
        return _tiles(work, terms, machine, _PACKED_PREFETCH_BYTES)
    if terms.per_word > 1:
        raise Ineligible("b must first be packed in words")
    _require_b_in_place(work, machine)
    if _is_scattered(work, machine):
        return _tiles(work, terms, machine, _panel_bytes(work, machine), load_cost=costs.FAR_LOAD)
    return _tiles(work, terms, machine, PREFETCH_BYTES)


def _packed(work: Matmul, terms: Terms, machine: Machine) -> Recipe:
    if not work.k:
        raise Ineligible("there is nothing to pack")
    return _tiles(work, terms, machine, 0, packs_b=True)


class Template(NamedTuple):
    make: Callable[[Matmul, Terms, Machine], Recipe]
    takes: Callable[[Terms], bool] = lambda terms: terms == Terms.plain(terms.sums)


TEMPLATES = {
    "tiny": Template(_tiny),
    "stream": Template(_stream),
    "direct": Template(_direct, lambda terms: not terms.digits),
    "packed": Template(_packed, lambda terms: not terms.digits),
    "dot": Template(_dot),
    "rows": Template(_rows, lambda terms: terms.per_word == 1),
}


def _tiles(
    work: Matmul,
    terms: Terms,
    machine: Machine,
    b_ahead_bytes: int,
    *,
    packs_b: bool = False,
    max_depth: int = _MAX_CHAIN,
    load_cost: float = 0,
) -> Recipe:
    if terms.in_matrices:
        return _matrix_tiles(work, terms, machine, packs_b=packs_b)
    isa, sums, (m, n, k) = machine.isa, terms.sums, map(typical, (work.m, work.n, work.k))
    lanes, panel = isa.lanes(sums), panel_columns(isa, sums)
    # Along a long row with gaps, a tile would use a small part of each cache line that it loads.
    a_stride = typical(work.a.column_stride)
    is_sparse = a_stride != terms.a.itemsize and abs(a_stride) * k > machine.caches.l1_bytes
    staging = stage_operands(work, terms, machine, a=is_sparse and n > panel, b=packs_b)
    a_cost = costs.FAR_LINE if is_sparse and "a" not in staging else 0
    params: dict[str, Param] = {"b_ahead_bytes": b_ahead_bytes, "is_large": int(_is_large(work, machine))}

    like = Tiles(terms, terms.word if packs_b else work.b.dtype, _result_dtype(work), 1, lanes, False)
    if (packing := work.packing) and not packs_b:
        form = Format.of(packing, scales_sums=packing.scales_sums(work.inner_dtype(A)))
        like, params = replace(like, b=form), params | span_params(packing)
        load_cost += _decoding_cost(form) * like.decodes
        if _can_look_ahead(work, machine):
            like = replace(like, fetches=Fetch.NEXT_PANEL)
            params["b_ahead_bytes"] = ceil_div(packing.step_bytes * packing.word_terms, packing.step_terms)
    elif packs_b:
        is_dense = "a" in staging or a_stride == terms.a.itemsize
        like = replace(like, fetches=Fetch.NEXT_ROWS if is_dense else Fetch.NOTHING)
    elif like.b != terms.word:
        load_cost += costs.WIDEN

    def panel_cost(columns: int) -> float:
        if not columns:
            return 0
        width = lanes_for(isa, sums, columns)
        vectors = ceil_div(columns, width)
        tiles = count_row_tiles(m, tile_rows(isa, vectors, decodes=like.decodes))
        # With a single vector, each multiply-add waits for a load of its own from a.
        row_cost = vectors if vectors > 1 else 0.3 + 0.8 * width / lanes
        word_cost = m * row_cost + tiles * (vectors * load_cost + a_cost)
        block_cost = m * vectors * costs.STORE + tiles * costs.TILE
        return k / terms.per_word * word_cost + max(1, k / max_depth) * block_cost

    cost = n // panel * panel_cost(panel) + panel_cost(n % panel)
    kernel, by_panels = tiles_for(like, params, work.n, isa), like.fetches is Fetch.NEXT_PANEL
    return Recipe(work, terms, kernel, cost, staging, max_depth * terms.per_word, by_panels=by_panels)


def _can_look_ahead(work: Matmul, machine: Machine) -> bool:
    """Whether each packed panel can come from memory while that before it is used, with a in L2."""
    m, n, k = map(typical, (work.m, work.n, work.k))
    is_large = m >= _MIN_LOOKAHEAD_ROWS and min(n, k) >= 2 * PANEL_COLUMNS
    return is_large and rows_in_l2(work, machine) >= min(m, HIDING_ROWS)


def rows_in_l2(work: Matmul, machine: Machine) -> int:
    """How many of a's take half of it."""
    return machine.caches.l2_bytes // 2 // (typical(work.k) * work.sums_dtype.itemsize)


def _matrix_tiles(work: Matmul, terms: Terms, machine: Machine, *, packs_b: bool) -> Recipe:
    (m, n, k), max_depth = map(typical, (work.m, work.n, work.k)), BEST_ROW_BYTES // terms.a.itemsize
    if terms.scaled and work.packing:
        max_depth = work.packing.group
    routine = MatrixTiles(terms, _result_dtype(work))
    b_is_far = not packs_b and m <= _MAX_WAITING_ROWS
    params = {"is_large": int(_is_large(work, machine)), "b_is_far": int(b_is_far)}
    blocks = max(1, ceil_div(k, max_depth))
    cost = blocks * routine.cost(m, n, ceil_div(k, blocks))
    staging = stage_operands(work, terms, machine, a=False, b=packs_b)
    kernel = MicroKernel(Helper(routine, params), row_unit=TILE_SIDE)
    return Recipe(work, terms, kernel, cost, staging, max_depth)


def _is_large(work: Matmul, machine: Machine) -> bool:
    """Whether a and the result are unlikely to be in L2."""
    touched_elems = typical(work.batch_count * work.m) * typical(work.k + work.n)
    return touched_elems * work.sums_dtype.itemsize > 2 * machine.caches.l2_bytes


def _result_dtype(work: Matmul) -> DType:
    """With an epilogue, a micro-kernel never writes the result itself."""
    return work.sums_dtype if work.map_on(OUT) else work.out.dtype


def _require_unpacked(work: Matmul) -> None:
    if work.packing:
        raise Ineligible("b is packed in panels")


def _require_b_in_place(work: Matmul, machine: Machine) -> None:
    isa = machine.isa
    if work.map_on(B):
        raise Ineligible("b has a prologue")
    if not same(work.b.column_stride, work.b.dtype.itemsize):
        raise Ineligible("the rows of b have gaps")
    if (
        work.k
        and not divides(isa.lanes(work.sums_dtype), work.n)
        and not isa.has_masks(work.b.dtype.itemsize)
    ):
        raise Ineligible(f"the rows of b end within a vector, and {isa.name} has no masks for them")


def _is_scattered(work: Matmul, machine: Machine) -> bool:
    """Whether a panel of b is short pieces of a matrix that does not stay in the nearest cache."""
    row_bytes = abs(typical(work.b.row_stride))
    return (
        row_bytes > 2 * _panel_bytes(work, machine)
        and row_bytes * typical(work.k) > 2 * machine.caches.l1_bytes
    )


def _panel_bytes(work: Matmul, machine: Machine) -> int:
    return panel_columns(machine.isa, work.sums_dtype) * work.b.dtype.itemsize
