"""Operators, fused functions and plans travel to other processes."""

import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import ascend as asc

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def round_trip(value):
    return pickle.loads(pickle.dumps(value))


def scaled_sums(arrays, scale=1.0):
    return (arrays["x"] * scale).sum(-1)


def test_operators_go_by_name():
    for name in tw.__all__:
        assert round_trip(getattr(tw, name)) is getattr(tw, name)


def test_a_fused_function_keeps_its_options():
    arrived = round_trip(tw.fuse(scaled_sums, target="ascend910b", disable="vf_fusion"))
    assert (arrived.target, arrived.disable) == ("ascend910b", {"vf_fusion"})


def test_a_plan_keeps_its_keywords_and_options():
    plan = tw.plan(tw.fuse(scaled_sums), {"x": X}, scale=2.0, template="rows", disable="input_cache")
    arrived = round_trip(plan)
    assert arrived.to_dict() == plan.to_dict()
    np.testing.assert_array_equal(arrived({"x": X}), 2 * X.sum(-1))
    with pytest.raises(ValueError, match="make another plan"):
        arrived({"x": X[:2]})


@pytest.mark.parametrize("target", ["cpu", asc.ASCEND910B.derive(vector_cores=3)], ids=str)
def test_a_plan_travels_without_its_arrays(target):
    x, out = np.ones((300, 200), np.float32).T, np.empty((200, 600), np.float32)[:, ::2]
    plan = tw.plan(tw.contiguous, x, out=out, target=target)
    assert len(pickle.dumps(plan)) < 4096
    assert round_trip(plan).to_dict() == plan.to_dict()
    assert (round_trip(plan)(x, out=out) == 1).all()
    alive = weakref.ref(x)
    del x
    assert alive() is None


@pytest.mark.parametrize("device_metadata", [False, True])
def test_a_plan_keeps_metadata_that_came_as_arrays(device_metadata):
    view = np.array([2, 3]), np.array([1, 2]), 0
    args = np.zeros(6, np.float32), *view, X.ravel(), view[0], np.array([6, 1]), 0
    plan = round_trip(tw.plan(tw.view_copy, *args, device_metadata=device_metadata, target="ascend950"))
    np.testing.assert_array_equal(plan(*args), X[:2, :3].T.ravel())


def test_a_plan_of_a_number_that_is_also_an_extent():
    assert round_trip(tw.plan(tw.broadcast_to, 2, (2,)))(2, (2,)).tolist() == [2, 2]


SCRIPT = """
import multiprocessing
import numpy as np
import tilewright as tw

@tw.fuse
def centre(x, *, scale=2):
    return (x - x.mean()) * scale

if __name__ == "__main__":
    x = np.arange(3.0)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for function in (centre, tw.plan(centre, x)):
            print(pool.apply_async(function, (x,)).get(60))
"""


def run_script(path):
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_scripts_fused_function_under_multiprocessing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run_script(tmp_path / "script.py") == "[-2.  0.  2.]\n" * 2


def test_the_dask_example():
    pytest.importorskip("distributed")
    assert "agree with NumPy" in run_script(Path(__file__).parent.parent / "examples" / "dask_layer_norm.py")
