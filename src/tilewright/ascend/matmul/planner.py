"""Choosing a template for a product: each one that is eligible is profiled, and the fastest wins."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernel import AscendKernel
from tilewright.ascend.matmul.iter_batch import broadcast_axes, iter_batch, iter_batch_broadcast
from tilewright.ascend.matmul.kernel import launch
from tilewright.ascend.matmul.product import A, folded_products, products
from tilewright.ascend.matmul.search import broadcast_batch, shared_batch
from tilewright.ascend.matmul.tiling import Tiling
from tilewright.core.backend import Ineligible, choose_template
from tilewright.core.errors import UnsupportedError
from tilewright.core.matmul import Matmul

TEMPLATES = ("broadcast_batch", "iter_batch", "iter_batch_broadcast", "shared_batch")
"""Of two that are equally fast, the earlier is chosen."""


@functools.lru_cache(maxsize=256)
def plan_matmul(work: Matmul, chip: Chip, template: str | None) -> AscendKernel:
    """The kernel for a product that `stage_products` has left to the cube."""
    (product,) = products(work)
    shortlists: list[Callable[[], list[Tiling]]] = [
        lambda: broadcast_batch(product, chip),
        lambda: [iter_batch(product, chip)],
        lambda: [iter_batch_broadcast(product, chip)],
        lambda: shared_batch([product, *folded_products(work)], chip),
    ]
    templates = dict(zip(TEMPLATES, shortlists, strict=True))
    if template is not None:
        _, tilings, declined = choose_template(templates, template)
        return dataclasses.replace(_fastest(template, tilings, work)[1], declined=declined)

    timed, declined = {}, {}
    for name, shortlist in templates.items():
        try:
            timed[name] = _fastest(name, shortlist(), work)
        except Ineligible as reason:
            declined[name] = str(reason)
    if not timed:
        raise UnsupportedError(f"{chip} cannot run {work}: {declined['broadcast_batch']}")
    best_us, kernel = timed.pop(min(timed, key=lambda name: timed[name][0]))
    declined |= {name: f"modelled at {us:.2f} us, against {best_us:.2f}" for name, (us, _) in timed.items()}
    return dataclasses.replace(
        kernel, declined={name: declined[name] for name in TEMPLATES if name in declined}
    )


def _fastest(template: str, tilings: list[Tiling], work: Matmul) -> tuple[float, AscendKernel]:
    kernels = [_kernel(template, tiling, work) for tiling in tilings]
    return min(((kernel.profile().time_us, kernel) for kernel in kernels), key=lambda timed: timed[0])


def _kernel(template: str, tiling: Tiling, work: Matmul) -> AscendKernel:
    product = tiling.product
    operands = filter(None, (product.out, product.a, product.b, product.bias))
    return AscendKernel(
        template=template,
        tiling=_report(template, tiling),
        launch=launch(template, tiling),
        arguments=tuple(operand.window for operand in operands),
        notes=list(_notes(tiling, work)),
    )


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
    if template == "iter_batch_broadcast":
        for name, axes in zip("ab", broadcast_axes(product), strict=True):
            report[f"broadcast_axis_{name}"] = axes[0] if axes else None
    return report


def _notes(tiling: Tiling, work: Matmul) -> Iterator[str]:
    product, slots = tiling.product, tiling.slots
    is_swapped = product.a.window.operand != A
    names = ("b", "a") if is_swapped else ("a", "b")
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
