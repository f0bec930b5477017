"""Strided layouts: where each element of an array lies, in bytes from its first element."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.ir.dtypes import DType, as_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, AxisError
from tilewright.ir.sizes import Size, SizeNeeded, at_most, maximum, minimum, same

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 64  # NumPy's own limit
MAX_BYTES = 2**63 - 1  # every offset fits a signed 64-bit integer


class Layout(NamedTuple):
    """An array without its data. Strides are in bytes, and may be zero or negative."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: DType

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType) -> "Layout":
        """The row-major layout without gaps."""
        strides, stride = [], dtype.itemsize
        for extent in reversed(shape):
            strides.append(stride)
            stride *= maximum(extent, 1)
        if at_most(MAX_BYTES + 1, stride) or len(shape) > MAX_RANK:
            raise ArgumentError(
                f"an array of shape {list(shape)} and dtype {dtype} is too large: "
                f"the limits are 2^63 bytes and {MAX_RANK} axes"
            )
        return cls(tuple(shape), tuple(reversed(strides)), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.same_places(Layout.dense(self.shape, self.dtype))

    @property
    def byte_range(self) -> tuple[int, int]:
        """The half-open range of bytes that the elements span, counted from the first element."""
        if self.size == 0:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return sum(minimum(r, 0) for r in reaches), sum(maximum(r, 0) for r in reaches) + self.dtype.itemsize

    def same_places(self, other: "Layout") -> bool:
        """Whether each index has the same bytes in both. Strides that are never stepped do not count."""
        if not same(self.shape, other.shape) or self.dtype.itemsize != other.dtype.itemsize:
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return self.size == 0 or all(same(mine, theirs) or extent == 1 for extent, mine, theirs in axes)

    def broadcast_to(self, shape: Shape, name: str = "the array") -> "Layout":
        """The view that repeats this one, by zero strides, to fill `shape`."""
        added = len(shape) - self.ndim
        if added < 0 or any(n not in (m, 1) for n, m in zip(self.shape, shape[added:], strict=True)):
            raise ArgumentError(
                f"{name} of shape {list(self.shape)} does not broadcast to {list(shape)}: "
                "counting from the last axis, each of its extents must be 1 or equal to the target's"
            )
        axes = zip(self.shape, shape[added:], self.strides, strict=True)
        return Layout(shape, (0,) * added + tuple(s if n == m else 0 for n, m, s in axes), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.is_dense else f" strides {list(self.strides)}")


def spec(shape: int | Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> Layout:
    """Describe an array to `plan` without allocating it.

    `strides` are in bytes, as NumPy's are. The default is row-major without gaps.
    """
    extents = as_integers("shape", shape)
    if not all(at_most(0, extent) for extent in extents):
        raise ArgumentError(f"shape {list(extents)} has a negative extent")
    layout = Layout.dense(extents, as_dtype(dtype))
    if strides is None:
        return layout
    steps = as_integers("strides", strides)
    if len(steps) != len(extents):
        raise ArgumentError(f"strides {list(steps)} and shape {list(extents)} differ in length")
    if any(type(step) is int and 0 < abs(step) < layout.dtype.itemsize for step in steps):
        raise ArgumentError(
            f"strides {list(steps)} step by less than one {layout.dtype} element. "
            f"They are in bytes: multiply element strides by {layout.dtype.itemsize}."
        )
    return layout._replace(strides=steps)


def as_integer(value: Any) -> int:
    """A size stays one, also if a traced function holds it as a symbol."""
    size = value if type(value) in (int, Size) else getattr(value, "as_size", None)
    return operator.index(value) if size is None else size


def as_integers(name: str, values: Any) -> tuple[int, ...]:
    """One integer, or any sequence or array of them, as a tuple."""
    if type(values) is int:
        return (values,)
    if type(values) is tuple and {*map(type, values)} == {int}:  # as on most calls
        return values
    if hasattr(type(values), "tolist") or getattr(values, "ndim", 0) > 0:
        values = values.tolist()
    try:
        if hasattr(values, "__iter__"):  # several times quicker than asking `Iterable`
            return tuple(map(as_integer, values))
        return (as_integer(values),)
    except SizeNeeded:
        raise
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer or a sequence of them, not {values!r}") from None


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axis numbers counted from 0, in the order given. None stands for all of them."""
    if axis is None:
        return tuple(range(ndim))
    given = as_integers("axis", axis)
    for number in given:
        if not -ndim <= number < ndim:
            raise AxisError(f"axis {number} is out of bounds for an array of rank {ndim}")
    axes = tuple(number % ndim for number in given)
    if len(set(axes)) != len(axes):
        raise ArgumentError(f"axis {axis} names one axis twice")
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to, by NumPy's rule."""
    result = []
    for axis in range(-max(map(len, shapes), default=0), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise ArgumentError(f"shapes {listed} do not broadcast: they disagree on axis {axis}")
        result.append(extents.pop() if extents else 1)
    return tuple(result)
