"""Fused kernels at the edges: enormous arrays, and operations that the chips lack."""

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw
from tilewright import ascend as asc
from tilewright.ascend.kernels.fused import lowering, operands
from tilewright.ir.ops import Op

on_both = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])


@on_both
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.sum(0), (2, 2**30)),
        (lambda x: x.prod(1), (2**30, 2)),
        (lambda x: x - x.max(1, keepdims=True), (3, 2**31)),
        (lambda x: x * x[0], (2, 2**39)),
        (lambda x: x.sum((0, 2)), (2**11, 2**11, 2**20)),
        (lambda x: x[::2, ::3] + 1, (5, 2**32)),
        (lambda x: x.sum(), (2**44,)),
    ],
)
def test_enormous_arrays_are_planned(target, function, shape):
    assert tw.plan(tw.fuse(function), tw.spec(shape, np.float32), target=target).kernels


def test_lines_too_far_apart_for_one_copy_are_moved_one_by_one(monkeypatch):
    monkeypatch.setattr(operands, "max_gm_gap_bytes", lambda chip: 1000)
    x, chip = random_floats((5, 9001), np.float32), asc.chip("ascend910b").derive(vector_cores=2)
    plan = tw.plan(tw.fuse(lambda x: x / np.abs(x).sum(0)), x, target=chip)
    assert_close(plan(x), x / np.abs(x.astype(np.float64)).sum(0))
    assert plan.profile().instructions["DataCopyPad"] % 10 == 0


@on_both
def test_an_operation_without_a_lowering_is_refused_by_name(target, monkeypatch):
    monkeypatch.setattr(lowering, "_OPERATIONS", lowering._OPERATIONS - {Op.FMOD})
    with pytest.raises(
        tw.UnsupportedError, match=r"Tilewright has no Ascend kernel for fmod of float32.*cpu"
    ):
        tw.plan(tw.fuse(lambda x: np.fmod(x, 3)), tw.spec(8, np.float32), target=target)
