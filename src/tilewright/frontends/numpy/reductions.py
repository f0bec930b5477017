"""Tracing rules for reductions."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.frontends.numpy.tracer import RULES, Trace, Tracer, require_traceable, traces
from tilewright.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, DType, as_dtype, working_dtype
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.layout import as_axes
from tilewright.ir.ops import Op


def _result_dtype(op: Op, source: DType) -> DType:
    if source in FLOATS or op in (Op.MAX, Op.MIN):
        return source
    return FLOAT64 if op is Op.MEAN else UINT64 if source.kind == "u" else INT64


def _neutral(op: Op, dtype: DType, initial: Any) -> Any:
    """What stands in for the elements that `where` excludes."""
    if op not in (Op.MAX, Op.MIN) or dtype == BOOL:
        return op.identity(dtype)
    if initial is None:
        raise ArgumentError(f"{op} with where= needs initial=, for the rows in which nothing is chosen")
    return initial


def _reduce(
    op: Op,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = trace.lift(a)
    dtype = _result_dtype(op, x.dtype) if dtype is None else require_traceable(as_dtype(dtype))
    if op is Op.MEAN and dtype not in FLOATS:
        raise TraceError(f"a mean in dtype {dtype} cannot be traced: take it in a float type, then convert")
    op = {Op.SUM: Op.MAX, Op.PROD: Op.MIN}.get(op, op) if dtype == BOOL else op
    axes = as_axes(axis, x.ndim)
    if where is not True:
        mask = trace.apply("broadcast_to", where, x.shape)
        x = trace.apply(
            "where", mask, x, Tracer(trace, trace.node(_neutral(op, dtype, initial), dtype), dtype)
        )
        if op is Op.MEAN:
            counted = Tracer(trace, trace.node(mask, dtype), dtype)
            return x.sum(axes, dtype, keepdims=keepdims) / counted.sum(axes, keepdims=keepdims)
    if initial is not None and x.size == 0:
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        result = Tracer(trace, trace.node(initial, dtype, shape), dtype)
    else:
        result = Tracer(trace, trace.nodes.reduce(op, trace.node(x, dtype), axes), dtype)
        if initial is not None:
            result = trace.apply(op.combiner, result, Tracer(trace, trace.node(initial, dtype), dtype))
    return result if keepdims else result.squeeze(axes)


def _reduce_truth(
    op: Op, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    return _reduce(op, trace, a, axis, BOOL, keepdims=keepdims, where=where)


def _ufunc_reduce(name: str, trace: Trace, array: Any, axis: Any = 0, **options: Any) -> Any:
    return trace.apply(
        name, array, axis, **{key: value for key, value in options.items() if value is not None}
    )


_OPS = {
    "sum": Op.SUM,
    "mean": Op.MEAN,
    "prod": Op.PROD,
    "max": Op.MAX,
    "amax": Op.MAX,
    "min": Op.MIN,
    "amin": Op.MIN,
}
_UFUNCS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "any",
    "logical_and": "all",
}
RULES.update({name: partial(_reduce, op) for name, op in _OPS.items()})
RULES.update({"any": partial(_reduce_truth, Op.MAX), "all": partial(_reduce_truth, Op.MIN)})
RULES.update({f"{ufunc}.reduce": partial(_ufunc_reduce, name) for ufunc, name in _UFUNCS.items()})


class Moments(NamedTuple):
    centred: Any
    mean: Any
    variance: Any


def moments(x: Any, axis: Any, where: Any = True) -> Moments:
    """The corrected two-pass algorithm, whose statistics keep their dims.

    A rounded mean is off by up to an ulp of x, which matters when the spread is small beside it. What it is
    off by is the mean of the deviations, and that comes free in the sweep that squares them. For a constant
    row the correction is exact, so the centred values are exactly 0.
    """
    mean = partial(np.mean, axis=axis, keepdims=True, where=where)
    estimate = mean(x)
    deviation = x - estimate
    error = mean(deviation)
    # If the squares overflow, the variance is to be infinite, and not inf - inf.
    excess = np.minimum(error * error, float(np.finfo(working_dtype(x.dtype)).max))
    variance = np.maximum(mean(deviation * deviation) - excess, 0)
    # The deviations are rounded too. For a mean that is small beside the spread, that outweighs the gain.
    is_far = estimate * estimate > variance
    # Whether the last sweep takes the deviations over, or makes them again, is for broadcast_cse to say.
    return Moments(x - estimate - error, np.where(is_far, estimate + error, estimate), variance)


@traces("var")
def _var(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = None,
    where: Any = True,
    mean: Any = None,
) -> Any:
    x = trace.lift(a)
    dtype = _result_dtype(Op.MEAN, x.dtype) if dtype is None else as_dtype(dtype)
    axes = as_axes(axis, x.ndim)
    values: Any = x if dtype == x.dtype else x.astype(dtype)
    if mean is None:
        variance = moments(values, axes, where).variance
    else:
        variance = np.mean(np.square(values - mean), axes, dtype, keepdims=True, where=where)
    if (lost := ddof if correction is None else correction) and where is True:
        count = math.prod(x.shape[axis] for axis in axes)
        variance = variance * (float(count / (count - lost)) if count > lost else math.inf)
    elif lost:
        counts = np.sum(np.ones_like(values), axes, keepdims=True, where=where)
        variance = variance * (counts / np.maximum(counts - float(lost), 0))
    return variance if keepdims else variance.squeeze(axes)


@traces("std")
def _std(trace: Trace, *args: Any, **options: Any) -> Any:
    return np.sqrt(trace.apply("var", *args, **options))


@traces("linalg.norm")
def _norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    is_vector_norm = len(as_axes(axis, x.ndim)) == 1
    x = x if x.dtype in FLOATS else x.astype(FLOAT64)
    if ord in (None, "fro") or (is_vector_norm and ord == 2):
        return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))
    if is_vector_norm and ord in (1, math.inf):
        return trace.apply("sum" if ord == 1 else "max", abs(x), axis, keepdims=keepdims)
    raise TraceError(f"linalg.norm with ord={ord!r} over these axes cannot be traced")
