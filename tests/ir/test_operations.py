"""Every operation of a fused kernel, on every target: the right value, or a `tw.UnsupportedError`."""

import math

import numpy as np
import pytest
from support import assert_close

import tilewright as tw
from tilewright.compiler.pipeline import compile_request
from tilewright.compiler.request import Request
from tilewright.compiler.targets import backend_for
from tilewright.frontends.numpy.formulas import Traced
from tilewright.graph.nodes import Graph, Nodes
from tilewright.ir.backend import Options
from tilewright.ir.ops import ELEMENTWISE, REDUCTIONS, Kind, Op
from tilewright.runtime.arrays import layout_of

FLOAT32, INT32 = np.dtype("float32"), np.dtype("int32")
# Those that NumPy has under another name, or not at all.
MEANINGS = {
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.ERF: np.vectorize(math.erf),
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.CAST: np.trunc,
    Op.BITCAST: lambda x: x.astype(FLOAT32).view(INT32),
}
OF_INTEGERS = {Op.AND, Op.OR, Op.XOR, Op.NOT, Op.LEFT_SHIFT, Op.RIGHT_SHIFT, Op.FLOOR_DIVIDE}


def meaning(op):
    return MEANINGS.get(op) or getattr(np, op.value)


@pytest.mark.parametrize("target", ["cpu", "ascend950", "ascend910b"])
@pytest.mark.parametrize("op", sorted(ELEMENTWISE | REDUCTIONS))
def test_an_operation_is_right_or_refused(op, target):
    rng, is_reduction = np.random.default_rng(0), op.kind is Kind.REDUCTION
    of_integers = (op.combiner if is_reduction else op) in OF_INTEGERS
    arrays = [
        rng.integers(1, 20, (5, 11), INT32)
        if of_integers
        else rng.uniform(0.25, 2.5, (5, 11)).astype(FLOAT32)
        for _ in range(op.arity)
    ]
    if op is Op.WHERE:
        arrays[0] = arrays[0] > 1
    wide = [x.astype(np.float64) if x.dtype == FLOAT32 else x for x in arrays]
    nodes = Nodes()
    inputs = [nodes.make(Op.INPUT, (), x.shape, x.dtype, i) for i, x in enumerate(arrays)]
    if is_reduction:
        node = nodes.reduce(op, *inputs, [1])
        expected = meaning(op.combiner).reduce(*wide, 1, keepdims=True) / (11 if op is Op.MEAN else 1)
    elif op in (Op.CAST, Op.BITCAST):
        node, expected = nodes.make(op, inputs, (5, 11), INT32), meaning(op)(*wide)
    else:
        node, expected = nodes.elementwise(op, *inputs), meaning(op)(*wide)

    traced, request = Traced(Graph([node]), [], None, None), Request(tuple(map(layout_of, arrays)))
    try:
        compiled = compile_request(lambda _: traced, request, backend_for(target), Options())
    except tw.UnsupportedError:
        assert target != "cpu"
        return
    result = compiled.executable(as_tensor=False).run(arrays, list(arrays), ())
    (assert_close if result.dtype == FLOAT32 else np.testing.assert_array_equal)(result, expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint64", "float32"])
@pytest.mark.parametrize("op", sorted(REDUCTIONS))
def test_a_reductions_identity_changes_nothing(op, dtype):
    if dtype == "float32" and op.combiner in OF_INTEGERS:
        return
    values = np.array([0, 1, 77, -128]).astype(dtype)
    identity = np.array(op.identity(values.dtype), dtype)
    np.testing.assert_array_equal(meaning(op.combiner)(values, identity), values)
