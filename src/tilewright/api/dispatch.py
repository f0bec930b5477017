"""From a call of an operator to the executable for its layouts, through the plan cache."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, cast

from tilewright.compiler.cache import CacheTable
from tilewright.compiler.call_site import CallSite
from tilewright.compiler.pipeline import FrontEnd
from tilewright.compiler.request import Request
from tilewright.compiler.targets import Target
from tilewright.cpu.runtime import native
from tilewright.frontends.numpy import Trace, Tracer, pinned
from tilewright.frontends.numpy.formulas import Formula, Traced, trace_function
from tilewright.frontends.numpy.scalars import private
from tilewright.frontends.numpy.tracer import mapped
from tilewright.ir.backend import Options
from tilewright.ir.constants import Constant
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentTypeError, TraceError
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import Array, is_tensor, layout_of, npu_of, take_in
from tilewright.runtime.executable import Executable
from tilewright.runtime.tensors import likeness_of, real_addresses, require_eager_mode

# Given as `target=`, this makes any operator return its `Call` instead of running it. That is how
# `tw.plan` reads the arguments of every operator without a second copy of its signature.
CAPTURE = object()

_operators: "weakref.WeakSet[Operator]" = weakref.WeakSet()


class Call(NamedTuple):
    """An operator's arguments, sorted by how they bear on the plan."""

    operator: "Operator"
    inputs: tuple[Array, ...]
    outs: tuple[Array, ...]
    statics: Hashable
    scalars: tuple[Scalar, ...]
    finish: Callable[[Any], Any] | None = None  # from the executable's results to the caller's

    def request(self) -> Request:
        inputs, outs = (tuple(map(layout_of, arrays)) for arrays in (self.inputs, self.outs))
        scalars = tuple(map(pinned, self.scalars))
        return Request(inputs, outs, self.statics, scalars, npu=npu_of(self.inputs + self.outs))


class Operator:
    """A front end, and the executables that have been made of it.

    `formula` is what the operator means inside a fused function. Without `lower`, it is the front end too.
    """

    def __init__(
        self,
        name: str,
        lower: FrontEnd | None = None,
        formula: Formula | None = None,
        *,
        has_sized_statics: bool = False,
    ) -> None:
        self.name = name
        self.front_end: FrontEnd = lower or partial(_trace_formula, cast(Formula, formula))
        self._formula = formula
        self._binds_constants = formula is not None and not has_sized_statics
        self._site = CallSite(self.front_end, has_sized_statics=has_sized_statics)
        # By fingerprint, the calls that need no checks: an executable, and the dtypes to keep alive.
        self._shortcuts = CacheTable[tuple[Executable, list[DType]]]()
        # The same for tensors, by the first one's size: an executable, and what tells that they are alike.
        self._tensor_shortcuts = CacheTable[tuple[Executable, Callable[..., bool]]]()
        _operators.add(self)

    def __call__(
        self,
        inputs: tuple[Array, ...],
        statics: Hashable,
        scalars: tuple[Scalar, ...],
        out: Array | tuple[Array, ...] | None,
        target: Target,
        options: Options = Options(),  # noqa: B008 (it is frozen)
    ) -> Any:
        """Run on `inputs`. An operator is always given the same `options`, so they are not in the key."""
        outs = () if out is None else out if type(out) is tuple else (out,)
        arrays = inputs + outs
        shortcut = None
        if (fingerprint := native.fingerprint(*arrays)) is not None:
            try:
                known = self._shortcuts.get(shortcut := (target, statics, len(outs), fingerprint))
            except TypeError:
                known = None
            if known is not None:
                return known[0].run(arrays, [*arrays], scalars)
        elif inputs and not outs and is_tensor(inputs[0]):
            shortcut = target, statics, len(inputs), inputs[0].numel()
            try:
                found = self._tensor_shortcuts.get(shortcut)
            except TypeError:
                found = None
            if found is not None and found[1](*inputs):
                require_eager_mode()
                return found[0].run(inputs, real_addresses(inputs, are_plain=True), scalars)
        if Constant in map(type, inputs) and self._binds_constants and Tracer not in map(type, arrays):
            return self._with_constants(inputs, statics, scalars, out, target)
        call = Call(self, inputs, outs, statics, scalars)
        return call if target is CAPTURE else self._run(call, target, options, shortcut)

    def _with_constants(
        self,
        inputs: tuple[Array, ...],
        statics: Hashable,
        scalars: tuple[Scalar, ...],
        out: Any,
        target: Target,
    ) -> Any:
        """Constants are part of an operator of their own, which dies with the first of them."""
        constants = {position: x for position, x in enumerate(inputs) if type(x) is Constant}
        bound = next(iter(constants.values())).store.once(
            (self, statics, *[(position, x.key) for position, x in constants.items()]),
            lambda: _Bound(constants, statics, Operator(self.name, formula=self._formula)),
        )
        return bound.operator(
            tuple([x for x in inputs if type(x) is not Constant]), bound, scalars, out, target
        )

    def _run(self, call: Call, target: Target, options: Options, shortcut: Hashable) -> Any:
        _, inputs, outs, statics, scalars, _ = call
        arrays = inputs + outs
        if Tracer in map(type, arrays):
            return self._trace(inputs, statics, scalars, outs)
        handles, layouts = take_in(arrays)
        key = (target, statics, len(outs), *layouts)
        executable, sizes = self._site.find(key, arrays, handles, call.request, options)
        if shortcut and not sizes and self._site.is_plain(key, executable):
            self._remember(shortcut, executable, arrays)
        return executable.run(arrays, handles, scalars, sizes)

    def _remember(self, shortcut: Hashable, executable: Executable, arrays: tuple[Array, ...]) -> None:
        if arrays and all(is_tensor(x) and x.is_cpu for x in arrays):
            if shortcut not in self._tensor_shortcuts and not executable.writes_arguments:
                self._tensor_shortcuts.remember(shortcut, (executable, likeness_of(arrays)))
        elif not any(map(is_tensor, arrays)) and not executable.may_write_its_weights:
            self._shortcuts.remember(shortcut, (executable, [array.dtype for array in arrays]))

    def forget_plans(self) -> None:
        self._site.forget()
        self._shortcuts.clear()
        self._tensor_shortcuts.clear()

    def _trace(self, inputs: tuple[Any, ...], statics: Hashable, scalars: Any, outs: tuple[Any, ...]) -> Any:
        trace = next((x.trace for x in inputs if isinstance(x, Tracer)), None)
        if self._formula is None or outs or trace is None:
            what = self.name + " with out=" * bool(outs)
            raise TraceError(f"{what} writes in place, so it cannot be called in a fused function")
        sized = mapped(private, statics)
        return trace.run(self._formula, [trace.lift(x) for x in inputs], sized, scalars)


@dataclass(eq=False, repr=False)
class _Bound:
    """An operator's formula with constants for some of its arrays. It is the statics of their calls."""

    constants: dict[int, Constant]  # by position
    statics: Hashable
    operator: Operator

    def __repr__(self) -> str:
        return f"{self.statics} and {', '.join(map(repr, self.constants.values()))}"


def _trace_formula(formula: Formula, request: Request) -> Traced:
    def build(trace: Trace) -> Any:
        arrays, statics = list(trace.inputs), request.statics
        if type(statics) is _Bound:
            for position, constant in statics.constants.items():
                arrays.insert(position, trace.lift(constant))
            statics = statics.statics
        return formula(arrays, statics, trace.symbols)

    return trace_function(build, request.inputs, request.scalars)


def capture(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: Target = None,
    planned: Hashable = None,
) -> Call:
    """The call that `op(*args, **kwargs)` would make, through a plan with these statics if any."""
    if isinstance(op, MethodType):
        return capture(op.__func__, (op.__self__, *args), kwargs, target, planned)
    bind = getattr(op, "_bind", None)  # a fused function's keywords are all the user's own
    call: Call = op(*args, **kwargs, target=CAPTURE) if bind is None else bind(args, kwargs, target, planned)
    return call


def require_operator(op: Callable[..., Any]) -> None:
    """Any other function would not understand `CAPTURE`."""
    is_ours = str(getattr(op, "__module__", "")).startswith("tilewright.api.")
    if not (hasattr(op, "_bind") or (is_ours and any(x.name == op.__name__ for x in list(_operators)))):
        raise ArgumentTypeError(f"{op!r} is not a Tilewright operator: wrap a function in tw.fuse first")
