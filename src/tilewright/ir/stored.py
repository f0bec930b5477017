"""A program as JSON. The annotations of its classes are the schema, so the two cannot drift apart.

A record leaves out the fields that have their defaults. So a field may be added, with a default, within one
version, and any other change to a stored class needs a new version and a migration.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass, replace
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, TypeAlias, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

from tilewright.ir.errors import AllocationError, ArgumentError, Error
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.mapreduce import Body
from tilewright.ir.program import Program, Weight
from tilewright.ir.sizes import substituted
from tilewright.ir.sizes.expressions import FUNCTIONS, Atom, Dim, Size, dim
from tilewright.ir.verify import verify_program

VERSION = 1

Json: TypeAlias = Any

_MALFORMED = (Error, LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError)


def to_json(program: Program) -> Json:
    """Everything but the weights, which are for the caller to keep beside it."""
    encoder = _Encoder()
    encoded = encoder.encode(program, Program)
    bodies = [[encoder.encode(x, type(x)) for x in body] for body in encoder.bodies]
    return {"version": VERSION, **encoded, "bodies": bodies}


def from_json(data: Json, weights: Mapping[int, Weight], sizes: Mapping[Dim, int] | None = None) -> Program:
    """`sizes` replace some of its dimensions. A program that keeps any is verified for the trial's region."""
    with as_damage("the stored program"):
        program = substituted(_program(data), sizes) if sizes else _program(data)
        verify_program(program := replace(program, weights=weights), "as it is stored")
    return program


def _program(data: Json) -> Program:
    if data["version"] != VERSION:
        raise ValueError(f"it has format version {data['version']}, and {VERSION} is known")
    instruction = _decoder(get_args(Body)[0])
    bodies = [tuple(instruction(x, []) for x in body) for body in data["bodies"]]
    return cast(Program, _decoder(Program)(data, bodies))


def encode(value: object, hint: Any) -> Json:
    """For a part of a program that holds no body, such as a layout."""
    return _Encoder().encode(value, hint)


def decode(data: Json, hint: Any) -> Any:
    return _decoder(hint)(data, [])


@contextmanager
def as_damage(subject: str) -> Iterator[None]:
    """Whatever goes wrong while stored data is read is the data's fault."""
    try:
        yield
    except MemoryError as error:
        raise AllocationError(f"{subject} needs more memory than there is. {error}".strip()) from None
    except _MALFORMED as error:
        problem = f"it lacks {error}" if type(error) is KeyError else error
        raise ArgumentError(f"{subject} is damaged: {problem}") from None


@cache
def _fields(record: Any) -> dict[str, tuple[Any, object]]:
    """The annotation and the default of each."""
    if is_dataclass(record):
        defaults = {field.name: field.default for field in fields(record) if field.init}
    else:
        defaults = dict.fromkeys(record._fields, MISSING) | record._field_defaults
    hints = get_type_hints(record)
    return {name: (hints[name], default) for name, default in defaults.items() if name != "weights"}


def _is_record(hint: Any) -> bool:
    return is_dataclass(hint) or hasattr(hint, "_fields")


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (UnionType, Union) else (hint,)


class _Encoder:
    def __init__(self) -> None:
        self.bodies: dict[Body, int] = {}  # a model's layers repeat a few, so each is stored once

    def encode(self, value: Any, hint: Any) -> Json:
        if isinstance(value, Size):
            terms = ([c, *sorted(map(self._atom, atoms), key=str)] for atoms, c in value.terms.items())
            return {"sum": sorted(terms, key=str)}
        kind: Any = type(value)
        if _is_record(kind):
            items = ((name, getattr(value, name), *about) for name, about in _fields(kind).items())
            record = {
                name: self.encode(x, each)
                for name, x, each, default in items
                if x is not default and x != default
            }
            return record if hint is kind else {"kind": kind.__name__, **record}
        if hint == Body:
            return self.bodies.setdefault(value, len(self.bodies))
        if isinstance(value, tuple):
            hints = get_args(next(x for x in _alternatives(hint) if get_origin(x) is tuple))
            return list(map(self.encode, value, hints[:1] * len(value) if hints[-1] is ... else hints))
        if isinstance(value, np.dtype):
            return value.name if value.type.__module__ == "ml_dtypes" else value.str
        if isinstance(value, Enum):
            return value.name.lower()
        return repr(value) if isinstance(value, float) and not math.isfinite(value) else value

    def _atom(self, atom: Atom) -> Json:
        if isinstance(atom, Dim):
            return [atom.name, atom.min, atom.max]
        return [atom.function, *(self.encode(argument, int) for argument in atom.arguments)]


_Decoder: TypeAlias = Callable[[Json, list[Body]], Any]


@cache
def _decoder(hint: Any) -> _Decoder:
    """Made once for each annotation, since asking about types costs more than decoding does."""
    if hint == Body:
        return lambda data, bodies: bodies[data]
    if hint is Layout:
        return _layout
    if _is_record(hint):
        parts = [(name, _decoder(each)) for name, (each, _) in _fields(hint).items()]
        return lambda data, bodies: hint(**{x: decode(data[x], bodies) for x, decode in parts if x in data})
    if get_origin(hint) is tuple:
        items = [_decoder(each) for each in get_args(hint) if each is not ...]
        if get_args(hint)[-1] is ...:
            return lambda data, bodies: tuple([items[0](x, bodies) for x in data])
        return lambda data, bodies: tuple(decode(x, bodies) for decode, x in zip(items, data, strict=True))
    kinds = _alternatives(hint)
    records = {kind.__name__: _decoder(kind) for kind in kinds if _is_record(kind)}
    sequence = next((_decoder(kind) for kind in kinds if get_origin(kind) is tuple), None)
    spelt = next(filter(None, map(_text_decoder, kinds)), None)

    def decode_alternative(data: Json, bodies: list[Body]) -> Any:
        if type(data) in kinds:
            return data
        if type(data) is str and spelt:
            return spelt(data)
        if type(data) is list and sequence:
            return sequence(data, bodies)
        if type(data) is dict:
            return _size(data) if int in kinds else records[data["kind"]](data, bodies)
        raise TypeError(f"{data!r:.40} stands where {hint} belongs")

    return decode_alternative


def _layout(data: Json, _: list[Body]) -> Layout:
    shape, strides = (decode(data[name], Shape) for name in ("shape", "strides"))
    if len(shape) != len(strides) or any(type(extent) is int and extent < 0 for extent in shape):
        raise ValueError(f"no array has the shape {list(shape)} and the strides {list(strides)}")
    return Layout(shape, strides, _dtype(data["dtype"]))


def _text_decoder(kind: Any) -> Callable[[str], object] | None:
    if get_origin(kind) is np.dtype:
        return _dtype
    if isinstance(kind, type) and issubclass(kind, Enum):
        return lambda name: kind[name.upper()]
    return float if kind is float else None


@cache
def _dtype(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.hasobject or dtype.shape or dtype.fields or not dtype.itemsize:
        raise TypeError(f"{name} is not a type of plain bits")
    return dtype


def _size(data: Json) -> int:
    def factor(name: str, left: Json, right: Json) -> int:
        if name in FUNCTIONS:
            return FUNCTIONS[name](decode(left, int), decode(right, int))
        return dim(name, min=left, max=right)

    return sum(math.prod((factor(*x) for x in atoms), start=decode(c, int)) for c, *atoms in data["sum"])
