"""Constants: arrays that never change, so that what is made of them alone need be made only once."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tilewright.ir.dtypes import UINT8, DType
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Layout, Shape
from tilewright.ir.view import View

T = TypeVar("T")
_Array: TypeAlias = np.ndarray[Any, Any]

_ALIGNMENT_BYTES = 64


def aligned_empty(shape: Shape, dtype: DType) -> _Array:
    return _aligned_in(np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT_BYTES, UINT8), shape, dtype)


def _aligned_in(block: _Array, shape: Shape, dtype: DType) -> _Array:
    return np.ndarray(shape, dtype, block, -block.ctypes.data % _ALIGNMENT_BYTES)


class Store:
    """The elements that a constant and its views stand for. What has been made of them dies with it."""

    compression = 1.0  # its bytes for each of theirs

    def __init__(self) -> None:
        self.token = object()  # stands for it in keys, and keeps nothing alive
        self._made: dict[Hashable, object] = {}

    def elements(self) -> _Array:
        """Row-major, without gaps."""
        raise NotImplementedError

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        return cast(T, self._made[key] if key in self._made else self._made.setdefault(key, make()))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_made": {}}


class Snapshot(Store):
    def __init__(self, array: _Array) -> None:
        super().__init__()
        self._array = array

    def elements(self) -> _Array:
        return self._array


class Computed(Store):
    """Bytes that are filled when needed, and kept only while a plan uses them: often, it uses them packed."""

    def __init__(self, size_bytes: int, fill: Callable[[_Array], None]) -> None:
        super().__init__()
        self._size_bytes, self._fill = size_bytes, fill
        self._block: Callable[[], _Array | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Computed, (self._size_bytes, self._fill)

    def elements(self) -> _Array:
        if (block := self._block()) is None:
            block = np.empty(self._size_bytes + _ALIGNMENT_BYTES, UINT8)
            self._fill(_aligned_in(block, (self._size_bytes,), UINT8))
            self._block = weakref.ref(block)  # which is what every view of it keeps alive
        return _aligned_in(block, (self._size_bytes,), UINT8)


class Constant(NDArrayOperatorsMixin):
    """What `tw.constant` and `tw.quantize` return. `np.asarray` gives the read-only array that it stands for.

    Transposes, reshapes and basic indexing give constants too. Outside Tilewright, anything else is done by
    NumPy to that array.
    """

    def __init__(self, store: Store, layout: Layout, offset_bytes: int = 0) -> None:
        self.store, self.layout, self.offset_bytes = store, layout, offset_bytes
        self.shape, self.strides, self.dtype = layout
        self.key = store.token, layout, offset_bytes  # equal only for the same elements

    @classmethod
    def of(cls, array: _Array, *, copy: bool = True) -> "Constant":
        """Without `copy`, the caller promises that the array will not change."""
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        dense = array.transpose(order)
        if copy or not dense.flags.c_contiguous:
            np.copyto(dense := aligned_empty(dense.shape, dense.dtype), array.transpose(order))
        return cls(Snapshot(dense), Layout.dense(dense.shape, dense.dtype)).transpose(np.argsort(order))

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.store, self.layout, self.offset_bytes)

    def viewed(self, view: View) -> "Constant":
        """A view of a buffer that holds this constant."""
        return Constant(self.store, view.layout, self.offset_bytes + view.offset_bytes)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> _Array:
        memory = self.store.elements().reshape(-1).view(UINT8)
        array = np.ndarray(self.shape, self.dtype, memory, self.offset_bytes * bool(self.size), self.strides)
        array.flags.writeable = False
        return np.array(array, dtype, copy=copy)

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nbytes(self) -> int:
        """Its share of what is stored, which for a quantised constant is less than that of its elements."""
        return round(self.layout.nbytes * self.store.compression)

    @property
    def T(self) -> "Constant":
        return self.transpose()

    @property
    def mT(self) -> "Constant":
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> "Constant":
        return self._as_numpy_views(lambda x: x.transpose(*axes))

    def swapaxes(self, first: int, second: int) -> "Constant":
        return self._as_numpy_views(lambda x: x.swapaxes(first, second))

    def reshape(self, *shape: int | Sequence[int]) -> "Constant":
        wanted = np.broadcast_to(np.empty((), UINT8), self.shape).reshape(*shape).shape  # type: ignore[arg-type]
        view = View(0, *self.layout).reshaped(wanted)
        return Constant.of(np.asarray(self).reshape(wanted)) if view is None else self.viewed(view)

    def __getitem__(self, key: Any) -> "Constant | _Array":
        parts = key if isinstance(key, tuple) else (key,)
        if all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            view = self._as_numpy_views(lambda x: x[parts if ... in parts else (*parts, ...)])
            if view.ndim:
                return view
        return cast(_Array, np.asarray(self)[key])

    def _as_numpy_views(self, take: Callable[[_Array], _Array]) -> "Constant":
        """`take` must touch no element: it is given an array with no memory behind it."""
        whole = np.lib.stride_tricks.as_strided(np.empty(1, UINT8), self.shape, self.strides, writeable=False)
        part = take(whole)
        return self.viewed(
            View(0, part.shape, part.strides, self.dtype, part.ctypes.data - whole.ctypes.data)
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a constant of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Constant | _Array"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __setitem__(self, key: object, value: object) -> None:
        raise ArgumentError("a constant cannot be written: make another")

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *operands: Any, **options: Any) -> Any:
        if Constant in map(type, options.get("out", ())):
            raise ArgumentError("a constant cannot be written: make another")
        ours = np.ndarray.__array_ufunc__, Constant.__array_ufunc__
        if any(getattr(type(x), "__array_ufunc__", ours[0]) not in ours for x in operands):
            return NotImplemented  # to a traced value
        return getattr(ufunc, method)(
            *(np.asarray(x) if type(x) is Constant else x for x in operands), **options
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a constant has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __repr__(self) -> str:
        return f"<constant {getattr(self.store, 'packing', self.dtype)}{list(self.shape)}>"
