"""Flash attention by hand, for the 950: the cube core and the vector cores of a block in one kernel.

A block takes 128 queries at a time past the keys, 64 keys a step, and no score ever reaches GM:

    cube: scores  ->  vector: weights  ->  cube: weights @ values  ->  vector: sums

The last two stages run a step behind the first two, so both kinds of core have work. With two slots for
each hand-over, three flags are enough: what comes back proves that the slot before it has been read.
`tw.attention` plans the same scheme for any shape, mask and chip.
"""

import numpy as np

from tilewright import ascend as asc
from tilewright.ascend import Pipe

ROWS, KEYS, DEPTH = 128, 64, 64
HALF = ROWS // 2  # each vector core's rows
SIDE = 16  # of a fractal
SCORES, WEIGHTS, PRODUCTS = range(3)  # the flags
# A row of 64 floats is one repeat. The last operand gives each row one block, which `brcb` has filled.
BY_ROW = asc.Repeats(64, HALF, repeat_strides=(8, 8, 1), block_strides=(1, 1, 0))


class Cube:
    def __init__(self, k: asc.Builder) -> None:
        self.queries = k.buffer("queries", np.float16, ROWS * DEPTH, memory="L1")
        self.stream = k.buffer("stream", np.float16, KEYS * DEPTH, memory="L1", slots=2)
        self.a = k.buffer("a", np.float16, ROWS * DEPTH, memory="L0A", slots=2)
        self.b = k.buffer("b", np.float16, KEYS * DEPTH, memory="L0B", slots=2)
        self.c = k.buffer("c", np.float32, ROWS * KEYS, memory="L0C", slots=2)

    def multiply(self, result: asc.Tensor, left: asc.Tensor, right: asc.Tensor, *, is_values: bool) -> None:
        """`left` is in L1 and `right` in GM. The two products of a step have a slot each."""
        stream, a, b, c = (x.slot(int(is_values)) for x in (self.stream, self.a, self.b, self.c))
        down, across = ROWS // SIDE, KEYS // SIDE
        asc.nd2nz(stream, right, KEYS, DEPTH, src_row_pitch=DEPTH, dst_rows=KEYS)
        asc.load_data_2d_v2(a, left, down, across, src_pitch=down, dst_pitch=down)
        asc.load_data_2d_v2(
            b, stream, across, across, src_pitch=across, dst_pitch=across, transpose=is_values
        )
        asc.mmad(c, a, b, ROWS, KEYS, DEPTH)
        asc.fixpipe(result, c, ROWS, KEYS, src_rows=ROWS, dst_row_pitch=KEYS)  # half to each vector core


class Softmax:
    """A row keeps the `peak` of its scores so far, the `total` of exp(score - peak), and its `sums`."""

    def __init__(self, k: asc.Builder) -> None:
        self.peak, self.total, self.latest = (k.buffer(x, np.float32, HALF) for x in ("peak", "total", "new"))
        self.fade = k.buffer("fade", np.float32, HALF, slots=2)
        self.spread = k.buffer("spread", np.float32, HALF * 8)
        self.sums = k.buffer("sums", np.float32, HALF * DEPTH)
        self.narrow = k.buffer("narrow", np.float16, HALF * KEYS)

    def start(self) -> None:
        asc.duplicate(self.peak, float(np.finfo(np.float32).min), HALF)
        asc.duplicate(self.total, 0.0, HALF)
        asc.duplicate(self.sums, 0.0, HALF * DEPTH)

    def weigh(self, scores: asc.Tensor, step: asc.Expr) -> asc.Tensor:
        fade = self.fade.slot(step)
        asc.muls(scores, scores, DEPTH**-0.5, HALF * KEYS)
        asc.reduce_repeat(self.latest, scores, "max", KEYS, HALF)
        asc.max_(self.latest, self.latest, self.peak, HALF)
        asc.sub(fade, self.peak, self.latest, HALF)
        asc.exp(fade, fade, HALF)
        asc.max_(self.peak, self.peak, self.latest, HALF)
        asc.sub(scores, scores, self._spread(self.peak), BY_ROW)
        asc.exp(scores, scores, HALF * KEYS)
        asc.reduce_repeat(self.latest, scores, "sum", KEYS, HALF)
        asc.mul(self.total, self.total, fade, HALF)
        asc.add(self.total, self.total, self.latest, HALF)
        asc.cast(self.narrow, scores, HALF * KEYS)
        return self.narrow

    def accumulate(self, products: asc.Tensor, step: asc.Expr) -> None:
        asc.mul(self.sums, self.sums, self._spread(self.fade.slot(step)), BY_ROW)
        asc.add(self.sums, self.sums, products, HALF * DEPTH)

    def finish(self) -> asc.Tensor:
        asc.div(self.sums, self.sums, self._spread(self.total), BY_ROW)
        asc.cast(self.narrow, self.sums, HALF * DEPTH)
        return self.narrow

    def _spread(self, of_rows: asc.Tensor) -> asc.Tensor:
        asc.brcb(self.spread, of_rows, HALF // 8)
        return self.spread


def build_attention() -> asc.Program:
    """For float16 arrays of [heads, tokens, 64], with a multiple of 128 tokens."""
    with asc.Builder("flash_attention", "ascend950", core="mixed") as k:
        heads, tokens = k.param("heads"), k.param("tokens")
        queries, keys, values = (
            k.input(name, np.float16, heads * tokens * DEPTH) for name in ("q", "k", "v")
        )
        out = k.output("out", np.float16, heads * tokens * DEPTH)
        scores, products = (k.buffer(x, np.float32, HALF * KEYS, slots=2) for x in ("scores", "products"))
        weights = k.buffer("weights", np.float16, ROWS * KEYS, memory="L1", slots=2)
        cube, softmax, steps = Cube(k), Softmax(k), k.let("steps", tokens // KEYS)

        with k.loop("row", k.block_index * ROWS, heads * tokens, k.block_count * ROWS) as row:
            head = k.let("head", row // tokens * tokens * DEPTH)
            with k.on("cube"):
                asc.nd2nz(cube.queries, queries[row * DEPTH], ROWS, DEPTH, src_row_pitch=DEPTH, dst_rows=ROWS)
                with k.loop("step", steps + 1) as step:
                    with k.when(step < steps):
                        tile = keys[head + step * KEYS * DEPTH]
                        cube.multiply(scores.slot(step), cube.queries, tile, is_values=False)
                        asc.cross_core_set_flag(Pipe.FIX, SCORES)
                    with k.when(step > 0):
                        asc.cross_core_wait_flag(Pipe.MTE1, WEIGHTS)
                        tile = values[head + (step - 1) * KEYS * DEPTH]
                        cube.multiply(products.slot(step - 1), weights.slot(step - 1), tile, is_values=True)
                        asc.cross_core_set_flag(Pipe.FIX, PRODUCTS)
            with k.on("vector"):
                first = k.let("first", k.sub_block_index * HALF)
                softmax.start()
                with k.loop("step", steps + 1) as step:
                    with k.when(step < steps):
                        asc.cross_core_wait_flag(Pipe.V, SCORES)
                        tile = softmax.weigh(scores.slot(step), step)
                        with k.loop("column", 0, KEYS, SIDE) as column:  # from rows to fractals
                            place = weights.slot(step)[column * ROWS + first * SIDE]
                            asc.copy_to_l1(place, tile[column], 1, block_count=HALF, src_gap=KEYS // SIDE - 1)
                        asc.cross_core_set_flag(Pipe.MTE3, WEIGHTS)
                    with k.when(step > 0):
                        asc.cross_core_wait_flag(Pipe.V, PRODUCTS)
                        softmax.accumulate(products.slot(step - 1), step - 1)
                asc.data_copy(out[(row + first) * DEPTH], softmax.finish(), HALF * DEPTH)
    return k.build()


def main() -> None:
    program = build_attention()
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 256, DEPTH)).astype(np.float16)
    out = np.empty_like(q)
    asc.Launch(program, 2, heads=2, tokens=256).run(q, k, v, out)  # raises on a race between any two cores
    weights = np.exp(q.astype(np.float64) @ k.mT * DEPTH**-0.5)
    np.testing.assert_allclose(out, weights / weights.sum(-1, keepdims=True) @ v, atol=1e-3)
    print("The simulator agrees with NumPy.")
    print(asc.Launch(program, program.chip.cube_cores, heads=32, tokens=1024).profile())


if __name__ == "__main__":
    main()
