"""L2 in the timing model, against a cache that is simulated tile by tile, and from one kernel to the next."""

from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.chips import KIB, MIB

TILE = 4 * KIB
CHIP = asc.ASCEND950


def least_recently_used_misses(tiles, capacity):
    cache, misses = OrderedDict(), 0
    for tile in tiles:
        misses += cache.pop(tile, None) is None
        cache[tile] = True
        if len(cache) > capacity:
            cache.popitem(last=False)
    return misses


@settings(max_examples=25, deadline=None)
@given(*(st.integers(1, most) for most in (4, 3, 4, 4, 40)), st.integers(4, 120))
def test_misses_lie_between_those_of_a_smaller_and_a_larger_cache(
    cores, sharers, slabs, passes, tiles, capacity
):
    chip = CHIP.derive(l2_bytes=capacity * TILE)
    with asc.Builder("sweeps", chip) as k:
        x, buffer = k.input("x", np.uint8, cores * slabs * tiles * TILE), k.buffer("buffer", np.uint8, TILE)
        with k.loop("slab", slabs) as slab, k.loop("sweep", passes), k.loop("i", tiles) as i:
            asc.data_copy(buffer, x[((k.block_index // sharers * slabs + slab) * tiles + i) * TILE], TILE)
    missed = asc.Launch(k.build(), cores * sharers).profile().l2.missed_bytes / TILE
    order = [(core, slab, i) for slab, _, i, core in np.ndindex(slabs, passes, tiles, cores)]
    least, most = (least_recently_used_misses(order, share * capacity) for share in (1.2, 0.6))
    assert least - 0.5 <= missed <= most + 0.5


@pytest.mark.parametrize(("tiles", "is_lost"), [(200, False), (600, True)])
def test_a_sample_shorter_than_a_sweep_tells_whether_the_next_one_misses(tiles, is_lost, monkeypatch):
    monkeypatch.setattr("tilewright.ascend.model.timing.recorder.EXACT_STEPS", 100)
    monkeypatch.setattr("tilewright.ascend.model.timing.survey._FAR_TRANSFERS", 100)
    with asc.Builder("sweeps", CHIP.derive(l2_bytes=512 * TILE)) as k:
        x, y = k.input("x", np.uint8, tiles * TILE), k.output("y", np.uint8, 4 * tiles * TILE)
        buffer = k.buffer("buffer", np.uint8, TILE)
        with k.loop("turn", 16 * tiles) as turn:
            asc.data_copy(buffer, x[turn % tiles * TILE], TILE)
            asc.data_copy(y[turn * (TILE // 4)], buffer, TILE // 4)
    refetched_bytes = asc.Launch(k.build(), 1).profile().l2.refetched_bytes
    assert refetched_bytes == pytest.approx(15 * tiles * TILE * is_lost, rel=0.02)


def copied(size_bytes):
    with asc.Builder("copy", CHIP) as k:
        x, y = k.input("x", np.uint8, size_bytes), k.output("y", np.uint8, size_bytes)
        buffer = k.buffer("buffer", np.uint8, 64 * KIB, slots=2)
        with k.loop("i", k.block_index, size_bytes // (64 * KIB), k.block_count) as i:
            asc.data_copy(buffer.slot(i // 64), x[i * (64 * KIB)], 64 * KIB)
            asc.data_copy(y[i * (64 * KIB)], buffer.slot(i // 64), 64 * KIB)
    return asc.Launch(k.build(), 64).profile()


@pytest.mark.parametrize("size_bytes", [16 * MIB, 100 * MIB, 1024 * MIB])
def test_every_stored_byte_is_written_back_or_left_dirty(size_bytes):
    profile = copied(size_bytes)
    l2 = profile.l2
    assert l2.missed_bytes == l2.written_back_bytes + l2.left_dirty_bytes == pytest.approx(size_bytes)
    assert l2.left_dirty_bytes == pytest.approx(min(size_bytes, CHIP.l2_bytes / 2))
    assert profile.time_us > (l2.missed_bytes + l2.written_back_bytes) / CHIP.timing.hbm_tb_per_s / 1e6


def product_then_scale(rows):
    function = tw.fuse(lambda a, b: np.tanh(a @ b).sum(0))
    plan = tw.plan(
        function,
        tw.spec((rows, 64), "float32"),
        tw.spec((64, 4096), "float32"),
        target=CHIP,
        disable=["epilogue"],
    )
    return plan.profile().launches[:2]


def test_a_kernel_finds_in_l2_what_the_one_before_it_stored():
    _, reader = product_then_scale(1024)
    assert reader.l2.read_bytes >= 16 * MIB
    assert reader.l2.missed_bytes == reader.l2.written_back_bytes == 0


def test_a_kernel_pays_for_what_the_one_before_it_left_dirty():
    writer, reader = product_then_scale(32768)
    assert reader.l2.missed_bytes >= 512 * MIB
    assert reader.l2.written_back_bytes == pytest.approx(writer.l2.left_dirty_bytes, rel=0.02)
    assert writer.l2.left_dirty_bytes > 100 * MIB


def test_a_sample_sees_a_factor_that_changes_only_now_and_then():
    a, b = tw.spec((8, 16, 1024, 512), "float16"), tw.spec((1, 16, 512, 1024), "float16")
    for template in ("broadcast_batch", "shared_batch"):
        plan = tw.plan(tw.matmul, a, b, target=CHIP, template=template)
        sampled, exact = plan.profile(), plan.profile(exact=True)
        assert not sampled.is_exact
        assert sampled.time_us == pytest.approx(exact.time_us, rel=0.05)
        assert sampled.l2.missed_bytes == pytest.approx(exact.l2.missed_bytes, rel=0.1)
