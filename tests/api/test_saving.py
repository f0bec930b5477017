"""Saved plans give the results of the plans that they were, and no file makes a kernel leave its arrays."""

import copy
import dataclasses
import json
import os
import pickle
import random
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BFLOAT16, EXHAUSTIVE, SEED, assert_close, fenced, random_floats

import tilewright as tw
from tilewright.runtime.files import map_safetensors, write_aligned_safetensors

RELEASED = Path(__file__).parent.parent / "released"
N = tw.dim("n", max=500)


class Network:
    """Weights in every order of memory, a table to gather from, and state."""

    def __init__(self):
        self.table = random_floats((50, 16), np.float32, 0)
        self.first = random_floats((24, 16), np.float32, 1).T
        self.second = random_floats((24, 20), np.float32, 2).astype(BFLOAT16)[::-1, ::2]
        self.history = np.zeros((8, 10), np.float32)

    def __call__(self, tokens, slot, scale=0.5):
        hidden = np.tanh(self.table[tokens] @ self.first) @ self.second.astype(np.float32) * scale
        self.history[slot] += hidden.max(0)
        return {"hidden": hidden, "totals": (self.history.sum(0), None)}


def network_plan(length=N):
    return tw.plan(tw.fuse(Network()), tw.spec(length, "int64"), tw.spec(1, "int64"), scale=0.25)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "network.safetensors"
    network_plan().save(path)
    return path


def check_network(plan):
    network = Network()
    for n in (1, 2, 24, 16, 333):
        arguments = np.arange(n) * 7 % 50, np.array([n % 8])
        actual, expected = plan(*arguments), network(*arguments, scale=0.25)
        assert_close(actual["hidden"], expected["hidden"])
        assert_close(actual["totals"][0], expected["totals"][0])
        assert actual["totals"][1] is None


def test_a_loaded_plan_serves_every_size_and_keeps_its_state(saved):
    plan = tw.load(saved)
    check_network(plan)
    assert [array.any() for array in plan.state.values()] == [True]
    plan.reset()
    check_network(plan)
    check_network(pickle.loads(pickle.dumps(plan)))


def test_a_file_of_version_1_opens():
    check_network(tw.load(RELEASED / "network-1.safetensors"))


def test_a_loaded_plan_saves_again_over_its_own_file(saved, tmp_path):
    path = tmp_path / "again.safetensors"
    tw.load(saved).save(path)
    (plan := tw.load(path)).save(path)
    check_network(plan)
    check_network(tw.load(path))


def test_other_readers_see_an_ordinary_file(saved):
    tensors = safetensors.numpy.load_file(saved)
    assert any(np.array_equal(tensor, Network().table) for tensor in tensors.values())


def test_loading_imports_no_torch_and_runs_on_another_instruction_set(saved):
    script = (
        "import sys, numpy as np, tilewright as tw\n"
        "print(tw.load(sys.argv[1])(np.array([3]), np.array([0]))['hidden'].sum(), 'torch' in sys.modules)"
    )
    environment = os.environ | {"TILEWRIGHT_ISA": "generic"}
    total, has_torch = subprocess.check_output([sys.executable, "-c", script, saved], env=environment).split()
    assert float(total) == pytest.approx(Network()(np.array([3]), [0], 0.25)["hidden"].sum(), rel=1e-4)
    assert has_torch == b"False"


@pytest.mark.parametrize("target", ["cpu", "ascend910b"])
def test_an_operator_keeps_its_planned_numbers(target, tmp_path):
    x, weight = random_floats((5, 12), np.float32, 0), random_floats((12,), np.float32, 1)
    plan = tw.plan(tw.rms_norm, tw.spec((N, 12), "float32"), weight=weight, eps=0.5, target=target)
    plan.save(tmp_path / "norm")
    loaded = tw.load(tmp_path / "norm")
    assert loaded.target == plan.target
    assert_close(
        loaded(x, weight=weight),
        x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 0.5) * weight,
    )
    with pytest.raises(ValueError, match=r"eps was planned as 0\.5"):
        loaded(x, weight, eps=0.1)
    with pytest.raises(TypeError, match="has no data"):
        loaded(x)


def test_a_written_argument_comes_back_as_itself(tmp_path):
    tw.plan(tw.copy, tw.spec((N, 3), "int8"), tw.spec(3, "int8")).save(tmp_path / "copy")
    dst, plan = np.zeros((4, 3), np.int8), tw.load(tmp_path / "copy")
    assert plan(dst, np.arange(3, dtype=np.int8)) is dst
    assert (dst == [0, 1, 2]).all()
    with pytest.raises(tw.UnsupportedError, match="overlap"):
        plan(dst, dst[1])


def test_a_float_of_a_size_is_saved_if_an_array_computes_it(tmp_path):
    scaled = tw.fuse(lambda x: x / np.sqrt(np.full((), x.shape[0], x.dtype)))
    tw.plan(scaled, tw.spec(N, "float32")).save(tmp_path / "scaled")
    assert [tw.load(tmp_path / "scaled")(np.ones(n, np.float32))[0] for n in (1, 4, 64)] == [1, 0.5, 0.125]


def test_threads_share_a_loaded_plan(saved):
    plan, network = tw.load(saved), Network()
    calls = [(np.arange(n) % 50, np.array([n % 8])) for n in range(1, 200, 3)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arguments: plan(*arguments), calls))
    for result, arguments in zip(results, calls, strict=True):
        assert_close(result["hidden"], network(*arguments, scale=0.25)["hidden"])
    assert_close(*plan.state.values(), network.history)


@dataclasses.dataclass
class Counter:
    count: int = 0

    def step(self, x):
        self.count += 1
        return x * 2


def test_what_a_file_cannot_hold_is_refused_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "kept").write_bytes(b"old")
    x = np.ones(3)
    with pytest.raises(tw.UnsupportedError, match="rebinds"):
        tw.plan(tw.fuse(Counter().step), x).save(path)
    with pytest.raises(tw.UnsupportedError, match="float from a named dimension"):
        tw.plan(tw.fuse(lambda x: x * x.shape[0] ** -0.5), tw.spec(N, "float32")).save(path)
    with pytest.raises(tw.UnsupportedError, match="out="):
        tw.plan(tw.sigmoid, x, out=x).save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("kept", b"old")]


@settings(max_examples=60)
@given(st.data())
def test_a_truncated_or_damaged_file_is_refused_or_is_still_right(saved, data):
    contents = bytearray(saved.read_bytes())
    position = data.draw(st.integers(0, len(contents) - 1))
    if data.draw(st.booleans()):
        del contents[position:]
    else:
        contents[position] ^= data.draw(st.integers(1, 255))
    (path := saved.with_name("damaged")).unlink(missing_ok=True)
    path.write_bytes(contents)
    try:
        plan = tw.load(path)
    except tw.Error as error:
        assert str(path) in str(error)
    else:  # the change was to padding, or to what only other readers use
        check_network(plan)


def rewritten(saved, path, change):
    """A file whose checksums suit its changed description."""
    _, tensors, metadata = map_safetensors(saved)
    change(description := json.loads(metadata["tilewright"]))
    text = json.dumps(description)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".padding")}
    write_aligned_safetensors(
        path, tensors, {"tilewright": text, "tilewright.crc32": str(zlib.crc32(text.encode()))}
    )
    return path


def make_a_temporary_a_result(description):
    for variant in description["variants"]:
        [x for x in variant["program"]["buffers"] if x["role"] == "temporary"][-1]["role"] = "result"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (make_a_temporary_a_result, "a weight comes before a result"),
        (lambda description: description["arguments"][1]["strides"].append(4), "no array has"),
        (lambda description: description["arguments"][1].update(shape=[-1]), "no array has"),
        (lambda description: description.update(precision=[1]), "precision must be"),
        (lambda description: description.update(tiling={"rows": {}}), "is damaged"),
        (lambda description: description["state"]["state0"]["layout"].update(shape=[2**44, 10]), "memory"),
    ],
)
def test_an_impossible_description_is_refused(saved, tmp_path, change, message):
    with pytest.raises(tw.Error, match=message):
        check_network(tw.load(rewritten(saved, tmp_path / "changed", change)))


def test_other_files_say_what_they_are(saved, tmp_path):
    with pytest.raises(tw.UnsupportedError, match=r"format version 2.*upgrade"):
        tw.load(rewritten(saved, tmp_path / "later", lambda description: description.update(version=2)))
    safetensors.numpy.save_file({"x": np.ones(3)}, tmp_path / "weights")
    with pytest.raises(ValueError, match="no plan"):
        tw.load(tmp_path / "weights")
    with pytest.raises(FileNotFoundError):
        tw.load(tmp_path / "absent")


def places(value):
    for key, item in (
        enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
    ):
        yield value, key
        yield from places(item)


def mutate(description, rng):
    everywhere = list(places(description))
    holder, key = rng.choice(everywhere)
    old, (other, other_key) = holder[key], rng.choice(everywhere)
    if type(old) is int and rng.random() < 0.8:
        holder[key] = rng.choice(
            [old + 1, old - 1, -old, 2 * old, 0, 1, old + 4, old // 2, 2**31, 2**62, -(2**63)]
        )
    elif rng.random() < 0.3:
        del holder[key]
    else:
        alike = [x[name] for x, name in everywhere if name == key] or [other[other_key]]
        holder[key] = copy.deepcopy(rng.choice([*alike, other[other_key]]))


def fuzz(saved, seeds):
    """Each changed file raises one of our errors, or runs without touching the guards round its arguments."""
    ran = 0
    for seed in seeds:
        print(seed, flush=True)
        path = rewritten(
            Path(saved), Path(saved).with_name("fuzzed"), lambda x, seed=seed: mutate(x, random.Random(seed))
        )
        try:
            plan = tw.load(path)
            for n in (1, 70):
                plan(fenced(np.arange(n) % 50), fenced(np.array([3])))
            ran += 1
        except tw.Error as error:
            assert not isinstance(error, tw.InternalError), error
    assert 0 < ran < len(seeds)


def fused_products():
    table, w = random_floats((50, 32), np.float32, 0), random_floats((48, 32), np.float32, 1)
    codes, packed = tw.quantize(w, "int4"), tw.constant(w @ w.T)

    def run(tokens, slot):
        hidden = np.maximum(table[tokens] @ codes.T, w[:, 0])
        attended = tw.attention(hidden, hidden, hidden * w[:, 1], tokens != slot, causal=True)
        return attended @ packed + hidden

    return tw.plan(tw.fuse(run), tw.spec(N, "int64"), tw.spec(1, "int64"))


@pytest.mark.parametrize("plan", [network_plan, fused_products])
def test_no_change_to_the_description_crashes_the_process(plan, tmp_path):
    plan().save(saved := tmp_path / "whole")
    count = 5000 if EXHAUSTIVE else 100
    seeds = range(SEED * count, (SEED + 1) * count)
    script = (
        f"import runpy, sys; sys.path[:0] = {sys.path!r}\n"
        f"runpy.run_path({__file__!r})['fuzz'](sys.argv[1], {seeds})"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, saved], capture_output=True, text=True, timeout=20 * count
    )
    assert done.returncode == 0, f"seed {done.stdout.split()[-1:]}: {done.stderr[-3000:]}"
