"""What a compiled graph promises beyond its values: layouts, aliases, plans, memory and the report."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import needs_torch, run_python
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import tilewright as tw
from tilewright.compiler.pipeline import Stages
from tilewright.ir.sizes import dims_of
from tilewright.torch_backend import eligibility, record, translation


def reported(function, *args):
    with record() as report:
        return function(*args), report


def left_to_pytorch(report):
    return {operator for operator, _ in report.in_pytorch}


def test_importing_tilewright_does_not_import_torch():
    assert run_python("import sys, tilewright; print('torch' in sys.modules)") == "False"


@pytest.mark.parametrize(
    ("options", "named"),
    [({"tagret": "cpu"}, "tagret"), ({"target": "gpu"}, "gpu"), ("cpu", "'cpu' must be a dict")],
)
def test_a_wrong_option_is_named(options, named):
    with pytest.raises(BackendCompilerFailed, match=named):
        torch.compile(lambda x: x + 1, backend="tilewright", options=options)(torch.ones(2))


def test_residual_and_norm_are_one_kernel_with_two_results(compiled):
    def block(x, residual, weight):
        total = x + residual
        return total, F.rms_norm(total, (48,), weight, 1e-6)

    args = torch.randn(2, 5, 48), torch.randn(2, 5, 48), torch.randn(48)
    results, report = reported(compiled(block), *args)
    assert_close(results, block(*args))
    assert len(report.kernels) == 1
    assert not report.in_pytorch


def test_other_operators_run_in_pytorch_and_are_reported(compiled):
    def function(x, z):
        return (x * 2).erfinv().exp(), z * z

    args = torch.rand(7) / 3, torch.randn(3, dtype=torch.complex64)
    results, report = reported(compiled(function), *args)
    assert_close(results, function(*args))
    assert report.in_tilewright == {"aten.mul.Tensor": 1, "aten.exp.default": 1}
    assert report.in_pytorch == {
        ("aten.erfinv.default", "not translated"): 1,
        ("aten.mul.Tensor", "dtype torch.complex64"): 1,
    }
    assert "aten.erfinv.default" in str(report)
    assert report.time_us is None


def test_the_printed_report_keeps_to_the_most_launched_kernels(compiled):
    function, inputs = compiled(lambda x: x * 2, dynamic=False), [torch.ones(n) for n in range(2, 42)]
    with record() as report:
        compiled(lambda inputs: [x * 2 for x in inputs])(inputs)
        for _ in range(2):
            function(inputs[-1])
    _, _, first, *others, rest, _ = str(report).splitlines()
    assert first.split()[0] == "3"
    assert "[41]" in first
    assert len(others) == 24
    assert "and 15 more" in rest


def test_arguments_that_no_kernel_takes_leave_only_their_operator_to_pytorch(compiled):
    def function(a):
        return (a + 1) @ a.T - 1

    a = torch.arange(6).reshape(2, 3)
    result, report = reported(compiled(function), a)
    assert_close(result, function(a))
    assert left_to_pytorch(report) == {"aten.mm.default"}


def test_a_loop_of_refused_operators_is_cut_once(compiled, monkeypatch):
    def function(x, exponent):
        for _ in range(10):
            x = x**exponent
        return x

    attempts = Mock(wraps=translation.trace_function)
    monkeypatch.setattr(translation, "trace_function", attempts)
    args = torch.tensor([-1, 2, 3]), torch.tensor([2, 0, 1])
    assert_close(compiled(function)(*args), function(*args))
    assert attempts.call_count == 1


def test_a_region_that_the_target_refuses_as_a_whole_is_left_to_pytorch(compiled, monkeypatch):
    def function(x):
        return x.T + 1

    def refuse_gaps(stages, program, schedule=Stages.schedule):
        if not all(buffer.layout.is_dense for buffer in program.buffers[:1]):
            raise tw.UnsupportedError("too many gaps")
        return schedule(stages, program)

    monkeypatch.setattr(Stages, "schedule", refuse_gaps)
    x = torch.randn(4, 6)[:, ::2]
    result, report = reported(compiled(function), x)
    assert_close(result, function(x))
    assert report.in_pytorch == {("aten.add.Tensor", "too many gaps"): 1}


def test_promotion_is_pytorchs(compiled):
    def function(half, integer, double):
        return half * double, integer / 2, integer + 0.5, half + integer, half > 0.1, integer * True

    half = torch.tensor([0.1, 0.25, -3], dtype=torch.bfloat16)
    args = half, torch.tensor([1, 2, 3]), torch.tensor(2.0, dtype=torch.float64)
    assert_close(compiled(function)(*args), function(*args))


def test_a_deliberate_cast_rounds(compiled):
    assert compiled(lambda x: x.half().float())(torch.tensor([2049.0])).item() == 2048


def test_sixteen_bit_values_are_rounded_before_they_become_whole(compiled):
    def function(x):
        y = x * 1.5
        return y.floor(), y.ceil(), y.trunc(), y.round(), y.long()

    x = torch.linspace(-100, 100, 500).bfloat16()
    assert_close(compiled(function)(x), function(x), rtol=0, atol=0)


def test_integers_take_a_fractional_factor_as_in_eager(compiled):
    x = torch.tensor([2, 3])
    assert compiled(lambda x: torch.addcmul(x, x, x, value=2.5))(x).tolist() == [10, 21]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.permute(3, 1, 0, 2)[1:, :, :, ::2],
        lambda x: x[:1, :, :1].expand(3, -1, 2, -1),
        lambda x: x[:0],
    ],
)
def test_results_have_eagers_strides(compiled, view):
    def function(x):
        return x * 2, (x + 1).transpose(1, 2), x.clone(memory_format=torch.contiguous_format)

    x = view(torch.randn(2, 3, 4, 5))
    assert_close(compiled(function)(x), function(x), check_stride=x.numel() > 0)


def test_channels_last_network(compiled):
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.GroupNorm(2, 8)
    model = torch.nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        result, report = reported(compiled(model), x)
        assert_close(result, model(x), check_stride=True)
    assert left_to_pytorch(report) == {"aten.convolution.default"}


@pytest.mark.parametrize("affine", [False, True])
@torch.no_grad()
def test_group_norm_keeps_channels_last_in_one_kernel(compiled, affine):
    norm = torch.nn.GroupNorm(2, 8, affine=affine)
    x = torch.randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    result, report = reported(compiled(norm), x)
    assert_close(result, norm(x), check_stride=True)
    assert len(report.kernels) == 1


def test_inputs_are_mutated_even_when_they_overlap(compiled):
    def function(a, b):
        a.mul_(2)
        a[1:] += b[:-1] * 3
        return a + b

    mine, theirs = torch.arange(8.0), torch.arange(8.0)
    assert_close(compiled(function)(mine[:6], mine[2:]), function(theirs[:6], theirs[2:]))
    assert_close(mine, theirs)


def test_results_alias_what_they_do_in_eager_and_nothing_else(compiled):
    def function(x):
        y = x + 1
        return x[1], y, y.T[1:], x + 1, x.clone()

    mine, theirs = torch.zeros(3, 4), torch.zeros(3, 4)
    results, expected = compiled(function)(mine), function(theirs)
    for number, pair in enumerate(zip(results, expected, strict=True)):
        for tensor in pair:
            tensor += 10**number
    assert_close((mine, results), (theirs, expected))


def test_results_outlive_the_next_call_and_threads_do_not_share_memory(compiled):
    def function(x, w):
        return (x @ w).softmax(-1) @ w.T

    run, w, inputs = compiled(function), torch.randn(16, 64), list(torch.randn(40, 32, 16))
    run(inputs[0], w)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: run(x, w), inputs)), [function(x, w) for x in inputs])


def test_new_sizes_need_no_new_machine_code(compiled):
    def function(x, weight):
        return F.layer_norm(x, (96,), weight).reshape(-1, 48).softmax(-1) / x.shape[0]

    run, weight = compiled(function, dynamic=True), torch.randn(96)
    run(torch.randn(20, 96), weight)
    before = tw.cache_info().compilations
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in range(21, 60):
            x = torch.randn(rows, 96)
            assert_close(run(x, weight), function(x, weight))
    assert tw.cache_info().compilations == before


def test_a_model_is_one_program_for_a_range_of_lengths(compiled, plans):
    layers = [torch.nn.LayerNorm(16), torch.nn.Softmax(1), torch.nn.GELU(), torch.nn.Softmax(2)]
    model = torch.nn.Sequential(*layers).requires_grad_(False)
    run = compiled(model)
    with record() as report:
        for length in range(20, 60):
            x = torch.randn(1, length, 16)
            assert_close(run(x), model(x))
    assert not report.in_pytorch
    assert len(plans) <= 4


def test_sizes_after_an_operator_of_pytorchs_bind_late_too(compiled, plans):
    def function(x):
        y = F.avg_pool1d(x, 3, 2).sort().values
        return (y / y.shape[-1]).softmax(-1)[..., 1:] + torch.arange(y.shape[-1] - 1)

    run = compiled(function, dynamic=True)
    for length in range(41, 120):
        x = torch.randn(1, 3, length)
        assert_close(run(x), function(x))
    assert len(plans) <= 4


def test_strides_that_tracing_got_wrong_are_planned_for(compiled):
    @torch.library.custom_op("tilewright_tests::transposed_copy", mutates_args=())
    def transposed_copy(x: torch.Tensor) -> torch.Tensor:
        return x.T.clone(memory_format=torch.contiguous_format).T

    transposed_copy.register_fake(torch.empty_like)
    run = compiled(lambda x: transposed_copy(x) * 2, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(5, 6)):
        assert_close(run(x), x * 2)


def test_a_fixed_tensor_is_checked_on_every_call(compiled):
    is_transposed = iter([False, False, True, False, True])

    @torch.library.custom_op("tilewright_tests::fickle_copy", mutates_args=())
    def fickle_copy(x: torch.Tensor) -> torch.Tensor:
        return x.T.clone(memory_format=torch.contiguous_format).T if next(is_transposed) else x.clone()

    fickle_copy.register_fake(torch.empty_like)
    run = compiled(lambda x: fickle_copy(x) * 2)
    for x in torch.randn(5, 3, 4):
        assert_close(run(x), x * 2)


def test_symbols_are_one_dimension_until_they_differ(compiled, plans):
    def grown(*caches):
        return [torch.cat([x, x[:1] * 2]) for x in caches]

    run = compiled(grown)
    for lengths in [(6, 6, 6), (7, 7, 7), (8, 8, 9), (9, 9, 9), (9, 8, 8), (7, 8, 9)]:
        caches = [torch.randn(n, 4) for n in lengths]
        for x in caches:
            torch._dynamo.mark_dynamic(x, 0)
        assert_close(run(*caches), grown(*caches))
    counts = [len(dims_of([x.layout for x in program.buffers])) for program in plans]
    assert counts == sorted(counts)
    assert set(counts) == {1, 2, 3}


def test_sizes_that_depend_on_data(compiled):
    def function(x):
        return (x[x > 0] * 2).sum() + x

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(function)
        for x in torch.randn(3, 10):
            assert_close(run(x), function(x))


def test_like_layers_share_their_plans(compiled):
    def layer():
        return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))

    with torch.no_grad():
        _, report = reported(compiled(torch.nn.Sequential(*(layer() for _ in range(5)))), torch.randn(4, 8))
    assert len(report.kernels) < 5 <= max(runs.calls for runs in report.kernels)


def test_an_intermediate_is_freed_after_its_last_use(compiled):
    seen = []

    @torch.library.custom_op("tilewright_tests::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        assert not any(earlier() for earlier in seen)
        seen.append(weakref.ref(x.untyped_storage()))
        return x.clone()

    watch.register_fake(torch.empty_like)
    compiled(lambda x: watch(watch(watch(x + 1) * 2) - 3))(torch.ones(4))
    assert len(seen) == 3


@pytest.mark.parametrize("scale", [1, 0.5])
def test_shared_heads_are_read_where_they_lie(compiled, scale):
    def scores(query, key):
        repeated = key[:, :, None].expand(2, 2, 3, 7, 16).reshape(2, 6, 7, 16)
        return query.transpose(1, 2) @ (repeated.mT if scale == 1 else repeated.mT * scale)

    args = torch.randn(2, 5, 6, 16), torch.randn(2, 2, 7, 16)
    result, report = reported(compiled(scores), *args)
    assert_close(result, scores(*args))
    *scaling, product = report.kernels
    assert product.work.endswith("batch [2, 2, 3]")
    assert [f"[{2 * 2 * 7 * 16}]" in runs.work for runs in scaling] == [True] * (scale != 1)


@pytest.mark.parametrize("kernel", ["MATH", "FLASH_ATTENTION"])
def test_a_fully_masked_row_attends_to_nothing(compiled, kernel):
    query, key, value = torch.randn(3, 1, 2, 4, 8)
    mask = torch.ones(4, 4, dtype=torch.bool).tril(-1)
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        result, report = reported(
            compiled(lambda *x: F.scaled_dot_product_attention(*x)), query, key, value, mask
        )
    assert_close(result, F.scaled_dot_product_attention(query, key, value, mask))
    assert not result[:, :, 0].any()
    assert not report.in_pytorch


def test_only_the_gradients_of_long_attention_go_to_pytorch(compiled, monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(x * 2, x, x, is_causal=True) + 1

    monkeypatch.setattr(eligibility, "MAX_SCORES", 1000)
    run = compiled(attend, dynamic=True)
    for length, left in [(9, 0), (40, 1), (10, 0)]:
        x = torch.randn(1, 2, length, 8, requires_grad=True)
        result, report = reported(run, x)
        assert_close(result, attend(x))
        assert not report.in_pytorch
        grads, report = reported(torch.autograd.grad, result, x, torch.ones_like(x))
        assert_close(grads, torch.autograd.grad(attend(x).sum(), x))
        assert report.in_pytorch.total() == left


@pytest.mark.parametrize("dynamic", [False, True])
def test_large_bfloat16_products_are_not_left_to_pytorch(compiled, dynamic):
    layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8)
    model, x = torch.nn.Sequential(*layers).bfloat16(), torch.randn(2, 20, 256).bfloat16()
    with torch.no_grad():
        result, report = reported(compiled(model, dynamic=dynamic), x)
        assert_close(result, model(x), rtol=0.02, atol=0.01)
    assert not report.in_pytorch


def test_a_gradient_with_no_memory_behind_it(compiled):
    x = torch.randn(5, requires_grad=True)
    compiled(lambda x: x * x)(x).sgn().sum().backward()
    assert_close(x.grad, torch.zeros(5))


def test_a_tensor_whose_memory_was_freed_is_refused(compiled):
    run, x = compiled(lambda x: x * 2), torch.ones(1000)
    run(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(tw.Error, match="no data in memory"):
        run(x)


def test_dropout_draws_eagers_random_numbers(compiled):
    def function(x):
        return F.dropout(x * 2, 0.5) + torch.rand_like(x)

    x, run = torch.ones(64), compiled(function)
    results = [(torch.manual_seed(1), f(x))[1] for f in (run, function)]
    assert_close(*results)


def test_floats_that_dynamo_makes_tensors_of_stay_in_the_region(compiled):
    needs_torch("makes tensors of floats")

    def function(x, scale):
        return (x * scale).tanh() + scale

    run, x = compiled(function, dynamic=True), torch.randn(5, 3)
    for scale in (0.5, 1.5):
        result, report = reported(run, x, scale)
        assert_close(result, function(x, scale))
        assert report.in_tilewright["prims.convert_element_type.default"]
        assert not report.in_pytorch


def test_a_size_that_is_not_integer_arithmetic_binds_late_too(compiled, plans):
    def function(x):
        return torch.arange(int(1.5 * x.shape[-1])) + x.sum()

    run = compiled(function, dynamic=True)
    for length in range(20, 40):
        x = torch.randn(1, 1, length)
        assert_close(run(x), function(x))
    assert len(plans) <= 4
