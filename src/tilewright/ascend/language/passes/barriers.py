"""Put a barrier between dependent vector instructions: a pipe does not order its own accesses.

The other pipes get none. Two loads into one buffer with no reader between them are taken to fill different
parts of it, and the simulator reports them if they do not.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.expr import constant
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.program import Body, Call, If, Loop, Program, Repetition, Statement, instructions
from tilewright.ascend.language.isa.sync import PipeBarrier
from tilewright.ascend.language.passes.resources import Resource, find_resources


class _Touch(NamedTuple):
    resource: Resource
    slot: Hashable
    """None unless it is a constant."""
    is_write: bool

    def conflicts(self, other: _Touch) -> bool:
        may_meet = self.slot is None or other.slot is None or self.slot == other.slot
        return self.resource is other.resource and may_meet and (self.is_write or other.is_write)


_Pending: TypeAlias = frozenset[_Touch]
"""The vector accesses that may still be in flight."""


def insert_barriers(program: Program) -> Program:
    body, _ = _BarrierPlacer(program).block(program.body, frozenset())
    return dataclasses.replace(program, body=body)


class _BarrierPlacer:
    def __init__(self, program: Program) -> None:
        resources = find_resources(program)
        self._touches = {each: _touches(each, resources) for each in instructions(program.body)}
        # A visit by another pipe orders the vector accesses around it, provided that it is to the same slot.
        self._one_slot_at_a_time = {
            resource
            for resource in resources
            if len({use.slot.key for use in resource.uses(program.body)}) == 1
        }
        # A loop is visited until nothing new is pending, which doubles the work at every level of a nest.
        self.block = functools.cache(self._block)

    def _block(self, body: Body, pending: _Pending) -> tuple[Body, _Pending]:
        result: list[Statement] = []
        for statement in body:
            # Asking before a loop, and not only inside it, spares every later iteration the barrier.
            if not isinstance(statement, If) and self._depends(statement, pending):
                result.append(Call(statement.source, PipeBarrier(Pipe.V)))
                pending = frozenset()
            statement, pending = self._statement(statement, pending)
            result.append(statement)
        return tuple(result), pending

    def _depends(self, statement: Statement, pending: _Pending) -> bool:
        vector_calls = (each for each in instructions((statement,)) if each.pipe is Pipe.V)
        return any(
            new.conflicts(old) for each in vector_calls for new in self._touches[each] for old in pending
        )

    def _statement(self, statement: Statement, pending: _Pending) -> tuple[Statement, _Pending]:
        match statement:
            case Call(instruction=PipeBarrier(drained=None | Pipe.V)):
                return statement, frozenset()
            case Call(instruction=instruction) if instruction.pipe is Pipe.V:
                return statement, pending | self._touches[instruction]
            case Call(instruction=instruction):
                visited = {touch.resource for touch in self._touches[instruction]} & self._one_slot_at_a_time
                return statement, frozenset(touch for touch in pending if touch.resource not in visited)
            case If():
                then, after_then = self.block(statement.then, pending)
                otherwise, after_otherwise = self.block(statement.otherwise, pending)
                return dataclasses.replace(
                    statement, then=then, otherwise=otherwise
                ), after_then | after_otherwise
            case Repetition():
                while True:
                    body, after = self.block(statement.body, pending)
                    if after <= pending or (isinstance(statement, Loop) and statement.independent):
                        return dataclasses.replace(statement, body=body), pending | after
                    pending |= after
        return statement, pending


def _touches(instruction: Instruction, resources: list[Resource]) -> _Pending:
    return frozenset(
        _Touch(resource, constant(slot), is_write)
        for resource in resources
        for fields, is_write in ((instruction.reads, False), (instruction.writes, True))
        for slot in resource.slots_of(instruction, fields)
    )
