"""ViewCopy with its sizes, strides and offsets in GM: the kernel validates and classifies them itself."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from tilewright.ascend.chips import Chip
from tilewright.ascend.ir.expr import Expr, Var, maximum, minimum, select
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.kernels.copy.device_boxes import copy_boxes
from tilewright.ascend.kernels.copy.overlap import CoreAxes, copy_overlapping
from tilewright.ascend.kernels.copy.words import WIDEST_WORD_BYTES, word_dtype
from tilewright.ascend.kernels.kernel import AscendKernel, Status, Window
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa.scalar import flush_scalar_cache, get_value, set_value
from tilewright.ascend.launch import Launch
from tilewright.ir import sizes
from tilewright.ir.copy import MetadataCopy

MAX_METADATA_AXES = 8
_BAD_SIZES, _DST_OUTSIDE, _SRC_OUTSIDE = 1, 2, 3
_HUGE_STRIDE = 2**62
"""Strides are clamped to this, so that their magnitudes exist. It is valid only on an axis of extent 1."""


def plan_metadata_copy(work: MetadataCopy, chip: Chip) -> AscendKernel:
    word_bytes, is_padded = math.gcd(work.itemsize, WIDEST_WORD_BYTES), isinstance(work.rank, sizes.Size)
    rank = MAX_METADATA_AXES if is_padded else work.rank
    program = _build(chip, word_bytes, work.itemsize // word_bytes, rank, is_padded, work.index_dtype)
    tiling = {"dst_elems": work.dst_elems, "src_elems": work.src_elems}
    tiling |= {"given_axes": work.rank} if is_padded else {}
    faults = {
        _BAD_SIZES: "dst_size and src_size must be equal, with no negative extent",
        _DST_OUTSIDE: f"the dst view reaches outside its storage of {work.dst_elems} elements",
        _SRC_OUTSIDE: f"the src view reaches outside its storage of {work.src_elems} elements",
    }
    size = [sizes.minimum(sizes.minimum(work.dst_elems, work.src_elems), 2**31 - 1), *[1] * (rank - 1)]
    return AscendKernel(
        template="device_metadata",
        tiling={
            "tiling_key": work.itemsize,
            "metadata_ready": 0,
            "rank": work.rank,
            "block_num": chip.vector_cores,
        },
        launch=Launch(program, chip.vector_cores, **tiling),
        arguments=(*map(Window, range(8)), Status(faults)),
        notes=[
            "the kernel reads the metadata and takes its overlap, direct or gathering path",
            "profile() assumes a dense copy, unless data= holds the six metadata arrays by name",
        ],
        sample_data={
            **dict.fromkeys(["dst_size", "src_size"], size),
            **dict.fromkeys(["dst_stride", "src_stride"], (1,) * rank),
            **dict.fromkeys(["dst_storage_offset", "src_storage_offset"], (0,)),
        },
    )


class _Metadata(NamedTuple):
    """One view, in elements."""

    size: Var
    stride: Var
    offset: Expr
    storage_elems: Expr


@functools.lru_cache(maxsize=64)
def _build(
    chip: Chip, word_bytes: int, element_words: int, rank: int, is_padded: bool, index_dtype: DType
) -> Program:
    """If it `is_padded`, a call may give fewer axes than `rank`."""
    with Builder("view_copy", chip) as k:
        dst_elems, src_elems = k.param("dst_elems"), k.param("src_elems")
        given = k.param("given_axes") if is_padded else rank
        dst = k.output("dst", word_dtype(word_bytes), dst_elems * element_words)
        src = k.input("src", word_dtype(word_bytes), src_elems * element_words)
        written = _read_metadata(k, "dst", rank, given, index_dtype, dst_elems)
        read = _read_metadata(k, "src", rank, given, index_dtype, src_elems)
        status = k.output("status", np.int32, 1)
        fault, is_empty = _validate(k, written, read, rank)
        with k.when((fault != 0) & (k.block_index == 0)):
            set_value(status, fault)
            flush_scalar_cache(status)
        with k.when((fault == 0) & ~is_empty):
            view, src = _order_axes(k, written, read, src, rank, element_words)
            dst = dst[written.offset * element_words]
            with k.when(_may_overlap(k, view)):
                copy_overlapping(k, dst, src, view)
            with k.otherwise():
                copy_boxes(k, dst, src, view)
    return k.build()


def _read_metadata(
    k: Builder, name: str, rank: int, given: Expr | int, dtype: DType, storage_elems: Expr
) -> _Metadata:
    """The axes that are not given come first, where they leave the order of writing as it is."""
    extents, strides = k.input(f"{name}_size", dtype, given), k.input(f"{name}_stride", dtype, given)
    offset = get_value(k.input(f"{name}_storage_offset", dtype, 1), f"{name}_offset")
    size, stride = k.var(f"{name}_sizes", 1, length=rank), k.var(f"{name}_strides", length=rank)
    with k.loop("axis", given) as axis:
        place = axis + (rank - given)
        k.assign(size[place], get_value(extents[axis]))
        k.assign(stride[place], maximum(minimum(get_value(strides[axis]), _HUGE_STRIDE), -_HUGE_STRIDE))
    return _Metadata(size, stride, offset, storage_elems)


def _validate(k: Builder, written: _Metadata, read: _Metadata, rank: int) -> tuple[Expr, Expr]:
    """The fault, or 0; and whether the view is empty. No product is formed before it is known to be small."""
    fault, is_empty = k.var("fault"), k.var("is_empty")
    with k.loop("axis", rank) as axis:
        k.assign(is_empty, is_empty | (written.size[axis] == 0))
        with k.when((written.size[axis] != read.size[axis]) | (written.size[axis] < 0)):
            k.assign(fault, _BAD_SIZES)
    for view, code in ((written, _DST_OUTSIDE), (read, _SRC_OUTSIDE)):
        with k.when((fault == 0) & ~is_empty):
            low, high = k.var("low", view.offset), k.var("high", view.offset)
            is_inside = k.var("is_inside", (view.offset >= 0) & (view.offset < view.storage_elems))
            with k.loop("axis", rank) as axis, k.when(is_inside & (view.size[axis] > 1)):
                steps = k.let("steps", view.size[axis] - 1)
                k.assign(is_inside, abs(view.stride[axis]) <= view.storage_elems // steps)
                with k.when(is_inside):
                    k.assign(low, low + minimum(view.stride[axis], 0) * steps)
                    k.assign(high, high + maximum(view.stride[axis], 0) * steps)
            with k.when(~is_inside | (low < 0) | (high >= view.storage_elems)):
                k.assign(fault, code)
    return fault, is_empty


def _write_order(k: Builder, written: _Metadata, read: _Metadata, rank: int) -> Var:
    """The axes, fastest first. This is `ir.overlap.write_order`, step for step."""
    k.comment("Sort the axes into the order of writing. The comparison may decide nothing: a verdict of 0.")
    order = k.var("order", length=rank)
    with k.loop("position", rank) as position:
        k.assign(order[position], rank - 1 - position)
    with k.loop("start", 1, rank) as start:
        moving, earlier = k.var("moving", start), k.var("earlier", start - 1)
        with k.while_(earlier >= 0):
            a, b = k.let("a", order[earlier]), k.let("b", order[moving])
            verdict = k.var("verdict")
            for stride in (written.stride, read.stride):
                with k.when((verdict == 0) & (stride[a] != 0) & (stride[b] != 0)):
                    mine, theirs = k.let("mine", abs(stride[a])), k.let("theirs", abs(stride[b]))
                    on_a_tie = written.size[a] > written.size[b]
                    k.assign(verdict, select(mine == theirs, on_a_tie, select(mine > theirs, 1, -1)))
            with k.when(verdict > 0):
                k.assign(order[earlier], b)
                k.assign(order[moving], a)
                k.assign(moving, earlier)
            k.assign(earlier, select(verdict < 0, -1, earlier - 1))
    return order


def _order_axes(
    k: Builder, written: _Metadata, read: _Metadata, src: Tensor, rank: int, element_words: int
) -> tuple[CoreAxes, Tensor]:
    """The axes in words, slowest first, with one more for the words of an element if it has several."""
    order = _write_order(k, written, read, rank)
    view = CoreAxes(
        *(k.var(name, 1, length=rank + (element_words > 1)) for name in ("extent", "dst_step", "src_step"))
    )
    if element_words > 1:
        k.assign(view.extent[rank], element_words)
    src_start = k.var("src_start", read.offset)
    with k.loop("position", rank) as position:
        axis = k.let("axis", order[rank - 1 - position])
        with k.when(written.stride[axis] == 0):
            k.comment("Every step lands on the same address, so only the last one counts.")
            k.assign(src_start, src_start + (written.size[axis] - 1) * read.stride[axis])
        with k.when((written.stride[axis] != 0) & (written.size[axis] > 1)):
            k.assign(view.extent[position], written.size[axis])
            k.assign(view.dst_stride[position], written.stride[axis] * element_words)
            k.assign(view.src_stride[position], read.stride[axis] * element_words)
    return view, src[src_start * element_words]


def _may_overlap(k: Builder, view: CoreAxes) -> Expr:
    """Whether any axis steps by less than the span of those with smaller strides."""
    may_overlap = k.var("may_overlap")
    with k.loop("axis", view.rank) as axis, k.when(view.extent[axis] > 1):
        mine, span = k.let("mine", abs(view.dst_stride[axis])), k.var("span", 1)
        with k.loop("other", view.rank) as other:
            theirs = k.let("theirs", abs(view.dst_stride[other]))
            with k.when((other != axis) & (theirs <= mine)):
                k.assign(span, span + (view.extent[other] - 1) * theirs)
        k.assign(may_overlap, may_overlap | (mine < span))
    return may_overlap
