"""What an operator is asked to lower: a call with its data taken away."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.ir.overlap import may_meet, may_overlap_itself
from tilewright.ir.program import Buffer, Draft, Program, Role, Scalar
from tilewright.ir.sizes import Dim, substituted
from tilewright.runtime.executable import Alias
from tilewright.runtime.tensors import Device


@dataclass(frozen=True)
class Request:
    """The caller's buffers are numbered inputs first, then outs. `statics` are the structural arguments."""

    inputs: tuple[Layout, ...]
    outs: tuple[Layout, ...] = ()
    statics: Hashable = ()
    scalars: tuple[Scalar, ...] = ()  # of the first call; later calls bring others
    aliases: tuple[Alias, ...] = ()
    npu: Device | None = None  # where the arrays are, if not with the host

    @property
    def sized(self) -> tuple[Any, ...]:
        """All in which a dimension may stand."""
        return self.inputs, self.outs, self.statics if type(self.statics) is tuple else ()

    def at(self, sizes: Mapping[Dim, int]) -> "Request":
        inputs, outs, statics = substituted(self.sized, sizes) if sizes else self.sized
        return replace(self, inputs=inputs, outs=outs, statics=statics or self.statics)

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
    if not any(map(may_overlap_itself, request.outs)) and _is_safe(program := lower(request), request):
        return program
    dense = tuple(Layout.dense(out.shape, out.dtype) for out in request.outs)
    staged = lower(replace(request, outs=dense, aliases=()))
    draft = Draft.without_steps(staged)
    stand_ins = {out: draft.add_buffer(x) for out, x in enumerate(dense, len(request.inputs))}
    draft.steps += (x.renamed(lambda n: stand_ins[n].buffer if n in stand_ins else n) for x in staged.steps)
    for (out, stand_in), layout in zip(stand_ins.items(), request.outs, strict=True):
        draft.buffers[out] = Buffer(layout, Role.STATE)
        draft.add_copy(draft.whole(out), stand_in)
    return draft.finish()


def _is_safe(program: Program, request: Request) -> bool:
    outs = range(len(request.inputs), len(request.inputs) + len(request.outs))
    from_first_write = dropwhile(lambda step: all(x.buffer not in outs for x in step.writes), program.steps)
    may_refuse = any(view.indirect for step in from_first_write for view in step.views)
    return not may_refuse and all(_is_harmless(x, program) for x in request.aliases if x.written in outs)


def _is_harmless(alias: Alias, program: Program) -> bool:
    written, other = (program.buffers[buffer].layout for buffer in (alias.written, alias.other))
    if not may_meet(written, other, alias.distance_bytes):
        return True
    if alias.distance_bytes or not written.same_places(other) or len(program.steps) != 1:
        return False
    return program.steps[0].may_overwrite(alias.other, alias.written)
