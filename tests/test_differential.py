"""Seeded random calls of every operator, judged by NumPy: bit for bit for copies, otherwise in float64.

The suite takes a sample. For a long run, or to repeat one seed:

    python tests/test_differential.py --target cpu --first 0 --count 100000

Each formula has its own few dtypes, and a call's arrays share one kind of layout. That bounds the number of
kernels, so a long run goes into cases and not into compiling.
"""

import argparse
import math
import random
import sys
import time
import traceback
from collections import Counter
from functools import partial

import numpy as np
import pytest
from copy_support import after_serial_copy, random_bytes, span, view_of
from program_support import program_case
from support import BFLOAT16, SEED, assert_close

import tilewright as tw

F16, F32, F64, I32 = map(np.dtype, (np.float16, np.float32, np.float64, np.int32))
EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130, 300)
GUARD_BYTES = 64
# What the manual says that an Ascend target refuses. Any other refusal is a failure.
DOCUMENTED_REFUSALS = ("float64", "no Ascend kernel for a division", "no Ascend kernel for a shift")


# Layouts


def random_shape(rng, ranks, most=1500, least=1):
    """Extents are 0 now and then, unless they must be at `least` 2."""
    shape = []
    for _ in range(rng.choice(ranks)):
        shape.append(rng.choice([n for n in EXTENTS if least <= n <= most // math.prod(shape)] or [least]))
    if shape and least == 1 and rng.random() < 0.02:
        shape[0] = 0
    rng.shuffle(shape)
    return tuple(shape)


def broadcastable(rng, shape):
    return tuple(rng.choice([1, n, n]) for n in shape[rng.choice([0, rng.randint(0, len(shape))]) :])


def random_strides(rng, shape, unit, kind):
    """`dense`; `padded` between rows; `any` that slices and permutes leave; or `overlapping`."""
    if kind == "overlapping":
        return tuple(unit * rng.choice([0, 1, 1, 2, 3, 4, 6, 9, 20, -1, -2, -5]) for _ in shape)
    order = rng.sample(range(len(shape)), len(shape)) if kind == "any" else range(len(shape))[::-1]
    strides, stride = [0] * len(shape), unit
    for position, axis in enumerate(order):
        is_free = kind == "any" or (kind == "padded" and position > 0)
        if is_free:
            stride = stride * rng.choice([1, 1, 1, 1, 2]) + rng.choice([0, 0, 0, unit])
        strides[axis] = -stride if is_free and rng.random() < 0.15 else stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


def span_of(shape, strides, unit):
    return span([max(extent, 1) for extent in shape], strides, unit)


class Operand:
    """A view amid random bytes, which may be those of another operand."""

    def __init__(self, rng, shape, dtype, kind, beside=None):
        strides = random_strides(rng, shape, dtype.itemsize, kind)
        self.overlaps_itself = kind == "overlapping"
        is_alike = beside is not None and (beside.view.shape, beside.view.dtype) == (shape, dtype)
        if is_alike and rng.random() < 0.5 and not beside.overlaps_itself:
            strides = beside.view.strides
        first, size = span_of(shape, strides, dtype.itemsize)
        if beside is not None and size <= beside.storage.size:
            self.storage = beside.storage
        else:
            self.storage = random_bytes(size + 2 * GUARD_BYTES, rng.getrandbits(32))
        start = rng.randint(0, self.storage.size - size)
        start -= start % dtype.itemsize if rng.random() < 0.9 else 0
        self.offset = start + first
        self.view = np.ndarray(shape, dtype, self.storage, self.offset, strides)


# Copies


def write_order(dst, src):
    """The nesting that docs/copies.md promises, slowest axis first."""

    def should_swap(x, y):
        for strides in (dst.strides, src.strides):
            if strides[x] and strides[y]:
                if abs(strides[x]) != abs(strides[y]):
                    return abs(strides[x]) > abs(strides[y])
                if dst.shape[x] > dst.shape[y]:
                    return True
        return None

    order = list(range(dst.ndim))[::-1]
    for later in range(1, dst.ndim):
        for earlier in reversed(range(later)):
            verdict = should_swap(order[earlier], order[later])
            if verdict is False:
                break
            if verdict:
                order[earlier], order[later], later = order[later], order[earlier], earlier
    return order[::-1]


def after_copy(dst_storage, dst, src_storage, src):
    if dst.size == 0:
        return dst_storage.copy()
    return after_serial_copy(dst_storage, dst, src_storage, src, write_order(dst, src))


def random_element(rng):
    return np.dtype(rng.choice(["u1", "f2", BFLOAT16, "f4", "f4", "i8", "c16", "S3"]))


def random_kind(rng):
    return rng.choice(["dense", "padded", "any", "any", "overlapping"])


def copy_case(rng, target):
    shape, dtype = random_shape(rng, range(6), 800), random_element(rng)
    dst = Operand(rng, shape, dtype, random_kind(rng))
    src_shape = rng.choice([shape, broadcastable(rng, shape)])
    src = Operand(rng, src_shape, dtype, random_kind(rng), rng.choice([None, dst]))
    # np.broadcast_to would also zero the strides of axes of extent 1, and those bear on the write order.
    added = len(shape) - len(src_shape)
    axes = zip(src_shape, shape[added:], src.view.strides, strict=True)
    strides = [0] * added + [stride if own == extent else 0 for own, extent, stride in axes]
    repeated = np.ndarray(shape, dtype, src.storage, src.offset, strides)
    expected = after_copy(dst.storage, dst.view, src.storage, repeated)
    assert tw.copy(dst.view, src.view, target=target) is dst.view
    assert dst.storage.tobytes() == expected.tobytes()


def view_copy_case(rng, target):
    shape, dtype = random_shape(rng, range(1, 5), 800), random_element(rng)
    strides = [random_strides(rng, shape, 1, random_kind(rng)) for _ in range(2)]
    size = max(span_of(shape, own, 1)[1] for own in strides) + rng.randrange(20)
    dst, src, out = (random_bytes(size * dtype.itemsize, rng.getrandbits(32)) for _ in range(3))
    src = rng.choice([src, src, dst])
    out = rng.choice([None, None, out, src])
    arguments, views = [], []
    for storage, own in zip((dst, src), strides, strict=True):
        first, reach = span_of(shape, own, 1)
        start = rng.randint(0, size - reach)
        arguments += [storage.view(dtype), shape, own, start + first]
        in_bytes = [stride * dtype.itemsize for stride in own]
        views.append(all(shape) and view_of(storage, shape, in_bytes, dtype.itemsize, start * dtype.itemsize))
    before = dst.tobytes()
    expected = after_copy(dst, views[0], src, views[1]).tobytes() if all(shape) else before
    options = {"out": None if out is None else out.view(dtype), "device_metadata": rng.random() < 0.2}
    assert tw.view_copy(*arguments, **options, target=target).tobytes() == expected
    assert dst.tobytes() == (expected if out is None or out is dst else before)


def materialise_case(name, rng, target):
    shape = random_shape(rng, range(5), 1500 if name != "tile" else 100)
    own = broadcastable(rng, shape) if name == "broadcast_to" else shape
    x = Operand(rng, own, random_element(rng), random_kind(rng))
    reps = [rng.choice([1, 1, 2, 3, 5]) for _ in range(rng.randint(1, 3))]
    arguments = {"broadcast_to": (shape,), "tile": (reps,), "contiguous": ()}[name]
    bits = x.view.view(f"V{x.view.itemsize}")
    expected = np.array(getattr(np, name, np.asarray)(bits, *arguments))
    call = partial(getattr(tw, name), x.view, *arguments, target=target)
    result = with_out(rng, call, expected.shape, x.view.dtype, "any", x)
    assert (result.dtype, result.shape) == (x.view.dtype, expected.shape)
    assert result.tobytes() == expected.tobytes()


def with_out(rng, call, shape, dtype, kind, first):
    """Call, at times with an `out` that may meet the `first` input. The bytes around it must stay."""
    if rng.random() < 0.6:
        return call()
    out = Operand(rng, shape, dtype, kind, rng.choice([None, first]))
    if (shape, dtype) == (first.view.shape, first.view.dtype) and kind != "any" and rng.random() < 0.3:
        out = out if first.overlaps_itself else first
    expected = out.storage.copy()
    results = call(out=out.view)
    assert (results[0] if isinstance(results, tuple) else results) is out.view
    np.ndarray(shape, dtype, expected, out.offset, out.view.strides)[...] = out.view
    assert out.storage.tobytes() == expected.tobytes()
    return results


# Arithmetic


def numbers(rng, shape, dtype, kind="dense"):
    """Multiples of 1/64 up to 2, so that no case is ill-conditioned, with a rare NaN or infinity."""
    values = np.random.default_rng(rng.getrandbits(32)).integers(-128, 129, shape)
    operand = Operand(rng, shape, dtype, kind)
    operand.view[...] = values > 0 if dtype.kind == "b" else values if dtype == I32 else values / 64
    if dtype.kind not in "bi" and operand.view.size and rng.random() < 0.03:
        operand.view[tuple(map(rng.randrange, shape))] = rng.choice([np.nan, np.inf, -np.inf])
    return operand


def judge(rng, call, reference, operands, dtype, kind):
    """`dtype` is that of the first result."""
    views = [operand.view for operand in operands]
    expected = reference(*(view.copy() if view.dtype.kind in "bi" else view.astype(F64) for view in views))
    expected = expected if isinstance(expected, tuple) else (expected,)
    results = with_out(rng, partial(call, *views), expected[0].shape, dtype, kind, operands[0])
    results = results if isinstance(results, tuple) else (results,)
    assert results[0].dtype == dtype
    for result, wanted in zip(results, expected, strict=True):
        if wanted.dtype == F64:
            assert_close(result, wanted)
        else:
            np.testing.assert_array_equal(result, wanted, strict=True)


def matmul_case(rng, target):
    batch = random_shape(rng, (0, 0, 1, 2, 3), 12)
    m, n, k = random_shape(rng, (3,), rng.choice([100, 5000, 40_000]))
    a_shape = (k,) if rng.random() < 0.1 else (*broadcastable(rng, batch), m, k)
    b_shape = (k,) if rng.random() < 0.1 else (*broadcastable(rng, batch), k, n)
    result_shape = np.broadcast_shapes(a_shape[:-2], b_shape[:-2]) + a_shape[-2:-1] + b_shape[1:][-1:]
    shapes = [a_shape, b_shape, broadcastable(rng, result_shape)][: rng.choice([2, 2, 3])]
    *dtypes, result = rng.choice([*([x] * 4 for x in (F32, F32, F16, BFLOAT16, F64)), [F16, F32, F16, F32]])
    operands = [
        numbers(rng, shape, dtype, rng.choice(["dense", random_kind(rng)]))
        for shape, dtype in zip(shapes, dtypes, strict=False)
    ]

    def reference(a, b, bias=0):
        return np.asarray(a @ b + bias)

    judge(rng, partial(tw.matmul, target=target), reference, operands, result, rng.choice(["dense", "any"]))


def spread(parameter, x, axis):
    return parameter.reshape([extent if i in axis else 1 for i, extent in enumerate(x.shape)])


def layer_norm(x, weight, bias, axis, eps, return_stats):
    mean, var = x.mean(axis, keepdims=True), x.var(axis, keepdims=True)
    rstd = 1 / np.sqrt(var + eps)
    y = (x - mean) * rstd * spread(weight, x, axis) + spread(bias, x, axis)
    return (y, mean, var, rstd) if return_stats else y


def rms_norm(x, weight, axis, eps):
    return x / np.sqrt(np.mean(x * x, axis, keepdims=True) + eps) * spread(weight, x, axis)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax(x, axis):
    return np.exp(log_softmax(x, axis))


NORMS = {  # the reference, how many parameters it has, and its dtypes
    "layer_norm": (layer_norm, 2, (F32, BFLOAT16)),
    "rms_norm": (rms_norm, 1, (F32, F16)),
    "softmax": (softmax, 0, (F32, F16)),
    "log_softmax": (log_softmax, 0, (F32, F64)),
}


def norm_case(name, rng, target):
    reference, parameters, dtypes = NORMS[name]
    shape, dtype = random_shape(rng, (1, 2, 2, 3, 3, 4), 4000, least=2), rng.choice(dtypes)
    axis = tuple(sorted(rng.sample(range(len(shape)), min(len(shape), rng.choice([1, 1, 2])))))
    options = {"axis": axis} | ({"eps": rng.choice([1e-5, 1e-3])} if parameters else {})
    options |= {"return_stats": dtype == F32} if name == "layer_norm" else {}
    kind = rng.choice(["dense", "padded", "any" if parameters < 2 else "dense"])
    operands = [numbers(rng, shape, dtype, kind)]
    operands += [numbers(rng, tuple(shape[i] for i in axis), dtype) for _ in range(parameters)]
    call = partial(getattr(tw, name), **options, target=target)
    judge(rng, call, partial(reference, **options), operands, dtype, "dense" if kind == "any" else kind)


ELEMENTWISE = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, [F64]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def elementwise_case(rng, target):
    name, dtype = rng.choice([("rsqrt", BFLOAT16), ("erf", F32), ("sigmoid", F16)])
    operands = [numbers(rng, random_shape(rng, range(4)), dtype, random_kind(rng))]
    judge(rng, partial(getattr(tw, name), target=target), ELEMENTWISE[name], operands, dtype, "dense")


def add_rms_norm(x, residual, weight, scalar):
    h = x + residual
    return h / np.sqrt(np.mean(h * h, -1, keepdims=True) + scalar) * (1 + weight), h


def group_norm(x, weight, scalar):
    groups = x.reshape(len(x), 2, -1)
    y = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + scalar)
    return y.reshape(x.shape) * weight[:, None]


def masked_softmax(x, mask, scalar):
    scores = np.where(mask, x * scalar, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gated_gelu(x, scalar):
    gate, up = np.split(x, 2, 1)
    return scalar * gate * (1 + np.tanh(0.7978845608 * (gate + 0.044715 * gate**3))) * up


def rotary(x, cos, sin, scalar):
    half = x.shape[1] // 2
    return x * cos + np.concatenate([-x[:, half:], x[:, :half]], 1) * sin * scalar


def statistics(x, scalar):
    return x.sum((0, 2)) * scalar, x.min(1), (x > scalar).any(-1)


def attention(q, k, scalar):
    weights = np.exp(np.tanh(q @ k.mT * scalar))
    return weights / weights.sum(-1, keepdims=True) @ np.abs(k)


def integers(x, y, scalar):
    return np.where(x > scalar, x // y, x % 7), (x * y).sum(-1)


FUSED = {  # the dtype, and for each array the axes that it has of [a, b, c], where b is even
    add_rms_norm: (F32, "abc", "abc", "c"),
    group_norm: (F32, "abc", "b"),
    masked_softmax: (F16, "abc", "bc"),
    gated_gelu: (BFLOAT16, "abc"),
    rotary: (F32, "abc", "bc", "bc"),
    statistics: (F32, "abc"),
    attention: (F32, "abc", "bc"),
    integers: (I32, "abc", "c"),
}


def fused_case(rng, target):
    function = rng.choice(list(FUSED))
    dtype, *signatures = FUSED[function]
    a, b, c = random_shape(rng, (3,), 1200 if function is not attention else 200, least=2)
    extents, kind = {"a": a, "b": 2 * b, "c": c}, rng.choice(["dense", "padded"])
    dtypes = [dtype, np.dtype(bool) if function is masked_softmax else dtype, dtype]
    operands = [
        numbers(rng, tuple(map(extents.get, axes)), own, kind)
        for axes, own in zip(signatures, dtypes, strict=False)
    ]
    scalar, disable = (
        rng.choice([0.125, 0.5]),
        rng.choice([(), ("input_cache", "broadcast_cse", "vf_fusion")]),
    )
    call = partial(tw.fuse(function, target=target, disable=disable), scalar=scalar)
    judge(rng, call, partial(function, scalar=scalar), operands, dtype, "dense")


CASES = [
    *[("copy", copy_case)] * 5,
    *[("view_copy", view_copy_case)] * 4,
    *[(name, partial(materialise_case, name)) for name in ("broadcast_to", "tile", "contiguous") * 2],
    *[("matmul", matmul_case)] * 5,
    *[(name, partial(norm_case, name)) for name in NORMS],
    ("elementwise", elementwise_case),
    *[("fuse", fused_case)] * 2,
    *[("program", program_case)] * 3,
]


def run_case(seed, target, only=None):
    """The outcome's name. A wrong result or an undocumented refusal raises."""
    name, case = (only, dict(CASES)[only]) if only else CASES[seed % len(CASES)]
    if name == "program" and target != "cpu":  # they index, in float64
        name, case = "fuse", fused_case
    try:
        with np.errstate(all="ignore"):
            case(random.Random(seed), target)
    except tw.UnsupportedError as refusal:
        reasons = ["as documented"] if target == "cpu" else DOCUMENTED_REFUSALS
        if not any(reason in str(refusal) for reason in reasons):
            raise
        return "refused"
    return name


@pytest.mark.parametrize(("target", "rounds"), [("cpu", 2), ("ascend950", 1), ("ascend910b", 1)])
def test_a_sample_agrees_with_numpy(target, rounds):
    count = rounds * len(CASES)
    outcomes = Counter(run_case(seed, target) for seed in range(SEED * count, (SEED + 1) * count))
    assert outcomes["refused"] < outcomes.total() / 4


def test_a_sample_of_programs_agrees_with_numpy():
    outcomes = Counter(run_case(seed, "cpu", "program") for seed in range(SEED * 150, (SEED + 1) * 150))
    assert outcomes["refused"] < outcomes.total() / 10


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--only", choices=dict(CASES), help="the one kind of case to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after this long")
    options = parser.parse_args()
    outcomes, deadline = Counter(), time.monotonic() + options.seconds
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() > deadline:
            break
        try:
            outcomes[run_case(seed, options.target, options.only)] += 1
        except Exception:
            outcomes["failed"] += 1
            print(f"seed {seed}: {traceback.format_exc(-2)}", file=sys.stderr)
    print(f"{outcomes.total()} cases from seed {options.first} on {options.target}: {dict(outcomes)}")
    return bool(outcomes["failed"])


if __name__ == "__main__":
    sys.exit(main())
