"""Cutting a fused kernel's rows into blocks, segments and work items, and the parameters that say so."""

import math
from dataclasses import dataclass

from tilewright.core.axes import Axis
from tilewright.core.integers import ceil_div, round_up
from tilewright.core.mapreduce import Level, MapReduce
from tilewright.cpu.frame import nest_table
from tilewright.cpu.fused.columns import Columns
from tilewright.cpu.fused.emitter import BlockField, RunField
from tilewright.cpu.fused.recipe import Recipe
from tilewright.cpu.fused.rows import Rows
from tilewright.cpu.kernel import CpuKernel, Param, Stage
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine

# Vector instructions that take about 10 microseconds, the least that is worth handing to another thread.
_GRAIN_COST = 24_000


def inner_axes(work: MapReduce) -> tuple[Axis, Axis]:
    """The innermost kept and swept axes. One that is missing has extent 1."""
    unit = Axis(1, (0,) * len(work.offsets_bytes))
    return (unit, *work.kept)[-1], (unit, *work.swept)[-1]


@dataclass(frozen=True)
class Tiling:
    """A work item is a block of rows and some of its segments: all of them, unless threads share the rows.

    With reductions, sharing means that the kernel `is_split`: each step is then a stage of its own, and the
    block's arrays are in shared memory.
    """

    lanes: int
    block_rows: int
    blocks: int
    max_run_elems: int
    runs_per_segment: int
    segments: int
    segments_per_item: int
    block_cost: int
    is_split: bool
    prefetches: bool

    @classmethod
    def of(
        cls,
        work: MapReduce,
        recipe: Recipe,
        machine: Machine,
        along_rows: bool,
        block_rows: int,
        segment_elems: int,
        row_bytes: int,
    ) -> "Tiling":
        lanes, (kept, swept) = recipe.lanes(machine.isa), inner_axes(work)
        block_rows = min(block_rows, kept.extent)
        blocks = work.rows // kept.extent * ceil_div(kept.extent, block_rows)
        # A run's tail vectors all go to one accumulator, so a short run counts as a longer one.
        run_elems = round_up(swept.extent, 16 * lanes if along_rows else 8)
        runs_per_segment = max(1, segment_elems // run_elems)
        runs = work.row_elems // swept.extent * ceil_div(swept.extent, segment_elems)
        segments = ceil_div(runs, runs_per_segment)
        padded_rows, padded_elems = block_rows, round_up(swept.extent, lanes)
        if not along_rows:
            padded_rows, padded_elems = round_up(block_rows, lanes), swept.extent
        vectors = padded_rows * padded_elems * (work.row_elems // swept.extent) // lanes
        block_cost = max(1, vectors * sum(map(recipe.sweep_cost, range(recipe.depth + 1))))
        # Sharing a row gives up having it in one core's cache, so if it fits there, only need excuses that.
        fits = block_rows * row_bytes <= machine.caches.l2_bytes
        is_starved = machine.threads > 1 and blocks < machine.threads * (1 if fits else 8)
        is_split = (
            recipe.depth > 0 and is_starved and segments > 1 and block_cost > 4 * _GRAIN_COST * recipe.depth
        )
        per_item = 1 if is_split or (recipe.depth == 0 and not recipe.cached) else segments
        prefetches = 4 * block_rows * row_bytes <= machine.caches.l2_bytes
        return cls(
            lanes,
            block_rows,
            blocks,
            segment_elems,
            runs_per_segment,
            segments,
            per_item,
            block_cost,
            is_split,
            prefetches,
        )


def launch(work: MapReduce, routine: Rows | Columns, tiling: Tiling, machine: Machine) -> CpuKernel:
    recipe, (kept, swept) = routine.recipe, inner_axes(work)
    along_rows = isinstance(routine, Rows)
    block_lanes = round_up(tiling.block_rows, tiling.lanes)
    array_bytes = block_lanes * recipe.itemsize
    arrays = len(recipe.slots) + tiling.segments * recipe.partials_per_segment
    arrays_bytes = round_up(arrays * array_bytes, CACHE_LINE_BYTES)
    buffer_run_elems = round_up(swept.extent, tiling.lanes) if along_rows else swept.extent
    buffer_row_elems = work.row_elems // swept.extent * buffer_run_elems
    buffer_rows = (tiling.block_rows if along_rows else block_lanes) if recipe.stashed else 1
    buffer_bytes = round_up(buffer_rows * buffer_row_elems * recipe.itemsize, CACHE_LINE_BYTES)
    keys_offset = 0 if tiling.is_split else arrays_bytes
    buffers_offset = keys_offset + round_up(8 * len(recipe.cache_sources) + 8, CACHE_LINE_BYTES)
    stored = recipe.stores_at(Level.ELEMENT).values()
    stored_bytes = work.rows * work.row_elems * sum(work.body[value].dtype.itemsize for value in stored)
    # A result that would not stay in cache beside its inputs goes around it, which saves reading it first.
    streams = stored_bytes >= machine.caches.l3_bytes // 2
    runs = _run_axes(work, tiling, buffer_run_elems)
    params: dict[str, Param] = {
        **{f"constant{slot}": _as_word(number) for slot, number in enumerate(work.constants)},
        "row_strides": kept.strides,
        "run_strides": swept.strides,
        "axis_rows": kept.extent,
        "block_rows": tiling.block_rows,
        "row_elems": work.row_elems,
        "run_elems": swept.extent,
        "max_run_elems": tiling.max_run_elems,
        "runs": nest_table(runs, len(RunField) + len(kept.strides)),
        "run_count": math.prod(axis.extent for axis in runs),
        "segments": tiling.segments,
        "segment_length": tiling.runs_per_segment if routine.is_nested else tiling.max_run_elems,
        "is_split": int(tiling.is_split),
        "array_bytes": array_bytes,
        "keys_offset": keys_offset,
        "buffers_offset": buffers_offset,
        "buffer_bytes": buffer_bytes,
        "stash_row_elems": buffer_row_elems if along_rows else block_lanes,
        "prefetch_rows": tiling.block_rows * tiling.prefetches,
        "streams": int(streams),
        "prefetches_stores": int(not streams and stored_bytes > machine.caches.l2_bytes * machine.threads),
    }

    def stage(first_step: int, last_step: int, segments_per_item: int, block_cost: int) -> Stage:
        axes = _item_axes(work, tiling, segments_per_item, arrays_bytes)
        items = math.prod(axis.extent for axis in axes)
        own: dict[str, Param] = {
            "first_step": first_step,
            "last_step": last_step,
            "segments_per_item": segments_per_item,
            "items": nest_table(axes, len(BlockField) + len(kept.strides)),
        }
        return Stage(routine, params | own, items, ceil_div(_GRAIN_COST * items, block_cost * tiling.blocks))

    last_step = 2 * recipe.depth + bool(stored_bytes)
    stages = [stage(0, last_step, tiling.segments_per_item, tiling.block_cost)]
    if tiling.is_split:
        row_step = tiling.segments, tiling.segments * block_lanes
        sweep = 1, tiling.block_cost // (recipe.depth + 1)
        stages = [stage(step, step, *(sweep if step % 2 else row_step)) for step in range(last_step + 1)]
    return CpuKernel(
        machine,
        stages,
        work.offsets_bytes,
        tiling={
            "rows": work.rows,
            "row_elems": work.row_elems,
            "lanes": tiling.lanes,
            "block_rows": tiling.block_rows,
            "segments": tiling.segments,
            "split": tiling.is_split,
        },
        scratch_bytes=buffers_offset + len(recipe.cached + recipe.stashed) * buffer_bytes,
        shared_bytes=tiling.blocks * arrays_bytes * tiling.is_split,
    )


def _item_axes(work: MapReduce, tiling: Tiling, segments_per_item: int, arrays_bytes: int) -> list[Axis]:
    """Strides are in the order of `BlockField`, and then of the operands."""
    kept, _ = inner_axes(work)
    block_strides = tuple(stride * tiling.block_rows for stride in kept.strides)
    axes = [
        Axis(
            ceil_div(tiling.segments, segments_per_item),
            (0, segments_per_item, 0, *(0 for _ in kept.strides)),
        ),
        Axis(ceil_div(kept.extent, tiling.block_rows), (tiling.block_rows, 0, arrays_bytes, *block_strides)),
    ]
    for axis in reversed(work.kept[:-1]):
        shared_stride = axes[-1].extent * axes[-1].strides[BlockField.SHARED_OFFSET]
        axes.append(Axis(axis.extent, (0, 0, shared_stride, *axis.strides)))
    return [axis for axis in reversed(axes) if axis.extent > 1]


def _run_axes(work: MapReduce, tiling: Tiling, buffer_run_elems: int) -> list[Axis]:
    """Strides are in the order of `RunField`, and then of the operands."""
    _, swept = inner_axes(work)
    length, position = tiling.max_run_elems, buffer_run_elems
    axes = [
        Axis(ceil_div(swept.extent, length), (length, length, *(stride * length for stride in swept.strides)))
    ]
    for axis in reversed(work.swept[:-1]):
        axes.append(Axis(axis.extent, (0, position, *axis.strides)))
        position *= axis.extent
    return [axis for axis in reversed(axes) if axis.extent > 1]


def _as_word(number: int | float) -> int | float:
    return number - 2**64 if isinstance(number, int) and number >= 2**63 else number
