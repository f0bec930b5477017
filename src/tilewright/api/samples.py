"""The data that an exported project is checked on: a call's arrays before it, and its results after."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.pipeline import FrontEnd, compile_request
from tilewright.compiler.request import Request
from tilewright.compiler.targets import backend_for
from tilewright.frontends.numpy.trees import flatten
from tilewright.ir.backend import Options
from tilewright.ir.errors import ArgumentError, ArgumentTypeError
from tilewright.ir.layout import Layout
from tilewright.ir.program import Program, Role, Scalar
from tilewright.runtime.arrays import Array, NDArray, bytes_at, layout_of, npu_of, take_in


class Sample(NamedTuple):
    """NumPy arrays with the planned layouts, each on memory of its own."""

    given: list[NDArray]
    results: list[NDArray]


def take_sample(
    front_end: FrontEnd, request: Request, inputs: Sequence[Array], scalars: Sequence[Scalar], expected: Any
) -> Sample:
    """The CPU target computes what `expected` does not give. The user's arrays are only read."""
    given = [*map(_snapshot, inputs), *map(_blank, request.outs)]
    compiled = compile_request(front_end, request, backend_for("cpu"), Options())
    program = compiled.schedule.program
    updated = [buffer for buffer in program.with_role(Role.STATE) if buffer not in program.results]
    arrays = given
    if expected is None or updated:
        arrays = [_snapshot(array) for array in given]
        listing = compiled._replace(convention=compiled.convention._replace(pack_results=list))
        results = listing.executable(as_tensor=False).run(arrays, list(arrays), scalars)
    if expected is not None:
        results = _lay_out(expected, program, given)
    outputs = dict(zip(program.results, results, strict=True)) | {x: arrays[x] for x in updated}
    return Sample(given, [outputs[buffer] for buffer in sorted(outputs)])


def _lay_out(expected: Any, program: Program, given: Sequence[NDArray]) -> list[NDArray]:
    values: list[Any] = []
    flatten(expected, lambda value: hasattr(value, "shape"), values)
    if len(values) != len(program.results):
        raise ArgumentError(
            f"expected holds {len(values)} arrays, and there are {len(program.results)} results"
        )
    results = []
    for value, buffer in zip(map(_snapshot, values), program.results, strict=True):
        layout, role, _ = program.buffers[buffer]
        if value.shape != layout.shape:
            raise ArgumentError(f"expected has shape {list(value.shape)}, the result {list(layout.shape)}")
        results.append(_snapshot(given[buffer]) if role is Role.STATE else _blank(layout))
        try:
            results[-1][...] = value
        except (TypeError, ValueError):
            raise ArgumentTypeError(f"expected has dtype {value.dtype}, the result {layout.dtype}") from None
    return results


def _blank(layout: Layout) -> NDArray:
    """An array of all ones, which is NaN in every float type, and so are the gaps between its elements."""
    start, stop = layout.byte_range
    memory = np.full(stop - start, 0xFF, np.uint8)
    return np.ndarray(layout.shape, layout.dtype, memory, -start, layout.strides)


def _snapshot(array: Array) -> NDArray:
    """A copy that keeps the strides, and the bytes in the gaps."""
    if npu := npu_of([array]):
        raise ArgumentTypeError(
            f"an export's data are read on the host, and a tensor is on {npu}: use .cpu()"
        )
    (handle,), _ = take_in([array])
    layout = layout_of(array)
    copy = _blank(layout)
    if layout.nbytes:
        bytes_at(copy, *layout.byte_range)[...] = bytes_at(handle, *layout.byte_range)
    return copy
