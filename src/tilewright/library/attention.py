"""Attention over [..., heads, tokens, depth], and its gradients.

Arrays come in their own dtypes, and every product's operands are rounded to those: a matrix unit is many
times as fast on 16 bits.
"""

import math
from typing import NamedTuple

from tilewright.frontends.numpy import Tracer
from tilewright.ir.dtypes import BOOL, FLOAT32, INT64
from tilewright.ir.sizes import at_most, pinned
from tilewright.library.norms import masked_softmax
from tilewright.library.products import product
from tilewright.library.traced import Operand, widened, xp


class Attention(NamedTuple):
    """Keys and values may have fewer heads. A bool `mask` keeps where it is True, and any other is added.

    If causal, query i sees the keys up to i + `offset`.
    """

    query: Tracer
    key: Tracer
    value: Tracer
    is_causal: bool
    mask: Tracer | None
    scale: Operand | None
    offset: int = 0

    def forward(self) -> tuple[Tracer, Tracer]:
        """The result, and the logarithm of each softmax's denominator."""
        weights, log_total = masked_softmax(self._scores(), (-1,))
        result = product(weights.astype(self.value.dtype), self._for_each_head(self.value))
        return result, log_total.squeeze(-1)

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
        if self.mask is not None and self.mask.dtype == BOOL:
            scores = xp.where(self.mask, scores, -math.inf)
        elif self.mask is not None:
            scores = scores + scores.trace.converted(self.mask, scores.dtype)
        rows, columns = scores.shape[-2:]
        if self.is_causal and not at_most(columns - 1, self.offset):
            # Every Ascend chip compares floats, which count exactly this far.
            dtype = FLOAT32 if rows <= 1 << 24 and columns <= 1 << 24 else INT64
            last, position = (scores.trace.iota(extent, dtype) for extent in (rows, columns))
            scores = xp.where(position <= (last + self.offset)[:, None], scores, -math.inf)
        return scores

    def _scaled(self, x: Tracer) -> Tracer:
        return x * (1 / math.sqrt(max(pinned(self.query.shape[-1]), 1)) if self.scale is None else self.scale)

    def _for_each_head(self, x: Tracer) -> Tracer:
        heads = self.query.shape[-3]
        return x if x.shape[-3] == heads else x.repeat(heads // x.shape[-3], -3)

    def _over_shared_heads(self, x: Tracer) -> Tracer:
        batch, heads = self.key.shape[:2]
        return x.reshape(batch, heads, x.shape[1] // heads, *x.shape[2:]).sum(2)
