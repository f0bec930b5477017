"""Running one case on an NPU, and saying how it went as plain data."""

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import tilewright as tw
from tilewright.ascend import Chip, Launch
from tilewright.ascend.device.linking import LinkedJob
from tilewright.ascend.device.npu import Npu, torch_npu
from tilewright.ascend.export.job import job_of_launch
from tilewright.cli.device.corpus import Array, Case
from tilewright.cli.device.probes import COUNT
from tilewright.ir.copy import METADATA_NAMES
from tilewright.ir.dtypes import as_dtype
from tilewright.runtime.arrays import bytes_at, layout_of

if TYPE_CHECKING:
    from torch import Tensor

_TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_TIMED_CALLS = 5
_EXAMPLES = 8


def of_probe(launch: Launch, npu: Npu) -> dict[str, Any]:
    x = np.random.default_rng(0).uniform(-3, 3, COUNT).astype(np.float32)
    expected = np.ones_like(x)
    tensors = [_to_device(array, npu) for array in (x, expected)]
    launch.run(x, expected)
    LinkedJob(job_of_launch(launch.binding, "probe"), npu)([tensor.data_ptr() for tensor in tensors])
    return _compare(_to_host(tensors[1]), expected.astype(np.float64))


def of_case(case: Case, chip: Chip, npu: Npu) -> dict[str, Any]:
    plan = tw.plan(case.operator, *case.arguments, target=chip, **case.options)
    # A view's sizes and strides stay on the host, unless the kernel is to read them.
    is_resident = "device_metadata" in case.options
    arguments = [
        _to_device(x, npu) if isinstance(x, np.ndarray) and (x.dtype != np.int64 or is_resident) else x
        for x in case.arguments
    ]
    row = _compare(_to_host(result := plan(*arguments)), case.expected)
    out = {} if result is arguments[0] else {"out": result}
    metadata = [x for x in case.arguments if is_resident and x.dtype == np.int64]
    profile = plan.profile(data=dict(zip(METADATA_NAMES, metadata, strict=False)))
    return (
        row
        | _time(lambda: plan(*arguments, **out))
        | {
            "modelled_us": profile.time_us,
            "templates": [kernel.template for kernel in plan.kernels],
            "plan": plan.to_dict(),
        }
    )


def _to_device(array: Array, npu: Npu) -> "Tensor":
    """With its strides, of which none is negative."""
    storage = npu.upload(bytes_at(array, *layout_of(array).byte_range))
    typed = storage.view(getattr(sys.modules["torch"], array.dtype.name))
    return typed.as_strided(array.shape, [stride // array.itemsize for stride in array.strides])


def _to_host(tensor: "Tensor") -> Array:
    flat = tensor.cpu().reshape(-1).view(sys.modules["torch"].uint8)
    array: Array = flat.numpy().view(as_dtype(tensor.dtype)).reshape(tensor.shape)
    return array


def _compare(actual: Array, expected: Array) -> dict[str, Any]:
    """Bit for bit if the dtypes are equal, and else within the documented tolerance."""
    if actual.dtype == expected.dtype:
        bits = f"u{actual.itemsize}"
        is_right = actual.view(bits) == expected.view(bits)
    else:
        values, is_finite = actual.astype(np.float64), np.isfinite(expected)
        slack = _TOLERANCES[actual.dtype.name] * np.sqrt(np.mean(np.square(expected[is_finite])))
        is_right = np.isclose(values, expected, _TOLERANCES[actual.dtype.name], slack, equal_nan=True)
    wrong = np.flatnonzero(~is_right)
    examples = [
        {"index": int(i), "found": str(actual.flat[i]), "expected": str(expected.flat[i])}
        for i in wrong[:_EXAMPLES]
    ]
    return {
        "verdict": "wrong" if examples else "right",
        "elements": actual.size,
        "wrong": wrong.size,
        "examples": examples,
    }


def _time(call: Callable[[], object]) -> dict[str, float]:
    """Calls in a row, between two events. The device cannot be quicker than the host is to queue them."""
    start, stop = (torch_npu().npu.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    began = time.perf_counter()
    for _ in range(_TIMED_CALLS):
        call()
    host_us = (time.perf_counter() - began) * 1e6
    stop.record()
    stop.synchronize()
    return {"measured_us": start.elapsed_time(stop) * 1e3 / _TIMED_CALLS, "host_us": host_us / _TIMED_CALLS}
