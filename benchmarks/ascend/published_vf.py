"""Published timings of vector code on the Ascend 950, each with its kernel rebuilt in the tile language.

The figures are single profiler readings from the READMEs of cannmirror/asc-devkit, under
examples/01_simd_cpp_api/05_best_practices/02_reg_compute. Names end in the README's number for the case.

    python -m benchmarks.ascend.published_vf    the error on each, as docs/ascend-fusion.md lists it
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import tilewright.ascend as asc
from tilewright.ascend import ASCEND950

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


def gelu_in_calls(y, x):
    asc.mul(y, x, x, TILE)
    asc.mul(y, y, x, TILE)
    asc.muls(y, y, CUBIC, TILE)
    asc.add(y, x, y, TILE)
    asc.muls(y, y, SCALE, TILE)
    asc.exp(y, y, TILE)
    asc.adds(y, y, 1.0, TILE)
    asc.div(y, x, y, TILE)


def in_vf(*loops: Sequence[Callable], lanes: int = LANES) -> Callable:
    """One VF with a loop for each list of formulas. The model does not know of unrolling."""

    def compute(y, x):
        with asc.vector_function("chain") as v:
            mask = v.mask(lanes)
            for number, formulas in enumerate(loops):
                if number:
                    v.barrier()
                with v.loop("i", TILE // lanes) as i:
                    value = v.load((y if number else x)[i * lanes])
                    for formula in formulas:
                        value = formula(v, value)
                    v.store(y[i * lanes], value, mask)

    return compute


def stream(compute: Callable, chip: asc.Chip) -> asc.Launch:
    """8192 x 8192 float32 in and out. Each core has 256 rows of 4096, and takes two at a time."""
    row_bytes, gap_bytes = 4 * BLOCK_COLUMNS, 4 * (SIDE - BLOCK_COLUMNS)
    with asc.Builder("stream", chip) as k:
        x, y = k.input("x", np.float32, SIDE * SIDE), k.output("y", np.float32, SIDE * SIDE)
        xs, ys = (k.buffer(name, np.float32, TILE + LANES, slots=2) for name in ("xs", "ys"))
        corner = k.let("corner", k.block_index % 32 * 256 * SIDE + k.block_index // 32 * BLOCK_COLUMNS)
        with k.loop("turn", 128) as turn:
            start = k.let("start", corner + turn * 2 * SIDE)
            asc.data_copy_pad(xs.slot(turn), x[start], row_bytes, block_count=2, src_stride=gap_bytes)
            compute(ys.slot(turn), xs.slot(turn))
            asc.data_copy_pad(y[start], ys.slot(turn), row_bytes, block_count=2, dst_stride=gap_bytes)
    return asc.Launch(k.build(), 64)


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


class Run(NamedTuple):
    name: str
    description: str
    launch: Callable[[asc.Chip], asc.Launch]
    published: dict[str, float]
    """By metric."""


def _stream(name, description, compute, time_us, vector_us) -> Run:
    published = {"duration, µs": time_us, "pipe V, µs": vector_us}
    return Run(name, description, partial(stream, compute), published)


def _softmax(case, description, compute, cycles) -> Run:
    published = {"pipe V, cycles": cycles}
    return Run(f"softmax-950-{case}", description, partial(softmax, compute), published)


RUNS = (
    _stream("gelu-950-c0", "8 plain calls", gelu_in_calls, 351.525, 147.895),
    _stream("gelu-950-c2", "one loop of 8", in_vf([gelu]), 344.436, 63.655),
    _stream(
        "gelu_eltwise-950-c0",
        "one loop of 13, half lanes",
        in_vf([gelu, after_gelu], lanes=32),
        334.437,
        244.299,
    ),
    _stream("gelu_eltwise-950-c1", "one loop of 13", in_vf([gelu, after_gelu]), 324.862, 125.203),
    _stream("gelu_eltwise-950-c3", "loops of 8 and 5", in_vf([gelu], [after_gelu]), 324.748, 94.339),
    _softmax("c0", "7 plain calls a row", softmax_in_calls, 44113),
    _softmax("c1", "7 steps a row, with barriers", softmax_in_steps, 31894),
    _softmax("c2", "two passes", partial(softmax_in_passes, together=1), 3413),
    _softmax("c5", "two passes, two rows at once", partial(softmax_in_passes, together=2), 1785),
)


def compare() -> list[tuple[Run, str, float]]:
    """Each run and metric, with the modelled figure."""
    rows = []
    for run in RUNS:
        profile = run.launch(ASCEND950).profile()
        modelled = {
            "duration, µs": profile.time_us,
            "pipe V, µs": profile.pipes["V"],
            "pipe V, cycles": profile.pipes["V"] * ASCEND950.clock_ghz * 1e3,
        }
        rows += [(run, metric, modelled[metric]) for metric in run.published]
    return rows


def main() -> None:
    print("| Run | Kernel | Metric | Published | Modelled | Error |\n|---|---|---|---:|---:|---:|")
    errors = []
    for run, metric, modelled in compare():
        published = run.published[metric]
        errors.append(modelled / published - 1)
        figures = f"{published:.1f} | {modelled:.1f} | {errors[-1]:+.1%}"
        print(f"| `{run.name}` | {run.description} | {metric} | {figures} |")
    sizes = list(map(abs, errors))
    print(f"\nMedian error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}.")


if __name__ == "__main__":
    main()
