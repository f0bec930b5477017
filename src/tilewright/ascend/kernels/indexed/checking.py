"""From indices to positions on their axes, one at a time or a tile at once. A bad index sets the status."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES
from tilewright.ascend.export.job import BAD_INDEX
from tilewright.ascend.ir.expr import Expr, Scalar, align_up, as_int, maximum, minimum, select, to_float
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.indexed.picks import FIRST_INDEX, Operands
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa import vector
from tilewright.ascend.language.isa.convert import cast
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ascend.language.isa.reduce import LANES, reduce_repeat
from tilewright.ascend.language.isa.scalar import get_value
from tilewright.ir.dtypes import FLOAT32, INT32, INT64

VECTOR_INDEX_DTYPES = (INT32, INT64)
MOST_VECTOR_PLACES = 1 << 24
"""The vector unit holds a position as a float32."""
MOST_VECTOR_INDICES = vector.MAX_REPEATS * LANES
_ACCUMULATING = (0, 8, 0)
"""The repeat strides with which a call combines all of its first source into 64 lanes."""


class Pick(NamedTuple):
    """What the indices at one place choose. A bad index is moved to the nearest end of its axis."""

    offset: Expr
    """In words of the table."""
    key: Expr
    """Its number among all that they could choose."""
    is_bad: Expr


def read_pick(k: Builder, operands: Operands, coordinates: Sequence[Scalar]) -> Pick:
    offset, key, bad_count = as_int(0), as_int(0), as_int(0)
    axes = zip(operands.index_extents, operands.index_strides, operands.signature.wraps, strict=True)
    for operand, (extent, stride, wraps) in enumerate(axes, FIRST_INDEX):
        index = get_value(operands.at(operand, coordinates), "index")
        wanted = k.let("wanted", select(index < 0, index + extent, index)) if wraps else index
        position = k.let("position", minimum(maximum(wanted, 0), extent - 1))
        offset, key = offset + position * stride, key * extent + position
        bad_count += position != wanted
    return Pick(offset, key, bad_count)


def report(k: Builder, operands: Operands, is_bad: Expr) -> None:
    """Any number of cores may set the status, since the store is atomic."""
    code = k.buffer("code", INT32, BLOCK_BYTES // INT32.itemsize)
    with k.when(is_bad):
        duplicate(code, BAD_INDEX, 1)
        data_copy_pad(operands.status, code, INT32.itemsize, atomic="max")


def load_indices(dst: Tensor, src: Tensor, count: Expr, **rows: Scalar) -> None:
    """A row's last block is filled with zeros, which are good indices."""
    item_bytes = dst.dtype.itemsize
    padding = align_up(count, BLOCK_BYTES // item_bytes) - count
    data_copy_pad(dst, src, count * item_bytes, right_padding=padding, padding_value=0, **rows)  # type: ignore[arg-type]


class VectorChecker:
    """Counts are multiples of 64, up to `MOST_VECTOR_INDICES`."""

    def __init__(self, k: Builder) -> None:
        self._lanes = k.buffer("lanes", FLOAT32, LANES)
        self._worst = k.buffer("worst", FLOAT32, LANES)
        self._result = k.buffer("result", FLOAT32, BLOCK_BYTES // FLOAT32.itemsize)
        duplicate(self._worst, 0.0, LANES)

    def positions(
        self, dst: Tensor, indices: Tensor, scratch: Tensor, count: Expr, extent: Expr, *, wraps: bool
    ) -> None:
        """As floats, each moved onto the axis. Rounding cannot bring a bad index there.

        `dst` is written after the indices are read, and may be their own buffer.
        """
        size = to_float(extent)
        cast(scratch, indices, count)
        if wraps:
            vector.mins(dst, scratch, 0.0, count)
            vector.maxs(dst, dst, -1.0, count)
            vector.muls(dst, dst, size, count)
            vector.sub(scratch, scratch, dst, count)
        vector.maxs(dst, scratch, 0.0, count)
        vector.mins(dst, dst, size - 1, count)
        vector.sub(scratch, scratch, dst, count)
        vector.abs_(scratch, scratch, count)
        vector.max_(self._worst, scratch, self._worst, vector.Repeats(LANES, count // LANES, _ACCUMULATING))

    def has_seen_bad(self) -> Expr:
        reduce_repeat(self._result, self._worst, "max", LANES, 1)
        return get_value(self._result, "excess") > 0

    def holds(self, keys: Tensor, key: Expr, scratch: Tensor, count: Expr) -> Expr:
        """Whether a float is among the keys."""
        vector.adds(scratch, keys, -key, count)
        vector.abs_(scratch, scratch, count)
        duplicate(self._lanes, 1.0, LANES)
        vector.min_(self._lanes, scratch, self._lanes, vector.Repeats(LANES, count // LANES, _ACCUMULATING))
        reduce_repeat(self._result, self._lanes, "min", LANES, 1)
        return get_value(self._result, "distance") == 0
