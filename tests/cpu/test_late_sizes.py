"""CPU kernels that are planned for a range of sizes, and learn the very ones in each call."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import SEED, assert_close, fenced, random_floats, sample

import tilewright as tw
from tilewright.compiler.family import Family
from tilewright.compiler.request import Request
from tilewright.compiler.targets import backend_for
from tilewright.cpu.backend import CpuBackend
from tilewright.cpu.host import Caches
from tilewright.frontends.numpy.formulas import Traced
from tilewright.graph.nodes import Graph, Nodes
from tilewright.ir.backend import Options
from tilewright.ir.ops import Op

N = tw.dim("n", max=4096)
# 1, every tail of the widest vector, both sides of each range's end, and a few anywhere.
SIZES = [*range(1, 82), 255, 256, 257, 1023, 1024, 1025, 4095, 4096, *sample(range(82, 4096), 6)[:40]]


@pytest.fixture(params=["as they are", "tiny"])
def caches(request, monkeypatch, set_threads):
    """Tiny caches take the paths of large arrays: streaming, staging and shared rows."""
    if request.param == "tiny":
        set_threads(3)
        monkeypatch.setattr("tilewright.cpu.backend.cache_sizes", lambda: Caches(4096, 16384, 32768))


@pytest.fixture
def plans(monkeypatch):
    programs, plan = [], CpuBackend.plan
    monkeypatch.setattr(CpuBackend, "plan", lambda self, *rest: programs.append(rest[0]) or plan(self, *rest))
    return programs


# The shape of a dense array, and the order in which a view takes its axes.
TRANSPOSES = {
    "none": (lambda n: (n, 24), (0, 1)),
    "long rows": (lambda n: (96, n), (1, 0)),
    "long columns": (lambda n: (n, 96), (1, 0)),
    "heads": (lambda n: (n, 4, 16), (1, 0, 2)),
    "keys": (lambda n: (n, 4, 16), (1, 2, 0)),
    "runs": (lambda n: (9, 8, n), (1, 0, 2)),
    "to pixels": (lambda n: (3, n), (1, 0)),
    "to planes": (lambda n: (n, 3), (1, 0)),
}


@pytest.mark.parametrize("case", TRANSPOSES)
def test_transposes(case, caches, plans):
    shape_of, order = TRANSPOSES[case]
    dense = tw.spec(shape_of(N), "int32")
    view = tw.spec([dense.shape[i] for i in order], "int32", [dense.strides[i] for i in order])
    plan = tw.plan(tw.contiguous, view)
    for n in SIZES:
        x = fenced(np.arange(np.prod(shape_of(n)), dtype=np.int32).reshape(shape_of(n))).transpose(order)
        np.testing.assert_array_equal(plan(x, out=fenced(np.zeros(x.shape, np.int32))), x)
    assert len(plans) <= 30


@pytest.mark.parametrize(
    "shapes_of",
    [
        lambda n: ((1, n), (30, n)),
        lambda n: ((1, 5), (n, 5)),
        lambda n: ((7, 1), (7, n)),
        lambda n: ((n, 1), (n, 3)),
    ],
    ids=["a period", "repeats", "fill", "expand"],
)
def test_broadcasts(shapes_of, caches, plans):
    plan = tw.plan(tw.broadcast_to, tw.spec(shapes_of(N)[0], "int16"), shapes_of(N)[1])
    for n in SIZES:
        source, target = shapes_of(n)
        x = fenced(np.arange(np.prod(source), dtype=np.int16).reshape(source))
        result = plan(x, target, out=fenced(np.zeros(target, np.int16)))
        np.testing.assert_array_equal(result, np.broadcast_to(x, target))
    assert len(plans) <= 30


SOFTMAXES = {
    "rows": (lambda n: (n, 40), 1),
    "a row's length": (lambda n: (3, 5 * n), 1),
    "columns": (lambda n: (20, n), 0),
    "a column's length": (lambda n: (n, 20), 0),
    "nested": (lambda n: (7, 3, n), (0, 2)),
    "groups": (lambda n: (n, 16, 3), (0, 2)),
}


@pytest.mark.parametrize("case", SOFTMAXES)
def test_reductions(case, caches, plans):
    shape_of, axis = SOFTMAXES[case]
    plan = tw.plan(tw.softmax, tw.spec(shape_of(N), "float32"), axis)
    for n in SIZES:
        x = fenced(random_floats(shape_of(n), np.float32, n))
        weights = np.exp(x.astype(np.float64))
        assert_close(plan(x, axis), weights / weights.sum(axis, keepdims=True))
    assert len(plans) <= 10


def test_a_program_with_indices_temporaries_and_a_size_as_a_number(caches):
    def front_end(request):
        n = Nodes()
        x, i = (n.make(Op.INPUT, (), a.shape, a.dtype, at) for at, a in enumerate(request.inputs))
        scaled = n.elementwise(Op.DIVIDE, n.gather(x, [0], [i]), n.constant(x.shape[0] + 1, x.dtype))
        summed = n.scan(Op.SUM, n.scan(Op.SUM, scaled, 0), 1)
        return Traced(Graph([n.scatter(x, [0], [i], summed, Op.ADD)]), [], None, list)

    request = Request((tw.spec((N, 20), "float64"), tw.spec((N,), "int64")))
    family = Family(front_end, request, backend_for("cpu"), Options())
    for n in SIZES:
        x, i = fenced(random_floats((n, 20), np.float64)), np.random.default_rng(SEED).integers(-n, n, n)
        np.add.at(expected := x.copy(), i, (x[i] / (n + 1)).cumsum(0).cumsum(1))
        executable = family.at((n,)).executable(as_tensor=False)
        assert_close(executable.run([x, i], [x, i], (), (n,))[0], expected)
        i[-1] = n
        with pytest.raises(tw.BadIndexError, match=f"size {n}$"):
            executable.run([x, i], [x, i], (), (n,))


def test_threads_run_one_plan_at_different_sizes():
    plan = tw.plan(tw.softmax, tw.spec((5, N), "float32"))
    arrays = [random_floats((5, n), np.float32) for n in range(1030, 4000, 100)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(plan, arrays * 20))
    assert [x.tobytes() for x in results] == [plan(x).tobytes() for x in arrays] * 20


@pytest.mark.parametrize(
    "calls",
    [
        lambda x, w: (tw.rms_norm(x, w[0]), tw.softmax(x, axis=0), tw.contiguous(x.T)),
        lambda x, w: (tw.rms_norm(x, w[0]), tw.matmul(x, w), tw.attention(w[None, :1], x[None], x[None])),
    ],
    ids=["norms and a copy", "a norm, a product and an attention step"],
)
def test_two_thousand_lengths_make_few_plans_and_leave_nothing_behind(calls, plans):
    x, weight = np.ones((2001, 38), np.float32), np.ones((38, 38), np.float32)

    def sweep(lengths):
        for n in lengths:
            calls(x[:n], weight)

    sweep(range(1, 1100))
    tracemalloc.start()
    try:
        sweep(range(1100, 2001))
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()
    assert len(plans) <= 36
