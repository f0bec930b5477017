"""Whole operators on rows, each in several versions, on the 950.

From hicann/cann-samples, Samples/2_Performance: rms_norm_quant_story and softmax_regbase_story. The vendor's
ReduceSum and ReduceMax are VFs inside, and are written out as such.

The softmax times are of a process's only launch, where the other samples are profiled by msopprof. And the
compiler is left free to fuse RMSNorm's plain calls into VFs, which the model does not know of.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run, describe
from tilewright.ir.integers import ceil_div, round_up

LANES = 64
NORM_ROWS, NORM_COLUMNS = 4096, 8192
SOFTMAX_CORES, SOFTMAX_ROWS, SOFTMAX_COLUMNS = 32, 8, 2048


def _reduce_sum(dst: asc.Tensor, row: asc.Tensor, columns: int) -> None:
    """Each register to one number, then those numbers likewise. `dst` is the workspace too."""
    with asc.vector_function("reduce_sum") as v:
        while columns > 1:
            mask, columns = v.mask(columns), ceil_div(columns, LANES)
            sums = dst[round_up(columns, LANES) if columns > 1 else 0]
            with v.loop("i", columns) as i:
                v.store_first(sums[i], v.reduce("sum", v.load(row[i * LANES]), mask))
            v.barrier()
            row = sums


def _norm_in_calls(k: asc.Builder, y: asc.Tensor, x: asc.Tensor, gamma: asc.Tensor, rows: asc.Expr) -> None:
    count = NORM_COLUMNS
    wide, work, total = (k.buffer(name, np.float32, count) for name in ("wide", "work", "total"))
    narrow = k.buffer("narrow", np.float16, count)
    asc.cast(wide, x, count)
    asc.mul(work, wide, wide, count)
    _reduce_sum(total, work, count)
    asc.duplicate(work, total, count)
    asc.muls(work, work, 1 / count, count)
    asc.adds(work, work, 1e-6, count)
    asc.sqrt(work, work, count)
    asc.div(wide, wide, work, count)
    asc.mul(work, wide, gamma, count)
    asc.muls(work, work, 2.0, count)
    asc.adds(work, work, 1.0, count)
    asc.cast(narrow, work, count)
    asc.cast(y, narrow, count)


def _norm_in_functions(
    k: asc.Builder, y: asc.Tensor, x: asc.Tensor, gamma: asc.Tensor, rows: asc.Expr
) -> None:
    """A VF here cannot round to int8. Abs stands for that cast, and half as many float16 are stored."""
    roots, narrow = k.buffer("roots", np.float32, LANES), y.view(np.float16)
    with asc.vector_function("root") as v, v.loop("row", rows) as row:
        total = v.accumulator("sum")
        with v.loop("i", NORM_COLUMNS // LANES) as i:
            value = v.load(x[row * NORM_COLUMNS + i * LANES])
            v.accumulate(total, v.mul(value, value))
        v.store_first(roots[row], v.sqrt(v.add(v.mul(v.reduce("sum", total), 1 / NORM_COLUMNS), 1e-6)))
    with asc.vector_function("scale") as v, v.loop("row", rows) as row:
        root, half = v.load_broadcast(roots[row]), v.mask(LANES // 2)
        with v.loop("i", NORM_COLUMNS // LANES) as i:
            value = v.mul(v.div(v.load(x[row * NORM_COLUMNS + i * LANES]), root), v.load(gamma[i * LANES]))
            v.store(
                narrow[row * (NORM_COLUMNS // 2) + i * (LANES // 2)],
                v.abs(v.add(v.mul(value, 2.0), 1.0)),
                half,
            )


def norm(
    chip: asc.Chip,
    *,
    cores: int = 64,
    reloads: bool = False,
    calls: bool = False,
    slots: int = 1,
    rows: int = 1,
) -> asc.Launch:
    """RMSNorm of float16, quantised to int8, `rows` at a time. It `reloads` the weights, or keeps them.

    As in the sample, a row's buffers are held over all of its arithmetic, which has no barriers.
    """
    compute = _norm_in_calls if calls else _norm_in_functions
    share, size = NORM_ROWS // cores, NORM_ROWS * NORM_COLUMNS
    with asc.Builder("norm", chip) as k:
        x, weights = k.input("x", np.float16, size), k.input("weights", np.float16, NORM_COLUMNS)
        y = k.output("y", np.int8, size)
        xs = k.buffer("xs", np.float16, rows * NORM_COLUMNS, slots=slots)
        ys = k.buffer("ys", np.int8, rows * NORM_COLUMNS + 2 * LANES, slots=slots)
        loaded, gamma = (
            k.buffer("loaded", np.float16, NORM_COLUMNS),
            k.buffer("gamma", np.float32, NORM_COLUMNS),
        )

        @contextlib.contextmanager
        def holding(pipe: asc.Pipe, *mutexes: asc.Expr | int) -> Iterator[None]:
            for mutex in mutexes:
                asc.lock(pipe, mutex)
            yield
            for mutex in mutexes:
                asc.unlock(pipe, mutex)

        def load_weights() -> None:
            with holding(asc.Pipe.MTE2, 4):
                asc.data_copy(loaded, weights, NORM_COLUMNS)
            with holding(asc.Pipe.V, 4):
                asc.cast(gamma, loaded, NORM_COLUMNS)

        if not reloads:
            load_weights()
        with k.loop("turn", asc.ceil_div(share, rows)) as turn:
            start = k.let("start", (k.block_index * share + turn * rows) * NORM_COLUMNS)
            count, slot = k.let("count", asc.minimum(rows, share - turn * rows)), turn % slots
            with holding(asc.Pipe.MTE2, slot):
                asc.data_copy(xs.slot(turn), x[start], count * NORM_COLUMNS)
            if reloads:
                load_weights()
            with holding(asc.Pipe.V, slot, 2 + slot):
                compute(k, ys.slot(turn), xs.slot(turn), gamma, count)
            with holding(asc.Pipe.MTE3, 2 + slot):
                asc.data_copy(y[start], ys.slot(turn), count * NORM_COLUMNS)
    return asc.Launch(k.build(sync=False), cores)


def _softmax_in_calls(ys: list[asc.Tensor], xs: list[asc.Tensor], totals: asc.Tensor) -> None:
    (y,), (x,) = ys, xs
    with asc.vector_function("reduce_max") as v:
        greatest = v.accumulator("max")
        with v.loop("i", SOFTMAX_COLUMNS // LANES) as i:
            v.accumulate(greatest, v.load(x[i * LANES]))
        v.store_first(totals, v.reduce("max", greatest))
    asc.adds(x, x, -asc.get_value(totals), SOFTMAX_COLUMNS)
    asc.exp(y, x, SOFTMAX_COLUMNS)
    _reduce_sum(totals, y, SOFTMAX_COLUMNS)
    asc.muls(y, y, 1.0 / asc.get_value(totals), SOFTMAX_COLUMNS)


def _softmax_in_functions(
    ys: list[asc.Tensor], xs: list[asc.Tensor], totals: asc.Tensor, *, merged: bool, chains: int
) -> None:
    """Three sweeps over some rows at once, in a VF each or `merged`. A total has `chains` parts."""

    def sweep(v: asc.VectorFunction, kind: str | None, step: Callable) -> list:
        parts = [[v.accumulator(kind) for _ in range(chains)] if kind else [None] for _ in xs]
        with v.loop("i", SOFTMAX_COLUMNS // LANES // len(parts[0])) as i:
            for row, chain in enumerate(parts):
                for part, total in enumerate(chain):
                    value = step(row, (i * len(chain) + part) * LANES)
                    if kind:
                        v.accumulate(total, value)
        join = v.add if kind == "sum" else v.max
        return [v.reduce(kind, join(*chain) if chains > 1 else chain[0]) for chain in parts] if kind else []

    def greatest(row: int, at: asc.Expr) -> object:
        return v.load(xs[row][at])

    def exponential(row: int, at: asc.Expr) -> object:
        v.store(ys[row][at], value := v.exp(v.sub(v.load(xs[row][at]), spread[row])))
        return value

    def divide(row: int, at: asc.Expr) -> None:
        v.store(ys[row][at], v.div(v.load(ys[row][at]), spread[row]))

    results: list = []
    with asc.vector_function("softmax") if merged else contextlib.nullcontext() as whole:
        for kind, step in (("max", greatest), ("sum", exponential), (None, divide)):
            with contextlib.nullcontext(whole) if merged else asc.vector_function(step.__name__) as v:
                spread = [
                    v.duplicate(x) if merged else v.load_broadcast(totals[n]) for n, x in enumerate(results)
                ]
                if merged and step is divide:
                    v.barrier()
                results = sweep(v, kind, step)
                for row, result in enumerate([] if merged else results):
                    v.store_first(totals[row], result)


def softmax(
    chip: asc.Chip,
    *,
    tile: int = 2,
    calls: bool = False,
    together: int = 1,
    merged: bool = False,
    chains: int = 1,
) -> asc.Launch:
    """Over the rows of 256 x 2048 float32, in tiles of `tile` rows, of which a VF takes some `together`."""
    size, count = SOFTMAX_CORES * SOFTMAX_ROWS * SOFTMAX_COLUMNS, tile * SOFTMAX_COLUMNS
    compute = _softmax_in_calls if calls else partial(_softmax_in_functions, merged=merged, chains=chains)
    with asc.Builder("softmax", chip) as k:
        x, y = k.input("x", np.float32, size), k.output("y", np.float32, size)
        xs, ys = (k.buffer(name, np.float32, count, slots=2) for name in ("xs", "ys"))
        totals = k.buffer("totals", np.float32, SOFTMAX_COLUMNS)
        with k.loop("turn", SOFTMAX_ROWS // tile) as turn:
            start = k.let("start", k.block_index * SOFTMAX_ROWS * SOFTMAX_COLUMNS + turn * count)
            asc.data_copy(xs.slot(turn), x[start], count)
            with k.loop("row", 0, tile, together) as row:
                starts = [(row + n) * SOFTMAX_COLUMNS for n in range(together)]
                compute(*([buffer.slot(turn)[at] for at in starts] for buffer in (ys, xs)), totals)
            asc.data_copy(y[start], ys.slot(turn), count)
    return asc.Launch(k.build(), SOFTMAX_CORES)


def _norm(case: int, time_us: float, vector: float, loads: float, **options: int) -> Run:
    """`vector` and `loads` are the shares of the time for which V and MTE2 are busy."""
    is_fused = "calls" in options
    pipes_us = {"MTE2": loads * time_us} | ({} if is_fused else {"V": vector * time_us})
    return Run(
        f"norm-950-v{case}",
        describe("RMSNorm", options),
        partial(norm, **options),
        time_us,
        pipes_us,
        not is_fused,
    )


def _softmax(case: int, time_us: float, vector_us: float, **options: int) -> Run:
    launch = partial(softmax, **options)
    return Run(
        f"rows-950-v{case}",
        describe("softmax", options),
        launch,
        time_us,
        {"V": vector_us},
        is_like_ours=False,
    )


RUNS = (
    _norm(0, 7693, 0.672, 0.299, cores=1, calls=True, reloads=True),
    _norm(1, 6790, 0.690, 0.278, cores=1, calls=True),
    _norm(2, 113.6, 0.658, 0.290, calls=True),
    _norm(3, 84.1, 0.545, 0.415),
    _norm(4, 54.3, 0.869, 0.792, slots=2),
    _norm(5, 49.0, 0.829, 0.738, slots=2, rows=4),
    _softmax(0, 10.637, 3.286, calls=True),
    _softmax(1, 8.584, 2.823),
    _softmax(2, 8.266, 2.338, chains=2),
    _softmax(3, 7.747, 1.673, together=2),
    _softmax(4, 7.689, 1.672, together=2),
    _softmax(5, 7.476, 1.635, together=2, tile=4),
    _softmax(6, 7.492, 1.717, together=2, tile=4, merged=True),
    _softmax(7, 7.284, 1.483, together=2, tile=4, merged=True),
)
