"""Choosing a template and a tiling for a `Matmul`."""

from functools import partial

from tilewright.core.backend import Ineligible, Options, choose_template
from tilewright.core.matmul import Matmul
from tilewright.cpu.kernel import CpuKernel
from tilewright.cpu.machine import Machine
from tilewright.cpu.matmul.axes import simplified, transposed
from tilewright.cpu.matmul.blocking import choose_blocking
from tilewright.cpu.matmul.recipes import TEMPLATES, Recipe, sums_dtype
from tilewright.cpu.matmul.slabs import cut_into_slabs
from tilewright.cpu.matmul.stage import blocks_stage


def plan_matmul(work: Matmul, machine: Machine, options: Options) -> CpuKernel:
    simple = simplified(work)
    slabs = cut_into_slabs(simple, sums_dtype(work))
    template, recipe, declined = _choose_recipe(slabs.partial, machine, options.template)
    swapped = recipe.work is not slabs.partial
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
        "packed": sorted(names.get(name, name) for name in recipe.packs),
        "items": stage.items,
    }
    notes = []
    if folded := work.batch_count // simple.batch_count - 1:
        notes.append(f"{folded + 1} products that share an operand are folded into one")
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


def _choose_recipe(work: Matmul, machine: Machine, forced: str | None) -> tuple[str, Recipe, dict[str, str]]:
    """The cheapest recipe of any template, or of the forced one, for the product or its transpose."""
    recipes: dict[str, Recipe] = {}
    refusals: dict[str, str] = {}
    for oriented in (work, transposed(work)):
        for name, make in TEMPLATES.items():
            try:
                recipe = make(oriented, machine)
            except Ineligible as reason:
                refusals.setdefault(name, str(reason))
                continue
            if name not in recipes or recipe.cost < recipes[name].cost:
                recipes[name] = recipe

    def take(name: str) -> Recipe:
        if name not in recipes:
            raise Ineligible(refusals[name])
        return recipes[name]

    ranked = sorted(TEMPLATES, key=lambda name: recipes[name].cost if name in recipes else -1)
    template, recipe, declined = choose_template({name: partial(take, name) for name in ranked}, forced)
    if forced is None:
        for name in recipes.keys() - {template}:
            declined[name] = f"its estimated cost is {recipes[name].cost / recipe.cost:.2f} times as high"
    return template, recipe, declined
