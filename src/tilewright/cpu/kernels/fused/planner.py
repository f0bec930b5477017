"""Choosing a template and a tiling for a `MapReduce`."""

from dataclasses import dataclass, replace
from functools import partial

from tilewright.cpu.kernels.fused.columns import TILE_ELEMS
from tilewright.cpu.kernels.fused.launch import launch
from tilewright.cpu.kernels.fused.recipe import Access, Recipe
from tilewright.cpu.kernels.fused.tiling import Tiling, inner_axes
from tilewright.cpu.kernels.kernel import CpuKernel
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Ineligible, Options, choose_template
from tilewright.ir.integers import ceil_div
from tilewright.ir.mapreduce import Level, MapReduce
from tilewright.passes.optimisations import optimise

# Starting a loop along a row, or finishing a reduction, in simple vector instructions.
_LOOP_COST = 12
_MIN_CACHE_REUSE = 4


def plan_map_reduce(work: MapReduce, machine: Machine, options: Options) -> CpuKernel:
    """The template, and so the order of every sum, never depends on the number of threads."""
    costs = {name: _cost_per_element(work, machine, name == "rows") for name in ("rows", "columns")}
    ranked = sorted(costs, key=costs.__getitem__)
    planners = {name: partial(_plan, work, machine, options, name == "rows") for name in ranked}
    template, kernel, declined = choose_template(planners, options.template)
    if options.template is None:
        declined[ranked[1]] = f"about {costs[ranked[1]] / costs[template]:.1f} times the instructions"
    return replace(kernel, template=template, declined=declined)


def _recipe(work: MapReduce, along_rows: bool) -> Recipe:
    kept, swept = inner_axes(work)
    accesses = []
    for operand, (_, dtype, level, _, _) in enumerate(Recipe(work.body, work.stores, ()).operands):
        axis = swept if along_rows and level is Level.ELEMENT else kept
        stride = axis.strides[operand] if axis.extent > 1 else dtype.itemsize
        accesses.append({dtype.itemsize: Access.DENSE, 0: Access.SAME}.get(stride, Access.STRIDED))
    return Recipe(work.body, work.stores, tuple(accesses))


def _cost_per_element(work: MapReduce, machine: Machine, along_rows: bool) -> float:
    recipe = _recipe(work, along_rows).with_stash()
    lanes, (kept, swept) = recipe.lanes(machine.isa), inner_axes(work)
    per_vector = sum(map(recipe.sweep_cost, range(recipe.depth + 1)))
    per_loop = _LOOP_COST * (2 * recipe.depth + 1)
    if along_rows:
        return (ceil_div(swept.extent, lanes) * per_vector + per_loop) / swept.extent
    return (
        (per_vector + per_loop / min(swept.extent, TILE_ELEMS)) * ceil_div(kept.extent, lanes) / kept.extent
    )


@dataclass(frozen=True)
class _Limits:
    machine: Machine
    along_rows: bool

    def check_merge(self, work: MapReduce, survivor: int, duplicate: int) -> None:
        """A broadcast is a register, loaded anew by each sweep, so sharing one costs nothing."""

    def check_chain(self, work: MapReduce, values: tuple[int, ...]) -> None:
        """LLVM spills registers by itself, so a chain may be any length."""

    def check_cache(self, work: MapReduce, values: tuple[int, ...]) -> None:
        if not self.along_rows:
            raise Ineligible("across rows, one scalar load already serves a whole vector")
        if work.kept[-1].extent < _MIN_CACHE_REUSE:
            raise Ineligible(f"only {work.kept[-1].extent} rows would share it")
        size_bytes = work.row_elems * sum(work.body[value].dtype.itemsize for value in values)
        if size_bytes > self.machine.caches.l2_bytes // 4:
            raise Ineligible(f"{size_bytes} B would crowd the rows out of L2")


def _plan(work: MapReduce, machine: Machine, options: Options, along_rows: bool) -> CpuKernel:
    optimised = optimise(work, _Limits(machine, along_rows), options.disable)
    recipe = replace(_recipe(optimised.work, along_rows), cached=optimised.cached, chains=optimised.chains)
    tiling = Tiling(optimised.work, recipe.with_stash(), machine, along_rows)
    if not tiling.can_stash:
        tiling = replace(tiling, recipe=recipe)
    return replace(launch(tiling), notes=(_describe(tiling), *optimised.notes), dumps=optimised.dumps)


def _describe(tiling: Tiling) -> str:
    recipe = tiling.recipe
    sweeps = len(recipe.steps) // 2
    facts = [f"{sweeps} sweep{'s' * (sweeps != 1)} over blocks of {tiling.block_rows} rows"]
    if recipe.stashed:
        stashed = ", ".join(f"%{value} ({recipe.body[value].op})" for value in recipe.stashed)
        facts.append(f"{stashed} computed once and stashed")
    if tiling.is_split:
        facts.append("too few rows for the threads, so they share each row")
    return "; ".join(facts)
