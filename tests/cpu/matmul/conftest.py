import pytest

from tilewright.cpu import backend
from tilewright.cpu.host import Caches
from tilewright.cpu.machine import Machine


@pytest.fixture
def plan_for(monkeypatch):
    """Make `tw.plan` plan for another instruction set, other caches or another thread count."""
    host = backend.backend().machine

    def use(isa=host.isa, caches=Caches(32 << 10, 1 << 20, 32 << 20), threads=2):  # noqa: B008
        monkeypatch.setattr(backend, "backend", lambda: backend.CpuBackend(Machine(isa, caches, threads)))

    return use
