"""Laying out lines of C."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from tilewright.ascend.ir.spelling import INDENT
from tilewright.ir.dtypes import unsigned

COLUMNS = 110
_OPERATOR = re.compile(r" (?:[-+?:]|&&|\|\|) ")


def render(lines: Iterable[str]) -> str:
    """The text of a file, with long lines broken at commas or operators."""
    return "".join(f"{piece.rstrip()}\n" for line in lines for piece in _wrap(line))


def comment(text: str) -> list[str]:
    """A paragraph as a comment, whatever it holds. A backslash at a line's end would continue it."""
    printable = "".join(c if c.isprintable() and c != "\\" else " " for c in text)
    return [f"// {line}" for line in textwrap.wrap(printable, COLUMNS - 3)]


def block(head: str, body: Iterable[str], close: str = "}") -> list[str]:
    """A struct, an initialiser or a statement with braces."""
    return [f"{head} {{", *(INDENT + line for line in body), close]


def function(signature: str, body: Iterable[str]) -> list[str]:
    return [signature, "{", *(INDENT + line for line in body), "}", ""]


def c_header(
    guard: str, preface: Iterable[str], body: Iterable[str], includes: Iterable[str] = ()
) -> list[str]:
    """A header that C and C++ can both include."""
    return [
        *preface,
        f"#ifndef {guard}",
        f"#define {guard}",
        "",
        "#include <stdint.h>",
        *(f'#include "{name}"' for name in includes),
        "",
        *("#ifdef __cplusplus", 'extern "C" {', "#endif"),
        "",
        *body,
        *("#ifdef __cplusplus", "}", "#endif"),
        f"#endif  // {guard}",
    ]


def table(qualifiers: str, name: str, contents: NDArray[Any] | None) -> list[str]:
    """An array with these bits."""
    assert contents is not None
    words = contents.view(unsigned(contents.itemsize))
    suffix = "u" if words.itemsize == 8 else ""
    values = ", ".join(f"{word}{suffix}" for word in words.tolist())
    return [f"{qualifiers} {words.dtype}_t {name}[] = {{{values}}};", ""]


def _wrap(line: str) -> Iterator[str]:
    code = line.lstrip()
    indent = line[: len(line) - len(code)] + INDENT
    if len(line) <= COLUMNS or code.startswith(("//", "#", '"', 'return "')):
        yield line
        return
    marks = max(_lists(line), key=lambda marks: marks[-1] - marks[0], default=[0])
    depths = {
        match.end(): line.count("(", 0, match.end()) - line.count(")", 0, match.end())
        for match in _OPERATOR.finditer(line, len(indent), COLUMNS + 1)
    }
    outermost = min(reversed(depths), key=depths.__getitem__, default=0)  # the last of those least nested
    if outermost and (len(marks) == 1 or (depths[outermost] <= 0 and marks[-1] - marks[0] < len(code) // 2)):
        yield line[:outermost]
        yield from _wrap(indent + line[outermost:])
    elif len(marks) > 1:
        yield line[: marks[0] + 1]
        stops = [*(comma + 1 for comma in marks[1:-1]), None]
        yield from _fill([line[a + 1 : b].strip() for a, b in zip(marks, stops, strict=False)], indent)
    else:
        yield line


def _fill(items: Sequence[str], indent: str) -> Iterator[str]:
    row = indent + items[0]
    for item in items[1:]:
        if len(row) + 1 + len(item) > COLUMNS:
            yield from _wrap(row)
            row = indent + item
        else:
            row += f" {item}"
    yield from _wrap(row)


def _lists(line: str) -> Iterator[list[int]]:
    """For each list in brackets, the positions of its opening, its commas and its end."""
    open_lists: list[list[int]] = []
    for position, character in enumerate(line):
        is_spaced = line[position - 1] == " "  # which tells a comparison from a template's bracket
        if character in "({[" or (character == "<" and not is_spaced):
            open_lists.append([position])
        elif open_lists and character == ",":
            open_lists[-1].append(position)
        elif open_lists and (character in ")}]" or (character == ">" and not is_spaced)):
            marks = open_lists.pop()
            if len(marks) > 1 and character != ">":
                yield [*marks, position]
