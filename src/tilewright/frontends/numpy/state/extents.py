"""Which extents and integers of a call are named dimensions: those declared, or those seen to vary."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.frontends.numpy.scalars import Symbol
from tilewright.frontends.numpy.tape import Slot
from tilewright.frontends.numpy.tracer import Listed, Tracer
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.sizes import MAX_DIM, Pattern, substituted

if TYPE_CHECKING:
    from tilewright.frontends.numpy.state.mirror import Mirror


def input_layout(mirror: "Mirror", slot: Slot, array: Slot, layout: Layout) -> Layout:
    """Guard an input's shape, and give its layout with dimensions in. `array` is what has the attribute."""
    tape, sizes, declared = mirror.tape, mirror.trace.numbers.sizes, mirror.declared
    if declared is not None and mirror.argument_count is None:
        mirror.shapes.append(tape.read("{}.shape", array))
        return _with_shape(layout, declared.shape_now(len(mirror.shapes) - 1))
    varying = [mirror.generalises((slot.path, axis), n) for axis, n in enumerate(layout.shape)]
    if not any(varying):
        tape.require_equal("{}.shape", array)
        return layout
    extents, shape = tape.read("{}.shape", array), list(layout.shape)
    tape.require_equal("len({})", extents)
    for axis, varies in enumerate(varying):
        if varies:
            shape[axis] = sizes.named(tape.read("{}[{}]", extents, axis), (slot.path, axis))
        else:
            tape.require_equal("{}[{}]", extents, axis)
    return _with_shape(layout, tuple(shape))


def _with_shape(layout: Layout, shape: Shape) -> Layout:
    """A stride that is the span of a faster axis follows that axis's extent."""
    strides = list(layout.strides)
    spans: dict[int, int] = {}
    for axis in sorted(range(layout.ndim), key=lambda axis: (abs(layout.strides[axis]), -axis)):
        strides[axis] = spans.get(layout.strides[axis], strides[axis])
        spans[layout.strides[axis] * layout.shape[axis]] = strides[axis] * shape[axis]
    return Layout(shape, tuple(strides), layout.dtype)


class Declaration:
    """The shapes that a plan's arguments were given, and the values of their dimensions in one call."""

    def __init__(self, pattern: Pattern, shapes: Sequence[Shape], sizes: tuple[int, ...]) -> None:
        self._pattern = pattern
        self._shapes = shapes
        self._values = dict(zip(pattern.dims, sizes, strict=True))

    def shape_now(self, position: int) -> Shape:
        return substituted(self._shapes[position], {x: n for x, n in self._values.items() if n < 2})

    def start(self, mirror: "Mirror") -> None:
        """The dimensions must be known to the trial before the tape has read the shapes that tell them."""
        for dim, value in self._values.items():
            mirror.trace.numbers.sizes.bind(dim, Slot("", dim, value))

    def read(self, mirror: "Mirror") -> None:
        tape, sizes = mirror.tape, mirror.trace.numbers.sizes
        shapes = tape.read("(" + "{}, " * len(mirror.shapes) + ")", *mirror.shapes)
        values = tape.call(self._pattern.read, shapes)
        tape.require_same("{}(*{}) == {}", self._pattern.expected, values, shapes)
        for position, dim in enumerate(self._values):
            sizes.dims[dim] = tape.read("{}[{}]", values, position)


def integer(mirror: "Mirror", symbol: Symbol) -> object:
    """An integer that traces keep needing as an extent or a bound, such as `n` in `x[:n]`, becomes a size."""
    if type(symbol.value) is not int or not mirror.generalises(symbol.slot.path):
        return symbol
    mirror.tape.require_same(f"0 <= {{}} <= {MAX_DIM}", symbol.slot)
    numbers = symbol.numbers
    is_extent = 0 <= symbol.value <= MAX_DIM
    return numbers.public(numbers.sizes.named(symbol.slot, symbol.slot.path)) if is_extent else symbol


def note_pins(mirror: "Mirror") -> None:
    """Record what the trace needed of each integer."""
    needed: dict[Hashable, tuple[int, ...]] = {}
    for symbol in mirror.trace.numbers.pins:
        for path in symbol.sources if type(symbol.value) is int else ():
            needed[path] = (*needed.get(path, ()), int(symbol.value))
    for path, values in needed.items() if mirror.may_generalise else ():
        if path not in mirror.lessons.rigid:
            mirror.lessons.extents[path].add(values)


def growing_list(mirror: "Mirror", slot: Slot) -> Listed | None:
    """A list of integers whose length varies, such as a text's tokens, comes to the kernels as an array."""
    items, tape = slot.value, mirror.tape
    if type(items) is not list or not _are_integers(items):
        return None
    if not mirror.generalises((slot.path, 0), len(items)):
        return None
    tape.require_same("{}({})", _are_integers, slot)
    tape.require_same("len({}) < 2", slot)
    if len(items) < 2:
        return None
    array = tape.call(np.array, slot, np.int64)
    length = mirror.trace.numbers.sizes.named(tape.read("len({})", slot), (slot.path, 0))
    return Listed(mirror.trace.read_input(array, Layout.dense((length,), array.value.dtype)), list)


def _are_integers(items: list[object]) -> bool:
    return set(map(type, items)) == {int}


def sized_len(value: Any) -> object:
    """Python's own must give a real integer."""
    if type(value) in (Tracer, Listed) and value.shape:
        return value.shape[0]
    return len(value)


def sized_range(mirror: "Mirror", *bounds: Any) -> object:
    """One that depends on a size can serve as an index, though not for a loop."""
    if not any(type(x) is Symbol and x.as_size is not None for x in bounds):
        return range(*bounds)
    return Listed(mirror.trace.call("arange", np.arange, *bounds), range)
