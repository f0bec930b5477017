"""Tracing rules for matrix products and their kin."""

import math
from collections.abc import Sequence

from tilewright.frontends.numpy.elementwise import common_dtype
from tilewright.frontends.numpy.trace import Trace, traces
from tilewright.frontends.numpy.tracer import Integers, Operand, Tracer
from tilewright.graph.nodes import Node
from tilewright.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, INT32
from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import as_axes, as_integers
from tilewright.ir.matmul import product_shape
from tilewright.ir.ops import Op


@traces("matmul", "linalg.matmul")
def _matmul(trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    dtype = common_dtype(trace, a, b)
    if dtype.kind in "iu" and dtype.itemsize <= INT32.itemsize:  # the low bits are the same
        left, right = (_integer_factor(trace, x.node) for x in (a, b))
        return Tracer(trace, trace.nodes.cast(trace.nodes.matmul(left, right, INT32), dtype), dtype)
    if dtype not in FLOATS:  # products have kernels for no other integers
        shape = product_shape(a.shape, b.shape)
        rows, columns = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        return (rows[..., None] * columns[..., None, :, :]).sum(-2, dtype).reshape(shape)
    # A product widens its own operands, but only to float64 if one of them has that type.
    widest = FLOAT64 if dtype == FLOAT64 else FLOAT32
    left, right = (x.node if x.dtype in FLOATS else trace.nodes.cast(x.node, widest) for x in (a, b))
    return Tracer(trace, trace.nodes.matmul(left, right, dtype), dtype)


def _integer_factor(trace: Trace, node: Node) -> Node:
    """A product widens int8 itself, so codes that are computed for it are stored in 8 bits."""
    is_widened = node.op is Op.CAST and node.inputs[0].dtype == INT8 and node.dtype.kind == "i"
    return node.inputs[0] if is_widened else trace.nodes.cast(node, INT32)


@traces("tensordot", "linalg.tensordot")
def _tensordot(trace: Trace, a: Tracer, b: Tracer, axes: int | Sequence[Integers] = 2) -> Tracer:
    pairs = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    left, right = (as_axes(as_integers("axes", own), x.ndim) for own, x in zip(pairs, (a, b), strict=True))
    summed = [a.shape[axis] for axis in left]
    if summed != [b.shape[axis] for axis in right]:
        raise ArgumentError(
            f"axes {list(left)} of shape {list(a.shape)} do not match axes {list(right)} of {list(b.shape)}"
        )
    rows, columns = (
        [axis for axis in range(x.ndim) if axis not in own] for x, own in ((a, left), (b, right))
    )
    height, width = [a.shape[axis] for axis in rows], [b.shape[axis] for axis in columns]
    first = a.transpose([*rows, *left]).reshape(math.prod(height), math.prod(summed))
    second = b.transpose([*right, *columns]).reshape(math.prod(summed), math.prod(width))
    return _matmul(trace, first, second).reshape(height + width)


@traces("dot")
def _dot(trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    if not a.ndim or not b.ndim:
        return a * b
    return _matmul(trace, a, b) if b.ndim <= 2 else _tensordot(trace, a, b, (-1, -2))


@traces("inner")
def _inner(trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    return _tensordot(trace, a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@traces("vdot")
def _vdot(trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    return _vecdot(trace, a.ravel(), b.ravel())


@traces("outer", "linalg.outer")
def _outer(trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    return a.reshape(a.size, 1) * b.ravel()


@traces("vecdot", "linalg.vecdot")
def _vecdot(trace: Trace, x1: Tracer, x2: Tracer, *, axis: int = -1) -> Tracer:
    a, b = (trace.apply("moveaxis", x, axis, -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise ArgumentError(f"vecdot needs vectors of one length, not {a.shape[-1]} and {b.shape[-1]}")
    product = a * b
    return product.sum(-1, product.dtype)


@traces("linalg.multi_dot")
def _multi_dot(trace: Trace, arrays: Sequence[Operand]) -> Tracer:
    factors = [trace.lift(x) for x in arrays]
    terms = [chr(ord("a") + i) + chr(ord("b") + i) for i in range(len(factors))]
    terms[0], terms[-1] = terms[0][2 - factors[0].ndim :], terms[-1][: factors[-1].ndim]
    return trace.apply("einsum", ",".join(terms), *factors)


@traces("kron")
def _kron(trace: Trace, a: Tracer, b: Tracer) -> Tracer:
    rank = max(a.ndim, b.ndim)
    first, second = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = a.reshape([n for extent in first for n in (extent, 1)])
    product = blocks * b.reshape([n for extent in second for n in (1, extent)])
    return product.reshape([m * n for m, n in zip(first, second, strict=True)])


@traces("cross", "linalg.cross")
def _cross(trace: Trace, a: Tracer, b: Tracer, *, axis: int = -1) -> Tracer:
    u, v = (trace.apply("moveaxis", x, axis, -1) for x in (a, b))
    if u.shape[-1] != 3 or v.shape[-1] != 3:
        raise ArgumentError(f"cross needs vectors of length 3, not {u.shape[-1]} and {v.shape[-1]}")
    parts = [u[..., i] * v[..., j] - u[..., j] * v[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return trace.apply("stack", parts, axis)
