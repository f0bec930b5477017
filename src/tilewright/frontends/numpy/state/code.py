"""The images of the user's modules, functions, classes and instances."""

import argparse
import builtins
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, cached_property, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from tilewright.frontends.numpy.state import containers, libraries
from tilewright.frontends.numpy.state.containers import Change
from tilewright.frontends.numpy.tape import Slot

if TYPE_CHECKING:
    from tilewright.frontends.numpy.state.mirror import Mirror

MISSING = object()

# Library classes whose instances are there to hold the user's attributes.
_RECORDS = (SimpleNamespace, argparse.Namespace, threading.local)
_NATIVE_BASES = (object, tuple, list, dict, OrderedDict, set, deque, SimpleNamespace, threading.local)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of a class's flags
_WRAPPERS = (MethodType, partial, staticmethod, classmethod, property, cached_property)
# What a mirrored class does without. An image's death must not close what the real object holds.
_LEFT_OUT = frozenset({"__slots__", "__dict__", "__weakref__", "__del__", "__init_subclass__"})


class Transparent:
    """A callable that, inside a trace, is the function that it wraps."""

    _function: Callable[..., Any]

    def _inlined(self, function: Callable[..., object]) -> Callable[..., object]:
        """What is called in its place, given the image of that function."""
        raise NotImplementedError


def is_code(value: object) -> bool:
    return isinstance(value, (ModuleType, FunctionType, BuiltinMethodType, type, Transparent, *_WRAPPERS))


def reflect_code(mirror: "Mirror", slot: Slot, is_argument: bool) -> object:
    """None if it is no code of the user's, nor wraps any."""
    value, tape = slot.value, mirror.tape

    def part(name: str) -> Any:
        return mirror.reflect(tape.read("getattr({}, {})", slot, name))

    if isinstance(value, Transparent):
        return mirror.remember(mirror.fixed(slot), value._inlined(mirror.image_of(value._function)))
    if isinstance(value, FunctionType):
        return _function(mirror, slot, is_argument) if _is_users(value) else None
    if isinstance(value, ModuleType) and not libraries.is_library(value.__name__):
        return mirror.remember(mirror.fixed(slot), _Module(_globals(mirror, vars(value))))
    if isinstance(value, type) and _can_mirror(value) and not libraries.is_library_class(value):
        return _mirror_class(mirror, mirror.fixed(slot))
    is_method = isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | None)
    if not (is_method or type(value) in _WRAPPERS):
        return None
    tape.require_same("type({})", slot)
    if is_method:
        tape.require_equal("{}.__name__", slot)
        return getattr(part("__self__"), value.__name__)
    match value:
        case MethodType() if isinstance(owner := part("__self__"), libraries.Refusing):
            return getattr(owner, value.__name__)
        case MethodType():
            return MethodType(part("__func__"), part("__self__"))
        case partial():
            return partial(part("func"), *part("args"), **part("keywords"))
        case property():
            return property(part("fget"), part("fset"), part("fdel"))
        case cached_property():
            twin = cached_property(part("func"))
            twin.attrname = value.attrname
            return twin
    return type(value)(part("__func__"))


def _is_users(function: FunctionType) -> bool:
    """A library's decorator, such as `contextmanager`, is mirrored for the sake of what it wraps."""
    wrapped = vars(function).get("__wrapped__")
    return not libraries.is_library(function.__globals__.get("__name__")) or (
        isinstance(wrapped, FunctionType) and _is_users(wrapped)
    )


class Names:
    """The attributes or variables that one image has fetched from its original, and so what has changed."""

    def __init__(
        self,
        mirror: "Mirror",
        slot: Slot,
        read: Callable[[str], Slot],
        current: Callable[[], Mapping[str, object]],
        setters: tuple[Callable[..., object], Callable[..., object]],
    ) -> None:
        self.slot = slot
        self.fetched: dict[str, object] = {}
        self.mirror = mirror
        self._read = read
        self._current = current
        self._set, self._delete = setters
        mirror.holders.append(self)

    def fetch(self, name: str, *, is_argument: bool = False) -> object:
        if name not in self.fetched:
            self.fetched[name] = self.mirror.reflect(self._read(name), is_argument=is_argument)
        return self.fetched[name]

    def changes(self) -> list[Change]:
        current = self._current()
        fetched = {name: value for name, value in self.fetched.items() if not _is_special(name)}
        gone = [name for name, value in fetched.items() if value is not MISSING and name not in current]
        new = [
            (name, value) for name, value in current.items() if self.fetched.get(name, MISSING) is not value
        ]
        return [
            *(Change(self._delete, (self.slot, name)) for name in gone),
            *(Change(self._set, (self.slot, *named)) for named in new),
        ]


# Modules and functions


class _Globals(dict[str, object]):
    """Python looks names up through `__missing__` in a subclass of dict, and stores straight into it.

    It serves as its own built-ins too, which is where a class body turns.
    """

    def __init__(self, mirror: "Mirror", real: dict[str, object]) -> None:
        own: dict[str, object] = {
            name: real[name] for name in ("__name__", "__package__", "__spec__") if name in real
        }
        super().__init__(own, __builtins__=self, __import__=partial(_import, mirror))
        self._real = real
        self._mirror = mirror
        self._names = Names(
            mirror,
            mirror.tape.constant(real),
            lambda name: mirror.tape.read("{}.get({}, {})", real, name, MISSING),
            lambda: {name: value for name, value in self.items() if not _is_special(name)},
            (dict.__setitem__, dict.__delitem__),
        )

    def get(self, name: str, default: object = None) -> object:
        if not super().__contains__(name) and name not in self._names.fetched:
            if _is_special(name) and name != "__getattr__":
                return self._real.get(name, default)
            if (value := self._names.fetch(name)) is not MISSING:
                self[name] = value
        return super().get(name, default)

    def __contains__(self, name: Any) -> bool:
        return self.get(name, MISSING) is not MISSING

    def __missing__(self, name: str) -> object:
        if (value := self.get(name, MISSING)) is not MISSING:
            return value
        return self._mirror.image_of(vars(builtins)[name])


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _globals(mirror: "Mirror", real: dict[str, object]) -> _Globals:
    if id(real) not in mirror.namespaces:
        mirror.namespaces[id(real)] = _Globals(mirror, real)
    return mirror.namespaces[id(real)]  # type: ignore[return-value]


def _import(mirror: "Mirror", *args: Any, **kwargs: Any) -> object:
    return mirror.image_of(builtins.__import__(*args, **kwargs))


class _Module:
    def __init__(self, names: _Globals) -> None:
        object.__setattr__(self, "__dict__", names)

    def __getattr__(self, name: str) -> object:
        names = vars(self)
        if name in names:
            return names[name]
        if "__getattr__" in names:
            return names["__getattr__"](name)
        raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")


def _function(mirror: "Mirror", slot: Slot, is_argument: bool) -> FunctionType:
    function, tape = slot.value, mirror.tape
    if slot.is_constant or not (function.__closure__ or is_argument):
        slot = mirror.fixed(slot)
        real_cells = [tape.constant(cell) for cell in function.__closure__ or ()]
    else:  # such a function may be made anew for each call
        tape.require_same("type({})", slot)
        tape.require_same("{}.__globals__", slot)
        count = len(function.__closure__ or ())
        real_cells = [tape.read("{}.__closure__[{}]", slot, i) for i in range(count)]
    tape.require_same("{}.__code__", slot)
    cells = [_cell(mirror, cell) for cell in real_cells]
    is_library = libraries.is_library(function.__globals__.get("__name__"))
    names = function.__globals__ if is_library else _globals(mirror, function.__globals__)
    twin = FunctionType(function.__code__, names, function.__name__, None, tuple(cell for cell, _ in cells))
    twin.__qualname__ = function.__qualname__
    mirror.remember(slot, twin)
    for _, fill in cells:
        fill()
    if function.__defaults__:
        defaults = tape.read("{}.__defaults__", slot)
        twin.__defaults__ = mirror.reflect(mirror.fixed(defaults) if slot.is_constant else defaults)
    if function.__kwdefaults__:
        twin.__kwdefaults__ = dict(mirror.reflect(tape.read("{}.__kwdefaults__", slot)))
    attributes = Names(
        mirror, slot, partial(tape.read, "getattr({}, {})", slot), partial(vars, twin), (setattr, delattr)
    )
    vars(twin).update({name: attributes.fetch(name) for name in vars(function)})
    return twin


def _cell(mirror: "Mirror", slot: Slot) -> tuple[CellType, Callable[[], None]]:
    """The image of a variable that closures share, and a function that fills it."""
    if (known := mirror.recall(slot)) is not None:
        return known, lambda: None  # type: ignore[return-value]
    cell = CellType()
    mirror.remember(slot, cell)

    def current() -> dict[str, object]:
        value = _contents(cell)
        return {} if value is MISSING else {"cell_contents": value}

    def read(name: str) -> Slot:
        is_empty = _contents(slot.value) is MISSING
        return mirror.tape.call(_contents, slot) if is_empty else mirror.tape.read("{}.cell_contents", slot)

    def fill() -> None:
        if (
            value := Names(mirror, slot, read, current, (setattr, delattr)).fetch("cell_contents")
        ) is not MISSING:
            cell.cell_contents = value

    return cell, fill


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


# Classes and instances


class Mirrored(type):
    """The metaclass of a copy of a user's class. Its methods see mirrored globals, and its bases are such
    copies too, so `super()` stays in the mirror.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, other: type) -> bool:
        is_copy = cls in _originals
        return type.__subclasscheck__(cls, other) or (is_copy and issubclass(original(other), original(cls)))


_originals: WeakKeyDictionary[type, type] = WeakKeyDictionary()


def original(kind: type) -> type:
    return _originals.get(kind, kind)


@cache
def _metaclass(real: type) -> type:
    if real is type:
        return Mirrored
    bases = (_metaclass(base) for base in real.__bases__ if issubclass(base, type))
    return type(real.__name__, (*bases, real), {})


def _can_mirror(kind: type) -> bool:
    """Callers catch the real exceptions, and compare with the real members of an enumeration."""
    is_python = bool(kind.__flags__ & _HEAP_TYPE) and not kind.__flags__ & _IMMUTABLE_TYPE
    is_special = issubclass(kind, BaseException | Enum | type) or getattr(kind, "_is_protocol", False)
    return is_python and not is_special and native_base(kind) in _NATIVE_BASES


def native_base(kind: type) -> Any:
    """The class that allocates the instances."""
    while kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE:
        if type(vars(kind).get("__new__")) is BuiltinMethodType:
            break
        kind = kind.__base__ or object
    return kind


def library_base(kind: type) -> Any:
    """The nearest class whose methods are not the user's."""
    base: Any = kind
    while isinstance(base, Mirrored) or not libraries.is_library_class(base):
        base = base.__base__
    return base


class _Member:
    """An attribute of a mirrored class, which is reflected when it is first used."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __get__(self, instance: object, owner: type | None = None) -> object:
        value = self._fetch()
        get = getattr(type(value), "__get__", None)
        return value if get is None else get(value, instance, owner)


class _DataMember(_Member):
    def __set__(self, instance: object, value: object) -> None:
        self._fetch().__set__(instance, value)

    def __delete__(self, instance: object) -> None:
        self._fetch().__delete__(instance)


def _mirror_class(mirror: "Mirror", slot: Slot) -> type:
    real, tape = slot.value, mirror.tape
    is_users = not libraries.is_library_class(real)
    body: dict[str, Any] = {"__module__": real.__module__, "__qualname__": real.__qualname__}

    def current() -> dict[str, object]:
        """Members that are still as they were made count as what they fetched."""
        now = {name: value for name, value in vars(kind).items() if not _is_special(name)}
        kept = {
            name: value for name, value in names.fetched.items() if vars(kind).get(name) is body.get(name)
        }
        return {name: value for name, value in now.items() if value is not body.get(name, MISSING)} | kept

    names = Names(
        mirror,
        slot,
        lambda name: tape.read("{}.get({}, {})", tape.read("{}.__dict__", slot), name, MISSING),
        current,
        (type.__setattr__, type.__delattr__),
    )
    for name, value in vars(real).items() if is_users else ():
        if name in _LEFT_OUT or isinstance(value, MemberDescriptorType | GetSetDescriptorType):
            continue
        if _is_special(name) and not isinstance(value, (FunctionType, Transparent, *_WRAPPERS)):
            body[name] = value
        else:
            member = _DataMember if hasattr(type(value), "__set__") else _Member
            body[name] = member(partial(names.fetch, name))
    base = library_base(real)
    if real.__getattribute__ is base.__getattribute__:
        body["__getattribute__"] = _with_attribute(mirror, base.__getattribute__)
    if real.__delattr__ is base.__delattr__:
        body["__delattr__"] = _with_attribute(mirror, base.__delattr__)
    bases = tuple(map(mirror.image_of, real.__bases__)) if is_users else (real,)
    kind: type = type.__new__(_metaclass(real.__class__), real.__name__, bases, body)
    _originals[kind] = real
    if is_users:
        mirror.remember(slot, kind)
    return kind


def _with_attribute(
    mirror: "Mirror", method: Callable[[object, str], object]
) -> Callable[[Any, str], object]:
    def hook(image: object, name: str) -> object:
        if (attributes := mirror.namespaces.get(id(image))) is not None:
            attributes.look_for(name)  # type: ignore[attr-defined]
        return method(image, name)

    return hook


class _Attributes(Names):
    """Those of an instance. Its image keeps them in a dict, whether or not the original has slots."""

    def __init__(self, mirror: "Mirror", slot: Slot, image: object) -> None:
        real, base = slot.value, native_base(type(slot.value))
        self._own: dict[str, object] = base.__getattribute__(image, "__dict__")
        self._kind = type(image)
        self._slots = {
            name: member
            for kind in type(real).__mro__[::-1]
            for name, member in vars(kind).items()
            if type(member) is MemberDescriptorType and "__slots__" in vars(kind)
        }
        self._has_dict = hasattr(real, "__dict__")
        setters = base.__setattr__, base.__delattr__
        super().__init__(mirror, slot, self._read_attribute, lambda: self._own, setters)

    def _read_attribute(self, name: str) -> Slot:
        tape = self.mirror.tape
        if name in self._slots:
            return tape.call(_in_slot, self._slots[name], self.slot)
        if not self._has_dict:
            return tape.constant(MISSING)
        return tape.read("{}.get({}, {})", tape.read("{}.__dict__", self.slot), name, MISSING)

    def look_for(self, name: str, *, is_argument: bool = False) -> None:
        if name == "__dict__":
            self.fetch_all()
        if _is_special(name) or name in self._own or name in self.fetched:
            return
        if (value := self.fetch(name, is_argument=is_argument)) is not MISSING:
            self._own[name] = value
            return
        for kind in self._kind.__mro__:  # each class that lacks it must go on lacking it
            if name in vars(kind) or not isinstance(kind, Mirrored):
                break
            tape = self.mirror.tape
            tape.require_same("{} in {}", name, tape.read("{}.__dict__", original(kind)))

    def fetch_all(self, *, is_argument: bool = False) -> None:
        if self._has_dict:
            self.mirror.tape.require_equal("tuple({}.__dict__)", self.slot)
        for name in [*self._slots, *(vars(self.slot.value) if self._has_dict else ())]:
            self.look_for(name, is_argument=is_argument)


def _in_slot(member: MemberDescriptorType, instance: object) -> object:
    with suppress(AttributeError):
        return member.__get__(instance)
    return MISSING


def is_record(value: object) -> bool:
    """What an argument's arrays are taken out of at once, in order, as they are out of a list."""
    return type(value) is SimpleNamespace or is_dataclass(type(value))


def reflect_instance(mirror: "Mirror", slot: Slot, is_argument: bool) -> object:
    """None if its class is not the user's, and no mere record."""
    real = type(slot.value)
    is_users = not libraries.is_library_class(real)
    if not (_can_mirror(real) if is_users else real in _RECORDS or libraries.holds_parameters(real)):
        return None
    mirror.tape.require_same("type({})", slot)
    kind = mirror.image_of(real) if is_users else _mirror_class(mirror, mirror.tape.constant(real))
    base = native_base(real)
    image = mirror.remember(slot, base.__new__(kind))
    attributes = mirror.namespaces[id(image)] = _Attributes(mirror, slot, image)
    # A class's own hook may read the image's dict, with no word to ours.
    if (is_argument and is_record(slot.value)) or real.__getattribute__ is not base.__getattribute__:
        attributes.fetch_all(is_argument=is_argument)
    if issubclass(base, list | dict | set | deque):
        containers.Contents(mirror, slot, image, base, is_argument)
    return image
