"""A vector core's calls as Ascend C: the host model and the simulator must agree on the meaning of each."""

from typing import NamedTuple

import host_model
import numpy as np
import pytest
from support import BFLOAT16, random_floats

import tilewright.ascend as asc

both_chips = pytest.mark.parametrize("target", ["ascend950", "ascend910b"])
COUNT = 256


class Operands(NamedTuple):
    """Two filled UB buffers, one for the result, and the GM tensor that `a` came from."""

    a: asc.Tensor
    b: asc.Tensor
    c: asc.Tensor
    gm: asc.Tensor


class Cases:
    """One kernel that holds many cases, each with tensors of its own and barriers around it."""

    def __init__(self, target):
        self.k = asc.Builder("calls", target)
        self._arrays, self._outputs = [], []

    def new(self, dtype="float32", result_dtype=None):
        k, number, result_dtype = self.k, len(self._outputs), result_dtype or dtype
        values = 30 * random_floats((2, COUNT), "float32", number)
        values = np.abs(values) if np.dtype(dtype).kind == "u" else values
        self._arrays += [*values.astype(dtype), np.ones(COUNT, result_dtype)]
        tensors = [k.input(f"a{number}", dtype, COUNT), k.input(f"b{number}", dtype, COUNT)]
        tensors.append(k.output(f"c{number}", result_dtype, COUNT))
        buffers = [k.buffer("ub", tensor.dtype, COUNT) for tensor in tensors]
        for buffer, tensor in zip(buffers, tensors, strict=True):
            asc.data_copy(buffer, tensor, COUNT)
        asc.pipe_barrier()
        self._outputs.append((tensors[2], buffers[2]))
        return Operands(*buffers, tensors[0])

    def agree(self, folder):
        with self.k:
            asc.pipe_barrier()
            for output, buffer in self._outputs:
                asc.data_copy(output, buffer, COUNT)
        host_model.passes(asc.Launch(self.k.build(sync=False), 1).export(folder, self._arrays))


@both_chips
def test_arithmetic(target, tmp_path):
    cases = Cases(target)
    binary = [asc.add, asc.sub, asc.mul, asc.max_, asc.min_]
    precise = [asc.precise_div] if target == "ascend950" else []
    with cases.k:
        for dtype, functions in [("float32", [*binary, asc.div, *precise]), ("int16", [asc.and_, asc.or_])]:
            for function in functions:
                a, b, c, _ = cases.new(dtype)
                function(c, a, b, 77)
                function(c[96], a, b, asc.Repeats(37, 2, (5, 6, 1), (1, 1, 0)))
        for dtype, function in zip(
            ["f4", "f2", "i4", "i2"], [asc.adds, asc.muls, asc.maxs, asc.mins], strict=True
        ):
            a, _, c, _ = cases.new(dtype)
            function(c, a, 3, 77)
            function(c[96], a, -2, asc.Repeats(37, 2, (5, 6)))
        for function in (asc.abs_, asc.exp, asc.ln, asc.sqrt):
            a, _, c, _ = cases.new()
            asc.muls(a, a, 0.05, COUNT)
            asc.pipe_barrier()
            function(c, a, 77)
            function(c[96], a, asc.Repeats(37, 2, (5, 6)))
        a, _, c, _ = cases.new()
        asc.add(c, a, c, asc.Repeats(64, 4, (0, 8, 0)))
        for position, kind in enumerate(["sum", "max", "min"]):
            asc.reduce_repeat(c[100 + 6 * position], a, kind, 37, 4, 5)
    cases.agree(tmp_path)


@both_chips
def test_conversions(target, tmp_path):
    cases = Cases(target)
    with cases.k:
        for pair in [("f2", "f4"), (BFLOAT16, "f4"), ("i4", "f4"), ("i1", "f2"), ("u1", "f2")]:
            for source, result in (pair, pair[::-1]):
                a, _, c, _ = cases.new(source, result)
                asc.cast(c, a, 201)
        a, _, c, _ = cases.new()
        asc.floor(c, a, 99)
        asc.rint(c[128], a, 99)
        for dtype in ("f2", BFLOAT16, "f4", "i1", "u8"):
            a, _, c, _ = cases.new(dtype)
            asc.set_value(c[3], asc.get_value(a[5]) * 2 + 1)
    cases.agree(tmp_path)


@both_chips
def test_moves(target, tmp_path):
    cases = Cases(target)
    with cases.k:
        for dtype in ("f2", BFLOAT16, "f4"):
            a, _, c, gm = cases.new(dtype)
            asc.brcb(c, a, 1)
            asc.duplicate(c[128], 2.5, 21)
            padding = {"left_padding": 2, "right_padding": 1, "padding_value": -7.0}
            asc.data_copy_pad(c[160], gm[1], 12, block_count=2, src_stride=8, dst_stride=1, **padding)
        if target == "ascend950":
            _, _, c, gm = cases.new()
            asc.data_copy_pad(c, gm[1], 20, block_count=8, src_stride=-20, compact=True)
    cases.agree(tmp_path)


def test_register_arithmetic(tmp_path):
    cases = Cases("ascend950")
    formulas = [
        lambda f, a, b: [f.add(a, b), f.sub(a, b), f.mul(a, b), f.max(a, b)],
        lambda f, a, b: [f.add(a, 1.5), f.mul(a, -3), f.max(a, 2.0), f.min(a, 2.0)],
        lambda f, a, b: [f.min(a, b), f.mul_add(a, b, a), f.div(a, b), f.div(a, b, precise=True)],
        lambda f, a, b: [f.abs(a), f.ln(a), f.sqrt(a), f.rsqrt(a)],
        lambda f, a, b: [
            f.exp(f.mul(a, 0.05)),
            f.exp_sub(f.mul(a, 0.02), f.mul(b, 0.02)),
            f.floor(a),
            f.rint(a),
        ],
        lambda f, a, b: [f.round_to(a, "f2"), f.round_to(a, BFLOAT16), f.duplicate(a), f.duplicate(4.0)],
        lambda f, a, b: [f.and_(a, f.duplicate_bits(0x7FFF0000)), f.or_(a, f.duplicate_bits(2**31))],
        lambda f, a, b: [f.select(f.compare(f.max(a, b), s, a), a, b) for s in ("<", "<=", "==", "!=")],
    ]
    with cases.k:
        for formula in formulas:
            a, b, c, _ = cases.new()
            with asc.vector_function("exp") as f:  # a name that the C library has too
                for position, result in enumerate(formula(f, f.load(a), f.load(b))):
                    f.store(c[64 * position], result)
    cases.agree(tmp_path)


def test_register_moves_and_reductions(tmp_path):
    cases = Cases("ascend950")
    with cases.k:
        for source, result in [("f2", BFLOAT16), (BFLOAT16, "f2")]:
            a, _, c, _ = cases.new(source, result)
            with asc.vector_function("convert") as f, f.loop("half", cases.k.block_count + 2) as i:
                f.store(c[64 * i], f.load(a[80 * i]), f.mask(37))
        for kind in ("sum", "max", "min"):
            a, b, c, _ = cases.new()
            with asc.vector_function(kind) as f:
                total = f.accumulator(kind)
                with f.loop("i", 3) as i:
                    f.accumulate(total, f.load(a[64 * i]))
                f.accumulate(total, f.load(a[192]), f.mask(9))
                if kind == "sum":
                    f.accumulate_product(total, f.load(a), f.load_broadcast(b[3]))
                f.store_first(c[1], f.reduce(kind, total, f.mask(50)))
                f.barrier()
                f.store(c[64], f.add(total, f.load_broadcast(c[1])))
    cases.agree(tmp_path)
