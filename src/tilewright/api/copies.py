"""The operators that only move bits. Each describes a pair of views and lowers to a `Copy`."""

from collections.abc import Iterable, Sequence
from operator import mul
from typing import Any, cast

import numpy as np

from tilewright.api.dispatch import CAPTURE, Operator
from tilewright.compiler.request import Request
from tilewright.compiler.targets import Target, backend_for
from tilewright.ir.copy import METADATA_NAMES, Copy, MetadataCopy, copy_of_views
from tilewright.ir.dtypes import INT32, INT64, DType, as_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout, Shape, as_integers
from tilewright.ir.program import Buffer, Draft, Program, Role
from tilewright.ir.view import View
from tilewright.passes.aliasing import add_aliased_copy, read_first, set_aside
from tilewright.runtime.arrays import Array, npu_of

_DST, _SRC = 0, 1  # the buffer numbers of `copy`'s and `view_copy`'s first two arrays


def broadcast_to(x: Array, shape: int | Sequence[int], *, out: Array = None, target: Target = "cpu") -> Array:
    """`x` repeated to fill `shape`, as a dense array and not a view. An extent of -1 keeps `x`'s."""
    return _BROADCAST_TO(
        (x,), shape if type(shape) is tuple else as_integers("shape", shape), (), out, target
    )


def tile(x: Array, reps: int | Sequence[int], *, out: Array = None, target: Target = "cpu") -> Array:
    """`x` repeated `reps[i]` times along axis i, as by `numpy.tile`."""
    return _TILE((x,), as_integers("reps", reps), (), out, target)


def contiguous(x: Array, *, out: Array = None, target: Target = "cpu") -> Array:
    """A dense, row-major copy of `x`."""
    return _CONTIGUOUS((x,), (), (), out, target)


def copy(dst: Array, src: Array, *, target: Target = "cpu") -> Array:
    """Write `src`, broadcast, into the view `dst` of the same dtype, and return `dst`."""
    return _COPY((dst, src), (), (), None, target)


def view_copy(
    dst: Array,
    dst_size: Any,
    dst_stride: Any,
    dst_storage_offset: Any,
    src: Array,
    src_size: Any,
    src_stride: Any,
    src_storage_offset: Any,
    *,
    out: Array = None,
    device_metadata: bool = False,
    target: Target = "cpu",
) -> Array:
    """Copy a view of the dense storage `src` into a view of the dense storage `dst`. Units are elements.

    Updates and returns `dst`; or, given `out`, leaves `dst` alone and returns `out`, which then holds
    `dst`'s contents with the view written. With `device_metadata`, the plan does not depend on the
    sizes, strides and offsets: its kernel reads them when it runs.
    """
    metadata = (dst_size, dst_stride, dst_storage_offset, src_size, src_stride, src_storage_offset)
    index_dtype = _index_dtype(metadata)
    # The host can read them now, and a direct call has no plan to keep general.
    if device_metadata and (target is CAPTURE or not backend_for(target, npu_of([dst, src])).is_host):
        arrays = [_as_index_array(*x, index_dtype) for x in zip(METADATA_NAMES, metadata, strict=True)]
        return _METADATA_COPY((dst, src, *arrays), (), (), out, target)
    return _VIEW_COPY((dst, src), tuple(map(as_integers, METADATA_NAMES, metadata)), (), out, target)


def _is_array(values: Any) -> bool:
    return hasattr(values, "dtype") and values.ndim > 0


def _index_dtype(metadata: Sequence[Any]) -> DType:
    """The one dtype of those metadata that are arrays. Numbers and sequences of them go with either."""
    arrays = [values for values in metadata if _is_array(values)]
    if not arrays:
        return INT64
    first, *others = (as_dtype(array.dtype) for array in arrays)
    if first not in (INT32, INT64) or any(dtype != first for dtype in others):
        named = zip(METADATA_NAMES, metadata, strict=True)
        found = ", ".join(f"{name} is {values.dtype}" for name, values in named if _is_array(values))
        raise ArgumentTypeError(f"metadata arrays must be all int32 or all int64, but {found}")
    return first


def _as_index_array(name: str, values: Any, dtype: DType) -> Array:
    if _is_array(values) or isinstance(values, Layout):
        return values
    try:
        return np.array(as_integers(name, values), dtype)
    except OverflowError:
        raise ArgumentError(f"{name} {values} does not fit {dtype}, the type of the metadata") from None


def _lower_broadcast_to(request: Request) -> Program:
    (x,) = request.inputs
    return _materialise(request, x.broadcast_to(_broadcast_shape(x.shape, request.statics), "x"))


def _broadcast_shape(own: Shape, given: Any) -> Shape:
    wanted = as_integers("shape", given)
    kept = (-1,) * (len(wanted) - len(own)) + own
    shape = tuple(mine if extent == -1 else extent for extent, mine in zip(wanted, kept, strict=False))
    if any(extent < 0 for extent in shape):
        raise ArgumentError(f"shape {wanted} has a negative extent; -1 can only keep one that x has")
    return shape


def _lower_contiguous(request: Request) -> Program:
    return _materialise(request, request.inputs[0])


def _materialise(request: Request, view: Layout) -> Program:
    """A program whose result holds this view of its one input."""
    draft = request.start_program(Layout.dense(view.shape, view.dtype))
    _add_copy(draft, request, _between(draft.whole(*draft.results), View(0, *view)))
    return draft.finish()


def _lower_tile(request: Request) -> Program:
    """Each axis of the result is split in two, (repeat, position), and x is broadcast along the first."""
    (x,) = request.inputs
    reps = cast(Shape, request.statics)
    if any(count < 0 for count in reps):
        raise ArgumentError(f"reps {list(reps)} has a negative count")
    x = x.broadcast_to((1,) * (len(reps) - x.ndim) + x.shape)
    reps = (1,) * (x.ndim - len(reps)) + reps
    draft = request.start_program(Layout.dense(tuple(map(mul, reps, x.shape)), x.dtype))
    result, shape = draft.whole(*draft.results), _alternate(reps, x.shape)
    dst = result._replace(shape=shape, strides=_alternate(map(mul, x.shape, result.strides), result.strides))
    src = View(0, shape, _alternate((0,) * x.ndim, x.strides), x.dtype)
    _add_copy(draft, request, _between(dst, src))
    return draft.finish()


def _alternate(first: Iterable[int], second: Iterable[int]) -> Shape:
    return tuple(number for pair in zip(first, second, strict=True) for number in pair)


def _lower_copy(request: Request) -> Program:
    dst, src = request.inputs
    _require_one_dtype(dst, src)
    draft = _start_update(request)
    _add_copy(draft, request, _between(draft.whole(_DST), draft.whole(_SRC).broadcast_to(dst.shape, "src")))
    return draft.finish()


def _lower_view_copy(request: Request) -> Program:
    draft = _start_view_copy(request)
    result = draft.whole(*draft.results)
    work = copy_of_views(result, draft.whole(_SRC), cast(tuple[Shape, ...], request.statics))
    distance_bytes = _distance(request, result.buffer, _SRC)
    # Filling `out` with dst's contents may wipe out the source view, wherever the destination view lies.
    if (
        work
        and distance_bytes is not None
        and not _already_holds_dst(request, result.buffer)
        and result.may_meet(work.src, distance_bytes)
    ):
        work = read_first(draft, work)
    _keep_storage(draft, request)
    _add_copy(draft, request, work)
    return draft.finish()


def _lower_metadata_copy(request: Request) -> Program:
    draft = _start_view_copy(request)
    result, metadata = draft.whole(*draft.results), request.inputs[2:]
    rank, index_dtype = metadata[0].size, metadata[0].dtype
    for name, layout, size in zip(METADATA_NAMES, metadata, (rank, rank, 1) * 2, strict=True):
        if layout.dtype != index_dtype or index_dtype not in (INT32, INT64):
            raise ArgumentTypeError(f"{name} is {layout.dtype}: metadata must be all int32 or all int64")
        if layout.size != size or not layout.is_dense:
            raise ArgumentError(f"{name} is {layout}, and must be {size} dense integers")
    # The views are unknown, so an array that shares any memory with the result is set aside whole.
    reads = [
        view if _distance(request, result.buffer, view.buffer) is None else set_aside(draft, view)
        for view in map(draft.whole, range(_SRC, len(request.inputs)))
    ]
    _keep_storage(draft, request)
    draft.steps.append(MetadataCopy((result, *reads)))
    return draft.finish()


def _start_update(request: Request) -> Draft:
    """A program with no steps yet, which writes its first argument and returns it."""
    dst, *others = request.inputs
    return Draft([Buffer(dst, Role.STATE), *(Buffer(layout, Role.INPUT) for layout in others)], [_DST])


def _start_view_copy(request: Request) -> Draft:
    """A program with no steps yet, whose one result is the storage to be written."""
    dst, src = request.inputs[:2]
    _require_one_dtype(dst, src)
    for name, storage in zip(("dst", "src", "out"), (dst, src, *request.outs), strict=False):
        if not storage.is_dense:
            raise ArgumentError(f"{name} is a storage and must be dense, not {storage}. tw.copy takes views.")
    return request.start_program(dst) if request.outs else _start_update(request)


def _already_holds_dst(request: Request, result: int) -> bool:
    return result == _DST or _distance(request, result, _DST) == 0


def _keep_storage(draft: Draft, request: Request) -> None:
    if not _already_holds_dst(request, *draft.results):
        _add_copy(draft, request, _between(draft.whole(*draft.results), draft.whole(_DST)))


def _between(dst: View, src: View) -> Copy | None:
    return Copy.between(dst, src) if dst.layout.nbytes else None


def _distance(request: Request, written: int, other: int) -> int | None:
    """Bytes from one buffer's first element to another's, or None if their address ranges are apart."""
    return next((alias.distance_bytes for alias in request.aliases if alias[:2] == (written, other)), None)


def _add_copy(draft: Draft, request: Request, work: Copy | None) -> None:
    if work is None:
        return
    distance_bytes = _distance(request, *work.buffers)
    if distance_bytes is not None and work.dst.may_meet(work.src, distance_bytes):
        add_aliased_copy(draft, work, distance_bytes)
    else:
        draft.steps.append(work)


def _require_one_dtype(dst: Layout, src: Layout) -> None:
    if dst.dtype != src.dtype:
        raise ArgumentTypeError(
            f"dst is {dst.dtype} and src is {src.dtype}; a copy never converts. Cast src."
        )


_BROADCAST_TO = Operator(
    "broadcast_to",
    _lower_broadcast_to,
    lambda arrays, shape, _: np.broadcast_to(arrays[0], _broadcast_shape(arrays[0].shape, shape)).copy(),
    has_sized_statics=True,
)
_TILE = Operator("tile", _lower_tile, lambda arrays, reps, _: np.tile(arrays[0], reps))
_CONTIGUOUS = Operator("contiguous", _lower_contiguous, lambda arrays, *_: arrays[0].copy())
_COPY = Operator("copy", _lower_copy)
_VIEW_COPY = Operator("view_copy", _lower_view_copy, has_sized_statics=True)
_METADATA_COPY = Operator("view_copy", _lower_metadata_copy)
