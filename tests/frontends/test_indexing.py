"""Indexing by arrays, lists, masks and run-time offsets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_floats
from tracing_support import assert_same, check, check_calls

import tilewright as tw

X = random_floats((4, 5, 6), np.float32)
ROWS = np.array([[3, -4], [3, 1]])
COLUMNS = np.array([4, -1], np.int8)
MASK = np.arange(20).reshape(4, 5) % 3 == 0

KEYS = [
    lambda i, j: i,
    lambda i, j: (slice(None), j),
    lambda i, j: (i, j),
    lambda i, j: (i, slice(1, 4), j),
    lambda i, j: (slice(None, None, -2), i, j),
    lambda i, j: (2, slice(None), j),
    lambda i, j: (slice(None), 2, j),
    lambda i, j: (slice(None), j, ..., j),
    lambda i, j: (..., None, j, None),
    lambda i, j: ([0, 2, 0], [[1], [-1]]),
    lambda i, j: (range(2), j),
    lambda i, j: (i[0, 0], slice(2), j[1]),
    lambda i, j: (i[0, 0, ...], j[0], j[1]),
    lambda i, j: [],
    lambda i, j: MASK,
    lambda i, j: (slice(None), MASK[0], j),
    lambda i, j: (True, 1),
    lambda i, j: np.ix_([1, 2], [0, 4]),
]


def test_reading():
    check(lambda x, i, j: [(x * 2)[key(i, j)] + x[key(i, j)] for key in KEYS], X, ROWS, COLUMNS)


@pytest.mark.parametrize("write", ["assign", "increment", "accumulate"])
def test_writing_with_duplicates(write):
    def function(x, i, j):
        results = [x * n for n in range(len(KEYS))]
        for y, key in zip(results, KEYS, strict=True):
            shape = x[key(i, j)].shape
            values = np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)
            if write == "assign":
                y[key(i, j)] = values
            elif write == "increment":
                y[key(i, j)] += values
            else:
                np.add.at(y, key(i, j), values)
        return results

    check(function, X, ROWS, COLUMNS)


@pytest.mark.parametrize("dtype", ["float16", "int32", "bool"])
def test_other_accumulations(dtype):
    def function(x, i):
        ufuncs = [np.add, np.multiply, np.maximum, np.minimum] + [np.subtract] * (dtype != "bool")
        results = [x.copy() for _ in ufuncs]
        for y, ufunc in zip(results, ufuncs, strict=True):
            ufunc.at(y, i, x[::-1])
        return results

    check(function, np.array([2, 0, 3, 1]).astype(dtype), np.array([1, 1, 0, 1]))


def test_take_and_put():
    def function(x, i, order):
        y, z = x.copy(), x.copy()
        np.put_along_axis(y, order, -x[:, :2], 1)
        z.put(i, [1, 2, 3])
        taken = [np.take(x, i), x.take(i, 1), x.take(2, -1), np.take_along_axis(x, order, 1)]
        taken += [np.take(x, i * 3, 0, mode=mode) for mode in ("wrap", "clip")]
        return y, z, *taken, np.repeat(x, [2, 0, 1, 1], 0), np.eye(4)[i], np.take(X, i, 0), X[i]

    check(function, X, ROWS, np.argsort(X, 1)[:, :2])


def test_assigning_through_a_traced_mask():
    def function(x):
        x[x > 1] = 1
        x[:, x[0, :, 0] > 0] = x[0, 0]
        x[x[:, 0, 0] < 0, 1:3, 2] = 7
        x[x.sum(-1) > 2] = -x[1, 1]

    check_calls(function, X)


def test_computing_with_what_a_traced_mask_picks():
    def function(x, y):
        positive, rows = x > 0, x[:, 0, 0] > 0
        x[x < -1] *= 0.1
        y[positive] = 1 / (1 + np.exp(-x[positive])) + y[positive].clip(0, 1)
        y[rows] -= x[0] * np.where(x[rows] > 1, x[rows], 2)
        made = np.zeros(x.shape)
        made[~positive] = x[~positive].astype(int)
        return made, x[positive].mean(), np.sum(y[rows] ** 2), (x[positive] > 1).any()

    check_calls(function, X, X[::-1].copy(), calls=1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x[x > 0] + x[x > 1],
        lambda x: x[x > 0] + x[0, 0],
        lambda x: len(x[x > 0]),
        lambda x: x[x[:, 0, 0] > 0].sum(1),
        lambda x: np.concatenate([x[x > 0], x[0, 0]]),
        lambda x: x.__setitem__(x > 0, x[x < 0]),
        lambda x: x.__setitem__(x > 0, x[0, 0]),
        lambda x: x.__setitem__(0, x[x > 0]),
    ],
)
def test_what_needs_the_count_of_a_traced_mask_is_refused(function):
    with pytest.raises(tw.TraceError, match="number of elements that is not known"):
        tw.fuse(function)(X.copy())


@pytest.mark.parametrize("bad", [4, -5, 2**40])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i] + 1,
        lambda x, i: x.__setitem__(i, 1),
        lambda x, i: np.add.at(x, i, 1),
        lambda x, i: x.__iadd__(x[i].sum()),
        lambda x, i: x[:4].__setitem__(i[-1], 1),
    ],
)
def test_a_bad_index_changes_nothing(function, bad):
    memory = np.arange(12.0)
    with pytest.raises(IndexError, match=str(bad)) as caught:
        tw.fuse(function)(memory[4:8], np.array([0, 1, bad]))
    assert isinstance(caught.value, tw.Error)
    assert memory.tolist() == list(range(12))


@pytest.mark.parametrize(
    "function", [lambda x: x[[0, 9]], lambda x: x[x], lambda x: x[[0, 1], [0, 1, 2]], lambda x: x[MASK.T]]
)
def test_an_index_that_is_bad_for_any_data_is_refused_at_its_line(function):
    with pytest.raises(tw.BadIndexError, match=f"{__file__}:{function.__code__.co_firstlineno},"):
        tw.fuse(function)(X)


def test_offsets_are_run_time_values(traces):
    def function(cache, k, pos):
        cache[pos] = k
        cache[1:3, pos : pos + 1] = k[:2, None] * 2
        cache[::-1][pos, ::2, pos] += 1
        row = cache.T[pos]
        row *= 2
        return cache[:, pos + 2 : pos : -1] + np.arange(pos, pos + 2)[:, None], np.arange(8.0)[pos]

    fused, ours, theirs = tw.fuse(function), X.copy(), X.copy()
    plan = tw.plan(fused, ours, X[0], 0)
    for call, pos in [(fused, 0), (plan, 2), (fused, -4), (plan, 1)]:
        assert_same([*call(ours, X[0], pos), ours], [*function(theirs, X[0], pos), theirs])
    assert traces() == 3  # for calls, for the plan, and for a slice that is counted from the end
    with pytest.raises(IndexError, match="index 4 is out of bounds") as caught:
        fused(ours, X[0], 4)
    assert isinstance(caught.value, tw.Error)
    assert_same([ours], [theirs])


@settings(max_examples=40)
@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([1, 2, -1]))
def test_a_moving_slice_is_cut_as_in_python(start, stop, step):
    check(lambda x, start, stop: [x[start:stop:step]], np.arange(6.0), start, stop)


def test_ascend_gets_a_trace_for_each_offset_and_tables_from_numpy():
    table = np.arange(6.0)

    def function(x, i, base):
        return [x[i] * np.cos(table * base).astype(np.float32) * np.tril(x[0])]

    fused = tw.fuse(function, target="ascend950")
    for i in (0, 1):
        assert_same(fused(X, i, 2.0), function(X, i, 2.0))
        table += 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "bool"])
def test_positions_of_extremes_and_running_totals(dtype):
    x = np.round(X * 2).astype(dtype)
    if x.dtype.kind == "f":
        x[1, 2, 3] = x[1, 4, 3] = np.nan

    def function(x):
        positions = [f(x, axis, keepdims=axis == 1) for f in (np.argmax, np.argmin) for axis in (None, 1, -1)]
        return *positions, x.cumsum(), np.cumsum(x, 1), x[:2].cumprod(0), np.maximum.accumulate(x)

    check(function, x)


def test_bit_casts():
    def function(x):
        guess = (0x5F3759DF - (x.view(np.int32) >> 1)).view(np.float32)
        return guess, x.astype(np.float16).view(np.uint16), (x > 1).view(np.uint8)

    check(function, abs(X))


def test_large_tables_are_formulas():
    def causal(x):
        positions = np.arange(len(x))
        return np.where(positions[:, None] >= positions, x, 0)

    for function, shape in [
        (causal, (10**5, 10**5)),
        (np.tril, (2, 10**9)),
        (lambda x: x + np.arange(len(x)), 10**10),
    ]:
        plan = tw.plan(tw.fuse(function), tw.spec(shape, "float32"))
        assert len(plan.kernels) == 1 and plan.workspace_bytes < 10**6 and " array " not in plan.dump()
    x = random_floats((1100, 1100), np.float32)
    check(lambda x: [causal(x), x * np.nonzero(np.arange(1100)[:, None] > np.arange(1100))[0][0]], x)
