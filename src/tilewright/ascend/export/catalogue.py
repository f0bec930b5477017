"""The jobs of many ranges of sizes, and of several plans, over one set of kernels and tables."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tilewright.ascend.chips import Chip
from tilewright.ascend.export.job import GM_ALIGNMENT_BYTES, Array, Job, KernelCall, Pointer, WorkspacePart
from tilewright.ascend.export.kernels import lone_kernel
from tilewright.ascend.ir.binding import Binding
from tilewright.ir import sizes
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.integers import round_up
from tilewright.ir.sizes import Dim, substituted

IDLE_KEY = 0
"""The tiling key of an operator's call that has nothing to compute."""
_FIRST_FREE_KEY = 100
"""For the kernels whose design gives them no key. Those that it gives are widths, or are past 11000."""


class PlanJobs(NamedTuple):
    arrays: list[Array]
    """In terms of the dimensions."""
    dims: Sequence[Dim]
    jobs: Sequence[Job]
    """One for each range of sizes."""


class TiledLaunch(NamedTuple):
    """Any of its integers may be a `Size`."""

    kernel: int
    """A position among the calls of the catalogue's job."""
    key: int
    offsets_bytes: list[int]
    """Of each of the kernel's tensors, in its array or region."""
    call: KernelCall


class TilingCase(NamedTuple):
    serves: sizes.Region
    launches: list[TiledLaunch]
    scratch_bytes: int
    attributes: Mapping[int, int]


class PlanCases(NamedTuple):
    """One plan."""

    arrays: Sequence[Array]
    dims: Sequence[Dim]
    cases: list[TilingCase]
    is_exact: bool
    has_hf32: bool


class Catalogue:
    """`job` has the first plan's arrays, and a call for each kernel: a program, on given arrays and regions.

    Its workspace starts with what does not depend on sizes. The scratch is last, and counts as empty.
    """

    def __init__(self, name: str, chip: Chip, plans: Sequence[PlanJobs]) -> None:
        self.job = job = Job(name, chip, plans[0].arrays)
        self._source_of = functools.cache(functools.partial(lone_kernel, prefix="kernel"))
        self._bindings: dict[Hashable, Binding] = {}
        self._kernels: dict[Hashable, int] = {}
        regions = [region for plan in plans for each in plan.jobs for region in each.regions]
        # Of like statuses, the last is that of the widest range, and words its faults most generally.
        lasting = {_identity(region): region for region in regions if not region.is_scratch}
        self._regions = {
            identity: job.add_region(x.name, x.size_bytes, x.contents, x.faults)
            for identity, x in lasting.items()
        }
        if any(region.is_scratch for region in regions):
            self._scratch = job.add_region("temporaries", 0)
        self.plans = [*map(self._cases, plans)]
        job.is_exact, job.has_hf32 = self.plans[0].is_exact, self.plans[0].has_hf32

    @classmethod
    def of(cls, job: Job) -> Catalogue:
        return cls(job.name, job.chip, [PlanJobs(job.arrays, job.serves.dims, [job])])

    @property
    def cases(self) -> list[TilingCase]:
        return [case for plan in self.plans for case in plan.cases]

    @property
    def launches(self) -> list[TiledLaunch]:
        return [launch for case in self.cases for launch in case.launches]

    def _cases(self, plan: PlanJobs) -> PlanCases:
        arrays, dims, jobs = plan
        if [x[2:4] for x in arrays] != [x[2:4] for x in self.job.arrays]:
            raise UnsupportedError("the plans of one operator must read and write the same arguments")
        for job in jobs:
            own, general = ([x.layout.shape for x in each] for each in (job.arrays, arrays))
            if substituted(own, job.serves.points) != substituted(general, job.serves.points):
                raise UnsupportedError(
                    f"an export describes its arrays by one formula, {general}, and for {job.serves} they "
                    f"are {own}. Narrow the dimensions' ranges"
                )
        is_exact, has_hf32 = all(x.is_exact for x in jobs), any(x.has_hf32 for x in jobs)
        return PlanCases(arrays, dims, [*map(self._case, jobs)], is_exact, has_hf32)

    def _case(self, job: Job) -> TilingCase:
        places = {array.name: Pointer(array) for array in self.job.arrays}
        scratch_bytes = 0
        for region in job.regions:
            if region.is_scratch:
                places[region.name] = Pointer(self._scratch, scratch_bytes)
                scratch_bytes += round_up(region.size_bytes, GM_ALIGNMENT_BYTES)
            else:
                places[region.name] = Pointer(self._regions[_identity(region)])
        launches = [self._launch(call, places) for call in job.calls]
        return TilingCase(job.serves, launches, scratch_bytes, job.attributes)

    def _launch(self, call: KernelCall, places: Mapping[str, Pointer]) -> TiledLaunch:
        bases = [places[base.name].base for base, _ in call.pointers]
        offsets_bytes = [places[base.name].offset_bytes + offset for base, offset in call.pointers]
        source = self._source_of(call.binding.program)
        binding = self._bindings.setdefault(source, call.binding)
        kernel = self._kernels.setdefault((source, *(base.name for base in bases)), len(self._kernels))
        if kernel == len(self.job.calls):
            self.job.calls.append(KernelCall(binding, tuple(map(Pointer, bases))))
        return TiledLaunch(
            kernel, call.report.get("tiling_key", _FIRST_FREE_KEY + kernel), offsets_bytes, call
        )


def _identity(region: WorkspacePart) -> Hashable:
    if region.contents is None:
        return region.name
    return region.contents.dtype.itemsize, region.contents.tobytes()
