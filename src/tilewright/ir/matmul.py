"""Matmul: out = a @ b + bias for each index of some merged batch axes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.axes import merge_axes, shared_axes
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Layout, Shape, broadcast_shapes


class Matrices(NamedTuple):
    """One operand of a product. Strides are in bytes; 0 along a batch axis means that it is shared."""

    dtype: DType
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int
    offset_bytes: int = 0


@dataclass(frozen=True)
class Matmul:
    """[m, k] @ [k, n] products with a non-empty result, though k may be 0.

    Its operands are (out, a, b) and, if there is one, bias, which is a view of out's shape. Each has its
    own float dtype. Sums are kept in float64 if any operand is float64, else in float32, and are rounded
    once. `out` does not overlap itself or the inputs. The stride of an extent of 1 means nothing.
    """

    batch: Shape
    m: int
    n: int
    k: int
    out: Matrices
    a: Matrices
    b: Matrices
    bias: Matrices | None = None

    @classmethod
    def between(
        cls, out: Layout, a: Layout, b: Layout, bias: Layout | None = None, offsets_bytes: Shape = ()
    ) -> "Matmul":
        """The product of views that `product_shape` accepts. Offsets are in operand order."""
        results = [out] if bias is None else [out, bias.broadcast_to(out.shape, "bias")]
        if b.ndim == 1:
            b, *results = (_with_unit_axis(view, view.ndim) for view in (b, *results))
        if a.ndim == 1:
            a, *results = (_with_unit_axis(view, view.ndim - 1) for view in (a, *results))
        batch = results[0].shape[:-2]
        views = [view.broadcast_to(batch + view.shape[-2:]) for view in (results[0], a, b, *results[1:])]
        axes = merge_axes(shared_axes(batch, *(view.strides[:-2] for view in views)))
        offsets_bytes = offsets_bytes or (0,) * len(views)
        operands = [
            Matrices(dtype, tuple(x.strides[i] for x in axes), strides[-2], strides[-1], offsets_bytes[i])
            for i, (_, strides, dtype) in enumerate(views)
        ]
        return cls(tuple(axis.extent for axis in axes), a.shape[-2], b.shape[-1], a.shape[-1], *operands)

    @property
    def operands(self) -> tuple[Matrices, ...]:
        return (self.out, self.a, self.b) + (() if self.bias is None else (self.bias,))

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    def __str__(self) -> str:
        product = f"{self.a.dtype}[{self.m}, {self.k}] @ {self.b.dtype}[{self.k}, {self.n}]"
        return f"matmul {product}{'' if self.bias is None else ' + bias'}, batch {list(self.batch)}"


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of a @ b, by numpy.matmul's rules."""
    if not a or not b:
        raise ArgumentError(f"matmul needs operands of rank 1 or more, not shapes {list(a)} and {list(b)}")
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        raise ArgumentError(
            f"matmul of shapes {list(a)} and {list(b)}: a has {a[-1]} columns and b has {depth} rows"
        )
    try:
        batch = broadcast_shapes(a[:-2], b[:-2])
    except ArgumentError as error:
        raise ArgumentError(f"matmul of shapes {list(a)} and {list(b)}: the batch {error}") from None
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _with_unit_axis(view: Layout, position: int) -> Layout:
    shape, strides, dtype = view
    return Layout(
        (*shape[:position], 1, *shape[position:]), (*strides[:position], 0, *strides[position:]), dtype
    )
