"""Which torch tensors are plain memory, that a kernel may use behind PyTorch's back.

torch is never imported here. If an argument is a tensor, the user has imported it already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Protocol

from tilewright.ir.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    from torch import Tensor

# A tensor without memory reports its offset from address 0. Most real ones lie above any such offset.
_MAX_OFFSET_BYTES = 1 << 44
# NCHW, NHWC, ND and NCDHW. In torch_npu's other formats, the strides do not describe the memory.
_PLAIN_NPU_FORMATS = (0, 1, 2, 30)
_USE_THE_BACKEND = 'use torch.compile(model, backend="tilewright") on PyTorch\'s own operators'

_requires_grad = attrgetter("requires_grad")


class Device(Protocol):
    """The `torch.device` of an NPU."""

    @property
    def index(self) -> int: ...


def tensor_address(tensor: Tensor) -> int:
    """Of the first element."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "a tensor requires grad, and direct calls record none. Use torch.no_grad() or .detach(), "
            'or train through torch.compile(model, backend="tilewright").'
        )
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError("a dual tensor would lose its tangent: pass .detach(), or use PyTorch's operator")
    if not tensor.is_cpu:
        _require_plain_npu_tensor(tensor)
    if tensor.is_neg() or tensor.is_conj():
        raise ArgumentError("a tensor is lazily negated or conjugated: call .resolve_conj().resolve_neg()")
    kind = type(tensor)
    if kind is not torch.Tensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(f"a {kind.__name__} has no data of its own, or redefines what it means")
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if address < _MAX_OFFSET_BYTES:
        require_strided(tensor)
        if tensor.numel() and address <= tensor.storage_offset() * tensor.element_size():
            raise ArgumentTypeError(f"a {kind.__name__} has no data in memory")
    return address


def likeness_of(tensors: Sequence[Tensor], varying: Container[int] = ()) -> Callable[..., bool]:
    """A quick test that as many others have these classes, dispatch keys, dtypes and layouts.

    The layouts at the `varying` positions are left out. It is Dynamo's own, and keeps no tensor alive.
    """
    torch = sys.modules["torch"]
    sizes, strides = (
        [[None] * len(x) if at in varying else [*x] for at, x in enumerate(map(read, tensors))]
        for read in (torch.Tensor.size, torch.Tensor.stride)
    )
    guards = torch._C._dynamo.guards.TensorGuards
    likeness = guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return likeness.check  # type: ignore[no-any-return]


def real_addresses(tensors: Sequence[Tensor], *, are_plain: bool = False) -> list[int]:
    """`tensor_address` of each. That is quicker for plain ones, which are like some that have passed it."""
    torch = sys.modules["torch"]
    wants_gradient = torch.is_grad_enabled() and any(map(_requires_grad, tensors))
    if are_plain and not wants_gradient and torch.autograd.forward_ad._current_level < 0:
        try:
            addresses = [*map(torch.Tensor.data_ptr, tensors)]
        except RuntimeError:
            addresses = []
        if addresses and min(addresses) >= _MAX_OFFSET_BYTES:
            return addresses
    return [*map(tensor_address, tensors)]


def _require_plain_npu_tensor(tensor: Tensor) -> None:
    if tensor.device.type != "npu":
        raise ArgumentTypeError(f"a tensor is on device {tensor.device}: move it with .cpu()")
    if (code := int(sys.modules["torch_npu"].get_npu_format(tensor))) not in _PLAIN_NPU_FORMATS:
        raise ArgumentTypeError(
            f"a tensor is in the NPU's private format {code}: call torch_npu.npu_format_cast(x, 2), or set "
            "torch.npu.config.allow_internal_format = False"
        )


def require_strided(tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout is not sys.modules["torch"].strided:
        raise ArgumentTypeError("sparse and nested tensors have no strides: pass a dense tensor")


def require_eager_mode() -> None:
    """Refuse a call that a tracer would leave out of its graph, or whose result would have no memory.

    Modes that only watch, such as a FLOP counter or a default device, do no harm.
    """
    torch = sys.modules["torch"]
    state = torch._C
    if not (
        state._len_torch_dispatch_stack()
        or state._is_torch_function_mode_enabled()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
    ):
        return
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if state._is_tracing() or (proxies and proxies.get_proxy_mode()):
        raise ArgumentError(f"PyTorch is tracing, and would not record a direct call: {_USE_THE_BACKEND}")
    try:
        tensor_address(torch.empty(1, device="cpu"))
    except ArgumentTypeError:
        raise ArgumentError(
            f"a direct call cannot run under a fake mode or a torch.func transform: {_USE_THE_BACKEND}"
        ) from None
