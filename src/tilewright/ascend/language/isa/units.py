"""What Mmad and Fixpipe share: the operand `unit_flag`."""

from __future__ import annotations

from tilewright.ascend.ir.errors import ParameterError
from tilewright.ascend.ir.expr import Scalar, constant
from tilewright.ascend.ir.instruction import Instruction, Operands, Ref, UnitFlag


class UsesUnitFlags(Instruction):
    """With `unit_flag` 2 or 3, it waits for each fractal of L0C apart; with 3 it then hands it over."""

    unit_flag: Scalar

    @property
    def uses_unit_flags(self) -> bool:
        return constant(self.unit_flag) != 0

    def check_unit_flag(self, a: Operands) -> None:
        if a.unit_flag not in tuple(UnitFlag):
            raise ParameterError(f"{self.name}: unit_flag is {a.unit_flag}, and must be 0, 2 or 3")

    def flagged_address(self, a: Operands, sums: Ref) -> int | None:
        return sums.start if a.unit_flag else None
