"""Rules for the layers that only an exported graph holds whole. PyTorch would spell them by device."""

import math

from tilewright.frontends.numpy import Tracer
from tilewright.ir.layout import broadcast_shapes
from tilewright.library.attention import Attention
from tilewright.library.products import product
from tilewright.library.traced import xp
from tilewright.torch_backend.rules.composites import dropout
from tilewright.torch_backend.rules.context import Context, Maybe, translates_exported


@translates_exported("linear")
def _linear(c: Context, x: Tracer, weight: Tracer, bias: Maybe = None) -> Tracer:
    total = product(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight.T)
    total = total if bias is None else total + c.wide(bias)
    return total.astype(c.dtype).reshape(x.shape[:-1] + weight.shape[:-1])


@translates_exported("_int_mm")
def _int_mm(c: Context, a: Tracer, b: Tracer) -> Tracer:
    return a.astype(c.dtype) @ b.astype(c.dtype)


@translates_exported("scaled_dot_product_attention")
def _attention(
    c: Context,
    query: Tracer,
    key: Tracer,
    value: Tracer,
    attn_mask: Maybe = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tracer:
    dropout(c, query, dropout_p, train=True)
    own_axes = 3 if enable_gqa else 2
    batch = broadcast_shapes(*(x.shape[:-own_axes] for x in (query, key, value)))
    query, key, value = (xp.broadcast_to(x, batch + x.shape[-own_axes:]) for x in (query, key, value))
    if query.ndim == 2:
        return Attention(query[None], key[None], value[None], is_causal, attn_mask, scale).forward()[0][0]
    return Attention(query, key, value, is_causal, attn_mask, scale).forward()[0]
