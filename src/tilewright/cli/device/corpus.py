"""A call for every template, with what NumPy makes of it. Sizes have tails, and grow with `scale`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright.ir.dtypes import BFLOAT16

Array = NDArray[Any]


class Case(NamedTuple):
    name: str
    operator: Callable[..., Any]
    arguments: tuple[Any, ...]
    expected: Array
    """In the result's dtype if that must have these very bits, and else in float64."""
    options: Mapping[str, Any]


def cases(scale: int) -> Iterator[Case]:
    generator = np.random.default_rng(0)

    def normal(dtype: Any, *shape: int) -> Array:
        return (generator.standard_normal(shape, np.float32) * (40 if dtype == "int8" else 1)).astype(dtype)

    for family in (_broadcasts, _view_copies, _products, _formulas, _indexings, _mixed):
        yield from family(normal, scale)


def _broadcasts(normal: Callable[..., Array], scale: int) -> Iterator[Case]:
    for name, template, x, shape in (
        ("dense copy", "single_axis_copy", normal("float32", 9001 * scale), (9001 * scale,)),
        ("fill", "single_axis_broadcast", normal("int8", 1), (9001 * scale,)),
        ("broadcast of rows", "general", normal("float16", 1, 768), (31 * scale, 768)),
        ("broadcast of columns", "general", normal("float32", 3 * scale, 1), (3 * scale, 2001)),
    ):
        yield Case(name, tw.broadcast_to, (x, shape), np.broadcast_to(x, shape), {"template": template})


def _view_copies(normal: Callable[..., Array], scale: int) -> Iterator[Case]:
    rows = 70 * scale
    for name, template, dtype, size, dst_stride, src_stride in (
        ("slice", "slice", "float32", (rows, 300), (303, 1), (310, 1)),
        ("transpose", "transpose", "float16", (rows, 130), (130, 1), (1, rows)),
        ("transpose of bytes", "transpose", "int8", (rows, 130), (130, 1), (1, rows)),
        ("reversal", "linear", "float32", (rows, 131), (131, 1), (131, -1)),
        ("overlap", "overlap", "float32", (rows, 5), (3, 1), (5, 1)),
    ):
        index = np.indices(size).reshape(2, -1)
        dst_index, src_index = np.dot(dst_stride, index), np.dot(src_stride, index)
        offset = -int(src_index.min())
        dst, src = normal(dtype, dst_index.max() + 1), normal(dtype, src_index.max() + offset + 1)
        expected = dst.copy()
        expected[dst_index] = src[src_index + offset]
        metadata = [np.array(x) for x in (size, dst_stride, [0], size, src_stride, [offset])]
        arguments = (dst, *metadata[:3], src, *metadata[3:])
        yield Case(name, tw.view_copy, arguments, expected, {"template": template})
        yield Case(f"{name}, device metadata", tw.view_copy, arguments, expected, {"device_metadata": True})


def _products(normal: Callable[..., Array], scale: int) -> Iterator[Case]:
    def matrices(dtype: Any, batch: int, rows: int, columns: int, is_turned: bool) -> Array:
        return (
            normal(dtype, batch, columns, rows).swapaxes(1, 2)
            if is_turned
            else normal(dtype, batch, rows, columns)
        )

    batch = 130 * scale
    for template, dtype, (a_batch, b_batch), (m, n, k), turned, has_bias in (
        ("iter_batch", "float16", (batch, batch), (17, 20, 19), "", True),
        ("iter_batch_broadcast", "float32", (batch, 1), (9, 13, 19), "a", False),
        ("shared_batch", BFLOAT16, (batch, 1), (16, 24, 40), "b", False),
        ("broadcast_batch", "float32", (scale, scale), (70, 50, 27), "", True),
        ("broadcast_batch", "float16", (scale, 1), (40, 33, 3000), "ab", False),
    ):
        a, b = matrices(dtype, a_batch, m, k, "a" in turned), matrices(dtype, b_batch, k, n, "b" in turned)
        bias = [normal(dtype, n)] * has_bias
        expected = a.astype(np.float64) @ b.astype(np.float64) + sum(x.astype(np.float64) for x in bias)
        name = f"{np.dtype(dtype)} product, {m}x{k} @ {k}x{n}"
        yield Case(name, tw.matmul, (a, b, *bias), expected, {"template": template})
    # Every chip's HF32 holds a float16 exactly, and rounds away what is added here.
    a, b = (normal("float16", scale, 64, 64).astype(np.float32) for _ in range(2))
    arguments = a * np.float32(1 + 2**-13), b
    yield Case("HF32 product", tw.matmul, arguments, a.astype(np.float64) @ b, {"precision": "hf32"})


def _gate(x: Array, gain: Array) -> Array:
    gated: Array = np.where(x > 0, np.tanh(x), x / (1 + np.exp(-x))) * gain
    return gated


def _layer_norm(x: Array, gain: Array) -> Array:
    normed: Array = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain
    return normed


def _softmax(x: Array, gain: Array) -> Array:
    weights = np.exp(x * gain - (x * gain).max(-1, keepdims=True))
    shares: Array = weights / weights.sum(-1, keepdims=True)
    return shares


def _column_sums(x: Array, gain: Array) -> Array:
    sums: Array = (x * gain).sum(0)
    return sums


def _formulas(normal: Callable[..., Array], scale: int) -> Iterator[Case]:
    for function, template, dtype, rows, columns in (
        (_gate, "map", "float16", 30, 301),
        (_layer_norm, "resident", "float32", 30, 771),
        (_softmax, "resident", BFLOAT16, 30, 130),
        (_layer_norm, "split", "float16", 2, 20001),
        (_column_sums, "shared", "float32", 900, 70),
        (_column_sums, None, "float32", 100, 100),
    ):
        arguments = normal(dtype, rows * scale, columns), normal(dtype, columns)
        expected = function(*(x.astype(np.float64) for x in arguments))
        name = f"{function.__name__.strip('_').replace('_', ' ')} of {columns} {np.dtype(dtype)}"
        yield Case(name, tw.fuse(function), arguments, expected, {"template": template})


def _traced(function: Callable[..., Array], *arguments: Array) -> Case:
    expected = function(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments))
    return Case(function.__name__.strip("_").replace("_", " "), tw.fuse(function), arguments, expected, {})


def _indexings(normal: Callable[..., Array], scale: int) -> Iterator[Case]:
    def embedding(table: Array, index: Array) -> Array:
        return np.take(table, index, 0)

    def elements_by_index(table: Array, index: Array) -> Array:
        return np.take_along_axis(table, index, 0)

    def rows_written(table: Array, index: Array, rows: Array) -> Array:
        table = table.copy()
        table[index] = rows
        return table

    def rows_added(table: Array, index: Array, rows: Array) -> Array:
        np.add.at(table := table.copy(), index, rows)
        return table

    table, rows = normal("float32", 30, 41), normal("float32", 50 * scale, 41)
    index = np.random.default_rng(0).integers(-30, 30, rows.shape, np.int32)
    yield _traced(embedding, table, index[:, 0].copy())
    yield _traced(elements_by_index, table, index)
    yield from (_traced(function, table, index[:, 0].copy(), rows) for function in (rows_written, rows_added))


def _mixed(normal: Callable[..., Array], scale: int) -> Iterator[Case]:
    def quantised_product(a: Array, b: Array, factor: Array) -> Array:
        product: Array = (a.astype(np.int32) @ b.astype(np.int32)).astype(np.float32) * factor
        return product

    def product_of_narrow_weights(x: Array, weights: Array) -> Array:
        product: Array = x @ (weights.astype(x.dtype) / 32)
        return product

    weights = normal("int8", 100, 75)
    yield _traced(quantised_product, normal("int8", 70 * scale, 100), weights, normal("float32", 75))
    yield _traced(product_of_narrow_weights, normal("float16", 5 * scale, 100), weights)
    for name, queries, keys in (("causal attention", 75, 150), ("attention of one query", 1, 1100)):
        q, k, v = arguments = tuple(normal("float16", 1 + scale // 8, n, 32) for n in (queries, keys, keys))
        shares = np.exp(q.astype(np.float64) @ k.swapaxes(1, 2) / np.sqrt(32))
        shares *= np.tri(queries, keys, keys - queries)
        yield Case(
            name, tw.attention, arguments, shares / shares.sum(-1, keepdims=True) @ v, {"causal": True}
        )
