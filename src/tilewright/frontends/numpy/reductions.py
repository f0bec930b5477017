"""Tracing rules for reductions."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewright.frontends.numpy.shapes import one_axis
from tilewright.frontends.numpy.trace import RULES, Trace, require_traceable, traces
from tilewright.frontends.numpy.tracer import Axes, DTypeLike, Operand, Tracer
from tilewright.ir.dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, UINT64, DType, as_dtype, working_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, TraceError
from tilewright.ir.layout import as_axes
from tilewright.ir.ops import Op
from tilewright.ir.sizes import Size


def _result_dtype(op: Op, source: DType) -> DType:
    if source in FLOATS or op in (Op.MAX, Op.MIN):
        return source
    return FLOAT64 if op is Op.MEAN else UINT64 if source.kind == "u" else INT64


def _neutral(op: Op, dtype: DType, initial: Operand | None) -> Operand:
    """What stands in for the elements that `where` excludes."""
    if op not in (Op.MAX, Op.MIN) or dtype == BOOL:
        return op.identity(dtype)
    if initial is None:
        raise ArgumentError(f"{op} with where= needs initial=, for the rows in which nothing is chosen")
    return initial


def _reduce(
    op: Op,
    trace: Trace,
    a: Tracer,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Tracer:
    x = a
    dtype = _result_dtype(op, x.dtype) if dtype is None else require_traceable(as_dtype(dtype))
    if op is Op.MEAN and dtype not in FLOATS:
        raise TraceError(f"a mean in dtype {dtype} cannot be traced: take it in a float type, then convert")
    op = {Op.SUM: Op.MAX, Op.PROD: Op.MIN}.get(op, op) if dtype == BOOL else op
    axes = () if not x.ndim and axis in (0, -1) else as_axes(axis, x.ndim)
    if where is not True:
        mask = trace.apply("broadcast_to", where, x.shape)
        x = trace.apply("where", mask, x, trace.converted(_neutral(op, dtype, initial), dtype))
        if op is Op.MEAN:
            counted = trace.converted(mask, dtype)
            return x.sum(axes, dtype, keepdims=keepdims) / counted.sum(axes, keepdims=keepdims)
    if initial is not None and x.size == 0:
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        result = Tracer(trace, trace.node(initial, dtype, shape), dtype)
    else:
        result = Tracer(trace, trace.nodes.reduce(op, trace.node(x, dtype), axes), dtype)
        if initial is not None:
            result = trace.apply(op.combiner, result, trace.converted(initial, dtype))
    return result if keepdims else result.squeeze(axes)


def _reduce_truth(
    op: Op, trace: Trace, a: Tracer, axis: Axes = None, *, keepdims: bool = False, where: Operand = True
) -> Tracer:
    return _reduce(op, trace, a, axis, BOOL, keepdims=keepdims, where=where)


def _ufunc_reduce(name: str, trace: Trace, array: Tracer, axis: Axes = 0, **options: object) -> Tracer:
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


def _reduce_bits(op: Op, trace: Trace, array: Tracer, axis: Axes = 0, *, keepdims: bool = False) -> Tracer:
    if array.dtype in FLOATS:
        raise ArgumentTypeError(f"{op} takes integers and booleans, not {array.dtype}")
    return _reduce(op, trace, array, axis, array.dtype, keepdims=keepdims)


RULES.update(
    {f"{op}.reduce": partial(_reduce_bits, op) for op in (Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR)}
)


def _position_of(
    op: Op, trace: Trace, a: Tracer, axis: int | None = None, *, keepdims: bool = False
) -> Tracer:
    """That of the first extreme element, or of the first NaN."""
    x, position = one_axis(a, axis)
    x, extent = Tracer(trace, x.rounded(), x.dtype), x.shape[position]
    is_extreme = x == _reduce(op, trace, x, position, keepdims=True)
    positions = trace.iota(extent, INT32 if extent < 2**31 else INT64)
    spread = positions.reshape((extent,) + (1,) * (x.ndim - position - 1))
    candidates = trace.apply(
        "where", is_extreme | (x != x) if x.dtype in FLOATS else is_extreme, spread, extent
    )
    first = candidates.min(position, keepdims=keepdims).astype(INT64)
    return first.reshape((1,) * a.ndim) if keepdims and (axis is None or not a.ndim) else first


RULES.update({"argmax": partial(_position_of, Op.MAX), "argmin": partial(_position_of, Op.MIN)})


def _scan(op: Op, trace: Trace, a: Tracer, axis: int | None = None, dtype: DTypeLike | None = None) -> Tracer:
    x, position = one_axis(a, axis)
    dtype = _result_dtype(op, x.dtype) if dtype is None else require_traceable(as_dtype(dtype))
    op = {Op.SUM: Op.MAX, Op.PROD: Op.MIN}.get(op, op) if dtype == BOOL else op
    return Tracer(trace, trace.nodes.scan(op, trace.node(x, dtype), position), dtype)


def _accumulate(op: Op, trace: Trace, array: Tracer, axis: int = 0, dtype: DTypeLike | None = None) -> Tracer:
    return _scan(op, trace, array, axis, dtype)


RULES.update(dict.fromkeys(("cumsum", "cumulative_sum"), partial(_scan, Op.SUM)))
RULES.update(dict.fromkeys(("cumprod", "cumulative_prod"), partial(_scan, Op.PROD)))
RULES.update(
    {f"{op.combiner.value}.accumulate": partial(_accumulate, op) for op in (Op.SUM, Op.PROD, Op.MAX, Op.MIN)}
)


class Moments(NamedTuple):
    centred: Tracer
    mean: Tracer
    variance: Tracer


def moments(x: Tracer, axis: Axes, where: Operand = True) -> Moments:
    """The corrected two-pass algorithm, whose statistics keep their dims.

    A rounded mean is off by up to an ulp of x, which matters when the spread is small beside it. What it is
    off by is the mean of the deviations, and that comes free in the sweep that squares them. For a constant
    row the correction is exact, so the centred values are exactly 0.
    """
    apply = x.trace.apply
    mean = partial(apply, "mean", axis=axis, keepdims=True, where=where)
    estimate = mean(x)
    deviation = x - estimate
    error = mean(deviation)
    # If the squares overflow, the variance is to be infinite, and not inf - inf.
    excess = apply("minimum", error * error, float(np.finfo(working_dtype(x.dtype)).max))
    variance = apply("maximum", mean(deviation * deviation) - excess, 0)
    # The deviations are rounded too. For a mean that is small beside the spread, that outweighs the gain.
    is_far = estimate * estimate > variance
    # Whether the last sweep takes the deviations over, or makes them again, is for broadcast_cse to say.
    return Moments(x - estimate - error, apply("where", is_far, estimate + error, estimate), variance)


@traces("var")
def _var(
    trace: Trace,
    a: Tracer,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
    where: Operand = True,
    mean: Operand | None = None,
) -> Tracer:
    dtype = _result_dtype(Op.MEAN, a.dtype) if dtype is None else as_dtype(dtype)
    axes = as_axes(axis, a.ndim)
    values = a if dtype == a.dtype else a.astype(dtype)
    if mean is None:
        variance = moments(values, axes, where).variance
    else:
        variance = trace.apply("square", values - mean).mean(axes, dtype, keepdims=True, where=where)
    if (lost := ddof if correction is None else correction) and where is True:
        count = math.prod(a.shape[axis] for axis in axes)
        if type(count) is Size:
            total = trace.converted(count, dtype)
            variance = variance * (total / trace.apply("maximum", total - float(lost), 0))
        else:
            variance = variance * (float(count / (count - lost)) if count > lost else math.inf)
    elif lost:
        counts = trace.apply("ones_like", values).sum(axes, keepdims=True, where=where)
        variance = variance * (counts / trace.apply("maximum", counts - float(lost), 0))
    return variance if keepdims else variance.squeeze(axes)


@traces("std")
def _std(trace: Trace, *args: object, **options: object) -> Tracer:
    return trace.apply("sqrt", trace.apply("var", *args, **options))


@traces("linalg.norm")
def _norm(
    trace: Trace, x: Tracer, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Tracer:
    is_vector_norm = len(as_axes(axis, x.ndim)) == 1
    x = x if x.dtype in FLOATS else x.astype(FLOAT64)
    if ord in (None, "fro") or (is_vector_norm and ord == 2):
        return trace.apply("sqrt", (x * x).sum(axis, keepdims=keepdims))
    if is_vector_norm and ord in (1, math.inf):
        return trace.apply("sum" if ord == 1 else "max", abs(x), axis, keepdims=keepdims)
    raise TraceError(f"linalg.norm with ord={ord!r} over these axes cannot be traced")
