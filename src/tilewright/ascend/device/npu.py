"""One NPU, as torch_npu presents it. torch_npu owns the runtime, and so the device's memory and streams."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tilewright.ascend.chips import Chip, chip, find_chip
from tilewright.ascend.ir.errors import DeviceError
from tilewright.ir.errors import ArgumentError
from tilewright.runtime.arrays import NDArray
from tilewright.runtime.tensors import Device

if TYPE_CHECKING:
    from torch import Tensor


def torch_npu() -> ModuleType:
    try:
        return sys.modules.get("torch_npu") or import_module("torch_npu")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"an NPU is reached through PyTorch and torch_npu, which cannot be imported ({error}). Install "
            "the torch_npu of your PyTorch's version, and source CANN's set_env.sh."
        ) from error


@dataclass(frozen=True)
class Npu:
    device: Device

    @property
    def name(self) -> str:
        return str(torch_npu().npu.get_device_name(self.device.index))

    def chip_for(self, target: str | Chip | None) -> Chip:
        """The chip to plan for: this very part, unless the user names another that it can stand for."""
        own = find_chip(self.name)
        if target is None and own is None:
            raise DeviceError(
                f"{self.device} is a {self.name}, which Tilewright does not know. If it has the architecture "
                "of the 910B or of the 950, give that as the target."
            )
        planned = chip(target or own or "")
        if own is not None and planned.architecture != own.architecture:
            raise ArgumentError(f"the target is {planned}, and the tensors are on {self.device}, a {own}")
        return planned

    def made_current(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch_npu().npu.device(self.device.index)
        return context

    def stream(self) -> int:
        """The current stream, once every operator that torch_npu has queued on the host has been put on it.

        Asking is what drains that queue. A kernel launched on a remembered stream would overtake them.
        """
        return int(torch_npu()._C._npu_getCurrentRawStream(self.device.index))

    def empty(self, size_bytes: int) -> Tensor:
        """Memory for kernels on the current stream. They may still be running when it is dropped."""
        torch = sys.modules["torch"]
        return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)

    def upload(self, contents: NDArray) -> Tensor:
        """The bytes of a dense array. They have arrived, for every stream, when this returns."""
        return sys.modules["torch"].from_numpy(contents.reshape(-1).view(np.uint8).copy()).to(self.device)

    def keep_for_current_stream(self, tensor: Tensor) -> None:
        tensor.record_stream(torch_npu().npu.current_stream(self.device.index))
