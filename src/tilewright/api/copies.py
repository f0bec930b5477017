"""The operators that only move bits. Each describes a pair of views and lowers to a `Copy`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tilewright.api.dispatch import Operator
from tilewright.api.request import Request
from tilewright.api.targets import Target
from tilewright.core.arrays import Array
from tilewright.core.copy import Copy, MetadataCopy
from tilewright.core.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tilewright.core.layout import Layout, Shape, as_integers
from tilewright.core.program import Program, Step


def broadcast_to(x: Array, shape: int | Sequence[int], *, out: Array = None, target: Target = "cpu") -> Array:
    """`x` repeated to fill `shape`, as a dense array and not a view. An extent of -1 keeps `x`'s."""
    return _BROADCAST_TO((x,), as_integers("shape", shape), (), out, target)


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
    `dst`'s contents with the view written. With `device_metadata`, an Ascend kernel is planned without
    looking at the sizes, strides and offsets, and reads them itself.
    """
    metadata = (dst_size, dst_stride, dst_storage_offset, src_size, src_stride, src_storage_offset)
    if device_metadata:
        arrays = (m if hasattr(m, "dtype") else np.array(m, np.int64, ndmin=1) for m in metadata)
        return _METADATA_COPY((dst, src, *arrays), (), (), out, target)
    return _VIEW_COPY((dst, src), tuple(map(as_integers, _METADATA_NAMES, metadata)), (), out, target)


_METADATA_NAMES = (
    "dst_size",
    "dst_stride",
    "dst_storage_offset",
    "src_size",
    "src_stride",
    "src_storage_offset",
)


def _lower_broadcast_to(request: Request) -> Program:
    (x,) = request.inputs
    shape = cast(Shape, request.statics)
    kept = (-1,) * (len(shape) - x.ndim) + x.shape
    shape = tuple(own if extent == -1 else extent for extent, own in zip(shape, kept, strict=False))
    if any(extent < 0 for extent in shape):
        raise ArgumentError(f"shape {request.statics} has a negative extent; -1 can only keep one that x has")
    x.broadcast_to(shape, "x")
    return _copy_into_result(request, shape)


def _copy_into_result(request: Request, shape: Shape) -> Program:
    _refuse_aliases(request)
    program = request.start_program(Layout.dense(shape, request.inputs[0].dtype))
    program.add_copy(program.results[0], 0)
    return program


def _lower_copy(request: Request) -> Program:
    _refuse_aliases(request)
    _require_one_dtype(*request.inputs)
    program = Program(list(request.inputs), 2, results=(0,))
    program.add_copy(0, 1)
    return program


def _start_view_copy(request: Request) -> Program:
    """A program whose one result is the storage to be written, already holding `dst`'s contents."""
    _refuse_aliases(request)
    dst, src = request.inputs[:2]
    _require_one_dtype(dst, src)
    for name, storage in zip(("dst", "src", "out"), (dst, src, *request.outs), strict=False):
        if not storage.is_dense:
            raise ArgumentError(f"{name} is a storage and must be dense, not {storage}. tw.copy takes views.")
    if not request.outs:
        return Program(list(request.inputs), len(request.inputs), results=(0,))
    program = request.start_program(dst)
    program.add_copy(program.results[0], 0)
    return program


def _lower_view_copy(request: Request) -> Program:
    program = _start_view_copy(request)
    metadata = cast(tuple[Shape, ...], request.statics)
    dst, dst_offset_bytes = _view_of("dst", request.inputs[0], *metadata[:3])
    src, src_offset_bytes = _view_of("src", request.inputs[1], *metadata[3:])
    if dst.shape != src.shape:
        raise ArgumentError(f"dst_size {list(dst.shape)} and src_size {list(src.shape)} must be equal")
    if dst.nbytes:
        work = Copy.between(dst, src, dst_offset_bytes, src_offset_bytes)
        program.steps.append(Step(work, program.results, (1,)))
    return program


def _lower_metadata_copy(request: Request) -> Program:
    program = _start_view_copy(request)
    dst, src, *metadata = request.inputs
    rank, index_dtype = metadata[0].size, metadata[0].dtype
    for name, layout, size in zip(_METADATA_NAMES, metadata, (rank, rank, 1) * 2, strict=True):
        if layout.dtype != index_dtype or index_dtype not in (np.int32, np.int64):
            raise ArgumentTypeError(f"{name} is {layout.dtype}: metadata must be all int32 or all int64")
        if layout.size != size or not layout.is_dense:
            raise ArgumentError(f"{name} is {layout}, and must be {size} dense integers")
    work = MetadataCopy(dst.dtype.itemsize, rank, index_dtype, dst.size, src.size)
    program.steps.append(Step(work, program.results, tuple(range(1, len(request.inputs)))))
    return program


def _view_of(name: str, storage: Layout, size: Shape, stride: Shape, offset: Shape) -> tuple[Layout, int]:
    """A view and its offset in bytes, checked to lie inside its storage."""
    if len(size) != len(stride) or len(offset) != 1 or any(extent < 0 for extent in size):
        raise ArgumentError(
            f"{name}_size {list(size)}, {name}_stride {list(stride)} and {name}_storage_offset "
            f"{list(offset)} must be extents of 0 or more, a stride for each, and one offset"
        )
    itemsize = storage.dtype.itemsize
    view = Layout(size, tuple(step * itemsize for step in stride), storage.dtype)
    start, stop = (offset[0] * itemsize + end for end in view.byte_range)
    if view.size and (start < 0 or stop > storage.nbytes):
        raise ArgumentError(
            f"the {name} view reaches elements {start // itemsize} to {stop // itemsize - 1}, "
            f"outside its storage of {storage.size}"
        )
    return view, offset[0] * itemsize


def _require_one_dtype(dst: Layout, src: Layout) -> None:
    if dst.dtype != src.dtype:
        raise ArgumentTypeError(
            f"dst is {dst.dtype} and src is {src.dtype}; a copy never converts. Cast src."
        )


def _refuse_aliases(request: Request) -> None:
    if request.aliases:
        raise UnsupportedError("the source shares memory with the destination: pass a copy of the source")


_BROADCAST_TO = Operator("broadcast_to", _lower_broadcast_to)
_CONTIGUOUS = Operator("contiguous", lambda request: _copy_into_result(request, request.inputs[0].shape))
_COPY = Operator("copy", _lower_copy)
_VIEW_COPY = Operator("view_copy", _lower_view_copy)
_METADATA_COPY = Operator("view_copy", _lower_metadata_copy)
