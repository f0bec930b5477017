"""`tw.fuse`: a NumPy function as an operator."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, MethodType
from typing import Any, cast, overload

from tilewright.api.dispatch import CAPTURE, Call, Operator
from tilewright.api.plan import as_optimisations, has_parameter, shown_size
from tilewright.compiler.cache import CacheTable
from tilewright.compiler.request import Request
from tilewright.compiler.targets import Target, backend_for
from tilewright.frontends.numpy import Symbol, Tracer
from tilewright.frontends.numpy.formulas import Traced
from tilewright.frontends.numpy.indexing import assign
from tilewright.frontends.numpy.state.calls import Arguments, Keywords, Mode, Reading, TracedCall, trace_call
from tilewright.frontends.numpy.state.code import Transparent
from tilewright.frontends.numpy.state.declared import Declared, arrays_in
from tilewright.frontends.numpy.state.extents import Declaration
from tilewright.frontends.numpy.state.mirror import Lessons
from tilewright.frontends.numpy.tape import Miss
from tilewright.frontends.numpy.trees import flatten
from tilewright.ir.backend import Options, Precision, as_precision
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, TraceError
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import Region, Size, assume, dims_of, sample, substituted
from tilewright.ir.sizes.trials import Condition


@overload
def fuse(
    fn: Callable[..., Any],
    /,
    *,
    target: Target = "cpu",
    disable: str | Iterable[str] = (),
    precision: Precision | None = None,
) -> "Fused": ...


@overload
def fuse(
    *, target: Target = "cpu", disable: str | Iterable[str] = (), precision: Precision | None = None
) -> Callable[[Callable[..., Any]], "Fused"]: ...


def fuse(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    target: Target = "cpu",
    disable: str | Iterable[str] = (),
    precision: Precision | None = None,
) -> Any:
    """Compile a function of NumPy arrays into as few kernels as its graph allows.

    It is traced once for each set of layouts. `disable` turns off optimisations by name. `precision` is
    "exact", "fast", or None to take only the shortcuts that a result has slack for.
    """
    if fn is None:
        return functools.partial(fuse, target=target, disable=disable, precision=precision)
    if not callable(fn):
        raise ArgumentTypeError(f"fuse takes a function, not {fn!r}; give target= and disable= by keyword")
    return Fused(fn, target, as_optimisations(disable), as_precision(precision))


class Fused(Transparent):
    """What `fuse` returns. It takes the function's arguments, and `out=` unless that is one of them."""

    def __init__(
        self,
        fn: Callable[..., Any],
        target: Target,
        disable: frozenset[str],
        precision: Precision | None = None,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._function = fn
        self.target = target
        self.disable = disable
        self.precision = precision
        self._options = Options(None, disable, precision)
        self._owns_out = has_parameter(fn, "out")
        name = getattr(fn, "__name__", type(fn).__name__)
        self._operator = Operator(name, _front_end, has_sized_statics=True)
        self._lessons = Lessons()
        self._lessons_applied = 0
        # A decision tree. A trace's key is the misses of the traces that a call tries before it.
        self._traces = CacheTable[TracedCall]()
        self._latest: TracedCall | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None) if kwargs and not self._owns_out else None
        call = self._latest
        if call is None or type(reading := call.read(args, kwargs)) is Miss:
            if (found := self._find(args, kwargs, _is_host(self.target), True)) is None:
                return self._call_in_trace(args, kwargs if out is None else kwargs | {"out": out})
            call, reading = found
            self._latest = call
        inputs, scalars, kept, sizes = reading  # type: ignore[misc]
        results = self._operator(inputs, (call, sizes), scalars, out, self.target, self._options)
        return results if call.finish is None else call.finish(results, kept)

    def _bind(self, args: Arguments, kwargs: Keywords, target: Target, planned: Any) -> Call:
        """The call that would be made: to make a plan, or by one whose statics are `planned`."""
        kwargs = dict(kwargs)
        out = None if self._owns_out else kwargs.pop("out", None)
        is_host = _is_host(self.target if target is None else target)
        if planned is None and dims_of([x for x in arrays_in(args, kwargs)[1] if type(x) is Layout]):
            return self._declare(args, kwargs, out, is_host)
        declared = planned[0] if planned and type(planned[0]) is Declared else None
        if (found := self._find(args, kwargs, is_host, declared or False)) is None:
            raise TraceError("a plan cannot be made or run inside a fused function: call the function itself")
        call, (inputs, scalars, kept, sizes) = found
        bound: Call = self._operator(inputs, (call, sizes), scalars, out, CAPTURE)
        finish = call.finish
        return bound if finish is None else bound._replace(finish=lambda results: finish(results, kept))

    def _declare(self, args: Arguments, kwargs: Keywords, out: object, is_host: bool) -> Call:
        def trace(args: Arguments, kwargs: Keywords, declaration: Declaration) -> TracedCall:
            return trace_call(self._function, args, kwargs, self._lessons, Mode(is_host, False, declaration))[
                0
            ]

        declared = Declared(args, kwargs, trace)
        sizes = tuple(map(shown_size, declared.dims))
        call = declared.at(sizes)
        inputs, scalars, *_ = cast(Reading, call.read(*declared.arguments_at(sizes)))
        inputs = (*arrays_in(args, kwargs)[1], *inputs[call.argument_count :])
        bound: Call = self._operator(
            inputs, (declared, tuple(map(Size.of, declared.dims))), scalars, out, CAPTURE
        )
        return bound

    def _find(
        self, args: Arguments, kwargs: Keywords, is_host: bool, sizes: Declared | bool
    ) -> tuple[TracedCall, Reading] | None:
        """The trace that holds for this call, made if need be. None if the call is itself being traced.

        `sizes` has a plan's dimensions, or says whether sizes that vary are to become dimensions.
        """
        key: tuple[Hashable, ...] = (is_host, sizes)
        while (call := self._traces.get(key)) is not None:
            if type(reading := call.read(args, kwargs)) is not Miss:
                return call, reading  # type: ignore[return-value]
            key += (reading,)
        if _stand_ins(args, kwargs):
            return None
        declaration = None if isinstance(sizes, bool) else sizes.declaration_for(args, kwargs)
        if declaration is None and not isinstance(sizes, bool):
            return self._find(args, kwargs, is_host, False)  # and the plan will say what is wrong with it
        mode = Mode(is_host, sizes is True, declaration)
        call, reading = trace_call(self._function, args, kwargs, self._lessons, mode)
        if self._lessons.count != self._lessons_applied:  # earlier traces took for steady what is not
            self._lessons_applied = self._lessons.count
            self._traces.clear()
            self._operator.forget_plans()
            key = key[:2]
        return self._traces.remember(key, call), reading

    def _call_in_trace(self, args: Arguments, kwargs: Keywords) -> object:
        tracers = [x for x in _stand_ins(args, kwargs) if type(x) is Tracer]
        image_of = tracers[0].trace.image_of if tracers else None
        return self._inlined(image_of(self._function) if image_of else self._function)(*args, **kwargs)

    def _inlined(self, function: Callable[..., object]) -> Callable[..., object]:
        def inlined(*args: object, **kwargs: Any) -> object:
            if self._owns_out or (out := kwargs.pop("out", None)) is None:
                return function(*args, **kwargs)
            results = function(*args, **kwargs)
            for target, result in zip(_stand_ins(out), _stand_ins(results), strict=False):
                assign(target, result)
            return out if type(results) is Tracer else results

        return inlined

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if it is a decorated definition, which hides the function itself. Plans do not travel."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        if is_named and self.__module__ != "__main__":
            return name
        return Fused, (
            self._findable if is_named else self._function,
            self.target,
            self.disable,
            self.precision,
        )

    @functools.cached_property
    def _findable(self) -> Callable[..., Any]:
        """The function under a name that leads to it, which is this property's.

        A script's functions go by name under pickle, as multiprocessing needs, and by value under
        cloudpickle, whose workers have never seen the script.
        """
        fn = self._function
        if not isinstance(fn, FunctionType):
            return fn
        twin = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
        twin.__kwdefaults__ = fn.__kwdefaults__
        twin.__qualname__ = f"{fn.__qualname__}._findable"
        return twin

    def __repr__(self) -> str:
        return f"<fused {self._operator.name} for {self.target}>"


def _is_host(target: Target) -> bool:
    return bool(target == "cpu" or backend_for(target).is_host)


def _front_end(request: Request) -> Traced:
    source, sizes = cast(tuple[TracedCall | Declared, tuple[int, ...]], request.statics)
    call = source.at(sample(sizes)) if isinstance(source, Declared) else source
    if len(request.outs) > call.returned_count:
        raise ArgumentError(
            f"out holds {len(request.outs)} arrays, and there are {call.returned_count} results"
        )
    if not sizes:
        return call.traced
    given = dict(zip(call.region.dims, sizes, strict=True))
    for dim, low, high in call.region.limits:
        assume(Region((), (Condition(given[dim] - low, ">="), Condition(high - given[dim], ">="))))
    assume(Region((), substituted(call.region.conditions, given)))
    return call.traced._replace(graph=call.traced.graph.at(given))


def _stand_ins(*values: object) -> list[Any]:
    found: list[Any] = []
    flatten(values, lambda value: type(value) in (Tracer, Symbol), found)
    return found
