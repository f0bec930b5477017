"""Matmul: out = a @ b + bias for each index of some merged batch axes, and its restatements."""

from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.ir.axes import merge_axes
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Shape, broadcast_shapes
from tilewright.ir.packing import Packing
from tilewright.ir.products import OUT, Products
from tilewright.ir.view import View

A, B, BIAS = range(1, 4)  # the positions of a product's views, after OUT


@dataclass(frozen=True)
class Matmul(Products):
    """[m, k] @ [k, n] products with a non-empty result, though k may be 0.

    Its views are (out, a, b), then perhaps a bias, which has out's shape, and then those of its maps. Each
    has its own dtype, and is converted to that of the sums, which are rounded once. If the result is int32,
    so are the sums, and they wrap. With a `packing`, b's matrices have a row of words for each panel.
    """

    packing: Packing | None = None

    @classmethod
    def between(cls, out: View, a: View, b: View, bias: View | None = None) -> "Matmul":
        """The product of views that `product_shape` accepts."""
        results = [out] if bias is None else [out, bias.broadcast_to(out.shape, "bias")]
        if len(b.shape) == 1:
            b, *results = (_with_unit_axis(view, len(view.shape)) for view in (b, *results))
        if len(a.shape) == 1:
            a, *results = (_with_unit_axis(view, len(view.shape) - 1) for view in (a, *results))
        batch = results[0].shape[:-2]
        work = cls(tuple(x.broadcast_to(batch + x.shape[-2:]) for x in (results[0], a, b, *results[1:])))
        return work.with_batch(merge_axes(work.batch_axes))

    def own_axes(self) -> dict[int, str]:
        return {OUT: "mn", A: "mk", B: "pw" if self.packing else "kn", BIAS: "mn"}

    @property
    def factors(self) -> range:
        return range(A, B + 1)

    @property
    def a(self) -> View:
        return self.views[A]

    @property
    def b(self) -> View:
        return self.views[B]

    @cached_property
    def bias(self) -> View | None:
        is_mapped = any(BIAS in formula.slots for _, formula in self.maps)
        return self.views[BIAS] if len(self.views) > BIAS and not is_mapped else None

    @property
    def n(self) -> int:
        return self.views[OUT].shape[-1]

    @property
    def k(self) -> int:
        return self.views[A].shape[-1]

    def inner_dtype(self, operand: int) -> DType:
        return self.packing.dtype if self.packing and operand == B else super().inner_dtype(operand)

    @cached_property
    def sums_dtype(self) -> DType:
        dtypes = [self.inner_dtype(operand) for operand in range(BIAS + (self.bias is not None))]
        return INT32 if dtypes[OUT] == INT32 else FLOAT64 if FLOAT64 in dtypes else FLOAT32

    def transposed(self) -> "Matmul":
        """out.T = b.T @ a.T + bias.T, in which a and b have changed places. A packed b must stay b."""
        out, a, b, *others = (view.turned for view in self.views)
        maps = tuple(({A: B, B: A}.get(operand, operand), formula) for operand, formula in self.maps)
        return replace(self, views=(out, b, a, *others), maps=maps)

    def __str__(self) -> str:
        product = f"{self.a.dtype}[{self.m}, {self.k}] @ {self.packing or self.b.dtype}[{self.k}, {self.n}]"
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


def _with_unit_axis(view: View, position: int) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=(*shape[:position], 1, *shape[position:]), strides=(*strides[:position], 0, *strides[position:])
    )
