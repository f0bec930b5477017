"""The kernel that moves a copy box by box. It is built once per structure; every number is tiling data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES, Chip
from tilewright.ascend.ir.expr import Const, Expr, Var, as_int, ceil_div, maximum, minimum
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.copy.boxes import Boxes, Method, Side
from tilewright.ascend.kernels.copy.fill import fill
from tilewright.ascend.kernels.copy.offsets import OffsetTable
from tilewright.ascend.kernels.copy.words import deal, declare_views, unravel
from tilewright.ascend.kernels.kernel import Argument, ConstantTable
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.convert import cast
from tilewright.ascend.language.isa.dma import data_copy_pad
from tilewright.ascend.language.isa.rearrange import duplicate, gather
from tilewright.ascend.launch import Launch
from tilewright.ir import sizes


class _Structure(NamedTuple):
    name: str
    chip: Chip
    method: Method
    word_bytes: int
    rank: int
    load: Side
    store: Side
    split: tuple[int, ...]
    """The axes with several boxes, each of which must be loaded."""
    repeated: tuple[int, ...]
    """The broadcast axes with several boxes, which all hold the same data."""
    reversed: tuple[int, ...]
    widens: bool
    digits: tuple[int, ...] | None
    """If the kernel computes its table: the stored box's axes, outermost first."""
    element_words: int
    """Of a fill."""


def launch_boxes(name: str, boxes: Boxes) -> tuple[Launch, tuple[Argument, ...]]:
    copy, counts = boxes.copy, boxes.counts
    several = [n for n, count in enumerate(counts) if not sizes.same(count, 1)]
    structure = _Structure(
        name=name,
        chip=boxes.chip,
        method=boxes.method,
        word_bytes=copy.word_bytes,
        rank=len(counts),
        load=boxes.load.side,
        store=boxes.store.side,
        split=tuple(n for n in several if copy.axes[n].src_stride),
        repeated=tuple(n for n in several if not copy.axes[n].src_stride),
        reversed=boxes.reversed_axes,
        widens=boxes.widens,
        digits=_outermost_first(boxes.store.side) if boxes.computes_table else None,
        element_words=math.prod(boxes.tile[n] for n in boxes.load.side.run)
        if boxes.method is Method.FILL
        else 0,
    )
    launch = Launch(
        _build(structure),
        sizes.minimum(_most_blocks(boxes, structure), math.prod(counts)),
        **copy.placement(),
        **copy.geometry(),
        tile=boxes.tile,
        boxes=counts,
        load_pitch=boxes.load.pitches,
        store_pitch=boxes.store.pitches,
        load_words=boxes.load_words,
        store_words=boxes.store.words,
    )
    has_table = boxes.method is Method.GATHER and not boxes.computes_table
    return launch, (*copy.windows, *([ConstantTable(boxes.offsets())] if has_table else []))


def _most_blocks(boxes: Boxes, structure: _Structure) -> int:
    """A row that is stored again and again is a box however short it is, and may not repay a core's start.

    With k cores that takes k starts and a kth of the stores, which is least where the two are equal.
    """
    chip, timing = boxes.chip, boxes.chip.timing
    start_cycles = (timing.core_launch_us + timing.block_launch_us) * 1e3 * chip.clock_ghz
    if boxes.method is not Method.DIRECT or structure.split or not structure.repeated or not start_cycles:
        return chip.vector_cores
    box_bytes = sizes.highest(math.prod(boxes.tile)) * structure.word_bytes
    box_cycles = max(timing.copy_cycles, box_bytes / timing.store_bytes_per_cycle)
    work_cycles = sizes.highest(math.prod(boxes.counts)) * box_cycles
    return min(chip.vector_cores, math.ceil(math.sqrt(work_cycles / start_cycles)))


def _outermost_first(side: Side) -> tuple[int, ...]:
    """Of the stored side, where a run's axes are nested as the destination's are."""
    return (*side.loops, *([] if side.rows is None else [side.rows]), *side.run)


@functools.lru_cache(maxsize=256)
def _build(structure: _Structure) -> Program:
    with Builder(structure.name, structure.chip) as k:
        _Kernel(k, structure).emit()
    return k.build()


class _Box(NamedTuple):
    """The box at hand: its first index on the axes that have several boxes, and its extent on all."""

    origin: Mapping[int, Expr]
    extents: Sequence[Expr]

    def offset(self, strides: Var) -> Expr:
        return sum((index * strides[n] for n, index in self.origin.items()), as_int(0))


class _Kernel:
    def __init__(self, k: Builder, structure: _Structure) -> None:
        self.k, self.structure = k, structure
        self.dst, self.src = declare_views(k, structure.word_bytes)
        array = functools.partial(k.param, length=structure.rank)
        self.extent, self.dst_stride, self.src_stride = (
            array("extent"),
            array("dst_stride"),
            array("src_stride"),
        )
        self.tile, self.boxes = array("tile"), array("boxes")
        self.load_pitch, self.store_pitch = array("load_pitch"), array("store_pitch")
        self.load_words, self.store_words = k.param("load_words"), k.param("store_words")
        self.loaded = self.stored = k.buffer("loaded", self.dst.dtype, self.load_words, slots=2)
        if structure.method is not Method.DIRECT:
            self.stored = k.buffer("stored", self.dst.dtype, self.store_words, slots=2)

    def emit(self) -> None:
        k, structure = self.k, self.structure
        rearrange = self._prepare_rearrangement()
        sources, repeats = (
            k.let(name, math.prod((self.boxes[n] for n in axes), start=as_int(1)))
            for name, axes in (("sources", structure.split), ("repeats", structure.repeated))
        )
        first, stop = deal(k, sources * repeats)
        with k.loop("turn", first // repeats, ceil_div(stop, repeats)) as turn:
            box = self._locate(turn, structure.split, _Box({}, list(self.tile)))
            self._load(self.loaded.slot(turn), box)
            rearrange(self.stored.slot(turn), self.loaded.slot(turn))
            with ExitStack() as scope:
                if structure.repeated:
                    done = turn * repeats
                    loop = k.loop("repeat", maximum(first - done, 0), minimum(stop - done, repeats))
                    box = self._locate(scope.enter_context(loop), structure.repeated, box)
                gm = self.dst[k.let("dst_start", box.offset(self.dst_stride))]
                strides = list(self.dst_stride)
                self._move(
                    structure.store, box, gm, strides, self.stored.slot(turn), self.store_pitch, is_load=False
                )

    def _locate(self, index: Expr, axes: tuple[int, ...], box: _Box) -> _Box:
        origin, extents = dict(box.origin), list(box.extents)
        for n, coordinate in zip(axes, unravel(self.k, index, [self.boxes[n] for n in axes]), strict=True):
            if n in self.structure.reversed:
                end = self.k.let(f"end{n}", self.extent[n] - (self.boxes[n] - 1 - coordinate) * self.tile[n])
                extents[n] = self.k.let(f"extent{n}", minimum(self.tile[n], end))
                origin[n] = self.k.let(f"origin{n}", end - extents[n])
                continue
            origin[n] = self.k.let(f"origin{n}", coordinate * self.tile[n])
            if any(
                n in (*side.run, side.rows, *side.loops)
                for side in (self.structure.load, self.structure.store)
            ):
                extents[n] = self.k.let(f"extent{n}", minimum(self.tile[n], self.extent[n] - origin[n]))
        return _Box(origin, extents)

    def _load(self, tile: Tensor, box: _Box) -> None:
        """Along a reversed axis even the short box is loaded whole, so that the one table fits it too.

        Shifting Gather's base instead would leave the 32 B boundaries that the 950's register Gather needs.
        """
        start, strides, extents = box.offset(self.src_stride), list(self.src_stride), list(box.extents)
        for n in self.structure.reversed:
            extents[n] = self.tile[n]
            start, strides[n] = start + (extents[n] - 1) * strides[n], -strides[n]
        box = box._replace(extents=extents)
        gm = self.src[self.k.let("src_start", start)]
        self._move(self.structure.load, box, gm, strides, tile, self.load_pitch, is_load=True)

    def _move(
        self,
        side: Side,
        box: _Box,
        gm: Tensor,
        strides: list[Expr],
        tile: Tensor,
        pitches: Var,
        *,
        is_load: bool,
    ) -> None:
        k, word_bytes = self.k, self.structure.word_bytes
        span = sum(((box.extents[n] - 1) * strides[n] for n in side.run), as_int(0)) + 1
        row_bytes = k.let("row_bytes", span * word_bytes)
        rows: Expr = Const(1)
        gm_gap: Expr = Const(0)
        ub_gap: Expr = Const(0)
        if side.rows is not None:
            rows = box.extents[side.rows]
            gm_gap = k.let("gm_gap_bytes", strides[side.rows] * word_bytes - row_bytes)
            ub_gap = k.let("ub_gap_blocks", (pitches[side.rows] * word_bytes - row_bytes) // BLOCK_BYTES)
        with ExitStack() as loops:
            for n in side.loops:
                index = loops.enter_context(k.loop(f"index{n}", box.extents[n]))
                gm, tile = gm[index * strides[n]], tile[index * pitches[n]]
            if is_load:
                data_copy_pad(tile, gm, row_bytes, block_count=rows, src_stride=gm_gap, dst_stride=ub_gap)
            else:
                data_copy_pad(gm, tile, row_bytes, block_count=rows, src_stride=ub_gap, dst_stride=gm_gap)

    def _prepare_rearrangement(self) -> Callable[[Tensor, Tensor], None]:
        """Emit what precedes the loop, and return the emitter of what lies between a load and its stores."""
        k, structure = self.k, self.structure
        if structure.method is Method.DIRECT:
            return lambda stored, loaded: None
        if structure.method is Method.FILL:
            return lambda stored, loaded: fill(k, stored, loaded, structure.element_words, self.store_words)
        offsets = k.buffer("offsets", np.uint32, self.store_words)
        if structure.digits is None:
            data_copy_pad(offsets, k.input("table", np.uint32, self.store_words), self.store_words * 4)
        else:
            table = OffsetTable(
                k, offsets, k.buffer("scratch", np.float32, self.store_words, slots=2), self.store_words
            )
            for n in structure.digits:
                step = -self.load_pitch[n] if n in structure.reversed else self.load_pitch[n]
                if n in structure.store.run[-1:]:
                    table.add_last_axis(self.tile[n], step)
                else:
                    table.add_axis(self.tile[n], self.store_pitch[n], step)
            table.finish(self.load_words, 2 if structure.widens else structure.word_bytes)
        if not structure.widens:
            return lambda stored, loaded: gather(stored, loaded, offsets, self.store_words)
        wide_loaded = k.buffer("wide_loaded", np.float16, self.load_words)
        wide_stored = k.buffer("wide_stored", np.float16, self.store_words)
        k.comment("Cast reads all of a slot, which a short box does not fill.")
        for slot in range(2):
            duplicate(self.loaded.slot(slot).view(np.uint16), 0, self.load_words // 2)

        def gather_as_float16(stored: Tensor, loaded: Tensor) -> None:
            cast(wide_loaded, loaded, self.load_words)
            gather(wide_stored, wide_loaded, offsets, self.store_words)
            cast(stored, wide_stored, self.store_words)

        return gather_as_float16
