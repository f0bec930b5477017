"""The timing model's mechanisms: overlap, shared bandwidth, L2, extrapolation and the trace."""

import json

import numpy as np
import pytest

import tilewright.ascend as asc

CHIP = asc.ASCEND950


def copy(blocks, tiles, *, tile=8192, slots=2, passes=1, tail=0, offset=0, store=True, target=CHIP):
    """Each block copies its `tiles` tiles of bytes, `passes` times over; the last is `tail` bytes short."""
    size = blocks * tiles * tile
    with asc.Builder("copy", target) as k:
        x, y = k.input("x", np.uint8, size + offset), k.output("y", np.uint8, size)
        buffer = k.buffer("buffer", np.uint8, tile, slots=slots)
        with k.loop("sweep", passes), k.loop("i", tiles) as i:
            start = k.let("start", (k.block_index * tiles + i) * tile)
            count = k.let("count", asc.minimum(tile, size - tail - start))
            asc.data_copy_pad(buffer.slot(i), x[start + offset], count)
            if store:
                asc.data_copy_pad(y[start], buffer.slot(i), count)
    return asc.Launch(k.build(), blocks)


def read_rate_tb_per_s(launch):
    profile = launch.profile()
    return profile.traffic["gm_to_ub"] / profile.time_us / 1e6


def test_cores_share_hbm_but_one_alone_is_held_by_its_port():
    timing = CHIP.timing
    assert read_rate_tb_per_s(copy(64, 2000, store=False)) == pytest.approx(timing.hbm_tb_per_s, rel=0.02)
    port = timing.load_bytes_per_cycle * CHIP.clock_ghz / 1e3
    assert read_rate_tb_per_s(copy(1, 20000, store=False)) == pytest.approx(port, rel=0.02)


def test_l2_serves_what_is_read_again_only_if_it_fits():
    assert read_rate_tb_per_s(copy(64, 100, passes=50, store=False)) > 2.5 * CHIP.timing.hbm_tb_per_s
    assert read_rate_tb_per_s(copy(64, 400, passes=50, store=False)) <= CHIP.timing.hbm_tb_per_s


def test_the_l2_of_a_910b_passes_more_in_both_directions_than_in_one():
    def rate_tb_per_s(store):
        profile = copy(48, 8, tile=32768, passes=200, store=store, target="ascend910b").profile()
        return sum(profile.traffic.values()) / profile.time_us / 1e6

    assert rate_tb_per_s(store=False) < 5.5
    assert rate_tb_per_s(store=True) == pytest.approx(7, rel=0.1)


@pytest.mark.parametrize(("target", "least"), [("ascend950", 1.03), ("ascend910b", 1.4)])
def test_misaligned_rows_cost_bandwidth(target, least):
    launches = (copy(48, 500, tile=1024, offset=n, store=False, target=target) for n in (0, 2))
    aligned, misaligned = (launch.profile().bandwidths["HBM"] for launch in launches)
    assert misaligned > least * aligned


def read_rows(row_bytes, gap_bytes, *, passes=1, blocks=1, target="ascend910b"):
    rows, tiles, pitch = 256, 64, row_bytes + gap_bytes
    with asc.Builder("rows", target) as k:
        x = k.input("x", np.uint8, blocks * tiles * rows * pitch)
        buffer = k.buffer("buffer", np.uint8, rows * row_bytes)
        with k.loop("sweep", passes), k.loop("i", tiles) as i:
            start = (k.block_index * tiles + i) * (rows * pitch)
            asc.data_copy_pad(buffer, x[start], row_bytes, block_count=rows, src_stride=gap_bytes)
    return asc.Launch(k.build(), blocks).profile()


def test_short_rows_go_at_the_pace_of_the_latency_and_so_faster_from_l2():
    timing, rows = asc.ASCEND910B.timing, 256 * 64

    def row_cycles(passes):
        return read_rows(128, 896, passes=passes).pipes["MTE2"] * 1850 / rows / passes

    assert row_cycles(1) == pytest.approx(timing.load_latency_cycles / timing.requests_in_flight, rel=0.02)
    assert row_cycles(200) == pytest.approx(timing.hit_latency_cycles / timing.requests_in_flight, rel=0.02)


def test_rows_that_lie_end_to_end_share_their_sectors():
    assert read_rows(32, 0).l2.missed_bytes == 32 * 256 * 64
    assert read_rows(32, 96).l2.missed_bytes == 128 * 256 * 64


def test_an_empty_launch_is_cheaper_than_the_quickest_whole_operators():
    # CANN's Add of a few elements on one core, and its Mul of 4096 x 64 on forty, as profiled on a 910B4.
    empty = asc.Builder("empty", "Ascend910B4").build()
    assert asc.Launch(empty, 1).profile().time_us < 1.28
    assert asc.Launch(empty, 40).profile().time_us < 3.22


def vector_cycles(a, b, dst):
    with asc.Builder("add", "ascend910b") as k:
        at = {place: k.buffer(f"at{place}", np.float32, 4096, address=place) for place in {a, b, dst}}
        asc.add(at[dst], at[a], at[b], 4096)
    return asc.Launch(k.build(), 1).profile().pipes["V"] * 1850


@pytest.mark.parametrize(
    ("b", "dst", "conflicts"),
    [(0x10100, 0x20000, 0), (0x10000, 0x20000, 1), (0x10020, 0x20000, 1), (0x10100, 0x4020, 1), (0, 0, 0)],
)
def test_operands_in_one_bank_are_served_in_turn(b, dst, conflicts):
    assert vector_cycles(0, b, dst) == pytest.approx(36 + 64 * (1 + conflicts), rel=0.05)


def test_a_profile_says_where_its_kernel_is_unlike_anything_measured():
    assert copy(64, 500).profile().caveats == ()
    assert "shorter than" in copy(1, 1).profile().caveats[0]
    assert "Ascend910B3" in copy(40, 500, target="Ascend910B3").profile().caveats[0]
    assert copy(48, 500, target="Ascend910B1").profile().caveats == ()
    assert "rows under 128 B" in str(read_rows(32, 96, blocks=48))


def test_blocks_beyond_the_cores_wait_their_turn():
    one_core = CHIP.derive(vector_cores=1)
    assert copy(4, 200, target=one_core).profile().time_us > 3.5 * copy(1, 200).profile().time_us


@pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
@pytest.mark.parametrize("slots", [1, 2, 3])
def test_extrapolation_agrees_with_recording_everything(target, slots, monkeypatch):
    monkeypatch.setattr("tilewright.ascend.model.timing.recorder.EXACT_STEPS", 1000)
    launch = copy(6, 301, slots=slots, tail=100, target=target)
    quick, exact = launch.profile(), launch.profile(exact=True)
    assert (quick.is_exact, exact.is_exact) == (False, True)
    assert quick.instructions == exact.instructions
    assert quick.traffic == exact.traffic == dict.fromkeys(["gm_to_ub", "ub_to_gm"], 6 * 301 * 8192 - 100)
    assert quick.time_us == pytest.approx(exact.time_us, rel=0.01)
    assert quick.pipes == pytest.approx(exact.pipes, rel=0.01)


def test_the_trace_shows_loads_overlapping_stores_only_with_two_slots(tmp_path):
    def overlaps(slots):
        profile = asc.Profile.chain([copy(1, 8, slots=slots).profile()] * 2)
        profile.save_trace(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        loads, stores = (
            [(e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X" and lanes[e["tid"]] == pipe]
            for pipe in ("MTE2", "MTE3")
        )
        assert len(loads) == len(stores) == 16
        assert max(end for _, end in stores) <= profile.time_us
        in_flight = CHIP.timing.load_latency_cycles / CHIP.clock_ghz / 1e3 - 0.002
        return any(a < d and c < b + in_flight for a, b in loads for c, d in stores)

    assert overlaps(2)
    assert not overlaps(1)
