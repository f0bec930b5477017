"""Choosing a template and a tiling for a `Matmul`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tilewright.cpu.kernels.kernel import CpuKernel
from tilewright.cpu.kernels.matmul.axes import simplified
from tilewright.cpu.kernels.matmul.blocking import choose_blocking
from tilewright.cpu.kernels.matmul.parameters import blocks_stage
from tilewright.cpu.kernels.matmul.recipes import TEMPLATES, Recipe
from tilewright.cpu.kernels.matmul.slabs import cut_into_slabs
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, Ranking, choose_template
from tilewright.ir.matmul import Matmul


def plan_matmul(work: Matmul, machine: Machine, options: Options) -> CpuKernel:
    simple = simplified(work)
    slabs = cut_into_slabs(simple, work.sums_dtype)
    ways = slabs.partial, slabs.partial.transposed()
    templates = {name: partial(_better_way, make, ways, machine) for name, make in TEMPLATES.items()}
    choice = choose_template(
        templates, options.template, Ranking(_cost, "as dear as about {} vector multiply-adds")
    )
    recipe, swapped = choice.planned
    blocking = choose_blocking(recipe, slabs, machine)
    stage, scratch_bytes = blocks_stage(recipe, blocking, slabs, machine, swapped=swapped)

    names = {"a": "b", "b": "a"} if swapped else {}
    tiling = {
        "batch": list(blocking.work.batch),
        "m": recipe.work.m,
        "n": recipe.work.n,
        "k": work.k,
        "transposed": swapped,
        "group": blocking.group,
        "block_m": blocking.rows,
        "block_n": blocking.columns,
        "block_k": blocking.depth,
        "slabs": slabs.count,
        "staged": sorted(names.get(name, name) for name in recipe.staging.movers),
        "items": stage.items,
    }
    notes = []
    if (folded := work.batch_count // simple.batch_count) > 1:
        notes.append(f"{folded} products that share an operand are folded into one")
    if swapped:
        notes.append("computed as b.T @ a.T, which moves or pads less")
    return CpuKernel(
        machine,
        [stage] if slabs.finish is None else [stage, slabs.finish],
        [x.offset_bytes for x in work.views],
        choice.template,
        tiling,
        notes,
        choice.declined,
        scratch_bytes,
        slabs.count * slabs.stride_bytes,
    )


class _Candidate(NamedTuple):
    recipe: Recipe
    swapped: bool  # the recipe is for the transposed product


def _cost(candidate: _Candidate) -> float:
    return candidate.recipe.cost


def _better_way(
    make: Callable[[Matmul, Machine], Recipe], ways: tuple[Matmul, Matmul], machine: Machine
) -> _Candidate:
    """A template's recipe for the product or for its transpose, whichever is cheaper."""
    candidates, refusals = [], []
    for swapped, work in enumerate(ways):
        try:
            candidates.append(_Candidate(make(work, machine), bool(swapped)))
        except Ineligible as reason:
            refusals.append(reason)
    if not candidates:
        raise refusals[0]
    return min(candidates, key=_cost)
