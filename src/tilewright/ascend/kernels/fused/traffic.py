"""How a tile's operands pass between GM and the buffers that the arithmetic uses.

DMA moves a weave as the one run that it is in GM. In UB, Gather then takes it apart, or has put it together.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.ir.expr import Expr, Scalar, ceil_div, evaluate, minimum
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.flow import Node
from tilewright.ascend.kernels.fused.operands import Port
from tilewright.ascend.kernels.fused.values import Values
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.rearrange import duplicate, gather
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.dtypes import UINT32

_TABLE_SHARE = 32
"""A table of offsets takes one part in so many of UB. A tile is gathered in pieces of its length."""


class Offsets(NamedTuple):
    """A table for Gather: every `period`th element of a run, or the elements of so many planes in turn."""

    period: int
    item_bytes: int
    piece: int
    """How many elements of one operand it covers."""
    plane: Expr | None
    """For a store, the distance between the operands' buffers."""

    @property
    def length(self) -> int:
        return self.piece if self.plane is None else self.piece * self.period

    def values(self, tiling: Mapping[str, Any]) -> NDArray[np.uint32]:
        positions = np.arange(self.length)
        if self.plane is None:
            elements = positions * self.period
        else:
            elements = positions % self.period * evaluate(self.plane, dict(tiling)) + positions // self.period
        return np.array(elements * self.item_bytes, UINT32)


class _Run(NamedTuple):
    """A weave in UB, as DMA has it."""

    buffer: Tensor
    offsets: Offsets
    table: Tensor


class Traffic:
    """`ports` has each operand's, by slot. `zeroes_padding` is for plain calls, which read it."""

    def __init__(
        self, k: Builder, ports: Mapping[int, Port], values: Values, *, zeroes_padding: bool
    ) -> None:
        self._k, self._ports, self._values, self._zeroes_padding = k, ports, values, zeroes_padding
        self.tables: list[Offsets] = []
        """In the order of their GM tensors."""
        self._tables: dict[Hashable, tuple[Offsets, Tensor]] = {}
        self._runs: dict[Port, _Run] = {}
        self._planes: dict[Port, Tensor] = {}

    def buffer(
        self, name: str, node: Node, slot: int, *, slots: int, parts: Scalar, falls_short: bool
    ) -> Tensor:
        """Where an operand's tile is to be. `falls_short` says that DMA would not fill a line's padding."""
        port, values = self._ports[slot], self._values
        room = values.elems(node)
        if port.weave.period == 1:
            buffer = values.buffer(name, node, slots=slots, parts=parts)
            if falls_short and not port.operand.is_stored:
                self._clear(buffer, slots, room * parts)
            return buffer
        if port not in self._runs:
            self._declare_run(port, node)
        if not port.operand.is_stored:
            return values.buffer(name, node, parts=parts)
        if port not in self._planes:
            self._planes[port] = values.buffer(name, node, parts=port.weave.period)
        return self._planes[port][port.weave.phases[slot] * room]

    def _declare_run(self, port: Port, node: Node) -> None:
        period, is_stored, room = port.weave.period, port.operand.is_stored, self._values.elems(node)
        run = self._values.buffer(f"{port.operand.name}_run", node, slots=2, parts=period)
        if not is_stored:
            self._clear(run, 2, room * period)
        key = period, node.dtype.itemsize, node.form if is_stored else None
        if key not in self._tables:
            self._tables[key] = self._load_table(period, node.dtype.itemsize, room if is_stored else None)
        self._runs[port] = _Run(run, *self._tables[key])

    def _clear(self, buffer: Tensor, slots: int, count: Expr) -> None:
        for slot in range(slots if self._zeroes_padding else 0):
            duplicate(buffer.slot(slot), 0, count)

    def _load_table(self, period: int, item_bytes: int, plane: Expr | None) -> tuple[Offsets, Tensor]:
        k = self._k
        piece = max(1, k.chip.ub_bytes // _TABLE_SHARE // UINT32.itemsize // period // LANES) * LANES
        offsets = Offsets(period, item_bytes, piece, plane)
        table = k.buffer("offsets", UINT32, offsets.length)
        source = k.input(f"table{len(self.tables)}", UINT32, offsets.length)
        data_copy_pad(table, source, offsets.length * UINT32.itemsize)
        self.tables.append(offsets)
        return offsets, table

    def load(self, buffers: Mapping[int, Tensor], corner: Mapping[int, Expr], turn: Expr) -> None:
        """Bring the current tile of the operands in these slots.

        The copies stay together, so that they still overlap the arithmetic if they have to share their flags.
        """
        self._copy(buffers, corner, turn)
        for slot, buffer in buffers.items():
            if (port := self._ports[slot]) in self._runs:
                run, (period, phases) = self._runs[port].buffer.slot(turn), port.weave
                self._gather(port, buffer, 1, run, period, phases[slot])

    def store(self, buffers: Mapping[int, Tensor], corner: Mapping[int, Expr], turn: Expr) -> None:
        for port, planes in self._planes.items():
            if port.operand.slot in buffers:
                self._gather(port, self._runs[port].buffer.slot(turn), port.weave.period, planes, 1)
        self._copy(buffers, corner, turn)

    def _copy(self, buffers: Mapping[int, Tensor], corner: Mapping[int, Expr], turn: Expr) -> None:
        for port in dict.fromkeys(self._ports[slot] for slot in buffers):
            buffer = self._runs[port].buffer.slot(turn) if port in self._runs else buffers[port.operand.slot]
            port.move(buffer, corner, self._values.tile)

    def _gather(
        self, port: Port, dst: Tensor, dst_step: int, src: Tensor, src_step: int, phase: int = 0
    ) -> None:
        """A step is how many of a buffer's elements go by for each element of one operand."""
        k, (_, offsets, table), count = self._k, self._runs[port], self._values.tile.elems(port.operand.form)
        with k.loop("piece", ceil_div(count, offsets.piece), independent=True) as piece:
            start = k.let("piece_start", piece * offsets.piece)
            length = minimum(offsets.piece, count - start) * dst_step
            gather(dst[start * dst_step], src[start * src_step], table, length, phase * offsets.item_bytes)
