"""Cutting k into slabs, so that a small result with a long k still has work for every thread."""

from dataclasses import dataclass, replace

from tilewright.cpu.builder import convert
from tilewright.cpu.kernels.frame import Frame, nest_table
from tilewright.cpu.kernels.kernel import Param, Stage
from tilewright.ir.axes import shared_axes
from tilewright.ir.dtypes import FLOAT64, DType
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.layout import Layout
from tilewright.ir.matmul import Matmul
from tilewright.ir.view import View

_MAX_RESULT_ELEMS = 128 * 128
_MAX_SLABS = 64
_MIN_SLAB_DEPTH = 4096
_GRAIN_TERMS = 16384


@dataclass(frozen=True)
class SumSlabs:
    """Adds up the slabs' sums, in order, and the bias. A work item is one element of the result."""

    sums: DType
    result: DType
    bias: DType | None

    def emit(self, frame: Frame) -> None:
        b = frame.builder
        slab_bytes, stop_bytes = frame.param("slab_bytes"), frame.param("stop_bytes")
        with frame.nest("elements", 3).walk(frame.begin, frame.end) as (out, sums, bias):
            total = b.var(b.const(0, FLOAT64))
            with b.loop(sums, stop_bytes, slab_bytes) as offset:
                total.value += convert((frame.shared + offset).load(self.sums), FLOAT64)
            if self.bias is not None:
                total.value += convert((frame.operand(3) + bias).load(self.bias), FLOAT64)
            (frame.operand(0) + out).store(convert(total.value, self.result))


@dataclass(frozen=True)
class Slabs:
    """`partial` is the product without its bias, into the first of `count` results in shared memory."""

    count: int
    depth: int
    partial: Matmul
    stride_bytes: int = 0
    finish: Stage | None = None


def cut_into_slabs(work: Matmul, sums: DType) -> Slabs:
    """The cut depends on the shape alone, since it changes the order of the sums."""
    result = Layout.dense((*work.batch, work.m, work.n), sums)
    if result.size > _MAX_RESULT_ELEMS or work.k < 2 * _MIN_SLAB_DEPTH:
        return Slabs(1, max(work.k, 1), work)
    depth = round_up(ceil_div(work.k, min(_MAX_SLABS, work.k // _MIN_SLAB_DEPTH)), 64)
    count = ceil_div(work.k, depth)
    bias = work.bias or work.out
    strides = work.out.strides, result.strides, bias.strides
    params: dict[str, Param] = {
        "elements": nest_table(shared_axes(result.shape, *strides), 3),
        "slab_bytes": result.nbytes,
        "stop_bytes": count * result.nbytes,
    }
    routine = SumSlabs(sums, work.out.dtype, work.bias and work.bias.dtype)
    finish = Stage(routine, params, result.size, _GRAIN_TERMS // count)
    partial = replace(work, views=(View(work.out.buffer, *result), work.a, work.b))
    return Slabs(count, depth, partial, result.nbytes, finish)
