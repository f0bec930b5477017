"""The images of tuples, lists, dicts and their kin."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tilewright.frontends.numpy.tape import Slot

if TYPE_CHECKING:
    from tilewright.frontends.numpy.state.mirror import Mirror

# State with more items than this, such as a vocabulary, is read an item at a time.
_MAX_EAGER_ITEMS = 64
_PLAIN_TYPES = frozenset({int, float, str, bytes, bool, type(None)})


class Change(NamedTuple):
    """A call that does to a real object what was done to its image. Operands are slots or images."""

    function: Callable[..., object]
    operands: tuple[object, ...]


def is_container(value: object) -> bool:
    return isinstance(value, list | deque | set | Mapping)


def reflect_immutable(mirror: "Mirror", slot: Slot, is_argument: bool) -> object:
    value, tape = slot.value, mirror.tape
    tape.require_same("type({})", slot)
    if isinstance(value, slice):
        parts = (tape.read(f"{{}}.{name}", slot) for name in ("start", "stop", "step"))
        return slice(*(mirror.reflect(part, is_argument=is_argument) for part in parts))
    items = reflect_items(mirror, slot, is_argument)
    kind = mirror.image_of(type(value))
    return tuple.__new__(kind, items) if kind is not type(value) else getattr(kind, "_make", kind)(items)


def reflect_items(mirror: "Mirror", slot: Slot, is_argument: bool) -> list[object]:
    """Those of a list or a tuple."""
    items, tape = slot.value, mirror.tape
    if slot.is_constant and isinstance(items, tuple):
        return [mirror.image_of(item) for item in items]
    if not is_argument and len(items) > _MAX_EAGER_ITEMS and _PLAIN_TYPES.issuperset(map(type, items)):
        tape.require_same("{} == {}", slot, items[:])
        return list(items)
    tape.require_equal("len({})", slot)
    return [mirror.reflect(tape.read("{}[{}]", slot, i), is_argument=is_argument) for i in range(len(items))]


def reflect_container(mirror: "Mirror", slot: Slot, is_argument: bool) -> object:
    value = slot.value
    mirror.tape.require_same("type({})", slot)
    if isinstance(value, list | Mapping) and not is_argument:
        is_growing = mirror.lessons.varies((slot.path, len), len(value))
        if is_growing or len(value) > _MAX_EAGER_ITEMS or not isinstance(value, list | dict):
            return mirror.remember(slot, Lazy(mirror, slot))
    image = mirror.remember(slot, _empty_like(mirror, slot))
    Contents(mirror, slot, image, type(value), is_argument)
    return image


def _empty_like(mirror: "Mirror", slot: Slot) -> Any:
    value = slot.value
    if isinstance(value, defaultdict):
        return defaultdict(mirror.reflect(mirror.tape.read("{}.default_factory", slot)))
    if isinstance(value, deque):
        mirror.tape.require_equal("{}.maxlen", slot)
        return deque(maxlen=value.maxlen)
    return type(value)() if isinstance(value, list | dict | set) else {}


class Contents:
    """Fills the image of a container. `base` has the methods that reach its items, and none of the user's."""

    def __init__(self, mirror: "Mirror", slot: Slot, image: Any, base: Any, is_argument: bool) -> None:
        self.slot = slot
        self._image = image
        self._base = base
        self._own: Any = base if isinstance(image, base) else type(image)
        tape = mirror.tape
        if issubclass(base, Mapping):
            keys = tape.read("tuple({}.__iter__({}))", base, slot)
            if {str, int}.issuperset(map(type, keys.value)):
                tape.require_equal("{}", keys)
                names = list(keys.value)
            else:
                names = reflect_items(mirror, keys, False)
            if (
                type(slot.value) is dict
                and len(names) <= _MAX_EAGER_ITEMS
                and all(type(x) is str for x in names)
            ):
                values = [
                    mirror.reflect(tape.read("{}[{}]", slot, x), is_argument=is_argument) for x in names
                ]
            else:
                values = reflect_items(mirror, tape.read("tuple({}.values({}))", base, slot), is_argument)
            for name, item in zip(names, values, strict=True):
                self._own.__setitem__(image, name, item)
        else:
            is_listed = type(slot.value) is list
            items = slot if is_listed else tape.read("tuple({}.__iter__({}))", base, slot)
            refill(base, image, reflect_items(mirror, items, is_argument))
        self._before = self._items()
        mirror.holders.append(self)

    def _items(self) -> list[Any]:
        return list((self._own.items if issubclass(self._base, Mapping) else self._own.__iter__)(self._image))

    def changes(self) -> list[Change]:
        base, before, after = self._base, self._before, self._items()
        if not issubclass(base, Mapping):
            is_same = len(before) == len(after) and all(map(operator.is_, before, after))
            return [] if is_same else [Change(refill, (base, self.slot, after))]
        old, new = dict(before), dict(after)
        # Keys that are still in their order stay where they are. The others go to the end, in turn.
        staying, remaining = set(), iter(old)
        for key in new:
            if key not in remaining:
                break
            staying.add(key)
        changes: list[tuple[Any, ...]] = [(base.__delitem__, key) for key in old if key not in staying]
        changes += [
            (base.__setitem__, key, item) for key, item in after if key not in staying or old[key] is not item
        ]
        return [Change(function, (self.slot, *operands)) for function, *operands in changes]


def refill(base: Any, container: object, items: Iterable[object]) -> None:
    if issubclass(base, list):
        list.__setitem__(container, slice(None), items)  # type: ignore[call-overload]
    else:
        base.clear(container)
        (base.update if issubclass(base, set) else base.extend)(container, items)


class Lazy:
    """The image of a large or growing list or mapping. Only what is read of it is guarded.

    Looking up an item and appending leave the rest unread. Any other use makes an ordinary image.
    """

    def __init__(self, mirror: "Mirror", slot: Slot) -> None:
        self.slot = slot
        self._mirror = mirror
        self._kind = type(slot.value)
        self._appended: list[object] = []
        self._image: Any = None
        mirror.holders.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def _whole(self) -> Any:
        if self._image is None:
            self._image = _empty_like(self._mirror, self.slot)
            Contents(self._mirror, self.slot, self._image, self._kind, False)
            while self._appended:
                self._image.append(self._appended.pop(0))
        return self._image

    def _is_unread(self, key: object) -> bool:
        return self._image is None and not self._appended and type(key) in (str, int)

    def __getitem__(self, key: Any) -> object:
        is_list = issubclass(self._kind, list)
        if not self._is_unread(key) or not (is_list or key in self):
            return self._whole()[key]
        if is_list and not -len(self.slot.value) <= key < len(self.slot.value):
            return self._whole()[key]
        return self._mirror.reflect(self._mirror.tape.read("{}[{}]", self.slot, key))

    def __contains__(self, key: object) -> bool:
        if not self._is_unread(key) or issubclass(self._kind, list):
            return key in self._whole()
        self._mirror.tape.require_same("{} in {}", key, self.slot)
        return key in self.slot.value

    def __len__(self) -> int:
        if self._image is not None:
            return len(self._image)
        self._mirror.tape.require_equal("len({})", self.slot)
        return len(self.slot.value) + len(self._appended)

    def __getattr__(self, name: str) -> object:
        if name == "append" and self._image is None and issubclass(self._kind, list):
            return lambda item: (self._appended if self._image is None else self._image).append(item)
        if name == "get" and issubclass(self._kind, Mapping):
            return lambda key, default=None: self[key] if key in self else default  # noqa: SIM401
        if not hasattr(self._kind, name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        return getattr(self._whole(), name)

    def __setitem__(self, key: object, item: object) -> None:
        if not issubclass(self._kind, list | MutableMapping):
            raise TypeError(f"{self._kind.__name__!r} object does not support item assignment")
        self._whole()[key] = item

    def changes(self) -> list[Change]:
        return [Change(list.extend, (self.slot, self._appended))] if self._appended else []


def _forwarded(function: Callable[..., object], *, reflected: bool = False) -> Callable[..., object]:
    def method(lazy: Lazy, *operands: object) -> object:
        whole = lazy._whole()
        result = function(*operands, whole) if reflected else function(whole, *operands)
        return lazy if result is whole else result

    return method


for _name in ("delitem", "eq", "ne", "add", "mul", "or", "iadd", "imul", "ior"):
    setattr(Lazy, f"__{_name}__", _forwarded(getattr(operator, f"__{_name}__")))
for _name in ("add", "mul", "or"):
    setattr(Lazy, f"__r{_name}__", _forwarded(getattr(operator, f"__{_name}__"), reflected=True))
for _function in (iter, reversed, repr):
    setattr(Lazy, f"__{_function.__name__}__", _forwarded(_function))
