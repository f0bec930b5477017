"""A call that is refused leaves its destinations as they were."""

import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("target", ["cpu", "CPU", "ascend950", "ascend910b"])
def test_bad_device_metadata_leave_out_untouched(target, planned):
    dst, src, out = np.zeros(12, np.float32), np.ones(12, np.float32), np.full(12, 7, np.float32)
    args = dst, (3,), (1,), 10, src, (3,), (1,), 0
    with pytest.raises(ValueError, match="storage"):
        if planned:
            tw.plan(tw.view_copy, *args, out=out, device_metadata=True, target=target)(*args, out=out)
        else:
            tw.view_copy(*args, out=out, device_metadata=True, target=target)
    assert (out == 7).all()


def test_a_simulation_that_runs_out_of_budget_leaves_its_outs_untouched(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ASCEND_BUDGET", "200")
    large, small = np.ones((2048, 1024), np.float32), np.ones(3, np.float32)
    outs = np.zeros(3, np.float32), np.zeros_like(large)
    with pytest.raises(tw.Error, match="instructions"):
        tw.fuse(lambda x, y: (y + 1, np.exp(x)), target="ascend950")(large, small, out=outs)
    assert not outs[0].any()


def test_a_bad_index_leaves_out_untouched():
    table, out = np.ones((4, 8), np.float32), np.full((3, 8), 7, np.float32)
    with pytest.raises(IndexError):
        tw.fuse(lambda table, rows: table[rows] * 2)(table, np.array([0, 1, 4]), out=out)
    assert (out == 7).all()
