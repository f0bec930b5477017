"""What each call of a region has to find out about its arguments.

A model has hundreds, so each question is asked of all of them by one `map`, with no Python in between.
"""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import TypeAlias, cast

import torch

from tilewright.compiler.family import Sizes
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import MAX_DIM, Pattern
from tilewright.torch_backend.listing import NodeType, TensorType

Statics: TypeAlias = tuple[Scalar | None, ...]  # a call's numbers, with None for those that plans do not see

_kind = attrgetter("dtype", "is_cpu")


class Signature:
    """A region's inputs on the CPU as they were traced, with a dimension for each symbol."""

    def __init__(self, traced: Sequence[NodeType], positions: Collection[int]) -> None:
        tensors = [x for x in traced if type(x) is TensorType]
        numbers = [None if i in positions else x for i, x in enumerate(traced[len(tensors) :])]
        if str in map(type, numbers):
            raise UnsupportedError("a number is no size")
        self.layouts = tuple(x.layout for x in tensors)
        self.numbers = cast(Statics, tuple(numbers))
        self._kinds = [(x.dtype, True) for x in tensors]
        shapes, strides = tuple(x.shape for x in tensors), tuple(x.strides for x in tensors)
        self._pattern = Pattern((self.numbers, shapes, strides))

    def match(self, tensors: Sequence[torch.Tensor], numbers: Statics) -> Sizes | None:
        """The dimensions' values, if the call is as it was traced."""
        if [*map(_kind, tensors)] != self._kinds:
            return None
        actual = numbers, (*map(torch.Tensor.size, tensors),), (*map(torch.Tensor.stride, tensors),)
        if (sizes := self._pattern.match(actual)) is not None:
            return sizes
        sizes = self._pattern.read(actual)
        if sizes is None or not all(0 <= size <= MAX_DIM for size in sizes):
            return None
        *expected, strides = self._pattern.expected(*sizes)
        is_alike = tuple(expected) == actual[:2] and all(map(_are_alike, actual[1], actual[2], strides))
        return sizes if is_alike else None


def _are_alike(shape: Sizes, strides: Sizes, others: Sizes) -> bool:
    """PyTorch gives an axis of extent 1 any stride."""
    return strides == others or all(n <= 1 or x == y for n, x, y in zip(shape, strides, others, strict=True))


def shares_what_it_writes(
    starts: Sequence[int], spans_bytes: Sequence[int], written: Collection[int]
) -> bool:
    """Whether a written tensor's addresses meet another's, in one sweep: a model has hundreds of both."""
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
