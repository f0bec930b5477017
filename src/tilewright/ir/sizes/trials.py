"""Running the compiler at one value of each dimension, and learning for which others the outcome holds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from tilewright.ir.sizes.evaluation import compiled, dims_of, substituted
from tilewright.ir.sizes.expressions import Atom, Dim, Interval, Judge, Size, judge

T = TypeVar("T")

# What `reused` has computed, by its arguments.
Memo: TypeAlias = dict[Hashable, list[tuple["Region", Any]]]

# Code that needs the very number leaves a region for each size. Only the latest so many are kept.
MAX_REGIONS = 32
_TYPICAL_LIMIT = 4096  # the middle of a range that is open at the top is taken as if it ended here


class Limits(NamedTuple):
    dim: Dim
    low: int
    high: int

    def __str__(self) -> str:
        return (
            f"{self.dim} = {self.low}"
            if self.low == self.high
            else f"{self.low} <= {self.dim} <= {self.high}"
        )


class Condition(NamedTuple):
    size: int
    relation: str  # to 0: ">=", "==" or "!="

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"


@dataclass(frozen=True)
class Region:
    """The sizes that something is right for. A condition may rely on those before it, as a divisor does."""

    limits: tuple[Limits, ...] = ()
    conditions: tuple[Condition, ...] = ()

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(limits.dim for limits in self.limits)

    @property
    def points(self) -> dict[Dim, int]:
        """The dimensions that have one value only."""
        return {dim: low for dim, low, high in self.limits if low == high}

    def holds(self, sizes: tuple[int, ...]) -> bool:
        """`sizes` has a value for each of `dims`."""
        for size, (_, low, high) in zip(sizes, self.limits, strict=True):
            if not low <= size <= high:
                return False
        return all(test(evaluate(*sizes), 0) for evaluate, test in self._tests) if self.conditions else True

    @cached_property
    def _tests(self) -> list[tuple[Callable[..., int], Callable[[int, int], bool]]]:
        tests = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}
        return [(compiled(size, self.dims), tests[relation]) for size, relation in self.conditions]

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self.limits, self.conditions)

    def __str__(self) -> str:
        return ", ".join(map(str, (*self.limits, *self.conditions)))


class Trial(Judge):
    """Inside `with Trial(...)`, questions about sizes get the answers that `values` give.

    `region` starts as `within`, and narrows to where those answers hold. While `is_strict`, which is for
    users' code, nothing is estimated, and a request for a very number is an error.
    """

    def __init__(
        self, values: Mapping[Dim, int], within: Region, *, is_strict: bool = False, memo: Memo | None = None
    ) -> None:
        self.values = values
        self.is_strict = is_strict
        self.memo = {} if memo is None else memo
        self._intervals = {dim: (low, high) for dim, low, high in within.limits}
        self._conditions: dict[Condition, None] = {}
        self._floors: dict[int, int] = {}  # what the conditions say of sizes that have no constant term
        self._bounds: dict[int, Interval] = {}
        self._atom_bounds: dict[Atom, Interval] = {}
        self._typical: dict[Size, int] = {}
        for condition in within.conditions:
            self._add(condition)

    def __enter__(self) -> Trial:
        self._token = judge.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        judge.reset(self._token)

    @property
    def region(self) -> Region:
        return Region(tuple(Limits(dim, *x) for dim, x in self._intervals.items()), tuple(self._conditions))

    def narrow(self, dim: Dim, low: int, high: int) -> None:
        before = self._intervals[dim]
        self._intervals[dim] = max(before[0], low), min(before[1], high)
        if self._intervals[dim] != before:
            self._forget_bounds()

    def require(self, size: int, relation: str) -> None:
        """What is linear in one dimension moves that one's limits, if it can."""
        if not isinstance(size, Size):
            return
        (dim, *others), offset = size.dims, size.terms.get((), 0)
        scale = size.terms.get((dim,), 0)
        if others or size.terms.keys() - {()} != {(dim,)}:
            self._add(Condition(size, relation))
            return
        low, high = self._intervals[dim]
        root, is_exact = -offset // scale, offset % scale == 0
        if relation == "==":
            self.narrow(dim, root, root)
        elif relation == ">=":
            self.narrow(dim, *((root + (not is_exact), high) if scale > 0 else (low, root)))
        elif is_exact and low < root < high:
            self._add(Condition(Size.of(dim) - root, relation))
        elif is_exact:
            self.narrow(dim, low + (root == low), high - (root == high))

    def _add(self, condition: Condition) -> None:
        self._conditions[condition] = None
        if condition.relation == ">=" and isinstance(size := condition.size, Size):
            varying = size - (constant := size.terms.get((), 0))
            self._floors[varying] = max(-constant, self._floors.get(varying, -constant))
            self._forget_bounds()

    def interval(self, dim: Dim) -> Interval:
        return self._intervals.get(dim) or super().interval(dim)

    def bounds(self, size: int) -> Interval:
        if (known := self._bounds.get(size)) is None:
            known = self._bounds[size] = self._tightened(size, *super().bounds(size))
        return known

    def _bounds_of(self, atom: Atom) -> Interval:
        if (known := self._atom_bounds.get(atom)) is None:
            known = self._atom_bounds[atom] = self._tightened(Size.of(atom), *super()._bounds_of(atom))
        return known

    def _forget_bounds(self) -> None:
        self._bounds.clear()
        self._atom_bounds.clear()
        self._typical.clear()

    def _tightened(self, size: int, low: int, high: int) -> Interval:
        """Once `n // 2 > 1` has been answered, it is sure to hold."""
        if not self._floors or not isinstance(size, Size):
            return low, high
        varying = size - (constant := size.terms.get((), 0))
        least, most = self._floors.get(varying, low - constant), -self._floors.get(-varying, constant - high)
        return max(low, least + constant), min(high, most + constant)

    def is_nonnegative(self, size: Size) -> bool:
        answer: bool = substituted(size, self.values) >= 0
        self.require(size if answer else -size - 1, ">=")
        return answer

    def is_zero(self, size: Size) -> bool:
        answer: bool = substituted(size, self.values) == 0
        self.require(size, "==" if answer else "!=")
        return answer

    def value(self, size: Size) -> int:
        if self.is_strict:
            raise self.lacks(size)
        self.require(size - (value := substituted(size, self.values)), "==")
        return value

    def typical(self, size: Size) -> int:
        """It does not depend on `values`, so a range's choices do not depend on which size came first."""
        if size not in self._typical:
            self._typical[size] = self._at_the_middle(size)
        return self._typical[size]

    def _at_the_middle(self, size: Size) -> int:
        ranges = ((dim, *self._intervals[dim]) for dim in size.dims)
        middles = {x: math.isqrt(low * min(high, max(4 * low, _TYPICAL_LIMIT))) for x, low, high in ranges}
        try:
            return substituted(size, middles)
        except ZeroDivisionError:  # the middle breaks a condition
            return substituted(size, self.values)

    def estimate(self, size: Size) -> float:
        return float(operator.index(size) if self.is_strict else self.typical(size))


def _trial() -> Trial | None:
    return current if isinstance(current := judge.get(), Trial) else None


def assume(region: Region) -> None:
    """Narrow the trial to where something that was computed in another one holds."""
    if trial := _trial():
        for limits in region.limits:
            trial.narrow(*limits)
        for condition in region.conditions:
            trial.require(*condition)


def holds(region: Region) -> bool:
    """Whether the trial's own sizes are in it."""
    return region.holds(sample(tuple(map(Size.of, region.dims))))


def learnt() -> Region:
    """The sizes for which all that the trial has been told so far holds."""
    return trial.region if (trial := _trial()) else Region()


def sample(value: T) -> T:
    """The value at the trial's own sizes. What is learnt from it holds for those alone."""
    trial = _trial()
    return substituted(value, trial.values) if trial and trial.values else value


def representative(value: T) -> T:
    """The value at the typical sizes, or at the trial's own if those would break a condition."""
    if not ((trial := _trial()) and trial.values):
        return value
    region = trial.region
    middles = {dim: trial.typical(Size.of(dim)) for dim in region.dims}
    return substituted(value, middles if region.holds(tuple(middles.values())) else trial.values)


def spread(value: T) -> list[T]:
    """The value at the top of the ranges, in their middle and at their bottom, by which to rank choices.

    One that has no dimensions comes once. Ends that break a condition are left out. The top of a very wide
    range is not taken at its word.
    """
    if not ((trial := _trial()) and dims_of(value)):
        return [value]
    region = trial.region
    top = {x.dim: min(x.high, 4 * trial.typical(Size.of(x.dim))) for x in region.limits}
    bottom = {x.dim: x.low for x in region.limits}
    ends = [[substituted(value, x)] if region.holds(tuple(x.values())) else [] for x in (top, bottom)]
    return [*ends[0], representative(value), *ends[1]]


def pinned(value: T) -> T:
    """The value at the trial's own sizes, to which the trial shrinks."""
    if not ((trial := _trial()) and trial.values and (dims := dims_of(value))):
        return value
    for dim in dims:
        trial.narrow(dim, trial.values[dim], trial.values[dim])
    return sample(value)


def reused(function: Callable[..., T], *arguments: Hashable) -> T:
    """`function(*arguments)`, or what an earlier trial with the same memo got, if that holds in this one.

    A plain cache would hand back the result without the conditions that it came with.
    """
    if (trial := _trial()) is None:
        return function(*arguments)
    results = trial.memo.setdefault((function.__name__, *arguments), [])
    found = next((x for x in results if x[0].holds(tuple(map(trial.values.__getitem__, x[0].dims)))), None)
    if found is None:
        own = Region(tuple(Limits(dim, *trial.interval(dim)) for dim in dims_of(arguments)))
        with Trial(trial.values, own, memo=trial.memo) as inner:
            result = function(*arguments)
        results[:] = (found := (inner.region, result)), *results[:MAX_REGIONS]
    assume(found[0])
    return cast(T, found[1])
