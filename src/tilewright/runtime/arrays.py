"""The user's arrays as kernels see them: NumPy, torch and DLPack in, without a copy, and results out."""

import ctypes
import sys
from array import array as PythonArray
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tilewright.ir.dtypes import UINT8, DType, as_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import MAX_BYTES, Layout, Shape
from tilewright.ir.sizes import Dim, at_most, compiled
from tilewright.runtime.dlpack import from_dlpack
from tilewright.runtime.tensors import Device, require_eager_mode, require_strided, tensor_address

NDArray: TypeAlias = np.ndarray[Any, Any]
Array: TypeAlias = Any  # a NumPy array, a torch tensor, or anything that converts to the former
# What a kernel is given for a buffer: a NumPy array, or the address of a torch tensor's first element.
Handle: TypeAlias = NDArray | int

ALIGNMENT_BYTES = 64
# Vector stores that straddle cache lines cost about a tenth more, and aligning a NumPy result costs
# over a microsecond, which pays from about this size.
_ALIGN_FROM_BYTES = 128 * 1024

_ARRAY_PROTOCOLS = ("__dlpack__", "__array__", "__array_interface__", "__array_struct__")
# np.matrix redefines the first two, masked arrays the next, and arrays with units the last.
_ARITHMETIC_METHODS = (
    "__mul__",
    "__pow__",
    "__add__",
    "__sub__",
    "__truediv__",
    "__matmul__",
    "__array_ufunc__",
)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    """Whether a value presents memory that NumPy can view. Its contents may change, so it is never a key."""
    is_buffer = isinstance(value, memoryview | bytearray | PythonArray | ctypes.Array)
    return is_buffer or (not isinstance(value, type) and any(hasattr(value, x) for x in _ARRAY_PROTOCOLS))


def require_plain_arithmetic(kind: type) -> None:
    """Refuse a subclass of ndarray to which a traced formula would mean something else."""
    for method in _ARITHMETIC_METHODS if issubclass(kind, np.ndarray) else ():
        if getattr(kind, method) is not getattr(np.ndarray, method):
            raise ArgumentTypeError(
                f"a {kind.__name__} has its own {method}, which a fused function would ignore: pass "
                "np.asarray(x) to compute with its plain elements, and write @ for a matrix product"
            )


def take_in(arrays: Sequence[Array]) -> tuple[list[Handle], list[Hashable]]:
    """A handle for each array, and a flat key that is equal only for equal layouts and kinds.

    This runs on every call, so it builds no `Layout`.
    """
    handles: list[Handle] = []
    key: list[Hashable] = []
    has_tensor = False
    for array in arrays:
        if type(array) is not np.ndarray:
            if is_tensor(array):
                has_tensor = True
                handles.append(tensor_address(array))
                key += array.shape, array.stride(), array.dtype, array.is_cpu or array.device
                continue
            array = as_numpy(array)
        handles.append(array)
        key += array.shape, array.strides, array.dtype
    if has_tensor:
        require_eager_mode()
    return handles, key


def npu_of(arrays: Sequence[Array]) -> Device | None:
    """The NPU that the tensors among these are on, if any."""
    devices = {array.device for array in arrays if is_tensor(array)}
    npus: list[Device] = [device for device in devices if device.type == "npu"]
    if npus and len(devices) > 1:
        places = " and ".join(sorted(map(str, devices)))
        raise ArgumentTypeError(f"the tensors are on {places}: move them to one device")
    return next(iter(npus), None)


def key_of(layout: Layout, like: Array) -> tuple[Hashable, ...]:
    """What `take_in` would say of an array with this layout, if it is of the same kind as `like`."""
    if is_tensor(like):
        return layout.shape, _element_strides(layout), like.dtype, like.is_cpu or like.device
    return layout


def layout_of(array: Array) -> Layout:
    """The layout of an array or a spec, whose elements must be plain bits."""
    if isinstance(array, Layout):
        layout = array
    elif is_tensor(array):
        require_strided(array)
        dtype = as_dtype(array.dtype)
        layout = Layout(tuple(array.shape), tuple(s * dtype.itemsize for s in array.stride()), dtype)
    else:
        array = as_numpy(array)
        layout = Layout(array.shape, array.strides, array.dtype)
    if layout.dtype.hasobject:
        raise ArgumentTypeError(f"dtype {layout.dtype} holds references; only fixed-width dtypes can be used")
    return layout


def as_numpy(value: Any) -> NDArray:
    """A NumPy view of anything but a tensor. Lists and numbers have no memory to share, and are converted."""
    if isinstance(value, Layout):
        raise ArgumentTypeError(f"the spec {value} has no data: pass it to tw.plan, and arrays to the plan")
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        return from_dlpack(value)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ArgumentError(f"a {type(value).__name__} does not convert to an array: {error}") from None
    if hasattr(array, "mask") and isinstance(array, np.ma.MaskedArray):
        raise ArgumentTypeError("a masked array would lose its mask: pass .filled(value) or .data")
    if array.dtype.hasobject and not isinstance(value, np.ndarray):
        raise ArgumentTypeError(f"expected an array, not {type(value).__name__}")
    return np.asarray(array)


def claim_for_writing(name: str, array: Array, handle: Handle) -> None:
    """Refuse a destination whose update would be illegal or lost, and tell autograd of a tensor's."""
    if isinstance(handle, int):
        sys.modules["torch"].autograd.graph.increment_version(array)
    elif handle is not array and address_of(as_numpy(array)) != address_of(handle):  # each is a new copy
        raise ArgumentTypeError(
            f"{name} must be an array that can be written, and a {type(array).__name__} only gives copies"
        )
    elif not handle.flags.writeable:
        raise ArgumentError(f"{name} is read-only: pass a writeable array, such as a copy")


def address_of(handle: Handle) -> int:
    return handle if isinstance(handle, int) else handle.ctypes.data


def bytes_at(handle: Handle, start_bytes: int, stop_bytes: int) -> NDArray:
    """The bytes in a range counted from a buffer's first element. The caller keeps the buffer alive."""
    window = (ctypes.c_uint8 * (stop_bytes - start_bytes)).from_address(address_of(handle) + start_bytes)
    return np.asarray(window, UINT8)


def array_at(handle: Handle, layout: Layout) -> NDArray:
    """A buffer as a NumPy array. The caller keeps it alive."""
    start, stop = layout.byte_range
    return np.ndarray(layout.shape, layout.dtype, bytes_at(handle, start, stop).data, -start, layout.strides)


def allocator(
    layout: Layout, as_tensor: bool = False, npu: Device | None = None, dims: Sequence[Dim] = ()
) -> Callable[..., Array]:
    """From the values of `dims` to a fresh array or tensor without gaps. It may raise MemoryError."""
    make: Callable[..., Array]
    if as_tensor:
        torch = sys.modules["torch"]
        dtype = getattr(torch, layout.dtype.name, None)
        if not isinstance(dtype, torch.dtype):
            raise ArgumentTypeError(f"the result would be a tensor, and torch has no dtype {layout.dtype}")
        # Inductor's allocator for the CPU goes past the dispatcher, which takes most of a small call's time.
        empty = partial(_empty_on, npu) if npu else torch._C._dynamo.guards._empty_strided_cpu
        make = _empty_tensor
        arguments: tuple[Any, ...] = empty, layout.shape, _element_strides(layout), dtype
    elif at_most(layout.nbytes, _ALIGN_FROM_BYTES - 1):
        make, arguments = np.empty, (layout.shape, layout.dtype)
    else:
        make, arguments = _empty_aligned, (layout.shape, layout.dtype, layout.nbytes)
    if not dims:
        return partial(make, *arguments)
    evaluate = compiled(arguments, dims)
    return lambda *sizes: make(*evaluate(*sizes))


def _element_strides(layout: Layout) -> tuple[int, ...]:
    return tuple(stride // layout.dtype.itemsize for stride in layout.strides)


def _empty_on(npu: Device, shape: Shape, strides: Sequence[int], dtype: object) -> Array:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=npu)


def _empty_tensor(empty: Callable[..., Array], shape: Shape, strides: Sequence[int], dtype: object) -> Array:
    try:
        return empty(shape, strides, dtype)
    except RuntimeError as error:
        raise MemoryError(str(error)) from None


def _empty_aligned(shape: Shape, dtype: DType, size_bytes: int) -> NDArray:
    if size_bytes < _ALIGN_FROM_BYTES:
        return np.empty(shape, dtype)
    if size_bytes > MAX_BYTES - ALIGNMENT_BYTES:
        raise MemoryError(f"{size_bytes} B are asked for")
    block = np.empty(size_bytes + ALIGNMENT_BYTES, UINT8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
    return np.ndarray(shape, dtype, block, -address % ALIGNMENT_BYTES)
