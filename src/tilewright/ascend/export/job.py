"""What is exported: launches over the caller's arrays and one workspace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilewright.ascend.chips import Chip
from tilewright.ascend.export.names import Namespace, project_name
from tilewright.ascend.ir.binding import Binding
from tilewright.ir import sizes
from tilewright.ir.errors import ArgumentError, ArgumentTypeError, BadIndexError
from tilewright.ir.integers import round_up
from tilewright.ir.layout import Layout
from tilewright.ir.sizes import dims_of

GM_ALIGNMENT_BYTES = 512
"""That of a device allocation, which the planners and the timing model assume of GM tensors."""
BAD_INDEX = 64
"""The status of a kernel that has met an index out of bounds."""


def refusal(faults: Mapping[int, str], status: int) -> ArgumentError:
    return (BadIndexError if status == BAD_INDEX else ArgumentError)(faults[status])


class Array(NamedTuple):
    """An argument of the launcher."""

    name: str
    layout: Layout
    is_given: bool
    """Whether it has contents before the launch."""
    is_result: bool
    label: str = ""
    """What the user calls it, if that is known."""


class WorkspacePart(NamedTuple):
    """A part of the workspace."""

    name: str
    offset_bytes: int
    size_bytes: int
    contents: NDArray[Any] | None
    """Dense constant data, copied there once."""
    faults: Mapping[int, str]
    """If it is a kernel's status: what each value other than 0 means."""

    @property
    def is_scratch(self) -> bool:
        return self.contents is None and not self.faults


class Pointer(NamedTuple):
    base: Array | WorkspacePart
    offset_bytes: int = 0


class KernelCall(NamedTuple):
    binding: Binding
    pointers: tuple[Pointer, ...]
    """One for each GM tensor."""
    summary: str = ""
    scalars: Mapping[str, int] = {}
    """The tiling parameters that take a call's scalars, with their positions among those."""
    formulas: tuple[int, Mapping[str, Any]] | None = None
    """The block count and the tiling, if they depend on sizes. `binding` is then a typical launch."""
    report: Mapping[str, Any] = {}
    """What the plan shows as its tiling."""

    @property
    def blocks(self) -> int:
        return self.binding.blocks if self.formulas is None else self.formulas[0]

    @property
    def tiling(self) -> dict[str, Any]:
        """In the order of the program's parameters."""
        formulas = {} if self.formulas is None else self.formulas[1]
        return {
            name: formulas[name] if dims_of(formulas.get(name)) else x
            for name, x in self.binding.tiling.items()
        }


@dataclass
class Job:
    name: str
    chip: Chip
    arrays: list[Array]
    is_exact: bool = False
    """Whether it only moves bits, so that results are compared without a tolerance."""
    has_hf32: bool = False
    """Whether a product rounds its factors, so that float32 results are only as close as float16 ones."""
    serves: sizes.Region = field(default_factory=sizes.Region)
    """The sizes that it is right for. Any of its integers may be a `Size` of those."""
    attributes: Mapping[int, int] = field(default_factory=dict)
    """The positions of the scalars that an operator's caller supplies, with those of their attributes."""
    regions: list[WorkspacePart] = field(default_factory=list)
    calls: list[KernelCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ArgumentTypeError(f"name must be a string, not {type(self.name).__name__}")
        self.name = project_name(self.name)

    @property
    def workspace_bytes(self) -> int:
        return sum(round_up(region.size_bytes, GM_ALIGNMENT_BYTES) for region in self.regions)

    def add_region(
        self,
        name: str,
        size_bytes: int,
        contents: NDArray[Any] | None = None,
        faults: Mapping[int, str] | None = None,
    ) -> WorkspacePart:
        name = Namespace(taken=[region.name for region in self.regions]).fresh(name)
        self.regions.append(WorkspacePart(name, self.workspace_bytes, size_bytes, contents, faults or {}))
        return self.regions[-1]


def job_of_launch(binding: Binding, name: str) -> Job:
    """A user's own program: each of its GM tensors is an array."""
    tensors = binding.program.tensors
    names = Namespace()
    arrays = []
    for tensor in tensors:
        layout = Layout.dense([binding.places[tensor].size_bytes // tensor.dtype.itemsize], tensor.dtype)
        arrays.append(Array(names.fresh(f"{tensor.name}_gm"), layout, True, tensor.role == "output"))
    return Job(name, binding.program.chip, arrays, calls=[KernelCall(binding, tuple(map(Pointer, arrays)))])
