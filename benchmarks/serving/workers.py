"""A contender in a process of its own, so that engines share no thread pool and no allocator."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving import COMPILED, engines

_ROUND_SECONDS = 0.1

_subject: Any = None


class Worker:
    """Holds `make(*arguments)` in a new process."""

    def __init__(self, make: Callable[..., object], *arguments: object) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_hold, make, *arguments).result()

    def call(self, method: str, *arguments: object) -> Any:
        return self._process.submit(_call, method, *arguments).result()

    def close(self) -> None:
        self._process.shutdown()


def _hold(make: Callable[..., object], *arguments: object) -> None:
    global _subject
    _subject = make(*arguments)


def _call(method: str, *arguments: object) -> object:
    return getattr(_subject, method)(*arguments)


def convert(name: str, *arguments: object) -> None:
    from benchmarks.serving import sources

    getattr(sources, name)(*arguments)


class Encoding:
    def __init__(self, row: str, engine: str, width: str, path: Path, reference: Path) -> None:
        if engine == COMPILED:
            from benchmarks.serving import sources

            self._encode = sources.compiled_encoder(row, width)
        else:
            self._encode = engines.ENCODERS[engine](path, width)
        arrays = np.load(reference)
        self._cases = [[arrays[x] for x in names] for _, names in groupby(arrays, lambda x: x.split()[0])]
        if len(self._cases) > 1:  # at sizes that the row does not have
            for shape in ((5, 70), (1, 70)):
                self._encode(np.ones(shape, np.int64), np.ones(shape, np.int64))
        else:
            self.error()

    def error(self) -> float:
        """The norm of the difference from eager in float32, over the norm of that."""
        squares = [(np.sum((self._encode(*x) - y) ** 2), np.sum(y**2)) for *x, y in self._cases]
        return float(np.sqrt(np.divide(*np.sum(squares, 0))))

    def round(self, number: int) -> float:
        """The seconds of its median pass."""
        times = [time.perf_counter()]
        while times[-1] - times[0] < _ROUND_SECONDS:
            for *arrays, _ in self._cases:
                self._encode(*arrays)
            times.append(time.perf_counter())
        return float(np.median(np.diff(times)))


class Generating:
    ANSWER_TOKENS = 64
    # No round meets a length that an earlier one, or the warming up, has met.
    PROMPT_TOKENS, WARMING_TOKENS = (256, 192, 320, 128, 384), (100, 450)

    def __init__(self, engine: str, width: str, path: Path, text: Path) -> None:
        self._text, self._times = np.load(text), list[float]()
        self._tokens, self._generate = self._text["tokens"], self._greedy
        if engine == COMPILED:
            from benchmarks.serving import sources

            self._generate = sources.compiled_generate(width, self._note_time)
        else:
            self._decode = engines.DECODERS[engine](path, width)
        for length in self.WARMING_TOKENS:
            self._generate(self._tokens[:length], 4)

    def _note_time(self) -> None:
        self._times.append(time.perf_counter())

    def _greedy(self, tokens: Any, count: int) -> list[int]:
        answer, past = [], 0
        for _ in range(count):
            answer.append(int(self._decode(tokens, past).argmax()))
            past, tokens = past + len(tokens), np.array(answer[-1:])
            self._note_time()
        return answer

    def round(self, number: int) -> tuple[float, float]:
        """Tokens a second in reading the prompt, and in answering."""
        length, start, self._times = self.PROMPT_TOKENS[number], time.perf_counter(), []
        self._generate(self._tokens[:length], self.ANSWER_TOKENS)
        first, *rest = self._times
        return length / (first - start), len(rest) / (rest[-1] - first)

    def agreement(self) -> int:
        """How many tokens of its answer are eager's, before the first that is not."""
        is_same = np.asarray(self._generate(self._tokens[:256], self.ANSWER_TOKENS)) == self._text["answer"]
        return int(np.cumprod(is_same).sum())

    def quality(self) -> tuple[float, float]:
        """Perplexity, a token at a time, and the mean divergence from eager in float32, in nats."""
        surprises, divergences = [], []
        self._decode(self._tokens[:2], 0)
        for past, (expected, following) in enumerate(
            zip(self._text["scores"][2:], self._tokens[3:], strict=False), 2
        ):
            scores = self._decode(self._tokens[past : past + 1], past).astype(np.float64)
            scores -= scores.max()
            scores -= np.log(np.exp(scores).sum())
            surprises.append(-scores[following])
            divergences.append(np.sum(np.exp(expected) * (expected - scores)))
        return float(np.exp(np.mean(surprises))), float(np.mean(divergences))


class Reading:
    """The limit on generation: every token reads all the weights."""

    def __init__(self, size_bytes: int) -> None:
        from benchmarks.limits import read_limit

        self._runs = read_limit(size_bytes).runs

    def round(self, number: int) -> float:
        """Passes a second, by the quickest method."""
        rates = []
        for run in self._runs:
            run()
            start = time.perf_counter()
            for _ in range(8):
                run()
            rates.append(8 / (time.perf_counter() - start))
        return max(rates)
