"""Elementwise functions that NumPy lacks, and their gradients."""

import math

from tilewright.frontends.numpy import Tracer
from tilewright.library.traced import xp

_TANH_GELU_SCALE, _TANH_GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def rsqrt(x: Tracer) -> Tracer:
    return x.trace.apply("rsqrt", x)


def erf(x: Tracer) -> Tracer:
    return x.trace.apply("erf", x)


def sigmoid(x: Tracer) -> Tracer:
    return x.trace.apply("expit", x)


def softplus(x: Tracer, beta: float = 1, threshold: float = 20) -> Tracer:
    return xp.where(x * beta > threshold, x, xp.log1p(xp.exp(x * beta)) / beta)


def mish(x: Tracer) -> Tracer:
    return x * xp.tanh(softplus(x))


def elu(x: Tracer, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tracer:
    return xp.where(x > 0, x * scale, xp.expm1(x * input_scale) * (alpha * scale))


def silu_backward(grad: Tracer, x: Tracer) -> Tracer:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def gelu(x: Tracer, *, approximate: str = "none") -> Tracer:
    return x * (_tanh_gate(x) if approximate == "tanh" else _normal_cdf(x))


def gelu_backward(grad: Tracer, x: Tracer, *, approximate: str = "none") -> Tracer:
    if approximate == "tanh":
        gate, slope = _tanh_gate(x), 2 * _TANH_GELU_SCALE * (1 + 3 * _TANH_GELU_CUBIC * (x * x))
        return grad * (gate + x * gate * (1 - gate) * slope)
    return grad * (_normal_cdf(x) + x * xp.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi)))


def _tanh_gate(x: Tracer) -> Tracer:
    """(1 + tanh(u)) / 2, which is sigmoid(2u)."""
    return sigmoid(x * (2 * _TANH_GELU_SCALE + 2 * _TANH_GELU_SCALE * _TANH_GELU_CUBIC * (x * x)))


def _normal_cdf(x: Tracer) -> Tracer:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))
