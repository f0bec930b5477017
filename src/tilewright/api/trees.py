"""Nested tuples, lists and dicts, taken apart into their leaves and a hashable structure."""

from collections.abc import Callable, Iterator
from typing import Any

LEAF = "leaf"


def flatten(value: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """Append the leaves of `value` to `leaves`. Anything else that is no container stays in the structure."""
    if is_leaf(value):
        leaves.append(value)
        return LEAF
    kind = type(value)
    if kind is dict:
        return kind, tuple(value), tuple(flatten(item, is_leaf, leaves) for item in value.values())
    if kind is list or isinstance(value, tuple):
        return kind, None, tuple(flatten(item, is_leaf, leaves) for item in value)
    return kind, value, None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    kind, value, children = structure
    if children is None:
        return value
    items = [unflatten(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(value, items, strict=True))
    return getattr(kind, "_make", kind)(items)
