"""Writes into arrays, with NumPy's meaning whatever shares their memory."""

import numpy as np
import pytest
from support import random_floats
from tracing_support import assert_same, check, check_calls

import tilewright as tw

X = random_floats((4, 6), np.float32)


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def whole(p, g):
    p -= 0.1 * g
    return p.sum()


def parts(u, g):
    u[1:-1, ::4] = u[2:, :2] + u[:-2, -2:]
    u[0] = u[1]
    u[1:] += u[:-1]
    u[::-1, 0] = u[:, 0]
    u[[0, 1]] = u[[1, 0]]
    u[2], g[2] = g[2].copy(), u[2].copy()


def views(x, g):
    before, row, flat, turned = x * 1, x[1], x.reshape(-1), x.T
    row *= 2
    flat[3:9] = turned[:, 0]
    turned[2] = 5
    np.add(x, g, out=x)
    for line in np.split(x, 2, 1):
        line -= line.max()
    x.ravel()[0] = 9
    x.flatten()[1] = 9
    x[0, ::2].ravel()[1] = 8  # a copy, although strides could express it
    return before, row + 0, flat + 0


def functions(x, g):
    np.copyto(x, g, where=g > 0)
    np.fill_diagonal(x, 3)
    g[0].fill(x[0, 1])
    np.clip(g, -1, 1, out=g)
    np.asarray(x)[3] += 1
    np.array(x)[3] += 1
    np.ascontiguousarray(x)[2] += 1
    x @= np.eye(6, dtype=np.float32)[::-1]


@pytest.mark.parametrize("function", [whole, parts, views, functions])
@pytest.mark.parametrize("order", "CF")
def test_arguments_are_written(function, order):
    check_calls(function, np.array(X, order=order), X + 1, calls=2)


def test_a_write_through_axes_in_rotated_order():
    # Unlike a swap of two axes, a rotation is not its own inverse.
    def write(x, g):
        x.transpose(1, 2, 0)[1:, :2] = g[1:, :2]

    cube = random_floats((3, 3, 3), np.float32)
    check_calls(write, cube, cube + 1, calls=2)


def known_views(x):
    table = np.zeros(x.shape, np.float32)
    table[1:] += 7
    table.T[::2] *= 2
    np.cumsum(table[1:], 0, out=table[1:])
    np.negative(table[:2], out=table[2:])
    return table + x


def known_with_spare_axes(x):
    x[0, 1, ...][...] = np.ones((1, 1))


def empty_mask(x):
    x[x[0, :0] > 4] = 0
    return x[np.zeros(0, bool)]


@pytest.mark.parametrize("function", [known_views, known_with_spare_axes, empty_mask])
def test_corners_of_assignment(function):
    check_calls(function, X.copy(), calls=2)


def test_state_is_written():
    def step(state, x):
        state.total += x
        state.layers[0]["rows"][state.count % 4] = x[0] * state.count
        state.count += 1
        state.counter[0] += 1
        return state.total * (2 if state.counter[0] > 2 else 1)

    state = Box(total=X, layers=[{"rows": X + 1}], count=0, counter=np.zeros(1, int))
    check_calls(step, state, X + 2, calls=5)


def test_a_written_argument_is_returned_as_itself():
    x = X.copy()
    same, row = tw.fuse(lambda x: (x.__iadd__(1), x[1]))(x)
    assert same is x and row.base is x


def shifted(a, b):
    a += 1
    first = b * 2
    b[0] = 7
    return first, a + 0


PAIRS = {
    "same": lambda m: (m, m),
    "rows": lambda m: (m[1:], m[:-1]),
    "part": lambda m: (m, m[2]),
    "transposed": lambda m: (m, m.T),
    "reversed": lambda m: (m[::-1, 1::2], m[:, 1:]),
    "interleaved": lambda m: (m[:, ::2], m[:, 1::2]),
    "apart": lambda m: (m, m.copy()),
}


@pytest.mark.parametrize("holder", ["arguments", "state"])
def test_arrays_that_share_memory(holder):
    state = Box()
    fused = tw.fuse(shifted if holder == "arguments" else lambda a, _: shifted(a, state.b))
    for pair in [*PAIRS.values(), PAIRS["same"]]:
        ours, theirs = X.copy(), X.copy()
        a, state.b = pair(ours)
        assert_same([*fused(a, state.b), ours], [*shifted(*pair(theirs)), theirs])


def test_an_argument_that_becomes_a_captured_array():
    weight = np.arange(4.0)
    fused = tw.fuse(lambda x: x.__iadd__(1) * weight[::-1])
    fused(np.zeros(4))
    assert fused(weight).tolist() == [4, 6, 6, 4]


def test_tensors_are_written():
    torch = pytest.importorskip("torch")
    ours, theirs = torch.tensor(X), X.copy()
    assert_same([*tw.fuse(shifted)(ours[1:], ours[:-1]), ours], [*shifted(theirs[1:], theirs[:-1]), theirs])
    version = ours._version
    tw.fuse(whole)(ours, ours + 1)
    assert ours._version > version


def test_what_cannot_be_written_is_refused_before_anything_is():
    x, frozen = X.copy(), X.copy()
    frozen.flags.writeable = False
    fused = tw.fuse(shifted)
    for args, message in [
        ((x, frozen), "read-only"),
        ((x, np.broadcast_to(x[:], x.shape)[1:]), "read-only"),
        ((x, x.view(np.int32)), "do not coincide"),
        ((x, np.lib.stride_tricks.as_strided(X.copy(), (3, 2), (4, 4))), "overlaps itself"),
    ]:
        with pytest.raises(tw.Error, match=message):
            fused(*args)
    with pytest.raises(tw.TraceError, match="another dtype"):
        tw.fuse(lambda x: x.view(np.int32).fill(0))(x)
    assert_same([x], [X])


COLUMNS = np.asfortranarray(np.ones((3, 4)))


@pytest.mark.parametrize(
    "by_columns",
    [
        lambda x: x.T * 2,
        lambda x: np.ones((3, 4)).T + x[0, 0],
        lambda x: np.add(np.asarray(COLUMNS), x[0, 0]),
        lambda x: np.where(x[0, 0] > 0, COLUMNS, 0),
    ],
)
def test_a_write_that_depends_on_numpys_layout_is_refused(by_columns):
    def function(x):
        y = by_columns(x)
        y.reshape(-1)[0] = 1
        return y

    with pytest.raises(tw.TraceError, match="by way of a reshape"):
        tw.fuse(function)(X)


def test_a_numpy_scalar_can_be_given_axes():
    check_calls(lambda x, mean: x - mean[..., None], X.copy(), np.float32(2), calls=2)
    check_calls(lambda at, mean: mean.reshape(-1)[at] + mean[None][at], np.array([0, -1]), np.float32(2))


def make_table(rows):
    table = np.empty((rows, 3))
    table[:] = np.arange(3)
    return table


def test_arrays_are_made_and_filled():
    def function(x, scale):
        zeros, table, eye, raw = (
            np.zeros(x.shape, x.dtype),
            make_table(len(x)),
            np.eye(4),
            np.ndarray((2,), "i4"),
        )
        column = table[:, 1]
        zeros[1:] = x[:-1]
        table[0] = x[0, :3]
        column *= 2
        eye += x[:, :4]
        raw[0], raw[1] = x[0, 0] * 10, 3
        rotation = np.array([[x[0, 0], -1], [scale, x[1, 1]]])
        inverse = np.linalg.inv(np.eye(4) * 2)
        assert isinstance(x, np.ndarray) and isinstance(inverse, np.ndarray) and inverse[0, 0] == 0.5
        return (
            zeros,
            table,
            eye,
            raw,
            rotation,
            inverse @ x,
            np.full(3, scale),
            np.asarray(x, float),
            np.sum([x, x], 0),
        )

    check(function, X, 0.5)


def test_numpy_is_itself_after_and_beside_a_trace():
    before = dict(vars(np))
    tw.fuse(lambda x: x + make_table(4)[:, :1])(X)
    assert type(make_table(1)) is np.ndarray and make_table.__globals__["np"] is np
    assert all(vars(np)[name] is value for name, value in before.items())


def test_a_row_costs_a_row():
    def write(cache, row, pos):
        cache[:, pos] = row * 2
        cache[0, 7] = row[0]

    plan = tw.plan(tw.fuse(write), tw.spec((2, 2**20, 64), "float32"), tw.spec((2, 64), "float32"), 5)
    assert plan.workspace_bytes < 4096
    assert not any(
        "1048576" in kernel["work"] for kernel in plan.to_dict()["kernels"] if "copy" in kernel["work"]
    )


@pytest.mark.parametrize(
    ("keys", "is_joined"),
    [
        ([np.s_[:, 2:], np.s_[:, :2]], True),
        ([np.s_[:, 1::2], np.s_[:, ::2]], True),
        ([np.s_[0], np.s_[2:], np.s_[1]], True),
        ([np.s_[:, :2], np.s_[:, 1:3]], False),  # as many elements as there are, but some twice
        ([np.s_[:, :2], np.s_[:, :1:-1]], False),
        ([np.s_[:, :2], np.s_[2:]], False),
        ([np.s_[:, ::2], np.s_[:, 2:]], False),
    ],
)
def test_an_array_that_is_filled_in_slices_is_not_cleared_first(keys, is_joined):
    def fill(x):
        y = np.full_like(x, 9)
        for number, key in enumerate(keys):
            y[key] = x[key] * (number + 2)
        return y

    check(fill, x := np.arange(16.0).reshape(4, 4))
    assert ("after join_updates: unchanged" not in tw.plan(tw.fuse(fill), x).dump()) == is_joined
