"""Flash attention on the 910B2, whose cube and vector cores meet in queues in GM.

From hw-native-sys/pto-isa: flash_atten. One head of float16 tokens of depth 128. The table of times does not
give the width of a tile of keys, so it is that which the sample's own operator chooses for each length. The
language has no BlockReduce, and a call of as many repeats stands for it.

The times seem to be the host's, as torch_npu takes 58 us for 1024 tokens: the short ones are not fitted.
"""

from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run
from tilewright.ascend import Pipe

SIDE, LANES, QUEUE, LEAD = 128, 64, 8, 4
TILE, HALF = SIDE * SIDE, SIDE * LANES
SCORED, WEIGHED, MULTIPLIED = range(3)


class _Stages:
    """A tile of keys is `parts` squares. A vector core takes its 64 queries in as many slices."""

    def __init__(self, k: asc.Builder, tokens: int, parts: int) -> None:
        self.k, self.parts = k, parts
        self.gm = {name: k.input(name, np.float16, tokens * SIDE) for name in "qkv"}
        self.out, cores = k.output("out", np.float32, tokens * SIDE), k.chip.cube_cores
        sizes = {"s": (np.float32, parts * TILE), "p": (np.float16, parts * TILE), "o": (np.float32, TILE)}
        self.queues = {
            name: (k.output(name, dtype, cores * QUEUE * size)[k.block_index % cores * QUEUE * size], size)
            for name, (dtype, size) in sizes.items()
        }
        self.l1 = {name: k.buffer(f"{name}1", np.float16, TILE, memory="L1", slots=2) for name in "qkvp"}
        self.a, self.b = (k.buffer(name, np.float16, TILE, memory=name, slots=2) for name in ("L0A", "L0B"))
        self.sums = k.buffer("sums", np.float32, TILE, memory="L0C", slots=2)
        self.total, self.given = (
            k.buffer("total", np.float32, HALF),
            k.buffer("given", np.float32, HALF, slots=2),
        )
        self.spare, self.rows = (
            k.buffer("spare", np.float32, HALF // 8),
            k.buffer("rows", np.float32, 8 * LANES),
        )
        self.weights = k.buffer("weights", np.float16, HALF, slots=2)

    def entry(self, name: str, tile: asc.Expr) -> asc.Tensor:
        queue, size = self.queues[name]
        return queue[tile % QUEUE * size]

    def fetch(self, name: str, slot: asc.Expr, source: asc.Tensor) -> asc.Tensor:
        asc.nd2nz(self.l1[name].slot(slot), source, SIDE, SIDE, src_row_pitch=SIDE, dst_rows=SIDE)
        return self.l1[name].slot(slot)

    def _mmad(self, side: int, left: asc.Tensor, right: asc.Tensor, **options: asc.Expr) -> None:
        asc.load_data_3d(self.a.slot(side), left, SIDE, SIDE, src_rows=SIDE)
        asc.load_data_2d(self.b.slot(side), right, TILE // 256)
        asc.mmad(self.sums.slot(side), self.a.slot(side), self.b.slot(side), SIDE, SIDE, SIDE, **options)

    def _store(self, dst: asc.Tensor, side: int) -> None:
        asc.fixpipe(dst, self.sums.slot(side), SIDE, SIDE, src_rows=SIDE, dst_row_pitch=SIDE, unit_flag=3)

    def score(self, tile: asc.Expr, part: asc.Expr) -> None:
        keys = self.fetch("k", part, self.gm["k"][(tile * self.parts + part) * TILE])
        self._mmad(0, self.l1["q"].slot(0), keys, unit_flag=3)
        self._store(self.entry("s", tile)[part * TILE], 0)
        with self.k.when(part == self.parts - 1):
            asc.cross_core_set_flag(Pipe.FIX, SCORED)

    def multiply(self, tile: asc.Expr, part: asc.Expr) -> None:
        with self.k.when(part == 0):
            asc.cross_core_wait_flag(Pipe.MTE2, WEIGHED)
        values = self.fetch("v", part, self.gm["v"][(tile * self.parts + part) * TILE])
        weights, is_last = self.fetch("p", part, self.entry("p", tile)[part * TILE]), part == self.parts - 1
        self._mmad(1, weights, values, accumulate=part, unit_flag=2 + is_last)
        with self.k.when(is_last):
            self._store(self.entry("o", tile), 1)
            asc.cross_core_set_flag(Pipe.FIX, MULTIPLIED)

    def _by_row(self, call: object, x: asc.Tensor, rows: int) -> None:
        """`x = call(x, a number for each row)`."""
        width = HALF // rows
        asc.brcb(self.spare, self.rows, rows // 8)
        if width // LANES > rows:
            for start in range(0, HALF, width):
                call(x[start], x[start], self.spare, asc.Repeats(LANES, width // LANES, (8, 8, 0), (1, 1, 0)))
            return
        for lane in range(0, width, LANES):
            call(
                x[lane], x[lane], self.spare, asc.Repeats(LANES, rows, (width // 8, width // 8, 1), (1, 1, 0))
            )

    def _reduce(self, x: asc.Tensor) -> None:
        asc.abs_(x, x, HALF)
        for count in (HALF // 8, HALF // 64, LANES):
            asc.abs_(self.spare, self.spare, count)

    def weigh(self, tile: asc.Expr, part: asc.Expr, turn: asc.Expr) -> None:
        k, rows, gap = self.k, LANES // self.parts, self.parts - 1
        x, weights = self.given.slot(turn), self.weights.slot(turn)
        start = k.let("start", (k.sub_block_index * LANES + part * rows) * SIDE)
        with k.when(part == 0):
            asc.cross_core_wait_flag(Pipe.MTE2, SCORED)
        with k.loop("square", self.parts) as n:
            source = self.entry("s", tile)[n * TILE + start]
            asc.data_copy_pad(x[n * SIDE], source, 4 * SIDE, block_count=rows, dst_stride=gap * SIDE // 8)
        self._reduce(x)
        self._by_row(asc.sub, x, rows)
        asc.muls(x, x, SIDE**-0.5, HALF)
        asc.exp(x, x, HALF)
        asc.cast(weights, x, HALF)
        self._reduce(x)
        for _ in range(7):  # the running maximum and sum, and the factor between the old and the new
            asc.abs_(self.rows, self.rows, rows)
        with k.loop("square", self.parts) as n:
            dst = self.entry("p", tile)[n * TILE + start]
            asc.data_copy_pad(dst, weights[n * SIDE], 2 * SIDE, block_count=rows, src_stride=gap * SIDE // 16)
        with k.when(part == self.parts - 1):
            asc.cross_core_set_flag(Pipe.MTE3, WEIGHED)

    def update(self, tile: asc.Expr, turn: asc.Expr) -> None:
        asc.cross_core_wait_flag(Pipe.MTE2, MULTIPLIED)
        asc.data_copy(self.given.slot(turn), self.entry("o", tile)[self.k.sub_block_index * HALF], HALF)
        self._by_row(asc.mul, self.total, LANES)
        asc.add(self.total, self.total, self.given.slot(turn), HALF)


def attention(chip: asc.Chip, tokens: int, parts: int) -> asc.Launch:
    """A block for each 128 queries. The scores run `LEAD` tiles ahead, so no queue is ever full."""
    tiles = tokens // SIDE // parts
    lead = min(LEAD, tiles)
    with asc.Builder("attention", chip.derive(clock_ghz=asc.chip("910B2").clock_ghz), core="mixed") as k:
        stages = _Stages(k, tokens, parts)
        with k.on("cube"):
            stages.fetch("q", 0, stages.gm["q"][k.block_index * TILE])
        with k.loop("step", tiles + lead) as step:
            with k.loop("part", parts) as part:
                with k.on("cube"):
                    with k.when(step < tiles):
                        stages.score(step, part)
                    with k.when(step >= lead):
                        stages.multiply(step - lead, part)
                with k.on("vector"), k.when(step < tiles):
                    stages.weigh(step, part, step * (parts + 1) + part)
            with k.on("vector"), k.when(step >= lead):
                stages.update(step - lead, step * (parts + 1) + parts)
        with k.on("vector"):
            asc.data_copy(stages.out[k.block_index * TILE + k.sub_block_index * HALF], stages.total, HALF)
    return asc.Launch(k.build(), tokens // SIDE)


def _run(tokens: int, keys: int, time_us: float) -> Run:
    launch = partial(attention, tokens=tokens, parts=keys // SIDE)
    return Run(
        f"queues-a2-{tokens}", f"attention, tiles of {keys} keys", launch, time_us, is_like_ours=time_us > 50
    )


RUNS = (
    _run(1024, 256, 20.960),
    _run(2048, 512, 32.461),
    _run(4096, 512, 88.902),
    _run(8192, 512, 292.626),
    _run(16384, 1024, 909.058),
    _run(32768, 1024, 3262.645),
)
