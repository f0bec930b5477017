"""The four designs as operators: one compiled export each, on random shapes, under the sanitizers."""

import contextlib
import ctypes
import itertools
import math
import random
import re

import host_model
import numpy as np
import pytest
from host_model import packages
from support import EXHAUSTIVE, SEED, assert_close, random_floats, sample
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app, designs
from tilewright.ir.sizes import Pattern

SHAPES = 200 if EXHAUSTIVE else 20
A5, A2 = "ascend950", "ascend910b"


class Exported:
    """An operator on the host model, each of whose calls must be tiled as Python tiles it."""

    def __init__(self, package, plans, serve):
        self._plans, self._serve = plans, serve
        self.keys, self.templates = set(), set()
        (header,) = package.glob("op_kernel/*_tiling_data.h")
        head = re.search(r"struct \w+Launch {(.*?)union", header.read_text(), re.DOTALL)[1]
        self._head = [(name, int(n or 0)) for name, n in re.findall(r"int64_t (\w+)(?:\[(\d+)\])?;", head)]

    def refuses(self, *arguments):
        return self._serve(*arguments) is None

    def __call__(self, *arguments, merged, precision=None):
        """`merged` are the shapes that a plan is to have, but for leading 1s; or None if it is to be idle."""
        reply = self._serve(*arguments)
        assert reply is not None, merged
        self.keys.add(reply.key)
        if merged is None:
            assert reply.key == 0
            return reply.outputs
        kernel = self._kernel([x.dtype for x in arguments if hasattr(x, "dtype")], merged, precision)
        self.templates.add(kernel.template)
        launch = kernel.launch
        fields = [(name, ctypes.c_int64, length) for name, length in self._head]
        fields += [
            (f"data.{x.name}", ctypes.c_float if x.is_float else ctypes.c_int64, x.length)
            for x in launch.program.params
        ]
        found = _decoded(reply.tiling_data, fields)
        scalars = {name: np.float32(arguments[-1]) for name in kernel.scalars}  # eps
        expected = {name: kernel.tiling.get(name, 0) for name, _ in self._head}
        expected |= {f"data.{name}": value for name, value in {**launch.tiling, **scalars}.items()}
        expected |= {"kernel": found["kernel"], "block_num": launch.blocks}
        expected["tiling_key"] = kernel.tiling.get("tiling_key", 100 + found["kernel"])
        assert found == expected, merged
        assert reply[:3] == (found["tiling_key"], launch.blocks, 16 << 20)
        return reply.outputs

    def _kernel(self, dtypes, merged, precision):
        for plan in self._plans:
            request = plan._request
            shapes = [x.shape for x in request.inputs] + [request.statics] * (len(merged) > len(dtypes))
            widths = [[x.itemsize for x in side] for side in (dtypes, (x.dtype for x in request.inputs))]
            padded = tuple((1,) * (len(own) - len(x)) + x for own, x in zip(shapes, merged, strict=True))
            sizes = Pattern(tuple(shapes)).match(padded)
            if sizes is not None and widths[0] == widths[1] and plan._options.precision == precision:
                (kernel,) = plan._family.at(sizes).compiled.schedule.kernels
                return kernel.at(dict(zip(plan._family.dims, sizes, strict=True)))
        raise AssertionError(f"no plan is for {merged}")


def _decoded(data, fields):
    members = [(name, kind * length if length else kind) for name, kind, length in fields]
    struct = type("Launch", (ctypes.Structure,), {"_fields_": members}).from_buffer_copy(data)
    return {name: tuple(getattr(struct, name)) if n else getattr(struct, name) for name, _, n in fields}


@pytest.fixture
def exported(target, tmp_path, monkeypatch):
    """Runs the documented command, and keeps the plans that it made."""

    @contextlib.contextmanager
    def export(design, *words):
        made, make = [], designs.DESIGNS[design]
        monkeypatch.setitem(designs.DESIGNS, design, lambda wishes: made.append(make(wishes)) or made[0])
        command = ["export", design, *words, "--form", "operator", "-t", target, "-o", str(tmp_path)]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        example = host_model.run(packages.build_example(tmp_path), loads_first=True)
        assert example.returncode == 0, example.stdout + example.stderr
        with packages.serving(tmp_path, loads_first=SEED % 2) as serve:
            yield Exported(tmp_path, made[0].plans, serve)

    return export


def extent(rng, most):
    """Of any magnitude, and often 1 or beside a power of two."""
    size = round(most ** rng.random())
    return min(most, rng.choice([size, size, size, 1, (1 << size.bit_length() - 1) + rng.randint(0, 1)]))


def random_shape(rng, rank, most):
    shape = []
    for _ in range(rank):
        shape.append(extent(rng, max(2, round((most / math.prod(shape)) ** (1 if rank < 4 else 0.4)))))
    return tuple(rng.sample(shape, rank))


def merged(*shapes):
    rank = max(map(len, shapes))
    axes = [x for x in zip(*((1,) * (rank - len(x)) + x for x in shapes), strict=True) if max(x) > 1]
    groups = [list(group) for _, group in itertools.groupby(axes, lambda axis: [n > 1 for n in axis])]
    return [tuple(math.prod(axis[side] for axis in group) for group in groups) for side in range(len(shapes))]


def noise(rng, shape, dtype):
    data = np.frombuffer(rng.randbytes(math.prod(shape) * np.dtype(dtype).itemsize), dtype)
    return data.reshape(shape).copy()


def broadcast_to(exported, rng, dtype):
    cases = [((1, 1, 1), (35, 35, 36)), ((70_001,), (70_001,)), ((3, 1), (3, 5000)), ((5000,), (3, 5000))]
    cases += [((2, 1) * 4, (2, 3) * 4), ((1, 3) * 4, (2, 3) * 4), ((9, 1), (9, 7)), ((), ())]
    while len(cases) < 200:  # these are quick, and it takes many to meet every key
        shape = random_shape(rng, rng.choice([1, 2, 2, 2, 3, 3, 4, 6, 8]), 40_000)
        cases.append((tuple(rng.choice([1, n]) for n in shape)[rng.random() < 0.2 :], shape))
    with exported("broadcast_to", "--dtype", dtype.name) as op:
        for source, shape in cases:
            x = noise(rng, source, dtype)
            (y,) = op(x, shape, merged=merged(source, shape))
            assert (y.shape, y.tobytes()) == (shape, np.broadcast_to(x, shape).tobytes()), source
        assert op.keys == {11000, 11001, 11002, 11003, 11006, 11007}
        for _ in range(SHAPES):  # sizes that are too large to run are still tiled
            shape = random_shape(rng, rng.randint(1, 4), 2**29)
            source = tuple(rng.choice([1, n]) for n in shape)
            assert op(tw.spec(source, dtype), shape, merged=merged(source, shape)) == [shape]
        x = noise(rng, (3, 1), dtype)
        assert op(x, (2, -1, 4), merged=[(1, 3, 1), (2, 3, 4)])[0].shape == (2, 3, 4)
        assert op(x, (3, 0), merged=None)[0].shape == (3, 0)
        for shape in [
            (4, 5),
            (1, 5),
            (5,),
            (3, -2),
            (-1, 3, 1),
            (3, 2**31),
            (2**30, 3, 2**30),
            (2**62, 2**62, 3, 1),
        ]:
            assert op.refuses(x, shape), shape
        assert op.refuses(x.astype("complex128"), (3, 5))


def random_view(rng, size, may_overlap):
    """Strides, an offset, and the address of each element."""
    strides, span = [0] * len(size), rng.choice([1, 1, 1, 2])
    for axis in rng.sample(range(len(size)), len(size)) if rng.random() < 0.6 else range(len(size))[::-1]:
        strides[axis] = span * rng.choice([1, 1, 1, -1])
        span = span * size[axis] + rng.choice([0, 0, 3])
    if may_overlap:
        strides[rng.randrange(len(size))] = rng.choice([0, 1, 2])
    reached = np.tensordot(strides, np.indices(size), 1)
    offset = rng.randint(0, 5) - reached.min()
    return strides, offset, reached + offset


def view_copy(exported, rng, *dtypes):
    with exported("view_copy", "--dtype", ",".join(map(str, dtypes))) as op:

        def copy(dst, written, src, read, size, index):
            views = [np.array(x, index, ndmin=1) for view in (written, read) for x in (size, *view)]
            return op(dst, src, *views, merged=[(x.size,) for x in (dst, src, *views)])

        for number in range(SHAPES):
            dtype, index = dtypes[number % len(dtypes)], rng.choice(["int32", "int64"])
            overlaps = number % 5 == 0
            size = random_shape(
                rng,
                rng.choice([1, 2, 2, 3, 3, 4, 5, 8]),
                100 if overlaps else 9000 if number % 33 == 1 else 500,
            )
            *written, to = random_view(rng, size, overlaps)
            *read, origin = random_view(rng, size, number % 7 == 0)
            dst, src = (noise(rng, (int(x.max()) + 1 + rng.randint(0, 3),), dtype) for x in (to, origin))
            result, status = copy(dst, written, src, read, size, index)
            if overlaps:  # which write is last is the operator's own rule, and the CPU's kernels keep it too
                tw.view_copy(dst, size, *written, src, size, *read)
            else:
                dst[to] = src[origin]
            assert (status, result.tobytes()) == (0, dst.tobytes()), (size, written, read)
        assert op.keys == {dtype.itemsize for dtype in dtypes}
        dst, src = noise(rng, (4, 5), "float32"), noise(rng, (2, 5, 2), "float32")
        for offset in (1, -1):
            result, status = copy(dst, ([5, 1], offset), src, ([1, 4], 0), (4, 5), "int64")
            assert (status, result.shape, result.tobytes()) == (2, dst.shape, dst.tobytes())
        assert copy(dst[:0], ([1], 0), src, ([1], 0), (0,), "int64")[1] == 0
        nine = np.ones(9, "int64")
        assert op.refuses(dst, src, *(nine, nine, nine[:1]) * 2)


def batch_matmul(exported, rng, dtype):
    m, k, n = (16, 24, 20) if dtype == "float32" else (5, 40, 17)
    cases = [((1, 64), (8, 64)), ((2, 1, 2, 1), (1, 3, 1, 3)), ((), ()), ((1,), (300,)), ((290,), (290,))]
    while len(cases) < SHAPES:
        batch = random_shape(rng, rng.choice([1, 2, 2, 3, 4]), 60)
        kinds = [rng.choice([(x, x), (1, x), (x, 1)]) for x in batch]
        cases.append(tuple(side[rng.random() < 0.2 :] for side in zip(*kinds, strict=True)))
    with exported("batch_matmul", f"{m}x{k}", f"{k}x{n}", "--dtype", dtype.name, "--ranges", "1") as op:

        def multiply(a, b, math_type):
            batches = merged(a.shape[:-2], b.shape[:-2])
            precision = "hf32" if math_type % 2 and dtype == "float32" else None
            shapes = [batch + x.shape[-2:] for batch, x in zip(batches, (a, b), strict=True)]
            return *op(a, b, math_type, merged=shapes, precision=precision), precision

        for number, (batch_a, batch_b) in enumerate(cases):
            a, b = random_floats((*batch_a, m, k), dtype, number), random_floats((*batch_b, k, n), dtype, 999)
            y, precision = multiply(a, b, number % 4)
            exact = a.astype("f8") @ b.astype("f8")
            assert (y.dtype, y.shape) == (dtype, exact.shape)
            if precision:  # its factors keep 10 or 11 bits
                assert 2e-5 < np.abs(y - exact).max() / np.sqrt(k) < 4e-3
            else:
                assert_close(y, exact)
        for number in range(SHAPES):
            kinds = [
                rng.choice([(x, x), (1, x), (x, 1)]) for x in random_shape(rng, rng.randint(1, 4), 2**22)
            ]
            a, b = (
                tw.spec(x + own, dtype)
                for x, own in zip(zip(*kinds, strict=True), [(m, k), (k, n)], strict=True)
            )
            multiply(a, b, number % 4)
        a, b = np.ones((3, m, k), dtype), np.ones((2, k, n), dtype)
        assert op(a[:0], b[0], 0, merged=None)[0].shape == (0, m, n)
        assert all(op.refuses(*x) for x in [(a, b, 0), (a, b[:1, 1:], 0), (a, b[:1], 4), (a[0, 0], b, 0)])


def layer_norm(exported, rng, dtype):
    cases = [(1, 1), (1,), (3, 1), (1, 70_001), (2, 33_000), (4100, 3), (65, 768)]
    cases += [random_shape(rng, rng.choice([2, 2, 2, 3]), 12_000) for _ in range(SHAPES - len(cases))]
    with exported("layer_norm", "--dtype", dtype.name, "--ranges", "9") as op:

        def normalise(x, weight, bias, eps):
            shape = (math.prod(x.shape[:-1]), x.shape[-1])
            return op(x, weight, bias, eps, merged=[shape, weight.shape, bias.shape])

        for number, shape in enumerate(cases):
            x, eps = random_floats(shape, dtype, number), rng.choice([1e-5, 0.5])
            weight, bias = random_floats((2, shape[-1]), dtype)
            found = normalise(x, weight, bias, eps)
            x = x.astype("f8")
            mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
            rstd = 1 / np.sqrt(variance + eps)
            assert_close(found[0], (x - mean) * rstd * weight.astype("f8") + bias.astype("f8"))
            for actual, expected in zip(found[1:], (mean, variance, rstd), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-6, strict=False)
                assert actual.shape == expected.shape
        assert {"resident", "split"} <= op.templates
        for _ in range(SHAPES):
            shape = random_shape(rng, 2, 2**30)
            normalise(tw.spec(shape, dtype), *[tw.spec(shape[-1], dtype)] * 2, 1e-5)
        x, row = np.ones((0, 8), dtype), np.ones(8, dtype)
        assert [y.shape for y in op(x, row, row, 1e-5, merged=None)] == [(0, 8), *[(0, 1)] * 3]
        assert op.refuses(row[None], row[1:], row, 1e-5)


WIDTHS = "uint8 float16 float32 int64" if EXHAUSTIVE else "float32"
RUNS = [
    (broadcast_to, A5, "float16"),
    (broadcast_to, A2, "int8"),
    (view_copy, A5, WIDTHS),
    (view_copy, A2, WIDTHS),
    *[(batch_matmul, A5, "float32")] * EXHAUSTIVE,  # HF32 doubles the plans
    (batch_matmul, A2, "float16"),
    (layer_norm, A5, "bfloat16"),
    (layer_norm, A2, "float32"),
]


@pytest.mark.parametrize(("design", "target", "dtypes"), sample(RUNS, 1))
def test_one_export_serves_random_shapes(design, target, dtypes, exported):
    """In a short run the seed picks only the design and the chip."""
    rng = random.Random(f"{SEED if EXHAUSTIVE else 0} {target}")
    design(exported, rng, *map(np.dtype, dtypes.split()))
