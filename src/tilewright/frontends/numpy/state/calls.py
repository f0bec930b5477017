"""Tracing one call of a user's function: to a graph, and the two tapes that run before and after it."""

import ctypes
import sys
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from tilewright.frontends.numpy.formulas import Traced, at_users_line
from tilewright.frontends.numpy.scalars import is_number
from tilewright.frontends.numpy.state import aliases, code, containers, libraries
from tilewright.frontends.numpy.state.effects import Effects
from tilewright.frontends.numpy.state.mirror import Lessons, Mirror, is_array_argument
from tilewright.frontends.numpy.state.sharing import Sharing
from tilewright.frontends.numpy.tape import Miss, Slot, Tape
from tilewright.frontends.numpy.trace import NeedsValues, Trace, contents_of
from tilewright.frontends.numpy.tracer import Tracer
from tilewright.frontends.numpy.trees import flatten, is_container
from tilewright.graph.nodes import Graph
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.overlap import may_overlap_itself
from tilewright.runtime.arrays import Array, claim_for_writing, layout_of, take_in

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
    function: Callable[..., object], args: Arguments, kwargs: Keywords, lessons: Lessons, is_host: bool
) -> tuple[TracedCall, Reading]:
    """Each attempt may show that some state must be treated otherwise, and that takes another."""
    groups: dict[Hashable, aliases.Group] = {}
    written: set[Hashable] = set()
    failure: Exception | None = None
    before_draws: object = None
    while True:
        mirror = Mirror(
            Trace(Tape(args, kwargs), is_host=is_host), lessons, groups, keeps_real_arrays=failure is not None
        )
        random_state = _random_state()
        try:
            with closing(mirror), at_users_line():
                outcome = _attempt(mirror, function, written)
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


def _attempt(
    mirror: Mirror, function: Callable[..., object], written_paths: set[Hashable]
) -> tuple[TracedCall, Reading] | None:
    """`written_paths` gathers the arrays that are written, while each is still traced on its own."""
    trace, tape = mirror.trace, mirror.tape
    positional, named = tape.arguments
    args = containers.reflect_items(mirror, positional, is_argument=True)
    tape.require_equal("tuple({})" if named.value else "len({})", named)
    kwargs = {x: mirror.reflect(tape.read("{}[{}]", named, x), is_argument=True) for x in named.value}
    mirror.end_arguments()
    returned = mirror.image_of(function)(*args, **kwargs)
    trace.finish()
    mirror.finish()

    apart = [array for array in mirror.arrays if array.is_written and array.slot.path not in mirror.groups]
    written_paths.update(array.slot.path for array in apart)
    written = apart + [array for array in mirror.unions.values() if array.is_written]
    if written_paths and not _guard_sharing(mirror, written_paths):
        return None
    if trace.has_written:  # whether a reshape is a view depends on strides
        for slot in trace.input_slots:
            is_plain = isinstance(slot.value, np.ndarray)
            tape.require_equal(*(("{}.strides", slot) if is_plain else ("{}({}).strides", layout_of, slot)))

    changes = [(holder, change) for holder in mirror.holders for change in holder.changes()]
    _guard_distinct(mirror, {holder.slot for holder, _ in changes})
    effects = Effects(mirror, has_effects=bool(changes or written))
    result = effects.real(returned)
    returned_count = len(effects.outputs)
    for _, change in changes:
        effects.apply(change)

    is_bare = type(returned) is Tracer and len(effects.outputs) == returned_count == 1 and not changes
    graph = Graph([*effects.outputs, *(array.tracer.rounded() for array in written)])
    positions = tuple(cast(int, array.position) for array in written)
    lists = trace.input_slots, list(trace.numbers.exports), list(effects.keeps)
    call = TracedCall(
        Traced(graph, trace.arrays, None, None if is_bare else list, written=positions),
        tape.compile(*lists),
        None if is_bare else effects.tape.compile(result, may_miss=False),
        returned_count,
        cast(int, mirror.argument_count),
        _structure(positional.value, named.value),
        tuple(repr(x.value) for x in trace.numbers.pins if x.sources <= mirror.argument_numbers),
    )
    inputs, scalars, kept = (tuple(slot.value for slot in slots) for slots in lists)
    return call, (inputs, scalars, kept)


def _guard_sharing(mirror: Mirror, written_paths: set[Hashable]) -> bool:
    """False if the trace had as separate, or as captured, what must be written or shares memory with that."""
    tape, changing = mirror.tape, written_paths | mirror.groups.keys()
    inputs = [array for array in mirror.arrays if array.position is not None]
    captured = [array for array in mirror.arrays if array.position is None]
    if paths := [array.slot.path for array in captured if array.slot.path in changing]:
        if mirror.lessons.varying.issuperset(paths):
            raise TraceError("the function writes into an array whose dtype cannot be fused")
        mirror.lessons.varying.update(paths)
        return False
    sharing = Sharing(
        [number for number, array in enumerate(inputs) if array.slot.path in changing],
        len(inputs),
        [*(contents_of(array.slot.value) for array in captured), *mirror.trace.loose_arrays],
    )
    overlaps = sharing(*(array.slot.value for array in inputs))
    if any(overlap.other >= len(mirror.arrays) for overlap in overlaps):
        raise TraceError("the function writes into an array that it also reaches through compiled code")
    groups = aliases.groups_of(inputs + captured, overlaps)
    if not groups.keys() <= mirror.groups.keys():
        mirror.groups.update(groups)
        return False
    tape.require_equal("{}(" + "{}, " * len(inputs) + ")", sharing, *(array.slot for array in inputs))
    for array in (x for x in inputs if x.slot.path in written_paths):
        if may_overlap_itself(layout := layout_of(array.slot.value)):
            raise TraceError(f"the function writes into an array that overlaps itself: {layout}")
        if array.slot.path in groups:  # the kernels write through another array
            tape.call(_claim, array.slot)
    return True


def _claim(array: Array) -> None:
    claim_for_writing("an array that the function writes", array, take_in([array])[0][0])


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
