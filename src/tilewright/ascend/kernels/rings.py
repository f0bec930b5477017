"""What the kernels of products share: loops over pieces, operands in GM, and buffers filled in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ascend.chips import Memory
from tilewright.ascend.ir.expr import Const, Expr, Scalar, minimum
from tilewright.ascend.ir.tensors import DType, Tensor
from tilewright.ascend.language.builder import Builder


class Span(NamedTuple):
    """A range along one axis."""

    start: Expr
    size: Expr


@contextlib.contextmanager
def spans(k: Builder, axis: str, total: Expr, step: Scalar, *, several: bool) -> Iterator[Span]:
    """Repeat the block for each piece of `total`. Unless there may be `several`, no loop is written."""
    if several:
        with k.loop(f"{axis}_start", 0, total, step) as start:
            yield Span(start, k.let(f"{axis}_size", minimum(step, total - start)))
    else:
        yield Span(Const(0), total)


@contextlib.contextmanager
def each(k: Builder, name: str, count: Scalar, *, several: bool) -> Iterator[Expr]:
    """Repeat the block `count` times. Unless there may be `several`, no loop is written."""
    with k.loop(name, count) if several else contextlib.nullcontext(Const(0)) as index:
        yield index


def declare(k: Builder, name: str, dtype: DType, *, is_output: bool = False) -> Tensor:
    """An operand in GM, at its first element."""
    tensor = (k.output if is_output else k.input)(name, dtype, k.param(f"{name}_elements"))
    return tensor[k.param(f"{name}_offset")]


class Ring:
    """A buffer whose slots are filled in turn, across all loops and without a break."""

    def __init__(
        self, k: Builder, name: str, dtype: DType, count: Scalar, memory: Memory, slots: int
    ) -> None:
        self._k = k
        self.tensor = k.buffer(name, dtype, count, memory=memory, slots=slots)
        self._turn = k.var(f"{name}_turn", -1) if slots > 1 else None
        if self._turn is not None:
            self.tensor = self.tensor.slot(self._turn)

    def advance(self, by: Scalar = 1) -> Tensor:
        if self._turn is not None:
            self._k.assign(self._turn, self._turn + by)
        return self.tensor
