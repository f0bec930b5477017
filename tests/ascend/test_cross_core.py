"""Mixed kernels, cross-core flags, SyncAll and atomic stores: on the simulator, and exported."""

import host_model
import numpy as np
import pytest

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend import Pipe

both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
SIDE = 32
READY, FREE, DONE = range(3)


def multiply(k, sums, left, right):
    a, b = (k.buffer(name, np.float16, SIDE * SIDE, memory=name) for name in ("L0A", "L0B"))
    if k.chip.has_matrix_loads:
        asc.load_data_2d_v2(a, left, 2, 2, src_pitch=2, dst_pitch=2)
    else:
        asc.load_data_3d(a, left, SIDE, SIDE, src_rows=SIDE)
    asc.load_data_2d(b, right, 4)
    asc.mmad(sums, a, b, SIDE, SIDE, SIDE)


def doubled_products(target, *, returns_slot=True):
    """out[i] = 2 * (x[i] @ x[i].T), by way of one slot in GM."""
    with asc.Builder("doubled", target, core="mixed") as k:
        size, count = SIDE * SIDE, k.param("count")
        x, out = k.input("x", np.float16, 2 * count * size), k.output("out", np.float32, 2 * count * size)
        slot = k.output("slots", np.float32, 2 * size)[k.block_index * size]
        l1, sums = (
            k.buffer("l1", np.float16, size, memory="L1"),
            k.buffer("sums", np.float32, size, memory="L0C"),
        )
        half, mine = k.buffer("ub", np.float32, size // 2), k.sub_block_index * (size // 2)
        with k.loop("i", count) as i:
            start = k.let("start", (k.block_index * count + i) * size)
            with k.on("cube"):
                asc.nd2nz(l1, x[start], SIDE, SIDE, src_row_pitch=SIDE, dst_rows=SIDE)
                multiply(k, sums, l1, l1)
                with k.when((i > 0) & returns_slot):
                    asc.cross_core_wait_flag(Pipe.FIX, FREE)
                asc.fixpipe(slot, sums, SIDE, SIDE, src_rows=SIDE, dst_row_pitch=SIDE)
                asc.cross_core_set_flag(Pipe.FIX, READY)
            with k.on("vector"):
                asc.cross_core_wait_flag(Pipe.MTE2, READY)
                asc.data_copy(half, slot[mine], size // 2)
                with k.when((i < count - 1) & returns_slot):
                    asc.cross_core_set_flag(Pipe.MTE2, FREE)
                asc.muls(half, half, 2.0, size // 2)
                asc.data_copy(out[start + mine], half, size // 2)
    x = np.random.default_rng(0).integers(-3, 4, (6, SIDE, SIDE)).astype(np.float16)
    arrays = [x, np.zeros(x.shape, np.float32), np.zeros((2, SIDE, SIDE), np.float32)]
    return asc.Launch(k.build(), 2, count=3), arrays, x.astype(np.float32) @ x.astype(np.float32).mT


@both_chips
def test_a_cube_core_hands_its_results_to_two_vector_cores(target, tmp_path):
    launch, arrays, products = doubled_products(target)
    project = launch.export(tmp_path, arrays, expected=[2 * products, products[2::3]])
    launch.run(*arrays)
    np.testing.assert_array_equal(arrays[1], 2 * products)
    assert "__global__ __mix__(1, 2)" in launch.source()
    host_model.passes(project)


@both_chips
def test_a_slot_that_is_not_handed_back_is_a_race_between_cores(target):
    launch, arrays, _ = doubled_products(target, returns_slot=False)
    with pytest.raises(asc.RaceError, match=r"race on GM bytes .* of slots") as caught:
        launch.run(*arrays)
    assert str(caught.value).count(__file__) == 3


def squared_by_direct_paths(*, waits=True):
    """The vector cores put x in L1 and get x @ x.T in their UBs, in mode 4 and mode 2."""
    with asc.Builder("direct", "ascend950", core="mixed") as k:
        size, rows = SIDE * SIDE, SIDE // 2
        x, out = k.input("x", np.float16, size), k.output("out", np.float32, size)
        l1, sums = (
            k.buffer("l1", np.float16, size, memory="L1"),
            k.buffer("sums", np.float32, size, memory="L0C"),
        )
        given, result = k.buffer("given", np.float16, size // 2), k.buffer("result", np.float32, size // 2)
        first = k.sub_block_index * rows
        with k.on("vector"):
            asc.data_copy(given, x[first * SIDE], size // 2)
            with k.loop("column", 2) as column:
                place = l1[(column * SIDE + first) * 16]
                asc.copy_to_l1(place, given[column * 16], 1, block_count=rows, src_gap=1)
            asc.cross_core_set_flag(Pipe.MTE3, READY, mode=4)
            asc.cross_core_wait_flag(Pipe.MTE3, DONE)
            asc.data_copy(out[first * SIDE], result, size // 2)
        with k.on("cube"):
            asc.cross_core_wait_flag(Pipe.MTE1, READY, mode=4)
            asc.cross_core_wait_flag(Pipe.MTE1 if waits else Pipe.FIX, READY + 16, mode=4)
            multiply(k, sums, l1, l1)
            asc.fixpipe(result, sums, SIDE, SIDE, src_rows=SIDE, dst_row_pitch=SIDE)
            asc.cross_core_set_flag(Pipe.FIX, DONE)
    x = np.random.default_rng(1).integers(-3, 4, (SIDE, SIDE)).astype(np.float16)
    return asc.Launch(k.build(), 1), [x, np.zeros(x.shape, np.float32)], (x @ x.T).astype(np.float32)


def test_the_direct_paths_of_the_950(tmp_path):
    launch, arrays, expected = squared_by_direct_paths()
    host_model.passes(launch.export(tmp_path, arrays, expected=expected))
    launch.run(*arrays)
    np.testing.assert_array_equal(arrays[1], expected)


def test_a_wait_on_the_wrong_pipe_leaves_l1_unguarded():
    launch, arrays, _ = squared_by_direct_paths(waits=False)
    with pytest.raises(
        asc.CoreConflictError, match=r"(?s)L1 bytes.*the cube core.*vector core 1|vector core 1"
    ):
        launch.run(*arrays)


def totals(target, *, meets=True, atomic="add"):
    """Every block adds its row to `total`, and then copies the sum of all to its own row of `out`."""
    with asc.Builder("totals", target) as k:
        x, total, out = (
            k.input("x", np.int32, 24),
            k.output("total", np.int32, 8),
            k.output("out", np.int32, 24),
        )
        row = k.buffer("row", np.int32, 8)
        asc.data_copy(row, x[k.block_index * 8], 8)
        asc.data_copy_pad(total, row, 32, atomic=atomic)
        asc.sync_all() if meets else asc.pipe_barrier()
        asc.data_copy(row, total, 8)
        asc.data_copy(out[k.block_index * 8], row, 8)
    return k.build(), [
        np.arange(24, dtype=np.int32).reshape(3, 8),
        np.ones(8, np.int32),
        np.zeros((3, 8), np.int32),
    ]


@pytest.mark.parametrize(("target", "atomic"), [("ascend950", "add"), ("ascend910b", "max")])
def test_atomic_stores_need_no_order_and_sync_all_gives_one(target, atomic, tmp_path):
    program, arrays = totals(target, atomic=atomic)
    total = arrays[0].sum(0, np.int32) + 1 if atomic == "add" else arrays[0].max(0)
    launch = asc.Launch(program, 3)
    host_model.passes(launch.export(tmp_path, arrays, expected=[total, np.tile(total, 3)]))
    launch.run(*arrays)
    np.testing.assert_array_equal(arrays[2], np.tile(total, (3, 1)))
    assert "__schedmode__(1) __global__ __mix__(0, 1)" in launch.source()
    with pytest.raises(tw.ArgumentError, match="all must run at once"):
        asc.Launch(program, 65)


@pytest.mark.parametrize("fault", [{"meets": False}, {"atomic": ""}])
def test_without_either_the_blocks_conflict(fault):
    program, arrays = totals("ascend950", **fault)
    with pytest.raises(asc.CoreConflictError, match="two blocks conflict on GM bytes"):
        asc.Launch(program, 3).run(*arrays)


def signals(target, sets, waits, *, answers=False):
    with asc.Builder("signals", target, core="mixed") as k:
        with k.on("cube"), k.loop("i", sets):
            asc.cross_core_set_flag(Pipe.FIX, READY)
            if answers:
                asc.cross_core_wait_flag(Pipe.FIX, FREE)
        with k.on("vector"), k.loop("j", waits):
            asc.cross_core_wait_flag(Pipe.V, READY)
            if answers:
                asc.cross_core_set_flag(Pipe.V, FREE)
    return asc.Launch(k.build(), 1)


@both_chips
def test_a_counter_holds_fifteen(target):
    signals(target, 15, 15).run()
    signals(target, 40, 40, answers=True).run()
    for waits in (16, 0):
        with pytest.raises(asc.SyncError, match=rf"{__file__}:\d+: .*flag 0 in mode 2 can overflow"):
            signals(target, 16, waits).run()


@both_chips
def test_sets_and_waits_must_pair_up(target):
    with pytest.raises(asc.DeadlockError, match=rf"waits for cross-core flag 0 .*{__file__}.*vector core 0"):
        signals(target, 1, 2).run()
    with pytest.raises(asc.SyncError, match="still set at exit"):
        signals(target, 2, 1).run()


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
def test_only_a2_stalls_the_whole_core_at_a_wait(target):
    with asc.Builder("crossed", target, core="mixed") as k:
        for core, waiter, setter in (("cube", Pipe.M, Pipe.FIX), ("vector", Pipe.V, Pipe.MTE3)):
            with k.on(core):
                asc.cross_core_wait_flag(waiter, 0)
                asc.cross_core_set_flag(setter, 0)
    if target == "ascend950":
        asc.Launch(k.build(), 1).run()
        assert "CrossCoreWaitFlag<2, PIPE_M>(0)" in str(k.build())
    else:
        with pytest.raises(asc.DeadlockError, match=r"(?s)the cube core.*vector core 0"):
            asc.Launch(k.build(), 1).run()


def test_what_a_core_or_a_chip_lacks_is_refused():
    with asc.Builder("refused", "ascend910b", core="mixed") as k:
        ub, l1 = k.buffer("ub", np.float16, 256), k.buffer("l1", np.float16, 256, memory="L1")
        sums, x = k.buffer("sums", np.float32, 256, memory="L0C"), k.input("x", np.float16, 256)
        with pytest.raises(asc.UnsupportedInstructionError, match=r"goes inside `with k\.on"):
            asc.duplicate(ub, 0, 16)
        with k.on("cube"):
            with pytest.raises(asc.UnsupportedInstructionError, match="cannot reach ub"):
                asc.data_copy(ub, x, 16)
            with pytest.raises(asc.UnsupportedInstructionError, match="no Fixpipe to UB"):
                asc.fixpipe(ub, sums, 16, 16, src_rows=16, dst_row_pitch=16, sub_block=0)
            with pytest.raises(asc.UnsupportedInstructionError, match="in mode 4"):
                asc.cross_core_set_flag(Pipe.FIX, mode=4)
        with k.on("vector"), pytest.raises(asc.UnsupportedInstructionError, match="from UB to L1"):
            asc.copy_to_l1(l1, ub, 1)


def test_probes_print_in_the_simulator_and_order_nothing(capsys):
    with asc.Builder("probed", "ascend910b") as k:
        x, tile = k.input("x", np.float32, 6), k.buffer("tile", np.float32, 16)
        asc.print_("of", k.block_count, "blocks")
        asc.data_copy_pad(tile, x, 12, block_count=2)
        asc.dump(tile, 4, rows=2, pitch=8)
        asc.adds(tile, tile, 1.0, 8)
        asc.dump(tile[1], 2)
    x = np.arange(6, dtype=np.float32)
    launch = asc.Launch(k.build(), 1)
    launch.run(x)
    rows = "[block 0] tile[0:]\n  0.0 1.0 2.0 ?\n  3.0 4.0 5.0 ?\n"
    assert capsys.readouterr().out == f"[block 0] of 1 blocks\n{rows}[block 0] tile[1:] 2.0 3.0\n"
    assert set(launch.profile().pipe_instructions) == {"MTE2", "V"}
    assert "// in the simulator: dump(tile[1], 2)" in launch.source()
    with pytest.raises(asc.RaceError):
        asc.Launch(k.build(sync=False), 1).run(x)
