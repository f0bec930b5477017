"""A user's own function as a CANN operator, and the PyTorch binding. test_designs.py has the four designs."""

import importlib
import os
import sys
from pathlib import Path

import host_model
import numpy as np
import pytest
import stand_in
import torch
from host_model import packages
from stand_in import on_an_npu
from support import assert_close, random_floats, sample

import tilewright as tw

ROWS = tw.dim("rows", min=2, max=64)
on_a_chip = pytest.mark.parametrize("target", sample(["ascend950", "ascend910b"], 1))


def scaled_norm(x, gain, eps, decay):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * gain * (1 - decay)


def norm_plan(dtype="float32", target="ascend950", rows=ROWS):
    x, gain = tw.spec((rows, 48), dtype), tw.spec(48, dtype)
    return tw.plan(tw.fuse(scaled_norm), x, gain, 1e-6, decay=0.25, target=target).with_ranges(1)


@on_a_chip
def test_a_formula_serves_its_dtypes_batches_and_attributes(target, tmp_path):
    call = random_floats((5, 48), "f4"), random_floats(48, "f4"), 1e-6
    others = [norm_plan("float16", target), norm_plan("float32", target, rows=1)]
    norm_plan("float32", target).export(tmp_path, call, form="operator", others=others, inner_axes=1)
    assert host_model.run(packages.build_example(tmp_path)).returncode == 0
    # `decay` is computed with in Python, and keeps its planned value.
    assert (
        "(const aclTensor* x, const aclTensor* gain, double eps, const aclTensor* y, "
        in packages.aclnn_header_and_source(tmp_path)[0]
    )
    with packages.serving(tmp_path) as op:
        for batch, dtype, eps in [
            ((2,), "f4", 0.5),
            ((3, 1, 7), "f4", 2.0),
            ((64,), "f2", 1e-3),
            ((), "f4", 1.0),
        ]:
            x, gain = random_floats((*batch, 48), dtype), random_floats(48, dtype, 1)
            (y,) = op(x, gain, eps).outputs
            assert_close(y, scaled_norm(x.astype("f8"), gain.astype("f8"), eps, 0.25))
        x = np.ones((65, 48), "f4")
        for arrays in [
            (x, x[0]),
            (x[:4, 1:], x[0, 1:]),
            (x[:4], x[:4]),
            (x[:4], x[0].astype("f2")),
            (x[:1].astype("f2"), x[0].astype("f2")),
        ]:
            assert op(*arrays, 1.0) is None


@on_a_chip
def test_fixed_sizes_constants_and_writes_in_place(target, tmp_path):
    table = random_floats(40, "f4", 1)

    def step(state, x):
        state += x * table

    state, x = random_floats((2, 3, 40), "f4")
    tw.plan(tw.fuse(step), state, x, target=target).export(tmp_path, form="operator")
    with packages.serving(tmp_path) as op:
        assert_close(*op(state, x).outputs, state.astype("f8") + x * table)
        assert op(state[:2], x[:2]) is None
        assert op(state[None], x[None]) is None


def test_no_name_breaks_a_package(tmp_path):
    def f(workspace, X, x, launch, shape, lambda_, 权重):
        return workspace + X + x + launch + 权重 * shape + lambda_

    n = tw.dim("call", min=9, max=16)
    specs = [*[tw.spec(n, "float32")] * 4, 2.0, 3.0, tw.spec(n, "float32")]
    tw.plan(tw.fuse(f), *specs, target="ascend950").export(tmp_path, form="operator", name="a b 3d")
    assert packages.name_of(tmp_path) == "ab3d_custom"
    compile((tmp_path / "ab3d_custom.py").read_text(), "binding", "exec")
    with packages.serving(tmp_path) as op:
        assert op(*[np.ones(10, "f4")] * 5, 5.0, 7.0).outputs[0].tolist() == [16] * 10


def fused(function, *shapes, **options):
    return tw.plan(tw.fuse(function), *(tw.spec(x, "float32") for x in shapes), target="ascend950", **options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (
            lambda: fused(lambda x: (x - x.mean(0)).max(1), (8, 64)),
            {},
            "an operator is one launch, and this plan has 2",
        ),
        (
            lambda: tw.plan(tw.contiguous, np.ones((8, 8), "f4").T, target="ascend950"),
            {},
            "tensors are dense",
        ),
        (lambda: tw.plan(tw.contiguous, np.ones(8, "f4")), {}, "writes Ascend C"),
        (lambda: fused(lambda x: x.sum(0), (8, 64)), {"inner_axes": 1}, r"the result \[64\] does not start"),
        (norm_plan, {"inner_axes": 2}, "more axes than the shapes"),
        (norm_plan, {"inner_axes": (1, 1, 1)}, "or 2 of them"),
        (norm_plan, {"form": "wheel"}, 'form must be "project" or "operator"'),
        (norm_plan, {"form": "project", "inner_axes": 1}, "a project holds one plan"),
        (norm_plan, {"others": [3]}, "a list of plans"),
        (norm_plan, {"others": lambda: [norm_plan(target="ascend910b")]}, "for one chip"),
        (norm_plan, {"others": lambda: [fused(np.negative, 8)]}, "the same arguments"),
    ],
)
def test_what_cannot_be_an_operator_is_refused_before_anything_is_written(make, options, message, tmp_path):
    options = {"form": "operator"} | {name: x() if callable(x) else x for name, x in options.items()}
    with pytest.raises(tw.Error, match=message):
        make().export(tmp_path, **options)
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def torch_npu(tmp_path_factory):
    with stand_in.machine(tmp_path_factory.mktemp("npu")) as call:
        yield call


def binding(package):
    os.environ["ASCEND_CUSTOM_OPP_PATH"] = str(packages.install(package, Path(os.environ["STAND_IN_MODEL"])))
    sys.path.append(str(package))
    name = packages.name_of(package)
    return getattr(importlib.import_module(name), name)


@on_an_npu
def test_the_binding_runs_in_order_with_pytorchs_operators(torch_npu, tmp_path):
    op = binding(norm_plan().export(tmp_path, form="operator", inner_axes=1))
    x, gain = random_floats((2, 48, 5), "f4"), random_floats(48, "f4", 1)
    on_npu = [torch.from_numpy(each).to("npu") for each in (x, gain)]

    def model(x, gain):
        return op((x * 2).transpose(1, 2), gain) + op((x * 2).transpose(1, 2), gain, eps=0.5)

    expected = sum(
        scaled_norm(2.0 * x.astype("f8").transpose(0, 2, 1), gain, eps, 0.25) for eps in (1e-6, 0.5)
    )
    assert_close(model(*on_npu).cpu().numpy(), expected)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(*on_npu).cpu().numpy(), expected)
    with pytest.raises(ValueError, match=r"x torch.float32\[2, 48, 5\].*no plan serves"):
        op(*on_npu)
    with pytest.raises(ValueError, match="on one NPU"):
        op(torch.ones(2, 48), torch.ones(48))


@on_an_npu
def test_the_binding_writes_in_place_and_raises_a_kernels_refusal(torch_npu, tmp_path):
    storage, pair, one = tw.spec(12, "uint32"), tw.spec(2, "int64"), tw.spec(1, "int64")
    plan = tw.plan(tw.view_copy, *[storage, pair, pair, one] * 2, device_metadata=True, target="ascend910b")
    op = binding(plan.export(tmp_path, form="operator"))
    dst = torch.arange(12.0).reshape(3, 4).to("npu")

    def view(*parts):
        return [torch.tensor(part).to("npu") for part in parts]

    assert op(dst, dst, *view([3, 4], [4, 1], [0], [3, 4], [1, 3], [0])) is None
    assert dst.cpu().tolist() == np.arange(12).reshape(4, 3).T.tolist()
    with pytest.raises(ValueError, match="the src view reaches outside"):
        op(dst, dst, *view([3, 4], [4, 1], [0], [3, 4], [1, 3], [1]))


@on_an_npu
def test_the_binding_takes_a_shape_and_a_math_type(torch_npu, tmp_path):
    plan = tw.plan(tw.broadcast_to, tw.spec(1, "uint32"), tw.dim("n", min=2), target="ascend950")
    op = binding(plan.export(tmp_path / "broadcast", form="operator"))
    assert op(torch.tensor([[7.0]]).to("npu"), [2, 3]).cpu().tolist() == [[7] * 3] * 2
    a = random_floats((16, 16), "f4")
    exact, rounding = (tw.plan(tw.matmul, a, a, target="ascend950", precision=x) for x in (None, "hf32"))
    op, x = (
        binding(exact.export(tmp_path / "product", form="operator", others=[rounding])),
        torch.from_numpy(a).to("npu"),
    )
    errors = [
        np.abs(op(x, x, *math_type).cpu().numpy() - a.astype("f8") @ a).max() for math_type in ([], [3])
    ]
    assert errors[0] < 1e-5 < 1e-4 < errors[1] < 2e-2
