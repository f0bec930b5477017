"""What the machine can do at best: a threaded read, fill and copy, and a loop of multiply-adds.

Fill and copy are each the quicker of PyTorch's and the C library's. Neither is a Tilewright operator.
"""

import operator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Limit
from benchmarks.peers import empty
from tilewright.cpu.backend import backend
from tilewright.cpu.builder import Var, fold
from tilewright.cpu.kernels.frame import Frame
from tilewright.cpu.kernels.kernel import CpuKernel, Stage
from tilewright.ir.dtypes import FLOAT32

_LINE_BYTES = 64
_FMA_CHAINS = 12  # enough to cover the latency of two FMA units
_FMA_TRIPS = 200_000


@dataclass(frozen=True)
class LibcCall:
    """One call of memset or memcpy per work item."""

    function: str

    def emit(self, frame: Frame) -> None:
        b, size_bytes = frame.builder, frame.param("piece_bytes")
        with b.loop(frame.begin, frame.end) as piece:
            source = frame.operand(1) + piece * size_bytes if self.function == "memcpy" else 1
            b.call(self.function, frame.operand(0) + piece * size_bytes, source, size_bytes)


@dataclass(frozen=True)
class FmaLoop:
    def emit(self, frame: Frame) -> None:
        b, lanes = frame.builder, frame.builder.isa.lanes(FLOAT32)
        factor = frame.operand(0).load(FLOAT32, lanes)
        sums = [Var(b.const(chain, FLOAT32, lanes)) for chain in range(_FMA_CHAINS)]
        with b.loop(0, (frame.end - frame.begin) * _FMA_TRIPS):
            for total in sums:
                total.value = b.fma(factor, factor, total.value)
        frame.scratch.store(fold([total.value for total in sums], operator.add))


@dataclass(frozen=True)
class ReadLoop:
    """Each work item adds up a piece of memory, as several streams side by side."""

    streams: int
    ahead_bytes: int  # of its prefetches, if any

    def emit(self, frame: Frame) -> None:
        b, lanes, size_bytes = frame.builder, _LINE_BYTES // FLOAT32.itemsize, frame.param("stream_bytes")
        sums = [Var(b.const(0, FLOAT32, lanes)) for _ in range(self.streams)]
        with b.loop(frame.begin, frame.end) as piece, b.loop(0, size_bytes // _LINE_BYTES) as line:
            for stream, total in enumerate(sums):
                place = frame.operand(0) + (piece * self.streams + stream) * size_bytes + line * _LINE_BYTES
                if self.ahead_bytes:
                    (place + self.ahead_bytes).prefetch(level=2)
                total.value = total.value + place.load(FLOAT32, lanes)
        frame.scratch.store(fold([total.value for total in sums], operator.add))


def read_limit(size_bytes: int) -> Limit:
    machine, source, runs = backend().machine, empty((size_bytes // 4,), FLOAT32), []
    source[...] = 1
    for streams, ahead_bytes in ((1, 0), (4, 2048), (8, 0)):
        stream_bytes = size_bytes // (machine.threads * streams * _LINE_BYTES) * _LINE_BYTES
        stage = Stage(ReadLoop(streams, ahead_bytes), {"stream_bytes": stream_bytes}, machine.threads)
        runs.append(partial(CpuKernel(machine, [stage], (0,), scratch_bytes=_LINE_BYTES).load(), source))
    return Limit("read", tuple(runs))


def _memory_limit(name: str, size_bytes: int) -> Limit:
    machine = backend().machine
    piece_bytes = max(size_bytes // (machine.threads * _LINE_BYTES), 1) * _LINE_BYTES
    dst, src = (torch.from_numpy(np.ones(piece_bytes * machine.threads // 4, np.float32)) for _ in range(2))
    routine = LibcCall("memcpy" if name == "copy" else "memset")
    stage = Stage(routine, {"piece_bytes": piece_bytes}, machine.threads, 1 if piece_bytes >> 16 else 1 << 30)
    libc = partial(CpuKernel(machine, [stage], (0, 0)).load(), dst.numpy(), src.numpy())
    return Limit(name, (libc, partial(dst.copy_, src) if name == "copy" else partial(dst.fill_, 1.0)))


def fill_limit(written_bytes: int) -> Limit:
    return _memory_limit("fill", written_bytes)


def copy_limit(moved_bytes: int) -> Limit:
    """For work that reads and writes `moved_bytes` in all."""
    return _memory_limit("copy", moved_bytes // 2)


def fma_limit(multiply_adds: int) -> Limit:
    """For that many float32 multiply-adds."""
    machine = backend().machine
    kernel = CpuKernel(machine, [Stage(FmaLoop(), {}, machine.threads)], (0,), scratch_bytes=_LINE_BYTES)
    per_run = machine.threads * _FMA_TRIPS * _FMA_CHAINS * machine.isa.lanes(FLOAT32)
    return Limit("FMA", (partial(kernel.load(), np.ones(16, np.float32)),), multiply_adds / per_run)
