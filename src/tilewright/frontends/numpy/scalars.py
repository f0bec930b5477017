"""Numbers as run-time values.

Arithmetic among them goes on the tape, so on each call it means exactly what it did in the function. A number
whose very value is needed (as an axis, in a branch) is *pinned*: the trace then holds for that value only.
"""

import inspect
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar, cast, overload

import numpy as np

from tilewright.frontends.numpy.sizes import Sizes
from tilewright.frontends.numpy.tape import Slot, Tape
from tilewright.ir.dtypes import FLOATS, DType
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.sizes import Dim, Size
from tilewright.runtime.arrays import NDArray

Number: TypeAlias = int | float | np.number[Any] | np.bool_
T = TypeVar("T")


class Numbers:
    """The run-time numbers of one trace."""

    def __init__(self, tape: Tape, known: Callable[[NDArray], object], *, is_host: bool) -> None:
        self.tape = tape
        self._known = known
        self.sizes = Sizes(tape)
        self.exports: dict[Slot, int] = {}  # those that kernels are given, with their positions
        self._exported: dict[Slot, Symbol] = {}
        self.exports_follow_sizes = False
        self.pins: list[Symbol] = []
        self._is_host = is_host

    def public(self, size: int) -> Any:
        """A size as the user's code has it: as a symbol, which any Python may use and none can misread."""
        return Symbol(self, None, size.dims, size) if type(size) is Size else size

    def by_method(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """An array that a NumPy scalar makes of itself may be indexed by traced ones, as any other may."""
        result = method(*args, **kwargs)
        return self._known(result) if type(result) is np.ndarray else result

    def apply(self, function: Callable[..., object], *operands: object) -> Any:
        operands = tuple(map(self.public, operands))  # type: ignore[arg-type]
        if function in _ON_SIZES and (sizes := self._as_sizes(operands)):
            return self.public(function(*sizes))  # type: ignore[arg-type]
        slot = self.tape.call(function, *(x.slot if type(x) is Symbol else x for x in operands))
        if function in _TYPE_FOLLOWS_VALUE:
            self.tape.require_same("type({})", slot)
        result = Symbol(self, slot, frozenset().union(*(x.sources for x in operands if type(x) is Symbol)))
        if function in (operator.add, operator.sub) and type(result.value) is int:
            left, right = map(
                private,
                operands[::-1]
                if function is operator.add and type(private(operands[0])) is not Symbol
                else operands,
            )
            if type(left) is Symbol and type(right) in (int, Size):
                result.base, result.offset = left.base or left.slot, cast(int, function(left.offset, right))
        if not self._is_host:  # whose programs are exported, with no Python around them
            self._refuse_sizes(result)
        return result

    @staticmethod
    def _as_sizes(operands: Sequence[Any]) -> list[int] | None:
        """If one is a size, and the others are too or are plain integers."""
        sizes = [*map(private, operands)]
        return sizes if all(type(x) in (int, Size) for x in sizes) else None

    def _refuse_sizes(self, symbol: "Symbol") -> None:
        if dims := [x for x in symbol.sources if type(x) is Dim]:
            raise self.sizes.needs(dims)

    def pin(self, symbol: "Symbol") -> Number:
        if symbol.as_size is not None:
            return operator.index(symbol.as_size)
        if not isinstance(symbol.value, bool | np.bool_):
            self._refuse_sizes(symbol)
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
        self.exports_follow_sizes |= any(type(source) is Dim for source in symbol.sources)
        self._exported[slot] = symbol
        return self.exports.setdefault(slot, len(self.exports))

    def forwarded(self) -> dict[Hashable, int]:
        """By path, the positions of the floats that are exported unchanged, and have no other use."""
        uses = Counter(path for x in (*self._exported.values(), *self.pins) for path in x.sources)
        return {
            x.slot.path: self.exports[slot]
            for slot, x in self._exported.items()
            if type(x.value) is type(slot.value) is float and uses[x.slot.path] == 1
        }


_TYPE_FOLLOWS_VALUE = (operator.pow, min, max)  # 2**1 and 2**-1 promote differently

_ON_SIZES = frozenset(
    {operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg, operator.pos}
    | {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, abs, bool, min, max}
)


def checked_integer(number: int, dtype: DType) -> int:
    if dtype.kind in "iu" and not fits(number, dtype):
        raise ArgumentError(f"the integer {number} is out of bounds for {dtype}")
    return number


def fits(number: int, dtype: DType) -> bool:
    bits = 8 * dtype.itemsize
    return 0 <= number < 1 << bits if dtype.kind == "u" else -1 << bits - 1 <= number < 1 << bits - 1


def is_number(value: object) -> TypeGuard["Number | Symbol"]:
    return isinstance(value, int | float | np.number | np.bool_ | Size) and not _is_traced_array(value)


class TracedArray:
    """The base of `Tracer`, to which a symbol leaves every operation between the two."""

    __slots__ = ()


def _is_traced_array(value: object) -> bool:
    return isinstance(value, TracedArray)


class Symbol:
    """Stands in for a number. `sources` are the paths of the arguments and state that it is computed from."""

    def __init__(
        self, numbers: Numbers, slot: Slot | None, sources: frozenset[Hashable], as_size: int | None = None
    ) -> None:
        self.numbers = numbers
        self.sources = sources
        self.as_size = as_size  # what the compiler knows it as, if it is a polynomial of dimensions
        # An integer that is another plus an offset, as `start + n` is, knows that other's slot.
        self.base: Slot | None = None
        self.offset = 0
        self._slot = slot
        # In the call being traced.
        self.value: Number = numbers.sizes.now(cast(int, as_size)) if slot is None else slot.value

    @property
    def slot(self) -> Slot:
        return self._slot or self.numbers.sizes.slot_of(self.as_size)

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
        found = getattr(self.value if name in ("dtype", "shape", "ndim", "size") else pinned(self), name)
        return partial(self.numbers.by_method, found) if callable(found) else found

    def __getitem__(self, key: Any) -> object:
        """NumPy's scalars take `None` and `...`. Python would iterate by asking for integers."""
        if type(key) is int:
            raise TypeError(f"a {type(self.value).__name__} is no sequence")
        return self.numbers.by_method(operator.getitem, pinned(self), key)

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
    if type(value) is Size:
        return operator.index(value)
    return value.numbers.pin(value) if type(value) is Symbol else value


def distance(start: object, stop: object) -> int | None:
    """`stop - start`, if they are symbols that differ by the same number or size on every call."""
    if type(start) is not Symbol or type(stop) is not Symbol:
        return None
    return stop.offset - start.offset if (start.base or start.slot) is (stop.base or stop.slot) else None


def private(value: Any) -> Any:
    """A symbol as rules have it, which is as a size if it is one."""
    return value.as_size if type(value) is Symbol and value.as_size is not None else value


def computed(function: Callable[..., T], *operands: object) -> T:
    """A function of numbers, which goes on the tape if one of them is a symbol. It then gives a symbol."""
    symbol = next((x for x in operands if type(x) is Symbol), None)
    return function(*operands) if symbol is None else cast(T, symbol.numbers.apply(function, *operands))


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
