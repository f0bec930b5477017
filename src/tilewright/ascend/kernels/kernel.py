"""A planned kernel: a launch of a tile program, and where its GM tensors come from when a plan is called."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.ascend.export.job import refusal
from tilewright.ascend.ir.tensors import Global
from tilewright.ascend.launch import Launch
from tilewright.ascend.model.simulator.local import POISON
from tilewright.ascend.model.timing.l2 import L2
from tilewright.ascend.model.timing.profile import Profile
from tilewright.ir.sizes import Dim, substituted
from tilewright.runtime.arrays import bytes_at


class Window(NamedTuple):
    """One of the step's buffers, from `start_bytes` after its first element; that may be negative."""

    operand: int
    start_bytes: int = 0


class ConstantTable(NamedTuple):
    """Constant data that the planner computed. It is the same for every size in a range."""

    values: NDArray[Any]


class Status(NamedTuple):
    """An integer that is 0 at entry. A kernel that refuses its operands sets it to a key of `faults`."""

    faults: Mapping[int, str]


class Scratch(NamedTuple):
    """Room in GM that holds nothing at entry or after exit: the kernel's `workspace_bytes`."""

    start_bytes: int = 0


Argument: TypeAlias = Window | ConstantTable | Status | Scratch


@dataclass(frozen=True, eq=False)
class AscendKernel:
    template: str
    tiling: dict[str, Any]
    """What the plan reports. `launch.tiling` is what the program is given."""
    launch: Launch
    arguments: tuple[Argument, ...]
    """One for each GM tensor of the program."""
    scalars: tuple[str, ...] = ()
    """The tiling parameters that take the step's scalars on each call."""
    notes: Sequence[str] = ()
    declined: Mapping[str, str] = field(default_factory=dict)
    workspace_bytes: int = 0
    sample_data: Mapping[str, ArrayLike] = field(default_factory=dict)
    """What a profile assumes of the GM tensors, by name, on whose contents the control flow depends."""
    dumps: Sequence[tuple[str, Callable[[], str]]] = ()
    """For `Plan.dump`: each pass's name, and a function that lists what it left."""

    def at(self, sizes: Mapping[Dim, int]) -> AscendKernel:
        """The kernel of one call, if this one is for a range of sizes."""
        tiling, arguments, samples = substituted((self.tiling, self.arguments, self.sample_data), sizes)
        return replace(
            self, tiling=tiling, launch=self.launch.at(sizes), arguments=arguments, sample_data=samples
        )

    def load(self) -> Callable[..., object]:
        return self._simulate

    def profile(
        self,
        *,
        data: Mapping[str, ArrayLike] | None = None,
        exact: bool = False,
        l2: L2 | None = None,
        buffers: Sequence[Hashable] = (),
    ) -> Profile:
        """`data` replaces entries of `sample_data`. `l2` knows the step's operands as `buffers`."""
        given = {**self.sample_data, **(data or {})}
        tensors = [tensor for tensor in self.launch.program.tensors if tensor.name in self.sample_data]
        known = {x.name: np.array(given[x.name], x.dtype, ndmin=1) for x in tensors}
        arrays = {
            tensor: buffers[argument.operand]
            for tensor, argument in zip(self.launch.program.tensors, self.arguments, strict=True)
            if buffers and isinstance(argument, Window)
        }
        return self.launch.profile_after(l2 or L2(), arrays, data=known, exact=exact)

    def _simulate(self, *operands: Any) -> None:
        launch = self.launch
        if self.scalars:
            values = dict(zip(self.scalars, operands[-len(self.scalars) :], strict=True))
            launch = Launch(launch.program, launch.blocks, **{**launch.tiling, **values})
        pairs = zip(launch.program.tensors, self.arguments, strict=True)
        arrays = [self._array(tensor, argument, operands) for tensor, argument in pairs]
        launch.run(*arrays)
        for argument, array in zip(self.arguments, arrays, strict=True):
            if isinstance(argument, Status) and array[0]:
                raise refusal(argument.faults, int(array[0]))

    def _array(self, tensor: Global, argument: Argument, operands: Sequence[Any]) -> NDArray[Any]:
        size_bytes = self.launch.binding.places[tensor].size_bytes
        match argument:
            case Window(operand, start_bytes) if size_bytes:
                return bytes_at(operands[operand], start_bytes, start_bytes + size_bytes).view(tensor.dtype)
            case ConstantTable(values):
                return values
            case Scratch():
                return np.full(size_bytes, POISON, np.uint8).view(tensor.dtype)
        return np.zeros(size_bytes, np.uint8).view(tensor.dtype)
