"""A plan with the profile of each of its kernels, and what limits them, in words."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

import tilewright as tw
from tilewright.ascend.chips import Core
from tilewright.ascend.kernels.kernel import AscendKernel
from tilewright.ascend.model.timing.profile import Profile
from tilewright.cli import units

Key = TypeVar("Key")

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
UNITS |= {f"{kind}.{pipe.name}": UNITS[pipe.name] for kind in (Core.CUBE, Core.VECTOR) for pipe in kind.pipes}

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
_MANY_LAUNCHES = 0.25
"""The share of a plan's time from which its launches are, even if something else costs more."""


class Bottleneck(NamedTuple):
    unit: str | None
    """A key of `UNITS`, or None if the units mostly wait for one another."""
    time_us: float
    """How much of the time it accounts for."""
    explanation: str


class Part(NamedTuple):
    number: int
    work: str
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
    def cores_in_words(self) -> str:
        return f"{self.cores} {self.kernel.launch.program.core}"

    @property
    def bottleneck(self) -> Bottleneck:
        profile, limit = self.profile, self.limit
        if limit.time_us > profile.launch_us:
            return limit
        return Bottleneck(
            "Launch",
            profile.launch_us,
            f"Bound by the launch, which takes {units.duration(profile.launch_us)} of "
            f"{units.duration(profile.time_us)}. Only more work in each launch would help much.",
        )

    @property
    def limit(self) -> Bottleneck:
        """What holds the kernel back once it runs."""
        profile = self.profile
        running_us = profile.time_us - profile.launch_us
        busy_us = {unit: min(us, running_us) for unit, us in {**profile.bandwidths, **profile.pipes}.items()}
        unit = _largest(busy_us)
        is_saturated = busy_us[unit] >= _SATURATED * running_us
        time_us = max(busy_us[unit], running_us - busy_us[unit])
        # A transfer is in flight while it waits, so what it may be waiting for is named if that is close.
        cause = _largest({name: us for name, us in busy_us.items() if _plain(name) in _ADVICE})
        cause_us = busy_us[cause]
        if self._fetching_us > cause_us:
            cause, cause_us = _largest(profile.bandwidths), self._fetching_us
        if is_saturated and cause_us >= _CLOSE * busy_us[unit]:
            unit = cause
        load = (
            f"{unit} ({UNITS[unit]}), busy for {units.share(busy_us[unit], running_us)} of the running time."
        )
        if is_saturated:
            return Bottleneck(unit, time_us, f"Bound by {load} {self._advice(unit)}")
        waiting = f"The pipes wait for one another; the busiest is {load} More tiles in flight would help."
        return Bottleneck(None, time_us, waiting)

    @property
    def _l2_bytes(self) -> float:
        """The bandwidth that its transfers take."""
        timing = self.kernel.launch.program.chip.timing
        return self.profile.bandwidths["L2"] * timing.l2_tb_per_s * timing.l2_duplex_gain * 1e6

    @property
    def _fetching_us(self) -> float:
        """Misses wait for HBM and hits for L2, so loads can fill the two together and neither alone."""
        l2, timing = self.profile.l2, self.kernel.launch.program.chip.timing
        hit_share = 1 - l2.missed_bytes / max(1, l2.read_bytes)
        return self.profile.bandwidths["HBM"] + hit_share * self._l2_bytes / timing.l2_tb_per_s / 1e6

    def _advice(self, unit: str) -> str:
        profile = self.profile
        if profile.l2.is_too_small and _plain(unit) in (*profile.bandwidths, "MTE2"):
            return (
                f"L2 loses {units.size(profile.l2.refetched_bytes)} before it is used again, which comes "
                "from HBM once more. An order blocked for L2 would help."
            )
        if unit in profile.bandwidths:
            moved_bytes = sum(moved for path, moved in profile.traffic.items() if "gm" in path)
            if (waste := self._l2_bytes / moved_bytes) >= _WASTEFUL:
                return f"Short or misaligned rows take {waste:.1f} times the bandwidth that their bytes need."
        elif 2 * self.cores <= self.chip_cores:
            return f"The kernel uses only {self.cores} of {self.chip_cores} cores."
        transfers = profile.pipe_instructions.get(unit, 0)
        return _ADVICE.get(_plain(unit)) or (
            f"The shared bandwidth has room, so its {units.count(transfers, 'transfer')} are limited by "
            "their latency and each core's port. Longer rows and larger tiles would help."
        )


@dataclass(frozen=True)
class Analysis:
    label: str
    plan: tw.Plan
    parts: tuple[Part, ...]

    @classmethod
    def of(
        cls,
        plan: tw.Plan,
        template: str | None,
        disabled: Sequence[str],
        tiling: Sequence[str] = (),
        *,
        exact: bool,
    ) -> "Analysis":
        """`template`, `disabled` and `tiling` are what the planner was asked for."""
        kernels = cast(tuple[AscendKernel, ...], plan.kernels)
        works = [described["work"] for described in plan.to_dict()["kernels"]]
        profiles = plan.profile(exact=exact).launches
        parts = (Part(n, works[n], kernel, profiles[n]) for n, kernel in enumerate(kernels))
        if len(kernels) == 1:
            label = f"{plan.template} on {plan.target}"
        else:
            label = f"{units.count(len(kernels), 'kernel')} on {plan.target}"
            label += f", the last {template}" if template else ""
        label += f", with {', '.join(tiling)}" * bool(tiling)
        return cls(label + f", without {', '.join(disabled)}" * bool(disabled), plan, tuple(parts))

    @cached_property
    def call(self) -> str:
        """The operator and its arrays, as the plan prints them."""
        return str(self.plan).partition(f" on {self.plan.target} -> ")[0]

    @cached_property
    def profile(self) -> Profile:
        return Profile.chain(part.profile for part in self.parts)

    @property
    def longest_first(self) -> list[Part]:
        return sorted(self.parts, key=lambda part: -part.profile.time_us)

    @cached_property
    def bottleneck(self) -> Bottleneck:
        """The largest cost: all the launches, or one unit in all the kernels that it limits."""
        if not self.parts:
            return Bottleneck(None, 0, "There is nothing to launch.")
        if len(self.parts) == 1:
            return self.parts[0].bottleneck
        total_us, launch_us = self.profile.time_us, self.profile.launch_us
        costs_us: dict[str | None, dict[int, float]] = defaultdict(dict)
        for part in self.parts:
            costs_us[part.limit.unit][part.number] = part.limit.time_us
        unit = _largest({unit: sum(by_kernel.values()) for unit, by_kernel in costs_us.items()})
        cost_us, worst = sum(costs_us[unit].values()), self.parts[_largest(costs_us[unit])]
        launches = f"{len(self.parts):,} launches take {units.share(launch_us, total_us)} of the time."
        if launch_us >= cost_us:
            advice = "Fewer kernels, or more work in each, would help."
            return Bottleneck("Launch", launch_us, f"Bound by the launches. The {launches} {advice}")
        explanation = (
            f"The largest cost is {unit or 'waiting'}: {units.share(cost_us, total_us)} of the time, in "
            f"{units.count(len(costs_us[unit]), 'kernel')}. Kernel {worst.number}: {worst.limit.explanation}"
        )
        aside = f" The {launches}" if launch_us >= _MANY_LAUNCHES * total_us else ""
        return Bottleneck(unit, cost_us, explanation + aside)

    @property
    def caveats(self) -> list[str]:
        """Its kernels', the weightiest first. One that is not of them all says how much it is about."""
        times_us: dict[str, list[float]] = defaultdict(list)
        for part in self.parts:
            for caveat in _caveats(part.profile):
                times_us[caveat].append(part.profile.time_us)
        sentences = []
        for caveat, times in sorted(times_us.items(), key=lambda item: -sum(item[1])):
            share = units.share(sum(times), self.profile.time_us)
            scope = f"In {units.count(len(times), 'kernel')}, with {share} of the time: "
            sentences.append(caveat if len(times) == len(self.parts) else scope + caveat)
        return sentences

    def to_dict(self) -> dict[str, object]:
        return {
            **_figures(self.profile, self.bottleneck),
            "kernels": [_figures(part.profile, part.bottleneck) for part in self.parts],
            "plan": self.plan.to_dict(),
        }


def busy_times_us(profile: Profile) -> dict[str, float]:
    """For each of `UNITS` that does anything."""
    busy = {"Launch": profile.launch_us, **profile.bandwidths, **profile.pipes}
    return {unit: busy[unit] for unit in UNITS if busy.get(unit)}


def _caveats(profile: Profile) -> list[str]:
    """Why its figures deserve less trust than the model's usual ones, a sentence each."""
    sampled = [] if profile.is_exact else ["Extrapolated from a sample; --exact models every instruction."]
    return [*profile.caveats, *sampled]


def _figures(profile: Profile, bottleneck: Bottleneck) -> dict[str, object]:
    return {
        "time_us": profile.time_us,
        "launch_us": profile.launch_us,
        "bottleneck": bottleneck._asdict(),
        "bandwidths": dict(profile.bandwidths),
        "pipes": dict(profile.pipes),
        "traffic": dict(profile.traffic),
        "l2": profile.l2._asdict(),
        "instructions": dict(profile.instructions),
        "is_exact": profile.is_exact,
        "caveats": _caveats(profile),
    }


def _plain(unit: str) -> str:
    """Without the kind of core, which the pipes of a mixed launch have."""
    return unit.rpartition(".")[2]


def _largest(values: Mapping[Key, float]) -> Key:
    return max(values, key=values.__getitem__)


def path_name(path: str) -> str:
    """A key of `Profile.traffic`, in words."""
    return " to ".join(path.upper().split("_TO_"))
