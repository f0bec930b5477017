"""What any map must be for a mixed kernel to take it, and its operands as ports."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import ASCEND910B, Chip, Memory
from tilewright.ascend.kernels.iota import tabulate_iotas
from tilewright.ascend.kernels.mixed.formulas import check_computable
from tilewright.ascend.kernels.mixed.ports import PortForm, port_form
from tilewright.ir.backend import Options
from tilewright.ir.chain import Chain
from tilewright.ir.choice import Ineligible
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.mapreduce import MapReduce, ancestry
from tilewright.ir.ops import ACCESSES, Op
from tilewright.ir.products import Map, Products
from tilewright.ir.program import Draft
from tilewright.ir.sizes import dims_of
from tilewright.ir.view import View
from tilewright.runtime.arrays import bytes_at

P = TypeVar("P", bound=Products)
_MOST_VALUES = 64
"""A longer formula may need more temporaries than UB has room for beside the tiles."""


def check_chip(chip: Chip, options: Options, template: str, fields: Collection[str]) -> None:
    """What is forced on another kind of kernel keeps that kernel in the plan."""
    if options.template not in (None, template) or not dict(options.tiling).keys() <= {*fields, "block_num"}:
        raise Ineligible("another template or tiling is forced")
    memories = (memory for memory in Memory if memory is not Memory.GM)
    if any(chip.capacity_bytes(memory) < ASCEND910B.capacity_bytes(memory) for memory in memories):
        raise Ineligible(f"a mixed kernel needs buffers as large as those of {ASCEND910B}")


def check_map(formula: Map, chip: Chip) -> None:
    check_computable(formula, chip)
    if len(formula.body) > _MOST_VALUES:
        raise Ineligible(f"the formula has over {_MOST_VALUES} values")
    moved = [x.dtype for x in formula.body if x.op in (Op.LOAD, Op.INPUT)]
    if any(
        x.itemsize > FLOAT32.itemsize for x in (*moved, *(formula.body[x].dtype for x in formula.results))
    ):
        raise Ineligible("the formula moves 64-bit elements")


def loaded_ports(
    work: Products, slots: Iterable[int], chip: Chip, *, has_heads: bool = False
) -> dict[int, PortForm]:
    return {slot: port_form(f"in{slot}", work.views[slot], chip, has_heads=has_heads) for slot in slots}


def _with_each_map(work: P, rewrite: Callable[[Map], Map]) -> P:
    maps = tuple((operand, rewrite(formula)) for operand, formula in work.maps)
    middle: dict[str, Any] = {"middle": rewrite(work.middle)} if isinstance(work, Chain) else {}
    return replace(work, maps=maps, **middle)


def pruned(formula: Map) -> Map:
    """Without the values, and the constants, that its results do not need."""
    body = formula.body
    live = ancestry(body, formula.results, lambda _: False)
    used = {body[x].slot for x in live if body[x].op is Op.CONSTANT}
    return Map(
        tuple(body[x]._replace(args=tuple(map(live.index, body[x].args))) for x in live),
        tuple(map(live.index, formula.results)),
        tuple(x if slot in used else 0 for slot, x in enumerate(formula.constants)),
    )


def without_idle_views(work: P, own: int) -> P:
    """Its first `own` views stay, and those that its maps read."""
    formulas = [*dict(work.maps).values(), *([work.middle] if isinstance(work, Chain) else [])]
    kept = [*range(own), *sorted(slot for formula in formulas for slot in formula.slots)]

    def renumbered(formula: Map) -> Map:
        body = (x._replace(slot=kept.index(x.slot)) if x.op in ACCESSES else x for x in formula.body)
        return replace(formula, body=tuple(body))

    return replace(_with_each_map(work, renumbered), views=tuple(work.views[slot] for slot in kept))


def with_tabulated_iotas(work: P, draft: Draft, chip: Chip) -> P:
    views = work.views

    def tabulated(formula: Map) -> Map:
        nonlocal views
        done = tabulate_iotas(
            MapReduce(views, 0, formula.body, formula.results, formula.constants), draft, chip
        )
        views = done.views
        return Map(done.body, done.stores, done.constants)

    return replace(_with_each_map(work, tabulated), views=views)


def constant_matrix(view: View, weights: Mapping[int, Any]) -> NDArray[Any] | None:
    """Its values, if they are known now and all batches share them."""
    if view.buffer not in weights or dims_of(view) or any(view.batch_strides):
        return None
    low, high = view.byte_range
    memory = bytes_at(weights[view.buffer], low, high)
    return np.ndarray(view.shape[-2:], view.dtype, memory, view.offset_bytes - low, view.strides[-2:])
