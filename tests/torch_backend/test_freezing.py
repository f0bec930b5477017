"""The options `freeze` and `weights`."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import tilewright as tw
from tilewright.torch_backend import record


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def frozen(model, dynamic=None, **options):
    return torch.compile(model, backend="tilewright", dynamic=dynamic, options=options or {"freeze": True})


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64, bias=False))


def packed_weights(program):
    return [program.weights[step.b.buffer] for step in program.steps if getattr(step, "packing", None)]


@torch.no_grad()
def test_parameters_are_packed_once_for_all_sizes_and_graphs(plans):
    model = network()
    run = frozen(model)
    for rows in (5, 7, 1, 40):
        x = torch.randn(rows, 64)
        assert_close(run(x), model(x))
    assert len(plans) == 4
    assert all(len(packed_weights(program)) == 2 for program in plans)
    assert len({x.ctypes.data for program in plans for x in packed_weights(program)}) == 2


@torch.no_grad()
def test_models_that_share_a_graph_keep_their_own_parameters(plans):
    models, x = [network(), network()], torch.randn(5, 64)
    for model in models * 2:
        assert_close(frozen(model)(x), model(x))
    assert len(plans) == 2


@torch.no_grad()
def test_like_layers_between_pytorchs_operators_keep_their_own_parameters():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def model(x):
        for layer in layers:
            x = layer(x).sort().values
        return x

    x = torch.randn(5, 64)
    assert_close(frozen(model)(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(network().state_dict()),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(96, 64) / 8)),
        lambda model: setattr(model[2].weight, "data", torch.randn(64, 96) / 8),
    ],
)
@torch.no_grad()
def test_a_parameter_that_pytorch_has_changed_is_frozen_again(change):
    model, x = network(), torch.randn(5, 64)
    run = frozen(model)
    run(x)
    change(model)
    assert_close(run(x), model(x))


@torch.no_grad()
def test_a_write_behind_pytorchs_back_is_not_half_seen():
    model, x = network(), torch.randn(5, 64)
    run = frozen(model)
    before = run(x)
    for parameter in model.parameters():
        parameter.data.add_(1)
    assert torch.equal(run(x), before)


@torch.no_grad()
def test_buffers_stay_variable():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).eval(), torch.randn(5, 64)
    run = frozen(model)
    run(x)
    model[1].running_mean.data.add_(1)
    assert_close(run(x), model(x))


@torch.no_grad()
def test_packed_weights_die_with_their_model(plans):
    model = network()
    frozen(lambda model, x: model(x))(model, torch.randn(5, 64))
    packed = weakref.ref(packed_weights(plans.pop())[0])
    assert packed() is not None
    del model
    gc.collect()  # the parameters
    gc.collect()  # and then their plans
    assert packed() is None


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = network(), torch.randn(5, 64)
        assert_close(frozen(model)(x), model(x))


def test_parameters_get_no_gradient_and_inputs_do():
    model, x = network(), torch.randn(5, 64, requires_grad=True)
    run = frozen(model)
    assert not run(x.detach()).requires_grad
    run(x).sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_close(x.grad, *torch.autograd.grad(model(x).sum(), x))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_weights_are_those_that_quantize_gives(weights):
    model, x = network(), torch.randn(5, 64)
    with record() as report:
        result = frozen(model, weights=weights)(x)
    rounded = copy.deepcopy(model).requires_grad_(False)
    for layer in rounded[::2]:
        layer.weight.copy_(torch.tensor(np.asarray(tw.quantize(layer.weight, weights))))
    assert (result - rounded(x)).norm() < (result - model(x)).norm()
    assert (result - model(x)).norm() < {"int8": 0.03, "int4": 0.3}[weights] * result.norm()
    assert sum(weights in runs.work for runs in report.kernels) == 2


@torch.no_grad()
def test_a_tied_embedding_keeps_eight_bits():
    model = nn.Sequential(nn.Embedding(80, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 80, bias=False))
    model[2].weight, tokens = model[0].weight, torch.tensor([3, 79, 0])
    table, middle = (
        torch.tensor(np.asarray(tw.quantize(layer.weight, codes)))
        for layer, codes in zip(model, ("int8", "int4"), strict=False)
    )
    assert_close(frozen(model, weights="int4")(tokens), table[tokens] @ middle.T @ table.T, rtol=0, atol=1e-3)


@torch.no_grad()
def test_precision_rounds_the_factors_of_products():
    layer, x = nn.Linear(64, 96), torch.randn(5, 64)
    expected = x.bfloat16().double() @ layer.weight.bfloat16().double().T + layer.bias
    assert_close(frozen(layer, freeze=True, precision="bfloat16")(x), expected.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "yes"}, "True or False"),
        ({"weights": "int3"}, '"int8", "int4"'),
        ({"weights": torch.int8}, '"int8", "int4"'),
        ({"weights": "int8", "freeze": False}, "drop freeze=False"),
        ({"weights": "int4", "target": "ascend950"}, 'needs target="cpu"'),
        ({"weights": "int8"}, "no_grad"),
        ({"precision": "half"}, '"bfloat16" or None'),
    ],
)
def test_options_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        frozen(network(), **options)(torch.randn(5, 64, requires_grad=True))


@torch.no_grad()
def test_code_that_writes_a_parameter_is_refused():
    table = nn.Embedding(5, 4)
    with pytest.raises(BackendCompilerFailed, match=r"the code writes .*weight"):
        frozen(lambda x: table.weight.mul_(2) + x)(torch.ones(4))
