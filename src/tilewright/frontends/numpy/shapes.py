"""Tracing rules for views, joining and splitting."""

import itertools
import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from tilewright.frontends.numpy.elementwise import common_dtype
from tilewright.frontends.numpy.storage import (
    Broadcast,
    Reshaped,
    Transposed,
    Windows,
    long_extents,
    view_of,
)
from tilewright.frontends.numpy.trace import RULES, Trace, traces
from tilewright.frontends.numpy.tracer import Axes, DTypeLike, Integers, Operand, Tracer
from tilewright.ir.dtypes import BOOL
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.layout import Layout, as_axes, as_integers
from tilewright.ir.sizes import Size, dims_of, minimum, same

RULES["ndim"] = lambda trace, a: trace.lift(a).ndim


@traces("shape")
def _shape(trace: Trace, a: Tracer) -> tuple[int, ...]:
    return tuple(map(trace.numbers.public, a.shape))


@traces("size")
def _size(trace: Trace, a: Tracer, axis: Axes = None) -> int:
    return math.prod(a.shape[i] for i in as_axes(axis, a.ndim))


def _in_order(a: Tracer, order: str) -> Tracer:
    """The array whose row-major order is this order of `a`."""
    if order not in ("C", "F"):
        raise TraceError(f"order {order!r} cannot be traced: say 'C' or 'F'")
    return a if order == "C" else a.T


@traces("reshape")
def _reshape(
    trace: Trace, a: Tracer, shape: Integers, order: str = "C", *, copy: bool | None = None
) -> Tracer:
    extents = list(as_integers("shape", shape))
    if order != "C":
        return _reshape(trace, _in_order(a, order), extents[::-1], copy=copy).T
    known = math.prod(extent for extent in extents if extent != -1)
    if extents.count(-1) == 1 and known:
        extents[extents.index(-1)] = a.size // known
    if math.prod(extents) != a.size or any(extent < 0 for extent in extents):
        raise ArgumentError(f"an array of shape {list(a.shape)} cannot be reshaped to {shape}")
    step, layout = Reshaped(tuple(extents)), view_of(a.storage.layout, a.steps)
    is_view = same(long_extents(step.shape), long_extents(a.shape)) or (
        layout is not None and layout.reshaped(step.shape) is not None
    )
    if is_view and not copy:
        return a.through(step, step.shape)
    if copy is False and layout is not None:
        raise ArgumentError(
            f"this view of shape {list(a.shape)} cannot be reshaped to {shape} without a copy"
        )
    result = Tracer(trace, step.of_node(trace.nodes, a.node), a.dtype)
    if not copy and (layout is None or dims_of(layout)):
        result.storage.pair_with(a.storage)
    return result


@traces("ravel")
def _ravel(trace: Trace, a: Tracer, order: str = "C") -> Tracer:
    """Unlike a reshape, it copies whatever is not contiguous."""
    x = _in_order(a, order)
    return _reshape(trace, x, x.size, copy=x.is_contiguous is False or None)


@traces("flatten")
def _flatten(trace: Trace, a: Tracer, order: str = "C") -> Tracer:
    return _reshape(trace, _in_order(a, order), a.size, copy=True)


@traces("squeeze")
def _squeeze(trace: Trace, a: Tracer, axis: Axes = None) -> Tracer:
    axes = [i for i, extent in enumerate(a.shape) if extent == 1] if axis is None else as_axes(axis, a.ndim)
    if any(a.shape[i] != 1 for i in axes):
        raise ArgumentError(f"axis {axis} of shape {list(a.shape)} cannot be squeezed: its extent is not 1")
    return _reshape(trace, a, [extent for i, extent in enumerate(a.shape) if i not in axes])


@traces("expand_dims")
def _expand_dims(trace: Trace, a: Tracer, axis: Integers) -> Tracer:
    rank, extents = a.ndim + len(as_integers("axis", axis)), iter(a.shape)
    added = as_axes(axis, rank)
    return _reshape(trace, a, [1 if i in added else next(extents) for i in range(rank)])


@traces("transpose")
def _transpose(trace: Trace, a: Tracer, axes: Axes = None) -> Tracer:
    order = tuple(range(a.ndim)[::-1]) if axes is None else as_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ArgumentError(f"axes {axes} are not a permutation of an array of rank {a.ndim}")
    step = Reshaped(a.shape) if list(order) == sorted(order) else Transposed(order)
    return a.through(step, tuple(a.shape[axis] for axis in order))


@traces("swapaxes")
def _swapaxes(trace: Trace, a: Tracer, axis1: int, axis2: int) -> Tracer:
    (first,), (second,) = as_axes(axis1, a.ndim), as_axes(axis2, a.ndim)
    return _transpose(trace, a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@traces("moveaxis")
def _moveaxis(trace: Trace, a: Tracer, source: Integers, destination: Integers) -> Tracer:
    sources, destinations = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise ArgumentError(f"source {source} and destination {destination} differ in length")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _transpose(trace, a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@traces("broadcast_to")
def _broadcast_to(trace: Trace, array: Tracer, shape: Integers) -> Tracer:
    extents = as_integers("shape", shape)
    if any(extent < 0 for extent in extents):
        raise ArgumentError(f"shape {list(extents)} has a negative extent")
    Layout.dense(array.shape, BOOL).broadcast_to(extents)
    return array.through(Broadcast(extents), extents)


@traces("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(trace: Trace, x: Tracer, window_shape: Integers, axis: Axes = None) -> Tracer:
    extents = as_integers("window_shape", window_shape)
    axes = range(x.ndim) if axis is None else [as_axes(i, x.ndim)[0] for i in as_integers("axis", axis)]
    if len(extents) != len(axes):
        raise ArgumentError(
            f"window_shape {window_shape} does not have one extent for each of axes {[*axes]}"
        )
    for position, extent in zip(axes, extents, strict=True):
        if not 0 <= extent <= x.shape[position]:
            raise ArgumentError(f"a window of {extent} does not fit an axis of extent {x.shape[position]}")
        shape = (*x.shape[:position], x.shape[position] - extent + 1, *x.shape[position + 1 :], extent)
        x = x.through(Windows(position, extent), shape)
    return x


@traces("tile")
def _tile(trace: Trace, A: Tracer, reps: Integers) -> Tracer:
    counts = as_integers("reps", reps)
    pairs = list(itertools.zip_longest(counts[::-1], A.shape[::-1], fillvalue=1))[::-1]
    spaced = A.reshape([n for _, extent in pairs for n in (1, extent)])
    repeated = _broadcast_to(trace, spaced, [n for pair in pairs for n in pair])
    return _reshape(trace, repeated, [*map(math.prod, pairs)], copy=True)


def one_axis(a: Tracer, axis: int | None) -> tuple[Tracer, int]:
    """The array and the axis for a function that flattens it if given no axis, or if it has none."""
    x = a.ravel() if axis is None or not a.ndim else a
    return x, as_axes(0 if axis is None else axis, x.ndim)[0]


@traces("repeat")
def _repeat(trace: Trace, a: Tracer, repeats: Integers, axis: int | None = None) -> Tracer:
    x, position = one_axis(a, axis)
    counts = as_integers("repeats", repeats)
    before, extent, after = x.shape[:position], x.shape[position], x.shape[position + 1 :]
    if len(counts) != 1:
        return trace.apply("take", x, np.repeat(np.arange(extent), counts), position)
    repeated = _broadcast_to(trace, _expand_dims(trace, x, position + 1), (*before, extent, *counts, *after))
    return _reshape(trace, repeated, (*before, extent * counts[0], *after), copy=True)


@traces("flip")
def _flip(trace: Trace, m: Tracer, axis: Axes = None) -> Tracer:
    axes = as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@traces("concatenate")
def _concatenate(
    trace: Trace, arrays: Iterable[Operand], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Tracer:
    pieces = [trace.lift(x) if axis is not None else trace.lift(x).ravel() for x in arrays]
    pieces = pieces if dtype is None else [x.astype(dtype) for x in pieces]
    (position,) = as_axes(axis, pieces[0].ndim)
    if len({(x.ndim, x.shape[:position], x.shape[position + 1 :]) for x in pieces}) > 1:
        shapes = ", ".join(str(list(x.shape)) for x in pieces)
        raise ArgumentError(f"shapes {shapes} cannot be joined: they must agree on every axis but {position}")
    common = common_dtype(trace, *pieces)
    is_exact = all(x.node.dtype == common for x in pieces)
    joined = trace.nodes.concatenate(
        [x.node if is_exact else trace.node(x, common) for x in pieces], position
    )
    return Tracer(trace, joined, common)


@traces("stack")
def _stack(
    trace: Trace, arrays: Iterable[Operand], axis: int = 0, *, dtype: DTypeLike | None = None
) -> Tracer:
    return _concatenate(trace, [_expand_dims(trace, trace.lift(x), axis) for x in arrays], axis, dtype=dtype)


def along(x: Tracer, axis: int, key: object) -> Tracer:
    return x[(slice(None),) * axis + (key,)]


def _split(
    is_even: bool, trace: Trace, ary: Tracer, indices_or_sections: Integers, axis: int = 0
) -> list[Tracer]:
    (position,) = as_axes(axis, ary.ndim)
    extent, cuts = ary.shape[position], list(as_integers("indices_or_sections", indices_or_sections))
    if type(indices_or_sections) is Size or np.ndim(indices_or_sections) == 0:  # type: ignore[arg-type]
        if cuts[0] < 1 or (is_even and extent % cuts[0]):
            raise ArgumentError(f"an axis of extent {extent} cannot be split into {cuts[0]} equal parts")
        share, spare = divmod(extent, cuts[0])
        if is_even:  # so that the parts of a size that binds late have one and the same extent
            extent, spare = share * cuts[0], 0
        cuts = [share * part + minimum(part, spare) for part in range(1, cuts[0])]
    return [along(ary, position, slice(*ends)) for ends in itertools.pairwise([0, *cuts, extent])]


RULES.update({"split": partial(_split, True), "array_split": partial(_split, False)})
