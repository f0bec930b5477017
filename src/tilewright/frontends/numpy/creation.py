"""Tracing rules that make arrays of traced values. NumPy itself makes those that are known."""

import math
from functools import partial

from tilewright.frontends.numpy.trace import RULES, Trace, traces
from tilewright.frontends.numpy.tracer import DTypeLike, Integers, Tracer
from tilewright.ir.dtypes import as_dtype
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import as_integers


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


@traces("resize")
def _resize(trace: Trace, a: Tracer, new_shape: Integers) -> Tracer:
    shape = as_integers("new_shape", new_shape)
    if not a.size:
        return _filled_like(0, trace, a, shape=shape)
    size = math.prod(shape)
    return trace.apply("tile", a.ravel(), -(-size // a.size))[:size].reshape(shape)
