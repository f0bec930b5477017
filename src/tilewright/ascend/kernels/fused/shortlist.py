"""The ways in which a kernel's axes can lie in a tile, and which of them are worth planning."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.geometry import Geometry
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ir.axes import Axis
from tilewright.ir.integers import ceil_div
from tilewright.ir.mapreduce import MapReduce, sweeps_before
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.sizes import highest, representative, typical

# Rough costs in cycles, which only have to tell a good geometry from one that is several times worse.
_LINE_CYCLES = 20
_LANES_PER_CYCLE = 8
_TILE_CYCLES = 1500
_TILE_ELEMS, _TILE_LINES = 8192, 255
_LONG_LINE = 2048
_LEAST_SHARE_ELEMS = 4096
_MARGIN = 2
_MOST_PLANNED = 3


def geometries(work: MapReduce) -> Iterator[Geometry]:
    """The plainest comes first."""
    plain = Geometry(work, along_rows=True)
    # No instruction multiplies the lanes of a line together.
    if not any(instruction.op is Op.PROD for instruction in work.body):
        yield plain
        if plain.needs_whole_rows and len(work.swept) > 1:
            yield replace(plain, within_row=True)
        if _suits_single_lines(plain):
            swept = (*work.swept[:-1], Axis(1, (0,) * len(work.views)), work.swept[-1])
            yield Geometry(work.with_axes(work.kept, swept), along_rows=True, within_row=True)
        # Where the innermost kept axis is too short to fill a tile, a longer one can give it its lines.
        for position, axis in enumerate(work.kept):
            if typical(axis.extent - plain.lines) > 0 and typical(plain.lines * plain.lanes) < _TILE_ELEMS:
                kept = (*work.kept[:position], *work.kept[position + 1 :], axis)
                yield replace(plain, work=work.with_axes(kept, work.swept))
    if plain.needs_whole_rows:
        yield Geometry(work, along_rows=False)


def shortlist(work: MapReduce, chip: Chip) -> list[Geometry]:
    """Those whose operands DMA can move and that may prove fastest, the likeliest first."""
    costs = {g: rough_cycles(g, chip) for g in geometries(work) if all(map(g.can_move, g.operands))}
    ranked = sorted(costs, key=costs.__getitem__)[:_MOST_PLANNED]
    return [geometry for geometry in ranked if costs[geometry] <= _MARGIN * costs[ranked[0]]]


def _suits_single_lines(plain: Geometry) -> bool:
    """A tile of one line needs no broadcasts, since all that does not change along the lanes is a scalar.

    A row's own inputs would then be read from GM for every chunk, where `input_cache` reads them once.
    """
    has_row_inputs = any(not operand.is_stored and not operand.is_streamed for operand in plain.operands)
    is_long = typical(plain.lanes) >= _LONG_LINE and _is_swept_from_gm(plain)
    return plain.needs_whole_rows and bool(plain.work.kept) and is_long and not has_row_inputs


def _is_swept_from_gm(geometry: Geometry) -> bool:
    return len(geometry.swept) > 1 + geometry.within_row or typical(geometry.work.row_elems) > 2 * _TILE_ELEMS


def sharers(geometry: Geometry, chip: Chip) -> int:
    """How many cores could share each tile's rows, and have enough work to be worth meeting for."""
    work, tiles = geometry.work, geometry.most_tiles
    if not any(instruction.op in REDUCTIONS for instruction in work.body):
        return 1
    elems = typical(work.rows * work.row_elems // tiles)
    return max(1, min(chip.vector_cores // highest(tiles), elems // _LEAST_SHARE_ELEMS))


def rough_cycles(geometry: Geometry, chip: Chip) -> float:
    geometry = representative(geometry)
    work, lanes, cores = geometry.work, geometry.lanes, chip.vector_cores
    lines = min(geometry.lines, LANES if geometry.within_row else _TILE_LINES)
    if geometry.needs_whole_rows:
        cores = min(cores, geometry.most_tiles * sharers(geometry, chip))
    if geometry.along_rows and not geometry.within_row:
        lines = min(lines, ceil_div(work.rows, cores))
    elements = math.prod(axis.extent for axis in geometry.axes)
    tiles = elements / min(lines * lanes, _TILE_ELEMS)
    if _is_swept_from_gm(geometry):
        tiles *= max(sweeps_before(work.body)) + 1
    return (elements / lanes * max(_LINE_CYCLES, lanes / _LANES_PER_CYCLE) + tiles * _TILE_CYCLES) / cores
