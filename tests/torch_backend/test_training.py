"""Gradients and training steps against eager PyTorch, on the CPU and on the simulator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import EXHAUSTIVE, needs_torch
from torch import nn
from torch.testing import assert_close

from tilewright.ascend.ir.program import instructions
from tilewright.ascend.language.isa.mmad import Mmad
from tilewright.torch_backend import record

VOCABULARY = 16


class Transformer(nn.Module):
    def __init__(self, width, hidden, layers):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        settings = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, hidden, **settings) for _ in range(layers)
        )

    def forward(self, ids):
        x, mask = self.embed(ids[:, :-1]), nn.Transformer.generate_square_subsequent_mask(ids.shape[1] - 1)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


def loss_and_gradients(model, ids):
    model.zero_grad()
    loss = model(ids)
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


def assert_products_and_norms_were_ours(report):
    for operator in ("mm", "native_layer_norm", "native_layer_norm_backward", "gelu_backward"):
        assert report.in_tilewright[f"aten.{operator}.default"]
    assert report.in_tilewright["aten._scaled_dot_product_flash_attention_for_cpu_backward.default"]


def test_ten_steps_match_eager(compiled):
    eager = Transformer(32, 64, layers=2 if EXHAUSTIVE else 1)
    models = compiled(copy.deepcopy(eager)), eager
    optimisers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]
    ids, losses = torch.randint(VOCABULARY, (3, 11)), []
    with record() as report:
        for _ in range(10):
            actual, expected = (loss_and_gradients(model, ids) for model in models)
            assert_close(actual, expected, rtol=1e-4, atol=1e-5)
            losses.append(actual[0].item())
            for optimiser in optimisers:
                optimiser.step()
    assert losses[-1] < losses[0] / 2
    assert_products_and_norms_were_ours(report)


def test_what_fuses_is_recomputed_and_not_kept(compiled):
    def gelu(x):  # as GPT-2 spells it
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    x, kept = torch.randn(16, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda x: x):
        result = compiled(gelu)(x * 1)
    assert sum(saved.nbytes for saved in kept) <= 2 * x.nbytes
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, gelu(x))))


def test_gradients_of_activations_and_losses_are_ours(compiled):
    def loss(x):
        smooth = F.elu(x, 0.5) + F.mish(x) + F.softplus(x, 2, 3) + x.logsumexp(1, True) + x.norm(dim=0)
        kinked = F.hardsigmoid(x) + F.hardswish(x) + F.hardtanh(x, -0.5, 2) + F.leaky_relu(x, 0.3)
        return F.mse_loss(F.glu(smooth), F.pad(kinked, (1, -5)).lerp(x[:, :4], 0.7))

    x = (3 * torch.randn(5, 8)).requires_grad_()
    with record() as report:
        assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(loss), loss)))
    needs_torch("spells these gradients without empty_like")
    assert not report.in_pytorch


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_attentions_products_keep_sixteen_bit_operands(compiled, dtype):
    inputs = [torch.randn(1, 2, 16, 16, dtype=dtype, requires_grad=True) for _ in range(3)]
    with record() as report:
        result = compiled(lambda *x: F.scaled_dot_product_attention(*x), "ascend950")(*inputs)
        gradients = torch.autograd.grad(result.sum(), inputs)
    expected = F.scaled_dot_product_attention(*inputs)
    assert_close(
        (result, gradients), (expected, torch.autograd.grad(expected.sum(), inputs)), rtol=0.03, atol=0.03
    )
    # A prologue may round a factor that is stored in float32, so ask the cube what it multiplies.
    calls = (x for runs in report.kernels for x in instructions(runs.kernel.launch.program.body))
    widths = [call.a.dtype.itemsize for call in calls if isinstance(call, Mmad)]
    assert len(widths) > 2
    assert set(widths) == {2}


def test_dropout_is_drawn_once_for_both_passes(compiled):
    x = torch.rand(256).add(1).requires_grad_()
    result = compiled(lambda x: F.dropout(x * x, 0.5) * 3)(x)
    assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * result / x)


def test_group_norm_gradients_in_channels_last(compiled):
    def function(x):
        return F.hardswish(F.group_norm(x, 2)).mean((2, 3)).square().sum()

    x = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function), function)))


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval()], ids=["layer", "group", "batch"]
)
def test_float32_norms_of_bfloat16_data_keep_float32_statistics(compiled, norm):
    """Autocast leads to these. Far from zero, a mean in bfloat16 would spoil the weight's gradient."""
    x, grad = (torch.randn(2, 4, 8) + 50).bfloat16(), torch.randn(2, 4, 8).bfloat16()
    result, expected = compiled(norm)(x), norm(x.float())
    assert_close(result, expected.bfloat16())
    gradients = (torch.autograd.grad(y, norm.weight, grad.to(y.dtype)) for y in (result, expected))
    assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_forward_and_backward_on_the_simulator(compiled):
    # Products of one size are planned once.
    eager, ids = Transformer(VOCABULARY, VOCABULARY, layers=1), torch.randint(VOCABULARY, (2, 5))
    with record() as report:
        actual = loss_and_gradients(compiled(copy.deepcopy(eager), "ascend950"), ids)
    assert_close(actual, loss_and_gradients(eager, ids), rtol=1e-4, atol=1e-5)
    assert_products_and_norms_were_ours(report)
    assert all(runs.time_us > 0 for runs in report.kernels)
    assert f"{report.time_us:.1f} us (modelled)" in str(report)


@pytest.mark.parametrize(
    "spread", [lambda x: torch.broadcast_to(x, (4096,)).contiguous(), lambda x: x.tile(4096)]
)
def test_a_materialised_scalar_is_a_single_axis_broadcast(compiled, spread):
    x = torch.tensor([2.5])
    with record() as report:
        assert_close(compiled(spread, "ascend950")(x), spread(x))
    assert [runs.kernel.tiling["tiling_key"] for runs in report.kernels] == [11007]
