"""Reducing each 256 B repeat of a UB tensor to one value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import BLOCK_BYTES, REPEAT_BYTES, Chip
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar
from tilewright.ascend.ir.instruction import Access, Cost, Machine, Operands, reading, writing
from tilewright.ascend.ir.spelling import Speller
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa import floats
from tilewright.ascend.language.isa.vector import MAX_REPEATS, VectorCall, vector_cost
from tilewright.ascend.language.tracing import emitter
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.ops import Op

LANES = REPEAT_BYTES // 4
"""The float32 elements of a repeat, or of a vector register."""

Kind: TypeAlias = Literal["sum", "max", "min"]


class Reducer(NamedTuple):
    combine: floats.Function
    identity: float
    elementwise_name: str

    def of_lanes(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reduce the last axis to extent 1 as the hardware does: in a binary tree of adjacent pairs."""
        tree = np.full((*values.shape[:-1], LANES), self.identity, values.dtype)
        tree[..., : values.shape[-1]] = values
        while tree.shape[-1] > 1:
            tree = self.combine(tree[..., 0::2], tree[..., 1::2])
        return tree


_REDUCERS = {
    "sum": Reducer(np.add, Op.SUM.identity(FLOAT32), "Add"),
    "max": Reducer(floats.maximum, Op.MAX.identity(FLOAT32), "Max"),
    "min": Reducer(floats.minimum, Op.MIN.identity(FLOAT32), "Min"),
}


def reducer(kind: str) -> Reducer:
    if kind not in _REDUCERS:
        raise ParameterError(f"a reduction is one of {', '.join(_REDUCERS)}; not {kind!r}")
    return _REDUCERS[kind]


@dataclass(frozen=True, eq=False)
class ReduceRepeat(VectorCall):
    """`dst[i]` becomes the sum, max or min of `mask` float32 elements, `i * stride` blocks into `src`.

    The `dst` of a max or a min starts on an 8 B boundary.
    """

    src: Tensor
    kind: Kind
    mask: Scalar
    times: Scalar
    stride: Scalar = REPEAT_BYTES // BLOCK_BYTES

    reads = ("src",)

    def validate(self, chip: Chip) -> None:
        super().validate(chip)
        reducer(self.kind)
        self.require_same_dtype("dst", "src")
        self.require_integers("mask", "times", "stride")
        self.require_support(self.dst.dtype == np.float32, chip, f"on {self.dst.dtype}")

    def check(self, a: Operands, chip: Chip) -> None:
        least = int(chip.has_vector_registers)
        self.require_range("mask", a.mask, least, LANES)
        self.require_range("times", a.times, least, MAX_REPEATS)
        self.require_range("stride", a.stride, 0, 2**16 - 1)
        self.require_aligned(BLOCK_BYTES, a.src)
        # CheckReduceRepeatMaxMinParams allows for an index beside each value, even when none is stored.
        self.require_aligned(4 if self.kind == "sum" else 8, a.dst)
        self.require_apart(self.accesses(a), in_place=False)

    def accesses(self, a: Operands) -> Sequence[Access]:
        return reading(a.src, a.mask, (a.times, a.stride * BLOCK_BYTES)), writing(a.dst, a.times)

    def execute(self, a: Operands, accesses: Sequence[Access], machine: Machine) -> None:
        source, destination = map(machine.values, accesses)
        destination[...] = reducer(self.kind).of_lanes(source)[:, 0]

    def cost(self, a: Operands, chip: Chip) -> Cost:
        return vector_cost(chip, a.times * chip.timing.reduce_repeat_cycles)._replace(
            unmeasured="ReduceRepeat"
        )

    def spell(self, c: Speller) -> str:
        mask, times = f"static_cast<int32_t>({c(self.mask)})", c.cast("int32_t", self.times)
        strides = f"1, 1, {c.cast('int32_t', self.stride)}"
        order = "" if self.kind == "sum" else ", ReduceOrder::ORDER_ONLY_VALUE"
        # Every CANN has these names. ReduceRepeat, which is the same code, came with 9.1.
        return (
            f"WholeReduce{self.kind.title()}({c(self.dst)}, {c(self.src)}, {mask}, {times}, {strides}{order})"
        )


reduce_repeat = emitter(ReduceRepeat)
