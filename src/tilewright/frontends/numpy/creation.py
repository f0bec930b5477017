"""Tracing rules that make arrays of traced values. NumPy itself makes those that are known."""

import math
import operator
from functools import partial

import numpy as np

from tilewright.frontends.numpy.indexing import stepped
from tilewright.frontends.numpy.scalars import Symbol, computed, distance, is_number, pinned
from tilewright.frontends.numpy.trace import MAX_TABLE_SIZE, RULES, Trace, require_traceable, traces
from tilewright.frontends.numpy.tracer import DTypeLike, Integers, Tracer
from tilewright.ir.dtypes import BOOL, FLOAT64, as_dtype
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.layout import as_integer, as_integers
from tilewright.ir.sizes import Size


@traces("copy")
def _copy(trace: Trace, a: Tracer, order: str = "K") -> Tracer:
    result = Tracer(trace, a.node, a.dtype)
    result.storage.is_row_major = order == "C" or (order != "F" and a.is_row_major)
    return result


@traces("array")
def _array(
    trace: Trace,
    object: Tracer,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: str | None = None,
    ndmin: int = 0,
) -> Tracer:
    x = object if dtype is None or as_dtype(dtype) == object.dtype else object.astype(dtype)
    is_in_order = order not in ("C", "F") or (x if order == "C" else x.T).is_contiguous
    if copy is False and (x is not object or is_in_order is False):
        raise ArgumentError(f"{object} cannot be converted without a copy")
    if copy or x.is_scalar or not is_in_order:
        x, source = _copy(trace, x, order or "K"), x
        if not copy and is_in_order is None:
            x.storage.pair_with(source.storage)
    return x if x.ndim >= ndmin else x.reshape((1,) * (ndmin - x.ndim) + x.shape)


@traces("asarray", "asanyarray")
def _asarray(
    trace: Trace,
    a: Tracer,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
) -> Tracer:
    return _array(trace, a, dtype, copy=copy, order=order)


@traces("ascontiguousarray")
def _ascontiguousarray(trace: Trace, a: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    return _array(trace, a, dtype, copy=None, order="C", ndmin=1)


@traces("full")
def _full(trace: Trace, shape: Integers, fill_value: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    filling = fill_value.astype(fill_value.dtype if dtype is None else dtype)
    return trace.apply("broadcast_to", filling, shape).copy()


@traces("full_like")
def _full_like(
    trace: Trace,
    a: Tracer,
    fill_value: Tracer,
    dtype: DTypeLike | None = None,
    *,
    shape: Integers | None = None,
) -> Tracer:
    return _full(trace, a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)


def _filled_like(
    number: int, trace: Trace, a: Tracer, dtype: DTypeLike | None = None, *, shape: Integers | None = None
) -> Tracer:
    return _full_like(trace, a, trace.lift(number), dtype, shape=shape)


RULES.update({f"{name}_like": partial(_filled_like, name == "ones") for name in ("zeros", "ones", "empty")})


def _filled(number: int, trace: Trace, shape: Integers, dtype: DTypeLike | None = None) -> Tracer:
    return _full(trace, shape, trace.lift(number), FLOAT64 if dtype is None else dtype)


RULES.update({name: partial(_filled, name == "ones") for name in ("zeros", "ones", "empty", "ndarray")})


@traces("tri")
def _tri(trace: Trace, N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Tracer:
    return trace.apply("tril", _filled(1, trace, (N, N if M is None else M), dtype), k)


@traces("eye")
def _eye(trace: Trace, N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Tracer:
    return trace.apply("triu", _tri(trace, N, M, k, dtype), k)


RULES["identity"] = lambda trace, n, dtype=float: _eye(trace, n, dtype=dtype)


@traces("arange")
def _arange(trace: Trace, *bounds: int | Symbol, dtype: DTypeLike | None = None) -> Tracer:
    """Of integers, if it is long or moves, as `np.arange(pos, pos + 4)` does. NumPy makes the others."""
    are_integers = all(is_number(x) and isinstance(x, int | np.signedinteger | Size) for x in bounds)
    if not are_integers or not 0 < len(bounds) <= 3 or (len(bounds) == 3 and not bounds[2]):
        raise TraceError("arange can be traced only for integers that do not depend on arrays")
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if (span := distance(start, stop)) is not None:
        count = stepped(0, span, operator.index(step)).extent
    elif type(start) is type(stop) is Symbol:
        count = pinned(computed(len, computed(range, start, stop, step)))
    else:
        count = stepped(as_integer(start), as_integer(stop), operator.index(step)).extent
        if Size not in map(type, bounds) and count <= MAX_TABLE_SIZE:
            raise TraceError("a short arange is for NumPy to make")
    positions = trace.iota(count)
    scaled = positions if pinned(step) == 1 else positions * operator.index(step)
    shifted = scaled if type(start) is int and start == 0 else scaled + start
    return shifted if dtype is None else shifted.astype(dtype)


@traces("view")
def _view(trace: Trace, a: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    if dtype is None or as_dtype(dtype) == a.dtype:
        return a[...]
    dtype = require_traceable(as_dtype(dtype))
    if dtype.itemsize != a.itemsize or dtype == BOOL:
        raise TraceError(
            f"{a.dtype} can be viewed only as an integer or a float of the same width, not {dtype}"
        )
    convert = trace.nodes.cast if a.dtype == BOOL else trace.nodes.bitcast
    bits = Tracer(trace, convert(a.rounded(), dtype), dtype)
    bits.storage.pair_with(a.storage)
    return bits


@traces("resize")
def _resize(trace: Trace, a: Tracer, new_shape: Integers) -> Tracer:
    shape = as_integers("new_shape", new_shape)
    if not a.size:
        return _filled_like(0, trace, a, shape=shape)
    size = math.prod(shape)
    return trace.apply("tile", a.ravel(), -(-size // a.size))[:size].reshape(shape)
