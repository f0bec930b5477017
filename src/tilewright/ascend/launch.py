"""A launch of a tile program: run it on data, profile it without, or export it."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.ascend.export import project
from tilewright.ascend.export.job import job_of_launch
from tilewright.ascend.ir.binding import Binding, bind
from tilewright.ascend.ir.errors import BudgetError, KernelError
from tilewright.ascend.ir.program import Program
from tilewright.ascend.ir.tensors import Global, Storage
from tilewright.ascend.model.budget import Budget
from tilewright.ascend.model.simulator.core import simulate
from tilewright.ascend.model.timing.l2 import L2
from tilewright.ascend.model.timing.profile import Profile, model
from tilewright.ascend.model.timing.recorder import Data, Recording, record, record_first
from tilewright.ascend.model.timing.survey import TensorUse, survey
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.exports import SampleCall
from tilewright.ir.sizes import Dim, representative, substituted

_ESTIMATE_STEPS = 400_000
"""How long to look for the size of a run before leaving the matter to the count kept while it runs."""


def _observe(binding: Binding, data: Data, exact: bool) -> tuple[Recording, Mapping[Global, TensorUse]]:
    recording = record(binding, data, Budget(), exact=exact)
    return recording, survey(binding, recording, data, exact=recording.is_exact)


@functools.lru_cache(maxsize=32)
def _observe_blind(binding: Binding, exact: bool) -> tuple[Recording, Mapping[Global, TensorUse]]:
    """A model runs the same launch in each of its layers."""
    return _observe(binding, {}, exact)


class Launch:
    """A program with a block count and values for its tiling parameters. Its buffers are known to fit.

    A planner may give `Size`s for these. The launch then stands for a range of launches, and is itself a
    typical one of them, which is what a search wants to profile. `at` gives any other.
    """

    def __init__(self, program: Program, blocks: int, /, **tiling: Any) -> None:
        self.formulas = (blocks, tiling)
        self.binding = bind(program, *representative(self.formulas))

    def at(self, sizes: Mapping[Dim, int]) -> Launch:
        blocks, tiling = numbers = substituted(self.formulas, sizes)
        return self if numbers is self.formulas else Launch(self.program, blocks, **tiling)

    @property
    def program(self) -> Program:
        return self.binding.program

    @property
    def blocks(self) -> int:
        return self.binding.blocks

    @property
    def tiling(self) -> Mapping[str, Any]:
        return self.binding.tiling

    def run(self, *arrays: NDArray[Any], checks: bool = True, budget: int | None = None) -> None:
        """Simulate it on one dense array for each GM tensor, in the order of their declaration.

        `checks=False` lets races and uninitialised reads pass; bounds and operand ranges are always checked.
        """
        data = self._match(self.program.tensors, arrays, self.program.name)
        limit = Budget(budget)
        self._refuse_if_too_long({t: array for t, array in data.items() if t.role == "input"}, limit)
        simulate(self.binding, {t: array.view(np.uint8) for t, array in data.items()}, limit, checks=checks)

    def profile(self, *, data: Mapping[str, NDArray[Any]] | None = None, exact: bool = False) -> Profile:
        """Model its time. Races are not looked for.

        `get_value` gives 0, unless it reads a GM tensor whose contents `data` holds under the tensor's name.
        `exact` records every instruction, however long that takes.
        """
        return self.profile_after(L2(), {}, data=data, exact=exact)

    def profile_after(
        self,
        l2: L2,
        arrays: Mapping[Global, Hashable],
        *,
        data: Mapping[str, NDArray[Any]] | None = None,
        exact: bool = False,
    ) -> Profile:
        """As one of several launches. `l2` holds what the earlier ones left, under the names in `arrays`."""
        tensors = {tensor.name: tensor for tensor in self.program.tensors}
        known: dict[Storage, NDArray[Any]] = {}
        for name, array in (data or {}).items():
            if name not in tensors:
                raise ArgumentError(
                    f"{self.program.name} has the GM tensors {list(tensors)}, and no {name!r}"
                )
            known[tensors[name]] = self._flatten(tensors[name], array)
        recording, uses = (
            _observe(self.binding, known, exact) if known else _observe_blind(self.binding, exact)
        )
        return model(self.binding, recording, uses, l2.serve(self.binding, uses, arrays))

    def source(self) -> str:
        """The program as Ascend C. It is the same for every tiling."""
        return project.source(job_of_launch(self.binding, self.program.name))

    def export(
        self,
        folder: str | os.PathLike[str],
        args: Sequence[NDArray[Any]] | None = None,
        *,
        expected: NDArray[Any] | Sequence[NDArray[Any]] | None = None,
        name: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write a buildable Ascend C project, and return its folder.

        Its host program checks `run(*args)` against `expected`, an array for each output, or else against the
        simulator. `name` is the prefix of its files and symbols. Existing files are kept unless `overwrite`.
        """
        job = job_of_launch(self.binding, self.program.name if name is None else name)
        if args is None:
            if expected is not None:
                raise ArgumentError("expected belongs to a run: give its args too")
            return project.export(job, Path(folder), SampleCall(), overwrite)
        given = self._match(self.program.tensors, args, self.program.name)
        outputs = [tensor for tensor in given if tensor.role == "output"]
        if expected is None:
            results = {tensor: given[tensor].copy() for tensor in outputs}
            self.run(*(given | results).values())
        else:
            arrays = [expected] if isinstance(expected, np.ndarray) else expected
            results = self._match(outputs, [np.array(array, order="C") for array in arrays], "expected")
        return project.export(
            job, Path(folder), SampleCall({}, [*given.values()], [*results.values()]), overwrite
        )

    def _match(
        self, tensors: Sequence[Global], arrays: Sequence[NDArray[Any]], taker: str
    ) -> dict[Global, NDArray[Any]]:
        if len(arrays) != len(tensors):
            names = ", ".join(tensor.name for tensor in tensors)
            raise ArgumentError(f"{taker} takes {len(tensors)} arrays ({names}), not {len(arrays)}")
        return {tensor: self._flatten(tensor, array) for tensor, array in zip(tensors, arrays, strict=True)}

    def estimate_us(self) -> float:
        """The modelled time if every block were like the first. That is quick, for a planner's search."""
        recording = record_first(self.binding, Budget())
        uses = survey(self.binding, recording, {}, first_only=True)
        return model(self.binding, recording, uses, L2().serve(self.binding, uses, {})).time_us

    def _flatten(self, tensor: Global, array: NDArray[Any]) -> NDArray[Any]:
        if not isinstance(array, np.ndarray) or array.dtype != tensor.dtype:
            found = array.dtype if isinstance(array, np.ndarray) else type(array).__name__
            raise ArgumentTypeError(f"{tensor.name} must be a NumPy array of {tensor.dtype}, not {found}")
        count = self.binding.places[tensor].size_bytes // tensor.dtype.itemsize
        if not array.flags.c_contiguous or array.size < count:
            raise ArgumentError(
                f"{tensor.name} must be C-contiguous with at least {count} elements; "
                f"it has shape {array.shape} and strides {array.strides}"
            )
        if tensor.role == "output" and not array.flags.writeable:
            raise ArgumentError(f"{tensor.name} is an output, but its array is read-only")
        return np.asarray(array).reshape(-1)

    def _refuse_if_too_long(self, inputs: Mapping[Storage, NDArray[Any]], budget: Budget) -> None:
        try:
            recording = record(self.binding, inputs, Budget(_ESTIMATE_STEPS), exact=False)
        except (KernelError, BudgetError):
            return  # the run itself reports a fault, and does so in the right order and with real data
        steps = sum(count for _, count in recording.totals)
        if steps > budget.limit and not recording.guessed:
            raise budget.refusal(f"about {steps:,} instructions, more")
