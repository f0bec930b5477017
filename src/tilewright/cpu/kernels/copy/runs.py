"""The templates that move whole runs: `fill`, `repeat`, `runs` and `strided`."""

import math
from dataclasses import dataclass, replace

from tilewright.cpu.builder import Int, Pointer, Value, Var
from tilewright.cpu.kernels.copy.job import Cut, Job, Planned
from tilewright.cpu.kernels.copy.moves import (
    MAX_SHORT_BYTES,
    PIECE_BYTES,
    Move,
    bytes_to_line,
    load_bytes,
    reader,
    repeated,
    runs_past_boundary,
    stream_run,
)
from tilewright.cpu.kernels.copy.sweeps import SWEEP_BYTES, plan_sweeps, walk_sweeps
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.axes import Axis
from tilewright.ir.choice import Ineligible
from tilewright.ir.sizes import Size, divides, same, typical

_MAX_CYCLE_BYTES = 7 * CACHE_LINE_BYTES  # 14 of AVX2's 16 registers
_MAX_PERIOD_BYTES = 512
# A shorter stretch shares too many of its cache lines with its neighbours for streaming to pay.
_MIN_STREAMED_BYTES = 4096
# Fewer trips than this cost less than starting the sweep does.
_MIN_SWEEP_TRIPS = 12


@dataclass(frozen=True)
class Runs:
    """A sweep is a piece of one long run."""

    streaming: bool

    def emit(self, frame: Frame) -> None:
        with walk_sweeps(frame) as (dst, src, size_bytes):
            if self.streaming:
                stream_run(dst, size_bytes, reader(src))
            else:
                Move(CACHE_LINE_BYTES, None).copy(dst, src, size_bytes)
        if self.streaming:
            frame.builder.fence()


@dataclass(frozen=True)
class Fill:
    """A sweep stores one run many times, from registers that hold a whole number of both runs and lines."""

    run_bytes: int

    @property
    def cycle_bytes(self) -> int:
        return math.lcm(self.run_bytes, CACHE_LINE_BYTES)

    def emit(self, frame: Frame) -> None:
        starts = range(0, self.cycle_bytes, CACHE_LINE_BYTES)
        with walk_sweeps(frame) as (dst, src, trips):
            run = load_bytes(src, self.run_bytes)
            lines = {start: repeated(run, CACHE_LINE_BYTES, start) for start in starts}

            def store_cycle(offset: Int) -> None:
                for start, line in lines.items():
                    (dst + offset + start).store(line)

            last = trips * self.run_bytes - self.cycle_bytes
            back_bytes = runs_past_boundary(dst, self.run_bytes, CACHE_LINE_BYTES) * self.run_bytes
            store_cycle(0)
            with frame.builder.loop(self.cycle_bytes - back_bytes, last, self.cycle_bytes) as offset:
                store_cycle(offset)
            store_cycle(last)


@dataclass(frozen=True)
class Repeat:
    """A sweep stores a run of any length many times.

    The run is laid out end to end on the stack, for one period and a cache line more. Every line of the
    destination is then one load from there, at the right phase. Those loads would wait for the pattern's
    stores, and so for all before them; therefore each pattern is laid out a sweep early.
    """

    move: Move
    streaming: bool

    def emit(self, frame: Frame) -> None:
        b, period = frame.builder, frame.param("run_bytes")
        pattern, next_pattern = (Var(b.stack(2 * _MAX_PERIOD_BYTES + CACHE_LINE_BYTES)) for _ in range(2))
        line_step = b.const(CACHE_LINE_BYTES) % period
        dst, size_bytes = Var(frame.operand(0)), b.var(0)
        with walk_sweeps(frame) as (next_dst, src, trips):
            with b.loop(0, period + CACHE_LINE_BYTES, period) as offset:
                self.move.copy(next_pattern.value + offset, src, period)
            with b.when(size_bytes.value > 0):
                self._store(dst.value, size_bytes.value, pattern.value, period, line_step)
            pattern.value, next_pattern.value = next_pattern.value, pattern.value
            dst.value, size_bytes.value = next_dst, trips * period
        self._store(dst.value, size_bytes.value, pattern.value, period, line_step)
        if self.streaming:
            b.fence()

    def _store(
        self, dst: Pointer, size_bytes: Value, pattern: Pointer, period: Value, line_step: Value
    ) -> None:
        b = dst.builder
        phase = b.var(0)

        def take(taken_bytes: Int) -> Pointer:
            place = pattern + phase.value
            moved = phase.value + (taken_bytes % period if isinstance(taken_bytes, Value) else line_step)
            phase.value = b.select(moved >= period, moved - period, moved)
            return place

        if self.streaming:
            stream_run(dst, size_bytes, take)
            return
        head, last = bytes_to_line(dst), size_bytes - CACHE_LINE_BYTES
        dst.store(load_bytes(take(head), CACHE_LINE_BYTES))
        with b.loop(head, last, CACHE_LINE_BYTES) as offset:
            (dst + offset).store(load_bytes(take(CACHE_LINE_BYTES), CACHE_LINE_BYTES))
        (dst + last).store(load_bytes(pattern + (period - line_step), CACHE_LINE_BYTES))


@dataclass(frozen=True)
class Strided:
    """A sweep moves runs that lie a stride apart. With `fill_bytes`, each repeats that much of the source."""

    move: Move
    fill_bytes: int | None = None

    def emit(self, frame: Frame) -> None:
        run_bytes, dst_step, src_step = map(frame.param, ("run_bytes", "dst_step", "src_step"))
        with walk_sweeps(frame) as (dst, src, trips), frame.builder.loop(0, trips) as trip:
            target, source = dst + trip * dst_step, src + trip * src_step
            if self.fill_bytes is None:
                self.move.copy(target, source, run_bytes)
            else:
                run, piece_bytes = load_bytes(source, self.fill_bytes), self.move.piece_bytes
                target.store(repeated(run, piece_bytes))
                if self.move.pieces == 2:
                    (target + run_bytes - piece_bytes).store(repeated(run, piece_bytes, -piece_bytes))


def plan_fill(job: Job) -> Planned:
    row_bytes, fill = _repeated_row_bytes(job), Fill(job.run_bytes)
    if isinstance(job.run_bytes, Size):
        raise Ineligible("the pattern's length changes from call to call")
    if job.run_bytes > CACHE_LINE_BYTES or fill.cycle_bytes > _MAX_CYCLE_BYTES:
        raise Ineligible(f"a pattern of {job.run_bytes} B does not fit in registers")
    note = f"{job.run_bytes} B of the source fill each row of {row_bytes} B, from registers"
    if row_bytes <= MAX_SHORT_BYTES:
        rows = replace(job, run_bytes=row_bytes, axes=job.axes[:-1])
        return _plan_strided(rows, Strided(Move.of(row_bytes), job.run_bytes), note)
    if row_bytes < fill.cycle_bytes:
        raise Ineligible(f"a row is shorter than the {fill.cycle_bytes} B after which its vectors repeat")
    if _streams(job, row_bytes):
        note = f"{job.run_bytes} B of the source fill each row of {row_bytes} B, around the caches"
        return _plan_rows(job, Repeat(Move.of(job.run_bytes), streaming=True), note)
    return _plan_rows(job, fill, note)


def plan_repeat(job: Job) -> Planned:
    row_bytes = _repeated_row_bytes(job)
    if job.run_bytes > _MAX_PERIOD_BYTES:
        raise Ineligible(f"a period of {job.run_bytes} B is long enough to be copied as a run")
    if typical(job.axes[-1].extent) < _MIN_SWEEP_TRIPS or row_bytes <= MAX_SHORT_BYTES:
        raise Ineligible("too few repeats to pay for laying out the pattern")
    note = f"{job.run_bytes} B of the source repeat along each row of {row_bytes} B, stored as whole vectors"
    return _plan_rows(job, Repeat(Move.of(job.run_bytes), _streams(job, row_bytes)), note)


def plan_runs(job: Job) -> Planned:
    if job.run_bytes <= MAX_SHORT_BYTES:
        raise Ineligible(f"only {job.run_bytes} B at a time are contiguous on both sides")
    as_bytes = replace(job, run_bytes=1, axes=(*job.axes, Axis(job.run_bytes, (1, 1))))
    note = f"runs of {job.run_bytes} B are contiguous on both sides"
    return _plan_rows(as_bytes, Runs(_streams(job, job.run_bytes)), note)


def plan_strided(job: Job) -> Planned:
    note = f"runs of {job.run_bytes} B are moved one by one, which suits any strides"
    return _plan_strided(job, Strided(Move.of(job.run_bytes)), note)


def _repeated_row_bytes(job: Job) -> int:
    if not job.axes or job.axes[-1].src_stride:
        raise Ineligible("the source is not broadcast along the destination's rows")
    if not same(job.axes[-1].dst_stride, job.run_bytes):
        raise Ineligible("the destination's rows have gaps")
    return job.axes[-1].extent * job.run_bytes


def _streams(job: Job, row_bytes: int) -> bool:
    return job.exceeds_cache and typical(row_bytes) >= _MIN_STREAMED_BYTES


def _rereads_memory(job: Job, index: int) -> bool:
    faster = replace(job, axes=job.axes[index + 1 :])
    return job.axes[index].src_stride == 0 and typical(faster.read_bytes) > job.machine.caches.l2_bytes // 2


def _plan_rows(job: Job, routine: Runs | Fill | Repeat, note: str) -> Planned:
    """Sweeps along the last axis, which is contiguous in the destination."""
    *outer, row = job.axes
    # So many runs make a whole number of cache lines, and of `Fill`'s cycles.
    cycle_runs = CACHE_LINE_BYTES // next(n for n in PIECE_BYTES if divides(n, job.run_bytes))
    cut = Cut.evenly(row.extent, SWEEP_BYTES // job.run_bytes, cycle_runs, least=cycle_runs)
    # A broadcast axis that would read the source again from far away turns inside each block instead.
    far = [index for index in range(len(outer)) if typical(cut.blocks) > 1 and _rereads_memory(job, index)]
    near = [axis for index, axis in enumerate(outer) if index not in far]
    params, sweeps = plan_sweeps(near, row, cut, [outer[index] for index in far])
    stage = job.stage(routine, params | {"run_bytes": job.run_bytes}, sweeps)
    streaming = not isinstance(routine, Fill) and routine.streaming
    tiling = {"sweeps": sweeps, "sweep_bytes": cut.size * job.run_bytes, "streaming": streaming}
    return Planned([stage], tiling, note)


def _plan_strided(job: Job, routine: Strided, note: str) -> Planned:
    """Sweeps along the fastest axis that is long enough. Faster ones revisit its block while it is in L1."""
    axes = job.axes or (Axis(1, (0, 0)),)
    candidates = range(len(axes))[::-1][:3]
    index = max(candidates, key=lambda index: min(typical(axes[index].extent), _MIN_SWEEP_TRIPS))
    outer, swept, inner = axes[:index], axes[index], axes[index + 1 :]
    lines_bytes = typical(math.prod(axis.extent for axis in inner)) * CACHE_LINE_BYTES
    trip_bytes = max(typical(job.run_bytes), min(max(abs(typical(x)) for x in swept.strides), lines_bytes))
    trips = max(job.machine.caches.l1_bytes // 4 // trip_bytes, 2 * _MIN_SWEEP_TRIPS)
    cut = Cut.evenly(swept.extent, trips, 1, 1)
    params, sweeps = plan_sweeps(outer, swept, cut, inner)
    params |= {"run_bytes": job.run_bytes, "dst_step": swept.dst_stride, "src_step": swept.src_stride}
    tiling = {"sweeps": sweeps, "sweep_runs": cut.size, "run_bytes": job.run_bytes}
    return Planned([job.stage(routine, params, sweeps, job.runs)], tiling, note)
