"""MapReduce: elementwise operations and reductions over one iteration space of rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tilewright.ir.axes import Axis
from tilewright.ir.dtypes import DType
from tilewright.ir.ops import REDUCTIONS, Op


class Level(IntEnum):
    """How often a value changes."""

    UNIFORM = 0
    ROW = 1
    ELEMENT = 2


class Instruction(NamedTuple):
    """A value, known by its position in the body.

    A ROW value reaches an ELEMENT instruction only through a BROADCAST, and a reduction's argument is
    always an ELEMENT value. UNIFORM values may be used anywhere.
    """

    op: Op
    dtype: DType
    level: Level
    args: tuple[int, ...] = ()
    slot: int = 0  # which operand a LOAD reads, or which constant or scalar this is


Body = tuple[Instruction, ...]


@dataclass(frozen=True)
class MapReduce:
    """For each row (an index of `kept`), evaluate `body` along the row (every index of `swept`).

    Every reduction is over all the swept axes. Without reductions, they are the innermost axis, or
    those of a statistic that an earlier kernel computed. Axes are merged, slowest first, and have a byte
    stride for each operand; none is empty, and either list may be. Operand i < len(stores) receives the
    value stores[i]: once per element if that is an ELEMENT value, else once per row. The other operands
    are loaded.

    Elements are stored only in the last sweep along a row, and only after all the loads of the same
    position, which is what lets a kernel run in place.
    """

    kept: tuple[Axis, ...]
    swept: tuple[Axis, ...]
    offsets_bytes: tuple[int, ...]
    body: Body
    stores: tuple[int, ...]
    constants: tuple[int | float, ...] = ()  # apart from the body, so that code does not depend on them

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.kept)

    @property
    def row_elems(self) -> int:
        return math.prod(axis.extent for axis in self.swept)

    def runs_in_place(self, written: int, read: Sequence[int]) -> bool:
        """Whether the operands `read` may be the very memory of the operand `written`."""
        words = [self.offsets_bytes, *(axis.strides for axis in self.kept + self.swept)]
        in_step = all(word[operand] == word[written] for word in words for operand in read)
        return in_step and self.body[self.stores[written]].level is Level.ELEMENT

    def __str__(self) -> str:
        kept, swept = ([axis.extent for axis in axes] for axes in (self.kept, self.swept))
        reductions = sum(instruction.op in REDUCTIONS for instruction in self.body)
        return f"map-reduce of {kept} rows x {swept}: {len(self.body)} values, {reductions} reduced"

    def listing(self) -> str:
        def view(operand: int) -> str:
            kept, swept = ([axis.strides[operand] for axis in axes] for axes in (self.kept, self.swept))
            return f"operand {operand} + {self.offsets_bytes[operand]} B, strides {kept} x {swept}"

        lines = [str(self)]
        for value, (op, dtype, level, args, slot) in enumerate(self.body):
            detail = ", ".join(f"%{arg}" for arg in args)
            if not args:
                detail = (
                    view(slot) if op is Op.LOAD else str(self.constants[slot] if op is Op.CONSTANT else slot)
                )
            lines.append(f"  %{value}: {level.name.lower()} {dtype} = {op} {detail}")
        lines += [f"  store %{value} to {view(operand)}" for operand, value in enumerate(self.stores)]
        return "\n".join(lines)


def sweeps_before(body: Body) -> list[int]:
    """For each value, how many sweeps along the row must end before it can be known."""
    depths: list[int] = []
    for instruction in body:
        depths.append(
            max((depths[arg] for arg in instruction.args), default=0) + (instruction.op in REDUCTIONS)
        )
    return depths


def ancestry(body: Body, values: Iterable[int], is_given: Callable[[int], bool]) -> list[int]:
    """`values` and all that they depend on, in order. Given values are listed but not looked behind."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += () if is_given(value) else body[value].args
    return sorted(found)
