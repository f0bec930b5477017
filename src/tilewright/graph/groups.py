"""A group: the nodes that one fused kernel computes, each at an index, and their lowering to steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tilewright.graph.indexing import Affine, Index, Space
from tilewright.graph.nodes import Node
from tilewright.ir.axes import Axis, merge_axes
from tilewright.ir.copy import Copy
from tilewright.ir.dtypes import DType
from tilewright.ir.layout import Shape
from tilewright.ir.mapreduce import Instruction, Level, MapReduce
from tilewright.ir.ops import REDUCTIONS, Op
from tilewright.ir.program import Step
from tilewright.ir.sizes import same, typical
from tilewright.ir.view import View, along, axes_of

# LLVM's time per instruction grows with a function's size, so long graphs are cut into kernels this big.
# Each value asks for at most three more, which keeps a group under the launcher's limit on operands.
MAX_VALUES = 500


@dataclass(eq=False)
class Use:
    """A group's need for a node at an index. It is met by another use, by a load, or from operands."""

    group: "Group"
    node: Node
    index: Index
    same_as: "Use | None" = None
    loaded_from: View | None = None
    accesses: View | None = None  # of a gather or an iota: the place whose axes are the node's
    operands: list["Use"] = field(default_factory=list)

    @property
    def origin(self) -> "Use":
        use = self
        while use.same_as is not None:
            use = use.same_as
        return use


class Group:
    """Grown backwards from its stores. A group with a higher `number` runs earlier."""

    def __init__(self, number: int, root: Node) -> None:
        self.number = number
        self.space = Space()
        self.reduction = root.reduction
        self.stores: list[tuple[Use, View]] = []
        self.members: list[Use] = []  # each before its operands
        self._indices: dict[Shape, Index] = {}

    @property
    def has_room(self) -> bool:
        return len(self.members) + len(self.stores) < MAX_VALUES

    def new_use(self, node: Node, index: Index) -> Use:
        long_axes = [(extent, i) for extent, i in zip(node.shape, index, strict=True) if extent > 1]
        self._indices.setdefault(tuple(extent for extent, _ in long_axes), tuple(i for _, i in long_axes))
        return Use(self, node, index)

    def load(self, use: Use, place: View) -> None:
        use.loaded_from = place
        self.members.append(use)

    def index_for(self, node: Node) -> Index | None:
        """An index at which this group could also store `node`, which it has no need of."""
        known = self._indices.get(tuple(extent for extent in node.shape if extent > 1))
        mine, theirs = self.reduction, node.reduction
        if known is None or (mine and theirs and not same(mine.shape, theirs.shape)):
            return None
        coordinates = iter(known)
        index = tuple(next(coordinates) if extent > 1 else Affine() for extent in node.shape)
        return index if self.space.covers(node, index) else None

    def view(self, use: Use, place: View) -> View:
        """What a use touches of its node's place, with an axis for each of the group's variables."""
        offset_bytes, terms = self.space.combine(use.index, place.strides, place.offset_bytes)
        variables, coefficients = self.space.variables, dict(terms)
        return place._replace(
            shape=tuple(self.space.extents[variable] for variable in variables),
            strides=tuple(coefficients.get(variable, 0) for variable in variables),
            offset_bytes=offset_bytes,
        )

    def steps(self) -> Iterator[Step]:
        """One fused step, or a copy per store if there is nothing to compute."""
        if any(use.loaded_from is None for use in self.members):
            yield _BodyBuilder(self).step()
            return
        for use, place in self.stores:
            assert use.origin.loaded_from is not None
            yield Copy.between(self.view(use, place), self.view(use.origin, use.origin.loaded_from))


class _BodyBuilder:
    """Builds a group's MapReduce."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.operands = [group.view(use, place) for use, place in group.stores]
        self.loads: dict[Use, int] = {}
        slots: dict[tuple[View, Use | None], int] = {}  # each gather has a view of its own
        for use in reversed(group.members):
            if place := use.loaded_from or use.accesses:
                operand = group.view(use, place), use if place.indirect else None
                self.loads[use] = slots.setdefault(operand, len(group.stores) + len(slots))
        self.operands += (view for view, _ in slots)
        self.kept = self._axes([v for v in group.space.variables if v not in group.space.reduced])
        self.swept = self._axes(group.space.reduced)
        if not self.swept:
            self.kept, self.swept = self.kept[:-1], self.kept[-1:]
        self.body: list[Instruction] = []
        self.constants: list[int | float] = []
        self.scalars: list[int] = []
        self._values: dict[Use, int] = {}
        self._shared: dict[Instruction, int] = {}
        self._follows_reduction: list[bool] = []

    def _axes(self, variables: list[int]) -> tuple[Axis, ...]:
        """The variables as merged axes, those that move furthest through memory outermost."""
        by_variable = dict(zip(self.group.space.variables, axes_of(self.operands), strict=True))
        axes = [by_variable[variable] for variable in variables]
        return merge_axes(sorted(axes, key=lambda axis: -sum(abs(typical(x)) for x in axis.strides)))

    def step(self) -> Step:
        for use in reversed(self.group.members):
            self._values[use] = self._lower(use)
        stores = []
        for operand, (use, _) in enumerate(self.group.stores):
            value = self._values[use.origin]
            stores.append(self._along_row(value) if self._level_of(operand) is Level.ELEMENT else value)
        views = along(self.kept + self.swept, self.operands)
        body, constants = tuple(self.body), tuple(self.constants)
        return MapReduce(views, len(self.swept), body, tuple(stores), constants, scalars=tuple(self.scalars))

    def _level_of(self, operand: int) -> Level:
        return Level.ELEMENT if any(axis.strides[operand] for axis in self.swept) else Level.ROW

    def _lower(self, use: Use) -> int:
        op, dtype = Op.LOAD if use.loaded_from else use.node.op, use.node.dtype
        if op in (Op.CONSTANT, Op.SCALAR):
            table: list[Any] = self.constants if op is Op.CONSTANT else self.scalars
            table.append(use.node.attribute)
            return self._add(op, dtype, Level.UNIFORM, slot=len(table) - 1)
        args = [self._values[operand.origin] for operand in use.operands]
        if op in REDUCTIONS:
            return self._add(op, dtype, Level.ROW, self._along_row(args[0]))
        level, slot = max((self.body[arg].level for arg in args), default=Level.UNIFORM), 0
        if use in self.loads:
            slot = self.loads[use]
            level = max(level, self._level_of(slot))
        if level is Level.ELEMENT:
            args = [self._along_row(arg) if self.body[arg].level is Level.ROW else arg for arg in args]
        return self._add(op, dtype, level, *args, slot=slot)

    def _along_row(self, value: int) -> int:
        source = self.body[value]
        return (
            value
            if source.level is Level.ELEMENT
            else self._add(Op.BROADCAST, source.dtype, Level.ELEMENT, value)
        )

    def _add(self, op: Op, dtype: DType, level: Level, *args: int, slot: int = 0) -> int:
        """Equal instructions are one value, but for the broadcasts that broadcast_cse has to judge."""
        instruction = Instruction(op, dtype, level, args, slot)
        follows_reduction = op in REDUCTIONS or any(self._follows_reduction[arg] for arg in args)
        if instruction not in self._shared or (op is Op.BROADCAST and follows_reduction):
            self._shared[instruction] = len(self.body)
            self.body.append(instruction)
            self._follows_reduction.append(follows_reduction)
        return self._shared[instruction]
