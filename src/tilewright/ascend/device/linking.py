"""A job as a function that queues its kernels on an NPU: what an export's launcher does, from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ascend.device import bisheng
from tilewright.ascend.device.npu import Npu
from tilewright.ascend.export.job import Array, Call, Job, Region
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import Handle, bytes_at

_MAX_SENT_BYTES = 1024


class LinkedJob:
    """It holds no state between calls but its tables, so any thread may run it on any stream."""

    def __init__(self, job: Job, npu: Npu) -> None:
        self._job, self._npu = job, npu
        with npu.made_current():
            functions = bisheng.load([call.binding.program for call in job.calls]) if job.calls else []
            self._tables = {x.name: npu.upload(x.contents) for x in job.regions if x.contents is not None}
        self._kernels = [_Kernel(*pair) for pair in zip(job.calls, functions, strict=True)]

    def __call__(self, handles: Sequence[Handle], scalars: Sequence[Scalar] = ()) -> None:
        """A handle is a device address, or else a few numbers to send along, such as a view's strides."""
        job, npu = self._job, self._npu
        with npu.made_current():
            regions = {x.name: npu.empty(x.size_bytes) for x in job.regions if x.contents is None}
            statuses = [(regions[x.name].zero_(), x.faults) for x in job.regions if x.faults]
            for table in self._tables.values():
                npu.keep_for_current_stream(table)
            workspace = {name: tensor.data_ptr() for name, tensor in (regions | self._tables).items()}
            arrays, uploads = {}, []
            for array, handle in zip(job.arrays, handles, strict=True):
                if not isinstance(handle, int):
                    _require_sendable(array, npu)
                    start, stop = array.layout.byte_range
                    uploads.append(npu.upload(bytes_at(handle, start, stop)))
                    handle = uploads[-1].data_ptr() - start
                arrays[array.name] = handle
            stream = npu.stream()  # last, as all of the above may queue operators
            for kernel in self._kernels:
                kernel.launch(stream, arrays, workspace, scalars)
            for status, faults in statuses:
                if code := int.from_bytes(status.cpu().numpy(), "little"):
                    raise ArgumentError(faults[code])


def _require_sendable(array: Array, npu: Npu) -> None:
    if array.is_result or array.layout.nbytes > _MAX_SENT_BYTES:
        raise ArgumentTypeError(
            f"the array {array.layout} is in the host's memory, and the tensors are on {npu.device}: "
            "move it there with torch.as_tensor(x).to(device)"
        )


class _Kernel:
    def __init__(self, call: Call, function: Callable[..., None]) -> None:
        self._call, self._function = call, function
        fields: list[Any] = []
        for param in call.binding.program.params:
            kind = ctypes.c_float if param.is_float else ctypes.c_int64
            fields.append((param.name, kind if param.length is None else kind * param.length))
        self._tiling_type = type("TilingData", (ctypes.Structure,), {"_fields_": fields})
        self._tiling = self._tiling_type(**call.binding.tiling)

    def launch(
        self, stream: int, arrays: dict[str, int], workspace: dict[str, int], scalars: Sequence[Scalar]
    ) -> None:
        call, tiling = self._call, self._tiling
        if call.scalars:
            values = {name: scalars[index] for name, index in call.scalars.items()}
            tiling = self._tiling_type(**{**call.binding.tiling, **values})
        addresses = [
            (workspace if isinstance(base, Region) else arrays)[base.name] + offset_bytes
            for base, offset_bytes in call.pointers
        ]
        pointers = map(ctypes.c_void_p, (stream, *addresses))
        tilings = [ctypes.byref(tiling)] if call.binding.tiling else []
        self._function(ctypes.c_uint32(call.binding.blocks), *pointers, *tilings)
