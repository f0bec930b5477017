"""A program as JSON. The annotations of its classes are the schema, so the two cannot drift apart."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from enum import Enum
from functools import cache
from types import UnionType
from typing import Any, TypeAlias, get_args, get_origin, get_type_hints

import numpy as np

from tilewright.ir.errors import ArgumentError
from tilewright.ir.program import Program, Weight
from tilewright.ir.sizes.expressions import FUNCTIONS, Atom, Dim, Size, dim
from tilewright.ir.verify import Malformed, verify_program

VERSION = 1

Json: TypeAlias = Any


def to_json(program: Program) -> Json:
    """Everything but the weights, which are for the caller to keep beside it."""
    return {"version": VERSION, **_encode(program, Program)}


def from_json(data: Json, weights: Mapping[int, Weight]) -> Program:
    try:
        if data["version"] != VERSION:
            raise ArgumentError(f"the program has format version {data['version']}, and {VERSION} is known")
        program: Program = replace(_decode(data, Program), weights=weights)
        verify_program(program, "as it is stored")
    except ArgumentError:
        raise
    except (Malformed, LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"the stored program is damaged: {error}") from None
    return program


@cache
def _fields(record: Any) -> dict[str, Any]:
    return {
        name: hint for name, hint in get_type_hints(record).items() if name != "weights" and name[0] != "_"
    }


def _is_record(hint: Any) -> bool:
    return is_dataclass(hint) or hasattr(hint, "_fields")


def _item_hints(hint: Any, count: int) -> tuple[Any, ...]:
    hints = get_args(hint)
    return hints[:1] * count if hints[-1] is ... else hints


def _encode(value: Any, hint: Any) -> Json:
    if isinstance(value, Size):
        return {
            "sum": sorted(
                ([c, *sorted(map(_encode_atom, x), key=str)] for x, c in value.terms.items()), key=str
            )
        }
    if isinstance(hint, UnionType) and _is_record(type(value)):
        return {"kind": type(value).__name__, **_encode(value, type(value))}
    if _is_record(hint):
        return {name: _encode(getattr(value, name), each) for name, each in _fields(hint).items()}
    if isinstance(value, tuple):
        return [_encode(*pair) for pair in zip(value, _item_hints(hint, len(value)), strict=True)]
    if isinstance(value, np.dtype):
        return value.name if value.type.__module__ == "ml_dtypes" else value.str
    if isinstance(value, Enum):
        return value.name.lower()
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value


def _encode_atom(atom: Atom) -> Json:
    if isinstance(atom, Dim):
        return [atom.name, atom.min, atom.max]
    return [atom.function, *(_encode(argument, int) for argument in atom.arguments)]


def _decode_size(data: Json) -> int:
    def factor(name: str, left: Json, right: Json) -> int:
        if name in FUNCTIONS:
            return FUNCTIONS[name](_decode(left, int), _decode(right, int))
        return dim(name, min=left, max=right)

    return sum(math.prod((factor(*x) for x in atoms), start=_decode(c, int)) for c, *atoms in data["sum"])


def _decode(data: Json, hint: Any) -> Any:
    kinds = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    if int in kinds and isinstance(data, dict):
        return _decode_size(data)
    if isinstance(hint, UnionType) and isinstance(data, dict):
        return _decode(data, {kind.__name__: kind for kind in kinds if _is_record(kind)}[data["kind"]])
    if _is_record(hint):
        return hint(**{name: _decode(data[name], each) for name, each in _fields(hint).items()})
    if get_origin(hint) is tuple and isinstance(data, list):
        return tuple(_decode(*pair) for pair in zip(data, _item_hints(hint, len(data)), strict=True))
    if type(data) in kinds:
        return data
    for kind in kinds if isinstance(data, str) else ():
        if get_origin(kind) is np.dtype:
            return np.dtype(data)
        if kind is float:
            return float(data)
        if issubclass(kind, Enum):
            return kind[data.upper()]
    raise TypeError(f"{data!r:.40} stands where a {hint} belongs")
