"""What a second process finds in the caches."""

import json

import torch
from support import needs_torch, run_python
from torch.testing import assert_close

SERVE = """
    import json, os, sys, torch
    from torch import nn
    from torch._dynamo.utils import counters
    import tilewright as tw
    from tilewright.compiler import pipeline
    from tilewright.cpu import backend

    counts = {"partition": 0, "plan_matmul": 0}

    def count(owner, name):
        def counted(*args, function=getattr(owner, name)):
            counts[name] += 1
            return function(*args)
        setattr(owner, name, counted)

    count(pipeline, "partition")
    count(backend, "plan_matmul")

    class Layer(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight * 2, self.bias).tanh().softmax(-1) + x

    torch.manual_seed(int(os.environ["SEED"]))  # so the two have other weights
    model, x = nn.Sequential(*(Layer(48, 48) for _ in range(10))), torch.randn(int(os.environ["ROWS"]), 48)
    torch._dynamo.mark_dynamic(x, 0)
    for options in ({}, {"freeze": True}):
        with torch.no_grad():
            result = torch.compile(model, backend="tilewright", options=options)(x)
            torch.testing.assert_close(result, model(x))
    has_generators = "torch._inductor.codegen.triton" in sys.modules  # they take over a second to import
    results = [f(x).square().mean() for f in (torch.compile(model, backend="tilewright"), model)]
    torch.testing.assert_close(*(torch.autograd.grad(y, [*model.parameters()]) for y in results))
    traces = 3 - counters["aot_autograd"]["autograd_cache_hit"]
    print(json.dumps([counts | {"compilations": tw.cache_info().compilations}, traces, has_generators]))
"""


def test_a_second_process_neither_traces_nor_plans(tmp_path):
    caches = {"TILEWRIGHT_CACHE_DIR": tmp_path / "ours", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "torch"}
    runs = (json.loads(run_python(SERVE, SEED=seed, ROWS=20, **caches)) for seed in range(2))
    (first, second), traces, has_generators = zip(*runs, strict=True)
    assert all(first.values())
    assert not any(second.values()), second
    needs_torch("lets a backend into AOTAutograd's cache")
    assert traces[0]
    assert not traces[1]
    needs_torch("can do without Inductor's code generators", before="2.16")
    assert not any(has_generators)


def chain(x, scale):
    for _ in range(20):
        x = x * scale + 1
    return x


def test_graphs_that_differ_in_one_number_share_no_entry(compiled):
    x = torch.randn(3, 8)
    for scale in (0.0, -0.0, 0.5):
        torch.compiler.reset()

        def function(x, scale=scale):
            return chain(x, scale), 1 / (x * scale)

        assert_close(compiled(function)(x), function(x))


def test_a_constants_values_are_never_taken_from_the_cache(compiled):
    for value in (0.5, 0.25):
        torch.compiler.reset()
        scale = torch.compiler.assume_constant_result(lambda value=value: torch.tensor(value))
        assert_close(compiled(lambda x: chain(x, scale()))(x := torch.randn(3, 8)), chain(x, value))  # noqa: B023
