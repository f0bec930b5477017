"""A program: the work of one call as steps over numbered buffers. It is plain data, with no hardware."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.ir.chain import Chain
from tilewright.ir.constants import Constant
from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.indexed import Scan, Scatter
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import Matmul
from tilewright.ir.sizes import Region
from tilewright.ir.view import View

Step: TypeAlias = Copy | MetadataCopy | Matmul | Chain | MapReduce | Scatter | Scan
Scalar: TypeAlias = int | float
Weight: TypeAlias = np.ndarray[Any, Any] | Constant  # only arrays are left once weights are prepared


class Role(StrEnum):
    INPUT = auto()  # the caller's, and only read
    STATE = auto()  # the caller's, and written: an `out`, or an argument that is updated
    RESULT = auto()  # allocated for each call, and handed to the caller
    WEIGHT = auto()  # the program's own, and only read
    TEMPORARY = auto()  # a part of the arena
    IOTA = auto()  # element i holds i. It takes no memory: its address is 0


class Buffer(NamedTuple):
    layout: Layout
    role: Role
    offset_bytes: int = 0  # of a temporary's first element in the arena, once memory is planned


@dataclass(frozen=True)
class Program:
    """Buffers are known by their position, and the caller's come first. Steps run in order."""

    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    arena_bytes: int = 0
    region: Region = field(default_factory=Region)  # the sizes that it serves, if it has named dimensions
    weights: Mapping[int, Weight] = field(default_factory=dict, compare=False)

    def with_role(self, *roles: Role) -> list[int]:
        return [number for number, buffer in enumerate(self.buffers) if buffer.role in roles]

    @property
    def parameters(self) -> list[int]:
        """The buffers that a linked program is given, before the value of each dimension and the scalars."""
        return self.with_role(Role.INPUT, Role.STATE, Role.RESULT, Role.WEIGHT)

    @property
    def arrays(self) -> dict[int, np.ndarray[Any, Any]]:
        return {buffer: np.asarray(weight) for buffer, weight in sorted(self.weights.items())}

    def without_idle_buffers(self) -> "Program":
        """Without the temporaries and weights that no step touches."""
        used = {buffer for step in self.steps for buffer in step.buffers}
        own = self.with_role(Role.TEMPORARY, Role.WEIGHT)
        kept = sorted(set(range(len(self.buffers))).difference(own).union(used))
        numbers = {old: new for new, old in enumerate(kept)}
        return replace(
            self,
            buffers=tuple(self.buffers[buffer] for buffer in kept),
            steps=tuple(step.renamed(numbers.__getitem__) for step in self.steps),
            results=tuple(numbers[buffer] for buffer in self.results),
            weights={numbers[buffer]: array for buffer, array in self.weights.items() if buffer in used},
        )

    def listing(self) -> str:
        lines = []
        for number, (layout, role, offset_bytes) in enumerate(self.buffers):
            lines.append(f"  #{number}: {role} {layout}" + f" at {offset_bytes}" * (role is Role.TEMPORARY))
        for step in self.steps:
            writes, reads = (", ".join(f"#{x.buffer}" for x in views) for views in (step.writes, step.reads))
            lines.append(f"  {writes} = {step}" + f", from {reads}" * bool(reads))
        return "\n".join([*lines, "  return " + ", ".join(f"#{buffer}" for buffer in self.results)])


class Draft:
    """A program that is being written."""

    def __init__(self, buffers: Iterable[Buffer], results: Iterable[int] = ()) -> None:
        self.buffers = list(buffers)
        self.results = list(results)
        self.steps: list[Step] = []
        self.weights: dict[int, Weight] = {}

    @classmethod
    def without_steps(cls, program: Program) -> "Draft":
        """For a pass that writes the steps anew."""
        draft = cls(program.buffers, program.results)
        draft.weights = dict(program.weights)
        return draft

    def whole(self, buffer: int) -> View:
        return View(buffer, *self.buffers[buffer].layout)

    def add_buffer(self, layout: Layout, role: Role = Role.TEMPORARY) -> View:
        self.buffers.append(Buffer(layout, role))
        return self.whole(len(self.buffers) - 1)

    def add_weight(self, array: Weight) -> View:
        view = self.add_buffer(Layout(array.shape, array.strides, array.dtype), Role.WEIGHT)
        self.weights[view.buffer] = array
        return view

    def add_copy(self, dst: View, src: View) -> None:
        if dst.layout.nbytes:
            self.steps.append(Copy.between(dst, src))

    def finish(self) -> Program:
        return Program(tuple(self.buffers), tuple(self.steps), tuple(self.results), weights=self.weights)
