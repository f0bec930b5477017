"""The named dimensions of one trace, and where its tape finds their values."""

from collections.abc import Hashable, Iterable

from tilewright.frontends.numpy.tape import Slot, Tape
from tilewright.ir.sizes import MAX_DIM, Dim, Region, Size, SizeNeeded, Trial, compiled, dims_of, substituted


class Sizes(Trial):
    """A trial that gains dimensions as the function reaches the arrays and numbers that vary."""

    def __init__(self, tape: Tape) -> None:
        self.dims: dict[Dim, Slot] = {}
        self.paths: dict[Dim, set[Hashable]] = {}  # of all that each stands for
        self.needed: set[Dim] = set()  # those whose very value has been asked for
        self._values: dict[Dim, int] = {}
        self._tape = tape
        self._slots: dict[str, Slot] = {}
        super().__init__(self._values, Region(), is_strict=True)

    def bind(self, dim: Dim, slot: Slot) -> None:
        """An extent of 0 or 1 has other rules, so it stands alone."""
        value = self._values[dim] = slot.value
        self._intervals[dim] = (value, value) if value < 2 else (max(dim.min, 2), dim.max)
        self.dims[dim], self.paths[dim] = slot, set()

    def named(self, slot: Slot, path: Hashable) -> int:
        """A dimension for an integer, or itself if it is 0 or 1. Those that are equal now are one."""
        self._tape.require_equal("min({}, 2)", slot)
        if slot.value < 2:
            return int(slot.value)
        dim = next((dim for dim, value in self._values.items() if value == slot.value), None)
        if dim is None:
            self.bind(dim := Dim(f"extent{len(self.dims)}", 2, MAX_DIM), slot)
        else:
            self._tape.require_same("{} == {}", slot, self.dims[dim])
        self.paths[dim].add(path)
        return Size.of(dim)

    def slot_of(self, value: object) -> Slot:
        """Where the tape has a size, or nested tuples that hold some."""
        if not (dims := dims_of(value)):
            return self._tape.constant(value)
        if (text := repr(value)) not in self._slots:
            slots = [self.dims[dim] for dim in dims]
            is_bare = text == dims[0].name
            self._slots[text] = slots[0] if is_bare else self._tape.call(compiled(value, dims), *slots)
        return self._slots[text]

    def now(self, size: int) -> int:
        """Its value in the call being traced."""
        return substituted(size, self._values)

    def lacks(self, size: Size) -> SizeNeeded:
        self.needed |= size.dims
        return super().lacks(size)

    def needs(self, dims: Iterable[Dim]) -> SizeNeeded:
        return self.lacks(Size({(dim,): 1 for dim in dims}))

    def guard(self) -> Region:
        """Have the tape check the answers that the trace was given about its sizes."""
        region = self.region
        if self.dims:
            self._tape.require_same(
                "{}((" + "{}, " * len(self.dims) + "))", region.holds, *self.dims.values()
            )
        return region
