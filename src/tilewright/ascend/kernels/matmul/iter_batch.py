"""CANN's two templates that move several batches at once, with its conditions, group sizes and base tiles."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ascend.chips import KIB, Chip
from tilewright.ascend.kernels.matmul.product import Product
from tilewright.ascend.kernels.matmul.tiling import Tile, Tiling, natural_order
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.integers import ceil_div, round_down

_SMALL_BATCH_BYTES = 8 * KIB
_MOST_LARGE_BATCHES = 8
"""`iter_batch` groups no more than this of batches that are not small."""
_LEAST_BALANCE = 0.8


class BatchBytes(NamedTuple):
    """What one batch takes on chip, padded to fractals."""

    a: int
    b: int
    sums: int
    bias: int

    @classmethod
    def of(cls, product: Product) -> BatchBytes:
        _, m, n, k = Tile.whole(product)
        bias = 0 if product.bias is None else n * product.bias.dtype.itemsize
        return cls(m * k * product.itemsize, n * k * product.itemsize, m * n * FLOAT32.itemsize, bias)


def broadcast_axes(product: Product) -> tuple[list[int], list[int]]:
    """The batch axes along which a, and b, is repeated."""
    a, b = (
        [axis for axis, stride in enumerate(factor.batch_strides) if not stride and product.batch[axis] > 1]
        for factor in product.factors
    )
    return a, b


def iter_batch(product: Product, chip: Chip) -> Tiling:
    if any(broadcast_axes(product)):
        raise Ineligible("the batch shapes differ")
    size = _require_groups(product, chip)
    group = min(chip.l1_bytes // 2 // (size.a + size.b + size.bias), _batches_per_core(product, chip))
    if size.a + size.b > _SMALL_BATCH_BYTES:
        group = min(group, _MOST_LARGE_BATCHES)
    return _tiling(product, chip, min(group, product.batch[-1]), _batches_in_half_l0(size, chip) > 0)


def iter_batch_broadcast(product: Product, chip: Chip) -> Tiling:
    a_axes, b_axes = broadcast_axes(product)
    if len(a_axes + b_axes) != 1:
        kind = (
            "both sides are"
            if a_axes and b_axes
            else "several axes are"
            if a_axes or b_axes
            else "nothing is"
        )
        raise Ineligible(f"{kind} broadcast")
    size, last_axis = _require_groups(product, chip), len(product.batch) - 1
    shared = size.a if a_axes == [last_axis] else size.b if b_axes == [last_axis] else 0
    room = (chip.l1_bytes // 2 - shared - size.bias) // (size.a + size.b - shared)
    most, extent = min(room, _batches_per_core(product, chip)), product.batch[-1]
    group = max(divisor for divisor in range(1, most + 1) if extent % divisor == 0)
    if group < 2:
        raise Ineligible(f"no group size above 1 and up to {most} divides the last batch axis, of {extent}")
    fits_once = size.a <= chip.l0a_bytes and size.b <= chip.l0b_bytes and size.sums <= chip.l0c_bytes // 4
    return _tiling(product, chip, group, _batches_in_half_l0(size, chip) > 0 or fits_once)


def _batches_per_core(product: Product, chip: Chip) -> int:
    return ceil_div(product.batch_count, chip.cube_cores)


def _batches_in_half_l0(size: BatchBytes, chip: Chip) -> int:
    return min(chip.l0a_bytes // 2 // size.a, chip.l0b_bytes // 2 // size.b, chip.l0c_bytes // 2 // size.sums)


def _require_groups(product: Product, chip: Chip) -> BatchBytes:
    size = BatchBytes.of(product)
    if product.batch_count <= chip.cube_cores:
        raise Ineligible(
            f"the batch count, {product.batch_count}, does not exceed the {chip.cube_cores} cores"
        )
    if (needed := size.a + size.b + size.bias) > chip.l1_bytes // 2:
        raise Ineligible(f"one batch takes {needed} B, more than half of L1")
    return size


def _tiling(product: Product, chip: Chip, group: int, fits_l0: bool) -> Tiling:
    # CANN's broadcast template forgets the bias table here, and would overflow it.
    if fits_l0 and Tile.whole(product).n <= widest_tile(product, chip):
        l0 = Tile.whole(product, max(1, min(group, _batches_in_half_l0(BatchBytes.of(product), chip))))
    else:
        rounds = ceil_div(ceil_div(product.batch_count, group), chip.cube_cores)
        balance = product.batch_count / (chip.cube_cores * group * rounds)
        if balance < _LEAST_BALANCE:
            raise Ineligible(f"groups of {group} would keep the cores only {balance:.0%} busy")
        l0 = base_tile(product, chip)
    l1, last_axis = Tile.whole(product, group), len(product.batch) - 1
    keeps = 0 in (factor.batch_strides[last_axis] for factor in product.factors)
    tiling = Tiling(product, chip, l1, l0, last_axis, natural_order(product), keeps=keeps, upstream=True)
    if not tiling.fits:
        raise Ineligible("its tiles do not fit the chip's buffers")
    return tiling


def widest_tile(product: Product, chip: Chip) -> int:
    """The most columns that a tile may have: its bias takes half of the table."""
    return Tile.whole(product).n if product.bias is None else chip.bt_bytes // 2 // FLOAT32.itemsize


def base_tile(product: Product, chip: Chip) -> Tile:
    """The part of one batch that goes through the halves of L0 at a time."""
    _, m, n, k = Tile.whole(product)
    a_room, b_room = (size // 2 // product.itemsize for size in (chip.l0a_bytes, chip.l0b_bytes))
    if k >= min(m, n):  # the smaller of m and n stays whole
        k = max(1, min(k, a_room // m if m < n else b_room // n))
    m, n = min(m, a_room // k), min(n, b_room // k, widest_tile(product, chip))
    sums = chip.l0c_bytes // 2 // FLOAT32.itemsize
    while m * n > sums:
        m, n = (m - 1, n) if m >= n else (m, n - 1)
    return Tile(
        1, *(max(unit, round_down(x, unit)) for x, unit in zip((m, n, k), product.units, strict=True))
    )
