"""The built-in function through which Python runs a whole program, in native code.

ctypes alone would cost more than a small kernel does. This is a METH_FASTCALL function whose `self` is a
NumPy array holding a `Launch` record. It turns its arguments into words, releases the GIL, and runs each
step's stages. All that it needs besides lies in the calling thread's workspace, which outlives the call.
"""

import mmap
from typing import NamedTuple

from tilewright.cpu.builder import Builder, Module, Pointer, Value, Var, convert
from tilewright.cpu.machine import PAGE_BYTES
from tilewright.cpu.runtime import late
from tilewright.cpu.runtime.objects import DATA_OFFSET, TYPE_OFFSET
from tilewright.cpu.runtime.pool import CHUNKS_PER_THREAD, field, nanoseconds
from tilewright.cpu.runtime.records import (
    Base,
    Fault,
    Launch,
    Needs,
    Pool,
    StageRecord,
    StepRecord,
    StreamRecord,
)
from tilewright.ir.dtypes import BOOL, FLOAT64, INT32, INT64

LAUNCH_SYMBOL = "launch"
MAX_OPERANDS = 2048  # of one step

# A thread keeps its workspace between launches, so that its pages stay mapped, unless it is this large.
_MAX_KEPT_BYTES = 64 << 20
_MIN_HUGE_PAGED_BYTES = 4 << 20
# Looking for Ctrl-C needs the GIL, which a busy thread may keep for 5 ms.
_SIGNAL_PERIOD_NANOSECONDS = 100_000_000


class _Team(NamedTuple):
    """Who runs the stages of a launch, and the memory that they have for it."""

    threads: Value
    through_openmp: Value
    shared: Pointer
    scratch: Pointer
    scratch_bytes: Value


def emit_launcher(module: Module) -> None:
    """The function returns None. It raises MemoryError, the error for a bad index, or a signal handler's."""
    b = module.function(LAUNCH_SYMBOL, "ppi", returns=True)
    holder, arguments, _ = b.arguments
    launch = (holder + DATA_OFFSET).load_pointer()
    max_threads = field(b, Pool.THREADS).atomic_load()
    # A workspace holds its capacity, the call's words, a `Fault`, shared memory, scratch, and the arena.
    front_bytes = _whole_pages(8 * (1 + late.word_count(launch) + len(Fault)))
    size_bytes, fits = b.var(front_bytes), b.var(b.const(False, BOOL))
    kept_workspace, kept_plan, has_tensor = Var(launch), Var(launch), b.var(fits.value)
    # The sizes are worked out in the workspace, so if that turns out too small, they are worked out again.
    with b.loop_while(lambda: ~fits.value):
        workspace = kept_workspace.value = _reserve_workspace(b, size_bytes.value)
        has_tensor.value = _read_arguments(launch, arguments, workspace.word(1 + Base.FIRST_ARGUMENT))
        kept_plan.value = late.fill_in(launch, workspace.word(1))
        arena_bytes, scratch_bytes, shared_bytes = _sizes_bytes(kept_plan.value)
        size_bytes.value = front_bytes + shared_bytes + max_threads * scratch_bytes + arena_bytes
        fits.value = size_bytes.value <= workspace.load()
    workspace, plan = kept_workspace.value, kept_plan.value
    _, scratch_bytes, shared_bytes = _sizes_bytes(plan)
    shared = workspace + front_bytes
    shared.word(Fault.HAS_BAD_INDEX).store(b.const(0))
    workspace.word(1 + Base.ARENA).store((shared + shared_bytes + max_threads * scratch_bytes).address)
    # Between torch's operators its OpenMP threads are spinning, and ours would fight them for the cores.
    through_openmp = b.select(has_tensor.value, field(b, Pool.OPENMP_PARALLEL).load(), 0)
    threads = _thread_count(max_threads, has_tensor.value)
    team = _Team(threads, through_openmp, shared, shared + shared_bytes, scratch_bytes)

    was_interrupted = _run_steps(plan, workspace, team)

    has_bad_index, index, extent = (shared.word(word).load() for word in Fault)
    with b.when(size_bytes.value > _MAX_KEPT_BYTES):
        _release_workspace(workspace)
    with b.when(was_interrupted, likely=False):
        b.ret(0)
    with b.when(has_bad_index.ne(0), likely=False):
        b.ret(_call_python(field(b, Pool.REFUSE_INDEX).load(), index, extent))
    b.call("Py_IncRef", none := field(b, Pool.NONE).load())
    b.finish(none)


def _whole_pages(size_bytes: Value) -> Value:
    return (size_bytes + PAGE_BYTES - 1) & -PAGE_BYTES


def _sizes_bytes(plan: Pointer) -> list[Value]:
    return [
        _whole_pages(plan.word(x).load())
        for x in (Needs.ARENA_BYTES, Needs.SCRATCH_BYTES, Needs.SHARED_BYTES)
    ]


def _read_arguments(launch: Pointer, arguments: Pointer, words: Pointer) -> Value:
    """A word per argument: the buffers' addresses, then the scalars' bits. Also whether any is a tensor."""
    b = words.builder
    buffer_count, count = (launch.word(x).load() for x in (Launch.BUFFER_COUNT, Launch.ARGUMENT_COUNT))
    tensor_count = b.var(0)
    with b.loop(0, count) as index:
        argument, place = arguments.word(index).load_pointer(), words.word(index)
        is_buffer = index < buffer_count
        for is_int in b.either((argument + TYPE_OFFSET).load().eq(field(b, Pool.INT_TYPE).load())):
            if is_int:
                place.store(b.call("PyLong_AsUnsignedLongLongMask", argument))
                tensor_count.value += b.select(is_buffer, 1, 0)
                continue
            for is_array in b.either(is_buffer):
                if is_array:
                    place.store((argument + DATA_OFFSET).load())
                else:
                    place.store(b.call("PyFloat_AsDouble", argument, returns=FLOAT64))
    return tensor_count.value > 0


def _thread_count(max_threads: Value, has_tensor: Value) -> Value:
    """Asking torch also makes it pass its setting on to OpenMP, which keeps one for each calling thread."""
    b = max_threads.builder
    threads, ask_torch = b.var(max_threads), field(b, Pool.TORCH_THREADS).load()
    with b.when(has_tensor & ask_torch.ne(0)):
        threads.value = b.clamp(
            convert(b.call(b.pointer_at(ask_torch), returns=INT32), INT64), 1, max_threads
        )
    return threads.value


def _run_steps(plan: Pointer, workspace: Pointer, team: _Team) -> Value:
    """Without the GIL, until a stage meets a bad index. Returns whether a signal's handler has raised."""
    b, steps, count = plan.builder, plan.word(len(Needs)), plan.word(Needs.STEP_COUNT).load()
    operands = b.stack(8 * MAX_OPERANDS)
    number, deadline, status = b.var(0), b.var(0), b.var(b.const(0, INT32))
    thread_state = b.call("PyEval_SaveThread")

    def is_going() -> Value:
        return status.value.eq(0) & team.shared.word(Fault.HAS_BAD_INDEX).load().eq(0)

    with b.loop_while(lambda: (number.value < count) & is_going()):
        step = steps.word(number.value * len(StepRecord))
        places, stages = (step.word(x).load_pointer() for x in (StepRecord.OPERANDS, StepRecord.STAGES))
        with b.loop(0, step.word(StepRecord.OPERAND_COUNT).load()) as operand:
            operands.word(operand).store(late.read(places.word(2 * operand), workspace.word(1)))
        stream = step.word(StepRecord.NEXT_STREAM).load_pointer()
        ahead = {
            Pool.STREAM_ITEMS: stream.word(StreamRecord.ITEMS).load(),
            Pool.STREAM_ITEM_BYTES: stream.word(StreamRecord.ITEM_BYTES).load(),
            Pool.STREAM_START: late.read(stream.word(StreamRecord.START), workspace.word(1)),
        }
        with b.loop(0, step.word(StepRecord.STAGE_COUNT).load()) as stage, b.when(is_going()):
            _run_stage(stages.word(stage * len(StageRecord)), operands, team, ahead)
        number.value += 1
        with b.when(number.value < count), b.when((now := nanoseconds(b)) > deadline.value):
            with b.when(deadline.value.ne(0)):
                status.value = _handle_signals(thread_state, workspace)
            deadline.value = now + _SIGNAL_PERIOD_NANOSECONDS
    b.call("PyEval_RestoreThread", thread_state)
    return status.value.ne(0)


def _run_stage(stage: Pointer, operands: Pointer, team: _Team, ahead: dict[Pool, Value]) -> None:
    b = stage.builder
    function, params, items, grain = (stage.word(word).load() for word in StageRecord)
    max_chunks = items // b.maximum(grain, 1)
    team_size = b.minimum(team.threads, max_chunks)
    in_pool = b.var(team_size > 1)
    with b.when(in_pool.value):  # if another caller has the pool, its threads have the cores too
        in_pool.value = field(b, Pool.BUSY).compare_and_swap(0, 1)
    for pooled in b.either(in_pool.value):
        if not pooled:
            b.call(b.pointer_at(function), params, operands, 0, items, team.scratch, team.shared, 0)
            continue
        job = {
            Pool.FUNCTION: function,
            Pool.PARAMS: params,
            Pool.ITEMS: items,
            Pool.CHUNKS: b.minimum(max_chunks, team_size * CHUNKS_PER_THREAD),
            Pool.OPERANDS: operands.address,
            Pool.SHARED: team.shared.address,
            Pool.SCRATCH: team.scratch.address,
            Pool.SCRATCH_BYTES: team.scratch_bytes,
            Pool.FLOAT_MODE: b.float_mode(),
        }
        for word, value in (job | ahead).items():
            field(b, word).store(value)
        field(b, Pool.TEAM_SIZE).atomic_store(team_size)
        b.call("run_job", team.through_openmp)
        field(b, Pool.BUSY).atomic_store(0)


def _handle_signals(thread_state: Value, workspace: Pointer) -> Value:
    """Nonzero if a handler raises. A handler may launch a program too, so it must not find this workspace."""
    b = workspace.builder
    key = field(b, Pool.WORKSPACE_KEY).load()
    b.call("pthread_setspecific", key, 0)
    b.call("PyEval_RestoreThread", thread_state)
    status = b.call("PyErr_CheckSignals", returns=INT32)
    b.call("PyEval_SaveThread")
    b.call("free", b.pointer_at(b.call("pthread_getspecific", key)))
    b.call("pthread_setspecific", key, workspace.address)
    return status


def _call_python(function: Value, *numbers: Value) -> Value:
    """It is given the numbers' bytes."""
    b = function.builder
    words = b.stack(8 * len(numbers))
    for position, number in enumerate(numbers):
        words.word(position).store(number)
    argument = b.call("PyBytes_FromStringAndSize", words, 8 * len(numbers))
    with b.when(argument.eq(0)):
        b.ret(0)
    result = b.call("PyObject_CallOneArg", function, argument)
    b.call("Py_DecRef", argument)
    return result


def _reserve_workspace(b: Builder, size_bytes: Value) -> Pointer:
    """The calling thread's: at least `size_bytes`, whose first word says how many."""
    key = field(b, Pool.WORKSPACE_KEY).load()
    place = b.stack(8)
    place.store(b.call("pthread_getspecific", key))
    capacity_bytes = b.var(0)
    with b.when(place.load().ne(0)):
        capacity_bytes.value = place.load_pointer().load()
    with b.when(capacity_bytes.value < size_bytes, likely=False):
        _release_workspace(place.load_pointer())
        # With room to spare, so that a length that grows by one on each call does not move it each time.
        size_bytes += b.minimum(size_bytes >> 2, _MAX_KEPT_BYTES)
        with b.when(b.call("posix_memalign", place, PAGE_BYTES, size_bytes, returns=INT32).ne(0)):
            b.ret(b.call("PyErr_NoMemory"))
        if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy asks for its own arrays
            with b.when(size_bytes >= _MIN_HUGE_PAGED_BYTES):
                b.call("madvise", place.load(), size_bytes, b.const(mmap.MADV_HUGEPAGE, INT32))
        place.load_pointer().store(size_bytes)
        b.call("pthread_setspecific", key, place.load())
    return place.load_pointer()


def _release_workspace(workspace: Pointer) -> None:
    b = workspace.builder
    b.call("free", workspace)
    b.call("pthread_setspecific", field(b, Pool.WORKSPACE_KEY).load(), 0)
