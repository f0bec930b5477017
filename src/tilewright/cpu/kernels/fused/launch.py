"""A tiling as the stages, parameters and workspaces of a launch."""

from tilewright.cpu.kernels.frame import nest_table
from tilewright.cpu.kernels.fused.columns import Columns
from tilewright.cpu.kernels.fused.emitter import BlockField, RunField
from tilewright.cpu.kernels.fused.leaves import constant_params
from tilewright.cpu.kernels.fused.rows import Rows
from tilewright.cpu.kernels.fused.tiling import GRAIN_COST, Tiling
from tilewright.cpu.kernels.indices import index_params
from tilewright.cpu.kernels.kernel import CpuKernel, Param, Stage
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.axes import Axis, trips
from tilewright.ir.integers import ceil_div, round_up


def launch(tiling: Tiling) -> CpuKernel:
    """Scratch holds a block's arrays (unless shared), its columns' arrays, the cache's keys and buffers."""
    work, recipe = tiling.work, tiling.recipe
    is_nested, is_grouped = len(work.swept) > 1, tiling.group is not None
    routine = Rows(recipe, is_nested) if tiling.along_rows else Columns(recipe, is_nested, is_grouped)
    array_bytes = round_up(tiling.block_rows, tiling.lanes) * recipe.itemsize
    arrays = len(recipe.slots) + tiling.segments * recipe.partials_per_segment
    arrays_bytes = round_up(arrays * array_bytes, CACHE_LINE_BYTES)
    column_arrays_offset = 0 if tiling.is_split else arrays_bytes
    column_array_bytes = (tiling.buffer_rows + tiling.lanes) * recipe.itemsize * is_grouped
    column_arrays_bytes = (len(recipe.slots) + recipe.partials_per_segment) * column_array_bytes
    keys_offset = column_arrays_offset + round_up(column_arrays_bytes, CACHE_LINE_BYTES)
    buffers_offset = keys_offset + round_up(8 * (len(recipe.cache_sources) + 1), CACHE_LINE_BYTES)
    buffer_elems = (tiling.buffer_rows if recipe.stashed else 1) * tiling.buffer_row_elems
    buffer_bytes = round_up(buffer_elems * recipe.itemsize, CACHE_LINE_BYTES)
    staging_offset = buffers_offset + len(recipe.cached + recipe.stashed) * buffer_bytes
    staging_bytes = tiling.block_rows * tiling.buffer_row_elems * recipe.itemsize * recipe.is_staged
    params: dict[str, Param] = {
        **constant_params(work.body, work.constants),
        **index_params(work.views),
        "row_strides": tiling.kept.strides,
        "axis_rows": tiling.kept.extent,
        "block_rows": tiling.block_rows,
        "row_elems": tiling.row_elems,
        "group_elems": tiling.group_elems,
        "column_strides": (tiling.group or tiling.kept).strides,
        "column_arrays_offset": column_arrays_offset,
        "column_array_bytes": column_array_bytes,
        "run_strides": tiling.swept.strides,
        "run_elems": tiling.swept.extent,
        "max_run_elems": tiling.max_run_elems,
        "runs": nest_table(_run_axes(tiling), len(RunField) + len(work.views)),
        "run_count": tiling.runs,
        "segments": tiling.segments,
        "segment_length": tiling.runs_per_segment if is_nested else tiling.max_run_elems,
        "is_split": tiling.is_split,
        "array_bytes": array_bytes,
        "keys_offset": keys_offset,
        "buffers_offset": buffers_offset,
        "buffer_bytes": buffer_bytes,
        "stash_stride_elems": tiling.buffer_row_elems if tiling.along_rows else tiling.buffer_rows,
        "staging_offset": staging_offset,
        "staging_bytes": staging_bytes,
        "prefetch_rows": tiling.prefetch_rows,
        "prefetches_stores": tiling.prefetches_stores,
        "streams": tiling.streams,
    }

    def stage(steps: range, segments_per_item: int, block_cost: int) -> Stage:
        axes = _item_axes(tiling, segments_per_item, arrays_bytes)
        items = trips(axes)
        own: dict[str, Param] = {
            "first_step": steps[0],
            "last_step": steps[-1],
            "segments_per_item": segments_per_item,
            "items": nest_table(axes, len(BlockField) + len(work.views)),
        }
        return Stage(routine, params | own, items, ceil_div(GRAIN_COST * items, block_cost * tiling.blocks))

    if tiling.is_split:
        row_step, sweep = (tiling.segments, arrays_bytes // 8), (1, tiling.block_cost // (recipe.depth + 1))
        stages = [stage(range(step, step + 1), *(sweep if step % 2 else row_step)) for step in recipe.steps]
    else:
        needs_whole_rows = recipe.depth or recipe.cached
        stages = [stage(recipe.steps, tiling.segments if needs_whole_rows else 1, tiling.block_cost)]
    return CpuKernel(
        tiling.machine,
        stages,
        [view.offset_bytes for view in work.views],
        tiling={
            "rows": work.rows,
            "row_elems": tiling.row_elems,
            "lanes": tiling.lanes,
            "block_rows": tiling.block_rows,
            "segments": tiling.segments,
            "split": tiling.is_split,
        },
        scratch_bytes=staging_offset + len(recipe.stores) * staging_bytes,
        shared_bytes=tiling.blocks * arrays_bytes * tiling.is_split,
        scalar_count=len(work.scalars),
    )


def _item_axes(tiling: Tiling, segments_per_item: int, arrays_bytes: int) -> list[Axis]:
    """Strides are in the order of `BlockField`, and then of the operands."""
    extent, strides = tiling.kept
    rows = tiling.block_rows
    axes = [
        Axis(ceil_div(tiling.segments, segments_per_item), (0, segments_per_item, 0, *[0] * len(strides))),
        Axis(ceil_div(extent, rows), (rows, 0, arrays_bytes, *(stride * rows for stride in strides))),
    ]
    for axis in reversed(tiling.work.kept[:-1]):
        shared_stride = axes[-1].extent * axes[-1].strides[BlockField.SHARED_OFFSET]
        axes.append(Axis(axis.extent, (0, 0, shared_stride, *axis.strides)))
    return axes[::-1]


def _run_axes(tiling: Tiling) -> list[Axis]:
    """Strides are in the order of `RunField`, and then of the operands."""
    extent, strides = tiling.swept
    length, position = tiling.max_run_elems, tiling.buffer_run_elems
    axes = [Axis(ceil_div(extent, length), (length, length, *(stride * length for stride in strides)))]
    for axis in reversed(tiling.work.swept[:-1]):
        axes.append(Axis(axis.extent, (0, position, *axis.strides)))
        position *= axis.extent
    return axes[::-1]
