"""`tw.attention`: a traced formula, which the compiler makes a chain as it would one written by hand."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from tilewright.api.dispatch import Operator
from tilewright.compiler.targets import Target
from tilewright.frontends.numpy import Symbol, Tracer
from tilewright.ir.dtypes import BOOL, FLOATS, promote, require_float, working_dtype
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout, Shape, broadcast_shapes
from tilewright.library.attention import Attention
from tilewright.library.traced import xp
from tilewright.runtime.arrays import Array


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Array = None,
    target: Target = "cpu",
) -> Array:
    """softmax(q @ k.mT * scale + mask) @ v, over [..., heads, tokens, depth].

    Batch axes broadcast, and `k` and `v` may have fewer heads, each of which serves a run of the query's. A
    bool `mask` keeps where it is True, and a float one is added. `causal` aligns the last query with the last
    key. A query with no key left gives 0. `scale` defaults to depth ** -0.5.
    """
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, Real | Symbol)):
        raise ArgumentTypeError(f"scale must be a number or None, not {type(scale).__name__}")
    inputs = (q, k, v) if mask is None else (q, k, v, mask)
    return _ATTENTION(inputs, bool(causal), () if scale is None else (scale,), out, target)


def _formula(arrays: Sequence[Tracer], is_causal: bool, scalars: Sequence[Any]) -> Tracer:
    (q, k, v, *masks), trace = arrays, arrays[0].trace
    batch = _batch_of(q, k, v)
    dtype, scores_shape = promote(q.dtype, k.dtype, v.dtype), (*batch, q.shape[-2], k.shape[-2])
    for mask in masks:
        if mask.dtype != BOOL and mask.dtype not in FLOATS:
            raise ArgumentTypeError(
                f"mask has dtype {mask.dtype}: it must be bool, to keep, or float, to add"
            )
        Layout.dense(mask.shape, BOOL).broadcast_to(scores_shape, "mask")
    if not math.prod(scores_shape):
        return trace.converted(xp.broadcast_to(trace.lift(0.0), (*scores_shape[:-1], v.shape[-1])), dtype)

    def spread(x: Tracer) -> Tracer:
        heads = batch[-1:] if x is q or x.ndim < 3 else x.shape[-3:-2]
        x = x if x.dtype == dtype else x.astype(dtype)
        return xp.broadcast_to(x, (*batch[:-1], *heads, *x.shape[-2:])) if batch else x[None]

    scale = trace.converted(scalars[0], working_dtype(dtype)) if scalars else None
    offset = k.shape[-2] - q.shape[-2]
    formula = Attention(
        spread(q), spread(k), spread(v), is_causal, masks[0] if masks else None, scale, offset
    )
    return trace.converted(formula.forward()[0].reshape(*scores_shape[:-1], v.shape[-1]), dtype)


def _batch_of(q: Tracer, k: Tracer, v: Tracer) -> Shape:
    """The result's axes before its tokens."""
    shapes = f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
    for name, x in zip("qkv", (q, k, v), strict=True):
        require_float(name, x.dtype)
        if x.ndim < 2:
            raise ArgumentError(f"{shapes}: each must end in [tokens, depth]")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ArgumentError(f"{shapes}: q and k must have one depth, and k and v as many tokens")
    heads = q.shape[-3] if q.ndim > 2 else 1

    def with_every_head(shape: Shape) -> Shape:
        is_grouped = len(shape) > 2 and shape[-3] and heads % shape[-3] == 0
        return (*shape[:-3], heads) if is_grouped else shape[:-2]

    try:
        return broadcast_shapes(q.shape[:-2], with_every_head(k.shape), with_every_head(v.shape))
    except ArgumentError:
        raise ArgumentError(
            f"{shapes}: batch axes must broadcast, and the heads of k and v divide those of q"
        ) from None


_ATTENTION = Operator("attention", formula=_formula)
