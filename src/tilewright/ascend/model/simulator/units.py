"""L0C's unit flags, through which Mmad and Fixpipe hand a result over without any other synchronisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.ascend.chips import Memory, Pipe
from tilewright.ascend.ir.errors import DeadlockError, SyncError
from tilewright.ascend.ir.instruction import Access, UnitFlag
from tilewright.ascend.model.simulator.order import Event

_FRACTAL_BYTES = Memory.L0C.alignment_bytes


class UnitFlags:
    """Mmad waits until a fractal's flag is clear and Fixpipe until it is set. `HAND_OVER` then flips it.

    The hardware would also let an instruction wait for a later one in the program. That is refused here.
    """

    def __init__(self) -> None:
        self._flipped_by: dict[int, Event] = {}

    def pass_through(self, accesses: Sequence[Access], event: Event, flag: UnitFlag) -> Event:
        """The event as it is ordered in L0C, where its `accesses` are. Its other operands gain nothing."""
        name, clock = event.site.instruction.name, event.clock
        fractals = {fractal for access in accesses for fractal in _fractals(access)}
        for fractal in sorted(fractals):
            last = self._flipped_by.get(fractal)
            is_set = last is not None and last.site.pipe is Pipe.M
            if is_set == (event.site.pipe is Pipe.M):
                need = "Fixpipe has cleared" if is_set else "Mmad has set"
                raise DeadlockError(
                    f"{name} waits for the unit flag of L0C byte {fractal * _FRACTAL_BYTES}, which no "
                    f"earlier {need}. A sum's last Mmad and its last Fixpipe need unit_flag=3."
                )
        for last in {id(e): e for f in fractals if (e := self._flipped_by.get(f))}.values():
            clock = tuple(map(max, clock, last.finished))
        event = event._replace(clock=clock)
        if flag is UnitFlag.HAND_OVER:
            self._flipped_by.update(dict.fromkeys(fractals, event))
        return event

    def finish(self) -> None:
        for fractal, event in self._flipped_by.items():
            if event.site.pipe is Pipe.M:
                error = SyncError(
                    f"the unit flag of L0C byte {fractal * _FRACTAL_BYTES} is still set at exit, and would "
                    "hang the next kernel: Fixpipe must take all that Mmad computed, with unit_flag=3"
                )
                error.locate(event.site.source)
                raise error


def _fractals(access: Access) -> set[int]:
    starts = np.array([access.ref.address])
    for count, pitch in access.dims:
        starts = np.add.outer(starts, pitch * np.arange(count)).ravel()
    bounds = zip(starts // _FRACTAL_BYTES, (starts + access.run_bytes - 1) // _FRACTAL_BYTES, strict=True)
    return {fractal for first, last in set(bounds) for fractal in range(first, last + 1)}
