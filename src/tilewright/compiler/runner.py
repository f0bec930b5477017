"""Running a planned program: check the destinations, allocate, launch. Every call passes through here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from operator import call, itemgetter
from typing import Any

import numpy as np

from tilewright.compiler.request import Alias, Lowering, Request
from tilewright.ir.backend import Backend, Options, Schedule
from tilewright.ir.errors import AllocationError
from tilewright.ir.program import Scalar
from tilewright.runtime.arrays import Array, Handle, address_of, allocator, claim_for_writing

_MAX_ALIASED_VARIANTS = 16


class Runner:
    """A schedule made ready to run, on buffers of the request's layouts. It holds no state between calls."""

    def __init__(
        self, lower: Lowering, request: Request, backend: Backend, options: Options, as_tensor: bool
    ) -> None:
        self._recipe = lower, request, backend, options, as_tensor
        self.schedule: Schedule = backend.plan(lower(request), options)
        program = self.schedule.program
        self._as_tensor = as_tensor
        self._compute_scalars = program.compute_scalars
        self._pack_results = program.pack_results
        self._results = program.results
        self._fresh = [buffer for buffer in program.results if buffer >= program.given]
        self._makers: list[Callable[[], Array]] = [
            program.constants[buffer].view
            if buffer in program.constants
            else allocator(layout, as_tensor and buffer in program.results)
            for buffer, layout in enumerate(program.buffers)
            if buffer >= program.given
        ]
        self._destinations = [
            (buffer, "out" if buffer >= len(request.inputs) else "dst")
            for buffer in program.results
            if buffer < program.given
        ]
        self._byte_ranges = [layout.byte_range for layout in program.buffers]
        self._constants = program.constants
        self._variants: dict[tuple[Alias, ...], Runner] = {}
        self._launches: list[tuple[Callable[..., object], Callable[[list[Any]], Any]]] | None = None

    def made_safe(self, arrays: Sequence[Array], handles: list[Handle]) -> "Runner":
        """Check the destinations. If one shares memory with another buffer, a variant has to run instead."""
        if self._destinations:
            for buffer, name in self._destinations:
                claim_for_writing(name, arrays[buffer], handles[buffer])
            if aliases := self._find_aliases(handles):
                return self._variant(aliases)
        return self

    @property
    def may_write_its_constants(self) -> bool:
        return bool(self._destinations and self._constants)

    def run(self, arrays: Sequence[Array], handles: list[Any], scalars: Sequence[Scalar]) -> Any:
        """Run with no checks. `handles` is extended. All that can fail comes before the first launch."""
        launches = self._launches or self._load()
        try:
            made = [*map(call, self._makers)] if self._makers else ()
        except MemoryError as error:
            raise AllocationError(f"out of memory for a result or a temporary: {error}") from None
        handles += made
        if self._as_tensor:
            for buffer in self._fresh:
                handles[buffer] = handles[buffer].data_ptr()
        handles += scalars if self._compute_scalars is None else self._compute_scalars(scalars)
        try:
            for launch, pick_operands in launches:
                launch(*pick_operands(handles))
        except MemoryError:
            raise AllocationError("out of memory for a kernel's workspace") from None
        everything = [*arrays, *made] if made else arrays
        if self._pack_results is None:
            return everything[self._results[0]]
        return self._pack_results([everything[buffer] for buffer in self._results])

    def _load(self) -> list[tuple[Callable[..., object], Callable[[list[Any]], Any]]]:
        program, kernels = self.schedule
        self._launches = [
            (kernel.load(), picker([*step.buffers, *(len(program.buffers) + i for i in step.scalars)]))
            for step, kernel in zip(program.steps, kernels, strict=True)
        ]
        return self._launches

    def _find_aliases(self, handles: list[Handle]) -> tuple[Alias, ...]:
        aliases = []
        for written, _ in self._destinations:
            mine = handles[written]
            for other, theirs in chain(enumerate(handles), self._constants.items()):
                if other == written:
                    continue
                # Asking NumPy is several times quicker than getting two addresses from it.
                if type(mine) is type(theirs) is np.ndarray and not np.may_share_memory(mine, theirs):
                    continue
                distance = address_of(theirs) - address_of(mine)
                start, stop = self._byte_ranges[written]
                other_start, other_stop = self._byte_ranges[other]
                if max(start, other_start + distance) < min(stop, other_stop + distance):
                    aliases.append(Alias(written, other, distance))
        return tuple(aliases)

    def _variant(self, aliases: tuple[Alias, ...]) -> "Runner":
        variant = self._variants.get(aliases)
        if variant is None:
            lower, request, backend, options, as_tensor = self._recipe
            # A safe variant may end in another kind of kernel, to which a forced template cannot apply.
            options = replace(options, template=None)
            variant = Runner(lower, replace(request, aliases=aliases), backend, options, as_tensor)
            if len(self._variants) >= _MAX_ALIASED_VARIANTS:
                self._variants.clear()
            self._variants[aliases] = variant
        return variant


def picker(indices: list[int]) -> Callable[[Any], Any]:
    """A function that picks these items of a list or tuple, as a sequence however few they are."""
    start = min(indices, default=0)
    return itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(start, start + len(indices)))
