"""Place the flags for one resource.

The right to use a slot is a token, which one pipe hands to the next with a set after its last use and a wait
before the other's first. A token must come back before it can leave again, so no flag is ever set twice.

In general one token stands for all slots, and each loop and branch returns it to the pipe that had it at the
start. A loop that takes each slot through whole rounds, from one first pipe to one last pipe, gets a token
per slot instead, which rests between rounds in the flag from the last pipe to the first. That is double
buffering: those flags are primed before the loop and drained after it.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ascend.chips import Pipe
from tilewright.ascend.ir.expr import Const, Expr
from tilewright.ascend.ir.program import Body, Call, Repetition, Statement
from tilewright.ascend.language.isa.sync import SetFlag, WaitFlag
from tilewright.ascend.language.passes.resources import Edit, Resource, Section, same_slot, sections


class _NoRounds(Exception):
    """A loop does not consist of whole rounds."""


@dataclass(frozen=True)
class FlagPlacer:
    resource: Resource
    first_id: int

    def place(self, body: Body) -> Body:
        return self._hand_over(body, None, None)

    def _set(self, near: Statement, source: Pipe, destination: Pipe, slot: Expr) -> Call:
        return Call(near.source, SetFlag(source, destination, slot + self.first_id))

    def _wait(self, near: Statement, source: Pipe, destination: Pipe, slot: Expr) -> Call:
        return Call(near.source, WaitFlag(source, destination, slot + self.first_id))

    def _pass(
        self, edit: Edit, giver: Section | None, old: Pipe, taker: Section, new: Pipe, slot: Expr
    ) -> None:
        """Hand the token from `old`, which last used it in `giver` or outside the block, to `new`."""
        if old is new:
            return
        near = edit.statements[taker.first]
        if giver is None:
            edit.before[taker.first].append(self._set(near, old, new, slot))
        else:
            edit.after[giver.last].append(self._set(edit.statements[giver.last], old, new, slot))
        edit.before[taker.first].append(self._wait(near, old, new, slot))

    def _hand_over(self, body: Body, home: Pipe | None, round_slot: Expr | None) -> Body:
        """Pass one token through a block, from `home` and back: that of `round_slot`, or of all slots."""
        edit = Edit(body)
        slot = Const(0) if round_slot is None else round_slot
        owner, previous = home, None
        for section in sections(self.resource, body):
            statement = body[section.first]
            keeps_owner = not section.is_simple and not isinstance(statement, Repetition)
            pipe = owner if keeps_owner and owner is not None else section.pipes[-1]
            if owner is not None:
                self._pass(edit, previous, owner, section, pipe, slot)
            owner, previous = pipe, section
            if section.is_simple:
                continue
            if round_slot is None and isinstance(statement, Repetition) and self._pipeline(edit, section):
                owner = section.pipes[0]
            else:
                edit.statements[section.first] = self._hand_over_within(statement, pipe, round_slot)
        if home is not None and owner is not None and previous is not None and owner is not home:
            edit.after[previous.last].append(self._set(body[previous.last], owner, home, slot))
            edit.after[-1].append(self._wait(body[-1], owner, home, slot))
        return edit.result()

    def _hand_over_within(self, statement: Statement, home: Pipe, round_slot: Expr | None) -> Statement:
        return statement.map_bodies(lambda inner: self._hand_over(inner, home, round_slot))

    def _pipeline(self, edit: Edit, section: Section) -> bool:
        """Give a loop of rounds a token per slot. The last pipe has them before it, and the first after."""
        loop, first, last = edit.statements[section.first], section.pipes[0], section.pipes[-1]
        if first is last:
            return False
        try:
            edit.statements[section.first] = loop.map_bodies(lambda inner: self._rounds(inner, first, last))
        except _NoRounds:
            return False
        slots = [Const(slot) for slot in range(self.resource.slots)]
        edit.before[section.first] += [self._set(loop, last, first, slot) for slot in slots]
        edit.after[section.first] += [self._wait(loop, last, first, slot) for slot in slots]
        return True

    def _rounds(self, body: Body, first: Pipe, last: Pipe) -> Body:
        edit = Edit(body)
        pending = sections(self.resource, body, span_guards=self.resource.slots > 1)
        while pending:
            section = pending.pop(0)
            statement = body[section.first]
            if not section.is_simple:
                edit.statements[section.first] = statement.map_bodies(lambda b: self._rounds(b, first, last))
                continue
            if section.pipes[0] is not first:
                raise _NoRounds
            slot = section.slot
            assert slot is not None
            edit.before[section.first].append(self._wait(statement, last, first, slot))
            while pending and same_slot(body, section, pending[0]):
                if section.pipes[-1] is last and pending[0].pipes[0] is first:
                    break
                previous, section = section, pending.pop(0)
                pipe = section.pipes[-1]
                self._pass(edit, previous, previous.pipes[-1], section, pipe, slot)
                if not section.is_simple:
                    edit.statements[section.first] = self._hand_over_within(body[section.first], pipe, slot)
            if section.pipes[-1] is not last:
                raise _NoRounds
            edit.after[section.last].append(self._set(body[section.last], last, first, slot))
        return edit.result()
