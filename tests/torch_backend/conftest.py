import pytest
import torch

from tilewright.compiler.pipeline import Stages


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


@pytest.fixture
def plans(monkeypatch):
    """The programs that have been planned: one for each region and range of sizes."""
    programs, schedule = [], Stages.schedule

    def watched(stages, program):
        programs.append((planned := schedule(stages, program)).program)
        return planned

    monkeypatch.setattr(Stages, "schedule", watched)
    return programs
