"""Quantised constants, and packing any constant for a product."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from tilewright.ir.constants import Constant, Snapshot, Store, aligned_empty
from tilewright.ir.dtypes import FLOAT32, UINT16, UINT32, DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.layout import Layout
from tilewright.ir.packing import GROUP_UNIT, PANEL_COLUMNS, SCALE_PRECISIONS, STRIP_COLUMNS, WORD, Packing

_Array: TypeAlias = np.ndarray[Any, Any]

BITS = {"int8": 8, "int4": 4}
# With none, a channel has one scale.
USUAL_GROUPS = {8: None, 4: 32}
# A channel's one scale is stored again for every so many terms, so that a kernel can start at any of those.
_WHOLE_CHANNEL_GROUP = 256
# Among the many elements of an int8 channel, errors even out, and the smallest scale is as good as any.
_TRIED_SCALES = {8: 0, 4: 5}
_MAX_UNUSED_CODES = 0.9  # beyond a group's largest magnitude


class Packed(NamedTuple):
    words: _Array  # [..., panels, words]
    packing: Packing


class Codes(Store):
    """[channels, depth] elements, of which only the packed codes and scales exist."""

    def __init__(self, packed: Packed, channels: int, depth: int) -> None:
        super().__init__()
        self.words, self.packing = packed
        self.channels, self.depth = channels, depth
        self.compression = self.words.nbytes / max(channels * depth * self.packing.dtype.itemsize, 1)

    def codes_and_scales(self, panels: slice = slice(None)) -> tuple[_Array, _Array]:
        """One of each for every element of these panels' channels."""
        codes, scales = self.packing.codes_and_scales(self.words[panels])
        return codes[:, : self.depth], scales.repeat(self.packing.group, 1)[:, : self.depth]

    def elements(self) -> _Array:
        result = np.empty((self.channels, self.depth), self.packing.dtype)
        for panel in range(len(self.words)):
            rows = result[panel * PANEL_COLUMNS :][:PANEL_COLUMNS]
            codes, scales = self.codes_and_scales(slice(panel, panel + 1))
            rows[...] = (codes * scales.astype(FLOAT32))[: len(rows)]
        return result


def quantise(columns: _Array, bits: int, group: int | None) -> Packed:
    """[..., n, k] floats, with a scale for each `group` of terms along k, or for all of them."""
    depth = columns.shape[-1]
    stored_group = group or round_up(ceil_div(depth, ceil_div(depth, _WHOLE_CHANNEL_GROUP)), GROUP_UNIT)
    groups = ceil_div(depth, stored_group)

    def panel(where: Any) -> tuple[_Array, _Array]:
        terms = np.zeros((len(part := columns[where]), groups * stored_group), FLOAT32)
        with np.errstate(over="ignore"):
            terms[:, :depth] = part
        grouped = terms.reshape(len(part), groups if group else 1, -1)
        scales = _scales(grouped, bits, columns.dtype)
        codes = np.rint(grouped / np.where(scales == 0, 1, scales)[..., None]).reshape(terms.shape)
        half = 1 << bits - 1
        return codes.clip(-half, half - 1).astype(np.int8), np.broadcast_to(scales, (len(part), groups))

    return _packed(columns.shape, Packing(columns.dtype, bits, stored_group), panel)


def _scales(grouped: _Array, bits: int, dtype: DType) -> _Array:
    """A group's largest magnitude gets a negative code, as those reach further, so a scale has either sign.

    None is so small that an element is over half a step from its code's value. Of the next few larger ones,
    that with the least squared error wins.
    """
    high, low, half = grouped.max(-1), grouped.min(-1), 1 << bits - 1
    if not (np.isfinite(high).all() and np.isfinite(low).all()):
        raise ArgumentError("an array with NaN or infinity, or beyond float32's range, cannot be quantised")
    peaks = np.maximum(high, -low)
    sizes = np.maximum(peaks / (half + 0.5), np.minimum(high, -low) / (half - 0.5)).astype(FLOAT32)
    limits = (float(ml_dtypes.finfo(x).max) for x in (dtype, FLOAT32))  # type: ignore[no-untyped-call]
    largest = FLOAT32.type(min(limits) / half)
    last_bit = 1 << 24 - SCALE_PRECISIONS[bits]
    least = np.minimum(sizes.view(UINT32) + (last_bit - 1), largest.view(UINT32)) & ~UINT32.type(last_bit - 1)
    ceiling = np.minimum(peaks / (half - _MAX_UNUSED_CODES), largest)
    best, best_error = least.view(FLOAT32), np.full_like(peaks, np.inf)
    with np.errstate(all="ignore"):  # a group of zeros has NaN for its errors, and keeps its scale of 0
        for number in range(_TRIED_SCALES[bits]):
            scales = (least + number * last_bit).view(FLOAT32)
            rests = grouped / scales[..., None]
            rests -= np.rint(rests)
            error = np.einsum("...i,...i", rests, rests) * (scales / peaks) ** 2
            wins = (error < best_error) & (scales <= ceiling)
            best, best_error = np.where(wins, scales, best), np.where(wins, error, best_error)
    return np.asarray(np.where(high > -low, -best, best))


def _packed(
    shape: tuple[int, ...], packing: Packing, panel: Callable[[Any], tuple[_Array, _Array | None]]
) -> Packed:
    """A panel at a time, so that no copy of the whole is made. `panel` is given an index into [..., n, k]."""
    *batch, n, k = shape
    words = aligned_empty((*batch, *packing.shape(k, n)), WORD)
    for *matrix, number in np.ndindex(words.shape[:-1]):
        columns = slice(number * PANEL_COLUMNS, (number + 1) * PANEL_COLUMNS)
        packing.pack(*panel((*matrix, columns)), words[*matrix, number])
    words.flags.writeable = False
    return Packed(words, packing)


def pack(factor: Constant, bits: int | None) -> Packed | None:
    """[..., k, n] matrices, quantised to `bits` if they are not yet. None if their scales fit no packing."""
    return factor.store.once((factor.key, bits), lambda: _pack(factor.mT, bits))


def _pack(columns: Constant, bits: int | None) -> Packed | None:
    if isinstance(columns.store, Codes):
        return _repack(columns, columns.store)
    array = np.asarray(columns)
    if bits is not None:
        return quantise(array, bits, USUAL_GROUPS[bits])
    return _packed(array.shape, Packing(array.dtype, 8 * array.itemsize), lambda where: (array[where], None))


def _repack(columns: Constant, store: Codes) -> Packed | None:
    """The same codes and scales, in the order of another view."""
    whole = Layout.dense((*[1] * (columns.ndim - 2), store.channels, store.depth), columns.dtype)
    if columns.layout.same_places(whole) and not columns.offset_bytes:
        return Packed(store.words.reshape(whole.shape[:-2] + store.words.shape), store.packing)

    def viewed(elements: _Array) -> _Array:
        def scaled(size_bytes: int) -> int:
            return size_bytes // columns.dtype.itemsize * elements.itemsize

        layout = Layout(columns.shape, tuple(map(scaled, columns.strides)), elements.dtype)
        return np.asarray(
            Constant(Snapshot(np.ascontiguousarray(elements)), layout, scaled(columns.offset_bytes))
        )

    def is_steady(axis: int, group: int) -> bool:
        bits = np.moveaxis(scales.view(UINT16), axis, -1)
        return np.array_equal(bits[..., ::group].repeat(group, -1)[..., : bits.shape[-1]], bits)

    codes, scales = map(viewed, store.codes_and_scales())
    for group in (store.packing.group, GROUP_UNIT):
        if is_steady(-1, group):
            packing = store.packing._replace(group=group)
            return _packed(columns.shape, packing, lambda x: (codes[x], scales[x][:, :: packing.group]))  # noqa: B023
    if not is_steady(-2, STRIP_COLUMNS):
        return None
    packing = store.packing._replace(group=GROUP_UNIT, across=True)
    return _packed(columns.shape, packing, lambda x: (codes[x], scales[x][::STRIP_COLUMNS]))
