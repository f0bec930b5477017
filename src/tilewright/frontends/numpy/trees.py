"""Nested tuples, lists, dicts and records, taken apart into their leaves and a hashable structure."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

LEAF = "leaf"

_MAPPINGS = (dict, OrderedDict)


def is_container(value: Any) -> bool:
    return type(value) in (list, slice, *_MAPPINGS) or isinstance(value, tuple) or _is_record(type(value))


def _is_record(kind: type) -> bool:
    return kind is SimpleNamespace or dataclasses.is_dataclass(kind)


def _attributes(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def flatten(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """Append the leaves of `value` to `leaves`. Anything else that is no container stays in the structure."""
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    kind = type(value)
    if kind is list or isinstance(value, tuple):
        names, items = None, value
    elif kind is slice:
        names, items = None, (value.start, value.stop, value.step)
    elif kind in _MAPPINGS or _is_record(kind):
        named = value if kind in _MAPPINGS else _attributes(value)
        names, items = tuple(named), named.values()
    else:
        return kind, value, None
    return kind, names, tuple(flatten(item, is_leaf, leaves) for item in items)


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    kind, names, children = structure
    if children is None:
        return names
    items = [unflatten(child, leaves) for child in children]
    if names is None:
        return slice(*items) if kind is slice else getattr(kind, "_make", kind)(items)
    if kind in _MAPPINGS:
        return kind(zip(names, items, strict=True))
    record = kind.__new__(kind)  # its __post_init__ has run once already
    for name, item in zip(names, items, strict=True):
        object.__setattr__(record, name, item)
    return record
