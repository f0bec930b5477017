"""`view_copy` planned without its metadata. A CPU can always read them, so it plans when it is launched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tilewright.cpu.kernels.copy.planner import plan_copy
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Options, choose_template
from tilewright.ir.copy import MetadataCopy, copy_of_views
from tilewright.ir.layout import Shape
from tilewright.runtime.arrays import Handle, bytes_at

_MAX_REMEMBERED_VIEWS = 64


@dataclass(frozen=True)
class DeferredKernel:
    work: MetadataCopy
    machine: Machine
    template: str = "deferred"
    tiling: dict[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ("each launch reads the metadata, checks them, and chooses a template for them",)
    declined: Mapping[str, str] = field(default_factory=dict)
    workspace_bytes: int = 0

    def source(self) -> str:
        return "; The code of this copy depends on its metadata. Plan without device_metadata to see it.\n"

    def load(self) -> Callable[..., object]:
        work = self.work
        sizes_bytes = [count * work.index_dtype.itemsize for count in (work.rank, work.rank, 1) * 2]

        @lru_cache(_MAX_REMEMBERED_VIEWS)
        def launcher(*metadata: Shape) -> Callable[..., object] | None:
            copy = copy_of_views(work.itemsize, work.dst_elems, work.src_elems, metadata)
            return plan_copy(copy, self.machine, Options()).load() if copy else None

        def launch(dst: Handle, src: Handle, *metadata: Handle) -> None:
            arrays = (bytes_at(handle, 0, size) for handle, size in zip(metadata, sizes_bytes, strict=True))
            if run := launcher(*(tuple(array.view(work.index_dtype).tolist()) for array in arrays)):
                run(dst, src)

        return launch


def plan_metadata_copy(work: MetadataCopy, machine: Machine, options: Options) -> DeferredKernel:
    return choose_template({"deferred": lambda: DeferredKernel(work, machine)}, options.template)[1]
