"""Tracing one call of a user's function: to a graph, and the two tapes that run before and after it."""

import ctypes
import sys
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from tilewright.frontends.numpy.formulas import Traced, at_users_line
from tilewright.frontends.numpy.scalars import is_number
from tilewright.frontends.numpy.state import aliases, code, containers, extents, libraries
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
from tilewright.ir.sizes import Dim, Region
from tilewright.runtime.arrays import Array, claim_for_writing, layout_of, take_in

Arguments: TypeAlias = tuple[object, ...]
Keywords: TypeAlias = dict[str, object]
# A call's input arrays, the numbers for its kernels, what `finish` needs of it, and its dimensions' values.
Reading: TypeAlias = tuple[tuple[Array, ...], tuple[int | float, ...], tuple[object, ...], tuple[int, ...]]

_TYPE_ERRORS = (TypeError, AttributeError, ctypes.ArgumentError)


class TracedCall:
    """What a function does on every call whose arguments and state `read` accepts.

    It is no dataclass, so that a search of a request for dimensions does not find the trace's own.
    """

    traced: Traced
    region: Region  # its dimensions, and the values of them that it holds for
    read: Callable[[Arguments, Keywords], Reading | Miss]
    finish: Callable[[Any, tuple[object, ...]], object] | None  # None if the one result is all there is
    returned_count: int  # the first so many results are returned, and the others stored
    argument_count: int  # the first so many inputs are in the arguments, and the others are state
    structure: object  # of the arguments, without their arrays and numbers
    pins: tuple[str, ...]  # what the trace needed to know of the arguments' numbers
    changes_objects: bool  # whether `finish` rebinds attributes or items
    scalars_follow_sizes: bool
    forwarded: dict[Hashable, int]  # see `Numbers.forwarded`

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


# What tells a fused function's plans apart: a trace, and a number or a size for each of its dimensions.
Statics: TypeAlias = tuple[TracedCall, tuple[int, ...]]


class Mode(NamedTuple):
    """What a trace is for."""

    is_host: bool
    may_generalise: bool
    declared: extents.Declaration | None = None


def trace_call(
    function: Callable[..., object], args: Arguments, kwargs: Keywords, lessons: Lessons, mode: Mode
) -> tuple[TracedCall, Reading]:
    rigid = set(lessons.rigid)
    try:
        return _Attempts(function, args, kwargs, lessons, mode).run()
    except Exception:  # the call itself is at fault, and not its dimensions
        lessons.rigid = rigid
        raise


@dataclass
class _Attempts:
    """Each attempt at a trace may show that something must be treated otherwise, and that takes another."""

    function: Callable[..., object]
    args: Arguments
    kwargs: Keywords
    lessons: Lessons
    mode: Mode
    groups: dict[Hashable, aliases.AliasGroup] = field(default_factory=dict)
    written: set[Hashable] = field(default_factory=set)  # found while each array is still traced on its own
    failure: Exception | None = None  # which real arrays in place of known tracers may mend
    constants: object = None  # of an attempt during which random numbers were drawn

    def run(self) -> tuple[TracedCall, Reading]:
        while True:
            mirror = Mirror(
                Trace(Tape(self.args, self.kwargs), is_host=self.mode.is_host),
                self.lessons,
                self.groups,
                keeps_real_arrays=self.failure is not None,
                declared=self.mode.declared,
                may_generalise=self.mode.may_generalise,
            )
            random_state = _random_state()
            try:
                with closing(mirror), mirror.trace.numbers.sizes, at_users_line():
                    outcome = _attempt(mirror, self.function, self.written)
            except (Exception, NeedsValues) as error:
                if not self._learn(mirror, error):
                    cause = error.__cause__ if isinstance(error, NeedsValues) else error
                    raise self.failure or cause or error  # noqa: B904 (it has its own cause)
            else:
                if outcome and (_random_state() == random_state or self._is_repeated(outcome[0].traced)):
                    return outcome

    def _learn(self, mirror: Mirror, error: BaseException) -> bool:
        """Whether another attempt may do better."""
        lessons, sizes = self.lessons, mirror.trace.numbers.sizes
        paths = {x for x in error.paths if type(x) is not Dim} if isinstance(error, NeedsValues) else set()
        if not paths <= lessons.by_value:
            lessons.by_value |= paths
        elif self.mode.may_generalise and sizes.dims:
            lessons.rigid |= {path for dim in sizes.needed or sizes.dims for path in sizes.paths[dim]}
        elif self.failure is None and mirror.trace.hides_arrays and isinstance(error, _TYPE_ERRORS):
            self.failure = error  # compiled code may have insisted on a real array
        else:
            return False
        return True

    def _is_repeated(self, traced: Traced) -> bool:
        """Either a library drew for the function, or another thread drew for itself."""
        before = self.constants
        self.constants = traced.graph.listing(), [array.tobytes() for array in traced.arrays]
        if before not in (None, self.constants):
            raise TraceError(libraries.DRAWS)
        return before is not None


def _random_state() -> object:
    """That of NumPy's own generator, which libraries such as SciPy draw from."""
    if "numpy.random" not in sys.modules:
        return None
    return [np.asarray(part).tobytes() for part in np.random.get_state(legacy=False)["state"].values()]


def _attempt(
    mirror: Mirror, function: Callable[..., object], written_paths: set[Hashable]
) -> tuple[TracedCall, Reading] | None:
    trace, tape, sizes = mirror.trace, mirror.tape, mirror.trace.numbers.sizes
    if mirror.declared is not None:
        mirror.declared.start(mirror)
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
        for slot, layout in zip(trace.input_slots, trace.input_layouts, strict=True):
            described = slot if isinstance(slot.value, np.ndarray) else tape.call(layout_of, slot)
            tape.require_same("{}.strides == {}", described, sizes.slot_of(layout.strides))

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
    lists = trace.input_slots, list(trace.numbers.exports), list(effects.keeps), list(sizes.dims.values())
    extents.note_pins(mirror)
    call = TracedCall()
    call.traced = Traced(graph, trace.arrays, None, None if is_bare else list, written=positions)
    call.region = sizes.guard()
    call.read = tape.compile(*lists)
    call.finish = None if is_bare else effects.tape.compile(result, may_miss=False)
    call.returned_count, call.argument_count = returned_count, cast(int, mirror.argument_count)
    call.changes_objects, call.scalars_follow_sizes = bool(changes), trace.numbers.exports_follow_sizes
    call.forwarded = trace.numbers.forwarded()
    call.structure = _structure(positional.value, named.value)
    call.pins = tuple(repr(x.value) for x in trace.numbers.pins if x.sources <= mirror.argument_numbers)
    return call, cast(Reading, tuple(tuple(slot.value for slot in slots) for slots in lists))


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
