"""Tracing rules for the functions that are short formulas in other traceable ones."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np

from tilewright.frontends.numpy.elementwise import common_dtype
from tilewright.frontends.numpy.shapes import along
from tilewright.frontends.numpy.trace import RULES, Trace, require_traceable, traces
from tilewright.frontends.numpy.tracer import Axes, Integers, Operand, Tracer
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.layout import as_axes, as_integers, broadcast_shapes

# Arranging


def _at_least(rank: int, trace: Trace, a: Tracer) -> Tracer:
    return a if a.ndim >= rank else a.reshape((1,) * (rank - a.ndim) + a.shape)


RULES.update({"atleast_1d": partial(_at_least, 1), "atleast_2d": partial(_at_least, 2)})
RULES.update(dict.fromkeys(("matrix_transpose", "linalg.matrix_transpose"), lambda trace, x: x.mT))
RULES.update({"flipud": lambda trace, m: m[::-1], "fliplr": lambda trace, m: m[:, ::-1]})
RULES.update({"isrealobj": lambda *_: True, "iscomplexobj": lambda *_: False})
RULES.update({"vsplit": lambda trace, ary, cuts: trace.apply("split", ary, cuts, 0)})
RULES.update({"hsplit": lambda trace, ary, cuts: trace.apply("split", ary, cuts, min(1, ary.ndim - 1))})


@traces("vstack")
def _vstack(trace: Trace, tup: Iterable[Operand]) -> Tracer:
    return trace.apply("concatenate", [trace.apply("atleast_2d", piece) for piece in tup])


@traces("hstack")
def _hstack(trace: Trace, tup: Iterable[Operand]) -> Tracer:
    pieces = [trace.apply("atleast_1d", piece) for piece in tup]
    return trace.apply("concatenate", pieces, min(1, pieces[0].ndim - 1))


@traces("column_stack")
def _column_stack(trace: Trace, tup: Iterable[Operand]) -> Tracer:
    return _hstack(trace, [x if x.ndim > 1 else x.reshape(x.size, 1) for x in map(trace.lift, tup)])


@traces("dstack")
def _dstack(trace: Trace, tup: Iterable[Operand]) -> Tracer:
    pieces = [trace.apply("atleast_2d", piece) for piece in tup]
    return trace.apply("concatenate", [x if x.ndim > 2 else x[..., None] for x in pieces], 2)


@traces("append")
def _append(trace: Trace, arr: Tracer, values: Tracer, axis: int | None = None) -> Tracer:
    return trace.apply("concatenate", [arr, values], axis)


@traces("unstack")
def _unstack(trace: Trace, x: Tracer, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(trace.apply("moveaxis", x, axis, 0))


@traces("broadcast_arrays")
def _broadcast_arrays(trace: Trace, *args: Operand) -> tuple[Tracer, ...]:
    arrays = [trace.lift(x) for x in args]
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else trace.apply("broadcast_to", x, shape) for x in arrays)


@traces("meshgrid")
def _meshgrid(trace: Trace, *xi: Operand, indexing: str = "xy", sparse: bool = False) -> tuple[Tracer, ...]:
    axes = [*((1, 0) if indexing == "xy" and len(xi) > 1 else (0, 1)), *range(2, len(xi))]
    lines = [
        x.reshape([x.size if axis == own else 1 for axis in range(len(xi))])
        for x, own in zip(map(trace.lift, xi), axes, strict=False)
    ]
    return tuple(x.copy() for x in (lines if sparse else _broadcast_arrays(trace, *lines)))


@traces("rot90")
def _rot90(trace: Trace, m: Tracer, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tracer:
    for _ in range(k % 4):
        m = trace.apply("flip", m, axes[1]).swapaxes(*axes)
    return m[...]


@traces("roll")
def _roll(trace: Trace, a: Tracer, shift: Integers, axis: Axes = None) -> Tracer:
    if axis is None:
        return _roll(trace, a.ravel(), shift, 0).reshape(a.shape)
    shifts = [*map(operator.index, as_integers("shift", shift))]
    for steps, number in np.broadcast(shifts, as_integers("axis", axis)):
        (position,) = as_axes(number, a.ndim)
        extent = a.shape[position]
        cut = -int(steps) if -extent < steps < extent else -int(steps) % max(extent, 1)
        pieces = along(a, position, slice(cut, None)), along(a, position, slice(cut))
        a = trace.apply("concatenate", pieces, position)
    return a


@traces("pad")
def _pad(
    trace: Trace, array: Tracer, pad_width: Integers, mode: str = "constant", *, constant_values: Operand = 0
) -> Tracer:
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2)).tolist()
    if any(type(width) is not int or width < 0 for pair in widths for width in pair):
        raise ArgumentError(f"pad_width must hold integers that are not negative, not {pad_width}")
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TraceError(f"pad in mode {mode!r} cannot be traced")
    fillings = trace.apply("broadcast_to", constant_values, (array.ndim, 2))
    for axis, (before, after) in enumerate(widths):
        extent = array.shape[axis]
        if mode == "constant":
            shapes = [(*array.shape[:axis], n, *array.shape[axis + 1 :]) for n in (before, after)]
            sides = [trace.apply("full", shapes[i], fillings[axis, i], array.dtype) for i in (0, 1)]
        elif extent or not before + after:
            spans = range(-before, 0), range(extent, extent + after)
            sides = [_continuation(array, axis, span, mode) for span in spans]
        else:
            raise ArgumentError(f"an empty axis cannot be padded in mode {mode!r}")
        array = trace.apply("concatenate", [sides[0], array, sides[1]], axis)
    return array


def _continuation(x: Tracer, axis: int, span: range, mode: str) -> Tracer:
    """What lies at these positions beyond one end of an axis."""
    extent = x.shape[axis]
    if not span or mode == "edge" or extent == 1:
        end = slice(0) if not span else slice(1) if span.start < 0 else slice(-1, None)
        return along(x, axis, end).repeat(len(span), axis)
    mirrored = {"wrap": slice(0), "symmetric": slice(None, None, -1), "reflect": slice(-2, 0, -1)}[mode]
    period = x.trace.apply("concatenate", [x, along(x, axis, mirrored)], axis)
    length, pieces = period.shape[axis], []
    for start in range(span.start - span.start % length, span.stop, length):
        pieces.append(along(period, axis, slice(max(span.start - start, 0), span.stop - start)))
    return x.trace.apply("concatenate", pieces, axis)


# Triangles and diagonals


def _triangle(is_lower: bool, trace: Trace, m: Tracer, k: int = 0) -> Tracer:
    if m.ndim == 0:
        raise ArgumentError("an array of rank 0 has no triangle")
    # Positions are floats where that is exact, since every target computes in those.
    sides = (m.shape * 2)[-2:]
    rows, columns = (
        trace.iota(extent, FLOAT32 if all(n < 2**24 for n in sides) else INT64) for extent in sides
    )
    excess = columns - rows[:, None]
    return trace.apply("where", excess <= k if is_lower else excess >= k, m, m.dtype.type(0))


RULES.update({"tril": partial(_triangle, True), "triu": partial(_triangle, False)})


def _on_diagonal(rows: int, columns: int, offset: int) -> slice:
    """Where a diagonal lies among a matrix's elements."""
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    return slice(start, start + count * (columns + 1), columns + 1)


@traces("diagonal")
def _diagonal(trace: Trace, a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    matrices = trace.apply("moveaxis", a, (axis1, axis2), (-2, -1))
    *batch, rows, columns = matrices.shape
    flat = matrices.reshape(*batch, rows * columns)
    if flat.storage is not a.storage:  # NumPy's diagonal is a view in any case
        flat.storage.pair_with(a.storage)
    diagonal = flat[..., _on_diagonal(rows, columns, offset)]
    return trace.apply("broadcast_to", diagonal, diagonal.shape)  # which makes it read-only


@traces("diag")
def _diag(trace: Trace, v: Tracer, k: int = 0) -> Tracer:
    if v.ndim not in (1, 2):
        raise ArgumentError(f"diag takes a vector or a matrix, not shape {list(v.shape)}")
    if v.ndim == 2:
        return _diagonal(trace, v, k)
    padded = _pad(trace, v, (max(k, 0), max(-k, 0)))
    return _triangle(False, trace, _triangle(True, trace, padded, k), k)


@traces("trace")
def _trace(trace: Trace, a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return _diagonal(trace, a, offset, axis1, axis2).sum(-1)


@traces("fill_diagonal")
def _fill_diagonal(trace: Trace, a: Tracer, val: Tracer) -> None:
    if a.ndim != 2:
        raise TraceError("fill_diagonal can be traced only for a matrix")
    positions = trace.iota(min(a.shape))
    a[positions, positions] = trace.apply("resize", val, positions.size)


# Differences and statistics


@traces("diff")
def _diff(
    trace: Trace,
    a: Tracer,
    n: int = 1,
    axis: int = -1,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tracer:
    (position,) = as_axes(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        slab = (*a.shape[:position], 1, *a.shape[position + 1 :])
        pieces = [trace.lift(x) for x in (prepend, a, append) if x is not None]
        a = trace.apply(
            "concatenate", [x if x.ndim else trace.apply("full", slab, x) for x in pieces], position
        )
    for _ in range(n):
        later, earlier = along(a, position, slice(1, None)), along(a, position, slice(-1))
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@traces("count_nonzero")
def _count_nonzero(trace: Trace, a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return (a != 0).sum(axis, keepdims=keepdims)


@traces("ptp")
def _ptp(trace: Trace, a: Tracer, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@traces("average")
def _average(
    trace: Trace,
    a: Tracer,
    axis: Axes = None,
    weights: Operand | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tracer | tuple[Tracer, Tracer]:
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        total = trace.converted(math.prod(a.shape[i] for i in as_axes(axis, a.ndim)), mean.dtype)
    else:
        shares, axes = trace.lift(weights), as_axes(axis, a.ndim)
        if shares.shape != a.shape:
            if axis is None or shares.shape != tuple(a.shape[i] for i in axes):
                raise ArgumentError(
                    f"weights of shape {list(shares.shape)} do not fit axis {axis} of {list(a.shape)}"
                )
            spread = [extent if i in axes else 1 for i, extent in enumerate(a.shape)]
            shares = shares.transpose(np.argsort(axes).tolist()).reshape(spread)
        dtype = common_dtype(trace, a, shares) if a.dtype in FLOATS else FLOAT64
        shares = trace.converted(shares, dtype)
        total = shares.sum(axis, keepdims=keepdims)
        mean = (a * shares).sum(axis, keepdims=keepdims) / total
    return (mean, trace.apply("full", mean.shape, total)) if returned else mean


def _without_nans(name: str, trace: Trace, a: Tracer, axis: Axes = None, **options: object) -> Tracer:
    is_number = a == a
    if name not in ("max", "min"):
        return trace.apply(name, a, axis, where=is_number, **options)
    if a.dtype.kind in "biu":
        return trace.apply(name, a, axis, **options)
    numbers = trace.apply("where", is_number, a, -math.inf if name == "max" else math.inf)
    has_any = is_number.any(axis, keepdims=options.get("keepdims", False))
    return trace.apply("where", has_any, trace.apply(name, numbers, axis, **options), math.nan)


RULES.update(
    {
        f"nan{name}": partial(_without_nans, name)
        for name in ("sum", "prod", "mean", "var", "std", "max", "min")
    }
)


@traces("linalg.vector_norm")
def _vector_norm(
    trace: Trace, x: Tracer, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tracer:
    return trace.apply("linalg.norm", x, None if ord == 2 else ord, axis, keepdims)


# Elementwise

RULES.update({"isposinf": lambda trace, x: x == math.inf, "isneginf": lambda trace, x: x == -math.inf})
RULES.update({"fix": lambda trace, x: trace.apply("trunc", x)})


@traces("real")
def _real(trace: Trace, val: Tracer) -> Tracer:
    require_traceable(val.dtype)
    return val


@traces("isclose")
def _isclose(
    trace: Trace, a: Operand, b: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tracer:
    dtype = common_dtype(trace, a, b, 0.0)
    x, y = (trace.converted(value, dtype).astype(dtype) for value in (a, b))
    is_close = (abs(x - y) <= abs(y) * rtol + atol) & trace.apply("isfinite", y) | (x == y)
    return is_close | (x != x) & (y != y) if equal_nan else is_close


RULES.update({"allclose": lambda trace, *args, **options: trace.apply("isclose", *args, **options).all()})


@traces("array_equal")
def _array_equal(trace: Trace, a1: Tracer, a2: Tracer) -> Tracer | bool:
    return a1.shape == a2.shape and (a1 == a2).all()


@traces("select")
def _select(
    trace: Trace, condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0
) -> Tracer:
    result = trace.converted(default, common_dtype(trace, *choicelist, default))
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = trace.apply("where", condition, choice, result)
    return result


@traces("polyval")
def _polyval(trace: Trace, p: Tracer, x: Tracer) -> Tracer:
    return reduce(lambda total, coefficient: total * x + coefficient, p, trace.apply("zeros_like", x))


@traces("sinc")
def _sinc(trace: Trace, x: Tracer) -> Tracer:
    angle = x * math.pi
    return trace.apply("where", x == 0, 1, trace.apply("sin", angle) / angle)
