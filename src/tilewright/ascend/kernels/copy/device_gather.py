"""Rearranging boxes whose shape only the core knows, through a table of offsets that it computes itself."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.ascend.chips import BLOCK_BYTES
from tilewright.ascend.ir.expr import Expr, Var, as_int, maximum, minimum, select
from tilewright.ascend.ir.tensors import DType
from tilewright.ascend.kernels.copy.device_tiling import Axes, CoreArrangement
from tilewright.ascend.kernels.copy.offsets import OffsetTable
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.convert import cast
from tilewright.ascend.language.isa.rearrange import WIDEST_GATHER_BYTES, duplicate, gather
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.integers import round_down

_MOST_LANES = 16384 - BLOCK_BYTES
"""Within Gather's count and offsets on every chip, and too few for a DMA's rows to run out."""


class Gatherer:
    """It has all of UB. A lane is what Gather moves as one: 4 bytes if the box allows, and else a word."""

    def __init__(self, k: Builder, word: DType) -> None:
        self._k, self._word_bytes = k, word.itemsize
        self._is_narrow = word.itemsize < WIDEST_GATHER_BYTES
        self._widens = self._is_narrow and word.itemsize not in k.chip.vector_move_bytes
        lane_bytes = min(word.itemsize, WIDEST_GATHER_BYTES)
        # Two slots on each side, the table, two slots of scratch, and perhaps both sides as float16.
        bytes_per_lane = 4 * lane_bytes + 4 + 8 + 4 * self._widens
        lanes = min(round_down(k.chip.ub_bytes // bytes_per_lane, BLOCK_BYTES), _MOST_LANES)
        if not lanes:
            raise UnsupportedError(f"UB of {k.chip.ub_bytes} B has no room for a tile")
        self.words, self.scratch_bytes = lanes * lane_bytes // word.itemsize, 4 * lanes
        self.loaded = k.buffer("loaded", word, self.words, slots=2)
        self.stored = k.buffer("stored", word, self.words, slots=2)
        self.scratch = k.buffer("scratch", np.float32, lanes, slots=2)
        self._offsets = k.buffer("offsets", np.int32, lanes)
        self._halves = [k.buffer("halves", np.float16, self.words) for _ in range(2 * self._widens)]

    def prepare(
        self, axes: Axes, tile: Var, load: CoreArrangement, store: CoreArrangement
    ) -> Callable[[Expr], None]:
        """Emit the table, and return the emitter of what lies between a turn's load and its stores."""
        k, offsets = self._k, self._offsets.view(np.uint32)
        is_wide = self._moves_whole_lanes(axes, tile, load, store) if self._is_narrow else as_int(1)
        lane_bytes = k.let("lane_bytes", select(is_wide, WIDEST_GATHER_BYTES, self._word_bytes))
        lanes = k.let("lanes", store.words * self._word_bytes // lane_bytes)
        table = OffsetTable(k, offsets, self.scratch, lanes)
        with k.loop("done", store.length) as done:
            n = k.let("axis", store.nest[store.length - 1 - done])
            pitch, distance = (
                k.let("pitch", x.pitch[n] * self._word_bytes // lane_bytes) for x in (store, load)
            )
            with k.when(pitch > 0):
                table.add_axis(
                    tile[n], pitch, k.let("step", maximum(minimum(axes.src_stride[n], 1), -1) * distance)
                )
        table.finish(
            load.words * self._word_bytes // lane_bytes,
            maximum(lane_bytes, 2) if self._widens else lane_bytes,
        )
        if self._widens:
            k.comment("Cast reads all of a slot, which a short box does not fill.")
            for slot in range(2):
                duplicate(self.loaded.slot(slot).view(np.uint16), 0, load.words // 2)

        def rearrange(turn: Expr) -> None:
            stored, loaded = self.stored.slot(turn), self.loaded.slot(turn)
            if not self._is_narrow:
                gather(stored.view(np.uint32), loaded.view(np.uint32), offsets, lanes)
                return
            with k.when(is_wide):
                gather(stored.view(np.uint32), loaded.view(np.uint32), offsets, lanes)
            with k.otherwise():
                if self._widens:
                    before, after = self._halves
                    cast(before, loaded, load.words)
                    gather(after, before, offsets, lanes)
                    cast(stored, after, lanes)
                else:
                    gather(stored, loaded, offsets, lanes)

        return rearrange

    def _moves_whole_lanes(
        self, axes: Axes, tile: Var, load: CoreArrangement, store: CoreArrangement
    ) -> Expr:
        k, lane_words = self._k, WIDEST_GATHER_BYTES // self._word_bytes
        k.comment("Words go several to a lane if the fastest axis is a run, and all others step by lanes.")
        is_wide = k.var("is_wide", (axes.dst_stride[0] == 1) & (axes.src_stride[0] == 1) & (tile[0] > 1))
        with k.loop("axis", 1, axes.rank) as axis, k.when(tile[axis] > 1):
            for side in (load, store):
                k.assign(is_wide, is_wide & (side.pitch[axis] % lane_words == 0))
        return is_wide
