"""How a product is cut up, and what follows from that: the items that cores take, and the buffers."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.ascend.chips import KIB, SUB_BLOCKS, Chip
from tilewright.ascend.kernels.matmul.product import Product
from tilewright.ascend.kernels.mixed.formulas import MOST_BAND_WIDTH, width_unit
from tilewright.ascend.language.isa.cube_loads import BIAS_BURST_BYTES
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS
from tilewright.ir.dtypes import FLOAT32, UINT64
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.sizes import at_most, same

TILE_FIELDS = ("l2_n", "l1_m", "l1_n", "l1_k", "base_m", "base_n", "base_k")
FIELDS = ("iter_batch_l1", "iter_batch_l0", *TILE_FIELDS)
"""Those of `plan.tiling` that can be forced, besides `block_num`."""
_SUMS_ROOM_BYTES = 128 * KIB


class Tile(NamedTuple):
    """A number of batches, and extents that are multiples of 16."""

    batches: int
    m: int
    n: int
    k: int

    @classmethod
    def whole(cls, product: Product, batches: int = 1) -> Tile:
        return cls(batches, *map(round_up, (product.m, product.n, product.k), product.units))


class Slots(NamedTuple):
    """How many copies each on-chip buffer has: 2 for ping-pong, 1 for a fixed place, 0 if it cannot fit."""

    a_l1: int
    b_l1: int
    bias_l1: int
    a_l0: int
    b_l0: int
    bias_table: int
    sums: int


@dataclass(frozen=True)
class Tiling:
    """The result is cut into items of an `l1` tile each, and the cube takes an item an `l0` tile at a time.

    Items are numbered along the batch axes, then m, then n, in `order`. An item's batches lie along
    `group_axis`. If `l1` does not cover k, then it has one `l0` tile of sums, and k passes through in chunks.

    The tiles are numbers. The product's extents and strides may be `Size`s, and then so are the counts.
    """

    product: Product
    chip: Chip
    l1: Tile
    l0: Tile
    group_axis: int
    order: tuple[int, ...]
    """The axes, slowest first."""
    keeps: bool = False
    """Whether a factor stays in L1 for as long as the items need the same part of it."""
    upstream: bool = False
    """CANN's ITER schedule: every core is launched, and a kept factor has one fixed place."""
    consecutive: bool = False
    """Whether a core takes consecutive items. Otherwise the cores take them in turn."""
    panel: int | None = None
    """In the natural order: all of m goes by for so many items along n, before the next ones."""
    block_count: int | None = None
    """If it is forced."""

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """Items along each axis."""
        product, l1 = self.product, self.l1
        batch = (ceil_div(n, l1.batches) if i == self.group_axis else n for i, n in enumerate(product.batch))
        return (*batch, ceil_div(product.m, l1.m), ceil_div(product.n, l1.n))

    @cached_property
    def axes(self) -> list[int]:
        """Those that may have several items, slowest first."""
        return [axis for axis in self.order if not at_most(self.counts[axis], 1)]

    @cached_property
    def items(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def blocks(self) -> int:
        if self.block_count is not None:
            return self.block_count
        cores = self.chip.cores(self.product.core)
        return cores if self.upstream else ceil_div(self.items, ceil_div(self.items, cores))

    @property
    def l0_steps(self) -> int:
        """The `l0` tiles in a whole item, over all of k."""
        item = self.l1._replace(k=self.product.k)
        return math.prod(map(ceil_div, item, self.l0))

    @property
    def is_chunked(self) -> bool:
        return not at_most(self.product.k, self.l1.k)

    def steps(self, side: int) -> tuple[int, ...]:
        """Elements of factor `side` (0 for a, 1 for b) from one item to the next, along each axis."""
        factor = self.product.factors[side]
        along = self.l1[1 + side] * (1 if factor.transposed else factor.pitch)
        return (*self._batch_steps(factor.batch_strides), *((0, along) if side else (along, 0)))

    def out_steps(self) -> tuple[int, ...]:
        out = self.product.out
        return (*self._batch_steps(out.batch_strides), self.l1.m * out.pitch, self.l1.n)

    def _batch_steps(self, strides: tuple[int, ...]) -> list[int]:
        return [step * self.l1.batches if i == self.group_axis else step for i, step in enumerate(strides)]

    @cached_property
    def runs(self) -> tuple[int, int]:
        """For each factor, how many consecutive items share one load."""
        if not self.keeps or self.is_chunked:
            return 1, 1
        return self._run(self.steps(0)), self._run(self.steps(1))

    def is_kept(self, side: int) -> bool:
        return not at_most(self.runs[side], 1)

    @property
    def bias_run(self) -> int:
        return self._run((0,) * (len(self.order) - 1) + (self.l1.n,))

    def _run(self, steps: tuple[int, ...]) -> int:
        run = 1
        for axis in reversed(self.order):
            if not same(steps[axis], 0) and axis in self.axes:
                break
            run *= self.counts[axis]
        return run

    def matrices(self, side: int, tile: Tile) -> int:
        """How many of a factor's matrices a tile holds: one, if its batches share it."""
        return tile.batches if self.product.factors[side].batch_strides[self.group_axis] else 1

    def factor_bytes(self, side: int, tile: Tile) -> int:
        return self.matrices(side, tile) * tile[1 + side] * tile.k * self.product.itemsize

    @cached_property
    def slots(self) -> Slots:
        chip, l0, bias = self.chip, self.l0, self.product.bias
        bias_slots = 1 if same(self.bias_run, self.items) else 2
        bias_bytes = table_bytes = 0
        if bias is not None:
            # A copy to the table is whole bursts, and the last may start at any fractal of the row.
            burst = BIAS_BURST_BYTES // bias.dtype.itemsize
            bias_bytes = bias_slots * (self.l1.n + burst - FRACTAL_ROWS) * bias.dtype.itemsize
            table_bytes = round_up(l0.n, burst) * FLOAT32.itemsize
        scales_bytes = bias_slots * self.l1.n * UINT64.itemsize if self.product.scales else 0
        return Slots(
            *self._l1_slots(chip.l1_bytes - bias_bytes - scales_bytes),
            bias_l1=bias_slots,
            a_l0=min(2, chip.l0a_bytes // self.factor_bytes(0, l0)),
            b_l0=min(2, chip.l0b_bytes // self.factor_bytes(1, l0)),
            bias_table=min(2, chip.bt_bytes // max(1, table_bytes)),
            sums=min(2, chip.l0c_bytes // (l0.batches * l0.m * l0.n * FLOAT32.itemsize)),
        )

    def _l1_slots(self, free_bytes: int) -> tuple[int, int]:
        """A kept factor gets a second slot only if it is ever reloaded, and if there is room."""
        a_bytes, b_bytes = (self.factor_bytes(side, self.l1) for side in (0, 1))
        for spare in (not self.upstream, False):
            a, b = (2 if at_most(run, 1) or (spare and not same(run, self.items)) else 1 for run in self.runs)
            if a * a_bytes + b * b_bytes <= free_bytes:
                return a, b
        return 0, 0

    @property
    def fits(self) -> bool:
        """Whether the kernel can run it, at all sizes that the product may have."""
        if any(
            extent % unit
            for x in (self.l1, self.l0)
            for extent, unit in zip(x[1:], self.product.units, strict=True)
        ):
            return False
        if (maps := self.product.maps) and max(
            itertools.compress(self.widths, maps.formulas)
        ) > MOST_BAND_WIDTH:
            return False
        return all(self.slots) and not (self.is_chunked and self.l1[:3] != (1, *self.l0[1:3]))

    @property
    def widths(self) -> tuple[int, int, int]:
        """In UB, of the rows of a tile of the result, of a and of b, as they lie in GM."""
        product, l1 = self.product, self.l1
        unit = width_unit(product.maps.present) if product.maps else 1
        a, b = (extent if x.transposed else l1.k for x, extent in zip(product.factors, l1[1:3], strict=True))
        return round_up(l1.n, unit), round_up(a, unit), round_up(b, unit)

    @property
    def direct_slots(self) -> int:
        """How many tiles of sums the vector cores' UBs hold for an epilogue, beside room for its bands."""
        if not (self.product.maps and self.chip.has_direct_paths):
            return 0
        room_bytes = SUB_BLOCKS * _SUMS_ROOM_BYTES // len(self.product.maps.present)
        return min(2, room_bytes // (self.l1.m * self.widths[0] * FLOAT32.itemsize))

    @property
    def overflows(self) -> list[str]:
        memories = ("L1", "L1", "L1", "L0A", "L0B", "the bias table", "L0C")
        return list({memory: 0 for memory, slots in zip(memories, self.slots, strict=True) if not slots})

    @cached_property
    def fields(self) -> dict[str, int]:
        """As `plan.tiling` has them."""
        product, l1, l0 = self.product, self.l1, self.l0
        return {
            "block_num": self.blocks,
            "m": product.m,
            "n": product.n,
            "k": product.k,
            "batch": product.batch_count,
            "inner_batch": product.batch[self.group_axis],
            "iter_batch_l1": l1.batches,
            "iter_batch_l0": l0.batches,
            "l2_n": Tile.whole(product).n if self.panel is None else self.panel * l1.n,
            **{f"l1_{axis}": getattr(l1, axis) for axis in "mnk"},
            **{f"base_{axis}": getattr(l0, axis) for axis in "mnk"},
        }


def natural_order(product: Product) -> tuple[int, ...]:
    return tuple(range(len(product.batch) + 2))
