"""The structures that Python and the native runtime share, as the index of each 64-bit word."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tilewright.cpu.host import MAX_THREADS
from tilewright.ir.dtypes import INT64
from tilewright.runtime.arrays import NDArray


class _Words(NDArray):
    pinned: list[object]


class Record:
    """Gathers the code and the tables whose addresses a `Launch` holds, so that they live as long as it."""

    def __init__(self) -> None:
        self._pinned: list[object] = []

    def pin(self, owner: object) -> None:
        self._pinned.append(owner)

    def table(self, words: Sequence[int]) -> int:
        self.pin(array := np.array(words, INT64))
        return array.ctypes.data

    def holding(self, words: Sequence[int]) -> NDArray:
        array = np.array(words, INT64).view(_Words)
        array.pinned = self._pinned
        return array


class Base(IntEnum):
    """The words that a launch's operands are counted from. Each further argument has the next."""

    NULL = 0
    ARENA = 1
    FIRST_ARGUMENT = 2


class Source(NamedTuple):
    """Where a step's operand comes from."""

    word: int
    offset_bytes: int = 0

    @classmethod
    def argument(cls, position: int) -> "Source":
        return cls(Base.FIRST_ARGUMENT + position)


class Launch(IntEnum):
    """What Python hands the launcher for one program. A `StepRecord` for each step follows."""

    BUFFER_COUNT = 0  # of the arguments; the others are scalars
    ARENA_BYTES = 1
    SCRATCH_BYTES = 2
    SHARED_BYTES = 3
    STEP_COUNT = 4


class StepRecord(IntEnum):
    OPERAND_COUNT = 0
    OPERANDS = 1  # address of a `Source` for each
    STAGE_COUNT = 2
    STAGES = 3


class StageRecord(IntEnum):
    FUNCTION = 0
    PARAMS = 1
    ITEMS = 2
    MAX_CHUNKS = 3


class Header(IntEnum):
    """The page before a launch's shared memory. The first thread that meets a bad index leaves it here."""

    CAPACITY_BYTES = 0
    HAS_BAD_INDEX = 1
    BAD_INDEX = 2
    EXTENT = 3


class Pool(IntEnum):
    """The one global. Words that different threads write are 128 bytes apart, as cores fetch line pairs."""

    # Set by Python.
    THREADS = 0
    WORKSPACE_KEY = 1
    OPENMP_PARALLEL = 2
    OPENMP_THREAD_NUMBER = 3
    INT_TYPE = 4
    ARRAY_TYPE = 5
    NONE = 6
    TORCH_THREADS = 7  # the function that gives torch's count for the calling thread
    WORKER_ATTRIBUTES = 8
    REFUSE_INDEX = 9  # the Python function that raises
    # The running job, written by the caller that holds BUSY.
    BUSY = 16
    STARTED_WORKERS = 17
    GENERATION = 32
    FUNCTION = 33
    PARAMS = 34
    ITEMS = 35
    CHUNKS = 36
    TEAM_SIZE = 37
    OPERANDS = 38
    SHARED = 39
    SCRATCH = 40
    SCRATCH_BYTES = 41
    FLOAT_MODE = 42
    # Written by every thread.
    PENDING_CHUNKS = 48
    # A seat for each member of our own team, then one for each of OpenMP's.
    SEATS = 64


class Seat(IntEnum):
    TICKET = 0  # the chunks that this member has yet to start; see `pool`
    ASLEEP = 1
    MUTEX = 16  # 64 bytes hold a pthread mutex or condition on every system
    CONDITION = 24


SEAT_BYTES = 256
TEAM_BYTES = MAX_THREADS * SEAT_BYTES
POOL_BYTES = 8 * Pool.SEATS + 2 * TEAM_BYTES
POOL_SYMBOL = "pool"
