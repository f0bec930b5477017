"""Values that PyTorch's own samples never reach: bare numbers, extreme ranges and exact cases."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import needs_torch
from torch.testing import assert_close

from tilewright.torch_backend import record


@pytest.mark.parametrize("dynamic", [False, True])
def test_operators_on_python_numbers_alone(compiled, dynamic):
    if dynamic:
        needs_torch("traces an operator on symbols alone", since="2.7")

    def function(x):
        n = x.shape[0]
        numbers = torch.div(n, 2), torch.add(n, 2, alpha=3), torch.sub(n, 0.5), torch.mul(n, n)
        others = torch.add(True, True), torch.true_divide(1, 0), torch.mul(2.5, x), torch.div(n, x)
        return [x / number for number in numbers], numbers, others

    run = compiled(function, dynamic=dynamic)
    for x in (torch.randn(5), torch.randn(6)):
        with record() as report:
            assert_close(run(x), function(x))
        assert not report.in_pytorch


@pytest.mark.parametrize("target", ["cpu", "ascend950"])
def test_statistics_have_eagers_range(compiled, target):
    def function(x):
        return x.std(1), x.var(1), *torch.std_mean(x, 1, correction=0), *torch.var_mean(x, 1, keepdim=True)

    sizes = torch.tensor([1e-40, 1e-36, 1e-29, 1e-25, 1e-19, 1e-10, 1, 1e9, 1e19, 1e25, 1e29, 1e38])[:, None]
    x = torch.cat(
        [(torch.rand(12, 40) + 1) * sizes, (torch.rand(12, 40) - 0.2) * sizes, sizes.expand(12, 40)]
    )
    with record() as report:
        assert_close(compiled(function, target)(x), function(x), rtol=1e-5, atol=1e-44)
    assert not report.in_pytorch


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("values", [[1e19, 3e19, -2e19], [1e-25, -1e-25], [3e38, 3e38, 1e38]])
def test_the_deviation_of_a_whole_tensor(compiled, values, dtype):
    x = torch.tensor(values, dtype=dtype)
    assert_close(compiled(torch.std)(x), x.double().std().to(dtype), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_representable_powers_and_logarithms_are_exact(compiled, dtype):
    def function(n, twos, tens):
        powers = (2**n).long(), n.exp2().long(), (4.0 ** (n / 2)).long(), ((n * 0 + 2) ** n).floor().long()
        return *powers, twos.log2().floor().long(), tens.log10().floor().long()

    n = torch.arange(40)
    with record() as report:
        *powers, of_twos, of_tens = compiled(function)(*(x.to(dtype) for x in (n, 2**n, 10 ** n[:11])))
    assert_close((*powers, of_twos, of_tens), (*[2**n] * 4, n, n[:11]))
    assert not report.in_pytorch


def test_vector_norms_of_every_order(compiled):
    def function(x):
        return [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, -1, 0.5, math.inf, -math.inf)]

    x = torch.randn(5, 9)
    x[0], x[1, :3] = 0, 0
    assert_close(compiled(function)(x), function(x))


def test_logsumexp_of_large_and_infinite_values(compiled):
    x = torch.tensor(
        [[1e3, 999], [-1e3, -1e3], [-math.inf] * 2, [math.inf, 0], [math.nan, 0], [-math.inf, 2]]
    )
    assert_close(compiled(lambda x: x.logsumexp(1))(x), x.logsumexp(1), equal_nan=True)


def test_addmm_with_beta_0_ignores_even_nans(compiled):
    def function(bias, a):
        return torch.addmm(bias, a, a, beta=0), torch.baddbmm(bias, a[None], a[None], beta=0)

    args = torch.tensor([math.nan, math.inf, 1]), torch.randn(3, 3)
    assert_close(compiled(function)(*args), function(*args))


def test_attention_with_shared_heads(compiled):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True)

    inputs = [torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (6, 2, 2)]
    results = compiled(attend)(*inputs), attend(*inputs)
    assert_close(*((y, torch.autograd.grad(y.square().sum(), inputs)) for y in results))
