"""One run of a function on stand-ins, and the table of rules by which NumPy's functions extend its graph."""

import inspect
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from tilewright.frontends.numpy.masked import Masked
from tilewright.frontends.numpy.scalars import Numbers, Symbol, checked_integer, is_number, pinned, private
from tilewright.frontends.numpy.storage import Storage, is_row_major
from tilewright.frontends.numpy.tape import Slot, Tape
from tilewright.frontends.numpy.tracer import Listed, Operand, Tracer, leaves_in, mapped, tracers_in
from tilewright.graph.nodes import Graph, Node, Nodes
from tilewright.ir.constants import Constant
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT64, DType, working_dtype
from tilewright.ir.errors import TraceError
from tilewright.ir.layout import Layout, Shape, broadcast_shapes
from tilewright.ir.ops import Op
from tilewright.ir.program import Weight
from tilewright.ir.sizes import Size, SizeNeeded, dims_of
from tilewright.runtime.arrays import (
    NDArray,
    as_numpy,
    is_tensor,
    layout_of,
    require_plain_arithmetic,
    take_in,
)

Rule = TypeVar("Rule", bound=Callable[..., object])
T = TypeVar("T")

# By NumPy's name for the function, ufunc or method. Names also catch SciPy's ufuncs without importing it.
RULES: dict[str, Callable[..., object]] = {}

# Masks and tables are what functions fill in as they go. Comparing whole weights would slow each trace.
_MAX_WATCHED_BYTES = 1 << 20

# Results are row-major in any case, and a conversion that a stricter rule allows is the same conversion.
_NO_EFFECT = frozenset({("casting", "same_kind"), ("casting", "unsafe")})

# A result of rank 0 is a scalar in NumPy, unless it comes from one of these.
_GIVE_ARRAYS = frozenset(
    {
        "array",
        "asarray",
        "asanyarray",
        "astype",
        "broadcast_to",
        "copy",
        "full",
        "getitem",
        "reshape",
        "where",
    }
    | {"empty_like", "full_like", "ones_like", "zeros_like", "squeeze", "transpose", "resize", "view"}
)
# These lay out their result in an order of their own. The others follow their operands.
_SET_ORDER = frozenset({"array", "ascontiguousarray", "copy", "flatten", "getitem", "ravel", "reshape"})
# A table of integers or a mask with more elements than this is a formula, unless its values are needed.
MAX_TABLE_SIZE = 1 << 20
TABLES = "tables"  # stands among the paths of state for all of those
# Functions of numbers alone that are worth a trace for every value of those numbers.
_BUILD_FROM_NUMBERS = frozenset({"array", "asarray", "full"})


def traces(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. It takes the trace, then the NumPy function's own arguments.

    Whatever is given for a parameter that is annotated as `Tracer` is made one.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def is_traceable(dtype: DType) -> bool:
    return dtype in FLOATS or (dtype.kind in "biu" and dtype.isnative)


def require_traceable(dtype: DType) -> DType:
    if not is_traceable(dtype):
        raise TraceError(
            f"dtype {dtype} cannot be fused: use a float, integer or bool type in native byte order"
        )
    return dtype


class NeedsValues(BaseException):
    """The function must be traced again, with the real values of the state at these paths.

    It is no `Exception`, so that it passes the function's own handlers.
    """

    def __init__(self, paths: frozenset[Hashable]) -> None:
        self.paths = paths


class Trace:
    def __init__(self, tape: Tape, inputs: Sequence[Layout] = (), *, is_host: bool = True) -> None:
        # Other targets have no float64, and integers are dear there, so NumPy does what it can of both.
        self.is_host = is_host
        self.defers_tables = is_host
        self.nodes = Nodes()
        self.numbers = Numbers(tape, self.known, is_host=is_host)
        self.inputs: list[Tracer] = []
        self.input_slots: list[Slot] = []
        self.input_layouts: list[Layout] = []
        self.symbols: list[Symbol] = []  # a formula's scalar arguments
        self.arrays: list[Weight] = []  # those that the function brought along
        self.image_of: Callable[[Any], Any] | None = None  # while it runs the user's code
        self.rule_depth = 0  # how many of our own rules and formulas are running, one inside another
        self.has_written = False
        self.hides_arrays = False  # whether some tracer stands for an array that could have been itself
        self.long_walk = 0  # how many single positions have been taken of axes too long to loop over
        # The leaves whose values could be had by tracing again, with the paths to ask for.
        self.sources: dict[Node, frozenset[Hashable]] = {}
        self._state: set[Storage] = set()
        self._constants: dict[Hashable, Tracer] = {}
        self._captured: dict[int, tuple[object, Node]] = {}
        self._watched: list[tuple[object, bytes]] = []
        for layout in inputs:
            self.add_input(layout)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """A tracer's attribute has the name of an array's method."""
        raise TraceError("the method .trace() cannot be traced: write np.trace(x)")

    # Arrays from outside the graph

    def add_input(self, layout: Layout) -> Tracer:
        self.inputs.append(self._leaf(Op.INPUT, layout, len(self.inputs)))
        return self.inputs[-1]

    def read_input(self, slot: Slot, layout: Layout) -> Tracer:
        """An input that the tape provides."""
        self.input_slots.append(slot)
        self.input_layouts.append(layout)
        return self.add_input(layout)

    def capture(self, array: object) -> Tracer:
        """An array that the kernels will read by reference."""
        self.arrays.append(contents := contents_of(array))
        return self._leaf(Op.ARRAY, layout_of(contents), len(self.arrays) - 1)

    def _leaf(self, op: Op, layout: Layout, position: int) -> Tracer:
        node = self.nodes.make(op, (), layout.shape, require_traceable(layout.dtype), position)
        tracer = Tracer(self, node, node.dtype)
        tracer.storage.lay_out(layout)
        return tracer

    def known(self, array: NDArray) -> Tracer:
        """An array that is the same on every call. It stays NumPy's until a traced value is written in."""
        self.hides_arrays = True
        storage = Storage(None, array.shape, array.dtype)
        storage.known = array
        storage.lay_out(Layout(array.shape, array.strides, array.dtype))
        return Tracer.of(self, storage)

    def iota(self, extent: int, dtype: DType = INT64) -> Tracer:
        """`np.arange(extent)`, as a formula."""
        node = self.nodes.iota(extent, dtype)
        self.sources[node] = frozenset([TABLES] if self.defers_tables and self.image_of else [])
        return Tracer(self, node, dtype)

    def mark_as_state(self, tracer: Tracer, path: Hashable) -> None:
        self.hides_arrays = True
        self._state.add(tracer.storage)
        self.sources[tracer.node] = frozenset([path])

    def is_state(self, storage: Storage) -> bool:
        return storage in self._state

    def contents(self, storage: Storage) -> Node:
        if storage.refusal:
            raise TraceError(storage.refusal)
        if (known := storage.known) is not None and (storage.lifted is None or storage.may_differ):
            require_traceable(known.dtype)
            if storage.lifted is None or not same_bits(known, storage.lifted):
                storage.node, storage.lifted = self._constant(known)
            storage.may_differ = False
        assert storage.node is not None
        return storage.node

    def _constant(self, array: NDArray) -> tuple[Node, NDArray]:
        """The node of what an array holds now, and a copy of that."""
        first = array[(slice(1),) * array.ndim + (...,)].copy() if array.size else np.zeros((), array.dtype)
        if same_bits(array, filled := np.broadcast_to(first, array.shape)) and not np.isnan(first).any():
            number = first.item() if array.dtype.kind in "biu" else float(first.reshape(()))
            return self.nodes.constant(number, array.dtype, array.shape), filled
        copy = array.copy()
        if (
            self.is_host
            and array.dtype == INT64
            and array.ndim == 1
            and same_bits(copy, np.arange(copy.size))
        ):
            return self.nodes.iota(copy.size, INT64), copy
        return self.capture(copy).node, copy

    def lift(self, value: Operand | Constant) -> Tracer:
        """Any operand as a tracer, of the dtype that `np.asarray` would give it."""
        if type(value) is Tracer:
            if value.trace is not self:
                raise TraceError("a traced value was kept from another call: return it instead of storing it")
            return value
        if type(value) is Listed:
            return value.array
        if is_number(value):
            number = value.value if type(value) is Symbol else value
            dtype = INT64 if type(number) is Size else require_traceable(np.result_type(number))
            return Tracer(self, self.node(value, dtype), dtype)
        if isinstance(value, list | tuple):
            kinds = set(map(type, leaves_in(value)))
            if Symbol in kinds and Size not in kinds and self.image_of and all(map(is_number, value)):
                return self._array_of_numbers(value)
            if not kinds.isdisjoint((Tracer, Symbol, Size)):
                return self.apply("stack", [self.lift(item) for item in value])
            return self.known(as_numpy(value))
        if type(value) is Constant:
            if value.key not in self._constants:
                self.arrays.append(value)
                self._constants[value.key] = self._leaf(Op.ARRAY, value.layout, len(self.arrays) - 1)
            return self._constants[value.key]
        if id(value) not in self._captured:
            require_plain_arithmetic(type(value))
            self._captured[id(value)] = value, self.capture(value).node
            if self.arrays[-1].nbytes <= _MAX_WATCHED_BYTES:
                self._watched.append((value, self.arrays[-1].tobytes()))
        node = self._captured[id(value)][1]
        tracer = Tracer(self, node, node.dtype)
        tracer.storage.is_row_major = _is_row_major(value)
        return tracer

    @property
    def loose_arrays(self) -> list[NDArray]:
        """Those that were captured on meeting a traced value, and so are on no tape."""
        return [np.asarray(self.arrays[node.attribute]) for _, node in self._captured.values()]

    def _array_of_numbers(self, numbers: Sequence[object]) -> Tracer:
        """The tape makes it on each call, which is quicker than a kernel for each element."""
        tape, slots = self.numbers.tape, [x.slot if type(x) is Symbol else x for x in numbers]
        array = tape.read("{}((" + "{}, " * len(slots) + "))", np.array, *slots)
        tape.require_equal("{}.dtype", array)
        tracer = self.read_input(array, layout_of(array.value))
        self.sources[tracer.node] = frozenset().union(*(x.sources for x in numbers if type(x) is Symbol))
        return tracer

    def finish(self) -> None:
        """Kernels read captured arrays later, so they would miss what those held when they were used."""
        for value, contents in self._watched:
            if contents_of(value).tobytes() != contents:
                raise TraceError(
                    "an ordinary array was changed after a traced operation had used it: use a copy for each"
                )
        self._watched.clear()
        if any(x.storage.is_written for x in self._constants.values()):
            raise TraceError("a constant cannot be written: write into a copy")

    def node(self, value: Operand, dtype: DType, shape: Shape | None = None) -> Node:
        """`value` converted for arithmetic in `dtype`, which for the 16-bit floats is done in float32."""
        working, value = working_dtype(dtype), private(value)
        if type(value) is Symbol:
            node = self.nodes.make(Op.SCALAR, (), (), working, self.numbers.export(value, working))
            self.sources[node] = value.sources
        elif type(value) is not Tracer and is_number(value):
            number = (
                checked_integer(cast(int, value), working)
                if type(value) in (int, Size)
                else cast(float, value)
            )
            node = self.nodes.constant(number, working)
        else:
            x = self.lift(value)
            node = self.nodes.cast(x.node if working in FLOATS else x.rounded(), working)
        if shape is None:
            return node
        Layout.dense(node.shape, BOOL).broadcast_to(shape, "a value")
        return self.nodes.broadcast(node, shape)

    def converted(self, value: Operand, dtype: DType) -> Tracer:
        """`value` as an array of `dtype`, but not yet rounded to 16 bits."""
        return Tracer(self, self.node(value, dtype), dtype)

    def demand_values(self, tracers: Iterable[Tracer], refusal: Exception) -> NoReturn:
        """Have the function traced again with the values of these arrays, if only its state goes in."""
        if paths := self.paths_behind(tracers):
            raise NeedsValues(paths) from refusal
        raise refusal

    def paths_behind(self, tracers: Iterable[Tracer]) -> frozenset[Hashable]:
        """The state that these arrays are computed from. None at all, if an argument's array goes in."""
        graph = Graph([tracer.node for tracer in tracers if not tracer.is_known])
        paths = frozenset().union(*(self.sources.get(node, ()) for node in graph.nodes))
        return (
            paths if all(node in self.sources for node in graph.nodes if node.op is Op.INPUT) else frozenset()
        )

    # NumPy's functions

    def call(self, name: str, function: Callable[..., object], /, *args: object, **kwargs: object) -> Tracer:
        """A call of NumPy's `function`. Like `apply`, it may give something other than one array."""
        leaves = list(leaves_in((args, *kwargs.values())))
        if name != "setitem" and (masked := next((x for x in leaves if type(x) is Masked), None)) is not None:
            if isinstance(ufunc := getattr(function, "__self__", function), np.ufunc):
                return cast(
                    Tracer,
                    masked.__array_ufunc__(ufunc, name.partition(".")[2] or "__call__", *args, **kwargs),
                )
            return cast(Tracer, masked.apply(name, *args, **kwargs))
        if self.numbers.sizes.dims and not {Symbol, Listed}.isdisjoint(map(type, leaves)):
            args, kwargs = mapped(_for_rules, args), {key: mapped(_for_rules, x) for key, x in kwargs.items()}
            leaves = list(leaves_in((args, *kwargs.values())))
        tracers = [leaf for leaf in leaves if type(leaf) is Tracer]
        is_known = all(tracer.is_known for tracer in tracers)
        has_symbols = Symbol in map(type, leaves) and (bool(tracers) or name in _BUILD_FROM_NUMBERS)
        is_table = is_known and self.defers_tables and (name == "arange" or _is_large_table(name, leaves))
        has_sizes = Size in map(type, leaves)
        if not is_known or is_table or has_sizes or (has_symbols and self.is_host):
            try:
                result = self._finished(name, self.apply(name, *args, **kwargs), leaves)
            except SizeNeeded:
                raise
            except TraceError as refusal:
                if not is_known:
                    self.demand_values(tracers, refusal)
            else:
                if is_table and not has_sizes:
                    self.sources[result.node] = self.sources.get(result.node, frozenset()) | {TABLES}
                elif not self.is_host and (self.hides_arrays or self.numbers.sizes.dims):
                    self._leave_to_numpy([*tracers, *tracers_in(result)])
                return result
        return cast(Tracer, self._evaluate(name, function, args, kwargs))

    def _leave_to_numpy(self, tracers: Sequence[Tracer]) -> None:
        is_wide = any(x.dtype != BOOL and working_dtype(x.dtype) != FLOAT32 for x in tracers)
        if is_wide and (paths := self.paths_behind(tracers)):
            raise NeedsValues(paths)
        if any(x.dtype == FLOAT64 for x in tracers) and (dims := dims_of([x.extents for x in tracers])):
            graph = Graph([x.node for x in tracers])
            if all(node.op is not Op.INPUT for node in graph.nodes):
                raise self.numbers.sizes.needs(dims)

    def _finished(self, name: str, result: Tracer, operands: Sequence[object]) -> Tracer:
        """Say of a new array what NumPy would have made it."""
        if type(result) is Size and not self.rule_depth:
            return cast(Tracer, self.numbers.public(result))
        if type(result) is not Tracer or any(result is x for x in operands):
            return result
        if not result.ndim and name not in _GIVE_ARRAYS:
            return result.as_scalar()
        is_new = all(result.storage is not x.storage for x in operands if type(x) is Tracer)
        if is_new and name not in _SET_ORDER and not all(map(_is_row_major, operands)):
            result.storage.is_row_major = name == "matmul" and result.ndim < 4
        return result

    def _evaluate(
        self, name: str, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Let NumPy compute, as no operand depends on the call."""
        operands: list[tuple[NDArray, Tracer | None]] = []

        def plain(value: object) -> object:
            if type(value) is Tracer:
                operands.append((value.value("its value is not known"), value))
                return operands[-1][0]
            if type(value) is np.ndarray:
                operands.append((value, None))
            return pinned(value)

        def wrapped(value: object) -> object:
            if isinstance(value, list | tuple):
                return getattr(value, "_make", type(value))(map(wrapped, value))
            if type(value) is not np.ndarray:
                return value
            # First, since an `out` is a view of an input too, and its rule must not write it once more.
            for array, tracer in operands:
                if value is array:
                    return value if tracer is None else tracer
            for array, tracer in operands:
                if np.may_share_memory(value, array):
                    if tracer is None:
                        return value
                    views.append(view := self.known(value))
                    view.storage.pair_with(tracer.storage)
                    return view
            return self.known(value)

        views: list[Tracer] = []
        result = wrapped(
            function(*mapped(plain, args), **{key: mapped(plain, x) for key, x in kwargs.items()})
        )
        if views and name in RULES:  # the rule's views will share the traced values that are written later
            try:
                return self.apply(name, *args, **kwargs)
            except TraceError:
                pass
        return result

    def run(self, formula: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Run code of our own, to which shapes hold sizes."""
        self.rule_depth += 1
        try:
            return formula(*args, **kwargs)
        finally:
            self.rule_depth -= 1

    def apply(self, name: str, /, *args: object, out: object = None, **kwargs: object) -> Tracer:
        """Apply the rule of this name."""
        rule = RULES.get(name)
        if rule is None:
            raise TraceError(
                f"{name} cannot be traced. Compute it outside the fused function, and pass it in."
            )
        is_ufunc = isinstance(vars(np).get(name), np.ufunc)
        where = kwargs.pop("where", True) if is_ufunc else True
        if kwargs:
            ignored = _NO_EFFECT if "order" in _signature(rule).parameters else {*_NO_EFFECT, ("order", "C")}
            kwargs = {key: x for key, x in kwargs.items() if not (type(x) is str and (key, x) in ignored)}
        positions, names = _array_parameters(rule)
        args = tuple(self.lift(cast(Operand, x)) if i in positions else x for i, x in enumerate(args))
        kwargs |= {key: self.lift(cast(Operand, kwargs[key])) for key in names & kwargs.keys()}
        try:
            result = cast(Tracer, self.run(rule, self, *args, **kwargs))
        except TypeError:
            _require_arguments(name, rule, self, *args, **kwargs)
            raise
        if out is None:
            return result  # NumPy leaves undefined what `where` excludes
        target = out[0] if isinstance(out, tuple) else out
        if type(target) is not Tracer:
            raise TraceError("a traced value cannot be written into an ordinary array: return it instead")
        if target.dtype not in FLOATS and not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TraceError(f"the {result.dtype} result of {name} cannot be written into {target.dtype}")
        if where is not True:
            result = self.apply("where", where, result, target)
        target.overwrite(self.node(result, target.dtype, target.extents))
        return target


def _for_rules(value: object) -> object:
    return value.array if type(value) is Listed else private(value)


def _is_row_major(operand: object) -> bool:
    if type(operand) is Tracer:
        return operand.is_row_major
    return not isinstance(operand, np.ndarray) or is_row_major(Layout(operand.shape, operand.strides, BOOL))


def _is_large_table(name: str, operands: Sequence[object]) -> bool:
    """As `i[:, None] >= j` is, beside its operands."""
    arrays = [x for x in operands if type(x) is Tracer]
    ufunc = vars(np).get(name)
    if len(arrays) != 2 or not isinstance(ufunc, np.ufunc) or ufunc.signature or ufunc.nout > 1:
        return False
    size = arrays[0].size * arrays[1].size
    is_outer = size > MAX_TABLE_SIZE and math.prod(broadcast_shapes(*(x.shape for x in arrays))) == size
    return is_outer and all(x.dtype.kind in "iu" and x.size > 1 for x in arrays)


_signature = cache(inspect.signature)


@cache
def _array_parameters(rule: Callable[..., object]) -> tuple[frozenset[int], frozenset[str]]:
    _, *parameters = _signature(rule).parameters.values()
    chosen = {i: x.name for i, x in enumerate(parameters) if x.annotation is Tracer}
    return frozenset(chosen), frozenset(chosen.values())


def _require_arguments(name: str, rule: Callable[..., object], /, *args: object, **kwargs: object) -> None:
    try:
        _signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise TraceError(f"this call of {name} cannot be traced: {error}") from None


def contents_of(array: object) -> NDArray:
    """A NumPy view of any array."""
    take_in([array])  # refuses a tensor that needs a gradient
    return as_numpy(operator.methodcaller("detach")(array) if is_tensor(array) else array)


def same_bits(first: NDArray, second: NDArray) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first.itemsize > 8 or first.nbytes < 1 << 16 or not is_traceable(first.dtype):
        return first.tobytes() == second.tobytes()
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))
