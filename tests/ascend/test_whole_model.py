"""A Llama layer from PyTorch: at real size without data, and a tiny one against eager."""

import copy

import host_model
import pytest
import torch
from support import EXHAUSTIVE, assert_close, sample
from torch import nn

import tilewright as tw
from benchmarks.ascend import llama
from tilewright import ascend as asc

TINY = llama.Config(width=64, heads=4, key_heads=2, hidden=96, context=40)
SETTINGS = [
    (target, is_quantised, tokens)
    for target in ("ascend950", "ascend910b")
    for is_quantised in (False, True)
    for tokens in (1, 24)
]


@pytest.mark.parametrize(
    ("target", "is_quantised", "tokens"), SETTINGS if EXHAUSTIVE else [("ascend910b", True, 1)]
)
def test_a_tiny_layer_matches_eager_on_the_simulator_and_the_host_model(
    target, is_quantised, tokens, tmp_path
):
    torch.manual_seed(0)
    layer, args = (
        llama.Layer(TINY, 2, is_quantised=is_quantised),
        llama.example(TINY, llama.Workload(2, tokens)),
    )
    for tensor in (layer.requires_grad_(False).keys, layer.values):
        tensor.normal_()
    chip = asc.chip(target).derive(vector_cores=4, cube_cores=2)
    plan = tw.plan(torch.export.export(copy.deepcopy(layer), args), target=chip)
    expected = layer(*args)
    project = host_model.passes(plan.export(tmp_path, args, expected=expected))
    result = plan(*args)
    for actual, reference in [(result, expected), (plan.state["keys"], layer.keys)]:
        assert_close(tw.constant(actual), reference.double())
    assert_close(host_model.output(project, "output0", "bfloat16").reshape(result.shape), expected.double())


@pytest.mark.parametrize(("target", "is_quantised", "tokens"), sample([x for x in SETTINGS if x[2] == 1], 1))
def test_the_real_layer_decodes_at_its_roofline_but_for_a_few_launches(target, is_quantised, tokens):
    setting = llama.Config(), llama.Workload(1, tokens), target
    profile = llama.plan_without_data(*setting, is_quantised=is_quantised).profile()
    assert len(profile.launches) <= 11 + is_quantised
    work_us = profile.time_us - len(profile.launches) * asc.chip(target).timing.launch_us
    assert 0.95 < work_us / llama.roofline_us(*setting, is_quantised=is_quantised) <= llama.MOST_RATIO


def test_the_like_steps_of_all_layers_are_one_operator(tmp_path):
    with torch.device("meta"):
        layers = [nn.Sequential(nn.RMSNorm(512), nn.Linear(512, 512, bias=False)) for _ in range(3)]
        model = nn.Sequential(*(nn.Sequential(*x) for x in layers)).half().requires_grad_(False)
        exported = torch.export.export(model, (torch.empty(2048, 512, dtype=torch.half),))
    plan = tw.plan(exported, target="ascend950")
    profile = plan.profile()
    assert [(x.tensors, x.launches) for x in profile.operators] == [(("*.*.weight",), 3)] * 2
    assert sum(x.time_us for x in profile.operators) == pytest.approx(profile.time_us)
    assert "matmul float16[2048, 512] @ float16[512, 512]" in str(profile)
    host_model.kernels_object(plan.export(tmp_path))
