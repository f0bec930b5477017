"""Finding a mask that hides all above a diagonal, so that the kernel need neither load it nor go there."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.kernels.mixed.maps import constant_matrix, pruned, without_idle_views
from tilewright.ir.chain import Chain
from tilewright.ir.dtypes import BOOL, FLOATS
from tilewright.ir.mapreduce import ancestry
from tilewright.ir.ops import Op
from tilewright.ir.products import Map
from tilewright.ir.sizes import at_most, dims_of, same

_Affine: TypeAlias = tuple[int, int, int]
"""The factors of the row and of the column, and a constant."""


@dataclass(frozen=True)
class CausalChain(Chain):
    diagonal: int = 0
    """Whatever the middle makes of it, the score of row i and column j is -inf if j > i + diagonal."""

    def __str__(self) -> str:
        return f"causal {super().__str__()}"


def as_causal(work: Chain, score: int, weights: Mapping[int, Any]) -> Chain:
    """The chain with its causal mask taken out of the middle, or as it is if it has none."""
    if (found := _Finder(work, weights).mask_of(score)) is None:
        return work
    masked, unmasked, diagonal = found
    work = without_idle_views(
        replace(work, middle=_bypassing(work.middle, masked, unmasked)), work.factors.stop
    )
    if at_most(work.n - 1, diagonal):
        return work
    return CausalChain(
        work.views, work.middle, diagonal, maps=work.maps, scalars=work.scalars, notes=work.notes
    )


def _bypassing(formula: Map, value: int, substitute: int) -> Map:
    body = tuple(
        x._replace(args=tuple(substitute if a == value else a for a in x.args)) for x in formula.body
    )
    return pruned(replace(formula, body=body))


class _Finder:
    def __init__(self, work: Chain, weights: Mapping[int, Any]) -> None:
        self._work, self._weights, self._body = work, weights, work.middle.body

    def mask_of(self, value: int) -> tuple[int, int, int] | None:
        """The value that masks, the one that it masks, and the diagonal. All that follows must keep -inf."""
        op, dtype, _, args, _ = self._body[value]
        if op is Op.CAST and dtype in FLOATS:
            return self.mask_of(args[0])
        pairs = {Op.WHERE: [(1, 2), (2, 1)], Op.ADD: [(0, 1), (1, 0)]}.get(op, [])
        for scores, other in ((args[a], args[b]) for a, b in pairs):
            if self._work.middle.input not in ancestry(self._body, [scores], lambda _: False):
                continue
            if op is Op.ADD:
                table = self._table(other)
                is_mask = table is not None and bool(((table == 0) | (table == -np.inf)).all())
                diagonal = _diagonal_of(table == 0) if is_mask and table is not None else None
            elif self._number(other) == -math.inf:
                diagonal = self._diagonal(args[0], keeps=scores == args[1])
            else:
                continue
            return self.mask_of(scores) if diagonal is None else (value, scores, diagonal)
        return None

    def _number(self, value: int) -> float | None:
        op, _, _, _, slot = self._body[value]
        number = self._work.middle.constants[slot] if op is Op.CONSTANT else None
        return None if dims_of(number) else number

    def _diagonal(self, condition: int, *, keeps: bool) -> int | None:
        """`keeps` is what the condition is where a score counts."""
        op, _, _, args, _ = self._body[condition]
        if op is Op.NOT:
            return self._diagonal(args[0], keeps=not keeps)
        if op not in (Op.LESS, Op.LESS_EQUAL):
            table = self._table(condition)
            return None if table is None or table.dtype != BOOL else _diagonal_of(table == keeps)
        if (difference := self._difference(*(args if keeps else reversed(args)))) is None:
            return None
        row, column, constant = difference
        is_strict = (op is Op.LESS) == keeps
        return -constant - is_strict if column == 1 and (row == -1 or same(self._work.m, 1)) else None

    def _difference(self, left: int, right: int, sign: int = -1) -> _Affine | None:
        a, b = self._affine(left), self._affine(right)
        return a and b and (a[0] + sign * b[0], a[1] + sign * b[1], a[2] + sign * b[2])

    def _affine(self, value: int) -> _Affine | None:
        op, dtype, _, args, slot = self._body[value]
        if dtype.itemsize < 4:  # which cannot count far
            return None
        if op in (Op.CAST, Op.BROADCAST):
            return self._affine(args[0])
        if op in (Op.ADD, Op.SUBTRACT):
            return self._difference(args[0], args[1], 1 if op is Op.ADD else -1)
        if op is Op.CONSTANT:
            number: Any = self._work.middle.constants[slot]
            return (0, 0, number) if dims_of(number) else (0, 0, int(number)) if number % 1 == 0 else None
        view = self._work.views[slot]
        if op is not Op.IOTA or not all(same(stride, 0) for stride in view.batch_strides):
            return None
        size = dtype.itemsize
        return view.row_stride // size, view.column_stride // size, view.offset_bytes // size

    def _table(self, value: int) -> NDArray[Any] | None:
        """A constant matrix that all batches share."""
        op, dtype, _, args, slot = self._body[value]
        if op is Op.CAST and dtype in FLOATS:
            return self._table(args[0]) if self._body[args[0]].dtype in FLOATS else None
        return constant_matrix(self._work.views[slot], self._weights) if op is Op.LOAD else None


def _diagonal_of(kept: NDArray[np.bool_]) -> int | None:
    counts = kept.sum(axis=1)
    diagonal = int((counts - 1 - np.arange(len(kept))).max(initial=-len(kept), where=counts > 0))
    return diagonal if np.array_equal(kept, np.tri(len(kept), kept.shape[1], diagonal, bool)) else None
