"""Gathers and scatters on the simulator and the host model, bit for bit against NumPy."""

from itertools import product

import host_model
import numpy as np
import pytest
from host_model import packages
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, assert_close, random_floats, sample

import tilewright as tw
from tilewright import ascend as asc

SMALL = [asc.chip(x).derive(name=x, vector_cores=3, ub_bytes=48 * 1024) for x in ("ascend950", "ascend910b")]
on_small = pytest.mark.parametrize("chip", SMALL, ids=str)


def values(shape, dtype="float32", seed=0):
    return (random_floats(shape, np.float32, seed) * 40).astype(dtype)


def indices(shape, extent, dtype="int64", seed=0):
    low = -extent * (np.dtype(dtype).kind == "i")
    return np.random.default_rng(seed).integers(low, extent, shape).astype(dtype)


def templates(plan):
    return [kernel.template for kernel in plan.kernels]


def check(function, *arguments, chip, plan=None, **options):
    """Results, and whatever the function writes into its arguments."""
    plan = plan or tw.plan(tw.fuse(function), *arguments, target=chip, **options)
    ours, theirs = ([x.copy(order="K") for x in arguments] for _ in range(2))
    for actual, expected in zip([plan(*ours), *ours], [function(*theirs), *theirs], strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    return plan


def take(table, index):
    return table[index]


def put(table, index, rows):
    table[index] = rows


def along(axis):
    return lambda table, index: np.take_along_axis(table, index, axis)


@on_small
@pytest.mark.parametrize(
    ("width", "dtype"), [(96, BFLOAT16), (33, "int8"), (3500, "float32"), (1, "float64")]
)
def test_an_embedding_is_one_kernel(chip, width, dtype):
    plan = check(take, values((50, width), dtype), indices((2, 13), 50), chip=chip)
    assert templates(plan) == ["gather_rows"]


@on_small
def test_a_gather_between_arithmetic(chip):
    def embedded(words, places, tokens, start):
        x = words[np.minimum(tokens, 39)] + places[start + np.arange(tokens.shape[1])]
        return x / np.sqrt((x * x).mean(-1, keepdims=True))

    args = values((40, 70)), values((64, 70), seed=1), indices((3, 9), 60, "uint8"), np.array(5)
    assert_close(tw.fuse(embedded, target=chip)(*args), embedded(*args))


GATHERS = {
    "of a gather": (lambda x, i: x[i[i]], (9, 20), (9,)),
    "of columns": (lambda x, i: x[:, i], (9, 9), (700,)),
    "in the middle": (lambda x, i: x[:, i], (4, 9, 24), (2, 5)),
    "by two indices": (lambda x, i: x[i, i[::-1]], (9, 9, 3), (30,)),
    "from a reversed table": (lambda x, i: x[::-1, ::-2][i], (9, 20), (7,)),
    "at the maximum": (lambda x, i: np.take_along_axis(x, x.argmax(1, keepdims=True), 1), (9, 50), (1,)),
    "of one row": (lambda x, i: x[i[0]] * 2, (9, 50), (2,)),
    "and its own source": (lambda x, i: (x[i] + x).max(0), (9, 50), (9,)),
    "of a lookup table": (take, (9,), (40, 50)),
}


@on_small
@pytest.mark.parametrize("name", GATHERS)
def test_gathers(chip, name):
    function, shape, index_shape = GATHERS[name]
    check(function, values(shape), indices(index_shape, 9), chip=chip)


SLABS = [
    ((50, 45), (70, 45), 0),
    ((23, 90), (23, 131), 1),
    ((3, 20, 37), (3, 33, 37), 1),
    ((2000, 9), (900, 9), 0),
]
WIDTHS = [("float16", "int32"), ("float32", "int64"), ("uint8", "int64"), ("int64", "int16")]


@pytest.mark.parametrize(("chip", "case", "dtypes"), sample([*product(SMALL, SLABS, WIDTHS)], 14), ids=str)
def test_elements_are_picked_from_slabs(chip, case, dtypes):
    (shape, index_shape, axis), (dtype, index_dtype) = case, dtypes
    index = indices(index_shape, shape[axis], index_dtype)
    plan = check(along(axis), values(shape, dtype), index, chip=chip)
    assert "gather_slab" in templates(plan)
    assert len(plan.kernels) == 1 or dtype in ("uint8", "int64") or shape[axis] > 1000


def paged_write(cache, pages, positions, keys):
    """The cache is [page, head, slot, depth], and the keys [token, head, depth]."""
    cache[pages[positions // 8], :, positions % 8] = keys


@on_small
@pytest.mark.parametrize(("tokens", "template"), [(2, "scatter_ordered"), (70, "scatter_rows")])
def test_a_paged_write_moves_only_its_tokens(chip, tokens, template):
    cache, pages = values((40, 2, 8, 64), BFLOAT16), np.random.default_rng(0).permutation(40).astype(np.int32)
    keys = values((tokens, 2, 64), BFLOAT16, 1)
    plan = check(paged_write, cache, pages, np.arange(5, 5 + tokens), keys, chip=chip)
    assert templates(plan)[-1] == template
    assert keys.nbytes <= plan.profile().traffic["ub_to_gm"] <= keys.nbytes + 32 * tokens


@on_small
@pytest.mark.parametrize("template", ["scatter_rows", "scatter_ordered"])
@pytest.mark.parametrize("width", [(), (21,), (2, 1700)], ids=str)
def test_the_last_pick_of_a_place_wins(chip, template, width):
    count = 20 if len(width) > 1 else 150
    args = values((30, *width)), indices(count, 30, "int32"), values((count, *width), seed=1)
    check(put, *args, chip=chip, template=template)


COMBINED = [
    *product((np.add, np.maximum, np.multiply), ("float32", "float16", BFLOAT16, "int32", "int64", "bool"))
]


@pytest.mark.parametrize(("chip", "case"), sample([*product(SMALL, COMBINED)], 10), ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_are_combined_in_order(chip, case):
    ufunc, dtype = case
    args = values((7, 5), dtype), indices(20, 7), (values((20, 5), seed=1) / 16).astype(dtype)
    check(lambda x, index, rows: ufunc.at(x, index, rows), *args, chip=chip)


@on_small
@pytest.mark.parametrize("bad", [30, -31, 2**32, -(2**63)])
@pytest.mark.parametrize("template", ["gather_rows", "gather_slab", "scatter_rows", "scatter_ordered"])
def test_a_bad_index_sets_the_status_and_a_scatter_writes_nothing(chip, template, bad):
    table, index, is_gather = values(30), indices(200, 30), template.startswith("gather")
    index[[3, 199]] = bad
    args = (table, index) if is_gather else (table, index, values(200))
    plan = tw.plan(tw.fuse(take if is_gather else put), *args, target=chip, template=template)
    with pytest.raises(IndexError, match="out of bounds for an axis of extent 30"):
        plan(*args)
    if not is_gather:  # by the kernel alone, since a plan would put back what it had written
        (kernel,), status = plan.kernels, np.zeros(1, np.int32)
        kernel.launch.run(table.view(np.uint32), args[2].view(np.uint32), index, status)
        assert status[0] and np.array_equal(table, values(30))


def test_a_profile_takes_the_indices_to_be_scattered():
    plan = tw.plan(
        tw.fuse(take), tw.spec((50000, 4096), BFLOAT16), tw.spec(4096, "int64"), target="ascend950"
    )
    at_once_us = 4096 * 8192 / asc.ASCEND950.timing.hbm_tb_per_s / 1e6
    assert at_once_us < plan.profile().time_us < 1.5 * at_once_us
    assert plan.profile(data={"index0": np.zeros(4096)}).time_us < plan.profile().time_us


@on_small
def test_one_kernel_serves_a_range_of_sizes(chip):
    n, table = tw.dim("tokens", min=129, max=256), values((30, 40))
    cases = {
        take: lambda n, make: [table, make(indices, (n,), 30)],
        along(0): lambda n, make: [table, make(indices, (n, 40), 30)],
        put: lambda n, make: [table, make(indices, (n,), 30), make(values, (n, 40))],
    }
    for function, arguments in cases.items():
        specs = arguments(n, lambda fill, shape, *more: tw.spec(shape, fill(1, *more).dtype))
        plan = tw.plan(tw.fuse(function), *specs, target=chip)
        for count in (129, 201, 256):
            check(function, *arguments(count, lambda fill, *rest: fill(*rest)), chip=chip, plan=plan)
        assert "129 <= tokens <= 256" in str(plan)


@on_small
def test_every_template_exports(chip, tmp_path):
    def function(table, index, places):
        written, summed = table.copy(), table.copy()
        written[index] = table[index[::-1]]
        np.add.at(summed, index, written[:1])
        return written, summed, np.take_along_axis(table, places, 0)

    args = values((30, 40)), indices(50, 30), indices((60, 40), 30, "int32")
    plan = tw.plan(tw.fuse(function), *args, target=chip)
    assert {"gather_rows", "gather_slab", "scatter_rows", "scatter_ordered"} <= {*templates(plan)}
    project = host_model.passes(plan.export(tmp_path, args, expected=function(*args)))
    np.full(50, 30).tofile(project / "data" / "input1.bin")
    assert "out of bounds for an axis of extent 30" in host_model.run(project).stdout


@settings(max_examples=300 if EXHAUSTIVE else 20)
@given(st.data())
def test_random_layouts(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 19]), min_size=1, max_size=3))
    table = values(shape, data.draw(st.sampled_from(["uint8", "float16", "int32", "float64"])))
    table = table.transpose(data.draw(st.permutations(range(table.ndim))))
    axis, count = data.draw(st.integers(0, table.ndim - 1)), data.draw(st.sampled_from([1, 7, 140]))
    is_along, writes = data.draw(st.booleans()), data.draw(st.booleans())
    picked = (*table.shape[:axis], count, *table.shape[axis + 1 :])
    dtype = data.draw(st.sampled_from(["int8", "uint16", "int32", "int64"]))
    index = indices(picked if is_along else count, table.shape[axis], dtype)
    rows = np.asarray(values(picked[data.draw(st.integers(0, len(picked))) :], table.dtype, 1))

    def function(table, index, rows):
        if is_along:
            return (np.put_along_axis if writes else np.take_along_axis)(table, index, *[rows] * writes, axis)
        key = (slice(None),) * axis + (index,)
        return put(table, key, rows) if writes else table[key]

    check(function, table, index, rows, chip=data.draw(st.sampled_from(SMALL)))


def test_an_export_checks_an_array_that_is_updated_and_not_returned(tmp_path):
    def write(cache, positions, keys):
        cache[positions] = keys
        return keys * 2

    cache, positions, keys = np.zeros((9, 16), np.float32), np.int32([7, 2]), np.ones((2, 16), np.float32)
    plan = tw.plan(tw.fuse(write), cache, positions, keys, target="ascend950")
    data = plan.export(tmp_path, (cache, positions, keys), expected=keys * 2) / "data"
    for number, expected in enumerate([write(cache, positions, keys), cache]):
        assert (data / f"output{number}.expected.bin").read_bytes() == expected.tobytes()


def add_at(table, index, rows):
    np.add.at(table, index, rows)


OPERATORS = [
    ("gather_rows", "ascend950", take, lambda n: [(30, 40), (n,)]),
    ("gather_slab", "ascend910b", along(0), lambda n: [(30, 40), (n, 40)]),
    ("scatter_rows", "ascend950", put, lambda n: [(30, 40), (n,), (n, 40)]),
    ("scatter_ordered", "ascend910b", add_at, lambda n: [(30, 40), (n,), (n, 40)]),
    ("shared", "ascend950", lambda x: x.sum(), lambda n: [(n, 200)]),
]


@pytest.mark.parametrize("case", sample(OPERATORS, 1), ids=lambda case: case[0])
def test_a_template_exports_as_an_operator_of_any_size(case, tmp_path):
    template, target, function, shapes = case
    tokens, chip = tw.dim("tokens", min=129, max=256), asc.chip(target).derive(name=target, vector_cores=3)
    specs = [tw.spec(shape, "int32" if n == 1 else "float32") for n, shape in enumerate(shapes(tokens))]
    tw.plan(tw.fuse(function), *specs, target=chip, template=template).export(tmp_path, form="operator")
    with packages.serving(tmp_path) as op:
        for count in (129, 250):
            args = [
                indices(x, 30, "int32") if n == 1 else np.rint(values(x)) for n, x in enumerate(shapes(count))
            ]
            result, *status = op(*args).outputs
            assert not np.any(status)
            expected = function(*args)
            np.testing.assert_array_equal(result, args[0] if expected is None else expected)
