"""Tracing rules for reading and writing through an index."""

import operator

import numpy as np

from tilewright.frontends.numpy.storage import Region, Reshaped, Sliced
from tilewright.frontends.numpy.trace import Trace, traces
from tilewright.frontends.numpy.tracer import Operand, Tracer
from tilewright.graph.nodes import MAX_NODES
from tilewright.ir.dtypes import BOOL
from tilewright.ir.errors import AxisError, TraceError, UnsupportedError
from tilewright.ir.layout import Shape

# A loop that has come this far along an axis of which a graph cannot hold every position is refused at once.
_MAX_LONG_WALK = 10_000


def _selection(trace: Trace, shape: Shape, key: object) -> tuple[Region, Shape]:
    """What a basic index selects along each axis, and the shape in which it presents that."""
    items = list(key) if isinstance(key, tuple) else [key]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    ellipses = [position for position, item in enumerate(items) if item is ...]
    if missing < 0 or len(ellipses) > 1:
        raise AxisError(f"the index {key} does not fit an array of rank {len(shape)}")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * missing
    ranges: list[range] = []
    result = []
    for item in items:
        if item is None:
            result.append(1)
            continue
        whole = range(shape[len(ranges)])
        if isinstance(item, slice):
            ranges.append(whole[item])
            result.append(len(ranges[-1]))
        elif isinstance(item, bool) or not isinstance(item, int | np.integer):
            raise TraceError(
                "indexing by an array, a list or a mask cannot be traced: use slices or np.where"
            )
        elif -len(whole) <= (index := operator.index(item)) < len(whole):
            ranges.append(range(whole[index], whole[index] + 1))
            _count_step(trace, len(whole))
        else:
            raise AxisError(f"index {index} is out of bounds for an axis of extent {len(whole)}")
    return tuple(ranges), tuple(result)


def _count_step(trace: Trace, extent: int) -> None:
    trace.long_walk += 2 * extent > MAX_NODES
    if trace.long_walk > _MAX_LONG_WALK:
        raise UnsupportedError(
            f"a loop along an axis of extent {extent:,} cannot fit the {MAX_NODES:,} nodes that a graph may "
            "have: use NumPy's functions on the whole array, or fuse the loop's body"
        )


def _view(trace: Trace, a: Tracer, key: object) -> Tracer:
    region, shape = _selection(trace, a.shape, key)
    part = a.through(Sliced(region), tuple(map(len, region)))
    return part if part.shape == shape else part.through(Reshaped(shape), shape)


@traces("getitem")
def _getitem(trace: Trace, a: Tracer, key: object) -> Tracer:
    view = _view(trace, a, key)
    has_ellipsis = any(item is ... for item in (key if isinstance(key, tuple) else [key]))
    return view if view.ndim or has_ellipsis else view.as_scalar()


@traces("setitem")
def _setitem(trace: Trace, a: Tracer, key: object, value: Operand) -> None:
    if isinstance(key, Tracer | np.ndarray) and key.dtype == BOOL and not trace.lift(value).ndim:
        mask = trace.apply("expand_dims", key, range(key.ndim, a.ndim))
        assign(a, trace.apply("where", mask, trace.converted(value, a.dtype), a))
    else:
        assign(a if a.is_scalar else _view(trace, a, key), value)


def assign(target: Tracer, value: Operand) -> None:
    """`target[...] = value`."""
    trace = target.trace
    if type(value) is Tracer and value.storage is target.storage and value.steps == target.steps:
        return  # as after y[key] += 1
    is_exact = type(value) is Tracer and value.dtype == target.dtype
    new = trace.lift(value) if is_exact else trace.converted(value, target.dtype)
    while new.ndim > target.ndim and len(new) == 1:
        new = new[0]
    target.overwrite(trace.apply("broadcast_to", new, target.shape).node)


@traces("fill")
def _fill(trace: Trace, a: Tracer, value: Operand) -> None:
    assign(a, value)


@traces("copyto")
def _copyto(trace: Trace, dst: Tracer, src: Operand, *, where: Operand = True) -> None:
    assign(dst, src if where is True else trace.apply("where", where, trace.converted(src, dst.dtype), dst))
