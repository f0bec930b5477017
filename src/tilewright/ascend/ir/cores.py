"""The cores of a launch, and which of them a cross-core flag joins."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ascend.chips import SUB_BLOCKS, Core

MAX_COUNT = 15
"""What a flag counts to."""
SECOND_SUB_BLOCK_IDS = 16
"""What a cube core adds to the id of a flag in mode 4 to mean the second vector core."""


class Mode(enum.IntEnum):
    """Ascend C's `modeId`."""

    KIND = 0
    """Among all cube cores of the launch, or all its vector cores."""
    VECTORS = 1
    """Between the two vector cores of a block."""
    BLOCK = 2
    """From the cube core to both vector cores, or from both of those to the cube core."""
    PAIR = 4
    """Between the cube core and one vector core."""
    LAUNCH = -1
    """Among all cores. This is SyncAll, which builds it from the others."""


class CoreId(NamedTuple):
    block: int
    kind: Core
    sub_block: int = 0

    def __str__(self) -> str:
        return "the cube core" if self.kind is Core.CUBE else f"vector core {self.sub_block}"


def cores_of(kind: Core, block: int) -> list[CoreId]:
    if kind is not Core.MIXED:
        return [CoreId(block, kind)]
    return [CoreId(block, Core.CUBE), *(CoreId(block, Core.VECTOR, number) for number in range(SUB_BLOCKS))]


def senders(
    waiter: CoreId, key: tuple[int, ...], cores: Sequence[CoreId]
) -> list[tuple[CoreId, tuple[int, ...]]]:
    """A core's nth wait for the flag (mode, id) ends with the nth set of each of these cores and keys."""
    mode, flag = key
    if mode in (Mode.KIND, Mode.LAUNCH):
        return [(core, key) for core in cores if mode == Mode.LAUNCH or core.kind is waiter.kind]
    cube, *vectors = cores_of(Core.MIXED, waiter.block)
    if mode != Mode.PAIR:
        return [(core, key) for core in ([cube] if mode == Mode.BLOCK and waiter != cube else vectors)]
    if waiter == cube:
        return [(vectors[flag // SECOND_SUB_BLOCK_IDS], (mode, flag % SECOND_SUB_BLOCK_IDS))]
    return [(cube, (mode, flag + SECOND_SUB_BLOCK_IDS * waiter.sub_block))]
