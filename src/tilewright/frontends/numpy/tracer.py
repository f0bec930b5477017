"""The stand-in for an array, and the trace that it belongs to."""

import inspect
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilewright.frontends.numpy.scalars import Symbol, Tape, TracedArray, checked_integer, is_number
from tilewright.graph.nodes import Node, Nodes
from tilewright.ir.dtypes import BOOL, FLOATS, DType, working_dtype
from tilewright.ir.errors import ArgumentError, TraceError
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.ops import Op
from tilewright.runtime.arrays import NDArray, as_numpy, is_tensor, take_in

Rule = TypeVar("Rule", bound=Callable[..., Any])

# By NumPy's name for the function, ufunc or method. Names also catch SciPy's ufuncs without importing it.
RULES: dict[str, Callable[..., Any]] = {}

# Masks and tables are what functions fill in as they go. Comparing whole weights would slow each trace.
_MAX_WATCHED_BYTES = 1 << 20

# Results are row-major in any case, and a conversion that a stricter rule allows is the same conversion.
_NO_EFFECT = frozenset({("order", "C"), ("casting", "same_kind"), ("casting", "unsafe")})

_METHODS = frozenset(
    {"all", "any", "astype", "clip", "copy", "dot", "flatten", "max", "mean", "min", "prod", "ravel"}
    | {"repeat", "round", "squeeze", "std", "sum", "swapaxes", "var"}
)


def traces(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule. It takes the trace, then the NumPy function's own arguments."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class UntraceableAttribute(TraceError, AttributeError):
    pass


def require_traceable(dtype: DType) -> DType:
    if dtype not in FLOATS and not (dtype.kind in "biu" and dtype.isnative):
        raise TraceError(
            f"dtype {dtype} cannot be fused: use a float, integer or bool type in native byte order"
        )
    return dtype


class Trace:
    """One run of a function on stand-ins."""

    def __init__(self, inputs: Sequence[Layout], scalars: Sequence[Any]) -> None:
        self.nodes = Nodes()
        self.tape = Tape(scalars)
        self.arrays: list[NDArray] = []  # those that the function brought along
        self._captured: dict[int, tuple[object, Node]] = {}
        self._watched: list[tuple[Any, bytes]] = []
        self.inputs = [self._leaf(Op.INPUT, layout, position) for position, layout in enumerate(inputs)]

    def _leaf(self, op: Op, layout: Layout | NDArray, position: int) -> "Tracer":
        node = self.nodes.make(op, (), layout.shape, require_traceable(layout.dtype), position)
        return Tracer(self, node, node.dtype, is_writable=False)

    def apply(self, name: str, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        rule = RULES.get(name)
        if rule is None:
            raise TraceError(
                f"{name} cannot be traced. Compute it outside the fused function, and pass it in."
            )
        kwargs = {key: x for key, x in kwargs.items() if not (isinstance(x, str) and (key, x) in _NO_EFFECT)}
        is_ufunc = isinstance(getattr(np, name, None), np.ufunc)
        where = kwargs.pop("where", True) if is_ufunc else True
        try:
            _signature(rule).bind(self, *args, **kwargs)
        except TypeError as error:
            raise TraceError(f"this call of {name} cannot be traced: {error}") from None
        result = rule(self, *args, **kwargs)
        if out is None:
            return result  # NumPy leaves undefined what `where` excludes
        target = out[0] if isinstance(out, tuple) else out
        if not isinstance(target, Tracer):
            raise TraceError("a traced value cannot be written into an ordinary array: return it instead")
        if target.dtype not in FLOATS and not np.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TraceError(f"the {result.dtype} result of {name} cannot be written into {target.dtype}")
        if where is not True:
            result = self.apply("where", where, result, target)
        target.overwrite(self.node(result, target.dtype, target.shape))
        return target

    def lift(self, value: Any) -> "Tracer":
        """Any operand as a tracer, of the dtype that `np.asarray` would give it."""
        if isinstance(value, Tracer):
            if value.trace is not self:
                raise TraceError("a traced value was kept from another call: return it instead of storing it")
            return value
        if is_number(value):
            dtype = require_traceable(np.result_type(value.value if type(value) is Symbol else value))
            return Tracer(self, self.node(value, dtype), dtype)
        if id(value) not in self._captured:
            take_in([value])  # refuses a tensor that needs a gradient
            array = as_numpy(value.detach() if is_tensor(value) else value)
            if array.nbytes <= _MAX_WATCHED_BYTES:
                self._watched.append((value, array.tobytes()))
            self._captured[id(value)] = value, self._leaf(Op.ARRAY, array, len(self.arrays)).node
            self.arrays.append(array)
        node = self._captured[id(value)][1]
        return Tracer(self, node, node.dtype, is_writable=False)

    def finish(self) -> None:
        """Kernels read captured arrays later, so they would miss what those held when they were used."""
        for value, contents in self._watched:
            if as_numpy(value.detach() if is_tensor(value) else value).tobytes() != contents:
                raise TraceError(
                    "an ordinary array was changed after a traced operation had used it: use a copy for each"
                )
        self._watched.clear()

    def node(self, value: Any, dtype: DType, shape: Shape | None = None) -> Node:
        """`value` converted for arithmetic in `dtype`, which for the 16-bit floats is done in float32."""
        working = working_dtype(dtype)
        if type(value) is Symbol:
            node = self.nodes.make(Op.SCALAR, (), (), working, self.tape.export(value, working))
        elif is_number(value):
            node = self.nodes.constant(
                checked_integer(value, working) if type(value) is int else value, working
            )
        else:
            node = self.nodes.cast(self.lift(value).node, working)
        if shape is None:
            return node
        Layout.dense(node.shape, BOOL).broadcast_to(shape, "a value")
        return self.nodes.broadcast(node, shape)


_signature = cache(inspect.signature)


class Tracer(NDArrayOperatorsMixin, TracedArray):
    """`dtype` is what NumPy would report. A 16-bit float's `node` stays float32 until something rounds it."""

    def __init__(self, trace: Trace, node: Node, dtype: DType, *, is_writable: bool = True) -> None:
        self.trace = trace
        self.node = node
        self.dtype = dtype
        self._is_writable = is_writable
        self._sharers = weakref.WeakValueDictionary({id(self): self})
        self._indexed_from: tuple[weakref.ref[Tracer], Any] | None = None  # the array and the key

    def view_as(self, node: Node) -> "Tracer":
        """A tracer that in NumPy would share this one's memory."""
        view = Tracer(self.trace, node, self.dtype, is_writable=self._is_writable)
        view._sharers = self._sharers
        view._sharers[id(view)] = view
        return view

    def overwrite(self, node: Node) -> None:
        if not self._is_writable:
            raise TraceError("a fused function cannot change its arguments: write x = x + y for x += y")
        whole = self._indexed_from and self._indexed_from[0]()
        if len(self._sharers) > (1 if whole is None else 2):
            raise TraceError(
                "an array that shares memory with a view cannot be changed in place: copy it first"
            )
        if self._indexed_from and whole is not None:  # as in y[key] *= 2
            part = Tracer(self.trace, node, self.dtype)
            whole.node = self.trace.apply("updated", whole, self._indexed_from[1], part)
        self.node = node

    def rounded(self) -> Node:
        return self.trace.nodes.cast(self.node, self.dtype)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return self.trace.apply("reshape", self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return self.trace.apply("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, key: Any) -> Any:
        part = self.trace.apply("getitem", self, key)
        if part.ndim:
            part._indexed_from = weakref.ref(self), key
        return part

    def __setitem__(self, key: Any, value: Any) -> None:
        source = value._indexed_from if isinstance(value, Tracer) else None
        if source is None or source[0]() is not self or source[1] is not key:
            self.overwrite(self.trace.apply("updated", self, key, value))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("an array of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in _METHODS:
            raise UntraceableAttribute(f"the array attribute .{name} cannot be traced")
        return lambda *args, **kwargs: self.trace.apply(name, self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.trace.apply(name, *operands, **options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        package = function.__module__.removeprefix("numpy").lstrip(".")
        return self.trace.apply(f"{package}.{function.__name__}".lstrip("."), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], *details: Any, **options: Any) -> NoReturn:
        raise TraceError(
            f"torch's {function.__name__} cannot be traced: a fused function is NumPy code, even on tensors. "
            'For PyTorch code, use torch.compile(..., backend="tilewright").'
        )

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TraceError(
            "a traced array has no data, so it cannot go to np.asarray, np.array, an index, or a function "
            "that does not dispatch, or into an ordinary array. Use it directly, convert it with "
            ".astype(dtype), or start an array to fill with np.zeros_like(x, shape=...)."
        )

    def __bool__(self) -> NoReturn:
        raise TraceError("a branch on an array's value cannot be traced: use np.where")

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced array has no value to make a Python number of: use NumPy's functions on it"
        )

    __int__ = __index__ = __round__ = __float__

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


def _in_place(name: str) -> Callable[[Tracer, Any], Any]:
    """NumPy gives a scalar for a result of rank 0, and `+=` on a scalar makes a new one."""
    update, compute = getattr(NDArrayOperatorsMixin, f"__i{name}__"), getattr(operator, f"__{name}__")

    def method(x: Tracer, y: Any) -> Any:
        is_scalar = x.ndim == 0 and all(x is not argument for argument in x.trace.inputs)
        return (compute if is_scalar else update)(x, y)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Tracer, f"__i{_name}__", _in_place(_name))
