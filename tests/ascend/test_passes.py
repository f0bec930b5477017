"""Buffer assignment and synchronisation, judged by the simulator's checks and by the timing model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright.ascend as asc

pytestmark = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
N = 8

BUFFERS = 5
operands = st.tuples(st.integers(0, BUFFERS - 1), st.sampled_from(["turn", "turn", "turn", "next", "zero"]))
actions = st.tuples(st.sampled_from(["load", "store", "add", "scalar", "round"]), operands, operands)
blocks = st.recursive(
    st.lists(actions, min_size=1, max_size=3),
    lambda inner: st.lists(
        st.one_of(actions, st.tuples(st.sampled_from(["loop", "loop", "if", "if-else"]), inner, inner)),
        min_size=1,
        max_size=3,
    ),
    max_leaves=8,
)


@settings(max_examples=60)
@given(block=blocks, slots=st.lists(st.integers(1, 3), min_size=BUFFERS, max_size=BUFFERS))
def test_any_program_is_made_race_free(target, block, slots):
    with asc.Builder("random", target) as k:
        x, y = k.input("x", np.float32, N), k.output("y", np.float32, 10**5)
        buffers = [k.buffer("b", np.float32, N, slots=count) for count in slots]
        stored = k.var("stored")
        for buffer, count in zip(buffers, slots, strict=True):
            for slot in range(count):
                asc.duplicate(buffer.slot(slot), 0.0, N)
        asc.pipe_barrier()

        def emit(block, turn):
            for kind, first, second in block:
                if kind == "loop":
                    with k.loop("i", (turn + 3) % 4) as index:
                        emit(first, index)
                elif kind.startswith("if"):
                    with k.when((turn + stored) % 3 != 1):
                        emit(first, turn)
                    if kind == "if-else":
                        with k.otherwise():
                            emit(second, turn)
                else:
                    slot = {"turn": turn, "next": turn + 1, "zero": 0}
                    act(kind, *(buffers[index].slot(slot[which]) for index, which in (first, second)))

        def act(kind, a, b):
            if kind in ("load", "round"):
                asc.pipe_barrier(
                    asc.Pipe.MTE2
                )  # a load that overwrites an unread load is the author's affair
                asc.data_copy(a, x, N)
            if kind in ("add", "round"):
                asc.add(b, a, a, N)
            if kind in ("store", "round"):
                asc.data_copy(y[stored * N], b, N)
                k.assign(stored, stored + 1)
            if kind == "scalar":
                asc.set_value(a, asc.get_value(b))

        with k.loop("outer", 4) as outer:
            emit(block, outer)
    asc.Launch(k.build(), 1).run(np.ones(N, np.float32), np.zeros(10**5, np.float32))


def pipeline(target, slots, reload_every=None):
    """y = exp(x) * scale over 64 tiles on one core, with as much vector work as there is loading."""
    tile = 4096
    with asc.Builder("pipeline", target) as k:
        x, y = k.input("x", np.float32, 64 * tile), k.output("y", np.float32, 64 * tile)
        xs, ys = (k.buffer(name, np.float32, tile, slots=slots) for name in ("xs", "ys"))
        scale = k.buffer("scale", np.float32, tile)
        with k.loop("i", 64) as i:
            with k.when(i % (reload_every or 64) == 0):
                asc.data_copy(scale, x, tile)
            asc.data_copy(xs.slot(i), x[i * tile], tile)
            for _ in range(3):
                asc.exp(ys.slot(i), xs.slot(i), tile)
            asc.mul(ys.slot(i), ys.slot(i), scale, tile)
            asc.data_copy(y[i * tile], ys.slot(i), tile)
    launch = asc.Launch(k.build(), 1)
    data = np.random.default_rng(0).random((64, tile), np.float32)
    result = np.empty_like(data)
    launch.run(data, result)
    np.testing.assert_array_equal(result, np.exp(data) * data[0])
    return launch.profile()


def test_two_slots_overlap_the_pipes_even_beside_a_guarded_load(target):
    single, double = pipeline(target, 1), pipeline(target, 2, reload_every=32)
    assert double.time_us < 0.75 * single.time_us
    assert double.time_us < 1.25 * max(double.pipes.values())


def test_barriers_go_only_between_dependent_vector_calls(target):
    def barriers(body):
        with asc.Builder("kernel", target) as k:
            body(k, k.buffer("a", np.float32, 4 * N), k.buffer("b", np.float32, N))
        launch = asc.Launch(k.build(), 1)
        launch.run()
        return launch.profile().instructions.get("PipeBarrier", 0)

    def fill(k, a, independent, pitch=N):
        with k.loop("i", 4, independent=independent) as i:
            asc.duplicate(a[i * pitch], 0, N)

    assert barriers(lambda k, a, b: (asc.duplicate(a, 0, N), asc.duplicate(b, 0, N))) == 0
    assert barriers(lambda k, a, b: (asc.duplicate(a, 0, N), asc.exp(b, a, N))) == 1
    assert barriers(lambda k, a, b: fill(k, a, False)) == 4
    assert barriers(lambda k, a, b: fill(k, a, True)) == 0
    with pytest.raises(asc.RaceError):
        barriers(lambda k, a, b: fill(k, a, True, pitch=0))


def test_more_buffers_than_ids_share_them(target):
    count = 20
    with asc.Builder("many", target) as k:
        x, y = k.input("x", np.float32, 4 * count * N), k.output("y", np.float32, 4 * count * N)
        buffers = [k.buffer("b", np.float32, N, slots=2) for _ in range(count)]
        with k.loop("i", 4) as i:
            for number, buffer in enumerate(buffers):
                asc.data_copy(buffer.slot(i), x[(i * count + number) * N], N)
            for number, buffer in enumerate(buffers):
                asc.data_copy(y[(i * count + number) * N], buffer.slot(i), N)
    data = np.arange(4 * count * N, dtype=np.float32)
    result = np.zeros_like(data)
    asc.Launch(k.build(), 1).run(data, result)
    np.testing.assert_array_equal(result, data)


def test_buffers_placed_on_each_other_are_guarded_as_one(target):
    with asc.Builder("aliased", target) as k:
        x, y = k.input("x", np.int32, 2 * N), k.output("y", np.int32, N)
        automatic = k.buffer("automatic", np.int32, 2 * N)
        whole, half = (
            k.buffer("whole", np.int32, 2 * N, address=32),
            k.buffer("half", np.int32, N, address=64),
        )
        asc.data_copy(whole, x, 2 * N)
        asc.duplicate(automatic, -1, 2 * N)
        asc.data_copy(y, half, N)
    result = np.zeros(N, np.int32)
    asc.Launch(k.build(), 1).run(np.arange(2 * N, dtype=np.int32), result)
    np.testing.assert_array_equal(result, np.arange(N, 2 * N))


def test_hand_written_flags_are_not_mixed_with_the_pass(target):
    with asc.Builder("mixed", target) as k:
        asc.set_flag(asc.Pipe.V, asc.Pipe.MTE2)
    with pytest.raises(asc.SyncError, match="sync=False"):
        k.build()


@pytest.mark.parametrize(("shift_bytes", "barriers"), [(0, 0), (-32, 1)])
def test_buffers_that_lie_end_to_end_need_no_barrier_whatever_their_size(target, shift_bytes, barriers):
    with asc.Builder("neighbours", target) as k:
        count = k.param("count")
        first = k.buffer("first", np.float32, count, address=0)
        second = k.buffer("second", np.float32, count, address=first.storage.size_bytes + shift_bytes)
        asc.duplicate(first, 1.0, count)
        asc.duplicate(second, 2.0, count)
    assert str(k.build()).count("PipeBarrier<PIPE_V>") == barriers
