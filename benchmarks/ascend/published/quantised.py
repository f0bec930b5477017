"""An int8 product whose sums the vector cores dequantise and pass through a GELU, in one mixed kernel.

From cannmirror/asc-devkit: quant_group_matmul_high_performance. The library's Matmul, AscendDequant,
BroadCast and FasterGelu are rebuilt as the instructions that they issue, without their own scalar work.
"""

from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run, describe
from tilewright.ascend import Pipe

SIDE, DEPTH, GROUP_ROWS, ITEM_COLUMNS = 8192, 1024, 1024, 1024
BASE_N, BASE_K, LOAD_K, CHUNK_ROWS, LANES = 256, 128, 512, 24, 64
SUMMED, TAKEN = 0, 1


class _Cube:
    """`x` stays in L1 for an item. The weights are stored in NZ, and come in two halves for each tile."""

    def __init__(self, k: asc.Builder, rows: int) -> None:
        self.k, self.rows = k, rows
        self.x, self.w = (
            k.input("x", np.int8, SIDE * DEPTH),
            k.input("w", np.int8, SIDE**2 * DEPTH // GROUP_ROWS),
        )
        self.x1 = k.buffer("x1", np.int8, rows * DEPTH, memory="L1", slots=256 // rows)
        self.w1 = k.buffer("w1", np.int8, LOAD_K * BASE_N, memory="L1", slots=2)
        self.x0 = k.buffer("x0", np.int8, rows * BASE_K, memory="L0A", slots=2)
        self.w0 = k.buffer("w0", np.int8, BASE_K * BASE_N, memory="L0B", slots=2)
        self.sums = k.buffer("sums", np.int32, rows * BASE_N, memory="L0C")

    def load_rows(self, turn: asc.Expr, top: asc.Expr) -> None:
        asc.nd2nz(
            self.x1.slot(turn), self.x[top * DEPTH], self.rows, DEPTH, src_row_pitch=DEPTH, dst_rows=self.rows
        )

    def multiply(self, turn: asc.Expr, top: asc.Expr, column: asc.Expr) -> None:
        k, rows, steps = self.k, self.rows, LOAD_K // BASE_K
        with k.loop("load", DEPTH // LOAD_K) as load:
            weights = self.w[(top // GROUP_ROWS * SIDE + column) * DEPTH + load * LOAD_K * 32]
            asc.copy_to_l1(
                self.w1.slot(load), weights, LOAD_K, block_count=BASE_N // 32, src_gap=DEPTH - LOAD_K
            )
            with k.loop("step", steps) as step:
                done, x0, w0 = k.let("done", load * steps + step), self.x0.slot(step), self.w0.slot(step)
                self._stage(x0, self.x1.slot(turn)[done * rows * BASE_K], rows)
                self._stage(w0, self.w1.slot(load)[step * BASE_K * BASE_N], BASE_N)
                flag = 2 + (done == DEPTH // BASE_K - 1)
                asc.mmad(self.sums, x0, w0, rows, BASE_N, BASE_K, accumulate=done, unit_flag=flag)

    def _stage(self, l0: asc.Tensor, l1: asc.Tensor, rows: int) -> None:
        down, across = rows // 16, BASE_K // 32
        if self.k.chip.has_matrix_loads:
            asc.load_data_2d_v2(l0, l1, down, across, src_pitch=down, dst_pitch=down)
        else:
            asc.load_data_2d(l0, l1, down * across)


class _Vector:
    def __init__(self, k: asc.Builder) -> None:
        self.k, size = k, CHUNK_ROWS * BASE_N
        self.columns = k.buffer("columns", np.float32, BASE_N, slots=2)
        self.tokens = k.buffer("tokens", np.float32, 128, slots=2)
        self.given, self.result = (
            k.buffer(name, dtype, size, slots=2)
            for name, dtype in (("given", np.int32), ("result", np.float16))
        )
        self.floats, self.spread, self.spare, self.scaled = (
            k.buffer(name, np.float32, size) for name in ("floats", "spread", "spare", "scaled")
        )

    def compute(self, turn: asc.Expr, tile: asc.Expr, rows: asc.Expr) -> None:
        dequantise = self._in_functions if self.k.chip.has_vector_registers else self._in_calls
        dequantise(self.given.slot(turn), self.tokens.slot(turn), self.columns.slot(tile), rows)
        asc.cast(self.result.slot(turn), self.floats, rows * BASE_N)

    def _in_calls(self, given: asc.Tensor, tokens: asc.Tensor, columns: asc.Tensor, rows: asc.Expr) -> None:
        floats, spare, scaled, count, pitch = self.floats, self.spare, self.scaled, rows * BASE_N, BASE_N // 8
        asc.brcb(spare, tokens, rows // 8)
        for lane in range(0, BASE_N, LANES):
            asc.muls(self.spread[lane], spare, 1.0, asc.Repeats(LANES, rows, (pitch, 1), (1, 0)))
        asc.adds(scaled, columns, 0.0, BASE_N)
        asc.cast(spare, given, count)
        for lane in range(0, BASE_N, LANES):
            asc.mul(
                spare[lane], spare[lane], scaled[lane], asc.Repeats(LANES, rows, (pitch, pitch, 0), (1, 1, 1))
            )
        asc.adds(floats, spare, 0.0, count)
        asc.mul(scaled, floats, self.spread, count)
        asc.muls(spare, scaled, -1.702, count)
        asc.exp(spare, spare, count)
        asc.adds(spare, spare, 1.0, count)
        asc.div(floats, scaled, spare, count)

    def _in_functions(
        self, given: asc.Tensor, tokens: asc.Tensor, columns: asc.Tensor, rows: asc.Expr
    ) -> None:
        with asc.vector_function("broadcast") as v, v.loop("row", rows) as row:
            value = v.load_broadcast(tokens[row])
            with v.loop("i", BASE_N // LANES) as i:
                v.store(self.spread[row * BASE_N + i * LANES], value)
        with (
            asc.vector_function("dequantise") as v,
            v.loop("row", rows) as row,
            v.loop("i", BASE_N // LANES) as i,
        ):
            sums = v.from_int32(v.load(given.view(np.float32)[row * BASE_N + i * LANES]))
            v.store(self.floats[row * BASE_N + i * LANES], v.mul(sums, v.load(columns[i * LANES])))
        asc.mul(self.scaled, self.floats, self.spread, rows * BASE_N)
        with asc.vector_function("gelu") as v, v.loop("i", rows * (BASE_N // LANES)) as i:
            x = v.load(self.scaled[i * LANES])
            v.store(self.floats[i * LANES], v.div(x, v.add(v.exp(v.mul(x, -1.702)), 1.0)))


def quantised(chip: asc.Chip, *, vector_cores: int = 2, slots: int = 1) -> asc.Launch:
    """8192 x 1024 by eight weights of 1024 x 8192. Tiles of sums pass through a ring of `slots` in GM."""
    rows, blocks, across = chip.l0c_bytes // 4 // BASE_N, chip.cube_cores, SIDE // ITEM_COLUMNS
    tiles, chunks = ITEM_COLUMNS // BASE_N, -(-rows // CHUNK_ROWS)
    with asc.Builder("quantised", chip, core="mixed") as k:
        cube, vector = _Cube(k, rows), _Vector(k)
        scales, tokens = (
            k.input("scales", np.float32, SIDE**2 // GROUP_ROWS),
            k.input("tokens_gm", np.float32, SIDE),
        )
        ring, y = (
            k.output("ring", np.int32, slots * blocks * rows * BASE_N),
            k.output("y", np.float16, SIDE**2),
        )
        with k.loop("item", k.block_index, SIDE // rows * across, blocks) as item:
            turn, top = k.let("turn", item // blocks), k.let("top", item // across * rows)
            with k.on("cube"):
                cube.load_rows(turn, top)
            with k.loop("tile", tiles) as tile:
                column, task = (
                    k.let("column", item % across * ITEM_COLUMNS + tile * BASE_N),
                    turn * tiles + tile,
                )
                sums = ring[k.let("place", (task % slots * blocks + k.block_index) * (rows * BASE_N))]
                with k.on("cube"):
                    cube.multiply(turn, top, column)
                    with k.when(task >= slots):
                        asc.cross_core_wait_flag(Pipe.S, TAKEN)
                    asc.fixpipe(
                        sums, cube.sums, rows, BASE_N, src_rows=rows, dst_row_pitch=BASE_N, unit_flag=3
                    )
                    asc.cross_core_set_flag(Pipe.FIX, SUMMED)
                with k.on("vector"):
                    asc.data_copy(
                        vector.columns.slot(tile), scales[top // GROUP_ROWS * SIDE + column], BASE_N
                    )
                    asc.cross_core_wait_flag(Pipe.S, SUMMED)
                    first = (tile * chunks + 1 + k.sub_block_index) % vector_cores
                    stop = chunks * (k.sub_block_index < vector_cores)
                    with k.loop("chunk", first, stop, vector_cores) as chunk:
                        start, slot = (
                            k.let("start", chunk * CHUNK_ROWS),
                            (tile * chunks + chunk) // vector_cores,
                        )
                        count = k.let("count", asc.minimum(CHUNK_ROWS, rows - start))
                        asc.data_copy_pad(
                            vector.given.slot(slot), sums[start * BASE_N], 4 * BASE_N, block_count=count
                        )
                        asc.data_copy_pad(vector.tokens.slot(slot), tokens[top + start], 4 * count)
                        vector.compute(slot, tile, count)
                        shape = {"block_count": count, "dst_stride": 2 * (SIDE - BASE_N)}
                        asc.data_copy_pad(
                            y[(top + start) * SIDE + column], vector.result.slot(slot), 2 * BASE_N, **shape
                        )
                    asc.cross_core_set_flag(Pipe.MTE2, TAKEN)
    return asc.Launch(k.build(), blocks)


def _run(name: str, time_us: float, **options: int) -> Run:
    description = describe("int8 product and GELU", options)
    return Run(f"quant-{name}", description, partial(quantised, **options), time_us)


RUNS = (
    _run("a2-s0", 583.512, vector_cores=1),
    _run("a2-s1", 353.887),
    _run("a2-s2", 299.286, slots=4),
    _run("950-s0", 282.717, vector_cores=1),
    _run("950-s1", 224.125),
    _run("950-s2", 204.129, slots=4),
)
