"""Where the last bit, a rank of 0, or a size decides."""

import operator

import numpy as np
import pytest
from support import BFLOAT16, random_floats
from tracing_support import assert_same, check

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]


def test_a_number_is_rounded_to_the_array_that_it_is_compared_with():
    def compare(x, number):
        tests = [test(x, value) for test in COMPARISONS for value in (0.1, number, 2049)]
        return [*tests, np.where(x != -999.9, x, 0), np.maximum(x, 0.3) == 0.3, x % 0.1, x // 0.1]

    check(compare, np.array([0.1, -999.9, 0.3, 2048], np.float16), 0.3)
    assert tw.fuse(lambda x: x == 0.1)(np.array([0.1], BFLOAT16)).all()


def test_guards_see_a_16_bit_value_as_it_would_be_stored():
    def guarded(x):
        big, tiny, near = x * 400, x / 60000 / 60000, x + 0.96875
        return (
            *(big, np.isinf(big), np.isfinite(big), np.nan_to_num(big), big == np.inf, big > 65504),
            *(
                tiny == 0,
                np.sign(tiny),
                tiny.astype(bool),
                tiny.any(),
                np.where(tiny, 1, 2),
                np.logical_not(tiny),
            ),
            *(np.floor(near), near.astype(np.int32), np.isclose(big, np.inf)),
        )

    check(guarded, np.array([100, 200, -200], np.float16))


def test_wide_integers_are_compared_exactly():
    unsigned = np.array([0, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)[:, None]
    signed = np.array([-(2**63), -1, 0, 2**53, 2**63 - 1], np.int64)

    def compare(u, s, *numbers):
        pairs = [(u, s), (s, u), (u, s.astype(np.int8)), (s, np.uint64(2**53 + 1)), (u, np.int64(-1))]
        pairs += [(x, n) for x in (u, s) for n in (-1, 2**53 + 1, 2**63, -(2**70), *numbers)]
        return [test(*pair) for pair in pairs for test in COMPARISONS[1:5]]

    fused = tw.fuse(compare)
    for number in (5, -5, 2**64):
        assert_same(fused(unsigned, signed, number), compare(unsigned, signed, number))


def test_writes_reach_arrays_of_rank_0_and_not_scalars():
    def write(x):
        y, z, total = np.zeros_like(x[0, 0, ...]), x * 1, x.sum()
        alias, same, copied = y, total, np.copy(total)
        alias += x.sum()
        same += 1
        other = copied
        other *= 2
        element = z[0, 0, ...]
        element[...] = 7
        corner = z[1, 1]
        corner += 1
        filled, repeated, reshaped = x * 2, x * 3, x * 4
        filled.flat, repeated.flat, reshaped.shape = 3, x[0, :2], (3, 2)
        np.nan_to_num(logs := np.log(x), copy=False)
        return y, z, total, copied, filled, repeated, reshaped, logs

    check(write, random_floats((2, 3), np.float32))


def test_einsum_contracts_in_a_cheap_order():
    def bilinear(u, v, m, **options):
        return np.einsum("ia,jb,ab->ij", u, v, m, **options)

    square = tw.spec((200, 200), "float32")
    for optimize in (False, True, "optimal", ("einsum_path", (1, 2), (0, 1))):
        plan = tw.plan(tw.fuse(bilinear), square, square, square, optimize=optimize)
        assert len(plan.kernels) == 2 and "200, 200, 200" not in plan.dump()
    arrays = [random_floats(shape, np.float64) for shape in ((2, 3), (4, 5), (3, 5))]
    check(lambda *arrays: [bilinear(*arrays, optimize=True)], *arrays)


@pytest.mark.parametrize("function", [sum, lambda v: sum(v[i] for i in range(len(v)))])
def test_a_loop_that_cannot_fit_is_refused_early(function):
    with pytest.raises(tw.UnsupportedError, match="axis of extent 10,000,000"):
        tw.plan(tw.fuse(function), tw.spec((10**7, 4), "float32"))
