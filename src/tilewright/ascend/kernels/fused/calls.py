"""Nodes as plain vector calls, from UB to UB."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilewright.ascend.ir.expr import Scalar, ceil_div, constant, labelled, minimum
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.kernels.fused.flow import PRIMITIVES, Node, Prim
from tilewright.ascend.kernels.fused.geometry import Variation
from tilewright.ascend.kernels.fused.tiles import Places, Style, Tile, immediate, is_bit_pattern, tensor
from tilewright.ascend.language.builder import Builder
from tilewright.ascend.language.isa import vector
from tilewright.ascend.language.isa.convert import cast, floor, rint
from tilewright.ascend.language.isa.rearrange import brcb, duplicate
from tilewright.ascend.language.isa.reduce import LANES, reduce_repeat
from tilewright.ascend.language.isa.vector import Repeats
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.ops import Op

BLOCK_LANES = 8
"""The float32 elements of a 32 B block."""

_Call = Callable[..., None]
_DENSE_ONLY: dict[Prim, _Call] = {
    Prim.CONVERT: cast,
    Prim.FROM_INT: lambda dst, src, count: cast(dst, src.view(np.int32), count),
    Prim.TO_INT: lambda dst, src, count: cast(dst.view(np.int32), src, count),
    Prim.FLOOR: floor,
    Prim.RINT: rint,
}
_ON_TENSORS: dict[Prim, _Call] = {
    Prim.ADD: vector.add,
    Prim.SUB: vector.sub,
    Prim.MUL: vector.mul,
    Prim.DIV: vector.div,
    Prim.PRECISE_DIV: vector.precise_div,
    Prim.MIN: vector.min_,
    Prim.MAX: vector.max_,
    Prim.ABS: vector.abs_,
    Prim.SQRT: vector.sqrt,
    Prim.EXP: vector.exp,
    Prim.LN: vector.ln,
    Prim.AND: vector.and_,
    Prim.OR: vector.or_,
    Prim.INT_SUB: lambda dst, a, b, n: vector.sub(dst.view(np.int32), a.view(np.int32), b.view(np.int32), n),
}
_WITH_FLOAT: dict[Prim, _Call] = {
    Prim.ADD: vector.adds,
    Prim.SUB: vector.adds,
    Prim.MUL: vector.muls,
    Prim.MIN: vector.mins,
    Prim.MAX: vector.maxs,
}
_WITH_INTEGER: dict[Prim, _Call] = {
    Prim.INT_ADD: vector.adds,
    Prim.INT_MUL: vector.muls,
    Prim.INT_MIN: vector.mins,
    Prim.INT_MAX: vector.maxs,
}


def combiner(reduction: Op) -> _Call:
    return _ON_TENSORS[PRIMITIVES[reduction.combiner]]


class _TileView(NamedTuple):
    """A buffer as a tile. Steps are in blocks."""

    tensor: Tensor
    line_step: Scalar
    group_step: int = LANES // BLOCK_LANES
    """From one group of 64 lanes to the next."""
    block_step: int = 1

    def at(self, line: Scalar, group: Scalar) -> Tensor:
        return self.tensor[line * (self.line_step * BLOCK_LANES) + group * (self.group_step * BLOCK_LANES)]


def filled_arguments(node: Node) -> list[Node]:
    """The scalars that its call cannot take as such, and that need a buffer to be repeated in."""
    takes_last = node.op in _WITH_FLOAT or node.op in _WITH_INTEGER or node.op is Prim.COPY
    return [arg for arg in node.args[: -1 if takes_last else None] if not arg.form]


@dataclass(frozen=True)
class Calls:
    k: Builder
    tile: Tile
    style: Style
    places: Places

    def fill(self, dst: Tensor, scalar: Node, form: Variation) -> None:
        if is_bit_pattern(scalar):
            duplicate(dst.view(np.int32), _signed(scalar.detail), self.tile.elems(form))
        else:
            duplicate(dst, immediate(scalar, self.places), self.tile.elems(form))

    def elementwise(self, dst: Tensor, node: Node, filled: Sequence[Tensor]) -> None:
        """`filled` holds the node's `filled_arguments`."""
        op, last, spare = node.op, node.args[-1], list(filled)
        if op is Prim.SPREAD:
            brcb(dst, tensor(last, self.places), ceil_div(self.tile.lines, BLOCK_LANES))
        elif op in _DENSE_ONLY:
            _DENSE_ONLY[op](dst, tensor(last, self.places), self.tile.elems(node.form))
        elif op is Prim.COPY and not last.form:
            self.fill(dst, last, node.form)
        elif op is not Prim.COPY or dst is not self.places[last]:
            views = [_TileView(dst, self._line_blocks)]
            views += [
                self._view(arg, node.form) if arg.form else _TileView(spare.pop(0), self._line_blocks)
                for arg in node.args
                if arg.form or spare
            ]
            call = self._call(node, has_scalar=len(views) == len(node.args))
            if all(view.line_step is self._line_blocks for view in views):
                call(*(view.tensor for view in views), self.tile.elems(node.form))
            else:
                self._strided(call, views, self.tile.width)

    @functools.cached_property
    def _line_blocks(self) -> Scalar:
        return labelled("line_blocks", self.tile.width // BLOCK_LANES)

    def _view(self, node: Node, form: Variation) -> _TileView:
        place = tensor(node, self.places)
        if node.op is Prim.SPREAD:
            return _TileView(place, line_step=1, group_step=0, block_step=0)
        return _TileView(place, self._line_blocks if node.form is form else 0)

    def _call(self, node: Node, *, has_scalar: bool) -> _Call:
        """The call, as a function of float32 tensors and their extent."""
        op, last = node.op, node.args[-1]
        if op is Prim.COPY:  # the one way to keep every float, with both zeros
            return lambda dst, src, extent: vector.muls(dst, src, 1.0, extent)
        if op in _WITH_INTEGER:
            integer = _signed(last.detail)
            return lambda dst, src, n: _WITH_INTEGER[op](dst.view(np.int32), src.view(np.int32), integer, n)
        if has_scalar:
            value = immediate(last, self.places)
            return lambda dst, src, extent: _WITH_FLOAT[op](
                dst, src, -value if op is Prim.SUB else value, extent
            )
        if op in (Prim.AND, Prim.OR):
            return lambda *args: _on_halves(_ON_TENSORS[op], *args)
        return _ON_TENSORS[op]

    def _strided(
        self, call: _Call, views: Sequence[_TileView], lanes: Scalar, *, accumulates: bool = False
    ) -> None:
        """Cover so many lanes of every line, in as few calls as the tile's shape allows."""
        k, lines, blocks = self.k, self.tile.lines, [view.block_step for view in views]

        def down_lines(group: Scalar, mask: Scalar) -> None:
            steps = [view.line_step for view in views]
            call(*(view.at(0, group) for view in views), Repeats(mask, lines, steps, blocks))

        def along_lines(group: Scalar, mask: Scalar, times: Scalar) -> None:
            steps = [view.group_step for view in views]
            with k.loop("line", lines, independent=True) as line:
                call(*(view.at(line, group) for view in views), Repeats(mask, times, steps, blocks))

        if not self.style.by_line:
            groups = labelled("groups", ceil_div(lanes, LANES))
            with k.loop("group", groups, independent=not accumulates) as group:
                down_lines(group, minimum(LANES, lanes - group * LANES))
        elif all(view.group_step for view in views):
            with k.loop("line", lines, independent=True) as line:
                call(*(view.at(line, 0) for view in views), lanes)
        else:
            whole, rest = labelled("whole_groups", lanes // LANES), labelled("tail_lanes", lanes % LANES)
            with k.when(whole > 0):
                along_lines(0, LANES, whole)
            with k.when(rest > 0):
                if self.style.is_wide:
                    along_lines(whole, rest, 1)
                else:
                    down_lines(whole, rest)

    def reduce_lanes(self, dst: Tensor, node: Node, partial: Tensor | None) -> None:
        """Reduce each line. One that can exceed 64 lanes is first combined into that many, in `partial`."""
        source, tile = _TileView(tensor(node.args[0], self.places), self._line_blocks), self.tile
        if partial is None:
            reduce_repeat(dst, source.tensor, node.detail, tile.lanes, tile.lines, source.line_step)
            return
        totals = _TileView(partial, line_step=LANES // BLOCK_LANES, group_step=0)
        combine, lanes = combiner(node.detail), tile.lanes
        if (constant(lanes) or 0) >= 2 * LANES:
            self._strided(combine, [totals, source, source._replace(tensor=source.at(0, 1))], LANES)
            source, lanes = source._replace(tensor=source.at(0, 2)), lanes - 2 * LANES
        else:
            duplicate(partial, node.detail.identity(FLOAT32), tile.lines * LANES)
        self._strided(combine, [totals, source, totals], lanes, accumulates=True)
        reduce_repeat(dst, partial, node.detail, LANES, tile.lines)

    def fold(self, dst: Tensor, node: Node, blocks: Tensor) -> None:
        """Reduce an element for each line, of which there are 64 at most, and give each line the result."""
        reduce_repeat(dst, tensor(node.args[0], self.places), node.detail, self.tile.lines, 1)
        brcb(blocks, dst, 1)
        vector.muls(dst, blocks, 1.0, Repeats(self.tile.lines, 1, (0, 0), (1, 0)))

    def reduce_lines(self, dst: Tensor, node: Node) -> None:
        source, (lines, _, width) = tensor(node.args[0], self.places), self.tile
        fold_lines(self.k, node.detail, dst, source, lines, width, width)


def fold_lines(
    k: Builder, reduction: Op, dst: Tensor, source: Tensor, lines: Scalar, width: Scalar, lanes: Scalar
) -> None:
    """Fold the last half of the lines onto the first until one is left, which is a pairwise sum."""
    left = k.var("left", lines)
    with k.while_(left > 1):
        half = k.let("half", left // 2)
        combiner(reduction)(source, source, source[(left - half) * width], half * width)
        k.assign(left, left - half)
    vector.muls(dst, source, 1.0, lanes)


def _signed(bits: int) -> int:
    return bits - 2**32 if bits >= 2**31 else bits


def _on_halves(call: _Call, *args: Any) -> None:
    """A2 has And and Or on 16 bits only."""
    *tensors, extent = args
    doubled = extent._replace(mask=extent.mask * 2) if isinstance(extent, Repeats) else extent * 2
    call(*(each.view(np.uint16) for each in tensors), doubled)
