"""Choosing a template for a product: each one that is eligible is profiled, and the fastest wins."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from tilewright.ascend.chips import Chip, Core
from tilewright.ascend.kernels.fused.lowering import scalar_name
from tilewright.ascend.kernels.kernel import Argument, AscendKernel, ConstantTable
from tilewright.ascend.kernels.matmul.iter_batch import broadcast_axes, iter_batch, iter_batch_broadcast
from tilewright.ascend.kernels.matmul.kernel import launch
from tilewright.ascend.kernels.matmul.mapping import TEMPLATE as MIXED
from tilewright.ascend.kernels.matmul.mapping import mapped_product
from tilewright.ascend.kernels.matmul.product import Product, as_product, folded_products
from tilewright.ascend.kernels.matmul.search import Candidates, shortlist
from tilewright.ascend.kernels.matmul.tiling import FIELDS, TILE_FIELDS, Tiling
from tilewright.ascend.kernels.mixed.channels import lay_out_scratch
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ranking, choose_template
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.errors import ArgumentError, InternalError
from tilewright.ir.matmul import A, Matmul
from tilewright.ir.sizes import dims_of, same, spread

TEMPLATES = ("broadcast_batch", "iter_batch", "iter_batch_broadcast", "shared_batch")
"""Of two that are equally fast, the earlier is chosen."""


def plan_matmul(work: Matmul, chip: Chip, options: Options) -> AscendKernel:
    """The kernel for a product that `stage_product` has left to the cube."""
    return (_plan if dims_of(work) else _plan_fixed)(work, chip, options)


def _plan(work: Matmul, chip: Chip, options: Options) -> AscendKernel:
    forced = _forced_choices(options, chip, chip.cores(Core.MIXED if work.maps else Core.CUBE))
    shortlists = (_mixed if work.maps else _plain)(work, chip, options, forced)
    templates = {name: functools.partial(_fastest, each) for name, each in shortlists.items()}
    choice = choose_template(templates, options.template, Ranking[Tiling](_mean_time_us, "modelled at {} us"))
    template, tiling = choice.template, choice.planned
    planned, product = launch(template, tiling), tiling.product
    scratch, workspace_bytes = lay_out_scratch(planned.binding)
    arguments: dict[str, Argument] = {**product.windows, **scratch}
    arguments["scales"] = ConstantTable(np.frombuffer(product.scales, np.uint64))
    return AscendKernel(
        template=template,
        tiling=_report(template, tiling),
        launch=planned,
        arguments=tuple(arguments[tensor.name] for tensor in planned.program.tensors),
        scalars=tuple(map(scalar_name, range(len(work.scalars)))),
        notes=list(_notes(tiling, work)),
        declined=choice.declined,
        workspace_bytes=workspace_bytes,
    )


_Shortlists: TypeAlias = dict[str, Callable[[], list[Tiling]]]


def _plain(work: Matmul, chip: Chip, options: Options, forced: dict[str, int]) -> _Shortlists:
    if (found := as_product(work)) is None:
        raise InternalError(f"stage_product has left strides that the cube cannot take, in {work!r}")
    product, *folded = (_with_precision(each, options) for each in (found, *folded_products(work)))
    shortlists: list[Callable[[], list[Tiling]]] = [
        lambda: shortlist([product], lambda x: Candidates(x, chip, forced).streamed(), forced),
        lambda: shortlist([product], lambda x: [iter_batch(x, chip)], forced),
        lambda: shortlist([product], lambda x: [iter_batch_broadcast(x, chip)], forced),
        lambda: shortlist([product, *folded], lambda x: Candidates(x, chip, forced), forced),
    ]
    return dict(zip(TEMPLATES, shortlists, strict=True))


def _mixed(work: Matmul, chip: Chip, options: Options, forced: dict[str, int]) -> _Shortlists:
    """The estimate alone decides, since each candidate would be another program to build."""
    product = _with_precision(mapped_product(work, chip), options)
    return {MIXED: lambda: shortlist([product], lambda x: Candidates(x, chip, forced).streamed(), forced)[:1]}


def _with_precision(product: Product, options: Options) -> Product:
    maps = product.maps and product.maps._replace(precision=options.precision)
    return replace(product, maps=maps, hf32=options.precision == "hf32" and product.dtype == FLOAT32)


_plan_fixed = functools.lru_cache(maxsize=256)(_plan)


def _forced_choices(options: Options, chip: Chip, cores: int) -> dict[str, int]:
    forced = options.forced_counts(*FIELDS, "block_num", "m", "n", "inner_batch")
    for name in TILE_FIELDS:
        if forced.get(name, 0) % FRACTAL_ROWS:
            raise ArgumentError(f"tiling: {name}={forced[name]} is not a multiple of {FRACTAL_ROWS}")
    if forced.get("block_num", 1) > cores:
        raise ArgumentError(f"tiling: block_num={forced['block_num']}, and {chip} has {cores} cubes")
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
    if product.scales:
        yield "Fixpipe dequantises the sums, with scales of 11 bits"
    if product.maps:
        parts = (
            f"the epilogue, whose sums come {'from L0C' if tiling.direct_slots else 'by way of GM'}",
            *(f"the prologue of {x}" for x in names),
        )
        yield f"the vector cores run {' and '.join(itertools.compress(parts, product.maps.formulas))}"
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
