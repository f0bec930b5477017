"""What the user calls each array of a call, for the source that a plan prints."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tilewright.frontends.numpy.trees import LEAF, flatten
from tilewright.runtime.arrays import Array


def argument_names(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], arrays: Sequence[Array]
) -> list[str]:
    """The parameter, and then any keys and positions within it. An array that is no argument has none."""
    arguments = _by_parameter(op, args, {name: value for name, value in kwargs.items() if name != "out"})
    arguments |= {"out": kwargs["out"]} if "out" in kwargs else {}
    identities = set(map(id, arrays))
    leaves: list[Array] = []
    tree = flatten(arguments, lambda x: id(x) in identities, leaves)
    names: dict[int, list[str]] = {}
    for leaf, path in zip(leaves, _paths(tree), strict=True):
        names.setdefault(id(leaf), []).append("_".join(path))
    # One object may be passed twice, as a spec often is.
    return [names[id(array)].pop(0) if names.get(id(array)) else "" for array in arrays]


def _by_parameter(op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return inspect.signature(op).bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):  # a built-in without a signature
        return dict(kwargs)


def _paths(tree: Any) -> Iterator[tuple[str, ...]]:
    if tree is LEAF:
        yield ()
        return
    _, keys, children = tree
    for position, child in enumerate(children or ()):
        yield from ((str(keys[position] if keys else position), *path) for path in _paths(child))
