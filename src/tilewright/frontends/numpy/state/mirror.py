"""From each real value to its image, and the guards under which that stands for it."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

import numpy as np

from tilewright.frontends.numpy.scalars import Symbol, is_number
from tilewright.frontends.numpy.state import aliases, code, containers, extents, libraries
from tilewright.frontends.numpy.tape import Slot
from tilewright.frontends.numpy.trace import TABLES, Trace, contents_of, is_traceable, same_bits
from tilewright.frontends.numpy.tracer import Tracer
from tilewright.ir.constants import Constant
from tilewright.ir.errors import TraceError
from tilewright.ir.layout import Layout
from tilewright.runtime.arrays import (
    NDArray,
    as_numpy,
    is_array,
    is_tensor,
    layout_of,
    require_plain_arithmetic,
)

_VALUES_TO_GENERALISE = 3
_SINGLETONS = (type(None), bool, np.bool_, type(...), Enum)
_COMPARED = (str, bytes, complex, range, frozenset, np.dtype, np.generic)


@dataclass
class Lessons:
    """What a function's earlier traces have shown about the state at each path.

    State is first taken to be steady, which makes the quickest call: an array is captured, and a number is a
    constant. What has been seen to change comes with each call, as arguments do.
    """

    last_seen: dict[Hashable, Hashable] = field(default_factory=dict)
    varying: set[Hashable] = field(default_factory=set)
    by_value: set[Hashable] = field(default_factory=set)  # arrays and numbers whose contents are needed
    # The values that traces have been made for, of each extent and of each integer that they needed.
    extents: defaultdict[Hashable, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    sized: set[Hashable] = field(default_factory=set)  # those with so many values that they are dimensions
    rigid: set[Hashable] = field(default_factory=set)  # those that have turned out not to serve as such

    @property
    def count(self) -> int:
        return len(self.varying) + len(self.by_value) + len(self.sized) + len(self.rigid)

    def varies(self, path: Hashable, identity: Hashable) -> bool:
        if self.last_seen.setdefault(path, identity) != identity:
            self.varying.add(path)
        return path in self.varying


class Holder(Protocol):
    """The image of something that can be changed."""

    slot: Slot

    def changes(self) -> list[containers.Change]: ...


@dataclass(eq=False)
class External:
    """One of the caller's arrays. `position` is that among the inputs, and None if it is captured."""

    slot: Slot
    tracer: Tracer
    position: int | None
    snapshot: NDArray | None = None  # if the function has been given its contents

    @property
    def is_written(self) -> bool:
        storage = self.tracer.storage
        if storage.known is None or self.snapshot is None:
            return storage.is_written
        return not same_bits(storage.known, self.snapshot)


class Mirror:
    def __init__(
        self,
        trace: Trace,
        lessons: Lessons,
        groups: dict[Hashable, aliases.AliasGroup],
        *,
        keeps_real_arrays: bool,
        declared: "extents.Declaration | None",
        may_generalise: bool,
    ) -> None:
        self.declared = declared
        self.shapes: list[Slot] = []  # of the arguments, if they are declared
        self.may_generalise = may_generalise
        self.keeps_real_arrays = keeps_real_arrays  # which can then be read, but not be written
        self.trace = trace
        trace.image_of = self.image_of
        trace.defers_tables &= TABLES not in lessons.by_value and not keeps_real_arrays
        self.tape = trace.numbers.tape
        self.lessons = lessons
        self.arrays: list[External] = []
        self.argument_numbers: set[Hashable] = set()
        self.holders: list[Holder] = []
        self.originals: dict[int, Slot] = {}  # by the id of an image
        self.namespaces: dict[int, object] = {}  # mirrored globals, and the attributes of each image, by id
        self.groups = groups  # of the arrays that are known to share memory with a written one, by path
        self.unions: dict[aliases.AliasGroup, External] = {}
        self.argument_count: int | None = None  # of arrays, once all have been reflected
        self._images: dict[int, tuple[Slot, object]] = {}  # by the id of the real object
        self._arrays_by_path: dict[Hashable, object] = {}
        self._unwritable: list[tuple[object, NDArray]] = []

    def reflect(self, slot: Slot, *, is_argument: bool = False) -> Any:
        """An argument's arrays and numbers are expected to change from call to call."""
        value, tape = slot.value, self.tape
        if type(value) in (Tracer, Symbol):
            raise TraceError("a traced value was kept from another call: return it instead of storing it")
        if isinstance(value, _SINGLETONS) or value is code.MISSING:
            tape.require_same("{}", slot)
        elif is_number(value) and not isinstance(value, np.complexfloating | np.timedelta64):
            return self._number(slot, is_argument)
        elif isinstance(value, _COMPARED):
            tape.require_value(slot)
        elif type(value) is Constant:
            tape.require_same("type({})", slot)
            tape.require_equal("{}.key", slot)
            return self.trace.lift(value)
        elif is_array_argument(value) if is_argument else _is_array_state(value):
            if slot.path not in self._arrays_by_path:
                self._arrays_by_path[slot.path] = self._array(slot, is_argument)
            return self._arrays_by_path[slot.path]
        elif isinstance(value, tuple | slice):
            return containers.reflect_immutable(self, slot, is_argument)
        elif (image := self.recall(slot)) is not None:
            return image
        else:
            return self._object(slot, is_argument)
        return value

    def _object(self, slot: Slot, is_argument: bool) -> object:
        for reflect in (code.reflect_code, libraries.reflect_library, code.reflect_instance):
            if (image := reflect(self, slot, is_argument)) is not None:
                return image
        if is_argument and (tokens := extents.growing_list(self, slot)) is not None:
            return self.remember(slot, tokens)
        if containers.is_container(slot.value):
            return containers.reflect_container(self, slot, is_argument)
        if slot.value.__class__.__eq__ is object.__eq__ or not isinstance(slot.value, Hashable):
            return self.remember(self.fixed(slot), slot.value)
        self.tape.require_value(slot)
        return self.remember(slot, slot.value)

    def generalises(self, path: Hashable, extent: int | None = None) -> bool:
        """Whether to make this extent a dimension. Without one, the integer at this path is meant."""
        lessons = self.lessons
        if not self.may_generalise or path in lessons.rigid:
            return False
        if path not in lessons.sized:
            seen = lessons.extents[path]
            if extent is not None:
                seen.add(extent)
            if len(seen) + (extent is None) >= _VALUES_TO_GENERALISE:
                lessons.sized.add(path)
        return path in lessons.sized

    def fixed(self, slot: Slot) -> Slot:
        """The same object as a constant, so that what is read from it need not be looked for."""
        self.tape.require_same("{}", slot)
        return self.tape.constant(slot.value)

    def remember(self, slot: Slot, image: object) -> object:
        """To be called before what an object holds is reflected, as that may lead back to it."""
        self._images[id(slot.value)] = slot, image
        self.originals[id(image)] = slot
        return image

    def recall(self, slot: Slot) -> object:
        """The image that this object has already, which it must then go on sharing."""
        first, image = self._images.get(id(slot.value), (slot, None))
        if first is not slot:
            self.tape.require_same("{} is {}", slot, first)
        return image

    def image_of(self, value: object) -> Any:
        return self.reflect(self.tape.constant(value))

    def _number(self, slot: Slot, is_argument: bool) -> object:
        if is_argument:
            self.argument_numbers.add(slot.path)
        is_steady = slot.is_constant or not (is_argument or self.lessons.varies(slot.path, repr(slot.value)))
        if is_steady:
            self.tape.require_value(slot)
            return slot.value
        self.tape.require_same("type({})", slot)
        symbol = Symbol(self.trace.numbers, slot, frozenset([slot.path]))
        is_needed = slot.path in self.lessons.by_value
        return self.trace.numbers.pin(symbol) if is_needed else extents.integer(self, symbol)

    def _array(self, slot: Slot, is_argument: bool) -> object:
        value, tape, trace = slot.value, self.tape, self.trace
        is_plain = type(value) in (np.ndarray, np.memmap)
        is_needed = slot.path in self.lessons.by_value
        if is_argument:
            require_plain_arithmetic(type(value))
        elif self.keeps_real_arrays or not (is_plain or (is_tensor(value) and not is_needed)):
            image = value.copy("K") if is_plain else value
            self._unwritable.append((image, self._require_contents(slot)))
            return self.remember(slot, image)
        is_input = is_argument or self.lessons.varies(slot.path, (id(value), is_plain or value.data_ptr()))
        layout = layout_of(value)
        if is_input:
            tape.require_same("type({})", slot)
            is_typed = isinstance(value, np.ndarray | Layout) or is_tensor(value)
            array = slot if is_typed else tape.call(as_numpy, slot)
        else:
            tape.require_same("{}", array := slot)
            if not is_plain:  # a tensor's memory can be replaced
                tape.require_equal("{}.data_ptr()", slot)
        if is_input:
            tape.require_equal("{}.dtype", array)
            layout = extents.input_layout(self, slot, array, layout)
        else:
            tape.require_equal("{}.shape", array)

        is_known = not is_argument and (is_needed or not is_traceable(layout.dtype))
        if is_input and (is_argument or is_traceable(layout.dtype)):
            external = self.add_input(slot, layout)
        else:
            external = External(slot, trace.known(value) if is_known else trace.capture(value), None)
        if is_known:
            external.snapshot = self._require_contents(slot)
            external.tracer = trace.known(external.snapshot.copy("K"))
        elif not is_argument:
            trace.mark_as_state(external.tracer, slot.path)
        external.tracer.storage.origin = self.originals[id(external.tracer)] = slot
        self.arrays.append(external)
        if self.argument_count is not None and slot.path in self.groups:
            aliases.join(self, external, self.groups[slot.path])
        return external.tracer

    def add_input(self, slot: Slot, layout: Layout) -> External:
        tracer = self.trace.read_input(slot, layout)
        tracer.storage.origin = slot
        return External(slot, tracer, len(self.trace.inputs) - 1)

    def end_arguments(self) -> None:
        """Their arrays are the first inputs, in order, so nothing else could be made one until now."""
        self.argument_count = len(self.trace.inputs)
        if self.declared is not None:
            self.declared.read(self)
        for array in self.arrays:
            if array.slot.path in self.groups:
                aliases.join(self, array, self.groups[array.slot.path])

    def _require_contents(self, slot: Slot) -> NDArray:
        snapshot = contents_of(slot.value).copy("K")
        self.tape.require_same("type({})", slot)
        self.tape.require_same("{}({}, {})", _holds, slot, snapshot)
        return snapshot

    def finish(self) -> None:
        for array in self.arrays:
            if refusal := array.tracer.storage.refusal:
                raise TraceError(refusal)
        for image, snapshot in self._unwritable:
            if not _holds(image, snapshot):
                raise TraceError(
                    f"the function wrote into a {type(image).__name__}, which a compiled call cannot "
                    "repeat: keep that state in a NumPy array"
                )

    def close(self) -> None:
        """Images form cycles, which must not keep the caller's arrays alive until they are collected."""
        self.tape.release()
        self.trace.image_of = None


def _holds(array: object, snapshot: NDArray) -> bool:
    return same_bits(array if type(array) is np.ndarray else contents_of(array), snapshot)


def is_array_argument(value: object) -> bool:
    if isinstance(value, np.generic) or code.is_code(value):
        return False
    # An object that makes up its attributes, such as a configuration, is not asked for NumPy's.
    is_asked = not hasattr(type(value), "__getattr__") or hasattr(type(value), "__array__")
    return type(value) is Layout or (is_asked and is_array(value))


def _is_array_state(value: object) -> bool:
    """An instance of the user's own class is an object first, whatever it converts to."""
    is_foreign = isinstance(value, np.ndarray) or is_tensor(value) or libraries.is_library_class(type(value))
    return is_foreign and type(value) is not Layout and is_array_argument(value)
