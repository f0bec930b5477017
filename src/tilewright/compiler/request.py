"""What an operator is asked to lower: a call with its data taken away."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import dropwhile

from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_meet, may_overlap_itself
from tilewright.ir.program import Buffer, Draft, Program, Role, Scalar
from tilewright.runtime.executable import Alias


@dataclass(frozen=True)
class Request:
    """The caller's buffers are numbered inputs first, then outs. `statics` are the structural arguments."""

    inputs: tuple[Layout, ...]
    outs: tuple[Layout, ...] = ()
    statics: Hashable = ()
    scalars: tuple[Scalar, ...] = ()  # of the first call; later calls bring others
    aliases: tuple[Alias, ...] = ()

    def start_program(self, *results: Layout) -> Draft:
        """A program with no steps yet. Its first results go to the outs, and any others to fresh buffers."""
        if len(self.outs) > len(results):
            raise ArgumentError(f"out holds {len(self.outs)} arrays, and there are {len(results)} results")
        for out, result in zip(self.outs, results, strict=False):
            if out.shape != result.shape:
                raise ArgumentError(f"out has shape {list(out.shape)}, the result {list(result.shape)}")
            if out.dtype != result.dtype:
                raise ArgumentTypeError(f"out has dtype {out.dtype}, the result {result.dtype}")
        draft = Draft(Buffer(layout, Role.INPUT) for layout in self.inputs)
        draft.results += (draft.add_buffer(out, Role.STATE).buffer for out in self.outs)
        draft.results += (draft.add_buffer(x, Role.RESULT).buffer for x in results[len(self.outs) :])
        return draft


def lower_safely(lower: Callable[[Request], Program], request: Request) -> Program:
    """Lower arithmetic, through temporaries if writing an out directly could spoil a read or a refusal."""
    program = lower(request)
    outs = range(len(request.inputs), len(request.inputs) + len(request.outs))
    from_first_write = dropwhile(lambda step: all(x.buffer not in outs for x in step.writes), program.steps)
    if (
        not any(map(may_overlap_itself, request.outs))
        and not any(view.indirect for step in from_first_write for view in step.views)
        and all(_is_harmless(alias, program) for alias in request.aliases if alias.written in outs)
    ):
        return program
    staged = lower(replace(request, outs=(), aliases=()))
    return _deliver(staged, len(request.inputs), request.outs)


def _is_harmless(alias: Alias, program: Program) -> bool:
    written, other = (program.buffers[buffer].layout for buffer in (alias.written, alias.other))
    if not may_meet(written, other, alias.distance_bytes):
        return True
    if alias.distance_bytes or not written.same_places(other) or len(program.steps) != 1:
        return False
    return program.steps[0].may_overwrite(alias.other, alias.written)


def _deliver(staged: Program, input_count: int, outs: tuple[Layout, ...]) -> Program:
    """Give `staged` outs after its inputs, and have it copy its results there at the end."""

    def renumber(buffer: int) -> int:
        return buffer + len(outs) * (buffer >= input_count)

    draft = Draft(staged.buffers, map(renumber, staged.results))
    draft.buffers[input_count:input_count] = (Buffer(out, Role.STATE) for out in outs)
    draft.steps += (step.renamed(renumber) for step in staged.steps)
    draft.weights = {renumber(buffer): array for buffer, array in staged.weights.items()}
    for position, result in enumerate(draft.results[: len(outs)]):
        draft.results[position] = out = input_count + position
        draft.buffers[result] = draft.buffers[result]._replace(role=Role.TEMPORARY)
        draft.add_copy(draft.whole(out), draft.whole(result))
    return draft.finish()
