"""Compare the timing model with the published runs, and fit its parameters to them.

python -m benchmarks.ascend.fit            the error on each run, as docs/timing-model.md lists it
python -m benchmarks.ascend.fit --refit    the parameters that minimise it, to be copied into chips.py
"""

import argparse
import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np

import tilewright.ascend as asc
from benchmarks.ascend.published import FITTED, HELD_OUT, LAUNCH_BOUNDS, Run

# A parameter is fitted only for a chip on which some run depends on it.
PARAMETERS = {
    asc.ASCEND950: (
        "hbm_tb_per_s",
        "l2_tb_per_s",
        "idle_credit",
        "load_latency_cycles",
        "copy_cycles",
        "second_source_cycles",
    ),
    asc.ASCEND910B: (
        "core_launch_us",
        "hbm_tb_per_s",
        "load_latency_cycles",
        "store_latency_cycles",
        "copy_cycles",
        "misaligned_row_bytes",
        "same_address_slowdown",
        "scalar_ub_cycles",
    ),
}
PIPE_WEIGHT = 0.3
"""A pipe's published busy time counts for less than the duration, since it may include stalls."""


def residuals(chip: asc.Chip, runs: Sequence[Run]) -> list[float]:
    """Logarithms of modelled over published figures."""
    result = []
    for run in runs:
        profile = run.launch(chip).profile()
        result.append(np.log(profile.time_us / run.time_us))
        result += [PIPE_WEIGHT * np.log(profile.pipes[pipe] / busy) for pipe, busy in run.pipes_us.items()]
    return result


def refit(chip: asc.Chip) -> dict[str, float]:
    from scipy.optimize import least_squares

    names, runs = PARAMETERS[chip], [run for run in FITTED if run.chip is chip]
    start = np.array([getattr(chip.timing, name) for name in names])

    def errors(factors: np.ndarray) -> list[float]:
        timing = dataclasses.replace(chip.timing, **dict(zip(names, start * factors, strict=True)))
        return residuals(chip.derive(timing=timing), runs)

    fit = least_squares(
        errors, np.ones(len(names)), bounds=(0.5, 2), diff_step=0.01, loss="soft_l1", f_scale=0.05, max_nfev=6
    )
    return {name: float(f"{value:.3g}") for name, value in zip(names, start * fit.x, strict=True)}


def table(runs: Sequence[Run]) -> str:
    lines, errors = ["| Run | Kernel | Published µs | Modelled µs | Error |", "|---|---|---:|---:|---:|"], []
    for run in runs:
        time_us = run.launch(run.chip).profile().time_us
        errors.append(time_us / run.time_us - 1)
        lines.append(
            f"| `{run.name}` | {run.description} | {run.time_us:.1f} | {time_us:.1f} | {errors[-1]:+.1%} |"
        )
    sizes = list(map(abs, errors))
    return "\n".join([*lines, "", f"Median error {statistics.median(sizes):.1%}, worst {max(sizes):.1%}."])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--refit", nargs="*", metavar="CHIP", help="of these chips; default both")
    arguments = parser.parse_args()
    if arguments.refit is not None:
        for chip in map(asc.chip, arguments.refit or PARAMETERS):
            print(chip, refit(chip))
        return
    for title, runs in (("Fitted", FITTED), ("Held out", HELD_OUT), ("Upper bounds", LAUNCH_BOUNDS)):
        print(f"{title}\n\n{table(runs)}\n")


if __name__ == "__main__":
    main()
