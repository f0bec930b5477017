"""Attention over [batch, heads, tokens, depth], and its gradients.

Arrays come in their own dtypes, and every product's operands are rounded to those: a matrix unit is many
times as fast on 16 bits.
"""

import math
from typing import NamedTuple

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.sizes import pinned
from tilewright.library.norms import masked_softmax
from tilewright.library.products import product
from tilewright.library.traced import widened, xp


class Attention(NamedTuple):
    """Keys and values may have fewer heads. `mask` is added. Causal aligns the first query and key."""

    query: Tracer
    key: Tracer
    value: Tracer
    is_causal: bool
    mask: Tracer | None
    scale: float | None

    def forward(self) -> tuple[Tracer, Tracer]:
        """The result, and the logarithm of each softmax's denominator."""
        weights, log_total = masked_softmax(self._scores(), (-1,))
        return product(weights.astype(self.value.dtype), self._for_each_head(self.value)), log_total.squeeze(
            -1
        )

    def backward(self, grad: Tracer, out: Tracer, log_total: Tracer) -> tuple[Tracer, Tracer, Tracer]:
        """The gradients of the query, the key and the value, given what `forward` returned."""
        weights = xp.exp(self._scores() - log_total[..., None])
        grad_weights = product(grad, self._for_each_head(self.value).mT)
        expected = xp.sum(widened(grad) * widened(out), -1, keepdims=True)
        grad_scores = self._scaled(weights * (grad_weights - expected)).astype(grad.dtype)
        return (
            product(grad_scores, self._for_each_head(self.key)),
            self._over_shared_heads(product(grad_scores.mT, self.query)),
            self._over_shared_heads(product(weights.astype(grad.dtype).mT, grad)),
        )

    def _scores(self) -> Tracer:
        scores = self._scaled(product(self.query, self._for_each_head(self.key).mT))
        if self.is_causal:
            rows, columns = (scores.trace.iota(n, FLOAT32) for n in scores.shape[-2:])
            scores = xp.where(columns <= rows[:, None], scores, -math.inf)
        return scores if self.mask is None else scores + self.mask

    def _scaled(self, x: Tracer) -> Tracer:
        return x * (1 / math.sqrt(max(pinned(self.query.shape[-1]), 1)) if self.scale is None else self.scale)

    def _for_each_head(self, x: Tracer) -> Tracer:
        heads = self.query.shape[1]
        return x if x.shape[1] == heads else x.repeat(heads // x.shape[1], 1)

    def _over_shared_heads(self, x: Tracer) -> Tracer:
        batch, heads = self.key.shape[:2]
        return x.reshape(batch, heads, x.shape[1] // heads, *x.shape[2:]).sum(2)
