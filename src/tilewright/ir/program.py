"""A program: the work of one call as steps over numbered buffers, with no schedule and no hardware."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.ir.copy import Copy, MetadataCopy
from tilewright.ir.layout import Layout
from tilewright.ir.mapreduce import MapReduce
from tilewright.ir.matmul import Matmul

Work: TypeAlias = Copy | MetadataCopy | Matmul | MapReduce
Scalar: TypeAlias = int | float


class Step(NamedTuple):
    """One launch. Its kernel is given the buffers that it writes, those that it reads, then its scalars."""

    work: Work
    writes: tuple[int, ...]
    reads: tuple[int, ...]
    scalars: tuple[int, ...] = ()

    @property
    def buffers(self) -> tuple[int, ...]:
        return self.writes + self.reads

    def may_overwrite(self, read: int, written: int) -> bool:
        """Whether the kernel gives the same results if these two buffers are one."""
        reads = [operand for operand, buffer in enumerate(self.buffers) if buffer == read]
        return (
            isinstance(self.work, MapReduce)
            and self.writes.count(written) == 1
            and self.work.runs_in_place(self.writes.index(written), reads)
        )


@dataclass
class Program:
    """Buffers are numbered in the order of `buffers`, and the first `given` of them are the caller's.

    The others are either `constants` or allocated, dense, on each call. Those that are not `results` are
    temporaries.
    """

    buffers: list[Layout]
    given: int
    steps: list[Step] = field(default_factory=list)
    constants: dict[int, np.ndarray[Any, Any]] = field(default_factory=dict)
    results: tuple[int, ...] = ()
    # From the call's scalar arguments to the numbers that steps index. None passes them on as they are.
    compute_scalars: Callable[[Sequence[Scalar]], Sequence[Scalar]] | None = None
    # From the result arrays to what the caller gets. None stands for the only result itself.
    pack_results: Callable[[Sequence[Any]], Any] | None = None
    # For `Plan.dump`: each pass's name, and a function that lists what it left.
    dumps: list[tuple[str, Callable[[], str]]] = field(default_factory=list)

    def add_buffer(self, layout: Layout) -> int:
        self.buffers.append(layout)
        return len(self.buffers) - 1

    def add_copy(self, dst: int, src: int) -> None:
        """Copy all of one buffer into another, broadcasting it."""
        layout = self.buffers[dst]
        source = self.buffers[src].broadcast_to(layout.shape, "src")
        if layout.nbytes:
            self.steps.append(Step(Copy.between(layout, source), (dst,), (src,)))

    @property
    def temporaries(self) -> list[int]:
        kept = {*self.constants, *self.results}
        return [buffer for buffer in range(self.given, len(self.buffers)) if buffer not in kept]

    def reuse_temporaries(self) -> None:
        """Let temporaries of one size share a buffer if their lives meet only in kernels that run in place.

        They must be the last buffers, as those that fall out of use are dropped.
        """
        temporaries = self.temporaries
        if not temporaries:
            return
        layouts, self.buffers = self.buffers, self.buffers[: temporaries[0]]
        renamed = {buffer: buffer for buffer in range(temporaries[0])}
        last_step = {buffer: number for number, step in enumerate(self.steps) for buffer in step.buffers}
        free: defaultdict[int, list[int]] = defaultdict(list)
        for number, step in enumerate(self.steps):
            dying = [x for x in dict.fromkeys(step.buffers) if x >= temporaries[0] and last_step[x] == number]
            for buffer in step.buffers:
                if buffer in renamed:
                    continue
                size_bytes = layouts[buffer].nbytes
                alike = (x for x in dying if x not in step.writes and layouts[x].nbytes == size_bytes)
                if (
                    overwritten := next((x for x in alike if step.may_overwrite(x, buffer)), None)
                ) is not None:
                    dying.remove(overwritten)
                    renamed[buffer] = renamed[overwritten]
                else:
                    spare = free[size_bytes]
                    renamed[buffer] = spare.pop() if spare else self.add_buffer(layouts[buffer])
            writes, reads = (tuple(map(renamed.__getitem__, part)) for part in (step.writes, step.reads))
            self.steps[number] = step._replace(writes=writes, reads=reads)
            for buffer in dying:
                free[layouts[buffer].nbytes].append(renamed[buffer])
