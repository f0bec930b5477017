"""Polynomial approximations, derived from Taylor series in exact arithmetic."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache

from tilewright.cpu.builder import Value


@cache
def economised(taylor: Callable[[int], Fraction], low: float, high: float, degree: int) -> list[float]:
    """Coefficients, constant first, of a near-minimax polynomial on [low, high].

    Each surplus term is cancelled with a Chebyshev polynomial, which changes the sum the least.
    """
    scale = 2 / (Fraction(high) - Fraction(low))
    shift = -1 - Fraction(low) * scale
    terms = max(18, 2 * degree + 6)  # by then each series here has converged
    chebyshev = [[Fraction(1)], [shift, scale]]
    while len(chebyshev) < terms:
        older, last = chebyshev[-2:]
        columns = itertools.zip_longest([Fraction(0), *last], last, older, fillvalue=Fraction(0))
        chebyshev.append([2 * (scale * raised + shift * same) - old for raised, same, old in columns])
    series = [taylor(power) for power in range(terms)]
    for top in reversed(chebyshev[degree + 1 :]):
        multiple = series[-1] / top[-1]
        series = [mine - multiple * theirs for mine, theirs in zip(series[:-1], top, strict=False)]
    return [float(coefficient) for coefficient in series]


def horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.builder.const(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def in_pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last are short, so that their small multiples are exact."""
    pieces = []
    for piece in range(1, count):
        pieces.append(round(number * 2 ** (bits * piece)) / 2 ** (bits * piece))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]
