"""How long a VF takes.

The vector unit runs instructions out of order, so a loop goes at the pace of the slowest of three things:
the ports, the window in which instructions wait for their operands, and the start of its inner loops.
docs/timing-model.md compares this with the published runs.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from tilewright.ascend.chips import Timing
from tilewright.ascend.ir.expr import evaluate
from tilewright.ascend.language.isa.reduce import LANES
from tilewright.ascend.language.isa.vf.statements import Accumulate, Barrier, Body, Loop, Register, Unit, walk

_FORWARDING_CYCLES = 4
"""How much sooner than its latency a sum or a product reaches the next one, by pto-isa's cost model."""


class _Estimate(NamedTuple):
    """One run through a block."""

    busy_cycles: float
    latency_cycles: float
    """Of its longest chain of dependent instructions, apart from what its loops spend at their pace."""
    instructions: float


def cycles(body: Body, scalars: dict[str, Any], timing: Timing) -> float:
    estimate = _estimate(body, scalars, timing)
    return estimate.busy_cycles + estimate.latency_cycles


def _estimate(body: Body, scalars: dict[str, Any], timing: Timing) -> _Estimate:
    issued: Counter[Unit] = Counter()
    ready: dict[Register, float] = {}
    loop_cycles = loop_instructions = start_cycles = fence = end = 0.0
    for statement in body:
        if isinstance(statement, Barrier):
            fence = end
            continue
        parts = [part for part, _ in walk((statement,))]
        start = max([fence, *(ready.get(register, 0) for part in parts for register in part.reads)])
        if isinstance(statement, Loop):
            busy_cycles, latency_cycles, instructions = _estimate_loop(statement, scalars, timing)
            loop_cycles += busy_cycles
            start_cycles += timing.vf_loop_cycles
            loop_instructions += instructions
        else:
            unit, latency_cycles, count = statement.demand
            issued[unit] += count
        ready.update((part.written, start + latency_cycles) for part in parts if part.written)
        end = max(end, start + latency_cycles)
    busy_cycles = max(loop_cycles + _port_cycles(issued, timing), start_cycles)
    return _Estimate(busy_cycles, end, loop_instructions + issued.total())


def _estimate_loop(loop: Loop, scalars: dict[str, Any], timing: Timing) -> _Estimate:
    trips = evaluate(loop.trips, scalars)
    if not trips:
        return _Estimate(0, 0, 0)
    busy, latency, instructions = _estimate(loop.body, scalars, timing)
    if any(isinstance(statement, Barrier) for statement, _ in walk(loop.body)):
        return _Estimate(trips * max(busy, latency), 0, trips * instructions)
    pace = max(busy, min(instructions * latency / timing.vf_window_instructions, busy + latency))
    # An accumulator waits for its own last update, and falls behind if the loop is faster than that.
    updates = [s for s in loop.body if isinstance(s, Accumulate) and s.is_carried]
    carried = [update.demand.latency_cycles - _FORWARDING_CYCLES for update in updates]
    backlog = (trips - 1) * (max([pace, *carried]) - pace)
    return _Estimate((trips - 1) * pace + busy, latency + backlog, trips * instructions)


def _port_cycles(issued: Counter[Unit], timing: Timing) -> float:
    """Two arithmetic instructions issue per cycle, and UB gives two reads, or a read and a write."""
    return max(
        (issued[Unit.ARITHMETIC] + issued[Unit.TRANSCENDENTAL] + issued[Unit.ACROSS_LANES]) / 2,
        issued[Unit.TRANSCENDENTAL] * LANES / timing.transcendental_lanes,
        issued[Unit.ACROSS_LANES],
        (issued[Unit.LOAD] + issued[Unit.STORE]) / 2,
        issued[Unit.STORE],
    )
