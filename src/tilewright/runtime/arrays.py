"""The user's arrays as kernels see them: NumPy, torch and DLPack in, without a copy, and results out.

torch is never imported here. If an argument is a tensor, the user has imported it already.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tilewright.ir.dtypes import UINT8, as_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.runtime.dlpack import from_dlpack

NDArray: TypeAlias = np.ndarray[Any, Any]
Array: TypeAlias = Any  # a NumPy array, a torch tensor, or anything that converts to the former
# What a kernel is given for a buffer: a NumPy array, or the address of a torch tensor's first element.
Handle: TypeAlias = NDArray | int

ALIGNMENT_BYTES = 64
# Vector stores that straddle cache lines cost about a tenth more, and aligning a NumPy result costs
# over a microsecond, which pays from about this size.
_ALIGN_FROM_BYTES = 128 * 1024
# A tensor without memory reports its offset from address 0.
_FIRST_MAPPED_ADDRESS = 1 << 16


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def take_in(arrays: Sequence[Array]) -> tuple[list[Handle], list[Hashable]]:
    """A handle for each array, and a flat key that is equal only for equal layouts and kinds.

    This runs on every call, so it builds no `Layout`.
    """
    handles: list[Handle] = []
    key: list[Hashable] = []
    for array in arrays:
        if type(array) is not np.ndarray:
            if is_tensor(array):
                handles.append(_tensor_address(array))
                key += array.shape, array.stride(), array.dtype
                continue
            array = as_numpy(array)
        handles.append(array)
        key += array.shape, array.strides, array.dtype
    return handles, key


def layout_of(array: Array) -> Layout:
    """The layout of an array or a spec, whose elements must be plain bits."""
    if isinstance(array, Layout):
        layout = array
    elif is_tensor(array):
        _require_strided(array)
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
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
            raise ArgumentTypeError("a masked array would lose its mask: pass .filled(value) or .data")
    elif hasattr(value, "__dlpack__"):
        return from_dlpack(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ArgumentError(f"a {type(value).__name__} does not convert to an array: {error}") from None
    if array.dtype.hasobject and not isinstance(value, np.ndarray):
        raise ArgumentTypeError(f"expected an array, not {type(value).__name__}")
    return array


def _require_strided(tensor: Any) -> None:
    if tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        raise ArgumentTypeError("sparse and nested tensors have no strides: pass a dense tensor")


def _tensor_address(tensor: Any) -> int:
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            "a tensor requires grad, and direct calls record none. Use torch.no_grad() or .detach(), "
            'or train through torch.compile(model, backend="tilewright").'
        )
    if not tensor.is_cpu:
        raise ArgumentTypeError(f"a tensor is on device {tensor.device}: move it with .cpu()")
    if tensor.is_neg() or tensor.is_conj():
        raise ArgumentError("a tensor is lazily negated or conjugated: call .resolve_conj().resolve_neg()")
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if address < _FIRST_MAPPED_ADDRESS:
        _require_strided(tensor)
        if tensor.numel():
            raise ArgumentTypeError(f"a {type(tensor).__name__} has no data in memory")
    return address


def claim_for_writing(name: str, array: Array, handle: Handle) -> None:
    """Refuse a destination whose update would be illegal or lost, and tell autograd of a tensor's."""
    if isinstance(handle, int):
        sys.modules["torch"].autograd.graph.increment_version(array)
    elif handle is not array and handle.flags.owndata:
        raise ArgumentTypeError(f"{name} must be an array that can be written, not {type(array).__name__}")
    elif not handle.flags.writeable:
        raise ArgumentError(f"{name} is read-only: pass a writeable array, such as a copy")


def address_of(handle: Handle) -> int:
    return handle if isinstance(handle, int) else handle.ctypes.data


def bytes_at(handle: Handle, start_bytes: int, stop_bytes: int) -> NDArray:
    """The bytes in a range counted from a buffer's first element. The caller keeps the buffer alive."""
    window = (ctypes.c_uint8 * (stop_bytes - start_bytes)).from_address(address_of(handle) + start_bytes)
    return np.asarray(window, UINT8)


def allocator(layout: Layout, as_tensor: bool = False) -> Callable[[], Array]:
    """A function that returns a fresh, uninitialised, dense array or tensor, or raises MemoryError."""
    if as_tensor:
        torch = sys.modules["torch"]
        dtype = getattr(torch, layout.dtype.name, None)
        if not isinstance(dtype, torch.dtype):
            raise ArgumentTypeError(f"the result would be a tensor, and torch has no dtype {layout.dtype}")
        return partial(_empty_tensor, torch.empty, layout.shape, dtype, torch.device("cpu"))
    if layout.nbytes < _ALIGN_FROM_BYTES:
        return partial(np.empty, layout.shape, layout.dtype)
    return partial(_empty_aligned, layout, layout.nbytes)


def _empty_tensor(empty: Callable[..., Array], shape: Sequence[int], dtype: Any, device: Any) -> Array:
    try:
        return empty(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        raise MemoryError(str(error)) from None


def _empty_aligned(layout: Layout, size_bytes: int) -> NDArray:
    block = np.empty(size_bytes + ALIGNMENT_BYTES, UINT8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
    return np.ndarray(layout.shape, layout.dtype, block, -address % ALIGNMENT_BYTES)
