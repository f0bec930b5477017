"""A copy as its kernel sees it: unsigned words of 1, 2, 4 or 8 bytes in two GM tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.ascend.ir.expr import Expr, Scalar, as_int, minimum
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.kernels.kernel import Window
from tilewright.ascend.language.builder import Builder
from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.copy import Copy
from tilewright.ir.sizes import divides

WIDEST_WORD_BYTES = 8


def word_dtype(word_bytes: int) -> DType:
    return np.dtype(f"uint{8 * word_bytes}")


class Extent(NamedTuple):
    """Where a view lies in its GM tensor, in words."""

    offset: int
    words: int
    window: Window


@dataclass(frozen=True)
class WordCopy:
    """At least one axis, slowest first, strided in words. An element of several words adds the fastest."""

    word_bytes: int
    axes: tuple[Axis, ...]
    dst: Extent
    src: Extent

    @classmethod
    def of(cls, copy: Copy, widest_bytes: int) -> WordCopy:
        """The copy in the widest words, up to `widest_bytes`, that all its addresses allow."""
        outer = list(merge_axes([*copy.axes, Axis(copy.itemsize, (1, 1))]))
        run_bytes = outer.pop().extent if outer and outer[-1].strides == (1, 1) else 1
        offsets = [view.offset_bytes for view in copy.views]
        steps = (run_bytes, *offsets, *(stride for axis in outer for stride in axis.strides))
        word = next(x for x in (8, 4, 2, 1) if x <= widest_bytes and all(divides(x, step) for step in steps))
        axes = [Axis(axis.extent, (axis.dst_stride // word, axis.src_stride // word)) for axis in outer]
        if run_bytes > word or not axes:
            axes.append(Axis(run_bytes // word, (1, 1)))

        def extent(operand: int) -> Extent:
            # A tensor starts at its buffer's first element if it can, so offsets keep their alignment.
            reaches = [(axis.extent - 1) * axis.strides[operand] for axis in axes]
            offset = offsets[operand] // word
            start = min(0, offset + sum(reach for reach in reaches if reach < 0))
            end = offset + sum(reach for reach in reaches if reach > 0) + 1
            return Extent(offset - start, end - start, Window(operand, start * word))

        return cls(word, tuple(axes), extent(0), extent(1))

    @property
    def size(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def windows(self) -> tuple[Window, Window]:
        return self.dst.window, self.src.window

    def placement(self) -> dict[str, int]:
        """The values of the parameters that `declare_views` makes."""
        dst, src = self.dst, self.src
        return {
            "dst_words": dst.words,
            "dst_offset": dst.offset,
            "src_words": src.words,
            "src_offset": src.offset,
        }

    def geometry(self) -> dict[str, list[int]]:
        """The axes as three array parameters."""
        return {
            name: [getattr(x, name) for x in self.axes] for name in ("extent", "dst_stride", "src_stride")
        }


def declare_views(k: Builder, word_bytes: int) -> tuple[Tensor, Tensor]:
    """The kernel's two GM tensors, dst and src, at the first word of their views."""
    dst = k.output("dst", word_dtype(word_bytes), k.param("dst_words"))
    src = k.input("src", word_dtype(word_bytes), k.param("src_words"))
    return dst[k.param("dst_offset")], src[k.param("src_offset")]


def deal(k: Builder, count: Scalar) -> tuple[Expr, Expr]:
    """This block's consecutive share of `count` pieces. Leading blocks take one more than the rest."""
    each, extra = as_int(count) // k.block_count, as_int(count) % k.block_count
    first = k.let("first", k.block_index * each + minimum(k.block_index, extra))
    return first, k.let("stop", first + each + (k.block_index < extra))


def unravel(k: Builder, index: Expr, counts: Sequence[Expr]) -> list[Expr]:
    """The coordinates of a flat index, slowest first."""
    coordinates = []
    for position in reversed(range(1, len(counts))):
        coordinates.append(index % counts[position])
        index = index // counts[position] if position == 1 else k.let("rest", index // counts[position])
    return [index, *reversed(coordinates)] if counts else []
