"""Choosing a template and a tiling for a `Matmul`."""

import math
from functools import partial
from typing import NamedTuple

from tilewright.cpu.kernels.kernel import CpuKernel, WeightStream
from tilewright.cpu.kernels.matmul.axes import simplified
from tilewright.cpu.kernels.matmul.blocking import choose_blocking
from tilewright.cpu.kernels.matmul.formulas import cost_of
from tilewright.cpu.kernels.matmul.parameters import blocks_stage
from tilewright.cpu.kernels.matmul.recipes import TEMPLATES, Recipe, Template
from tilewright.cpu.kernels.matmul.slabs import cut_into_slabs, needs_slabs
from tilewright.cpu.kernels.matmul.terms import terms_for
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, Ranking, choose_template
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.matmul import B, Matmul
from tilewright.ir.products import OUT, Products
from tilewright.ir.sizes import at_most, typical

# A prologue runs each time that its block is packed, so it must cost little more than packing does.
_MAX_PROLOGUE_COST = 8
_TINY_SIDE = 16


def check_prologues(work: Products) -> None:
    if any(cost_of(formula) > _MAX_PROLOGUE_COST for operand, formula in work.maps if operand != OUT):
        raise Ineligible("the formula is too dear to repeat for each block")
    if not _prologues_follow_their_sources(work):
        raise Ineligible("no array that it loads is as large as the factor")


def require_runnable(work: Products) -> None:
    """A stored program may hold what `check_prologues` has not seen."""
    if not _prologues_follow_their_sources(work):
        raise UnsupportedError(f"a prologue of {work} varies where its factor repeats")


def _prologues_follow_their_sources(work: Products) -> bool:
    """They must, since packed blocks are known by where their source lies."""
    return not any(
        own == 0 and other != 0
        for operand, formula in work.maps
        for slot in formula.slots
        for own, other in zip(work.views[operand].strides, work.views[slot].strides, strict=True)
        if operand != OUT
    )


def check_matmul(work: Matmul) -> None:
    """Raise `Ineligible` for maps that would slow the product more than their own kernels take."""
    check_prologues(work)
    if not work.maps:
        return
    work = simplified(work)
    if sum(at_most(side, _TINY_SIDE) for side in (work.m, work.n, work.k)) > 1 and at_most(
        work.k, _TINY_SIDE
    ):
        raise Ineligible("the matrices are so small that several may share a vector")
    if needs_slabs(work) and not work.packing:
        raise Ineligible("the threads must share each sum")


def plan_matmul(work: Matmul, machine: Machine, options: Options) -> CpuKernel:
    require_runnable(work)
    simple = simplified(work)
    slabs = cut_into_slabs(simple, work.sums_dtype)
    ways = [slabs.partial] if work.packing else [slabs.partial, slabs.partial.transposed()]
    templates = {name: partial(_best_way, x, ways, machine, options) for name, x in TEMPLATES.items()}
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
    if typical(folded := work.batch_count // simple.batch_count) > 1:
        notes.append(f"{folded} products that share an operand are folded into one")
    if swapped:
        notes.append("computed as b.T @ a.T, which moves or pads less")
    if note := recipe.terms.note:
        notes.append(note)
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
        len(work.scalars),
        stream=WeightStream(B, *_panels(work)) if recipe.reads_in_order else None,
    )


def _panels(work: Matmul) -> tuple[int, int]:
    """How many a packed b has in all its matrices, and the bytes of each."""
    *counts, words = work.b.distinct.shape
    return math.prod(counts), words * work.b.dtype.itemsize


class _Candidate(NamedTuple):
    recipe: Recipe
    swapped: bool  # the recipe is for the transposed product


def _cost(candidate: _Candidate) -> float:
    return candidate.recipe.cost


def _best_way(template: Template, ways: list[Matmul], machine: Machine, options: Options) -> _Candidate:
    """A template's cheapest recipe: for the product or its transpose, with any terms that it takes."""
    candidates, refusals = [], []
    for swapped, work in enumerate(ways):
        for terms in filter(
            template.takes, terms_for(work, machine.isa, is_exact=options.precision == "exact")
        ):
            try:
                candidates.append(_Candidate(template.make(work, terms, machine), bool(swapped)))
            except Ineligible as reason:
                refusals.append(reason)
    if not candidates:
        raise refusals[0]
    return min(candidates, key=_cost)
