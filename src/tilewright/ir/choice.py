"""Choosing among the templates for a step, and keeping what is needed to explain the choice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewright.ir.errors import ArgumentError, UnsupportedError

T = TypeVar("T")


class Ineligible(Exception):
    """Raised by a template that cannot take the work. The message is the reason, in a few words."""


@dataclass(frozen=True)
class Ranking(Generic[T]):
    """What a planned template costs. `wording` spells the figure, as in "modelled at {} us"."""

    cost: Callable[[T], float]
    wording: str


@dataclass(frozen=True)
class Choice(Generic[T]):
    template: str
    planned: T
    others: tuple[str, ...]
    refusals: Mapping[str, str]  # of the templates that are not eligible
    costs: Mapping[str, float]  # of those that were planned and ranked
    wording: str
    was_forced: bool

    @property
    def declined(self) -> dict[str, str]:
        return {name: self.refusals.get(name) or self._why_not(name) for name in self.others}

    def _why_not(self, name: str) -> str:
        winner = self.template
        if self.was_forced:
            return f"{winner} was forced"
        if name not in self.costs:
            return f"not tried: templates go from the least work to the most, and {winner} is eligible"
        mine, least = self.costs[name], self.costs[winner]
        if mine == least:
            return (
                f"{self.wording.format(f'{mine:.2f}')} too, and a tie goes to {winner}, which is listed first"
            )
        digits = next((n for n in range(2, 17) if f"{mine:.{n}f}" != f"{least:.{n}f}"), 17)
        return f"{self.wording.format(f'{mine:.{digits}f}')}, against {least:.{digits}f}"


def choose_template(
    templates: Mapping[str, Callable[[], T]], forced: str | None, ranking: Ranking[T] | None = None
) -> Choice[T]:
    """The forced template, or else the cheapest that is eligible.

    Without a ranking, the templates are listed cheapest first, and those after the winner are not planned.
    """
    if forced is not None and forced not in templates:
        raise ArgumentError(f"template={forced!r} is not one of this work's: {', '.join(templates)}")
    planned, refusals = {}, {}
    for name in templates if forced is None else [forced]:
        try:
            planned[name] = templates[name]()
        except Ineligible as reason:
            if forced is not None:
                raise ArgumentError(f"template={forced!r} is not eligible: {reason}") from None
            refusals[name] = str(reason)
        if planned and ranking is None:
            break
    if not planned:
        raise UnsupportedError("no template takes this work: " + "; ".join(map(": ".join, refusals.items())))
    costs = {name: ranking.cost(x) for name, x in planned.items()} if ranking and len(planned) > 1 else {}
    winner = min(planned, key=lambda name: costs.get(name, 0))
    others = tuple(name for name in templates if name != winner)
    wording = ranking.wording if ranking else ""
    return Choice(winner, planned[winner], others, refusals, costs, wording, forced is not None)
