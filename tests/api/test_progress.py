"""Long work shows its progress, to somebody who asked and is watching."""

import numpy as np
import pytest
from support import random_floats

import tilewright as tw


def run_a_layer():
    weight = tw.constant(random_floats((64, 64), np.float32))
    tw.fuse(lambda x: tw.softmax(x @ weight))(random_floats((3, 64), np.float32))
    print("done")


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")


def test_each_stage_of_a_compilation_is_shown(terminal, capsys):
    with tw.progress("Serving [a]"), tw.progress("Inside"):
        run_a_layer()
    out, err = capsys.readouterr()
    assert out == "done\n"
    for line in ("Serving [a]", "Inside", "Packing weights", "Planning kernels", "Compiling kernels"):
        assert line in err


def test_nothing_is_shown_unasked(terminal, capsys):
    with pytest.raises(ZeroDivisionError), tw.progress():
        raise ZeroDivisionError
    capsys.readouterr()
    run_a_layer()
    assert capsys.readouterr() == ("done\n", "")


def test_nothing_is_shown_in_a_pipe(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    with tw.progress():
        run_a_layer()
    assert capsys.readouterr() == ("done\n", "")
