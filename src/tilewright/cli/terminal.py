"""What every command says, and where: results on standard output, progress and mistakes on standard error."""

import functools
import json
import sys
from collections.abc import Callable
from typing import ParamSpec

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tilewright.ir.errors import ArgumentError, ArgumentTypeError, Error, InternalError

P = ParamSpec("P")

FAILED = 1
MISUSED = 2


def reporting_mistakes(command: Callable[P, None]) -> Callable[P, None]:
    """Turn what a user can cause into one message and an exit code. Our own bugs keep their traceback."""

    @functools.wraps(command)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except (InternalError, BrokenPipeError):
            raise
        except (Error, OSError, MemoryError) as error:
            print(f"error: {_message(error)}", file=sys.stderr)
            is_misuse = isinstance(error, ArgumentError | ArgumentTypeError)
            raise typer.Exit(MISUSED if is_misuse else FAILED) from None

    return guarded


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def table(title: str, *headings: str) -> Table:
    """An empty table. A heading that starts with ">" is that of a column of numbers."""
    columns = (Column(h.lstrip(">"), justify="right" if h[:1] == ">" else "left") for h in headings)
    return Table(*columns, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)


def show(results: Table) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a pipe has no edge at which to wrap
    console.print(results)


def show_json(data: object) -> None:
    print(json.dumps(data, indent=2))
