"""Long loops count their rounds, which are shown only inside `progress`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

T = TypeVar("T")

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def progress(message: str = "Working") -> Iterator[None]:
    """If standard error is a terminal, show there the time so far, and a bar for each long loop inside."""
    # Imported here, so that a process that only serves a model does not pay for it.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, markup=False)
    if not console.is_terminal:
        yield
    elif (outer := _display.get()) is not None:
        with _line(outer, message, None):
            yield
    else:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        # The user's own results must still reach a pipe.
        display = Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
        )
        display.add_task(message, total=None)
        token = _display.set(display)
        try:
            with display:
                yield
        finally:
            _display.reset(token)


def counted(items: Sequence[T], description: str) -> Iterable[T]:
    display = _display.get()
    return items if display is None else _shown(display, items, description)


def _shown(display: "Progress", items: Sequence[T], description: str) -> Iterator[T]:
    with _line(display, description, len(items)) as task:
        for item in items:
            yield item
            display.advance(task)


@contextmanager
def _line(display: "Progress", description: str, total: int | None) -> Iterator["TaskID"]:
    task = display.add_task(description, total=total)
    try:
        yield task
    finally:
        display.remove_task(task)
