"""A fused kernel's GM tensors, and the copies between them and its tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import Expr, ceil_div, to_float
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.geometry import Geometry, Operand, Variation
from tilewright.ascend.kernels.fused.integers import is_integer
from tilewright.ascend.kernels.fused.tiles import Tile
from tilewright.ascend.kernels.kernel import Window
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import data_copy_pad, max_gm_gap_bytes
from tilewright.ascend.language.isa.scalar import get_value
from tilewright.ir.dtypes import BOOL, UINT8
from tilewright.ir.sizes import highest, maximum, minimum, same, typical

_MIN_BYPASSED_LINE_BYTES = 512


class Placement(NamedTuple):
    """Where an operand lies in its GM tensor."""

    window: Window
    tiling: dict[str, Any]


def place(geometry: Geometry, slot: int) -> Placement:
    """A tensor starts at its buffer's first element if it can, so that offsets keep their alignment."""
    operand, offset_bytes = geometry.operands[slot], geometry.work.views[slot].offset_bytes
    item_bytes = operand.dtype.itemsize
    reaches = [
        (axis.extent - 1) * stride for axis, stride in zip(geometry.axes, operand.strides, strict=True)
    ]
    start_bytes = minimum(offset_bytes % item_bytes, offset_bytes + sum(minimum(x, 0) for x in reaches))
    offset = (offset_bytes - start_bytes) // item_bytes
    last = offset + sum(maximum(x, 0) for x in reaches) // item_bytes
    tiling = {
        f"{operand.name}_elems": last + geometry.weaves[slot].reach(1),
        f"{operand.name}_offset": offset,
        f"{operand.name}_strides": [stride // item_bytes for stride in operand.strides],
    }
    return Placement(Window(slot, start_bytes), tiling)


def bypasses_l2(geometry: Geometry, operand: Operand, chip: Chip) -> bool:
    """Whether to leave L2 to the stores, given that the kernel reads each tile of the operand once."""
    elements = typical(geometry.work.rows * geometry.work.row_elems)
    long_axes = [position for position, axis in enumerate(geometry.axes) if axis.extent > 1]
    large = [each for each in geometry.operands if all(each.strides[position] for position in long_axes)]
    return (
        operand in large
        and not operand.is_stored
        and typical(geometry.lanes) * operand.dtype.itemsize >= _MIN_BYPASSED_LINE_BYTES
        and elements * sum(each.dtype.itemsize for each in large) > chip.l2_bytes
    )


class Port:
    """The GM tensor of a weave, named after its first operand.

    `takes_whole_lines` says that a tile's lines are all of the lane axis, with no padding.
    """

    def __init__(
        self, k: Builder, geometry: Geometry, operand: Operand, *, is_read_once: bool, takes_whole_lines: bool
    ) -> None:
        name, self.operand, self._k = operand.name, operand, k
        declare = k.output if operand.is_stored else k.input
        bypass_l2 = is_read_once and bypasses_l2(geometry, operand, k.chip)
        whole = declare(
            name,
            UINT8 if operand.dtype == BOOL else operand.dtype,
            k.param(f"{name}_elems"),
            bypass_l2=bypass_l2,
        )
        self._first = whole[k.param(f"{name}_offset")]
        self._strides = k.param(f"{name}_strides", length=len(geometry.axes))
        self._line_stride = self._strides[geometry.line_position]
        self.weave = weave = geometry.weaves[operand.slot]
        line_elems = operand.strides[geometry.line_position] // operand.dtype.itemsize
        lines_touch = all(
            same(line_elems, x) for x in (geometry.lanes * weave.period, weave.reach(geometry.lanes))
        )
        self._is_one_run = geometry.lines == 1 or (takes_whole_lines and lines_touch)
        self._is_one_element = geometry.is_one_element(operand)
        self._is_far_apart = highest(operand.strides[geometry.line_position]) > max_gm_gap_bytes(k.chip)

    def read_scalar(self, corner: Mapping[int, Expr]) -> Expr:
        """A float, unless the operand is of integers."""
        value = get_value(self._at(corner), f"{self.operand.name}_value")
        return value if is_integer(self.operand.dtype) else to_float(value)

    def move(self, buffer: Tensor, corner: Mapping[int, Expr], tile: Tile) -> None:
        """Load or store the tile whose first element has these coordinates, by position of the axis."""
        operand, item_bytes = self.operand, self.operand.dtype.itemsize
        if operand.form is Variation.LINES:
            tile = tile._replace(lines=self.weave.reach(tile.lines))
        else:
            tile = Tile(tile.lines, self.weave.reach(tile.lanes), tile.width * self.weave.period)
        buffer = buffer.view(self._first.dtype)  # the arithmetic holds the bits of 32-bit integers as floats
        ends = (self._at(corner), buffer) if operand.is_stored else (buffer, self._at(corner))
        if operand.form is not Variation.FULL or self._is_one_run:
            count = 1 if self._is_one_element else tile._replace(width=tile.lanes).elems(operand.form)
            data_copy_pad(*ends, count * item_bytes)
            return
        if self._is_far_apart:  # the gap from line to line does not fit the field of one copy
            with self._k.loop("line", tile.lines) as line:
                gm, ub = self._at(corner)[line * self._line_stride], buffer[line * tile.width]
                data_copy_pad(*((gm, ub) if operand.is_stored else (ub, gm)), tile.lanes * item_bytes)
            return
        block_elems = BLOCK_BYTES // item_bytes
        gm_gap = (self._line_stride - tile.lanes) * item_bytes
        ub_gap = tile.width // block_elems - ceil_div(tile.lanes, block_elems)
        dst_gap, src_gap = (gm_gap, ub_gap) if operand.is_stored else (ub_gap, gm_gap)
        data_copy_pad(
            *ends, tile.lanes * item_bytes, block_count=tile.lines, src_stride=src_gap, dst_stride=dst_gap
        )

    def _at(self, corner: Mapping[int, Expr]) -> Tensor:
        moving = (position for position in corner if self.operand.strides[position])
        return self._first[sum(corner[position] * self._strides[position] for position in moving)]
