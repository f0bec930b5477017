"""What the stores to GM share: the option `atomic`."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import Chip, Memory
from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.spelling import Speller, in_block
from tilewright.ascend.ir.tensors import Tensor
from tilewright.ascend.language.isa import floats

Atomic: TypeAlias = Literal["", "add", "max", "min"]
_COMBINERS: dict[str, floats.Function] = {"add": np.add, "max": floats.maximum, "min": floats.minimum}
_DTYPES = ("int8", "int16", "int32", "float16", "bfloat16", "float32")


class MayBeAtomic(Instruction):
    dst: Tensor
    atomic: Atomic

    def validate_atomic(self, chip: Chip) -> None:
        if self.atomic not in ("", *_COMBINERS):
            raise ParameterError(f"{self.name}: atomic is 'add', 'max' or 'min', not {self.atomic!r}")
        if self.atomic:
            self.require_memory(Memory.GM, "dst")
            self.require_support(self.dst.dtype.name in _DTYPES, chip, f"that is atomic on {self.dst.dtype}")

    def deliver(self, destination: NDArray[Any], values: NDArray[Any]) -> None:
        if self.atomic:
            values = _COMBINERS[self.atomic](destination, values.astype(destination.dtype))
        destination[...] = values

    def spell_atomic(self, c: Speller, call: str) -> str:
        """A store takes the mode as it is issued. Every CANN has this name of DisableDmaAtomic."""
        switch = f"SetAtomic{self.atomic.title()}<{c.type(self.dst.dtype)}>();"
        return in_block([switch], call, ["SetAtomicNone();"]) if self.atomic else call
