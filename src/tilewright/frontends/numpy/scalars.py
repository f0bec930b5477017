"""Numbers as run-time values.

Arithmetic among them goes on the tape, so on each call it means exactly what it did in the function. A number
whose very value is needed (as an axis, in a branch) is *pinned*: the trace then holds for that value only.
"""

import inspect
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar, overload

import numpy as np

from tilewright.frontends.numpy.tape import Slot, Tape
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.runtime.arrays import NDArray

Number: TypeAlias = int | float | np.number[Any] | np.bool_
T = TypeVar("T")


class Numbers:
    """The run-time numbers of one trace."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.exports: dict[Slot, int] = {}  # those that kernels are given, with their positions
        self.pins: list[Symbol] = []

    def apply(self, function: Callable[..., object], *operands: object) -> "Symbol":
        slot = self.tape.call(function, *(x.slot if type(x) is Symbol else x for x in operands))
        if function in _TYPE_FOLLOWS_VALUE:
            self.tape.require_same("type({})", slot)
        return Symbol(self, slot, frozenset().union(*(x.sources for x in operands if type(x) is Symbol)))

    def pin(self, symbol: "Symbol") -> Number:
        self.tape.require_value(symbol.slot)
        self.pins.append(symbol)
        return symbol.value

    def export(self, symbol: "Symbol", dtype: DType) -> int:
        """The position by which kernels know this number, converted to `dtype`."""
        try:
            if dtype in FLOATS:
                slot = self.tape.read("float({})", symbol.slot)
            else:
                slot = self.tape.call(checked_integer, self.tape.read("int({})", symbol.slot), dtype)
        except ArgumentError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise ArgumentTypeError(
                f"scalar arguments must be real numbers, not {symbol.value!r}: {error}"
            ) from None
        return self.exports.setdefault(slot, len(self.exports))


_TYPE_FOLLOWS_VALUE = (operator.pow, min, max)  # 2**1 and 2**-1 promote differently


def checked_integer(number: int, dtype: DType) -> int:
    if dtype.kind in "iu" and not fits(number, dtype):
        raise ArgumentError(f"the integer {number} is out of bounds for {dtype}")
    return number


def fits(number: int, dtype: DType) -> bool:
    bits = 8 * dtype.itemsize
    return 0 <= number < 1 << bits if dtype.kind == "u" else -1 << bits - 1 <= number < 1 << bits - 1


def is_number(value: object) -> TypeGuard["Number | Symbol"]:
    return isinstance(value, int | float | np.number | np.bool_) and not _is_traced_array(value)


class TracedArray:
    """The base of `Tracer`, to which a symbol leaves every operation between the two."""

    __slots__ = ()


def _is_traced_array(value: object) -> bool:
    return isinstance(value, TracedArray)


class Symbol:
    """Stands in for a number. `sources` are the paths of the arguments and state that it is computed from."""

    def __init__(self, numbers: Numbers, slot: Slot, sources: frozenset[Hashable]) -> None:
        self.numbers = numbers
        self.slot = slot
        self.sources = sources
        self.value: Number = slot.value  # in the call being traced

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(axis, int)` holds. A real subclass of int would let C code read it unpinned."""
        return type(self.value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: Any) -> object:
        if any(map(_is_traced_array, (*operands, *options.get("out", ())))):
            return NotImplemented
        if method == "__call__" and ufunc.nout == 1 and not options and all(map(is_number, operands)):
            return self.numbers.apply(ufunc, *operands)
        return getattr(ufunc, method)(*map(pinned, operands), **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """Among ordinary arrays a scalar must be itself again, or it would promote as an array does."""
        if any(issubclass(kind, TracedArray) for kind in types):
            return NotImplemented
        plain = {name: pinned(value) for name, value in kwargs.items()}
        return inspect.unwrap(function)(*map(pinned, args), **plain)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> NDArray:
        return np.array(pinned(self), dtype)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        # These follow from the type, which is guarded already.
        return getattr(self.value if name in ("dtype", "shape", "ndim", "size") else pinned(self), name)

    def __divmod__(self, divisor: object) -> tuple[object, object]:
        return computed(operator.floordiv, self, divisor), computed(operator.mod, self, divisor)

    def __repr__(self) -> str:
        return repr(pinned(self))

    if TYPE_CHECKING:  # the operators are made below

        def __index__(self) -> int: ...
        def __float__(self) -> float: ...


@overload
def pinned(value: Symbol) -> Number: ...
@overload
def pinned(value: T) -> T: ...
def pinned(value: object) -> object:
    """A symbol's own value, on which the trace depends from now on. Anything else is returned as it is."""
    return value.numbers.pin(value) if type(value) is Symbol else value


def computed(function: Callable[..., T], *operands: object) -> T:
    """A function of numbers, which goes on the tape if one of them is a symbol. It then gives a symbol."""
    symbol = next((x for x in operands if type(x) is Symbol), None)
    return function(*operands) if symbol is None else symbol.numbers.apply(function, *operands)  # type: ignore[return-value]


def _operator(function: Callable[..., object], *, reflected: bool, is_pinned: bool) -> Callable[..., object]:
    def method(*operands: object) -> object:
        ordered = operands[::-1] if reflected else operands
        if any(map(_is_traced_array, operands)):
            return NotImplemented
        if not all(map(is_number, operands)):
            return function(*map(pinned, ordered))
        result = computed(function, *ordered)
        return pinned(result) if is_pinned else result

    return method


def _define_operators() -> None:
    def define(name: str, function: Callable[..., object], *, is_pinned: bool = False) -> None:
        setattr(Symbol, f"__{name}__", _operator(function, reflected=False, is_pinned=is_pinned))

    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
        define(name, function := getattr(operator, f"__{name}__"))
        setattr(Symbol, f"__r{name}__", _operator(function, reflected=True, is_pinned=False))
    for function in (operator.neg, operator.pos, abs, operator.invert, round, math.floor, math.ceil):
        define(function.__name__, function)
    # Only the outcome is pinned, so `if step > warmup` has two traces.
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        define(name, getattr(operator, name), is_pinned=True)
    for function in (bool, int, float, str, hash, format, operator.index):
        define(function.__name__, function, is_pinned=True)


_define_operators()
