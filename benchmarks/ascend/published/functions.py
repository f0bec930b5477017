"""Vector arithmetic, in plain calls and in VFs.

From cannmirror/asc-devkit: gelu_high_performance, gelu_eltwise_high_performance, softmax_high_performance,
and the GELU that matmul_gelu_high_performance runs apart.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run

LANES = 64
SIDE, BLOCK_COLUMNS, TILE = 8192, 4096, 8192
ROWS = COLUMNS = 128
CUBIC, SCALE = 0.044715, -1.595769


def gelu(v, x):
    inner = v.mul(v.add(x, v.mul(v.mul(v.mul(x, x), x), CUBIC)), SCALE)
    return v.div(x, v.add(v.exp(inner), 1.0))


def after_gelu(v, y):
    y = v.add(y, 1.0)
    return v.exp(v.add(v.mul(v.mul(y, y), -0.5), 2.0))


def gelu_in_calls(y, x, count=TILE):
    asc.mul(y, x, x, count)
    asc.mul(y, y, x, count)
    asc.muls(y, y, CUBIC, count)
    asc.add(y, x, y, count)
    asc.muls(y, y, SCALE, count)
    asc.exp(y, y, count)
    asc.adds(y, y, 1.0, count)
    asc.div(y, x, y, count)


def in_vf(*loops: Sequence[Callable], lanes: int = LANES) -> Callable:
    """One VF with a loop for each list of formulas. The model does not know of unrolling."""

    def compute(y, x, count=TILE):
        with asc.vector_function("chain") as v:
            mask = v.mask(lanes)
            for number, formulas in enumerate(loops):
                if number:
                    v.barrier()
                with v.loop("i", count // lanes) as i:
                    value = v.load((y if number else x)[i * lanes])
                    for formula in formulas:
                        value = formula(v, value)
                    v.store(y[i * lanes], value, mask)

    return compute


def stream(compute: Callable, chip: asc.Chip) -> asc.Launch:
    """8192 x 8192 float32 in and out. Each core has a band of rows of 4096, and takes two at a time."""
    row_bytes, gap_bytes = 4 * BLOCK_COLUMNS, 4 * (SIDE - BLOCK_COLUMNS)
    bands = chip.vector_cores // 2
    pairs = asc.ceil_div(SIDE // 2, bands)
    with asc.Builder("stream", chip) as k:
        x, y = k.input("x", np.float32, SIDE * SIDE), k.output("y", np.float32, SIDE * SIDE)
        spare = LANES * chip.has_vector_registers  # a VF that uses half of its lanes still loads them all
        xs, ys = (k.buffer(name, np.float32, TILE + spare, slots=2) for name in ("xs", "ys"))
        first = k.let("first", k.block_index % bands * pairs)
        with k.loop("pair", first, asc.minimum(first + pairs, SIDE // 2)) as pair:
            start = k.let("start", pair * 2 * SIDE + k.block_index // bands * BLOCK_COLUMNS)
            asc.data_copy_pad(xs.slot(pair), x[start], row_bytes, block_count=2, src_stride=gap_bytes)
            compute(ys.slot(pair), xs.slot(pair))
            asc.data_copy_pad(y[start], ys.slot(pair), row_bytes, block_count=2, dst_stride=gap_bytes)
    return asc.Launch(k.build(), chip.vector_cores)


def _reduce_row(v, kind, row):
    total = v.accumulator(kind)
    with v.loop("j", COLUMNS // LANES) as j:
        v.accumulate(total, v.load(row[j * LANES]))
    return v.reduce(kind, total)


def _map_row(v, formula, dst, *sources):
    with v.loop("j", COLUMNS // LANES) as j:
        v.store(dst[j * LANES], formula(*(v.load(source[j * LANES]) for source in sources)))


def softmax_in_calls(k, y, x, exps, sums):
    """The vendor's ReduceMax and ReduceSum are VFs inside, and are written out as such."""
    with k.loop("row", ROWS) as row:
        dst, src, e, s = (tensor[row * COLUMNS] for tensor in (y, x, exps, sums))
        with asc.vector_function("reduce_max") as v:
            v.store_first(e, _reduce_row(v, "max", src))
        asc.duplicate(e, e, COLUMNS)
        asc.sub(e, src, e, COLUMNS)
        asc.exp(e, e, COLUMNS)
        with asc.vector_function("reduce_sum") as v:
            v.store_first(s, _reduce_row(v, "sum", e))
        asc.duplicate(s, s, COLUMNS)
        asc.div(dst, e, s, COLUMNS)


def softmax_in_steps(k, y, x, exps, sums):
    def spread(row):
        first = v.duplicate(v.load(row))
        v.barrier()
        _map_row(v, lambda: first, row)

    with asc.vector_function("softmax") as v, v.loop("row", ROWS) as row:
        dst, src, e, s = (tensor[row * COLUMNS] for tensor in (y, x, exps, sums))
        for step in (
            lambda: v.store_first(e, _reduce_row(v, "max", src)),
            lambda: spread(e),
            lambda: _map_row(v, v.sub, e, src, e),
            lambda: _map_row(v, v.exp, e, e),
            lambda: v.store_first(s, _reduce_row(v, "sum", e)),
            lambda: spread(s),
            lambda: _map_row(v, v.div, dst, e, s),
        ):
            step()
            v.barrier()


def softmax_in_passes(k, y, x, exps, sums, *, together: int):
    with asc.vector_function("softmax") as v:
        for kind, formula, dst, src in (("max", v.exp_sub, exps, x), ("sum", v.div, y, exps)):
            with v.loop("row", ROWS // together) as row:
                starts = [row * COLUMNS + part * (ROWS // together * COLUMNS) for part in range(together)]
                totals = [v.accumulator(kind) for _ in starts]
                with v.loop("j", COLUMNS // LANES) as j:
                    for start, total in zip(starts, totals, strict=True):
                        v.accumulate(total, v.load(src[start + j * LANES]))
                spread = [v.duplicate(v.reduce(kind, total)) for total in totals]
                with v.loop("j", COLUMNS // LANES) as j:
                    for start, total in zip(starts, spread, strict=True):
                        v.store(dst[start + j * LANES], formula(v.load(src[start + j * LANES]), total))
            v.barrier()


def softmax(compute: Callable, chip: asc.Chip) -> asc.Launch:
    """Over the rows of 128 x 128 float32, on one core. The sample takes all 256 KiB of UB."""
    size = ROWS * COLUMNS
    with asc.Builder("softmax", chip.derive(ub_bytes=256 * 1024)) as k:
        x, y = k.input("x", np.float32, size), k.output("y", np.float32, size)
        ys, xs, exps, sums = (k.buffer(name, np.float32, size) for name in ("ys", "xs", "exps", "sums"))
        asc.data_copy(xs, x, size)
        compute(k, ys, xs, exps, sums)
        asc.data_copy(y, ys, size)
    return asc.Launch(k.build(), 1)


def _stream(name: str, description: str, compute: Callable, time_us: float, vector_us: float) -> Run:
    return Run(name, description, partial(stream, compute), time_us, {"V": vector_us})


def _softmax(case: str, description: str, compute: Callable, cycles: int) -> Run:
    pipes_us = {"V": cycles / asc.ASCEND950.clock_ghz / 1e3}
    return Run(f"softmax-950-{case}", description, partial(softmax, compute), None, pipes_us)


_LONG_CHAIN = [gelu, after_gelu]

RUNS = (
    _stream("gelu-a2-apart", "8 plain calls", gelu_in_calls, 369.827, 236.506),
    _stream("gelu-950-apart", "one loop of 8", in_vf([gelu]), 348.868, 66.277),
    _stream("gelu-950-c0", "8 plain calls", gelu_in_calls, 351.525, 147.895),
    _stream("gelu-950-c2", "one loop of 8", in_vf([gelu]), 344.436, 63.655),
    _stream(
        "gelu-950-eltwise0", "one loop of 13, half lanes", in_vf(_LONG_CHAIN, lanes=32), 334.437, 244.299
    ),
    _stream("gelu-950-eltwise1", "one loop of 13", in_vf(_LONG_CHAIN), 324.862, 125.203),
    _stream("gelu-950-eltwise3", "loops of 8 and 5", in_vf([gelu], [after_gelu]), 324.748, 94.339),
    _softmax("c0", "7 plain calls a row", softmax_in_calls, 44113),
    _softmax("c1", "7 steps a row, with barriers", softmax_in_steps, 31894),
    _softmax("c2", "two passes", partial(softmax_in_passes, together=1), 3413),
    _softmax("c5", "two passes, two rows at once", partial(softmax_in_passes, together=2), 1785),
)
