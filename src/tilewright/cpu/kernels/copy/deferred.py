"""`view_copy` planned without its metadata. A CPU can always read them, so it plans when it is launched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tilewright.cpu.kernels.copy.planner import plan_copy
from tilewright.cpu.machine import Machine
from tilewright.ir.backend import Options
from tilewright.ir.choice import choose_template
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
        dst_storage, src_storage, *index_views = self.work.views

        @lru_cache(_MAX_REMEMBERED_VIEWS)
        def launcher(*metadata: Shape) -> Callable[..., object] | None:
            copy = copy_of_views(dst_storage, src_storage, metadata)
            return plan_copy(copy, self.machine, Options()).load() if copy else None

        def launch(dst: Handle, src: Handle, *metadata: Handle) -> None:
            pairs = zip(metadata, index_views, strict=True)
            arrays = (bytes_at(handle, *view.byte_range).view(view.dtype) for handle, view in pairs)
            if run := launcher(*(tuple(array.tolist()) for array in arrays)):
                run(dst, src)

        return launch


def plan_metadata_copy(work: MetadataCopy, machine: Machine, options: Options) -> DeferredKernel:
    return choose_template({"deferred": lambda: DeferredKernel(work, machine)}, options.template).planned
