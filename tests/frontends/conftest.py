import sys

import pytest


@pytest.fixture
def traces(monkeypatch):
    """A function that says how many traces fused functions have made during the test."""
    module, made = sys.modules["tilewright.api.fuse"], []
    trace_call = module.trace_call
    monkeypatch.setattr(module, "trace_call", lambda *args: made.append(None) or trace_call(*args))
    return lambda: len(made)
