"""The structures that Python and the native runtime share, as the index of each 64-bit word."""

from enum import IntEnum

from tilewright.cpu.host import MAX_THREADS


class Launch(IntEnum):
    """What Python hands the launcher for one kernel. A `StageRecord` for each stage follows."""

    BUFFER_COUNT = 0
    OFFSETS = 1  # address of a byte offset per buffer
    SCRATCH_BYTES = 2
    SHARED_BYTES = 3
    STAGE_COUNT = 4


class StageRecord(IntEnum):
    FUNCTION = 0
    PARAMS = 1
    ITEMS = 2
    MAX_CHUNKS = 3


class Pool(IntEnum):
    """The one global. Words that different threads write are 128 bytes apart, as cores fetch line pairs."""

    # Set by Python.
    THREADS = 0
    ARENA_KEY = 1
    OPENMP_PARALLEL = 2
    OPENMP_THREAD_NUMBER = 3
    INT_TYPE = 4
    ARRAY_TYPE = 5
    NONE = 6
    TORCH_THREADS = 7  # the function that gives torch's count for the calling thread
    WORKER_ATTRIBUTES = 8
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
