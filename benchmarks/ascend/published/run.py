"""One published measurement."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import tilewright.ascend as asc

CHIPS = {"a2": asc.ASCEND910B, "950": asc.ASCEND950}


class Run(NamedTuple):
    name: str
    """The family, the chip, and the source's own number for the case."""
    description: str
    launch: Callable[[asc.Chip], asc.Launch]
    time_us: float | None
    """None if only the time of pipe V is published."""
    pipes_us: Mapping[str, float] = {}
    is_like_ours: bool = True
    """False if its time includes something that our kernels do not have. Only its pipes are then fitted."""

    @property
    def family(self) -> str:
        return self.name.split("-")[0]

    @property
    def chip(self) -> asc.Chip:
        return CHIPS[self.name.split("-")[1]]

    @property
    def published_us(self) -> float:
        return self.time_us or self.pipes_us["V"]

    def modelled_us(self, profile: asc.Profile) -> float:
        return profile.time_us if self.time_us else profile.pipes["V"]


def describe(head: str, options: Mapping[str, object]) -> str:
    return ", ".join([head, *(name if x is True else f"{name} {x}" for name, x in options.items())])
