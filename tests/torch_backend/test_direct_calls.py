"""Tilewright's own operators, called by a function that `torch.compile` traces."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close

import tilewright as tw
from tilewright import aclnn


class Gate:
    @tw.fuse
    def apply(self, x):
        return x * np.tanh(x)


def through_aclnn(x):
    out = torch.empty(2, *x.shape)
    _, size, executor = aclnn.aclnnBroadcastToGetWorkspaceSize(x, out.shape, out)
    aclnn.aclnnBroadcastTo(torch.empty(size, dtype=torch.uint8), size, executor, None)
    return out


# Each makes a call that has not been planned yet, and says what it means.
CALLS = {
    "fused": lambda: (tw.fuse(lambda x: np.exp(x) - x.max()), lambda x: x.exp() - x.max()),
    "method": lambda: (lambda x, gate=Gate(): gate.apply(x), lambda x: x * x.tanh()),  # noqa: B008
    "plan": lambda: (tw.plan(tw.softmax, tw.spec((3, 11), "float32")), lambda x: x.softmax(-1)),
    "layer_norm": lambda: (tw.layer_norm, lambda x: F.layer_norm(x, (11,))),
    "matmul": lambda: (lambda x: tw.matmul(x, x.T), lambda x: x @ x.T),
    "tile": lambda: (lambda x: tw.tile(x, (2, 1)), lambda x: x.tile(2, 1)),
    "simulator": lambda: (lambda x: tw.sigmoid(x, target="ascend950"), torch.sigmoid),
}


@pytest.mark.parametrize("backend", ["eager", "tilewright"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_one_graph_break(name, backend):
    (ours, meaning), counter, x = CALLS[name](), CompileCounterWithBackend(backend), torch.randn(3, 11)
    torch.compiler.reset()
    counters.clear()
    run = torch.compile(lambda x: ours(x * 2) + 1, backend=counter)
    for _ in range(2):
        assert_close(run(x), meaning(x * 2) + 1)
    assert len(counters["graph_break"]) == 1
    assert counter.frame_count == 2 + (name == "matmul")  # whose own lambda transposes


@pytest.mark.parametrize("name", ["fused", "plan", "layer_norm"])
def test_an_operator_can_be_the_compiled_function(name):
    (ours, meaning), x = CALLS[name](), torch.randn(3, 11)
    for _ in range(2):
        torch.compiler.reset()
        assert_close(torch.compile(ours, backend="eager")(x), meaning(x))


def test_planning_and_the_vendors_calls():
    def function(x):
        return through_aclnn(tw.plan(tw.fuse(lambda a: a * a), x)(x + 1))

    x = torch.randn(5)
    assert_close(torch.compile(function, backend="eager")(x), ((x + 1) ** 2).expand(2, 5))


def test_numpy_arrays_and_destinations():
    def function(x, out):
        tw.softmax(x * 2, out=out)
        return out + 1

    x, out = np.float32([1, 2, 3]), np.empty(3, np.float32)
    result = torch.compile(function, backend="eager")(x, out)
    np.testing.assert_allclose([out, result - 1], [np.exp(2 * x) / np.exp(2 * x).sum()] * 2, atol=1e-6)


@pytest.mark.parametrize("imports", ["tilewright, torch", "torch._dynamo, tilewright"])
def test_the_order_of_imports_does_not_matter(imports):
    script = f"""import {imports}
g = tilewright.fuse(lambda x: x * x)
print(torch.compile(lambda x: g(x * 2) + 1, backend="eager")(torch.ones(2)).tolist())
print(len(torch._dynamo.utils.counters["graph_break"]))"""
    assert run_python(script) == "[5.0, 5.0]\n1"


def test_a_results_shape_may_come_from_numpys_integers():
    """PyTorch's quick allocator takes Python's own only."""
    two = np.int64(2)

    def shaped(x):
        grown = np.pad(x, two), np.repeat(x, two, 0), np.tile(x, two), np.broadcast_to(x, (two, *x.shape))
        return *grown, x[:two], x[::two], x.reshape(two, -1), x[0, 0] + np.zeros(two, x.dtype)

    x = torch.arange(12.0).reshape(4, 3)
    for result, expected in zip(tw.fuse(shaped)(x), shaped(x.numpy()), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected)


def test_a_repeated_call_still_sees_what_differs():
    x, gain = torch.randn(6, 6), torch.nn.Parameter(torch.randn(6))
    with torch.no_grad():
        for other in (x, x, x.T, x.double(), x.reshape(2, 3, 6), x + 1):
            weight = gain if other.dtype == gain.dtype else gain.double()
            assert_close(tw.rms_norm(other, weight), F.rms_norm(other, (6,), weight, 1e-6))
        assert_close(tw.rms_norm(x, gain.numpy()), F.rms_norm(x, (6,), gain, 1e-6))
        for other, cause in ((torch._neg_view(x), "negated"), (x.to("meta"), "device")):
            with pytest.raises(tw.Error, match=cause):
                tw.rms_norm(other, gain)
    with pytest.raises(tw.ArgumentError, match="requires grad"):
        tw.rms_norm(x, gain)
