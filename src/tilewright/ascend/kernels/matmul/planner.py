"""Choosing a template for a product: each one that is eligible is profiled, and the fastest wins."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.kernels.matmul.iter_batch import broadcast_axes, iter_batch, iter_batch_broadcast
from tilewright.ascend.kernels.matmul.kernel import launch
from tilewright.ascend.kernels.matmul.product import as_product, folded_products
from tilewright.ascend.kernels.matmul.search import Candidates, shortlist
from tilewright.ascend.kernels.matmul.tiling import Tiling
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ranking, choose_template
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.errors import ArgumentError, InternalError
from tilewright.ir.matmul import A, Matmul
from tilewright.ir.sizes import dims_of, same, spread

TEMPLATES = ("broadcast_batch", "iter_batch", "iter_batch_broadcast", "shared_batch")
"""Of two that are equally fast, the earlier is chosen."""
_EXTENTS = ("l2_n", "l1_m", "l1_n", "l1_k", "base_m", "base_n", "base_k")
FIELDS = ("iter_batch_l1", "iter_batch_l0", *_EXTENTS)
"""Those of `plan.tiling` that can be forced, besides `block_num`."""


def plan_matmul(work: Matmul, chip: Chip, options: Options) -> AscendKernel:
    """The kernel for a product that `stage_product` has left to the cube."""
    return (_plan if dims_of(work) else _plan_fixed)(work, chip, options)


def _plan(work: Matmul, chip: Chip, options: Options) -> AscendKernel:
    product = as_product(work)
    if product is None:
        raise InternalError(f"stage_products has left strides that the cube cannot take, in {work!r}")
    hf32 = options.precision == "hf32" and product.a.dtype == FLOAT32
    product, *folded = (replace(each, hf32=hf32) for each in (product, *folded_products(work)))
    forced = _forced_choices(options, chip)
    shortlists: list[Callable[[], list[Tiling]]] = [
        lambda: shortlist([product], lambda x: Candidates(x, chip, forced).streamed(), forced),
        lambda: shortlist([product], lambda x: [iter_batch(x, chip)], forced),
        lambda: shortlist([product], lambda x: [iter_batch_broadcast(x, chip)], forced),
        lambda: shortlist([product, *folded], lambda x: Candidates(x, chip, forced), forced),
    ]
    templates = {name: functools.partial(_fastest, x) for name, x in zip(TEMPLATES, shortlists, strict=True)}
    choice = choose_template(templates, options.template, Ranking[Tiling](_mean_time_us, "modelled at {} us"))
    template, tiling = choice.template, choice.planned
    return AscendKernel(
        template=template,
        tiling=_report(template, tiling),
        launch=launch(template, tiling),
        arguments=tiling.product.windows,
        notes=list(_notes(tiling, work)),
        declined=choice.declined,
    )


_plan_fixed = functools.lru_cache(maxsize=256)(_plan)


def _forced_choices(options: Options, chip: Chip) -> dict[str, int]:
    forced = options.forced_counts(*FIELDS, "block_num", "m", "n", "inner_batch")
    for name in _EXTENTS:
        if forced.get(name, 0) % FRACTAL_ROWS:
            raise ArgumentError(f"tiling: {name}={forced[name]} is not a multiple of {FRACTAL_ROWS}")
    if forced.get("block_num", 1) > chip.cube_cores:
        raise ArgumentError(
            f"tiling: block_num={forced['block_num']}, and {chip} has {chip.cube_cores} cubes"
        )
    return forced


def _fastest(candidates: Callable[[], list[Tiling]]) -> Tiling:
    tilings = candidates()
    return tilings[0] if len(tilings) == 1 else min(tilings, key=_mean_time_us)


def _mean_time_us(tiling: Tiling) -> float:
    return math.prod(times_us := list(map(_time_us, spread(tiling)))) ** (1 / len(times_us))


@functools.lru_cache(maxsize=64)
def _time_us(tiling: Tiling) -> float:
    return launch("candidate", tiling).profile().time_us


def _report(template: str, tiling: Tiling) -> dict[str, int | None]:
    report: dict[str, int | None] = {**tiling.fields}
    if tiling.product.hf32:
        report["hf32"] = 1
    if template == "iter_batch_broadcast":
        for name, axes in zip("ab", broadcast_axes(tiling.product), strict=True):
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
    if not same(product.batch_count, work.batch_count):
        yield f"{work.batch_count // product.batch_count} batches that share {names[1]} are joined into one"
    if tiling.panel is not None:
        yield f"{names[1]} stays in L2 in panels of {tiling.fields['l2_n']} columns"
    if tiling.is_chunked:
        yield f"k passes through L1 in chunks of {tiling.l1.k}"
    for side, name in enumerate(names):
        if tiling.matrices(side, tiling.l1) < tiling.l1.batches:
            yield f"the {tiling.l1.batches} batches of a group share one matrix of {name}"
        if tiling.is_kept(side):
            place = "a fixed place" if slots[side] == 1 else "one of two slots"
            yield f"{name} stays in {place} of L1 for up to {tiling.runs[side]} consecutive items"
    single = {"L0A": slots.a_l0, "L0B": slots.b_l0, "L0C": slots.sums}
    if memories := [memory for memory, count in single.items() if count == 1]:
        yield f"a tile takes more than half of {' and '.join(memories)}, and is not double-buffered there"
