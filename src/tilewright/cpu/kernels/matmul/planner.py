"""Choosing a template and a tiling for a `Matmul`."""

from functools import partial
from typing import NamedTuple

from tilewright.cpu.kernels.kernel import CpuKernel
from tilewright.cpu.kernels.matmul.axes import simplified, sums_dtype, transposed
from tilewright.cpu.kernels.matmul.blocking import choose_blocking
from tilewright.cpu.kernels.matmul.parameters import blocks_stage
from tilewright.cpu.kernels.matmul.recipes import TEMPLATES, Recipe
from tilewright.cpu.kernels.matmul.slabs import cut_into_slabs
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Ineligible, Options, choose_template
from tilewright.ir.matmul import Matmul


def plan_matmul(work: Matmul, machine: Machine, options: Options) -> CpuKernel:
    simple = simplified(work)
    slabs = cut_into_slabs(simple, sums_dtype(work))
    template, (recipe, swapped), declined = _choose(slabs.partial, machine, options.template)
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
        [x.offset_bytes for x in work.operands],
        template,
        tiling,
        notes,
        declined,
        scratch_bytes,
        slabs.count * slabs.stride_bytes,
    )


class _Candidate(NamedTuple):
    recipe: Recipe
    swapped: bool  # the recipe is for the transposed product


def _choose(work: Matmul, machine: Machine, forced: str | None) -> tuple[str, _Candidate, dict[str, str]]:
    """The cheapest recipe of any template, or of the forced one, for the product or its transpose."""
    best: dict[str, _Candidate] = {}
    refusals: dict[str, str] = {}
    for swapped, oriented in ((False, work), (True, transposed(work))):
        for name, make in TEMPLATES.items():
            try:
                recipe = make(oriented, machine)
            except Ineligible as reason:
                refusals.setdefault(name, str(reason))
                continue
            if name not in best or recipe.cost < best[name].recipe.cost:
                best[name] = _Candidate(recipe, swapped)

    def take(name: str) -> _Candidate:
        if name not in best:
            raise Ineligible(refusals[name])
        return best[name]

    # The ineligible go first, so that each gives its reason.
    ranked = sorted(TEMPLATES, key=lambda name: best[name].recipe.cost if name in best else -1)
    template, chosen, declined = choose_template({name: partial(take, name) for name in ranked}, forced)
    if forced is None:
        for name in best.keys() - {template}:
            ratio = best[name].recipe.cost / chosen.recipe.cost
            declined[name] = f"its estimated cost is {ratio:.2f} times as high"
    return template, chosen, declined
