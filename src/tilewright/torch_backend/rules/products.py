"""Rules for matrix products and attention."""

from tilewright.frontends.numpy import Tracer
from tilewright.library.attention import Attention
from tilewright.library.products import product
from tilewright.torch_backend.rules.context import Context, Maybe, Results, translates


@translates("mm", "bmm", "mv", "dot")
def _mm(c: Context, a: Tracer, b: Tracer) -> Tracer:
    return product(a, b).astype(c.dtype)


@translates("addmm", "baddbmm")
def _addmm(c: Context, bias: Tracer, a: Tracer, b: Tracer, *, beta: float = 1, alpha: float = 1) -> Tracer:
    total = product(a, b) if alpha == 1 else product(a, b) * alpha
    if beta != 0:  # or else even NaNs in the bias are ignored
        total = total + (c.wide(bias) if beta == 1 else c.wide(bias) * beta)
    return total.astype(c.dtype)


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    c: Context,
    query: Tracer,
    key: Tracer,
    value: Tracer,
    dropout: float = 0.0,  # PyTorch chooses this operator only when there is none
    is_causal: bool = False,
    *,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> Results:
    return Attention(query, key, value, is_causal, attn_mask, scale).forward()


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    c: Context,
    grad: Tracer,
    query: Tracer,
    key: Tracer,
    value: Tracer,
    out: Tracer,
    log_total: Tracer,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Maybe = None,
    scale: float | None = None,
) -> Results:
    return Attention(query, key, value, is_causal, attn_mask, scale).backward(grad, out, log_total)
