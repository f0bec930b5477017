"""From a call of an operator to the runner planned for its layouts, through a bounded cache."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, cast

from tilewright.compiler.formulas import Formula, lower_formula
from tilewright.compiler.request import Lowering, Request
from tilewright.compiler.runner import Runner
from tilewright.compiler.targets import Target, backend_for
from tilewright.cpu.runtime import native
from tilewright.frontends.numpy import Tracer, pinned
from tilewright.ir.backend import Options
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentTypeError, TraceError
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import Array, is_tensor, layout_of, take_in

MAX_PLANS_PER_OPERATOR = 1024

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

    def request(self) -> Request:
        inputs, outs = (tuple(map(layout_of, arrays)) for arrays in (self.inputs, self.outs))
        return Request(inputs, outs, self.statics, tuple(map(pinned, self.scalars)))

    def runner(self, target: Target, options: Options) -> Runner:
        as_tensor = bool(self.inputs) and is_tensor(self.inputs[0])
        return Runner(self.operator.lower, self.request(), backend_for(target), options, as_tensor)


class Operator:
    """A way to lower requests, and the runners that it has produced.

    `formula` is what the operator means inside a fused function. Without `lower`, it is traced to lower too.
    """

    def __init__(self, name: str, lower: Lowering | None = None, formula: Formula | None = None) -> None:
        self.name = name
        self.lower = lower or partial(lower_formula, cast(Formula, formula))
        self._formula = formula
        self._runners: dict[Hashable, Runner] = {}
        # By fingerprint, the calls that need no checks: a runner, and the dtypes to keep alive.
        self._shortcuts: dict[Hashable, tuple[Runner, list[DType]]] = {}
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
        if target is CAPTURE:
            return Call(self, inputs, outs, statics, scalars)
        try:
            handles, layouts = take_in(arrays)
        except TraceError:
            return self._trace(inputs, statics, scalars, outs)
        key = (target, statics, len(outs), *layouts)
        try:
            runner = self._runners.get(key)
        except TypeError as error:
            raise ArgumentTypeError(
                f"{self.name}: an argument that is not an array or a number selects the plan, so it must be "
                f"hashable ({error})"
            ) from None
        if runner is None:
            runner = Call(self, inputs, outs, statics, scalars).runner(target, options)
            _remember(self._runners, key, runner)
        safe = runner.made_safe(arrays, handles)
        if shortcut is not None and safe is runner and not runner.may_write_its_constants:
            _remember(self._shortcuts, shortcut, (runner, [array.dtype for array in arrays]))
        return safe.run(arrays, handles, scalars)

    def _trace(self, inputs: tuple[Any, ...], statics: Hashable, scalars: Any, outs: tuple[Any, ...]) -> Any:
        trace = next((x.trace for x in inputs if isinstance(x, Tracer)), None)
        if self._formula is None or outs or trace is None:
            what = self.name + " with out=" * bool(outs)
            raise TraceError(f"{what} writes in place, so it cannot be called in a fused function") from None
        return self._formula([trace.lift(x) for x in inputs], statics, scalars)

    def forget_plans(self) -> None:
        self._runners.clear()
        self._shortcuts.clear()


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """A full cache forgets its older half. Keeping no order of use leaves a hit at one look-up."""
    if len(cache) >= MAX_PLANS_PER_OPERATOR:
        for old in list(cache)[: MAX_PLANS_PER_OPERATOR // 2]:
            cache.pop(old, None)
    cache[key] = value


def forget_all_plans() -> None:
    for operator in list(_operators):
        operator.forget_plans()


def capture(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """The call that `op(*args, **kwargs)` would make."""
    if isinstance(op, MethodType):
        return capture(op.__func__, (op.__self__, *args), kwargs)
    bind = getattr(op, "_bind", None)  # a fused function's keywords are all the user's own
    is_ours = str(getattr(op, "__module__", "")).startswith("tilewright.api.")
    if bind is None and not (is_ours and any(operator.name == op.__name__ for operator in list(_operators))):
        raise ArgumentTypeError(f"{op!r} is not a Tilewright operator: wrap a function in tw.fuse first")
    call: Call = op(*args, **kwargs, target=CAPTURE) if bind is None else bind(args, kwargs, CAPTURE)
    return call
