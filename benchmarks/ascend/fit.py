"""Compare the timing model with the published runs, and fit its parameters to them.

python -m benchmarks.ascend.fit            the error of each family and of each run
python -m benchmarks.ascend.fit --refit    the parameters that fit all runs best, to be copied into chips.py
"""

import argparse
import dataclasses
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

import tilewright.ascend as asc
from benchmarks.ascend.published import LAUNCH_BOUNDS, RUNS
from benchmarks.ascend.published.run import Run
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.timing.l2 import L2
from tilewright.ascend.model.timing.profile import model
from tilewright.ascend.model.timing.recorder import record
from tilewright.ascend.model.timing.survey import survey

_BOTH = {
    "l2_tb_per_s": 5.2,
    "hbm_turnaround": 0.5,
    "hbm_row_bytes": 16,
    "load_latency_cycles": 600,
    "hit_latency_cycles": 300,
    "copy_cycles": 30,
    "scalar_ub_cycles": 10,
    "l1_latency_cycles": 50,
    "mmad_latency_cycles": 75,
}
PRIORS = {
    asc.ASCEND950: {
        **_BOTH,
        "cross_core_cycles": 300,
        "load_bytes_per_cycle": 100,
        "requests_in_flight": 256,
        "misaligned_row_bytes": 64,
        "idle_credit": 0.5,
        "vf_window_instructions": 128,
        "vf_loop_cycles": 6,
    },
    asc.ASCEND910B: {
        **_BOTH,
        "cross_core_cycles": 1000,  # what pto-isa's own model of its attention gives a hand-over
        "hbm_tb_per_s": 1.6,
        "load_bytes_per_cycle": 110,
        "requests_in_flight": 64,
        "misaligned_row_bytes": 512,
        "uncached_row_bytes": 256,
        "same_address_slowdown": 1.25,
    },
}
"""The fitted parameters, each with the nominal or round figure that it keeps if no run bears on it."""
PRIOR_WEIGHT = 0.03
PIPE_WEIGHT = 0.3
"""A pipe's published busy time counts for less than the duration, since it may include stalls."""
_ROBUST_FROM = 0.1
"""Beyond this, a residual counts by its size and not by its square."""
_LONGEST_STEP = 0.4
_LINEAR_WITHIN = 0.03
"""A residual that the slopes put this close to a known one is not modelled again."""
_Floats = NDArray[np.float64]


class Rebuilt:
    """A run, recorded once so that it can be timed with any parameters."""

    def __init__(self, run: Run) -> None:
        self.run, self._binding = run, run.launch(run.chip).binding
        self._recording = record(self._binding, {}, Budget(), exact=False)
        self._uses = survey(self._binding, self._recording, {}, exact=self._recording.is_exact)

    def profile(self, parameters: Mapping[str, float]) -> asc.Profile:
        program, items = self._binding.program, list(self._recording.items)
        chip = program.chip.derive(timing=dataclasses.replace(program.chip.timing, **parameters))
        for index, operands in self._recording.operands.items():
            items[index] = items[index]._replace(cost=items[index].site.instruction.cost(operands, chip))
        binding = dataclasses.replace(self._binding, program=dataclasses.replace(program, chip=chip))
        recording = dataclasses.replace(self._recording, items=items)
        return model(binding, recording, self._uses, L2().serve(binding, self._uses, {}))

    def error(self, parameters: Mapping[str, float]) -> float:
        return self.run.modelled_us(self.profile(parameters)) / self.run.published_us - 1

    def residuals(self, parameters: Mapping[str, float]) -> _Floats:
        """Logarithms of modelled over published figures."""
        run, profile = self.run, self.profile(parameters)
        pipes = [PIPE_WEIGHT * np.log(profile.pipes[pipe] / busy) for pipe, busy in run.pipes_us.items()]
        whole = [np.log(run.modelled_us(profile) / run.published_us)] * run.is_like_ours
        return np.array(whole + pipes)


class Fit:
    """Least squares over the logarithms of one chip's parameters, starting from those in chips.py."""

    def __init__(self, chip: asc.Chip) -> None:
        self.runs = [Rebuilt(run) for run in RUNS if run.chip is chip]
        self._names, self._prior = list(PRIORS[chip]), np.log(list(PRIORS[chip].values()))
        self._start = np.log([getattr(chip.timing, name) for name in self._names])
        shipped = self._parameters(self._start)
        self._known = {run: [(self._start, run.residuals(shipped))] for run in self.runs}
        self._slopes = {run: self._differentiate(run) for run in self.runs}

    def _parameters(self, point: _Floats) -> dict[str, float]:
        values = {name: float(f"{x:.3g}") for name, x in zip(self._names, np.exp(point), strict=True)}
        return values | {"store_latency_cycles": values["hit_latency_cycles"]}  # a round trip to L2 too

    def _differentiate(self, run: Rebuilt, step: float = 0.1) -> _Floats:
        point, here = self._known[run][0]
        nearby = map(self._parameters, point + step * np.eye(len(point)))
        return (np.array(list(map(run.residuals, nearby))) - here).T / step

    def _residuals(self, run: Rebuilt, point: _Floats) -> _Floats:
        slopes, known = self._slopes[run], self._known[run]
        near, residuals = min(known, key=lambda each: (abs(slopes) @ abs(point - each[0])).sum())
        if (abs(slopes) @ abs(point - near)).max(initial=0) > _LINEAR_WITHIN:
            near, residuals = point, run.residuals(self._parameters(point))
            known.append((near, residuals))
        return residuals + slopes @ (point - near)

    def _improve(self, point: _Floats, runs: Sequence[Rebuilt]) -> _Floats:
        """A Gauss-Newton step with the slopes last taken, which are the dear part."""
        residuals = np.concatenate([self._residuals(run, point) for run in runs])
        slopes = np.concatenate([self._slopes[run] for run in runs])
        weights = (1 + (residuals / _ROBUST_FROM) ** 2) ** -0.25
        matrix = np.concatenate([weights[:, None] * slopes, PRIOR_WEIGHT * np.eye(len(point))])
        wanted = np.concatenate([-weights * residuals, PRIOR_WEIGHT * (self._prior - point)])
        step = np.linalg.lstsq(matrix, wanted, rcond=None)[0]
        return point + np.clip(step, -_LONGEST_STEP, _LONGEST_STEP)

    def on_all(self) -> dict[str, float]:
        point = self._improve(self._start, self.runs)
        for _ in range(3):
            point = self._improve(point, self.runs)
        return self._parameters(point)

    def without(self, family: str) -> dict[str, float]:
        """From the priors, so that nothing which the family taught is left in the result."""
        point, runs = self._prior, [each for each in self.runs if each.run.family != family]
        for _ in range(4):
            point = self._improve(point, runs)
        return self._parameters(point)


def errors(fit: Fit) -> dict[str, tuple[float, float]]:
    """For each run: the error with the shipped parameters, and with those fitted without its family."""
    without = {family: fit.without(family) for family in {each.run.family for each in fit.runs}}
    return {each.run.name: (each.error({}), each.error(without[each.run.family])) for each in fit.runs}


def _summary(name: str, source: Sequence[tuple[float, float]]) -> str:
    columns = [list(map(abs, column)) for column in zip(*source, strict=True)]
    cells = [f"{figure(column):.1%}" for column in columns for figure in (statistics.median, max)]
    return f"| {name} | {len(source)} | {' | '.join(cells)} |"


def report() -> None:
    found = {name: pair for chip in PRIORS for name, pair in errors(Fit(chip)).items()}
    print("| Family | Runs | Fitted: median | worst | Left out: median | worst |\n|---|" + "---:|" * 5)
    for family in dict.fromkeys(run.family for run in RUNS):
        print(_summary(f"`{family}`", [found[run.name] for run in RUNS if run.family == family]))
    print(_summary("**All**", list(found.values())))
    print("\n| Run | Kernel | Published µs | Fitted | Left out |\n|---|---|---:|---:|---:|")
    for run in RUNS:
        cells = " | ".join(f"{error:+.1%}" for error in found[run.name])
        print(f"| `{run.name}` | {run.description} | {run.published_us:,.1f} | {cells} |")
    print("\n| Run | Kernel | Published µs | Modelled µs |\n|---|---|---:|---:|")
    for run in LAUNCH_BOUNDS:
        time_us = run.launch(run.chip).profile().time_us
        print(f"| `{run.name}` | {run.description} | {run.time_us:.1f} | {time_us:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--refit", nargs="*", metavar="CHIP", help="of these chips; default both")
    arguments = parser.parse_args()
    if arguments.refit is None:
        report()
        return
    for chip in map(asc.chip, arguments.refit or PRIORS):
        print(chip, Fit(chip).on_all())


if __name__ == "__main__":
    main()
