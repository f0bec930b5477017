"""Traced code means what it means to NumPy: values, shapes and dtypes."""

import copy
import math
import pickle
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from support import BFLOAT16, assert_close, random_floats
from tracing_support import assert_same, check

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 7.0, -100.0, np.inf, -np.inf, np.nan]
ANY_UFUNCS = """add multiply minimum maximum fmin fmax less less_equal greater greater_equal equal not_equal
    logical_and logical_or logical_xor logical_not absolute isnan isinf isfinite divide floor_divide remainder
    fmod square floor ceil trunc"""
NUMBER_UFUNCS = "subtract negative positive sign"
FLOAT_UFUNCS = """sqrt rint copysign reciprocal log2 log10 exp2 tan logaddexp sinh cosh signbit
    arctan arcsin arccos arcsinh arccosh arctanh arctan2 hypot deg2rad rad2deg heaviside logaddexp2"""
BIT_UFUNCS = "bitwise_and bitwise_or bitwise_xor invert left_shift right_shift"


def values_of(dtype):
    if dtype.kind == "f":
        return np.array(FLOAT_VALUES, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([n for n in (0, 1, -1, 2, 7, -7, 100, low, high) if low <= n <= high], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint16", "bool"])
def test_ufuncs(dtype):
    dtype = np.dtype(dtype)
    names = ANY_UFUNCS.split() + (FLOAT_UFUNCS if dtype.kind == "f" else BIT_UFUNCS).split()
    ufuncs = [getattr(np, name) for name in names + NUMBER_UFUNCS.split() * (dtype.kind != "b")]
    x, y = (grid.ravel() for grid in np.meshgrid(values_of(dtype), values_of(dtype)))
    check(lambda x, y: [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs], x, y)


def test_casts_between_all_dtypes():
    dtypes = [np.dtype(name) for name in ["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]]
    arrays = [np.array([0, 1, 2.75, 100, 127]).astype(dtype) for dtype in dtypes]
    check(lambda *arrays: [x.astype(dtype) for x in arrays for dtype in dtypes], *arrays)


def test_promotion():
    arrays = [np.arange(1, 4).astype(name) for name in ["?", "i1", "u1", "i4", "f2", "f4", "f8"]]
    scalars = [2, 2.5, True, np.float32(2), np.float64(2), np.int16(2)]
    check(lambda *arrays: [x * y for x in arrays for y in (*arrays, *scalars)], *arrays)
    check(
        lambda x: [x < 1000, x == -1, np.where(x > 1, x, 0.5), np.clip(x, -5, 300), x**3, np.sqrt(x)],
        arrays[2],
    )


def test_python_scalars_never_widen_bfloat16():
    x = random_floats((3, 8), BFLOAT16)
    results = tw.fuse(lambda x, s: (x * 2.5 + s, np.where(x > 0, x, 0.0), x.mean(-1), x @ x.T, np.exp(x)))(
        x, 0.1
    )
    assert {result.dtype for result in results} == {BFLOAT16}
    assert_close(results[0], x.astype(np.float64) * 2.5 + 0.1)
    assert tw.fuse(np.add)(x, x.astype(np.float16)).dtype == np.float32


def test_16_bit_values_are_rounded_only_at_outputs_and_casts():
    x = np.full((4, 4), 2048, np.float16)
    kept, cast = tw.fuse(lambda x: (((x + 1) - x.mean(0)).sum(1), (x + 1).astype(x.dtype) - x))(x)
    assert (kept == 4).all()
    assert not cast.any()


@pytest.mark.parametrize("dtype", ["float32", "int16", "bool"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((0, 2), False)])
def test_reductions(dtype, axis, keepdims):
    x = (random_floats((3, 20, 5), np.float32) * 2).astype(dtype)
    functions = (np.sum, np.mean, np.var, np.std, np.max, np.min, np.any, np.all)
    check(lambda x: [f(x, axis=axis, keepdims=keepdims) for f in functions], x)


def test_other_spellings_of_reductions():
    def spellings(x):
        return (
            x.std(1, ddof=1),
            x.var(0, ddof=2),
            np.var(x, 0, correction=1),
            abs(x * 50).astype(np.uint8).sum(1),
            np.add.reduce(x),
            x.prod(1),
            np.linalg.norm(x, axis=1),
            x.sum(1, np.float64),
            x.sum(()),
            x.max(0, initial=0.5),
            x[:0].min(0, initial=3),
            np.outer(x[0], x[:, 1]),
        )

    check(spellings, random_floats((3, 5), np.float32))


def test_where_chooses_the_elements():
    def chosen(x, mask):
        options = {"axis": 1, "where": mask}
        return (
            *(f(x, **options) for f in (np.sum, np.prod, np.mean, np.var)),
            *(f(x > 0, **options) for f in (np.sum, np.mean, np.any, np.all)),
            np.std(x, ddof=1, **options),
            np.max(x, initial=-np.inf, **options),
            np.var(x, 1, mean=x.mean(1, keepdims=True)),
            np.divide(1, x, out=np.zeros_like(x, order="C"), where=mask),
        )

    check(chosen, random_floats((3, 6), np.float32), np.arange(18).reshape(3, 6) % 6 < [[0], [3], [6]])


def test_reductions_that_skip_nans():
    x = random_floats((3, 6), np.float32)
    x[0], x[1, 2] = np.nan, np.nan
    functions = (np.nansum, np.nanmean, np.nanvar, np.nanstd, np.nanmax, np.nanmin)
    check(lambda x: [f(x, 1, keepdims=True) for f in functions], x)


def test_composite_functions():
    def composites(x):
        return (
            *(np.hstack([x, x]), np.vstack([x, x[0]]), *np.unstack(x, axis=1), np.atleast_2d(x[0])),
            *(np.roll(x, (1, -5), (0, 1)), np.roll(x, 2), np.diff(x, 2), np.pad(x, ((0, 1), (2, 0)))),
            *(np.tril(x), np.triu(x, 1), np.ptp(x, 1), np.count_nonzero(x > 0, 1), x * np.size(x, 1)),
            *(np.vecdot(x, x[0]), np.linalg.vector_norm(x, axis=1), *np.broadcast_arrays(x, x[0])),
        )

    check(composites, random_floats((3, 4), np.float32))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bqhd,bkhd->bhqk", [(2, 3, 4, 5), (2, 6, 4, 5)]),
        ("...i,...i->...", [(2, 3, 5), (1, 5)]),
        ("...ij,jk", [(2, 3, 5), (5, 4)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("abx,cb->ca", [(2, 3, 6), (4, 3)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum(subscripts, shapes):
    arrays = [random_floats(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
    check(lambda *arrays: [np.einsum(subscripts, *arrays)], *arrays)


def test_empty_axes():
    x = np.zeros((3, 0), np.float32)
    check(lambda x: (x.sum(1), x.mean(1), x.any(1), x.all(1), x + 1, x.max(0), x @ x.T), x)
    with pytest.raises(ValueError, match="empty axis"):
        tw.fuse(lambda x: x.max(1))(x)


def test_views_and_joins():
    def views(x):
        return (
            *(
                x,
                x.T,
                x[1],
                x[..., ::-2],
                x[:, None, 1:],
                x[-1, 0, 2],
                x.reshape(6, -1),
                x.T.ravel(),
                x[:, 5:],
            ),
            *(np.moveaxis(x, 0, -1), np.flip(x, 1), np.squeeze(x[:1]), np.expand_dims(x, (0, -1))),
            *(
                np.tile(x, (2, 1)),
                np.repeat(x, 2, 1),
                np.broadcast_to(x[:1], (4, 3, 4)),
                *np.split(x, [1, 3], -1),
            ),
            *(np.concatenate([x, np.ones((2, 1, 4), np.float32), x], 1), np.stack([x, x], -1), *x),
        )

    check(views, random_floats((2, 3, 4), np.float32))


def test_in_place_updates_of_intermediates():
    def update(x):
        y = x * 2
        y += 1
        np.sqrt(np.abs(y), out=y)
        y[y > 1.5] = 0
        z = np.zeros_like(x)
        z[1:, ::2], z[0] = y[1:, 1::2], 7
        return y, z

    check(update, random_floats((3, 6), np.float32))


def test_in_place_updates_reach_the_names_that_they_reach_in_numpy():
    def update(x):
        y, total = x * 2, x.sum()
        y[:, 1::2] += 1
        y[0] *= 3
        y[1, 2] -= 1
        y[::-1, 0], y[2] = x[:, 1], x[:1]
        alias, before, corner = y.astype(y.dtype, copy=False), total, y[0, 0]
        alias += 1
        total += 1
        y[0, 0] = 7
        y[0, 0] = corner
        row = y[1]
        row /= 2
        return y, before, total, corner, row

    check(update, random_floats((3, 6), np.float32))


def test_an_ordinary_array_may_change_after_its_use():
    def reuses_its_mask(x):
        mask = np.zeros(4)
        first = x + mask
        mask[0] = 5
        return [first + mask]

    check(reuses_its_mask, np.ones(4))


def test_an_array_from_compiled_code_that_changes_after_its_use_is_refused():
    def reuses_its_mask(x):
        mask = np.r_[0.0, 0.0]
        first = x + mask
        mask[0] = 5
        return first + mask

    with pytest.raises(tw.TraceError, match="changed after"):
        tw.fuse(reuses_its_mask)(np.ones(2))


def test_a_captured_tensor_that_needs_a_gradient_is_refused():
    torch = pytest.importorskip("torch")
    weight = torch.full((3,), 2.0, requires_grad=True)
    scale = tw.fuse(lambda x: weight * x)
    with pytest.raises(tw.ArgumentError, match="requires grad"):
        scale(torch.ones(3))
    with torch.no_grad():
        assert scale(torch.ones(3)).tolist() == [2, 2, 2]


def test_records_are_taken_apart_and_other_objects_are_not_returned():
    @dataclass
    class Scaled:
        array: object
        factor: float

    def scale(record, extra, rows, flag):
        y = record.array[rows] * record.factor + extra.shifts["first"]
        return Scaled(-y if flag else y, 1.0)

    x = np.arange(4.0)
    result = tw.fuse(scale)(
        Scaled(x, 2.0), SimpleNamespace(shifts=OrderedDict(first=1)), slice(1, 3), np.True_
    )
    assert (result.array.tolist(), result.factor) == ([-3, -5], 1)
    with pytest.raises(tw.TraceError, match="cannot return a generator"):
        tw.fuse(lambda x: (row for row in x))(x)


def test_scalars_meet_ordinary_arrays():
    table = np.arange(8, dtype=np.float32)

    def rotate(x, base):
        return x * base ** (-table / 8), x + table * base, np.where(table > base, table, base) * x

    fused, x = tw.fuse(rotate), random_floats(8, np.float32)
    for base in (2.0, 5.0):
        assert_same(fused(x, base), rotate(x, base))


def test_a_scalar_whose_type_follows_its_value():
    fused, x = tw.fuse(lambda x, n: x * 2**n), np.arange(4, dtype=np.int8)
    for n in (3, -1, 2):
        assert_same([fused(x, n)], [x * 2**n])
    check(lambda x, limit: [x.clip(1, limit)], x, 300)


def test_our_own_operators_trace():
    x, w = random_floats((4, 8), np.float32), random_floats((8, 8), np.float32)
    inner = tw.fuse(lambda x, scale: x * scale)

    def composed(x, w, scale):
        y = tw.matmul(tw.layer_norm(x, w[0], eps=scale), w, w[1])
        return (
            tw.log_softmax(y),
            inner(tw.contiguous(y.T), scale),
            tw.broadcast_to(y, (2, -1, 8)),
            tw.tile(y, 2),
        )

    check(composed, x, w, 0.5)


def test_arguments_and_results_may_be_nested():
    Pair = namedtuple("Pair", "low high")

    def nested(parameters, *, x, flip=False, name=None):
        scaled = x * parameters["scale"] + parameters["biases"][1]
        return {"pair": Pair(scaled.min(), scaled.max()), "y": [-scaled if flip else scaled], "name": name}

    x = random_floats(5, np.float32)
    result = tw.fuse(nested)({"scale": 2.0, "biases": (x, x)}, x=x, flip=True, name="a")
    assert result["name"] == "a"
    assert_same([result["pair"].high, *result["y"]], [(3 * x).max(), -3 * x])


def test_closure_arrays_are_read_on_each_call():
    weight, x = np.ones(4, np.float32), random_floats(4, np.float32)
    scale = tw.fuse(lambda x: x * weight)
    scale(x)
    weight[:] = 3
    assert_same([scale(x)], [x * 3])


def test_scalars_are_run_time_values(traces):
    @tw.fuse
    def affine(x, scale, shift=0):
        return x * (1 / scale**2) + shift

    x = random_floats(9, np.float32)
    for scale, shift in [(2.0, 1), (0.1, -3), (7.5, 2**40)]:
        assert_same([affine(x, scale, shift=shift)], [x * (1 / scale**2) + shift])
    assert traces() == 1


def test_a_scalar_that_shapes_the_graph_gets_a_trace_per_value():
    def grouped(x, groups, scale):
        assert isinstance(groups, int)
        y = x.reshape(groups, -1).sum(-1)
        return [y / math.sqrt(scale) if scale > 1 else y]

    fused, x = tw.fuse(grouped), random_floats(12, np.float32)
    for arguments in [(2, 4.0), (3, 4.0), (3, 9.0), (2, 0.5), (2, 4.0)]:
        assert_same(fused(x, *arguments), grouped(x, *arguments))
    with pytest.raises(ValueError, match="shaped this plan"):
        tw.plan(fused, x, 2, 4.0)(x, 3, 4.0)


def test_a_plans_scalars_may_change_in_value_and_type():
    x = np.ones(3, np.float32)
    plan = tw.plan(tw.fuse(lambda x, scale, shift: x * scale + shift), x, 2.0, shift=1.0)
    assert [plan(x, 2.5)[0], plan(x, 3)[0], plan(x, 3, shift=-1)[0]] == [3.5, 4, 2]


def test_out_may_be_a_captured_array():
    weight = np.arange(100.0)
    fused = tw.fuse(lambda x: x + weight[::-1])
    for out in (np.empty(100), np.empty(100), weight):
        fused(np.zeros(100), out=out)
    assert weight.tolist() == list(range(100))[::-1]


def test_an_integer_that_does_not_fit_is_refused():
    add = tw.fuse(lambda x, n: x + n)
    assert add(np.ones(2, np.uint8), 200).tolist() == [201, 201]
    with pytest.raises(tw.ArgumentError, match="300 is out of bounds for uint8"):
        add(np.ones(2, np.uint8), 300)


def test_methods_can_be_fused():
    class Scaler:
        factor = 3

        @tw.fuse
        def apply(self, x):
            return x * self.factor

    scaler, x = Scaler(), np.ones(2)
    assert scaler.apply(x).tolist() == tw.plan(scaler.apply, x)(x).tolist() == [3, 3]


def test_torch_code_is_pointed_to_the_backend():
    torch = pytest.importorskip("torch")
    with pytest.raises(tw.TraceError, match=r"torch\.compile"):
        tw.fuse(lambda x: torch.exp(x))(torch.ones(2))


def test_the_copy_module_copies():
    def update(x):
        y, z = copy.copy(x), copy.deepcopy(x)
        y += 1
        return x, y, z

    check(update, np.ones(2))


def test_fused_functions_pickle():
    restored = pickle.loads(pickle.dumps(tw.fuse(np.negative, disable="vf_fusion")))
    assert (restored(np.ones(2)).tolist(), restored.disable) == ([-1, -1], {"vf_fusion"})


def writes_through_a_broadcast(x):
    np.broadcast_to(x, (2, 2, 3))[0] = 1


def assigns_a_dtype(x):
    (x * 2).dtype = np.int32


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.sort(x), "sort cannot be traced"),
        (lambda x: np.fft.fft(x), "fft.fft cannot be traced"),
        (lambda x: x.argsort(), r"\.argsort cannot be traced"),
        (lambda x: x if x.sum() > 0 else -x, "branch on an array's value"),
        (lambda x: math.sqrt(x.sum()), "no value"),
        (lambda x: np.r_[x], "has no data"),
        (lambda x: x[x > 0][0], "number of elements that is not known"),
        (lambda x: x.sum(weights=1), "unexpected keyword argument 'weights'"),
        (lambda x: x.max(where=x > 0), "needs initial="),
        (lambda x: np.einsum("ii", x), "two extents"),
        (lambda x: np.einsum("ijk", x), "do not fit"),
        (lambda x: x * 1j, "complex"),
        (lambda x: x + np.ones(5), "do not broadcast"),
        (lambda x: x[7], "index 7 is out of bounds"),
        (lambda x: tw.copy(x, x), "writes in place"),
        (writes_through_a_broadcast, "read-only"),
        (assigns_a_dtype, r"\.dtype cannot be traced"),
    ],
)
def test_what_cannot_be_traced_points_at_the_users_line(function, message):
    with pytest.raises(tw.Error, match=message) as caught:
        tw.fuse(function)(np.ones((2, 3), np.float32))
    line = function.__code__.co_firstlineno + (function.__name__ != "<lambda>")
    assert f"{__file__}:{line}," in str(caught.value)


def test_products_and_diagonals():
    def function(x, y, n):
        return (
            *(np.inner(x, y), np.tensordot(x, y, ([1, 0], [1, 0])), np.tensordot(x, y.T, 1), np.dot(x, 2)),
            *(np.dot(x, np.stack([y.T, y.T])), np.vdot(x, y), np.kron(x, y[0]), np.cross(x[:, :3], y[:, 1:])),
            *(np.linalg.multi_dot([x[0], y.T, x]), n @ n.T, n[0] @ n.T, np.add.outer(x[0], y)),
            *(np.diag(x), np.diag(x, 2), np.diag(x[0], -1), np.diag(x[0], 2), np.trace(x, -1)),
            *(np.diagonal(x.T), np.einsum("ii->i", x[:, :3]), np.einsum("ii", x[:, 1:])),
        )

    check(
        function,
        random_floats((3, 4), np.float64),
        random_floats((3, 4), np.float64, 1),
        np.eye(2, 3, dtype=int),
    )


def test_more_composite_functions():
    def function(x):
        windows = np.lib.stride_tricks.sliding_window_view
        return (
            *(np.average(x), np.average(x, 1, x[0] ** 2), *np.average(x, weights=x * x, returned=True)),
            *(
                np.isclose(x, x + 1e-9),
                np.isclose(x, 0.1, 0.5, 0.3),
                np.allclose(x, -x),
                np.array_equal(x, x),
            ),
            *(windows(x, (2, 3)), windows(x * 2, 3, -1)[:, ::2].sum(-1), windows(x, (2, 2)).reshape(6, 4)),
            *(np.pad(x, ((0, 7), (9, 2)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
            *(
                np.pad(x, 1, constant_values=((1, 2), (3, 4))),
                np.diff(x, prepend=0),
                np.rot90(x),
                np.flipud(x),
            ),
            *(np.column_stack([x[0], x.T]), np.dstack([x, x]), np.append(x, 1), *np.meshgrid(x[0], x[:, 1])),
            *(np.select([x > 1, x > 0], [x, -x], 5), np.polyval(x[0], x), np.sinc(x), *divmod(x, 0.25)),
            *(
                np.resize(x, (5, 3)),
                x.ravel("F"),
                x.reshape(2, 6, order="F"),
                np.round(x, 1),
                np.float_power(x, 2),
            ),
        )

    check(function, random_floats((3, 4), np.float64))
