"""Any plan as a model that can be saved: its arguments as slots, and a program for each region of sizes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np

from tilewright.api import saved
from tilewright.api.dispatch import Call, capture
from tilewright.api.models import Model, SizesRefused, Slot, Tree, plain
from tilewright.compiler.family import Family, widest_region
from tilewright.compiler.targets import Target, backend_for
from tilewright.frontends.numpy.state.calls import Reading, TracedCall
from tilewright.frontends.numpy.state.declared import Declared
from tilewright.frontends.numpy.trees import flatten, unflatten
from tilewright.ir.backend import Options
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.layout import Layout
from tilewright.ir.program import Role
from tilewright.ir.sizes import Dim, Limits, Region, dims_of, substituted
from tilewright.runtime.arrays import NDArray, array_at, layout_of, take_in

_MAX_VARIANTS = 64


def save(
    path: Path,
    op: Callable[..., Any],
    specs: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: Target,
    options: Options,
) -> None:
    """`specs` and `kwargs` are the planned arguments, with a spec for each array."""
    name = backend_for(target).name
    if not isinstance(target, str):
        raise UnsupportedError(f"a file names its target, and cannot hold a chip of your own such as {name}")
    if "out" in kwargs:
        raise UnsupportedError("a loaded plan takes no out=: save one that was planned without")
    dims = dims_of((specs, kwargs))
    bound = _Bound(op, (specs, kwargs), target)
    variants: list[saved.Variant] = []
    example = op.example if isinstance(op, Model) else {}
    pending = [tuple(example[dim] for dim in dims)] if example else []
    pending += product(*(_samples(Limits(dim, dim.min, dim.max), dim) for dim in dims))
    for sizes in pending:
        if not any(variant.region.holds(sizes) for variant in variants):
            if len(variants) == _MAX_VARIANTS:
                raise UnsupportedError(
                    f"{bound.call.operator.name} has over {_MAX_VARIANTS} forms for its sizes"
                )
            values = dict(zip(dims, sizes, strict=True))
            arguments = substituted((specs, kwargs), widest_region(values).points)
            with suppress(SizesRefused):
                variants.append(variant := _Bound(op, arguments, target).variant(values, options))
                pending += _beside(variant.region, values)
    description = saved.Saved(bound.call.operator.name, name, options, *bound.signature(), example)
    saved.write(path, description, variants)


def _samples(limits: Limits, dim: Dim) -> list[int]:
    """An unremarkable size first, so that the widest region is found before the exceptions to it."""
    _, low, high = limits
    near = [min(low + 1009, high - 1), 0, 1, low - 1, low, high, high + 1]
    return [size for size in dict.fromkeys(near) if dim.min <= size <= dim.max]


def _beside(region: Region, values: dict[Dim, int]) -> Iterator[tuple[int, ...]]:
    """Sizes that a region is likely to leave out: past its limits, and around its conditions' roots."""
    for limits in region.limits:
        dim, others = limits.dim, {x: size for x, size in values.items() if x != limits.dim}
        sizes = _samples(limits, dim)
        for condition in region.conditions:
            at_0, at_1 = (substituted(condition.size, others | {dim: values[dim] + x}) for x in (0, 1))
            root = values[dim] - at_0 // (at_1 - at_0 or 1)
            sizes += range(max(root - 2, dim.min), min(root + 2, dim.max) + 1)
        yield from (tuple((values | {dim: size}).values()) for size in sizes)


class _Bound:
    """A call on specs that are distinct objects, by which its inputs are traced back to its arguments."""

    def __init__(self, op: Callable[..., Any], arguments: tuple[Any, Any], target: Target) -> None:
        specs: list[Layout] = []
        tree = flatten(arguments, lambda value: isinstance(value, Layout), specs)
        specs = [Layout(*spec) for spec in specs]
        self._op, self._target = op, target
        self._args, self._kwargs = unflatten(tree, iter(specs))
        self.call: Call = capture(op, self._args, self._kwargs, target)
        given = set(map(id, specs))
        self._positions = {id(x): position for position, x in enumerate(self.call.inputs) if id(x) in given}
        if sorted(self._positions.values()) != list(range(len(specs))):
            raise UnsupportedError(
                f"{self.call.operator.name} takes its arrays in a way that a file cannot record"
            )

    def signature(self) -> tuple[dict[str, Tree], list[Layout], dict[str, NDArray]]:
        """The parameters, the specs of their slots, and the other inputs, which are state."""
        try:
            names = [
                x.name
                for x in inspect.signature(self._op).parameters.values()
                if x.kind <= x.POSITIONAL_OR_KEYWORD
            ]
        except (TypeError, ValueError):  # a built-in without a signature
            names = []
        names += (f"argument{position}" for position in range(len(names), len(self._args)))
        named = dict(zip(names, self._args, strict=False)) | self._kwargs
        slots = {identity: Slot(position) for identity, position in self._positions.items()}
        parameters = {name: plain(x, lambda spec: slots.get(id(spec))) for name, x in named.items()}
        if isinstance(self._op, Model):
            parameters = dict(self._op.parameters)
        count = len(self._positions)
        others = self.call.inputs[count:]
        if any(isinstance(array, Layout) for array in others):
            raise UnsupportedError("a model that was planned without data cannot be saved")
        labels = self._op.state if isinstance(self._op, Model) else (f"state{n}" for n in range(len(others)))
        arrays = (
            x if isinstance(x, np.ndarray) else array_at(take_in([x])[0][0], layout_of(x)) for x in others
        )
        return parameters, list(self.call.inputs[:count]), dict(zip(labels, arrays, strict=True))

    def _at(self, values: dict[Dim, int]) -> Call:
        """A fused function's scalars, and how it packs its results, come with its trace for these sizes."""
        call = self.call
        source = call.statics[0] if type(call.statics) is tuple and call.statics else None
        if isinstance(source, Declared):
            sizes = tuple(values[dim] for dim in source.dims)
            arguments, source = source.arguments_at(sizes), source.at(sizes)
            _, scalars, kept, _ = cast(Reading, source.read(*arguments))
            call = call._replace(scalars=scalars)
            if (finish := source.finish) is not None:
                call = call._replace(finish=lambda results: finish(results, kept))
        if isinstance(source, TracedCall) and source.changes_objects:
            raise UnsupportedError(
                f"{call.operator.name} rebinds an attribute or an item, which a file cannot repeat: "
                "keep that state in an array and write into it, or pass it in"
            )
        if isinstance(source, TracedCall) and source.scalars_follow_sizes:
            raise UnsupportedError(
                f"{call.operator.name} computes a Python float from a named dimension, which a file cannot "
                "repeat: compute it from an array, as in np.sqrt(np.full((), n, x.dtype))"
            )
        return call

    def variant(self, values: dict[Dim, int], options: Options) -> saved.Variant:
        call = self._at(values)
        family = Family(
            call.operator.front_end, request := call.request(), backend_for(self._target), options
        )
        region, (program, convention) = family.lowered(tuple(values[dim] for dim in family.dims))
        limits = {x.dim: x for x in (*widest_region(values).limits, *region.limits)}
        scalars = (convention.compute_scalars or list)(request.scalars)
        results = list(program.results)
        returned: Any = [_Result(position) for position in range(len(results))]
        returned = returned[0] if convention.pack_results is None else convention.pack_results(returned)

        def slot_of(value: object) -> Slot | None:
            if (buffer := self._positions.get(id(value))) is not None:  # an argument is handed back
                if program.buffers[buffer].role is not Role.STATE:
                    raise UnsupportedError("a saved plan cannot return an argument that it leaves alone")
                results.append(buffer)
                return Slot(len(results) - 1)
            return Slot(value.position) if isinstance(value, _Result) else None

        tree = plain(returned if call.finish is None else call.finish(returned), slot_of)
        region = Region(tuple(limits.values()), region.conditions)
        return saved.Variant(replace(program, results=tuple(results)), region, tree, scalars)


class _Result:
    """Stands in for a result while the front end packs it."""

    def __init__(self, position: int) -> None:
        self.position = position
