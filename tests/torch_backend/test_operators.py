"""Each translated ATen operator against eager PyTorch, on PyTorch's own samples.

A sample runs eagerly, forward and backward, and each call that it makes to an operator of ours is repeated
in a graph. By default each operator takes one call, and two more for each of its settings.
TILEWRIGHT_EXHAUSTIVE=1 takes them all, in every dtype.
"""

import itertools
import math
import operator
import random
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from support import SEED, TOLERANCES, exhaustive_only
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright.torch_backend import record
from tilewright.torch_backend.caching import StoredGraph
from tilewright.torch_backend.eligibility import DTYPES, WRITE
from tilewright.torch_backend.execution import CompiledGraph, Settings
from tilewright.torch_backend.listing import graph_of, listing_of
from tilewright.torch_backend.rules import RULES

aten = torch.ops.aten

# test_writes.py covers the write, and test_graphs.py the one operator that is not of ATen.
OPERATORS = [op for op in RULES if op is not WRITE and op.namespace == "aten"]
# The OpInfos of our operators, and those that lead to an operator of another name.
NAMES = frozenset(op.overloadpacket.__name__ for op in RULES) | {
    *("to", "contiguous", "reshape", "narrow", "index_put", "tile", "T", "__getitem__"),
    *("__rsub__", "__rpow__", "threshold", "matmul", "scaled_dot_product_attention"),
    *("softmax", "log_softmax", "torch.ops.aten._safe_softmax.default"),
    *("layer_norm", "group_norm", "batch_norm", "pad", "linalg.vector_norm", "zero_"),
    *("embedding_bag", "nll_loss"),
}
BITWISE_NAMES = frozenset(name for name in NAMES if name.startswith("bitwise") or "shift" in name)
POINTWISE = [op for op in OPERATORS if torch.Tag.pointwise in op.tags]
SHIFTS = {aten.bitwise_left_shift: aten.__lshift__, aten.bitwise_right_shift: aten.__rshift__}
BAGS = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
WITH_A_NUMBER = (
    *(aten.sub, aten.rsub, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor),
)


def first_number(tensor):
    return tensor.flatten()[0].item()


def related_calls(op, args):
    """Calls, on the same data, of operators that graphs contain and that no sample reaches in eager mode."""
    packet = op.overloadpacket
    if op in (aten.clamp.Tensor, aten.clamp_max.Tensor) and all(x.numel() for x in tensors_in(args)):
        if args[0].dtype != torch.bool:  # which eager clamps only by a tensor
            yield packet.default, (args[0], *tree_map_only(torch.Tensor, first_number, args[1:]))
    elif op is aten.pow.Tensor_Tensor and args[0].numel():
        yield packet.Scalar, (first_number(args[0]), args[1])
    elif packet in WITH_A_NUMBER and op is packet.Tensor and torch.as_tensor(args[1]).numel():
        yield packet.Scalar, (args[0], first_number(torch.as_tensor(args[1])))
    elif op is aten.copy_.default:
        yield aten.copy.default, args
    elif op is aten.fill_.Scalar:
        yield aten.fill.Scalar, args
        yield aten.fill.Tensor, (args[0], torch.tensor(args[1]))
    elif packet in SHIFTS and op is packet.Tensor and args[1].numel():
        yield from (
            (x, (args[0], first_number(args[1]))) for x in (packet.Tensor_Scalar, SHIFTS[packet].Scalar)
        )
        yield SHIFTS[packet].Tensor, args
    elif op is aten.index_put_.default:
        yield aten.index_put.default, args
    elif op is aten.index.Tensor and all(x is None or x.dtype == torch.int64 for x in args[1]):
        yield aten._unsafe_index.Tensor, args
    elif op is aten.arange.start_step and 0 <= args[0] < args[1]:
        yield from ((aten.arange.start, args[:2]), (aten.arange.default, args[1:2]))
    elif op is aten.slice.Tensor and len(args) == 4 and 0 <= (args[2] or 0) < args[0].shape[args[1]]:
        yield aten.narrow.default, (*args[:2], args[2] or 0, op(*args).shape[args[1]])
    elif op is aten.abs.default and args[0].dtype == torch.float32:
        yield aten.view.dtype, (args[0], torch.int32)
    elif op is aten._embedding_bag.default:
        yield aten._embedding_bag_forward_only.default, args
    elif op is aten.zero_.default:
        yield aten.zero.default, args
    elif op is aten.native_batch_norm.default and not args[5]:
        yield aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:])
    elif op is aten.clone.default:
        yield aten.lift_fresh_copy.default, args
    elif op is aten.detach.default:
        yield aten.alias.default, args
    elif op is aten.threshold_backward.default:
        yield aten.native_dropout_backward.default, (args[0], args[1] > 0, 1.25)


class Collector(TorchDispatchMode):
    """Keeps the distinct calls of each translated operator."""

    def __init__(self):
        super().__init__()
        self.calls = defaultdict(dict)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for call in [(op, args, kwargs or {}), *((*call, {}) for call in related_calls(op, args))]:
            if call[0] in OPERATORS and all(x.layout is torch.strided for x in tensors_in(call)):
                signature = tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), call)
                self.calls[call[0]].setdefault(
                    repr(signature), tree_map_only(torch.Tensor, torch.detach, call)
                )
        return result


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def results_of(op, args, kwargs):
    """Eager's. An embedding bag's others are private to PyTorch."""
    results = op(*args, **kwargs)
    return results[:1] if op in BAGS else results


def is_telling(call):
    return all(x.numel() > 1 for x in tensors_in(call)[:1])


def a_few(info, samples):
    """Some that hold data, or all if only rare ones reach an overload of ours."""
    if info.name in ("any", "all", "nn.functional.scaled_dot_product_attention", "nn.functional.pad"):
        return samples
    samples = list(itertools.islice(samples, 24))
    random.Random(0).shuffle(samples)
    return sorted(samples, key=lambda sample: not is_telling(sample.input))[:3]


def differentiate(results):
    if results := [x for x in tensors_in(results) if x.requires_grad]:
        torch.autograd.backward(results, [torch.randn_like(x) for x in results])


@cache
def sample_calls(dtype, names=NAMES, *, every=False):
    collector = Collector()
    for info in op_db:
        if info.name.removeprefix("nn.functional.") not in names or not info.supports_dtype(dtype, "cpu"):
            continue
        differentiates = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        samples = info.sample_inputs("cpu", dtype, requires_grad=differentiates and dtype.is_floating_point)
        for sample in samples if every else a_few(info, samples):
            # A few samples are of errors, or lack a derivative.
            with collector, warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                differentiate(info(sample.input, *sample.args, **sample.kwargs))
    return collector.calls


def run_compiled(calls):
    """Each call's results. Views are copied, or else they would be left to PyTorch."""
    graph, inputs = fx.Graph(), []

    def node(made, value):
        made.meta["val"] = value
        return made

    def placeholder(tensor):
        inputs.append(tensor)
        return node(graph.placeholder(f"x{len(inputs)}"), tensor)

    def add_call(op, args, kwargs):
        expected = results_of(op, args, kwargs)
        call = node(
            graph.call_function(op, *tree_map_only(torch.Tensor, placeholder, (args, kwargs))), expected
        )
        results = [call]
        if isinstance(expected, list | tuple):
            wanted = [(i, x) for i, x in enumerate(expected) if x is not None]
            results = [node(graph.call_function(operator.getitem, (call, i)), x) for i, x in wanted]
        return [node(graph.call_function(aten.clone.default, (x,)), x.meta["val"].clone()) for x in results]

    graph.output([add_call(*call) for call in calls])
    with record() as report:
        return CompiledGraph({}, graph_of(listing_of(graph)), Settings())(inputs), not report.in_pytorch


def is_close(actual, expected):
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = TOLERANCES[str(actual.dtype).removeprefix("torch.")]
    finite = expected.double().nan_to_num(0, 0, 0)
    # Where a result is all cancellation, its own size says nothing of the rounding that went into it.
    scale = max(float(finite.square().mean().sqrt().nan_to_num(0)), 0.1)
    return torch.allclose(actual.double(), expected.double(), tolerance, tolerance * scale, equal_nan=True)


def in_float64(op, args, kwargs):
    def widen(x):
        is_tensor = isinstance(x, torch.Tensor)
        return (x.double() if is_tensor else torch.float64) if getattr(x, "dtype", x).is_floating_point else x

    args, kwargs = tree_map_only((torch.Tensor, torch.dtype), widen, (args, kwargs))
    results = tensors_in(results_of(op, args, kwargs))
    if op is aten.native_layer_norm_backward.default and math.prod(args[2]) == 1 and args[-1][0]:
        results[0].zero_()  # a row of one has no gradient, and eager gives its rounding error times rstd
    return results


def check(*calls):
    """Whether they ran as kernels. Each agrees with eager, or with eager in float64 where those differ."""
    results, were_ours = run_compiled(calls)
    for (op, args, kwargs), tensors in zip(calls, results, strict=True):
        expected = tensors_in(results_of(op, args, kwargs))
        for position, (actual, wanted) in enumerate(zip(tensors, expected, strict=True)):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), op
            assert is_close(actual, wanted) or is_close(actual, in_float64(op, args, kwargs)[position]), (
                f"result {position} of {op}{args} {kwargs} is {actual}, not {wanted}"
            )
    return were_ours


def calls_of(op):
    """The telling ones come first."""
    is_bitwise = op.overloadpacket.__name__ in BITWISE_NAMES
    by_operator = sample_calls(torch.int32, BITWISE_NAMES) if is_bitwise else sample_calls(torch.float32)
    calls = list(by_operator[op].values())
    random.Random(SEED).shuffle(calls)
    return sorted(calls, key=lambda call: not is_telling(call))


@pytest.mark.parametrize("op", [op for op in OPERATORS if op not in POINTWISE], ids=str)
def test_one_sample(op):
    assert any(map(check, calls_of(op))), "none ran as a kernel"


def test_a_mask_whose_count_is_known_is_still_left_to_pytorch():
    assert not check((aten.index.Tensor, (torch.randn(3, 4), [torch.tensor([True, False, True])]), {}))


def test_one_sample_of_each_pointwise_operator():
    """In one graph, those of like shape fuse, which saves most of the compilations."""
    assert check(*(calls_of(op)[0] for op in POINTWISE))


@pytest.mark.parametrize("op", OPERATORS, ids=str)
def test_one_sample_with_symbolic_sizes(op):
    _, args, kwargs = call = next(filter(check, calls_of(op)))
    tensors = [x.clone() for x in tensors_in(call)]

    def copied_results(*inputs):
        supply = iter(inputs)
        given = tree_map_only(torch.Tensor, lambda _: next(supply), (args, kwargs))
        return [x.clone() for x in tensors_in(results_of(op, *given))]

    module = make_fx(copied_results, tracing_mode="symbolic")(*tensors)
    with record() as report:
        results = StoredGraph(module, Settings())(tensors.copy())
    assert all(map(is_close, results, run_compiled([call])[0][0]))
    assert not report.in_pytorch


def at_the_edges(call):
    """The call on every pair of the values at which functions have ties, kinks and poles."""
    edges = torch.tensor([0, 0.5, -0.5, 1, -1, 2.5, 3, -3, 30, -30, math.inf, -math.inf, math.nan])
    grid = itertools.cycle(torch.cartesian_prod(edges, edges).T.contiguous())

    def replaced(x):
        if isinstance(x, torch.Tensor):
            values = next(grid)
            return values if x.is_floating_point() else values.nan_to_num(0, 0, 0).to(x.dtype)
        return 0.5 if type(x) is float else x

    op, args, kwargs = call
    return op, tuple(map(replaced, args)), kwargs


def test_pointwise_operators_at_the_edges():
    assert check(*(at_the_edges(calls_of(op)[0]) for op in POINTWISE))


# Arguments on which no value depends. Those of the first line only decide whether an operator is ours.
NO_EFFECT = {
    *("layout", "device", "pin_memory"),
    *("memory_format", "non_blocking", "implicit", "momentum"),
    *("sparse", "sparse_grad"),  # which only say how the gradient is stored
    *("half_to_float", "dropout_p"),  # which the CPU takes only as False and 0
}
FOR_THE_GRADIENT = {
    aten.embedding.default: {"padding_idx", "scale_grad_by_freq"},
    **{op: {"scale_grad_by_freq"} for op in BAGS},
}
TRIAL_VALUES = {
    "number": [0.75, -0.5, 3],
    "float": [0.75, 3.0],
    "int": [1, 0, 2],
    "bool": [True, False],
    "List[int]": [[0], [1]],
    "str": ["tanh", "floor"],
    "ScalarType": [torch.float64],
}


def type_of(argument):
    return str(
        getattr(argument.real_type, "getElementType", str)() if is_optional(argument) else argument.real_type
    )


def is_optional(argument):
    return isinstance(argument.type, torch.OptionalType)


def settings_of(op):
    """The arguments that a rule could ignore unnoticed: the optional ones, and numbers and flags."""
    return [
        x
        for x in op._schema.arguments
        if x.has_default_value() or is_optional(x) or type_of(x) in ("number", "float", "bool")
        if x.name not in NO_EFFECT and x.name not in FOR_THE_GRADIENT.get(op, ())
    ]


def with_setting(call, name, value):
    """The call with one argument changed. As in a traced graph, defaults are left out where they can be."""
    op, args, kwargs = call
    parameters = op._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs | {name: value}
    values = {x.name: given.get(x.name, x.default_value) for x in parameters}
    needed = [
        x for x in parameters if not x.has_default_value() or repr(values[x.name]) != repr(x.default_value)
    ]
    count = max((i + 1 for i, x in enumerate(parameters) if x in needed and not x.kwarg_only), default=0)
    return op, tuple(values.values())[:count], {x.name: values[x.name] for x in needed if x.kwarg_only}


def outcome(call):
    op, args, kwargs = call
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError, IndexError, ValueError):
        return tensors_in(results_of(op, args, kwargs))


def differ(first, second):
    """Whether two outcomes are too far apart for one answer to pass as both."""
    return [(x.shape, x.dtype) for x in first] != [(x.shape, x.dtype) for x in second] or not all(
        torch.allclose(x.double(), y.double(), 1e-4, 1e-4, equal_nan=True)
        for x, y in zip(first, second, strict=True)
    )


@cache
def own_calls():
    """Calls in which a setting tells, where it does in none of PyTorch's samples."""
    torch.manual_seed(0)
    x, (query, key, value) = (torch.randn(size, requires_grad=True) for size in ((6, 6), (3, 1, 2, 6, 8)))
    at = torch.tensor([0, 1, 5, 1, 2, 3])
    with Collector() as collector:
        differentiate([F.gelu(3 * x), x.clamp_min(0), x.round() != x.new_ones(())])
        differentiate([F.layer_norm(x, (6,), torch.rand(6)), x.slice_scatter(x[:, :2], 1, 2, 4)])
        differentiate([x.slice_scatter(x[:3], step=2), torch.linalg.vector_norm(x, dim=1)])
        differentiate([F.nll_loss(x, at, torch.rand(6)), F.embedding_bag(at, x, torch.tensor([0, 2, 6]))])
        differentiate(F.scaled_dot_product_attention(query, key, value, x.detach()))
    return collector.calls


def telling_calls(op, argument):
    """Calls of which one must go wrong if the rule ignores this argument.

    They are a pair that differs in it alone, or one call that eager would refuse without it.
    """
    plain = [argument.default_value] if argument.has_default_value() or is_optional(argument) else []
    for call in [*own_calls()[op].values(), *calls_of(op)]:
        base = with_setting(call, argument.name, *plain) if plain else call
        if (expected := outcome(base)) is None:
            yield [call]
            continue
        trials = [with_setting(call, argument.name, x) for x in TRIAL_VALUES.get(type_of(argument), [])]
        for other in [call, *trials]:
            if (result := outcome(other)) is not None and differ(result, expected):
                yield [base, other]


@pytest.mark.parametrize("op", [op for op in OPERATORS if settings_of(op)], ids=str)
def test_every_setting(op):
    for argument in settings_of(op):
        assert any(check(*calls) for calls in telling_calls(op, argument)), f"no call shows {argument.name}"


@exhaustive_only
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_sample(dtype):
    were_ours = [check(call) for calls in sample_calls(dtype, every=True).values() for call in calls.values()]
    assert sum(were_ours) > 0.9 * len(were_ours)
