"""A kernel's Ascend C, with the line on which each of its instructions stands."""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ascend.export.kernels import KernelPrinter
from tilewright.ascend.export.names import project_name
from tilewright.ascend.export.text import render
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.program import Call, Program, Statement

_MARK = "\0"


class Listing(NamedTuple):
    lines: list[str]
    line_numbers: dict[Instruction, int]
    """Counted from 1."""


class _MarkingPrinter(KernelPrinter):
    """Ends each line that makes a call with a mark and the index of its instruction in `marked`."""

    def __init__(self, program: Program) -> None:
        super().__init__(program, project_name(program.name))
        self.marked: list[Instruction] = []

    def statement(self, statement: Statement) -> Iterator[str]:
        lines = list(super().statement(statement))
        if isinstance(statement, Call):
            # Declarations may come before the call, and a chip may have another name for it.
            call = next((n for n, line in enumerate(lines) if statement.instruction.name in line), -1)
            lines[call] += f"{_MARK}{len(self.marked)}"
            self.marked.append(statement.instruction)
        yield from lines


def listing(program: Program) -> Listing:
    printer, result = _MarkingPrinter(program), Listing([], {})
    definitions = (line for text in printer.definitions(program.body) for line in (*text.splitlines(), ""))
    for line in (*printer.tiling_struct(), *definitions, *printer.kernel_definition()):
        code, _, index = line.partition(_MARK)
        if index:
            result.line_numbers.setdefault(printer.marked[int(index)], len(result.lines) + 1)
        result.lines.extend(render([code]).splitlines())
    return result
