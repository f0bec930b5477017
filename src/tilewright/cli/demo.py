"""`tilewright demo`: a workload of each family, checked against NumPy, on the CPU and on both chips."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright._progress import progress
from tilewright.ascend.chips import CHIPS
from tilewright.cli import units
from tilewright.cli.terminal import show, table
from tilewright.cpu.isa import host_isa

Array = NDArray[Any]

_TOLERANCE = 2e-5  # of float32 arithmetic, relative to the value plus the result's RMS
_TIMING_SECONDS = 0.15


class Workload(NamedTuple):
    family: str
    description: str
    operator: Callable[..., Array]
    in_numpy: Callable[..., Array]
    arguments: tuple[Any, ...]
    is_exact: bool = False


def demo() -> None:
    """Run a workload of each family, check it against NumPy, and time it here and for both chips."""
    _on_cpu()
    _on_ascend()


def _on_cpu() -> None:
    title = f"This CPU: {host_isa().name}, {tw.get_num_threads()} threads, float32. Times are measured."
    results = table(title, "Family", "Workload", ">NumPy", ">Tilewright", ">Gain", "Check")
    for workload in _workloads(batch=8):
        with progress(f"Compiling and timing {workload.description}"):
            verdict = _check(workload, workload.operator(*workload.arguments))
            ours, theirs = (_best_us(f, workload.arguments) for f in (workload.operator, workload.in_numpy))
        times = units.duration(theirs), units.duration(ours), f"{theirs / ours:.1f}x"
        results.add_row(workload.family, workload.description, *times, verdict)
    show(results)


def _on_ascend() -> None:
    title = "Ascend: run on the checking simulator. Times are modelled."
    results = table(title, "Workload", "Chip", "Template", ">Time", "Check")
    for workload in _workloads(batch=1):
        for row, chip in enumerate(CHIPS):
            with progress(f"Simulating {workload.description} on {chip}"):
                plan = tw.plan(workload.operator, *workload.arguments, target=chip)
                verdict = _check(workload, plan(*workload.arguments))
                modelled = units.duration(plan.profile().time_us)
            results.add_row("" if row else workload.description, chip, plan.template, modelled, verdict)
    show(results)


def _workloads(batch: int) -> list[Workload]:
    """Pieces of a transformer layer and of an image pipeline."""
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return generator.standard_normal(shape, np.float32)

    mask = normal(batch, 1, 1, 128), (batch, 12, 128, 128)
    nhwc = (normal(batch, 64, 56, 56).transpose(0, 2, 3, 1),)
    shared_keys = normal(batch, 12, 128, 64), normal(batch, 1, 64, 128)
    tokens = normal(batch, 128, 768), normal(768), normal(768)
    return [
        Workload("Broadcast", f"mask to {batch}x12x128x128", tw.broadcast_to, _broadcast, mask, True),
        Workload("View copy", f"{batch}x64x56x56 to NHWC", tw.contiguous, np.ascontiguousarray, nhwc, True),
        Workload("Matmul", f"{batch}x12x128x64 @ {batch}x1x64x128", tw.matmul, np.matmul, shared_keys),
        Workload("Fused norm", f"LayerNorm {batch}x128x768", tw.layer_norm, _layer_norm, tokens),
    ]


def _broadcast(x: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(x, shape).copy()


def _layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    y: Array = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * weight + bias
    return y


def _check(workload: Workload, result: Array) -> str:
    """How close `result` is to NumPy's: bit for bit if it is a copy, else against float64."""
    if workload.is_exact:
        if np.array_equal(result, workload.in_numpy(*workload.arguments)):
            return "exact"
    else:
        expected = workload.in_numpy(*(x.astype(np.float64) for x in workload.arguments))
        error = np.max(np.abs(result - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2))))
        if error <= _TOLERANCE:
            return f"to {error:.0e}"
    raise tw.InternalError(f"{workload.description}: the result differs from NumPy's")


def _best_us(function: Callable[..., Array], arguments: tuple[Any, ...]) -> float:
    times_s: list[float] = []
    while len(times_s) < 3 or sum(times_s) < _TIMING_SECONDS:
        start = time.perf_counter()
        function(*arguments)
        times_s.append(time.perf_counter() - start)
    return min(times_s) * 1e6
