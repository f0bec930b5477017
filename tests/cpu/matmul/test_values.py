"""`tw.matmul` against NumPy in float64."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    BFLOAT16,
    EXHAUSTIVE,
    TOLERANCES,
    assert_close,
    fenced,
    outside_cases,
    random_floats,
    sample,
)

import tilewright as tw
from tilewright.cpu.host import Caches
from tilewright.cpu.isa import AVX2, host_isa, runnable_isas

DTYPES = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]
TEMPLATES = ["tiny", "stream", "direct", "packed", "dot"]
# With these, a product of a few hundred rows and columns has every kind of block that a huge one has.
SMALL_CACHES = Caches(2 << 10, 64 << 10, 256 << 10)


def reference(a, b, bias=0.0):
    with np.errstate(invalid="ignore"):
        return a.astype(np.float64) @ b.astype(np.float64) + np.asarray(bias, np.float64)


def whole_numbers(shape, dtype, seed=0):
    """Their sums are exact in any order, so a single lost or doubled term shows."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def assert_exact(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(actual.dtype).astype(np.float64))


def eligible_plans(*operands, **options):
    for template in TEMPLATES:
        try:
            yield tw.plan(tw.matmul, *operands, template=template, **options)
        except ValueError as error:
            assert "not eligible" in str(error)


def laid_out(x, layout, side="end"):
    """The same values in another layout, in memory that ends or starts at a fence."""
    if layout == "dense" or not x.size:
        return fenced(x, side)
    if layout == "transposed":
        return fenced(x.mT, side).mT
    if layout == "batch last":
        return fenced(x.T, side).T
    if layout == "reversed":
        return np.flip(fenced(np.flip(x), side))
    if layout == "padded":
        return fenced(np.concatenate([x, x], axis=-1), side)[..., x.shape[-1] :]
    if layout == "stepped":
        return fenced(np.repeat(x, 2, axis=-1), side)[..., 1::2]
    records = fenced(np.zeros(x.shape, [("pad", np.uint8), ("value", x.dtype)]), side)
    records["value"] = x
    return records["value"]


LAYOUTS = ["dense", "transposed", "batch last", "reversed", "padded", "stepped", "unaligned"]


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((7,), (7,)),
        ((7,), (7, 5)),
        ((5, 7), (7,)),
        ((7,), (2, 3, 7, 5)),
        ((2, 3, 5, 7), (7,)),
        ((2, 1, 3, 1, 5, 7), (4, 1, 2, 7, 6)),
        ((0, 2, 3), (1, 3, 4)),
        ((2, 0), (0, 4)),
        ((0,), (0,)),
        ((3, 200, 0), (0, 300)),
        ((2, 3), (3, 0)),
    ],
)
def test_numpys_shape_rules(a_shape, b_shape):
    a, b = whole_numbers(a_shape, np.float32), whole_numbers(b_shape, np.float32, 1)
    expected = reference(a, b)
    bias = whole_numbers(expected.shape[-1:], np.float32, 2)
    assert tw.matmul(a, b).shape == expected.shape
    assert_exact(tw.matmul(a, b), expected)
    assert_exact(tw.matmul(a, b, bias), expected + bias)


@st.composite
def products(draw, dtypes):
    """(out, a, b) and perhaps a bias, each in any layout, with broadcast and expanded axes."""
    extent = st.one_of(st.integers(1, 9), st.integers(0, 70), st.sampled_from([16, 64, 100, 150]))
    m, n, k = draw(extent), draw(extent), draw(st.one_of(extent, st.just(600)))
    batch = draw(st.lists(st.sampled_from([1, 2, 3, 7]), max_size=3 if m * n * k < 5000 else 1))

    def place(x):
        return laid_out(x, draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from(["start", "end"])))

    def operand(shape, seed):
        stored = [min(extent, 1) if draw(st.integers(0, 4)) == 4 else extent for extent in shape]
        x = place(whole_numbers(stored, draw(st.sampled_from(dtypes)), seed))
        return np.broadcast_to(x, shape)

    operands = [operand([*batch, m, k], 0), operand([*batch, k, n], 1)]
    operands += [operand([*batch, m, n], 2)] if draw(st.booleans()) else []
    return place(
        np.empty([*batch, m, n], tw.plan(tw.matmul, *operands).to_dict()["outputs"][0]["dtype"])
    ), *operands


def check_every_template(out, *operands):
    expected = reference(*operands)
    for plan in eligible_plans(*operands, out=out):
        out[...] = np.nan
        assert_exact(plan(*operands, out=out), expected)


@pytest.mark.parametrize("dtype", DTYPES if EXHAUSTIVE else [DTYPES[0], BFLOAT16], ids=str)
def test_any_layout_on_every_template(dtype, plan_for):
    @settings(max_examples=1000 if EXHAUSTIVE else 120)
    @given(products([dtype]), st.sampled_from([1, 2, 16]), st.sampled_from([SMALL_CACHES, Caches()]))
    def check(arrays, threads, caches):
        plan_for(caches=caches, threads=threads)
        check_every_template(*arrays)

    check()


@settings(max_examples=500 if EXHAUSTIVE else 12)
@given(products(DTYPES))
def test_mixed_dtypes_in_any_layout(arrays):
    out, *operands = arrays
    assert_exact(tw.matmul(*operands, out=out), reference(*operands))


@pytest.mark.parametrize("isa", runnable_isas(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("dtype", sample(DTYPES, 2), ids=str)
def test_every_instruction_set_keeps_inside_ragged_arrays(isa, dtype, plan_for):
    plan_for(isa, SMALL_CACHES)
    for m, n, k, b_layout in ((3, 3, 3, "dense"), (15, 195, 37, "dense"), (15, 195, 37, "transposed")):
        a, b = fenced(whole_numbers((3, m, k), dtype)), laid_out(whole_numbers((3, k, n), dtype, 1), b_layout)
        check_every_template(fenced(np.empty((3, m, n), dtype)), a, b, fenced(whole_numbers(n, dtype, 2)))


@pytest.mark.skipif(not host_isa().looks_up_lanes, reason="only with x86's shuffles")
def test_every_tiny_shape():
    largest = 4 if host_isa().vector_bytes == AVX2.vector_bytes else 8
    for m, k, n in np.ndindex(largest, largest, largest):
        a, b = whole_numbers((19, m + 1, k + 1), np.float32), whole_numbers((19, k + 1, n + 1), np.float32, 1)
        assert_exact(tw.plan(tw.matmul, a, b, template="tiny")(a, b), reference(a, b))


@pytest.mark.parametrize("layout", ["padded", "stepped"])
@pytest.mark.parametrize(("m", "n", "k"), [(3, 3, 3), (30, 70, 20), (2, 7, 9000)])
def test_gaps_in_out_are_left_alone(layout, m, n, k):
    a, b = whole_numbers((5, m, k), np.float32), whole_numbers((5, k, n), np.float32, 1)
    storage = np.full((5, m, 2 * n), 0.5, np.float32)
    out = storage[..., n:] if layout == "padded" else storage[..., 1::2]
    check_every_template(out, a, b)
    assert np.count_nonzero(storage == 0.5) == out.size


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 1, 130, 700), (1, 3, 700, 290)),  # both are shared
        ((450, 1300), (1300, 140)),
        ((3, 9, 1100), (1100, 700)),
        ((3, 20, 9000), (3, 9000, 30)),  # slabs
    ],
)
@pytest.mark.parametrize("dtype", [DTYPES[0], BFLOAT16], ids=str)
def test_products_of_many_blocks(a_shape, b_shape, dtype, plan_for, set_threads):
    set_threads(3)
    a, b = whole_numbers(a_shape, dtype), whole_numbers(b_shape, dtype, 1)
    out = np.empty_like(tw.matmul(a, b))
    for caches, threads in ((Caches(), 3), (SMALL_CACHES, 1)):  # room to hold packed blocks, and none
        plan_for(caches=caches, threads=threads)
        check_every_template(out, a, b, whole_numbers(out.shape[-2:], dtype, 2))


def test_a_broadcast_operand_is_not_repeated_in_memory():
    a, b = whole_numbers((512, 64, 1, 128), np.float32), whole_numbers((64, 128, 128), np.float32, 1)
    plan = tw.plan(tw.matmul, a, b)
    assert plan.workspace_bytes <= tw.get_num_threads() * 2 * b[0].nbytes
    assert_exact(plan(a, b)[::37], reference(a[::37], b))


def test_a_packed_operand_is_not_kept_from_one_call_to_the_next():
    a, b = whole_numbers((40, 30), np.float32), whole_numbers((30, 20), np.float32, 1)
    plan = tw.plan(tw.matmul, a, b, template="packed")
    plan(a, b)
    b += 1
    assert_exact(plan(a, b), reference(a, b))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_values_are_within_the_tolerance(dtype):
    a, b, bias = (random_floats(shape, dtype, i) for i, shape in enumerate([(4, 30, 700), (700, 64), (64,)]))
    result = tw.matmul(a, b, bias)
    assert result.dtype == dtype
    assert_close(result, reference(a, b, bias))


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 2048), (BFLOAT16, 256)])
def test_16_bit_sums_are_rounded_once_with_their_bias(dtype, large):
    a = np.zeros((1, 1500), dtype)
    a[0, 0], a[0, -1] = large, 1  # large + 1 would round back to large
    assert tw.matmul(a, np.ones((1500, 64), dtype), np.ones(64, dtype)).tolist() == [[large + 2] * 64]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 2**25), (2, 20, 2**21)])
def test_accuracy_does_not_decay_with_k(m, n, k, dtype):
    """Equal terms are the worst case: their rounding errors all point one way."""
    a = np.broadcast_to(np.array(0.1, dtype), (m, k))
    b = np.broadcast_to(np.full(n, 1.1, dtype), (k, n))
    expected = np.full((m, n), float(a[0, 0]) * float(b[0, 0]) * k)
    for plan in eligible_plans(a, b):
        np.testing.assert_allclose(plan(a, b), expected, rtol=TOLERANCES[dtype.name] / 2)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_many_small_terms_are_not_lost_beside_a_large_one(dtype):
    """Even 512 of them together are under half of the total's last place."""
    eps, k = float(np.finfo(dtype).eps), 2**17
    terms = np.full(k, 0.45 * eps / 512, dtype)
    terms[0] = 1
    a, b = np.broadcast_to(terms, (130, k)), np.broadcast_to(np.ones(130, dtype), (k, 130))
    np.testing.assert_allclose(tw.matmul(a, b), math.fsum(terms), rtol=20 * eps)


@pytest.mark.parametrize(("m", "n", "k"), [(3, 3, 3), (7, 37, 19), (5, 3400, 600), (3, 5, 9000)])
def test_nan_and_infinity_stay_in_their_rows_and_columns(m, n, k):
    a, b = random_floats((2, m, k), np.float32), random_floats((2, k, n), np.float32, 1)
    a[0, 0, 0], a[0, -1, -1], b[1, 0, -1], b[1, -1, 0] = np.inf, np.nan, -np.inf, np.inf
    b[0, 0, 1] = 0
    for plan in eligible_plans(a, b):
        assert_close(plan(a, b), reference(a, b))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "layout"),
    [
        ((150, 700), (700, 200), "dense"),
        ((3, 1100), (1100, 2500), "dense"),
        ((3, 1100), (1100, 1001), "transposed"),
        ((5, 50000), (50000, 7), "dense"),
        ((9000, 3, 3), (9000, 3, 3), "dense"),
    ],
)
def test_the_thread_count_changes_no_bit(a_shape, b_shape, layout, set_threads):
    a, b = random_floats(a_shape, np.float32), laid_out(random_floats(b_shape, np.float32, 1), layout)
    results = set()
    for threads in (1, 2, 5, 32):
        set_threads(threads)
        results.add(tw.plan(tw.matmul, a, b)(a, b).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("aliased", range(3))
def test_out_may_be_an_input(aliased):
    operands = [whole_numbers((3, 100, 100), np.float32, seed) for seed in range(3)]
    expected = reference(*operands)
    assert_exact(tw.matmul(*operands, out=operands[aliased]), expected)


@pytest.mark.parametrize(
    ("dtypes", "promoted"),
    [
        ((np.float16, np.float32), np.float32),
        ((np.float16, BFLOAT16), np.float32),
        ((np.float32, np.float64), np.float64),
        ((BFLOAT16, BFLOAT16, np.float32), np.float32),
    ],
)
def test_mixed_dtypes_promote(dtypes, promoted):
    operands = [random_floats((16, 16), dtype, seed) for seed, dtype in enumerate(dtypes)]
    result = tw.matmul(*operands)
    assert result.dtype == promoted
    assert_close(result, reference(*operands))


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ((np.ones((2, 3), np.int32), np.ones((3, 2))), TypeError, "a has dtype int32"),
        ((np.ones((2, 3)), np.ones((3, 2), complex)), TypeError, "b has dtype complex128"),
        ((np.ones((2, 3)), np.ones((4, 2))), ValueError, "a has 3 columns and b has 4 rows"),
        ((np.ones((2, 2, 3)), np.ones((3, 3, 2))), ValueError, "do not broadcast"),
        ((np.ones(()), np.ones(3)), ValueError, "rank 1 or more"),
        ((np.ones((2, 3)), np.ones((3, 2)), np.ones(3)), ValueError, r"bias of shape \[3\]"),
    ],
)
def test_bad_operands_are_refused(operands, error, message):
    with pytest.raises(error, match=message) as raised:
        tw.matmul(*operands)
    assert isinstance(raised.value, tw.Error)


@pytest.mark.parametrize(
    "case",
    [case for case in outside_cases("batch_matmul") if EXHAUSTIVE or case["elements"] <= 30_000],
    ids=lambda case: case["id"],
)
def test_outside_case(case):
    pool = random_floats(100_003, BFLOAT16 if case["dtype"] == "bfloat16" else case["dtype"])
    a, b = np.resize(pool, case["a_shape"]), np.resize(pool[:-12][::-1], case["b_shape"])
    operands = [a.mT if case["trans_a"] else a, b.mT if case["trans_b"] else b]
    operands += [] if case["bias_shape"] is None else [np.resize(pool, case["bias_shape"])]
    assert_close(tw.matmul(*operands), reference(*operands))
