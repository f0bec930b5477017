import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tilewright.cli import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command line in an empty folder, check its exit code, and return its result."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the command's own change to the path is undone

    def invoke(line, exit_code=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke


@pytest.fixture
def layers(cli):
    """The words of a call with many kernels, on cube cores and on vector cores, for matrices of some size."""
    Path("layers.py").write_text(
        "def layers(x, w):\n"
        "    for _ in range(3):\n"
        "        x = x @ w\n"
        "        x = x - x.mean(0)\n"
        "    return x"
    )
    return lambda size: f"layers.py:layers {size}x{size} {size}x{size} -d fp16 -t ascend910b"


@pytest.fixture
def refusal(cli):
    """The one message with which a command line is refused."""

    def invoke(line, exit_code=2):
        result = cli(line, exit_code)
        assert result.stdout == ""
        assert result.stderr.startswith("error: ")
        assert "Traceback" not in result.stderr
        return result.stderr

    return invoke
