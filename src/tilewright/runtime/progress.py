"""Long loops count their rounds, for whoever is watching. The library itself prints nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")


class Watcher(Protocol):
    def __call__(self, items: Sequence[T], description: str) -> Iterable[T]: ...


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def counted(items: Sequence[T], description: str) -> Iterable[T]:
    watcher = _watcher.get()
    return items if watcher is None else watcher(items, description)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
