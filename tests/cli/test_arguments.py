"""Operators, shapes, dtypes and values, as people type them."""

import json
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.cli.calls import OPERATORS


def planned(cli, line):
    return json.loads(cli(f"plan {line} --json").stdout)


@pytest.mark.parametrize(
    "shape",
    [
        "8x768",
        "8X768",
        "8,768",
        "'[8, 768]'",
        "[8, 768]",
        "8, 768",
        "'(8, 768)'",
        "'8 x 768'",
        "8*768",
        "2^3x768",
        "2**3x768",
        "8\N{FULLWIDTH COMMA}768",
        "8\N{FULLWIDTH COMMA} 768",
        "8\N{IDEOGRAPHIC COMMA}768",
        "\N{FULLWIDTH LEFT PARENTHESIS}8\N{FULLWIDTH COMMA}768\N{FULLWIDTH RIGHT PARENTHESIS}",
        "\N{LEFT BLACK LENTICULAR BRACKET}8, 768\N{RIGHT BLACK LENTICULAR BRACKET}",
        "\N{FULLWIDTH DIGIT EIGHT}\N{MULTIPLICATION SIGN}768\N{FULLWIDTH COLON}fp32",
        "torch.Size([8, 768])",
        "'torch.Size([8, 768]):fp32'",
        "{8, 768}",
    ],
)
def test_spellings_of_a_shape(cli, shape):
    assert [x["shape"] for x in planned(cli, f"rms_norm {shape} 768")["inputs"]] == [[8, 768], [768]]


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        ("4x4", "float32"),
        ("4x4 --dtype fp16", "float16"),
        ("4x4 -d half", "float16"),
        ("4x4:BF16 -d fp16", "bfloat16"),
        ("4x4:torch.bfloat16", "bfloat16"),
        ("4x4:f16", "float16"),
        ("4x4:i8", "int8"),
        ("4x4:float", "float32"),
        ("4x4:Double", "float64"),
        ("float16[4, 4]", "float16"),
        ("4x4:ACL_FLOAT16", "float16"),
        ("4x4 -d DT_FLOAT16", "float16"),
        ("4x4:ge::DT_BF16:T", "bfloat16"),
        ("4x4:ACL_FLOAT", "float32"),
        ("4x4:torch.int", "int32"),
        ("4x4:bfloat16_t", "bfloat16"),
        ("4x4:fp8_e5m2", "float8_e5m2"),
    ],
)
def test_spellings_of_a_dtype(cli, array, dtype):
    assert planned(cli, f"contiguous {array}")["inputs"][0]["dtype"] == dtype


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("ACL_FLOAT16", "float16"), ("DT_FLOAT", "float32"), ("torch.long", "int64"), ("float", "float64")],
)
def test_the_library_knows_those_names_and_keeps_numpys(name, dtype):
    assert tw.spec(4, name).dtype == dtype


@pytest.mark.parametrize(
    ("array", "shape", "strides"),
    [
        ("2x3:T", [3, 2], [4, 12]),
        ("[2,3].T", [3, 2], [4, 12]),
        ("2x3x5:fp16:permute=0,-1,1", [2, 5, 3], [30, 2, 10]),
        ("2x3:strides=0,-8", [2, 3], [0, -8]),
        ("[]", [], []),
    ],
)
def test_views(cli, array, shape, strides):
    (given,) = planned(cli, f"contiguous {array}")["inputs"]
    assert (given["shape"], given["strides"]) == (shape, strides)


@pytest.mark.parametrize(
    ("line", "shapes"),
    [
        ("broadcast_to 5x1 -1,7", [[5, 7]]),
        ("Broadcast-To 1 shape=7", [[7]]),
        ("LayerNorm 4x6 none 4 axis=0 eps=1e-3 return_stats=True", [[4, 6], [1, 6], [1, 6], [1, 6]]),
        ("softmax 4x6 -1", [[4, 6]]),
        ("softmax 4x6 axis\N{FULLWIDTH EQUALS SIGN}\N{MINUS SIGN}1", [[4, 6]]),
        ("broadcast_to 1 torch.Size([2, 100])", [[2, 100]]),
        ("matmul 3x1x4x5 2x5x6 bias=6", [[3, 2, 4, 6]]),
        ("view_copy 20 2,3 1,2 0 30 2,3 3,1 4", [[20]]),
        ("attention 4x5x8 2x7x8 2x7x6 mask=5x7:bool causal=true", [[4, 5, 6]]),
    ],
)
def test_other_arguments(cli, line, shapes):
    assert [x["shape"] for x in planned(cli, line)["outputs"]] == shapes


def test_every_operator_is_offered():
    public = {
        name for name in tw.__all__ if "target" in (getattr(getattr(tw, name), "__kwdefaults__", {}) or {})
    }
    assert set(OPERATORS) == public - {"plan", "fuse"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan layernrom 8x8", "Did you mean layer_norm?"),
        ("plan softmax", "missing a required argument: 'x'"),
        ("plan softmax 8x8 dim=1", "it takes x, axis"),
        ("plan softmax 8x8 --axis 1", "NAME=VALUE"),
        ("plan softmax 8x8 axis=0 axis=1", "twice"),
        ("plan softmax 8x8 target=cpu", "--target cpu"),
        ("plan softmax 8xx8", "neither a shape"),
        ("plan softmax '[8, 8'", "neither a shape"),
        ("plan softmax 1,024", "thousands separator, and would be read as [1, 24]"),
        ("plan softmax 16,384x768", "thousands separator"),
        ("plan softmax 8x4,196", "thousands separator"),
        ("plan softmax [8, 1,048,576]", "thousands separator"),
        ("plan broadcast_to 1 1,000", "thousands separator"),
        ("plan softmax 2\N{SUPERSCRIPT TWO}x8", "neither a shape"),
        ("plan softmax 8x8:DT_F8", "not a dtype"),
        ("plan softmax 8x-8", "negative extent"),
        ("plan softmax 2^40x2^40", "too large"),
        ("plan softmax 8x8:fp15", "'fp15' is not a dtype"),
        ("plan contiguous 8x8:object", "not a dtype"),
        ("plan softmax 8x8:fp16:bf16", "one dtype"),
        ("plan softmax 8x8:int8", "int8"),
        ("plan softmax 8x8 axis=last", "axis"),
        ("plan layer_norm 8x8 eps=small", "small"),
        ("plan contiguous 8x8:permute=0,0", "each of the array's 2 axes once"),
        ("plan contiguous 8x8:order=F", "not a view"),
        ("plan matmul 2x3 4x5", "[2, 3]"),
        ("plan softmax 8x8 -t gpu", "ascend910b"),
        ("plan softmax 8x8 --template best", "'best'"),
        ("plan softmax 8x8 --disable all", "input_cache"),
        ("plan softmax 8x8 --json --source", "only one"),
        ("profile softmax 8x8 -t cpu", "Ascend chip"),
        ("profile contiguous 8x8 --html nowhere/page.html", "no folder nowhere"),
    ],
)
def test_mistakes(refusal, line, message):
    assert message in refusal(line)


USERS_FILE = """
import numpy as np
from sibling import SCALE
import tilewright as tw

print("loaded")

def plain(x, g, eps=1e-5, axis=-1):
    return x * g * SCALE / (np.sum(x, axis=axis, keepdims=True) + eps), np.max(x, axis=axis)

@tw.fuse(target="ascend910b")
def fused(x):
    return x.T

def broken(x):
    return x + undefined

if __name__ == "__main__":
    raise SystemExit(3)
"""


@pytest.fixture
def users_file(cli):
    Path("model.py").write_text(USERS_FILE)
    Path("sibling.py").write_text("SCALE = 2")


@pytest.mark.usefixtures("users_file")
@pytest.mark.parametrize("rest", ["6 0.5 axis=0", "g=[6] axis=0 eps=1", "g=6:fp32 axis=-2", "g=1x6 axis=0,"])
def test_a_function_in_a_file(cli, rest):
    plan = planned(cli, f"model.py:plain 4x6 {rest}")
    assert len(plan["inputs"]) == 2
    assert [x["shape"] for x in plan["outputs"]] == [[4, 6], [6]]


@pytest.mark.usefixtures("users_file")
def test_a_fused_function_keeps_its_target(cli):
    assert planned(cli, "model.py:fused 4x6")["target"] == "ascend910b"
    assert planned(cli, "model.py:fused 4x6 -t CPU")["target"] == "cpu"
    assert "on ascend910b" in cli("profile model.py:fused 4x6").stdout


@pytest.mark.usefixtures("users_file")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.py:broken", "model.py:16: NameError"),
        ("model.py:absent", "it has plain, fused, broken"),
        ("model.py", "FILE.py:FUNCTION"),
        ("absent.py:f", "no file absent.py"),
        ("unfinished.py:f", "unfinished.py:2: SyntaxError"),
    ],
)
def test_mistakes_in_a_file(cli, name, message):
    Path("unfinished.py").write_text("\ndef f(x:\n")
    assert message in cli(f"plan {name} 4x6", exit_code=2).stderr
