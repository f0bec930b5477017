"""What the cube cannot take as it is gets a vector kernel before or after it, and nothing else does."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, exhaustive_only, random_floats

import tilewright as tw
import tilewright.ascend as asc

CHIPS = {name: asc.chip(name).derive(cube_cores=2, vector_cores=2) for name in ("ascend950", "ascend910b")}
DTYPES = [np.dtype("float16"), BFLOAT16, np.dtype("float32")]
on_both_chips = pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)


def floats(*shape, dtype="float16"):
    return random_floats(shape, dtype, seed=len(shape) + sum(shape))


def check(chip, a, b, *bias, **options):
    """The plan, and the kind of core that each of its kernels runs on."""
    plan = tw.plan(tw.matmul, a, b, *bias, target=chip, **options)
    expected = sum((x.astype(np.float64) for x in bias), a.astype(np.float64) @ b.astype(np.float64))
    assert_close(plan(a, b, *bias, out=options.get("out")), expected)
    return plan, " ".join(kernel.launch.program.core for kernel in plan.kernels)


def odd_bytes(array):
    """The same values, with rows an odd number of bytes apart."""
    rows = np.zeros(array.shape[:-1], [("row", array.dtype, array.shape[-1]), ("pad", "u1")])
    rows["row"] = array
    return rows["row"]


A, B = floats(3, 10, 12), floats(3, 12, 9)
STAGED = {
    "a row bias": ((A, B, floats(9)), "cube"),
    "a float32 bias": ((A, B, floats(1, 9, dtype="float32")), "cube"),
    "a scalar bias": ((A, B, floats()), "vector cube"),
    "a strided bias": ((A, B, floats(18)[::2]), "vector cube"),
    "a column bias": ((A, B, floats(10, 1)), "mixed"),
    "a bias for each batch": ((A, B, floats(3, 1, 9)), "mixed"),
    "a full bias": ((A, B, floats(3, 10, 9, dtype=BFLOAT16)), "mixed"),
    "no depth": ((A[..., :0], B[:, :0]), "vector"),
    "no depth and a bias": ((A[..., :0], B[:, :0], floats(9)), "vector"),
    "no depth and a narrower bias": ((floats(10, 0, dtype="float32"), B[:, :0], floats(10, 1)), "vector"),
    "reversed batches": ((A[::-1], B), "cube"),
    "reversed rows": ((A[:, ::-1], B), "vector cube"),
    "repeated rows": ((np.broadcast_to(A[:, :1], A.shape), B), "vector cube"),
    "every other element": (
        (floats(3, 10, 24)[..., ::2], floats(3, 24, 18)[:, ::2, ::2]),
        "vector vector cube",
    ),
    "rows at odd bytes": ((odd_bytes(A), B), "vector cube"),
    "float32 against float16": (
        (floats(3, 10, 12, dtype="float32"), B.swapaxes(1, 2).copy().mT),
        "vector cube",
    ),
    "bfloat16 against float16": ((floats(3, 10, 12, dtype=BFLOAT16), B), "vector vector cube"),
}


@on_both_chips
@pytest.mark.parametrize("name", STAGED)
def test_vector_kernels_are_added_where_needed_and_say_why(chip, name):
    arrays, expected = STAGED[name]
    plan, cores = check(chip, *arrays)
    assert cores == expected
    assert str(plan).count("added because") == cores.count("vector")


def test_only_the_910b_needs_a_bfloat16_bias_widened():
    arrays = [x.astype(BFLOAT16) for x in (A, B, floats(9))]
    assert [check(chip, *arrays)[1] for chip in CHIPS.values()] == ["cube", "vector cube"]


@on_both_chips
def test_an_out_without_contiguous_rows_is_copied_to(chip):
    storage = np.full((3, 10, 18), 7, np.float16)
    assert check(chip, A, B, out=storage[:, ::-1, ::2])[1] == "cube vector"
    assert (storage[..., 1::2] == 7).all()


@on_both_chips
def test_a_shared_operand_is_staged_once(chip):
    a, b = tw.spec((64, 8, 32), "float32"), tw.spec((32, 16), "float16")
    assert tw.plan(tw.matmul, a, b, target=chip).workspace_bytes == 32 * 16 * 4


@on_both_chips
def test_a_forced_template_finds_the_product_before_the_last_kernel(chip):
    arrays = (A, B, floats(10, 1))
    plan, _ = check(chip, *arrays, template="iter_batch")
    assert plan.kernels[0].template == "iter_batch"
    again = tw.plan(tw.matmul, *arrays, target=chip, template=plan.template)
    assert (again.template, again.tiling) == (plan.template, plan.tiling)


@on_both_chips
def test_a_bias_that_the_cube_cannot_add_is_still_rounded_once(chip):
    a, b = np.array([[2048, 1], [0, 0]], np.float16), np.ones((2, 1), np.float16)
    assert tw.matmul(a, b, np.array([[1], [0]], np.float16), target=chip)[0, 0] == 2050


@on_both_chips
def test_a_long_sum_is_cut_into_parts(chip):
    a = np.full((2, 40_000), 0.1, np.float32)
    assert check(chip, a, a.T, floats(2))[1] == "cube cube vector"
    assert check(chip, floats(16_384), floats(2, 16_384, 1))[1] == "cube vector"


@exhaustive_only
@on_both_chips
def test_a_dot_product_of_four_million_terms_keeps_its_accuracy(chip):
    check(chip, np.full(2**22, 0.1, np.float32), np.ones(2**22, np.float32))


@on_both_chips
def test_products_inside_a_fused_function(chip):
    def block(x, weight, bias):
        hidden = np.maximum(x[:, 1:] * 2, 0) @ weight.T[::-1] + bias
        return hidden @ hidden.swapaxes(1, 2)

    arrays = floats(2, 7, 24, dtype="float32"), floats(20, 24), floats(20)
    assert_close(tw.fuse(block, target=chip)(*arrays), block(*(x.astype(np.float64) for x in arrays)))


@st.composite
def views(draw, shape):
    """An array of any dtype and strides that broadcasts to `shape`, whose last two extents it keeps."""
    shape = [
        extent if axis >= len(shape) - 2 else draw(st.sampled_from([extent, 1]))
        for axis, extent in enumerate(shape)
    ]
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    stored = floats(*(shape[axis] * abs(steps[axis]) for axis in order), dtype=draw(st.sampled_from(DTYPES)))
    return stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@settings(max_examples=400 if EXHAUSTIVE else 20)
@given(st.data())
def test_any_dtypes_and_strides(data):
    m, n, k = (data.draw(st.sampled_from(extents)) for extents in ([1, 3, 18], [1, 3, 18], [5, 1, 18, 0]))
    batch = data.draw(st.lists(st.integers(1, 3), max_size=2))
    a, b = data.draw(views([*batch, m, k])), data.draw(views([*batch, k, n]))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    bias = data.draw(st.lists(views([*batch, m, n]) | views([1, n]) | views([m, 1]), max_size=1))
    check(data.draw(st.sampled_from(list(CHIPS.values()))), a, b, *bias)
