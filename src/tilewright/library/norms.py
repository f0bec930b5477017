"""Norms and softmax. Statistics keep their dims."""

import math

from tilewright.frontends.numpy import Tracer
from tilewright.frontends.numpy.reductions import moments
from tilewright.library.activations import rsqrt
from tilewright.library.traced import Axes, Operand, xp


def standardised(x: Tracer, axes: Axes, eps: Operand) -> tuple[Tracer, Tracer, Tracer, Tracer]:
    """(x - mean) * rstd, and then the mean, the variance and rstd."""
    centred, mean, variance = moments(x, axes)
    rstd = rsqrt(variance + eps)
    return centred * rstd, mean, variance, rstd


def rms_normalised(x: Tracer, axes: Axes, eps: Operand) -> Tracer:
    return x * rsqrt(xp.mean(x * x, axes, keepdims=True) + eps)


def affine(x: Tracer, weight: Tracer | None, bias: Tracer | None = None) -> Tracer:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _below_maximum(x: Tracer, axes: Axes) -> Tracer:
    return x - xp.max(x, axes, keepdims=True) if x.size else x


def softmax(x: Tracer, axes: Axes) -> Tracer:
    weights = xp.exp(_below_maximum(x, axes))
    # The sum is from 1 to the row's length, so its reciprocal is safe, and saves a division per element.
    return weights * (1 / xp.sum(weights, axes, keepdims=True))


def log_softmax(x: Tracer, axes: Axes) -> Tracer:
    shifted = _below_maximum(x, axes)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axes, keepdims=True))


def masked_softmax(x: Tracer, axes: Axes) -> tuple[Tracer, Tracer]:
    """The softmax, and the logarithm of its denominator. Both are 0 for a row that is all -inf."""
    peak = xp.max(x, axes, keepdims=True)
    is_masked = peak == -math.inf
    shift = xp.where(is_masked, 0, peak)
    weights = xp.exp(x - shift)
    total = xp.where(is_masked, 1, xp.sum(weights, axes, keepdims=True))
    return weights * (1 / total), shift + xp.log(total)


def logsumexp(x: Tracer, axes: Axes) -> Tracer:
    peak = xp.max(x, axes, keepdims=True, initial=None if x.size else 0)
    shift = xp.where(xp.isinf(peak), 0, peak)
    return shift + xp.log(xp.sum(xp.exp(x - shift), axes, keepdims=True))


def vector_norm(x: Tracer, axes: Axes, order: float) -> Tracer:
    if math.isinf(order):
        return (xp.max if order > 0 else xp.min)(abs(x), axes, keepdims=True)
    if order == 0:
        return xp.sum(x != 0, axes, x.dtype, keepdims=True)
    return xp.sum(x * x if order == 2 else abs(x) ** order, axes, keepdims=True) ** (1 / order)
