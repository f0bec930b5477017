"""A job as a function that queues its kernels on an NPU: what an export's launcher does, from Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ascend.device import bisheng
from tilewright.ascend.device.npu import Npu
from tilewright.ascend.export.job import Job, KernelCall, WorkspacePart, refusal
from tilewright.ir.errors import ArgumentTypeError
from tilewright.ir.program import Scalar
from tilewright.ir.sizes import Dim, compiled
from tilewright.runtime.arrays import Handle, NDArray, bytes_at, layout_of

_MAX_SENT_BYTES = 1024


class LinkedJob:
    """It holds no state between calls but its tables, so any thread may run it on any stream."""

    def __init__(self, job: Job, npu: Npu) -> None:
        self._job, self._npu = job, npu
        with npu.made_current():
            functions = bisheng.load([call.binding.program for call in job.calls]) if job.calls else []
            self._tables = {x.name: npu.upload(x.contents) for x in job.regions if x.contents is not None}
        self._kernels = [_Kernel(*pair, job.serves.dims) for pair in zip(job.calls, functions, strict=True)]
        self._scratch = [region for region in job.regions if region.contents is None]
        self._scratch_bytes = compiled([region.size_bytes for region in self._scratch], job.serves.dims)

    def __call__(
        self, handles: Sequence[Handle], scalars: Sequence[Scalar] = (), sizes: Sequence[int] = ()
    ) -> None:
        """A handle is a device address, or else a few numbers to send along, such as a view's strides."""
        npu = self._npu
        with npu.made_current():
            scratch = {
                x.name: npu.empty(n) for x, n in zip(self._scratch, self._scratch_bytes(*sizes), strict=True)
            }
            statuses = [(scratch[x.name].zero_(), x.faults) for x in self._scratch if x.faults]
            for table in self._tables.values():
                npu.keep_for_current_stream(table)
            workspace = {name: tensor.data_ptr() for name, tensor in (scratch | self._tables).items()}
            arrays, uploads = {}, []
            for array, handle in zip(self._job.arrays, handles, strict=True):
                if not isinstance(handle, int):
                    _require_sendable(handle, array.is_result, npu)
                    start, stop = layout_of(handle).byte_range
                    uploads.append(npu.upload(bytes_at(handle, start, stop)))
                    handle = uploads[-1].data_ptr() - start
                arrays[array.name] = handle
            stream = npu.stream()  # last, as all of the above may queue operators
            for kernel in self._kernels:
                kernel.launch(stream, arrays, workspace, scalars, sizes)
            for status, faults in statuses:
                if code := int.from_bytes(status.cpu().numpy(), "little"):
                    raise refusal(faults, code)


def _require_sendable(array: NDArray, is_written: bool, npu: Npu) -> None:
    if is_written or array.nbytes > _MAX_SENT_BYTES:
        raise ArgumentTypeError(
            f"the array {layout_of(array)} is in the host's memory, and the tensors are on {npu.device}: "
            "move it there with torch.as_tensor(x).to(device)"
        )


class _Kernel:
    def __init__(self, call: KernelCall, function: Callable[..., None], dims: Sequence[Dim]) -> None:
        self._call, self._function = call, function
        params = call.binding.program.params
        fields: list[Any] = []
        for param in params:
            kind = ctypes.c_float if param.is_float else ctypes.c_int64
            fields.append((param.name, kind if param.length is None else kind * param.length))
        self._tiling_type = type("TilingData", (ctypes.Structure,), {"_fields_": fields})
        offsets_bytes = [pointer.offset_bytes for pointer in call.pointers]
        self._numbers = compiled((call.blocks, [*call.tiling.values()], offsets_bytes), dims)

    def launch(
        self,
        stream: int,
        arrays: dict[str, int],
        workspace: dict[str, int],
        scalars: Sequence[Scalar],
        sizes: Sequence[int],
    ) -> None:
        blocks, values, offsets_bytes = self._numbers(*sizes)
        tiling = self._tiling_type(*values)
        for name, index in self._call.scalars.items():
            setattr(tiling, name, scalars[index])
        addresses = [
            (workspace if isinstance(base, WorkspacePart) else arrays)[base.name] + offset_bytes
            for (base, _), offset_bytes in zip(self._call.pointers, offsets_bytes, strict=True)
        ]
        pointers = map(ctypes.c_void_p, (stream, *addresses))
        self._function(ctypes.c_uint32(blocks), *pointers, *([ctypes.byref(tiling)] if values else []))
