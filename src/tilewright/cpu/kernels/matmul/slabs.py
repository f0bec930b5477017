"""Cutting k into slabs, so that a small result with a long k still has work for every thread."""

from dataclasses import dataclass, replace

from tilewright.cpu.builder import convert
from tilewright.cpu.kernels.frame import Frame, nest_table
from tilewright.cpu.kernels.kernel import Param, Stage
from tilewright.ir.axes import shared_axes
from tilewright.ir.dtypes import FLOAT64, FLOATS, DType
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.layout import Layout
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import maximum, typical
from tilewright.ir.view import View

_MAX_RESULT_ELEMS = 128 * 128
_FEW_RESULTS = 1024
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
        wide = FLOAT64 if self.sums in FLOATS else self.sums
        with frame.nest("elements", 3).walk(frame.begin, frame.end) as (out, sums, bias):
            total = b.var(b.const(0, wide))
            with b.loop(sums, stop_bytes, slab_bytes) as offset:
                total.value += convert((frame.shared + offset).load(self.sums), wide)
            if self.bias is not None:
                total.value += convert((frame.operand(3) + bias).load(self.bias), wide)
            (frame.operand(0) + out).store(convert(total.value, self.result))


@dataclass(frozen=True)
class Slabs:
    """`partial` is the product without its bias, into the first of `count` results in shared memory."""

    count: int
    depth: int
    partial: Matmul
    stride_bytes: int = 0
    finish: Stage | None = None


def needs_slabs(work: Matmul) -> bool:
    """Whether threads would stand idle without them. Products with maps or a packing are not cut."""
    return typical(work.k) >= 2 * _MIN_SLAB_DEPTH and typical(work.out.layout.size) < _FEW_RESULTS


def cut_into_slabs(work: Matmul, sums: DType) -> Slabs:
    """The cut depends on the shape alone, since it changes the order of the sums."""
    result = Layout.dense((*work.batch, work.m, work.n), sums)
    wanted = min(_MAX_SLABS, typical(work.k) // _MIN_SLAB_DEPTH)
    if typical(result.size) > _MAX_RESULT_ELEMS or wanted < 2 or work.maps or work.packing:
        return Slabs(1, maximum(work.k, 1), work)
    depth = round_up(ceil_div(work.k, wanted), 64)
    count = ceil_div(work.k, depth)
    bias = work.bias or work.out
    strides = work.out.strides, result.strides, bias.strides
    params: dict[str, Param] = {
        "elements": nest_table(shared_axes(result.shape, *strides), 3),
        "slab_bytes": result.nbytes,
        "stop_bytes": count * result.nbytes,
    }
    routine = SumSlabs(sums, work.out.dtype, work.bias and work.bias.dtype)
    finish = Stage(routine, params, result.size, _GRAIN_TERMS // wanted)
    partial = replace(work, views=(View(work.out.buffer, *result), work.a, work.b))
    return Slabs(count, depth, partial, result.nbytes, finish)
