"""Choosing a template and a tiling for a `MapReduce`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.cpu.kernels.fused.launch import launch
from tilewright.cpu.kernels.fused.orientation import for_transposing, group_of, recipe_for
from tilewright.cpu.kernels.fused.recipe import TILE_ELEMS
from tilewright.cpu.kernels.fused.tiling import Tiling
from tilewright.cpu.kernels.kernel import CpuKernel
from tilewright.cpu.machine import Machine
from tilewright.ir.axes import Axis
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, Ranking, choose_template
from tilewright.ir.integers import ceil_div
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.sizes import typical
from tilewright.passes.optimisations import optimise

# Starting a loop along a row, or finishing a reduction, in simple vector instructions.
_LOOP_COST = 12
_GROUP_COST = 4  # adding one column's total to its group's
_MIN_CACHE_REUSE = 4


class _Approach(NamedTuple):
    """A way to lay vectors over the work. `group` is for grouped rows: see `columns`."""

    work: MapReduce
    along_rows: bool
    group: Axis | None = None

    def tiling(self, machine: Machine) -> Tiling:
        work = self.work.with_axes(self.work.kept, self.work.swept[:-1]) if self.group else self.work
        return Tiling(
            work, recipe_for(work, self.along_rows, self.group), machine, self.along_rows, self.group
        )


def plan_map_reduce(work: MapReduce, machine: Machine, options: Options) -> CpuKernel:
    """The template, and so the order of every sum, never depends on the number of threads."""

    def cost(approach: _Approach) -> float:
        return _cost_per_element(approach.tiling(machine))

    across = [_Approach(for_transposing(work), along_rows=False)]
    if group := group_of(work):
        across.append(_Approach(work, along_rows=False, group=group))
    templates = {
        "rows": lambda: _Approach(work, along_rows=True),
        "columns": lambda: min(across, key=cost) if group else across[0],
    }
    choice = choose_template(templates, options.template, Ranking(cost, "about {} instructions an element"))
    return replace(
        _plan(choice.planned, machine, options), template=choice.template, declined=choice.declined
    )


def _cost_per_element(tiling: Tiling) -> float:
    recipe, lanes, run_elems = tiling.recipe.with_stash(), tiling.lanes, typical(tiling.swept.extent)
    per_vector = sum(map(recipe.sweep_cost, range(recipe.depth + 1)))
    per_loop = _LOOP_COST * (2 * recipe.depth + 1)
    if tiling.along_rows:
        return (ceil_div(run_elems, lanes) * per_vector + per_loop) / run_elems
    columns = typical(tiling.kept.extent * tiling.group_elems)
    per_column = _GROUP_COST * recipe.depth / tiling.work.row_elems if tiling.group else 0
    per_step = per_vector + per_loop / min(run_elems, TILE_ELEMS)
    return per_step * ceil_div(columns, lanes) / columns + per_column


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
        if typical(work.kept[-1].extent) < _MIN_CACHE_REUSE:
            raise Ineligible(f"only {work.kept[-1].extent} rows would share it")
        size_bytes = typical(work.row_elems) * sum(work.body[value].dtype.itemsize for value in values)
        if size_bytes > self.machine.caches.l2_bytes // 4:
            raise Ineligible(f"{size_bytes} B would crowd the rows out of L2")


def _plan(approach: _Approach, machine: Machine, options: Options) -> CpuKernel:
    optimised = optimise(approach.work, _Limits(machine, approach.along_rows), options.disable)
    tiling = approach._replace(work=optimised.work).tiling(machine)
    recipe = replace(tiling.recipe, cached=optimised.cached, chains=optimised.chains)
    tiling = replace(tiling, recipe=recipe.with_stash())
    if not tiling.can_stash:
        tiling = replace(tiling, recipe=recipe)
    if tiling.should_stage:
        tiling = replace(tiling, recipe=replace(tiling.recipe, is_staged=True))
    return replace(
        launch(tiling), notes=(_describe(tiling), *map(str, optimised.outcomes)), dumps=optimised.dumps
    )


def _describe(tiling: Tiling) -> str:
    recipe = tiling.recipe
    sweeps = len(recipe.steps) // 2
    facts = [f"{sweeps} sweep{'s' * (sweeps != 1)} over blocks of {tiling.block_rows} rows"]
    if recipe.stashed:
        stashed = ", ".join(f"%{value} ({recipe.body[value].op})" for value in recipe.stashed)
        facts.append(f"{stashed} computed once and stashed")
    if recipe.is_staged:
        facts.append("each block is streamed out as one run")
    if recipe.transposed:
        facts.append(f"operands {recipe.transposed} transposed in registers")
    if tiling.group:
        facts.append(f"a lane for each of a row's {tiling.group_elems} adjacent elements")
    if tiling.is_split:
        facts.append("too few rows for the threads, so they share each row")
    return "; ".join(facts)
