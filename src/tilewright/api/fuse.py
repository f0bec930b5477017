"""`tw.fuse`: a NumPy function as an operator."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple, overload

import numpy as np

from tilewright.api.dispatch import CAPTURE, Operator
from tilewright.api.plan import as_optimisations, as_precision, has_parameter
from tilewright.compiler.targets import Target
from tilewright.frontends.numpy import PinnedScalarChanged, Symbol
from tilewright.frontends.numpy.trees import flatten, unflatten
from tilewright.ir.backend import Options, Precision
from tilewright.ir.errors import ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.runtime.linking import picker

_SCALAR_TYPES = (int, float, np.integer, np.floating)


@overload
def fuse(
    fn: Callable[..., Any],
    /,
    *,
    target: Target = "cpu",
    disable: str | Iterable[str] = (),
    precision: Precision | None = None,
) -> "Fused": ...


@overload
def fuse(
    *, target: Target = "cpu", disable: str | Iterable[str] = (), precision: Precision | None = None
) -> Callable[[Callable[..., Any]], "Fused"]: ...


def fuse(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    target: Target = "cpu",
    disable: str | Iterable[str] = (),
    precision: Precision | None = None,
) -> Any:
    """Compile a function of NumPy arrays into as few kernels as its graph allows.

    It is traced once for each set of layouts. `disable` turns off optimisations by name. `precision` is
    "exact", "fast", or None to take only the shortcuts that a result has slack for.
    """
    if fn is None:
        return functools.partial(fuse, target=target, disable=disable, precision=precision)
    if not callable(fn):
        raise ArgumentTypeError(f"fuse takes a function, not {fn!r}; give target= and disable= by keyword")
    return Fused(fn, target, as_optimisations(disable), as_precision(precision))


class Fused:
    """What `fuse` returns. It takes the function's arguments, and `out=` unless that is one of them."""

    def __init__(
        self,
        fn: Callable[..., Any],
        target: Target,
        disable: frozenset[str],
        precision: Precision | None = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._function = fn
        self.target = target
        self.disable = disable
        self.precision = precision
        self._options = Options(None, disable, precision)
        self._owns_out = has_parameter(fn, "out")
        self._operator = Operator(
            getattr(fn, "__name__", type(fn).__name__), formula=functools.partial(_call, fn)
        )
        self._pinned: frozenset[int] = frozenset()  # the scalars that have been seen to shape the graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return self._bind(args, kwargs, self.target)
            except PinnedScalarChanged as change:
                if change.positions <= self._pinned:
                    raise
                self._pinned |= change.positions

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Target) -> Any:
        out = None
        if "out" in kwargs and not self._owns_out:
            kwargs = dict(kwargs)
            out = kwargs.pop("out")
        values = (*args, *kwargs.values())
        statics, pick_arrays, pick_scalars = _sort_flat(tuple(map(type, values)), *kwargs)
        if statics is None:
            leaves: list[Any] = []
            statics, pick_arrays, pick_scalars = _sort(args, kwargs, leaves)
            values = tuple(leaves)
        scalars = pick_scalars(values)
        if self._pinned and target is not CAPTURE and Symbol not in map(type, scalars):
            statics += tuple(repr(x) for position, x in enumerate(scalars) if position in self._pinned)
        return self._operator(pick_arrays(values), statics, scalars, out, target, self._options)

    @staticmethod
    def _structure(statics: Any) -> Any:
        """What a plan's calls must agree on: a float may well become an int."""
        tree, kinds = statics
        return tree, tuple(map(bool, kinds))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it is a decorated definition, which hides the function itself. Plans do not travel."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        if is_named and self.__module__ != "__main__":
            return name
        return Fused, (
            self._findable if is_named else self._function,
            self.target,
            self.disable,
            self.precision,
        )

    @functools.cached_property
    def _findable(self) -> Callable[..., Any]:
        """The function under a name that leads to it, which is this property's.

        A script's functions go by name under pickle, as multiprocessing needs, and by value under
        cloudpickle, whose workers have never seen the script.
        """
        fn = self._function
        if not isinstance(fn, FunctionType):
            return fn
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        twin.__kwdefaults__ = fn.__kwdefaults__
        twin.__qualname__ = f"{fn.__qualname__}._findable"
        return twin

    def __repr__(self) -> str:
        return f"<fused {self._operator.name} for {self.target}>"


class _Sorting(NamedTuple):
    """A call's structure, and how to pick the arrays and the scalars from its leaves."""

    statics: Any
    pick_arrays: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    pick_scalars: Callable[[tuple[Any, ...]], tuple[Any, ...]]


def _sort(args: tuple[Any, ...], kwargs: dict[str, Any], leaves: list[Any]) -> _Sorting:
    tree = flatten((args, kwargs), lambda value: _is_leaf(value.__class__), leaves)
    return _sorting(tree, [leaf.__class__ for leaf in leaves])


@functools.lru_cache(maxsize=1024)
def _sort_flat(types: tuple[type, ...], *keywords: str) -> _Sorting:
    """The same from the arguments' types alone, if all are leaves. Otherwise the statics are None."""
    if not all(map(_is_leaf, types)):
        return _Sorting(None, tuple, tuple)
    stand_ins = (None,) * (len(types) - len(keywords)), dict.fromkeys(keywords)
    return _sorting(flatten(stand_ins, lambda value: value is None, []), types)


def _sorting(tree: Any, types: Sequence[type]) -> _Sorting:
    # Scalars are told apart by type, since that bears on promotion.
    kinds = tuple(kind if issubclass(kind, _SCALAR_TYPES) else None for kind in types)
    arrays, scalars = (
        [i for i, kind in enumerate(kinds) if bool(kind) == wanted] for wanted in (False, True)
    )
    return _Sorting((tree, kinds), picker(arrays), picker(scalars))


def _call(function: Callable[..., Any], arrays: Sequence[Any], statics: Any, scalars: Sequence[Any]) -> Any:
    """Call the function with its arguments put back together."""
    tree, kinds, *_ = statics
    array_supply, scalar_supply = iter(arrays), iter(scalars)
    args, kwargs = unflatten(tree, (next(scalar_supply if kind else array_supply) for kind in kinds))
    return function(*args, **kwargs)


def _is_leaf(kind: type) -> bool:
    """Arrays and numbers. A bool is structure, since it is there to be branched on."""
    if issubclass(kind, (*_SCALAR_TYPES, np.bool_)):
        return kind not in (bool, np.bool_)
    return kind is Layout or (
        kind is not Symbol and (hasattr(kind, "__dlpack__") or hasattr(kind, "__array__"))
    )
