"""Rules for reading and writing by arrays of indices.

Only `x[indices]` wraps a negative index. PyTorch's other operators refuse one, so their rules ask the graph
for a gather or a scatter that does too.
"""

from collections.abc import Sequence
from functools import partial

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.ops import Op
from tilewright.ir.sizes import same
from tilewright.library.traced import Operand, xp
from tilewright.torch_backend.rules.context import Context, Maybe, Results, translates
from tilewright.torch_backend.rules.layouts import arange

Indices = dict[int, Tracer]  # by the axis that each runs along

_SUM, _MEAN, _MAX = range(3)  # ATen's numbers for an embedding bag's `mode`


def gathered(x: Tracer, indices: Indices) -> Tracer:
    """It has the shape of the indices, and then the other axes."""
    nodes = [index.node for index in indices.values()]
    return Tracer(x.trace, x.trace.nodes.gather(x.node, [*indices], nodes, wraps=False), x.dtype)


def _scattered(x: Tracer, indices: Indices, values: Operand, combiner: Op | None = None) -> Tracer:
    """`x` with `values` put in, or combined, where `gathered` would read."""
    trace, nodes = x.trace, [index.node for index in indices.values()]
    combiner = Op.OR if combiner is Op.ADD and x.dtype == BOOL else combiner
    base = x.rounded() if combiner is None else trace.node(x, x.dtype)
    if isinstance(values, Tracer) and values.dtype == base.dtype == x.dtype:  # read where they lie
        patch = values.rounded()
    else:
        patch = trace.nodes.cast(trace.node(values, x.dtype), base.dtype)
    return Tracer(trace, trace.nodes.scatter(base, [*indices], nodes, patch, combiner, wraps=False), x.dtype)


def elementwise_indices(index: Tracer, dim: int) -> Indices:
    """`index` along `dim`, and along each other axis an element's own position."""
    return {
        axis: index
        if axis == dim % index.ndim
        else index.trace.iota(extent).reshape(extent, *[1] * (index.ndim - 1 - axis))
        for axis, extent in enumerate(index.shape)
    }


@translates("index.Tensor", "_unsafe_index.Tensor")
def _index(c: Context, x: Tracer, indices: Sequence[Maybe]) -> Tracer:
    if any(index is not None and index.dtype.kind != "i" for index in indices):
        raise UnsupportedError("a size depends on data")
    return x[_key(indices)]


@translates("index_put")
def _index_put(
    c: Context, x: Tracer, indices: Sequence[Maybe], values: Tracer, accumulate: bool = False
) -> Tracer:
    result = x.copy()
    if accumulate:
        xp.add.at(result, _key(indices), values)  # type: ignore[attr-defined]
    else:
        result[_key(indices)] = values
    return result


def _key(indices: Sequence[Maybe]) -> tuple[Tracer | slice, ...]:
    """PyTorch takes bytes for a mask."""
    return tuple(slice(None) if x is None else x != 0 if x.dtype.kind == "u" else x for x in indices)


@translates("index_select")
def _index_select(c: Context, x: Tracer, dim: int, index: Tracer) -> Tracer:
    vector = xp.atleast_1d(x)
    result = xp.moveaxis(gathered(vector, {dim % vector.ndim: index.ravel()}), 0, dim)
    return result if x.ndim else result.reshape(())


def _put_slices(
    combiner: Op | None, c: Context, x: Tracer, dim: int, index: Tracer, source: Tracer, alpha: float = 1
) -> Tracer:
    vector, slices = xp.atleast_1d(x), xp.moveaxis(xp.atleast_1d(source), dim, 0)
    slices = slices if alpha == 1 else c.wide(slices) * c.full((), alpha)
    return _scattered(vector, {dim % vector.ndim: index.ravel()}, slices, combiner).reshape(x.shape)


translates("index_copy")(partial(_put_slices, None))
translates("index_add")(partial(_put_slices, Op.ADD))


@translates("gather")
def _gather(c: Context, x: Tracer, dim: int, index: Tracer, *, sparse_grad: bool = False) -> Tracer:
    if not index.size:
        return c.full(index.shape, 0)
    return gathered(xp.atleast_1d(x), elementwise_indices(xp.atleast_1d(index), dim)).reshape(index.shape)


def _put_elements(
    combiner: Op | None, c: Context, x: Tracer, dim: int, index: Tracer, source: Operand
) -> Tracer:
    if not index.size:
        return x
    index = xp.atleast_1d(index)
    if isinstance(source, Tracer):
        source = xp.atleast_1d(source)[tuple(map(slice, index.shape))]
    return _scattered(xp.atleast_1d(x), elementwise_indices(index, dim), source, combiner).reshape(x.shape)


translates("scatter.src", "scatter.value")(partial(_put_elements, None))
translates("scatter_add")(partial(_put_elements, Op.ADD))


@translates("embedding")
def _embedding(c: Context, weight: Tracer, indices: Tracer, *for_the_gradient: object) -> Tracer:
    return gathered(weight, {0: indices})


@translates("embedding_dense_backward")
def _embedding_backward(
    c: Context, grad: Tracer, indices: Tracer, rows: int, padding_index: int, by_frequency: bool
) -> Tracer:
    grad = xp.where((indices == padding_index)[..., None], 0, c.wide(grad))
    if by_frequency:
        counts = _scattered(c.wide(c.full([rows], 0)), {0: indices}, 1, Op.ADD)
        grad = grad / gathered(counts, {0: indices})[..., None]
    return _scattered(c.full([rows, grad.shape[-1]], 0), {0: indices}, grad, Op.ADD)


@translates("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    c: Context,
    weight: Tracer,
    indices: Tracer,
    offsets: Tracer,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: Maybe = None,
    has_end: bool = False,
    padding_index: int = -1,
) -> Results:
    """Only the first result. The others are notes in a private form, for PyTorch's backward operator."""
    rows, ones = c.wide(gathered(weight, {0: indices})), c.wide(c.full((indices.shape[0], 1), 1))
    rows = rows if factors is None else rows * factors[:, None]
    reduction = Op.MAX if mode == _MAX else Op.SUM
    if padding_index >= 0:
        is_padding = (indices == padding_index)[:, None]
        rows, ones = xp.where(is_padding, reduction.identity(rows.dtype), rows), xp.where(is_padding, 0, ones)
    size = _even_size(offsets, indices.shape[0])
    pool = partial(_over_even_bags, size) if size else partial(_over_ragged_bags, offsets)
    bags = pool(reduction, rows)
    if mode != _SUM:
        counts = size if size and padding_index < 0 else pool(Op.SUM, ones)
        bags = xp.where(counts == 0, 0, bags / counts if mode == _MEAN else bags)
    return [bags[:-1] if has_end else bags]


def _even_size(offsets: Tracer, count: int) -> int | None:
    """The size of every bag, if the offsets are those that PyTorch makes for a matrix of indices."""
    size, spare = divmod(count, offsets.shape[0]) if offsets.size else (0, 0)
    if not same(spare, 0) or not size:
        return None
    even = arange(Context(offsets.trace, offsets.dtype), 0, count, size)
    return size if offsets.node is even.node else None  # equal expressions are one node


def _over_even_bags(size: int, reduction: Op, rows: Tracer) -> Tracer:
    bags = rows.reshape(rows.shape[0] // size, size, rows.shape[1])
    return bags.max(1) if reduction is Op.MAX else bags.sum(1)


def _over_ragged_bags(offsets: Tracer, reduction: Op, rows: Tracer) -> Tracer:
    """Each runs from its offset to the next, or to the end."""
    trace, (count, width), bags = rows.trace, rows.shape, offsets.shape[0]
    # An offset that goes backwards, or a first that is not 0, ends as the index -1, which is refused.
    starts = xp.where(offsets < xp.pad(offsets, (1, 0))[:-1], -1, offsets)
    bag_of_row = (
        _scattered(Context(trace, INT64).full([count + 1], 0), {0: starts}, 1, Op.ADD).cumsum()[:-1] - 1
    )
    empty = Context(trace, rows.dtype).full((bags, width), reduction.identity(rows.dtype))
    return _scattered(empty, {0: bag_of_row}, rows, reduction.combiner)
