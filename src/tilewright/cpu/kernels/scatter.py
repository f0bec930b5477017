"""`Scatter`: stages that check every index, and then one that writes.

Along a *free* axis the destination has a stride, so its trips never meet, and threads may share them. The
other axes are *ordered*: each thread walks all of them in row-major order, which decides among duplicates.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.cpu.builder import Pointer, Value, convert
from tilewright.cpu.kernels.frame import Frame, nest_table, pieces_of
from tilewright.cpu.kernels.fused import arithmetic
from tilewright.cpu.kernels.indices import IndexedAxis, index_params
from tilewright.cpu.kernels.kernel import CpuKernel, Param, Stage
from tilewright.cpu.machine import CACHE_LINE_BYTES, Machine
from tilewright.ir.axes import Axis, merge_axes, trips
from tilewright.ir.backend import Options
from tilewright.ir.choice import Ineligible, choose_template
from tilewright.ir.dtypes import INT64, DType, unsigned, working_dtype
from tilewright.ir.indexed import Scatter
from tilewright.ir.integers import ceil_div, round_up
from tilewright.ir.ops import Op
from tilewright.ir.sizes import typical
from tilewright.ir.view import axes_of

_DST, _VALUES, _FIRST_INDEX = 0, 1, 2

# About 10 microseconds' work, in indices checked and in moves of an element or a vector.
_GRAIN_INDICES, _GRAIN_MOVES = 16_384, 8_192
# Threads that share a shorter stretch would fight over the lines that the prefetchers bring in.
_MIN_SHARED_BYTES = 512


@dataclass(frozen=True)
class CheckIndices:
    """A work item is a piece of the innermost axis of one index operand."""

    dtype: DType
    position: int
    is_dense: bool

    def emit(self, frame: Frame) -> None:
        b, axis = frame.builder, IndexedAxis(frame, _DST, self.position)
        first, lanes = frame.operand(_FIRST_INDEX + self.position), b.isa.lanes(INT64) if self.is_dense else 1
        stride, extent, piece = map(frame.param, ("stride", "extent", "piece"))
        with frame.nest("items", 2).walk(frame.begin, frame.end) as (start, offset_bytes):
            length = b.minimum(piece, extent - start)
            whole = length & -lanes
            with b.loop(0, whole, lanes) as i:
                axis.check((first + offset_bytes + i * stride).load(self.dtype, lanes))
            with b.loop(whole, length) as i:
                axis.check((first + offset_bytes + i * stride).load(self.dtype))


@dataclass(frozen=True)
class Write:
    """A work item is a trip of the outer free axes, and a piece of the innermost axis if that is free."""

    dtype: DType
    combiner: Op | None
    index_dtypes: tuple[DType, ...]
    moves_runs: bool  # whether the innermost axis is free, and dense or repeated in the values
    repeats_value: bool = False

    def emit(self, frame: Frame) -> None:
        b, count = frame.builder, _FIRST_INDEX + len(self.index_dtypes)
        axes = [IndexedAxis(frame, _DST, position) for position in range(len(self.index_dtypes))]
        bases = [frame.operand(operand) for operand in range(count)]
        strides = [frame.table("strides").word(operand).load() for operand in range(count)]
        extent, piece, ordered_trips = map(frame.param, ("extent", "piece", "ordered_trips"))

        def destination(places: Sequence[Pointer]) -> Pointer:
            dst = places[_DST]
            for axis, place, dtype in zip(axes, places[_FIRST_INDEX:], self.index_dtypes, strict=True):
                dst += axis.offset_bytes(place.load(dtype))
            return dst

        with (
            frame.nest("items", 1 + count).walk(frame.begin, frame.end) as (start, *outer),
            frame.nest("ordered", count).walk(0, ordered_trips) as inner,
        ):
            places = [base + x + y for base, x, y in zip(bases, outer, inner, strict=True)]
            length = b.minimum(piece, extent - start)
            if self.moves_runs:
                self._move_run(destination(places), places[_VALUES], length)
            else:
                with b.loop(0, length) as i:
                    moved = [place + i * stride for place, stride in zip(places, strides, strict=True)]
                    self._move(destination(moved), moved[_VALUES], 1)

    def _move_run(self, dst: Pointer, values: Pointer, length: Value) -> None:
        b, itemsize = dst.builder, self.dtype.itemsize
        lanes, step = b.isa.lanes(working_dtype(self.dtype)), 0 if self.repeats_value else itemsize
        whole = length & -lanes
        with b.loop(0, whole, lanes) as i:
            self._move(dst + i * itemsize, values + i * step, lanes)
        with b.when(whole < length):
            self._move(dst + whole * itemsize, values + whole * step, lanes, length - whole)

    def _move(self, dst: Pointer, values: Pointer, lanes: int, count: Value | None = None) -> None:
        new = (
            values.load(self.dtype).splat(lanes)
            if self.repeats_value
            else values.load(self.dtype, lanes, count)
        )
        if self.combiner is not None:
            working = working_dtype(self.dtype)
            operands = (convert(x, working) for x in (dst.load(self.dtype, lanes, count), new))
            new = convert(arithmetic.apply(self.combiner, working, *operands), self.dtype)
        dst.store(new, count)


def plan_scatter(work: Scatter, machine: Machine, options: Options) -> CpuKernel:
    axes = axes_of(work.views)
    ordered = merge_axes(axis for axis in axes if not axis.strides[_DST])
    free = merge_axes(
        sorted((x for x in axes if x.strides[_DST]), key=lambda x: -abs(typical(x.strides[_DST])))
    )
    templates = {
        "runs": lambda: _plan_runs(work, machine, free, ordered),
        "elements": lambda: _plan_elements(work, free, ordered),
    }
    choice = choose_template(templates, options.template)
    checks = [_plan_check(work, position) for position in range(len(work.views) - _FIRST_INDEX)]
    return CpuKernel(
        machine,
        [*checks, choice.planned],
        [view.offset_bytes for view in work.views],
        template=choice.template,
        tiling={"items": choice.planned.items, "ordered": trips(ordered)},
        notes=["every index is checked first; threads share only the axes on which no two writes can meet"],
        declined=choice.declined,
    )


def _plan_check(work: Scatter, position: int) -> Stage:
    view = work.views[_FIRST_INDEX + position]
    moving = sorted((x for x in axes_of([view]) if x.strides[0]), key=lambda x: -abs(typical(x.strides[0])))
    *outer, inner = merge_axes(moving) or [Axis(1, (view.dtype.itemsize,))]
    items = pieces_of(outer, inner, _GRAIN_INDICES)
    params: dict[str, Param] = index_params(work.views) | {
        "items": nest_table(items, 2),
        "stride": inner.strides[0],
        "extent": inner.extent,
        "piece": _GRAIN_INDICES,
    }
    routine = CheckIndices(view.dtype, position, is_dense=inner.strides[0] == view.dtype.itemsize)
    return Stage(routine, params, trips(items), ceil_div(_GRAIN_INDICES, inner.extent))


def _plan_runs(work: Scatter, machine: Machine, free: Sequence[Axis], ordered: Sequence[Axis]) -> Stage:
    itemsize = work.views[_DST].dtype.itemsize
    if not free or free[-1].strides[_DST] != itemsize or free[-1].strides[_VALUES] not in (0, itemsize):
        raise Ineligible("an index does not select a dense run")
    *outer, inner = free
    # Each piece walks the indices anew, so there are no more of them than the threads need.
    count = max(
        1,
        min(
            ceil_div(machine.threads, typical(trips(outer))),
            typical(inner.extent) * itemsize // _MIN_SHARED_BYTES,
        ),
    )
    piece = round_up(ceil_div(inner.extent, count), CACHE_LINE_BYTES // itemsize)
    routine = _writer(work, moves_runs=True, repeats_value=not inner.strides[_VALUES])
    return _write_stage(
        work, routine, outer, ordered, inner, piece, ceil_div(piece * itemsize, machine.isa.vector_bytes)
    )


def _plan_elements(work: Scatter, free: Sequence[Axis], ordered: Sequence[Axis]) -> Stage:
    """The inner loop is the last free axis or the last ordered one, whichever keeps closer in memory."""
    dst = work.views[_DST]
    indexed_stride = min(abs(typical(index.stride_bytes)) for index in dst.indirect)
    if free and (not ordered or abs(typical(free[-1].strides[_DST])) < indexed_stride):
        free, inner = free[:-1], free[-1]
    else:
        ordered, inner = ordered[:-1], ordered[-1] if ordered else Axis(1, (0,) * len(work.views))
    return _write_stage(
        work, _writer(work, moves_runs=False), free, ordered, inner, inner.extent, inner.extent
    )


def _writer(work: Scatter, *, moves_runs: bool, repeats_value: bool = False) -> Write:
    dtype = work.views[_DST].dtype if work.combiner else unsigned(work.views[_DST].dtype.itemsize)
    index_dtypes = tuple(view.dtype for view in work.views[_FIRST_INDEX:])
    return Write(dtype, work.combiner, index_dtypes, moves_runs, repeats_value)


def _write_stage(
    work: Scatter,
    routine: Write,
    outer: Sequence[Axis],
    ordered: Sequence[Axis],
    inner: Axis,
    piece: int,
    moves: int,
) -> Stage:
    """`moves` is how many vectors or elements a piece of the inner axis has."""
    items = pieces_of(outer, inner, piece)
    params: dict[str, Param] = index_params(work.views) | {
        "items": nest_table(items, 1 + len(work.views)),
        "ordered": nest_table(ordered, len(work.views)),
        "ordered_trips": trips(ordered),
        "strides": inner.strides,
        "extent": inner.extent,
        "piece": piece,
    }
    return Stage(routine, params, trips(items), ceil_div(_GRAIN_MOVES, moves * trips(ordered)))
