"""The templates for a destination that overlaps itself: `overlap_reverse` and `overlap_forward`.

Both split the work by destination address, so no two threads write one byte. Both search the loop nest,
depth first, for the trips that reach a window of addresses: one for the last write, the other for all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.cpu.builder import Builder, Pointer, Value
from tilewright.cpu.kernels.copy.job import Job, Planned, origins
from tilewright.cpu.kernels.copy.moves import Move, move_bytes
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.kernel import Param
from tilewright.cpu.machine import CACHE_LINE_BYTES
from tilewright.ir.axes import Axis
from tilewright.ir.choice import Ineligible
from tilewright.ir.integers import ceil_div
from tilewright.ir.layout import MAX_RANK

# Costs in units of one short move. Solving for one coordinate takes two to five divisions.
_MOVES_PER_LEVEL = 12
_MAX_PERIOD = 1 << 31  # the product of two residues must fit a word
_MAX_DEPTH = 2 * MAX_RANK + 1  # `tile` splits every axis in two, and a run may become an axis


class _NestRow(NamedTuple):
    """One loop of the nest, as a row of the search's table. Its destination stride is positive."""

    extent: Value
    dst_stride: Value
    src_stride: Value
    direction: Value  # -1 if the axis was turned round, and its trips run from the last to the first
    reach: Value  # suffix maximum: the bytes that one trip spans
    divisor: Value  # suffix gcd: of this stride and the faster ones
    period: Value  # one trip in so many leaves a remainder that the faster strides' gcd divides
    inverse: Value  # of dst_stride / divisor, modulo the period


class _Trips(NamedTuple):
    """An arithmetic sequence of one loop's trips, as the offsets of the first and the steps to the next."""

    number: Value
    dst_offset: Value
    src_offset: Value
    dst_step: Value
    src_step: Value

    @classmethod
    def of(
        cls, level: _NestRow, offsets: tuple[Value, Value], first: Value, count: Value, step: Value
    ) -> "_Trips":
        dst_offset, src_offset = offsets[0] + first * level.dst_stride, offsets[1] + first * level.src_stride
        return cls(count, dst_offset, src_offset, step * level.dst_stride, step * level.src_stride)


def _reaching(b: Builder, level: _NestRow, start: Value, stop: Value) -> tuple[Value, Value]:
    """The lowest and highest trips that touch these bytes, counted from trip 0. `stop` is positive."""
    low = b.maximum(start - level.reach + level.dst_stride, 0) // level.dst_stride
    return low, b.minimum((stop - 1) // level.dst_stride, level.extent - 1)


def _search(
    frame: Frame,
    candidates: Callable[[_NestRow, tuple[Value, Value]], _Trips],
    visit: Callable[[_Trips], Value | None],
) -> None:
    """Try each level's candidates in turn. `visit` gets the fastest level's, and may say to stop."""
    b, levels, last = frame.builder, frame.table("levels"), frame.param("rank") - 1
    stack = b.stack(8 * len(_Trips._fields) * (_MAX_DEPTH + 1))

    def slots(depth: Value) -> list[Pointer]:
        return [stack.word((depth + 1) * len(_Trips._fields) + field) for field in range(len(_Trips._fields))]

    def save(depth: Value, trips: _Trips) -> None:
        for slot, value in zip(slots(depth), trips, strict=True):
            slot.store(value)

    depth, dst_offset, src_offset = b.var(0), b.var(0), b.var(0)
    slots(b.const(-1))[0].store(b.const(1))  # a floor that stops the backtracking
    with b.loop_while(lambda: depth.value >= 0):
        row = levels.word(depth.value * len(_NestRow._fields))
        level = _NestRow._make(row.word(field).load() for field in range(len(_NestRow._fields)))
        trips = candidates(level, (dst_offset.value, src_offset.value))
        for is_fastest in b.either(depth.value.eq(last)):
            if is_fastest:
                is_done = visit(trips)
                depth.value = depth.value - 1 if is_done is None else b.select(is_done, -1, depth.value - 1)
            else:
                save(depth.value, trips)
        with b.loop_while(lambda: slots(depth.value)[0].load() <= 0):
            depth.value -= 1
        with b.when(depth.value >= 0):
            count, dst, src, dst_step, src_step = (slot.load() for slot in slots(depth.value))
            dst_offset.value, src_offset.value = dst, src
            save(depth.value, _Trips(count - 1, dst + dst_step, src + src_step, dst_step, src_step))
            depth.value += 1


@dataclass(frozen=True)
class Reverse:
    """A work item is one address. Latest trips are tried first, so the first solution is the last write."""

    move: Move

    def emit(self, frame: Frame) -> None:
        b, (dst, src) = frame.builder, origins(frame)
        run_bytes, address_step = frame.param("run_bytes"), frame.param("address_step")

        def candidates(level: _NestRow, offsets: tuple[Value, Value]) -> _Trips:
            remainder = item * address_step - offsets[0]
            low, high = map(b.var, _reaching(b, level, remainder, remainder + 1))
            count = b.var(high.value - low.value + 1)
            with b.when(level.period > 1):
                residue = remainder // level.divisor % level.period * level.inverse % level.period
                low.value += (residue + level.period - low.value % level.period) % level.period
                count.value = (high.value - low.value + level.period) // level.period
                high.value = low.value + (count.value - 1) * level.period
            latest = b.select(level.direction > 0, high.value, low.value)
            return _Trips.of(level, offsets, latest, count.value, -level.direction * level.period)

        def visit(trips: _Trips) -> Value:
            with b.when(trips.number > 0):
                self.move.copy(dst + trips.dst_offset, src + trips.src_offset, run_bytes)
            return trips.number > 0

        with b.loop(frame.begin, frame.end) as item:
            _search(frame, candidates, visit)


@dataclass(frozen=True)
class Forward:
    """A work item is a cache line's worth of addresses. Every write to this call's is made, in order."""

    move: Move

    def emit(self, frame: Frame) -> None:
        b, (dst, src), run_bytes = frame.builder, origins(frame), frame.param("run_bytes")
        start, stop = frame.begin * CACHE_LINE_BYTES, frame.end * CACHE_LINE_BYTES

        def candidates(level: _NestRow, offsets: tuple[Value, Value]) -> _Trips:
            low, high = _reaching(b, level, start - offsets[0], stop - offsets[0])
            earliest = b.select(level.direction > 0, low, high)
            return _Trips.of(level, offsets, earliest, high - low + 1, level.direction)

        def visit(trips: _Trips) -> None:
            with b.loop(0, trips.number) as trip:
                offset = trips.dst_offset + trip * trips.dst_step
                source = src + trips.src_offset + trip * trips.src_step
                for is_inside in b.either((offset >= start) & (offset + run_bytes <= stop)):
                    if is_inside:
                        self.move.copy(dst + offset, source, run_bytes)
                        continue
                    skipped = b.maximum(start - offset, 0)
                    move_bytes(
                        dst + offset + skipped,
                        source + skipped,
                        b.minimum(stop - offset, run_bytes) - skipped,
                    )

        _search(frame, candidates, visit)


def plan_reverse(job: Job, *, forced: bool) -> Planned:
    # Cut runs into pieces that either coincide or are apart.
    piece_bytes = job.run_bytes
    if (step := math.gcd(*(axis.dst_stride for axis in job.axes))) < piece_bytes:
        piece_bytes = step = math.gcd(step, piece_bytes)
    pieces = Axis(job.run_bytes // piece_bytes, (piece_bytes, piece_bytes))
    cut = replace(job, run_bytes=piece_bytes, axes=(*job.axes, pieces)) if pieces.extent > 1 else job
    cut, levels, span_bytes = _tabulate(cut)
    addresses = (span_bytes - piece_bytes) // step + 1
    moves = addresses * (len(cut.axes) * _MOVES_PER_LEVEL + _moves_per_run(cut))
    if max(levels[_NestRow._fields.index("period") :: len(_NestRow._fields)]) >= _MAX_PERIOD:
        raise Ineligible("the strides are too large to solve for in 64 bits")
    if not forced and moves > job.runs * _moves_per_run(job):
        raise Ineligible(f"solving for {addresses} addresses costs more than writing {job.runs} runs")
    params: dict[str, Param] = {
        "levels": levels,
        "rank": len(cut.axes),
        "run_bytes": piece_bytes,
        "address_step": step,
    }
    stage = cut.stage(Reverse(Move.of(piece_bytes)), params, addresses, moves)
    note = f"{job.runs} runs fall on at most {addresses} addresses, and each is solved for its last write"
    return Planned([stage], {"addresses": addresses, "run_bytes": piece_bytes}, note)


def plan_forward(job: Job) -> Planned:
    job, levels, span_bytes = _tabulate(job)
    params: dict[str, Param] = {"levels": levels, "rank": len(job.axes), "run_bytes": job.run_bytes}
    stage = job.stage(
        Forward(Move.of(job.run_bytes)), params, ceil_div(span_bytes, CACHE_LINE_BYTES), job.runs
    )
    note = "each thread takes a range of addresses, and makes the writes that fall in it in their order"
    return Planned([stage], {"span_bytes": span_bytes, "run_bytes": job.run_bytes}, note)


def _moves_per_run(job: Job) -> int:
    return 1 + job.run_bytes // 16


def _tabulate(job: Job) -> tuple[Job, list[int], int]:
    """The job with positive destination strides, its `_NestRow` rows slowest first, and its span in bytes."""
    rows: list[int] = []
    reach, faster_divisor = job.run_bytes, 0
    for index in reversed(range(len(job.axes))):
        direction = 1 if job.axes[index].dst_stride > 0 else -1
        job = job if direction > 0 else job.flipped(index)
        extent, (dst_stride, src_stride) = job.axes[index]
        divisor = math.gcd(dst_stride, faster_divisor)
        period = max(faster_divisor // divisor, 1)
        inverse = pow(dst_stride // divisor, -1, period)
        rows[:0] = extent, dst_stride, src_stride, direction, reach, divisor, period, inverse
        reach, faster_divisor = reach + (extent - 1) * dst_stride, divisor
    return job, rows, reach
