"""A program: the work of one call as steps over numbered buffers, with no schedule and no hardware."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.core.copy import Copy, MetadataCopy
from tilewright.core.layout import Layout
from tilewright.core.mapreduce import MapReduce
from tilewright.core.matmul import Matmul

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
