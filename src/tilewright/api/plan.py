"""`tw.plan`: what a call would do, as an object that can be printed, inspected and run."""

import inspect
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, takewhile
from pathlib import Path
from types import EllipsisType, MappingProxyType
from typing import Any, Literal, cast

import numpy as np

from tilewright.api import describing, exporting, saved, saving
from tilewright.api.dispatch import Call, capture, require_operator
from tilewright.api.models import Model
from tilewright.api.names import argument_names
from tilewright.api.samples import take_sample
from tilewright.compiler.call_site import DeclaredCallSite
from tilewright.compiler.family import Family
from tilewright.compiler.pipeline import Compiled
from tilewright.compiler.request import Request
from tilewright.compiler.targets import Target, backend_for
from tilewright.frontends.numpy.state.calls import Statics, TracedCall
from tilewright.frontends.numpy.state.declared import Declared
from tilewright.frontends.numpy.trees import flatten, unflatten
from tilewright.graph.nodes import Graph
from tilewright.ir.backend import (
    FUSIONS,
    OPTIMISATIONS,
    Kernel,
    Options,
    Precision,
    Schedule,
    as_precision,
    frozen,
)
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.exports import Export, SampleCall
from tilewright.ir.layout import as_integers
from tilewright.ir.program import Program
from tilewright.ir.sizes import MAX_DIM, Dim, Pattern, dims_of, substituted
from tilewright.ir.stored import as_damage
from tilewright.runtime.arrays import layout_of, npu_of, take_in

_SHOWN_SIZE = 1024  # of a dimension without a maximum
_MAX_SHOWN_RANGES = 40
EXPORTED_RANGES = 64


def plan(
    op: Callable[..., Any],
    /,
    *args: Any,
    target: Target = None,
    template: str | None = None,
    disable: str | Iterable[str] = (),
    precision: Precision | EllipsisType | None = ...,
    tiling: Mapping[str, object] | EllipsisType | None = ...,
    **op_kwargs: Any,
) -> "Plan":
    """Plan `op(*args, **op_kwargs)` without running it. Any array may be a `tw.spec`.

    `op` is an operator or a fused function. It may also be a `torch.export` program, which brings its own
    arguments, and takes `weights="int8"` or `"int4"`. `target` defaults to the fused function's own, or
    "cpu"; or to the chip of the NPU that the tensors are on.
    `template` forces one that is eligible. `disable` turns off optimisations by name.
    `precision` defaults to the fused function's own. `tiling` forces fields of an Ascend kernel's tiling.
    If `op` has a parameter named as one of those two, it goes to `op`.
    """
    weights = None
    if (export := sys.modules.get("torch.export")) and isinstance(op, export.ExportedProgram):
        from tilewright.torch_backend.exported import model_of

        weights = _as_weights(op_kwargs.pop("weights", None))
        if args or op_kwargs:
            raise ArgumentTypeError("an exported program has its own arguments: give yours to the plan")
        op = model = model_of(op)
        args = model.arguments(model.layouts)
    if precision is not ... and has_parameter(op, "precision"):
        op_kwargs["precision"], precision = precision, ...
    if tiling is not ... and has_parameter(op, "tiling"):
        op_kwargs["tiling"], tiling = tiling, ...
    fields = () if tiling is ... or tiling is None else _as_fields(tiling)
    precision = getattr(op, "precision", None) if precision is ... else as_precision(precision)
    require_operator(op)
    call = capture(op, args, op_kwargs, target)
    disabled = as_optimisations(disable) | getattr(op, "disable", frozenset())
    if target is None:
        target = getattr(op, "target", "cpu")
        if npu := npu_of(call.inputs + call.outs):
            target = backend_for(target, npu).name if isinstance(target, str) else target
    planned = Plan(op, args, op_kwargs, call, target, Options(template, disabled, precision, fields, weights))
    _ = planned.kernels  # so that what cannot be planned is refused now
    return planned


def load(path: str | os.PathLike[str]) -> "Plan":
    """The plan that `plan.save` wrote. Its weights stay in the file, which is mapped into memory."""
    description, model = saved.read(Path(path))
    args = model.arguments(description.arguments)
    with as_damage(str(path)):
        return Plan(model, args, {}, capture(model, args, {}), description.target, description.options)


def _as_fields(tiling: Mapping[str, object]) -> tuple[tuple[str, Hashable], ...]:
    """A sweep over `np.arange` gives NumPy's integers."""
    fields = tiling.items() if isinstance(tiling, Mapping) else None
    if fields is None or not all(isinstance(frozen(value), Hashable) for _, value in fields):
        raise ArgumentTypeError(f"tiling must map fields of plan.tiling to their values, not {tiling!r}")
    return tuple((name, int(x) if isinstance(x, np.integer) else frozen(x)) for name, x in fields)


def _as_weights(name: Any) -> Literal["int8", "int4"] | None:
    if name not in (None, "int8", "int4"):
        raise ArgumentError(f'weights must be "int8", "int4" or None, not {name!r}')
    return cast(Literal["int8", "int4"] | None, name)


def shown_size(dim: Dim) -> int:
    return dim.max if dim.max < MAX_DIM else max(dim.min, _SHOWN_SIZE)


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return not isinstance(function, np.ufunc) and name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # a built-in without a signature
        return False


def as_optimisations(names: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(names, Iterable):
        raise ArgumentTypeError(f"disable must be a name or a sequence of names, not {names!r}")
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := chosen.difference(known := OPTIMISATIONS + FUSIONS):
        raise ArgumentError(f"disable={sorted(unknown)}: the optimisations are {', '.join(known)}")
    return chosen


class Plan:
    """The kernels chosen for one operator, layouts and target. Made by `tw.plan`."""

    def __init__(
        self,
        op: Callable[..., Any],
        args: tuple[Any, ...],
        op_kwargs: dict[str, Any],
        call: Call,
        target: Target,
        options: Options,
    ) -> None:
        self._op = op
        self._specs = _as_specs(call, (args, {"out": op_kwargs["out"]} if "out" in op_kwargs else {}))
        self._labels = argument_names(op, args, op_kwargs, call.inputs + call.outs)
        self._target = target
        self._op_kwargs = {name: value for name, value in op_kwargs.items() if name != "out"}
        self._planned_kwargs = _as_specs(call, self._op_kwargs)
        self._operator = call.operator
        self._request = call.request()
        self._options = options
        self._dumps: list[tuple[str, Callable[[], str]]] = []
        self._backend = backend_for(target)
        self._family = Family(call.operator.front_end, self._request, self._backend, options)
        self._pattern = Pattern(self._request.sized)
        # What the plan shows of itself is its choice for a model's example, or else for the largest sizes.
        self._example = op.example if isinstance(op, Model) else {}
        self._shown_sizes = {dim: self._example.get(dim, shown_size(dim)) for dim in self._family.dims}
        self._site = DeclaredCallSite(call.operator.front_end, self._family_for)
        self._turn = op.lock if isinstance(op, Model) else nullcontext()

    @cached_property
    def _shown(self) -> Compiled:
        def keep(stage: str, left: Graph | Program) -> None:
            self._dumps.append((stage, left.listing))

        return self._family.at(tuple(self._shown_sizes.values()), keep).compiled

    @property
    def _schedule(self) -> Schedule:
        return self._shown.schedule

    def __call__(self, *args: Any, out: Any = None, **op_kwargs: Any) -> Any:
        """Run on real arrays. Other arguments that are not repeated here keep their planned values."""
        if len(args) != len(self._specs[0]):
            args, op_kwargs = self._spelled_as_planned(args, op_kwargs)
        kwargs = self._op_kwargs | op_kwargs | ({} if out is None else {"out": out})
        call = capture(self._op, args, kwargs, self._target, self._request.statics)
        if self._shown_sizes and call.statics and type(call.statics) is tuple and dims_of(call.statics):
            # They were left as planned.
            sizes = Pattern(self._request.inputs).read(tuple(map(layout_of, call.inputs))) or ()
            values = dict(zip(dims_of(self._request.inputs), sizes, strict=False))
            call = call._replace(statics=substituted(call.statics, values))
        arrays = call.inputs + call.outs
        handles, layouts = take_in(arrays)
        key = (self._target, call.statics, len(call.outs), *layouts)
        executable, sizes = self._site.find(
            key, arrays, handles, lambda: self._as_planned(call.request()), self._options
        )
        with self._turn:
            results = executable.run(arrays, handles, call.scalars, sizes)
        return results if call.finish is None else call.finish(results)

    def _spelled_as_planned(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The same call, with as many positional arguments as the planned one had."""
        planned, names, kwargs = self._specs[0], self._positional_names, dict(kwargs)
        if max(len(args), len(planned)) > len(names) or kwargs.keys() & names[: len(args)]:
            return args, kwargs
        kwargs |= zip(names[len(planned) :], args[len(planned) :], strict=False)
        missing = [kwargs.pop(names[i], planned[i]) for i in range(len(args), len(planned))]
        return (*args[: len(planned)], *missing), kwargs

    @cached_property
    def _positional_names(self) -> list[str]:
        try:
            parameters = inspect.signature(self._op).parameters.values()
        except (TypeError, ValueError):  # a built-in without a signature
            return []
        return [x.name for x in takewhile(lambda x: x.kind is x.POSITIONAL_OR_KEYWORD, parameters)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A plan travels as its request, and is made again for the machine that it arrives on."""
        args, out = self._specs
        options = {
            "target": self._target,
            "template": self._options.template,
            "disable": self._options.disable,
        }
        if not has_parameter(self._op, "precision"):
            options["precision"] = self._options.precision
        if self._options.tiling:
            options["tiling"] = dict(self._options.tiling)
        remake = partial(plan, self._op, *args, **options, **self._op_kwargs, **out)
        return (_with_ranges, (remake, count)) if (count := self._family.max_ranges) else (remake, ())

    def _as_planned(self, request: Request) -> Request:
        """Check that only outs, scalars, a fused function's state and sizes within range differ."""
        if self._backend.is_host and request.npu:
            raise ArgumentTypeError(
                f"this plan is for the CPU, and the tensors are on {request.npu}: make another"
            )
        planned = self._request.at(self._sizes_of(request))
        arguments = planned.inputs
        if (traced := self._traced) is not None:
            traced.check_alike(cast(Statics, request.statics)[0], self._operator.name)
            arguments = arguments[: traced.argument_count]
        elif request.statics != planned.statics or len(request.inputs) != len(planned.inputs):
            raise ArgumentError(
                f"this plan is for {len(planned.inputs)} arrays and the structural arguments "
                f"{planned.statics}, not {len(request.inputs)} and {request.statics}: make another plan"
            )
        pairs = [
            *zip(request.inputs, arguments, strict=False),
            *zip(request.outs, planned.outs, strict=False),
        ]
        for position, (given, expected) in enumerate(pairs):
            if given.dtype != expected.dtype or not given.same_places(expected):
                raise ArgumentError(
                    f"array {position} is {given}, and was planned as {expected}: make another plan"
                )
        return replace(request, inputs=(*arguments, *request.inputs[len(arguments) :]))

    @cached_property
    def _traced(self) -> TracedCall | None:
        """A fused function's trace, at the sizes that are shown."""
        source = (
            self._request.statics[0]
            if type(self._request.statics) is tuple and self._request.statics
            else None
        )
        if isinstance(source, Declared):
            return source.at(tuple(self._shown_sizes.values()))
        return source if isinstance(source, TracedCall) else None

    def _sizes_of(self, request: Request) -> dict[Dim, int]:
        """None at all, if the call is built otherwise."""
        inputs, outs, statics = request.sized
        outs = outs or self._request.outs
        found = dict(zip(self._family.dims, self._pattern.read((inputs, outs, statics)) or (), strict=False))
        return self._within_ranges({dim: size for dim, size in found.items() if type(size) is int})

    def _within_ranges(self, sizes: dict[Dim, int]) -> dict[Dim, int]:
        for dim, size in sizes.items():
            if not dim.min <= size <= dim.max:
                raise ArgumentError(
                    f"{dim} is {size} here, and this plan serves {dim.min} to {dim.max}: widen its tw.dim"
                )
        return sizes

    def _family_for(self, request: Request) -> Family | None:
        """A call on an NPU has a family of its own, and so has one with dense outs that were not planned."""
        planned = self._request
        outs = planned.outs
        if len(request.outs) > len(outs):
            outs += tuple(describing.result_layouts(self._schedule)[len(outs) :])
        general = replace(planned, outs=outs[: len(request.outs)], npu=request.npu)
        if (traced := self._traced) is not None:  # the call has a trace and state of its own
            inputs = (*planned.inputs[: traced.argument_count], *request.inputs[traced.argument_count :])
            statics = cast(Statics, request.statics)[0], cast(Statics, planned.statics)[1]
            general = replace(general, inputs=inputs, statics=statics)
        if not self._family.dims or dims_of(general.sized) != self._family.dims:
            return None
        if general == planned:
            return self._family
        backend = backend_for(self._target, request.npu)
        return Family(self._operator.front_end, general, backend, self._options, self._family.max_ranges)

    @property
    def target(self) -> str:
        return self._backend.name

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry per launch, each with `.template` and `.tiling`."""
        return self._schedule.kernels

    @property
    def template(self) -> str:
        """The last kernel's template, or "empty" if there is nothing to launch."""
        return self.kernels[-1].template if self.kernels else "empty"

    @property
    def tiling(self) -> dict[str, Any]:
        """The last kernel's tiling."""
        return dict(self.kernels[-1].tiling) if self.kernels else {}

    @property
    def workspace_bytes(self) -> int:
        """Memory needed besides the arguments and results; with named dimensions, at their largest."""
        return substituted(describing.workspace_bytes(self._schedule), self._shown_sizes)

    def source(self) -> str:
        """The kernels as LLVM IR, or as Ascend C."""
        return self._backend.source(self._schedule, self._operator.name, self._labels)

    def dump(self) -> str:
        """The graph and the program after each pass, and then each fused kernel after each of its own."""
        kernels, dumps = self.kernels, list(self._dumps)
        for number, kernel in enumerate(kernels):
            dumps += [(f"{name}, kernel {number}", listing) for name, listing in getattr(kernel, "dumps", ())]
        sections, last = [], None
        for name, listing in dumps:
            text = listing()
            sections.append(f"after {name}: unchanged" if text == last else f"after {name}:\n{text}")
            last = text
        return "\n".join(sections)

    def profile(self, **options: Any) -> Any:
        """Modelled time and traffic on an Ascend target. It needs no data, but a value for each dimension."""
        if missing := [dim.name for dim in self._family.dims if dim.name not in options]:
            raise ArgumentError(f"a profile is of one size: call profile({'=..., '.join(missing)}=...)")
        sizes = {dim: as_integers(dim.name, options.pop(dim.name))[0] for dim in self._family.dims}
        member = self._family.at(tuple(self._within_ranges(sizes).values()))
        state = self._op.state if isinstance(self._op, Model) else {}
        tensors = dict(enumerate(state, len(self._request.inputs) - len(state)))
        return self._backend.profile(member.compiled.schedule, sizes=sizes, tensors=tensors, **options)

    def export(
        self,
        folder: str | os.PathLike[str],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        expected: Any = None,
        name: str | None = None,
        overwrite: bool = False,
        form: str = "project",
        others: Sequence["Plan"] = (),
        inner_axes: int | Sequence[int] | None = None,
    ) -> Path:
        """Write a buildable Ascend C project, or a CANN "operator" package, and return its folder.

        Its host program checks the call `plan(*args, **kwargs)` against `expected`, or else against the CPU
        target. `name` is the prefix of its files and symbols. Existing files are kept unless `overwrite`.
        An operator serves the calls of the `others` too. With `inner_axes`, it takes any batch axes before
        so many last axes of each input.
        """
        if args is None and (kwargs or expected is not None):
            raise ArgumentError("kwargs and expected belong to a call: give its args too")
        if not isinstance(args, tuple | list | None):
            raise ArgumentTypeError(
                f"args must be a tuple of the plan's arguments, not {type(args).__name__}"
            )
        if not isinstance(others, tuple | list) or not all(isinstance(x, Plan) for x in others):
            raise ArgumentTypeError(f"others must be a list of plans, not {others!r}")
        if strangers := [x.target for x in others if x._backend != self._backend]:
            raise ArgumentError(
                f"an export is for one chip: this plan is for {self.target}, one for {strangers[0]}"
            )
        subject = self._subject()
        sample = SampleCall(exporting.modest_sizes(self._family.dims))
        if args is not None:
            kwargs = self._op_kwargs | dict(kwargs or {})
            call = capture(self._op, tuple(args), kwargs, self._target, self._request.statics)
            self._as_planned(call.request())
            sizes = self._sizes_of(call.request())
            data = take_sample(
                self._operator.front_end, self._request.at(sizes), call.inputs, call.scalars, expected
            )
            sample, subject = SampleCall(sizes, *data), subject.called_with(call, tuple(args), kwargs)
        subjects = [subject, *(other._subject() for other in others)]
        interface = exporting.interface(subjects, form, inner_axes)
        overloads = [each.overload(interface) for each in subjects]
        name = self._operator.name if name is None else name
        return self._backend.export(Export(Path(folder), name, overloads, interface, sample, overwrite))

    def _subject(self) -> exporting.Subject:
        plan = self if self._family.max_ranges or not self._family.dims else self.with_ranges(EXPORTED_RANGES)
        arguments = self._specs[0], self._planned_kwargs | self._specs[1]
        return exporting.Subject(
            self._op,
            self._operator.name,
            self._target,
            plan._family,
            self._labels,
            arguments,
            self._request.scalars,
            self._options.precision,
        )

    def with_ranges(self, count: int) -> "Plan":
        """This plan, with its sizes in at most `count` ranges. Extents of 0 and 1 have others besides."""
        if (count := as_integers("count", count)[0]) < 1:
            raise ArgumentError(f"a plan has at least 1 range, not {count}")
        twin = object.__new__(Plan)
        vars(twin).update(vars(self))
        vars(twin).pop("_shown", None)
        twin._dumps = []
        twin._family = Family(self._operator.front_end, self._request, self._backend, self._options, count)
        twin._site = DeclaredCallSite(self._operator.front_end, twin._family_for)
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, with the weights and the state as they are now, for `tw.load`."""
        args, out = self._specs
        with self._turn:
            saving.save(Path(path), self._op, args, self._planned_kwargs | out, self._target, self._options)

    @property
    def state(self) -> Mapping[str, Any]:
        """The arrays that a model keeps from call to call, by name."""
        return MappingProxyType(self._op.state if isinstance(self._op, Model) else {})

    def reset(self) -> None:
        """Put a model's state back as it was when the plan was made or loaded."""
        if isinstance(self._op, Model):
            self._op.reset()

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain data, fit for JSON."""
        dims = {dim.name: {"min": dim.min, "max": dim.max} for dim in self._family.dims}
        return {
            "version": 1,
            "operator": self._operator.name,
            "target": self.target,
            **({"dims": dims} if dims else {}),
            "inputs": describing.as_json(self._request.inputs),
            "outputs": describing.as_json(describing.result_layouts(self._schedule)),
            "template": self.template,
            "tiling": describing.as_json(self.tiling),
            "workspace_bytes": self.workspace_bytes,
            "kernels": describing.kernel_records(self._schedule),
        }

    def __str__(self) -> str:
        lines = [f"{self._heading()} -> {', '.join(map(str, describing.result_layouts(self._schedule)))}"]
        if self._example:  # to plan a whole model for every range would take minutes
            lines.append(f"for {self._schedule.program.region}:")
        elif self._family.dims:
            members = list(islice(self._family.members(), _MAX_SHOWN_RANGES + 1))
            lines += [
                "ranges:",
                *(describing.range_line(x.compiled.schedule) for x in members[:_MAX_SHOWN_RANGES]),
            ]
            lines += ["  and more"] * (len(members) > _MAX_SHOWN_RANGES)
            lines.append(f"for {self._schedule.program.region}:")
        lines.append(f"workspace: {describing.workspace_bytes(self._schedule)} B")
        return "\n".join([*lines, *describing.kernel_lines(self._schedule)])

    def __repr__(self) -> str:
        return f"<Plan {self._heading()}: {self.template}>"

    def _heading(self) -> str:
        return f"{self._operator.name}({', '.join(map(str, self._request.inputs))}) on {self.target}"


def _with_ranges(remake: Callable[[], Plan], count: int) -> Plan:
    return remake().with_ranges(count)


def _as_specs(call: Call, arguments: Any) -> Any:
    """`arguments` with a spec in place of each of the call's arrays, so that they are not kept alive."""
    # A plain number may serve as an array too, but it is small, and may be the same object as an extent.
    identities = {id(array) for array in call.inputs + call.outs if not np.isscalar(array)}
    arrays: list[Any] = []
    tree = flatten(arguments, lambda value: id(value) in identities, arrays)
    return unflatten(tree, map(layout_of, arrays))
