"""How a `MapReduce` lies in UB.

A tile is a block of lines, each a run of lanes. It spans the innermost kept axis and the innermost swept
axis, one along the lanes and the other across the lines; or else, within one row, the two innermost swept
axes. All other axes are loops around it.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tilewright.ascend.ir.expr import Expr
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.axes import Axis
from tilewright.ir.dtypes import DType
from tilewright.ir.integers import ceil_div
from tilewright.ir.mapreduce import Level, MapReduce
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.sizes import Size

T = TypeVar("T", int, Expr)

_MAX_PERIOD = 8
_MAX_PERIOD_OF_LINES = 64
"""A weave's gaps are read too, which matters little for an operand of one element a line."""


class Variation(enum.IntFlag):
    """Along which of a tile's two axes a value changes."""

    SCALAR = 0
    LINES = 1
    """One element for each line, packed."""
    LANES = 2
    """One line that stands for all."""
    FULL = 3


class Operand(NamedTuple):
    slot: int
    name: str
    dtype: DType
    form: Variation
    strides: tuple[int, ...]
    """In bytes, along `Geometry.axes`."""
    is_stored: bool
    is_streamed: bool
    """Whether it changes along a row."""


class Weave(NamedTuple):
    """Operands whose elements alternate in GM, as x[::2] and x[1::2] do, and that one copy moves together.

    An operand without gaps is a weave of its own, of period 1.
    """

    period: int
    """From one element of an operand to its next, in elements."""
    phases: dict[int, int]
    """For each operand's slot, how many elements after the first operand it starts."""

    def reach(self, count: T) -> T:
        """The length of the run that holds so many elements of each."""
        return count * self.period - (self.period - 1 - max(self.phases.values()))


@dataclass(frozen=True, eq=False)
class Geometry:
    work: MapReduce
    along_rows: bool
    """Whether the lanes run along the swept axis. Otherwise each lane is a row of its own."""
    within_row: bool = False
    """Whether the lines too are of one row. A value of the row is then repeated for each line."""

    @functools.cached_property
    def kept(self) -> tuple[Axis, ...]:
        has_unit = self.within_row or not self.work.kept
        return (*self.work.kept, self._unit_axis) if has_unit else self.work.kept

    @functools.cached_property
    def swept(self) -> tuple[Axis, ...]:
        return self.work.swept or (self._unit_axis,)

    @property
    def _unit_axis(self) -> Axis:
        return Axis(1, (0,) * len(self.work.views))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.kept + self.swept

    @property
    def kept_form(self) -> Variation:
        return Variation.LINES if self.along_rows else Variation.LANES

    @property
    def swept_form(self) -> Variation:
        return Variation.LANES if self.along_rows else Variation.LINES

    @property
    def line_position(self) -> int:
        """Of the axis across the lines, in `axes`."""
        if self.within_row:
            return len(self.axes) - 2
        return len(self.kept if self.along_rows else self.axes) - 1

    @property
    def lane_position(self) -> int:
        return len(self.axes if self.along_rows else self.kept) - 1

    @property
    def lines(self) -> int:
        return self.axes[self.line_position].extent

    @property
    def lanes(self) -> int:
        return self.axes[self.lane_position].extent

    @property
    def outer_rows(self) -> int:
        return math.prod(axis.extent for axis in self.kept[:-1])

    @property
    def most_tiles(self) -> int:
        """How many cores can work without sharing a row."""
        return self.work.rows if self.along_rows else self.outer_rows * ceil_div(self.lanes, LANES)

    @property
    def needs_whole_rows(self) -> bool:
        """Whether all of a row must go to one core, for a reduction or for a store that is made once."""
        body = self.work.body
        stores_rows = any(body[value].level is not Level.ELEMENT for value in self.work.stores)
        return stores_rows or any(instruction.op in REDUCTIONS for instruction in body)

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        work, stored = self.work, len(self.work.stores)
        values = dict(enumerate(work.body[value] for value in work.stores))
        values |= {instruction.slot: instruction for instruction in work.body if instruction.op is Op.LOAD}
        operands = []
        for slot, (_, dtype, level, _, _) in sorted(values.items()):
            is_stored, is_streamed = slot < stored, level is Level.ELEMENT
            form = self.swept_form if self.swept[-1].strides[slot] else Variation.SCALAR
            other = self.swept[-2] if self.within_row else self.kept[-1]
            # With a single row there is no telling, and a whole tile needs no broadcast.
            if is_stored or other.strides[slot] or (form and other.extent == 1):
                form |= self.kept_form
            name = f"out{slot}" if is_stored else f"in{slot - stored}"
            strides = tuple(axis.strides[slot] for axis in self.axes)
            operands.append(Operand(slot, name, dtype, form, strides, is_stored, is_streamed))
        return tuple(operands)

    def is_one_element(self, operand: Operand) -> bool:
        """Whether it is a result of the row that all of a tile's lines belong to."""
        return self.within_row and operand.is_stored and not operand.is_streamed

    @functools.cached_property
    def weaves(self) -> dict[int, Weave]:
        """By slot."""
        weaves: dict[int, Weave] = {}
        latest: dict[Hashable, tuple[Weave, int]] = {}
        views = self.work.views
        for operand in sorted(self.operands, key=lambda operand: views[operand.slot].offset_bytes):
            view, period = views[operand.slot], self._period(operand)
            kind = view.buffer, operand._replace(slot=0, name="")
            weave, start_bytes = latest.get(kind, (None, 0))
            phase, spare = divmod(view.offset_bytes - start_bytes, operand.dtype.itemsize)
            if weave is None or spare or not 0 < phase < period:
                weave, phase = Weave(period, {}), 0
                latest[kind] = weave, view.offset_bytes
            weave.phases[operand.slot], weaves[operand.slot] = int(phase), weave
        return weaves

    def _period(self, operand: Operand) -> int:
        """1 unless its elements lie a fixed few apart, and Gather takes their width."""
        is_of_lines, item_bytes = operand.form is Variation.LINES, operand.dtype.itemsize
        period = operand.strides[self.line_position if is_of_lines else self.lane_position] // item_bytes
        most = _MAX_PERIOD_OF_LINES if is_of_lines else _MAX_PERIOD
        return period if not isinstance(period, Size) and 1 < period <= most and item_bytes in (2, 4) else 1

    def can_move(self, operand: Operand) -> bool:
        """Whether DataCopyPad moves a tile of the operand's weave. A store may not write to gaps."""
        item_bytes, weave = operand.dtype.itemsize, self.weaves[operand.slot]
        line_stride, lane_stride = operand.strides[self.line_position], operand.strides[self.lane_position]
        if any(stride % item_bytes for stride in operand.strides):
            return False
        is_filled = sorted(weave.phases.values()) == [*range(weave.period)]
        if operand.is_stored and weave.period > 1 and not is_filled:
            return False
        if Variation.LANES in operand.form and self.lanes > 1 and lane_stride != weave.period * item_bytes:
            return False
        if Variation.LINES not in operand.form or self.lines == 1 or self.is_one_element(operand):
            return True
        if operand.form is Variation.LINES:
            return line_stride == weave.period * item_bytes
        return weave.reach(self.lanes) * item_bytes <= line_stride
