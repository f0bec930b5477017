"""`tw.plan` of an exported program against eager PyTorch, directly and through a file."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import needs_torch
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw
from tilewright.torch_backend.functional import translatable


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def planned(function, *args, sizes=None, **options):
    exported = torch.export.export(Function(function), args, dynamic_shapes=sizes and (sizes,))
    return tw.plan(exported, **options)


def reloaded(plan, folder):
    plan.save(folder / "plan.safetensors")
    return tw.load(folder / "plan.safetensors")


class Memory(torch.nn.Module):
    """Attention to all that it has been shown."""

    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(8, 8)
        self.register_buffer("seen", torch.zeros(33, 8))
        self.register_buffer("calls", torch.tensor(10), persistent=False)

    def forward(self, x, past, *, scale=1.0):
        end = past + x.shape[0]
        self.seen[past:end] = self.project(x)
        self.calls += 1
        attended = F.scaled_dot_product_attention(x, self.seen[:end], self.seen[:end])
        return {"attended": attended * scale, "rest": (self.calls + 0, end, None)}


@pytest.fixture(scope="module")
def memory():
    needs_torch("records an export's conditions")
    sizes = {"x": [Dim("rows", max=32), Dim.STATIC], "past": Dim.DYNAMIC, "scale": None}
    model = Memory().requires_grad_(False)
    return model, torch.export.export(model, (torch.ones(4, 8), 3), {"scale": 0.5}, dynamic_shapes=sizes)


@pytest.mark.parametrize("is_saved", [False, True])
def test_buffers_are_state_and_sizes_and_integers_vary(memory, is_saved, tmp_path):
    model, plan = copy.deepcopy(memory[0]), tw.plan(memory[1])
    plan = reloaded(plan, tmp_path) if is_saved else plan
    assert plan.to_dict()["dims"] == {"past": {"min": 0, "max": 31}, "rows": {"min": 1, "max": 32}}
    assert str(plan).startswith("Memory(")
    for past, rows in ((0, 2), (1, 6), (7, 1), (8, 24)):
        x = torch.randn(8, rows).T
        result, expected = plan(x, past=np.int32(past)), model(x, past, scale=0.5)
        assert_close(result["attended"], expected["attended"])
        assert result["rest"] == expected["rest"]
    assert_close(torch.from_numpy(plan.state["seen"]), model.seen)
    for past, error, message in (
        (30, ValueError, "exported for sizes at which|holds no program"),
        (40, ValueError, "past is 40"),
        (-1, ValueError, "past is -1"),
        (1.5, TypeError, "past must be an integer"),
    ):
        with pytest.raises(error, match=message):
            plan(torch.ones(4, 8), past)
    assert plan.state["calls"] == 14
    plan.reset()
    assert plan.state["calls"] == 10
    assert not plan.state["seen"].any()
    assert not memory[0].seen.any()


def test_a_program_from_a_file_keeps_its_conditions(memory, tmp_path):
    torch.export.save(memory[1], tmp_path / "memory.pt2")
    plan = tw.plan(torch.export.load(tmp_path / "memory.pt2"))
    assert plan(np.ones((2, 8), np.float32), 5)["rest"][1] == 7
    with pytest.raises(ValueError, match="exported for sizes"):
        plan(np.ones((9, 8), np.float32), 30)


@pytest.mark.parametrize("strict", [False, True])
def test_sizes_that_would_take_another_branch_are_refused(strict, tmp_path):
    needs_torch("records an export's conditions")
    model = Function(lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1)
    plan = tw.plan(
        torch.export.export(model, (torch.ones(6),), dynamic_shapes=(([Dim.AUTO],),), strict=strict)
    )
    for served in (plan, reloaded(plan, tmp_path)):
        assert served(np.ones(9, np.float32)).tolist() == [2] * 9
        with pytest.raises(ValueError, match=r"% 3\) == 0|holds no program"):
            served(np.ones(7, np.float32))


def test_dynamic_sizes_without_their_conditions_are_refused():
    exported = torch.export.export(Function(torch.neg), (torch.ones(6),), dynamic_shapes=(([Dim("n")],),))
    vars(exported).pop("_guards_code", None)  # as under PyTorch 2.6
    with pytest.raises(tw.UnsupportedError, match=r"PyTorch 2\.\d+.* does not record"):
        tw.plan(exported)


def test_derived_dimensions_and_floats_of_sizes():
    needs_torch("records an export's conditions")
    half = Dim("half", max=50)
    plan = planned(
        lambda x, y: (x[::2] + y) * y.shape[0] ** -0.5,
        torch.ones(8),
        torch.ones(4),
        sizes=([2 * half], [half]),
    )
    for count in (9, 16):
        assert_close(plan(torch.ones(2 * count), torch.ones(count)), torch.full([count], 2 * count**-0.5))
    with pytest.raises(ValueError, match="was planned as"):
        plan(torch.ones(8), torch.ones(5))


@dataclasses.dataclass
class Pair:
    total: torch.Tensor
    step: torch.Tensor


torch.export.register_dataclass(Pair)


def test_a_written_argument_changes_and_may_not_overlap_another(tmp_path):
    plan = planned(lambda pair: pair.total.add_(pair.step).sum(), Pair(torch.ones(4), torch.ones(4)))
    for served in (plan, reloaded(plan, tmp_path)):
        pair = Pair(torch.ones(4), torch.arange(4.0))
        assert served(pair) == 10
        assert pair.total.tolist() == [1, 2, 3, 4]
        with pytest.raises(ValueError, match="may not overlap"):
            served(Pair((both := torch.ones(5))[1:], both[:4]))


def assigns_in_turn(x, y):
    x[1:, 2] = y[:3, 0].double()
    before = x.sum()
    x[0][::2] = x[2, 1:2]
    return before, x[:, 2] + 1


def reads_an_earlier_view(x, y):
    flat = x.reshape(-1)
    x[1] = y[0]
    return flat * 2


def assigns_to_a_temporary(x, y):
    total = x + y
    total[1] = y[0]
    return total


@pytest.mark.parametrize("function", [assigns_in_turn, reads_an_earlier_view, assigns_to_a_temporary])
def test_plain_assignments_need_no_second_trace_and_the_others_are_right_too(function):
    x, y = torch.randn(2, 4, 4)
    mine, theirs = x.clone(), x.clone()
    exported = torch.export.export(Function(function), (x.clone(), y.clone()))
    assert (translatable(exported) is exported) == (function is assigns_in_turn)
    assert_close((tw.plan(exported)(mine, y), mine), (function(theirs, y), theirs))


def test_parameters_are_snapshots_and_may_be_quantised(tmp_path):
    model, x = torch.nn.Linear(256, 128).requires_grad_(False), torch.randn(3, 256)
    expected, exported = model(x), torch.export.export(model, (x,))
    plans = {weights: tw.plan(exported, weights=weights) for weights in (None, "int8", "int4")}
    model.weight.zero_()
    for (weights, plan), error, bits in zip(plans.items(), (1e-6, 0.01, 0.1), (32, 8, 4.5), strict=True):
        assert (reloaded(plan, tmp_path)(x) - expected).norm() < error * expected.norm(), weights
        assert (tmp_path / "plan.safetensors").stat().st_size < 256 * 128 * bits / 8 + 5000


@pytest.mark.parametrize(("least", "is_dropped"), [(0, True), (1, False)])
def test_a_condition_that_every_position_meets_is_dropped(least, is_dropped):
    def masked(x, keep):
        is_seen = (torch.arange(x.shape[0]) + 0)[:, None] >= least
        return torch.where(is_seen & keep, x, 0) + torch.where(is_seen, x, 1)

    x, keep = torch.randn(5, 7), torch.arange(7) % 3 > 0
    plan = planned(masked, x, keep)
    assert_close(plan(x, keep), masked(x, keep))
    assert ("after drop_true_conditions: unchanged" not in plan.dump()) == is_dropped


def test_every_missing_operator_is_named_with_its_line():
    class Unusual(torch.nn.Module):
        def forward(self, x):
            ordered = x.sort().values
            return torch.special.bessel_j0(ordered)

    with pytest.raises(tw.UnsupportedError) as refusal:
        planned(Unusual(), torch.ones(4))
    for text in ("aten.sort", "ordered = x.sort().values", "bessel_j0(ordered)", f"{__file__}:"):
        assert text in str(refusal.value)


def test_misuse_is_explained(memory):
    with pytest.raises(ValueError, match='weights must be "int8"'):
        tw.plan(memory[1], weights="int3")
    with pytest.raises(TypeError, match="has its own arguments"):
        tw.plan(memory[1], torch.ones(4, 8))
    with pytest.raises(tw.UnsupportedError, match=r"plan\.save"):
        pickle.dumps(planned(torch.neg, torch.ones(2)))


def test_a_model_without_data_can_be_profiled(tmp_path):
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.SiLU(), torch.nn.LayerNorm(128)).half()
        x = torch.empty(32, 64, dtype=torch.half)
    plan = tw.plan(torch.export.export(model, (x,)), target="ascend910b")
    assert plan.profile().time_us > 0
    with pytest.raises(TypeError, match="has no data"):
        plan(np.ones((32, 64), np.float16))
    with pytest.raises(tw.UnsupportedError, match="without data"):
        plan.save(tmp_path / "plan.safetensors")


def test_a_model_runs_on_the_simulator():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh()).requires_grad_(False)
    x = torch.randn(5, 16)
    assert_close(tw.plan(torch.export.export(model, (x,)), target="ascend950")(x), model(x))


@settings(max_examples=12)
@given(st.data())
def test_convolutions(data):
    def each(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    rank, groups, channels, filters = (data.draw(st.integers(1, most)) for most in (3, 2, 2, 3))
    kernel, stride, padding, dilation = each(1, 3), each(1, 3), each(0, 2), each(1, 2)
    is_transposed, has_bias = data.draw(st.booleans()), data.draw(st.booleans())
    shape = (groups * channels, filters) if is_transposed else (groups * filters, channels)
    weight, bias = torch.randn(*shape, *kernel), torch.randn(groups * filters) if has_bias else None
    extra = [step - 1 for step in stride] if is_transposed else [0] * rank
    x = torch.randn(2, groups * channels, *each(5, 7))

    def convolve(x):
        return torch.convolution(x, weight, bias, stride, padding, dilation, is_transposed, extra, groups)

    assert_close(planned(convolve, x)(x), convolve(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, (2, 3), dilation=(2, 1), ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool1d(x[0], 2),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.avg_pool3d(x, 2, divisor_override=3),
        lambda x: F.adaptive_avg_pool2d(x, 1),
    ],
)
def test_pooling(pool):
    x = torch.randn(2, 3, 7, 10)
    assert_close(planned(pool, x)(x), pool(x))


def vision_transformer():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    return transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=8)), (3, 16, 16)


def whisper_encoder():
    sizes = {"d_model": 24, "encoder_layers": 1, "encoder_ffn_dim": 48, "max_source_positions": 10}
    config = transformers.WhisperConfig(**sizes, num_mel_bins=8, decoder_layers=0)
    return transformers.WhisperModel(config).encoder, (8, 20)


def residual_network():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    return transformers.ResNetModel(config), (3, 16, 16)


@pytest.mark.parametrize("make", [vision_transformer, whisper_encoder, residual_network])
def test_models_with_convolutions_are_whole(make):
    needs_torch("records an export's conditions")
    model, shape = make()
    model.eval().requires_grad_(False)
    plan = tw.plan(torch.export.export(model, (torch.ones(2, *shape),), dynamic_shapes=[{0: Dim.DYNAMIC}]))
    x = torch.randn(3, *shape)
    assert_close(plan(x).last_hidden_state, model(x).last_hidden_state, rtol=1e-4, atol=1e-4)
