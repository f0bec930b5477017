"""Choosing a template for a `MapReduce`, and this target's say in the three optimisations."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.fused.flow import Prim
from tilewright.ascend.kernels.fused.geometry import Geometry
from tilewright.ascend.kernels.fused.kernel import IN_CHUNKS
from tilewright.ascend.kernels.fused.lowering import Lowering, scalar_name
from tilewright.ascend.kernels.fused.operands import place
from tilewright.ascend.kernels.fused.registers import MAX_OPERATIONS
from tilewright.ascend.kernels.fused.shortlist import sharers, shortlist
from tilewright.ascend.kernels.fused.tiling import FIELDS, Search, Tiled
from tilewright.ascend.kernels.kernel import AscendKernel, ConstantTable, Scratch
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.vf.builder import RegisterError
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, choose_template
from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.integers import ceil_div
from tilewright.ir.mapreduce import Instruction, Level, MapReduce, ancestry, sweeps_before
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.sizes import highest, typical
from tilewright.passes.optimisations import Optimised, Outcome, optimise

TEMPLATES = {
    "map": "cores share out the tiles of both axes",
    "resident": "a tile holds whole rows, which are read once",
    "split": "rows are streamed through UB in chunks, once for each sweep",
    "shared": "several cores stream a part of the same rows each, and meet after each sweep",
}
_ESTIMATE_MARGIN = 1.05
_NO_TEMPLATE = (ArgumentError, UnsupportedError)
"""What `choose_template` raises if the forced template is not eligible, and if none is."""


@dataclass(frozen=True)
class _Limits:
    """An objection is the reason for which the target declines a pass outright, or empty."""

    chip: Chip
    to_cache: str
    to_registers: str
    is_split: bool = False
    shares_rows: bool = False

    def check_merge(self, work: MapReduce, survivor: int, duplicate: int) -> None:
        """A buffer of the chunk loop does not outlive that loop, nor a register its VF.

        So across VFs, a merge gains only by what the broadcasts feed: that can then be computed once.
        """
        if not self.is_split and (self.to_registers or _uses(work, survivor) & _uses(work, duplicate)):
            return
        if _sweeps_of(work, survivor).isdisjoint(_sweeps_of(work, duplicate)):
            raise Ineligible("the broadcasts are needed in different sweeps")

    def check_cache(self, work: MapReduce, values: tuple[int, ...]) -> None:
        if self.to_cache:
            raise Ineligible(self.to_cache)
        size_bytes = (
            4 * highest(work.row_elems) * sum(work.body[value].op is not Op.BROADCAST for value in values)
        )
        if self.is_split and size_bytes > self.chip.ub_bytes // 2:
            raise Ineligible(f"whole rows of the inputs, {size_bytes} B, would take over half of UB")

    def check_chain(self, work: MapReduce, values: tuple[int, ...]) -> None:
        if self.to_registers:
            raise Ineligible(self.to_registers)
        if len(values) > MAX_OPERATIONS:
            raise Ineligible(f"a VF takes {MAX_OPERATIONS} operations")


def _uses(work: MapReduce, value: int) -> set[Instruction]:
    """The instructions that take a value, with a blank in its place."""
    users = (x for x in work.body if value in x.args)
    return {x._replace(args=tuple(-1 if arg == value else arg for arg in x.args)) for x in users}


def _sweeps_of(work: MapReduce, value: int) -> set[int]:
    """The sweeps that need an ELEMENT value, if none keeps anything for the next."""
    body, depths = work.body, sweeps_before(work.body)
    ends = [(x.args[0], depths[x.args[0]]) for x in body if x.op in REDUCTIONS]
    ends += [(stored, max(depths)) for stored in work.stores]
    return {
        sweep
        for end, sweep in ends
        if value in ancestry(body, [end], lambda v: body[v].level is not Level.ELEMENT)
    }


class _Variant(NamedTuple):
    limits: _Limits
    optimised: Optimised
    lowering: Lowering
    tiled: Tiled
    declined: dict[str, str]


def plan_map_reduce(work: MapReduce, chip: Chip, options: Options) -> AscendKernel:
    """A pass that the timing model finds to cost time is declined, so that none makes a kernel slower."""
    to_registers = "" if chip.has_vector_registers else f"{chip} has no VFs"
    limits = _Limits(chip, "", "disabled" if "vf_fusion" in options.disable else to_registers)
    variants, refusals = [], []
    for geometry in shortlist(work, chip):
        try:
            variants += _with_and_without_vfs(geometry, limits, options)
        except _NO_TEMPLATE as refusal:
            refusals.append(refusal)
        if options.template is None and not options.tiling and sharers(geometry, chip) > 1:
            with contextlib.suppress(*_NO_TEMPLATE):
                variants += _with_and_without_vfs(geometry, replace(limits, shares_rows=True), options)
    if not variants:
        raise refusals[0]
    return _kernel(_fastest(variants))


def _with_and_without_vfs(geometry: Geometry, limits: _Limits, options: Options) -> list[_Variant]:
    def plain(objection: str) -> list[_Variant]:
        return _with_and_without_cache(geometry, replace(limits, to_registers=objection), options)

    if limits.to_registers:
        return plain(limits.to_registers)
    try:
        variants = _with_and_without_cache(geometry, limits, options)
    except RegisterError:
        return plain("a VF would run out of registers")
    except _NO_TEMPLATE:
        return plain("its buffers do not fit in UB")
    if _plain_may_win(geometry, variants[0]):
        with contextlib.suppress(*_NO_TEMPLATE):
            variants += plain("plain calls are faster in the model")
    return variants


def _plain_may_win(geometry: Geometry, variant: _Variant) -> bool:
    """A VF gives every line a register, however short the line, and saves nothing with one operation."""
    functions = variant.tiled.built.functions
    return (geometry.lines > 1 and typical(geometry.lanes) < LANES) or sum(map(len, functions)) < 2 * len(
        functions
    )


def _with_and_without_cache(geometry: Geometry, limits: _Limits, options: Options) -> list[_Variant]:
    def uncached(objection: str) -> _Variant:
        return _plan_variant(geometry, replace(limits, to_cache=objection), options)

    try:
        variants = [_plan_variant(geometry, limits, options)]
    except _NO_TEMPLATE:
        return [uncached("its buffers do not fit in UB")]
    if variants[0].tiled.built.guards:
        with contextlib.suppress(*_NO_TEMPLATE):
            variants.append(uncached("it gains nothing in the model"))
    return variants


def _fastest(variants: list[_Variant]) -> _Variant:
    """Estimates decide, unless they are too close to tell."""
    least_us = min(variant.tiled.time_us for variant in variants)
    close = [variant for variant in variants if variant.tiled.time_us <= least_us * _ESTIMATE_MARGIN]
    return close[0] if len(close) == 1 else min(close, key=lambda v: v.tiled.launch.profile().time_us)


def _require_eligible(template: str, geometry: Geometry, limits: _Limits) -> None:
    if template == "shared":
        if not any(instruction.op in REDUCTIONS for instruction in geometry.work.body):
            raise Ineligible("nothing is reduced")
        if 2 * highest(geometry.most_tiles) > limits.chip.vector_cores:
            raise Ineligible("there are rows for over half of the cores")
    elif limits.shares_rows:
        raise Ineligible("it leaves cores idle, and is slower in the model")
    elif len(geometry.swept) > 1 + geometry.within_row:
        if template != "split":
            raise Ineligible(f"a row has {len(geometry.swept)} axes")
    elif template == "map" and geometry.needs_whole_rows:
        raise Ineligible("a row has results of its own")
    elif template != "map" and not geometry.needs_whole_rows:
        raise Ineligible("no row has results of its own")


def _plan_variant(geometry: Geometry, limits: _Limits, options: Options) -> _Variant:
    def plan(template: str) -> tuple[Optimised, Lowering, Tiled]:
        _require_eligible(template, geometry, limits)
        is_split = template in IN_CHUNKS
        own = replace(limits, is_split=is_split)
        own = replace(own, to_cache="each core has one tile") if template == "shared" else own
        optimised = optimise(geometry.work, own, options.disable, in_chunks=is_split)
        cached = (*optimised.cached, *optimised.cached_per_row)
        lowering = Lowering(
            replace(geometry, work=optimised.work),
            limits.chip,
            cached,
            options.precision,
            in_registers=not limits.to_registers,
            is_split=is_split,
        )
        search = partial(Search, lowering, template, limits.chip, options.forced_counts(*FIELDS, "block_num"))
        tilings = [search().best()]
        if tilings[0].built.repeats_broadcast:  # keeping its result instead takes UB from the tile
            with contextlib.suppress(Ineligible):
                tilings.insert(0, search(broadcasts_once=True).best())
        return optimised, lowering, min(tilings, key=lambda tiled: tiled.time_us)

    templates = {name: partial(plan, name) for name in TEMPLATES}
    choice = choose_template(templates, options.template)
    return _Variant(limits, *choice.planned, choice.declined)


def _kernel(variant: _Variant) -> AscendKernel:
    geometry = variant.lowering.flow.geometry
    work, tiled, scratch = geometry.work, variant.tiled, variant.tiled.built.scratch
    scalars = sum(instruction.op is Op.SCALAR for instruction in work.body)
    plain = ["arithmetic is in plain vector calls"] if variant.limits.to_registers else []
    lanes = "along a row" if geometry.along_rows else "across the rows"
    lanes += ", and so do the lines" if geometry.within_row else ""
    shortcuts = "; ".join(variant.lowering.shortcuts.taken)
    within_tolerance = [f"within the tolerance, {shortcuts}"] if shortcuts else []
    return AscendKernel(
        template=tiled.template,
        tiling={
            "lanes": "swept" if geometry.along_rows else "kept",
            **tiled.sizes,
            "block_num": tiled.blocks,
            "block_factor": ceil_div(tiled.tiles, tiled.blocks),
            "refresh": tiled.built.guards,
            "vector_functions": len(tiled.built.functions),
        },
        launch=tiled.launch,
        arguments=(
            *(place(geometry, slot).window for slot in tiled.built.slots),
            *(ConstantTable(offsets.values(tiled.launch.tiling)) for offsets in tiled.built.tables),
            *([Scratch()] if scratch else []),
        ),
        workspace_bytes=tiled.launch.binding.places[scratch].size_bytes if scratch else 0,
        scalars=tuple(map(scalar_name, range(scalars))),
        notes=[
            f"{TEMPLATES[tiled.template]}; lanes run {lanes}",
            *map(str, _outcomes(variant)),
            *plain,
            *within_tolerance,
        ],
        declined=variant.declined,
        dumps=variant.optimised.dumps,
    )


def _outcomes(variant: _Variant) -> list[Outcome]:
    """The passes' own, with what only the tile program can tell."""
    merging, caching, chaining = variant.optimised.outcomes
    built, objection = variant.tiled.built, variant.limits.to_registers
    if built.guards:
        caching = caching._replace(detail=f"{caching.detail}; {' and '.join(built.guards)} refresh")
    elif variant.optimised.cached or variant.optimised.cached_per_row:
        caching = Outcome(caching.name, False, "what stays the same is a scalar")
    if objection:
        return [merging, caching, Outcome(chaining.name, False, objection)]
    chains = [
        f for f in built.functions if f[0].depth and not f[0].is_streamed and f[0].op is not Prim.REDUCE
    ]
    described = "".join(
        f"; {'-'.join(node.op for node in chain)} in one" for chain in chains if len(chain) > 1
    )
    count = len(built.functions)
    return [merging, caching, Outcome(chaining.name, True, f"{count} VF{'s' * (count != 1)}{described}")]
