"""The images of code that is not the user's: NumPy, Python's own library, and a few more.

Such code is taken to be pure and to stay as it is, but for what this module lists.
"""

import contextvars
import math
import os
import queue
import random
import sys
import sysconfig
import time
import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tilewright.frontends.numpy.scalars import Symbol, computed, is_number, pinned, private
from tilewright.frontends.numpy.state import extents
from tilewright.frontends.numpy.state.containers import Lazy
from tilewright.frontends.numpy.tape import Slot
from tilewright.frontends.numpy.tracer import Listed, Tracer, numpy_name
from tilewright.ir.errors import TraceError
from tilewright.ir.sizes import Size

if TYPE_CHECKING:
    from tilewright.frontends.numpy.state.mirror import Mirror

_LIBRARIES = frozenset({"numpy", "scipy", "ml_dtypes", "torch", "jax", "pandas", "tilewright"})

# What may answer differently each time, and changes nothing. These are asked again on each call.
_QUERIES = (os.getenv, time.time, time.time_ns, time.monotonic, time.perf_counter)
_QUERIED = {contextvars.ContextVar: "get", weakref.ref: "__call__"}

DRAWS = (
    "a random draw cannot be traced, as every call would repeat it: draw outside the fused function, and "
    "pass the numbers in"
)
_RANDOM_MODULES = ("secrets", "uuid")
_TORCH_RANDOM = ("rand", "normal", "bernoulli", "multinomial", "poisson")


@cache
def is_library(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    file = getattr(sys.modules.get(package), "__file__", None)  # a user's module may have such a name too
    return file is None or file.startswith((sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")))


def is_library_class(kind: type) -> bool:
    """`make_dataclass` says that its classes are in `types`."""
    return is_library(kind.__module__) and not (
        kind.__module__ == "types" and "__dataclass_fields__" in vars(kind)
    )


def holds_parameters(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.nn.Module)


class Refusing:
    """The image of an object whose every use changes it, in a way that a compiled call cannot repeat."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(self._message)

    def __getattr__(self, name: str) -> "Refusing":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    __next__ = __iter__ = __call__


class _Library:
    """A library's module, whose attributes are given their images too."""

    _mirror: "Mirror"

    def __init__(self, mirror: "Mirror", module: ModuleType) -> None:
        vars(self).update(_mirror=mirror, _module=module, __name__=module.__name__)

    def __getattr__(self, name: str) -> object:
        value, mirror = getattr(self._module, name), self._mirror
        is_reflected = callable(value) or isinstance(value, ModuleType) or value is os.environ
        vars(self)[name] = mirror.image_of(value) if is_reflected else value
        return vars(self)[name]

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise TraceError(f"assigning to {self.__name__}.{name} cannot be traced: do it outside the function")


class _Queried:
    def __init__(self, mirror: "Mirror", slot: Slot, method: str) -> None:
        self._ask = partial(_ask, mirror, mirror.tape.read("getattr({}, {})", slot, method))
        self._method = method

    def __call__(self) -> object:
        return self._ask()

    def __getattr__(self, name: str) -> object:
        return self._ask if name == self._method else Refusing(f"a call of .{name} cannot be traced")


def _ask(mirror: "Mirror", function: Slot, *args: object) -> object:
    answer = mirror.tape.call(function, *map(pinned, args))  # type: ignore[arg-type]
    if is_number(answer.value):
        mirror.lessons.varying.add(answer.path)
    return mirror.reflect(answer)


def reflect_library(mirror: "Mirror", slot: Slot, is_argument: bool) -> object:
    """None if it needs no image."""
    value = slot.value
    if type(value) in _QUERIED:
        mirror.tape.require_same("type({})", slot)
        return mirror.remember(slot, _Queried(mirror, slot, _QUERIED[type(value)]))
    if (refusal := _refusal_of(value)) is not None:
        mirror.tape.require_same("type({})", slot)
        return mirror.remember(slot, Refusing(refusal))
    image = _Library(mirror, value) if isinstance(value, ModuleType) else _image_of_function(mirror, value)
    return None if image is None else mirror.remember(mirror.fixed(slot), image)


def _refusal_of(value: object) -> str | None:
    kind = type(value)
    is_generator = kind.__module__.startswith("numpy.random") or isinstance(value, random.Random)
    if is_generator:
        return DRAWS
    if isinstance(value, queue.Queue | queue.SimpleQueue) or (
        isinstance(value, Iterator) and is_library_class(kind) and not hasattr(value, "write")
    ):
        return (
            f"a use of this {kind.__name__} cannot be traced, as a compiled call would skip it: use it "
            "outside the fused function"
        )
    return None


def _image_of_function(mirror: "Mirror", function: Any) -> Callable[..., object] | None:
    if not callable(function) or isinstance(function, np.ufunc):
        return None
    module = getattr(function, "__module__", None)
    if not isinstance(module, str) or not is_library(module):
        return None
    if module == "builtins":
        return _builtin(mirror, function)
    name = getattr(function, "__name__", "")
    is_random = module in _RANDOM_MODULES or (module.startswith("torch") and name.startswith(_TORCH_RANDOM))
    if function is os.urandom or (is_random and not isinstance(function, type)):
        return Refusing(DRAWS)
    if module.startswith("numpy.random") and name in ("default_rng", "RandomState", "PCG64", "MT19937"):
        return _seeded(function)
    if function is random.Random or function is random.SystemRandom:
        return _seeded(function) if function is random.Random else Refusing(DRAWS)
    if function is np.ndarray and not mirror.keeps_real_arrays:
        return _constructor(function, partial(mirror.trace.call, "ndarray", function))
    if isinstance(function, type):
        return None
    if any(function is query for query in _QUERIES):
        return partial(_ask, mirror, mirror.tape.constant(function))
    if function is np.prod:
        return partial(_product, mirror)
    if module == "math":
        return _on_the_tape(function)
    if module.partition(".")[0] == "numpy" and name and not mirror.keeps_real_arrays:
        return partial(mirror.trace.call, numpy_name(function), function)
    return None


class _Constructor(type):
    """Stands in for a library's class, and makes its instances in a way of its own."""

    real: Any
    make: Callable[..., object]

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real)

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or issubclass(other, cls.real)

    def __getattr__(cls, name: str) -> object:
        return getattr(cls.real, name)

    def __getitem__(cls, parameters: object) -> object:
        return cls.real[parameters]

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls.make(*args, **kwargs)


def _constructor(real: Callable[..., object], make: Callable[..., object]) -> Callable[..., object]:
    return _Constructor(real.__name__, (), {"real": staticmethod(real), "make": staticmethod(make)})


def _seeded(real: Callable[..., object]) -> Callable[..., object]:
    """A generator that the function seeds itself gives the same numbers on every call."""

    def make(*args: object, **kwargs: object) -> object:
        seed = next(iter((*args, *kwargs.values())), None)
        if seed is None or isinstance(seed, Refusing):
            raise TraceError(DRAWS)
        return real(*map(pinned, args), **{name: pinned(value) for name, value in kwargs.items()})

    return _constructor(real, make)


def _product(mirror: "Mirror", values: Any, *args: object, **kwargs: object) -> object:
    """`np.prod(x.shape[1:])` stays a size."""
    if type(values) is tuple and not (args or kwargs) and Size in map(type, map(private, values)):
        return math.prod(values)
    return mirror.trace.call("prod", np.prod, values, *args, **kwargs)


def _on_the_tape(function: Callable[..., object]) -> Callable[..., object]:
    """`math.sqrt(step)` and `min(step, limit)` need no trace for each value."""

    def image(*args: Any, **kwargs: object) -> object:
        if kwargs or Symbol not in map(type, args) or not all(map(is_number, args)):
            return function(*args, **kwargs)
        plain = function(*(x.value if type(x) is Symbol else x for x in args))
        result = computed(function, *args)
        return result if is_number(plain) and not isinstance(plain, bool) else pinned(result)

    return image


def _builtin(mirror: "Mirror", function: Any) -> Callable[..., object] | None:
    """Those of Python's own functions that would see through an image, or pin a symbol for no need."""
    if function is min or function is max:
        return _on_the_tape(function)
    if function is range:
        return _constructor(range, partial(extents.sized_range, mirror))
    if function is type:
        return _constructor(type, partial(_type, mirror))
    return partial(_identity, mirror) if function is id else extents.sized_len if function is len else None


def _type(mirror: "Mirror", value: Any, *rest: Any) -> object:
    if rest:
        return type(value, *rest)
    kind = value.__class__ if type(value) in (Tracer, Symbol, Listed, Lazy) else type(value)
    return mirror.image_of(kind) if kind in (np.ndarray, range, type) else kind


def _identity(mirror: "Mirror", image: object) -> int:
    """An optimiser may key its state by the `id` of each parameter."""
    slot = mirror.originals.get(id(image))
    return id(image if slot is None else mirror.fixed(slot).value)
