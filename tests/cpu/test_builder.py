"""The vector builder's primitives, on every instruction set that the host runs."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from support import BFLOAT16, fenced

import tilewright as tw
from tilewright.cpu import backend, isa
from tilewright.cpu.builder import convert, reduce_lanes, transpose
from tilewright.cpu.host import Caches
from tilewright.cpu.jit import llvm
from tilewright.cpu.kernels.frame import nest_table
from tilewright.cpu.kernels.kernel import CpuKernel, Stage
from tilewright.cpu.machine import Machine
from tilewright.cpu.runtime.native import build_runtime
from tilewright.ir.axes import Axis

each_isa = pytest.mark.parametrize("target", isa.runnable_isas(), ids=lambda target: target.name)


@dataclass(frozen=True, repr=False)
class Snippet:
    emit: Callable
    variant: object

    def __repr__(self):
        return f"{self.emit.__qualname__} {self.variant}"


def launch(target, emit, variant, arrays, items=1, **params):
    stage = Stage(Snippet(emit, variant), params, items)
    CpuKernel(Machine(target, Caches(), 1), [stage], [0] * len(arrays)).load()(*arrays)


def converted(target, source, dtype, lanes=8):
    def emit(frame):
        b, count = frame.builder, frame.param("count")
        with b.loop(0, count, lanes) as i:
            vector = (frame.operand(1) + i * source.itemsize).load(source.dtype, lanes, count - i)
            (frame.operand(0) + i * dtype.itemsize).store(convert(vector, dtype), count - i)

    result = fenced(np.zeros(len(source), dtype))
    launch(target, emit, (source.dtype, dtype, lanes), [result, fenced(source)], count=len(source))
    return result


def assert_same_floats(result, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(result.astype(np.float32)), is_nan)
    assert result[~is_nan].tobytes() == expected[~is_nan].tobytes()


@each_isa
@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
@pytest.mark.parametrize("lanes", [8, 32])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_16_bit_floats_convert_exactly_and_round_to_even(target, dtype, lanes):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_same_floats(converted(target, every, np.dtype(np.float32), lanes), every.astype(np.float32))

    # The ties between all finite neighbours, and the floats just to each side of them.
    lower = every[: np.flatnonzero(np.isinf(every.astype(np.float32)))[0] - 1]
    upper = every[1 : len(lower) + 1]
    ties = (lower.astype(np.float64) + upper.astype(np.float64)) / 2
    anything = np.frombuffer(np.random.default_rng(0).bytes(400_000), np.float32)
    singles = np.concatenate([ties.astype(np.float32), -ties.astype(np.float32), anything])
    assert_same_floats(converted(target, singles, dtype, lanes), singles.astype(dtype))
    assert_same_floats(converted(target, np.nextafter(ties, 0), dtype, lanes), lower)
    assert_same_floats(converted(target, np.nextafter(ties, np.inf), dtype, lanes), upper)


@each_isa
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
def test_masked_tails_stop_at_the_end_of_a_page(target, dtype):
    lanes = target.lanes(np.dtype(dtype))
    for count in range(1, 2 * lanes):
        source = np.arange(1, count + 1).astype(dtype)
        np.testing.assert_array_equal(converted(target, source, source.dtype, lanes), source)


@each_isa
@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_transpose_and_horizontal_sum(target, dtype):
    lanes = target.lanes(np.dtype(dtype))
    tile = np.arange(lanes * lanes, dtype=dtype).reshape(lanes, lanes)

    def emit(frame):
        rows = [(frame.operand(2) + i * target.vector_bytes).load(tile.dtype, lanes) for i in range(lanes)]
        for i, column in enumerate(transpose(rows)):
            (frame.operand(0) + i * target.vector_bytes).store(column)
        frame.operand(1).store(reduce_lanes(rows[-1], operator.add))

    result, total = np.zeros_like(tile), np.zeros((), dtype)
    launch(target, emit, tile.dtype, [result, total, tile])
    np.testing.assert_array_equal(result, tile.T)
    assert total == tile[-1].sum()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_a_nest_meets_each_index_once_whoever_runs_it(threads, set_threads):
    def emit(frame):
        with frame.nest("axes", 2).walk(frame.begin, frame.end) as (offset, number):
            (frame.operand(0) + offset).atomic_add(number + 1)

    set_threads(threads)
    counts = np.zeros((7, 1, 5, 11), np.int64).transpose(2, 1, 3, 0)
    numbers = np.arange(counts.size).reshape(counts.shape)
    axes = [
        Axis(n, (s, t // 8)) for n, s, t in zip(counts.shape, counts.strides, numbers.strides, strict=True)
    ]
    for _ in range(200):
        launch(isa.host_isa(), emit, None, [counts], counts.size, axes=nest_table(axes, 2))
    np.testing.assert_array_equal(counts, 200 * (numbers + 1))


def spec(*shape, strides=None):
    return tw.spec(shape, "float32", strides)


FAMILIES = {
    "broadcast": (tw.broadcast_to, spec(1), (10**6,)),
    "transpose": (tw.contiguous, spec(512, 512, strides=(4, 2048))),
    "matmul": (tw.matmul, spec(1, 64, 32, 64), spec(8, 64, 64, 32)),
    "layer_norm": (tw.layer_norm, spec(512, 768)),
    "transposed map": (tw.fuse(lambda x: x.T * 2), spec(512, 768)),
    "groups": (tw.fuse(lambda x: x - x.mean((0, 2), keepdims=True)), spec(512, 32, 2)),
    "powers": (tw.fuse(lambda x: x**x + np.hypot(x, np.cbrt(x))), tw.spec(512, "float64")),
    "division": (tw.fuse(lambda x: x // 7), tw.spec(512, "int32")),
    "softmax": (tw.softmax, tw.spec((512, 768), "bfloat16"), 0),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("target", "widest"),
    [(isa.AVX512, r"%zmm"), (isa.AVX2, r"%ymm"), (isa.NEON, r"\bq\d+|\bv\d+\.(4s|16b)")],
    ids=["avx512", "avx2", "neon"],
)
def test_every_family_compiles_to_the_widest_vectors_of_both_architectures(
    family, target, widest, monkeypatch
):
    monkeypatch.setattr(backend, "host_isa", lambda: target)
    assembly = tw.plan(*FAMILIES[family]).kernels[0].assembly()
    assert re.search(widest, assembly)
    assert not re.search(r"\t(callq?|bl)\t[a-z_]", assembly), "a kernel calls a library"


@pytest.mark.parametrize(("target", "machine_number"), [(isa.GENERIC, 62), (isa.NEON, 183)])
def test_the_runtime_compiles_for_both_architectures(target, machine_number):
    image = llvm.object_file(build_runtime(target)[0])
    assert (image[:4], image[18]) == (b"\x7fELF", machine_number)
