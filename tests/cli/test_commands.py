import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tilewright as tw

TRANSPOSED = tw.spec((512, 512), "float16", (2, 1024))


def test_the_demo_runs_without_torch():
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tilewright')"
    done = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True, check=True)
    for expected in ("Broadcast", "View copy", "Matmul", "Fused norm", "ascend950", "ascend910b", "modelled"):
        assert expected in done.stdout


def test_the_demo_notices_a_wrong_result(cli, monkeypatch):
    monkeypatch.setattr(tw, "matmul", lambda a, b: a @ b * 1.001)
    with pytest.raises(tw.InternalError, match="differs from NumPy"):
        cli("demo")


def test_plan_prints_what_the_library_does(cli):
    plan = tw.plan(tw.softmax, tw.spec((8, 768), "bf16"), axis=0, disable="input_cache")
    line = "plan softmax 8x768:bf16 axis=0 --disable input_cache"
    assert cli(line).stdout == f"{plan}\n"
    assert cli(f"{line} --source").stdout == f"{plan.source()}\n"
    assert cli(f"{line} --dump").stdout == f"{plan.dump()}\n"


@pytest.mark.parametrize(
    ("other", "options"),
    [
        ("linear", {"target": "ascend950", "template": "linear"}),
        ("Ascend910B", {"target": "ascend910b"}),
        ("Ascend910B3", {"target": "Ascend910B3"}),
    ],
)
def test_profile_compares_two_plans(cli, other, options):
    printed = json.loads(
        cli(f"profile contiguous 512x512:fp16:T --compare {other} --json --trace t.json").stdout
    )
    plans = [tw.plan(tw.contiguous, TRANSPOSED, **each) for each in ({"target": "ascend950"}, options)]
    assert [each["time_us"] for each in printed["profiles"]] == [plan.profile().time_us for plan in plans]
    assert [each["traffic"]["ub_to_gm"] for each in printed["profiles"]] == [512 * 512 * 2] * 2
    assert json.loads(Path("t.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("contiguous 8x8", "Bound by the launch"),
        ("contiguous 2^26", "Bound by HBM"),
        ("contiguous 2048x2048:T --template linear", "Short or misaligned rows"),
        ("contiguous 8192x8192:uint8:T -t ascend910b", "Bound by V"),
        ("view_copy 4000 2000,2000 1,1 0 2^22 2000,2000 2000,1 0", "Bound by S"),
        ("matmul 4096x4096 4096x4096 -d fp16", "Bound by M "),
        ("softmax 64x2^22", "L2 loses"),
        ("contiguous 0x8", "nothing to launch"),
    ],
)
def test_profile_names_the_bottleneck(cli, line, words):
    assert words in cli(f"profile {line}").stdout


@pytest.mark.parametrize("size", [64, 256, 512, 2048])
def test_the_advice_names_the_largest_cost(cli, layers, size):
    (profile,) = json.loads(cli(f"profile {layers(size)} --json").stdout)["profiles"]
    named = profile["bottleneck"]
    if 2 * profile["launch_us"] >= profile["time_us"]:
        assert named["unit"] == "Launch"
    assert profile["launch_us"] <= named["time_us"] <= profile["time_us"]
    assert size != 64 or named["unit"] == "Launch"
    assert size != 2048 or "The largest cost is M" in named["explanation"]


def test_the_terminal_lists_the_kernels_by_time(cli, layers):
    kernels = json.loads(cli(f"profile {layers(256)} --json").stdout)["profiles"][0]["kernels"]
    printed = cli(f"profile {layers(256)}").stdout
    listed = [int(number) for number in re.findall(r"(?m)^ +(\d+) +[a-z_]+ +[\d.]+ µs +\d+%", printed)]
    assert listed == sorted(range(len(kernels)), key=lambda number: -kernels[number]["time_us"])
    assert f"{len(kernels)} kernels on ascend910b" in printed


def test_an_extrapolated_profile_says_so(cli):
    assert "extrapolated" in cli("profile contiguous 2^32").stdout
    assert "xtrapolated" not in cli("profile contiguous 8x8").stdout


def test_a_caveat_of_some_kernels_says_how_much_time_it_is_about(cli):
    Path("f.py").write_text("def f(big, small):\n    return big + 1, small + 1")
    assert (
        "In 1 kernel, with <1% of the time: No measured run is shorter" in cli("profile f.py:f 2^28 8").stdout
    )


def test_tiny_figures_have_no_exponent(cli):
    assert not re.search(r"\de-\d", cli("profile softmax 1x8").stdout)


def test_targets(cli):
    found = json.loads(cli("targets --json").stdout)
    assert found["cpu"]["threads"] == tw.get_num_threads()
    assert found["ascend910b"]["ub_bytes"] == 192 * 1024
    assert "192 KiB" in cli("targets").stdout


def test_clearing_the_cache_removes_only_kernels(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    assert "0 kernels" in cli("cache").stdout
    Path("cache").mkdir()
    Path("cache/a.kernel").write_bytes(bytes(100))
    Path("cache/notes.txt").touch()
    assert json.loads(cli("cache show --json").stdout)["bytes"] == 100
    assert "removed 1 kernel, 100 B" in cli("cache clear").stdout
    assert [path.name for path in Path("cache").iterdir()] == ["notes.txt"]


def test_the_manuals_examples(cli):
    np.save("x.npy", np.ones((4, 8), np.float32))
    safetensors.numpy.save_file({"norm.weight": np.full(8, 2, np.float16)}, "model.safetensors")
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    for line in re.findall(r"(?m)^tilewright (.*)", manual):
        cli(line)
    np.testing.assert_allclose(np.load("y.npy"), 2, rtol=1e-5)


def test_an_interrupt_is_not_an_error_message(cli, monkeypatch):
    def interrupted(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(tw, "plan", interrupted)
    assert cli("plan softmax 8x8", exit_code=130).output.strip() == ""


def test_version(cli):
    assert cli("--version").stdout == f"tilewright {tw.__version__}\n"


def test_export(cli, refusal):
    assert "--sample adds" in cli("export contiguous 512x512:fp16:T -o bare --name flip").stdout
    tw.plan(tw.contiguous, TRANSPOSED, target="ascend950").export("direct", name="flip")
    assert {p.name: p.read_bytes() for p in Path("bare").iterdir()} == {
        p.name: p.read_bytes() for p in Path("direct").iterdir()
    }
    assert "--overwrite" in refusal("export contiguous 8x8 -o bare")
    cli("export contiguous 8x8 -o bare --overwrite")


@pytest.mark.parametrize("array", ["x.npy:T", "5x3:int16:strides=2,10 --sample"])
def test_export_with_data(cli, array):
    np.save("x.npy", np.arange(15, dtype=np.int16).reshape(3, 5))
    cli(f"export contiguous {array} -t ascend910b -o project")
    given, expected = (np.fromfile(path, np.int16) for path in sorted(Path("project/data").iterdir()))
    assert len(set(given)) > 5
    np.testing.assert_array_equal(expected, given.reshape(3, 5).T.ravel())


def test_export_with_named_dimensions(cli, refusal):
    command = "export softmax boxx48 --dim box=2..8 --ranges 1 --sample"
    assert "a project" in cli(f"{command} -o project").stdout
    assert "int64_t box, void* workspace" in Path("project/softmax_launch.h").read_text()
    assert "2 plans" in cli(f"{command} --form operator --dtype fp16,bf16 --inner-axes 1 -o package").stdout
    assert "x bfloat16[box, 48]" in Path("package/op_host/softmax_custom_tiling.h").read_text()
    assert "--form operator takes several" in refusal(f"{command} --dtype fp16,bf16 -o other")
    assert "NAME=MIN..MAX" in refusal("export softmax nx48 --dim n=2-8 -o other")
    assert "neither a shape" in refusal("export softmax nx48 -o other")
    assert "shapes of one batch" in refusal("export BatchMatMul --form operator -o other")
    assert "takes only" in refusal("export layer_norm --form operator --template split -o other")
    assert not Path("other").exists()
