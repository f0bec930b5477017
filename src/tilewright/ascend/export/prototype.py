"""An operator as its caller sees it: its name, its parameters, and the dtypes that go together."""

from __future__ import annotations

import keyword
import re
from typing import NamedTuple

from tilewright.ascend.export.catalogue import Catalogue, PlanCases
from tilewright.ascend.export.job import Array, WorkspacePart
from tilewright.ascend.export.names import Namespace, camel_case, identifier
from tilewright.ir.dtypes import DType, as_dtype
from tilewright.ir.errors import UnsupportedError
from tilewright.ir.exports import Interface
from tilewright.ir.sizes import substituted


class CannType(NamedTuple):
    code: int
    suffix: str
    """After DT_ and after ACL_."""


CANN_TYPES = {
    "float32": CannType(0, "FLOAT"),
    "float16": CannType(1, "FLOAT16"),
    "int8": CannType(2, "INT8"),
    "int32": CannType(3, "INT32"),
    "uint8": CannType(4, "UINT8"),
    "int16": CannType(6, "INT16"),
    "uint16": CannType(7, "UINT16"),
    "uint32": CannType(8, "UINT32"),
    "int64": CannType(9, "INT64"),
    "uint64": CannType(10, "UINT64"),
    "float64": CannType(11, "DOUBLE"),
    "bool": CannType(12, "BOOL"),
    "complex64": CannType(16, "COMPLEX64"),
    "complex128": CannType(17, "COMPLEX128"),
    "bfloat16": CannType(27, "BF16"),
}
USE_HF32 = 3
# CANN makes variables of the parameters' names, in C++ and in Python, beside these of its own and ours.
_TAKEN = (
    *("cube_math_type", "executor", "impl_mode", "kernel_name", "launch", "shape", "stream", "tiling"),
    *("workspace", "workspace_size", *keyword.kwlist),
)


class TypeRow(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Prototype:
    """The outputs are the inputs that are written, then the new results, and then any statuses."""

    def __init__(self, catalogue: Catalogue, interface: Interface) -> None:
        self.interface = interface
        job = catalogue.job
        # CANN turns the type back into this name, which works if its words start with a letter, and have
        # two. The suffix keeps the operator from shadowing one of CANN's own.
        self.name = re.sub(r"_(?=\d)|(?<=\b[a-z])_|(?<=_[a-z])_", "", job.name) + "_custom"
        self.op_type = camel_case(self.name)
        self.inputs = [array for array in job.arrays if array.is_given]
        self.written = [array for array in self.inputs if array.is_result]
        self.results = [array for array in job.arrays if not array.is_given]
        self.statuses = [region for region in job.regions if region.faults]
        self.outputs: list[Array | WorkspacePart] = [*self.written, *self.results, *self.statuses]
        if not self.inputs:
            raise UnsupportedError("an operator takes at least one array")
        tables = [f"{region.name}_data" for region in job.regions]
        names = Namespace(taken=[*_TAKEN, *tables, *(f"{x.label}_ref".lower() for x in self.written)])
        unnamed = {x.name: "y" for x in self.results if len(self.results) == 1}
        self.parameters = {
            x.name: names.fresh(_plain(x.label) or unnamed.get(x.name, x.name)) for x in job.arrays
        }
        """By the name of an array or a status."""
        self.parameters |= {x.name: names.fresh(x.name) for x in self.statuses}
        self.attributes = {
            names.fresh(_plain(x) or "scalar"): value for x, value in interface.attributes.items()
        }
        self.default_math_type = USE_HF32 if all(plan.has_hf32 for plan in catalogue.plans) else 0
        self.rows: dict[TypeRow, list[int]] = {}
        """The plans of each, by position, in the order in which they are tried."""
        for number, plan in sorted(enumerate(catalogue.plans), key=lambda pair: not pair[1].has_hf32):
            _require_one_dense_launch(plan)
            for row in self._rows(plan):
                self.rows.setdefault(row, []).append(number)
        if len({row.inputs for row in self.rows}) < len(self.rows):
            raise UnsupportedError("two plans take the same dtypes, and give different ones")

    def _rows(self, plan: PlanCases) -> list[TypeRow]:
        """A plan that only copies, and is for an unsigned dtype, serves every dtype of that width."""
        dtypes = {array.name: array.layout.dtype for array in plan.arrays}
        dtypes |= {x.name: as_dtype(f"int{8 * x.size_bytes}") for x in self.statuses}
        if strangers := [str(x) for x in dtypes.values() if x.name not in CANN_TYPES]:
            raise UnsupportedError(f"CANN has no dtype for {strangers[0]}")
        moved = dtypes[self.outputs[0].name]
        alike = [name for name in CANN_TYPES if as_dtype(name).itemsize == moved.itemsize]

        def row(stand_in: str) -> TypeRow:
            def name(dtype: DType) -> str:
                return stand_in if dtype == moved else dtype.name

            inputs, outputs = (
                tuple(name(dtypes[x.name]) for x in side) for side in (self.inputs, self.outputs)
            )
            return TypeRow(inputs, outputs)

        return [*map(row, alike if plan.is_exact and moved.kind == "u" else [moved.name])]


def _plain(label: str) -> str:
    """CANN also spells a name in capitals and in camel case, in which it must stay distinct."""
    return re.sub(r"_(?=\d)", "", identifier(label).lower())


def _require_one_dense_launch(plan: PlanCases) -> None:
    for array in plan.arrays:
        if not substituted(array.layout, {dim: min(dim.max, dim.min + 2) for dim in plan.dims}).is_dense:
            raise UnsupportedError(
                f"an operator's tensors are dense, and {array.label or array.name} is {array.layout}. Plan "
                'for a dense array and take the view inside a fused function, or use form="project"'
            )
    for case in plan.cases:
        if len(case.launches) > 1:
            steps = "; ".join(launch.call.summary for launch in case.launches)
            where = f" for {case.serves}" if plan.dims else ""
            raise UnsupportedError(
                f"an operator is one launch, and this plan has {len(case.launches)}{where}: {steps}. "
                'Export its parts as several operators, or use form="project"'
            )
