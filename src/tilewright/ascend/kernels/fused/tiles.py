"""What the emitters of plain calls and of VFs are told about a tile."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tilewright.ascend.ir.expr import Expr, Scalar
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.flow import Node
from tilewright.ascend.kernels.fused.geometry import Variation

UNROLL = 4
"""Registers of a line that a VF reduces in one trip, which is enough to hide the latency of accumulating."""

Places: TypeAlias = Mapping[Node, Tensor | Expr]


class Style(NamedTuple):
    """The few facts about a tiling that shape the code. The sizes themselves arrive in the tiling data."""

    is_chunked: bool
    """Whether the lane axis takes several tiles, so that lines have no one length."""
    is_long: bool
    """Whether a line has more than `UNROLL` registers of 64 lanes."""
    last_registers: int
    """How many of them, 1 to `UNROLL`, follow the whole groups."""
    by_line: bool
    """Whether a strided call repeats along one line, and not down one group of 64 lanes."""
    is_wide: bool
    """Whether lines are too far apart for a strided call to go from one to the next."""
    is_padded: bool
    """Whether some lines end before their place in UB does."""
    broadcasts_once: bool
    """Whether what a VF makes from a broadcast, as x - mean, is kept in UB for the next, however cheap."""


class Tile(NamedTuple):
    """The current tile."""

    lines: Expr
    lanes: Expr
    width: Expr
    """From one line to the next: the lanes, padded so that lines of every dtype start on a block."""

    def elems(self, form: Variation) -> Expr:
        """How many elements a buffer of that form holds, padding included."""
        return {
            Variation.LINES: self.lines,
            Variation.LANES: self.width,
            Variation.FULL: self.lines * self.width,
        }[form]


def immediate(node: Node, places: Places) -> Scalar:
    """The value of a node that has no buffer."""
    if node.constant is not None:
        return node.constant
    value = places[node]
    assert isinstance(value, Expr)
    return value


def is_bit_pattern(node: Node) -> bool:
    """Whether a constant is a NaN or a subnormal, as masks are. A float literal may not keep their bits."""
    return node.constant is not None and (math.isnan(node.constant) or 0 < abs(node.constant) < 2.0**-126)


def tensor(node: Node, places: Places) -> Tensor:
    place = places[node]
    assert isinstance(place, Tensor)
    return place
