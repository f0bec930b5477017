"""Sizes inside larger values: finding them, giving them values, and reading their values off a call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, TypeVar

from tilewright.ir.errors import ArgumentError
from tilewright.ir.sizes.expressions import FUNCTIONS, MAX_DIM, Atom, Dim, Size

T = TypeVar("T")


@cache
def _field_names(kind: Any) -> tuple[str, ...] | None:
    """None for a class that can hold no size."""
    if is_dataclass(kind):
        return tuple(field.name for field in fields(kind) if field.init) or None
    return () if issubclass(kind, tuple | list) or kind is dict else None


def _parts(value: Any) -> Mapping[Any, Any]:
    """What a tuple, list, dict or dataclass holds, by position or name."""
    if names := _field_names(type(value)):  # type: ignore[arg-type]
        return {name: getattr(value, name) for name in names}
    return dict(enumerate(value)) if isinstance(value, tuple | list) else value if type(value) is dict else {}


def _sizes_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Size]]:
    if isinstance(value, Size):
        yield path, value
    for name, part in _parts(value).items():
        if type(part) is not int:
            yield from _sizes_in(part, (*path, name))


def _all_dims(value: Any) -> set[Dim]:
    """The same walk, quicker for having no paths: planners ask this of whole steps."""
    dims, pending = set[Dim](), [value]
    for item in pending:
        kind: Any = type(item)
        if kind is Size:
            dims |= item.dims
        elif names := _field_names(kind):
            pending += [getattr(item, name) for name in names]
        elif names is not None:
            pending += item.values() if kind is dict else item
    return dims


def dims_of(value: object) -> tuple[Dim, ...]:
    """The dimensions anywhere in a value, by name."""
    dims = sorted(_all_dims(value))
    for one, other in pairwise(dims):
        if one.name == other.name:
            raise ArgumentError(
                f"the dimension {one.name} runs from {one.min} to {one.max}, and also from {other.min} to "
                f"{other.max}: one name is one size"
            )
    return tuple(dims)


def substituted(value: T, sizes: Mapping[Dim, int]) -> T:
    """The value with these in place of its dimensions. What does not change is the same object."""
    known: dict[Atom, int] = dict(sizes)  # type: ignore[arg-type]

    def value_of(atom: Atom) -> int:
        if atom not in known:
            is_dim = isinstance(atom, Dim)
            known[atom] = Size.of(atom) if is_dim else FUNCTIONS[atom.function](*map(visit, atom.arguments))  # type: ignore[union-attr]
        return known[atom]

    def visit(item: Any) -> Any:
        if isinstance(item, Size):
            return item.mapped(value_of)
        if _field_names(type(item)) is None:  # type: ignore[arg-type]
            return item
        parts = _parts(item)
        new = {name: visit(part) for name, part in parts.items()}
        if all(new[name] is part for name, part in parts.items()):
            return item
        if isinstance(item, tuple | list):
            return getattr(item, "_make", type(item))(new.values())
        return new if isinstance(item, dict) else replace(item, **new)

    result: T = visit(value)
    return result


class _Source:
    """A Python function of dimensions, in which each size and each tuple is computed once."""

    def __init__(self, dims: Sequence[Dim], *other_parameters: str) -> None:
        self._names: dict[Atom, str] = {dim: f"d{position}" for position, dim in enumerate(dims)}
        self._lines = [f"def evaluate({', '.join([*self._names.values(), *other_parameters])}):"]
        self._constants: dict[str, object] = {}
        self._variables: dict[str, str] = {}  # by their expressions

    def define(self, atom: Atom, expression: str) -> None:
        self._names[atom] = self._variable(expression)

    def _variable(self, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = f"t{len(self._variables)}"
            self._lines.append(f"    {self._variables[expression]} = {expression}")
        return self._variables[expression]

    def require(self, condition: str) -> None:
        self._lines.append(f"    if not {condition}: return None")

    def spell(self, value: object) -> str:
        if isinstance(value, Size):
            return self._variable(value.spelt(self._name))
        if isinstance(value, tuple | list) and _all_dims(value):
            return self._variable(f"({''.join(self.spell(item) + ', ' for item in value)})")
        if type(value) is int:
            return f"({value})"
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _name(self, atom: Atom) -> str:
        if atom not in self._names:
            assert not isinstance(atom, Dim), f"{atom} is given no value"
            left, right = map(self.spell, atom.arguments)
            call = (
                f"{atom.function}({left}, {right})"
                if atom.function.isalpha()
                else f"{left} {atom.function} {right}"
            )
            self.define(atom, call)
        return self._names[atom]

    def returning(self, expression: str) -> Callable[..., Any]:
        scope: dict[str, Any] = dict(self._constants)
        exec(_code("\n".join([*self._lines, f"    return {expression}"])), scope)
        function: Callable[..., Any] = scope["evaluate"]
        return function


@lru_cache(maxsize=256)
def _code(source: str) -> CodeType:
    """The ranges of one program have the same results."""
    return compile(source, "<sizes>", "exec")


def compiled(value: object, dims: Sequence[Dim]) -> Callable[..., Any]:
    """A quick function from the dimensions' values to those of a size, or of nested tuples that hold some."""
    source = _Source(dims)
    return source.returning(source.spell(value))


class Pattern:
    """Nested tuples with sizes in them. The dimensions are read off a like value that holds numbers."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.dims = dims_of(value)
        self.expected = compiled(value, self.dims)
        readings: dict[Dim, tuple[int, ...]] = {}
        solved: dict[Dim, int] = {}
        # Extents come before strides, which say nothing along an axis of extent 1.
        sizes = sorted(
            _sizes_in(value), key=lambda found: (len(found[1].terms), sum(map(abs, found[1].terms.values())))
        )
        for _ in self.dims:
            for path, size in sizes:
                unknown, *others = [*(size.dims - solved.keys()), None]
                if unknown is None or others != [None] or not (scale := size.terms.get((unknown,))):
                    continue
                rest = size - scale * Size.of(unknown)
                if unknown not in dims_of(rest):
                    readings[reading := Dim(f"reading{len(readings)}", -(MAX_DIM**2), MAX_DIM**2)] = path
                    solved[unknown] = (Size.of(reading) - substituted(rest, solved)) // scale
        if missing := [dim.name for dim in self.dims if dim not in solved]:
            raise ArgumentError(
                f"a call would not tell {' or '.join(missing)}: make it an extent of an argument"
            )
        source = _Source((), "actual")
        for reading, path in readings.items():
            source.define(reading, "actual" + "".join(f"[{position!r}]" for position in path))
        for dim in self.dims:
            source.define(dim, source.spell(solved[dim]))
        values = source.spell(tuple(map(Size.of, self.dims)))
        self._read = source.returning(values)
        for dim in self.dims:
            source.require(f"{dim.min} <= {source.spell(Size.of(dim))} <= {dim.max}")
        self._match = source.returning(f"{values} if {source.spell(value)} == actual else None")

    def read(self, actual: object) -> tuple[int, ...] | None:
        """The only sizes at which the pattern could equal `actual`, or None if that is built otherwise."""
        try:
            sizes: tuple[int, ...] = self._read(actual)
        except (IndexError, TypeError):
            return None
        return sizes

    def match(self, actual: object) -> tuple[int, ...] | None:
        """Those sizes, if they are in range and the pattern does equal `actual` there."""
        try:
            sizes: tuple[int, ...] | None = self._match(actual)
        except (IndexError, TypeError):
            return None
        return sizes
