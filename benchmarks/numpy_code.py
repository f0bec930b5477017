"""Ordinary NumPy programs, written with no thought of Tilewright. The tests run them too."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Weights: TypeAlias = dict[str, Any]

# GPT-2, as a function of nested weights, and with no cache


def gelu(x: Array) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def softmax(x: Array) -> Any:
    weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


def layer_norm(x: Array, gain: Array, bias: Array) -> Any:
    mean, variance = np.mean(x, axis=-1, keepdims=True), np.var(x, axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias


def linear(x: Array, weight: Array, bias: Array) -> Any:
    return x @ weight + bias


def self_attention(x: Array, block: Weights, heads: int) -> Any:
    count, width = x.shape
    q, k, v = linear(x, **block["qkv"]).reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
    future = np.triu(np.full((count, count), -1e10, x.dtype), 1)
    mixed = softmax(q @ k.transpose(0, 2, 1) / (width // heads) ** 0.5 + future) @ v
    return linear(mixed.transpose(1, 0, 2).reshape(count, width), **block["mix"])


def gpt2(tokens: list[int], weights: Weights, heads: int) -> Any:
    """The logits of the next token."""
    x = weights["tokens"][tokens] + weights["positions"][range(len(tokens))]
    for block in weights["blocks"]:
        x = x + self_attention(layer_norm(x, **block["first_norm"]), block, heads)
        x = x + linear(gelu(linear(layer_norm(x, **block["second_norm"]), **block["up"])), **block["down"])
    return weights["tokens"] @ layer_norm(x[-1], **weights["norm"])


def gpt2_weights(width: int, layers: int, vocabulary: int, max_tokens: int) -> Weights:
    rng = np.random.default_rng(0)

    def normal(*shape: int, spread: float = 0.1) -> Array:
        return rng.standard_normal(shape, np.float32) * spread

    def dense(inputs: int, outputs: int) -> Weights:
        return {"weight": normal(inputs, outputs, spread=inputs**-0.5), "bias": normal(outputs)}

    def norm() -> Weights:
        return {"gain": 1 + normal(width), "bias": normal(width)}

    blocks = [
        {"first_norm": norm(), "qkv": dense(width, 3 * width), "mix": dense(width, width)}
        | {"second_norm": norm(), "up": dense(width, 4 * width), "down": dense(4 * width, width)}
        for _ in range(layers)
    ]
    embeddings = {"tokens": normal(vocabulary, width), "positions": normal(max_tokens, width)}
    return embeddings | {"blocks": blocks, "norm": norm()}


def generate(model: Any, prompt: list[int], count: int, weights: Weights, heads: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(np.argmax(model(tokens, weights, heads))))
    return tokens


# Training and simulation


class Adam:
    def __init__(self, parameters: list[Array], rate: float = 1e-3) -> None:
        self.parameters = parameters
        self.rate, self.beta1, self.beta2 = rate, 0.9, 0.999
        self.m = [np.zeros_like(p) for p in parameters]
        self.v = [np.zeros_like(p) for p in parameters]
        self.t = 0

    def step(self, gradients: list[Array]) -> None:
        self.t += 1
        for i, (p, g) in enumerate(zip(self.parameters, gradients, strict=True)):
            self.m[i] = self.beta1 * self.m[i] + (1 - self.beta1) * g
            self.v[i] = self.beta2 * self.v[i] + (1 - self.beta2) * g**2
            m_hat = self.m[i] / (1 - self.beta1**self.t)
            v_hat = self.v[i] / (1 - self.beta2**self.t)
            p -= self.rate * m_hat / (np.sqrt(v_hat) + 1e-8)


def im2col(images: Array, size: int, stride: int, pad: int) -> Any:
    batch, channels, height, width = images.shape
    rows, columns = (height + 2 * pad - size) // stride + 1, (width + 2 * pad - size) // stride + 1
    padded = np.pad(images, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    patches = np.zeros((batch, channels, size, size, rows, columns), images.dtype)
    for y in range(size):
        for x in range(size):
            patches[:, :, y, x] = padded[
                :, :, y : y + stride * rows : stride, x : x + stride * columns : stride
            ]
    return patches.transpose(0, 4, 5, 1, 2, 3).reshape(batch * rows * columns, -1)


def im2col_by_indices(images: Array, size: int, stride: int, pad: int) -> Any:
    _, channels, height, width = images.shape
    rows, columns = (height + 2 * pad - size) // stride + 1, (width + 2 * pad - size) // stride + 1
    padded = np.pad(images, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    down, across = np.divmod(np.tile(np.arange(size * size), channels), size)
    top, left = np.divmod(np.arange(rows * columns), columns)
    channel = np.repeat(np.arange(channels), size * size)
    return padded[:, channel[:, None], down[:, None] + stride * top, across[:, None] + stride * left]


def jacobi(u: Array, source: Array, steps: int) -> None:
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - source[1:-1, 1:-1])


def cross_entropy(logits: Array, labels: Array) -> tuple[Any, Any]:
    """The mean loss, and its gradient."""
    count = len(labels)
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_probabilities = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    loss = -log_probabilities[np.arange(count), labels].mean()
    gradient = np.exp(log_probabilities)
    gradient[np.arange(count), labels] -= 1
    gradient /= count
    return loss, gradient


def smooth(x: Array) -> Any:
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = 0.5 * y[i - 1] + x[i]
    return y


def write_row(cache: Array, row: Array, position: int) -> None:
    cache[:, position] = row
