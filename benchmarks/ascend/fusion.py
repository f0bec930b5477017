"""Fused kernels in the timing model: against the hand-scheduled LayerNorm, and what each pass gains.

python -m benchmarks.ascend.fusion [baseline] [passes]
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tilewright as tw
from examples import ascend_layer_norm
from tilewright.ir.backend import OPTIMISATIONS

TARGETS = ("ascend950", "ascend910b")
SHAPES = (
    (1, 768, "fp32"),
    (8, 4096, "fp16"),
    (64, 1024, "bf16"),
    (197, 768, "fp32"),
    (512, 384, "fp16"),
    (1000, 1000, "fp32"),
    (1024, 5120, "bf16"),
    (2048, 2048, "fp32"),
    (4096, 768, "fp16"),
    (4096, 1024, "fp32"),
    (4096, 4096, "fp16"),
    (4096, 4096, "fp32"),
    (8192, 1023, "bf16"),
    (8192, 4096, "bf16"),
    (16384, 512, "fp16"),
    (16384, 2048, "fp32"),
    (32768, 256, "fp32"),
    (50000, 100, "fp16"),
    (65536, 64, "fp32"),
    (65536, 128, "fp16"),
    (65536, 1024, "fp16"),
    (100000, 32, "bf16"),
)


def norm_arguments(rows: int, columns: int, dtype: str) -> list:
    return [tw.spec((rows, columns), dtype), tw.spec(columns, dtype), tw.spec(columns, dtype)]


def against_baseline(target: str, rows: int, columns: int, dtype: str) -> tuple[float, float]:
    """Microseconds fused, and by hand."""
    arguments = norm_arguments(rows, columns, dtype)
    by_hand = ascend_layer_norm.layer_norm(target, arguments[0].dtype, rows, columns)
    return tw.plan(tw.layer_norm, *arguments, target=target).profile().time_us, by_hand.profile().time_us


def meets_target(fused_us: float, by_hand_us: float) -> bool:
    return by_hand_us / fused_us >= 0.95 or fused_us - by_hand_us <= 2


@tw.fuse
def shrink(x):
    """One mean meets the row four times, and so is broadcast four times."""
    level = np.mean(np.abs(x), axis=-1, keepdims=True)
    return (np.maximum(x - level, 0) + np.minimum(x + level, 0)) * level + level


@tw.fuse
def gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1 + tw.erf(x * 0.5**0.5))


@tw.fuse
def scaled_softmax(x, scale):
    return tw.softmax(x * np.exp(scale))


class Case(NamedTuple):
    name: str
    op: Callable
    arguments: list
    options: dict = {}  # noqa: RUF012


CASES = (
    Case("layer_norm, many short rows", tw.layer_norm, norm_arguments(65536, 64, "fp16")),
    Case("layer_norm", tw.layer_norm, norm_arguments(4096, 1024, "fp16")),
    Case("layer_norm, long rows", tw.layer_norm, norm_arguments(4096, 4096, "fp32")),
    Case("layer_norm, few rows", tw.layer_norm, norm_arguments(64, 1024, "fp32")),
    Case(
        "rms_norm, axis 0", tw.rms_norm, [tw.spec((2048, 65536), "fp16"), tw.spec(2048, "fp16")], {"axis": 0}
    ),
    Case(
        "softmax with a scale per row",
        scaled_softmax,
        [tw.spec((128, 150000), "bf16"), tw.spec((128, 1), "bf16")],
    ),
    Case("soft threshold", shrink, [tw.spec((65536, 64), "fp16")]),
    Case("bias and gelu", gelu, [tw.spec((4096, 3072), "fp16"), tw.spec(3072, "fp16")]),
)


def time_us(case: Case, target: str, disable: tuple[str, ...] = ()) -> float:
    return tw.plan(case.op, *case.arguments, target=target, disable=disable, **case.options).profile().time_us


def baseline_table() -> Iterator[str]:
    """A speed that misses the target is in bold."""
    yield "| Shape | 950, fused µs | By hand µs | Speed | 910B, fused µs | By hand µs | Speed |"
    yield "|---|" + "---:|" * 6
    for rows, columns, dtype in SHAPES:
        cells = [f"{rows} x {columns} {dtype}"]
        for target in TARGETS:
            fused_us, by_hand_us = against_baseline(target, rows, columns, dtype)
            speed = f"{by_hand_us / fused_us:.0%}"
            cells += [f"{fused_us:.1f}", f"{by_hand_us:.1f}"]
            cells.append(speed if meets_target(fused_us, by_hand_us) else f"**{speed}**")
        yield f"| {' | '.join(cells)} |"


def passes_table() -> Iterator[str]:
    """A pass's gain is the time with it alone disabled, over the time with all of them."""
    yield f"| Kernel | Shape | Chip | µs | {' | '.join(OPTIMISATIONS)} |\n|---|---|---|---:|---:|---:|---:|"
    slowest_s = 0.0
    for target, case in itertools.product(TARGETS, CASES):
        times_us = []
        for disable in [(), *((name,) for name in OPTIMISATIONS)]:
            started_s = time.process_time()
            times_us.append(time_us(case, target, disable))
            slowest_s = max(slowest_s, time.process_time() - started_s)
        gains = " | ".join(f"{without_us / times_us[0]:.3f}x" for without_us in times_us[1:])
        chip = target.removeprefix("ascend").upper()
        yield f"| {case.name} | {case.arguments[0]} | {chip} | {times_us[0]:.1f} | {gains} |"
    yield f"\nThe slowest of these took {slowest_s:.1f} s to plan and profile."


def main() -> None:
    tables = {"baseline": baseline_table, "passes": passes_table}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="baseline or passes; default both")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - tables.keys():
        parser.error(f"no table {unknown.pop()!r}")
    for name in arguments.tables or tables:
        print(f"\n{name} (modelled)\n")
        for line in tables[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
