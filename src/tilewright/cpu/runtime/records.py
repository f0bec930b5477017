"""The structures that Python and the native runtime share, as the index of each 64-bit word."""

from enum import IntEnum

from tilewright.cpu.host import MAX_THREADS


class Launch(IntEnum):
    """What Python hands the launcher for one program. See `late` for how a call fills it in."""

    BUFFER_COUNT = 0  # of the arguments; the others are numbers
    ARGUMENT_COUNT = 1
    OPERATION_COUNT = 2
    OPERATIONS = 3
    LATE_COUNT = 4
    LATE_SOURCES = 5
    PLAN = 6  # address of the source of the address of its `Needs`


class Base(IntEnum):
    """The first of a call's words. Each argument has one after these, and then each operation's result."""

    NULL = 0
    ARENA = 1
    LATE_TABLES = 2
    FIRST_ARGUMENT = 3


class Needs(IntEnum):
    """A `StepRecord` for each step follows."""

    ARENA_BYTES = 0
    SCRATCH_BYTES = 1
    SHARED_BYTES = 2
    STEP_COUNT = 3


class StepRecord(IntEnum):
    OPERAND_COUNT = 0
    OPERANDS = 1  # address of a `Source` for each
    STAGE_COUNT = 2
    STAGES = 3
    NEXT_STREAM = 4  # address of the `StreamRecord` of the next step that has one, or an empty one


class StreamRecord(IntEnum):
    """Memory that a stage's items read once, one after another. There may be none."""

    ITEMS = 0
    ITEM_BYTES = 1
    START = 2  # a `Source`


class StageRecord(IntEnum):
    FUNCTION = 0
    PARAMS = 1
    ITEMS = 2
    GRAIN = 3


class Fault(IntEnum):
    """The words just before a launch's shared memory. The first thread to meet a bad index leaves it here."""

    HAS_BAD_INDEX = -1
    BAD_INDEX = -2
    EXTENT = -3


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
    STREAM_ITEMS = 43  # these three are of a later job's stream
    STREAM_ITEM_BYTES = 44
    STREAM_START = 45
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
