"""Sizes against Python's integers: arithmetic gives their values, and a region keeps a trial's answers."""

import operator
import pickle
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ir import sizes
from tilewright.ir.sizes import Limits, Pattern, Region, Trial, compiled, dims_of, substituted

M, N = tw.dim("m", max=9), tw.dim("n", min=0, max=14)
DIMS = dims_of((M, N))
POINTS = list(product(range(1, 10), range(15)))
EVERYWHERE = Region(tuple(Limits(dim, dim.min, dim.max) for dim in DIMS))

# Each with its twin on plain integers. Divisors are kept from 0.
FUNCTIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
FUNCTIONS += [(sizes.minimum, min), (sizes.maximum, max)]
FUNCTIONS += [
    (f, f) for f in (lambda x, y: x // (2 * y + 1), lambda x, y: x % (abs(y) + 1), lambda x, y: x // 4)
]
QUESTIONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
QUESTIONS += [lambda x, y: max(x, y) is x, lambda x, _: bool(x), lambda x, _: len(range(x % 50))]

trees = st.recursive(
    st.sampled_from(["m", "n"]) | st.integers(-8, 8),
    lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=7,
)


def value(tree, m, n):
    if isinstance(tree, tuple):
        return tree[0][type(m) is int](value(tree[1], m, n), value(tree[2], m, n))
    return {"m": m, "n": n}.get(tree, tree)


@settings(max_examples=300)
@given(trees, trees, st.sampled_from(QUESTIONS), st.sampled_from(POINTS))
def test_what_a_trial_learns_holds_throughout_its_region(left, right, question, point):
    with Trial(dict(zip(DIMS, point, strict=True)), EVERYWHERE) as trial:
        size, other = value(left, M, N), value(right, M, N)
        answer = question(size, other)
        is_sure = sizes.at_most(size, other)
    region, evaluate = trial.region, compiled((size,), DIMS)
    assert region.holds(point)
    for m, n in filter(region.holds, POINTS):
        x, y = value(left, m, n), value(right, m, n)
        assert evaluate(m, n) == (x,) == substituted((size,), dict(zip(DIMS, (m, n), strict=True)))
        assert question(x, y) == answer
        assert x <= y or not is_sure


@pytest.mark.parametrize("divisor", [M + 1, M + N, 2 * M * N + M + 3])
def test_a_sum_divides_its_multiples(divisor):
    for quotient in (M, 3 * M * N + N, divisor):
        assert sizes.divides(divisor, quotient * divisor)
        assert sizes.same(quotient * divisor // divisor, quotient)


def test_what_is_plain_narrows_nothing():
    with Trial(dict(zip(DIMS, (3, 5), strict=True)), EVERYWHERE) as trial:
        assert (M * N * 96 // (N * 0 + 32), (M * 8 + 3) % 4, M * M >= M) == (3 * M * N, 3, True)
        assert not sizes.same(M, 3)
        assert M * 1.5 > 0
    assert trial.region == EVERYWHERE


def test_a_linear_question_moves_a_limit_and_another_adds_a_condition():
    with Trial(dict(zip(DIMS, (3, 8), strict=True)), EVERYWHERE) as trial:
        assert 4 * M < 30
        assert N % 4 == 0
    assert str(trial.region) == "1 <= m <= 7, 0 <= n <= 14, (n % 4) == 0"


def test_dimensions_are_read_off_sums():
    assert Pattern(((2 * M + N, "x"), (N + 1,))).read(((17, "x"), (4,))) == (7, 3)
    with pytest.raises(ValueError, match="would not tell m or n"):
        Pattern((M * N,))


@pytest.mark.parametrize(("one", "other"), [(-1, -2), (-4, -(2**63)), (1, 2**61)])
def test_sizes_whose_numbers_hash_alike_stay_apart(one, other):
    n = tw.dim("n")
    assert (n + one) - (n + other) == one - other
    assert (n + other) - (n + one) == other - one
    assert hash(n + one) != hash(n + other)


def test_sizes_survive_pickling():
    size = M * N // 3 + sizes.minimum(M, N) * N
    assert pickle.loads(pickle.dumps(size)) == size


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.dim("two words"), "name"),
        (lambda: tw.dim("n", max=4, min=5), "runs from"),
        (lambda: tw.dim("n", max=4.0), "must be integers"),
        (lambda: range(N), "very value of n"),
        (lambda: tw.plan(tw.softmax, tw.spec((N, tw.dim("n", max=99)), "float32")), "one name is one size"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(tw.Error, match=message):
        make()
