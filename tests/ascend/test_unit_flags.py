"""Handing sums from Mmad to Fixpipe through L0C's unit flags."""

import host_model
import numpy as np
import pytest

import tilewright.ascend as asc

on_both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
TILES, STEPS, M, N = 3, 2, 64, 64


def products(target, *, keep=2, last=3, drain=3, stored_columns=N):
    """`a[tile] @ b.T`, 16 terms at a time, through one buffer of sums."""
    depth = 16 * STEPS
    with asc.Builder("products", target, core="cube") as k:
        a, b = k.input("a", np.float16, TILES * M * depth), k.input("b", np.float16, N * depth)
        c = k.output("c", np.float32, TILES * M * N)
        a1, b1 = (k.buffer(name, np.float16, M * 16, memory="L1", slots=2) for name in ("a1", "b1"))
        a0, b0 = (
            k.buffer(memory.lower(), np.float16, M * 16, memory=memory, slots=2) for memory in ("L0A", "L0B")
        )
        sums = k.buffer("sums", np.float32, M * N, memory="L0C")
        with k.loop("tile", TILES) as tile:
            with k.loop("step", STEPS) as step:
                for gm, l1, l0 in ((a[tile * M * depth], a1, a0), (b, b1, b0)):
                    asc.nd2nz(l1.slot(step), gm[16 * step], M, 16, src_row_pitch=depth, dst_rows=M)
                    asc.load_data_2d(l0.slot(step), l1.slot(step), M // 16)
                flag = asc.select(step == STEPS - 1, last, keep) if keep != last else keep
                asc.mmad(sums, a0.slot(step), b0.slot(step), M, N, 16, accumulate=step, unit_flag=flag)
            asc.fixpipe(
                c[tile * M * N], sums, M, stored_columns, src_rows=M, dst_row_pitch=N, unit_flag=drain
            )
    return asc.Launch(k.build(), 1)


def arrays():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, (rows, 16 * STEPS)).astype(np.float16) for rows in (TILES * M, N))
    return a, b, np.zeros((TILES * M, N), np.float32)


@on_both_chips
def test_unit_flags_replace_the_other_synchronisation_and_save_time(target):
    flagged, plain = products(target), products(target, keep=0, last=0, drain=0)
    a, b, c = arrays()
    flagged.run(a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.T)
    assert "FIX" in plain.source()
    assert "FIX" not in flagged.source()
    assert flagged.profile().time_us < plain.profile().time_us


@on_both_chips
def test_the_exported_kernel_hands_over_on_the_host_model(target, tmp_path):
    a, b, c = arrays()
    expected = a.astype(np.float32) @ b.T.astype(np.float32)
    host_model.passes(products(target).export(tmp_path, (a, b, c), expected=expected))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"last": 2}, asc.DeadlockError, "no earlier Mmad has set"),
        ({"keep": 3}, asc.DeadlockError, "no earlier Fixpipe has cleared"),
        ({"drain": 2}, asc.DeadlockError, "no earlier Fixpipe has cleared"),
        ({"stored_columns": N // 2}, asc.DeadlockError, "no earlier Fixpipe has cleared"),
        ({"drain": 0}, asc.RaceError, "L0C"),
        ({"keep": 1}, asc.ParameterError, "0, 2 or 3"),
    ],
)
def test_a_wrong_flag_is_reported(mistake, error, message):
    with pytest.raises(error, match=message):
        products("ascend950", **mistake).run(*arrays())
