"""Scalar expressions: what a kernel computes on its scalar unit. Values are int64 or float32.

Python's operators build them, and constants fold as they are built. Since `==` builds one too, compare two
expressions for identity by their `key`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tilewright.ascend.ir.errors import ParameterError
from tilewright.ir.errors import ArgumentTypeError

Scalar: TypeAlias = "Expr | int | float"


class Expr:
    """A value that is known when the kernel runs."""

    is_float: bool
    label = ""
    """See `labelled`."""
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to the reflected operators

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @property
    def key(self) -> Hashable:
        """Equal for expressions that are written alike."""
        raise NotImplementedError

    def walk(self) -> Iterator[Expr]:
        yield self
        for child in self.children:
            yield from child.walk()

    def variables(self) -> set[str]:
        return {node.name for node in self.walk() if isinstance(node, Var)}

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a kernel's scalar has no value while the kernel is built: use Builder.when for if, "
            "& | ~ for and/or/not, and minimum, maximum or select for min, max or a conditional expression"
        )

    def __index__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a kernel's scalar has no value while the kernel is built: use Builder.loop for range, "
            "to_float for float, ceil_div for math.ceil, and Builder.var for a list"
        )

    def __hash__(self) -> int:
        return id(self)

    def __add__(self, other: Scalar) -> Expr:
        return apply("+", self, other)

    def __radd__(self, other: Scalar) -> Expr:
        return apply("+", other, self)

    def __sub__(self, other: Scalar) -> Expr:
        return apply("-", self, other)

    def __rsub__(self, other: Scalar) -> Expr:
        return apply("-", other, self)

    def __mul__(self, other: Scalar) -> Expr:
        return apply("*", self, other)

    def __rmul__(self, other: Scalar) -> Expr:
        return apply("*", other, self)

    def __floordiv__(self, other: Scalar) -> Expr:
        return apply("//", self, other)

    def __rfloordiv__(self, other: Scalar) -> Expr:
        return apply("//", other, self)

    def __mod__(self, other: Scalar) -> Expr:
        return apply("%", self, other)

    def __rmod__(self, other: Scalar) -> Expr:
        return apply("%", other, self)

    def __truediv__(self, other: Scalar) -> Expr:
        return apply("/", to_float(self), to_float(other))

    def __rtruediv__(self, other: Scalar) -> Expr:
        return apply("/", to_float(other), to_float(self))

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return maximum(self, -self)

    def __lt__(self, other: Scalar) -> Expr:
        return apply("<", self, other)

    def __le__(self, other: Scalar) -> Expr:
        return apply("<=", self, other)

    def __gt__(self, other: Scalar) -> Expr:
        return apply(">", self, other)

    def __ge__(self, other: Scalar) -> Expr:
        return apply(">=", self, other)

    def __eq__(self, other: Scalar) -> Expr:  # type: ignore[override]
        return apply("==", self, other)

    def __ne__(self, other: Scalar) -> Expr:  # type: ignore[override]
        return apply("!=", self, other)

    def __and__(self, other: Scalar) -> Expr:
        return apply("and", self, _condition(other))

    def __rand__(self, other: Scalar) -> Expr:
        return apply("and", _condition(other), self)

    def __or__(self, other: Scalar) -> Expr:
        return apply("or", self, _condition(other))

    def __ror__(self, other: Scalar) -> Expr:
        return apply("or", _condition(other), self)

    def __invert__(self) -> Expr:
        return apply("not", self)


def _condition(operand: Scalar) -> Scalar:
    """`i & 1` reads as a mask of bits, and would be `i && 1`."""
    if isinstance(operand, int | np.integer) and not isinstance(operand, bool):
        raise ArgumentTypeError(
            f"& and | join conditions, and {operand} is a number: take bits with % and //, "
            "and put parentheses around each comparison"
        )
    return operand


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float
    is_float: bool = False

    @property
    def key(self) -> Hashable:
        return repr(self.value)


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A tiling parameter, a loop index or a local variable; with a `length`, an array of them."""

    name: str
    is_float: bool = False
    length: int | None = None
    is_param: bool = False

    @property
    def key(self) -> Hashable:
        return ("var", self.name)

    def __getitem__(self, index: Scalar) -> Expr:
        if self.length is None:
            raise ArgumentTypeError(f"{self.name} is a scalar, not an array")
        return Op("[]", (self, as_int(index)), self.is_float)

    def __iter__(self) -> Iterator[Expr]:
        return (self[index] for index in range(self.length or 1))

    def __setitem__(self, index: Scalar, value: Scalar) -> NoReturn:
        raise ArgumentTypeError(f"change an element with Builder.assign({self.name}[index], value)")


class MutableVar(Var):
    """What `Builder.var` makes, and `Builder.assign` changes."""

    def _refuse_update(self, other: Scalar) -> NoReturn:
        raise ArgumentTypeError(
            f"this would rebind a Python name and leave {self.name} as it is on the core: "
            f"write Builder.assign({self.name}, ...)"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _refuse_update
    __iand__ = __ior__ = _refuse_update


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """An operator of `OPERATORS`, or `[]`, applied to operands."""

    symbol: str
    operands: tuple[Expr, ...]
    is_float: bool = False
    label: str = ""

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands

    @property
    def key(self) -> Hashable:
        return (self.symbol, *(operand.key for operand in self.operands))


BLOCK_INDEX = Var("block_index")
BLOCK_COUNT = Var("block_count")
SUB_BLOCK_INDEX = Var("sub_block_index")
POSITIONS = (BLOCK_INDEX, BLOCK_COUNT, SUB_BLOCK_INDEX)
"""The variables that tell a core where it is in its launch."""


def _refuse_division(a: int, b: int) -> NoReturn:
    # C rounds towards zero and Python down, so a program with such a division would read as one and run as
    # the other.
    raise ParameterError(f"// and % need a dividend >= 0 and a divisor > 0, not {a} and {b}")


def _quotient(a: int, b: int) -> int:
    return a // b if a >= 0 and b > 0 else _refuse_division(a, b)


def _remainder(a: int, b: int) -> int:
    return a % b if a >= 0 and b > 0 else _refuse_division(a, b)


OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": _quotient,
    "%": _remainder,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "not": operator.not_,
    "select": lambda condition, a, b: a if condition else b,
    "float": np.float32,
}
GIVE_TRUTH = {"<", "<=", ">", ">=", "==", "!=", "and", "or", "not"}


def as_expr(value: Scalar) -> Expr:
    if isinstance(value, Var) and value.length is not None:
        raise ArgumentTypeError(f"{value.name} is an array: index it")
    if isinstance(value, Expr):
        return value
    if isinstance(value, int | np.integer | np.bool_):
        return Const(int(value))
    if isinstance(value, float | np.floating):
        with np.errstate(over="ignore"):
            return Const(float(np.float32(value)), is_float=True)
    raise ArgumentTypeError(f"expected a number or a kernel's scalar, not {type(value).__name__}")


def as_int(value: Scalar) -> Expr:
    expr = as_expr(value)
    if expr.is_float:
        raise ArgumentTypeError("expected an integer, not a float (// divides integers, / gives a float)")
    return expr


def constant(value: Scalar) -> int | float | None:
    """The value, if it is known while the kernel is built."""
    expr = as_expr(value)
    return expr.value if isinstance(expr, Const) else None


def apply(symbol: str, *values: Scalar) -> Expr:
    operands = tuple(map(as_int if symbol in ("//", "%") else as_expr, values))
    is_float = symbol == "float" or (symbol not in GIVE_TRUTH and any(o.is_float for o in operands))
    if is_float and symbol != "float":
        first = 1 if symbol == "select" else 0
        operands = (*operands[:first], *map(to_float, operands[first:]))
    known = [constant(operand) for operand in operands]
    if symbol == "select" and known[0] is not None:
        return operands[1] if known[0] else operands[2]
    if None not in known:
        with np.errstate(all="ignore"):
            return as_expr(OPERATORS[symbol](*(map(np.float32, known) if is_float else known)))
    simpler = None if is_float else _simplify(symbol, operands, known)
    return Op(symbol, operands, is_float) if simpler is None else simpler


def _simplify(symbol: str, operands: tuple[Expr, ...], known: list[int | float | None]) -> Expr | None:
    """The integer identities, which keep generic index arithmetic out of the printed kernel."""
    match (symbol, *known):
        case ("+" | "-", _, 0) | ("*" | "//", _, 1):
            return operands[0]
        case ("+", 0, _) | ("*", 1, _):
            return operands[1]
        case ("*" | "and", 0, _) | ("*" | "and", _, 0) | ("%", _, 1):
            return Const(0)
    return None


def minimum(first: Scalar, *others: Scalar) -> Expr:
    """The least of the values."""
    return functools.reduce(lambda a, b: apply("min", a, b), others, as_expr(first))


def maximum(first: Scalar, *others: Scalar) -> Expr:
    """The greatest of the values."""
    return functools.reduce(lambda a, b: apply("max", a, b), others, as_expr(first))


def select(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Expr:
    """C's `?:`. Only the chosen side is evaluated."""
    return apply("select", as_int(condition), if_true, if_false)


def to_float(value: Scalar) -> Expr:
    """The value as a float32."""
    expr = as_expr(value)
    return expr if expr.is_float else apply("float", expr)


def ceil_div(a: Scalar, b: Scalar) -> Expr:
    """a / b, rounded up."""
    return (as_int(a) + (as_int(b) - 1)) // b


def align_up(value: Scalar, multiple: Scalar) -> Expr:
    """The value, rounded up to a multiple."""
    expr, unit = as_int(value), as_int(multiple)
    if isinstance(unit, Const) and unit.value > 0 and _is_multiple(expr, unit.value):
        return expr
    return ceil_div(expr, unit) * unit


def _is_multiple(expr: Expr, unit: float) -> bool:
    """Whether it is one for any values of its variables."""
    match expr:
        case Op("*", factors):
            return any(_is_multiple(factor, unit) for factor in factors)
        case Op("+", terms):
            return all(_is_multiple(term, unit) for term in terms)
    return isinstance(expr, Const) and expr.value % unit == 0


def labelled(label: str, value: Scalar) -> Expr:
    """The same value, for which an export declares a constant. An earlier label stays.

    Unlike `Builder.let` it adds no statement, so it can size a buffer. The declaration goes as far out as its
    variables allow: they must not be mutable, and it must be safe to evaluate there.
    """
    expr = as_expr(value)
    return dataclasses.replace(expr, label=label) if isinstance(expr, Op) and not expr.label else expr


def evaluate(expr: Expr, values: dict[str, Any]) -> Any:
    """The value of an expression over tiling parameters."""
    if isinstance(expr, Const):
        return np.float32(expr.value) if expr.is_float else expr.value
    if isinstance(expr, Var):
        return values[expr.name]
    assert isinstance(expr, Op)
    if expr.symbol == "select":
        return evaluate(expr.operands[1 if evaluate(expr.operands[0], values) else 2], values)
    function = operator.getitem if expr.symbol == "[]" else OPERATORS[expr.symbol]
    return function(*(evaluate(operand, values) for operand in expr.operands))
