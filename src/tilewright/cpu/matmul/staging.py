"""Which operands of a product go through scratch memory, and what moving them costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.core.integers import ceil_div, round_up
from tilewright.core.matmul import Matmul, Matrices
from tilewright.cpu.matmul import costs
from tilewright.cpu.matmul.axes import sums_dtype, transposed_matrices
from tilewright.cpu.matmul.moves import Order


@dataclass(frozen=True)
class Staging:
    """`orders` says how each staged operand lies in its array. The names are "out", "a", "b" and "bias"."""

    orders: Mapping[str, Order] = field(default_factory=dict)
    b_by_columns: bool = False
    cost: float = 0

    def __contains__(self, name: str) -> bool:
        return name in self.orders


def stage_operands(work: Matmul, lanes: int, *, a: bool, b: bool, b_by_columns: bool = False) -> Staging:
    """Stage the factors that are asked for, and whatever else a micro-kernel cannot use as it lies."""
    sums, bias = sums_dtype(work), work.bias
    staged: dict[str, tuple[Matrices, int, int]] = {}
    if work.k and (a or work.a.dtype != sums):
        staged["a"] = work.a, work.m, work.k
    if b:
        staged["b"] = (
            (transposed_matrices(work.b), work.n, work.k) if b_by_columns else (work.b, work.k, work.n)
        )
    if bias is not None and (bias.dtype != sums or bias.column_stride != sums.itemsize):
        staged["bias"] = bias, work.m if bias.row_stride else 1, work.n
    if work.out.column_stride != work.out.dtype.itemsize:
        staged["out"] = work.out, work.m, work.n

    orders, cost = {}, 0.0
    for name, (x, rows, columns) in staged.items():
        order = orders[name] = _order_of(x, rows, lanes)
        if order == "columns":
            per_column = round_up(rows, lanes) * costs.TRANSPOSE
        else:
            per_column = rows * (lanes if order == "strided" else costs.STORE)
        sharers = math.prod(n for n, stride in zip(work.batch, x.batch_strides, strict=True) if not stride)
        cost += per_column * ceil_div(columns, lanes) / sharers
    return Staging(orders, b_by_columns, cost)


def _order_of(x: Matrices, rows: int, lanes: int) -> Order:
    if x.column_stride == x.dtype.itemsize:
        return "rows"
    if x.column_stride == 0:
        return "repeated"
    # A register transpose costs nearly the same however few of its rows are used.
    return "columns" if x.row_stride == x.dtype.itemsize and rows * 4 > lanes else "strided"
