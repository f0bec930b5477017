"""The folder that `export` writes: the kernels, their launcher, a host program and its data."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tilewright.ascend.export.job import Array, Job
from tilewright.ascend.export.kernels import KernelFiles
from tilewright.ascend.export.launcher import LauncherFiles
from tilewright.ascend.export.text import comment, function, render
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tilewright.ir.errors import ArgumentError
from tilewright.runtime.arrays import bytes_at

_HARNESS = ("harness.h", "harness.cpp")
_COMPARISONS = {FLOAT16: "Float16, 2e-3", BFLOAT16: "Bfloat16, 1.6e-2", FLOAT32: "Float32, 2e-5"}


class OverwriteError(ArgumentError, FileExistsError):
    """An export would replace files, and was not asked to."""


def source(job: Job) -> str:
    return KernelFiles(job).source(standalone=True)


def export(
    job: Job,
    folder: Path,
    given: Sequence[NDArray[Any]] | None,
    expected: Sequence[NDArray[Any]] | None,
    *,
    overwrite: bool,
) -> Path:
    """`given` and `expected` are the job's given arrays and its results, in their order and layouts."""
    kernels = KernelFiles(job)
    launcher = LauncherFiles(job, kernels)
    texts = {
        "CMakeLists.txt": _cmake_lists(job, kernels, launcher),
        kernels.header_name: kernels.header(),
        kernels.source_name: kernels.source(),
        launcher.header_name: launcher.header(),
        launcher.source_name: launcher.source(),
        "main.cpp": _main(job, launcher),
    }
    files = {name: text.encode() for name, text in texts.items()}
    files |= {name: resources.files(__package__).joinpath(name).read_bytes() for name in _HARNESS}
    files |= _data([array for array in job.arrays if array.is_given], given, "bin")
    files |= _data([array for array in job.arrays if array.is_result], expected, "expected.bin")
    try:
        _write(folder, files, overwrite)
    except OverwriteError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot export to {folder}: {error}") from error
    return folder


def _data(arrays: Sequence[Array], values: Sequence[NDArray[Any]] | None, suffix: str) -> dict[str, bytes]:
    if values is None:
        return {}
    return {
        f"data/{array.name}.{suffix}": bytes_at(value, *array.layout.byte_range).tobytes()
        for array, value in zip(arrays, values, strict=True)
    }


def _cmake_lists(job: Job, kernels: KernelFiles, launcher: LauncherFiles) -> str:
    library = f"{job.name}_kernels"
    return f"""\
# With CANN's set_env.sh sourced:  cmake -B build && cmake --build build && build/check data
cmake_minimum_required(VERSION 3.16)

set(CMAKE_ASC_RUN_MODE "npu" CACHE STRING "Where the kernels run: npu, sim or cpu")
set(CMAKE_ASC_ARCHITECTURES "dav-{job.chip.architecture}" CACHE STRING "The NPU architecture")

find_package(ASC REQUIRED)

project({library} LANGUAGES ASC CXX)

set(CMAKE_CXX_STANDARD 17)
include_directories(SYSTEM $ENV{{ASCEND_HOME_PATH}}/include)

add_library({library} SHARED {kernels.source_name} {launcher.source_name})
target_compile_options({library} PRIVATE
    "$<$<COMPILE_LANGUAGE:ASC>:--npu-arch=${{CMAKE_ASC_ARCHITECTURES}};-fPIC>"
)

add_executable(check main.cpp harness.cpp)
target_link_libraries(check PRIVATE {library})

set_target_properties({library} check PROPERTIES LINKER_LANGUAGE ASC)
"""


def _main(job: Job, launcher: LauncherFiles) -> str:
    return render(
        [
            *comment(
                f"Runs {job.name} on the arrays in a folder, and compares the results with those there."
            ),
            '#include "harness.h"',
            f'#include "{launcher.header_name}"',
            "",
            *function("int main(int argc, char** argv)", _main_body(job, launcher))[:-1],
        ]
    )


def _main_body(job: Job, launcher: LauncherFiles) -> Iterator[str]:
    yield "harness::Start(argc, argv);"
    for array in job.arrays:
        start, stop = array.layout.byte_range
        arguments = [f'"{array.name}"', str(stop - start), *([str(-start)] if start else [])]
        maker = "Load" if array.is_given else "Allocate"
        yield f"void* {array.name} = harness::{maker}({', '.join(arguments)});"
    yield f'void* workspace = harness::Allocate("workspace", {launcher.workspace_macro});'
    yield ""
    arguments = [*(array.name for array in job.arrays), "workspace", "harness::Stream()"]
    yield f'harness::Check("prepare", {job.name}_prepare(workspace));'
    yield f'harness::Check("launch", {job.name}_launch({", ".join(arguments)}));'
    yield "harness::Synchronize();"
    if launcher.statuses:
        yield f"harness::ReportFault({job.name}_fault(workspace));"
    yield ""
    comparisons = _COMPARISONS | ({FLOAT32: "Float32, 2e-3"} if job.has_hf32 else {})
    for array in job.arrays:
        if array.is_result:
            comparison = "Bits" if job.is_exact else comparisons.get(array.layout.dtype, "Bits")
            yield f'harness::Compare("{array.name}", harness::{comparison});'
    yield "return harness::Finish();"


def _write(folder: Path, files: Mapping[str, bytes], overwrite: bool) -> None:
    """Nothing in the folder changes until every file has been written beside it."""
    changed = {name: data for name, data in files.items() if not _holds(folder / name, data)}
    existing = [name for name in changed if os.path.lexists(folder / name)]
    if existing and not overwrite:
        raise OverwriteError(
            f"{folder} already has {', '.join(existing)}, with other contents. "
            "Export to another folder, or pass overwrite=True."
        )
    for name in changed:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{name} is a folder")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
        staged = {name: Path(staging, str(number)) for number, name in enumerate(changed)}
        for name, path in staged.items():
            path.write_bytes(changed[name])
        for name, path in staged.items():
            path.replace(folder / name)


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
