"""Choosing a template for a gather or a scatter. Their time depends on data, so rough costs decide."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.indexed.ordered import plan_ordered
from tilewright.ascend.kernels.indexed.picks import SRC, Picks
from tilewright.ascend.kernels.indexed.rows import picking_axes, plan_rows
from tilewright.ascend.kernels.indexed.slab import plan_slab
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ir.axes import trips
from tilewright.ir.backend import Options
from tilewright.ir.choice import choose_template
from tilewright.ir.sizes import same, typical

TEMPLATES = ("gather_rows", "gather_slab", "scatter_rows", "scatter_ordered")
_FEW_PICKS = 16
"""The scalar unit goes through so many sooner than the vector unit has checked any."""

# In cycles of one core.
_PICK_CYCLES = 80
_SLAB_START_CYCLES = 1500
_SLAB_ELEMENT_CYCLES = 0.5
_SLAB_BYTES_PER_CYCLE = 10


def suits_slabs(picks: Picks, chip: Chip, launches: int = 1) -> bool:
    """Whether a gather had better read all of its table, in so many launches, than copy each pick."""
    loops, _ = picks.rows
    table_elems = picks.places * trips(axis for axis in picks.axes if not same(axis.strides[SRC], 0))
    slab_cycles = typical(table_elems) * picks.item_bytes / _SLAB_BYTES_PER_CYCLE
    slab_cycles += typical(trips(picks.axes)) * _SLAB_ELEMENT_CYCLES + _SLAB_START_CYCLES * chip.vector_cores
    return launches * slab_cycles < typical(trips(loops)) * _PICK_CYCLES


def plan_indexed(picks: Picks, chip: Chip, options: Options) -> AscendKernel:
    if picks.is_scatter:
        planners = [("scatter_rows", plan_rows), ("scatter_ordered", plan_ordered)]
        is_second_better = typical(trips(picking_axes(picks))) <= _FEW_PICKS
    else:
        planners = [("gather_slab", plan_slab), ("gather_rows", plan_rows)]
        is_second_better = not suits_slabs(picks, chip)
    templates = {
        name: partial(plan, picks, chip) for name, plan in planners[:: -1 if is_second_better else 1]
    }
    choice = choose_template(templates, options.template)
    return replace(choice.planned, declined=choice.declined)
