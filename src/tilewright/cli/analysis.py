"""A plan with the profile of each of its kernels, and what limits them, in words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import tilewright as tw
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.model.timing.profile import Profile
from tilewright.cli import units

UNITS = {
    "Launch": "before the first instruction",
    "HBM": "shared device memory",
    "L2": "shared cache",
    "S": "scalar unit",
    "V": "vector unit",
    "M": "cube unit",
    "MTE1": "loads from L1",
    "MTE2": "loads from GM",
    "MTE3": "stores to GM",
    "FIX": "stores from L0C",
}

_ADVICE = {
    "HBM": "Only moving fewer bytes would help much.",
    "L2": "Only moving fewer bytes, or keeping more of them on chip, would help much.",
    "S": "Fewer, larger instructions would help.",
    "V": "Fewer passes over each tile would help.",
    "M": "Only less arithmetic, or a narrower dtype, would help much.",
    "MTE1": "Using each tile in L0 for longer would help.",
}

_SATURATED = 0.7
"""The share of a kernel's running time from which a unit is said to limit it."""
_CLOSE = 0.85
_WASTEFUL = 1.5
"""The ratio of bandwidth taken to bytes moved from which it is worth a mention."""


class Bottleneck(NamedTuple):
    unit: str | None
    """A key of `UNITS`, or None if the units mostly wait for one another."""
    explanation: str


class Part(NamedTuple):
    kernel: AscendKernel
    profile: Profile

    @property
    def cores(self) -> int:
        return min(self.kernel.launch.blocks, self.chip_cores)

    @property
    def chip_cores(self) -> int:
        program = self.kernel.launch.program
        return program.chip.cores(program.core)

    @property
    def bottleneck(self) -> Bottleneck:
        profile = self.profile
        running_us = profile.time_us - profile.launch_us
        if running_us <= profile.launch_us:
            return Bottleneck(
                "Launch",
                f"Bound by the launch, which takes {units.duration(profile.launch_us)} of "
                f"{units.duration(profile.time_us)}. Only more work in each launch would help much.",
            )
        busy_us = {**profile.bandwidths, **profile.pipes}
        unit = _largest(busy_us)
        is_saturated = busy_us[unit] >= _SATURATED * running_us
        # A transfer is in flight while it waits, so what it may be waiting for is named if that is close.
        cause = _largest({name: busy_us[name] for name in _ADVICE if name in busy_us})
        if is_saturated and busy_us[cause] >= _CLOSE * busy_us[unit]:
            unit = cause
        load = (
            f"{unit} ({UNITS[unit]}), busy for {min(1, busy_us[unit] / running_us):.0%} of the running time."
        )
        if is_saturated:
            return Bottleneck(unit, f"Bound by {load} {self._advice(unit)}")
        return Bottleneck(
            None, f"The pipes wait for one another; the busiest is {load} More tiles in flight would help."
        )

    def _advice(self, unit: str) -> str:
        profile = self.profile
        if unit in profile.bandwidths:
            moved_bytes = sum(moved for path, moved in profile.traffic.items() if "gm" in path)
            taken_bytes = profile.bandwidths["L2"] * self.kernel.launch.program.chip.timing.l2_tb_per_s * 1e6
            if (waste := taken_bytes / moved_bytes) >= _WASTEFUL:
                return f"Short or misaligned rows take {waste:.1f} times the bandwidth that their bytes need."
        elif 2 * self.cores <= self.chip_cores:
            return f"The kernel uses only {self.cores} of {self.chip_cores} cores."
        transfers = profile.pipe_instructions.get(unit, 0)
        return _ADVICE.get(unit) or (
            f"The shared bandwidth has room, so its {units.count(transfers, 'transfer')} are limited by "
            "their latency and each core's port. Longer rows and larger tiles would help."
        )


@dataclass(frozen=True)
class Analysis:
    label: str
    plan: tw.Plan
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, plan: tw.Plan, disabled: list[str], *, exact: bool) -> "Analysis":
        kernels = cast(tuple[AscendKernel, ...], plan.kernels)
        label = f"{plan.template} on {plan.target}" + f", without {', '.join(disabled)}" * bool(disabled)
        return cls(label, plan, tuple(Part(kernel, kernel.profile(exact=exact)) for kernel in kernels))

    @property
    def call(self) -> str:
        """The operator and its arrays, as the plan prints them."""
        return str(self.plan).partition(f" on {self.plan.target} -> ")[0]

    @property
    def profile(self) -> Profile:
        return Profile.chain(part.profile for part in self.parts)

    @property
    def busy_us(self) -> dict[str, float]:
        """For each of `UNITS` that does anything."""
        profile = self.profile
        busy = {"Launch": profile.launch_us, **profile.bandwidths, **profile.pipes}
        return {unit: busy[unit] for unit in UNITS if busy.get(unit)}

    @property
    def bottleneck(self) -> Bottleneck:
        """That of the longest kernel."""
        if not self.parts:
            return Bottleneck(None, "There is nothing to launch.")
        times_us = {number: part.profile.time_us for number, part in enumerate(self.parts)}
        longest = _largest(times_us)
        unit, explanation = self.parts[longest].bottleneck
        if len(self.parts) > 1:
            share = times_us[longest] / sum(times_us.values())
            explanation = f"Kernel {longest} takes {share:.0%} of the time. {explanation}"
        return Bottleneck(unit, explanation)

    def to_dict(self) -> dict[str, Any]:
        return {
            **_figures(self.profile, self.bottleneck),
            "kernels": [_figures(part.profile, part.bottleneck) for part in self.parts],
            "plan": self.plan.to_dict(),
        }


def _figures(profile: Profile, bottleneck: Bottleneck) -> dict[str, Any]:
    return {
        "time_us": profile.time_us,
        "launch_us": profile.launch_us,
        "bottleneck": bottleneck._asdict(),
        "bandwidths": dict(profile.bandwidths),
        "pipes": dict(profile.pipes),
        "traffic": dict(profile.traffic),
        "instructions": dict(profile.instructions),
        "is_exact": profile.is_exact,
    }


def _largest(values: Mapping[Any, float]) -> Any:
    return max(values, key=values.__getitem__)


def path_name(path: str) -> str:
    """A key of `Profile.traffic`, in words."""
    return " to ".join(path.upper().split("_TO_"))
