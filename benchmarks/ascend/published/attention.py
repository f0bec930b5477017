"""Flash attention on the 950, in the steps by which a sample goes from serial to fully pipelined.

From hicann/cann-samples: flash_attn_lite_story. One head of 131072 bfloat16 tokens of depth 128, in tiles of
128 x 128. Scores are held transposed, so that a vector core's 64 queries are the lanes of one register.

Version 0 gives its Fixpipe to GM the mode for two destinations, which is documented for UB alone.
"""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run, describe
from tilewright.ascend import Pipe

TOKENS, SIDE, LANES = 131072, 128, 64
TILE, HALF, STEPS, LAG = SIDE * SIDE, SIDE * LANES, TOKENS // SIDE, 4
SCORED, WEIGHED, MULTIPLIED, DONE = 0, 2, 6, 8
"""The first cross-core flag of each kind."""
BFLOAT16 = ml_dtypes.bfloat16


class _Attention:
    """Its four stages for one tile of keys: `score`, `weigh`, `multiply` and `update`.

    `via_gm` names what passes between the cores through GM: "s" for scores and products, "p" for weights.
    `slots` tiles are under way at once, and `l0_slots` of them in the cube's own buffers.
    """

    def __init__(
        self,
        k: asc.Builder,
        *,
        via_gm: str = "",
        slots: int = 1,
        l0_slots: int = 1,
        early_values: bool = False,
    ) -> None:
        self.k, self.via_gm, self.slots, self.l0_slots, self.early_values = (
            k,
            via_gm,
            slots,
            l0_slots,
            early_values,
        )
        self.is_rolling, pair = slots == LAG, min(slots, 2)
        self.gm = {name: k.input(name, BFLOAT16, TOKENS * SIDE) for name in "qkv"}
        self.out = k.output("out", BFLOAT16, TOKENS * SIDE)
        self.scratch = {
            name: k.output(f"{name}_gm", dtype, k.chip.cube_cores * TILE)[k.block_index * TILE]
            for name, dtype in (("s", np.float32), ("p", BFLOAT16))
        }
        self.l1 = {
            name: k.buffer(f"{name}1", BFLOAT16, TILE, memory="L1", slots=count)
            for name, count in (("q", 1), ("k", pair), ("v", slots), ("p", slots))
        }
        # Where the sample orders the values' load by another tile's flag, a shared buffer does the same here.
        if l0_slots == 1 or (early_values and not self.is_rolling):
            self.l1["v"] = self.l1["p" if l0_slots == 1 else "k"]
        self.a, self.b = (
            k.buffer(name, BFLOAT16, TILE, memory=name, slots=l0_slots) for name in ("L0A", "L0B")
        )
        self.sums = k.buffer("sums", np.float32, TILE, memory="L0C", slots=slots if l0_slots > 1 else 1)
        self.scores, self.product = (
            k.buffer(name, np.float32, HALF, slots=pair) for name in ("scores", "product")
        )
        self.weights = k.buffer("weights", BFLOAT16, HALF, slots=pair)
        self.total, self.rows = k.buffer("total", np.float32, HALF), k.buffer("rows", np.float32, 3 * LANES)

    def fetch(self, name: str, slot: asc.Expr, source: asc.Tensor) -> None:
        asc.nd2nz(self.l1[name].slot(slot), source, SIDE, SIDE, src_row_pitch=SIDE, dst_rows=SIDE)

    def _stage(self, l0: asc.Tensor, turn: asc.Expr, name: str, slot: asc.Expr) -> None:
        asc.load_data_2d_v2(l0.slot(turn), self.l1[name].slot(slot), 8, 8, src_pitch=8, dst_pitch=8)

    def _hand_over(self, turn: asc.Expr, ub: asc.Tensor, flag: asc.Expr) -> None:
        asc.mmad(self.sums.slot(turn), self.a.slot(turn), self.b.slot(turn), SIDE, SIDE, SIDE)
        if self.is_rolling:
            asc.cross_core_wait_flag(Pipe.FIX, flag)
        dst = self.scratch["s"] if "s" in self.via_gm else ub
        asc.fixpipe(dst, self.sums.slot(turn), SIDE, SIDE, src_rows=SIDE, dst_row_pitch=SIDE)
        asc.cross_core_set_flag(Pipe.FIX, flag)
        if self.slots > self.l0_slots == 1:
            asc.pipe_barrier()

    def score(self, j: asc.Expr) -> None:
        turn = 2 * j if self.is_rolling else j
        if self.slots == 1:
            asc.cross_core_wait_flag(Pipe.MTE2 if self.via_gm else Pipe.MTE1, DONE)
        if self.l0_slots > 1:
            self._stage(self.b, turn, "q", 0)
        for name in "kv" if self.early_values else "k":
            self.fetch(name, j, self.gm[name][j * TILE])
        self._stage(self.a, turn, "k", j)
        if self.l0_slots == 1:
            self._stage(self.b, turn, "q", 0)
        self._hand_over(turn, self.scores.slot(j), SCORED + j % min(self.slots, 2))

    def multiply(self, j: asc.Expr) -> None:
        turn, flag = 2 * j - 1 + 2 * LAG if self.is_rolling else j, WEIGHED + j % self.slots
        asc.cross_core_wait_flag(Pipe.MTE2 if self.via_gm else Pipe.MTE1, flag)
        if self.via_gm:
            self.fetch("p", j, self.scratch["p"])
        elif self.l0_slots > 1 and not self.early_values:
            asc.cross_core_wait_flag(Pipe.MTE2, flag + 2)
        self._stage(self.a, turn, "p", j)
        if not self.early_values:
            self.fetch("v", j, self.gm["v"][j * TILE])
        self._stage(self.b, turn, "v", j)
        self._hand_over(turn, self.product.slot(j), MULTIPLIED + j % min(self.slots, 2))

    def _receive(self, ub: asc.Tensor, flag: asc.Expr, rows: int) -> None:
        asc.cross_core_wait_flag(Pipe.MTE2 if "s" in self.via_gm else Pipe.V, flag)
        if "s" in self.via_gm:
            row_bytes = 4 * HALF // rows
            mine = self.scratch["s"][self.k.sub_block_index * (LANES if rows == SIDE else HALF)]
            asc.data_copy_pad(ub, mine, row_bytes, block_count=rows, src_stride=row_bytes * (rows == SIDE))

    def weigh(self, j: asc.Expr) -> None:
        scores, weights, flag = self.scores.slot(j), self.weights.slot(j), SCORED + j % min(self.slots, 2)
        self._receive(scores, flag, SIDE)
        _softmax(
            weights if self.is_rolling else scores, scores, self.rows, chains=4 if self.is_rolling else 1
        )
        if self.is_rolling:
            asc.cross_core_set_flag(Pipe.V, flag)
        elif self.via_gm:
            asc.cast(weights, scores, HALF)
        else:
            with asc.vector_function("narrow") as v, v.loop("i", SIDE) as i:
                v.store(weights[i * LANES], v.load(scores[i * LANES]))
        mine = self.k.sub_block_index
        if self.via_gm:
            asc.data_copy_pad(
                self.scratch["p"][mine * LANES], weights, SIDE, block_count=SIDE, dst_stride=SIDE
            )
        else:
            asc.copy_to_l1(self.l1["p"].slot(j)[mine * HALF], weights, SIDE, block_count=4)
        asc.cross_core_set_flag(Pipe.MTE3, WEIGHED + j % self.slots)
        if self.l0_slots > 1 and not self.early_values:
            asc.cross_core_set_flag(Pipe.MTE3, WEIGHED + 2 + j % self.slots)

    def update(self, j: asc.Expr) -> None:
        product, flag = self.product.slot(j), MULTIPLIED + j % min(self.slots, 2)
        self._receive(product, flag, 1)

        def rescale(at: asc.Expr) -> None:
            old, new = v.load(self.total[at]), v.load(product[at])
            v.store(
                self.total[at],
                v.mul_add(old, factor, new) if self.is_rolling else v.add(v.mul(old, factor), new),
            )

        with asc.vector_function("update") as v, v.loop("row", LANES) as row:
            factor = v.load_broadcast(self.rows[row])
            if self.is_rolling:
                rescale(row * SIDE)
                rescale(row * SIDE + LANES)
            else:
                with v.loop("i", SIDE // LANES) as i:
                    rescale(row * SIDE + i * LANES)
        if self.is_rolling or self.slots == 1:
            asc.cross_core_set_flag(Pipe.V, flag if self.is_rolling else DONE)

    def run(self, first: Callable, second: Callable, lag: int) -> None:
        """The two stages of one kind of core, over all keys: in groups, or the second `lag` tiles behind."""
        k = self.k
        if self.is_rolling:
            with k.loop("j", STEPS + lag) as j:
                with k.when(j < STEPS):
                    first(j)
                with k.when(j >= lag):
                    second(j - lag)
            return
        with k.loop("group", 0, STEPS, self.slots) as group:
            for stage in (first, second):
                for slot in range(self.slots):
                    stage(group + slot)


def _softmax(dst: asc.Tensor, scores: asc.Tensor, rows: asc.Tensor, *, chains: int) -> None:
    def sweep(kind: str, formula: Callable) -> object:
        parts = [v.accumulator(kind) for _ in range(chains)]
        with v.loop("i", SIDE // chains) as i:
            for chain, part in enumerate(parts):
                at = (i * chains + chain) * LANES
                v.accumulate(part, formula(v.mul(v.load(scores[at]), SIDE**-0.5), at))
        while len(parts) > 1:
            parts = [*parts[2:], (v.max if kind == "max" else v.add)(*parts[:2])]
        return parts[0]

    def exponential(score: object, at: asc.Expr) -> object:
        v.store(dst[at], weight := v.exp_sub(score, peak))
        return weight

    with asc.vector_function("softmax") as v:
        before = v.load(rows[LANES])
        peak = v.max(sweep("max", lambda score, _: score), before)
        v.store(rows, factor := v.exp(v.sub(before, peak)))
        v.store(rows[LANES], peak)
        v.barrier()
        v.store(rows[2 * LANES], v.add(sweep("sum", exponential), v.mul(v.load(rows[2 * LANES]), factor)))


def attention(chip: asc.Chip, **options: object) -> asc.Launch:
    with asc.Builder("attention", chip, core="mixed") as k:
        stages = _Attention(k, **options)
        with k.on("vector"):
            free = (SCORED, SCORED + 1, MULTIPLIED, MULTIPLIED + 1) if stages.is_rolling else ()
            for flag in (DONE,) if stages.slots == 1 else free:
                asc.cross_core_set_flag(Pipe.V, flag)
        with k.loop("task", k.block_index, STEPS, k.block_count) as task:
            with k.on("cube"):
                stages.fetch("q", 0, stages.gm["q"][task * TILE])
                stages.run(stages.score, stages.multiply, LAG - 1)
            with k.on("vector"):
                stages.run(stages.weigh, stages.update, LAG - 1)
                asc.div(stages.total, stages.total, stages.total, HALF)
                asc.cast(stages.weights.slot(0), stages.total, HALF)
                asc.data_copy(
                    stages.out[task * TILE + k.sub_block_index * HALF], stages.weights.slot(0), HALF
                )
    return asc.Launch(k.build(), chip.cube_cores)


def _run(version: int, time_us: float, **options: object) -> Run:
    name, launch = f"flash-950-v{version}", partial(attention, **options)
    return Run(name, describe("attention", options), launch, time_us, is_like_ours=version > 0)


RUNS = (
    _run(0, 269403, via_gm="sp"),
    _run(1, 139645, via_gm="p"),
    _run(2, 113837.03),
    _run(3, 75413.80, slots=2),
    _run(4, 51068.41, slots=2, l0_slots=2),
    _run(5, 46974.51, slots=2, l0_slots=2, early_values=True),
    _run(8, 21263.84, slots=4, l0_slots=2, early_values=True),
)
