"""The stand-in for an array."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias, Union

import numpy as np

from tilewright.frontends.numpy.scalars import Number, Symbol, TracedArray
from tilewright.frontends.numpy.storage import (
    Picked,
    Region,
    Step,
    Storage,
    Transposed,
    Windows,
    moves,
    view_of,
    viewed,
    whole,
    written,
)
from tilewright.graph.nodes import Node
from tilewright.ir.dtypes import DType
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, TraceError
from tilewright.ir.layout import Shape
from tilewright.ir.sizes import dims_of
from tilewright.runtime.arrays import NDArray

if TYPE_CHECKING:
    from tilewright.frontends.numpy.trace import Trace

Operand: TypeAlias = Union["Tracer", "Listed", Symbol, Number, NDArray, Sequence["Operand"]]
Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Axes: TypeAlias = Integers | None
DTypeLike: TypeAlias = DType | type | str


class UntraceableAttribute(TraceError, AttributeError):
    pass


def _unary(ufunc: np.ufunc) -> Callable[["Tracer"], "Tracer"]:
    return lambda x: x.trace.call(ufunc.__name__, ufunc, x)


def _binary(ufunc: np.ufunc, *, reflected: bool = False) -> Callable[["Tracer", Operand], "Tracer"]:
    def method(x: "Tracer", y: Operand) -> "Tracer":
        if getattr(type(y), "__array_ufunc__", ...) is None:  # NumPy's way to ask for the reflected call
            return NotImplemented  # type: ignore[no-any-return]
        return x.trace.call(ufunc.__name__, ufunc, *((y, x) if reflected else (x, y)))

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[["Tracer", Operand], "Tracer"], ...]:
    """`x + y`, `y + x` and `x += y`. NumPy's scalars are immutable, so the last makes a new one of those."""

    def in_place(x: "Tracer", y: Operand) -> "Tracer":
        return x.trace.call(ufunc.__name__, ufunc, x, y, **({} if x.is_scalar else {"out": x}))

    return _binary(ufunc), _binary(ufunc, reflected=True), in_place


class Tracer(TracedArray):
    __slots__ = ("_node", "_seen", "extents", "is_scalar", "steps", "storage", "trace")
    trace: "Trace"
    storage: Storage
    steps: tuple[Step, ...]
    extents: Shape
    is_scalar: bool  # whether NumPy would have a scalar here, and not an array of rank 0
    _node: Node
    _seen: Node | None  # the storage's node, when `_node` was made from it

    def __init__(self, trace: "Trace", node: Node, dtype: DType) -> None:
        self._fill(trace, Storage(node, node.shape, dtype), (), node.shape)

    @classmethod
    def of(cls, trace: "Trace", storage: Storage) -> "Tracer":
        return cls.__new__(cls)._fill(trace, storage, (), storage.shape)

    def _fill(self, trace: "Trace", storage: Storage, steps: tuple[Step, ...], shape: Shape) -> "Tracer":
        _set(self, "trace", trace)
        _set(self, "storage", storage)
        _set(self, "steps", steps)
        _set(self, "extents", shape)
        _set(self, "is_scalar", False)
        _set(self, "_seen", None)
        return self

    def through(self, step: Step, shape: Shape) -> "Tracer":
        """A view that shares this array's memory."""
        storage, steps = self.storage, self.steps
        if self.is_scalar:
            storage, steps = Storage(self.node, (), self.dtype), ()
        return Tracer.__new__(Tracer)._fill(self.trace, storage, (*steps, step), shape)

    def become(self, other: "Tracer") -> None:
        self._fill(self.trace, other.storage, other.steps, other.extents)

    def as_scalar(self) -> "Tracer":
        scalar = Tracer(self.trace, self.node, self.dtype)
        _set(scalar, "is_scalar", True)
        return scalar

    @property
    def node(self) -> Node:
        """What the array holds now."""
        source = self.trace.contents(self.storage)
        if source is not self._seen:
            node = source
            for step in self.steps:
                node = step.of_node(self.trace.nodes, node)
            _set(self, "_node", node)
            _set(self, "_seen", source)
        return self._node

    def rounded(self) -> Node:
        return self.trace.nodes.cast(self.node, self.dtype)

    @property
    def is_known(self) -> bool:
        if self.storage.known is None or any(map(moves, self.steps)):
            return False
        return not (self.trace.numbers.sizes.dims and dims_of(self.steps))

    def value(self, refusal: str) -> NDArray:
        """The array itself, if it does not depend on the call's arrays."""
        if self.storage.known is None or not self.is_known:
            self.trace.demand_values([self], TraceError(refusal))
        self.storage.may_differ = True
        return viewed(self.storage.known, self.steps)

    def overwrite(self, patch: Node, region: Region | None = None) -> None:
        """Write into a region of the array, or into all of it."""
        if self.is_scalar:
            raise ArgumentTypeError("a NumPy scalar cannot be written into: make it an array with np.array")
        if patch.size:
            trace, region = self.trace, whole(self.extents) if region is None else region
            trace.has_written = True
            self.storage.replace(
                written(trace.nodes, trace.contents(self.storage), self.steps, region, patch)
            )

    @property
    def is_row_major(self) -> bool:
        return self.storage.is_row_major and {Transposed, Windows, Picked}.isdisjoint(map(type, self.steps))

    @property
    def is_contiguous(self) -> bool | None:
        """None if NumPy's layout of it is not known."""
        view = view_of(self.storage.layout, self.steps)
        return None if view is None else view.layout.is_dense

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(x, np.ndarray)` holds in the user's code. C code would read a subclass's memory."""
        if self.trace.image_of is None:
            return Tracer
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def shape(self) -> Shape:
        """Sizes are symbols to the user's code."""
        trace = self.trace
        if trace.rule_depth or not trace.numbers.sizes.dims:
            return self.extents
        return tuple(map(trace.numbers.public, self.extents))

    @property
    def ndim(self) -> int:
        return len(self.extents)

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
    def T(self) -> "Tracer":
        return self.transpose()

    @property
    def real(self) -> "Tracer":
        return self.trace.call("real", np.real, self)

    @property
    def mT(self) -> "Tracer":
        return self.swapaxes(-1, -2)

    def _method(self, name: str, /, *args: object, **kwargs: object) -> "Tracer":
        def method(array: NDArray, *args: object, **kwargs: object) -> object:
            return getattr(array, name)(*args, **kwargs)

        result = self.trace.call(name, method, self, *args, **kwargs)
        is_scalar = self.is_scalar and type(result) is Tracer and not result.ndim
        return result.as_scalar() if is_scalar else result

    def reshape(self, *shape: Integers, **options: object) -> "Tracer":
        return self._method("reshape", shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Axes) -> "Tracer":
        return self._method("transpose", axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> "Tracer":
        return self._method("copy", order=order)

    def __getattr__(self, name: str) -> Callable[..., "Tracer"]:
        if name in _METHODS:
            return lambda *args, **kwargs: self._method(name, *args, **kwargs)
        refusal = UntraceableAttribute(f"the array attribute .{name} cannot be traced")
        origin = self.storage.origin
        kind = np.ndarray if origin is None or not self.trace.is_state(self.storage) else type(origin.value)
        if name.startswith("_") or name == "mask" or not hasattr(kind, name):
            raise refusal
        if not self.is_known:
            self.trace.demand_values([self], refusal)
        if callable(getattr(kind, name)):
            return lambda *args, **kwargs: self._method(name, *args, **kwargs)
        return self.trace.call(f".{name}", operator.attrgetter(name), self)  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Operand) -> None:
        if name == "flat":
            self[...] = self.trace.apply("resize", value, self.shape)
        elif name == "shape" and self.storage.origin is None:
            self.become(self.reshape(value, copy=False))  # type: ignore[arg-type]
        else:
            raise UntraceableAttribute(f"assigning to the array attribute .{name} cannot be traced")

    def __getitem__(self, key: object) -> "Tracer":
        return self.trace.call("getitem", operator.getitem, self, key)

    def __setitem__(self, key: object, value: Operand) -> None:
        self.trace.call("setitem", operator.setitem, self, key, value)

    def __len__(self) -> int:
        if not self.extents:
            raise ArgumentError("an array of rank 0 has no length")
        return operator.index(self.extents[0])

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[index] for index in range(len(self)))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __lshift__, __rlshift__, __ilshift__ = _operators(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(np.right_shift)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __divmod__, __rdivmod__ = _binary(np.divmod), _binary(np.divmod, reflected=True)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> object:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.trace.call(name, getattr(ufunc, method), *operands, **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        args: Iterable[object],
        kwargs: Mapping[str, object],
    ) -> object:
        return self.trace.call(numpy_name(function), function, *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: object = None
    ) -> NoReturn:
        refusal = TraceError(
            f"torch's {function.__name__} cannot be traced: a fused function is NumPy code, even on tensors. "
            'For PyTorch code, use torch.compile(..., backend="tilewright").'
        )
        if tracers := list(tracers_in(args)):
            tracers[0].trace.demand_values(tracers, refusal)
        raise refusal

    def __copy__(self, memo: object = None) -> "Tracer":
        return self.copy()

    __deepcopy__ = __copy__

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> NDArray:
        refusal = (
            "a traced array has no data, so it cannot go to a function that does not dispatch, or index or "
            "be written into an ordinary array. Start an array to fill with np.zeros_like(x, shape=...), "
            "index with np.take(table, x), and convert with x.astype(dtype)."
        )
        return np.array(self.value(refusal), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.value("a branch on an array's value cannot be traced: use np.where"))

    def __contains__(self, number: Operand) -> bool:
        return bool((self == number).any())

    def _number(self) -> NDArray:
        return self.value(
            "a traced array has no value to make a Python number of: use NumPy's functions on it"
        )

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise ArgumentTypeError(f"only an integer of rank 0 can serve as a Python integer, not {self}")
        return int(self._number())

    def __round__(self, digits: int | None = None) -> object:
        return round(self._number().item(), digits)

    def __format__(self, specification: str) -> str:
        return format(self._number(), specification) if self.is_known else repr(self)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.extents)}>"


_set = object.__setattr__


class Listed:
    """A list or a range of integers whose length is a size. NumPy's functions take it as its array."""

    def __init__(self, array: Tracer, kind: type) -> None:
        self.array = array
        self._kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def __bool__(self) -> bool:
        return bool(self.shape[0])

    def __getitem__(self, key: object) -> "Listed":
        return Listed(self.array[key], self._kind) if type(key) is slice else self.refuse()

    def refuse(self, *_: object) -> NoReturn:
        raise self.array.trace.numbers.sizes.needs(dims_of(self.array.extents))

    __iter__ = __len__ = __eq__ = __ne__ = __hash__ = __repr__ = __add__ = __radd__ = __mul__ = refuse


# Those that take the arguments of NumPy's function of the same name.
_METHODS = frozenset(
    {"all", "any", "astype", "clip", "dot", "fill", "flatten", "max", "mean", "min", "prod", "ravel"}
    | {"argmax", "argmin", "cumprod", "cumsum", "put", "take", "view"}
    | {"conjugate", "diagonal", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "var"}
)


def numpy_name(function: Callable[..., object]) -> str:
    package = (function.__module__ or "").removeprefix("numpy").lstrip(".")
    return f"{package}.{function.__name__}".lstrip(".")


def leaves_in(value: object) -> Iterator[object]:
    """All that is nested in the argument of a NumPy function."""
    if type(value) is slice:
        yield from (value.start, value.stop, value.step)
    elif type(value) is not Listed and isinstance(value, list | tuple):
        for item in value:
            yield from leaves_in(item)
    else:
        yield value


def mapped(function: Callable[[object], object], value: object) -> Any:
    """The same nesting, with each of those leaves replaced."""
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    if type(value) is not Listed and isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value)


def tracers_in(value: object) -> Iterator[Tracer]:
    return (leaf for leaf in leaves_in(value) if type(leaf) is Tracer)
