"""Tracing rules for the functions that are short formulas in other traceable ones."""

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright.frontends.numpy.tracer import RULES, Trace, Tracer, traces
from tilewright.ir.dtypes import BOOL
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.layout import as_axes, as_integers, broadcast_shapes


def _along(x: Any, axis: int, key: Any) -> Any:
    return x[(slice(None),) * axis + (key,)]


def _at_least(rank: int, trace: Trace, a: Any) -> Any:
    x = trace.lift(a)
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


RULES.update({"atleast_1d": partial(_at_least, 1), "atleast_2d": partial(_at_least, 2)})
RULES.update({"matrix_transpose": lambda trace, x: x.mT})


@traces("vstack")
def _vstack(trace: Trace, tup: Any) -> Any:
    return np.concatenate([_at_least(2, trace, piece) for piece in tup])


@traces("hstack")
def _hstack(trace: Trace, tup: Any) -> Any:
    pieces = [_at_least(1, trace, piece) for piece in tup]
    return np.concatenate(pieces, min(1, pieces[0].ndim - 1))


@traces("unstack")
def _unstack(trace: Trace, x: Any, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@traces("broadcast_arrays")
def _broadcast_arrays(trace: Trace, *args: Any) -> tuple[Any, ...]:
    arrays = [trace.lift(x) for x in args]
    return tuple(trace.apply("broadcast_to", x, broadcast_shapes(*(x.shape for x in arrays))) for x in arrays)


@traces("roll")
def _roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(trace, a.ravel(), shift, 0).reshape(a.shape)
    for steps, number in np.broadcast(as_integers("shift", shift), as_integers("axis", axis)):
        (position,) = as_axes(number, a.ndim)
        cut = -int(steps) % max(a.shape[position], 1)
        a = np.concatenate(np.split(a, [cut], position)[::-1], position)
    return a


@traces("diff")
def _diff(trace: Trace, a: Any, n: int = 1, axis: int = -1) -> Any:
    (position,) = as_axes(axis, a.ndim)
    for _ in range(n):
        later, earlier = _along(a, position, slice(1, None)), _along(a, position, slice(-1))
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@traces("pad")
def _pad(
    trace: Trace, array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Any:
    if mode != "constant" or trace.lift(constant_values).ndim:
        raise TraceError("pad can be traced only with one constant value")
    for axis, widths in enumerate(np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))):
        shapes = ((*array.shape[:axis], width, *array.shape[axis + 1 :]) for width in widths)
        before, after = (np.full_like(array, constant_values, shape=shape) for shape in shapes)
        array = np.concatenate([before, array, after], axis)
    return array


def _triangle(is_lower: bool, trace: Trace, m: Any, k: Any = 0) -> Any:
    # Positions are floats where that is exact, since every target computes in those.
    rows, columns = (np.arange(extent, dtype=np.float32 if extent < 2**24 else None) for extent in _sides(m))
    excess = trace.lift(columns) - rows[:, None]
    return np.where(excess <= k if is_lower else excess >= k, m, m.dtype.type(0))


def _sides(m: Tracer) -> tuple[int, ...]:
    if m.ndim == 0:
        raise ArgumentError("an array of rank 0 has no triangle")
    return (m.shape * 2)[-2:]


RULES.update({"tril": partial(_triangle, True), "triu": partial(_triangle, False)})


@traces("count_nonzero")
def _count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a != 0, axis, keepdims=keepdims)


@traces("ptp")
def _ptp(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _without_nans(name: str, trace: Trace, a: Any, axis: Any = None, **options: Any) -> Any:
    is_number = a == a
    if name not in ("max", "min"):
        return trace.apply(name, a, axis, where=is_number, **options)
    if a.dtype.kind in "biu":
        return trace.apply(name, a, axis, **options)
    extreme = trace.apply(
        name, np.where(is_number, a, -math.inf if name == "max" else math.inf), axis, **options
    )
    return np.where(np.any(is_number, axis, keepdims=options.get("keepdims", False)), extreme, math.nan)


RULES.update(
    {f"nan{name}": partial(_without_nans, name) for name in ("sum", "mean", "var", "std", "max", "min")}
)


@traces("linalg.vector_norm")
def _vector_norm(trace: Trace, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return trace.apply("linalg.norm", x, None if ord == 2 else ord, axis, keepdims)


@traces("vecdot", "linalg.vecdot")
def _vecdot(trace: Trace, x1: Any, x2: Any, *, axis: int = -1) -> Any:
    a, b = (trace.apply("moveaxis", trace.lift(x), axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentError(f"vecdot needs vectors of one length, not {a.shape[-1]} and {b.shape[-1]}")
    return np.sum(product := a * b, -1, product.dtype)
