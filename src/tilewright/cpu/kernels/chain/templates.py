"""The two ways to lay vectors over a chain, each with its micro-kernels and what is staged for them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewright.cpu.kernels.kernel import Helper
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.amx import MAX_ROW_BYTES, MatrixTiles
from tilewright.cpu.kernels.matmul.dots import DOT_COLUMNS, Dots
from tilewright.cpu.kernels.matmul.recipes import PREFETCH_BYTES, MicroKernel, tiles_for
from tilewright.cpu.kernels.matmul.staging import Block, needs_staging, packer
from tilewright.cpu.kernels.matmul.terms import Terms
from tilewright.cpu.kernels.matmul.tiles import Fetch, Tiles
from tilewright.cpu.kernels.matmul.views import panel_columns
from tilewright.cpu.machine import PAGE_BYTES, Machine
from tilewright.ir.chain import Chain
from tilewright.ir.dtypes import DType
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.sizes import at_most, divides, same, typical

_FEW_ROWS = 8
_MIN_VALUE_ROWS_AHEAD = 8


class Template(NamedTuple):
    """`block` lays out a matrix with a row for each of a block's, such as its scores, in scratch memory."""

    across: bool
    block_rows: int
    first: MicroKernel
    second: MicroKernel
    terms: tuple[Terms, Terms]
    staged: Mapping[int, tuple[Helper, Block]]
    block: Callable[[int, int], Block]  # from its columns and its itemsize
    cost: float  # for each key of one matrix


def across_queries(work: Chain, block_keys: int, machine: Machine, is_exact: bool) -> Template:
    """Both products are transposed, so keys and values are the factor that is read an element at a time.

    They then need no packing, and the queries are packed once for all keys.
    """
    isa, sums, (queries, keys, values) = machine.isa, work.sums_dtype, work.factors
    lanes, panel = isa.lanes(sums), panel_columns(isa, sums)

    def terms_of(a: DType, b: DType) -> Terms:
        choices = Terms.plain(sums), *Terms.narrow(sums, a, b, isa, is_exact=is_exact)
        return [x for x in choices if not x.in_matrices or at_most(work.k * a.itemsize, MAX_ROW_BYTES)][-1]

    def kernel(terms: Terms, *, is_large: bool) -> MicroKernel:
        params = {"b_ahead_bytes": 0, "is_large": int(is_large)}
        if terms.in_matrices:
            return MicroKernel(Helper(MatrixTiles(terms, sums), params | {"b_is_far": 0}))
        return tiles_for(
            Tiles(terms, terms.word, sums, 1, lanes, False, Fetch.NOTHING),
            params,
            round_up(work.m, lanes),
            isa,
        )

    first = terms_of(work.inner_dtype(keys), work.inner_dtype(queries))
    second = terms_of(work.inner_dtype(values), work.middle.result_dtype)
    pack = packer(work, queries, first.b, machine, per_word=first.per_word, transposes=True, lanes=lanes)
    staged = {queries: (pack.helper, Block.in_panels(work.k, panel, first, isa).turned)}
    has_words = divides(first.per_word, work.k) and same(work.keys.row_stride, first.a.itemsize)
    if needs_staging(work, keys, first.a) or (first.per_word > 1 and not has_words):
        pack = packer(
            work, keys, first.a, machine, per_word=first.per_word, words_in_rows=True, transposes=True
        )
        staged[keys] = pack.helper, Block.by_rows(block_keys, work.k, first.a.itemsize).turned
    # A tile takes a few elements from each row of the values, so rows far apart would crowd the cache.
    is_dense = same(work.values.strides[-2:], (work.d * sums.itemsize, sums.itemsize))
    if second.in_matrices:
        pack = packer(
            work, values, second.a, machine, per_word=second.per_word, words_in_rows=True, transposes=True
        )
        staged[values] = pack.helper, Block.by_rows(work.d, block_keys, second.a.itemsize).turned
    elif needs_staging(work, values, sums) or not is_dense:
        pack = packer(work, values, second.a, machine, per_word=second.per_word)
        staged[values] = pack.helper, Block.by_rows(block_keys // second.per_word, work.d, sums.itemsize)

    def block(columns: int, itemsize: int) -> Block:
        return Block(itemsize, panel * itemsize, round_up(columns * panel * itemsize, 64))

    words = typical(work.k) / first.per_word + typical(work.d) / second.per_word
    cost = ceil_div(typical(work.m), lanes) * words * (1.2 if typical(work.m) <= lanes else 1)
    kernels = kernel(first, is_large=keys not in staged), kernel(second, is_large=False)
    return Template(True, panel, *kernels, (first, second), staged, block, cost)


def along_keys(work: Chain, block_keys: int, machine: Machine, is_exact: bool) -> Template:
    """For a few rows: dot products with the keys, then tiles over the values, both read in place."""
    isa, sums, (queries, keys, values) = machine.isa, work.sums_dtype, work.factors
    lanes, terms = isa.lanes(sums), Terms.plain(sums)
    staged = {
        queries: (
            packer(work, queries, sums, machine).helper,
            Block.by_rows(_FEW_ROWS, work.k, sums.itemsize),
        )
    }
    if work.map_on(keys) or not same(work.keys.row_stride, work.keys.dtype.itemsize):
        pack = packer(work, keys, sums, machine, transposes=True)
        staged[keys] = pack.helper, Block.by_rows(block_keys, work.k, sums.itemsize).turned
    has_vectors = divides(lanes, work.d) or isa.has_masks(work.values.dtype.itemsize)
    if work.map_on(values) or not (
        has_vectors and same(work.values.column_stride, work.values.dtype.itemsize)
    ):
        staged[values] = (
            packer(work, values, sums, machine).helper,
            Block.in_panels(block_keys, work.d, terms, isa),
        )
    key_dtype, value_dtype = (sums if slot in staged else work.views[slot].dtype for slot in (keys, values))
    first = MicroKernel(Helper(Dots(sums, key_dtype, sums, DOT_COLUMNS, prefetches=keys not in staged)))
    rows_ahead = max(_MIN_VALUE_ROWS_AHEAD, PAGE_BYTES // max(typical(work.d) * value_dtype.itemsize, 1))
    ahead_bytes = PREFETCH_BYTES if values in staged else rows_ahead * work.values.row_stride
    params = {"b_ahead_bytes": ahead_bytes, "is_large": 0}
    second = tiles_for(Tiles(terms, value_dtype, sums, 1, lanes, False), params, work.d, isa)

    def block(columns: int, itemsize: int) -> Block:
        return Block.by_rows(_FEW_ROWS, round_up(columns, lanes), itemsize)

    vectors = ceil_div(typical(work.k), lanes) + ceil_div(typical(work.d), lanes)
    cost = typical(work.m) * (1.25 * vectors + costs.REDUCE / DOT_COLUMNS)
    return Template(False, _FEW_ROWS, first, second, (terms, terms), staged, block, cost)


TEMPLATES = {"queries": across_queries, "keys": along_keys}
