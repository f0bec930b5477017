"""MapReduce: elementwise operations and reductions over one iteration space of rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

from tilewright.ir.axes import Axis
from tilewright.ir.dtypes import DType
from tilewright.ir.ops import ACCESSES, REDUCTIONS, Op
from tilewright.ir.sizes import same
from tilewright.ir.view import along, axes_of
from tilewright.ir.work import Work

T = TypeVar("T")


class Level(IntEnum):
    """How often a value changes."""

    UNIFORM = 0
    ROW = 1
    ELEMENT = 2


class Instruction(NamedTuple):
    """A value, known by its position in the body.

    A ROW value reaches an ELEMENT instruction only through a BROADCAST, and a reduction's argument is
    always an ELEMENT value. UNIFORM values may be used anywhere. A GATHER changes as often as its
    indices or its view do.
    """

    op: Op
    dtype: DType
    level: Level
    args: tuple[int, ...] = ()
    slot: int = 0  # which view an access is of, or which constant or scalar this is


Body = tuple[Instruction, ...]


@dataclass(frozen=True)
class MapReduce(Work):
    """For each row (an index of `kept`), evaluate `body` along the row (every index of `swept`).

    All views have one shape, whose last `swept_rank` axes are the swept ones. Every reduction is over all
    of those. Without reductions, they are the innermost axis, or those of a statistic that an earlier
    kernel computed. Axes are merged, slowest first; none is empty, and either list may be. View
    i < len(stores) receives the value stores[i]: once per element if that is an ELEMENT value, else once
    per row. The other views are loaded.

    Elements are stored only in the last sweep along a row, and only after all the loads of the same
    position, which is what lets a kernel run in place.
    """

    swept_rank: int
    body: Body
    stores: tuple[int, ...]
    constants: tuple[int | float, ...] = ()  # apart from the body, so that code does not depend on them
    # 0.0 equals -0.0, so steps are told apart by how their constants are spelt too.
    _spelling: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_spelling", repr(self.constants))

    @property
    def write_count(self) -> int:
        return len(self.stores)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.views)

    @property
    def kept(self) -> tuple[Axis, ...]:
        return self.axes[: len(self.axes) - self.swept_rank]

    @property
    def swept(self) -> tuple[Axis, ...]:
        return self.axes[len(self.axes) - self.swept_rank :]

    def as_kernel_sees_it(self) -> Self:
        """Views of one buffer keep one number, the first's, so that a kernel can move them together."""
        seen = super().as_kernel_sees_it()
        return seen.renamed(lambda operand: self.buffers.index(self.buffers[operand]))

    def with_axes(self, kept: Sequence[Axis], swept: Sequence[Axis]) -> "MapReduce":
        """The same body under other loops."""
        return replace(self, views=along([*kept, *swept], self.views), swept_rank=len(swept))

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.kept)

    @property
    def row_elems(self) -> int:
        return math.prod(axis.extent for axis in self.swept)

    def runs_in_place(self, written: int, read: int) -> bool:
        mine, theirs = self.views[written], self.views[read]
        in_step = same((mine.strides, mine.offset_bytes), (theirs.strides, theirs.offset_bytes))
        is_alike = mine.dtype.itemsize == theirs.dtype.itemsize and not theirs.indirect
        return in_step and is_alike and self.body[self.stores[written]].level is Level.ELEMENT

    def __str__(self) -> str:
        kept, swept = ([axis.extent for axis in axes] for axes in (self.kept, self.swept))
        reductions = sum(instruction.op in REDUCTIONS for instruction in self.body)
        return f"map-reduce of {kept} rows x {swept}: {len(self.body)} values, {reductions} reduced"

    def listing(self) -> str:
        def view(operand: int) -> str:
            kept, swept = ([axis.strides[operand] for axis in axes] for axes in (self.kept, self.swept))
            return f"operand {operand} + {self.views[operand].offset_bytes} B, strides {kept} x {swept}"

        lines = [str(self)]
        for value, (op, dtype, level, args, slot) in enumerate(self.body):
            detail = ", ".join(f"%{arg}" for arg in args)
            if op in ACCESSES:
                detail = view(slot) + f" at {detail}" * bool(args)
            elif not args:
                detail = str(self.constants[slot] if op is Op.CONSTANT else slot)
            lines.append(f"  %{value}: {level.name.lower()} {dtype} = {op} {detail}")
        lines += [f"  store %{value} to {view(operand)}" for operand, value in enumerate(self.stores)]
        return "\n".join(lines)


def sweep_depth(depths_of_args: Iterable[int], *, reduces: bool) -> int:
    """How many sweeps along the row must end before a value can be known."""
    return max(depths_of_args, default=0) + reduces


def sweeps_before(body: Body) -> list[int]:
    """The `sweep_depth` of each value."""
    depths: list[int] = []
    for x in body:
        depths.append(sweep_depth((depths[arg] for arg in x.args), reduces=x.op in REDUCTIONS))
    return depths


def reachable(roots: Iterable[T], sources: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots, their sources, and so on, in any graph."""
    found, pending = set[T](), list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += sources(value)
    return found


def ancestry(body: Body, values: Iterable[int], is_given: Callable[[int], bool]) -> list[int]:
    """`values` and all that they depend on, in order. Given values are listed but not looked behind."""
    return sorted(reachable(values, lambda value: () if is_given(value) else body[value].args))
