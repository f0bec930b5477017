"""The suite's own rules: a seed picks its sample, and CI lets no missing tool pass."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import support


@pytest.fixture
def pytest_on(tmp_path):
    """What pytest prints for a file of tests, under the suite's own conftest.py."""
    for name in ("conftest.py", "support.py"):
        shutil.copy(Path(__file__).with_name(name), tmp_path)

    def run(tests, **environment):
        (tmp_path / "test_it.py").write_text(tests)
        command = [sys.executable, "-m", "pytest", "-qs"]
        variables = os.environ | {"TILEWRIGHT_EXHAUSTIVE": "0"} | environment
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout

    return run


def test_samples_reach_every_case(monkeypatch):
    monkeypatch.setattr(support, "EXHAUSTIVE", False)
    seen = set()
    for seed in range(100):
        monkeypatch.setattr(support, "SEED", seed)
        seen |= (picked := set(support.sample(range(47), 5)))
        assert len(picked) == 5
    assert seen == set(range(47))


def test_the_seed_is_printed_and_repeats_the_random_examples(pytest_on):
    tests = """
from hypothesis import given, strategies
@given(strategies.integers())
def test(n):
    print(n, end=",")
"""
    first, again, other = (pytest_on(tests, TILEWRIGHT_SEED=seed).splitlines() for seed in "778")
    assert first[0] == again[0] != other[0]
    assert first[1].startswith("TILEWRIGHT_SEED=7 ")


@pytest.mark.parametrize(
    ("ci", "outcome"), [("false", "4 skipped"), ("true", "2 failed, 1 skipped, 1 error")]
)
def test_a_missing_tool_fails_in_ci(pytest_on, ci, outcome):
    tests = """
import pytest, support
def test_program(): support.tool("no-such-program")
def test_package(): pytest.importorskip("no_such_package")
@pytest.mark.skipif(True, reason="needs a browser")
def test_marked(): pass
@support.exhaustive_only
def test_long(): pass
"""
    assert outcome in pytest_on(tests, CI=ci)
