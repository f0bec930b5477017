"""Gathers, scatters, scans and iotas on the CPU, written as graphs so that every variant can be reached."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, SEED, assert_close, fenced, random_floats

import tilewright as tw
from tilewright.compiler.pipeline import compile_request
from tilewright.compiler.request import Request
from tilewright.compiler.targets import backend_for
from tilewright.cpu import isa
from tilewright.frontends.numpy.formulas import Traced
from tilewright.graph.nodes import Graph, Nodes
from tilewright.ir.backend import Options
from tilewright.ir.ops import Op
from tilewright.runtime.arrays import layout_of

INT64 = np.dtype(np.int64)
BOTH = pytest.mark.parametrize("template", ["rows", "columns"])


def compiled(build, *arrays, template=None, writes=False):
    """`build` makes a node from the arrays' nodes. It is the result or, if it `writes`, the first array."""
    nodes = Nodes()
    inputs = [nodes.make(Op.INPUT, (), x.shape, x.dtype, i) for i, x in enumerate(arrays)]
    traced = Traced(Graph([build(nodes, *inputs)]), [], None, list, written=(0,) * writes)
    request = Request(tuple(map(layout_of, arrays)))
    return compile_request(lambda _: traced, request, backend_for("cpu"), Options(template))


def prepared(build, *arrays, template=None, writes=False):
    executable = compiled(build, *arrays, template=template, writes=writes).executable(as_tensor=False)

    def call(*arrays):
        results = executable.run(arrays, [*arrays], ())
        return arrays[0] if writes else results[0]

    return call


def run(build, *arrays, **options):
    return prepared(build, *arrays, **options)(*arrays)


def indices_into(extent, shape, dtype=np.int64):
    low = -extent if np.dtype(dtype).kind == "i" else 0
    return fenced(np.random.default_rng(SEED).integers(low, extent, shape).astype(dtype))


# Gathers


@BOTH
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.bool_, np.int64])
@pytest.mark.parametrize("axis", [0, 1])
def test_take(axis, dtype, template):
    table = fenced(np.floor(random_floats((37, 83), np.float32) * 3).astype(dtype))
    indices = indices_into(table.shape[axis], 45, np.int32)
    result = run(lambda n, x, i: n.gather(x, [axis], [i]), table, indices, template=template)
    np.testing.assert_array_equal(result, np.moveaxis(table.take(indices, axis), axis, 0))


@BOTH
def test_two_indices_of_which_one_is_computed(template):
    table, rows, columns = (
        fenced(random_floats((9, 50), np.float32)),
        indices_into(9, (21, 1), np.uint8),
        np.arange(1, 44),
    )

    def build(n, x, i, j):  # lanes past the end compute -1, which must not count as a bad index
        return n.gather(x, [0, 1], [i, n.elementwise(Op.SUBTRACT, j, n.constant(1, INT64))], wraps=False)

    result = run(build, table, rows, columns, template=template)
    np.testing.assert_array_equal(result, table[rows, columns - 1])


@BOTH
@pytest.mark.parametrize("axis", [1, 2], ids=["a bag", "a norm"])
def test_an_embedding_is_reduced_as_it_is_read(axis, template):
    table, indices = fenced(random_floats((100, 70), np.float32)), indices_into(100, (19, 11))

    def build(n, x, i):
        picked = n.gather(x, [0], [i])
        return n.elementwise(Op.SUBTRACT, picked, n.reduce(Op.MEAN, picked, [axis]))

    picked = table[indices].astype(np.float64)
    assert_close(run(build, table, indices, template=template), picked - picked.mean(axis, keepdims=True))


@BOTH
def test_each_rows_own_element(template):
    """As a cross-entropy loss picks its targets."""
    x, targets = fenced(random_floats((35, 21), np.float32)), indices_into(21, 35)

    def build(n, x, i):
        picked = n.reshape(n.gather(x, [0, 1], [n.iota(35, INT64), i]), (35, 1))
        return n.elementwise(Op.SUBTRACT, n.reduce(Op.MAX, x, [1]), picked)

    expected = x.max(1) - x[np.arange(35), targets]
    np.testing.assert_array_equal(run(build, x, targets, template=template)[:, 0], expected)


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("wraps", [True, False])
def test_a_bad_index_is_named_wherever_it_is(wraps, width, set_threads):
    set_threads(3)
    table, indices = fenced(random_floats((50, width), np.float32)), np.abs(indices_into(49, 30_003))
    gather = prepared(lambda n, x, i: n.gather(x, [0], [i], wraps), table, indices)
    for position in (0, 17_001, -1):
        for bad in (50, -51 if wraps else -1, 2**63 - 1, -(2**63), 2**32):
            spoiled = indices.copy()
            spoiled[position] = bad
            with pytest.raises(IndexError, match=f"index {bad} .* 50") as caught:
                gather(table, spoiled)
            assert isinstance(caught.value, tw.Error)
    np.testing.assert_array_equal(gather(table, indices), table[indices])


# Scatters

COMBINERS = {None: None, Op.ADD: np.add, Op.MAXIMUM: np.maximum, Op.SUBTRACT: np.subtract}


def scattered(base, axes, indices, values, combiner):
    result = np.moveaxis(expected := base.copy(), axes, range(len(axes)))
    if combiner is None:
        indices = np.broadcast_arrays(*indices)
        values = np.broadcast_to(values, indices[0].shape + result.shape[len(axes) :])
        for position in np.ndindex(indices[0].shape):
            result[tuple(index[position] for index in indices)] = values[position]
    else:
        COMBINERS[combiner].at(result, tuple(indices), values)
    return expected


def scatter(axes, combiner):
    return lambda n, base, values, *indices: n.scatter(base, axes, indices, values, combiner)


@settings(max_examples=40)
@given(st.data())
def test_duplicates_give_numpys_result(data):
    shape = data.draw(st.lists(st.sampled_from([1, 3, 20, 70]), min_size=1, max_size=3))
    axes = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1, max_size=2)))
    dtype = data.draw(st.sampled_from([np.float32, np.float16, np.int64]))
    combiner, order = data.draw(st.sampled_from(list(COMBINERS))), data.draw(st.sampled_from("CF"))
    picked = data.draw(st.sampled_from([(), (50,), (4, 9)]))
    index_dtype = data.draw(st.sampled_from([np.int64, np.int8, np.uint32]))
    indices = [indices_into(shape[axis], picked[n:], index_dtype) for n, axis in enumerate(axes)]
    others = tuple(extent for axis, extent in enumerate(shape) if axis not in axes)
    values_shape = data.draw(st.sampled_from([picked + others, others, picked + (1,) * len(others)]))
    base, values = ((random_floats(s, np.float32, len(s)) * 9).astype(dtype) for s in (shape, values_shape))
    expected = scattered(base, axes, indices, values, combiner)
    base = fenced(base) if order == "C" else fenced(base.T).T
    run(scatter(axes, combiner), base, fenced(values), *indices, writes=True)
    np.testing.assert_array_equal(base, expected)


@pytest.mark.parametrize("combiner", [None, Op.ADD])
@pytest.mark.parametrize(("shape", "axis"), [((7, 1000), 0), ((40, 7), 1), ((5, 7, 100), 1)])
def test_the_thread_count_changes_no_bit_of_a_scatter(shape, axis, combiner, set_threads):
    base, indices = random_floats(shape, np.float32), indices_into(7, 900)
    values = random_floats((900, *np.delete(shape, axis)), np.float32, 1)
    expected = scattered(base, [axis], [indices], values, combiner)
    for threads in (1, 3):
        set_threads(threads)
        np.testing.assert_array_equal(run(scatter([axis], combiner), base, values, indices), expected)


@pytest.mark.parametrize(
    ("dtype", "bad"), [(np.int64, 7), (np.int64, -8), (np.uint8, 255), (np.uint64, 2**64 - 1)]
)
@pytest.mark.parametrize("step", [1, 2])
def test_a_bad_index_leaves_no_half_done_scatter(dtype, bad, step):
    base, values = fenced(np.zeros((5, 7), np.float32)), np.ones(40_001, np.float32)
    rows, columns = indices_into(5, 40_001), indices_into(7, 40_001 * step, dtype)[::step]
    write = prepared(scatter([0, 1], Op.ADD), base, values, rows, columns, writes=True)
    for position in (0, 20_000, -1):
        columns[position] = bad
        with pytest.raises(tw.BadIndexError, match="size 7"):
            write(base, values, rows, columns)
        assert not base.any()
        columns[position] = 0
    assert write(base, values, rows, columns).sum() == 40_001


def test_a_scatter_may_forbid_negative_indices():
    with pytest.raises(tw.BadIndexError, match="index -1 "):
        run(lambda n, x, i: n.scatter(x, [0], [i], x, wraps=False), np.ones(3), np.array([0, -1, 2]))


# Scans

SCANS = {Op.SUM: np.add, Op.PROD: np.multiply, Op.MAX: np.maximum, Op.MIN: np.minimum}


@pytest.mark.parametrize("reduction", SCANS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(("shape", "axis"), [((3, 41), 1), ((2, 29, 1100), 1), ((30, 3), 0)])
def test_running_reductions(shape, axis, dtype, reduction):
    x = fenced((random_floats(shape, np.float32) * 2).astype(dtype))
    if dtype is not np.int32:
        x.flat[[50, 70]] = np.inf, np.nan
    result = run(lambda n, x: n.scan(reduction, x, axis), x)
    if dtype is np.int32:
        np.testing.assert_array_equal(result, SCANS[reduction].accumulate(x, axis, dtype))
    else:
        assert_close(result, SCANS[reduction].accumulate(x.astype(np.float64), axis))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("columns", [1, 4])
def test_a_running_sum_does_not_decay_with_length(dtype, columns):
    x = np.full((2**21, columns), 0.1, dtype)
    assert_close(
        run(lambda n, x: n.scan(Op.SUM, x, 0), x), np.arange(1, 2**21 + 1)[:, None] * x.astype(float)
    )


# Iotas, shifts and bit casts


@BOTH
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32])
def test_iotas_along_either_axis_and_backwards(dtype, template):
    x = np.ones((37, 50), dtype)

    def build(n, x):
        down = n.reshape(n.iota(37, x.dtype), (37, 1))
        back = n.slice(n.iota(120, x.dtype), [range(110, 10, -2)])
        return n.elementwise(Op.ADD, n.elementwise(Op.MULTIPLY, x, down), back)

    expected = np.arange(37)[:, None] + np.arange(110, 10, -2)
    np.testing.assert_array_equal(run(build, x, template=template), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64])
@pytest.mark.parametrize("op", [Op.LEFT_SHIFT, Op.RIGHT_SHIFT])
def test_shifts_by_any_count(op, dtype):
    x, counts = np.array([0, 1, -1, 93, -128]).astype(dtype)[:, None], np.arange(-3, 70).astype(dtype)
    np.testing.assert_array_equal(
        run(lambda n, *xs: n.elementwise(op, *xs), x, counts), getattr(np, op)(x, counts)
    )


@pytest.mark.parametrize(("source", "dtype"), [("f4", "i4"), ("f2", "u2"), ("u8", "f8"), ("?", "u1")])
def test_bit_casts(source, dtype):
    x = np.floor(np.abs(random_floats(45, np.float32)) * 2).astype(source)
    assert run(lambda n, x: n.bitcast(x, np.dtype(dtype)), x).tobytes() == x.tobytes()


def test_each_compiles_for_arm(monkeypatch):
    def build(n, x, i):
        picked = n.gather(x, [0, 1], [n.reshape(i, (40, 1)), n.iota(40, INT64)])
        return n.scan(Op.SUM, n.scatter(x, [0], [i], picked, Op.ADD), 0)

    monkeypatch.setattr("tilewright.cpu.backend.host_isa", lambda: isa.NEON)
    for kernel in compiled(build, np.ones((40, 40), np.float32), np.arange(40)).schedule.kernels:
        assert re.search(r"\bq\d+|\bv\d+\.(4s|2d)", kernel.assembly())
