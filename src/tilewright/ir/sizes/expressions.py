"""Integer polynomials of named dimensions, in a normal form, and their bounds."""

from __future__ import annotations

import keyword
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tilewright.ir.errors import ArgumentError, ArgumentTypeError, TraceError

MAX_DIM = 2**31 - 1

Interval: TypeAlias = tuple[int, int]  # both ends belong to it


class SizeNeeded(TraceError):
    """Code has asked for the value of a size that is not known yet."""


class Dim(NamedTuple):
    name: str
    min: int
    max: int

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Call:
    """What a polynomial cannot say: "//", "%", "min" or "max". Equal calls are one object."""

    function: str
    arguments: tuple[int, int]
    dims: frozenset[Dim] = field(repr=False)

    def __str__(self) -> str:
        if self.function.isalpha():
            return f"{self.function}({', '.join(map(str, self.arguments))})"
        left, right = (x if str(x).isalnum() else f"({x})" for x in self.arguments)
        return f"({left} {self.function} {right})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _call, (self.function, *self.arguments)


Atom: TypeAlias = Dim | Call
Terms: TypeAlias = Mapping[tuple[Atom, ...], int]  # a coefficient for each product of atoms

_calls: WeakValueDictionary[Hashable, Call] = WeakValueDictionary()


def _call(function: str, left: int, right: int) -> Call:
    dims = frozenset().union(*(x.dims for x in (left, right) if isinstance(x, Size)))
    return _calls.setdefault((function, left, right), Call(function, (left, right), dims))


class Judge:
    """Answers questions about sizes. This one, outside any trial, knows the declared ranges only."""

    def interval(self, dim: Dim) -> Interval:
        return dim.min, dim.max

    def bounds(self, size: int) -> Interval:
        if not isinstance(size, Size):
            return size, size
        low, high = self._sum_of_bounds(size.terms)
        if low < 0 < high and any(len(atoms) > 1 for atoms in size.terms):
            # n * m - n looks negative term by term, but not when both are counted from their least values.
            least = {atom: self._bounds_of(atom)[0] for atoms in size.terms for atom in atoms}
            shifted = _terms(size.mapped(lambda atom: Size.of(atom) + least[atom]))
            if all(c >= 0 for atoms, c in shifted.items() if atoms):
                low = shifted.get((), 0)
            elif all(c <= 0 for atoms, c in shifted.items() if atoms):
                high = shifted.get((), 0)
        return low, high

    def _sum_of_bounds(self, terms: Terms) -> Interval:
        low = high = 0
        for atoms, coefficient in terms.items():
            least = most = coefficient
            for atom in atoms:
                corners = [x * y for x in (least, most) for y in self._bounds_of(atom)]
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    def _bounds_of(self, atom: Atom) -> Interval:
        if isinstance(atom, Dim):
            return self.interval(atom)
        left, (least, most) = map(self.bounds, atom.arguments)
        if atom.function == "%":
            return 0, min(most - 1, left[1]) if left[0] >= 0 else most - 1
        least = max(least, 1) if atom.function == "//" else least
        corners = [FUNCTIONS[atom.function](x, y) for x in left for y in (least, most)]
        return min(corners), max(corners)

    def is_nonnegative(self, size: Size) -> bool:
        """For a size that its bounds do not settle."""
        raise self.lacks(size)

    def is_zero(self, size: Size) -> bool:
        """Likewise. Outside a trial, sizes are equal if they are written alike."""
        return False

    def value(self, size: Size) -> int:
        raise self.lacks(size)

    def typical(self, size: Size) -> int:
        raise self.lacks(size)

    def estimate(self, size: Size) -> float:
        raise self.lacks(size)

    def lacks(self, size: Size) -> SizeNeeded:
        names = " and ".join(sorted(dim.name for dim in size.dims))
        return SizeNeeded(
            f"this needs the very value of {names}, which a plan with named dimensions learns only when it "
            "is called. Use whole-array operations, or plan for a fixed size."
        )


judge: ContextVar[Judge] = ContextVar("judge", default=Judge())  # noqa: B039 (it has no state)


def _operation(exact: Callable[[int, int], Any], estimated: Callable[[Any, Any], Any]) -> Any:
    """A method for `size op other`, and one for `other op size`."""

    def apply(left: Any, right: Any) -> Any:
        if type(left) in _EXACT and type(right) in _EXACT:
            return exact(left, right)
        if isinstance(left, _INTEGERS) and isinstance(right, _INTEGERS):
            return exact(*(x if type(x) is Size else int(x) for x in (left, right)))
        if isinstance(left, float | np.floating) or isinstance(right, float | np.floating):
            return estimated(*(float(x) if type(x) is Size else x for x in (left, right)))
        return NotImplemented

    return apply, lambda right, left: apply(left, right)


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _normal(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> int:
    """The sum, which is a plain integer if it has no dimension."""
    sums: dict[tuple[Atom, ...], int] = {}
    for atoms, coefficient in terms:
        sums[atoms] = sums.get(atoms, 0) + coefficient
    sums = {atoms: coefficient for atoms, coefficient in sums.items() if coefficient}
    return Size(sums) if any(sums) else sums.get((), 0)


# A model's layers ask for the same few sums and products again and again. None of them depends on the judge.
_remembered = lru_cache(maxsize=4096, typed=True)


@_remembered
def _add(left: int, right: int) -> int:
    return _normal([*_terms(left).items(), *_terms(right).items()])


@_remembered
def _subtract(left: int, right: int) -> int:
    return _normal([*_terms(left).items(), *((atoms, -c) for atoms, c in _terms(right).items())])


@_remembered
def _multiply(left: int, right: int) -> int:
    pairs = ((a + b, x * y) for a, x in _terms(left).items() for b, y in _terms(right).items())
    return _normal((tuple(sorted(atoms, key=hash)) if len(atoms) > 1 else atoms, c) for atoms, c in pairs)


@_remembered
def _split(dividend: int, divisor: int) -> tuple[int, int]:
    """A multiple of the divisor that the dividend plainly holds, and the rest."""
    if len(terms := _terms(divisor)) == 1:
        quotient = _normal(_quotients(dividend, *next(iter(terms.items()))))
        return quotient, dividend - quotient * divisor
    # Long division: each round trades the rest's highest multiple of the leading term for lower terms.
    quotient, rest, leading = 0, dividend, max(terms.items(), key=_term_order)
    while found := _quotients(rest, *leading):
        step = _normal([max(found, key=_term_order)])
        quotient, rest = quotient + step, rest - step * divisor
    return (0, dividend) if isinstance(rest, Size) else (quotient, rest)


def _quotients(dividend: int, factors: tuple[Atom, ...], scale: int) -> list[tuple[tuple[Atom, ...], int]]:
    """Of those terms that are multiples of this one."""
    found = []
    for atoms, coefficient in _terms(dividend).items():
        if coefficient % scale == 0 and all(atoms.count(x) >= factors.count(x) for x in factors):
            rest = list(atoms)
            for factor in factors:
                rest.remove(factor)
            found.append((tuple(rest), coefficient // scale))
    return found


def _term_order(term: tuple[tuple[Atom, ...], int]) -> tuple[int, list[str]]:
    return len(term[0]), sorted(map(str, term[0]))


def _divmod(dividend: int, divisor: int) -> tuple[int, int]:
    if divisor <= 0:
        if divisor == 0:
            raise ZeroDivisionError("a size is divided by zero")
        quotient, remainder = divmod(-dividend, -divisor)
        return quotient, -remainder
    quotient, rest = _split(dividend, divisor)
    if not isinstance(rest, Size) and not isinstance(divisor, Size):
        return quotient + rest // divisor, rest % divisor
    if at_most(0, rest) and at_most(rest + 1, divisor):
        return quotient, rest
    common = math.gcd(*_terms(rest).values(), *_terms(divisor).values())
    rest, divisor = (_normal((atoms, c // common) for atoms, c in _terms(x).items()) for x in (rest, divisor))
    whole, part = (Size.of(_call(function, rest, divisor)) for function in ("//", "%"))
    low, high = judge.get().bounds(whole)
    if low == high:
        return quotient + low, common * (rest - low * divisor)
    return quotient + whole, common * part


def _is_at_least(left: int, right: int) -> bool:
    difference = left - right
    low, high = judge.get().bounds(difference)
    return low >= 0 or (isinstance(difference, Size) and high >= 0 and judge.get().is_nonnegative(difference))


def _is_equal(left: int, right: int) -> bool:
    if left is right or _terms(left) == _terms(right):
        return True
    difference = left - right
    low, high = judge.get().bounds(difference)
    return (
        isinstance(difference, Size) and low <= 0 <= high and (low == high or judge.get().is_zero(difference))
    )


def _power(base: int, exponent: int) -> float:
    if isinstance(exponent, Size) or exponent < 0:
        return float(float(base) ** float(exponent))
    return math.prod([base] * exponent)


# To the type checker it is an integer. A real subclass of int would let C code read it without a trace.
class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """A polynomial that is no constant."""

    __slots__ = ("_hash", "dims", "terms")
    __array_priority__ = 1.0  # so that NumPy's integers leave the arithmetic to it

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.dims: frozenset[Dim] = frozenset(
            dim
            for atoms in terms
            for x in atoms
            for dim in ((x,) if type(x) is Dim else x.dims)  # type: ignore[union-attr]
        )
        # A collision would make a mere look-up ask a question, and integers collide by rule: -1 with -2, and
        # any two that differ by a multiple of 2**61 - 1. Their digits do not.
        self._hash = hash(frozenset([(atoms, hex(coefficient)) for atoms, coefficient in terms.items()]))

    @staticmethod
    @_remembered
    def of(atom: Atom) -> Size:
        return Size({(atom,): 1})

    def mapped(self, value_of: Callable[[Atom], int]) -> int:
        return sum(math.prod(map(value_of, atoms), start=c) for atoms, c in self.terms.items())

    __add__, __radd__ = _operation(_add, operator.add)
    __sub__, __rsub__ = _operation(_subtract, operator.sub)
    __mul__, __rmul__ = _operation(_multiply, operator.mul)
    __divmod__, __rdivmod__ = _operation(_divmod, divmod)
    __floordiv__, __rfloordiv__ = _operation(lambda x, y: _divmod(x, y)[0], operator.floordiv)
    __mod__, __rmod__ = _operation(lambda x, y: _divmod(x, y)[1], operator.mod)
    __truediv__, __rtruediv__ = _operation(lambda x, y: float(x) / float(y), operator.truediv)
    __pow__, __rpow__ = _operation(_power, operator.pow)
    __ge__, __le__ = _operation(_is_at_least, operator.ge)
    __lt__, __gt__ = _operation(lambda x, y: not _is_at_least(x, y), operator.lt)
    __eq__, _ = _operation(_is_equal, operator.eq)

    def __hash__(self) -> int:
        return self._hash

    def __neg__(self) -> int:
        return _subtract(0, self)

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __index__(self) -> int:
        low, high = judge.get().bounds(self)
        return low if low == high else judge.get().value(self)

    def __float__(self) -> float:
        return judge.get().estimate(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Atoms are ordered by their hashes, which differ from process to process."""
        return from_terms, (list(self.terms.items()),)

    def __repr__(self) -> str:
        return self.spelt(str)

    def spelt(self, spell: Callable[[Atom], str]) -> str:
        """As Python or C, given how to write its atoms."""
        terms = [(sorted(map(spell, atoms)), c) for atoms, c in self.terms.items()]
        text = ""
        for factors, c in sorted(terms, key=lambda term: (term[1] < 0, -len(term[0]), term[0])):
            product = " * ".join([str(abs(c))] * (abs(c) != 1 or not factors) + factors)
            text += (f" {'+-'[c < 0]} " if text else "-" * (c < 0)) + product
        return text


_EXACT = frozenset({int, Size})
_INTEGERS = (int, Size, np.integer)


def from_terms(terms: Iterable[tuple[Iterable[Atom], int]]) -> int:
    return _normal((tuple(sorted(atoms, key=hash)), coefficient) for atoms, coefficient in terms)


def dim(name: str, max: int = MAX_DIM, min: int = 1) -> int:
    """A named size from `min` to `max`, for `tw.spec`. In a call, one name is one value."""
    if (
        not isinstance(name, str)
        or not (name.isascii() and name.isidentifier())
        or keyword.iskeyword(name)
        or name in FUNCTIONS
    ):
        raise ArgumentError(f"a dimension's name must be one that a variable could have, not {name!r}")
    try:
        low, high = operator.index(min), operator.index(max)
    except TypeError:
        raise ArgumentTypeError(f"min and max of {name} must be integers, not {min!r} and {max!r}") from None
    if not 0 <= low <= high <= MAX_DIM:
        raise ArgumentError(f"{name} runs from min={low} to max={high}, and must lie within 0 to {MAX_DIM}")
    return Size.of(Dim(name, low, high))


def minimum(left: int, right: int) -> int:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else Size.of(_call("min", left, right))


def maximum(left: int, right: int) -> int:
    if at_most(right, left):
        return left
    return right if at_most(left, right) else Size.of(_call("max", left, right))


FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}


def typical(size: int) -> int:
    """A value from the middle of its range, by which to rank choices that are all right."""
    return judge.get().typical(size) if isinstance(size, Size) else size


def lowest(size: int) -> int:
    """A number that the size never falls below."""
    return judge.get().bounds(size)[0] if isinstance(size, Size) else size


def highest(size: int) -> int:
    """A number that the size never exceeds, by which to make room for it."""
    return judge.get().bounds(size)[1] if isinstance(size, Size) else size


def at_most(left: int, right: int) -> bool:
    """Whether left <= right is sure to hold."""
    return lowest(right - left) >= 0


def divides(divisor: int, dividend: int) -> bool:
    """Whether the division is sure to leave nothing."""
    if isinstance(divisor, Size) or isinstance(dividend, Size):
        return same(_split(dividend, divisor)[1], 0)
    return dividend % divisor == 0


def same(left: Hashable, right: Hashable) -> bool:
    """Whether two sizes, or tuples of them, are sure to be equal."""
    return hash(left) == hash(right) and left == right
