"""Every diagnostic, provoked by a small hand-synchronised kernel, most of them next to a correct twin."""

import inspect

import numpy as np
import pytest

import tilewright.ascend as asc
from tilewright.ascend import Pipe
from tilewright.ir.errors import ArgumentError, Error

N = 64


def run(body, target="ascend910b", blocks=1, **options):
    """Run `body(k, x, y, a, b)`: x is an input and y an output of 4N floats, a and b are buffers of N."""
    with asc.Builder("kernel", target) as k:
        x, y = k.input("x", np.float32, 4 * N), k.output("y", np.float32, 4 * N)
        body(k, x, y, k.buffer("a", np.float32, N), k.buffer("b", np.float32, N))
    result = np.zeros(4 * N, np.float32)
    asc.Launch(k.build(sync=False), blocks).run(np.arange(4 * N, dtype=np.float32), result, **options)
    return result


def hand_over(source, destination, id=0):
    asc.set_flag(source, destination, id)
    asc.wait_flag(source, destination, id)


def load(a, x, pipe):
    asc.data_copy(a, x, N)
    hand_over(Pipe.MTE2, pipe)


def test_a_race_names_both_accesses_and_their_lines():
    def body(k, x, y, a, b):
        asc.data_copy(a, x, N)
        asc.data_copy(y, a[8], 8)

    with pytest.raises(asc.RaceError) as caught:
        run(body)
    line = inspect.getsourcelines(body)[1]
    message = str(caught.value)
    assert isinstance(caught.value, Error)
    assert caught.value.source == (__file__, line + 2)
    assert "UB bytes [32, 64) of a" in message
    assert f"write  MTE2  DataCopy  {__file__}:{line + 1}" in message
    assert "MTE2 -> MTE3" in message
    np.testing.assert_array_equal(run(body, checks=False)[:8], np.arange(8, 16))


def test_disjoint_bytes_of_one_block_do_not_race():
    def body(k, x, y, a, b):
        asc.duplicate(a, 1.0, 3)
        asc.set_value(a[3], 2.0)
        hand_over(Pipe.V, Pipe.MTE3)
        hand_over(Pipe.S, Pipe.MTE3)
        asc.data_copy_pad(y, a, 16)

    assert list(run(body)[:5]) == [1, 1, 1, 2, 0]


@pytest.mark.parametrize("taken", [0, 1])
def test_a_wait_on_a_skipped_branch_is_a_race(taken):
    def body(k, x, y, a, b):
        asc.data_copy(a, x, N)
        with k.when(k.block_count == taken):
            hand_over(Pipe.MTE2, Pipe.MTE3)
        asc.data_copy(y, a, N)

    if taken:
        np.testing.assert_array_equal(run(body)[:N], np.arange(N))
    else:
        with pytest.raises(asc.RaceError):
            run(body)


def vector_chain(k, x, y, a, b, barrier):
    asc.duplicate(a, 1.0, N)
    barrier(Pipe.V)
    asc.exp(b, a, N)


def two_loads(k, x, y, a, b, barrier):
    asc.data_copy(a, x, N)
    barrier(Pipe.MTE2)
    asc.data_copy(a[8], x, 8)


def two_stores(k, x, y, a, b, barrier):
    load(a, x, Pipe.MTE3)
    asc.data_copy(y, a, N)
    barrier(Pipe.MTE3)
    asc.data_copy_pad(y[N - 1], a, 8)


def reload_too_early(k, x, y, a, b, barrier):
    load(a, x, Pipe.V)
    asc.exp(b, a, N)
    barrier(None)
    asc.data_copy(a, x, N)


def read_back(k, x, y, a, b, barrier):
    load(a, x, Pipe.MTE3)
    asc.data_copy(y, a, N)
    barrier(None)
    asc.data_copy(b, y, N)


def scalar_then_store(k, x, y, a, b, barrier):
    asc.set_value(a, 1.0)
    barrier(None)
    asc.data_copy_pad(y, a, 4)


@pytest.mark.parametrize(
    "body", [vector_chain, two_loads, two_stores, reload_too_early, read_back, scalar_then_store]
)
def test_accesses_race_without_their_barrier(body):
    run(lambda *args: body(*args, asc.pipe_barrier))
    with pytest.raises(asc.RaceError):
        run(lambda *args: body(*args, lambda pipe: None))


def test_a_mutex_orders_two_pipes_but_not_one():
    def sections(second_pipe, second):
        def body(k, x, y, a, b):
            asc.lock(Pipe.MTE2, 3)
            asc.data_copy(a, x, N)
            asc.unlock(Pipe.MTE2, 3)
            asc.lock(second_pipe, 3)
            second(x, y, a)
            asc.unlock(second_pipe, 3)

        return body

    run(sections(Pipe.MTE3, lambda x, y, a: asc.data_copy(y, a, N)), "ascend950")
    with pytest.raises(asc.RaceError):
        run(sections(Pipe.MTE2, lambda x, y, a: asc.data_copy(a, x, N)), "ascend950")


def test_a_wait_may_be_issued_before_its_set():
    def body(k, x, y, a, b):
        asc.wait_flag(Pipe.MTE2, Pipe.MTE3)
        asc.data_copy(y, a, N)
        asc.data_copy(a, x, N)
        asc.set_flag(Pipe.MTE2, Pipe.MTE3)

    np.testing.assert_array_equal(run(body)[:N], np.arange(N))


def test_what_the_scalar_unit_waited_for_precedes_all_that_it_issues():
    def body(k, x, y, a, b):
        load(a, x, Pipe.S)
        asc.data_copy(y, a, N)

    np.testing.assert_array_equal(run(body)[:N], np.arange(N))


def steps(*calls):
    def body(k, x, y, a, b):
        for function, *arguments in calls:
            function(*arguments)

    return body


SET, WAIT = (asc.set_flag, Pipe.MTE2, Pipe.V), (asc.wait_flag, Pipe.MTE2, Pipe.V)
SET_BACK, WAIT_BACK = (asc.set_flag, Pipe.V, Pipe.MTE2), (asc.wait_flag, Pipe.V, Pipe.MTE2)
LOCK, UNLOCK = (asc.lock, Pipe.V), (asc.unlock, Pipe.V)


@pytest.mark.parametrize(
    ("calls", "error", "message"),
    [
        ([WAIT], asc.DeadlockError, "waits for flag MTE2_V 0"),
        ([WAIT, SET_BACK, WAIT_BACK, SET], asc.DeadlockError, "waits for flag V_MTE2 0"),
        ([WAIT, (asc.pipe_barrier,), SET], asc.DeadlockError, "deadlock"),
        ([(asc.wait_flag, Pipe.V, Pipe.S), (asc.set_flag, Pipe.V, Pipe.S)], asc.DeadlockError, "flag V_S"),
        ([SET], asc.SyncError, "still set at exit"),
        ([SET, SET, WAIT, WAIT], asc.SyncError, "set again, with no wait"),
        ([SET, WAIT, SET, WAIT], asc.SyncError, "can be set again before the wait"),
        ([LOCK], asc.SyncError, "still locked at exit"),
        ([UNLOCK], asc.SyncError, "has not locked"),
        ([LOCK, (asc.unlock, Pipe.MTE2)], asc.SyncError, "has not locked"),
        ([LOCK, (asc.lock, Pipe.MTE2)], asc.SyncError, "locked again"),
        ([(*SET, 6)], asc.ParameterError, "id is 6, outside 0 to 5"),
        ([(*LOCK, 28)], asc.ParameterError, "id is 28, outside 0 to 27"),
        ([(asc.pipe_barrier, Pipe.S)], asc.ParameterError, "pipe S"),
        ([(asc.set_flag, Pipe.V, Pipe.V)], asc.ParameterError, "two pipes"),
        ([(asc.set_flag, Pipe.V, Pipe.M)], asc.UnsupportedInstructionError, "no pipe M"),
    ],
)
def test_misused_synchronisation(calls, error, message):
    with pytest.raises(error, match=message) as caught:
        run(steps(*calls), "ascend950")
    assert caught.value.source.file == __file__


def test_a_flag_may_be_reused_after_a_round_trip():
    run(steps(SET, WAIT, SET_BACK, WAIT_BACK, SET, WAIT))


def gather_at(offset):
    def body(k, x, y, a, b):
        table = k.buffer("table", np.uint32, 8)
        asc.duplicate(table, offset, 8)
        asc.pipe_barrier()
        asc.gather(b, a, table, 8)

    return body


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda k, x, y, a, b: asc.data_copy(a[8], x, N), asc.BufferOverflowError, r"\[32, 288\) of a"),
        (lambda k, x, y, a, b: asc.set_value(b[-1], 0), asc.BufferOverflowError, r"\[-4, 0\) of b"),
        (lambda k, x, y, a, b: asc.data_copy_pad(a, x, 4, block_count=9), asc.BufferOverflowError, "288"),
        (gather_at(4 * N), asc.BufferOverflowError, "Gather reads byte 256"),
        (lambda k, x, y, a, b: asc.data_copy(a, x[3 * N + 1], N), asc.OutOfBoundsError, "of x in GM"),
        (lambda k, x, y, a, b: asc.get_value(x[-1]), asc.OutOfBoundsError, "of x in GM"),
        (
            lambda k, x, y, a, b: k.let("v", k.var("t", length=2)[k.block_index - 1]),
            asc.OutOfBoundsError,
            "-1",
        ),
        (lambda k, x, y, a, b: asc.data_copy_pad(a[1], x, 4), asc.AlignmentError, "multiple of 32"),
        (lambda k, x, y, a, b: asc.duplicate(a[4], 0, 8), asc.AlignmentError, "UB byte 16"),
        (gather_at(2), asc.AlignmentError, "multiples of 4"),
        (lambda k, x, y, a, b: asc.data_copy(a, x, 7), asc.ParameterError, "whole number of 32 B"),
        (lambda k, x, y, a, b: asc.data_copy_pad(a, x, 6), asc.ParameterError, "multiple of 4"),
        (lambda k, x, y, a, b: asc.data_copy_pad(a, x, 4, block_count=4096), asc.ParameterError, "4095"),
        (lambda k, x, y, a, b: asc.data_copy_pad(a, x, 4, src_stride=-4), asc.ParameterError, "src_stride"),
        (lambda k, x, y, a, b: asc.data_copy_pad(a, x, 4, left_padding=9), asc.ParameterError, "0 to 8"),
        (lambda k, x, y, a, b: asc.exp(a[8], a, 16), asc.ParameterError, "overlaps"),
        (lambda k, x, y, a, b: asc.brcb(a, b, 256), asc.ParameterError, "repeat is 256"),
        (lambda k, x, y, a, b: asc.exp(a, x, 8), asc.ParameterError, "in UB, not GM"),
        (lambda k, x, y, a, b: asc.exp(a, b.view(np.float16), 8), asc.ParameterError, "one dtype"),
        (lambda k, x, y, a, b: asc.exp(a, b, 8.0), asc.ParameterError, "must be an integer"),
        (lambda k, x, y, a, b: asc.data_copy(x, a, 8), asc.ParameterError, "which is an input"),
        (lambda k, x, y, a, b: k.let("v", (k.block_index - 1) // 2), asc.ParameterError, "dividend"),
        (lambda k, x, y, a, b: asc.lock(Pipe.V), asc.UnsupportedInstructionError, "no mutexes"),
        (
            lambda k, x, y, a, b: asc.duplicate(a.view("int8"), 0, 8),
            asc.UnsupportedInstructionError,
            "1-byte",
        ),
        (lambda k, x, y, a, b: asc.duplicate(a, b, 8), asc.UnsupportedInstructionError, "from a tensor"),
        (
            lambda k, x, y, a, b: asc.data_copy_pad(a, x, 4, compact=True),
            asc.UnsupportedInstructionError,
            "compact",
        ),
        (lambda k, x, y, a, b: asc.exp(b, a, N), asc.UninitializedError, "nothing has written"),
        (lambda k, x, y, a, b: asc.data_copy(y, a, 8), asc.UninitializedError, r"\[0, 32\) of a"),
        (lambda k, x, y, a, b: asc.set_value(y, 1), asc.SyncError, "never written back"),
    ],
)
def test_faulty_instruction(body, error, message):
    with pytest.raises(error, match=message) as caught:
        run(body)
    assert caught.value.source.file == __file__


def test_a_count_of_zero_is_refused_only_where_it_is_not_harmless():
    run(lambda k, x, y, a, b: asc.exp(b, a, 0), "ascend910b")
    with pytest.raises(asc.ParameterError, match="count is 0"):
        run(lambda k, x, y, a, b: asc.exp(b, a, 0), "ascend950")


def test_fresh_memory_is_poisoned():
    assert np.isnan(run(lambda k, x, y, a, b: asc.data_copy(y, a, 8), checks=False)[:8]).all()


def test_padding_may_be_computed_on_but_not_stored():
    def store(count):
        def body(k, x, y, a, b):
            asc.data_copy_pad(a, x, 12)
            hand_over(Pipe.MTE2, Pipe.V)
            asc.adds(b, a, 1.0, 8)
            hand_over(Pipe.V, Pipe.MTE3)
            asc.data_copy_pad(y, b, 4 * count)

        return body

    assert list(run(store(3))[:4]) == [1, 2, 3, 0]
    with pytest.raises(asc.UninitializedError, match="padding"):
        run(store(4))


def test_buffers_that_do_not_fit_are_listed():
    with pytest.raises(asc.BufferOverflowError, match=r"needs 200512 B of UB .*big 2 x 100000 B.* 196608 B"):
        run(lambda k, x, y, a, b: k.buffer("big", np.uint8, 100_000, slots=2))
    with pytest.raises(asc.AlignmentError, match="placed at byte 8"):
        run(lambda k, x, y, a, b: k.buffer("odd", np.uint8, 32, address=8))


def test_blocks_conflict_only_where_dma_stores_overlap():
    def store_every(pitch):
        def body(k, x, y, a, b):
            load(a, x, Pipe.MTE3)
            asc.data_copy_pad(y[k.block_index * pitch], a, 12)

        return body

    assert list(run(store_every(3), blocks=2)[:7]) == [0, 1, 2, 0, 1, 2, 0]
    with pytest.raises(asc.CoreConflictError, match=r"GM bytes \[8, 12\) of y"):
        run(store_every(2), blocks=2)


@pytest.mark.parametrize("writer", [0, 1])
def test_a_block_may_not_read_what_another_writes(writer):
    def body(k, x, y, a, b):
        load(a, y, Pipe.MTE3)
        with k.when(k.block_index == writer):
            asc.data_copy(y, a, 8)

    with pytest.raises(asc.CoreConflictError):
        run(body, blocks=2)


def test_scalar_stores_conflict_within_a_cache_line():
    def store_every(pitch):
        def body(k, x, y, a, b):
            asc.set_value(y[k.block_index * pitch], 1)
            asc.flush_scalar_cache(y)

        return body

    assert run(store_every(16), blocks=2).sum() == 2
    with pytest.raises(asc.CoreConflictError, match="cache line"):
        run(store_every(15), blocks=2)


@pytest.mark.parametrize("touch", [lambda y: asc.set_value(y[15], 1), lambda y: asc.get_value(y[15])])
def test_the_scalar_cache_is_not_coherent_with_dma(touch):
    def kernel(flush):
        def body(k, x, y, a, b):
            load(a, x, Pipe.MTE3)
            touch(y)
            flush(y)
            asc.pipe_barrier()
            asc.data_copy(y, a, 8)
            asc.pipe_barrier()
            asc.get_value(y)

        return body

    run(kernel(asc.flush_scalar_cache))
    with pytest.raises(asc.RaceError, match="flush_scalar_cache"):
        run(kernel(lambda y: None))


def test_a_long_run_is_refused_before_it_starts(monkeypatch):
    def body(k, x, y, a, b):
        with k.loop("i", 10**12):
            asc.get_value(x)

    with pytest.raises(asc.BudgetError, match=r"about 2,000,000,000,000 .*TILEWRIGHT_ASCEND_BUDGET"):
        run(body)
    monkeypatch.setenv("TILEWRIGHT_ASCEND_BUDGET", "1")
    with pytest.raises(asc.BudgetError):
        run(steps(SET, WAIT))
    run(steps(SET, WAIT), budget=2)
    monkeypatch.setenv("TILEWRIGHT_ASCEND_BUDGET", "lots")
    with pytest.raises(ArgumentError, match="lots"):
        run(steps(SET, WAIT))


def test_an_endless_loop_ends_at_the_budget():
    def body(k, x, y, a, b):
        with k.while_(1):
            pass

    with pytest.raises(asc.BudgetError):
        run(body, budget=1000)
