"""The thread pool, in native code.

A job is cut into chunks, and each member of the team is dealt a run of them on a *ticket*: one word that
holds (generation, next chunk, end). A member takes chunks from the front of its own ticket, so that it
meets the same data call after call, and then steals from the back of the others'. The caller is member 0.
It waits for chunks and never for workers, so one that is slow to wake delays nobody.

A claim is a compare-and-swap on a ticket of the claimant's own generation. Only a successful claim makes
the job's record safe to use: the job cannot end before that chunk does.

A member that waits, for the others or for its next ticket, prefetches the weights that it will read next. So
memory stays busy while the last chunk ends, and while the caller runs small kernels alone.
"""

import time
from itertools import product

from tilewright.cpu.builder import Builder, Int, Module, Pointer, Value
from tilewright.cpu.machine import CACHE_LINE_BYTES, PAGE_BYTES
from tilewright.cpu.runtime.records import POOL_BYTES, POOL_SYMBOL, SEAT_BYTES, TEAM_BYTES, Pool, Seat
from tilewright.ir.dtypes import INT32

# Spinning longer wins little, and steals time from other libraries' pools between our calls.
SPIN_NANOSECONDS = 50_000
# A program that streams weights is generating, and is called again as soon as Python has chosen a token.
STREAMING_SPIN_NANOSECONDS = 600_000
CHUNKS_PER_THREAD = 16

_CHUNK_BITS = 16
_CHUNK_MASK = (1 << _CHUNK_BITS) - 1
_GENERATION_SHIFT = 2 * _CHUNK_BITS
_GENERATION_MASK = (1 << 31) - 1

_MAX_AHEAD_BYTES = 512 << 10  # so that it is still in L2 when it is read
# The hardware keeps only so many lines of one page in flight, so a turn takes a little from each of several.
_TURN_PAGES, _TURN_BYTES = 4, 256


def emit_pool(module: Module) -> None:
    """Define `run_job(through_openmp)`, which runs the job in the pool's record. The caller holds BUSY."""
    module.zeroed_global(POOL_SYMBOL, POOL_BYTES)
    _emit_work(module.function("work", "pii"))
    _emit_wake(module.function("wake_children", "i"))
    _emit_worker(module.function("worker", "i", returns=True))
    _emit_openmp_member(module.function("openmp_member", "p"))
    _emit_run_job(module.function("run_job", "i"))


def field(b: Builder, word: Pool) -> Pointer:
    return b.symbol(POOL_SYMBOL).word(word)


def _seat(b: Builder, member: Int) -> Pointer:
    return field(b, Pool.SEATS) + member * SEAT_BYTES


def _emit_work(b: Builder) -> None:
    """Run chunks until no ticket of this generation has any left. They round and flush as the caller does."""
    seats, member, generation = b.arguments
    team_size = field(b, Pool.TEAM_SIZE).atomic_load()
    own_mode = b.float_mode()
    b.set_float_mode(field(b, Pool.FLOAT_MODE).atomic_load())
    finished, visited = b.var(0), b.var(0)
    with b.loop_while(lambda: visited.value < team_size):
        is_own = visited.value.eq(0)
        place = (seats + (member + visited.value) % team_size * SEAT_BYTES).word(Seat.TICKET)
        ticket = place.atomic_load()
        front, end = (ticket >> _CHUNK_BITS) & _CHUNK_MASK, ticket & _CHUNK_MASK
        for has_chunks in b.either((ticket >> _GENERATION_SHIFT).eq(generation) & (front < end)):
            if not has_chunks:
                visited.value += 1
                continue
            with b.when(place.compare_and_swap(ticket, ticket + b.select(is_own, 1 << _CHUNK_BITS, -1))):
                _run_chunk(b, member, b.select(is_own, front, end - 1), finished.value)
                finished.value += 1
    with b.when(finished.value > 0):
        field(b, Pool.PENDING_CHUNKS).atomic_add(-finished.value)
    b.set_float_mode(own_mode)
    b.finish()


def _run_chunk(b: Builder, member: Value, chunk: Value, chunks_done: Value) -> None:
    items, chunks = field(b, Pool.ITEMS).load(), field(b, Pool.CHUNKS).load()
    share, spare = items // chunks, items % chunks
    begin, end = (share * index + spare * index // chunks for index in (chunk, chunk + 1))
    function, params, operands, scratch, shared = (
        field(b, word).load_pointer()
        for word in (Pool.FUNCTION, Pool.PARAMS, Pool.OPERANDS, Pool.SCRATCH, Pool.SHARED)
    )
    own_scratch = scratch + member * field(b, Pool.SCRATCH_BYTES).load()
    b.call(function, params, operands, begin, end, own_scratch, shared, chunks_done)


def _emit_wake(b: Builder) -> None:
    """Members wake one another as a binary tree, since each wake-up is a system call."""
    (member,) = b.arguments
    with b.loop(2 * member + 1, b.minimum(2 * member + 3, field(b, Pool.TEAM_SIZE).atomic_load())) as child:
        seat = _seat(b, child)
        with b.when(seat.word(Seat.ASLEEP).atomic_load().ne(0)):
            # Once the mutex has been free, the sleeper is either inside its wait or has seen its ticket.
            b.call("pthread_mutex_lock", seat.word(Seat.MUTEX))
            b.call("pthread_mutex_unlock", seat.word(Seat.MUTEX))
            b.call("pthread_cond_signal", seat.word(Seat.CONDITION))
    b.finish()


def nanoseconds(b: Builder) -> Value:
    timespec = b.stack(16)
    b.call("clock_gettime", b.const(time.CLOCK_MONOTONIC, INT32), timespec)
    return timespec.load() * 1_000_000_000 + timespec.word(1).load()


class _Waiting:
    """What a member does between looks at a word. It may read a job's record late: any address will do."""

    def __init__(self, b: Builder, member: Int) -> None:
        items, item_bytes, start, team_size = (
            field(b, word).atomic_load()
            for word in (Pool.STREAM_ITEMS, Pool.STREAM_ITEM_BYTES, Pool.STREAM_START, Pool.TEAM_SIZE)
        )
        front, end = (items * x // b.maximum(team_size, 1) * item_bytes for x in (member, member + 1))
        self._start, self._size_bytes = b.pointer_at(start) + front, b.minimum(end - front, _MAX_AHEAD_BYTES)
        self._done_bytes, self.has_stream = b.var(0), items > 0

    def take_turn(self) -> None:
        b, done_bytes = self._start.builder, self._done_bytes.value
        for has_more in b.either(done_bytes < self._size_bytes):
            if not has_more:
                b.pause()
                continue
            lap = done_bytes & -_TURN_PAGES * PAGE_BYTES
            first = self._start + lap + (done_bytes - lap) // _TURN_PAGES
            for page, line in product(range(_TURN_PAGES), range(0, _TURN_BYTES, CACHE_LINE_BYTES)):
                (first + page * PAGE_BYTES + line).prefetch(level=2)
            self._done_bytes.value += _TURN_PAGES * _TURN_BYTES


def _emit_worker(b: Builder) -> None:
    (member,) = b.arguments
    seat, served = _seat(b, member), b.var(0)

    def generation() -> Value:
        return seat.word(Seat.TICKET).atomic_load() >> _GENERATION_SHIFT

    with b.forever():
        waiting = _Waiting(b, member)
        deadline = nanoseconds(b) + b.select(waiting.has_stream, STREAMING_SPIN_NANOSECONDS, SPIN_NANOSECONDS)
        with b.loop_while(lambda: generation().eq(served.value) & (nanoseconds(b) < deadline)):
            waiting.take_turn()
        with b.when(generation().eq(served.value)):
            b.call("pthread_mutex_lock", seat.word(Seat.MUTEX))
            seat.word(Seat.ASLEEP).atomic_store(1)
            with b.loop_while(lambda: generation().eq(served.value)):
                b.call("pthread_cond_wait", seat.word(Seat.CONDITION), seat.word(Seat.MUTEX))
            seat.word(Seat.ASLEEP).atomic_store(0)
            b.call("pthread_mutex_unlock", seat.word(Seat.MUTEX))
        served.value = generation()
        b.call("wake_children", member)
        b.call("work", _seat(b, 0), member, served.value)
    b.finish(0)


def _emit_openmp_member(b: Builder) -> None:
    (seats,) = b.arguments
    member = b.call(field(b, Pool.OPENMP_THREAD_NUMBER).load_pointer()) & _CHUNK_MASK
    with b.when(member < field(b, Pool.TEAM_SIZE).load()):
        b.call("work", seats, member, field(b, Pool.GENERATION).load())
    b.finish()


def _emit_run_job(b: Builder) -> None:
    (through_openmp,) = b.arguments
    generation = field(b, Pool.GENERATION).load() % _GENERATION_MASK + 1
    field(b, Pool.GENERATION).store(generation)
    with b.when(through_openmp.ne(0)):
        seats = _seat(b, 0) + TEAM_BYTES
        _deal(b, seats, generation)
        # A team size of 0 asks for torch's own. Any other would make OpenMP end and restart threads.
        zero = b.const(0, INT32)
        b.call(field(b, Pool.OPENMP_PARALLEL).load_pointer(), b.symbol("openmp_member"), seats, zero, zero)
        b.ret()
    _start_workers(b)
    _deal(b, _seat(b, 0), generation)
    b.call("wake_children", 0)
    b.call("work", _seat(b, 0), 0, generation)
    waiting, deadline = _Waiting(b, 0), nanoseconds(b) + SPIN_NANOSECONDS
    with b.loop_while(lambda: field(b, Pool.PENDING_CHUNKS).atomic_load().ne(0)):
        waiting.take_turn()
        with b.when(nanoseconds(b) > deadline):  # a worker with a chunk may be waiting for this core
            b.call("sched_yield")
    b.finish()


def _start_workers(b: Builder) -> None:
    """Start those that the team lacks. If the system refuses one, the team is that much smaller."""
    started, team_size = field(b, Pool.STARTED_WORKERS), field(b, Pool.TEAM_SIZE)
    with b.loop_while(lambda: started.load() + 1 < team_size.load()):
        member = started.load() + 1
        b.call("pthread_mutex_init", _seat(b, member).word(Seat.MUTEX), 0)
        b.call("pthread_cond_init", _seat(b, member).word(Seat.CONDITION), 0)
        attributes = field(b, Pool.WORKER_ATTRIBUTES).load()
        error = b.call("pthread_create", b.stack(8), attributes, b.symbol("worker"), member, returns=INT32)
        for succeeded in b.either(error.eq(0)):
            (started if succeeded else team_size).atomic_store(member)


def _deal(b: Builder, seats: Pointer, generation: Value) -> None:
    chunks, team_size = field(b, Pool.CHUNKS).load(), field(b, Pool.TEAM_SIZE).load()
    field(b, Pool.PENDING_CHUNKS).atomic_store(chunks)
    with b.loop(0, team_size) as dealt:
        member = team_size - 1 - dealt  # children first, so that a parent that sees its ticket may wake them
        front, end = chunks * member // team_size, chunks * (member + 1) // team_size
        ticket = generation << _GENERATION_SHIFT | front << _CHUNK_BITS | end
        (seats + member * SEAT_BYTES).word(Seat.TICKET).atomic_store(ticket)
