"""What chains the kernel takes, how their heads fold into rows, and their tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.ascend.chips import SUB_BLOCKS, Chip, Core
from tilewright.ascend.ir.errors import BufferOverflowError
from tilewright.ascend.kernels.chain.causal import CausalChain, as_causal
from tilewright.ascend.kernels.chain.kernel import CUBE_SIDE, ChainForm, build, lag_on
from tilewright.ascend.kernels.chain.softmax import OnlineSoftmax
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.fused.lowering import scalar_name
from tilewright.ascend.kernels.kernel import Argument, AscendKernel, ConstantTable
from tilewright.ascend.kernels.mixed.channels import lay_out_scratch
from tilewright.ascend.kernels.mixed.hoisting import without_wide_loads
from tilewright.ascend.kernels.mixed.maps import check_chip, check_map, loaded_ports, with_tabulated_iotas
from tilewright.ascend.kernels.mixed.ports import PortForm, place, port_form, whole
from tilewright.ascend.language.isa.cube_dma import MAX_PITCH
from tilewright.ascend.language.isa.fractals import FRACTAL_ROWS
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.launch import Launch
from tilewright.ir import sizes
from tilewright.ir.axes import merge_axes
from tilewright.ir.backend import Options
from tilewright.ir.chain import Chain, Softmax, softmax_in
from tilewright.ir.choice import Ineligible, choose_template
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.products import OUT
from tilewright.ir.program import Draft
from tilewright.ir.sizes import at_most, dims_of, divides, same, spread, typical
from tilewright.ir.view import View

TEMPLATE = "flash"
FIELDS = ("tile_m", "tile_n", "band_rows", "key_splits")
"""Those of `plan.tiling` that can be forced, besides `block_num`."""
_MOST_DEPTH_BYTES = 1024
_MOST_OPERANDS = 4
_MOST_FOLDED_TOKENS = 64
"""Folded heads take a copy for each token. Past this, a head fills its tiles well enough alone."""
_MOST_SPLITS = 16
_DTYPES = (FLOAT16, BFLOAT16, FLOAT32)


def check_chain(work: Chain, chip: Chip, options: Options) -> None:
    check_chip(chip, options, TEMPLATE, FIELDS)
    _softmax(work)
    if "online_softmax" in options.disable:
        raise Ineligible("online_softmax is disabled")
    if any(operand != OUT for operand, _ in work.maps):
        raise Ineligible("a chain takes its factors as they are")
    dtype, weights_dtype = work.values.dtype, work.middle.result_dtype
    dtypes = {work.queries.dtype, work.keys.dtype, dtype}
    if len(dtypes) > 1 or not {dtype, work.middle.input_dtype} <= {*_DTYPES}:
        raise Ineligible("the three factors are not all float16, bfloat16 or float32")
    if weights_dtype != dtype and (options.precision == "exact" or work.out.dtype.itemsize > dtype.itemsize):
        raise Ineligible(f"the weights are {weights_dtype}, and the cube would round them to {dtype}")
    if dims_of((work.k, work.d)) or max(work.k, work.d) * dtype.itemsize > _MOST_DEPTH_BYTES:
        raise Ineligible(f"a query and a value must each have a fixed size of up to {_MOST_DEPTH_BYTES} B")
    work, _ = without_wide_loads(work, lambda layout: View(0, *layout))
    if len(work.views) > work.factors.stop + _MOST_OPERANDS:
        raise Ineligible(f"the formulas read over {_MOST_OPERANDS} arrays")
    if _is_turned(work.queries):
        raise Ineligible("the queries are not contiguous rows")
    _is_turned(work.keys.turned), _is_turned(work.values.turned)
    for formula in (work.middle, *dict(work.maps).values()):
        check_map(formula, chip)
    _ports(work, chip, has_heads=False)


def stage_chain(work: Chain, draft: Draft, chip: Chip, options: Options) -> None:
    try:
        check_chain(work, chip, Options())
    except Ineligible as reason:  # a stored program may hold any chain
        raise UnsupportedError(
            f'Tilewright cannot run this {work} on {chip}, since {reason}: use target="cpu"'
        ) from None
    work, steps = without_wide_loads(work, draft.add_buffer)
    draft.steps += steps
    if "skip_masked" not in options.disable:
        work = as_causal(work, _softmax(work).score, draft.weights)
    draft.steps.append(with_tabulated_iotas(work, draft, chip))


def _softmax(work: Chain) -> Softmax:
    if (softmax := softmax_in(work, rounds_weights=True)) is None:
        raise Ineligible("on Ascend, a chain runs only as an online softmax")
    return softmax


def _is_turned(matrices: View) -> bool:
    """Whether ND-to-NZ loads a factor, whose summed axis is its last, by columns and not by rows."""
    size = matrices.dtype.itemsize
    if all(divides(size, step) for step in (matrices.offset_bytes, *matrices.strides)):
        for is_turned, view in enumerate((matrices, matrices.turned)):
            has_rows = same(view.shape[-1], 1) or same(view.column_stride, size)
            if has_rows and (same(view.shape[-2], 1) or _is_pitch(view.row_stride // size)):
                return bool(is_turned)
    raise Ineligible(f"a factor has no contiguous rows or columns within {MAX_PITCH} elements of each other")


def _is_pitch(elements: int) -> bool:
    return at_most(1, elements) and at_most(elements, MAX_PITCH)


def _ports(work: Chain, chip: Chip, *, has_heads: bool) -> dict[int, PortForm]:
    ports = loaded_ports(work, range(work.factors.stop, len(work.views)), chip, has_heads=has_heads)
    for slot, view in enumerate(work.writes):
        port = port_form(f"out{slot}", view, chip, is_stored=True, has_heads=has_heads)
        if slot != OUT and has_heads:
            raise Ineligible("the results of rows would not be contiguous")
        ports[slot] = whole(port, view) if slot == OUT else port._replace(form=Variation.LINES)
    return ports


def _with_heads(work: Chain, chip: Chip) -> tuple[Chain, int]:
    """Queries of few tokens share a tile with the other heads that have the same keys and values.

    Those heads become the rows, if there is one token. Otherwise they become the last batch axis, and their
    number is returned: the kernel takes them in turn.
    """
    axes = merge_axes(work.batch_axes)
    queries, keys, values = work.factors
    for heads in axes if at_most(work.m, _MOST_FOLDED_TOKENS) else ():
        others = [axis for axis in axes if axis is not heads]
        is_shared = same((heads.strides[keys], heads.strides[values]), (0, 0)) and not dims_of(heads.extent)
        if is_shared and _is_pitch(heads.strides[queries] // work.queries.dtype.itemsize):
            are_rows = same(work.m, 1) and not isinstance(work, CausalChain)
            folded = work.with_batch(others, heads) if are_rows else work.with_batch([*others, heads])
            try:
                _ports(folded, chip, has_heads=not are_rows)
            except Ineligible:
                continue
            return folded, 1 if are_rows else heads.extent
    return work.with_batch(axes), 1


class ChainTiling(NamedTuple):
    tile_m: int
    tile_n: int
    band_rows: int
    """How many rows a vector core takes at a time."""
    key_splits: int


def plan_chain(work: Chain, chip: Chip, options: Options) -> AscendKernel:
    planner = _ChainPlanner(work, chip, options)
    return choose_template({TEMPLATE: planner.kernel}, options.template).planned


class _ChainPlanner:
    def __init__(self, work: Chain, chip: Chip, options: Options) -> None:
        self._chip, self._options = chip, options
        self._work, self._heads = work, heads = _with_heads(work, chip)
        self._batch = work.batch[:-1] if heads > 1 else work.batch
        self._rows = work.m * heads
        self._forced = options.forced_counts(*FIELDS, "block_num")
        self._cores = self._forced.get("block_num", chip.cores(Core.MIXED))
        self._ports = _ports(work, chip, has_heads=heads > 1)
        self._is_causal = isinstance(work, CausalChain)
        operands = {slot: (port.name, port.form) for slot, port in self._ports.items()}
        softmax = _softmax(work)
        self._formulas = OnlineSoftmax.of(work, softmax, operands, heads if self._is_causal else None, chip)
        self._check_forced()

    def _check_forced(self) -> None:
        limits = {"tile_m": (FRACTAL_ROWS, CUBE_SIDE), "tile_n": (LANES, 512), "band_rows": (8, LANES)}
        limits |= {"block_num": (1, self._chip.cores(Core.MIXED))}
        for name, (unit, most) in limits.items():
            if (value := self._forced.get(name, unit)) % unit or value > most:
                raise ArgumentError(f"tiling: {name}={value} is not a multiple of {unit} up to {most}")

    def kernel(self) -> AscendKernel:
        for tiling in self._candidates():
            form = self._form(tiling)
            try:
                self._launch(form, tiling, sync=False)
            except BufferOverflowError:
                continue
            launch, arguments = self._launch(form, tiling)
            scratch, workspace_bytes = lay_out_scratch(launch.binding)
            arguments |= {**scratch, "iota": ConstantTable(np.arange(form.iota_length, dtype=FLOAT32))}
            return AscendKernel(
                template=TEMPLATE,
                tiling={"block_num": launch.formulas[0], **tiling._asdict(), "heads": self._heads},
                launch=launch,
                arguments=tuple(arguments[tensor.name] for tensor in launch.program.tensors),
                scalars=tuple(map(scalar_name, range(form.scalar_count))),
                notes=list(self._notes(tiling)),
                workspace_bytes=workspace_bytes,
            )
        raise Ineligible("its tiles do not fit the chip's buffers")

    def _candidates(self) -> Iterator[ChainTiling]:
        """The best first. Long steps spread the costs of a row, and of the sums, over more keys."""
        work, forced, chip = self._work, self._forced, self._chip
        rows, keys = spread((self._rows, work.n))[0]
        tallest, widest = min(CUBE_SIDE, round_up(rows, FRACTAL_ROWS)), round_up(keys, LANES)
        size, depth = work.values.dtype.itemsize, round_up(max(work.k, work.d), FRACTAL_ROWS)
        heights = (
            [forced["tile_m"]] if "tile_m" in forced else sorted({min(tallest, x) for x in (128, 64, 32, 16)})
        )
        widths = (
            [forced["tile_n"]] if "tile_n" in forced else sorted({min(widest, x) for x in (256, 128, 64)})
        )
        least_band = LANES if chip.has_direct_paths else 16  # for which tiles had better be narrower
        tilings = []
        for tile_m, tile_n in itertools.product(reversed(heights), reversed(widths)):
            weights_slots = lag_on(chip) + 1 if chip.has_direct_paths else 1
            if (
                size * (2 * tile_m * depth + 3 * tile_n * depth + weights_slots * tile_m * tile_n)
                <= chip.l1_bytes
            ):
                bands = {forced.get("band_rows", min(x, tile_m // SUB_BLOCKS)) for x in (64, 32, 24, 16, 8)}
                splits = self._splits(tile_m, tile_n)
                tilings += [ChainTiling(tile_m, tile_n, band, splits) for band in sorted(bands, reverse=True)]
        yield from sorted(tilings, key=lambda x: x.band_rows < min(least_band, x.tile_m // SUB_BLOCKS))

    def _tiles(self, tile_m: int) -> int:
        return math.prod(self._batch) * ceil_div(self._rows, tile_m)

    def _splits(self, tile_m: int, tile_n: int) -> int:
        """Keys are split only so far that each part has a block to itself."""
        tiles = self._tiles(tile_m)
        most = next((x for x in range(self._cores, 1, -1) if at_most(tiles * x, self._cores)), 1)
        if self._forced.get("key_splits", 1) > most:
            raise Ineligible(f"{self._cores} blocks are enough for key_splits={most} at most")
        return self._forced.get(
            "key_splits", min(most, _MOST_SPLITS, max(1, typical(self._work.n) // (2 * tile_n)))
        )

    def _form(self, tiling: ChainTiling) -> ChainForm:
        work = self._work
        return ChainForm(
            self._chip,
            work.values.dtype,
            work.middle.input_dtype,
            work.k,
            work.d,
            turned=(_is_turned(work.keys.turned), _is_turned(work.values.turned)),
            formulas=self._formulas,
            ports=tuple(self._ports.values()),
            scalar_count=len(work.scalars),
            precision=self._options.precision,
            axes=max(1, len(self._batch)),
            heads=self._heads,
            is_causal=self._is_causal,
            tile_n=tiling.tile_n,
            is_ragged=self._is_causal or not divides(tiling.tile_n, work.n),
            is_split=tiling.key_splits > 1,
        )

    def _launch(
        self, form: ChainForm, tiling: ChainTiling, *, sync: bool = True
    ) -> tuple[Launch, dict[str, Argument]]:
        work, program = self._work, build(form, sync=sync)
        pieces = self._tiles(tiling.tile_m) * tiling.key_splits
        values: dict[str, Any] = {
            "m": self._rows,
            "n": work.n,
            "pieces": pieces,
            "count": self._batch or (1,),
        }
        values |= tiling._asdict() | dict.fromkeys(map(scalar_name, range(form.scalar_count)), 0)
        values["diagonal"] = work.diagonal if isinstance(work, CausalChain) else 0
        keys, factor = (
            x if is_turned else x.turned
            for x, is_turned in zip((work.keys, work.values), form.turned, strict=True)
        )
        factors = {"queries": work.queries, "keys": keys, "values": factor}
        views = factors | {port.name: work.views[slot] for slot, port in self._ports.items()}
        arguments: dict[str, Argument] = {}
        for name, view in views.items():
            if name in factors and same(view.shape[-2], 1):  # ND-to-NZ wants a pitch even for one row
                view = view._replace(strides=(*view.batch_strides, view.dtype.itemsize, view.column_stride))
            placed = place(name, view, [*range(len(self._batch))] or [None], has_heads=self._heads > 1)
            arguments[name] = placed.window
            values |= placed.parameters
        blocks = self._forced.get("block_num", sizes.minimum(pieces, self._cores))
        return Launch(
            program, blocks, **{param.name: values[param.name] for param in program.params}
        ), arguments

    def _notes(self, tiling: ChainTiling) -> Iterator[str]:
        way = "over the direct paths" if self._chip.has_direct_paths else "through a ring in GM"
        yield f"cube and vector cores hand each other tiles of {tiling.tile_m} x {tiling.tile_n} {way}"
        if self._is_causal:
            yield "the mask is causal: keys that a tile's rows cannot see are skipped"
        if self._heads > 1:
            yield f"{self._heads} heads that share their keys share a tile"
        if tiling.key_splits > 1:
            yield f"the keys are split among {tiling.key_splits} blocks, and merged after a SyncAll"
