"""The plans of a request with named dimensions: one for each range of sizes, made when first needed."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from tilewright.compiler.cache import CacheTable
from tilewright.compiler.ladders import ladders, rung, rungs
from tilewright.compiler.pipeline import Compiled, FrontEnd, Lowered, NamedFrontEnd, Observer, Stages
from tilewright.compiler.request import Request
from tilewright.ir.backend import Backend, Options, Schedule
from tilewright.ir.errors import AllocationError
from tilewright.ir.layout import MAX_BYTES
from tilewright.ir.sizes import MAX_REGIONS, Dim, Limits, Memo, Region, Trial, at_most, dims_of
from tilewright.runtime.executable import Executable
from tilewright.runtime.keeping import kept
from tilewright.runtime.tensors import Device

Sizes = tuple[int, ...]  # a value for each dimension, in the order of their names


class Member:
    def __init__(self, compiled: Compiled, npu: Device | None) -> None:
        self._npu = npu
        self.compiled = compiled
        self.region = compiled.schedule.program.region
        self._executables: dict[bool, Executable] = {}

    def executable(self, as_tensor: bool) -> Executable:
        if as_tensor not in self._executables:
            self._executables[as_tensor] = self.compiled.executable(as_tensor=as_tensor, npu=self._npu)
        return self._executables[as_tensor]


class Family:
    """A request is lowered once for nearly all sizes. Its kernels are planned for ranges that grow by a
    constant ratio, which the planners' own questions may cut further.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        request: Request,
        backend: Backend,
        options: Options,
        max_ranges: int | None = None,
    ) -> None:
        self.request = request
        self.max_ranges = max_ranges
        self.dims = dims_of(request.sized)
        self._front_end = front_end
        self._stages = Stages(backend, options)
        self._ladders = ladders(self.dims, backend.doublings_per_range, max_ranges)
        self._lowered: list[tuple[Region, Lowered]] = []
        self._members = CacheTable[list[Member]]()  # by the numbers of their ranges
        self._memo: Memo = {}
        self._latest: Member | None = None

    def at(self, sizes: Sizes, observe: Observer | None = None) -> Member:
        """The plan for sizes that the family covers."""
        if (member := self._latest) is None or not member.region.holds(sizes):
            member = self._latest = self._find(sizes, observe)
        return member

    def _find(self, sizes: Sizes, observe: Observer | None) -> Member:
        ranges = tuple(map(bisect_left, self._ladders, sizes))
        members = self._members.get(ranges) or self._members.remember(ranges, [])
        for member in members:
            if member.region.holds(sizes):
                return member
        compiled = self._compile(sizes, ranges, self._stages._replace(observe=observe))
        members[:] = (member := Member(compiled, self.request.npu)), *members[:MAX_REGIONS]
        return member

    def members(self) -> Iterator[Member]:
        """Plans for all ranges in turn: for the sizes at their ends, and beside them, where tails differ."""
        for box in product(*([limits for limits in own if limits.high] for own in self.ranges())):
            found: list[Member] = []
            pending = list(product(*(_near_ends(limits, limits) for limits in box)))
            for sizes in pending:
                if not any(member.region.holds(sizes) for member in found):
                    found.append(member := self.at(sizes))
                    pending += product(*map(_near_ends, member.region.limits, box))
                    yield member

    def ranges(self) -> list[list[Limits]]:
        """Those of each dimension."""
        return [*map(rungs, self.dims, self._ladders)]

    def _compile(self, sizes: Sizes, ranges: Sequence[int], stages: Stages) -> Compiled:
        values = dict(zip(self.dims, sizes, strict=True))
        region, lowered = self.lowered(sizes, stages.observe)
        with Trial(values, region, memo=self._memo) as trial:
            for limits in map(rung, self.dims, self._ladders, ranges):
                trial.narrow(*limits)
            program, kernels = stages.schedule(lowered.program)
            if not at_most(program.arena_bytes, MAX_BYTES):
                raise AllocationError(f"the workspace, {program.arena_bytes} B, is past all memory")
        schedule = Schedule(replace(program, region=trial.region), kernels)
        return Compiled(schedule, stages.backend, lowered.convention)

    def lowered(self, sizes: Sizes, observe: Observer | None = None) -> tuple[Region, Lowered]:
        """The program for these sizes, and all those that it serves."""
        if found := next((x for x in self._lowered if x[0].holds(sizes)), None):
            return found
        values, stages = dict(zip(self.dims, sizes, strict=True)), self._stages._replace(observe=observe)
        with Trial(values, region := widest_region(values), is_strict=True) as trial:
            request = self.request.at(region.points)
            if isinstance(self._front_end, NamedFrontEnd):
                lowered = _lowered_once(self._front_end, request, stages, trial)
            else:
                meaning = self._front_end(request)
                trial.is_strict = False
                lowered = stages.lower(meaning, request)
        self._lowered[:] = (found := (trial.region, lowered)), *self._lowered[:MAX_REGIONS]
        return found


def _lowered_once(front_end: NamedFrontEnd, request: Request, stages: Stages, trial: Trial) -> Lowered:
    """For all processes. Each packs its own weights."""

    def lower() -> Lowered:
        traced = front_end(request)
        trial.is_strict = False
        return stages.lower_graph(traced, request)

    stores = list(dict.fromkeys(x.store for x in front_end.constants))
    constants = [(stores.index(x.store), x.layout, x.offset_bytes) for x in front_end.constants]
    name = front_end.name, constants, request.inputs, request.statics, stages.backend, stages.options
    lowered = kept(name, lower, stores)
    trial.is_strict = False
    return stages.with_weights(lowered)


def widest_region(values: dict[Dim, int]) -> Region:
    """Where a trace starts. An extent of 0 or 1 has other rules and better kernels, so it stands alone."""
    return Region(
        tuple(Limits(x, n, n) if n < 2 else Limits(x, max(x.min, 2), x.max) for x, n in values.items())
    )


def _near_ends(limits: Limits, within: Limits) -> list[int]:
    near = {limits.low - 1, limits.low, limits.low + 1, limits.high - 1, limits.high, limits.high + 1}
    return sorted(size for size in near if within.low <= size <= within.high)
