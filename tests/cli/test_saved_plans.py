"""The commands take a saved plan in place of an operator."""

import json

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw

WEIGHT = random_floats((24, 16), np.float32, 0)


@pytest.fixture
def layer(cli, tmp_path):
    plan = tw.plan(tw.fuse(lambda x: np.tanh(x @ WEIGHT)), tw.spec((tw.dim("rows", max=99), 24), "float32"))
    plan.save(tmp_path / "layer.safetensors")


@pytest.mark.parametrize("rows", [1, 7])
def test_run(cli, layer, rows):
    np.save("x.npy", x := random_floats((rows, 24), np.float32, 1))
    cli("run layer.safetensors x=x.npy -o y.npy")
    assert_close(np.load("y.npy"), np.tanh(x.astype(np.float64) @ WEIGHT))


def test_plan_and_profile(cli, layer):
    assert "rows = 1: " in cli("plan layer.safetensors").stdout
    assert json.loads(cli("plan layer.safetensors 5x24 --json").stdout)["outputs"][0]["shape"] == [5, 16]
    tw.plan(tw.softmax, tw.spec((tw.dim("rows", max=99), 24), "float32")).save("softmax.safetensors")
    assert "on ascend910b" in cli("profile softmax.safetensors rows=64 -t ascend910b").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("profile layer.safetensors", "add rows=N"),
        ("plan layer.safetensors rows=100", "serves 1 to 99"),
        ("plan layer.safetensors 100x24", "rows from 1 to 99"),
        ("plan layer.safetensors 5x25", "takes float32[rows, 24], not float32[5, 25]"),
        ("plan layer.safetensors 5x24 5x24", "takes x, rows=N"),
        ("run layer.safetensors -o y.npy", "needs data"),
    ],
)
def test_mistakes_are_named(refusal, layer, line, message):
    assert message in " ".join(refusal(line).split())
