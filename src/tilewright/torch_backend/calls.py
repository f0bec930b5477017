"""What each call of a region has to find out about its arguments."""

from collections.abc import Collection, Hashable, Sequence
from typing import TypeAlias, cast

import torch

from tilewright.compiler.family import Sizes
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import MAX_DIM, Pattern
from tilewright.runtime.arrays import Handle, key_of
from tilewright.torch_backend.symbols import Symbols

Statics: TypeAlias = tuple[Scalar | None, ...]  # a call's numbers, with None for those that plans do not see


class Signature:
    """A region's inputs as they were traced, with a dimension for each symbol."""

    def __init__(self, traced: Sequence[object], positions: Collection[int]) -> None:
        symbols, tensors = Symbols(), [x for x in traced if isinstance(x, torch.Tensor)]
        numbers = enumerate(traced[len(tensors) :])
        self.layouts = tuple(map(symbols.layout, tensors))
        self.numbers = tuple(None if i in positions else symbols.size(x) for i, x in numbers)
        keys = [key_of(*pair) for pair in zip(self.layouts, tensors, strict=True)]
        self._width = len(keys[0]) if keys else 0
        self._pattern = Pattern((self.numbers, *(part for key in keys for part in key)))

    def match(self, layouts: Sequence[Hashable], numbers: Statics) -> Sizes | None:
        """The dimensions' values, if the call is as it was traced. `layouts` are as `take_in` gives them."""
        actual = (numbers, *layouts)
        sizes = self._pattern.read(actual)
        if sizes is None or (sizes and not 0 <= min(sizes) <= max(sizes) <= MAX_DIM):
            return None
        expected = self._pattern.expected(*sizes)
        return sizes if expected == actual or _differ_in_idle_strides(expected, actual, self._width) else None


def _differ_in_idle_strides(expected: Sequence[Hashable], actual: Sequence[Hashable], width: int) -> bool:
    """PyTorch gives an axis of extent 1 any stride. A tensor has `width` parts: shape, strides, ..."""
    for at, (mine, theirs) in enumerate(zip(expected, actual, strict=True)):
        if mine != theirs:
            if not at or (at - 1) % width != 1:
                return False
            axes = zip(*cast(tuple[Sizes, ...], (actual[at - 1], mine, theirs)), strict=True)
            if any(extent > 1 and one != other for extent, one, other in axes):
                return False
    return True


def shares_what_it_writes(
    handles: Sequence[Handle], spans_bytes: Sequence[int], written: Collection[int]
) -> bool:
    """Whether a written tensor's addresses meet another's, in one sweep: a model has hundreds of both."""
    starts = cast(Sequence[int], handles)
    reach = written_reach = 0
    for at in sorted(range(len(starts)), key=starts.__getitem__):
        start, is_written = starts[at], at in written
        if start < (reach if is_written else written_reach):
            return True
        if (stop := start + spans_bytes[at]) > reach:
            reach = stop
        if is_written:
            written_reach = stop
    return False
