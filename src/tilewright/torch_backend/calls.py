"""What each call of a region has to find out about its arguments. A model has hundreds."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeAlias, cast

import torch

from tilewright.compiler.family import Sizes
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import MAX_DIM, Dim, Pattern, Size, dims_of, substituted
from tilewright.runtime.linking import picker
from tilewright.runtime.tensors import likeness_of
from tilewright.torch_backend.listing import NodeType, TensorType

Statics: TypeAlias = tuple[Scalar | None, ...]  # a call's numbers, with None for those that plans do not see


class Signature:
    """A region's inputs on the CPU as they were traced, with a dimension for each symbol.

    `twins` maps a symbol to another whose dimension it shares.
    """

    def __init__(
        self, traced: Sequence[NodeType], positions: Collection[int], twins: Mapping[Dim, Dim] | None = None
    ) -> None:
        self._traced, self._positions, self._twins = traced, positions, twins or {}
        if twins:
            traced = substituted(traced, {dim: Size.of(twin) for dim, twin in twins.items()})
        tensors = [x for x in traced if type(x) is TensorType]
        numbers = [None if i in positions else x for i, x in enumerate(traced[len(tensors) :])]
        if str in map(type, numbers):
            raise UnsupportedError("a number is no size")
        self.layouts = tuple(x.layout for x in tensors)
        self.numbers = cast(Statics, tuple(numbers))
        self._types = tensors
        self._varies = [bool(dims_of(x)) for x in self.layouts]
        self._varying = {i for i, varies in enumerate(self._varies) if varies}
        self._pick_varying = picker(sorted(self._varying))
        self._are_familiar: Callable[..., bool] = lambda *tensors: False
        varying = self._pick_varying(tensors)
        shapes, strides = tuple(x.shape for x in varying), tuple(x.strides for x in varying)
        self._pattern = Pattern((self.numbers, shapes, strides))

    def narrowed(self, sizes: Sizes, earlier: "Signature | None") -> "Signature":
        """With one dimension for the symbols that are equal at these sizes, and were so in `earlier`.

        Dynamo gives each tensor of a KV cache a length of its own, which would make like layers unlike.
        """
        firsts: dict[Hashable, Dim] = {}
        twins = {
            dim: firsts.setdefault((size, earlier and earlier._twins.get(dim, dim)), dim)
            for dim, size in zip(self._pattern.dims, sizes, strict=True)
        }
        return self if len(firsts) == len(twins) else Signature(self._traced, self._positions, twins)

    def match(self, tensors: Sequence[torch.Tensor], numbers: Statics) -> Sizes | None:
        """The dimensions' values, if the call is as it was traced."""
        if not all(map(_has_type, tensors, self._types, self._varies)):
            return None
        self._are_familiar = likeness_of(tensors, self._varying)
        return self._sizes_of(tensors, numbers)

    def recognise(self, tensors: Sequence[torch.Tensor], numbers: Statics) -> Sizes | None:
        """The same, several times as fast, if these are like the latest that `match` was given."""
        return self._sizes_of(tensors, numbers) if self._are_familiar(*tensors) else None

    def _sizes_of(self, tensors: Sequence[torch.Tensor], numbers: Statics) -> Sizes | None:
        varying = self._pick_varying(tensors)
        actual = numbers, (*map(torch.Tensor.size, varying),), (*map(torch.Tensor.stride, varying),)
        if (sizes := self._pattern.match(actual)) is not None:
            return sizes
        sizes = self._pattern.read(actual)
        if sizes is None or not all(0 <= size <= MAX_DIM for size in sizes):
            return None
        *expected, strides = self._pattern.expected(*sizes)
        is_alike = tuple(expected) == actual[:2] and all(map(_are_alike, actual[1], actual[2], strides))
        return sizes if is_alike else None


def _has_type(tensor: torch.Tensor, traced: TensorType, varies: bool) -> bool:
    if tensor.dtype != traced.dtype or not tensor.is_cpu:
        return False
    shape = traced.shape
    return varies or (tensor.shape == shape and _are_alike(shape, tensor.stride(), traced.strides))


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
