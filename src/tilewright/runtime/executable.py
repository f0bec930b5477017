"""Running a planned program: check the destinations, allocate the results, launch."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import chain, repeat
from operator import call
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.backend import Backend, Launcher, Schedule
from tilewright.ir.errors import AllocationError
from tilewright.ir.program import Role, Scalar
from tilewright.ir.sizes import compiled
from tilewright.runtime.arrays import Array, Handle, address_of, allocator, claim_for_writing
from tilewright.runtime.tensors import Device


class Alias(NamedTuple):
    """Two buffers whose address ranges intersect. The first is the caller's, and is written."""

    written: int
    other: int
    distance_bytes: int  # from the written buffer's first element to the other's


class Convention(NamedTuple):
    """What a front end does on either side of its program. None stands for nothing."""

    # From the call's scalar arguments to the numbers that steps refer to.
    compute_scalars: Callable[[Sequence[Any]], Sequence[Scalar]] | None = None
    # From the result arrays to what the caller gets, if that is not the only one.
    pack_results: Callable[[Sequence[Any]], Any] | None = None
    # The written inputs, if the front end has seen to it that they meet no other input and no weight.
    kept_apart: Sequence[int] = ()


class Executable:
    """A schedule made ready to run. It holds no state between calls, so any thread may run it."""

    def __init__(
        self,
        schedule: Schedule,
        backend: Backend,
        convention: Convention,
        *,
        as_tensor: bool,
        npu: Device | None = None,
    ) -> None:
        self.schedule = schedule
        self._backend = backend
        self._program = program = schedule.program
        self._compute_scalars, self._pack_results, kept_apart = convention
        positions = {buffer: position for position, buffer in enumerate(program.parameters)}
        self._results = [positions[buffer] for buffer in program.results]
        self._tensors = [positions[buffer] for buffer in program.with_role(Role.RESULT) if as_tensor]
        dims = program.region.dims
        maker = cache(partial(allocator, as_tensor=as_tensor, npu=npu, dims=dims))
        self._makers = [maker(program.buffers[x].layout) for x in program.with_role(Role.RESULT)]
        self._weights = list(program.arrays.values())
        self._destinations = program.with_role(Role.STATE)
        self._exposed = [buffer for buffer in self._destinations if buffer not in kept_apart]
        self.writes_arguments = bool(self._destinations)
        # Most calls return one new array, and a small one is not to pay for the general case.
        is_single = list(program.results) == program.with_role(Role.RESULT) and self._pack_results is None
        self._make_single = self._makers[0] if is_single and len(self._makers) == 1 else None
        self._launch: Launcher | None = None

    def claim(
        self, arrays: Sequence[Array], handles: Sequence[Handle], input_count: int, sizes: Sequence[int] = ()
    ) -> tuple[Alias, ...]:
        """Check the destinations. If one shares memory with another buffer, this program must not run."""
        for buffer in self._destinations:
            name = "out" if buffer >= input_count else "dst" if self._exposed else "an array that is written"
            claim_for_writing(name, arrays[buffer], handles[buffer])
        return tuple(alias for buffer in self._exposed for alias in self._aliases_of(buffer, handles, sizes))

    @property
    def may_write_its_weights(self) -> bool:
        return bool(self._exposed and self._program.weights)

    def run(
        self, arrays: Sequence[Array], handles: list[Any], scalars: Sequence[Any], sizes: Sequence[int] = ()
    ) -> Any:
        """Run with no checks, at sizes within the program's region. `handles` is extended."""
        launch = self._launch or self._link()
        if self._compute_scalars is not None:
            scalars = self._compute_scalars(scalars)
        try:
            if self._make_single is not None:
                result = self._make_single(*sizes)
                launch(
                    *handles, result.data_ptr() if self._tensors else result, *self._weights, *sizes, *scalars
                )
                return result
            if self._makers:
                made = (
                    [*map(call, self._makers, *map(repeat, sizes))] if sizes else [*map(call, self._makers)]
                )
                handles += made
                for position in self._tensors:
                    handles[position] = handles[position].data_ptr()
                arrays = [*arrays, *made]
            launch(*handles, *self._weights, *sizes, *scalars)
        except MemoryError as error:
            raise AllocationError(
                f"out of memory for a result or for the workspace. {error}".strip()
            ) from None
        if self._pack_results is None:
            return arrays[self._results[0]]
        return self._pack_results([arrays[position] for position in self._results])

    def _link(self) -> Launcher:
        self._launch = self._backend.link(self.schedule)
        return self._launch

    @cached_property
    def _byte_ranges(self) -> Callable[..., Sequence[tuple[int, int]]]:
        return compiled(
            [buffer.layout.byte_range for buffer in self._program.buffers], self._program.region.dims
        )

    def _aliases_of(self, written: int, handles: Sequence[Handle], sizes: Sequence[int]) -> list[Alias]:
        mine, aliases, ranges = handles[written], [], None
        for other, theirs in chain(enumerate(handles), self._program.arrays.items()):
            # Asking NumPy is several times quicker than getting two addresses from it.
            if other == written or (
                type(mine) is type(theirs) is np.ndarray and not np.may_share_memory(mine, theirs)
            ):
                continue
            distance = address_of(theirs) - address_of(mine)
            ranges = ranges or self._byte_ranges(*sizes)
            (start, stop), (other_start, other_stop) = ranges[written], ranges[other]
            if max(start, other_start + distance) < min(stop, other_stop + distance):
                aliases.append(Alias(written, other, distance))
        return aliases
