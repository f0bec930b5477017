"""A tile program: the statements that the simulator runs and the export prints."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tilewright.ascend.chips import Chip, Core
from tilewright.ascend.ir.errors import Source
from tilewright.ascend.ir.expr import Expr, Var
from tilewright.ascend.ir.instruction import Instruction
from tilewright.ascend.ir.tensors import Buffer, Global

Body: TypeAlias = tuple["Statement", ...]


@dataclass(frozen=True, eq=False)
class Statement:
    source: Source

    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()

    def map_bodies(self, rewrite: Callable[[Body], Body]) -> Statement:
        return self

    def expressions(self) -> tuple[Expr, ...]:
        """What it evaluates itself, apart from its bodies."""
        return ()

    @property
    def assigned(self) -> Var | None:
        """The variable that it declares or changes."""
        return None


@dataclass(frozen=True, eq=False)
class Call(Statement):
    instruction: Instruction
    result: Var | None = None

    def expressions(self) -> tuple[Expr, ...]:
        return tuple(self.instruction.expressions())

    @property
    def assigned(self) -> Var | None:
        return self.result


@dataclass(frozen=True, eq=False)
class Declare(Statement):
    """A new variable. Every element of an array starts as `value`."""

    var: Var
    value: Expr
    mutable: bool

    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def assigned(self) -> Var:
        return self.var


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    target: Expr
    """A variable, or an element of an array."""
    value: Expr

    def expressions(self) -> tuple[Expr, ...]:
        return (self.target, self.value)

    @property
    def assigned(self) -> Var:
        return next(node for node in self.target.walk() if isinstance(node, Var))


@dataclass(frozen=True, eq=False)
class Comment(Statement):
    text: str


@dataclass(frozen=True, eq=False)
class Probe(Statement):
    """A call that only the simulator makes. It orders nothing, so it hides no race."""

    call: Call


@dataclass(frozen=True, eq=False)
class Nest(Statement):
    body: Body

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def map_bodies(self, rewrite: Callable[[Body], Body]) -> Statement:
        return dataclasses.replace(self, body=rewrite(self.body))


@dataclass(frozen=True, eq=False)
class On(Nest):
    """What only one kind of core runs, in a mixed kernel."""

    core: Core


class Repetition(Nest):
    pass


@dataclass(frozen=True, eq=False)
class Loop(Repetition):
    """`for index in range(start, stop, step)`. The body does not change what the bounds read."""

    index: Var
    start: Expr
    stop: Expr
    step: Expr
    independent: bool = False
    """Its author's promise that no iteration's vector instructions depend on another's."""

    def expressions(self) -> tuple[Expr, ...]:
        return (self.start, self.stop, self.step)

    @property
    def assigned(self) -> Var:
        return self.index


@dataclass(frozen=True, eq=False)
class While(Repetition):
    condition: Expr

    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition,)


@dataclass(frozen=True, eq=False)
class If(Statement):
    condition: Expr
    then: Body
    otherwise: Body = ()

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.then, self.otherwise)

    def map_bodies(self, rewrite: Callable[[Body], Body]) -> Statement:
        return dataclasses.replace(self, then=rewrite(self.then), otherwise=rewrite(self.otherwise))

    def expressions(self) -> tuple[Expr, ...]:
        return (self.condition,)


def walk(body: Body) -> Iterator[Statement]:
    """Every statement at any depth, in the order of the text."""
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from walk(inner)


def instructions(body: Body) -> Iterator[Instruction]:
    return (statement.instruction for statement in walk(body) if isinstance(statement, Call))


def assigned_names(body: Body) -> set[str]:
    return {statement.assigned.name for statement in walk(body) if statement.assigned is not None}


def _as_run_by(core: Core, body: Body) -> Body:
    """A block without the other kind's statements, nor the loops and branches that held only those."""
    kept: list[Statement] = []
    for statement in body:
        statement = statement.map_bodies(functools.partial(_as_run_by, core))
        if isinstance(statement, On):
            kept += statement.body if statement.core is core else ()
        elif not statement.bodies or any(statement.bodies):
            kept.append(statement)
    return tuple(kept)


def _without_idle_scalars(body: Body) -> Body:
    """Without the variables that nothing reads, as those that only the other kind of core needs."""
    needed: set[str] = set()

    def cut(block: Body) -> Body:
        kept = (x for x in block if not isinstance(x, Declare | Assign) or x.assigned.name in needed)
        return tuple(statement.map_bodies(cut) for statement in kept)

    while True:
        statements = (x.call if isinstance(x, Probe) else x for x in walk(cut(body)))
        read = {name for statement in statements for x in statement.expressions() for name in x.variables()}
        if read <= needed:
            return cut(body)
        needed |= read


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel for one chip. It implicitly starts with `InitSocState` and ends with a full barrier."""

    name: str
    chip: Chip
    core: Core
    tensors: tuple[Global, ...]
    params: tuple[Var, ...]
    """The fields of its tiling data."""
    buffers: tuple[Buffer, ...]
    addresses: Mapping[Buffer, Expr]
    """Each buffer's first byte: given by hand, or by the pass `assign_buffers`."""
    body: Body
    placed_by_hand: frozenset[Buffer] = frozenset()

    @functools.cached_property
    def parts(self) -> Mapping[Core, Program]:
        """What each kind of core runs. They have the same tensors and buffers."""
        if self.core is not Core.MIXED:
            return {self.core: self}
        kinds = (Core.CUBE, Core.VECTOR)
        return {
            x: dataclasses.replace(self, core=x, body=_without_idle_scalars(_as_run_by(x, self.body)))
            for x in kinds
        }

    def map_parts(self, rewrite: Callable[[Program], Program]) -> Program:
        """Run a pass that knows of one core only."""
        if self.core is not Core.MIXED:
            return rewrite(self)
        sides = (On(x.body[0].source, rewrite(x).body, core) for core, x in self.parts.items() if x.body)
        return dataclasses.replace(self, body=tuple(sides))

    @functools.cached_property
    def joins_blocks(self) -> bool:
        return any(instruction.joins_blocks for instruction in instructions(self.body))

    def __str__(self) -> str:
        from tilewright.ascend.ir.spelling import listing  # spelling.py is built on this module

        return listing(self)
