"""Comparing UB tensors into a mask of bits, and choosing by such a mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ascend.chips import REPEAT_BYTES, Chip, Memory
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import Access, Cost, Machine, Operands, State, reading, writing
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa.scalar import as_element, require_element
from tilewright.ascend.language.isa.vector import FLOATS, NUMBERS, VectorCall, repeats, vector_cost
from tilewright.ascend.language.tracing import emitter
from tilewright.ir.integers import ceil_div

COMPARISONS = {
    "<": ("LT", np.less),
    "<=": ("LE", np.less_equal),
    ">": ("GT", np.greater),
    ">=": ("GE", np.greater_equal),
    "==": ("EQ", np.equal),
    "!=": ("NE", np.not_equal),
}
"""Each symbol's CMPMODE, and its meaning."""


def _require_mask(call: VectorCall, mask: Tensor) -> None:
    if mask.dtype != np.uint8:
        raise ParameterError(f"{call.name}: a mask is of uint8, with 8 elements' bits each; not {mask.dtype}")


@dataclass(frozen=True, eq=False)
class Compare(VectorCall):
    """Bit i of `dst`, counted from the lowest, says whether `a[i] symbol b[i]`. `b` may be a scalar."""

    a: Tensor
    symbol: str
    b: Tensor | Scalar
    count: Scalar

    reads = ("a", "b")

    @property
    def name(self) -> str:
        """Every CANN has this name of Compares."""
        return "Compare" if isinstance(self.b, Tensor) else "CompareScalar"

    def validate(self, chip: Chip) -> None:
        self.require_memory(Memory.UB, "dst", "a", *["b"] * isinstance(self.b, Tensor))
        self.require_same_dtype("a", "b")
        self.require_integers("count")
        _require_mask(self, self.dst)
        if self.symbol not in COMPARISONS:
            raise ParameterError(f"a comparison is one of {', '.join(COMPARISONS)}; not {self.symbol!r}")
        dtype = self.a.dtype.name
        is_known = dtype in (NUMBERS if chip.has_vector_registers else FLOATS)
        self.require_support(
            is_known or (dtype, self.symbol) == ("int32", "=="), chip, f"{self.symbol} on {dtype}"
        )
        if not isinstance(self.b, Tensor):
            require_element(self, self.a.dtype, "b")

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        if a.count * self.a.dtype.itemsize % REPEAT_BYTES:
            raise ParameterError(
                f"{self.name}: {a.count} elements are not a whole number of {REPEAT_BYTES} B repeats, "
                "and the device would drop the rest in silence"
            )
        self.check_operands(self.accesses(a), in_place=False)

    def accesses(self, a: Operands) -> Sequence[Access]:
        sources = (a.a, a.b) if isinstance(self.b, Tensor) else (a.a,)
        return *(reading(x, a.count, needs=State.FILLER) for x in sources), writing(
            a.dst, a.count // 8, leaves=None
        )

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        *sources, destination = accesses
        scalar = [] if isinstance(self.b, Tensor) else [as_element(a.b, self.a.dtype)]
        holds = COMPARISONS[self.symbol][1](*map(machine.values, sources), *scalar)
        machine.values(destination)[...] = np.packbits(holds, bitorder="little")
        states = np.hstack([machine.states(source).reshape(a.count // 8, -1) for source in sources])
        machine.states(destination)[...] = states.min(axis=1, keepdims=True)

    def cost(self, a: Operands, chip: Chip) -> Cost:
        cost = vector_cost(chip, repeats(a.count * self.a.dtype.itemsize))
        return cost._replace(unmeasured="Compare")

    def spell(self, c: Speller) -> str:
        b = c(self.b) if isinstance(self.b, Tensor) else c.element(self.a.dtype, self.b)
        mode, count = COMPARISONS[self.symbol][0], c.cast("uint32_t", self.count)
        return f"{self.name}({c(self.dst)}, {c(self.a)}, {b}, CMPMODE::{mode}, {count})"


@dataclass(frozen=True, eq=False)
class Select(VectorCall):
    """`dst[i]` becomes `if_set[i]` where bit i of `mask` is 1, and `if_clear[i]` elsewhere."""

    mask: Tensor
    if_set: Tensor
    if_clear: Tensor
    count: Scalar

    reads = ("mask", "if_set", "if_clear")

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        self.require_support(chip.has_vector_registers, chip, "that a static-tensor kernel may call")
        self.require_same_dtype("dst", "if_set", "if_clear")
        self.require_support(self.dst.dtype.name in (*NUMBERS, "bfloat16"), chip, f"on {self.dst.dtype}")
        self.require_integers("count")
        _require_mask(self, self.mask)

    def check(self, a: Operands, chip: Chip) -> None:
        self.require_count(a.count, chip)
        self.check_operands(self.accesses(a), in_place=True)

    def accesses(self, a: Operands) -> Sequence[Access]:
        sides = (reading(x, a.count, needs=State.FILLER) for x in (a.if_set, a.if_clear))
        mask = reading(a.mask, ceil_div(a.count, 8), needs=State.FILLER)
        return mask, *sides, writing(a.dst, a.count, leaves=None)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        mask, *sides, destination = accesses
        is_set = np.unpackbits(machine.values(mask), count=a.count, bitorder="little")
        states = np.where(is_set[:, np.newaxis], *map(machine.states, sides))
        machine.values(destination)[...] = np.where(is_set, *map(machine.values, sides))
        machine.states(destination)[...] = np.minimum(states, machine.states(mask).repeat(8, 0)[: a.count])

    def cost(self, a: Operands, chip: Chip) -> Cost:
        cycles = repeats(a.count * self.dst.dtype.itemsize) * (1 + chip.timing.second_source_cycles)
        return vector_cost(chip, cycles)._replace(unmeasured="Select")

    def spell(self, c: Speller) -> str:
        tensors = ", ".join(map(c, (self.dst, self.mask, self.if_set, self.if_clear)))
        return f"Select({tensors}, SELMODE::VSEL_TENSOR_TENSOR_MODE, {c.cast('uint32_t', self.count)})"


compare = emitter(Compare)
where = emitter(Select)
