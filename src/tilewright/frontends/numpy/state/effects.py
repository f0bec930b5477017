"""After the kernels: from their results to what the function returned, and to what it changed."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from tilewright.frontends.numpy.masked import UNKNOWN_COUNT, Masked
from tilewright.frontends.numpy.scalars import Symbol
from tilewright.frontends.numpy.state import code, containers, libraries
from tilewright.frontends.numpy.state.mirror import Mirror
from tilewright.frontends.numpy.storage import Sliced, Step, Storage, Window, moves, viewed
from tilewright.frontends.numpy.tape import Slot, Tape
from tilewright.frontends.numpy.trace import contents_of
from tilewright.frontends.numpy.tracer import Listed, Tracer
from tilewright.graph.nodes import Node
from tilewright.ir.errors import TraceError
from tilewright.ir.sizes import Dim, dims_of, substituted
from tilewright.runtime.arrays import is_tensor

# What can hide no traced array, and is handed on as it is.
_PLAIN = (type(None), int, float, complex, str, bytes, range, Enum, np.dtype, np.generic, np.ufunc)
_COLLECTIONS = (list, set, deque, dict, OrderedDict, defaultdict)


class Effects:
    """A tape whose arguments are the program's results, and what it `keeps` from the first tape."""

    def __init__(self, mirror: Mirror, *, has_effects: bool) -> None:
        self.tape = Tape(None, None)
        self.outputs: list[Node] = []
        self.keeps: dict[Slot, Slot] = {}
        self._mirror = mirror
        self.has_effects = has_effects
        self._written = {array.tracer.storage for array in mirror.arrays if array.is_written}
        self._wholes: dict[Storage, Slot] = {}
        self._built: dict[int, Slot] = {}

    def _keep(self, slot: Slot) -> Slot:
        if slot.is_constant:
            return self.tape.constant(slot.value)
        if slot not in self.keeps:
            self.keeps[slot] = self.tape.emit("{}[{}]", self.tape.arguments[1], len(self.keeps))
        return self.keeps[slot]

    def _call(self, function: Callable[..., object], *operands: object) -> Slot:
        return self.tape.emit("{}(" + "{}, " * len(operands) + ")", function, *operands)

    def output(self, tracer: Tracer) -> Slot:
        self.outputs.append(tracer.rounded())
        return self.tape.emit("{}[{}]", self.tape.arguments[0], len(self.outputs) - 1)

    def apply(self, change: containers.Change) -> None:
        self._call(change.function, *(self.real(operand, is_stored=True) for operand in change.operands))

    def real(self, image: Any, *, is_stored: bool = False) -> Slot:
        """The real counterpart of an image. What is stored must be just what Python would have stored.

        What is returned is a fresh array, unless it is one of the caller's that the function wrote into.
        """
        kind = type(image)
        if kind is Slot:
            return self._keep(image)
        if kind is Tracer:
            return self._array(self._mirror.trace.lift(image), is_stored)
        if kind is Masked:
            raise TraceError(UNKNOWN_COUNT)
        if kind is Listed and id(image) not in self._mirror.originals:
            image.refuse()
        if kind is Symbol and is_stored:
            return self._keep(image.slot)
        is_array = isinstance(image, np.ndarray) or is_tensor(image)
        if (slot := self._mirror.originals.get(id(image))) is not None:
            is_copied = is_array or kind in _COLLECTIONS or code.is_record(slot.value)
            if is_stored or not is_copied or (self.has_effects and not is_array):
                return self._keep(slot)
        if is_array or kind is Symbol or (isinstance(image, np.generic) and not is_stored):
            return self.output(self._mirror.trace.lift(image))
        if isinstance(image, _PLAIN) or (isinstance(image, type) and libraries.is_library_class(image)):
            return self.tape.constant(image)
        if id(image) not in self._built:
            self._build(image, is_stored)
        return self._built[id(image)]

    def _array(self, tracer: Tracer, is_stored: bool) -> Slot:
        storage = tracer.storage
        if storage.refusal:
            raise TraceError(storage.refusal)
        is_moving = any(map(moves, tracer.steps))
        if is_stored and is_moving:
            refusal = TraceError("a view at a traced position cannot be stored: store a copy of it")
            offsets = [
                x.offset
                for step in tracer.steps
                if isinstance(step, Sliced)
                for x in step.region
                if isinstance(x, Window)
            ]
            tracer.trace.demand_values([Tracer(tracer.trace, x, x.dtype) for x in offsets], refusal)
        if not is_stored and (is_moving or storage not in self._written):
            result = self.output(tracer)
            if not tracer.steps and storage.origin is None:
                self._wholes.setdefault(storage, result)
            return result
        if id(tracer) in self._mirror.originals:
            return self._keep(self._mirror.originals[id(tracer)])
        if storage.origin is not None:
            whole = self._keep(storage.origin)
        elif (whole := self._wholes.get(storage)) is None:  # type: ignore[assignment]
            whole = self._wholes[storage] = self.output(Tracer.of(tracer.trace, storage))
        if tracer.is_scalar:
            return self.tape.emit("{}[()]", whole)
        if not tracer.steps:
            return whole
        sizes = self._mirror.trace.numbers.sizes
        dims = dims_of(tracer.steps)
        return self._call(_view, whole, tracer.steps, dims, *(self._keep(sizes.dims[dim]) for dim in dims))

    def _build(self, image: Any, is_stored: bool) -> None:
        """Make on each call what the function made. Mutable things are filled last, as they may be cyclic."""

        def real(item: object) -> Slot:
            return self.real(item, is_stored=is_stored)

        def listed(items: Any) -> Slot:
            slots = [*map(real, items)]
            return self.tape.emit("(" + "{}, " * len(slots) + ")", *slots)

        kind, key = code.original(type(image)), id(image)
        if kind is slice:
            self._built[key] = self._call(slice, real(image.start), real(image.stop), real(image.step))
            return
        if isinstance(image, tuple):
            items = listed(image)
            self._built[key] = items if kind is tuple else self._call(tuple.__new__, kind, items)
            return
        is_instance = isinstance(type(image), code.Mirrored) or code.is_record(image)
        if not (is_instance or kind in _COLLECTIONS):
            raise TraceError(
                f"a fused function cannot {'store' if is_stored else 'return'} a {kind.__name__}: use "
                "arrays and numbers, alone or in tuples, lists, dicts and instances of your own classes"
            )
        base = code.native_base(kind)
        if kind is defaultdict:
            made = self._call(defaultdict, self.real(image.default_factory, is_stored=True))
        else:
            made = self._call(deque, (), image.maxlen) if kind is deque else self._call(base.__new__, kind)
        self._built[key] = made
        if issubclass(base, dict):
            for name, item in base.items(image):
                self._call(base.__setitem__, made, self.real(name, is_stored=True), real(item))
        elif base in _COLLECTIONS:
            self._call(containers.refill, base, made, listed(base.__iter__(image)))
        for name, item in _attributes(image).items() if is_instance else ():
            self._call(base.__setattr__, made, name, real(item))


def _attributes(record: Any) -> dict[str, object]:
    if hasattr(record, "__dict__"):
        return dict(vars(record))
    return {name: getattr(record, name) for name in record.__dataclass_fields__}


def _view(array: object, steps: tuple[Step, ...], dims: tuple[Dim, ...], *sizes: int) -> object:
    values = dict(zip(dims, sizes, strict=True))
    return viewed(contents_of(array), substituted(steps, values) if dims else steps)
