"""The search for a product's tiling: `broadcast_batch` among the streamed ones, `shared_batch` among all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.matmul.estimate import estimate_us
from tilewright.ascend.kernels.matmul.iter_batch import BatchBytes, base_tile, widest_tile
from tilewright.ascend.kernels.matmul.product import Product
from tilewright.ascend.kernels.matmul.tiling import Tile, Tiling, natural_order
from tilewright.ascend.language.isa.fractals import FRACTAL_BYTES
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.integers import ceil_div
from tilewright.ir.sizes import spread, typical

_EXTENTS = (16, 32, 64, 128, 256, 512, 1024)
"""Powers of two, so that tiles start on whole sectors of GM if the rows do."""
_MADE_EXTENTS = (192, 320, 384, 448)
"""Also for a factor that a prologue makes. That is the slow part, so the cores need even shares of it."""
_CHUNK_STEPS = (1, 2, 4, 8)
"""How many `l0` tiles along k one load into L1 may hold."""
_PANEL_SHARE = 0.3
"""Of L2, for the part of b that stays there. The bands of a and the results pass through the rest."""
_FEW_GROUPS = 7
_SHORTLIST_LENGTH = 3
_MOST_STEPS_TO_COMPARE = 1000
"""The estimate errs at a pipeline's ends. In a longer launch they matter little, and a profile costs more."""


Generator: TypeAlias = Callable[[Product], Iterable[Tiling]]


def shortlist(products: Sequence[Product], generate: Generator, forced: Mapping[str, int]) -> list[Tiling]:
    """The most promising tilings of any of these forms of one product, that fit and have the forced fields.

    For a range of sizes, they are those of the largest product, and are ranked across the range.
    """
    ranked: list[tuple[float, int, Tiling, Product]] = []
    refusals: list[str] = []
    for product in products:
        largest, *others = spread(product)
        try:
            tilings = _as_forced(generate(largest), forced) if forced else generate(largest)
        except Ineligible as reason:
            refusals.append(str(reason))
            continue
        # Orders that differ only in axes of one item, or that keep no more, are one candidate.
        for tiling in {(t.l1, t.l0, t.group_axis, t.runs, t.panel): t for t in tilings if t.fits}.values():
            times_us = map(estimate_us, [tiling, *(replace(tiling, product=other) for other in others)])
            ranked.append((math.prod(times_us), len(ranked), tiling, product))
    ranked.sort()
    fitting = (each for *_, tiling, product in ranked if (each := replace(tiling, product=product)).fits)
    if not (best := list(itertools.islice(fitting, _SHORTLIST_LENGTH))):
        raise Ineligible([*refusals, "not even a tile of 16 x 16 x 16 fits the chip's buffers"][0])
    return best if typical(best[0].items * best[0].l0_steps) <= _MOST_STEPS_TO_COMPARE else best[:1]


def _as_forced(tilings: Iterable[Tiling], forced: Mapping[str, int]) -> list[Tiling]:
    left = [replace(tiling, block_count=forced.get("block_num")) for tiling in tilings]
    met: list[str] = []
    for name, value in forced.items():
        if not (left := [tiling for tiling in left if tiling.fields.get(name, value) == value]):
            raise Ineligible(" with ".join([f"none of its tilings has {name}={value}", *met]))
        met.append(f"{name}={value}")
    if left and not any(tiling.fits for tiling in left):
        nearest = min(left, key=lambda tiling: len(tiling.overflows))
        raise Ineligible(f"the tiles do not fit {' and '.join(nearest.overflows)}")
    return left


@dataclass(frozen=True)
class Candidates:
    """A product's tilings. Forced fields add their values to those that are tried."""

    product: Product
    chip: Chip
    forced: Mapping[str, int] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Tiling]:
        return itertools.chain(self.streamed(), self._bands(), self._groups())

    def _tried(self, usual: Iterable[int], *names: str) -> list[int]:
        return sorted({*usual, *(self.forced[name] for name in names if name in self.forced)})

    def _extents(self, axis: str) -> list[int]:
        whole = getattr(Tile.whole(self.product), axis)
        unit, maps = self.product.units["mnk".index(axis)], self.product.maps
        extents = _EXTENTS + _MADE_EXTENTS * bool(
            maps and axis != "k" and maps.formulas[1 + "mn".index(axis)]
        )
        return self._tried(
            (min(max(extent, unit), whole) for extent in extents), f"base_{axis}", f"l1_{axis}"
        )

    def _l0_tiles(self) -> Iterator[Tile]:
        """Each shape of sums that fits L0C, as deep as the halves of L0A and L0B allow."""
        product, chip, forced = self.product, self.chip, self.forced
        depths = [k for k in self._extents("k") if k <= forced.get("l1_k", k)]
        for m, n in itertools.product(self._extents("m"), self._extents("n")):
            room = min(chip.l0a_bytes // m, chip.l0b_bytes // n, chip.l1_bytes // (m + n))
            room //= 2 * product.itemsize
            # A bias may fill the table: it is loaded once for all of k, so a second slot gains little.
            fits = m * n * FLOAT32.itemsize <= chip.l0c_bytes and n <= 2 * widest_tile(product, chip)
            # What is forced and cannot fit is refused later, with the reason.
            if forced or (fits and depths[0] <= room):
                deepest = max((k for k in depths if k <= room), default=depths[0])
                yield Tile(1, m, n, forced.get("base_k", deepest))

    def streamed(self) -> Iterator[Tiling]:
        """One batch at a time, in tiles of m x n that each load their own parts of both factors."""
        product, whole = self.product, Tile.whole(self.product)
        for l0 in self._l0_tiles():
            for depth in self._tried((min(steps * l0.k, whole.k) for steps in _CHUNK_STEPS), "l1_k"):
                if depth >= l0.k:
                    l1, order = l0._replace(k=depth), natural_order(product)
                    yield Tiling(product, self.chip, l1, l0, 0, order, panel=self._panel(l1))

    def _panel(self, l1: Tile) -> int | None:
        """Each band of a goes past all of b, so a b that L2 cannot keep is taken a panel at a time."""
        product, across = self.product, ceil_div(self.product.n, l1.n)
        most = max(1, int(_PANEL_SHARE * self.chip.l2_bytes) // (l1.n * product.k * product.itemsize))
        panel = across if product.m <= l1.m else _even_share(across, most)
        if "l2_n" in self.forced:
            panel = ceil_div(self.forced["l2_n"], l1.n)
        return panel if panel < across else None

    def _bands(self) -> Iterator[Tiling]:
        """Bands of both factors at their whole depth, of which one stays in L1 while the other's pass by."""
        whole, forced = Tile.whole(self.product), self.forced
        for l0 in self._l0_tiles():
            for usual_m, usual_n in ((l0.m, l0.n), (l0.m, whole.n), (whole.m, l0.n)):
                m, n = forced.get("l1_m", usual_m), forced.get("l1_n", usual_n)
                if m >= l0.m and n >= l0.n:
                    yield from self._keeping(Tile(1, m, n, whole.k), l0, 0)

    def _groups(self) -> Iterator[Tiling]:
        """Whole batches, grouped along any axis. The last group of a row may be short."""
        product, chip = self.product, self.chip
        size, whole, base = BatchBytes.of(product), Tile.whole(product), base_tile(product, chip)
        base = Tile(1, *(self.forced.get(f"base_{axis}", getattr(base, axis)) for axis in "mnk"))
        for axis, extent in enumerate(product.batch):
            limits = [chip.l0c_bytes // 2 // size.sums]
            for factor, factor_bytes, l0_bytes in zip(
                product.factors, (size.a, size.b), (chip.l0a_bytes, chip.l0b_bytes), strict=True
            ):
                fit = l0_bytes // 2 // factor_bytes
                if factor.batch_strides[axis] or not fit:
                    limits.append(fit)
            in_l0 = min(limits) if base == whole else 0
            for group in self._tried(self._group_sizes(extent), "iter_batch_l1"):
                batches = self.forced.get("iter_batch_l0", _even_share(group, in_l0) if in_l0 else 1)
                l0 = whole._replace(batches=batches) if batches > 1 else base
                if l0.batches <= group <= extent:
                    yield from self._keeping(whole._replace(batches=group), l0, axis)

    def _group_sizes(self, extent: int) -> set[int]:
        """Powers of two, and the sizes that give every core a few groups."""
        batches, cores = self.product.batch_count, self.chip.cube_cores
        most = min(extent, self.chip.l1_bytes // 2 // FRACTAL_BYTES)
        sizes = [2**power for power in range(most.bit_length() + 1)]
        sizes += [ceil_div(batches, cores * groups) for groups in range(1, _FEW_GROUPS + 1)]
        return {_even_share(extent, min(size, most)) for size in sizes}

    def _keeping(self, l1: Tile, l0: Tile, group_axis: int) -> Iterator[Tiling]:
        """For each factor, the order in which the axes that it does not depend on run fastest."""
        product = self.product
        for factor, matrix_steps in zip(product.factors, ((1, 0), (0, 1)), strict=True):
            steps = (*factor.batch_strides, *matrix_steps)
            order = tuple(sorted(natural_order(product), key=lambda axis: steps[axis] == 0))
            yield Tiling(product, self.chip, l1, l0, group_axis, order, keeps=True, consecutive=True)


def _even_share(total: int, most: int) -> int:
    """The least size that cuts `total` into no more parts than `most` does."""
    return ceil_div(total, ceil_div(total, most))
