"""A thousand Adds of 4096 float32, at addresses chosen by hand.

From cannmirror/asc-devkit: bank_conflict_ub.
"""

from functools import partial

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published.run import Run

COUNT, CALLS = 4096, 1000
TICKS_PER_US = 50


def adds(chip: asc.Chip, a: int, b: int, dst: int, block_step: int | None) -> asc.Launch:
    """With a `block_step`, each repeat takes one block of `a`, so many blocks after the last one's."""
    with asc.Builder("adds", chip) as k:
        at = {place: k.buffer(f"at{place}", np.float32, COUNT, address=place) for place in {a, b, dst}}
        strides = ((8, 8, 8), (1, 1, 1)) if block_step is None else ((8, block_step, 8), (1, 0, 1))
        with k.loop("call", CALLS):
            asc.add(at[dst], at[a], at[b], asc.Repeats(64, COUNT // 64, *strides))
    return asc.Launch(k.build(sync=False), 1)


def _run(case: int, description: str, ticks: int, b: int, dst: int, block_step: int | None = None) -> Run:
    launch = partial(adds, a=0, b=b, dst=dst, block_step=block_step)
    return Run(f"banks-a2-s{case}", description, launch, None, {"V": ticks / TICKS_PER_US})


RUNS = (
    _run(1, "all apart", 2390, 0x10100, 0x20000),
    _run(2, "sources in one bank", 4167, 0x4000, 0x10000),
    _run(3, "sources in one group", 4167, 0x10000, 0x14100),
    _run(4, "result in step with a source's bank", 2389, 0x10100, 0x4000),
    _run(5, "result one block out of step", 3751, 0x10100, 0x4020),
    _run(6, "in place", 2390, 0x10100, 0x10100),
    _run(7, "one block a repeat, moving by 1", 3584, 0x10100, 0x10100, 1),
    _run(8, "one block a repeat, moving by 8", 2389, 0x10100, 0x10100, 8),
)
