"""One on-chip memory: its bytes, what each holds, and who touched it last."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.ir.errors import UninitializedError
from tilewright.ascend.ir.instruction import Access, State
from tilewright.ascend.model.simulator.order import Event, Order, race

POISON = 0xFF
"""Fresh bytes read as NaN in every float dtype, and as -1 in the signed integers."""


class _History:
    """For each byte, the last step at which one pipe read it, or wrote it."""

    def __init__(self, size_bytes: int) -> None:
        self.steps = np.zeros(size_bytes, np.int32)
        self.latest = 0


class LocalMemory:
    def __init__(self, size_bytes: int) -> None:
        self.data = np.full(size_bytes, POISON, np.uint8)
        self.states = np.zeros(size_bytes, np.uint8)
        self._histories: dict[tuple[int, bool], _History] = {}

    def check_order(self, access: Access, event: Event, order: Order) -> None:
        for (lane, is_write), history in self._histories.items():
            finished = event.clock[lane]
            if history.latest > finished and (is_write or access.is_write):
                steps = access.of(history.steps, np.int32)
                if (step := int(steps.max())) > finished:
                    what = self._describe(access, steps == step)
                    raise race(what, order.events[step - 1], is_write, event, access.is_write)

    def record(self, access: Access, event: Event) -> None:
        key = (event.lane, access.is_write)
        if key not in self._histories:
            self._histories[key] = _History(self.data.size)
        history = self._histories[key]
        access.of(history.steps, np.int32)[...] = history.latest = event.step

    def check_initialised(self, access: Access, event: Event) -> None:
        states = access.of(self.states, np.uint8)
        if access.state is not None and (worst := states.min()) < access.state:
            cause = (
                "nothing has written"
                if worst == State.UNWRITTEN
                else "hold padding, or were computed from it"
            )
            raise UninitializedError(
                f"{event.site.instruction.name} reads {self._describe(access, states == worst)}, "
                f"which {cause}"
            )

    def _describe(self, access: Access, chosen: NDArray[np.bool_]) -> str:
        addresses = access.of(np.arange(self.data.size), np.intp)[chosen]
        storage = access.ref.storage
        return f"{storage.memory} bytes [{addresses.min()}, {addresses.max() + 1}) of {storage.name}"
