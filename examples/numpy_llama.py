"""A small Llama in plain NumPy, with its KV cache on `self`. One decorator compiles a whole step."""

import time
from dataclasses import dataclass

import numpy as np

import tilewright as tw


@dataclass(frozen=True)
class Config:
    width: int = 192
    layers: int = 6
    heads: int = 6
    key_heads: int = 2
    vocabulary: int = 2048
    max_tokens: int = 128

    @property
    def depth(self) -> int:
        return self.width // self.heads


def random_matrix(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return rng.standard_normal((rows, columns), np.float32) / np.float32(np.sqrt(columns))


def rms_norm(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * weight


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Layer:
    def __init__(self, config: Config, rng: np.random.Generator) -> None:
        width, key_width, hidden = config.width, config.key_heads * config.depth, config.width * 8 // 3
        self.config = config
        self.wq, self.wk, self.wv, self.wo, self.gate, self.up = (
            random_matrix(rng, rows, width) for rows in (width, key_width, key_width, width, hidden, hidden)
        )
        self.down = random_matrix(rng, width, hidden)
        self.attention_norm, self.mlp_norm = np.ones((2, width), np.float32)
        self.keys = np.zeros((config.key_heads, config.max_tokens, config.depth), np.float32)
        self.values = np.zeros_like(self.keys)

    def attend(self, x: np.ndarray, start: int, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        count, config = len(x), self.config
        q, k, v = (
            (x @ w.T).reshape(count, -1, config.depth).swapaxes(0, 1) for w in (self.wq, self.wk, self.wv)
        )
        self.keys[:, start : start + count] = rotate(k, cos, sin)
        self.values[:, start : start + count] = v
        q = rotate(q, cos, sin).reshape(config.key_heads, -1, count, config.depth)
        scores = q @ self.keys[:, None].mT / config.depth**0.5
        is_seen = np.arange(config.max_tokens) <= np.arange(start, start + count)[:, None]
        mixed = softmax(np.where(is_seen, scores, -np.inf)) @ self.values[:, None]
        return mixed.reshape(config.heads, count, -1).swapaxes(0, 1).reshape(count, -1) @ self.wo.T

    def __call__(self, x: np.ndarray, start: int, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
        x = x + self.attend(rms_norm(x, self.attention_norm), start, cos, sin)
        h = rms_norm(x, self.mlp_norm)
        gate = h @ self.gate.T
        return x + (gate / (1 + np.exp(-gate)) * (h @ self.up.T)) @ self.down.T


class Llama:
    """Its weights are random."""

    def __init__(self, config: Config) -> None:
        rng = np.random.default_rng(0)
        self.embedding, self.head = (random_matrix(rng, config.vocabulary, config.width) for _ in range(2))
        self.layers = [Layer(config, rng) for _ in range(config.layers)]
        self.norm = np.ones(config.width, np.float32)
        angles = np.outer(
            np.arange(config.max_tokens), 10000 ** -(np.arange(0, config.depth, 2) / config.depth)
        )
        self.cos, self.sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        self.position = 0

    def step(self, tokens: np.ndarray) -> np.ndarray:
        """Take in these tokens, and give the logits of the next."""
        start, stop = self.position, self.position + len(tokens)
        x = self.embedding[tokens]
        for layer in self.layers:
            x = layer(x, start, self.cos[start:stop], self.sin[start:stop])
        self.position = stop
        return self.head @ rms_norm(x[-1], self.norm)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        self.position, tokens, new = 0, [], prompt
        for _ in range(count):
            new = [int(self.step(np.array(new)).argmax())]
            tokens += new
        return tokens


class FusedLlama(Llama):
    step = tw.fuse(Llama.step)


if __name__ == "__main__":
    texts = []
    for model in (Llama(Config()), FusedLlama(Config())):
        model.generate([1, 2, 3, 4], 3)  # traces and compiles
        started = time.perf_counter()
        texts.append(model.generate([5, 6, 7, 8], 100))
        print(f"{type(model).__name__}: {100 / (time.perf_counter() - started):.0f} tokens a second")
    assert texts[0] == texts[1]
    print("the tokens agree with NumPy's")
