"""Epilogues that Fixpipe computes by itself: int32 sums, times a constant for each column, in 16 bits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.chips import Chip
from tilewright.ascend.kernels.mixed.maps import constant_matrix
from tilewright.ascend.language.isa.fixpipe import SCALES_PER_BURST, dequantises_to, nearest_scales
from tilewright.ir.backend import Precision
from tilewright.ir.dtypes import FLOAT32, FLOATS, INT8, INT32, DType
from tilewright.ir.matmul import BIAS, Matmul
from tilewright.ir.ops import Op
from tilewright.ir.products import OUT, Map
from tilewright.ir.sizes import dims_of, same


@dataclass(frozen=True)
class ScaledMatmul(Matmul):
    table: bytes = b""
    """A scale for each column, as Fixpipe reads them."""

    @cached_property
    def sums_dtype(self) -> DType:
        return INT32

    def __str__(self) -> str:
        return f"scaled {super().__str__()}"


def as_scaled(
    work: Matmul, weights: Mapping[int, Any], chip: Chip, precision: Precision | None
) -> ScaledMatmul | None:
    """Fixpipe's scales have 11 bits, as a float16 has, so they cost the result one more rounding."""
    formula, is_int8 = work.map_on(OUT), {work.a.dtype, work.b.dtype} == {INT8}
    if formula is None or len(work.maps) > 1 or not is_int8 or dims_of(work.n) or same(work.k, 0):
        return None
    last = formula.body[formula.results[0]]
    if last.op is not Op.CAST or formula.input_dtype != INT32 or not dequantises_to(last.dtype, chip):
        return None
    with np.errstate(all="ignore"):
        if (scales := _factor(work, formula, last.args[0], weights)) is None:
            return None
        held = nearest_scales(scales)
    is_normal = np.isfinite(held) & ((np.abs(held) >= np.finfo(FLOAT32).tiny) | (scales == 0))
    if not is_normal.all() or (precision == "exact" and (held != scales).any()):
        return None
    table = np.pad(held.view(np.uint32), (0, -work.n % SCALES_PER_BURST)).astype(np.uint64)
    return ScaledMatmul(work.views[: BIAS + (work.bias is not None)], table=table.tobytes(), notes=work.notes)


def _factor(work: Matmul, formula: Map, value: int, weights: Mapping[int, Any]) -> NDArray[Any] | None:
    """The row of constants by which a float32 value differs from the sums."""
    op, dtype, _, args, _ = formula.body[value]
    if dtype == FLOAT32 and op is Op.CAST and args == (formula.input,):
        return np.ones(work.n)
    for sums, scale in (args, args[::-1]) if dtype == FLOAT32 and op is Op.MULTIPLY else ():
        row = _row(work, formula, scale, weights)
        if row is not None and (rest := _factor(work, formula, sums, weights)) is not None:
            return np.asarray(rest * row)
    return None


def _row(work: Matmul, formula: Map, value: int, weights: Mapping[int, Any]) -> NDArray[Any] | None:
    op, dtype, _, args, slot = formula.body[value]
    if dtype not in FLOATS:
        return None
    if op is Op.BROADCAST or (op is Op.CAST and dtype == FLOAT32):
        return _row(work, formula, args[0], weights)
    if op is Op.CONSTANT and not dims_of(formula.constants[slot]):
        return np.array(formula.constants[slot], dtype).astype(float)
    if op is not Op.LOAD or (view := work.views[slot]).row_stride:
        return None
    row = constant_matrix(view._replace(shape=(*(1 for _ in view.shape[1:]), work.n)), weights)
    return None if row is None else row[0].astype(float)
