"""Integers in fused kernels: every width, bit for bit against NumPy."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, random_floats, sample

import tilewright as tw
from tilewright import ascend as asc

TARGETS = ("ascend950", "ascend910b")
SMALL = [asc.chip(name).derive(name=name, vector_cores=2, ub_bytes=64 * 1024) for name in TARGETS]
INTEGERS = [np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")]
on_small = pytest.mark.parametrize("chip", SMALL, ids=str)
in_each_dtype = pytest.mark.parametrize("dtype", INTEGERS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_integers(shape, dtype, seed=0):
    """Of every magnitude, with the type's ends and the numbers around each digit's."""
    generator, bits = np.random.default_rng(seed), 8 * np.dtype(dtype).itemsize
    values = generator.integers(0, 2**64, shape, np.uint64).astype(dtype)
    values >>= generator.integers(0, bits, shape).astype(dtype) * (generator.random(shape) < 0.5)
    edges = [
        sign * 2**power + step
        for power in (0, 7, 15, 16, 24, 31, 32, 63)
        for sign in (1, -1)
        for step in (-1, 0)
    ]
    edges = np.array([edge % 2**64 for edge in edges], np.uint64).astype(dtype)
    return np.where(generator.random(shape) < 0.3, generator.choice(edges, shape), values)


def check(function, *arguments, chip, **options):
    plan = tw.plan(tw.fuse(function), *arguments, target=chip, **options)
    results, expected = (
        x if isinstance(x, tuple) else (x,) for x in (plan(*arguments), function(*arguments))
    )
    for number, (result, reference) in enumerate(zip(results, expected, strict=True)):
        np.testing.assert_array_equal(result, reference, strict=True, err_msg=f"result {number}")
    return plan


GROUPS = {
    "sums": lambda a, b: (a + b, a - b, -a, abs(a)),
    "product": lambda a, b: (a * b, a * 3 + 100),
    "order": lambda a, b: (np.maximum(a, b), np.minimum(a, 5), a < b, a <= b, a == b, a.astype(bool)),
    "bits": lambda a, b: (a & b, a ^ b, ~a | 0x55, a & 15),
    "shifts": lambda a, b: (a << 3, a >> 5, a >> (8 * a.itemsize - 1), a << (8 * a.itemsize - 2)),
    "division": lambda a, b: (a // 7, a % 100),
    "choice": lambda a, b: np.where(a > b, a, b >> 1),
}


@pytest.mark.parametrize(("chip", "dtype", "group"), sample([*product(SMALL, INTEGERS, GROUPS)], 30), ids=str)
def test_arithmetic_wraps_as_numpys_does(chip, dtype, group):
    check(GROUPS[group], random_integers(300, dtype), random_integers(300, dtype, 1), chip=chip)


@on_small
@pytest.mark.parametrize("dtype", INTEGERS[:3], ids=str)
def test_narrow_integers_divide_each_other(chip, dtype):
    check(
        lambda a, b: (a // b, a % b), random_integers(2000, dtype), random_integers(2000, dtype, 1), chip=chip
    )


@on_small
@in_each_dtype
def test_conversions(chip, dtype):
    x = random_integers(200, dtype)
    check(lambda x: tuple(x.astype(other) for other in INTEGERS[dtype.itemsize % 2 :: 3]), x, chip=chip)
    floats = tw.fuse(lambda x: (x * x).astype(np.float32), target=chip)(x)
    np.testing.assert_allclose(floats, (x * x).astype(np.float32), rtol=1.2e-7 * (dtype.itemsize == 8))
    assert not np.signbit(floats[floats == 0]).any()
    inside = np.append(
        x.astype(np.float32) * np.float32(0.49), np.float32([0.99, -0.99 * (dtype.kind == "i")])
    )
    check(lambda x: x.astype(dtype), inside, chip=chip)


ROWS = [((5, 700), 1), ((300, 70), 0), ((1, 9000), 1)]


@pytest.mark.parametrize(("chip", "dtype", "rows"), sample([*product(SMALL, INTEGERS, ROWS)], 10), ids=str)
def test_reductions_are_exact(chip, dtype, rows):
    x, axis = random_integers(rows[0], dtype), rows[1]
    check(lambda x: (x.sum(axis), (x > 3).sum(axis)), x, chip=chip)
    check(lambda x: (x.min(axis), x.argmax(axis)), x, chip=chip)


@on_small
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=str)
@pytest.mark.parametrize("axis", [0, 1, None])
def test_argmax_finds_the_first_of_equals_or_the_first_nan(chip, dtype, axis):
    x = np.round(random_floats((70, 333), np.float32)).astype(dtype)
    x[3], x[5, 100:], x[:, 7] = -np.inf, np.nan, np.inf
    check(lambda x: (x.argmax(axis), x.argmin(axis)), x, chip=chip)


@on_small
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_numbers_that_come_with_the_call(chip, dtype):
    x, function = random_integers((4, 50), dtype), lambda x, n, table: x * n + table[2]
    plan = tw.plan(tw.fuse(function), x, 3, x[0], target=chip)
    for n in (3, -1, -70000, 2**31 - 1, -(2**31)):
        np.testing.assert_array_equal(plan(x, n, x[1]), function(x, n, x[1]))


@on_small
def test_the_bits_of_a_float(chip):
    x = random_floats(100, np.float32)
    check(
        lambda x: ((x.view(np.int32) >> 23) & 255, (x.view(np.uint32) & 0xFFFF0000).view(np.float32)),
        x,
        chip=chip,
    )


def quantised(x):
    x = x.astype(np.float32)
    scale = np.maximum(np.abs(x).max(-1, keepdims=True), 1e-12) / 127
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8), scale[..., 0]


@on_small
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_dynamic_quantisation_is_numpys_to_the_last_tie(chip, dtype):
    x = (np.round(random_floats((60, 513), np.float32) * 9) * 3).astype(dtype)
    x[0], x[1:, 0] = 0, 6 * np.arange(100, 159)  # many quotients are now close to a half
    plan = check(quantised, x, chip=chip)
    assert len(plan.kernels) == 1


def test_a_corrected_quotient_is_the_correctly_rounded_one():
    x = random_floats((64, 1024), np.float32) * np.float32(10) ** np.arange(-16, 16).repeat(32).astype("f4")
    x[:, :4], s = [0.0, -0.0, np.inf, np.nan], np.abs(random_floats((64, 1), np.float16, 1))
    s[:3, 0] = 0, np.inf, 2 - 2**-10
    plan = check(lambda x, s: x / (s.astype(np.float32) * np.float32(1.1)), x, s, chip=SMALL[0])
    assert "MulDstAdd" in plan.source()
    np.testing.assert_array_equal(np.signbit(plan(x, s)[3:, 1]), True)


@on_small
def test_dequantisation(chip):
    x, scale = random_integers((9, 200), "int32"), random_floats(200, np.float32)
    plan = tw.plan(tw.fuse(lambda x, s: (x.astype(np.float32) * s).astype(BFLOAT16)), x, scale, target=chip)
    assert_close(plan(x, scale), x * scale.astype(np.float64))


@pytest.mark.parametrize(
    ("function", "lack"),
    [
        (lambda x: x // x, "Tilewright has no Ascend kernel for a division of int32"),
        (lambda x: x << x, "Tilewright has no Ascend kernel for a shift"),
        (lambda x: x.prod(), "Tilewright has no Ascend kernel for prod of int64"),
        (lambda x: x / 2, "ascend950 has no float64 arithmetic.*quotient or a mean of integers"),
    ],
)
def test_a_refusal_says_whether_the_chip_lacks_it_or_we_do(function, lack):
    with pytest.raises(tw.UnsupportedError, match=lack):
        tw.plan(tw.fuse(function), tw.spec(8, np.int32), target="ascend950")


STEPS = [
    *(np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.bitwise_and, np.bitwise_xor),
    *(lambda a, b: a // 9 + b, lambda a, b: (a >> 2) - (b << 1), lambda a, b: np.where(a < b, a, ~b)),
    *(lambda a, b: a - a.max(-1, keepdims=True), lambda a, b: abs(a) % 5 * b),
]


@settings(max_examples=400 if EXHAUSTIVE else 15)
@given(st.data())
def test_random_chains(data):
    steps = data.draw(
        st.lists(st.tuples(st.sampled_from(STEPS), st.sampled_from(INTEGERS)), min_size=1, max_size=3)
    )
    a = random_integers((3, 45), data.draw(st.sampled_from(INTEGERS)))
    b = random_integers(
        data.draw(st.sampled_from([(3, 45), (45,), (3, 1), (1,)])), data.draw(st.sampled_from(INTEGERS)), 1
    )

    def function(a, b):
        for step, dtype in steps:
            a = step(a.astype(dtype), b.astype(dtype))
        return a

    check(function, a, b, chip=data.draw(st.sampled_from(SMALL)))


@on_small
def test_both_words_of_an_int64_come_in_one_copy(chip):
    plan = tw.plan(tw.fuse(lambda x: x > 5), tw.spec(100_000, "int64"), target=chip)
    assert 800_000 < plan.profile().traffic["gm_to_ub"] < 820_000


LONG_ROWS = [((31, 6007), 1), ((3, 401, 150), 1)]


@pytest.mark.parametrize(
    ("chip", "dtype", "rows"), sample([*product(SMALL, ["float16", "int32", "int64"], LONG_ROWS)], 1), ids=str
)
def test_argmax_of_long_rows_reads_them_once(chip, dtype, rows):
    (shape, axis), is_float = rows, dtype == "float16"
    x = np.round(random_floats(shape, np.float32) * 2).astype(dtype) * (1 if is_float else 2**27 + 1)
    x[1, -1], x[2, 333:] = 30000 if is_float else np.iinfo(dtype).max, np.nan if is_float else 0
    plan = check(lambda x: x.argmax(axis), x, chip=chip)
    assert plan.kernels[0].template == "resident" and "segments" in str(plan)
