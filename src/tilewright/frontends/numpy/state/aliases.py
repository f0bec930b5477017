"""Arrays that share memory with a written one are traced as views of a single storage."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.frontends.numpy.state.sharing import Overlap, extent_of
from tilewright.frontends.numpy.storage import Picked, Reshaped, Sliced
from tilewright.frontends.numpy.tracer import Tracer
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import TraceError
from tilewright.ir.layout import Layout
from tilewright.ir.slices import Slice
from tilewright.runtime.arrays import NDArray, bytes_at, layout_of, take_in

if TYPE_CHECKING:
    from tilewright.frontends.numpy.state.mirror import External, Mirror


@dataclass(frozen=True, eq=False)
class AliasGroup:
    """Arrays that overlap, directly or through each other.

    Unless they are all the same view, the program is given one more input: a flat array over all of them.
    """

    offsets_bytes: dict[Hashable, int]  # of each member's first element in that, by path
    size: int | None  # its elements, or None if it is not needed
    dtype: DType


def groups_of(arrays: Sequence["External"], overlaps: Sequence[Overlap]) -> dict[Hashable, AliasGroup]:
    members: dict[int, set[int]] = {}
    for written, other, _ in overlaps:
        joined = members.get(written, {written}) | members.get(other, {other})
        members |= dict.fromkeys(joined, joined)
    groups = [_group([arrays[i] for i in numbers]) for numbers in {frozenset(x) for x in members.values()}]
    return {path: group for group in groups for path in group.offsets_bytes}


def _group(arrays: Sequence["External"]) -> AliasGroup:
    first, *others = extents = [extent_of(0, array.slot.value) for array in arrays]
    dtype, start, stop = first.layout.dtype, min(x.start for x in extents), max(x.stop for x in extents)
    for extent in extents:
        steps = (extent.address - start, *extent.layout.strides)
        if extent.layout.dtype != dtype or any(step % dtype.itemsize for step in steps):
            raise TraceError(
                f"the function writes into memory that it also has as {first.layout} and as {extent.layout}, "
                "whose elements do not coincide: pass a copy of one"
            )
    is_one = all(x.address == first.address and x.layout.same_places(first.layout) for x in others)
    offsets_bytes = {array.slot.path: x.address - start for array, x in zip(arrays, extents, strict=True)}
    return AliasGroup(offsets_bytes, None if is_one else (stop - start) // dtype.itemsize, dtype)


def join(mirror: "Mirror", array: "External", group: AliasGroup) -> None:
    """Make an array's tracer a view of its group's storage."""
    offset_bytes, layout = group.offsets_bytes[array.slot.path], layout_of(array.slot.value)
    if group.size is not None and mirror.trace.numbers.sizes.dims:
        raise mirror.trace.numbers.sizes.needs(mirror.trace.numbers.sizes.dims)
    if group not in mirror.unions:
        if group.size is None:
            mirror.unions[group] = array
        else:
            union = mirror.tape.call(_union, array.slot, offset_bytes, group.size, group.dtype)
            mirror.unions[group] = mirror.add_input(union, layout_of(union.value))
    whole = mirror.unions[group].tracer
    array.tracer.become(whole if group.size is None else _part(whole, layout, offset_bytes))


def _union(member: object, offset_bytes: int, size: int, dtype: DType) -> NDArray:
    (handle,), _ = take_in([member])
    return bytes_at(handle, -offset_bytes, size * dtype.itemsize - offset_bytes).view(dtype)


def _part(flat: Tracer, layout: Layout, offset_bytes: int) -> Tracer:
    trace, start = flat.trace, offset_bytes // flat.itemsize
    if layout.is_dense:
        run = flat.through(Sliced((Slice(start, layout.size),)), (layout.size,))
        return run.through(Reshaped(layout.shape), layout.shape)
    positions = trace.lift(start)
    for extent, stride_bytes in zip(layout.shape, layout.strides, strict=True):
        positions = positions[..., None] + trace.iota(extent) * (stride_bytes // flat.itemsize)
    return flat.through(Picked(positions.node, layout, start), layout.shape)
