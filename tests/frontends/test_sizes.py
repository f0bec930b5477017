"""One trace of a fused function serves many sizes, declared or found."""

import math
import pickle

import numpy as np
import pytest
from support import SEED, random_floats
from tracing_support import assert_alike, assert_same

import tilewright as tw
from benchmarks import numpy_code as code

N, M = tw.dim("n", max=70), tw.dim("m", max=40)


def elementwise(x, w):
    n, m = x.shape
    return x / m + n, x * m**-0.5 / math.sqrt(len(x)) * w, x > n - 5, x * (n / m)


def statistics(x, w):
    return x.mean(0), np.std(x, ddof=1), tw.layer_norm(x, w), np.average(x), x.argmax(1), x.cumsum(0), x.max()


def views(x, w):
    n, m = np.shape(x)
    joined = np.concatenate([x[: n // 2], x[::-2], w[None]])
    flat = x.reshape(-1), x.T.reshape(np.prod(x.shape), 1), np.tile(x, 2).reshape(n, 2, -1).sum(1)
    return x[1:] - x[:-1], x[-1, m // 2 :], x[:5, 3:], joined, *flat, np.pad(x, 1), np.roll(x, 1, 0)


def made(x, w):
    n, m = x.shape
    y = np.zeros((n + 1, m))
    y[1:] = x
    y[0, ::2] = 1
    causal = np.arange(n)[:, None] >= np.arange(m)
    return (
        y,
        np.where(causal, x, 0),
        np.tril(x) + np.eye(n, m),
        x[range(n), 0],
        np.full(n, m),
        np.linspace(0, 1, 99)[:n],
    )


def products(x, w):
    return tw.softmax(x @ x.T) @ x, np.einsum("ij,kj,j->ik", x, x, w), np.outer(w, w)


def writes(x, w):
    x[0] = w
    x[1:] += x[:-1]
    x.reshape(-1)[-1] = len(x)
    w *= 2
    return (x.sum(0),)


FUNCTIONS = [elementwise, statistics, views, made, products, writes]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def compare(call, function, n, m):
    ours, theirs = ((random_floats((n, m), np.float64, n), random_floats(m, np.float64)) for _ in range(2))
    for result, expected in zip([*call(*ours), *ours], [*function(*theirs), *theirs], strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, rtol=1e-11, atol=1e-11, err_msg=f"at {n}, {m}")


def some_sizes(count):
    rng = np.random.default_rng(SEED)
    return [(int(rng.integers(1, 71)), int(rng.integers(1, 41))) for _ in range(count)]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_plan_serves_its_whole_range(function):
    plan = tw.plan(tw.fuse(function), tw.spec((N, M), "float64"), tw.spec(M, "float64"))
    for n, m in [(1, 1), (70, 40), (2, 2), (1, 9), (17, 1), *some_sizes(5)]:
        compare(plan, function, n, m)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_sizes_that_vary_become_dimensions(function, traces):
    fused = tw.fuse(function)
    for n in range(21, 35):
        compare(fused, function, n, 20)
    assert traces() <= 4
    for n, m in some_sizes(5):
        compare(fused, function, n, m)


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
def test_on_ascend(target):
    def function(x, w):
        return [tw.rms_norm(x[::-1] + x / len(x) * 2, w)]

    def with_a_table(x, w):
        return [x * (np.arange(len(x)) % 2).astype(np.float32)[:, None] * len(x) ** -0.5]

    plan = tw.plan(tw.fuse(function), tw.spec((N, 8), "float32"), tw.spec(8, "float32"), target=target)
    fused = tw.fuse(with_a_table, target=target)
    for n in (1, 2, 5, 9):
        arrays = random_floats((n, 8), np.float32), random_floats(8, np.float32)
        assert_same([*plan(*arrays), *fused(*arrays)], [*function(*arrays), *with_a_table(*arrays)])
    assert plan.profile(n=1).time_us > 0


def test_positions_along_a_dimension_on_ascend():
    def function(x):
        return [x.argmax(-1), x * np.arange(x.shape[-1], dtype=np.float32)]

    plan = tw.plan(tw.fuse(function), tw.spec((3, N), "float32"), target="ascend950")
    for n in (1, 5, 9):
        assert_same(plan(x := random_floats((3, n), np.float32)), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x),
        lambda x: sum(x[i] for i in range(len(x))),
        lambda x: x * {3: 2, 6: 5}.get(len(x), 1),
        lambda x: x * len(str(x.shape[0])),
        lambda x: x[: int(len(x) / 2)],
        lambda x: x * np.linspace(0, 1, len(x)),
    ],
)
def test_a_function_that_needs_the_very_size(function):
    with pytest.raises(tw.TraceError, match="needs the very value of n") as caught:
        tw.plan(tw.fuse(function), tw.spec(N, "float64"))
    assert f"{__file__}:{function.__code__.co_firstlineno}," in str(caught.value)
    fused = tw.fuse(function)
    for n in range(2, 12):
        assert_same([fused(np.arange(float(n)))], [function(np.arange(float(n)))])


def test_a_branch_on_a_size_splits_the_range(traces):
    def function(x):
        return x * 2 if len(x) > 10 and len(x) % 2 else x[1:]

    plan = tw.plan(tw.fuse(function), tw.spec(N, "float32"))
    for n in range(1, 30):
        assert_same([plan(np.ones(n, np.float32))], [function(np.ones(n, np.float32))])
    assert traces() <= 6
    assert "n = 1" in str(plan)
    assert (
        pickle.loads(pickle.dumps(tw.plan(tw.fuse(code.softmax), tw.spec(N, "float32"))))(np.ones(2, "f4"))[0]
        == 0.5
    )


def test_calls_outside_a_plan_are_refused():
    plan = tw.plan(tw.fuse(lambda x, y: x[:, None] * y[1:]), tw.spec(N, "float64"), tw.spec(N + 1, "float64"))
    assert plan(np.ones(3), np.ones(4), out=np.empty((3, 3))).shape == (3, 3)
    for sizes, message in [((71, 72), "n is 71 here"), ((3, 5), "was planned as")]:
        with pytest.raises(ValueError, match=message):
            plan(*map(np.ones, sizes))


def test_an_offset_and_a_size_together(traces):
    def write(cache, rows, start):
        cache[start : start + len(rows)] = rows + np.arange(start, start + len(rows))

    ours, theirs = np.zeros(99), np.zeros(99)
    plan = tw.plan(tw.fuse(write), ours, tw.spec(N, "float64"), 0)
    for n in range(2, 12):
        plan(ours, np.ones(n), 3 * n), write(theirs, np.ones(n), 3 * n)
    assert_same([ours], [theirs])
    assert traces() == 2


class Sliced:
    """A cache of which each step reads what is filled."""

    def __init__(self):
        self.keys, self.count = np.zeros((2, 64, 4)), 0

    def step(self, k):
        self.keys[:, self.count] = k
        self.count += 1
        return code.softmax(self.keys[:, : self.count] @ k[0] / self.count**0.5)


class Joined:
    """A cache that each step makes anew."""

    def __init__(self):
        self.keys = np.zeros((2, 0, 4))

    def step(self, k):
        self.keys = np.concatenate([self.keys, k[:, None]], 1)
        self.tail = self.keys[:, len(self.keys[0]) // 2 :]
        return code.softmax(self.keys @ k[0])


@pytest.mark.parametrize("kind", [Sliced, Joined])
def test_a_growing_cache_is_not_traced_for_each_step(kind, traces):
    ours, theirs, step = kind(), kind(), tw.fuse(kind.step)
    for seed in range(24):
        k = random_floats((2, 4), np.float64, seed)
        assert_alike((step(ours, k), ours), (theirs.step(k), theirs))
    assert traces() <= 6


def test_a_growing_list_of_tokens_is_not_traced_for_each(traces):
    request = [2, 7], 12, code.gpt2_weights(16, 1, 50, 16), 2
    assert code.generate(tw.fuse(code.gpt2), *request) == code.generate(code.gpt2, *request)
    assert traces() == 3


def test_a_failed_call_does_not_end_the_generalising(traces):
    fused = tw.fuse(lambda x: x[4] + x)
    for n in (5, 6, 7, 3, *range(8, 20)):
        if n == 3:
            with pytest.raises(IndexError):
                fused(np.ones(n))
        else:
            assert fused(np.ones(n)).tolist() == [2] * n
    assert traces() == 4
