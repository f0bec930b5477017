"""Tracing rules for views, indexing and joining."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.frontends.numpy.elementwise import common_dtype
from tilewright.frontends.numpy.tracer import RULES, Trace, Tracer, traces
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import BOOL
from tilewright.ir.errors import ArgumentError, AxisError, TraceError
from tilewright.ir.layout import Layout, as_axes, as_integers

RULES.update({"shape": lambda trace, a: a.shape, "ndim": lambda trace, a: a.ndim})


@traces("size")
def _size(trace: Trace, a: Tracer, axis: Any = None) -> int:
    return math.prod(a.shape[i] for i in as_axes(axis, a.ndim))


@traces("reshape")
def _reshape(trace: Trace, a: Any, shape: Any, order: str = "C") -> Tracer:
    x, extents = trace.lift(a), list(as_integers("shape", shape))
    if order != "C":
        raise TraceError(f"a reshape in order {order!r} cannot be traced: transpose, then reshape")
    known = math.prod(extent for extent in extents if extent != -1)
    if extents.count(-1) == 1 and known:
        extents[extents.index(-1)] = x.size // known
    if math.prod(extents) != x.size or any(extent < 0 for extent in extents):
        raise ArgumentError(f"an array of shape {list(x.shape)} cannot be reshaped to {shape}")
    return x.view_as(trace.nodes.reshape(x.node, tuple(extents)))


@traces("ravel")
def _ravel(trace: Trace, a: Any) -> Tracer:
    return _reshape(trace, a, trace.lift(a).size)


@traces("flatten")
def _flatten(trace: Trace, a: Any) -> Any:
    return _ravel(trace, a).copy()


@traces("squeeze")
def _squeeze(trace: Trace, a: Tracer, axis: Any = None) -> Tracer:
    axes = [i for i, extent in enumerate(a.shape) if extent == 1] if axis is None else as_axes(axis, a.ndim)
    if any(a.shape[i] != 1 for i in axes):
        raise ArgumentError(f"axis {axis} of shape {list(a.shape)} cannot be squeezed: its extent is not 1")
    return _reshape(trace, a, [extent for i, extent in enumerate(a.shape) if i not in axes])


@traces("expand_dims")
def _expand_dims(trace: Trace, a: Any, axis: Any) -> Tracer:
    x = trace.lift(a)
    rank, extents = x.ndim + len(as_integers("axis", axis)), iter(x.shape)
    added = as_axes(axis, rank)
    return _reshape(trace, x, [1 if i in added else next(extents) for i in range(rank)])


@traces("transpose")
def _transpose(trace: Trace, a: Tracer, axes: Any = None) -> Tracer:
    order = range(a.ndim)[::-1] if axes is None else as_axes(axes, a.ndim)
    if len(order) != a.ndim:
        raise ArgumentError(f"axes {axes} are not a permutation of an array of rank {a.ndim}")
    return a.view_as(trace.nodes.transpose(a.node, order))


@traces("swapaxes")
def _swapaxes(trace: Trace, a: Tracer, axis1: int, axis2: int) -> Tracer:
    (first,), (second,) = as_axes(axis1, a.ndim), as_axes(axis2, a.ndim)
    return _transpose(trace, a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


@traces("moveaxis")
def _moveaxis(trace: Trace, a: Tracer, source: Any, destination: Any) -> Tracer:
    sources, destinations = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(sources) != len(destinations):
        raise ArgumentError(f"source {source} and destination {destination} differ in length")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _transpose(trace, a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@traces("broadcast_to")
def _broadcast_to(trace: Trace, array: Any, shape: Any) -> Tracer:
    x, extents = trace.lift(array), as_integers("shape", shape)
    if any(extent < 0 for extent in extents):
        raise ArgumentError(f"shape {list(extents)} has a negative extent")
    Layout.dense(x.shape, BOOL).broadcast_to(extents)
    return x.view_as(trace.nodes.broadcast(x.node, extents))


@traces("tile")
def _tile(trace: Trace, A: Tracer, reps: Any) -> Any:
    counts = as_integers("reps", reps)
    pairs = list(itertools.zip_longest(counts[::-1], A.shape[::-1], fillvalue=1))[::-1]
    spaced = A.reshape([n for _, extent in pairs for n in (1, extent)])
    return (
        _broadcast_to(trace, spaced, [n for pair in pairs for n in pair])
        .reshape([*map(math.prod, pairs)])
        .copy()
    )


@traces("repeat")
def _repeat(trace: Trace, a: Tracer, repeats: Any, axis: Any = None) -> Any:
    x, (position,) = (_ravel(trace, a), (0,)) if axis is None else (a, as_axes(axis, a.ndim))
    counts = as_integers("repeats", repeats)
    if len(counts) != 1:
        raise TraceError("repeat with a count for each element cannot be traced")
    before, extent, after = x.shape[:position], x.shape[position], x.shape[position + 1 :]
    repeated = _broadcast_to(trace, _expand_dims(trace, x, position + 1), (*before, extent, *counts, *after))
    return repeated.reshape((*before, extent * counts[0], *after)).copy()


@traces("flip")
def _flip(trace: Trace, m: Tracer, axis: Any = None) -> Any:
    axes = as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


def _selection(shape: Sequence[int], key: Any) -> tuple[list[range], list[int]]:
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
        else:
            raise AxisError(f"index {index} is out of bounds for an axis of extent {len(whole)}")
    return ranges, result


@traces("getitem")
def _getitem(trace: Trace, a: Tracer, key: Any) -> Tracer:
    ranges, shape = _selection(a.shape, key)
    node = trace.nodes.reshape(trace.nodes.slice(a.node, ranges), tuple(shape))
    return a.view_as(node) if shape else Tracer(trace, node, a.dtype)  # one element is a scalar


@traces("updated")
def _updated(trace: Trace, a: Tracer, key: Any, value: Any) -> Node:
    """What `a` holds after `a[key] = value`."""
    new = Tracer(trace, trace.node(value, a.dtype), a.dtype)
    if isinstance(key, Tracer | np.ndarray) and key.dtype == BOOL and new.ndim == 0:
        mask = _expand_dims(trace, key, range(key.ndim, a.ndim))
        return trace.node(trace.apply("where", mask, new, a), a.dtype, a.shape)
    ranges, shape = _selection(a.shape, key)
    while new.ndim > len(shape) and len(new) == 1:
        new = new[0]
    patch = trace.nodes.reshape(trace.node(new, a.dtype, tuple(shape)), tuple(map(len, ranges)))
    return _patched(trace.nodes, trace.node(a, a.dtype), ranges, patch, 0) if patch.size else a.node


def _patched(nodes: Nodes, whole: Node, ranges: Sequence[range], patch: Node, axis: int) -> Node:
    """`whole` with `patch` at `ranges`, as concatenations. Axes before `axis` are selected already."""
    if axis == len(ranges):
        return patch
    chosen, extent = ranges[axis], whole.shape[axis]
    if chosen.step < 0:
        chosen, patch = chosen[::-1], nodes.slice_axis(patch, axis, range(len(chosen))[::-1])
    if len(chosen) == 1 or chosen.step == 1:
        inner = _patched(nodes, nodes.slice_axis(whole, axis, chosen), ranges, patch, axis + 1)
        before, after = (
            nodes.slice_axis(whole, axis, r) for r in (range(chosen[0]), range(chosen[-1] + 1, extent))
        )
        return nodes.concatenate([before, inner, after], axis)
    if len(chosen) * chosen.step != extent:
        raise TraceError("assigning to a slice with a step cannot be traced, unless it spans the whole axis")
    # Every n-th element is one column of the axis folded into rows of n.
    before_axis, after_axis = whole.shape[:axis], whole.shape[axis + 1 :]
    folded = nodes.reshape(whole, (*before_axis, len(chosen), chosen.step, *after_axis))
    column = nodes.reshape(patch, (*patch.shape[: axis + 1], 1, *patch.shape[axis + 1 :]))
    selection = [*ranges[: axis + 1], range(chosen.start, chosen.start + 1), *ranges[axis + 1 :]]
    return nodes.reshape(_patched(nodes, folded, selection, column, axis + 1), whole.shape)


@traces("concatenate")
def _concatenate(trace: Trace, arrays: Any, axis: Any = 0) -> Tracer:
    pieces = [_ravel(trace, array) if axis is None else trace.lift(array) for array in arrays]
    (position,) = as_axes(axis, pieces[0].ndim)
    if len({(x.ndim, x.shape[:position], x.shape[position + 1 :]) for x in pieces}) > 1:
        shapes = ", ".join(str(list(x.shape)) for x in pieces)
        raise ArgumentError(f"shapes {shapes} cannot be joined: they must agree on every axis but {position}")
    dtype = common_dtype(trace, *pieces)
    is_exact = all(x.node.dtype == dtype for x in pieces)
    joined = trace.nodes.concatenate([x.node if is_exact else trace.node(x, dtype) for x in pieces], position)
    return Tracer(trace, joined, dtype)


@traces("stack")
def _stack(trace: Trace, arrays: Any, axis: Any = 0) -> Tracer:
    return _concatenate(trace, [_expand_dims(trace, array, axis) for array in arrays], axis)


def _split(is_even: bool, trace: Trace, ary: Tracer, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    (position,) = as_axes(axis, ary.ndim)
    extent, cuts = ary.shape[position], list(as_integers("indices_or_sections", indices_or_sections))
    if np.ndim(indices_or_sections) == 0:
        if cuts[0] < 1 or (is_even and extent % cuts[0]):
            raise ArgumentError(f"an axis of extent {extent} cannot be split into {cuts[0]} equal parts")
        share, spare = divmod(extent, cuts[0])
        cuts = [share * part + min(part, spare) for part in range(1, cuts[0])]
    return [
        ary[(slice(None),) * position + (slice(*ends),)] for ends in itertools.pairwise([0, *cuts, extent])
    ]


RULES.update({"split": partial(_split, True), "array_split": partial(_split, False)})
