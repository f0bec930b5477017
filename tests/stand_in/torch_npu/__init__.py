"""Stands in for torch_npu: real PyTorch tensors on the device "npu", whose memory is the host's.

As in torch_npu, an operator only joins a queue on the host. That is drained when somebody asks for the
stream, reads a result or synchronises. So a kernel that is launched in any other way overtakes the queue, and
finds the 0xFF with which fresh memory is filled.

Importing this changes PyTorch for good, so tests do that in a process of their own.
"""

import contextlib
import ctypes
import os
import time
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

__version__ = "stand-in"

aten = torch.ops.aten
_DLPACK_EXTENSION = 12
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

queue = deque()
formats = {}  # by a tensor's address


def drain():
    while queue:
        queue.popleft()()


class Stream(SimpleNamespace):
    pass


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        queue.append(lambda: setattr(self, "seconds", time.perf_counter()))

    def synchronize(self):
        drain()

    def elapsed_time(self, later):
        return (later.seconds - self.seconds) * 1e3


class _Module(_DummyBackendModule):
    Event = Event
    stream = Stream(npu_stream=0x1000)
    name = os.environ.get("STAND_IN_CHIP", "Ascend910B3")
    synchronize = staticmethod(drain)

    def get_device_name(self, index):
        return self.name

    def current_stream(self, index=None):
        return self.stream

    def device(self, index):
        assert index == 0
        return contextlib.nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16]


def _current_raw_stream(index):
    drain()
    return npu.stream.npu_stream


def get_npu_format(tensor):
    return formats.get(tensor.data_ptr(), 2)


def npu_format_cast(tensor, wanted):
    assert get_npu_format(tensor) == wanted
    return tensor


def _on_npu(tensor):
    """The same memory, under the other device's name."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_EXTENSION
    return torch.utils.dlpack.from_dlpack(capsule)


def _fresh(like):
    size_bytes = like.untyped_storage().nbytes()
    memory = torch.full((max(size_bytes, 16),), 0xFF, dtype=torch.uint8, device="cpu")
    flat = memory[: max(size_bytes, like.element_size())].view(like.dtype)
    return _on_npu(flat).as_strided(like.shape, like.stride())


def _on_host(tensor):
    if not tensor.is_npu:
        return tensor
    storage = tensor.untyped_storage()
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _moved(arguments, move, device):
    arguments = tree_map_only(torch.device, lambda _: torch.device(device), arguments)
    return tree_map_only(torch.Tensor, move, arguments)


def _operate(op, *args, **kwargs):
    if op.is_view or op is aten._unsafe_view.default:
        return op.redispatch(_ON_CPU, *args, **kwargs)
    host_args, host_kwargs = _moved((args, kwargs), _on_host, "cpu")
    if op in (aten._copy_from.default, aten._local_scalar_dense.default):
        drain()
        return host_args[0].item() if len(args) == 1 else (host_args[1].copy_(host_args[0]), args[1])[1]
    if op._schema.is_mutable:
        queue.append(lambda: op(*host_args, **host_kwargs))
        return kwargs.get("out", args[0])
    meta_args, meta_kwargs = _moved((args, kwargs), _without_data, "meta")
    results = tree_map_only(torch.Tensor, _fresh, op(*meta_args, **meta_kwargs))

    def compute():
        for result, value in zip(
            tree_leaves(results), tree_leaves(op(*host_args, **host_kwargs)), strict=True
        ):
            _on_host(result).copy_(value)

    if "empty" not in op.name():
        queue.append(compute)
    return results


def _without_data(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


npu = _Module()
_C = SimpleNamespace(_npu_getCurrentRawStream=_current_raw_stream)
_setup_privateuseone_for_python_backend("npu", npu)
_library = torch.library.Library("_", "IMPL")
_library.fallback(_operate, "PrivateUse1")
torch.Tensor.record_stream = lambda tensor, stream: None
