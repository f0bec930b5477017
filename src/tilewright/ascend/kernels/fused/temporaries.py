"""The buffers of a fused kernel, laid out for UB's banks, and the lending of them to temporaries.

Where a bank has one port, a call slows down if its two sources are a whole period apart, or if it writes half
a period from a source that lies in the same 64 KiB. So buffers are even or odd, half a period apart, and
the odd temporaries lie at the bottom of UB, far from the even ones.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, cast

from tilewright.ascend.ir.expr import Const, Expr, align_up
from tilewright.ascend.ir.tensors import Buffer, Tensor
from tilewright.ascend.kernels.fused.flow import Node
from tilewright.ascend.language.builder import Builder
from tilewright.ir.dtypes import DType


class TemporaryKind(NamedTuple):
    """Temporaries of one kind can take each other's buffers."""

    name: str
    dtype: DType


@dataclass(frozen=True, eq=False)
class _Spare:
    kind: TemporaryKind
    tensor: Tensor
    is_odd: bool = False
    only_for: Collection[Node] | None = None
    is_lent: bool = False
    """Whether it is an operand's, and only to be had within the current scope."""


class Temporaries:
    def __init__(self, k: Builder) -> None:
        self._k = k
        self._bottom: Expr = Const(0)
        self._borrowed: dict[Hashable, _Spare] = {}
        self._free: list[_Spare] = []

    def declare(
        self, name: str, dtype: DType, count: Expr, *, slots: int = 1, is_odd: bool, is_low: bool = False
    ) -> Tensor:
        period = self._k.chip.timing.bank_period_bytes // dtype.itemsize
        if not period:
            return self._k.buffer(name, dtype, count, slots=slots)
        shift = period // 2 * is_odd
        count, address = align_up(count + shift, period), self._bottom if is_low else None
        tensor = self._k.buffer(name, dtype, count, slots=slots, address=address)
        if is_low:
            self._bottom += cast(Buffer, tensor.storage).size_bytes
        return tensor[shift]

    def borrow(
        self, holder: Hashable, kind: TemporaryKind, count: Expr, user: Node | None, *, is_odd: bool
    ) -> Tensor:
        """A free buffer of either parity is better than a new one, which makes every tile smaller."""
        fits = [s for s in self._free if s.kind == kind and (s.only_for is None or user in s.only_for)]
        if fits := [spare for spare in fits if spare.is_odd == is_odd] or fits:
            self._free.remove(spare := fits[-1])
        else:
            spare = _Spare(kind, self.declare(*kind, count, is_odd=is_odd, is_low=is_odd), is_odd)
        self._borrowed[holder] = spare
        return spare.tensor

    def give_back(self, holder: Hashable) -> bool:
        """Whether it had one."""
        if spare := self._borrowed.pop(holder, None):
            self._free.append(spare)
        return spare is not None

    def is_odd(self, holder: Hashable) -> bool:
        return holder in self._borrowed and self._borrowed[holder].is_odd

    def lend(self, kind: TemporaryKind, tensor: Tensor, only_for: Collection[Node] | None = None) -> None:
        """An operand's tile. One that is free for all is last in line, since the next load into it waits."""
        spare = _Spare(kind, tensor, only_for=only_for, is_lent=True)
        self._free.insert(0 if only_for is None else len(self._free), spare)

    @contextmanager
    def scope(self) -> Iterator[None]:
        before = list(self._free)
        yield
        self._free = [spare for spare in self._free if not spare.is_lent or spare in before]
