"""Scalar arguments as run-time values.

Arithmetic among scalars is recorded, and replayed by Python on each call, so it means exactly what it did
in the function. A scalar whose very value is needed (as an axis, in a branch) is *pinned*: the trace then
holds for that value only.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.program import Scalar


class PinnedScalarChanged(ArgumentError):
    """A trace met another value of a scalar argument on which its structure depends."""

    def __init__(self, message: str, positions: frozenset[int] = frozenset()) -> None:
        super().__init__(message)
        self.positions = positions


class Tape:
    """Scalar values in the order of their making: the arguments, then what was computed from them."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._arguments = tuple(arguments)
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...], Symbol]] = []
        self._exports: list[tuple[int, Callable[[Any], Scalar]]] = []
        self._pinned: set[int] = set()
        self.symbols = [Symbol(self, i, value, frozenset([i])) for i, value in enumerate(arguments)]

    def apply(self, function: Callable[..., Any], *operands: Any) -> "Symbol":
        value = function(*(x.value if type(x) is Symbol else x for x in operands))
        sources = frozenset().union(*(x.sources for x in operands if type(x) is Symbol))
        result = Symbol(self, len(self._arguments) + len(self._steps), value, sources)
        self._steps.append((function, operands, result))
        return result

    def pin(self, symbol: "Symbol") -> Any:
        self._pinned |= symbol.sources
        return symbol.value

    def export(self, symbol: "Symbol", dtype: DType) -> int:
        """The number by which kernels know this scalar, converted to `dtype`."""
        entry = symbol.position, float if dtype in FLOATS else _IntegerOf(dtype)
        if entry not in self._exports:
            self._exports.append(entry)
        return self._exports.index(entry)

    def replay(self, arguments: Sequence[Any]) -> list[Scalar]:
        """The exported scalars of a call with these arguments."""
        for position in self._pinned:
            traced, given = self._arguments[position], arguments[position]
            if repr(given) != repr(traced):
                raise PinnedScalarChanged(
                    f"the scalar argument {traced!r} shaped this plan, so it cannot become {given!r}",
                    frozenset(self._pinned),
                )
        values = list(arguments)
        for function, operands, result in self._steps:
            values.append(function(*(values[x.position] if type(x) is Symbol else x for x in operands)))
            if type(values[-1]) is not type(result.value):  # as from 2**1 to 2**-1, which promote differently
                raise PinnedScalarChanged(
                    f"a scalar that was {result.value!r} in this plan cannot become {values[-1]!r}",
                    result.sources,
                )
        try:
            return [convert(values[position]) for position, convert in self._exports]
        except ArgumentError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise ArgumentTypeError(
                f"scalar arguments must be real numbers, not {arguments}: {error}"
            ) from None


@dataclass(frozen=True)
class _IntegerOf:
    dtype: DType

    def __call__(self, value: Any) -> int:
        return checked_integer(int(value), self.dtype)


def checked_integer(number: int, dtype: DType) -> int:
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise ArgumentError(f"the integer {number} is out of bounds for {dtype}")
    return number


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


class TracedArray:
    """The base of `Tracer`, to which a symbol leaves every operation between the two."""


def _is_traced_array(value: object) -> bool:
    return isinstance(value, TracedArray)


class Symbol:
    """Stands in for a number. `value` is what it is in the call being traced."""

    def __init__(self, tape: Tape, position: int, value: Any, sources: frozenset[int]) -> None:
        self.tape = tape
        self.position = position
        self.value = value
        self.sources = sources

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(axis, int)` holds. A real subclass of int would let C code read it unpinned."""
        return type(self.value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if any(map(_is_traced_array, (*operands, *options.get("out", ())))):
            return NotImplemented
        if method == "__call__" and ufunc.nout == 1 and not options and all(map(is_number, operands)):
            return self.tape.apply(ufunc, *operands)
        return getattr(ufunc, method)(*map(pinned, operands), **options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        """Among ordinary arrays a scalar must be itself again, or it would promote as an array does."""
        if any(issubclass(kind, TracedArray) for kind in types):
            return NotImplemented
        plain = {name: pinned(value) for name, value in kwargs.items()}
        return inspect.unwrap(function)(*map(pinned, args), **plain)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(pinned(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(pinned(self), name)

    def __repr__(self) -> str:
        return repr(pinned(self))


def pinned(value: Any) -> Any:
    """A symbol's own value, on which the trace depends from now on. Anything else is returned as it is."""
    return value.tape.pin(value) if type(value) is Symbol else value


def _recorded(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        ordered = operands[::-1] if reflected else operands
        if all(map(is_number, operands)):
            return operands[0].tape.apply(function, *ordered)
        return NotImplemented if _is_traced_array(operands[1]) else function(*map(pinned, ordered))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return NotImplemented if any(map(_is_traced_array, operands)) else function(*map(pinned, operands))

    return method


def _define_operators() -> None:
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    ):
        function = getattr(operator, f"__{name}__")
        setattr(Symbol, f"__{name}__", _recorded(function))
        setattr(Symbol, f"__r{name}__", _recorded(function, reflected=True))
    for name in ("neg", "pos", "abs", "invert"):
        setattr(Symbol, f"__{name}__", _recorded(getattr(operator, name)))
    comparisons = (getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne"))
    conversions = (bool, int, float, str, hash, round, format, divmod, operator.index, math.floor, math.ceil)
    for function in (*comparisons, *conversions):
        setattr(Symbol, f"__{function.__name__}__", _pinning(function))


_define_operators()
