"""Tracing rules for reading and writing through an index."""

import operator
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from tilewright.frontends.numpy.masked import UNKNOWN_COUNT, Masked
from tilewright.frontends.numpy.scalars import Symbol, computed, distance, pinned
from tilewright.frontends.numpy.shapes import one_axis
from tilewright.frontends.numpy.storage import Reshaped, Sliced, Span, Window, shape_of, whole
from tilewright.frontends.numpy.trace import RULES, Trace, contents_of, traces
from tilewright.frontends.numpy.tracer import Operand, Tracer, leaves_in
from tilewright.graph.nodes import MAX_NODES, Node
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import ArgumentError, AxisError, BadIndexError, TraceError, UnsupportedError
from tilewright.ir.layout import Shape, as_axes, as_integer, broadcast_shapes
from tilewright.ir.ops import Op
from tilewright.ir.sizes import Size, at_most, same
from tilewright.ir.slices import Slice

# A loop that has come this far along an axis of which a graph cannot hold every position is refused at once.
_MAX_LONG_WALK = 10_000
_ALL = slice(None)


class _Selection(NamedTuple):
    """An index as a view, and then arrays of positions along some of that view's axes."""

    view: Tracer
    axes: list[int]
    indices: list[Tracer]
    first: int  # where NumPy puts the indices' own axes in the result

    @property
    def nodes(self) -> list[Node]:
        return [index.node for index in self.indices]

    @property
    def leading_mask(self) -> Tracer | None:
        """A traced mask that is the only array, and covers the view's first axes."""
        is_mask = len(self.indices) == 1 and self.indices[0].dtype == BOOL and self.axes[0] == 0
        return self.indices[0] if is_mask else None

    @property
    def order(self) -> list[int]:
        """From the axes of a gather, which has the indices' first, to those of NumPy's result."""
        rank = len(self._index_shape)
        others = range(rank, rank + self.view.ndim - len(self.axes))
        return [*others[: self.first], *range(rank), *others[self.first :]]

    @property
    def shape(self) -> Shape:
        others = [extent for axis, extent in enumerate(self.view.shape) if axis not in self.axes]
        return (*others[: self.first], *self._index_shape, *others[self.first :])

    @property
    def _index_shape(self) -> Shape:
        try:
            return broadcast_shapes(*(index.shape for index in self.indices))
        except ArgumentError as error:
            raise BadIndexError(f"the index arrays' {error}") from None


def _item(trace: Trace, item: object) -> object:
    """One entry of an index, with any kind of array as a tracer."""
    if item is None or item is ... or type(item) is slice:
        return item
    if type(item) is not Tracer and isinstance(item, int | np.integer | Size) and not isinstance(item, bool):
        return item
    if any(type(leaf) in (Tracer, Symbol, Size) for leaf in leaves_in(item)):
        array = trace.lift(cast(Operand, item))
    else:
        values = contents_of(item)
        array = trace.known(values if values.size or hasattr(item, "dtype") else values.astype(INT64))
    if array.dtype.kind not in "biu":
        raise BadIndexError(f"an index must be of integers or booleans, not {array.dtype}")
    return array


def _is_mask(item: object) -> bool:
    return type(item) is Tracer and item.dtype == BOOL


def _is_array(item: object) -> bool:
    return type(item) is Tracer and (item.dtype == BOOL or not item.is_scalar)


def _items(a: Tracer, key: object) -> list[object]:
    """The entries of an index, with slices for the axes that it leaves out, after any ellipsis."""
    items = [_item(a.trace, item) for item in (key if isinstance(key, tuple) else [key])]
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not ... for x in items)  # type: ignore[attr-defined]
    ellipses = [position + 1 for position, item in enumerate(items) if item is ...]
    if used > a.ndim or len(ellipses) > 1:
        raise AxisError(f"the index {key} does not fit an array of rank {a.ndim}")
    position = ellipses[0] if ellipses else len(items)
    return [*items[:position], *[_ALL] * (a.ndim - used), *items[position:]]


def _select(a: Tracer, items: list[object]) -> _Selection:
    """A mask counts as one array of positions for each of its axes, and is left for the caller if traced."""
    trace = a.trace
    region: list[Span] = []
    shape: list[int] = []
    axes: list[int] = []
    indices, picks, first = [], [], None
    for position, item in enumerate(items):
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            region.append(_slice(trace, item, a.shape[len(region)]))
            shape.append(region[-1].extent)
        elif item is not ...:
            picks.append(position)
            first = len(shape) if first is None else first
            if type(item) is not Tracer or not _is_array(item):
                region.append(_position(trace, item, a.shape[len(region)]))
                continue
            extents = a.shape[len(region) :][: item.ndim if _is_mask(item) else 1]
            region += whole(extents)
            axes += range(len(shape), len(shape) + max(len(extents), 1))
            shape += extents or [1]
            indices += _positions(item, extents)
    part = a.through(Sliced(tuple(region)), shape_of(tuple(region)))
    view = (
        part
        if part.ndim == len(shape) and same(part.shape, tuple(shape))
        else part.through(Reshaped(tuple(shape)), tuple(shape))
    )
    are_adjacent = bool(picks) and picks[-1] - picks[0] == len(picks) - 1
    return _Selection(view, axes, indices, first if first and are_adjacent else 0)


def _positions(index: Tracer, extents: Shape) -> list[Tracer]:
    if index.dtype == BOOL and index.shape != extents:
        if any(own not in (0, extent) for own, extent in zip(index.shape, extents, strict=True)):
            raise BadIndexError(f"a mask of shape {list(index.shape)} does not fit axes of {list(extents)}")
        return [index.trace.known(np.empty(0, INT64))] * index.ndim  # NumPy lets an empty axis fit any
    if not index.is_known:
        return [index]
    values = index.value("")
    if index.dtype == BOOL:
        return [index.trace.known(positions) for positions in np.atleast_1d(values).nonzero()]
    for extreme in (values.min(), values.max()) if values.size else ():
        if not -extents[0] <= int(extreme) < extents[0]:
            raise BadIndexError(f"index {extreme} is out of bounds for an axis of extent {extents[0]}")
    return [index]


def _position(trace: Trace, index: object, extent: int) -> Span:
    trace.long_walk += at_most(MAX_NODES, 2 * extent)
    if trace.long_walk > _MAX_LONG_WALK:
        raise UnsupportedError(
            f"a loop along an axis of extent {extent:,} cannot fit the {MAX_NODES:,} nodes that a graph may "
            "have: use NumPy's functions on the whole array, or fuse the loop's body"
        )
    if type(index) is Tracer:  # looking it up among the positions checks it, and counts it from the front
        return Window(Slice(0, 1), trace.nodes.gather(trace.nodes.iota(extent, INT64), [0], [index.node]))
    start = computed(
        _from_the_front, index if trace.is_host or type(index) is Size else pinned(index), extent
    )
    return Window(Slice(0, 1), trace.node(start, INT64)) if type(start) is Symbol else Slice(start, 1)  # type: ignore[comparison-overlap]


def _from_the_front(index: int, extent: int) -> int:
    if not -extent <= index < extent:
        raise AxisError(f"index {index} is out of bounds for an axis of extent {extent}")
    return as_integer(index) + extent * int(index < 0)


def _slice(trace: Trace, item: slice, extent: int) -> Span:
    """One whose two ends move is taken to keep its length, as `pos : pos + 1` does."""
    step = 1 if item.step is None else operator.index(item.step)
    if trace.is_host and type(item.start) is Symbol and type(item.stop) is Symbol:
        count = distance(item.start, item.stop)
        if step == 1 and count is not None and count > 0:
            room = computed(operator.sub, extent, item.stop)
            if item.start >= 0 and room >= 0:  # type: ignore[operator]
                return Window(Slice(0, count), trace.node(item.start, INT64))
        chosen = computed(_chosen, item.start, item.stop, step, extent)
        if count := pinned(computed(len, chosen)):
            return Window(Slice(0, count, step), trace.node(computed(operator.getitem, chosen, 0), INT64))
        return Slice(0, 0)
    if not step:
        raise ArgumentError("a slice's step cannot be zero")
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(bound: object, default: int) -> int:
        if bound is None:
            return default
        position = as_integer(bound)
        position += extent * int(position < 0)
        return lowest if position < lowest else highest if position > highest else position

    first, last = (lowest, highest) if step > 0 else (highest, lowest)
    return stepped(clamped(item.start, first), clamped(item.stop, last), step)


def stepped(start: int, stop: int, step: int) -> Slice:
    """As `range`."""
    distance = (stop - start) * (1 if step > 0 else -1)
    return Slice(start, (distance + abs(step) - 1) // abs(step), step) if distance > 0 else Slice(0, 0)


def _chosen(start: int, stop: int, step: int, extent: int) -> range:
    return range(extent)[start:stop:step]


def _refuse_masks(selection: _Selection) -> None:
    if masks := [index for index in selection.indices if index.dtype == BOOL]:
        masks[0].trace.demand_values(masks, TraceError(UNKNOWN_COUNT))


@traces("getitem")
def _getitem(trace: Trace, a: Tracer, key: object) -> Tracer | Masked:
    selection = _select(a, items := _items(a, key))
    result = view = selection.view
    if (mask := selection.leading_mask) is not None and not trace.paths_behind([mask]):
        return Masked(view.copy(), mask.copy())
    if selection.axes:
        _refuse_masks(selection)
        order = selection.order
        picked = trace.nodes.gather(view.node, selection.axes, selection.nodes)
        result = Tracer(trace, trace.nodes.transpose(picked, order), a.dtype)
        is_plain = selection.first == 0 and all(x.is_row_major for x in (a, *selection.indices))
        result.storage.is_row_major = is_plain
    return result if result.ndim or any(item is ... for item in items) else result.as_scalar()


@traces("setitem")
def _setitem(trace: Trace, a: Tracer, key: object, value: Any) -> None:
    if a.is_scalar:
        return assign(a, value)
    selection = _select(a, _items(a, key))
    view, axes, indices, first = selection
    if not axes:
        return assign(view, value)
    if type(value) is Masked and (leading := selection.leading_mask) is not None:
        target = Masked(view, leading)
        return assign(
            view, trace.apply("where", target.spread_mask, _assigned(target.beside(value), a), view)
        )
    new = _assigned(value, a)
    if len(indices) == 1 and (mask := indices[0]).dtype == BOOL:
        # What does not vary along the picked elements is the same however many they are.
        trailing = view.ndim - axes[-1] - 1 if first == axes[0] else 0
        if not any(extent != 1 for extent in new.shape[: max(new.ndim - trailing, 0)]):
            row = new.reshape(new.shape[max(new.ndim - trailing, 0) :])
            spread = mask.reshape(mask.shape + (1,) * (view.ndim - axes[-1] - 1))
            return assign(view, trace.apply("where", spread, row, view))
    return _scatter(selection, new, None)


def _scatter(selection: _Selection, values: Tracer, combiner: Op | None) -> None:
    _refuse_masks(selection)
    view, order = selection.view, selection.order
    nodes = view.trace.nodes
    spread = nodes.cast(_fitted(values, selection.shape), view.node.dtype)
    picked = nodes.transpose(spread, [order.index(axis) for axis in range(len(order))])
    view.overwrite(nodes.scatter(view.node, selection.axes, selection.nodes, picked, combiner))


def _assigned(value: Operand, target: Tracer) -> Tracer:
    is_exact = type(value) is Tracer and value.dtype == target.dtype
    return target.trace.lift(value) if is_exact else target.trace.converted(value, target.dtype)


def _fitted(value: Tracer, shape: Shape) -> Node:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value.trace.apply("reshape", value, value.shape[1:])
    return value.trace.apply("broadcast_to", value, shape).node


def assign(target: Tracer, value: Operand) -> None:
    """`target[...] = value`."""
    is_in_place = type(value) is Tracer and value.storage is target.storage and value.steps == target.steps
    if not is_in_place:  # which it is after y[key] += 1
        target.overwrite(_fitted(_assigned(value, target), target.shape))


def _at(name: str, combiner: Op, trace: Trace, a: Tracer, indices: object, b: Operand) -> None:
    selection = _select(a, _items(a, indices))
    if not selection.axes:
        return assign(selection.view, trace.apply(name, selection.view, b))
    if a.dtype.kind in "biu" and not np.can_cast(trace.lift(b).dtype, INT64, "same_kind"):
        raise TraceError(f"{name}.at of floats into {a.dtype} cannot be traced: convert one of the two")
    values = _assigned(b, a)
    if a.dtype == BOOL:
        combiner = Op.AND if combiner in (Op.MULTIPLY, Op.MINIMUM) else Op.OR
    return _scatter(selection, -values if name == "subtract" else values, combiner)


RULES.update(
    {f"{op.value}.at": partial(_at, op.value, op) for op in (Op.ADD, Op.MULTIPLY, Op.MAXIMUM, Op.MINIMUM)}
)
RULES["subtract.at"] = partial(_at, "subtract", Op.ADD)


@traces("fill")
def _fill(trace: Trace, a: Tracer, value: Operand) -> None:
    assign(a, value)


@traces("copyto")
def _copyto(trace: Trace, dst: Tracer, src: Operand, *, where: Operand = True) -> None:
    assign(dst, src if where is True else trace.apply("where", where, _assigned(src, dst), dst))


def _in_mode(indices: Tracer, extent: int, mode: str) -> Tracer:
    positions = indices.astype(INT64) if indices.dtype == BOOL or mode != "raise" else indices[...]
    if mode not in ("raise", "wrap", "clip"):
        raise ArgumentError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return (
        positions
        if mode == "raise"
        else positions % extent
        if mode == "wrap"
        else positions.clip(0, extent - 1)
    )


@traces("take")
def _take(
    trace: Trace, a: Tracer, indices: Tracer, axis: int | None = None, *, mode: str = "raise"
) -> Tracer:
    x, position = one_axis(a, axis)
    taken = x[(_ALL,) * position + (_in_mode(indices, x.shape[position], mode),)]
    return taken.copy()


@traces("put")
def _put(trace: Trace, a: Tracer, ind: Tracer, v: Tracer, mode: str = "raise") -> None:
    positions = _in_mode(ind, a.size, mode).ravel()
    flat = Tracer(trace, trace.nodes.reshape(a.node, (a.size,)), a.dtype)
    flat[positions] = trace.apply("resize", v, positions.size)
    a.overwrite(trace.nodes.reshape(flat.node, a.shape))


def _along_axis(arr: Tracer, indices: Tracer, axis: int) -> tuple[Tracer, ...]:
    """The index that takes `indices` along one axis, and each element's own position along the others."""
    (position,) = as_axes(axis, arr.ndim)
    if indices.ndim != arr.ndim:
        raise ArgumentError(f"indices of rank {indices.ndim} do not fit an array of rank {arr.ndim}")
    return tuple(
        indices if i == position else arr.trace.iota(extent).reshape((extent,) + (1,) * (arr.ndim - i - 1))
        for i, extent in enumerate(arr.shape)
    )


@traces("take_along_axis")
def _take_along_axis(trace: Trace, arr: Tracer, indices: Tracer, axis: int | None = -1) -> Tracer:
    return arr.ravel()[indices] if axis is None else arr[_along_axis(arr, indices, axis)]


@traces("put_along_axis")
def _put_along_axis(trace: Trace, arr: Tracer, indices: Tracer, values: Operand, axis: int | None) -> None:
    if axis is None:
        _put(trace, arr, indices, trace.apply("broadcast_to", values, indices.shape))
    else:
        arr[_along_axis(arr, indices, axis)] = values
