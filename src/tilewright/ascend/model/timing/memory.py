"""What a transfer takes from its core's port and from the bandwidths that all cores share."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.ascend.chips import Core, Timing
from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.instruction import Cost
from tilewright.ascend.ir.tensors import Global
from tilewright.ascend.model.timing.l2 import L2Outcome
from tilewright.ascend.model.timing.recorder import Recording, TimedStep
from tilewright.ascend.model.timing.survey import TensorUse


def with_latency(cost: Cost, timing: Timing, waiting_share: float) -> Cost:
    """A transfer's cost if that share of it waits for HBM.

    A core has only so many requests in flight, so short rows go at a pace that the latency sets. The first of
    them go out at the port's own pace, which shortens the wait for the last.
    """
    latency = cost.latency_cycles + waiting_share * (timing.load_latency_cycles - cost.latency_cycles)
    cycles = max(cost.cycles, cost.requests * latency / timing.requests_in_flight)
    head_start = (cycles - cost.cycles) * min(1, timing.requests_in_flight / max(1, cost.requests))
    return cost._replace(cycles=cycles, latency_cycles=latency - head_start)


class MemorySystem:
    """Each tensor's misses are spread evenly over its loads, and the write-backs over all transfers."""

    def __init__(
        self, binding: Binding, recording: Recording, uses: Mapping[Global, TensorUse], outcome: L2Outcome
    ) -> None:
        chip = binding.program.chip
        self._timing, self._outcome = chip.timing, outcome
        self._hbm_bytes_per_cycle = chip.timing.hbm_tb_per_s * 1e3 / chip.clock_ghz
        self._l2_bytes_per_cycle = chip.timing.l2_tb_per_s * 1e3 / chip.clock_ghz
        slowdown = chip.timing.same_address_slowdown
        if binding.program.core is Core.CUBE and chip.timing.pairs_share_reads:
            slowdown *= 2
        self._slowdowns = {tensor: slowdown for tensor, use in uses.items() if use.in_unison}
        _, missed_bytes, _, written_bytes, _ = outcome.traffic
        written_bytes += round(chip.timing.hbm_turnaround * min(missed_bytes, written_bytes))
        moved_bytes = sum(count * step.cost.sector_bytes for step, count in recording.totals)
        self._written_per_moved_byte = written_bytes / max(1, moved_bytes)

    def cost(self, step: TimedStep) -> Cost:
        if step.gm is None:
            return step.cost
        waiting_share = 0 if step.writes_gm else self._outcome.waiting_share[step.gm]
        return with_latency(step.cost, self._timing, waiting_share)

    def l2_cycles(self, step: TimedStep) -> float:
        """For how long a step would occupy the whole bandwidth of L2, which all transfers pass."""
        return step.cost.bus_bytes / (self._l2_bytes_per_cycle * self._timing.l2_duplex_gain)

    def hbm_cycles(self, step: TimedStep) -> float:
        """For how long a step would occupy the whole bandwidth of HBM."""
        if step.gm is None:
            return 0
        hbm_bytes = step.cost.sector_bytes * self._written_per_moved_byte
        if not step.writes_gm:
            hbm_bytes += step.cost.hbm_bytes * self._missed_share(step) * self._slowdowns.get(step.gm, 1)
        return hbm_bytes / self._hbm_bytes_per_cycle

    def fetch_cycles(self, step: TimedStep) -> float:
        """Cores miss in the same stretches of a launch and hit in the others, so the two times add up."""
        hit_share = 0 if step.writes_gm else 1 - self._missed_share(step)
        return self.hbm_cycles(step) + hit_share * step.cost.bus_bytes / self._l2_bytes_per_cycle

    def _missed_share(self, step: TimedStep) -> float:
        return 0 if step.gm is None else self._outcome.missed_share[step.gm]
