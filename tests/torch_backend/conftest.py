import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compiled():
    """`torch.compile` for a whole graph, with nothing remembered from other tests."""

    def compile_whole(function, target="cpu", **settings):
        options = {"target": target}
        return torch.compile(function, backend="tilewright", fullgraph=True, options=options, **settings)

    torch.compiler.reset()
    return compile_whole
