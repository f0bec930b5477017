"""The parameters of `Blocks`: its nest of work items, its scratch memory and its helpers."""

import math

from tilewright.cpu.kernels.frame import nest_table
from tilewright.cpu.kernels.kernel import Param, Stage
from tilewright.cpu.kernels.matmul.axes import last_batch, matrix_strides, view_strides
from tilewright.cpu.kernels.matmul.blocking import Blocking
from tilewright.cpu.kernels.matmul.blocks import CARRY_PERIOD, HEADER_BYTES, INPUTS, NEST_COLUMNS, Blocks
from tilewright.cpu.kernels.matmul.recipes import Recipe
from tilewright.cpu.kernels.matmul.slabs import Slabs
from tilewright.cpu.kernels.matmul.staging import NAMES, Block
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.axes import Axis
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.matmul import BIAS, A, B
from tilewright.ir.products import OUT
from tilewright.ir.sizes import at_most, same, typical


def blocks_stage(
    recipe: Recipe, blocking: Blocking, slabs: Slabs, machine: Machine, *, swapped: bool
) -> tuple[Stage, int]:
    """The stage and its scratch bytes. If `swapped`, the recipe's a and b are the step's b and a."""
    work, sums = blocking.work, blocking.work.sums_dtype
    movers = recipe.staging.movers
    axes = _item_axes(blocking, slabs)
    params: dict[str, Param] = {
        "items": nest_table(axes, len(NEST_COLUMNS)),
        "matrix_step": blocking.group,
        "matrix_stop": last_batch(work),
        "row_step": blocking.rows,
        "row_stop": work.m,
        "column_step": blocking.columns,
        "column_stop": work.n,
        "k_step": slabs.depth,
        "k_stop": work.k,
        "block_depth": blocking.depth,
        "b_step_terms": work.packing.step_terms if work.packing else 1,
        **recipe.kernel.params("kernel"),
        "unpack": movers.get("out", 0),
        "out_is_shared": int(slabs.finish is not None),
        "out_strides": view_strides(work.out),
        "a_operand": 2 if swapped else 1,
        "b_operand": 1 if swapped else 2,
        "bias_operand": 0 if work.bias is None else 3,
    }
    blocks = 1 if at_most(slabs.depth, blocking.depth) else ceil_div(slabs.depth, blocking.depth)
    end_bytes = round_up(HEADER_BYTES, CACHE_LINE_BYTES)
    for name, operand in zip(INPUTS, (A, B, BIAS if work.bias else OUT), strict=True):
        buffer = _packed_block(name, recipe, blocking, machine) if name in movers else Block()
        strides = matrix_strides(work, operand)
        matrix_stride = buffer.size_bytes if strides[0] else 0
        block_stride = buffer.size_bytes if name in blocking.held else 0
        params |= {
            f"pack_{name}": movers.get(name, 0),
            f"{name}_strides": strides,
            f"{name}_offset": end_bytes,
            f"{name}_block_stride": block_stride,
            f"{name}_packed_strides": (matrix_stride, *buffer[:2]),
        }
        end_bytes += buffer.size_bytes + (blocking.group - 1) * matrix_stride + (blocks - 1) * block_stride
    buffer = Block()
    if not at_most(slabs.depth, blocking.depth) or "out" in movers:
        buffer = Block.by_rows(blocking.rows, blocking.columns, sums.itemsize)
    params |= {
        "sums_offset": end_bytes,
        "sums_strides": (buffer.size_bytes, *buffer[:2]),
        "sums_bytes": buffer.size_bytes,
        "totals_offset": end_bytes + buffer.size_bytes,
    }
    end_bytes += buffer.size_bytes * (blocking.group if at_most(blocks, CARRY_PERIOD) else 2)
    items = math.prod(axis.extent for axis in axes)
    grain = max(1, int(recipe.grain(machine) * typical(items) / recipe.cost))
    return Stage(Blocks(sums), params, items, grain), end_bytes


def _packed_block(name: str, recipe: Recipe, blocking: Blocking, machine: Machine) -> Block:
    work, terms = blocking.work, recipe.terms
    if name == "a":
        return Block.for_a(blocking.rows, blocking.depth, terms)
    if name == "bias":
        if work.bias and work.bias.row_stride:
            return Block.by_rows(blocking.rows, blocking.columns, terms.sums.itemsize)
        return Block.by_rows(1, blocking.columns, terms.sums.itemsize)._replace(row_stride=0)
    if recipe.staging.b_by_columns:
        return Block.by_rows(blocking.columns, blocking.depth, terms.b.itemsize).turned
    return Block.in_panels(blocking.depth, blocking.columns, terms, machine.isa)


def _item_axes(blocking: Blocking, slabs: Slabs) -> list[Axis]:
    """The nest, slowest axis first. Each axis says what one trip adds to each of `NEST_COLUMNS`."""
    work = blocking.work
    operands = {name: work.views[i] for i, name in NAMES.items() if i != BIAS or work.bias}
    results = {name: operands[name] for name in ("out", "bias") if name in operands}

    def cut(extent: int, step: int, strides: dict[str, int]) -> tuple[int, dict[str, int]]:
        count = 1 if same(extent, step) else ceil_div(extent, step)
        return count, {name: stride * step for name, stride in strides.items()}

    slab = {"k": slabs.depth, "a": work.a.column_stride * slabs.depth, "b": work.b.row_stride * slabs.depth}
    loops = [(slabs.count, slab | {"out": slabs.stride_bytes})]
    for index, extent in enumerate(work.batch):
        strides = {name: x.batch_strides[index] for name, x in operands.items()}
        strides["number"] = math.prod(work.batch[index + 1 :])
        is_last = index == len(work.batch) - 1
        loops.append(cut(extent, blocking.group, strides | {"matrix": 1}) if is_last else (extent, strides))
    across = {name: x.column_stride for name, x in results.items()} | {"b": matrix_strides(work, B)[2]}
    down = {name: x.row_stride for name, x in (results | {"a": work.a}).items()}
    loops += (
        cut(work.n, blocking.columns, across | {"column": 1}),
        cut(work.m, blocking.rows, down | {"row": 1}),
    )

    def changes(name: str, steps: dict[str, int]) -> bool:
        """Even where its address stays, a block's extents change along its own axes."""
        own = {"a": ("row", "k"), "b": ("column", "k"), "bias": ("row", "column")}[name]
        return any(not same(steps.get(column, 0), 0) for column in (name, *own))

    loops = [loop for loop in loops if not at_most(loop[0], 1)]
    loops.sort(key=lambda loop: not changes(blocking.kept, loop[1]))
    axes, inner_items = [], 1
    for extent, steps in reversed(loops):
        for name in INPUTS:
            # Unless it is held, a factor's later blocks of k overwrite its first, so every item packs anew.
            survives = name == "bias" or name in blocking.held
            steps[f"{name}_block"] = 0 if survives and not changes(name, steps) else inner_items
        axes.append(Axis(extent, tuple(steps.get(column, 0) for column in NEST_COLUMNS)))
        inner_items *= extent
    return axes[::-1]
