"""From plans to what a back end exports: every range of their sizes, and an operator's interface."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

from tilewright.api.dispatch import Call, capture
from tilewright.compiler.covering import covering
from tilewright.compiler.family import Family, Sizes
from tilewright.compiler.pipeline import Lowered
from tilewright.compiler.targets import Target
from tilewright.frontends.numpy.state.calls import TracedCall
from tilewright.frontends.numpy.state.declared import Declared
from tilewright.frontends.numpy.trees import flatten, unflatten
from tilewright.ir.backend import Precision
from tilewright.ir.errors import ArgumentError, UnsupportedError
from tilewright.ir.exports import MAX_ARRAY_BYTES, Interface, Overload, PlannedRange
from tilewright.ir.layout import as_integers
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import Dim, compiled, substituted

_MODEST_SIZE = 16
_STATISTICS = ("y", "mean", "var", "rstd")


def modest_sizes(dims: Sequence[Dim]) -> dict[Dim, int]:
    return {dim: min(max(_MODEST_SIZE, dim.min), dim.max) for dim in dims}


class _Scalars(NamedTuple):
    values: Sequence[Scalar]
    """As the kernels take them."""
    forwarded: Mapping[str, int]
    """The parameters whose values are among those unchanged, and have no other use, with their positions."""


class Subject(NamedTuple):
    """A plan, as far as its export needs it."""

    op: Callable[..., Any]
    name: str
    target: Target
    family: Family
    labels: Sequence[str]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """With specs for arrays."""
    scalars: Sequence[Scalar]
    precision: Precision | None

    def called_with(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Subject":
        """With the scalars of this call."""
        request = self.family.request
        specs = dict(zip(map(id, call.inputs + call.outs), request.inputs + request.outs, strict=False))
        arrays: list[Any] = []
        tree = flatten((args, kwargs), lambda value: id(value) in specs, arrays)
        arguments = unflatten(tree, (specs[id(array)] for array in arrays))
        return self._replace(arguments=arguments, scalars=call.scalars)

    def overload(self, interface: Interface | None) -> Overload:
        dims, program = self.family.dims, self._lowered().program
        labels = [*self.labels]
        if self.name == "layer_norm" and len(program.results) == len(_STATISTICS):
            labels += _STATISTICS[len(self.family.request.outs) :]
        return Overload(program, dims, self._ranges([*interface.attributes] if interface else []), labels)

    def attributes(self) -> dict[str, float]:
        scalars = self._scalars_at(self._modest, self._lowered())
        return {name: float(scalars.values[position]) for name, position in scalars.forwarded.items()}

    @property
    def _modest(self) -> Sizes:
        return tuple(modest_sizes(self.family.dims).values())

    def _lowered(self) -> Lowered:
        return self.family.lowered(self._modest)[1]

    def _ranges(self, attributes: Sequence[str]) -> Iterator[PlannedRange]:
        program = self._lowered().program
        arrays = [program.buffers[x].layout for x in {*program.parameters, *program.results}]
        array_bytes = compiled([layout.nbytes for layout in arrays], self.family.dims)

        def is_possible(sizes: Sizes) -> bool:
            return not sizes or max(array_bytes(*sizes), default=0) <= MAX_ARRAY_BYTES

        for sizes, member in covering(self.family, is_possible):
            schedule = member.compiled.schedule
            values, forwarded = self._scalars_at(sizes, self.family.lowered(sizes)[1])
            if values and (missing := [name for name in attributes if name not in forwarded]):
                raise UnsupportedError(
                    f"{missing[0]} would be an attribute, but one of the plans does not take it as it is"
                )
            positions = {forwarded[name]: n for n, name in enumerate(attributes) if name in forwarded}
            yield PlannedRange(schedule, values, positions)

    def _scalars_at(self, sizes: Sizes, lowered: Lowered) -> _Scalars:
        statics, scalars = self.family.request.statics, self.scalars
        source = statics[0] if type(statics) is tuple and statics else None
        if isinstance(source, Declared):  # each region has a trace, and each trace scalars of its own
            args, kwargs = substituted(self.arguments, dict(zip(self.family.dims, sizes, strict=True)))
            scalars, source = capture(self.op, args, kwargs, self.target, statics).scalars, source.at(sizes)
        compute = lowered.convention.compute_scalars
        values = tuple(compute(scalars) if compute else scalars)
        if not isinstance(source, TracedCall):
            return _Scalars(values, {"eps": 0} if len(values) == 1 and "eps" in self._parameters() else {})
        if source.scalars_follow_sizes:
            raise UnsupportedError(
                f"{self.name} computes with the value of a dimension in Python, which an export does not "
                "run. Use a reduction such as mean, or plan for a fixed size"
            )
        paths = self._paths()
        return _Scalars(values, {paths[x]: n for x, n in source.forwarded.items() if x in paths})

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.op).parameters
        except (TypeError, ValueError):  # a built-in without a signature
            return {}

    def _paths(self) -> dict[Hashable, str]:
        """By its path on a tape, the name of each argument."""
        names = [x.name for x in self._parameters().values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        positions = enumerate(names, isinstance(self.op, MethodType))
        by_position: dict[Hashable, str] = {("{}[{}]", 0, position): name for position, name in positions}
        return by_position | {("{}[{}]", 1, name): name for name in self.arguments[1]}


def interface(
    subjects: Sequence[Subject], form: str, inner_axes: int | Sequence[int] | None
) -> Interface | None:
    first = subjects[0]
    if form not in ("project", "operator"):
        raise ArgumentError(f'form must be "project" or "operator", not {form!r}')
    if form == "project":
        if len(subjects) > 1 or inner_axes is not None:
            raise ArgumentError('others and inner_axes are for form="operator": a project holds one plan')
        return None
    request = first.family.request
    count = len(request.inputs + request.outs)
    is_built_in = {x.name for x in subjects} == {first.name} and not hasattr(first.op, "_bind")
    takes_shape = is_built_in and first.name == "broadcast_to" and not request.outs
    inner = None if inner_axes is None else as_integers("inner_axes", inner_axes)
    if inner is not None and (len(inner) not in (1, count) or min(inner) < 0):
        raise ArgumentError(f"inner_axes must be a count of axes, or {count} of them, not {inner_axes!r}")
    if takes_shape:
        inner = (0,)
    is_flat = is_built_in and first.name == "view_copy"
    is_product = is_built_in and first.name == "matmul"
    takes_math_type = is_product or len({x.precision == "hf32" for x in subjects}) > 1
    return Interface(
        first.attributes(), takes_shape, takes_math_type, inner and inner * (count // len(inner)), is_flat
    )
