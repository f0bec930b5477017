"""A fused kernel's arithmetic as a graph of what the vector unit has: float32 primitives on tiles."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.ascend.kernels.fused.geometry import Geometry, Variation
from tilewright.ir.dtypes import FLOAT32, DType
from tilewright.ir.mapreduce import reachable, sweep_depth
from tilewright.ir.ops import Op


class Prim(enum.StrEnum):
    """Each comment says what a node's `detail` is."""

    CONSTANT = enum.auto()  # the bits of a float32, or of an int32 for the integer primitives
    PARAMETER = enum.auto()  # its name in the tiling data; a float, unless the dtype is INT64
    LOAD = enum.auto()  # the operand
    DIGIT = enum.auto()  # which, of how many, of an integer that the scalar unit holds
    CONVERT = enum.auto()
    FROM_INT = enum.auto()  # between a float and the bits of an int32
    TO_INT = enum.auto()
    COPY = enum.auto()
    SPREAD = enum.auto()  # makes an element per line usable along the lanes
    READ = enum.auto()  # the same by the scalar unit, where all lines are of one row
    REDUCE = enum.auto()  # Op.SUM, MAX, MIN or PROD, along the swept axis
    FOLD = enum.auto()  # the same, of a REDUCE's lines where they are of one row; each line gets the result
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # within 1 ulp
    MIN = enum.auto()
    MAX = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    LN = enum.auto()
    FLOOR = enum.auto()
    RINT = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    PRECISE_DIV = enum.auto()  # only where the chip has vector registers

    # In VFs only.
    RSQRT = enum.auto()
    MUL_ADD = enum.auto()
    EXP_SUB = enum.auto()
    CHOOSE = enum.auto()  # the comparison of the first two arguments, which picks the third or the fourth

    # In plain calls only: on the bits as an int32, and a constant.
    INT_ADD = enum.auto()
    INT_MUL = enum.auto()
    INT_MIN = enum.auto()
    INT_MAX = enum.auto()
    INT_SUB = enum.auto()  # of two values


PRIMITIVES = {
    Op.ADD: Prim.ADD,
    Op.SUBTRACT: Prim.SUB,
    Op.MULTIPLY: Prim.MUL,
    Op.MINIMUM: Prim.MIN,
    Op.MAXIMUM: Prim.MAX,
    Op.ABS: Prim.ABS,
    Op.SQRT: Prim.SQRT,
    Op.EXP: Prim.EXP,
    Op.LOG: Prim.LN,
    Op.FLOOR: Prim.FLOOR,
    Op.RINT: Prim.RINT,
    Op.AND: Prim.MIN,
    Op.OR: Prim.MAX,
}
"""The operations that are one instruction. A boolean is the float 0 or 1."""

Value: TypeAlias = "Node | float"
_COMMUTATIVE = (Prim.ADD, Prim.MUL, Prim.MIN, Prim.MAX)
_NEED_A_TILE = (Prim.CONVERT, Prim.FROM_INT, Prim.TO_INT, Prim.FLOOR, Prim.RINT)
"""Their plain calls have no strided form."""


@dataclass(frozen=True, eq=False)
class Node:
    """A value. It has operators so that formulas read as such."""

    flow: Flow
    number: int
    """Greater than its arguments'."""
    op: Prim
    args: tuple[Node, ...]
    detail: Any
    dtype: DType
    form: Variation
    depth: int
    """How many sweeps along the row must end before it is known."""
    is_streamed: bool
    """Whether it changes from one chunk of a row to the next."""

    @property
    def constant(self) -> float | None:
        return float(np.uint32(self.detail).view(np.float32)) if self.op is Prim.CONSTANT else None

    def __call__(self, op: Prim, *others: Value) -> Node:
        return self.flow.apply(op, self, *others)

    def __add__(self, other: Value) -> Node:
        return self(Prim.ADD, other)

    def __sub__(self, other: Value) -> Node:
        return self(Prim.SUB, other)

    def __mul__(self, other: Value) -> Node:
        return self(Prim.MUL, other)

    def __truediv__(self, other: Value) -> Node:
        return self(Prim.DIV, other)

    def __neg__(self) -> Node:
        return self * -1.0

    def __abs__(self) -> Node:
        return self(Prim.ABS)

    def __and__(self, bits: int) -> Node:
        return self(Prim.AND, self.flow.bits(bits))

    def multiply_add(self, factor: Value, term: Value) -> Node:
        """With one rounding or two."""
        is_fused = self.flow.in_registers and self.form
        return self(Prim.MUL_ADD, factor, term) if is_fused else self * factor + term

    def clip(self, low: float, high: float) -> Node:
        """NaN stays NaN."""
        return self(Prim.MAX, low)(Prim.MIN, high)


class Flow:
    """Makes nodes, each once. A scalar meets a tile as an immediate, and an element per line is spread.

    With `reads_rows`, a row's results become scalars. Plain calls take those faster, but must wait for them.
    """

    def __init__(self, geometry: Geometry, *, in_registers: bool, reads_rows: bool) -> None:
        self._reads_rows = reads_rows
        self.geometry = geometry
        self.in_registers = in_registers
        self.nodes: list[Node] = []
        self._known: dict[Hashable, Node] = {}

    def make(
        self,
        op: Prim,
        args: tuple[Node, ...],
        form: Variation,
        detail: Hashable = None,
        dtype: DType = FLOAT32,
        *,
        is_shared: bool = True,
    ) -> Node:
        key = (op, args, form, detail, dtype)
        if is_shared and key in self._known:
            return self._known[key]
        depth = sweep_depth((arg.depth for arg in args), reduces=op is Prim.REDUCE)
        if op is Prim.LOAD:
            assert isinstance(detail, int)
            is_streamed = self.geometry.operands[detail].is_streamed
        else:
            spans_row = self.geometry.swept_form in form and op is not Prim.SPREAD
            is_streamed = op is not Prim.REDUCE and (spans_row or any(arg.is_streamed for arg in args))
        node = Node(self, len(self.nodes), op, args, detail, dtype, form, depth, is_streamed)
        self.nodes.append(node)
        if is_shared:
            self._known[key] = node
        return node

    def bits(self, bits: int) -> Node:
        return self.make(Prim.CONSTANT, (), Variation.SCALAR, bits % 2**32)

    def node(self, value: Value) -> Node:
        if isinstance(value, Node):
            return value
        with np.errstate(over="ignore"):
            return self.bits(int(np.float32(value).view(np.uint32)))

    def apply(self, op: Prim, *values: Value, detail: Hashable = None, dtype: DType = FLOAT32) -> Node:
        args = [self.node(value) for value in values]
        form = Variation.SCALAR
        for arg in args:
            form |= arg.form
        form = form or self.geometry.kept_form  # the scalar unit has few of these operations
        if op in _NEED_A_TILE:
            args = [self.expand(args[0], form)]
        args = [self._usable(arg, form) for arg in args]
        if op in _COMMUTATIVE and not args[0].form:
            args.reverse()
        return self.make(op, tuple(args), form, detail, dtype)

    def _usable(self, node: Node, form: Variation) -> Node:
        return self.spread(node) if form is Variation.FULL else node

    def spread(self, node: Node, *, is_shared: bool = True) -> Node:
        if node.form is not Variation.LINES:
            return node
        if self._reads_rows and node.depth and not node.is_streamed:
            return self.make(Prim.READ, (node,), Variation.SCALAR)
        return self.make(Prim.SPREAD, (node,), Variation.FULL, is_shared=is_shared)

    def copy(self, node: Node, form: Variation) -> Node:
        """The value in a buffer that nothing else refers to."""
        return self.make(Prim.COPY, (self._usable(node, form),), form, is_shared=False)

    def expand(self, node: Node, form: Variation) -> Node:
        """The value with every element of that form in UB."""
        return node if node.form is form and node.op is not Prim.SPREAD else self.copy(node, form)

    def convert(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype == dtype else self.apply(Prim.CONVERT, node, dtype=dtype)

    def keep(self, roots: Iterable[Node]) -> None:
        """Forget the nodes that a cheaper formula has left unused. The tiling data keeps its fields."""
        used = reachable(roots, lambda node: node.args)
        self.nodes = [node for node in self.nodes if node in used or node.op is Prim.PARAMETER]

    def sources(self, node: Node) -> tuple[Node, ...]:
        """What must be at hand to compute a node. A VF spreads an element as it loads it."""
        return tuple(map(self.held, node.args))

    def held(self, node: Node) -> Node:
        return node.args[0] if self.in_registers and node.op is Prim.SPREAD else node

    def stages(self, stores: Collection[Node], *, stores_last: bool) -> list[tuple[list[Node], list[Node]]]:
        """For each sweep, the values of whole rows that are computed before it, and what it computes."""
        needed = self.ancestry(stores)
        last = max(node.depth for node in needed)
        swept = [node for node in needed if node.is_streamed or node.op is Prim.REDUCE]
        read = {source for node in swept for source in self.sources(node)}
        stages: list[tuple[list[Node], list[Node]]] = [([], []) for _ in range(last + 1)]
        for node in needed:
            if node.op is Prim.REDUCE:
                stages[node.depth - 1][1].append(node)
            elif node.is_streamed and node in stores:
                stages[last if stores_last else node.depth][1].append(node)
            elif not node.is_streamed and (node in stores or (node in read and node.depth)):
                stages[node.depth][0].append(node)
        return stages

    def ancestry(
        self, roots: Iterable[Node], is_given: Callable[[Node], bool] = lambda _: False
    ) -> list[Node]:
        """The roots and all that they depend on, in order. Given nodes are listed but not looked behind."""
        found = reachable(roots, lambda node: () if is_given(node) else self.sources(node))
        return sorted(found, key=lambda node: node.number)
