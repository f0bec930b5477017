"""MapReduce: elementwise operations and reductions over one iteration space."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MapReduce:
    def runs_in_place(self, written: int, read: Sequence[int]) -> bool:
        return False
