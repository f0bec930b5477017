"""The two-phase convention, on every target."""

import threading

import numpy as np
import pytest
from support import assert_close, random_floats

from tilewright import aclnn

every_target = pytest.mark.parametrize("target", ["cpu", "ascend950", "ascend910b"])
NULLPTR, INVALID, RUNTIME = 161001, 161002, 361001


def call(operator, *args, **options):
    status, size, executor = getattr(aclnn, f"aclnn{operator}GetWorkspaceSize")(*args, **options)
    assert status == 0, aclnn.aclGetRecentErrMsg()
    workspace = np.empty(size, np.uint8) if size else None
    assert getattr(aclnn, f"aclnn{operator}")(workspace, size, executor, None) == 0, (
        aclnn.aclGetRecentErrMsg()
    )
    return executor.plan


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@every_target
@pytest.mark.parametrize("operator", ["BroadcastTo", "Expand"])
def test_broadcast_to(target, operator):
    x, out = np.arange(5, dtype=np.int8), zeros(3, 5, dtype="int8")
    plan = call(operator, x, [3, 5], out, target=target)
    np.testing.assert_array_equal(out, [x] * 3)
    assert plan.target == target
    assert target == "cpu" or plan.workspace_bytes == 16 * 2**20


@every_target
@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("device_metadata", [True, False])
def test_view_copy(target, in_place, device_metadata):
    dst, src = np.full(12, -1, np.float32), np.arange(6, dtype=np.float32)
    out = dst if in_place else zeros(12)
    metadata = [np.array(values, np.int32) for values in ([2, 3], [5, 1], [2], [2, 3], [1, 2], [0])]
    options = {"target": target, "device_metadata": device_metadata}
    call("ViewCopy", dst, *metadata[:3], src, *metadata[3:], out, **options)
    assert out.tolist() == [-1, -1, 0, 2, 4, -1, -1, 1, 3, 5, -1, -1]
    assert in_place or (dst == -1).all()


@every_target
@pytest.mark.parametrize("cube_math_type", range(4))
def test_batch_matmul(target, cube_math_type):
    a, b, out = random_floats((1, 3, 5, 7), "f4", 1), random_floats((2, 3, 7, 4), "f4", 2), zeros(2, 3, 5, 4)
    call("BatchMatMul", a, b, out, cube_math_type, target=target)
    if target != "cpu" and cube_math_type in (1, 3):
        dropped = 13 if target == "ascend950" else 12
        a, b = (((x.view("u4") + 2 ** (dropped - 1)) >> dropped << dropped).view("f4") for x in (a, b))
    assert_close(out, a.astype(np.float64) @ b)


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_layer_norm_of_empty_rows(target, dtype):
    x, mean, rstd = zeros(3, 0, dtype=dtype), np.ones((3, 1), dtype), np.ones((3, 1), dtype)
    call("LayerNorm", x, [0], None, None, 1e-5, x.copy(), mean, rstd, target=target)
    np.testing.assert_array_equal([mean, rstd], [[[0]] * 3, [[np.nan]] * 3])


@every_target
@pytest.mark.parametrize("optional", ["", "weight mean", "bias rstd", "weight bias mean rstd"])
def test_layer_norm(target, optional):
    x = random_floats((4, 3, 20), "float16")
    arrays = {"weight": random_floats((3, 20), "f4", 1), "bias": random_floats((3, 20), "f4", 2)}
    arrays |= {"mean": zeros(4, 1, 1), "rstd": zeros(4, 1, 1, dtype="float16")}
    weight, bias, mean, rstd = (array if name in optional else None for name, array in arrays.items())
    out = np.zeros_like(x)
    call("LayerNorm", x, [3, 20], weight, bias, 0.25, out, mean, rstd, target=target)
    wide = x.astype(np.float64)
    true_mean, true_rstd = wide.mean((1, 2), keepdims=True), (wide.var((1, 2), keepdims=True) + 0.25) ** -0.5
    y = (wide - true_mean) * true_rstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    for actual, expected in [(out, y), (mean, true_mean), (rstd, true_rstd)]:
        if actual is not None:
            assert_close(actual, expected)


def view(size=(2,), offset=0, src_offset=0, out=True):
    return (
        zeros(4),
        size,
        [1] * len(size),
        offset,
        zeros(4),
        size,
        [1] * len(size),
        src_offset,
        out and zeros(4),
    )


def norm(shape=(3,), weight=None, eps=1e-5, mean=None):
    return zeros(2, 3), shape, weight, None, eps, zeros(2, 3), mean, None


@pytest.mark.parametrize(
    ("operator", "args", "status", "message"),
    [
        ("BroadcastTo", (None, [3], zeros(3)), NULLPTR, "self is None"),
        ("BroadcastTo", (zeros(2), [3], zeros(3)), INVALID, "does not broadcast"),
        ("BroadcastTo", (zeros(1), [3], zeros(4)), INVALID, "out has shape"),
        ("BroadcastTo", (zeros(1), [3], zeros(3, dtype="int8")), INVALID, "out has dtype"),
        ("BroadcastTo", (zeros(1), [1] * 9, zeros(*[1] * 9)), INVALID, "9 axes"),
        ("ViewCopy", view(out=None), NULLPTR, "dstOut is None"),
        ("ViewCopy", view(offset=3), INVALID, "outside its storage"),
        ("ViewCopy", view(size=()), INVALID, "0 axes"),
        (
            "ViewCopy",
            view(offset=zeros(1, dtype="i4"), src_offset=zeros(1, dtype="i8")),
            INVALID,
            "all int32",
        ),
        ("BatchMatMul", (zeros(2, 3), None, zeros(2, 2), 0), NULLPTR, "mat2 is None"),
        ("BatchMatMul", (zeros(3), zeros(3, 2), zeros(2), 0), INVALID, "self has 1 axes"),
        ("BatchMatMul", (zeros(2, 3), zeros(2, 2), zeros(2, 2), 0), INVALID, "3"),
        ("BatchMatMul", (*[zeros(2, 2)] * 3, 4), INVALID, "cubeMathType"),
        ("BatchMatMul", (*[zeros(2, 2)] * 3, [0]), INVALID, "cubeMathType"),
        ("BatchMatMul", (*[zeros(2, 2, dtype="f8")] * 3, 0), INVALID, "float64"),
        ("LayerNorm", norm(shape=None), NULLPTR, "normalizedShape is None"),
        ("LayerNorm", norm(shape=()), INVALID, "not the end of"),
        ("LayerNorm", norm(shape=(2,)), INVALID, "not the end of"),
        ("LayerNorm", norm(weight=zeros(2)), INVALID, "weight has shape"),
        ("LayerNorm", norm(eps="small"), INVALID, "eps"),
        ("LayerNorm", norm(mean=zeros(2)), INVALID, "out has shape"),
        ("LayerNorm", norm(mean=zeros(2, 1, dtype="i4")), INVALID, "meanOutOptional has dtype"),
    ],
)
def test_the_first_phase_refuses_with_a_status_and_a_message(operator, args, status, message):
    assert getattr(aclnn, f"aclnn{operator}GetWorkspaceSize")(*args, target="ascend950") == (status, 0, None)
    assert message in aclnn.aclGetRecentErrMsg()
    assert aclnn.aclGetRecentErrMsg() is None


def test_the_second_phase_checks_its_workspace_and_its_executor():
    x, shape, out = np.ones(1, np.float32), [3], zeros(3)
    _, size, executor = aclnn.aclnnBroadcastToGetWorkspaceSize(x, shape, out, target="ascend950")
    workspace = bytearray(size)
    assert aclnn.aclnnBroadcastTo(workspace, size, None, None) == NULLPTR
    assert aclnn.aclnnBroadcastTo(None, size, executor, None) == NULLPTR
    assert aclnn.aclnnBroadcastTo(workspace, size - 1, executor, None) == INVALID
    assert aclnn.aclnnBroadcastTo(bytearray(8), size, executor, None) == INVALID
    assert aclnn.aclnnBroadcastTo(workspace, size, executor.plan, None) == INVALID
    assert aclnn.aclnnViewCopy(workspace, size, executor, None) == INVALID
    assert not out.any()
    x[0], shape[0] = 7, 99  # data are read in the second phase, and shapes in the first
    assert aclnn.aclnnBroadcastTo(workspace, size, executor, None) == aclnn.ACLNN_SUCCESS
    assert out.tolist() == [7] * 3
    assert aclnn.aclnnBroadcastTo(workspace, size, executor, None) == INVALID
    assert "runs once" in aclnn.aclGetRecentErrMsg()


def test_device_metadata_are_judged_in_the_second_phase():
    args = view(offset=3)
    status, size, executor = aclnn.aclnnViewCopyGetWorkspaceSize(
        *args, device_metadata=True, target="ascend910b"
    )
    assert (status, aclnn.aclnnViewCopy(bytearray(size), size, executor, None)) == (0, INVALID)
    assert "outside its storage" in aclnn.aclGetRecentErrMsg()


def test_a_launch_that_fails_is_a_runtime_error(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ASCEND_BUDGET", "1")
    _, size, executor = aclnn.aclnnBroadcastToGetWorkspaceSize(zeros(1), [3], zeros(3), target="ascend950")
    assert aclnn.aclnnBroadcastTo(bytearray(size), size, executor, None) == RUNTIME
    assert "budget" in aclnn.aclGetRecentErrMsg()


def test_each_thread_has_its_own_message():
    aclnn.aclGetRecentErrMsg()
    thread = threading.Thread(target=aclnn.aclnnBroadcastTo, args=(None, 0, None, None))
    thread.start()
    thread.join()
    assert aclnn.aclGetRecentErrMsg() is None
