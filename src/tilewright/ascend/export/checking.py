"""The host program that makes one call of an export and judges its results, and that call's data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from tilewright.ascend.export.folders import shipped
from tilewright.ascend.export.job import Array, Job
from tilewright.ascend.export.text import comment, function, render
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.ir.exports import SampleCall
from tilewright.ir.sizes import substituted
from tilewright.runtime.arrays import bytes_at

_COMPARISONS = {FLOAT16: "Float16, 2e-3", BFLOAT16: "Bfloat16, 1.6e-2", FLOAT32: "Float32, 2e-5"}


def files(
    job: Job, sample: SampleCall, header: str, call: Iterable[str], helpers: Iterable[str] = ()
) -> dict[str, str | bytes]:
    """The lines of `call` find a variable for each array, and leave the stream synchronised."""
    arrays = substituted(job.arrays, sample.sizes)
    main = [
        *comment(f"Runs {job.name} on the arrays in a folder, and compares the results with those there."),
        '#include "harness.h"',
        f'#include "{header}"',
        "",
        *helpers,
        *function("int main(int argc, char** argv)", _main_body(job, arrays, call))[:-1],
    ]
    return {
        "main.cpp": render(main),
        **{name: shipped(name) for name in ("harness.h", "harness.cpp")},
        **_data([array for array in arrays if array.is_given], sample.given, "bin"),
        **_data([array for array in arrays if array.is_result], sample.expected, "expected.bin"),
    }


def _data(arrays: Sequence[Array], values: Sequence[NDArray[Any]] | None, suffix: str) -> dict[str, bytes]:
    if values is None:
        return {}
    return {
        f"data/{array.name}.{suffix}": bytes_at(value, *array.layout.byte_range).tobytes()
        for array, value in zip(arrays, values, strict=True)
    }


def _main_body(job: Job, arrays: Sequence[Array], call: Iterable[str]) -> Iterator[str]:
    yield "harness::Start(argc, argv);"
    for array in arrays:
        start, stop = array.layout.byte_range
        arguments = [f'"{array.name}"', str(stop - start), *([str(-start)] if start else [])]
        maker = "Load" if array.is_given else "Allocate"
        yield f"void* {array.name} = harness::{maker}({', '.join(arguments)});"
    yield from call
    yield ""
    comparisons = _COMPARISONS | ({FLOAT32: "Float32, 2e-3"} if job.has_hf32 else {})
    for array in arrays:
        if array.is_result:
            comparison = "Bits" if job.is_exact else comparisons.get(array.layout.dtype, "Bits")
            yield f'harness::Compare("{array.name}", harness::{comparison});'
    yield "return harness::Finish();"
