"""Rules for matrix products and attention."""

import math
from typing import Any

import numpy as np

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import FLOATS, working_dtype
from tilewright.ir.errors import UnsupportedError
from tilewright.torch_backend.batches import batched_product
from tilewright.torch_backend.rules.context import Context, rounded, translates, widened
from tilewright.torch_backend.rules.reductions import masked_softmax


def _product(a: Any, b: Any) -> Any:
    """a @ b in the working precision. An operand of 16 bits is rounded, as it must be in memory anyway."""
    if a.dtype not in FLOATS:
        raise UnsupportedError(f"a product of {a.dtype}")
    dtype = working_dtype(a.dtype)
    return Tracer(a.trace, batched_product(a.trace.nodes, rounded(a).node, rounded(b).node, dtype), dtype)


@translates("mm", "bmm", "mv", "dot")
def _mm(c: Context, a: Any, b: Any) -> Any:
    return _product(a, b).astype(c.dtype)


@translates("addmm", "baddbmm")
def _addmm(c: Context, bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    total = _product(a, b) if alpha == 1 else _product(a, b) * alpha
    if beta != 0:  # or else even NaNs in the bias are ignored
        total = total + (c.wide(bias) if beta == 1 else c.wide(bias) * beta)
    return total.astype(c.dtype)


def _for_each_head(x: Any, query: Any) -> Any:
    """Keys or values, repeated for the query's heads that share them."""
    return x if x.shape[1] == query.shape[1] else x.repeat(query.shape[1] // x.shape[1], 1)


def _scale(query: Any, scale: float | None) -> float:
    return 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale


def _scores(query: Any, key: Any, is_causal: bool, mask: Any, scale: float | None) -> Any:
    scores = _product(query, _for_each_head(key, query).mT) * _scale(query, scale)
    if is_causal:
        rows, columns = (query.trace.lift(np.arange(n, dtype=np.float32)) for n in scores.shape[-2:])
        scores = np.where(columns <= rows[:, None], scores, -math.inf)
    return scores if mask is None else scores + mask


@translates("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    c: Context,
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,  # PyTorch chooses this operator only when there is none
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    weights, log_total = masked_softmax(_scores(query, key, is_causal, attn_mask, scale), -1)
    return _product(weights, _for_each_head(value, query)), log_total.squeeze(-1)


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    c: Context,
    grad: Any,
    query: Any,
    key: Any,
    value: Any,
    out: Any,
    log_total: Any,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Any:
    def over_shared_heads(x: Any) -> Any:
        return x.reshape(*key.shape[:2], query.shape[1] // key.shape[1], *x.shape[2:]).sum(2)

    weights = np.exp(_scores(query, key, is_causal, attn_mask, scale) - log_total[..., None])
    grad_weights = _product(grad, _for_each_head(value, query).mT)
    expected = np.sum(widened(grad) * widened(out), -1, keepdims=True)
    grad_scores = weights * (grad_weights - expected) * _scale(query, scale)
    return (
        _product(grad_scores, _for_each_head(key, query)),
        over_shared_heads(_product(grad_scores.mT, query)),
        over_shared_heads(_product(weights.mT, grad)),
    )
