"""The built-in function through which Python starts a kernel, in native code.

ctypes alone would cost more than a small kernel does. This is a METH_FASTCALL function whose `self` is a
NumPy array holding a `Launch` record. It turns its arguments into words, releases the GIL, and runs the
stages.
"""

from tilewright.cpu.builder import Builder, Module, Pointer, Value, convert
from tilewright.cpu.machine import PAGE_BYTES
from tilewright.cpu.runtime.objects import DATA_OFFSET, TYPE_OFFSET
from tilewright.cpu.runtime.pool import CHUNKS_PER_THREAD, field
from tilewright.cpu.runtime.records import Launch, Pool, StageRecord
from tilewright.ir.dtypes import FLOAT64, INT32, INT64

LAUNCH_SYMBOL = "launch"
MAX_OPERANDS = 2048

# A thread keeps its workspace between launches, so that its pages stay mapped, unless it is this large.
_MAX_KEPT_ARENA_BYTES = 64 << 20


def emit_launcher(module: Module) -> None:
    """The function returns None, or raises MemoryError if there is no room for the workspace."""
    b = module.function(LAUNCH_SYMBOL, "ppi", returns=True)
    holder, arguments, argument_count = b.arguments
    record = (holder + DATA_OFFSET).load_pointer()
    operands, has_tensor = _read_operands(b, record, arguments, argument_count)
    threads = _thread_count(b, has_tensor)
    scratch_bytes, shared_bytes = (
        record.word(word).load() for word in (Launch.SCRATCH_BYTES, Launch.SHARED_BYTES)
    )
    arena_bytes = shared_bytes + threads * scratch_bytes
    arena = _reserve_arena(b, arena_bytes)
    shared = arena + PAGE_BYTES
    # Between torch's operators its OpenMP threads are spinning, and ours would fight them for the cores.
    through_openmp = b.select(has_tensor, field(b, Pool.OPENMP_PARALLEL).load(), 0)

    thread_state = b.call("PyEval_SaveThread")
    with b.loop(0, record.word(Launch.STAGE_COUNT).load()) as index:
        stage = record.word(index * len(StageRecord) + len(Launch))
        function, params, items, max_chunks = (stage.word(word).load() for word in StageRecord)
        team_size = b.minimum(threads, max_chunks)
        in_pool = b.var(team_size > 1)
        with b.when(in_pool.value):  # if another caller has the pool, its threads have the cores too
            in_pool.value = field(b, Pool.BUSY).compare_and_swap(0, 1)
        for pooled in b.either(in_pool.value):
            scratch = shared + shared_bytes
            if not pooled:
                b.call(b.pointer_at(function), params, operands, 0, items, scratch, shared, 0)
                continue
            job = {
                Pool.FUNCTION: function,
                Pool.PARAMS: params,
                Pool.ITEMS: items,
                Pool.CHUNKS: b.minimum(max_chunks, team_size * CHUNKS_PER_THREAD),
                Pool.OPERANDS: operands.address,
                Pool.SHARED: shared.address,
                Pool.SCRATCH: scratch.address,
                Pool.SCRATCH_BYTES: scratch_bytes,
                Pool.FLOAT_MODE: b.float_mode(),
            }
            for word, value in job.items():
                field(b, word).store(value)
            field(b, Pool.TEAM_SIZE).atomic_store(team_size)
            b.call("run_job", through_openmp)
            field(b, Pool.BUSY).atomic_store(0)
    with b.when(arena_bytes > _MAX_KEPT_ARENA_BYTES):
        _release_arena(b, arena)
    b.call("PyEval_RestoreThread", thread_state)
    b.call("Py_IncRef", none := field(b, Pool.NONE).load())
    b.finish(none)


def _thread_count(b: Builder, has_tensor: Value) -> Value:
    """Asking torch also makes it pass its setting on to OpenMP, which keeps one for each calling thread."""
    threads, ask_torch = b.var(field(b, Pool.THREADS).atomic_load()), field(b, Pool.TORCH_THREADS).load()
    with b.when(has_tensor & ask_torch.ne(0)):
        allowed = convert(b.call(b.pointer_at(ask_torch), returns=INT32), INT64)
        threads.value = b.clamp(allowed, 1, threads.value)
    return threads.value


def _read_operands(b: Builder, record: Pointer, arguments: Pointer, count: Value) -> tuple[Pointer, Value]:
    """A word per argument: the buffers' addresses, then the scalars' bits. Also whether any is a tensor."""
    operands = b.stack(8 * MAX_OPERANDS)
    buffer_count, offsets = (
        record.word(Launch.BUFFER_COUNT).load(),
        record.word(Launch.OFFSETS).load_pointer(),
    )
    tensor_count = b.var(0)
    with b.loop(0, count) as index:
        argument, place = arguments.word(index).load_pointer(), operands.word(index)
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
        with b.when(is_buffer):
            place.store(place.load() + offsets.word(index).load())
    return operands, tensor_count.value > 0


def _reserve_arena(b: Builder, size_bytes: Value) -> Pointer:
    """The calling thread's workspace: a page that starts with the capacity, then at least `size_bytes`."""
    key = field(b, Pool.ARENA_KEY).load()
    place = b.stack(8)
    place.store(b.call("pthread_getspecific", key))
    capacity_bytes = b.var(0)
    with b.when(place.load().ne(0)):
        capacity_bytes.value = place.load_pointer().load()
    with b.when(capacity_bytes.value < size_bytes, likely=False):
        _release_arena(b, place.load_pointer())
        with b.when(
            b.call("posix_memalign", place, PAGE_BYTES, size_bytes + PAGE_BYTES, returns=INT32).ne(0)
        ):
            b.ret(b.call("PyErr_NoMemory"))
        place.load_pointer().store(size_bytes)
        b.call("pthread_setspecific", key, place.load())
    return place.load_pointer()


def _release_arena(b: Builder, arena: Pointer) -> None:
    b.call("free", arena)
    b.call("pthread_setspecific", field(b, Pool.ARENA_KEY).load(), 0)
