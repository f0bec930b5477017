"""The time of cores that wait for one another's flags."""

import json

import numpy as np
import pytest

import tilewright.ascend as asc
from tilewright.ascend import Pipe

both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
READY, FREE = 0, 4


def handover(target, items, steps_of, *, slots=2, passes=12, blocks=2, returns_slots=True):
    """In each step of each item the cube multiplies, and the vector cores make `passes` over a tile."""
    with asc.Builder("handover", target, core="mixed") as k:
        a, b = (k.buffer(name, np.float16, 128 * 128, memory=name) for name in ("L0A", "L0B"))
        sums, tile = k.buffer("sums", np.float32, 128 * 128, memory="L0C"), k.buffer("ub", np.float32, 16384)
        done = k.var("done", 0)
        with k.loop("item", items) as item, k.loop("step", steps_of(item)):
            with k.on("cube"):
                with k.when(done >= slots):
                    asc.cross_core_wait_flag(Pipe.M, FREE + done % slots)
                asc.mmad(sums, a, b, 128, 128, 128)
                asc.cross_core_set_flag(Pipe.M, READY + done % slots)
            with k.on("vector"):
                asc.cross_core_wait_flag(Pipe.V, READY + done % slots)
                for _ in range(passes):
                    asc.muls(tile, tile, 2.0, 16384)
                if returns_slots:
                    asc.cross_core_set_flag(Pipe.V, FREE + done % slots)
            k.assign(done, done + 1)
    return asc.Launch(k.build(), blocks)


@both_chips
def test_one_slot_takes_the_sum_of_both_sides_and_three_the_slower_side(target):
    serial, piped = (handover(target, 1, lambda _: 100, slots=slots).profile() for slots in (1, 3))
    cube_us, vector_us = serial.pipes["cube.M"], serial.pipes["vector.V"]
    chip = asc.chip(target)
    flags_us = 200 * chip.timing.cross_core_cycles / chip.clock_ghz / 1e3
    assert serial.time_us - serial.launch_us == pytest.approx(cube_us + vector_us + flags_us, rel=0.05)
    assert piped.time_us - piped.launch_us == pytest.approx(max(cube_us, vector_us), rel=0.1)
    assert serial.pipe_instructions == {"cube.M": 2 * 100, "vector.V": 4 * 1200}


@pytest.mark.parametrize(
    ("target", "items", "steps_of", "options"),
    [
        ("ascend950", 1, lambda _: 900, {"slots": 3, "passes": 2}),
        ("ascend910b", 30, lambda _: 40, {"slots": 1, "passes": 2}),
        ("ascend950", 400, lambda _: 3, {"passes": 3}),
        ("ascend910b", 40, lambda item: item + 1, {"passes": 3}),
        ("ascend950", 90, lambda item: item // 30 * 10 + 2, {"passes": 3}),
    ],
    ids=["long", "nested", "many", "causal", "plateaus"],
)
def test_a_sample_keeps_the_sides_in_step(target, items, steps_of, options):
    launch = handover(target, items, steps_of, blocks=1, **options)
    sampled, exact = launch.profile(), launch.profile(exact=True)
    assert sampled.time_us == pytest.approx(exact.time_us, rel=0.01)
    assert sampled.instructions == exact.instructions


def test_a_billion_steps_are_not_laid_out_one_by_one():
    short, long = (handover("ascend950", n, lambda _, n=n: n).profile() for n in (100, 30_000))
    assert long.time_us == pytest.approx(300**2 * short.time_us, rel=0.01)


def test_a_wait_without_a_set_is_a_deadlock():
    with pytest.raises(asc.DeadlockError, match="cross-core flag 4"):
        handover("ascend950", 1, lambda _: 5, returns_slots=False).profile()


def test_a_trace_has_both_kinds_of_core(tmp_path):
    handover("ascend910b", 1, lambda _: 5).profile().save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    mmad, muls = (next(x for x in events if x["name"] == name) for name in ("Mmad", "Muls"))
    assert mmad["pid"] != muls["pid"]
    assert muls["ts"] > mmad["ts"] + mmad["dur"]


@both_chips
def test_all_blocks_wait_for_the_slowest_at_a_sync_all(target):
    def running_us(meets):
        with asc.Builder("phases", target) as k:
            tile = k.buffer("ub", np.float32, 8192)
            for slow_block in (0, 3):
                with k.when(k.block_index == slow_block), k.loop("i", 200):
                    asc.muls(tile, tile, 2.0, 8192)
                if meets:
                    asc.sync_all()
        profile = asc.Launch(k.build(), 4).profile()
        return profile.time_us - profile.launch_us

    chip = asc.chip(target)
    meeting_us = max(chip.timing.cross_core_cycles, chip.timing.cross_block_cycles) / chip.clock_ghz / 1e3
    assert running_us(meets=True) == pytest.approx(2 * (running_us(meets=False) + meeting_us), rel=0.01)
