"""The bandwidth that cores share: how much of each transfer L2 serves, and how much reaches HBM."""

from __future__ import annotations

from collections import defaultdict

from tilewright.ascend.ir.binding import Binding
from tilewright.ascend.ir.tensors import Global
from tilewright.ascend.model.interpreter import Site
from tilewright.ascend.model.timing.recorder import Recording, Reuse, Step


class MemorySystem:
    def __init__(self, binding: Binding, recording: Recording) -> None:
        chip = binding.program.chip
        self._slowdowns: dict[Site | None, float] = dict.fromkeys(
            recording.in_unison, chip.timing.same_address_slowdown
        )
        self._hbm_bytes_per_cycle = chip.timing.hbm_tb_per_s * 1e3 / chip.clock_ghz
        self._l2_bytes_per_cycle = chip.timing.l2_tb_per_s * 1e3 / chip.clock_ghz
        first_reads: dict[Global, int] = defaultdict(int)
        writes: dict[Global, int] = defaultdict(int)
        for step, count in recording.totals:
            if step.gm is not None and not step.gm.bypass_l2 and step.reuse is Reuse.NEVER:
                (writes if step.writes_gm else first_reads)[step.gm] += count * step.cost.moved_bytes
        # If the blocks together first read more than a tensor holds, they share it, and one fetches for all.
        self._unshared = {t: min(1, binding.places[t].size_bytes / moved) for t, moved in first_reads.items()}
        # Stores stay in L2, and are written back only as far as the launch's data overflows it.
        written = sum(writes.values())
        footprint = written + sum(moved * self._unshared[tensor] for tensor, moved in first_reads.items())
        self._written_back = min(1, max(0, footprint - chip.l2_bytes) / written) if written else 0

    def l2_cycles(self, step: Step) -> float:
        """For how long a step would occupy the whole bandwidth of L2, which all transfers pass."""
        return step.cost.bus_bytes / self._l2_bytes_per_cycle

    def hbm_cycles(self, step: Step) -> float:
        """For how long a step would occupy the whole bandwidth of HBM."""
        if step.gm is None:
            return 0
        if step.gm.bypass_l2:
            to_hbm = self._slowdowns.get(step.site, 1)
        elif step.reuse is Reuse.RECENTLY:
            to_hbm = 0
        else:
            to_hbm = self._written_back if step.writes_gm else self._unshared.get(step.gm, 1)
        return step.cost.bus_bytes * to_hbm / self._hbm_bytes_per_cycle
