"""`Scan`: running reductions, each taken strictly in order, so that a sum of positive terms never falls.

As in any other reduction, accuracy does not decay with length: float32 runs in float64, and a float64 sum
carries what it has lost.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cpu.builder import Pointer, Value, Var, convert
from tilewright.cpu.kernels.frame import Frame, nest_table, pieces_of
from tilewright.cpu.kernels.fused import arithmetic
from tilewright.cpu.kernels.kernel import CpuKernel, Param, Routine, Stage
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.axes import Axis, trips
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, choose_template
from tilewright.ir.dtypes import FLOAT64, FLOATS, DType
from tilewright.ir.indexed import Scan
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.ops import Op
from tilewright.ir.sizes import typical
from tilewright.ir.view import axes_of

_GRAIN_STEPS = 8_192  # about 10 microseconds' work
_MIN_COLUMNS = 4
# Narrower blocks read too little of each page, and the totals of wider ones would leave L1.
_MIN_BLOCK_COLUMNS, _MAX_BLOCK_COLUMNS = 128, 1024


@dataclass(frozen=True)
class _Running:
    """A running reduction's state: its total and, for a float64 sum, what that has lost."""

    reduction: Op
    dtype: DType

    @property
    def total_dtype(self) -> DType:
        return FLOAT64 if self.dtype in FLOATS and self.reduction in (Op.SUM, Op.PROD) else self.dtype

    @property
    def start(self) -> list[int | float]:
        is_compensated = self.reduction is Op.SUM and self.dtype == FLOAT64
        return [self.reduction.identity(self.total_dtype), *[0.0] * is_compensated]

    def step(self, state: Sequence[Value], term: Value) -> tuple[list[Value], Value]:
        """The next state, and the result so far."""
        b, before, term = term.builder, state[0], convert(term, self.total_dtype)
        total = arithmetic.apply(self.reduction.combiner, self.total_dtype, term, before)
        if len(state) == 1:
            return [total], convert(total, self.dtype)
        added = total - before  # Knuth's two-sum
        lost = state[1] + ((before - (total - added)) + (term - added))
        return [total, lost], total + b.select(b.intrinsic("fabs", lost) < math.inf, lost, 0.0)


@dataclass(frozen=True)
class ScanRows:
    """A work item is a row, which is taken an element at a time."""

    running: _Running

    def emit(self, frame: Frame) -> None:
        b, running, (dst, src) = frame.builder, self.running, map(frame.operand, (0, 1))
        length, dst_stride, src_stride = map(frame.param, ("length", "dst_stride", "src_stride"))
        with frame.nest("items", 3).walk(frame.begin, frame.end) as (_, dst_offset, src_offset):
            state = [Var(b.const(number, running.total_dtype)) for number in running.start]
            with b.loop(0, length) as i:
                term = (src + src_offset + i * src_stride).load(running.dtype)
                after, result = running.step([part.value for part in state], term)
                for part, value in zip(state, after, strict=True):
                    part.value = value
                (dst + dst_offset + i * dst_stride).store(result)


@dataclass(frozen=True)
class ScanColumns:
    """A work item is a block of rows that lie side by side, with a lane for each."""

    running: _Running

    def emit(self, frame: Frame) -> None:
        b, running, (dst, src) = frame.builder, self.running, map(frame.operand, (0, 1))
        length, dst_stride, src_stride = map(frame.param, ("length", "dst_stride", "src_stride"))
        extent, piece, wide = frame.param("extent"), frame.param("piece"), running.total_dtype
        lanes = b.isa.lanes(wide)
        arrays = [b.stack(_MAX_BLOCK_COLUMNS * wide.itemsize) for _ in running.start]

        def advance(to: Pointer, source: Pointer, column: Value, count: Value | None) -> None:
            places, offset = [x + column * wide.itemsize for x in arrays], column * running.dtype.itemsize
            term = (source + offset).load(running.dtype, lanes, count)
            after, result = running.step([place.load(wide, lanes) for place in places], term)
            for place, value in zip(places, after, strict=True):
                place.store(value)
            (to + offset).store(result, count)

        with frame.nest("items", 3).walk(frame.begin, frame.end) as (start, dst_offset, src_offset):
            columns = b.minimum(piece, extent - start)
            whole = columns & -lanes
            with b.loop(0, columns, lanes) as column:
                for array, number in zip(arrays, running.start, strict=True):
                    (array + column * wide.itemsize).store(b.const(number, wide, lanes))
            with b.loop(0, length) as i:
                to, source = dst + dst_offset + i * dst_stride, src + src_offset + i * src_stride
                with b.loop(0, whole, lanes) as column:
                    advance(to, source, column, None)
                with b.when(whole < columns):
                    advance(to, source, whole, columns - whole)


def plan_scan(work: Scan, machine: Machine, options: Options) -> CpuKernel:
    *others, scanned = axes_of(work.views)
    *outer, across = others or [Axis(1, (0, 0))]
    running, itemsize = _Running(work.reduction, work.views[0].dtype), work.views[0].dtype.itemsize

    def stage(routine: Routine, piece: int, vectors: int) -> Stage:
        items = pieces_of(outer, across, piece)
        params: dict[str, Param] = {
            "items": nest_table(items, 3),
            "extent": across.extent,
            "piece": piece,
            "length": scanned.extent,
            "dst_stride": scanned.strides[0],
            "src_stride": scanned.strides[1],
        }
        return Stage(routine, params, trips(items), ceil_div(_GRAIN_STEPS, scanned.extent * vectors))

    def columns() -> Stage:
        if across.strides != (itemsize, itemsize) or typical(across.extent) < _MIN_COLUMNS:
            raise Ineligible(f"fewer than {_MIN_COLUMNS} rows lie side by side")
        share = typical(across.extent * trips(outer)) // machine.threads
        blocks = ceil_div(across.extent, max(_MIN_BLOCK_COLUMNS, min(share, _MAX_BLOCK_COLUMNS)))
        piece = round_up(ceil_div(across.extent, blocks), CACHE_LINE_BYTES // itemsize)
        return stage(ScanColumns(running), piece, ceil_div(piece, machine.isa.lanes(running.total_dtype)))

    choice = choose_template(
        {"columns": columns, "rows": lambda: stage(ScanRows(running), 1, 1)}, options.template
    )
    return CpuKernel(
        machine,
        [choice.planned],
        [view.offset_bytes for view in work.views],
        template=choice.template,
        tiling={"items": choice.planned.items, "length": scanned.extent},
        notes=[f"each row is taken in order, in {running.total_dtype}"],
        declined=choice.declined,
    )
