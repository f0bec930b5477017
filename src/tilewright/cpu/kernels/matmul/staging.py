"""Which operands of a product go through scratch memory, and what moving them costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.cpu.kernels.kernel import Helper
from tilewright.cpu.kernels.matmul import costs
from tilewright.cpu.kernels.matmul.moves import Order, Pack, Unpack
from tilewright.cpu.kernels.matmul.tiles import lanes_for
from tilewright.cpu.machine import Machine
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.matmul import Matmul
from tilewright.ir.view import View


@dataclass(frozen=True)
class Staging:
    """`movers` has the helper for each staged operand. The names are "out", "a", "b" and "bias"."""

    movers: Mapping[str, Helper] = field(default_factory=dict)
    b_by_columns: bool = False
    cost: float = 0

    def __contains__(self, name: str) -> bool:
        return name in self.movers


def stage_operands(
    work: Matmul, machine: Machine, *, a: bool, b: bool, b_by_columns: bool = False
) -> Staging:
    """Stage the factors that are asked for, and whatever else a micro-kernel cannot use as it lies."""
    sums, bias = work.sums_dtype, work.bias
    staged: dict[str, tuple[View, int, int]] = {}
    if work.k and (a or work.a.dtype != sums):
        staged["a"] = work.a, work.m, work.k
    if b and b_by_columns:
        staged["b"] = work.b.turned, work.n, work.k
    elif b:
        staged["b"] = work.b, work.k, work.n
    if bias is not None and (bias.dtype != sums or bias.column_stride != sums.itemsize):
        staged["bias"] = bias, work.m if bias.row_stride else 1, work.n
    if work.out.column_stride != work.out.dtype.itemsize:
        staged["out"] = work.out, work.m, work.n

    movers, cost = {}, 0.0
    for name, (x, rows, columns) in staged.items():
        lanes = machine.isa.lanes(sums)
        order = _order_of(x, rows, lanes)
        if order == "columns":
            lanes = lanes_for(machine.isa, sums, max(rows, columns))
            per_vector, rows = costs.TRANSPOSE, round_up(rows, lanes)
        else:
            per_vector = lanes if order == "strided" else costs.STORE
        if rows * columns * x.dtype.itemsize > machine.caches.l2_bytes:  # and no arithmetic hides the wait
            per_vector += costs.FAR_LOAD
        sharers = math.prod(n for n, stride in zip(work.batch, x.batch_strides, strict=True) if not stride)
        cost += rows * ceil_div(columns, lanes) * per_vector / sharers
        if name == "out":
            movers[name] = Helper(Unpack(sums, x.dtype, order, lanes))
        else:
            transposes = int(name == "b" and b_by_columns)
            movers[name] = Helper(Pack(sums, x.dtype, order, lanes), {"transposes": transposes})
    return Staging(movers, b_by_columns, cost)


def _order_of(x: View, rows: int, lanes: int) -> Order:
    if x.column_stride == x.dtype.itemsize:
        return "rows"
    if x.column_stride == 0:
        return "repeated"
    # A register transpose costs nearly the same however few of its rows are used.
    return "columns" if x.row_stride == x.dtype.itemsize and rows * 4 > lanes else "strided"
