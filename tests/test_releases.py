"""What users kept from a release still opens, and its public names are still there."""

import importlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, random_floats

import tilewright as tw

RELEASED = Path(__file__).parent / "released"


def test_functions_and_plans_that_a_release_pickled_load_and_run():
    loaded = pickle.loads((RELEASED / "objects-0.1.0.pickle").read_bytes())
    x = random_floats((4, 6), np.float32, 0)
    wide = x.astype(np.float64)
    assert loaded["operator"] is tw.softmax
    assert (loaded["fused"].target, loaded["fused"].disable) == ("ascend910b", {"vf_fusion"})
    assert_close(loaded["fused"](x), np.tanh(wide))
    centred = wide - wide.mean(-1, keepdims=True)
    assert_close(loaded["plan"](x), centred / np.sqrt(wide.var(-1, keepdims=True) + 0.5))
    on_own_chip = loaded["plan on a chip of one's own"]
    assert_close(on_own_chip(x, x[0]), wide + wide[0])
    assert on_own_chip.profile().time_us > 0


def test_a_plan_as_data_has_the_fields_of_version_1():
    def outline(value):
        if isinstance(value, dict):
            return {key: None if key in ("tiling", "declined") else outline(x) for key, x in value.items()}
        return [outline(x) for x in value if isinstance(x, dict)] if isinstance(value, list) else type(value)

    released = json.loads((RELEASED / "plan-1.json").read_text())
    specs = tw.spec((2, 4, 6), "float32"), tw.spec((6, 3), "float32")
    today = json.loads(json.dumps(tw.plan(tw.matmul, *specs, target="ascend950").to_dict()))
    assert outline(today) == outline(released)
    assert [today[key] for key in ("version", "inputs", "outputs")] == [
        released[key] for key in ("version", "inputs", "outputs")
    ]


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_every_public_name_is_kept(version):
    for module, names in json.loads((RELEASED / f"names-{version}.json").read_text()).items():
        assert set(names) <= set(importlib.import_module(module).__all__)
