"""A whole model as an operator: plain trees of arrays go in and come out, and it keeps state of its own."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilewright.api.dispatch import Call, Operator
from tilewright.compiler.pipeline import FrontEnd
from tilewright.compiler.targets import Target
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.runtime.arrays import Array, NDArray


class Slot(NamedTuple):
    """Where a tree has an array: which of the program's inputs or results it is."""

    position: int


# Tuples, lists and dicts of slots and of plain values, which stay as they were planned.
Tree: TypeAlias = object


class Model:
    """Its program's inputs are the slots of its parameters, by position, and then its state, in order."""

    def __init__(
        self,
        name: str,
        front_end: FrontEnd,
        parameters: Mapping[str, Tree],
        state: Mapping[str, NDArray | Layout],
    ) -> None:
        self.__name__ = name
        self.parameters = parameters
        self.state = dict(state)
        self.operator = Operator(name, front_end)
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in parameters]
        )

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise ArgumentTypeError(f"{self.__name__} runs through its plan")

    def arguments(self, arrays: Sequence[object]) -> tuple[object, ...]:
        """The call that has these in its slots."""
        return tuple(filled(tree, arrays) for tree in self.parameters.values())

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object], target: Target) -> Call:
        given = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        out = None if "out" in self.parameters else given.pop("out", None)
        if len(args) > len(self.parameters) or given.keys() - self.parameters.keys():
            raise ArgumentTypeError(f"{self.__name__} takes {', '.join(self.parameters) or 'no arguments'}")
        found = dict(
            x for name, tree in self.parameters.items() for x in _slots(name, tree, given.get(name, tree))
        )
        inputs = (*map(found.__getitem__, range(len(found))), *self.state.values())
        return Call(
            self.operator, inputs, () if out is None else out if type(out) is tuple else (out,), (), ()
        )


def filled(tree: Tree, arrays: Sequence[object]) -> object:
    if isinstance(tree, Slot):
        return arrays[tree.position]
    if isinstance(tree, dict):
        return {key: filled(item, arrays) for key, item in tree.items()}
    return type(tree)(filled(item, arrays) for item in tree) if isinstance(tree, tuple | list) else tree


def _slots(name: str, tree: Tree, value: object) -> Iterator[tuple[int, Array]]:
    """The arrays of an argument, which must be built as it was planned."""
    if isinstance(tree, Slot):
        if value is tree:
            raise ArgumentTypeError(f"the array {name} is missing")
        yield tree.position, value
    elif isinstance(tree, dict) and isinstance(value, Mapping) and tree.keys() == value.keys():
        for key, item in tree.items():
            yield from _slots(f"{name}[{key!r}]", item, value[key])
    elif isinstance(tree, tuple | list) and isinstance(value, tuple | list) and len(tree) == len(value):
        for position, item in enumerate(tree):
            yield from _slots(f"{name}[{position}]", item, value[position])
    elif (
        isinstance(tree, dict | tuple | list)
        or hasattr(value, "__len__") != isinstance(tree, str)
        or value != tree
    ):
        raise ArgumentError(f"{name} was planned as {tree!r}, and only arrays may change: make another plan")
