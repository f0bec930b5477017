"""Indexing and state through `torch.compile`: a row written into a cache, and a recommender."""

import itertools
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import nn

from benchmarks.harness import Row, Run, Workload
from benchmarks.models import BACKENDS

_ROW_SHAPE = (8, 128)  # heads and depth: 4 KiB


def _compiled(function: Callable[..., object], contender: str) -> Callable[..., object]:
    backend = BACKENDS[contender]
    return function if backend is None else torch.compile(function, backend=backend, fullgraph=True)


def _assign(cache: torch.Tensor, row: torch.Tensor, position: int) -> None:
    cache[:, position : position + 1] = row[:, None]


def _index_copy(cache: torch.Tensor, row: torch.Tensor, position: torch.Tensor) -> None:
    cache.index_copy_(1, position, row[:, None])


def _cache_write(write: Callable[..., None], size_mib: int) -> Workload:
    """The position changes on every call."""
    torch.compiler.reset()
    row, places = torch.randn(_ROW_SHAPE), range(17, 25)

    def prepare(contender: str) -> Run:
        heads, depth = _ROW_SHAPE
        cache, run = torch.zeros(heads, (size_mib << 20) // row.nbytes, depth), _compiled(write, contender)
        positions = itertools.cycle(places if write is _assign else torch.tensor(places).split(1))

        def call() -> torch.Tensor:
            run(cache, row, next(positions))
            return cache

        for _ in places:
            call()
        return call

    def check(name: str, cache: torch.Tensor) -> None:
        written = cache[:, places.start : places.stop]
        if not (written == row[:, None]).all() or cache.count_nonzero() != written.count_nonzero():
            raise AssertionError(f"{name} gave a wrong result")

    return Workload({name: partial(prepare, name) for name in BACKENDS}, check)


class Recommender(nn.Module):
    """In the manner of DLRM: dense features and bags of embeddings meet in pairwise products."""

    def __init__(self, tables: int = 26, rows: int = 20_000, width: int = 64) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom = self._layers(13, 8 * width, 4 * width, width)
        self.top = self._layers(width + self.pairs.shape[1], 8 * width, 4 * width, 1)[:-1]

    @staticmethod
    def _layers(*widths: int) -> nn.Sequential:
        return nn.Sequential(
            *(x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU()))
        )

    def forward(
        self, dense: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor | None
    ) -> torch.Tensor:
        x = self.bottom(dense)
        pooled = [bag(indices[i], None if offsets is None else offsets[i]) for i, bag in enumerate(self.bags)]
        features = torch.stack([x, *pooled], 1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products / x.shape[1]], 1)).sigmoid()

    def sample(
        self, batch: int, *, is_ragged: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Bags of 8 indices, or of 8 on average."""
        tables, rows = len(self.bags), self.bags[0].num_embeddings
        dense, indices = torch.randn(batch, 13), torch.randint(rows, (tables, batch, 8))
        offsets = torch.randint(8 * batch, (tables, batch)).sort().values
        offsets[:, 0] = 0
        return (dense, indices.flatten(1), offsets) if is_ragged else (dense, indices, None)


_recommender = cache(Recommender)


def _recommend(batch: int, is_ragged: bool) -> Workload:
    torch.compiler.reset()
    model = _recommender()
    inputs = model.sample(batch, is_ragged=is_ragged)
    expected = model(*inputs)

    def check(name: str, result: torch.Tensor) -> None:
        torch.testing.assert_close(result, expected, msg=f"{name} gave a wrong result")

    return Workload(
        {name: lambda name=name: partial(_compiled(model, name), *inputs) for name in BACKENDS}, check
    )


PEERS = ("PyTorch", "Inductor")
INDEXED = [
    *(
        Row(f"{name} of a 4 KiB row, cache of {size_mib} MiB", partial(_cache_write, write, size_mib))
        for name, write in (("assignment", _assign), ("index_copy_", _index_copy))
        for size_mib in (1, 256)
    ),
    *(
        Row(f"recommender, {kind} bags, batch {batch}", partial(_recommend, batch, kind == "ragged"))
        for kind in ("equal", "ragged")
        for batch in (16, 1024)
    ),
]
