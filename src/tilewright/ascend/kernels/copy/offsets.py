"""Computing Gather's table on the core: from each stored lane's number to that of the loaded lane."""

from __future__ import annotations

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES
from tilewright.ascend.ir.expr import Expr, Scalar, minimum, to_float
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.convert import cast, floor
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ascend.language.isa.scalar import set_value
from tilewright.ascend.language.isa.vector import add, adds, maxs, mins, muls


class OffsetTable:
    """The vector unit divides only floats. Lanes are so few that those err by far less than 0.5.

    `scratch` has two slots of `lanes` float32 elements.
    """

    def __init__(self, k: Builder, table: Tensor, scratch: Tensor, lanes: Expr) -> None:
        self._k, self._table, self._lanes = k, table.view(np.int32), lanes
        self._rest, self._term, self._total = scratch.slot(0), scratch.slot(1), table.view(np.float32)
        k.comment("Number the stored lanes from 0.5, so that no quotient below is near a whole number.")
        for lane in range(BLOCK_BYTES // 4):
            set_value(self._rest[lane], lane + 0.5)
        filled = k.var("filled", BLOCK_BYTES // 4)
        with k.while_(filled < lanes):
            adds(self._rest[filled], self._rest, to_float(filled), minimum(filled, lanes - filled))
            k.assign(filled, filled * 2)
        duplicate(self._total, 0.0, lanes)
        self._start = k.var("first_lane", -0.5)

    def add_axis(self, extent: Expr, pitch: Expr, step: Expr) -> None:
        """The outermost one left, which moves by `pitch` stored lanes and by `step` loaded ones."""
        rest, term, lanes = self._rest, self._term, self._lanes
        self._k.assign(self._start, self._start - minimum(step, 0) * (extent - 1))
        muls(term, rest, 1 / pitch, lanes)
        floor(term, term, lanes)
        muls(term, term, to_float(-pitch), lanes)
        add(rest, rest, term, lanes)
        muls(term, term, -step / pitch, lanes)
        add(self._total, self._total, term, lanes)

    def add_last_axis(self, extent: Expr, step: Expr) -> None:
        """One of pitch 1, which needs no division."""
        self._k.assign(self._start, self._start + 0.5 - 0.5 * step - minimum(step, 0) * (extent - 1))
        muls(self._rest, self._rest, to_float(step), self._lanes)

    def finish(self, loaded_lanes: Expr, lane_bytes: Scalar) -> None:
        """What is left of a lane's number counts loaded lanes too."""
        table, total, lanes = self._table, self._total, self._lanes
        add(total, total, self._rest, lanes)
        adds(total, total, self._start, lanes)
        cast(table, total, lanes)
        self._k.comment("The lanes that pad a row may point anywhere in the box, but not outside it.")
        maxs(table, table, 0, lanes)
        mins(table, table, loaded_lanes - 1, lanes)
        muls(table, table, lane_bytes, lanes)
