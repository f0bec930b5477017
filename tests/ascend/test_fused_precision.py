"""Where a fused kernel takes a cheaper instruction or formula, and where it must not."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erf
from support import BFLOAT16, assert_close, random_floats

import tilewright as tw
from tilewright import ascend as asc

CHIPS = [asc.chip(name).derive(name=name, vector_cores=1) for name in ("ascend950", "ascend910b")]
WITH_VFS, WITHOUT_VFS = CHIPS
DTYPES = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
on_both = pytest.mark.parametrize("chip", CHIPS, ids=str)
in_each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def planned(function, *arrays, chip, **options):
    """The plan of `function` computed in float32, once it has given the right values."""

    def widened(*xs):
        return function(*(x.astype(np.float32) for x in xs)).astype(xs[0].dtype)

    plan = tw.plan(tw.fuse(widened), *arrays, target=chip, **options)
    assert_close(plan(*arrays), function(*(x.astype(np.float64) for x in arrays)))
    return plan


def shortcuts(plan):
    return "".join(note for note in plan.kernels[-1].notes if note.startswith("within the tolerance"))


def vector_calls(plan):
    return plan.profile().pipe_instructions["V"]


ACTIVATIONS = {
    "gelu": lambda x: 0.5 * x * (1 + erf(x * 0.5**0.5)),
    "gelu, divided": lambda x: x * ((erf(x / 2**0.5) + 1) / 2),
    "tanh gelu": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "silu": lambda x: x * (1 / (1 + np.exp(-x))),
    "tanh": np.tanh,
    "erf": erf,
    "exp2": lambda x: np.exp2(np.minimum(x, 15)),
    "log10": np.log10,
    "power": lambda x: np.minimum(np.abs(x), 100) ** 1.7,
}


@on_both
@in_each_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_keep_the_tolerance_on_every_stretch(chip, dtype, name):
    """Each stretch is judged alone, so that large results excuse nothing."""
    function, spans = ACTIVATIONS[name], [(-2.5, -2), (-2, -1), (-1e-2, 1e-2), (0.5, 3), (3, 80)]
    spans += [(-3.8, -3.2)] * (dtype != np.float32)  # where float32 itself cancels to 4 digits
    specials = [0, -0.0, np.inf, -np.inf, np.nan, 3e4, -3e4, 1] * 16
    x = np.array([*(np.linspace(*span, 128) for span in spans), specials]).astype(dtype)
    result = tw.fuse(lambda x: function(x.astype(np.float32)).astype(dtype), target=chip)(x)
    for row, expected in zip(result, function(x.astype(np.float64)), strict=True):
        assert_close(row, expected)


@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [
        ("gelu", "f2", 13),
        ("gelu", "f4", 17),
        ("gelu, divided", "f2", 13),
        ("tanh gelu", "f2", 10),
        ("mish", "f2", 9),
    ],
)
def test_activations_take_few_calls(name, dtype, most):
    assert vector_calls(planned(ACTIVATIONS[name], random_floats(512, dtype), chip=WITHOUT_VFS)) <= most


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


@on_both
@in_each_dtype
@pytest.mark.parametrize("function", [softmax, rms_norm])
def test_a_row_is_divided_once(chip, dtype, function):
    x = random_floats((6, 200), dtype)
    x[0], x[1, 3], x[2, 5], x[3, 7] = 0, np.inf, -np.inf, np.nan
    assert "a row is divided once" in shortcuts(planned(function, x, chip=chip))


@on_both
@pytest.mark.parametrize("scale", [1e-39, 1e37])
def test_a_divisor_without_a_normal_reciprocal_still_divides(chip, scale):
    x = (np.full((2, 16), scale) * [[1], [2]]).astype(BFLOAT16)
    plan = tw.plan(tw.fuse(lambda x: x / x.sum(-1, keepdims=True)), x, target=chip)
    assert "divided once" not in shortcuts(plan)
    if scale > 1:  # a device takes subnormal operands for zero
        np.testing.assert_array_equal(plan(x), 1 / 16)


@on_both
@pytest.mark.parametrize(
    "function",
    [lambda x: x / 3, lambda x: x / x.max(-1, keepdims=True), lambda x: x / (x + 3) + 1],
    ids=["constant", "row", "element"],
)
def test_float32_that_can_be_exact_is(chip, function):
    x = random_floats((4, 300), np.float32)
    plan = tw.plan(tw.fuse(function), x, target=chip)
    np.testing.assert_array_equal(plan(x), function(x))
    assert ("PRECISE" in plan.source()) == chip.has_vector_registers


@on_both
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.floor(x / 41),
        lambda x: np.where(x / 41 < 1, x, -x),
        lambda x: np.log(1 - x / x.max()),
        lambda x: tw.rsqrt(1 - x / 41),
    ],
    ids=["floor", "comparison", "logarithm", "divisor"],
)
def test_a_quotient_before_a_step_or_a_pole_is_exact(chip, function):
    """41 times its float32 reciprocal is just under 1."""
    assert not shortcuts(planned(function, np.arange(1, 42).astype(np.float16), chip=chip))


@on_both
@pytest.mark.parametrize("function", [np.tanh, erf], ids=["tanh", "erf"])
def test_what_saturates_never_passes_one(chip, function):
    """One step too far would make NaN of `sqrt(1 - y * y)`."""
    x = np.linspace(-10, 10, 4096, dtype=np.float32)
    assert np.abs(tw.fuse(lambda x: function(x), target=chip, precision="exact")(x)).max() == 1


@on_both
def test_cancellation_takes_the_slack_of_a_16_bit_result(chip):
    x = np.linspace(2, 4, 200).astype(np.float16)
    assert "coarse" in shortcuts(planned(np.tanh, x, chip=chip))
    assert "coarse" not in shortcuts(planned(lambda x: 1 - np.tanh(x), x, chip=chip))


@on_both
def test_precision_decides_for_every_dtype(chip):
    def share(x):
        return x / np.abs(x).max(-1, keepdims=True)

    for dtype, by_default in [(np.float16, True), (np.float32, False)]:
        x = random_floats((4, 200), dtype)
        for precision, is_cheap in [(None, by_default), ("exact", False), ("fast", True)]:
            assert (
                "divided once" in shortcuts(planned(share, x, chip=chip, precision=precision))
            ) == is_cheap


def sixth(x):
    return x / 6


def test_precision_travels_with_a_function_and_a_plan():
    x, fast = random_floats(500, np.float32), tw.fuse(precision="fast", target=WITH_VFS)(sixth)
    reciprocal = x * np.float32(1 / 6)
    assert fast.precision == "fast" and (reciprocal != x / 6).any()
    plan = tw.plan(tw.fuse(sixth), x, target=WITH_VFS, precision="fast")
    for each in (fast, plan, tw.plan(fast, x), *pickle.loads(pickle.dumps((fast, plan)))):
        np.testing.assert_array_equal(each(x), reciprocal)
    np.testing.assert_array_equal(tw.plan(fast, x, precision="exact")(x), x / 6)
    assert_close(tw.fuse(sixth, precision="fast")(x), x / 6)


@pytest.mark.parametrize("precision", ["high", 3, ["fast"]])
def test_another_precision_is_refused(precision):
    with pytest.raises(tw.ArgumentError, match='"exact", "fast"'):
        tw.fuse(np.exp, precision=precision)
    with pytest.raises(tw.ArgumentError, match='"exact", "fast"'):
        tw.plan(tw.softmax, tw.spec(4, "f4"), precision=precision)


@pytest.mark.parametrize(("precision", "factor"), [("high", 2), (None, 3)])
def test_a_function_keeps_its_own_precision_argument(precision, factor):
    x, function = (
        np.ones(4, np.float32),
        tw.fuse(lambda x, precision="low": x * {"high": 2, None: 3}[precision]),
    )
    np.testing.assert_array_equal(tw.plan(function, x, precision=precision)(x), factor)


def test_the_command_line_takes_a_precision(tmp_path):
    (tmp_path / "f.py").write_text("def third(x):\n    return x / 3\n")
    command = [sys.executable, "-m", "tilewright", "plan", f"{tmp_path}/f.py:third", "64", "-t", "ascend950"]
    assert "is a factor" in subprocess.check_output([*command, "--precision", "fast"], text=True)
    assert (
        "write --precision fast"
        in subprocess.run([*command, "precision=fast"], capture_output=True, text=True).stderr
    )


STEPS = [
    *(ACTIVATIONS[name] for name in ("gelu", "tanh gelu", "mish", "silu", "tanh", "erf")),
    *(softmax, rms_norm, lambda x: x / 7, lambda x: x * 3, lambda x: x * x, lambda x: x + 1),
    lambda x: x / (np.abs(x).sum(-1, keepdims=True) + 1),
]


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(STEPS), min_size=2, max_size=3), st.sampled_from(DTYPES), st.sampled_from(CHIPS)
)
def test_shortcuts_compose_within_the_tolerance(steps, dtype, chip):
    def function(x):
        for step in steps:
            x = step(x)
        return x

    planned(function, random_floats((3, 64), dtype) / dtype.type(2), chip=chip)
