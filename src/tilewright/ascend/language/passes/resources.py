"""What the synchronisation passes guard, and the stretches of a block in which one pipe has it.

A resource is a buffer, or several that are guarded as one. Each of its slots passes from pipe to pipe in
program order, so the passes need no knowledge of offsets.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ascend.chips import Memory, Pipe
from tilewright.ascend.ir.expr import Const, Expr
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.program import Body, If, Program, Statement, assigned_names, instructions
from tilewright.ascend.ir.tensors import Buffer
from tilewright.ascend.language.passes.buffers import may_overlap


class ResourceUse(NamedTuple):
    pipe: Pipe
    slot: Expr


@dataclass(frozen=True)
class Resource:
    buffers: frozenset[Buffer]
    slots: int
    """How many parts are guarded separately; 1 guards all slots of its buffers together."""

    def slots_of(self, instruction: Instruction, fields: tuple[str, ...] | None = None) -> list[Expr]:
        if self.buffers.isdisjoint(instruction.storages):  # as for most pairs, in a long kernel
            return []
        tensors = [tensor for tensor in instruction.tensors(fields) if tensor.storage in self.buffers]
        if instruction.uses_unit_flags:
            tensors = [tensor for tensor in tensors if tensor.memory is not Memory.L0C]
        return [tensor.slot_index if self.slots > 1 else Const(0) for tensor in tensors]

    def uses(self, body: Body) -> list[ResourceUse]:
        return [ResourceUse(each.pipe, slot) for each in instructions(body) for slot in self.slots_of(each)]

    def pipes(self, body: Body) -> frozenset[Pipe]:
        return frozenset(use.pipe for use in self.uses(body))

    def pattern(self, body: Body) -> list[Hashable]:
        """The sequence of its users. Resources with equal patterns lose little by being guarded as one."""
        return [key for key, _ in itertools.groupby((use.pipe, use.slot.key) for use in self.uses(body))]

    def merged(self, other: Resource, body: Body) -> Resource:
        slots = self.slots if self.slots == other.slots else 1
        return Resource(self.buffers | other.buffers, slots).made_safe(body)

    def made_safe(self, body: Body) -> Resource:
        """Guard the slots together if an instruction names two, which might be one and be taken twice."""
        named = ({slot.key for slot in self.slots_of(each)} for each in instructions(body))
        if self.slots > 1 and any(len(slots) > 1 for slots in named):
            return Resource(self.buffers, 1)
        return self


def find_resources(program: Program) -> list[Resource]:
    """One resource for each buffer, or for each group of buffers that may share bytes."""
    resources: list[Resource] = []
    for buffer in program.buffers:
        aliases = [r for r in resources if any(may_overlap(program, buffer, other) for other in r.buffers)]
        buffers = frozenset([buffer]).union(*(alias.buffers for alias in aliases))
        resources = [resource for resource in resources if resource not in aliases]
        resources.append(Resource(buffers, 1 if aliases else buffer.slots).made_safe(program.body))
    return resources


class Section(NamedTuple):
    """Statements `first` to `last` of a block, which use a resource."""

    first: int
    last: int
    pipes: tuple[Pipe, ...]
    """The pipe of each use, in the order of the text."""
    slot: Expr | None
    """None if it is not the same throughout."""
    is_simple: bool
    """One pipe has one slot throughout, and can take it once. Otherwise this is one loop or branch."""


def sections(resource: Resource, body: Body, *, span_guards: bool = False) -> list[Section]:
    """Cut a block into the longest simple sections, and the loops and branches between them.

    A use under a guard, such as the reload of a cached tile, is not simple on its own unless `span_guards` is
    set: taking the resource outside the guard would stall its pipe in the iterations that skip it.
    """
    result: list[Section] = []
    for run in _runs(resource, body):
        statements = [body[section.first] for section in run]
        if run[0].is_simple and (span_guards or not all(_may_skip(resource, s) for s in statements)):
            result.append(run[0]._replace(last=run[-1].last))
        else:
            result += [section._replace(is_simple=False) for section in run]
    return result


def same_slot(body: Body, earlier: Section, later: Section) -> bool:
    if earlier.slot is None or later.slot is None or earlier.slot.key != later.slot.key:
        return False
    return not earlier.slot.variables() & assigned_names(body[earlier.first : later.last + 1])


def _runs(resource: Resource, body: Body) -> Iterator[list[Section]]:
    """A section for each statement that uses the resource, grouped where neighbours could join."""
    run: list[Section] = []
    for index, statement in enumerate(body):
        if not (uses := resource.uses((statement,))):
            continue
        pipes = tuple(use.pipe for use in uses)
        is_fixed = len({use.slot.key for use in uses}) == 1
        is_fixed = is_fixed and not uses[0].slot.variables() & assigned_names((statement,))
        section = Section(
            index, index, pipes, uses[0].slot if is_fixed else None, is_fixed and len(set(pipes)) == 1
        )
        if run and not (
            run[-1].is_simple
            and section.is_simple
            and run[-1].pipes[0] is pipes[0]
            and same_slot(body, run[-1], section)
        ):
            yield run
            run = []
        run.append(section)
    if run:
        yield run


def _may_skip(resource: Resource, statement: Statement) -> bool:
    return isinstance(statement, If) and not all(resource.uses(branch) for branch in statement.bodies)


class Edit:
    """Insertions into one block, by the positions of its original statements."""

    def __init__(self, body: Body) -> None:
        self.statements = list(body)
        self.before: list[list[Statement]] = [[] for _ in body]
        self.after: list[list[Statement]] = [[] for _ in body]

    def result(self) -> Body:
        parts = zip(self.before, self.statements, self.after, strict=True)
        return tuple(s for before, statement, after in parts for s in (*before, statement, *after))
