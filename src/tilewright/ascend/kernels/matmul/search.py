"""The two templates whose tilings are searched for: `broadcast_batch` and `shared_batch`."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.matmul.estimate import estimate_us
from tilewright.ascend.kernels.matmul.iter_batch import BatchBytes, base_tile, widest_tile
from tilewright.ascend.kernels.matmul.product import Product
from tilewright.ascend.kernels.matmul.tiling import Tile, Tiling, natural_order
from tilewright.ascend.language.isa.fractals import FRACTAL_BYTES
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.integers import ceil_div

_EXTENTS = (16, 32, 64, 128, 256, 512, 1024)
"""Powers of two, so that tiles start on whole sectors of GM if the rows do."""
_CHUNK_STEPS = (1, 2, 4, 8)
"""How many `l0` tiles along k one load into L1 may hold."""
_FEW_GROUPS = 7
_SHORTLIST_LENGTH = 3
_MOST_STEPS_TO_COMPARE = 1000
"""The estimate errs at a pipeline's ends. In a longer launch they matter little, and a profile costs more."""


def broadcast_batch(product: Product, chip: Chip) -> list[Tiling]:
    """One batch at a time, in tiles of m x n that each load their own parts of both factors."""
    return _shortlist(_streamed(product, chip))


def shared_batch(products: Sequence[Product], chip: Chip) -> list[Tiling]:
    """Any grouping and any order of the items, of any of these forms of one product."""
    return _shortlist(tiling for product in products for tiling in all_tilings(product, chip))


def all_tilings(product: Product, chip: Chip) -> Iterator[Tiling]:
    return itertools.chain(_streamed(product, chip), _panels(product, chip), _groups(product, chip))


def _shortlist(tilings: Iterable[Tiling]) -> list[Tiling]:
    # Orders that differ only in axes of one item, or that keep no more, are one candidate.
    distinct = {(id(t.product), t.l1, t.l0, t.group_axis, t.runs): t for t in tilings if t.fits}
    if not distinct:
        raise Ineligible("not even a tile of 16 x 16 x 16 fits the chip's buffers")
    best = heapq.nsmallest(_SHORTLIST_LENGTH, distinct.values(), key=estimate_us)
    return best if best[0].items * best[0].l0_steps <= _MOST_STEPS_TO_COMPARE else best[:1]


def _l0_tiles(product: Product, chip: Chip) -> Iterator[Tile]:
    """Each shape of sums that fits L0C, as deep as the halves of L0A and L0B allow."""
    whole = Tile.whole(product)
    for m, n in itertools.product(_extents(whole.m), _extents(whole.n)):
        room = min(chip.l0a_bytes // m, chip.l0b_bytes // n) // 2 // product.itemsize
        depths = [k for k in _extents(whole.k) if k <= room]
        if depths and m * n * FLOAT32.itemsize <= chip.l0c_bytes and n <= widest_tile(product, chip):
            yield Tile(1, m, n, depths[-1])


def _extents(whole: int) -> list[int]:
    return sorted({min(extent, whole) for extent in _EXTENTS})


def _streamed(product: Product, chip: Chip) -> Iterator[Tiling]:
    for l0 in _l0_tiles(product, chip):
        for depth in sorted({min(steps * l0.k, Tile.whole(product).k) for steps in _CHUNK_STEPS}):
            yield Tiling(product, chip, l0._replace(k=depth), l0, 0, natural_order(product))


def _panels(product: Product, chip: Chip) -> Iterator[Tiling]:
    """Bands of both factors at their whole depth, of which one stays in L1 while the other's pass by."""
    whole = Tile.whole(product)
    for l0 in _l0_tiles(product, chip):
        for m, n in ((l0.m, l0.n), (l0.m, whole.n), (whole.m, l0.n)):
            yield from _keeping(product, chip, Tile(1, m, n, whole.k), l0, 0)


def _groups(product: Product, chip: Chip) -> Iterator[Tiling]:
    """Whole batches, grouped along any axis. The last group of a row may be short."""
    size, whole = BatchBytes.of(product), Tile.whole(product)
    for axis, extent in enumerate(product.batch):
        limits = [chip.l0c_bytes // 2 // size.sums]
        for factor, factor_bytes, l0_bytes in zip(
            product.factors, (size.a, size.b), (chip.l0a_bytes, chip.l0b_bytes), strict=True
        ):
            fit = l0_bytes // 2 // factor_bytes
            if factor.batch_strides[axis] or not fit:
                limits.append(fit)
        in_l0 = min(limits) if whole.n <= widest_tile(product, chip) else 0
        for group in _group_sizes(extent, product.batch_count, chip):
            l0 = whole._replace(batches=_even_share(group, in_l0)) if in_l0 else base_tile(product, chip)
            yield from _keeping(product, chip, whole._replace(batches=group), l0, axis)


def _group_sizes(extent: int, batch_count: int, chip: Chip) -> list[int]:
    """Powers of two, and the sizes that give every core a few groups."""
    most = min(extent, chip.l1_bytes // 2 // FRACTAL_BYTES)
    sizes = [2**power for power in range(most.bit_length() + 1)]
    sizes += [ceil_div(batch_count, chip.cube_cores * groups) for groups in range(1, _FEW_GROUPS + 1)]
    return sorted({_even_share(extent, min(size, most)) for size in sizes})


def _even_share(total: int, most: int) -> int:
    """The least size that cuts `total` into no more parts than `most` does."""
    return ceil_div(total, ceil_div(total, most))


def _keeping(product: Product, chip: Chip, l1: Tile, l0: Tile, group_axis: int) -> Iterator[Tiling]:
    """For each factor, the order in which the axes that it does not depend on run fastest."""
    for factor, matrix_steps in zip(product.factors, ((1, 0), (0, 1)), strict=True):
        steps = (*factor.batch_strides, *matrix_steps)
        order = tuple(sorted(natural_order(product), key=lambda axis: steps[axis] == 0))
        yield Tiling(product, chip, l1, l0, group_axis, order, keeps=True, consecutive=True)
