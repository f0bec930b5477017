"""Launching on torch_npu tensors, with stand-ins for torch_npu and for CANN's compiler.

This tests our own plumbing, and nothing of Huawei's.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import stand_in
import torch
from stand_in import on_an_npu
from support import assert_close, random_floats
from typer.testing import CliRunner

import tilewright as tw
import tilewright.ascend as asc
from tilewright.ascend.device import bisheng
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.program import instructions
from tilewright.ascend.kernels.chain.planner import TEMPLATE as CHAIN_TEMPLATE
from tilewright.ascend.kernels.fused.planner import TEMPLATES as FUSED_TEMPLATES
from tilewright.ascend.kernels.indexed.planner import TEMPLATES as INDEXED_TEMPLATES
from tilewright.ascend.kernels.matmul.mapping import TEMPLATE as MIXED_TEMPLATE
from tilewright.ascend.kernels.matmul.planner import TEMPLATES as MATMUL_TEMPLATES
from tilewright.ascend.language.isa.probes import Dump, Print
from tilewright.cli import app
from tilewright.cli.device.corpus import cases
from tilewright.cli.device.probes import probes
from tilewright.compiler.cache import forget_all_plans
from tilewright.torch_backend import backend, record

PARTS = ["Ascend910B3", "Ascend950PR_9579"]


@pytest.fixture(scope="module")
def torch_npu(tmp_path_factory):
    with stand_in.machine(tmp_path_factory.mktemp("npu")) as call:
        yield call


def on_npu(shape, dtype="float32", seed=0):
    values = random_floats(shape, dtype, seed)
    return torch.from_numpy(values).to("npu"), values.astype(np.float64)


def builds():
    return Path(os.environ["STAND_IN_LOG"]).read_text().split()


def restart():
    forget_all_plans()
    bisheng._libraries.clear()
    bisheng._version.cache_clear()


def rms_norm(x, gain, eps):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * gain


@pytest.mark.parametrize("part", PARTS)
@on_an_npu
def test_operators_and_fused_functions_run_on_the_tensors_own_chip(torch_npu, part):
    restart()
    (x, wide_x), (w, wide_w) = on_npu((37, 50)), on_npu((50, 50), seed=1)
    fused = tw.fuse(lambda x, w, eps: rms_norm(x @ w, np.arange(50, dtype="f4"), eps))
    with mock.patch.object(torch_npu.npu, "name", part), mock.patch.object(asc.Launch, "run", None):
        turned, product = tw.contiguous(x.T), tw.matmul(x, w)
        normed = {eps: fused(x, w, eps) for eps in (1e-3, 50.0)}
        assert tw.plan(tw.contiguous, x).target == part
    assert builds()[-1] == str(asc.chip(part).architecture)
    assert turned.device == product.device == x.device
    np.testing.assert_array_equal(turned.cpu(), wide_x.T)
    assert_close(product.cpu(), wide_x @ wide_w)
    for eps, result in normed.items():
        assert_close(result.cpu(), rms_norm(wide_x @ wide_w, np.arange(50), eps))
    restart()


@on_an_npu
def test_torch_compile_runs_between_pytorchs_operators(torch_npu):
    def function(x, w, host):
        return torch.softmax(torch.cumsum(x @ w, 0), -1), host + 1

    (x, _), (w, _), host = on_npu((37, 50)), on_npu((50, 20), seed=1), torch.ones(3)
    with record() as report, mock.patch.object(asc.Launch, "run", None):
        there, here = torch.compile(function, backend=backend)(x, w, host)
    assert (there.device, here.tolist()) == (x.device, [2, 2, 2])
    torch.testing.assert_close(there.cpu(), function(x.cpu(), w.cpu(), host)[0], rtol=1e-4, atol=1e-5)
    assert "not a dense npu:0 tensor" in str(report)
    assert report.kernels


@on_an_npu
def test_a_kernel_does_not_overtake_a_queued_operator(torch_npu):
    x, wide = on_npu((37, 50))
    tw.contiguous(x.T)
    doubled = x * 2
    assert torch_npu.queue
    np.testing.assert_array_equal(tw.contiguous(doubled.T).cpu(), 2 * wide.T)
    with mock.patch.object(torch_npu._C, "_npu_getCurrentRawStream", lambda index: 0x1000):
        assert tw.contiguous((x * 2).T).cpu().isnan().all()  # as it would be with a remembered stream


@on_an_npu
def test_each_launch_takes_the_current_stream(torch_npu):
    x, _ = on_npu((37, 50))
    for handle in (0x7F00_0000_2000, 0x3000):
        with mock.patch.object(torch_npu.npu, "stream", torch_npu.Stream(npu_stream=handle)):
            tw.contiguous(x.T)
        model = ctypes.CDLL(os.environ["STAND_IN_MODEL"])
        assert ctypes.c_void_p.in_dll(model, "model_last_stream").value == handle


@on_an_npu
def test_a_library_is_built_once_for_its_source_and_compiler(torch_npu):
    def new_builds(rows):
        before = len(builds())
        x, wide = on_npu(rows, "float16")
        np.testing.assert_array_equal(tw.contiguous(x).cpu(), wide)
        return len(builds()) - before

    assert [new_builds(1000), new_builds(1000), new_builds(77_777)] == [1, 0, 0]
    restart()
    assert new_builds(1000) == 0
    restart()
    with mock.patch.dict(os.environ, STAND_IN_VERSION="2"):
        assert new_builds(1000) == 1
    restart()


@on_an_npu
def test_slices_destinations_and_metadata(torch_npu):
    (dst, before), (src, values) = on_npu(1000), on_npu(1500, seed=1)
    expected = before.copy()
    expected[3 + np.add.outer(3 * np.arange(290), np.arange(5))] = values[7:1457].reshape(290, 5)
    for device_metadata in (False, True):
        out = torch.empty_like(dst)[3:]
        views = dst[3:], [290, 5], [3, 1], 0, src[7:], [290, 5], [5, 1], 0
        assert tw.view_copy(*views, out=out, device_metadata=device_metadata) is out
        np.testing.assert_array_equal(out.cpu(), expected[3:])
    with pytest.raises(tw.ArgumentError, match="dst view reaches outside"):
        tw.view_copy(dst, [5], [1], 999, src, [5], [1], 0, device_metadata=True)
    tw.copy(src[1:], src[:-1])
    np.testing.assert_array_equal(src.cpu()[1:], values[:-1])


@on_an_npu
def test_a_compile_error_reaches_the_user_whole(torch_npu):
    x, _ = on_npu((3, 5), "float16")
    broken = mock.patch.dict(os.environ, STAND_IN_FLAGS="-DInitSocState=+ -DPipeBarrier=+")
    with broken, pytest.raises(asc.DeviceError) as failure:
        tw.softmax(x)
    command, status, *output = str(failure.value).splitlines()
    (source,) = (Path(word) for word in command.split() if word.endswith(".asc"))
    again = subprocess.run(
        command, shell=True, env=os.environ | broken.values, capture_output=True, text=True
    )
    assert (status, output) == ("exited with 1:", again.stderr.splitlines())
    assert len(output) > 20
    shutil.rmtree(source.parent)
    assert tw.softmax(x).cpu().isfinite().all()


@on_an_npu
def test_what_cannot_run_is_refused_by_name(torch_npu):
    restart()
    x, wide = on_npu((40, 40))
    no_cann = {"ASCEND_HOME_PATH": "", "PATH": ""}
    for environment, message in [
        (no_cann, "bisheng.*set_env.sh"),
        ({"TILEWRIGHT_BISHENG": "/no"}, "not a program"),
    ]:
        with mock.patch.dict(os.environ, environment), pytest.raises(asc.DeviceError, match=message):
            tw.contiguous(x)
    with pytest.raises(tw.ArgumentError, match="ascend950, and the tensors are on npu:0, a Ascend910B3"):
        tw.contiguous(x, target="ascend950")
    with pytest.raises(TypeError, match="on cpu and npu:0"):
        tw.matmul(x, x.cpu())
    for host_call in (lambda: tw.matmul(x, wide.astype("f4")), lambda: tw.copy(np.zeros(40, "f4"), x[0])):
        with pytest.raises(TypeError, match="in the host's memory"):
            host_call()
    with pytest.raises(TypeError, match="plan is for the CPU"):
        tw.plan(tw.contiguous, x.cpu())(x)
    with pytest.raises(TypeError, match="read on the host"):
        tw.plan(tw.contiguous, x).export(os.devnull, [x])
    with mock.patch.dict(torch_npu.formats, {x.data_ptr(): 29}), pytest.raises(TypeError, match="format 29"):
        tw.contiguous(x)
    with (
        mock.patch.object(torch_npu.npu, "name", "Ascend310P3"),
        pytest.raises(asc.DeviceError, match="310P3"),
    ):
        tw.contiguous(x.T)


@pytest.mark.parametrize("part", PARTS)
@on_an_npu
def test_check_device_reports_every_case(torch_npu, part, tmp_path):
    restart()
    with mock.patch.object(torch_npu.npu, "name", part):
        result = CliRunner().invoke(app, ["check-device", "--quick", "-o", str(tmp_path / "report.json")])
    assert result.exit_code == 0, result.output or result.exception
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["device"], report["compiler"]["version"]) == (
        1,
        part,
        "stand-in bisheng 1",
    )
    assert {row["verdict"] for row in report["cases"]} == {"right"}
    assert all(row["measured_us"] > 0 < row["modelled_us"] for row in report["cases"] if "plan" in row)
    restart()


@on_an_npu
def test_check_device_goes_on_past_wrong_values_and_errors(torch_npu, tmp_path):
    restart()
    some = [next(cases(1))._replace(expected=np.zeros(9001, "f4")), next(cases(1))]
    with (
        mock.patch("tilewright.cli.device.cases", lambda scale: some),
        mock.patch("tilewright.cli.device.trials.of_probe", side_effect=RuntimeError("aicore\nexception")),
    ):
        result = CliRunner().invoke(app, ["check-device", "-o", str(tmp_path / "report.json")])
    first, *_, wrong, right = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert (result.exit_code, first["error"], wrong["wrong"], right["verdict"]) == (
        1,
        "aicore\nexception",
        9001,
        "right",
    )


def test_check_device_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    result = CliRunner().invoke(app, ["check-device", "-o", str(tmp_path / "report.json")])
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "torch_npu, which cannot be imported" in result.stderr


def test_check_devices_corpus_has_every_template_and_instruction():
    def family(kind):
        return {kind}.union(*map(family, kind.__subclasses__()))

    templates, seen = set(), set()
    for chip in map(asc.chip, PARTS):
        plans = [tw.plan(case.operator, *case.arguments, target=chip, **case.options) for case in cases(1)]
        kernels = [kernel for plan in plans for kernel in plan.kernels]
        templates |= {kernel.template for kernel in kernels}
        for launch in (*probes(chip), *(kernel.launch for kernel in kernels)):
            seen.update(*(type(each).__mro__ for each in instructions(launch.program.body)))
    copies = tw.plan(tw.contiguous, np.zeros(3), target=chip).kernels[0]
    assert templates == {
        copies.template,
        *copies.declined,
        "device_metadata",
        *MATMUL_TEMPLATES,
        *FUSED_TEMPLATES,
        *INDEXED_TEMPLATES,
        MIXED_TEMPLATE,
        CHAIN_TEMPLATE,
    }
    assert family(Instruction) - seen == {Print, Dump}  # which only the simulator runs
