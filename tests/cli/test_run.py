"""`tilewright run`, on files as NumPy, PyTorch and safetensors write them."""

import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

X = np.random.default_rng(0).standard_normal((5, 12), np.float32)
WEIGHT = np.linspace(1, 2, 12, dtype=np.float32)


def rms_norm(x, weight):
    x = x.astype(np.float64)
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8"])
@pytest.mark.parametrize("name", ["x.npy", "X.NPZ", "compressed.npz", "misnamed.npz"])
def test_any_byte_order_and_memory_order(cli, name, dtype, order):
    save = {"X.NPZ": np.savez, "compressed.npz": np.savez_compressed}.get(name, np.save)
    with open(name, "wb") as file:
        save(file, X.astype(dtype, order))
    np.save("w.npy", WEIGHT)
    cli(f"run rms_norm {name} weight=w.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), rms_norm(X, WEIGHT), rtol=1e-5)


def test_a_checkpoint_from_pytorch(cli):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    x, weight = torch.tensor(X).bfloat16(), torch.tensor(WEIGHT).half()
    save_file({"hidden": x, "norm/weight:0": weight}, "model.safetensors", {"format": "pt"})
    cli("run rms_norm model.safetensors:hidden model.safetensors:norm/weight:0 -o y.safetensors")
    y = load_file("y.safetensors")["result"]
    assert y.dtype == torch.bfloat16
    np.testing.assert_allclose(y.double(), rms_norm(x.double().numpy(), weight.double().numpy()), rtol=1e-2)


def test_bfloat16_that_numpy_saved_as_raw_bytes(cli, refusal):
    x = X.astype(ml_dtypes.bfloat16)
    np.save("x.npy", x)
    assert "add :bf16" in refusal("run softmax x.npy -o y.safetensors")
    assert "write .safetensors" in refusal("run contiguous x.npy:bf16 -o y.npy")
    cli("run contiguous x.npy:bf16:T -o y.safetensors")
    np.testing.assert_array_equal(safetensors.numpy.load_file("y.safetensors")["result"], x.T, strict=True)


@pytest.mark.parametrize("x", [np.float32(3), np.zeros((0, 3), np.int8), np.array([True, False])])
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_edge_arrays_survive_a_round_trip(cli, x, suffix):
    np.save("x.npy", x)
    cli(f"run contiguous x.npy -o y{suffix}")
    cli(f"run contiguous y{suffix} -o z.npy")
    np.testing.assert_array_equal(np.load("z.npy"), x, strict=True)


def test_several_results(cli, refusal):
    np.save("x.npy", X)
    assert "one array, not 4" in refusal("run layer_norm x.npy return_stats=true -o y.npy")
    printed = json.loads(cli("run layer_norm x.npy return_stats=true -o y.npz --json").stdout)
    assert list(printed["arrays"]) == ["y", "mean", "var", "rstd"]
    np.testing.assert_allclose(np.load("y.npz")["var"], X.var(-1, keepdims=True), rtol=1e-5)
    Path("f.py").write_text("def f(x, scale):\n    return {'file': x * scale, 'ends': (x.min(), x.max())}")
    cli("run f.py:f x.npy scale=2 -o y.npz")
    np.testing.assert_equal(dict(np.load("y.npz")), {"file": 2 * X, "ends.0": X.min(), "ends.1": X.max()})


RECORDS = """
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
Pair = namedtuple("Pair", "low high")
@dataclass
class Plain:
    low: object
    high: object
@dataclass(slots=True, frozen=True)
class Slots:
    low: object
    high: object
"""


@pytest.mark.parametrize("kind", ["Pair", "Plain", "Slots", "SimpleNamespace"])
def test_results_in_a_record(cli, kind):
    np.save("x.npy", X)
    Path("f.py").write_text(f"{RECORDS}\ndef f(x):\n    return {kind}(low=x - 1, high=[None, x + 1])")
    cli("run f.py:f x.npy -o y.npz")
    np.testing.assert_equal(dict(np.load("y.npz")), {"result.low": X - 1, "result.high.1": X + 1})


@pytest.mark.parametrize(
    ("results", "suffix", "message"),
    [
        ("{'a.b': x + 1, 'a': {'b': x + 2}}", ".npz", "both be named 'a.b'"),
        ("{1: x + 1, '1': x + 2}", ".safetensors", "both be named '1'"),
        ("{'__metadata__': x + 1}", ".safetensors", "named '__metadata__'"),
        ("{'a': x + 1, 'a.npy': x + 2}", ".npz", "named 'a.npy'"),
        (r"{'a\0b': x + 1}", ".npz", r"named 'a\x00b'"),
        (r"{'\udc80': x + 1}", ".safetensors", r"named '\udc80'"),
        ("{'a': x + 1, 'b': range}", ".npz", "b is a Python object"),
    ],
)
def test_no_result_is_lost(refusal, results, suffix, message):
    np.save("x.npy", X)
    Path("f.py").write_text(f"def f(x):\n    return {results}")
    assert message in refusal(f"run f.py:f x.npy -o y{suffix}")
    assert not Path(f"y{suffix}").exists()


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "uint16", "float64"])
def test_it_reads_the_dtypes_that_it_writes(cli, dtype):
    x = np.abs(X).astype(dtype)
    safetensors.numpy.save_file({"a": WEIGHT, "x": x}, "x.safetensors")
    cli("run contiguous x.safetensors:x -o y.safetensors")
    cli("run contiguous y.safetensors:fp32 -o z.npy")
    np.testing.assert_array_equal(np.load("z.npy"), x.astype(np.float32))


def test_float8_that_numpy_saved_as_raw_bytes(cli, refusal):
    x = X.astype(ml_dtypes.float8_e4m3fn)
    np.save("x.npy", x)
    assert "add :float8_e4m3fn" in refusal("run contiguous x.npy:fp32 -o y.npy")
    cli("run contiguous x.npy:float8_e4m3fn -o y.safetensors")
    assert Path("y.safetensors").read_bytes().endswith(x.tobytes())


@pytest.mark.parametrize(
    "folder", ["lr=0.1", "weight=2", "target=cpu", "run (1", "1,024", "8\N{FULLWIDTH COMMA}8"]
)
def test_a_folder_of_any_name(cli, folder):
    Path(folder).mkdir()
    np.savez(f"{folder}/x.npz", x=X, w=WEIGHT)
    cli(f"run rms_norm '{folder}/x.npz:x' 'weight={folder}/x.npz:w' -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), rms_norm(X, WEIGHT), rtol=1e-5)


def test_a_word_that_names_two_files(refusal):
    np.save("x=a.npy", X)
    np.save("a.npy", X)
    assert "write ./x=a.npy or x=./a.npy" in refusal("run softmax x=a.npy -o y.npy")


@pytest.mark.parametrize("target", ["cpu", "ascend950"])
def test_an_operator_that_writes_in_place_leaves_its_file_alone(cli, target):
    np.save("dst.npy", np.asfortranarray(X))
    np.save("src.npy", WEIGHT)
    cli(f"run copy dst.npy src.npy -t {target} -o y.safetensors")
    np.testing.assert_array_equal(safetensors.numpy.load_file("y.safetensors")["result"], [WEIGHT] * 5)
    np.testing.assert_array_equal(np.load("dst.npy"), X)


def test_a_simulation_shows_its_progress_on_a_terminal_only(cli, monkeypatch):
    np.save("x.npy", X)
    line = "run softmax x.npy -t ascend950 -o [y].npy"
    assert cli(line).stderr == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    result = cli(line)
    assert "Blocks of" in result.stderr
    assert "Writing [y].npy" in result.stderr
    assert result.stdout == "[y].npy: result float32[5, 12]\n"


def test_the_output_may_be_an_input_behind_a_link(cli):
    np.save("x.npy", X)
    Path("x.npy").chmod(0o640)
    Path("link.npy").symlink_to("x.npy")
    cli("run contiguous x.npy:T -o link.npy")
    np.testing.assert_array_equal(np.load("x.npy"), X.T)
    assert Path("x.npy").stat().st_mode & 0o777 == 0o640


def test_a_failed_write_keeps_the_old_file(refusal, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    np.save("x.npy", X)
    Path("y.npy").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    assert "y.npy: No space left" in refusal("run contiguous x.npy -o y.npy", exit_code=1)
    assert Path("y.npy").read_text() == "old"
    assert sorted(os.listdir()) == ["x.npy", "y.npy"]


class Telltale:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "pickle.npy"])
def test_pickles_are_never_loaded(refusal, name):
    np.save("objects.npy", np.array([Telltale()]))
    np.savez("objects.npz", np.array([Telltale()]))
    Path("pickle.npy").write_bytes(pickle.dumps(Telltale()))
    assert name in refusal(f"run contiguous {name} -o y.npy")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_a_file_cut_short_anywhere(refusal, name):
    np.save("x.npy", X)
    np.savez_compressed("x.npz", X)
    safetensors.numpy.save_file({"x": X}, "x.safetensors")
    whole = Path(name).read_bytes()
    for length in (0, 3, 7, 40, len(whole) // 2, len(whole) - 1):
        Path(name).write_bytes(whole[:length])
        assert f"{name} is damaged" in refusal(f"run contiguous {name} -o y.npy")


@pytest.mark.parametrize(
    ("line", "message", "exit_code"),
    [
        ("softmax absent.npy -o y.npy", "absent.npy: No such file", 1),
        ("softmax lr=0.1/absent.npy -o y.npy", "lr=0.1/absent.npy: No such file", 1),
        ("softmax two.npz -o y.npy", "two.npz:NAME, with one of a, b", 2),
        ("softmax two.npz:c -o y.npy", "no array 'c'", 2),
        ("softmax one.npz:c -o y.npy", "no array 'c'", 2),
        ("softmax complex.npy:fp32 -o y.npy", "cannot be converted", 2),
        ("f.py:f one.npz -o y.npz", "returns no arrays", 2),
        ("softmax 8x8 -o y.npy", "needs data", 2),
        ("softmax x.csv -o y.npy", ".safetensors", 2),
        ("softmax one.npz -o y.pt", "must end in", 2),
        ("softmax one.npz -o absent/y.npy", "no folder absent", 2),
    ],
)
def test_mistakes(refusal, line, message, exit_code):
    np.save("complex.npy", X * 1j)
    Path("f.py").write_text("def f(x):\n    x + 1")
    np.savez("one.npz", a=X)
    np.savez("two.npz", a=X, b=X)
    assert message in refusal(f"run {line}", exit_code)
