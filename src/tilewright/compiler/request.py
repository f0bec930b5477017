"""What an operator is asked to lower: a call with its data taken away."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_meet, may_overlap_itself
from tilewright.ir.program import Program, Scalar


class Alias(NamedTuple):
    """Two of the caller's buffers whose address ranges intersect. The first is written."""

    written: int
    other: int
    distance_bytes: int  # from the written buffer's first element to the other's


@dataclass(frozen=True)
class Request:
    """The caller's buffers are numbered inputs first, then outs. `statics` are the structural arguments."""

    inputs: tuple[Layout, ...]
    outs: tuple[Layout, ...] = ()
    statics: Hashable = ()
    scalars: tuple[Scalar, ...] = ()  # of the first call; later calls bring others
    aliases: tuple[Alias, ...] = ()

    def start_program(self, *results: Layout) -> Program:
        """A program with no steps yet. Its first results go to the outs, and any others to fresh buffers."""
        program = Program([*self.inputs, *self.outs], len(self.inputs) + len(self.outs))
        if len(self.outs) > len(results):
            raise ArgumentError(f"out holds {len(self.outs)} arrays, and there are {len(results)} results")
        for out, result in zip(self.outs, results, strict=False):
            if out.shape != result.shape:
                raise ArgumentError(f"out has shape {list(out.shape)}, the result {list(result.shape)}")
            if out.dtype != result.dtype:
                raise ArgumentTypeError(f"out has dtype {out.dtype}, the result {result.dtype}")
        fresh = map(program.add_buffer, results[len(self.outs) :])
        program.results = (*range(len(self.inputs), program.given), *fresh)
        return program


Lowering: TypeAlias = Callable[[Request], Program]


def lower_safely(lower: Lowering, request: Request) -> Program:
    """Lower arithmetic, through temporaries if an out overlaps itself or what is still to be read."""
    program = lower(request)
    if not any(map(may_overlap_itself, request.outs)) and all(
        _is_harmless(alias, program) for alias in request.aliases
    ):
        return program
    staged = lower(replace(request, outs=(), aliases=()))
    return _deliver(staged, len(request.inputs), request.outs)


def _is_harmless(alias: Alias, program: Program) -> bool:
    written, other = program.buffers[alias.written], program.buffers[alias.other]
    if not may_meet(written, other, alias.distance_bytes):
        return True
    if alias.distance_bytes or not written.same_places(other) or len(program.steps) != 1:
        return False
    return program.steps[0].may_overwrite(alias.other, alias.written)


def _deliver(staged: Program, input_count: int, outs: tuple[Layout, ...]) -> Program:
    """Give `staged` outs after its inputs, and have it copy its results there at the end."""

    def renumber(*buffers: int) -> tuple[int, ...]:
        return tuple(buffer + len(outs) * (buffer >= input_count) for buffer in buffers)

    program = replace(
        staged,
        buffers=[*staged.buffers[:input_count], *outs, *staged.buffers[input_count:]],
        given=input_count + len(outs),
        steps=[
            step._replace(writes=renumber(*step.writes), reads=renumber(*step.reads)) for step in staged.steps
        ],
        constants={renumber(buffer)[0]: array for buffer, array in staged.constants.items()},
        results=(*range(input_count, input_count + len(outs)), *renumber(*staged.results[len(outs) :])),
    )
    for out, result in zip(program.results, renumber(*staged.results[: len(outs)]), strict=False):
        program.add_copy(out, result)
    return program
