"""A product as the cube kernel sees it: operands in elements, each made of contiguous rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ascend.chips import Chip, Core
from tilewright.ascend.kernels.kernel import Window
from tilewright.ascend.kernels.matmul.feeds import padding_unit
from tilewright.ascend.kernels.matmul.scaling import ScaledMatmul
from tilewright.ascend.kernels.matmul.vectors import Maps
from tilewright.ascend.kernels.mixed.ports import place
from tilewright.ascend.language.isa.fixpipe import MAX_OUT_PITCH
from tilewright.ascend.language.isa.fractals import square_side
from tilewright.ir.dtypes import INT32, DType
from tilewright.ir.layout import Shape
from tilewright.ir.matmul import A, Matmul
from tilewright.ir.view import View


class Operand(NamedTuple):
    """Matrices of `extent` x k (a, and b transposed), of m x n (out) or of n x 1 (bias).

    They are stored as rows that are `pitch` apart or, if `transposed`, as such columns.
    """

    dtype: DType
    extent: int
    pitch: int
    transposed: bool
    batch_strides: tuple[int, ...]
    offset: int
    """Of the first element, within a GM tensor of `size` elements that `window` places."""
    size: int
    window: Window


@dataclass(frozen=True)
class Product:
    """At least one batch axis. The bias, if there is one, is one row for all batches."""

    batch: Shape
    k: int
    out: Operand
    a: Operand
    b: Operand
    bias: Operand | None
    dtype: DType
    """Of the factors in the cube. An operand with a map has another in GM."""
    maps: Maps | None = None
    mapped: tuple[tuple[str, View], ...] = ()
    """The name and the view of each of the maps' ports."""
    hf32: bool = False
    """Whether its float32 factors are rounded to HF32."""
    scales: bytes = b""
    """Fixpipe's table, if it dequantises the sums."""

    @classmethod
    def of(cls, work: Matmul) -> Product | None:
        """None if the strides are not the cube's."""
        out, a, b = _operand(work.out, may_transpose=False), _operand(work.a), _operand(work.b.turned)
        bias = None if work.bias is None else _operand(_first_row(work.bias).turned)
        if out is None or a is None or b is None or out.pitch > MAX_OUT_PITCH:
            return None
        if work.bias and not bias:
            return None
        scales = work.table if isinstance(work, ScaledMatmul) else b""
        return cls(work.batch or (1,), work.k, out, a, b, bias, work.inner_dtype(A), scales=scales)

    @property
    def core(self) -> Core:
        return Core.MIXED if self.maps else Core.CUBE

    @property
    def windows(self) -> dict[str, Window]:
        """Where each operand lies, by the name of its GM tensor."""
        own = {role: x.window for role in ("out", "a", "b", "bias") if (x := getattr(self, role))}
        return own | {name: place(name, view, ()).window for name, view in self.mapped}

    @property
    def m(self) -> int:
        return self.a.extent

    @property
    def n(self) -> int:
        return self.b.extent

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def factors(self) -> tuple[Operand, Operand]:
        return self.a, self.b

    @property
    def units(self) -> tuple[int, int, int]:
        """Of which a tile's extents along m, n and k are multiples."""
        m, n = (padding_unit(self.dtype, transposed=factor.transposed) for factor in self.factors)
        return m, n, square_side(self.dtype)

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)


def is_readable(matrices: View) -> bool:
    """Whether ND-to-NZ can load them, by rows or by columns."""
    return _pitch(matrices) is not None or _pitch(matrices.turned) is not None


def is_one_row(work: Matmul, bias: View) -> bool:
    return not any(bias.batch_strides) and (work.m == 1 or bias.row_stride == 0)


def fits_bias_table(work: Matmul, bias: View, chip: Chip) -> bool:
    is_dense = _pitch(_first_row(bias)) is not None
    dtypes = ("int32",) if work.sums_dtype == INT32 else chip.bias_dtypes
    return is_one_row(work, bias) and is_dense and bias.dtype.name in dtypes


def as_product(work: Matmul) -> Product | None:
    """The work as the kernel can take it, if it can: directly, or as (a @ b).T = b.T @ a.T."""
    return next(filter(None, map(Product.of, orientations(work))), None)


def folded_products(work: Matmul) -> list[Product]:
    """The same work with batch axes joined to the rows of one factor, where they share the other."""
    folds = [fold for way in orientations(work) if (fold := way.folded()) is not way]
    return [*filter(None, map(Product.of, folds))]


def orientations(work: Matmul) -> list[Matmul]:
    """The work and its transpose. A bias must stay a row, and so must scales."""
    return [work] if work.bias or isinstance(work, ScaledMatmul) else [work, work.transposed()]


def _first_row(matrices: View) -> View:
    return matrices._replace(shape=(*matrices.shape[:-2], 1, matrices.shape[-1]))


def _pitch(matrices: View) -> int | None:
    """Elements from one row to the next, if rows are contiguous and ascend, and no element is split."""
    itemsize, (rows, columns) = matrices.dtype.itemsize, matrices.shape[-2:]
    pitch_bytes = matrices.row_stride if rows > 1 else itemsize
    is_contiguous = columns == 1 or matrices.column_stride == itemsize
    is_whole = not any(x % itemsize for x in (pitch_bytes, matrices.offset_bytes, *matrices.batch_strides))
    return pitch_bytes // itemsize if is_contiguous and is_whole and pitch_bytes > 0 else None


def _operand(matrices: View, *, may_transpose: bool = True) -> Operand | None:
    rows, columns = matrices.shape[-2:]
    by_rows = _pitch(matrices)
    by_columns = _pitch(matrices.turned) if may_transpose else None
    # A vector can be read either way, and one long row loads faster than many of one element.
    transposed = by_columns is not None and (by_rows is None or columns < rows)
    pitch = by_columns if transposed else by_rows
    if pitch is None:
        return None
    dtype, (low, high) = matrices.dtype, matrices.byte_range
    # A tensor starts at its buffer's first element if it can, so offsets keep their alignment.
    start_bytes = min(0, low)
    return Operand(
        dtype,
        extent=rows,
        pitch=pitch,
        transposed=transposed,
        batch_strides=tuple(stride // dtype.itemsize for stride in matrices.batch_strides) or (0,),
        offset=(matrices.offset_bytes - start_bytes) // dtype.itemsize,
        size=(high - start_bytes) // dtype.itemsize,
        window=Window(matrices.buffer, start_bytes),
    )
