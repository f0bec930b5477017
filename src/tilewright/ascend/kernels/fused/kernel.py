"""The loops of a fused kernel, and the guards of what it caches.

Cores share out the tiles of the kept axes. In the `map` template they share the chunks of the swept axis too.
A `resident` tile holds whole rows, and is swept as often as the reductions need. In `split`, each sweep is a
loop that streams the rows through UB in chunks. `shared` is `split` with several cores for each tile, which
take a part of its chunks each and meet after every sweep.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import Const, Expr, Scalar, align_up, ceil_div, labelled, minimum
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Storage, Tensor
from tilewright.ascend.kernels.copy.words import deal, unravel
from tilewright.ascend.kernels.fused.flow import Flow, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.fused.lowering import Lowering
from tilewright.ascend.kernels.fused.operands import Port
from tilewright.ascend.kernels.fused.tiles import Places, Style, Tile, tensor
from tilewright.ascend.kernels.fused.totals import Exchange, Total
from tilewright.ascend.kernels.fused.traffic import Traffic
from tilewright.ascend.kernels.fused.values import Values
from tilewright.ascend.language.builder import Builder
from tilewright.ir.dtypes import INT64

IN_CHUNKS = ("split", "shared")


class Recipe(NamedTuple):
    """All that a program depends on, besides its lowering."""

    template: str
    style: Style
    splits_lanes: bool
    """Whether the lane axis takes more than one tile."""
    is_cascaded: bool
    """Whether a row has so many chunks that their sum is taken in two levels, to keep its accuracy."""
    has_rooms: bool
    """Whether the tile varies over a range of sizes. Buffers then keep the size and place of the largest."""


class Built:
    """A kernel. Many are built only to learn that their buffers do not fit, and are never synchronised."""

    def __init__(self, lowering: Lowering, recipe: Recipe, chip: Chip) -> None:
        with Builder(f"fused_{recipe.template}", chip) as self._k:
            kernel = _Kernel(self._k, lowering, recipe)
            kernel.emit()
        self.unsynchronised = self._k.build(sync=False)
        self.guards = list(dict.fromkeys(kernel.guards))
        """The kinds of refresh in use."""
        self.functions = kernel.values.functions
        self.slots = [port.operand.slot for port in dict.fromkeys(kernel.ports.values())]
        self.tables = kernel.traffic.tables
        self.scratch: Storage | None = kernel.exchange.scratch.storage if kernel.exchange else None
        """What its GM tensors are: these operands, then these tables, and then any scratch."""
        self.repeats_broadcast = kernel.values.repeats_broadcast

    @functools.cached_property
    def program(self) -> Program:
        return self._k.build()


def lane_unit(flow: Flow) -> int:
    """The multiple to which lines are padded."""
    return BLOCK_BYTES // min(
        (node.dtype.itemsize for node in flow.nodes if Variation.LANES in node.form), default=4
    )


class _Kernel:
    # Known once the loop over a core's tiles is open.
    counts: list[Expr]
    """The extent of each of a tile's coordinates."""
    first: Expr
    index: Expr
    kept_count: Expr

    def __init__(self, k: Builder, lowering: Lowering, recipe: Recipe) -> None:
        self.k, self.recipe, self.flow = k, recipe, lowering.flow
        self.geometry = geometry = self.flow.geometry
        self.guards: list[str] = []
        self.kept = list(k.param("kept", length=len(geometry.kept)))
        self.swept = list(k.param("swept", length=len(geometry.swept)))
        self.tile_kept, self.tile_swept = k.param("tile_kept"), k.param("tile_swept")
        self.tile_lines: Expr | None = k.param("tile_lines") if geometry.within_row else None
        self.flush_period = k.param("flush_period") if recipe.is_cascaded else None
        self.unit = lane_unit(self.flow)
        whole_lines = not recipe.splits_lanes and not recipe.style.is_padded
        self.ports: dict[int, Port] = {}
        is_read_once = recipe.template not in IN_CHUNKS
        for operand in geometry.operands:
            if not (weave := geometry.weaves[operand.slot]).phases[operand.slot]:
                port = Port(k, geometry, operand, is_read_once=is_read_once, takes_whole_lines=whole_lines)
                self.ports |= dict.fromkeys(weave.phases, port)
        lines, lanes, _ = self._tile(self.tile_kept, self.tile_swept, self.tile_lines)
        if recipe.has_rooms:
            lines, lanes = k.param("most_lines"), k.param("most_lanes")
        largest = Tile(lines, lanes, labelled("tile_width", align_up(lanes, self.unit)))
        self.values = Values(k, self.flow, recipe.style, largest, self._load)
        zeroes_padding = recipe.style.is_padded and not self.flow.in_registers
        self.traffic = Traffic(k, self.ports, self.values, zeroes_padding=zeroes_padding)
        for node in self.flow.nodes:
            if node.op is Prim.PARAMETER:
                self.values.places[node] = k.param(node.detail, int if node.dtype == INT64 else float)
        self.stores = {node: slot for slot, node in enumerate(lowering.stores)}
        self.needed = self.flow.ancestry(self.stores)
        self.cached = [node for node in lowering.cached if node in self.needed]
        self.refreshed: set[Node] = set()
        """The cached nodes that an earlier sweep has produced."""
        self.corner: dict[int, Expr] = {}
        """The coordinates of the tile's first element, by position of the axis."""
        self.turn: Expr = Const(0)
        """Picks the slot of a double buffer."""
        self.chunk_counts = [
            *self.swept[:-1],
            labelled("swept_tiles", ceil_div(self.swept[-1], self.tile_swept)),
        ]
        """How many chunks a row has along each of its axes."""
        if self.tile_lines is not None:
            self.chunk_counts[-2] = labelled("line_tiles", ceil_div(self.swept[-2], self.tile_lines))
        self.chunks = labelled("chunks", _product(self.chunk_counts))
        self.buffers = self._declare_buffers()
        self.exchange: Exchange | None = None
        if recipe.template == "shared":
            reductions = sum(node.op is Prim.REDUCE for node in self.needed)
            self.exchange = Exchange(k, reductions, largest.elems(geometry.kept_form))

    def _tile(self, kept: Expr, swept: Expr, lines: Expr | None) -> Tile:
        across, lanes = (kept, swept) if self.geometry.along_rows else (swept, kept)
        lines = across if lines is None else lines
        return Tile(lines, lanes, align_up(lanes, self.unit))

    def _enter_tile(self, kept: Expr, swept: Expr, lines: Expr | None) -> None:
        tile = self._tile(kept, swept, lines)
        self.values.tile = tile._replace(width=self.k.let("width", tile.width))

    def _declare_buffers(self) -> dict[Node, Tensor]:
        """A buffer for each operand and each cached value. What DMA refills as others work has two slots."""
        is_split, buffers = self.recipe.template in IN_CHUNKS, {}
        uncached = self.flow.ancestry(self.stores, self.cached.__contains__)
        for node in self.needed:
            is_load = node.op is Prim.LOAD and bool(node.form)
            parts: Scalar = 1
            slot = node.detail if is_load else self.stores.get(node)
            if node in self.cached:
                name, slots = "cache", 2 if is_load and not self._never_changes(node) else 1
                if is_split and node.is_streamed:
                    slots, parts = 1, self.chunks
            elif slot is not None:
                name = f"{self.geometry.operands[slot].name}_tile"
                slots = 1 if node not in uncached and self._never_changes(node) else 2
            else:
                continue
            if slot is None:
                buffers[node] = self.values.buffer(name, node, slots=slots, parts=parts)
                continue
            # DMA pads a line to a block, but plain calls read all of its width, which suits narrower dtypes.
            falls_short = Variation.LANES in node.form and node.dtype.itemsize * self.unit > BLOCK_BYTES
            buffers[node] = self.traffic.buffer(
                name, node, slot, slots=slots, parts=parts, falls_short=falls_short
            )
        return buffers

    def _never_changes(self, node: Node) -> bool:
        """Whether a core produces a cached node, or what only such a node reads, just once."""
        return (
            node.is_streamed
            and self.recipe.template not in IN_CHUNKS
            and not self._moving_coordinates([node])
        )

    @property
    def _deals_chunks(self) -> bool:
        return self.recipe.template == "map" and self.recipe.splits_lanes

    def _moving_coordinates(self, nodes: Iterable[Node]) -> int:
        """How many of a tile's coordinates, from the slowest, it takes to tell when the nodes change."""
        outer = len(self.kept) - 1
        loads = [n for n in self.flow.ancestry(nodes) if n.op is Prim.LOAD]
        strides = [self.ports[load.detail].operand.strides for load in loads]
        if self._deals_chunks:
            return outer + 1
        return max(
            (position + 1 for each in strides for position in range(outer) if each[position]), default=0
        )

    def emit(self) -> None:
        k, outer = self.k, len(self.kept) - 1
        # The tile of the kept axis is the fastest coordinate, so that what is cached lasts as long as it can.
        self.counts = [
            *self.kept[:-1],
            *self.chunk_counts[-1:] * self._deals_chunks,
            k.let("kept_tiles", ceil_div(self.kept[-1], self.tile_kept)),
        ]
        if self.exchange:
            self.first = k.let("first", k.block_index // self.exchange.parts)
            stop = self.first + 1
        else:
            self.first, stop = deal(k, k.let("tiles", _product(self.counts)))
        with k.loop("index", self.first, stop) as self.index:
            coordinates, self.turn = unravel(k, self.index, self.counts), self.index
            self.corner = dict(enumerate(coordinates[:outer]))
            self.kept_count = self._enter_axis("kept", outer, coordinates[-1], self.tile_kept, self.kept[-1])
            swept = self._enter_swept(coordinates[outer]) if self._deals_chunks else self.tile_swept
            self._enter_tile(self.kept_count, swept, self.tile_lines)
            if self.recipe.template in IN_CHUNKS:
                self._split()
            else:
                self._resident()

    def _enter_axis(self, name: str, position: int, tile: Expr, size: Expr, extent: Expr) -> Expr:
        """Note where the tile starts along an axis, and return how much of it the tile has."""
        self.corner[position] = start = self.k.let(f"{name}_start", tile * size)
        return self.k.let(f"{name}_count", minimum(size, extent - start))

    def _enter_swept(self, chunk: Expr) -> Expr:
        return self._enter_axis("swept", len(self.geometry.axes) - 1, chunk, self.tile_swept, self.swept[-1])

    def _load(self, nodes: Collection[Node]) -> Places:
        buffers = {
            node: self.values.homes[node] if node in self.cached else self.buffers[node].slot(self.turn)
            for node in nodes
            if node.form
        }
        self.traffic.load({node.detail: buffer for node, buffer in buffers.items()}, self.corner, self.turn)
        scalars = {node: self.ports[node.detail].read_scalar(self.corner) for node in nodes if not node.form}
        return {**buffers, **scalars}

    def _house(self, stores: Iterable[Node]) -> None:
        for node in stores:
            self.values.house(node, self.buffers[node].slot(self.turn))

    def _store(self, stores: Iterable[Node]) -> None:
        self.traffic.store({self.stores[n]: self.values.homes[n] for n in stores}, self.corner, self.turn)

    def _resident(self) -> None:
        self._house(self.stores)
        self.values.load_all(self.stores, besides=self.cached)
        by_period = sorted(self.cached, key=lambda node: self._moving_coordinates([node]))
        for moving, group in itertools.groupby(by_period, key=lambda node: self._moving_coordinates([node])):
            nodes, (period, is_due) = list(group), self._period(moving)
            self.turn = self.k.let("period", self.index // period) if moving else Const(0)
            self.values.homes.update((node, self.buffers[node].slot(self.turn)) for node in nodes)
            self._refresh("Fused" if moving else "Origin", is_due, nodes)
        roots = [
            nodes for stage in self.flow.stages(self.stores, stores_last=False) for nodes in stage if nodes
        ]
        for number, nodes in enumerate(roots):
            self.values.compute(nodes, later=[node for later in roots[number + 1 :] for node in later])
        self._store(self.stores)

    def _period(self, moving: int) -> tuple[Expr, Expr]:
        """For how many tiles the first `moving` coordinates stand still, and whether this one starts them."""
        period, is_first = _product(self.counts[moving:]), self.index == self.first
        return period, is_first | (self.index % period == 0) if moving else is_first

    def _refresh(self, kind: str, is_due: Expr, nodes: Collection[Node]) -> None:
        self.guards.append(kind)
        self.k.comment(f"input_cache: {kind} refresh")
        with self.k.when(is_due), self.values.scope():
            self.values.compute(nodes)
        self.values.places.update((node, self.values.homes[node]) for node in nodes)

    def _split(self) -> None:
        row_stores = [node for node in self.stores if not node.is_streamed]
        self._house([*row_stores, *(node for node in self.cached if not node.is_streamed)])
        stages = self.flow.stages(self.stores, stores_last=True)
        for number, (row_values, sweep) in enumerate(stages):
            later = [node for stage in stages[number + 1 :] for nodes in stage for node in nodes]
            self.values.compute(row_values, later=[*sweep, *later])
            if sweep:
                self._sweep(sweep)
        with self.k.when(self.exchange.part == 0) if self.exchange else contextlib.nullcontext():
            self._store(row_stores)

    def _sweep(self, roots: list[Node]) -> None:
        """One loop over the chunks of the tile's rows."""
        k, values, outer_tile = self.k, self.values, self.values.tile
        stores = [node for node in roots if node in self.stores]
        totals = {node: Total(k, values, node, self.flush_period) for node in roots if node.op is Prim.REDUCE}
        part, parts = (self.exchange.part, self.exchange.parts) if self.exchange else (0, 1)
        with (
            k.loop("chunk", self.chunks * part // parts, self.chunks * (part + 1) // parts) as chunk,
            values.scope(),
        ):
            *outer, inner = unravel(k, chunk, self.chunk_counts)
            outer_corner, self.turn = dict(self.corner), chunk
            self.corner.update(enumerate(outer, len(self.kept)))
            lines, position = self.tile_lines, self.geometry.line_position
            if lines is not None:
                lines = self._enter_axis("line", position, outer[-1], lines, self.swept[-2])
            self._enter_tile(self.kept_count, self._enter_swept(inner), lines)
            self._house(stores)
            values.load_all(roots, besides=self.cached)
            self._refresh_chunk(roots, chunk)
            values.compute(roots)
            for node, total in totals.items():
                total.add(tensor(node, values.places), values.tile.elems(node.form), chunk)
            self._store(stores)
        values.tile, self.turn, self.corner = outer_tile, self.index, outer_corner
        finished = {node: total.finish() for node, total in totals.items()}
        if self.exchange and finished:
            self.exchange.combine(
                finished, outer_tile.lines if self.geometry.along_rows else outer_tile.lanes
            )
        values.places.update(finished)
        values.places.update((node, values.homes[node]) for node in self.refreshed if not node.is_streamed)

    def _refresh_chunk(self, roots: list[Node], chunk: Expr) -> None:
        """An A cache holds every chunk of what rows share, and an R cache what the chunks of a row share."""
        values = self.values
        for node in self.cached:
            if node.is_streamed:
                values.homes[node] = self.buffers[node][chunk * values.elems(node)]
                if node in self.refreshed:
                    values.places[node] = values.homes[node]
        reached = self.flow.ancestry(roots, lambda node: node in values.places or node in self.cached)
        due = [node for node in reached if node in self.cached and node not in values.places]
        if shared := [node for node in due if node.is_streamed]:
            self._refresh("A", self._period(self._moving_coordinates(shared))[1], shared)
        if of_rows := [node for node in due if not node.is_streamed]:
            self._refresh("R", chunk == 0, of_rows)
        self.refreshed.update(due)


def _product(factors: Iterable[Scalar]) -> Expr:
    return functools.reduce(operator.mul, factors, Const(1))
