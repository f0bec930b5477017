"""The limit on how many instructions one simulation may take."""

from __future__ import annotations

import numbers
import os

from tilewright.ascend.ir.errors import BudgetError
from tilewright.ir.errors import ArgumentError, ArgumentTypeError

VARIABLE = "TILEWRIGHT_ASCEND_BUDGET"
DEFAULT_INSTRUCTIONS = 5_000_000
"""A minute or two of simulation."""


class Budget:
    """Counts instructions over all blocks. The scalar work of a loop's or a branch's body counts as one."""

    def __init__(self, limit: int | None = None) -> None:
        if limit is None:
            text = os.environ.get(VARIABLE, "").strip() or str(DEFAULT_INSTRUCTIONS)
            if not text.isdecimal():
                raise ArgumentError(f"{VARIABLE} must be a number of instructions, not {text!r}")
            limit = int(text)
        elif not isinstance(limit, numbers.Real):
            raise ArgumentTypeError(f"budget must be a number of instructions, not {limit!r}")
        self.limit = limit
        self._spent = 0

    def spend(self) -> None:
        self._spent += 1
        if self._spent > self.limit:
            raise self.refusal("more instructions")

    def refusal(self, need: str) -> BudgetError:
        return BudgetError(
            f"this simulation takes {need} than its budget of {self.limit:,}. Raise the budget with the "
            f"environment variable {VARIABLE} or Launch.run(budget=...). profile() samples instead."
        )
