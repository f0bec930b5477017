"""VFs, strided vector calls and ReduceRepeat: their values, their rules and their timing."""

import statistics

import numpy as np
import pytest
from support import BFLOAT16, random_floats

from benchmarks.ascend.published import functions
from tilewright import ascend as asc

X = random_floats(512, np.float32)


def run(compute, count=64, *, x=X, target="ascend950", dtype=np.float32):
    """Load x into UB, let `compute(ys, xs)` work, and return the first `count` elements of ys."""
    with asc.Builder("kernel", target) as k:
        source, result = k.input("x", x.dtype, x.size), k.output("y", dtype, count)
        xs, ys = k.buffer("xs", x.dtype, 512), k.buffer("ys", dtype, 512)
        asc.data_copy_pad(xs, source, x.nbytes)
        compute(ys, xs)
        asc.data_copy_pad(result, ys, count * np.dtype(dtype).itemsize)
    y = np.empty(count, dtype)
    asc.Launch(k.build(), 1).run(x, y)
    return y


def in_vf(body):
    def compute(ys, xs):
        with asc.vector_function("function") as v:
            body(v, ys, xs)

    return compute


@pytest.mark.parametrize("published", functions.RUNS[-4:], ids=lambda run: run.name)
def test_the_published_softmax_kernels_compute_softmax(published):
    x = random_floats((128, 128), np.float32)
    y = np.empty_like(x)
    published.launch(asc.ASCEND950).run(x, y)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


def test_the_model_is_near_the_published_times_of_pipe_v():
    runs = [run for run in functions.RUNS if run.chip is asc.ASCEND950]
    errors = [abs(run.launch(run.chip).profile().pipes["V"] / run.pipes_us["V"] - 1) for run in runs]
    assert statistics.median(errors) < 0.07 and max(errors) < 0.15


def test_a_masked_tail_keeps_the_accumulator_and_ignores_what_lies_beyond():
    def body(v, ys, xs):
        total = v.accumulator("sum")
        with v.loop("i", 2) as i:
            value = v.load(xs[i * 64])
            v.accumulate_product(total, value, value)
        v.accumulate(total, v.load(xs[128]), v.mask(3))
        v.store_first(ys, v.reduce("sum", total))

    np.testing.assert_allclose(
        run(in_vf(body), 1, x=X[:131]), (X[:128] ** 2).sum() + X[128:131].sum(), rtol=1e-6
    )


def test_loads_widen_and_stores_round():
    x = X.astype(np.float16)
    result = run(in_vf(lambda v, ys, xs: v.store(ys, v.mul(v.load(xs), 3.0))), x=x, dtype=BFLOAT16)
    np.testing.assert_array_equal(result, (x[:64].astype(np.float32) * 3).astype(BFLOAT16))


def read_back(v, ys, xs, barrier=False):
    v.store(ys[64], v.load(xs))
    if barrier:
        v.barrier()
    v.store(ys, v.load(ys[64]))


def test_a_barrier_orders_a_store_before_a_load():
    np.testing.assert_array_equal(run(in_vf(lambda *a: read_back(*a, barrier=True))), X[:64])


def carry_through_memory(v, ys, xs):
    with v.loop("i", 3) as i:
        v.store(xs[i * 64 + 64], v.load(xs[i * 64]))
        v.barrier()


def overlap_stores(v, ys, xs):
    with v.loop("i", 2) as i:
        v.store(ys[i * 8], v.load(xs))


def hold_registers(v, ys, xs, count=33):
    values = [v.load(xs) for _ in range(count)]
    for value in values[1:]:
        values[0] = v.add(values[0], value)
    v.store(ys, values[0])


def leak_a_register(v, ys, xs):
    with v.loop("i", 2):
        value = v.load(xs)
    v.store(ys, value)


def watch_an_accumulator(v, ys, xs):
    total = v.accumulator("sum")
    with v.loop("i", 2):
        v.accumulate(total, v.add(total, 1.0))


def square_an_index(v, ys, xs):
    with v.loop("i", 2) as i:
        v.load(xs[i * i])


def loop_too_long(v, ys, xs):
    with v.loop("i", 65536):
        v.load(xs)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (read_back, asc.RaceError, "within a VF"),
        (carry_through_memory, asc.RaceError, "within a VF"),
        (overlap_stores, asc.RaceError, "within a VF"),
        (hold_registers, asc.ParameterError, "33 registers"),
        (leak_a_register, asc.ParameterError, "outside the loop"),
        (watch_an_accumulator, asc.ParameterError, "accumulator"),
        (square_an_index, asc.ParameterError, "sum of multiples"),
        (loop_too_long, asc.ParameterError, "65535"),
        (lambda v, ys, xs: v.load(xs[4]), asc.AlignmentError, "multiples of 32"),
        (lambda v, ys, xs: v.load(xs[456]), asc.BufferOverflowError, "xs"),
        (lambda v, ys, xs: v.store(ys, v.exp(v.load(ys[64]))), asc.UninitializedError, "ys"),
        (lambda v, ys, xs: v.store(ys, v.reduce("max", v.load(xs))), asc.UninitializedError, "ys"),
        (
            lambda v, ys, xs: v.store(ys, v.load(xs), v.mask(63)),
            asc.UninitializedError,
            "nothing has written",
        ),
        (lambda v, ys, xs: v.sub(v.load(xs), 1.0), asc.ParameterError, "duplicate"),
        (lambda v, ys, xs: asc.exp(ys, xs, 64), asc.ParameterError, "only its own statements"),
    ],
)
def test_a_faulty_vf_is_reported_with_its_line(body, error, message):
    with pytest.raises(error, match=message) as caught:
        run(in_vf(body))
    assert caught.value.source.file == __file__


def test_all_32_registers_can_be_used():
    np.testing.assert_allclose(run(in_vf(lambda *a: hold_registers(*a, count=32))), 32 * X[:64], rtol=1e-5)


@pytest.mark.parametrize("compute", [in_vf(lambda *_: None), lambda ys, xs: asc.precise_div(ys, xs, xs, 8)])
def test_a2_has_neither_vfs_nor_precise_division(compute):
    with pytest.raises(asc.UnsupportedInstructionError, match="ascend910b has no"):
        run(compute, target="ascend910b")


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
def test_strided_calls_broadcast_accumulate_and_reduce(target):
    def compute(ys, xs):
        asc.brcb(ys[64], xs, 1)
        asc.sub(ys[128], xs, ys[64], asc.Repeats(20, 5, (3, 8, 1), (1, 1, 0)))
        asc.duplicate(ys[256], 0, 24)
        asc.add(ys[256], ys[128], ys[256], asc.Repeats(20, 5, (0, 3, 0)))
        asc.reduce_repeat(ys, ys[128], "max", 20, 5, 3)
        asc.reduce_repeat(ys[5], ys[256], "sum", 20, 1)

    rows = X.reshape(8, 64)[:5, :20] - X[:5, None]
    np.testing.assert_allclose(run(compute, 6, target=target), [*rows.max(1), rows.sum()], rtol=1e-5)


@pytest.mark.parametrize(
    ("extent", "message"),
    [
        (asc.Repeats(65, 1, (8, 8, 8)), "mask"),
        (asc.Repeats(8, 256, (1, 1, 1)), "times"),
        (asc.Repeats(8, 1, (1, 256, 1)), "repeat stride"),
        (asc.Repeats(64, 2, (4, 8, 8)), "overlap"),
        (asc.Repeats(64, 1, (8, 8)), "3 strides"),
        (asc.Repeats(64, 1, (8, 8, 8), (0, 1, 1)), "block stride"),
    ],
)
def test_repeats_out_of_range_are_refused(extent, message):
    with pytest.raises(asc.ParameterError, match=message):
        run(lambda ys, xs: asc.add(ys, xs, xs, extent))
