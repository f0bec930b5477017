"""Slips that a Python programmer makes in the tile language. Each is refused with the way to write it."""

import contextlib
import functools
import math
import operator
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
import tilewright.ascend as asc


def build(body):
    with asc.Builder("kernel", "ascend910b") as k:
        n = k.param("n")
        body(SimpleNamespace(k=k, n=n, x=k.input("x", np.float32, n), tile=k.buffer("tile", np.float32, 64)))
    return k.build()


def nest(s, depth):
    with contextlib.ExitStack() as loops:
        for _ in range(depth):
            loops.enter_context(s.k.loop("i", 1))
        asc.duplicate(s.tile, sum([s.n] * 150), 64)


def test_a_kernel_at_the_limits_runs_and_prints():
    launch = asc.Launch(build(lambda s: nest(s, 20)), 1, n=1)
    launch.run(np.zeros(1, np.float32))
    assert launch.profile().instructions["Duplicate"] == 1
    assert launch.source().count("for (") == 20


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda s: s.n & 1, "take bits with %"),
        (lambda s: np.int64(4) | s.n, "take bits with %"),
        (lambda s: s.n % 2 == 0 & (s.n > 3), "parentheses"),
        (lambda s: operator.iadd(s.k.var("count"), 1), r"assign\(count"),
        (lambda s: operator.ior(s.k.var("found"), s.n > 3), r"assign\(found"),
        (lambda s: operator.setitem(s.k.var("counts", length=2), 0, 1), r"assign\(counts"),
        (lambda s: s.k.when(s.n > 3), r"test_mistakes.py:\d+: when\(\) opens a block"),
        (lambda s: 1 if s.k.when(s.n > 3) else 0, "with k.when"),
        (lambda s: list(s.k.loop("i", s.n)), "with k.loop"),
        (lambda s: range(s.n), "Builder.loop for range"),
        (lambda s: math.ceil(s.n / 2), "ceil_div"),
        (lambda s: s.k.let("total", sum([s.n] * 3000)), "name its parts"),
        (lambda s: s.k.let("power", functools.reduce(lambda v, _: v * v, range(60), s.n)), "name its parts"),
        (lambda s: nest(s, 21), "at most 20 deep"),
        (lambda s: s.x[0:64], "one offset"),
        (lambda s: operator.setitem(s.tile, 0, 1.0), "set_value"),
        (lambda s: asc.muls(s.tile, s.tile, s.tile, 64), "get_value"),
        (lambda s: asc.Launch(s.k, 1, n=1), r"build\(\)"),
        (lambda s: asc.Launch(s.k.build(), 1, n=0).run(np.zeros(0, np.float32), budget="all"), "budget"),
        (lambda s: s.k.chip.derive(timing={"launch_us": 1}), "dataclasses.replace"),
        (lambda s: s.k.chip.derive(clock_ghz="fast"), "clock_ghz"),
        (lambda s: s.k.chip.derive(mutex_ids=-1), "mutex_ids"),
    ],
)
def test_a_slip_is_refused(body, advice):
    with pytest.raises(tw.Error, match=advice):
        build(body)


def test_their_harmless_neighbours_are_not():
    def body(s):
        offset = s.n
        offset += 8  # a name for an expression, which was never a variable on the core
        with s.k.when((offset > 9) & True):
            asc.duplicate(s.k.buffer("halves", "fp16", 16, memory="ub"), 0.0, 16)

    assert "tiling.n + 8 > 9" in str(build(body))
    assert asc.ASCEND950.derive(vector_cores=np.int64(3)).vector_cores == 3
