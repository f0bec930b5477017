"""Reading the tasks that CANN's profilers list in op_summary.csv, kernel_details.csv or OpBasicInfo.csv."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tilewright.ir.errors import ArgumentError
from tilewright.ir.layout import Shape

_HEADINGS = {
    "duration": ("taskdurationus", "durationus"),
    "name": ("opname", "name"),
    "type": ("optype", "type"),
    "shapes": ("inputshapes",),
    "dtypes": ("inputdatatypes",),
    "formats": ("inputformats",),
    "result_shapes": ("outputshapes",),
    "result_dtypes": ("outputdatatypes",),
    "unit": ("tasktype", "acceleratorcore"),
    "hf32": ("hf32eligible",),
    "S": ("aicscalartimeus", "aivscalartimeus"),
    "V": ("aivvectimeus",),
    "M": ("aicmactimeus",),
    "MTE1": ("aicmte1timeus",),
    "MTE2": ("aicmte2timeus", "aivmte2timeus"),
    "MTE3": ("aivmte3timeus",),
    "FIX": ("aicfixpipetimeus",),
}
"""Each field's columns, in lower case and without punctuation."""
_PIPES = [name for name in _HEADINGS if name.isupper()]
_ABSENT = ("", "N/A", "NA")
_DTYPES = {"float": "float32", "bf16": "bfloat16", "double": "float64"}


class Operand(NamedTuple):
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Operation(NamedTuple):
    """What a task computed, as far as the file says."""

    type: str
    inputs: tuple[Operand, ...]
    results: tuple[Operand, ...]
    is_fractal: bool
    is_hf32: bool
    is_on_cores: bool


class Task(NamedTuple):
    name: str
    operation: Operation
    time_us: float
    pipes_us: Mapping[str, float]
    """Means over the cores."""


def read_tasks(path: Path) -> list[Task]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    heading = re.search(r"^.*Duration ?\(us\).*$", text, re.MULTILINE | re.IGNORECASE)
    if heading is None:
        raise ArgumentError(f"{path} has no column 'Task Duration(us)': give msprof's op_summary_*.csv")
    delimiter, lines_before = max(",;\t|", key=heading[0].count), text.count("\n", 0, heading.start())
    rows = csv.reader(io.StringIO(text[heading.start() :]), delimiter=delimiter, skipinitialspace=True)
    tasks = []
    try:
        columns = [_key(cell) for cell in next(rows)]
        for row in rows:
            # Files of several devices are often joined, each with its heading, and a spreadsheet adds totals.
            keys = list(map(_key, row))
            if any(keys) and keys != columns and keys[:2] not in (["total", ""], ["sum", ""]):
                tasks.append(_task(columns, row, decimal_comma=delimiter == ";"))
    except (ValueError, csv.Error) as error:
        raise ArgumentError(f"{path}, line {lines_before + rows.line_num}: {error}") from None
    if not tasks:
        raise ArgumentError(f"{path} lists no tasks")
    return tasks


def _key(heading: str) -> str:
    return re.sub("[^a-z0-9]", "", heading.lower())


def _task(columns: list[str], row: list[str], *, decimal_comma: bool) -> Task:
    while columns and not columns[-1]:
        columns = columns[:-1]
    if len(row) < len(columns) or any(map(str.strip, row[len(columns) :])):
        raise ValueError(f"it has {len(row)} cells, and the heading has {len(columns)}")
    cells = {column: cell.strip().strip('"') for column, cell in zip(columns, row, strict=False)}

    def texts(field: str) -> list[str]:
        return [cells[column] for column in _HEADINGS[field] if cells.get(column, "").upper() not in _ABSENT]

    def text(field: str) -> str:
        return next(iter(texts(field)), "")

    def microseconds(cell: str) -> float:
        number = cell.replace(",", ".") if decimal_comma else cell
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", number):
            what = f"{cell!r} is not" if cell else "its duration is missing, and must be"
            raise ValueError(f"{what} a number of microseconds, such as 1234.5")
        return float(number)

    operation = Operation(
        text("type") or text("name"),
        _operands(text("shapes"), text("dtypes")),
        _operands(text("result_shapes"), text("result_dtypes")),
        is_fractal="FRACTAL" in text("formats").upper(),
        is_hf32=text("hf32").upper() == "YES",
        is_on_cores=not re.search("CPU|HCCL|COMMUNICATION", text("unit").upper()),
    )
    pipes_us = {pipe: max(map(microseconds, texts(pipe)), default=0) for pipe in _PIPES}
    return Task(text("name"), operation, microseconds(text("duration")), pipes_us)


def _operands(shapes: str, dtypes: str) -> tuple[Operand, ...]:
    """From "8,128;;128" and "FLOAT;FLOAT;DT_BF16". A scalar has an empty shape."""
    names = [name.strip().lower().removeprefix("dt_") for name in dtypes.split(";")]
    if not re.fullmatch(r"[-\d,; ]*", shapes):
        raise ValueError(f"{shapes!r} is not a list of shapes, such as 8,128;128")
    extents = [tuple(map(int, re.findall(r"-?\d+", shape))) for shape in shapes.split(";")]
    extents += [()] * (len(names) - len(extents))
    pairs = zip(extents, names, strict=False)
    return tuple(
        Operand(shape, _DTYPES.get(name, name)) for shape, name in pairs if name not in ("", "undefined")
    )
