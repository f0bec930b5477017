"""Writing a body, afresh or from parts of others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.mapreduce import Instruction, Level, MapReduce, ancestry
from tilewright.ir.ops import ACCESSES, COMPARISONS, REDUCTIONS, Op
from tilewright.ir.view import View

# What an access becomes, given its indices.
Reader = Callable[[Instruction, Sequence[int]], int]


class BodyWriter:
    """Works out each value's level, and adds the broadcasts that it needs. Equal values are one.

    The views and scalars that it is given keep their places. Without a `swept_rank`, there are no ROW values.
    """

    def __init__(
        self, views: Iterable[View], scalars: Iterable[int] = (), swept_rank: int | None = None
    ) -> None:
        self.views, self.scalars = list(views), list(scalars)
        self.body: list[Instruction] = []
        self.constants: list[int | float] = []
        self._swept_rank = swept_rank
        self._numbers: dict[Instruction, int] = {}

    def add(self, op: Op, dtype: DType, *args: int, slot: int = 0, level: Level = Level.UNIFORM) -> int:
        """`level` is the least that the value has."""
        level = max([level, *(self.body[arg].level for arg in args)])
        if op in REDUCTIONS:
            args, level = (self.along_row(args[0]),), Level.ROW
        elif level is Level.ELEMENT and op is not Op.BROADCAST:
            args = tuple(self.along_row(x) if self.body[x].level is Level.ROW else x for x in args)
        instruction = Instruction(op, dtype, level, args, slot)
        if self._numbers.setdefault(instruction, len(self.body)) == len(self.body):
            self.body.append(instruction)
        return self._numbers[instruction]

    def access(self, op: Op, view: View, *indices: int) -> int:
        self.views.append(view)
        return self.add(op, view.dtype, *indices, slot=len(self.views) - 1, level=self._level_of(view))

    def _level_of(self, view: View) -> Level:
        moves = self._swept_rank is None or any(view.strides[len(view.strides) - self._swept_rank :])
        return Level.ELEMENT if moves else Level.ROW

    def constant(self, number: int | float, dtype: DType) -> int:
        self.constants.append(number)
        return self.add(Op.CONSTANT, dtype, slot=len(self.constants) - 1)

    def apply(self, op: Op, *args: int) -> int:
        """An operation whose operands say what its dtype is."""
        return self.add(op, BOOL if op in COMPARISONS else self.body[args[-1]].dtype, *args)

    def cast(self, value: int, dtype: DType) -> int:
        return value if self.body[value].dtype == dtype else self.add(Op.CAST, dtype, value)

    def along_row(self, value: int) -> int:
        _, dtype, level, _, _ = self.body[value]
        return value if level is Level.ELEMENT else self.add(Op.BROADCAST, dtype, value, level=Level.ELEMENT)

    def take(self, work: MapReduce, roots: Sequence[int], read: Reader) -> list[int]:
        """Repeat some of a map-reduce's values here, with all that they need."""
        renamed: dict[int, int] = {}
        for value in ancestry(work.body, roots, lambda _: False):
            op, dtype, _, sources, slot = instruction = work.body[value]
            args = [renamed[source] for source in sources]
            if op in ACCESSES:
                renamed[value] = read(instruction, args)
            elif op is Op.CONSTANT:
                renamed[value] = self.constant(work.constants[slot], dtype)
            elif op is Op.SCALAR:
                self.scalars.append(work.scalars[slot])
                renamed[value] = self.add(op, dtype, slot=len(self.scalars) - 1)
            else:
                renamed[value] = args[0] if op is Op.BROADCAST else self.add(op, dtype, *args)
        return [renamed[root] for root in roots]


def rewritten(
    work: MapReduce,
    stores: Sequence[int],
    access: Callable[..., int] = BodyWriter.access,
) -> MapReduce:
    """The work for only these of its stores. `access` stands in for the method of that name."""
    writer = BodyWriter((work.views[operand] for operand in stores), (), work.swept_rank)
    roots = [work.stores[operand] for operand in stores]
    values = writer.take(work, roots, lambda x, indices: access(writer, x.op, work.views[x.slot], *indices))
    stored = tuple(
        writer.along_row(value) if work.body[root].level is Level.ELEMENT else value
        for root, value in zip(roots, values, strict=True)
    )
    return replace(
        work,
        views=tuple(writer.views),
        scalars=tuple(writer.scalars),
        body=tuple(writer.body),
        stores=stored,
        constants=tuple(writer.constants),
    )


def as_map_reduce(dst: View, src: View) -> MapReduce:
    """A copy between views of one shape and dtype, along their last axis."""
    writer = BodyWriter([dst], (), swept_rank := min(1, len(dst.shape)))
    value = writer.access(Op.LOAD, src)
    stores = (writer.along_row(value) if swept_rank else value,)
    return MapReduce(tuple(writer.views), swept_rank, tuple(writer.body), stores)
