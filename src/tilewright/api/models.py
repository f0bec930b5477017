"""A whole model as an operator: plain trees of arrays go in and come out, and it keeps state of its own."""

import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias, cast

import numpy as np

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
        arrays = {name: array for name, array in state.items() if not isinstance(array, Layout)}
        self._initial = {name: None if is_blank(array) else array.copy() for name, array in arrays.items()}
        # Calls that change the state take turns.
        self.lock: AbstractContextManager[object] = threading.Lock() if state else nullcontext()
        self.operator = Operator(name, front_end)
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD) for x in parameters]
        )

    def __call__(self, *args: object, **kwargs: object) -> object:
        raise ArgumentTypeError(f"{self.__name__} runs through its plan")

    def arguments(self, arrays: Sequence[object]) -> tuple[object, ...]:
        """The call that has these in its slots."""
        return tuple(filled(tree, arrays) for tree in self.parameters.values())

    def reset(self) -> None:
        with self.lock:
            for name, contents in self._initial.items():
                cast(NDArray, self.state[name])[...] = 0 if contents is None else contents

    def inputs(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Array]:
        """What a call has in the slots."""
        given = dict(zip(self.parameters, args, strict=False))
        if len(args) > len(given) or kwargs.keys() - (self.parameters.keys() - given.keys()):
            raise ArgumentTypeError(f"{self.__name__} takes {', '.join(self.parameters) or 'no arguments'}")
        given |= kwargs
        found = dict(
            x for name, tree in self.parameters.items() for x in _slots(name, tree, given.get(name, tree))
        )
        return [found[position] for position in range(len(found))]

    def _bind(
        self, args: Sequence[object], kwargs: Mapping[str, object], target: Target, planned: object
    ) -> Call:
        kwargs = dict(kwargs)
        out = None if "out" in self.parameters else kwargs.pop("out", None)
        outs = () if out is None else out if type(out) is tuple else (out,)
        return Call(self.operator, (*self.inputs(args, kwargs), *self.state.values()), outs, (), ())


def is_blank(array: NDArray) -> bool:
    """Whether all its bits are 0, as a fresh cache's are."""
    return not np.ascontiguousarray(array).reshape(-1).view(np.uint8).any()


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
