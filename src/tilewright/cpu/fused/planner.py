"""Choosing a template and a tiling for a `MapReduce`."""

from dataclasses import dataclass, replace
from functools import partial

from tilewright.core.backend import Ineligible, Options, choose_template
from tilewright.core.integers import ceil_div, round_down, round_up
from tilewright.core.mapreduce import Level, MapReduce
from tilewright.core.ops import Op
from tilewright.cpu.fused.columns import TILE_ELEMS, Columns
from tilewright.cpu.fused.recipe import Access, Recipe
from tilewright.cpu.fused.rows import Rows, unroll_of
from tilewright.cpu.fused.tiling import Tiling, inner_axes, launch
from tilewright.cpu.kernel import CpuKernel
from tilewright.cpu.machine import Machine
from tilewright.graph.optimisations import optimise

# How many terms one accumulator adds up in a segment, which bounds a float32 sum's error by 128 x 2^-24.
_CHAIN_TERMS = 128
# Starting a loop along a row, or finishing a reduction, in simple vector instructions.
_LOOP_COST = 12
_MAX_BLOCK_COLUMNS = 1024
_MIN_BLOCK_COLUMNS = 64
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
    recipe = _recipe(work, along_rows)
    recipe = replace(recipe, stashed=recipe.worth_stashing())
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
    work = optimised.work
    plain = _recipe(work, along_rows)
    lanes = plain.lanes(machine.isa)
    recipe = replace(plain, cached=optimised.cached, chains=optimised.chains)
    stashed = recipe.worth_stashing()
    row_bytes = work.row_elems * _bytes_per_element(recipe, stashed)
    if along_rows:
        block_rows = max(1, min(lanes, machine.caches.l1_bytes // 2 // row_bytes))
        unroll = min((unroll_of(plain, sweep, machine.isa) for sweep in range(plain.depth)), default=4)
        segment_elems = _CHAIN_TERMS * unroll * lanes
    else:
        block_rows = _block_columns(work, recipe, machine, row_bytes)
        segment_elems = _CHAIN_TERMS * TILE_ELEMS
    tiling = Tiling.of(work, recipe, machine, along_rows, block_rows, segment_elems, row_bytes)
    if not tiling.is_split and tiling.block_rows * row_bytes <= 2 * machine.caches.l2_bytes:
        recipe = replace(recipe, stashed=stashed)
    routine = (Rows if along_rows else Columns)(recipe, len(work.swept) > 1)
    notes = (_describe(recipe, tiling), *optimised.notes)
    return replace(launch(work, routine, tiling, machine), notes=notes, dumps=optimised.dumps)


def _bytes_per_element(recipe: Recipe, stashed: tuple[int, ...]) -> int:
    """What should stay in cache from one sweep to the next."""
    swept = {value for values, buffered in recipe.sweeps for value in values if value not in buffered}
    held = [value for value in swept if recipe.body[value].op is Op.LOAD] + list(stashed)
    return max(1, sum(recipe.body[value].dtype.itemsize for value in held))


def _block_columns(work: MapReduce, recipe: Recipe, machine: Machine, row_bytes: int) -> int:
    """As many as stay in L2 between sweeps. If too few do, as many as make long streams from memory."""
    lanes, extent = recipe.lanes(machine.isa), inner_axes(work)[0].extent
    fitting = round_down(machine.caches.l2_bytes // 2 // row_bytes, lanes)
    most = (
        min(fitting, _MAX_BLOCK_COLUMNS)
        if recipe.depth and fitting >= _MIN_BLOCK_COLUMNS
        else _MAX_BLOCK_COLUMNS
    )
    return round_up(ceil_div(extent, ceil_div(extent, most)), lanes)


def _describe(recipe: Recipe, tiling: Tiling) -> str:
    sweeps = sum(bool(values) for values, _ in recipe.sweeps)
    facts = [f"{sweeps} sweep{'s' * (sweeps != 1)} over blocks of {tiling.block_rows} rows"]
    if recipe.stashed:
        facts.append(
            ", ".join(f"%{v} ({recipe.body[v].op})" for v in recipe.stashed) + " computed once and stashed"
        )
    if tiling.is_split:
        facts.append("too few rows for the threads, so they share each row")
    return "; ".join(facts)
