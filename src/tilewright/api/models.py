"""A whole model as an operator: plain trees of arrays go in and come out, and it keeps state of its own."""

import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from tilewright.api.dispatch import Call, Operator
from tilewright.compiler.pipeline import FrontEnd
from tilewright.compiler.targets import Target
from tilewright.frontends.numpy.trace import contents_of
from tilewright.ir.dtypes import UINT8
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import MAX_DIM, Dim, same
from tilewright.runtime.arrays import Array, NDArray, is_tensor

_ONE_BYTE = bytes(1)


class SizesRefused(ArgumentError):
    """Each dimension is within its range, but the model has no program for them together."""


class Slot(NamedTuple):
    """Where a tree has an array: which of the program's inputs or results it is.

    A *count* is an integer that varies. Programs read sizes off arrays, so it travels as one's extent.
    """

    position: int
    is_count: bool = False


def count_layout(count: int) -> Layout:
    return Layout((count,), (0,), UINT8)


# Tuples, lists and dicts of slots and of plain values, which stay as they were planned.
Tree: TypeAlias = object


class Model:
    """Its program's inputs are the slots of its parameters, by position, and then its state, in order.

    `layouts` are the slots', of which it changes those that are `written`. A plan shows its choices for the
    sizes of the `example`, if there is one.
    """

    def __init__(
        self,
        name: str,
        front_end: FrontEnd,
        parameters: Mapping[str, Tree],
        layouts: Sequence[Layout],
        state: Mapping[str, NDArray | Layout],
        written: frozenset[int],
        example: Mapping[Dim, int],
    ) -> None:
        self.__name__ = name
        self.parameters, self.layouts, self.written, self.example = parameters, layouts, written, example
        self._dense = [slot for slot, x in enumerate(layouts) if slot not in written and _is_row_major(x)]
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

    def __reduce__(self) -> tuple[object, ...]:
        raise UnsupportedError("a model's plan travels as a file: use plan.save and tw.load")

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
        inputs = self.inputs(args, kwargs)
        for slot in self._dense:
            inputs[slot] = _without_gaps(inputs[slot])
        for slot in self.written:
            others = (x for other, x in enumerate(inputs) if other != slot)
            if any(_may_share_memory(inputs[slot], x) for x in (*others, *self.state.values())):
                raise UnsupportedError(
                    f"an argument that {self.__name__} writes may not overlap another array"
                )
        return Call(self.operator, (*inputs, *self.state.values()), outs, (), ())


def _is_row_major(layout: Layout) -> bool:
    return same(layout, Layout.dense(layout.shape, layout.dtype))


def _without_gaps(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array if array.flags.c_contiguous else array.copy()
    return array.contiguous() if is_tensor(array) else array


def _may_share_memory(one: Array, other: Array) -> bool:
    on_host = (not isinstance(x, Layout) and getattr(x, "is_cpu", True) for x in (one, other))
    return all(on_host) and np.may_share_memory(contents_of(one), contents_of(other))


def is_blank(array: NDArray) -> bool:
    """Whether all its bits are 0, as a fresh cache's are."""
    return not np.ascontiguousarray(array).reshape(-1).view(np.uint8).any()


def filled(tree: Tree, arrays: Sequence[object]) -> object:
    if isinstance(tree, Slot):
        return arrays[tree.position]
    if isinstance(tree, dict):
        return {key: filled(item, arrays) for key, item in tree.items()}
    return type(tree)(filled(item, arrays) for item in tree) if isinstance(tree, tuple | list) else tree


def plain(value: object, slot_of: Callable[[object], Slot | None] = lambda _: None) -> Tree:
    """Records become dicts, since the process that loads a file need not have their classes."""
    if slot := value if isinstance(value, Slot) else slot_of(value):
        return slot
    if isinstance(value := _opened(value), Mapping):
        return {key: plain(item, slot_of) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(plain(item, slot_of) for item in value)
    return value


def _opened(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type | Mapping):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value


def _counted(name: str, value: Any) -> Array:
    if isinstance(value, Layout):
        return value
    try:
        count = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not 0 <= count <= MAX_DIM:
        raise ArgumentError(f"{name} is {count}, and must lie within 0 to {MAX_DIM}")
    return np.ndarray((count,), UINT8, _ONE_BYTE, 0, (0,))


def _slots(name: str, tree: Tree, value: object) -> Iterator[tuple[int, Array]]:
    """The arrays of an argument, which must be built as it was planned."""
    if isinstance(tree, Slot):
        if value is tree:
            raise ArgumentTypeError(f"{name} is missing")
        yield tree.position, _counted(name, value) if tree.is_count else value
    elif (
        isinstance(tree, dict)
        and isinstance(items := _opened(value), Mapping)
        and tree.keys() == items.keys()
    ):
        for key, item in tree.items():
            yield from _slots(f"{name}[{key!r}]", item, items[key])
    elif isinstance(tree, tuple | list) and isinstance(value, tuple | list) and len(tree) == len(value):
        for position, item in enumerate(tree):
            yield from _slots(f"{name}[{position}]", item, value[position])
    elif (
        isinstance(tree, dict | tuple | list)
        or hasattr(value, "__len__") != isinstance(tree, str)
        or value != tree
    ):
        raise ArgumentError(f"{name} was planned as {tree!r}, and only arrays may change: make another plan")
