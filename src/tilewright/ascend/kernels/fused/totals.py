"""Reductions that outlast a tile: over the chunks of a row, and over the cores that share it."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ascend.ir.expr import Expr, align_up
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.calls import BLOCK_LANES, combiner, fold_lines
from tilewright.ascend.kernels.fused.flow import Node
from tilewright.ascend.kernels.fused.values import Values
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.cross_core import sync_all
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.rearrange import duplicate
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.ops import Op


class Total:
    """A reduction over the chunks so far. With a period, a sum moves to a second level that often."""

    def __init__(self, k: Builder, values: Values, node: Node, flush_period: Expr | None) -> None:
        self._k, self._period = k, flush_period if node.detail is Op.SUM else None
        self._combine, self._identity = combiner(node.detail), node.detail.identity(FLOAT32)
        self._count = values.tile.elems(node.form)
        levels = 1 if self._period is None else 2
        self._levels = [values.buffer(f"{node.detail}_total", node) for _ in range(levels)]
        for level in self._levels:
            duplicate(level, self._identity, self._count)

    def add(self, part: Tensor, count: Expr, chunk: Expr) -> None:
        recent = self._levels[0]
        self._combine(recent, recent, part, count)
        if self._period is not None:
            with self._k.when((chunk + 1) % self._period == 0):
                self._flush()
                duplicate(recent, self._identity, self._count)

    def _flush(self) -> None:
        recent, older = self._levels
        self._combine(older, older, recent, self._count)

    def finish(self) -> Tensor:
        if self._period is not None:
            self._flush()
        return self._levels[-1]


class Exchange:
    """The cores that share a tile's rows leave their totals in GM, and each then combines them all.

    All combine them in one order, and so get the same bits. Every reduction has its own place in GM.
    """

    def __init__(self, k: Builder, reductions: int, most_elems: Expr) -> None:
        self._k, self.parts, blocks = k, k.param("parts"), k.param("most_blocks")
        self._pitch = align_up(most_elems, BLOCK_LANES)
        self._region = blocks * self._pitch
        self._free = self.scratch = k.output("totals", FLOAT32, reductions * self._region)
        self._received = k.buffer("received", FLOAT32, self.parts * self._pitch, slots=2)
        self.part = k.let("part", k.block_index % self.parts)

    def combine(self, totals: Mapping[Node, Tensor], count: Expr) -> None:
        k, pitch, regions = self._k, self._pitch, []
        for total in totals.values():
            data_copy_pad(self._free[k.block_index * pitch], total, count * FLOAT32.itemsize)
            regions.append(self._free[(k.block_index - self.part) * pitch])
            self._free = self._free[self._region]
        sync_all()
        for turn, ((node, total), region) in enumerate(zip(totals.items(), regions, strict=True)):
            received = self._received.slot(turn)
            data_copy_pad(received, region, self.parts * pitch * FLOAT32.itemsize)
            fold_lines(k, node.detail, total, received, self.parts, pitch, count)
