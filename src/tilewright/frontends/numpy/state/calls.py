"""Tracing one call of a user's function: to a graph, and the two tapes that run before and after it."""

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.frontends.numpy.formulas import Traced, at_users_line
from tilewright.frontends.numpy.scalars import is_number
from tilewright.frontends.numpy.state import code, containers, libraries
from tilewright.frontends.numpy.state.effects import Effects
from tilewright.frontends.numpy.state.mirror import External, Lessons, Mirror, is_array_argument
from tilewright.frontends.numpy.state.sharing import Sharing
from tilewright.frontends.numpy.tape import Miss, Slot, Tape
from tilewright.frontends.numpy.trace import NeedsValues, Trace, contents_of
from tilewright.frontends.numpy.tracer import Tracer
from tilewright.frontends.numpy.trees import flatten, is_container
from tilewright.graph.nodes import Graph
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.overlap import may_overlap_itself
from tilewright.runtime.arrays import Array, layout_of

Arguments: TypeAlias = tuple[object, ...]
Keywords: TypeAlias = dict[str, object]
# A call's input arrays, the numbers for its kernels, and what `finish` needs of it.
Reading: TypeAlias = tuple[tuple[Array, ...], tuple[int | float, ...], tuple[object, ...]]

_TYPE_ERRORS = (TypeError, AttributeError, ctypes.ArgumentError)


@dataclass(frozen=True, eq=False, slots=True)
class TracedCall:
    """What a function does on every call whose arguments and state `read` accepts."""

    traced: Traced
    read: Callable[[Arguments, Keywords], Reading | Miss]
    finish: Callable[[Any, tuple[object, ...]], object] | None  # None if the one result is all there is
    returned_count: int  # the first so many results are returned, and the others stored
    argument_count: int  # the first so many inputs are in the arguments, and the others are state
    structure: object  # of the arguments, without their arrays and numbers
    pins: tuple[str, ...]  # what the trace needed to know of the arguments' numbers

    def check_alike(self, other: "TracedCall", name: str) -> None:
        """Refuse a call of a plan that differs from this one in more than its data and state."""
        if other.structure != self.structure:
            raise ArgumentError(
                f"this plan of {name} is for other structural arguments. Only the arrays and numbers that it "
                "was planned with may change: make another plan"
            )
        for planned, given in zip(self.pins, other.pins, strict=False):
            if planned != given:
                raise ArgumentError(
                    f"a scalar argument, or a test of one, shaped this plan: it was {planned}, and cannot "
                    f"become {given}"
                )


def trace_call(
    function: Callable[..., object], args: Arguments, kwargs: Keywords, lessons: Lessons
) -> tuple[TracedCall, Reading]:
    """Each attempt may show that some state must be treated otherwise, and that takes another."""
    aliases: dict[Hashable, Callable[[Mirror, Slot], Tracer]] = {}
    failure: Exception | None = None
    before_draws: object = None
    while True:
        mirror = Mirror(Trace(Tape(args, kwargs)), lessons, aliases, keeps_real_arrays=failure is not None)
        random_state = _random_state()
        try:
            with closing(mirror), at_users_line():
                outcome = _attempt(mirror, function)
        except NeedsValues as need:
            if need.paths <= lessons.by_value:
                raise failure or need.__cause__ or need from None
            lessons.by_value |= need.paths
            continue
        except Exception as error:
            # Compiled code may have insisted on a real array, where a tracer stood for one that is known.
            if failure is not None or not mirror.trace.hides_arrays or not isinstance(error, _TYPE_ERRORS):
                raise failure or error  # noqa: B904 (the first error has its own cause)
            failure = error
            continue
        if outcome is not None and _random_state() != random_state:
            # Either a library drew for the function, or another thread drew for itself.
            traced = outcome[0].traced
            constants = traced.graph.listing(), [array.tobytes() for array in traced.arrays]
            if before_draws not in (None, constants):
                raise TraceError(libraries.DRAWS)
            outcome, before_draws = outcome if before_draws else None, constants
        if outcome is not None:
            return outcome


def _random_state() -> object:
    """That of NumPy's own generator, which libraries such as SciPy draw from."""
    if "numpy.random" not in sys.modules:
        return None
    return [np.asarray(part).tobytes() for part in np.random.get_state(legacy=False)["state"].values()]


def _attempt(mirror: Mirror, function: Callable[..., object]) -> tuple[TracedCall, Reading] | None:
    trace, tape = mirror.trace, mirror.tape
    positional, named = tape.arguments
    args = containers.reflect_items(mirror, positional, is_argument=True)
    tape.require_equal("tuple({})" if named.value else "len({})", named)
    kwargs = {x: mirror.reflect(tape.read("{}[{}]", named, x), is_argument=True) for x in named.value}
    argument_count = len(mirror.inputs)
    returned = mirror.image_of(function)(*args, **kwargs)
    trace.finish()
    mirror.finish()

    written = [array for array in mirror.arrays if array.is_written and array.slot.path not in mirror.aliases]
    if captured := [array.slot.path for array in written if array.position is None]:
        mirror.lessons.varying.update(captured)
        return None
    if written and not _guard_sharing(mirror, written):
        return None
    if trace.has_written:  # whether a reshape is a view depends on strides
        for slot in mirror.inputs:
            is_plain = isinstance(slot.value, np.ndarray)
            tape.require_equal(*(("{}.strides", slot) if is_plain else ("{}({}).strides", layout_of, slot)))

    changes = [(holder, change) for holder in mirror.holders for change in holder.changes()]
    _guard_distinct(mirror, {holder.slot for holder, _ in changes})
    effects = Effects(mirror, has_effects=bool(changes or written))
    result = effects.real(returned)
    returned_count = len(effects.outputs)
    for array in written:
        effects.write_back(array.slot, array.tracer)
    for _, change in changes:
        effects.apply(change)

    is_bare = (
        type(returned) is Tracer and len(effects.outputs) == returned_count == 1 and not effects.has_effects
    )
    lists = mirror.inputs, list(trace.numbers.exports), list(effects.keeps)
    call = TracedCall(
        Traced(Graph(effects.outputs), trace.arrays, None, None if is_bare else list),
        tape.compile(*lists),
        None if is_bare else effects.tape.compile(result, may_miss=False),
        returned_count,
        argument_count,
        _structure(positional.value, named.value),
        tuple(repr(x.value) for x in trace.numbers.pins if x.sources <= mirror.argument_numbers),
    )
    inputs, scalars, kept = (tuple(slot.value for slot in slots) for slots in lists)
    return call, (inputs, scalars, kept)


def _guard_sharing(mirror: Mirror, written: Sequence[External]) -> bool:
    """False if arrays that were traced as separate turn out to share memory with a written one."""
    inputs = [array for array in mirror.arrays if array.position is not None]
    captured = [array for array in mirror.arrays if array.position is None]
    for array in written:
        if may_overlap_itself(layout_of(array.slot.value)):
            raise TraceError(
                f"the function writes into an array that overlaps itself: {layout_of(array.slot.value)}"
            )
    sharing = Sharing(
        [array.position for array in written if array.position is not None],
        len(inputs),
        [*(contents_of(array.slot.value) for array in captured), *mirror.trace.loose_arrays],
    )
    arrays, known = inputs + captured, len(mirror.aliases)
    for position, other, distance_bytes in sharing(*(slot.value for slot in mirror.inputs)):
        if other >= len(arrays):
            raise TraceError("the function writes into an array that it also reads through compiled code")
        first, second = sorted((arrays[position], arrays[other]), key=mirror.arrays.index)
        if first.tracer.storage is second.tracer.storage:
            continue
        layouts = layout_of(first.slot.value), layout_of(second.slot.value)
        if distance_bytes or layouts[0].dtype != layouts[1].dtype or not layouts[0].same_places(layouts[1]):
            raise TraceError("the function writes into an array that partly overlaps another")
        mirror.aliases[second.slot.path] = lambda mirror, _, path=first.slot.path: mirror.by_path[path]  # type: ignore[misc]
    mirror.tape.require_equal("{}(" + "{}, " * len(inputs) + ")", sharing, *mirror.inputs)
    return len(mirror.aliases) == known


def _guard_distinct(mirror: Mirror, changed: set[Slot]) -> None:
    """An object that the function changes must not become one of the others that it was traced beside."""
    for kind in {type(slot.value) for slot in changed}:
        alike = {holder.slot: None for holder in mirror.holders if type(holder.slot.value) is kind}
        if len(alike) > 1 and not all(slot.is_constant for slot in alike):
            mirror.tape.require_equal("len({{" + "id({}), " * len(alike) + "}})", *alike)


def _structure(args: Arguments, kwargs: Keywords) -> object:
    def is_leaf(value: object) -> bool:
        is_instance = not (
            is_container(value) or code.is_code(value) or libraries.is_library_class(type(value))
        )
        return is_instance or is_array_argument(value) or _is_scalar(value)

    leaves: list[object] = []
    return flatten((args, kwargs), is_leaf, leaves), [*map(_is_scalar, leaves)]


def _is_scalar(value: object) -> bool:
    """A bool is structure, since it is there to be branched on."""
    return is_number(value) and not isinstance(value, bool | np.bool_)
