"""What a slice takes of an axis. It is a `range` whose numbers may be sizes."""

from typing import NamedTuple


class Slice(NamedTuple):
    start: int
    extent: int
    step: int = 1

    @classmethod
    def of(cls, chosen: "Slice | range") -> "Slice":
        return chosen if isinstance(chosen, Slice) else cls(chosen.start, len(chosen), chosen.step)

    @classmethod
    def whole(cls, extent: int, *, backwards: bool = False) -> "Slice":
        return cls(extent - 1, extent, -1) if backwards else cls(0, extent)

    @property
    def last(self) -> int:
        return self.start + (self.extent - 1) * self.step
