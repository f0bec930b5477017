"""Choosing a template for a product: each one that is eligible is profiled, and the fastest wins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.kernels.matmul.iter_batch import broadcast_axes, iter_batch, iter_batch_broadcast
from tilewright.ascend.kernels.matmul.kernel import launch
from tilewright.ascend.kernels.matmul.product import as_product, folded_products
from tilewright.ascend.kernels.matmul.search import broadcast_batch, shared_batch
from tilewright.ascend.kernels.matmul.tiling import Tiling
from tilewright.ir.choice import Ranking, choose_template
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.errors import InternalError
from tilewright.ir.matmul import A, Matmul

TEMPLATES = ("broadcast_batch", "iter_batch", "iter_batch_broadcast", "shared_batch")
"""Of two that are equally fast, the earlier is chosen."""


@functools.lru_cache(maxsize=256)
def plan_matmul(work: Matmul, chip: Chip, template: str | None, *, allows_hf32: bool = False) -> AscendKernel:
    """The kernel for a product that `stage_products` has left to the cube."""
    product = as_product(work)
    if product is None:
        raise InternalError(f"stage_products has left strides that the cube cannot take, in {work!r}")
    hf32 = allows_hf32 and product.a.dtype == FLOAT32
    product, *folded = (replace(each, hf32=hf32) for each in (product, *folded_products(work)))
    shortlists: list[Callable[[], list[Tiling]]] = [
        lambda: broadcast_batch(product, chip),
        lambda: [iter_batch(product, chip)],
        lambda: [iter_batch_broadcast(product, chip)],
        lambda: shared_batch([product, *folded], chip),
    ]
    templates = {name: functools.partial(_fastest, x) for name, x in zip(TEMPLATES, shortlists, strict=True)}
    choice = choose_template(templates, template, Ranking[Tiling](_time_us, "modelled at {} us"))
    template, tiling = choice.template, choice.planned
    return AscendKernel(
        template=template,
        tiling=_report(template, tiling),
        launch=launch(template, tiling),
        arguments=tiling.product.windows,
        notes=list(_notes(tiling, work)),
        declined=choice.declined,
    )


def _fastest(shortlist: Callable[[], list[Tiling]]) -> Tiling:
    tilings = shortlist()
    return tilings[0] if len(tilings) == 1 else min(tilings, key=_time_us)


@functools.lru_cache(maxsize=64)
def _time_us(tiling: Tiling) -> float:
    return launch("candidate", tiling).profile().time_us


def _report(template: str, tiling: Tiling) -> dict[str, Any]:
    product, l1, l0 = tiling.product, tiling.l1, tiling.l0
    report: dict[str, Any] = {
        "block_num": tiling.blocks,
        "m": product.m,
        "n": product.n,
        "k": product.k,
        "batch": product.batch_count,
        "inner_batch": product.batch[tiling.group_axis],
        "iter_batch_l1": l1.batches,
        "iter_batch_l0": l0.batches,
        **{f"l1_{axis}": getattr(l1, axis) for axis in "mnk"},
        **{f"base_{axis}": getattr(l0, axis) for axis in "mnk"},
    }
    if product.hf32:
        report["hf32"] = 1
    if template == "iter_batch_broadcast":
        for name, axes in zip("ab", broadcast_axes(product), strict=True):
            report[f"broadcast_axis_{name}"] = axes[0] if axes else None
    return report


def _notes(tiling: Tiling, work: Matmul) -> Iterator[str]:
    product, slots = tiling.product, tiling.slots
    is_swapped = product.a.window.operand != A
    names = ("b", "a") if is_swapped else ("a", "b")
    if product.hf32:
        yield "the factors are rounded to HF32"
    if is_swapped:
        yield "the transposed result is computed, as b.T @ a.T"
    if product.batch_count < work.batch_count:
        yield f"{work.batch_count // product.batch_count} batches that share {names[1]} are joined into one"
    if tiling.is_chunked:
        yield f"k passes through L1 in chunks of {tiling.l1.k}"
    for side, name in enumerate(names):
        if tiling.matrices(side, tiling.l1) < tiling.l1.batches:
            yield f"the {tiling.l1.batches} batches of a group share one matrix of {name}"
        if tiling.runs[side] > 1:
            place = "a fixed place" if slots[side] == 1 else "one of two slots"
            yield f"{name} stays in {place} of L1 for up to {tiling.runs[side]} consecutive items"
    single = {"L0A": slots.a_l0, "L0B": slots.b_l0, "L0C": slots.sums}
    if memories := [memory for memory, count in single.items() if count == 1]:
        yield f"a tile takes more than half of {' and '.join(memories)}, and is not double-buffered there"
